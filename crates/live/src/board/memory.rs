//! A process's memory, with software breakpoints in it that reads and writes do not see.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_image::auxv::Auxv;

use super::error::BoardError;
use super::execution_state::ExecutionState;
use crate::{Error, Result};

/// The bytes of an instruction that traps.
type Trap = &'static [u8];

/// `brk #0`, the trap for A64.
const BRK: Trap = &0xd420_0000u32.to_le_bytes();

/// The traps that stand in for each kind of 32-bit Arm instruction.
struct AArch32Traps {
    a32: Trap,
    narrow_t32: Trap,
    wide_t32: Trap,
}

/// Armv7 kernels know only these undefined instructions, which an IT block can skip.
const UNDEFINED: AArch32Traps = AArch32Traps {
    a32: &0xe7f0_01f0u32.to_le_bytes(),
    narrow_t32: &0xde01u16.to_le_bytes(),
    wide_t32: &0xa000_f7f0u32.to_le_bytes(),
};
/// An arm64 kernel takes BKPT, which an IT block cannot skip.
const BKPT: AArch32Traps = AArch32Traps {
    a32: &0xe120_0070u32.to_le_bytes(),
    narrow_t32: &0xbe00u16.to_le_bytes(),
    wide_t32: &0xbe00u16.to_le_bytes(),
};
const AARCH32_TRAPS: AArch32Traps = if cfg!(target_arch = "arm") { UNDEFINED } else { BKPT };
/// The lowest halfword that starts a wide T32 instruction.
const FIRST_WIDE_T32: u32 = 0xe800;

/// A trap in the process's memory.
#[derive(Clone)]
struct PlantedTrap {
    trap: Trap,
    /// The program's own bytes.
    original: Vec<u8>,
    /// Whether the debugger has a breakpoint here.
    is_breakpoint: bool,
    /// How many steps end here.
    steps: u32,
}

/// A way to read the memory of a traced process, directly or through the guardian.
pub trait ReadMemory {
    /// Reads the program's own bytes, and returns how many there were.
    fn read(&self, address: Address, buffer: &mut [u8]) -> usize;
}

/// The memory of a traced process, and the traps that we have put in it.
pub struct Memory {
    /// `/proc/TID/mem`. Unlike `process_vm_writev`, this writes to read-only code, and keeps the instruction cache
    /// coherent.
    file: File,
    pub state: ExecutionState,
    planted: BTreeMap<Address, PlantedTrap>,
    /// The traps of this run's finished steps. Another thread may have hit one, or copied it to a child.
    retired: BTreeMap<Address, PlantedTrap>,
}

impl Memory {
    /// Opens the memory of a thread's process. The result is good until the process calls exec.
    pub fn open(thread: ThreadId) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/{thread}/mem"))?;
        let state = match Auxv(&std::fs::read(format!("/proc/{thread}/auxv"))?).word_size() {
            4 => ExecutionState::AArch32,
            _ => ExecutionState::AArch64,
        };
        Ok(Self { file, state, planted: BTreeMap::new(), retired: BTreeMap::new() })
    }

    /// Reads a little-endian number of up to four bytes.
    pub fn read_number(&self, address: Address, size: usize) -> Option<u32> {
        let mut bytes = [0; 4];
        (self.read(address, &mut bytes[..size]) == size).then(|| u32::from_le_bytes(bytes))
    }

    /// Whether the program's own instruction at an address is an A64 SVC.
    pub fn is_svc(&self, address: Address) -> bool {
        self.read_number(address, 4).is_some_and(|opcode| opcode & 0xffe0_001f == 0xd400_0001)
    }

    /// Returns the address of each trap that is in place, with the program's own bytes.
    pub fn under_traps(&self) -> Vec<(u64, Vec<u8>)> {
        let planted = self.planted_in(Address(0), usize::MAX).into_iter();
        planted.map(|(address, planted)| (address.0, planted.original)).collect()
    }

    /// Writes the program's own bytes. A trap among them stays, with the new bytes under it.
    pub fn write(&mut self, address: Address, bytes: &[u8]) -> Result<()> {
        let touched = self.planted_in(address, bytes.len());
        let mut with_traps = bytes.to_vec();
        for (at, PlantedTrap { trap, .. }) in &touched {
            for (to, from) in common_bytes(address, bytes.len(), *at, trap) {
                with_traps[to] = trap[from];
            }
        }
        let length = self.file.write_at(&with_traps, address.0).unwrap_or(0);
        for (at, mut planted) in touched {
            for (from, to) in common_bytes(address, length, at, planted.trap) {
                planted.original[to] = bytes[from];
            }
            self.planted.insert(at, planted);
        }
        if length < bytes.len() {
            return Err(Error::UnwritableMemory(address + length as u64));
        }
        Ok(())
    }

    pub fn has_breakpoint(&self, address: Address) -> bool {
        self.planted.get(&address).is_some_and(|planted| planted.is_breakpoint)
    }

    pub fn has_breakpoints(&self) -> bool {
        !self.planted.is_empty()
    }

    /// Inserts a software breakpoint. `kind` is the remote protocol's: for 32-bit Arm, 2 and 3 stand for T32.
    pub fn insert_breakpoint(&mut self, address: Address, kind: u8) -> Result<()> {
        let isa = match (self.state, kind) {
            (ExecutionState::AArch64, _) => Isa::A64,
            (ExecutionState::AArch32, 2 | 3) => Isa::T32,
            (ExecutionState::AArch32, _) => Isa::A32,
        };
        let planted = self.plant(Place { address, isa }).ok_or(BoardError::BadBreakpointAddress(address))?;
        planted.is_breakpoint = true;
        Ok(())
    }

    pub fn remove_breakpoint(&mut self, address: Address) {
        self.release(address, |planted| planted.is_breakpoint = false);
    }

    /// Inserts a trap that ends a soft step. Where there can be no trap, the fetch will fault, and that ends the step.
    pub fn insert_step_trap(&mut self, place: Place) {
        if let Some(planted) = self.plant(place) {
            planted.steps += 1;
        }
    }

    pub fn remove_step_trap(&mut self, address: Address) {
        let removed = self.release(address, |planted| planted.steps = planted.steps.saturating_sub(1));
        if let Some(planted) = removed {
            self.retired.insert(address, planted);
        }
    }

    /// Whether a step has had a trap here since [`Self::forget_step_traps`].
    pub fn had_step_trap(&self, address: Address) -> bool {
        self.retired.contains_key(&address) || self.planted.get(&address).is_some_and(|planted| planted.steps > 0)
    }

    pub fn forget_step_traps(&mut self) {
        self.retired.clear();
    }

    /// Puts a trap at a place, unless one is there already. Returns `None` if there can be none.
    fn plant(&mut self, Place { address, isa }: Place) -> Option<&mut PlantedTrap> {
        let trap = match isa {
            _ if !address.0.is_multiple_of(isa.alignment()) => return None,
            Isa::A64 => BRK,
            Isa::A32 => AARCH32_TRAPS.a32,
            Isa::T32 if self.read_number(address, 2)? < FIRST_WIDE_T32 => AARCH32_TRAPS.narrow_t32,
            Isa::T32 => AARCH32_TRAPS.wide_t32,
        };
        if !self.planted.get(&address).is_some_and(|old| self.holds(address, old.trap)) {
            let original = self.read_number(address, trap.len())?.to_le_bytes()[..trap.len()].to_vec();
            self.file.write_all_at(trap, address.0).ok()?;
            self.planted.insert(address, PlantedTrap { trap, original, is_breakpoint: false, steps: 0 });
        }
        self.planted.get_mut(&address)
    }

    /// Takes the trap out, and returns it, if nobody needs it after `give_up`.
    fn release(&mut self, address: Address, give_up: impl FnOnce(&mut PlantedTrap)) -> Option<PlantedTrap> {
        let planted = self.planted.get_mut(&address)?;
        give_up(planted);
        if planted.is_breakpoint || planted.steps > 0 {
            return None;
        }
        let planted = self.planted.remove(&address)?;
        self.replace(address, planted.trap, &planted.original);
        Some(planted)
    }

    /// Takes the traps out of `memory`, which is this one or a forked copy, but does not forget them.
    pub fn lift_breakpoints(&self, memory: &Self) {
        for (&address, planted) in self.planted.iter().chain(&self.retired) {
            memory.replace(address, planted.trap, &planted.original);
        }
    }

    /// Undoes [`Self::lift_breakpoints`].
    pub fn plant_breakpoints(&self) {
        for (&address, planted) in &self.planted {
            self.replace(address, &planted.original, planted.trap);
        }
    }

    /// Replaces the instruction `old` with `new`. One that the program has unmapped or overwritten since is left alone.
    fn replace(&self, address: Address, old: &[u8], new: &[u8]) {
        if self.holds(address, old) {
            // What can be read and was written before fails only if the process is dying.
            let _ = self.file.write_all_at(new, address.0);
        }
    }

    fn holds(&self, address: Address, instruction: &[u8]) -> bool {
        let found = &mut [0; 4][..instruction.len()];
        self.file.read_exact_at(found, address.0).is_ok() && found == instruction
    }

    /// Returns the traps that may touch `length` bytes at `address` and are still in place.
    fn planted_in(&self, address: Address, length: usize) -> Vec<(Address, PlantedTrap)> {
        let range = Address(address.0.saturating_sub(3))..Address(address.0.saturating_add(length as u64));
        let in_place = self.planted.range(range).filter(|(at, planted)| self.holds(**at, planted.trap));
        in_place.map(|(&at, planted)| (at, planted.clone())).collect()
    }
}

impl ReadMemory for Memory {
    fn read(&self, address: Address, buffer: &mut [u8]) -> usize {
        let length = self.file.read_at(buffer, address.0).unwrap_or(0);
        for (at, planted) in self.planted_in(address, length) {
            for (in_buffer, in_instruction) in common_bytes(address, length, at, planted.trap) {
                buffer[in_buffer] = planted.original[in_instruction];
            }
        }
        length
    }
}

/// Returns, for each byte that a buffer at `address` shares with the trap `at`, its index in each.
fn common_bytes(address: Address, length: usize, at: Address, trap: Trap) -> impl Iterator<Item = (usize, usize)> {
    let indices = (0..trap.len()).map(move |index| ((at + index as u64 - address) as usize, index));
    indices.filter(move |&(index, _)| index < length)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns three instructions of this process, with a breakpoint on the second.
    fn with_breakpoint() -> (Vec<u32>, Memory, Address) {
        let code = vec![0x0403_0201u32, 0x0807_0605, 0x0c0b_0a09];
        let start = Address(code.as_ptr() as u64);
        let mut memory = Memory::open(ThreadId(std::process::id())).unwrap();
        memory.insert_breakpoint(start + 4, 4).unwrap();
        (code, memory, start)
    }

    #[test]
    fn reads_and_writes_go_under_a_breakpoint() {
        let (_code, mut memory, start) = with_breakpoint();
        memory.insert_breakpoint(start + 4, 4).unwrap();
        memory.write(start + 6, &[0xa, 0xb, 0xc]).unwrap();
        assert!(memory.holds(start + 4, BRK));

        let mut bytes = [0; 5];
        assert_eq!(memory.read(start + 5, &mut bytes), 5);
        assert_eq!(bytes, [6, 0xa, 0xb, 0xc, 0xa]);
        memory.remove_breakpoint(start + 4);
        assert!(memory.holds(start + 4, &[5, 6, 0xa, 0xb]));
    }

    #[test]
    fn code_that_has_replaced_a_breakpoint_is_left_alone() {
        let (_code, mut memory, start) = with_breakpoint();
        memory.file.write_all_at(b"new!", start.0 + 4).unwrap();
        let mut bytes = [0; 4];
        memory.read(start + 4, &mut bytes);
        assert_eq!(&bytes, b"new!");
        memory.remove_breakpoint(start + 4);
        assert!(memory.holds(start + 4, b"new!"));
    }
}

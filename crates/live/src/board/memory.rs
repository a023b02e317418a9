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
use crate::{Error, Result};

type Trap = &'static [u8];

/// `brk #0`
const BRK: Trap = &0xd420_0000u32.to_le_bytes();
/// For an A32, a narrow T32 and a wide T32 instruction. Armv7 kernels know only these undefined instructions, which an IT
/// block can skip. An arm64 kernel takes BKPT, which it cannot.
const AARCH32_TRAPS: [Trap; 3] = match cfg!(target_arch = "arm") {
    true => [&0xe7f0_01f0u32.to_le_bytes(), &0xde01u16.to_le_bytes(), &0xa000_f7f0u32.to_le_bytes()],
    false => [&0xe120_0070u32.to_le_bytes(), &0xbe00u16.to_le_bytes(), &0xbe00u16.to_le_bytes()],
};

#[derive(Clone)]
struct Planted {
    trap: Trap,
    /// The program's own bytes.
    original: Vec<u8>,
    is_for_gdb: bool,
    /// How many steps end here.
    steps: u32,
}

pub trait ReadMemory {
    /// Reads the program's own bytes, and returns how many there were.
    fn read(&self, address: Address, buffer: &mut [u8]) -> usize;
}

pub struct Memory {
    /// Unlike `process_vm_writev`, this writes to read-only code, and keeps the instruction cache coherent.
    file: File,
    pub is_32_bit: bool,
    planted: BTreeMap<Address, Planted>,
    /// The traps of this run's finished steps. Another thread may have hit one, or copied it to a child.
    retired: BTreeMap<Address, Planted>,
}

impl Memory {
    /// Good until the process calls exec.
    pub fn open(thread: ThreadId) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/{thread}/mem"))?;
        let is_32_bit = Auxv(&std::fs::read(format!("/proc/{thread}/auxv"))?).word_size() == 4;
        Ok(Self { file, is_32_bit, planted: BTreeMap::new(), retired: BTreeMap::new() })
    }

    /// One of up to four bytes.
    pub fn read_number(&self, address: Address, size: usize) -> Option<u32> {
        let mut bytes = [0; 4];
        (self.read(address, &mut bytes[..size]) == size).then(|| u32::from_le_bytes(bytes))
    }

    pub fn write(&mut self, address: Address, bytes: &[u8]) -> Result<()> {
        let touched = self.planted_in(address, bytes.len());
        let mut with_traps = bytes.to_vec();
        for (at, Planted { trap, .. }) in &touched {
            common_bytes(address, bytes.len(), *at, trap).for_each(|(to, from)| with_traps[to] = trap[from]);
        }
        let length = self.file.write_at(&with_traps, address.0).unwrap_or(0);
        for (at, mut planted) in touched {
            common_bytes(address, length, at, planted.trap).for_each(|(from, to)| planted.original[to] = bytes[from]);
            self.planted.insert(at, planted);
        }
        if length < bytes.len() {
            return Err(Error::UnwritableMemory(address + length as u64));
        }
        Ok(())
    }

    pub fn has_breakpoint(&self, address: Address) -> bool {
        self.planted.get(&address).is_some_and(|planted| planted.is_for_gdb)
    }

    pub fn has_breakpoints(&self) -> bool {
        !self.planted.is_empty()
    }

    /// `kind` is GDB's: for 32-bit Arm, 2 and 3 stand for T32.
    pub fn insert_breakpoint(&mut self, address: Address, kind: u8) -> Result<()> {
        let isa = match kind {
            _ if !self.is_32_bit => Isa::A64,
            2 | 3 => Isa::T32,
            _ => Isa::A32,
        };
        let planted = self.plant(Place { address, isa }).ok_or(BoardError::BadBreakpointAddress(address))?;
        planted.is_for_gdb = true;
        Ok(())
    }

    pub fn remove_breakpoint(&mut self, address: Address) {
        self.release(address, |planted| planted.is_for_gdb = false);
    }

    /// Where there can be no trap, the fetch will fault, and that ends the step.
    pub fn insert_step_trap(&mut self, place: Place) {
        self.plant(place).into_iter().for_each(|planted| planted.steps += 1);
    }

    pub fn remove_step_trap(&mut self, address: Address) {
        let removed = self.release(address, |planted| planted.steps = planted.steps.saturating_sub(1));
        self.retired.extend(removed.map(|planted| (address, planted)));
    }

    /// Whether a step has had a trap here since [`Self::forget_step_traps`].
    pub fn had_step_trap(&self, address: Address) -> bool {
        self.retired.contains_key(&address) || self.planted.get(&address).is_some_and(|planted| planted.steps > 0)
    }

    pub fn forget_step_traps(&mut self) {
        self.retired.clear();
    }

    fn plant(&mut self, Place { address, isa }: Place) -> Option<&mut Planted> {
        let trap = match isa {
            _ if !address.0.is_multiple_of(isa.alignment()) => return None,
            Isa::A64 => BRK,
            Isa::A32 => AARCH32_TRAPS[0],
            Isa::T32 => AARCH32_TRAPS[if self.read_number(address, 2)? < 0xe800 { 1 } else { 2 }],
        };
        if !self.planted.get(&address).is_some_and(|old| self.holds(address, old.trap)) {
            let original = self.read_number(address, trap.len())?.to_le_bytes()[..trap.len()].to_vec();
            self.file.write_all_at(trap, address.0).ok()?;
            self.planted.insert(address, Planted { trap, original, is_for_gdb: false, steps: 0 });
        }
        self.planted.get_mut(&address)
    }

    /// Takes the trap out, and returns it, if nobody needs it after `give_up`.
    fn release(&mut self, address: Address, give_up: impl FnOnce(&mut Planted)) -> Option<Planted> {
        let planted = self.planted.get_mut(&address)?;
        give_up(planted);
        if planted.is_for_gdb || planted.steps > 0 {
            return None;
        }
        self.planted.remove(&address).inspect(|planted| self.replace(address, planted.trap, &planted.original))
    }

    /// Takes the traps out of `memory`, which is this one or a forked copy, but does not forget them.
    pub fn lift_breakpoints(&self, memory: &Self) {
        for (&address, planted) in self.planted.iter().chain(&self.retired) {
            memory.replace(address, planted.trap, &planted.original);
        }
    }

    /// Undoes [`Self::lift_breakpoints`].
    pub fn plant_breakpoints(&self) {
        self.planted.iter().for_each(|(&address, planted)| self.replace(address, &planted.original, planted.trap));
    }

    /// Leaves alone an instruction that the program has unmapped or overwritten since.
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

    /// The traps that may touch `length` bytes at `address` and are still in place.
    fn planted_in(&self, address: Address, length: usize) -> Vec<(Address, Planted)> {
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

/// For each byte that a buffer at `address` shares with the trap `at`: its index in each.
fn common_bytes(address: Address, length: usize, at: Address, trap: Trap) -> impl Iterator<Item = (usize, usize)> {
    let indices = (0..trap.len()).map(move |index| ((at + index as u64 - address) as usize, index));
    indices.filter(move |&(index, _)| index < length)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three instructions of this process, with a breakpoint on the second.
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

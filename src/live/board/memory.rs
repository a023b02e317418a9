//! A process's memory, with software breakpoints in it that reads and writes do not see.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use gdbstub_target::{Error, Result, ThreadId};

use crate::image::Address;

/// `brk #0`
const BRK: [u8; 4] = 0xd420_0000u32.to_le_bytes();

pub struct Memory {
    /// Unlike `process_vm_writev`, this writes to read-only code, and keeps the instruction cache coherent.
    file: File,
    /// The program's own instruction at each breakpoint.
    originals: BTreeMap<Address, [u8; 4]>,
}

impl Memory {
    /// Good until the process calls exec.
    pub fn open(thread: ThreadId) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/{thread}/mem"))?;
        Ok(Self { file, originals: BTreeMap::new() })
    }

    pub fn read(&self, address: Address, buffer: &mut [u8]) -> usize {
        let length = self.file.read_at(buffer, address.0).unwrap_or(0);
        for (at, original) in self.planted_in(address, length) {
            for (in_buffer, in_instruction) in common_bytes(address, length, at) {
                buffer[in_buffer] = original[in_instruction];
            }
        }
        length
    }

    pub fn write(&mut self, address: Address, bytes: &[u8]) -> Result<()> {
        let planted = self.planted_in(address, bytes.len());
        let mut with_traps = bytes.to_vec();
        for &(at, _) in &planted {
            common_bytes(address, bytes.len(), at).for_each(|(to, from)| with_traps[to] = BRK[from]);
        }
        let length = self.file.write_at(&with_traps, address.0).unwrap_or(0);
        for (at, mut original) in planted {
            common_bytes(address, length, at).for_each(|(from, to)| original[to] = bytes[from]);
            self.originals.insert(at, original);
        }
        if length < bytes.len() {
            return Err(Error::Failed(format!("cannot write to memory at {}", address + length as u64)));
        }
        Ok(())
    }

    pub fn has_breakpoint(&self, address: Address) -> bool {
        self.originals.contains_key(&address)
    }

    pub fn has_breakpoints(&self) -> bool {
        !self.originals.is_empty()
    }

    pub fn insert_breakpoint(&mut self, address: Address) -> Result<()> {
        let mut original = [0; 4];
        if !address.0.is_multiple_of(4)
            || self.read(address, &mut original) < original.len()
            || self.file.write_all_at(&BRK, address.0).is_err()
        {
            return Err(Error::Failed(format!("cannot put a breakpoint at {address}")));
        }
        self.originals.insert(address, original);
        Ok(())
    }

    pub fn remove_breakpoint(&mut self, address: Address) {
        if let Some(original) = self.originals.remove(&address) {
            self.replace(address, BRK, original);
        }
    }

    /// Takes the traps out of `memory`, which is this one or a forked copy, but does not forget them.
    pub fn lift_breakpoints(&self, memory: &Self) {
        self.originals.iter().for_each(|(&address, &original)| memory.replace(address, BRK, original));
    }

    /// Undoes [`Self::lift_breakpoints`].
    pub fn plant_breakpoints(&self) {
        self.originals.iter().for_each(|(&address, &original)| self.replace(address, original, BRK));
    }

    /// Leaves alone an instruction that the program has unmapped or overwritten since.
    fn replace(&self, address: Address, old: [u8; 4], new: [u8; 4]) {
        if self.holds(address, old) {
            // What can be read and was written before fails only if the process is dying.
            let _ = self.file.write_all_at(&new, address.0);
        }
    }

    fn holds(&self, address: Address, instruction: [u8; 4]) -> bool {
        let mut found = [0; 4];
        self.file.read_exact_at(&mut found, address.0).is_ok() && found == instruction
    }

    /// The breakpoints that touch `length` bytes at `address` and are still in place, with what they hide.
    fn planted_in(&self, address: Address, length: usize) -> Vec<(Address, [u8; 4])> {
        let range = Address(address.0 & !3)..Address(address.0.saturating_add(length as u64));
        self.originals
            .range(range)
            .map(|(&at, &original)| (at, original))
            .filter(|&(at, _)| self.holds(at, BRK))
            .collect()
    }
}

/// For each byte that a buffer at `address` shares with the instruction `at`: its index in each.
fn common_bytes(address: Address, length: usize, at: Address) -> impl Iterator<Item = (usize, usize)> {
    (0..4).map(move |index| ((at + index as u64 - address) as usize, index)).filter(move |&(index, _)| index < length)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three instructions of this process, with a breakpoint on the second.
    fn with_breakpoint() -> (Vec<u32>, Memory, Address) {
        let code = vec![0x0403_0201u32, 0x0807_0605, 0x0c0b_0a09];
        let start = Address(code.as_ptr() as u64);
        let mut memory = Memory::open(ThreadId(std::process::id())).unwrap();
        memory.insert_breakpoint(start + 4).unwrap();
        (code, memory, start)
    }

    #[test]
    fn reads_and_writes_go_under_a_breakpoint() {
        let (_code, mut memory, start) = with_breakpoint();
        memory.insert_breakpoint(start + 4).unwrap();
        memory.write(start + 6, &[0xa, 0xb, 0xc]).unwrap();
        assert!(memory.holds(start + 4, BRK));

        let mut bytes = [0; 5];
        assert_eq!(memory.read(start + 5, &mut bytes), 5);
        assert_eq!(bytes, [6, 0xa, 0xb, 0xc, 0xa]);
        memory.remove_breakpoint(start + 4);
        assert!(memory.holds(start + 4, [5, 6, 0xa, 0xb]));
    }

    #[test]
    fn code_that_has_replaced_a_breakpoint_is_left_alone() {
        let (_code, mut memory, start) = with_breakpoint();
        memory.file.write_all_at(b"new!", start.0 + 4).unwrap();
        let mut bytes = [0; 4];
        memory.read(start + 4, &mut bytes);
        assert_eq!(&bytes, b"new!");
        memory.remove_breakpoint(start + 4);
        assert!(memory.holds(start + 4, *b"new!"));
    }
}

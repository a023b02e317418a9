//! QEMU's own account of the registers before each instruction.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::iter;
use std::path::Path;

use etmdb_core::aarch64::{self, PC, SP, x};
use etmdb_core::{Address, Registers};

/// The number of the system call in which the emulator holds a thread.
const PARK: u64 = 0x7_e7db;

pub struct Log {
    reader: BufReader<File>,
    next: Option<Registers>,
    line: String,
}

impl Log {
    pub fn open(path: &Path) -> Self {
        let mut log = Self { reader: BufReader::new(File::open(path).unwrap()), next: None, line: String::new() };
        log.advance();
        log
    }

    /// Returns the registers when the instruction at `pc` next ran. The log also has instructions that were only about
    /// to.
    pub fn next_at(&mut self, pc: Address) -> Registers {
        let entries = iter::repeat_with(|| self.advance().unwrap_or_else(|| panic!("the log ends before {pc}")));
        // A thread waits for its turn in a call of the emulator's own, the more often the busier the machine is.
        let the_programs = entries.filter(|entry| entry.get_u64(x(8)) != Some(PARK));
        let found = the_programs.take(1000).find(|entry| entry.get_u64(PC) == Some(pc.0));
        found.unwrap_or_else(|| panic!("the log does not go on at {pc}"))
    }

    /// Reads up to the start of the next entry, and returns the entry that this completes.
    fn advance(&mut self) -> Option<Registers> {
        let mut done = None;
        while done.is_none() {
            self.line.clear();
            if self.reader.read_line(&mut self.line).unwrap() == 0 {
                return self.next.take();
            } else if self.line.starts_with(" PC=") {
                done = Some(self.next.replace(Registers::default()));
            }
            for (name, digits) in self.line.split_ascii_whitespace().filter_map(|field| field.split_once('=')) {
                let register = match (name, name.split_at(1)) {
                    ("PC", _) => PC,
                    ("SP", _) => SP,
                    ("PSTATE", _) => aarch64::CPSR,
                    ("FPCR", _) => aarch64::FPCR,
                    ("FPSR", _) => aarch64::FPSR,
                    (_, ("X", n)) => x(n.parse().unwrap()),
                    (_, ("Q", n)) => aarch64::v(n.parse().unwrap()),
                    _ => continue,
                };
                let halves = digits.split(':').map(|half| u64::from_str_radix(half, 16).unwrap());
                self.next.as_mut().unwrap().set(register, halves.fold(0, |value, half| value << 64 | u128::from(half)));
            }
        }
        done.flatten()
    }
}

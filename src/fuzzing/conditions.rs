//! The bytecode of a breakpoint's condition, parsed and then evaluated.

use etmdb_core::{Address, Architecture, Condition, Register, ThreadState};
use gdbstub_target::Conditions;

use super::target::Target;

pub const CONDITIONS: Target = Target {
    run,
    seeds,
    words: &[b"\x21\0\0", b"\x16\x40", b"\x2a\xff", b"\x25\x80\0\0\0\0\0\0\0", b"\x22\xff\x16\x08\x05", b"\x32\x01"],
};

/// A thread whose every value follows from where it is kept.
struct Invented;

impl ThreadState for Invented {
    fn register(&mut self, register: Register) -> Option<u64> {
        Some(u64::MAX >> register.0)
    }

    fn read(&mut self, address: Address, buffer: &mut [u8]) -> bool {
        buffer.fill(address.0 as u8);
        !self.is_unmapped(address)
    }

    fn is_unmapped(&mut self, address: Address) -> bool {
        address.0 % 5 == 1
    }
}

fn run(input: &[u8]) -> bool {
    let packets = [String::from_utf8_lossy(input).into(), format!("X{:x},{}", input.len(), etmdb_image::hex(input))];
    let mut is_parsed = false;
    for architecture in [Architecture::BASE_AARCH64, Architecture::Arm] {
        for conditions in packets.iter().filter_map(|text| Conditions::parse(text, architecture)) {
            conditions.may_hold(&mut Invented);
            is_parsed = true;
        }
    }
    is_parsed
}

fn seeds() -> Vec<Vec<u8>> {
    const SEEDS: [&[u8]; 4] = [
        b"\x26\0\x1f\x22\x10\x02\x19\x16\x20\x22\x03\x07\x0e\x27",
        b"\x26\0\0\x2a\x20\x28\x20\0\x0c\x29\x22\x01\x22\x02\x22\x03\x33\x09\x2b\x0a\x12\x27",
        b"\x24\0\x41\0\0\x1a\x16\x40\x26\0\x01\x14\x20\0\0\x34\0\0\x01\0\x27",
        b"X3,220027X6,260001181327",
    ];
    SEEDS.map(Vec::from).into()
}

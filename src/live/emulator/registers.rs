//! Where the stub keeps each of our registers.

use gdbstub_target::{Error, Register, Registers, Result, ThreadId, aarch64};

use super::stub::Stub;
use crate::image::Address;

/// The bytes of the stub's `g` packet: x0 to x30, sp and pc, then 32 bits of PSTATE.
#[derive(Clone)]
pub struct Core(Vec<u8>);

impl Core {
    const SIZE: usize = 33 * 8 + 4;

    pub fn read(stub: &mut Stub, thread: ThreadId) -> Result<Self> {
        let mut bytes = stub.read_core(thread)?;
        if bytes.len() < Self::SIZE {
            return Err(Error::Failed("this QEMU does not emulate AArch64".into()));
        }
        bytes.truncate(Self::SIZE);
        Ok(Self(bytes))
    }

    pub fn write(&self, stub: &mut Stub, thread: ThreadId) -> Result<()> {
        stub.write_core(thread, &self.0)
    }

    pub fn holds(register: Register) -> bool {
        register <= aarch64::CPSR
    }

    pub fn get(&self, register: Register) -> u64 {
        little_endian(&self.0[Self::bytes_of(register)]) as u64
    }

    pub fn set(&mut self, register: Register, value: u64) {
        let bytes = &mut self.0[Self::bytes_of(register)];
        bytes.copy_from_slice(&value.to_le_bytes()[..bytes.len()]);
    }

    pub fn pc(&self) -> Address {
        Address(self.get(aarch64::PC))
    }

    fn bytes_of(register: Register) -> std::ops::Range<usize> {
        let start = usize::from(register.0) * 8;
        start..(start + 8).min(Self::SIZE)
    }
}

/// The stub's numbers for the registers outside [`Core`]. They vary with QEMU's version and the CPU model.
pub struct Layout(Vec<(Register, u32)>);

impl Layout {
    pub fn read(stub: &mut Stub) -> Result<Self> {
        let mut document = |name: &str| -> Result<String> {
            Ok(String::from_utf8_lossy(&stub.read_object("features", name, 2000)?).into())
        };
        let mut layout = Vec::new();
        let mut number = 0;
        for include in elements(&document("target.xml")?, "<xi:include ") {
            let Some(name) = attribute(include, " href") else { continue };
            for element in elements(&document(name)?, "<reg ") {
                number = attribute(element, " regnum").and_then(|text| text.parse().ok()).unwrap_or(number);
                layout.extend(attribute(element, " name").and_then(by_name).map(|register| (register, number)));
                number += 1;
            }
        }
        Ok(Self(layout))
    }

    pub fn has(&self, register: Register) -> bool {
        self.number(register).is_ok()
    }

    pub fn read_all(&self, stub: &mut Stub, thread: ThreadId, core: &Core) -> Result<Registers> {
        let mut registers = Registers::default();
        for register in (0..=aarch64::CPSR.0).map(Register) {
            registers.set(register, core.get(register));
        }
        for &(register, number) in &self.0 {
            registers.set(register, little_endian(&stub.read_register(thread, number)?));
        }
        Ok(registers)
    }

    pub fn write(&self, stub: &mut Stub, thread: ThreadId, register: Register, value: u128) -> Result<()> {
        let number = self.number(register)?;
        let mut bytes = stub.read_register(thread, number)?;
        bytes.iter_mut().zip(value.to_le_bytes()).for_each(|(old, new)| *old = new);
        stub.write_register(thread, number, &bytes)?;
        // The stub accepts writes to system registers, and ignores them.
        if register >= aarch64::TPIDR && stub.read_register(thread, number)? != bytes {
            return Err(Error::Failed("QEMU cannot change this register".into()));
        }
        Ok(())
    }

    fn number(&self, register: Register) -> Result<u32> {
        let found = self.0.iter().find(|(candidate, _)| *candidate == register);
        found.map(|(_, number)| *number).ok_or_else(|| Error::Failed("QEMU has no such register".into()))
    }
}

fn by_name(name: &str) -> Option<Register> {
    match name {
        "fpsr" => Some(aarch64::FPSR),
        "fpcr" => Some(aarch64::FPCR),
        "tpidr" | "TPIDR_EL0" => Some(aarch64::TPIDR),
        "pauth_dmask" => Some(aarch64::PAUTH_DMASK),
        "pauth_cmask" => Some(aarch64::PAUTH_CMASK),
        // With SVE, each V register is the low end of a Z register.
        _ => name.strip_prefix(['v', 'z'])?.parse().ok().filter(|&n| n < 32).map(aarch64::v),
    }
}

/// The low 128 bits.
fn little_endian(bytes: &[u8]) -> u128 {
    bytes.iter().take(16).rev().fold(0, |value, &byte| value << 8 | u128::from(byte))
}

/// The tags that begin with `opening`. QEMU writes its descriptions plainly enough to need no XML parser.
fn elements<'a>(document: &'a str, opening: &'a str) -> impl Iterator<Item = &'a str> {
    document.match_indices(opening).filter_map(|(start, _)| document[start..].split('>').next())
}

fn attribute<'a>(element: &'a str, name: &str) -> Option<&'a str> {
    element.split_once(&format!("{name}=\""))?.1.split('"').next()
}

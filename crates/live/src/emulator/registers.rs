//! Where the stub keeps each of our registers.

use etmdb_core::{Address, Architecture, Register, Registers, ThreadId, aarch64, arm};
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_image::auxv::{AT_HWCAP, Auxv, HWCAP_PACA};

use super::error::EmulatorError;
use super::stub::Stub;
use crate::Result;

/// The bytes of the stub's `g` packet: the general registers and the pc, then 32 bits of status.
#[derive(Clone)]
pub struct CoreRegisters {
    bytes: Vec<u8>,
    architecture: Architecture,
}

impl CoreRegisters {
    /// PSTATE.BTYPE, which would make an SVC in a guarded page trap.
    const BTYPE: u64 = 0b11 << 10;
    const IT_STATE: u64 = 0x0600_fc00;

    pub fn read(stub: &mut Stub, thread: ThreadId, architecture: Architecture) -> Result<Self> {
        let mut core = Self { bytes: stub.read_core(thread)?, architecture };
        let size = core.bytes_of(core.status()).end;
        if core.bytes.len() < size {
            return Err(EmulatorError::WrongArchitecture.into());
        }
        core.bytes.truncate(size);
        Ok(core)
    }

    pub fn write(&self, stub: &mut Stub, thread: ThreadId) -> Result<()> {
        stub.write_core(thread, &self.bytes)
    }

    /// Whether `register` is one of these.
    pub fn holds(&self, register: Register) -> bool {
        register <= self.status()
    }

    pub fn get(&self, register: Register) -> u64 {
        little_endian(&self.bytes[self.bytes_of(register)]) as u64
    }

    pub fn set(&mut self, register: Register, value: u64) {
        let place = self.bytes_of(register);
        self.bytes[place.clone()].copy_from_slice(&value.to_le_bytes()[..place.len()]);
    }

    pub fn pc(&self) -> Place {
        let isa = match self.architecture {
            Architecture::AArch64 { .. } => Isa::A64,
            Architecture::Arm if self.get(arm::CPSR) & u64::from(arm::CPSR_THUMB) != 0 => Isa::T32,
            Architecture::Arm => Isa::A32,
        };
        Place { address: Address(self.get(self.architecture.pc())), isa }
    }

    /// Returns the two registers that are sure to change when a handler is entered.
    pub fn pc_and_sp(&self) -> (Address, Address) {
        (self.pc().address, Address(self.get(self.architecture.sp())))
    }

    /// Returns the last 16 bytes of the general registers, which end with the pc.
    pub fn sample(&self) -> impl Iterator<Item = u32> {
        let end = self.bytes_of(self.architecture.pc()).end;
        self.bytes[end - 16..end].as_chunks().0.iter().copied().map(u32::from_le_bytes)
    }

    /// Goes back to the SVC that has just returned.
    pub fn restart_call(&mut self, first_argument: u64) {
        let Place { address, isa } = self.pc();
        self.set(Register(0), first_argument);
        self.set(self.architecture.pc(), (address - isa.alignment()).0);
    }

    /// Sets the registers so that the thread makes system call `number`, through the SVC at `svc`.
    pub fn prepare_call(&mut self, svc: Place, number: u64) {
        let status = self.get(self.status());
        let thumb = u64::from(arm::CPSR_THUMB);
        let changes = match svc.isa {
            Isa::A64 => [(aarch64::PC, svc.address.0), (aarch64::x(8), number), (aarch64::CPSR, status & !Self::BTYPE)],
            isa => {
                let status = status & !(Self::IT_STATE | thumb) | if isa == Isa::T32 { thumb } else { 0 };
                [(arm::PC, svc.address.0), (arm::r(7), number), (arm::CPSR, status)]
            }
        };
        for (register, value) in changes {
            self.set(register, value);
        }
    }

    /// Whether the plugin is sure to hear of the SVC at the pc, whose last halfword is `top`. It does not if the
    /// condition fails, nor of the calls that are private to 32-bit Arm.
    pub fn call_is_seen(&self, top: u16) -> bool {
        const FIRST_PRIVATE_CALL: u64 = 0xf_0000;
        let has_condition = match self.pc().isa {
            Isa::A64 => return true,
            Isa::A32 => top >> 12 != 0xe,
            Isa::T32 => self.get(arm::CPSR) & Self::IT_STATE != 0,
        };
        !has_condition && self.get(arm::r(7)) < FIRST_PRIVATE_CALL
    }

    fn status(&self) -> Register {
        match self.architecture {
            Architecture::AArch64 { .. } => aarch64::CPSR,
            Architecture::Arm => arm::CPSR,
        }
    }

    fn bytes_of(&self, register: Register) -> std::ops::Range<usize> {
        let size = self.architecture.pointer_size();
        let start = usize::from(register.0) * size;
        start..start + if register == self.status() { 4 } else { size }
    }
}

/// The stub's numbers for the registers outside [`CoreRegisters`]. They vary with QEMU's version and the CPU model.
#[derive(Clone)]
pub struct RegisterLayout {
    numbers: Vec<(Register, u32)>,
    /// The architecture, with the optional features that this QEMU gives the program.
    pub architecture: Architecture,
}

impl RegisterLayout {
    pub fn read(stub: &mut Stub, architecture: Architecture, auxv: Auxv<'_>) -> Result<Self> {
        let by_name = match architecture {
            Architecture::AArch64 { .. } => aarch64_register,
            Architecture::Arm => arm_register,
        };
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
        let architecture = match architecture {
            Architecture::AArch64 { .. } => Architecture::AArch64 {
                pointer_authentication: auxv.get(AT_HWCAP).is_some_and(|bits| bits & HWCAP_PACA != 0),
            },
            Architecture::Arm => Architecture::Arm,
        };
        Ok(Self { numbers: layout, architecture })
    }

    fn has(&self, register: Register) -> bool {
        self.number(register).is_ok()
    }

    pub fn read_all(&self, stub: &mut Stub, thread: ThreadId, core: &CoreRegisters) -> Result<Registers> {
        let mut registers = Registers::default();
        for register in (0..=core.status().0).map(Register) {
            registers.set(register, core.get(register));
        }
        if let Architecture::AArch64 { pointer_authentication: true } = self.architecture {
            // QEMU 7.2 lacks these. Its addresses have 48 bits.
            for mask in [aarch64::PAUTH_DMASK, aarch64::PAUTH_CMASK] {
                registers.set(mask, 0x007f_0000_0000_0000_u64);
            }
        }
        for &(register, number) in &self.numbers {
            registers.set(register, little_endian(&stub.read_register(thread, number)?));
        }
        Ok(registers)
    }

    pub fn write(&self, stub: &mut Stub, thread: ThreadId, register: Register, value: u128) -> Result<()> {
        let is_system = register >= if self.has(aarch64::FPSR) { aarch64::TPIDR } else { arm::TPIDRURO };
        let number = self.number(register)?;
        let mut bytes = stub.read_register(thread, number)?;
        for (old, new) in bytes.iter_mut().zip(value.to_le_bytes()) {
            *old = new;
        }
        stub.write_register(thread, number, &bytes)?;
        // The stub accepts writes to system registers, and ignores them.
        if is_system && stub.read_register(thread, number)? != bytes {
            return Err(EmulatorError::ReadOnlyRegister.into());
        }
        Ok(())
    }

    fn number(&self, register: Register) -> Result<u32> {
        let found = self.numbers.iter().find(|(candidate, _)| *candidate == register);
        found.map(|(_, number)| *number).ok_or_else(|| EmulatorError::NoSuchRegister.into())
    }
}

fn arm_register(name: &str) -> Option<Register> {
    match name {
        "fpscr" => Some(arm::FPSCR),
        "TPIDRURO" | "tpidruro" => Some(arm::TPIDRURO),
        _ => name.strip_prefix('d')?.parse().ok().filter(|&n| n < 32).map(arm::d),
    }
}

fn aarch64_register(name: &str) -> Option<Register> {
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

/// Returns the low 128 bits of a little-endian number.
fn little_endian(bytes: &[u8]) -> u128 {
    bytes.iter().take(16).rev().fold(0, |value, &byte| value << 8 | u128::from(byte))
}

/// Returns the tags that begin with `opening`. QEMU writes its descriptions plainly enough to need no XML parser.
fn elements<'a>(document: &'a str, opening: &'a str) -> impl Iterator<Item = &'a str> {
    document.match_indices(opening).filter_map(|(start, _)| document[start..].split('>').next())
}

fn attribute<'a>(element: &'a str, name: &str) -> Option<&'a str> {
    element.split_once(&format!("{name}=\""))?.1.split('"').next()
}

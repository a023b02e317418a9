//! Each architecture's registers, as GDB is told of them.

use std::fmt::Write;
use std::num::NonZeroUsize;

use etmdb_core::{Architecture, Register, Registers};

/// Registers that GDB knows by a feature's name. Numbers run on from one feature to the next.
struct Feature {
    name: &'static str,
    /// The XML that defines the types of its registers.
    types: String,
    /// Each register's name, size in bytes and type.
    registers: Vec<(String, usize, &'static str)>,
}

/// The registers of one architecture.
pub struct Layout {
    /// The target description.
    pub xml: String,
    /// The size of each register in bytes, by its number.
    sizes: Vec<usize>,
}

impl Layout {
    pub fn new(architecture: Architecture) -> Self {
        let (name, features) = match architecture {
            Architecture::AArch64 { pointer_authentication } => ("aarch64", aarch64_features(pointer_authentication)),
            Architecture::Arm => ("arm", arm_features()),
        };
        let mut xml = String::from(
            r#"<?xml version="1.0"?><!-- etmdb --><!DOCTYPE target SYSTEM "gdb-target.dtd"><target version="1.0">"#,
        );
        let _ = write!(xml, "<architecture>{name}</architecture><osabi>GNU/Linux</osabi>");
        for feature in &features {
            let _ = write!(xml, r#"<feature name="org.gnu.gdb.{}">{}"#, feature.name, feature.types);
            for (name, size, kind) in &feature.registers {
                let _ = write!(xml, r#"<reg name="{name}" bitsize="{}" type="{kind}"/>"#, 8 * size);
            }
            xml += "</feature>";
        }
        xml += "</target>";
        Self { xml, sizes: features.iter().flat_map(|feature| &feature.registers).map(|(_, size, _)| *size).collect() }
    }

    /// Returns the size of a register in bytes, or `None` if there is no such register.
    pub fn size(&self, register: Register) -> Option<usize> {
        self.sizes.get(usize::from(register.0)).copied()
    }

    /// Returns the reply to a `g` packet.
    pub fn serialize(&self, registers: &Registers) -> RegisterBytes {
        let bytes = self.sizes.iter().zip(0..).flat_map(|(&size, number)| {
            let value = registers.get(Register(number)).map(u128::to_le_bytes);
            (0..size).map(move |index| value.map(|bytes| bytes[index]))
        });
        RegisterBytes(bytes.collect())
    }

    /// Returns the bytes of each register that is known, to send with a stop.
    pub fn known_values(&self, registers: &Registers) -> Vec<(RegisterNumber, Vec<u8>)> {
        let mut values = Vec::new();
        for (&size, number) in self.sizes.iter().zip(0..) {
            if let Some(value) = registers.get(Register(number)) {
                values.push((RegisterNumber(number), value.to_le_bytes()[..size].to_vec()));
            }
        }
        values
    }

    /// Returns the registers of a `G` packet, as far as it has them whole.
    pub fn deserialize(&self, bytes: &RegisterBytes) -> Vec<(Register, u128)> {
        let mut bytes = bytes.0.iter().flatten().copied();
        let registers = self.sizes.iter().zip(0..).map_while(|(&size, number)| {
            let value: Vec<u8> = bytes.by_ref().take(size).collect();
            (value.len() == size).then(|| (Register(number), little_endian(&value)))
        });
        registers.collect()
    }
}

/// Returns the number that these bytes make, the least significant first.
pub fn little_endian(bytes: &[u8]) -> u128 {
    bytes.iter().rfold(0, |value, &byte| value << 8 | u128::from(byte))
}

fn named(registers: &[(&str, usize, &'static str)]) -> Vec<(String, usize, &'static str)> {
    registers.iter().map(|&(name, size, kind)| (name.to_owned(), size, kind)).collect()
}

fn arm_features() -> Vec<Feature> {
    let mut core: Vec<_> = (0..13).map(|n| (format!("r{n}"), 4, "uint32")).collect();
    core.extend(named(&[("sp", 4, "data_ptr"), ("lr", 4, "int"), ("pc", 4, "code_ptr"), ("cpsr", 4, "int")]));
    let mut vfp: Vec<_> = (0..32).map(|n| (format!("d{n}"), 8, "ieee_double")).collect();
    vfp.extend(named(&[("fpscr", 4, "int")]));
    let tls = named(&[("tpidruro", 4, "data_ptr")]);
    // With arm.neon, GDB offers the Q registers as views of the D registers.
    let features = [("arm.core", core), ("arm.vfp", vfp), ("arm.neon", Vec::new()), ("arm.tls", tls)];
    features.into_iter().map(|(name, registers)| Feature { name, types: String::new(), registers }).collect()
}

fn aarch64_features(pointer_authentication: bool) -> Vec<Feature> {
    let mut core: Vec<_> = (0..31).map(|n| (format!("x{n}"), 8, "int")).collect();
    core.extend(named(&[("sp", 8, "data_ptr"), ("pc", 8, "code_ptr"), ("cpsr", 4, "cpsr_flags")]));
    let mut fpu: Vec<_> = (0..32).map(|n| (format!("v{n}"), 16, "aarch64v")).collect();
    fpu.extend(named(&[("fpsr", 4, "int"), ("fpcr", 4, "int")]));

    let flags = [("SP", 0, 0), ("EL", 2, 3), ("F", 6, 6), ("I", 7, 7), ("A", 8, 8), ("D", 9, 9), ("BTYPE", 10, 11)];
    let flags = flags.into_iter().chain([("SS", 21, 21), ("V", 28, 28), ("C", 29, 29), ("Z", 30, 30), ("N", 31, 31)]);
    let flags: String =
        flags.map(|(name, start, end)| format!(r#"<field name="{name}" start="{start}" end="{end}"/>"#)).collect();

    let mut features = vec![
        Feature {
            name: "aarch64.core",
            types: format!(r#"<flags id="cpsr_flags" size="4">{flags}</flags>"#),
            registers: core,
        },
        Feature { name: "aarch64.fpu", types: vector_types(), registers: fpu },
        Feature { name: "aarch64.tls", types: String::new(), registers: named(&[("tpidr", 8, "data_ptr")]) },
    ];
    if pointer_authentication {
        let registers = named(&[("pauth_dmask", 8, "int"), ("pauth_cmask", 8, "int")]);
        features.push(Feature { name: "aarch64.pauth", types: String::new(), registers });
    }
    features
}

/// Returns the views of a SIMD register, so that `$v0.d.f[1]` means what it does in a native GDB.
fn vector_types() -> String {
    let lanes =
        [('d', 64, "ieee_double"), ('s', 32, "ieee_single"), ('h', 16, "ieee_half"), ('b', 8, ""), ('q', 128, "")];
    let mut xml = String::new();
    let mut views = String::new();
    for (lane, bits, float) in lanes {
        let mut fields = String::new();
        for (name, kind) in [('f', float.to_owned()), ('u', format!("uint{bits}")), ('s', format!("int{bits}"))] {
            if !kind.is_empty() {
                let _ = write!(xml, r#"<vector id="v{lane}{name}" type="{kind}" count="{}"/>"#, 128 / bits);
                let _ = write!(fields, r#"<field name="{name}" type="v{lane}{name}"/>"#);
            }
        }
        let _ = write!(xml, r#"<union id="vn{lane}">{fields}</union>"#);
        let _ = write!(views, r#"<field name="{lane}" type="vn{lane}"/>"#);
    }
    format!(r#"{xml}<union id="aarch64v">{views}</union>"#)
}

/// The one architecture that `gdbstub` is told of, since the layout is chosen at run time.
pub enum AnyArchitecture {}

impl gdbstub::arch::Arch for AnyArchitecture {
    type Usize = u64;
    type Registers = RegisterBytes;
    type BreakpointKind = usize;
    type RegId = RegisterNumber;
}

/// A register's number in the target description.
#[derive(Clone, Copy, Debug)]
pub struct RegisterNumber(u16);

impl gdbstub::arch::RegId for RegisterNumber {
    fn from_raw_id(id: usize) -> Option<(Self, Option<NonZeroUsize>)> {
        Some((Self(id.try_into().ok()?), None))
    }

    fn to_raw_id(&self) -> Option<usize> {
        Some(self.0.into())
    }
}

/// The body of a `g` packet. `None` is a byte that is unavailable.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RegisterBytes(Vec<Option<u8>>);

impl gdbstub::arch::Registers for RegisterBytes {
    type ProgramCounter = u64;

    /// Returns zero, since `gdbstub` never asks for this.
    fn pc(&self) -> u64 {
        0
    }

    fn gdb_serialize(&self, write_byte: impl FnMut(Option<u8>)) {
        self.0.iter().copied().for_each(write_byte);
    }

    fn gdb_deserialize(&mut self, bytes: &[u8]) -> Result<(), ()> {
        self.0 = bytes.iter().copied().map(Some).collect();
        Ok(())
    }
}

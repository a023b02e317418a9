//! Instructions as people read them.

use capstone::arch::arm::{ArchExtraMode, ArchMode};
use capstone::prelude::*;
use etmdb_core::Address;
use etmdb_decode::isa::{self, Isa};
use etmdb_image::AddressSpace;

/// Turns instructions into text.
///
/// Each instruction set has dialects to try in order, since Armv8 dropped instructions and M-profile has its own.
pub struct Disassembler(Vec<(Isa, Capstone)>);

impl Disassembler {
    pub fn new() -> std::io::Result<Self> {
        let arm =
            |mode, extra: &[ArchExtraMode]| Capstone::new().arm().mode(mode).extra_mode(extra.iter().copied()).build();
        let dialects = [
            (Isa::A64, Capstone::new().arm64().mode(arch::arm64::ArchMode::Arm).build()),
            (Isa::A32, arm(ArchMode::Arm, &[ArchExtraMode::V8])),
            (Isa::A32, arm(ArchMode::Arm, &[])),
            (Isa::T32, arm(ArchMode::Thumb, &[ArchExtraMode::V8])),
            (Isa::T32, arm(ArchMode::Thumb, &[])),
            (Isa::T32, arm(ArchMode::Thumb, &[ArchExtraMode::MClass])),
        ];
        let dialects: Result<_, _> = dialects.into_iter().map(|(isa, built)| built.map(|one| (isa, one))).collect();
        dialects.map(Self).map_err(|error| std::io::Error::other(format!("cannot start the disassembler: {error}")))
    }

    /// Returns the mnemonic and operands of the instruction at an address, or its bits if no dialect knows it.
    pub fn text(&self, space: &AddressSpace, address: Address, isa: Isa) -> String {
        let Some(opcode) = isa.fetch(space, address) else { return "(no code)".into() };
        // An instruction in an IT block takes its condition from the IT.
        let start = if isa == Isa::T32 { isa::it_before(space, address).unwrap_or(address) } else { address };
        let mut bytes = vec![0; (address + opcode.size - start) as usize];
        space.read(start, &mut bytes);
        let text = self.0.iter().filter(|(dialect, _)| *dialect == isa).find_map(|(_, capstone)| {
            let decoded = capstone.disasm_all(&bytes, start.0).ok()?;
            let one = decoded.last().filter(|one| one.address() == address.0)?;
            Some(match (one.mnemonic()?, one.op_str()?) {
                (mnemonic, "") => mnemonic.into(),
                (mnemonic, operands) => format!("{mnemonic}\t{operands}"),
            })
        });
        text.unwrap_or_else(|| format!(".inst\t{:#01$x}", opcode.bits, 2 + 2 * opcode.size as usize))
    }
}

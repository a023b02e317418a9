//! Instructions as people read them.

use capstone::prelude::*;

use crate::image::{Address, AddressSpace};

pub struct Disassembler(Capstone);

impl Disassembler {
    pub fn new() -> std::io::Result<Self> {
        let capstone = Capstone::new().arm64().mode(arch::arm64::ArchMode::Arm).build();
        capstone.map(Self).map_err(|error| std::io::Error::other(format!("cannot start the disassembler: {error}")))
    }

    pub fn text(&self, space: &AddressSpace, address: Address) -> String {
        let Some(opcode) = space.word(address) else { return "(no code)".into() };
        let decoded = self.0.disasm_count(&opcode.to_le_bytes(), address.0, 1).ok();
        match decoded.as_deref().and_then(|decoded| decoded.first()).and_then(|one| one.mnemonic().zip(one.op_str())) {
            Some((mnemonic, "")) => mnemonic.into(),
            Some((mnemonic, operands)) => format!("{mnemonic}\t{operands}"),
            None => format!(".inst\t{opcode:#010x}"),
        }
    }
}

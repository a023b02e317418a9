//! Decodes A32 and T32 instructions with Capstone.

use capstone::arch::arm::ArchMode;
use capstone::prelude::*;
use etmdb_core::Address;
use etmdb_decode::isa::{self, Isa, Opcode, P0, P0Options};
use etmdb_image::AddressSpace;

pub struct Instruction {
    pub opcode: Opcode,
    pub p0: Option<P0>,
    pub conditional: bool,
    pub name: String,
    pub operands: String,
}

pub struct Reader<'a> {
    space: &'a AddressSpace,
    isa: Isa,
    capstone: Capstone,
}

impl<'a> Reader<'a> {
    pub fn new(space: &'a AddressSpace, isa: Isa) -> Option<Self> {
        let mode = if isa == Isa::T32 { ArchMode::Thumb } else { ArchMode::Arm };
        Some(Self { space, isa, capstone: Capstone::new().arm().mode(mode).build().ok()? })
    }

    pub fn at(&self, address: Address) -> Option<Instruction> {
        let opcode = self.isa.fetch(self.space, address)?;
        let bytes = self.space.bytes_at(address).get(..opcode.size as usize)?;
        let decoded = self.capstone.disasm_count(bytes, address.0, 1).ok()?;
        let conditional = match self.isa {
            Isa::T32 => isa::it_before(self.space, address).is_some(),
            _ => opcode.bits >> 28 < 0xe,
        };
        Some(Instruction {
            opcode,
            p0: self.isa.classify(self.space, opcode, address, P0Options::default()),
            conditional,
            name: self.capstone.insn_name(decoded.first()?.id())?,
            operands: decoded.first()?.op_str()?.into(),
        })
    }

    /// The targets of a switch whose table follows it.
    pub fn cases(&self, branch: &Instruction, end: Address) -> Vec<Address> {
        let mut cases = Vec::new();
        if branch.name.starts_with("tb") && branch.operands.starts_with("[pc") {
            let width = if branch.name == "tbh" { 2 } else { 1 };
            let (mut entry, mut first_case) = (end, end + 0x400);
            let mut bytes = [0; 2];
            while entry < first_case && self.space.read(entry, &mut bytes[..width]) == width {
                let case = end + 2 * u64::from(u16::from_le_bytes(bytes));
                entry = entry + width as u64;
                // An odd number of bytes is padded with a zero.
                if case >= entry {
                    first_case = first_case.min(case);
                    cases.push(case);
                }
            }
        } else if branch.name == "add" && branch.operands.starts_with("pc, pc") && self.isa == Isa::A32 {
            let is_branch = |address: &Address| self.space.word(*address).is_some_and(|opcode| opcode >> 24 == 0xea);
            cases.extend((1..).map(|index| end + 4 * index).take_while(is_branch));
        }
        cases
    }
}

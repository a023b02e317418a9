//! Decodes A32 and T32 instructions with Capstone.

use capstone::arch::arm::{ArchMode, ArmOperand, ArmOperandType, ArmReg, ArmShift};
use capstone::prelude::*;
use etmdb_core::Address;
use etmdb_decode::isa::{self, Isa, Opcode, P0, P0Options};
use etmdb_image::AddressSpace;

/// The number of the stack pointer.
pub const SP: u16 = 13;
/// The number of the link register.
pub const LR: u16 = 14;
const PC: u16 = 15;

/// An operand, in as much detail as following a frame takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// One of r0 to r15, not shifted.
    Core(u16),
    /// One of d0 to d31.
    Double,
    /// A constant, with its sign.
    Immediate(i64),
    /// An address in a base register, plus an offset that is `None` if it is not constant.
    Memory { base: u16, offset: Option<i64> },
    /// Anything else.
    Other,
}

impl Operand {
    fn new(operand: ArmOperand) -> Self {
        match operand.op_type {
            ArmOperandType::Reg(_) if operand.shift != ArmShift::Invalid => Self::Other,
            ArmOperandType::Reg(id) if (ArmReg::ARM_REG_D0..=ArmReg::ARM_REG_D31).contains(&id.0.into()) => {
                Self::Double
            }
            ArmOperandType::Reg(id) => core_register(id).map_or(Self::Other, Self::Core),
            ArmOperandType::Imm(value) if operand.subtracted => Self::Immediate(-i64::from(value).abs()),
            ArmOperandType::Imm(value) => Self::Immediate(value.into()),
            ArmOperandType::Mem(memory) => {
                let offset = (memory.index() == RegId::INVALID_REG).then_some(memory.disp().into());
                core_register(memory.base()).map_or(Self::Other, |base| Self::Memory { base, offset })
            }
            _ => Self::Other,
        }
    }
}

/// Returns the number of one of r0 to r15.
fn core_register(id: RegId) -> Option<u16> {
    match u32::from(id.0) {
        id @ ArmReg::ARM_REG_R0..=ArmReg::ARM_REG_R12 => Some((id - ArmReg::ARM_REG_R0) as u16),
        ArmReg::ARM_REG_SP => Some(SP),
        ArmReg::ARM_REG_LR => Some(LR),
        ArmReg::ARM_REG_PC => Some(PC),
        _ => None,
    }
}

/// What an instruction does, in a form that is the same for A32 and T32.
pub struct Operation {
    /// Capstone's name for the kind of instruction, which has no condition and no suffix for the width.
    pub(crate) name: String,
    /// The operands, in the order of the assembly language.
    pub(crate) operands: Vec<Operand>,
    /// Whether the base register is updated. Capstone may leave this unset where a post-index shows it.
    pub(crate) writes_back: bool,
}

impl Operation {
    fn decode(capstone: &Capstone, bytes: &[u8], address: Address) -> Option<Self> {
        let decoded = capstone.disasm_count(bytes, address.0, 1).ok()?;
        let instruction = decoded.first()?;
        let detail = capstone.insn_detail(instruction).ok()?;
        let detail = detail.arch_detail();
        let detail = detail.arm()?;
        let name = capstone.insn_name(instruction.id())?;
        let mut operands: Vec<_> = detail.operands().map(Operand::new).collect();
        // Capstone drops the sign of the post-index of these, which only A32 has. Bit 23 is clear if it is negative.
        if matches!(name.as_str(), "ldrht" | "ldrsbt" | "ldrsht" | "strht")
            && let [_, _, Operand::Immediate(amount)] = &mut operands[..]
            && bytes[2] & 0x80 == 0
        {
            *amount = -amount.abs();
        }
        Some(Self { name, operands, writes_back: detail.writeback() })
    }

    /// Returns whether the name starts with any of these.
    pub fn is_any(&self, families: &[&str]) -> bool {
        families.iter().any(|family| self.name.starts_with(family))
    }
}

/// An instruction at its place in the code.
pub struct Instruction {
    /// Its bits and its size.
    pub opcode: Opcode,
    /// How the trace shows it, if it is a branch or the like.
    pub p0: Option<P0>,
    /// Whether it has a condition, of its own or from an IT block.
    pub(crate) conditional: bool,
    /// What it does.
    pub operation: Operation,
}

/// Reads the instructions of one instruction set from an address space.
pub struct Reader<'a> {
    space: &'a AddressSpace,
    isa: Isa,
    capstone: Capstone,
}

impl<'a> Reader<'a> {
    /// Returns a reader, or `None` if the instruction set cannot be disassembled.
    pub fn new(space: &'a AddressSpace, isa: Isa) -> Option<Self> {
        let mode = if isa == Isa::T32 { ArchMode::Thumb } else { ArchMode::Arm };
        Some(Self { space, isa, capstone: Capstone::new().arm().mode(mode).detail(true).build().ok()? })
    }

    /// Returns the instruction at an address, if there is a valid one.
    pub fn at(&self, address: Address) -> Option<Instruction> {
        let opcode = self.isa.fetch(self.space, address)?;
        let bytes = self.space.bytes_at(address).get(..opcode.size as usize)?;
        let operation = Operation::decode(&self.capstone, bytes, address)?;
        let conditional = match self.isa {
            Isa::T32 => isa::it_before(self.space, address).is_some(),
            _ => opcode.bits >> 28 < 0xe,
        };
        Some(Instruction {
            opcode,
            p0: self.isa.classify(self.space, opcode, address, P0Options::default()),
            conditional,
            operation,
        })
    }

    /// Returns the targets of a switch whose table follows its `branch`, which ends at `end`.
    pub(crate) fn cases(&self, branch: &Instruction, end: Address) -> Vec<Address> {
        let operation = &branch.operation;
        let mut cases = Vec::new();
        if operation.is_any(&["tb"]) && matches!(operation.operands[..], [Operand::Memory { base: PC, .. }]) {
            let width = if operation.name == "tbh" { 2 } else { 1 };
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
        } else if operation.name == "add"
            && operation.operands.starts_with(&[Operand::Core(PC); 2])
            && self.isa == Isa::A32
        {
            let is_branch = |address: &Address| self.space.word(*address).is_some_and(|opcode| opcode >> 24 == 0xea);
            cases.extend((1..).map(|index| end + 4 * index).take_while(is_branch));
        }
        cases
    }
}

#[cfg(test)]
mod tests {
    use super::Operand::{Core, Double, Immediate, Memory};
    use super::*;

    #[test]
    fn operands_keep_their_signs() {
        let capstone = Capstone::new().arm().mode(ArchMode::Arm).detail(true).build().unwrap();
        let at_sp = |offset| Memory { base: SP, offset: Some(offset) };
        let cases: [(u32, &str, &[Operand]); 4] = [
            (0xe52d_7008, "str", &[Core(7), at_sp(-8)]),
            (0xe41d_7008, "ldr", &[Core(7), at_sp(0), Immediate(-8)]),
            (0xe07d_34b5, "ldrht", &[Core(3), at_sp(0), Immediate(-0x45)]),
            (0xed8d_8b02, "vstr", &[Double, at_sp(8)]),
        ];
        for (opcode, name, operands) in cases {
            let found = Operation::decode(&capstone, &opcode.to_le_bytes(), Address(0)).unwrap();
            assert_eq!((found.name.as_str(), &found.operands[..]), (name, operands));
        }
    }
}

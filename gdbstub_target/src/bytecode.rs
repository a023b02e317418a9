//! Parses and checks the bytecode of an agent expression, as the appendix of that name in GDB's manual defines it.

use etmdb_core::{Architecture, Register, aarch64, arm};

/// An operation that takes two values and leaves one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    DivideSigned,
    DivideUnsigned,
    RemainderSigned,
    RemainderUnsigned,
    ShiftLeft,
    ShiftRightSigned,
    ShiftRightUnsigned,
    And,
    Or,
    Xor,
    Equal,
    LessSigned,
    LessUnsigned,
}

impl Binary {
    /// Returns the result, or `None` where C leaves it undefined.
    pub fn apply(self, a: u64, b: u64) -> Option<u64> {
        let (signed_a, signed_b, count) = (a.cast_signed(), b.cast_signed(), u32::try_from(b).ok());
        Some(match self {
            Self::Add => a.wrapping_add(b),
            Self::Subtract => a.wrapping_sub(b),
            Self::Multiply => a.wrapping_mul(b),
            Self::DivideSigned => signed_a.checked_div(signed_b)?.cast_unsigned(),
            Self::DivideUnsigned => a.checked_div(b)?,
            Self::RemainderSigned => signed_a.checked_rem(signed_b)?.cast_unsigned(),
            Self::RemainderUnsigned => a.checked_rem(b)?,
            Self::ShiftLeft => a.checked_shl(count?)?,
            Self::ShiftRightSigned => signed_a.checked_shr(count?)?.cast_unsigned(),
            Self::ShiftRightUnsigned => a.checked_shr(count?)?,
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::Equal => (a == b).into(),
            Self::LessSigned => (signed_a < signed_b).into(),
            Self::LessUnsigned => (a < b).into(),
        })
    }
}

/// One instruction of the stack machine. The target of a jump is an index into the instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Constant(u64),
    Register(Register),
    /// Replaces an address with the number of this many bytes that is there.
    Load(usize),
    Binary(Binary),
    LogicalNot,
    Complement,
    /// Extends the sign of a number of this many bits, of which there are 1 to 64.
    SignExtend(u32),
    /// Clears all but this many bits, of which there are 1 to 64.
    ZeroExtend(u32),
    /// Pushes a copy of the value that is this far below the top.
    Pick(usize),
    Pop,
    /// Puts the top value under the others of this many.
    Rotate(usize),
    Jump(usize),
    JumpIfTrue(usize),
    End,
    /// An instruction that is well formed, but whose result is left to GDB: tracing, printing and floating point.
    Unsupported,
}

/// Returns the instructions of an expression, or `None` if it is malformed.
pub fn parse(bytes: &[u8], architecture: Architecture) -> Option<Vec<Op>> {
    let (mut ops, mut offsets, mut rest) = (Vec::new(), Vec::new(), bytes);
    while !rest.is_empty() {
        offsets.push(bytes.len() - rest.len());
        ops.push(take_op(&mut rest, architecture)?);
    }
    for op in &mut ops {
        if let Op::Jump(target) | Op::JumpIfTrue(target) = op {
            *target = offsets.binary_search(target).ok()?;
        }
    }
    matches!(ops.last()?, Op::End | Op::Jump(_)).then_some(ops)
}

/// Removes the first instruction. The target of a jump is still an offset in bytes.
fn take_op(bytes: &mut &[u8], architecture: Architecture) -> Option<Op> {
    use Binary::*;
    let opcode = *bytes.split_off_first()?;
    let mut operand = |size| take_number(bytes, size);
    let width = |bits: u64| (bits > 0).then_some(bits.min(64) as u32);
    Some(match opcode {
        0x02 => Op::Binary(Add),
        0x03 => Op::Binary(Subtract),
        0x04 => Op::Binary(Multiply),
        0x05 => Op::Binary(DivideSigned),
        0x06 => Op::Binary(DivideUnsigned),
        0x07 => Op::Binary(RemainderSigned),
        0x08 => Op::Binary(RemainderUnsigned),
        0x09 => Op::Binary(ShiftLeft),
        0x0a => Op::Binary(ShiftRightSigned),
        0x0b => Op::Binary(ShiftRightUnsigned),
        0x0e => Op::LogicalNot,
        0x0f => Op::Binary(And),
        0x10 => Op::Binary(Or),
        0x11 => Op::Binary(Xor),
        0x12 => Op::Complement,
        0x13 => Op::Binary(Equal),
        0x14 => Op::Binary(LessSigned),
        0x15 => Op::Binary(LessUnsigned),
        0x16 => Op::SignExtend(width(operand(1)?)?),
        0x17..=0x1a => Op::Load(1 << (opcode - 0x17)),
        0x20 => Op::JumpIfTrue(operand(2)? as usize),
        0x21 => Op::Jump(operand(2)? as usize),
        0x22..=0x25 => Op::Constant(operand(1 << (opcode - 0x22))?),
        0x26 => read_of(Register(operand(2)? as u16), architecture),
        0x27 => Op::End,
        0x28 => Op::Pick(0),
        0x29 => Op::Pop,
        0x2a => Op::ZeroExtend(width(operand(1)?)?),
        0x2b => Op::Rotate(2),
        0x32 => Op::Pick(operand(1)? as usize),
        0x33 => Op::Rotate(3),
        // `float`, `trace`, the loads and conversions of floating point, and `tracenz`.
        0x01 | 0x0c | 0x1b..=0x1f | 0x2f => Op::Unsupported,
        // `trace_quick`.
        0x0d => operand(1).and(Some(Op::Unsupported))?,
        // `getv`, `setv`, `tracev` and `trace16`.
        0x2c..=0x2e | 0x30 => operand(2).and(Some(Op::Unsupported))?,
        // `printf` has a count of arguments, and then a format with its length.
        0x34 => {
            let length = operand(1).and(operand(2))?;
            bytes.split_off(..length as usize).and(Some(Op::Unsupported))?
        }
        _ => return None,
    })
}

/// Removes an operand of `size` bytes, the most significant first.
fn take_number(bytes: &mut &[u8], size: usize) -> Option<u64> {
    Some(bytes.split_off(..size)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

/// Returns the instruction that reads a register. Only general ones are read, because GDB compiles a cast of a number
/// in a floating-point register as if that held an integer.
fn read_of(register: Register, architecture: Architecture) -> Op {
    let last = if architecture.is_aarch32() { arm::CPSR } else { aarch64::CPSR };
    if register <= last { Op::Register(register) } else { Op::Unsupported }
}

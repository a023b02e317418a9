//! Micro-operations, and the loop that runs them.

use etmdb_core::Address;

use crate::algebra::{Comparison, Function};
use crate::forward::memory::{Memory, UNTAGGED};
use crate::forward::registers::Slots;

/// An index into [`Slots`].
pub type Slot = u8;

/// What a [`MicroOp`] computes. The comments name its fields, and `k` is its constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `k`
    Constant,
    /// `a + k`
    AddConstant,
    /// `a + k`, in 32 bits
    AddConstant32,
    /// `a & k`
    AndConstant,
    /// `a | k`
    OrConstant,
    /// `a ^ k`
    XorConstant,
    /// `(a + (b << shift)) & k`, and likewise for the next five
    Add,
    Sub,
    Mul,
    And,
    Or,
    Xor,
    /// `(a << shift) & k`
    LslConstant,
    /// `(a >> shift) & k`
    LsrConstant,
    /// `((a << c) >> shift) & k`, signed. Here `c` is a number, and no slot.
    AsrConstant,
    /// `a << b`, and likewise for the next two
    Lsl,
    Lsr,
    Asr,
    Equal,
    /// `b` if `a` is not zero, and otherwise `c`
    Select,
    /// The flags of `a + b`, in `shift` bits
    AddFlags,
    /// The flags of `a - b`, in `shift` bits
    SubFlags,
    /// The flags of `a - k`, in `shift` bits
    SubConstantFlags,
    /// Bit `a` of `k`
    Holds,
    /// The block's function number `k`, of `a`, `b` and `c`
    Call,
    /// A load from `a + k`, of so many bits
    Load8,
    Load16,
    Load32,
    Load64,
    /// A store of `b` at `a + k`, of so many bits
    Store8,
    Store16,
    Store32,
    Store64,
}

impl Kind {
    pub const LOADS: [Self; 4] = [Self::Load8, Self::Load16, Self::Load32, Self::Load64];
    pub const STORES: [Self; 4] = [Self::Store8, Self::Store16, Self::Store32, Self::Store64];

    /// Whether it may meet something unknown, and so stop its block.
    pub fn may_stop(self) -> bool {
        self == Self::Call || Self::LOADS.contains(&self) || Self::STORES.contains(&self)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MicroOp {
    pub kind: Kind,
    pub to: Slot,
    pub a: Slot,
    pub b: Slot,
    pub c: Slot,
    pub shift: u8,
    /// The index of its instruction in the block.
    pub instruction: u16,
    pub constant: u64,
}

/// How the last instruction of a block chooses the next.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    /// It goes to this address.
    Jump(Address),
    /// It goes to the first of `targets` if these bits of a slot are all zero, and otherwise to the second.
    Test { slot: Slot, mask: u64, targets: [Address; 2] },
    /// It goes to the address in a slot.
    Indirect(Slot),
}

impl Ending {
    #[inline(always)]
    pub fn next(&self, slots: &Slots) -> Address {
        match *self {
            Self::Jump(target) => target,
            Self::Test { slot, mask, ref targets } => targets[usize::from(slots[usize::from(slot)] & mask != 0)],
            Self::Indirect(slot) => Address(slots[usize::from(slot)] & UNTAGGED),
        }
    }
}

/// Runs operations until one meets something unknown. Returns the index of that one's instruction.
#[inline(always)]
pub fn run(ops: &[MicroOp], functions: &[Function], slots: &mut Slots, memory: &mut Memory) -> Option<u16> {
    for op in ops {
        let Some(result) = evaluate(op, functions, slots, memory) else { return Some(op.instruction) };
        slots[usize::from(op.to)] = result;
    }
    None
}

#[inline(always)]
fn evaluate(op: &MicroOp, functions: &[Function], slots: &Slots, memory: &mut Memory) -> Option<u64> {
    let (a, k, shift) = (slots[usize::from(op.a)], op.constant, u32::from(op.shift));
    let (b, c) = (|| slots[usize::from(op.b)], || slots[usize::from(op.c)]);
    let shifted = || b().wrapping_shl(shift);
    let flags = |subtracts, b| Comparison { subtracts, width: op.shift }.evaluate(a, b);
    let address = a.wrapping_add(k);
    Some(match op.kind {
        Kind::Constant => k,
        Kind::AddConstant => address,
        Kind::AddConstant32 => (address as u32).into(),
        Kind::AndConstant => a & k,
        Kind::OrConstant => a | k,
        Kind::XorConstant => a ^ k,
        Kind::Add => a.wrapping_add(shifted()) & k,
        Kind::Sub => a.wrapping_sub(shifted()) & k,
        Kind::Mul => a.wrapping_mul(shifted()) & k,
        Kind::And => a & shifted() & k,
        Kind::Or => (a | shifted()) & k,
        Kind::Xor => (a ^ shifted()) & k,
        Kind::LslConstant => a.wrapping_shl(shift) & k,
        Kind::LsrConstant => a.wrapping_shr(shift) & k,
        Kind::AsrConstant => (a.wrapping_shl(op.c.into()) as i64).wrapping_shr(shift) as u64 & k,
        Kind::Lsl => a.wrapping_shl(b() as u32),
        Kind::Lsr => a.wrapping_shr(b() as u32),
        Kind::Asr => (a as i64).wrapping_shr(b() as u32) as u64,
        Kind::Equal => (a == b()).into(),
        Kind::Select => std::hint::select_unpredictable(a != 0, b(), c()),
        Kind::AddFlags => flags(false, b()),
        Kind::SubFlags => flags(true, b()),
        Kind::SubConstantFlags => flags(true, k),
        Kind::Holds => k >> (a & 15) & 1,
        Kind::Call => functions[k as usize](a, b(), c())?,
        Kind::Load8 => memory.try_load::<1>(address, op.instruction)?,
        Kind::Load16 => memory.try_load::<2>(address, op.instruction)?,
        Kind::Load32 => memory.try_load::<4>(address, op.instruction)?,
        Kind::Load64 => memory.try_load::<8>(address, op.instruction)?,
        Kind::Store8 => memory.try_store::<1>(address, b(), op.instruction).map(|()| 0)?,
        Kind::Store16 => memory.try_store::<2>(address, b(), op.instruction).map(|()| 0)?,
        Kind::Store32 => memory.try_store::<4>(address, b(), op.instruction).map(|()| 0)?,
        Kind::Store64 => memory.try_store::<8>(address, b(), op.instruction).map(|()| 0)?,
    })
}

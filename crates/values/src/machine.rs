//! What an instruction acts on: registers and memory whose values may not be known.

use super::algebra::{Bits, Function, Graph, Op, Value, ones};

/// An index into a [`RegisterFile`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reg(pub u8);

impl Reg {
    pub const LR: Self = Self(30);
    pub const SP: Self = Self(31);
    pub const NZCV: Self = Self(32);
    pub const FPCR: Self = Self(33);
    pub const TPIDR: Self = Self(34);
    pub const DCZID: Self = Self(35);
    /// The first argument of the last system call, whose result has taken its place in x0.
    pub const ORIG_X0: Self = Self(36);
    /// How many system calls the thread has made, by the count of the log that recorded them.
    pub const CALLS: Self = Self(37);
    pub const COUNT: usize = 38 + 64;

    pub const fn x(n: u32) -> Self {
        Self(n as u8)
    }

    /// The low or the high 64 bits of a SIMD and floating-point register.
    pub const fn v(n: u32, half: u32) -> Self {
        Self((38 + 2 * n + half) as u8)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }

    /// Its DWARF number, if a function must preserve it for its caller.
    pub fn preserved(self) -> Option<u16> {
        let vector = (8..16).find(|&n| Self::v(n, 0) == self).map(|n| 64 + n as u16);
        if (19..=30).contains(&self.0) { Some(self.0.into()) } else { vector }
    }
}

pub type RegisterFile<T> = [T; Reg::COUNT];

/// An access to at most eight bytes.
#[derive(Clone, Copy)]
pub struct Access {
    pub address: Value,
    pub size: u32,
    /// The register that is moved whole, if the address is relative to sp. That may be a save or a restore.
    pub spills: Option<Reg>,
}

impl Access {
    pub fn new(address: Value, size: u32) -> Self {
        Self { address, size, spills: None }
    }
}

pub trait Machine {
    fn graph(&mut self) -> &mut Graph;

    fn get(&mut self, register: Reg) -> Value;

    fn set(&mut self, register: Reg, value: Value);

    /// Zero-extended.
    fn load(&mut self, access: Access) -> Value;

    /// Happens if `condition` is 1. `value` has no bits beyond the size.
    fn store_if(&mut self, condition: Value, access: Access, value: Value);

    /// Zeroes a range or, if `is_zeroed` is false, may write anything in it.
    fn fill(&mut self, address: Value, length: u64, is_zeroed: bool);

    /// The instruction may have written anywhere.
    fn scribble(&mut self);

    /// The bits of a pointer that authentication may change.
    fn signature_bits(&self) -> u64;

    fn store(&mut self, access: Access, value: Value) {
        let value = self.truncate(value, 8 * access.size);
        self.store_if(Value::of(1), access, value);
    }

    fn forget(&mut self, register: Reg) {
        let value = self.graph().unknown();
        self.set(register, value);
    }

    fn unknown(&mut self, width: u32) -> Value {
        self.graph().partly(Bits::at_most(ones(width)))
    }

    #[inline]
    fn op(&mut self, op: Op, a: Value, b: Value) -> Value {
        self.graph().apply(op, [a, b, Value::ZERO])
    }

    #[inline]
    fn op_with(&mut self, op: Op, a: Value, constant: impl Into<u64>) -> Value {
        self.op(op, a, Value::of(constant.into()))
    }

    fn call(&mut self, function: Function, operands: [Value; 3]) -> Value {
        self.graph().apply(Op::Function(function), operands)
    }

    fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Value {
        self.graph().apply(Op::Select, [condition, then, otherwise])
    }

    #[inline]
    fn truncate(&mut self, value: Value, width: u32) -> Value {
        match value.constant() {
            Some(constant) => Value::of(constant & ones(width)),
            None => self.op_with(Op::And, value, ones(width)),
        }
    }

    fn sign_extend(&mut self, value: Value, width: u32) -> Value {
        if width == 64 || self.graph().bits(value).max() >> (width - 1) == 0 {
            return value;
        }
        let raised = self.op_with(Op::Lsl, value, 64 - width);
        self.op_with(Op::Asr, raised, 64 - width)
    }

    /// Extends the low `width` bits to 64.
    fn extend(&mut self, value: Value, width: u32, is_signed: bool) -> Value {
        if is_signed { self.sign_extend(value, width) } else { self.truncate(value, width) }
    }

    fn field(&mut self, value: Value, low: u32, width: u32) -> Value {
        let lowered = self.op_with(Op::Lsr, value, low);
        self.truncate(lowered, width)
    }

    /// The bits of `new` where `mask` is set, and those of `old` elsewhere.
    fn merge(&mut self, old: Value, new: Value, mask: Value) -> Value {
        let inverse = self.op_with(Op::Xor, mask, u64::MAX);
        let (old, new) = (self.op(Op::And, old, inverse), self.op(Op::And, new, mask));
        self.op(Op::Or, old, new)
    }

    fn insert(&mut self, old: Value, new: Value, low: u32, width: u32) -> Value {
        let raised = self.op_with(Op::Lsl, new, low);
        self.merge(old, raised, Value::of(ones(width) << low))
    }
}

//! What an instruction acts on: registers and memory, holding values of the machine's own type.

use std::ops::Range;

use super::registers::Reg;
use crate::algebra::{Function, KnownBits, Op, Word, ones};

/// An access to at most eight bytes, at an address of type `V`.
#[derive(Clone, Copy)]
pub struct Access<V> {
    pub address: V,
    pub size: u32,
    /// The register that is moved whole, if the address is relative to sp. That may be a save or a restore.
    pub spills: Option<Reg>,
}

impl<V> Access<V> {
    pub fn new(address: V, size: u32) -> Self {
        Self { address, size, spills: None }
    }
}

/// What a memory copy or set writes.
#[derive(Clone, Copy)]
pub enum BulkSource<V> {
    /// The bytes that were at this address when it began.
    Memory(V),
    /// This byte, throughout.
    Byte(V),
    Unknown,
}

/// A memory copy or set, which takes three instructions.
#[derive(Clone, Copy)]
pub struct BulkWrite<V> {
    pub destination: V,
    pub source: BulkSource<V>,
    pub length: u64,
}

/// The most bytes that [`Machine::end_bulk_write`] writes word by word.
pub const LONGEST_BULK_WRITE: u64 = 1 << 20;

/// The registers, memory and arithmetic that the instructions are written in terms of.
///
/// An implementation supplies the primitives. The provided methods are built from those, and need no overriding.
pub trait Machine {
    /// A 64-bit number as this machine holds it.
    type Value: Word;

    /// Returns the result of an operation. Those that take fewer than three operands ignore the rest.
    fn apply(&mut self, op: Op, operands: [Self::Value; 3]) -> Self::Value;

    /// Returns a new value whose low `width` bits are not known. The others are zero.
    fn unknown(&mut self, width: u32) -> Self::Value;

    /// Returns what is known of a value so far.
    fn known_bits(&self, value: Self::Value) -> KnownBits;

    /// Takes note of bits that the architecture guarantees a value to have.
    fn assume(&mut self, value: Self::Value, bits: KnownBits);

    /// Returns a register's value.
    fn get(&mut self, register: Reg) -> Self::Value;

    /// Writes a register.
    fn set(&mut self, register: Reg, value: Self::Value);

    /// Returns the value in memory, zero-extended.
    fn load(&mut self, access: Access<Self::Value>) -> Self::Value;

    /// Stores a value if `condition` is 1. The value has no bits beyond the size.
    fn store_if(&mut self, condition: Self::Value, access: Access<Self::Value>, value: Self::Value);

    /// Zeroes a range or, if `is_zeroed` is false, may write anything in it.
    fn fill(&mut self, address: Self::Value, length: u64, is_zeroed: bool);

    /// Notes that the instruction may have written anywhere.
    fn clobber_memory(&mut self);

    /// Returns the bits of a pointer that authentication may change.
    ///
    /// If bit 55 is not among them, they must be exactly those of a program's pointers, to both code and data.
    fn signature_bits(&self) -> u64;

    /// Returns what MRS reads from a system register that no [`Reg`] holds. `name` is bits 19 to 5 of the instruction.
    fn system_register(&mut self, _name: u32) -> Self::Value {
        self.unknown(64)
    }

    /// Returns 0 if the store-exclusive that is running succeeds, and 1 if it fails.
    fn exclusive_status(&mut self) -> Self::Value {
        self.unknown(1)
    }

    /// Whether the machine holds so many values that SIMD instructions should be treated as unmodelled.
    fn is_over_budget(&self) -> bool {
        false
    }

    /// Whether SIMD instructions should use few operations, each on 64 bits. Otherwise the commonest go lane by lane,
    /// so that a lane that is not known spoils no other, and results say something of their operands.
    fn prefers_whole_words(&self) -> bool {
        false
    }

    /// Keeps aside the bytes that a memory copy is about to both read and overwrite. By default they are lost.
    fn set_aside(&mut self, _overlap: Range<u64>) {}

    /// Puts back what [`Self::set_aside`] has kept of the same range, for the end of the copy to read.
    fn put_back(&mut self, _overlap: Range<u64>) {}

    /// Starts a memory copy or set. Until it ends, any part of the destination may have been written.
    fn begin_bulk_write(&mut self, write: BulkWrite<Self::Value>) {
        if write.length > 0 {
            self.fill(write.destination, write.length, false);
        }
    }

    /// Completes a memory copy or set.
    fn end_bulk_write(&mut self, write: BulkWrite<Self::Value>) {
        if write.length > LONGEST_BULK_WRITE || self.is_over_budget() {
            return;
        }
        let mut stores = Vec::new();
        let mut offset = 0;
        while offset < write.length {
            let size = 1 << (write.length - offset).min(8).ilog2();
            let value = match write.source {
                BulkSource::Memory(source) => self.load(Access::new(source.plus(offset), size)),
                BulkSource::Byte(byte) => self.op_with(Op::Mul, byte, u64::MAX / 0xff),
                BulkSource::Unknown => return,
            };
            stores.push((Access::new(write.destination.plus(offset), size), value));
            offset += u64::from(size);
        }
        for (access, value) in stores {
            self.store(access, value);
        }
    }

    /// Stores the low bytes of a value.
    fn store(&mut self, access: Access<Self::Value>, value: Self::Value) {
        let value = self.truncate(value, 8 * access.size);
        self.store_if(Self::Value::of(1), access, value);
    }

    /// Makes a register unknown.
    fn forget(&mut self, register: Reg) {
        let value = self.unknown(64);
        self.set(register, value);
    }

    /// Applies an operation to two values.
    #[inline]
    fn op(&mut self, op: Op, a: Self::Value, b: Self::Value) -> Self::Value {
        self.apply(op, [a, b, Self::Value::ZERO])
    }

    /// Applies an operation to a value and a constant.
    #[inline]
    fn op_with(&mut self, op: Op, a: Self::Value, constant: impl Into<u64>) -> Self::Value {
        self.op(op, a, Self::Value::of(constant.into()))
    }

    fn call(&mut self, function: Function, operands: [Self::Value; 3]) -> Self::Value {
        self.apply(Op::Function(function), operands)
    }

    /// Calls a function of two operands that never falls as the first rises, as long as neither is negative.
    fn call_rising(&mut self, function: Function, first: Self::Value, second: Self::Value) -> Self::Value {
        self.call(function, [first, second, second])
    }

    /// Returns `then` if `condition` is 1, and `otherwise` if it is 0.
    fn select(&mut self, condition: Self::Value, then: Self::Value, otherwise: Self::Value) -> Self::Value {
        self.apply(Op::Select, [condition, then, otherwise])
    }

    /// Returns the low `width` bits.
    #[inline]
    fn truncate(&mut self, value: Self::Value, width: u32) -> Self::Value {
        match value.constant() {
            Some(constant) => Self::Value::of(constant & ones(width)),
            None => self.op_with(Op::And, value, ones(width)),
        }
    }

    fn sign_extend(&mut self, value: Self::Value, width: u32) -> Self::Value {
        if width == 64 || self.known_bits(value).max() >> (width - 1) == 0 {
            return value;
        }
        let raised = self.op_with(Op::Lsl, value, 64 - width);
        self.op_with(Op::Asr, raised, 64 - width)
    }

    /// Extends the low `width` bits to 64.
    fn extend(&mut self, value: Self::Value, width: u32, is_signed: bool) -> Self::Value {
        if is_signed { self.sign_extend(value, width) } else { self.truncate(value, width) }
    }

    /// Returns `width` bits, from bit `low` up.
    fn field(&mut self, value: Self::Value, low: u32, width: u32) -> Self::Value {
        let lowered = self.op_with(Op::Lsr, value, low);
        self.truncate(lowered, width)
    }

    /// Returns the bits of `new` where `mask` is set, and those of `old` elsewhere.
    fn merge(&mut self, old: Self::Value, new: Self::Value, mask: Self::Value) -> Self::Value {
        let inverse = self.op_with(Op::Xor, mask, u64::MAX);
        let (old, new) = (self.op(Op::And, old, inverse), self.op(Op::And, new, mask));
        self.op(Op::Or, old, new)
    }

    /// Returns `old` with `width` bits, from bit `low` up, replaced by the low bits of `new`.
    fn insert(&mut self, old: Self::Value, new: Self::Value, low: u32, width: u32) -> Self::Value {
        let raised = self.op_with(Op::Lsl, new, low);
        self.merge(old, raised, Self::Value::of(ones(width) << low))
    }
}

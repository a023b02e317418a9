//! The machine that the instructions under test run on.

use etmdb_capture::VECTOR_LENGTH;

use super::cases::{DATA, PC, initial_word};
use crate::algebra::{Graph, KnownBits, Op, Value, Word, ones};
use crate::semantics::{Access, Machine, Reg, RegisterFile};

/// A symbolic machine for a few instructions. Memory is concrete, and what is stored in it is looked at only in the
/// end.
pub struct TestMachine {
    pub graph: Graph,
    pub registers: RegisterFile<Value>,
    stores: Vec<(Value, u64, Option<Value>, Value)>,
    is_clobbered: bool,
    prefers_whole_words: bool,
    vector_length: u64,
}

impl Machine for TestMachine {
    type Value = Value;

    #[inline]
    fn apply(&mut self, op: Op, operands: [Value; 3]) -> Value {
        self.graph.apply(op, operands)
    }

    fn unknown(&mut self, width: u32) -> Value {
        self.graph.new_value(KnownBits::at_most(ones(width)))
    }

    #[inline]
    fn known_bits(&self, value: Value) -> KnownBits {
        self.graph.bits(value)
    }

    fn assume(&mut self, value: Value, bits: KnownBits) {
        self.graph.learn(value, bits);
    }

    fn get(&mut self, register: Reg) -> Value {
        self.registers[register.index()]
    }

    fn set(&mut self, register: Reg, value: Value) {
        self.registers[register.index()] = value;
    }

    fn load(&mut self, access: Access<Value>) -> Value {
        let read = |address: u64, size, _| {
            let byte = |at: u64| match at & u64::MAX >> 8 {
                at @ DATA..0x2000_1000 => Some(initial_word((at - DATA) / 8) >> (at % 8 * 8) & 0xff),
                at => (PC + 4..PC + 0x2000).contains(&at).then_some(0),
            };
            (0..size).map(|index| Some(byte(address.wrapping_add(index))? << (8 * index))).sum()
        };
        let value = self.call(read, [access.address, Value::of(access.size.into()), Value::ZERO]);
        self.truncate(value, 8 * access.size)
    }

    fn store_if(&mut self, condition: Value, access: Access<Value>, value: Value) {
        self.stores.push((access.address, access.size.into(), Some(value), condition));
    }

    fn fill(&mut self, address: Value, length: u64, is_zeroed: bool) {
        self.stores.push((address, length, is_zeroed.then_some(Value::ZERO), Value::of(1)));
    }

    fn clobber_memory(&mut self) {
        self.is_clobbered = true;
    }

    fn signature_bits(&self) -> u64 {
        0x7f << 48
    }

    fn system_register(&mut self, name: u32) -> Value {
        if name == VECTOR_LENGTH { Value::of(self.vector_length) } else { self.unknown(64) }
    }

    fn prefers_whole_words(&self) -> bool {
        self.prefers_whole_words
    }
}

impl TestMachine {
    pub fn new(graph: Graph, registers: RegisterFile<Value>, prefers_whole_words: bool, vector_length: u64) -> Self {
        Self { graph, registers, stores: Vec::new(), is_clobbered: false, prefers_whole_words, vector_length }
    }

    /// Returns the checksum of memory after the stores, or `None` if its contents are not known.
    pub fn checksum(&self) -> Option<u64> {
        if self.is_clobbered {
            return None;
        }
        // Each word, and which of its bytes are not known.
        let mut words: [(u64, u8); 512] = std::array::from_fn(|index| (initial_word(index as u64), 0));
        for &(address, size, value, condition) in &self.stores {
            if self.graph.constant(condition)? == 0 {
                continue;
            }
            let start = (self.graph.constant(address)? & u64::MAX >> 8).checked_sub(DATA)?;
            let bits = value.map_or(KnownBits::UNKNOWN, |value| self.graph.bits(value));
            for index in 0..size {
                let (at, byte) = (start + index, bits.byte(index as u32 % 8));
                let (word, unknown) = words.get_mut(usize::try_from(at / 8).ok()?)?;
                *word = *word & !(0xff << (at % 8 * 8)) | u64::from(byte.unwrap_or(0)) << (at % 8 * 8);
                *unknown = *unknown & !(1 << (at % 8)) | u8::from(byte.is_none()) << (at % 8);
            }
        }
        let mix =
            |sum: u64, &(word, unknown)| (unknown == 0).then(|| sum.wrapping_add(word).wrapping_mul(0x100_0000_01b3));
        words.iter().try_fold(0, mix)
    }
}

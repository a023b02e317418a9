//! Unknown numbers, what has been learnt of them, and the operations between them.
//!
//! Numbers that differ by a known amount form a class. So a pointer into a frame, or to a field, keeps its meaning
//! though its base is not known. The constants are one such class.

use super::bits::KnownBits;
use super::op::{Op, Word};
use super::value::{Class, Value};

/// One unknown number, in a union-find forest whose edges carry offsets.
#[derive(Clone, Copy)]
struct Node {
    /// The value that it equals. A class's own node equals itself.
    equals: Value,
    bits: KnownBits,
    /// How many nodes the class has.
    size: u32,
    is_stack: bool,
    is_thread_pointer: bool,
    /// Whether it is the thread pointer plus an unknown number.
    is_thread_local: bool,
}

impl Node {
    fn new(equals: Value, bits: KnownBits, size: u32) -> Self {
        Self { equals, bits, size, is_stack: false, is_thread_pointer: false, is_thread_local: false }
    }
}

/// An operation that has been applied, kept so that facts can flow through it later.
#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub op: Op,
    pub operands: [Value; 3],
    pub result: Value,
}

/// All the unknown numbers of a window. The methods that apply operations to them are in `inference`.
pub struct Graph {
    nodes: Vec<Node>,
    pub(super) operations: Vec<Operation>,
    has_learnt: bool,
    is_contradicted: bool,
}

impl Default for Graph {
    fn default() -> Self {
        let zero = Node::new(Value::ZERO, KnownBits::exactly(0), u32::MAX);
        Self { nodes: vec![zero], operations: Vec::new(), has_learnt: false, is_contradicted: false }
    }
}

impl Graph {
    /// How many unknowns there may be before results are no longer tied to their operands. Only vector code gets near
    /// it.
    const CAPACITY: usize = 400_000;

    /// Returns a new value of which nothing is known.
    pub fn unknown(&mut self) -> Value {
        self.new_value(KnownBits::UNKNOWN)
    }

    /// Returns a new value with these bits, which is a constant if they are all known.
    pub fn new_value(&mut self, bits: KnownBits) -> Value {
        if let Some(constant) = bits.exact() {
            return Value::of(constant);
        }
        let value = Value { class: Class(self.nodes.len() as u32), offset: 0 };
        self.nodes.push(Node::new(value, bits, 1));
        value
    }

    /// Whether operations are no longer recorded.
    pub fn is_full(&self) -> bool {
        self.nodes.len() >= Self::CAPACITY
    }

    fn node(&mut self, class: Class) -> &mut Node {
        &mut self.nodes[class.0 as usize]
    }

    /// Returns the same number, in terms of the class that it now belongs to.
    #[inline]
    pub fn resolve(&self, mut value: Value) -> Value {
        while value.class != Class::CONSTANTS {
            let equals = self.nodes[value.class.0 as usize].equals;
            if equals.class == value.class {
                break;
            }
            value = equals.plus(value.offset);
        }
        value
    }

    /// Returns the number, if all of it is known.
    #[inline]
    pub fn constant(&self, value: Value) -> Option<u64> {
        self.resolve(value).constant()
    }

    /// Returns `a - b`, if they are of one class.
    pub fn difference(&self, a: Value, b: Value) -> Option<u64> {
        let (a, b) = (self.resolve(a), self.resolve(b));
        (a.class == b.class).then(|| a.offset.wrapping_sub(b.offset))
    }

    /// Returns what is known of a value.
    #[inline]
    pub fn bits(&self, value: Value) -> KnownBits {
        let Value { class, offset } = self.resolve(value);
        match class {
            Class::CONSTANTS => KnownBits::exactly(offset),
            _ => self.nodes[class.0 as usize].bits.plus(KnownBits::exactly(offset)),
        }
    }

    /// Adds to what is known of a value. Bits that disagree with those known are a contradiction.
    pub fn learn(&mut self, value: Value, bits: KnownBits) {
        let Value { class, offset } = self.resolve(value);
        let (old, new) = (self.node(class).bits, bits.minus(KnownBits::exactly(offset)));
        if old.differs_from(new) || class == Class::CONSTANTS && bits.differs_from(KnownBits::exactly(offset)) {
            self.is_contradicted = true;
        } else if new.known & !old.known != 0 {
            self.has_learnt = true;
            let node = self.node(class);
            node.bits = old.with(new);
            node.equals = node.bits.exact().map_or(node.equals, Value::of);
        }
    }

    /// Learns that two values are equal, which joins their classes.
    pub fn equate(&mut self, a: Value, b: Value) {
        let (mut a, mut b) = (self.resolve(a), self.resolve(b));
        if a.class == b.class {
            self.is_contradicted |= a.offset != b.offset;
            return;
        }
        // The smaller class joins the larger, which keeps `resolve` short.
        if self.node(a.class).size > self.node(b.class).size {
            (a, b) = (b, a);
        }
        let (joining, equals) = (*self.node(a.class), b.plus(a.offset.wrapping_neg()));
        self.node(a.class).equals = equals;
        let kept = self.node(b.class);
        kept.size = kept.size.saturating_add(joining.size);
        kept.is_stack |= joining.is_stack;
        kept.is_thread_pointer |= joining.is_thread_pointer;
        kept.is_thread_local |= joining.is_thread_local;
        self.has_learnt = true;
        self.learn(equals, joining.bits);
    }

    /// Notes that the value has been a stack pointer.
    pub fn mark_as_stack(&mut self, value: Value) {
        self.node(self.resolve(value).class).is_stack = true;
    }

    /// Whether a value of the class has been a stack pointer.
    pub fn is_stack(&self, class: Class) -> bool {
        self.nodes[class.0 as usize].is_stack
    }

    /// Notes that the value has been a thread pointer.
    pub fn mark_as_thread_pointer(&mut self, value: Value) {
        self.node(self.resolve(value).class).is_thread_pointer = true;
    }

    /// Whether a class lies at an unknown distance from a thread pointer that is not known either.
    pub fn is_thread_local(&self, class: Class) -> bool {
        class != Class::CONSTANTS && self.nodes[class.0 as usize].is_thread_local
    }

    /// Marks the result of an addition as thread-local, if either operand is a thread pointer that is not known.
    #[inline]
    pub(super) fn track_thread_local(&mut self, a: Value, b: Value, sum: Value) {
        let is_thread_pointer =
            |Value { class, .. }| class != Class::CONSTANTS && self.nodes[class.0 as usize].is_thread_pointer;
        if is_thread_pointer(a) || is_thread_pointer(b) {
            self.node(sum.class).is_thread_local = true;
        }
    }

    /// Returns how many operations have been recorded, which is how a caller names a point among them.
    pub fn operation_count(&self) -> usize {
        self.operations.len()
    }

    /// Returns whether anything has been learnt since the last call.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_learnt)
    }

    /// Notes that the facts cannot all be true.
    pub fn contradict(&mut self) {
        self.is_contradicted = true;
    }

    /// Whether the facts cannot all be true, and so none of the results may be used.
    pub fn is_contradicted(&self) -> bool {
        self.is_contradicted
    }
}

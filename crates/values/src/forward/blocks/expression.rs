//! What one instruction computes, as expressions of the registers before it.

use etmdb_core::Address;

use crate::algebra::{KnownBits, Op, Word};
use crate::forward::registers::RegisterMask;
use crate::semantics::a64::{self, Opcode};
use crate::semantics::{Access, Machine, Reg};

/// A node's value plus a constant, or the constant alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    /// An index into [`Expressions::nodes`].
    pub node: Option<usize>,
    pub offset: u64,
}

impl Word for Term {
    const ZERO: Self = Self { node: None, offset: 0 };

    fn of(constant: u64) -> Self {
        Self { node: None, offset: constant }
    }

    fn plus(self, constant: u64) -> Self {
        Self { offset: self.offset.wrapping_add(constant), ..self }
    }

    fn constant(self) -> Option<u64> {
        self.node.is_none().then_some(self.offset)
    }
}

#[derive(Clone, Copy)]
pub enum Node {
    /// A register as it is before the instruction.
    Input(Reg),
    /// An operation. A commutative one has no constant as its first operand.
    Op(Op, [Term; 3]),
    /// The result of the [`Transfer::Load`] that names this node.
    Loaded,
}

#[derive(Clone, Copy)]
pub enum Transfer {
    Load(Access<Term>, usize),
    Store(Access<Term>, Term),
}

/// A [`Machine`] that notes what one instruction does.
#[derive(Default)]
pub struct Expressions {
    pub nodes: Vec<Node>,
    /// Its accesses to memory, in order.
    pub transfers: Vec<Transfer>,
    /// The last value that it gives each register that it writes.
    pub outputs: Vec<(Reg, Term)>,
    /// Whether it does something that only the partial machine can. The other fields are then meaningless.
    pub needs_partial_machine: bool,
    signature_bits: u64,
}

impl Expressions {
    pub fn new(signature_bits: u64) -> Self {
        Self { signature_bits, ..Self::default() }
    }

    /// Returns the registers that it reads.
    pub fn inputs(&self) -> impl Iterator<Item = Reg> {
        self.nodes.iter().filter_map(|node| if let Node::Input(register) = node { Some(*register) } else { None })
    }

    /// Returns the operation that a term is the very result of.
    pub fn operation(&self, term: Term) -> Option<(Op, [Term; 3])> {
        match self.nodes[term.node?] {
            Node::Op(op, operands) if term.offset == 0 => Some((op, operands)),
            _ => None,
        }
    }

    fn add(&mut self, node: Node) -> Term {
        self.nodes.push(node);
        Term { node: Some(self.nodes.len() - 1), offset: 0 }
    }
}

/// Takes a set of doubtful registers past an instruction. What it loads is doubtful if `is_load_doubtful`.
pub fn spread_doubt(doubtful: &mut RegisterMask, opcode: u32, pc: Address, is_load_doubtful: bool) {
    let mut expressions = Expressions::default();
    a64::execute(&mut expressions, Opcode(opcode), pc);
    let mut nodes: Vec<bool> = Vec::new();
    let has_doubtful_input = expressions.inputs().any(|register| doubtful.contains(register));
    for node in &expressions.nodes {
        nodes.push(match *node {
            Node::Input(register) => doubtful.contains(register),
            Node::Op(_, operands) => operands.iter().any(|term| term.node.is_some_and(|index| nodes[index])),
            Node::Loaded => is_load_doubtful || expressions.needs_partial_machine && has_doubtful_input,
        });
    }
    for (register, term) in expressions.outputs {
        if term.node.is_some_and(|index| nodes[index]) {
            doubtful.insert(register);
        } else {
            doubtful.remove(register);
        }
    }
}

impl Machine for Expressions {
    type Value = Term;

    fn apply(&mut self, op: Op, [a, b, c]: [Term; 3]) -> Term {
        match (op, a.constant(), b.constant(), c.constant()) {
            (_, Some(a), Some(b), Some(c)) => op.evaluate([a, b, c]).map_or_else(|| self.unknown(64), Term::of),
            (Op::Select, Some(0), ..) => c,
            (Op::Select, Some(_), ..) => b,
            (Op::Add | Op::Mul | Op::And | Op::Or | Op::Xor | Op::Equal, Some(_), None, _) => self.apply(op, [b, a, c]),
            (Op::Add, _, Some(b), _) => a.plus(b),
            (Op::Sub, _, Some(b), _) => a.plus(b.wrapping_neg()),
            (Op::Or | Op::Xor | Op::Lsl | Op::Lsr | Op::Asr, _, Some(0), _) | (Op::And, _, Some(u64::MAX), _) => a,
            (Op::And, _, Some(0), _) => Term::ZERO,
            _ => self.add(Node::Op(op, [a, b, c])),
        }
    }

    fn unknown(&mut self, _: u32) -> Term {
        self.needs_partial_machine = true;
        self.add(Node::Loaded)
    }

    fn known_bits(&self, value: Term) -> KnownBits {
        value.constant().map_or(KnownBits::UNKNOWN, KnownBits::exactly)
    }

    fn assume(&mut self, _: Term, _: KnownBits) {}

    fn get(&mut self, register: Reg) -> Term {
        match self.outputs.iter().find(|(written, _)| *written == register) {
            Some(&(_, value)) => value,
            None => self.add(Node::Input(register)),
        }
    }

    fn set(&mut self, register: Reg, value: Term) {
        self.outputs.retain(|(written, _)| *written != register);
        self.outputs.push((register, value));
    }

    fn load(&mut self, access: Access<Term>) -> Term {
        self.transfers.push(Transfer::Load(access, self.nodes.len()));
        self.add(Node::Loaded)
    }

    fn store_if(&mut self, condition: Term, access: Access<Term>, value: Term) {
        self.needs_partial_machine |= condition != Term::of(1);
        self.transfers.push(Transfer::Store(access, value));
    }

    fn fill(&mut self, _: Term, _: u64, _: bool) {
        self.needs_partial_machine = true;
    }

    fn clobber_memory(&mut self) {
        self.needs_partial_machine = true;
    }

    fn prefers_whole_words(&self) -> bool {
        true
    }

    fn signature_bits(&self) -> u64 {
        self.signature_bits
    }
}

//! Turns one instruction's expressions into as few micro-operations as it can.

use etmdb_core::Address;
use rustc_hash::FxHashMap;

use super::expression::{Expressions, Node, Term, Transfer};
use super::micro::{Ending, Kind, MicroOp, Slot};
use crate::algebra::{Comparison, Function, Op, Word, ones};
use crate::semantics::Reg;
use crate::semantics::a64::Flow;

/// The slot for operands and results that an operation does not have.
const UNUSED: Slot = Slot::MAX;
const ALL: u64 = u64::MAX;

/// The micro-operations of one instruction.
pub struct Lowered {
    pub ops: Vec<MicroOp>,
    /// How it chooses the next instruction, if it is a branch.
    pub ending: Option<Ending>,
}

/// Lowers the instruction before `next`, and adds the functions that it calls to `functions`.
///
/// Returns `None` if it must run on the partial machine.
pub fn lower(
    expressions: &Expressions,
    flow: Flow<Term>,
    next: Address,
    functions: &mut Vec<Function>,
) -> Option<Lowered> {
    if expressions.needs_partial_machine {
        return None;
    }
    let mut lowering = Lowering {
        expressions,
        functions,
        ops: Vec::new(),
        done: FxHashMap::default(),
        loaded: FxHashMap::default(),
        next_slot: Reg::COUNT as Slot,
    };
    for &transfer in &expressions.transfers {
        lowering.transfer(transfer)?;
    }
    let mut ending = match flow {
        Flow::Next => None,
        Flow::Direct { taken, target } => Some(lowering.test(taken, [next, target])?),
        Flow::Indirect(target) => Some(Ending::Indirect(lowering.lasting_value(target, 64)?)),
        Flow::SystemCall => return None,
    };
    let outputs =
        expressions.outputs.iter().map(|&(register, term)| Some((register, lowering.lasting_value(term, 64)?)));
    let mut outputs: Vec<(Reg, Slot)> = outputs.collect::<Option<_>>()?;
    if !lowering.can_start_again() {
        return None;
    }
    while let Some((register, slot)) = outputs.pop() {
        if !lowering.compute_in_place(register, slot) {
            lowering.ops.push(MicroOp { to: register.0, ..op(Kind::AddConstant, slot, UNUSED, 0) });
            continue;
        }
        let tested = ending.iter_mut().filter_map(|ending| match ending {
            Ending::Test { slot, .. } | Ending::Indirect(slot) => Some(slot),
            Ending::Jump(_) => None,
        });
        for other in outputs.iter_mut().map(|(_, other)| other).chain(tested).filter(|other| **other == slot) {
            *other = register.0;
        }
    }
    Some(Lowered { ops: lowering.ops, ending })
}

fn op(kind: Kind, a: Slot, b: Slot, constant: u64) -> MicroOp {
    MicroOp { kind, to: UNUSED, a, b, c: UNUSED, shift: 0, instruction: 0, constant }
}

/// Returns the fields of an operation that name the slots which it reads.
fn operands_of(op: &mut MicroOp) -> impl Iterator<Item = &mut Slot> {
    let third = matches!(op.kind, Kind::Select | Kind::Call).then_some(&mut op.c);
    [&mut op.a, &mut op.b].into_iter().chain(third)
}

/// The work on one instruction. Its methods return `None` if they run out of slots.
struct Lowering<'a> {
    expressions: &'a Expressions,
    functions: &'a mut Vec<Function>,
    ops: Vec<MicroOp>,
    /// The results of [`Self::masked`] so far.
    done: FxHashMap<(Term, u32, u64), Slot>,
    /// The slot of each load, by its node.
    loaded: FxHashMap<usize, Slot>,
    next_slot: Slot,
}

impl Lowering<'_> {
    /// Adds an operation, and returns the new slot that has its result.
    fn push(&mut self, op: MicroOp) -> Option<Slot> {
        let to = Some(self.next_slot).filter(|&slot| slot < UNUSED)?;
        self.next_slot += 1;
        self.ops.push(MicroOp { to, ..op });
        Some(to)
    }

    fn transfer(&mut self, transfer: Transfer) -> Option<()> {
        let (Transfer::Load(access, _) | Transfer::Store(access, _)) = transfer;
        let size = [1, 2, 4, 8].iter().position(|&size| size == access.size)?;
        let (base, offset) = (self.value(Term { offset: 0, ..access.address }, 64)?, access.address.offset);
        match transfer {
            Transfer::Load(_, node) => {
                let slot = self.push(op(Kind::LOADS[size], base, UNUSED, offset))?;
                self.loaded.insert(node, slot);
            }
            Transfer::Store(_, value) => {
                let value = self.value(value, 8 * access.size)?;
                self.ops.push(op(Kind::STORES[size], base, value, offset));
            }
        }
        Some(())
    }

    /// Returns the ending that goes to the first of `targets` if `taken` is 0, and to the second if it is 1.
    fn test(&mut self, taken: Term, [first, second]: [Address; 2]) -> Option<Ending> {
        if let Some(taken) = taken.constant() {
            return Some(Ending::Jump(if taken == 0 { first } else { second }));
        }
        let (tested, targets) = match self.expressions.operation(taken) {
            Some((Op::Xor, [inner, one, _])) if one == Term::of(1) => return self.test(inner, [second, first]),
            Some((Op::Equal, [inner, Term::ZERO, _])) => (inner, [second, first]),
            _ => (taken, [first, second]),
        };
        let (tested, mask) = self.with_constant(Op::And, tested).unwrap_or((tested, ALL));
        let (tested, mask) = match self.with_constant(Op::Lsr, tested) {
            Some((inner, amount)) => (inner, mask << (amount & 63)),
            None => (tested, mask),
        };
        Some(Ending::Test { slot: self.lasting_value(tested, 64)?, mask, targets })
    }

    /// Returns the operands of a term that is `wanted` applied to a value and a constant.
    fn with_constant(&self, wanted: Op, term: Term) -> Option<(Term, u64)> {
        let (op, [a, b, _]) = self.expressions.operation(term)?;
        let is_wanted = std::mem::discriminant(&op) == std::mem::discriminant(&wanted);
        if is_wanted { Some((a, b.constant()?)) } else { None }
    }

    /// Returns a slot whose low `width` bits are those of a term.
    fn value(&mut self, term: Term, width: u32) -> Option<Slot> {
        self.masked(term, width, ALL)
    }

    /// Does as [`Self::value`] does, but the slot is no register that the instruction writes.
    fn lasting_value(&mut self, term: Term, width: u32) -> Option<Slot> {
        let slot = self.value(term, width)?;
        let is_written = self.expressions.outputs.iter().any(|(register, _)| register.0 == slot);
        if is_written { self.push(op(Kind::AddConstant, slot, UNUSED, 0)) } else { Some(slot) }
    }

    /// Returns a slot whose low `width` bits are those of `term & mask`.
    fn masked(&mut self, term: Term, width: u32, mask: u64) -> Option<Slot> {
        let mask = if mask & ones(width) == ones(width) { ALL } else { mask };
        if let Some(&slot) = self.done.get(&(term, width, mask)) {
            return Some(slot);
        }
        let slot = self.compute(term, width, mask)?;
        self.done.insert((term, width, mask), slot);
        Some(slot)
    }

    fn compute(&mut self, term: Term, width: u32, mask: u64) -> Option<Slot> {
        let Some(node) = term.node else { return self.push(op(Kind::Constant, UNUSED, UNUSED, term.offset & mask)) };
        if let Some((inner, own)) = self.with_constant(Op::And, term) {
            return self.masked(inner, width, mask & own);
        }
        // Most operations need no more low bits of their operands than are wanted of them.
        let needed = width.min(64 - mask.leading_zeros());
        let slot = match self.expressions.nodes[node] {
            _ if term.offset != 0 => {
                let a = self.value(Term { offset: 0, ..term }, needed)?;
                if mask == ones(32) {
                    return self.push(op(Kind::AddConstant32, a, UNUSED, term.offset));
                }
                self.push(op(Kind::AddConstant, a, UNUSED, term.offset))?
            }
            Node::Input(register) => register.0,
            Node::Loaded => *self.loaded.get(&node)?,
            Node::Op(operation, operands) => {
                let (op, takes_mask) = self.choose(operation, operands, needed)?;
                if takes_mask {
                    return self.push(MicroOp { constant: mask, ..op });
                }
                self.push(op)?
            }
        };
        if mask == ALL { Some(slot) } else { self.push(op(Kind::AndConstant, slot, UNUSED, mask)) }
    }

    /// Returns the micro-operation for the low `width` bits of an operation, and whether its constant is a mask.
    fn choose(&mut self, operation: Op, [a, b, c]: [Term; 3], width: u32) -> Option<(MicroOp, bool)> {
        let shift_by = |kind, a, amount: u64| (MicroOp { shift: amount as u8 & 63, ..op(kind, a, UNUSED, 0) }, true);
        Some(match (operation, b.constant()) {
            (Op::Or, Some(k)) => (op(Kind::OrConstant, self.value(a, width)?, UNUSED, k), false),
            (Op::Xor, Some(k)) => (op(Kind::XorConstant, self.value(a, width)?, UNUSED, k), false),
            (Op::Add, _) => (self.arithmetic(Kind::Add, a, b, width)?, true),
            (Op::Sub, _) => (self.arithmetic(Kind::Sub, a, b, width)?, true),
            (Op::Mul, _) => (self.arithmetic(Kind::Mul, a, b, width)?, true),
            (Op::And, _) => (self.arithmetic(Kind::And, a, b, width)?, true),
            (Op::Or, _) => (self.arithmetic(Kind::Or, a, b, width)?, true),
            (Op::Xor, _) => (self.arithmetic(Kind::Xor, a, b, width)?, true),
            (Op::Lsl, Some(k)) => shift_by(Kind::LslConstant, self.value(a, width)?, k),
            (Op::Lsr, Some(k)) => shift_by(Kind::LsrConstant, self.value(a, 64.min(width + (k as u32 & 63)))?, k),
            (Op::Asr, Some(k)) => {
                let (inner, left) =
                    self.with_constant(Op::Lsl, a).map_or((a, 0), |(inner, left)| (inner, left as u8 & 63));
                let (op, _) = shift_by(Kind::AsrConstant, self.value(inner, 64 - u32::from(left))?, k);
                (MicroOp { c: left, ..op }, true)
            }
            (Op::Lsl, None) => (op(Kind::Lsl, self.value(a, width)?, self.value(b, 6)?, 0), false),
            (Op::Lsr, None) => (op(Kind::Lsr, self.value(a, 64)?, self.value(b, 6)?, 0), false),
            (Op::Asr, None) => (op(Kind::Asr, self.value(a, 64)?, self.value(b, 6)?, 0), false),
            (Op::Equal, _) => (op(Kind::Equal, self.value(a, 64)?, self.value(b, 64)?, 0), false),
            (Op::Select, _) => {
                let op = op(Kind::Select, self.value(a, 64)?, self.value(b, width)?, 0);
                (MicroOp { c: self.value(c, width)?, ..op }, false)
            }
            (Op::Flags(Comparison { subtracts, width: shift }), k) => {
                let a = self.value(a, shift.into())?;
                let op = match k {
                    Some(k) if subtracts => op(Kind::SubConstantFlags, a, UNUSED, k),
                    _ => {
                        op(if subtracts { Kind::SubFlags } else { Kind::AddFlags }, a, self.value(b, shift.into())?, 0)
                    }
                };
                (MicroOp { shift, ..op }, false)
            }
            (Op::Holds(condition), _) => {
                let table = (0..16).map(|flags| u64::from(condition.holds(flags)) << flags).sum();
                (op(Kind::Holds, self.value(a, 4)?, UNUSED, table), false)
            }
            (Op::Function(function), _) => {
                let (a, b, c) = (self.value(a, 64)?, self.value(b, 64)?, self.value(c, 64)?);
                self.functions.push(function);
                (MicroOp { c, ..op(Kind::Call, a, b, self.functions.len() as u64 - 1) }, false)
            }
        })
    }

    /// Returns an operation that takes in any left shift of its second operand.
    fn arithmetic(&mut self, kind: Kind, a: Term, b: Term, width: u32) -> Option<MicroOp> {
        let b = match self.with_constant(Op::And, b) {
            Some((inner, mask)) if mask & ones(width) == ones(width) => inner,
            _ => b,
        };
        let (b, amount) = self.with_constant(Op::Lsl, b).unwrap_or((b, 0));
        Some(MicroOp { shift: amount as u8 & 63, ..op(kind, self.value(a, width)?, self.value(b, width)?, 0) })
    }

    /// Whether the instruction can be run again after any stop. It cannot if it may have stored over what it loads.
    fn can_start_again(&self) -> bool {
        let mut after_store = self.ops.iter().skip_while(|op| !Kind::STORES.contains(&op.kind)).skip(1);
        self.loaded.is_empty() || !after_store.any(|op| op.kind.may_stop())
    }

    /// Makes the operation that computes a temporary write a register instead, unless the old value is still needed.
    fn compute_in_place(&mut self, register: Reg, slot: Slot) -> bool {
        let is_temporary = usize::from(slot) >= Reg::COUNT;
        let Some(index) = self.ops.iter().position(|op| is_temporary && op.to == slot) else { return false };
        let is_input = self.expressions.inputs().any(|input| input == register);
        let later = &mut self.ops[index + 1..];
        if later.iter_mut().any(|op| is_input && op.kind.may_stop() || operands_of(op).any(|read| *read == register.0))
        {
            return false;
        }
        for operand in later.iter_mut().flat_map(operands_of).filter(|operand| **operand == slot) {
            *operand = register.0;
        }
        self.ops[index].to = register.0;
        true
    }
}

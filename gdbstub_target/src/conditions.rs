//! Evaluates the conditions that GDB sends with a breakpoint.
//!
//! GDB evaluates a condition again at each stop, so a needless stop costs only time, but a hit that is passed over is
//! lost. Its compiler does not always agree with its own evaluator, so a result is in doubt wherever the bytecode may
//! stem from one of these:
//!
//! | GDB 13 and 16 compile | As | So the result is in doubt if |
//! |---|---|---|
//! | A variable that optimised code has only as a formula | The formula in 64 bits, never cut to the variable's type | It depends on the size or the sign of that type |
//! | A C++ reference to a number | Its address, as a signed integer | It depends on a signed integer that may be an address |

use std::ops::Range;

use etmdb_core::{Address, Architecture, Condition, ThreadState};

use crate::bytecode::{self, Binary, Op};
use crate::packet::unhex;

/// How many instructions the expressions of one breakpoint may run at one hit, together.
const MOST_STEPS: u32 = 4096;
/// How many values the stack holds.
const MOST_VALUES: usize = 64;

/// The conditions of all the breakpoints that GDB has at one address. A hit counts if any of them holds.
#[derive(Clone, Debug)]
pub struct Conditions {
    expressions: Vec<Vec<Op>>,
    pointer_bits: u32,
    may_have_references: bool,
}

impl Conditions {
    /// Parses the end of a `Z` packet: `XLENGTH,BYTES` for each expression. Returns `None` if that is malformed.
    pub fn parse(text: &str, architecture: Architecture) -> Option<Self> {
        let mut expressions = Vec::new();
        for item in text.strip_prefix('X')?.split('X') {
            let (length, digits) = item.strip_suffix(';').unwrap_or(item).split_once(',')?;
            if usize::from_str_radix(length, 16).ok()?.checked_mul(2)? != digits.len() {
                return None;
            }
            expressions.push(bytecode::parse(&unhex(digits.as_bytes())?, architecture)?);
        }
        Some(Self { expressions, pointer_bits: 8 * architecture.pointer_size() as u32, may_have_references: true })
    }

    /// Notes that they are in a language that has no references, which lets more hits be decided.
    pub fn rule_out_references(&mut self) {
        self.may_have_references = false;
    }

    /// Whether any of their constants is one of these addresses.
    pub fn mentions(&self, addresses: &Range<Address>) -> bool {
        let is_within = |op: &Op| matches!(*op, Op::Constant(number) if addresses.contains(&Address(number)));
        self.expressions.iter().flatten().any(is_within)
    }
}

impl Condition for Conditions {
    fn may_hold(&self, state: &mut dyn ThreadState) -> bool {
        let mut machine = Machine { conditions: self, state, stack: Vec::new(), steps_left: MOST_STEPS };
        self.expressions.iter().any(|ops| machine.run(ops) != Some(false))
    }
}

/// How a number came about. GDB cuts the result of each of its own operations to its type, but not those of DWARF's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    /// It has its type.
    Typed,
    /// It is the result of one operation on typed numbers, and has yet to be cut.
    Operation,
    /// It is a whole register, and has yet to be cut.
    Register,
    /// It has been computed from a number that was not cut, so it may have been due a cut at any stage.
    Formula,
}

/// A number on the stack.
#[derive(Clone, Copy)]
struct Value {
    bits: u64,
    origin: Origin,
    /// Whether it is good only as an address, since it stems from a reference or from a formula that was cut too late.
    is_only_address: bool,
}

impl Value {
    fn exactly(bits: u64) -> Self {
        Self { bits, origin: Origin::Typed, is_only_address: false }
    }

    /// Returns it as GDB has cut it to a type.
    fn cut_to(self, bits: u64) -> Self {
        Self { is_only_address: self.is_only_address || self.origin == Origin::Formula, ..Self::exactly(bits) }
    }

    /// Returns each number that it may stand for.
    fn readings(self) -> impl Iterator<Item = u64> + Clone {
        let widths: &[u32] = if self.origin == Origin::Typed { &[] } else { &[8, 16, 32] };
        let cut = widths.iter().flat_map(move |&width| [sign_extend(self.bits, width), zero_extend(self.bits, width)]);
        cut.chain([self.bits])
    }
}

/// The stack machine, at one hit. Its methods return `None` for a result that is unknown or in doubt.
struct Machine<'a> {
    conditions: &'a Conditions,
    state: &'a mut dyn ThreadState,
    stack: Vec<Value>,
    steps_left: u32,
}

impl Machine<'_> {
    /// Returns whether an expression is true.
    fn run(&mut self, ops: &[Op]) -> Option<bool> {
        self.stack.clear();
        let mut next = 0;
        loop {
            self.steps_left = self.steps_left.checked_sub(1)?;
            let op = *ops.get(next)?;
            next += 1;
            match op {
                Op::End => return self.pop_truth(),
                Op::Jump(target) => next = target,
                Op::JumpIfTrue(target) => {
                    if self.pop_truth()? {
                        next = target;
                    }
                }
                Op::Pop => {
                    self.stack.pop()?;
                }
                Op::Rotate(count) => {
                    let start = self.stack.len().checked_sub(count)?;
                    self.stack[start..].rotate_right(1);
                }
                _ if self.stack.len() == MOST_VALUES => return None,
                _ => {
                    let value = self.compute(op)?;
                    self.stack.push(value);
                }
            }
        }
    }

    /// Pops the operands of an instruction, and returns its result.
    fn compute(&mut self, op: Op) -> Option<Value> {
        match op {
            Op::Constant(bits) => Some(Value::exactly(bits)),
            Op::Register(register) => {
                Some(Value { origin: Origin::Register, ..Value::exactly(self.state.register(register)?) })
            }
            Op::Load(size) => {
                let (address, mut bytes) = (Address(self.stack.pop()?.bits), [0; 8]);
                self.state.read(address, &mut bytes[..size]).then(|| Value::exactly(u64::from_le_bytes(bytes)))
            }
            Op::Binary(binary) => {
                let (b, a) = (self.stack.pop()?, self.stack.pop()?);
                self.combine(binary, a, b)
            }
            Op::LogicalNot => Some(Value::exactly((!self.pop_truth()?).into())),
            Op::Complement => {
                let value = self.stack.pop()?;
                self.combine(Binary::Subtract, Value::exactly(u64::MAX), value)
            }
            Op::SignExtend(width) => {
                let value = self.stack.pop()?;
                let mut cut = value.cut_to(sign_extend(value.bits, width));
                cut.is_only_address |=
                    width == self.conditions.pointer_bits && self.may_be_reference(zero_extend(value.bits, width));
                Some(cut)
            }
            Op::ZeroExtend(width) => self.stack.pop().map(|value| value.cut_to(zero_extend(value.bits, width))),
            Op::Pick(depth) => self.stack.iter().rev().nth(depth).copied(),
            Op::Unsupported | Op::End | Op::Jump(_) | Op::JumpIfTrue(_) | Op::Pop | Op::Rotate(_) => None,
        }
    }

    fn combine(&mut self, binary: Binary, a: Value, b: Value) -> Option<Value> {
        let origin = match (binary, a.origin.max(b.origin)) {
            // The low bits of these results depend only on the low bits of the operands.
            (Binary::Add | Binary::Subtract | Binary::Multiply | Binary::ShiftLeft, Origin::Typed) => Origin::Operation,
            // GDB joins the pieces of a bit field like this.
            (Binary::And | Binary::Or | Binary::Xor, origin @ (Origin::Typed | Origin::Operation)) => origin,
            (Binary::Add | Binary::Subtract | Binary::Multiply | Binary::ShiftLeft, _)
            | (Binary::And | Binary::Or | Binary::Xor, _) => Origin::Formula,
            _ => return self.certain_result(binary, a, b).map(Value::exactly),
        };
        let is_only_address = a.is_only_address || b.is_only_address;
        Some(Value { bits: binary.apply(a.bits, b.bits)?, origin, is_only_address })
    }

    /// Returns the result of an operation, if it is the same whatever its operands stand for.
    fn certain_result(&mut self, binary: Binary, a: Value, b: Value) -> Option<u64> {
        for value in [a, b] {
            if value.is_only_address || value.origin != Origin::Typed && self.may_be_reference(value.bits) {
                return None;
            }
        }
        let result = binary.apply(a.bits, b.bits)?;
        a.readings().all(|a| b.readings().all(|b| binary.apply(a, b) == Some(result))).then_some(result)
    }

    fn pop_truth(&mut self) -> Option<bool> {
        let value = self.stack.pop()?;
        Some(self.certain_result(Binary::Equal, value, Value::exactly(0))? == 0)
    }

    /// Whether a number may be the address in a reference. Linux maps nothing in the first page, and the top byte is a
    /// tag.
    fn may_be_reference(&mut self, bits: u64) -> bool {
        let address = zero_extend(bits, 56);
        self.conditions.may_have_references
            && (1 << 12..1 << 52).contains(&address)
            && !self.state.is_unmapped(Address(address))
    }
}

fn sign_extend(bits: u64, width: u32) -> u64 {
    ((bits << (64 - width)).cast_signed() >> (64 - width)).cast_unsigned()
}

fn zero_extend(bits: u64, width: u32) -> u64 {
    bits & u64::MAX >> (64 - width)
}

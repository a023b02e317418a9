//! Where a variable is at one instruction, and its value there.

use etmdb_core::Address;
use gimli::{AttributeValue, Encoding, EvaluationResult, Expression, Piece, RawLocListEntry};

use super::entry::{Entry, Value};
use crate::sections::Reader;

/// A thread at one moment. Each answer is exact, or `None`.
pub trait Machine {
    /// Returns the low `size` bytes of the register with this DWARF number.
    fn register(&mut self, number: u16, size: usize) -> Option<u64>;
    /// Returns a register as the base of an address, which need mean something only to [`Self::memory`].
    fn base(&mut self, number: u16) -> Option<u64>;
    /// Whether those bases and the CFA are real values, from which others may be computed.
    fn has_real_bases(&self) -> bool {
        false
    }
    /// Returns the frame's CFA, which also need mean something only to [`Self::memory`].
    fn cfa(&mut self) -> Option<u64>;
    /// Returns the `size` bytes at `address`, as a little-endian number.
    fn memory(&mut self, address: Address, size: usize) -> Option<u64>;
}

pub enum Location {
    Constant(u64),
    Computed { expression: Expression<Reader>, frame_base: Option<Expression<Reader>>, encoding: Encoding, bias: u64 },
}

impl Location {
    /// Finds where a variable is at the link-time address `pc`.
    pub fn new(variable: &Entry<'_>, function: &Entry<'_>, pc: u64, bias: u64) -> Option<Self> {
        let Some(location) = variable.die.attr_value(gimli::DW_AT_location) else {
            return variable.number(gimli::DW_AT_const_value).map(Self::Constant);
        };
        let frame_base = function.die.attr_value(gimli::DW_AT_frame_base).and_then(|base| choose(function, base, pc));
        let encoding = variable.unit().encoding();
        Some(Self::Computed { expression: choose(variable, location, pc)?, frame_base, encoding, bias })
    }

    pub fn read(&self, size: usize, machine: &mut dyn Machine) -> Option<u64> {
        let expression = match self {
            Self::Constant(bits) => return Some(*bits),
            Self::Computed { expression, .. } => expression,
        };
        let (mut bits, mut done) = (0, 0);
        let (pieces, bases_used) = self.evaluate(expression, machine, true)?;
        for piece in pieces {
            let length = piece.size_in_bits.map_or(size, |bits| (bits / 8) as usize);
            let is_whole_bytes = piece.size_in_bits.is_none_or(|bits| bits % 8 == 0) && piece.bit_offset.is_none();
            if !is_whole_bytes || length == 0 || length > size - done {
                return None;
            }
            let part = match piece.location {
                gimli::Location::Register { register } => machine.register(register.0, length)?,
                gimli::Location::Address { address } => machine.memory(Address(address), length)?,
                // A base may be artificial, and then nothing computed from it is a value.
                gimli::Location::Value { value } if !bases_used || machine.has_real_bases() => {
                    value.to_u64(u64::MAX).ok()?
                }
                _ => return None,
            };
            bits |= (part & u64::MAX >> (64 - 8 * length)) << (8 * done);
            done += length;
        }
        (done == size).then_some(bits)
    }

    /// Returns the pieces, and whether any register went into them.
    fn evaluate(
        &self,
        expression: &Expression<Reader>,
        machine: &mut dyn Machine,
        may_use_frame_base: bool,
    ) -> Option<(Vec<Piece<Reader>>, bool)> {
        let Self::Computed { frame_base, encoding, bias, .. } = self else { return None };
        let mut evaluation = expression.clone().evaluation(*encoding);
        evaluation.set_max_iterations(1000);
        let (mut state, mut bases_used) = (evaluation.evaluate(), false);
        loop {
            let request = state.ok()?;
            bases_used |=
                !matches!(request, EvaluationResult::Complete | EvaluationResult::RequiresRelocatedAddress(_));
            state = match request {
                EvaluationResult::Complete => return Some((evaluation.result(), bases_used)),
                EvaluationResult::RequiresRegister { register, base_type } if base_type.0 == 0 => {
                    evaluation.resume_with_register(gimli::Value::Generic(machine.base(register.0)?))
                }
                EvaluationResult::RequiresMemory { address, size: size @ 1..=8, base_type, .. } if base_type.0 == 0 => {
                    evaluation.resume_with_memory(gimli::Value::Generic(machine.memory(Address(address), size.into())?))
                }
                EvaluationResult::RequiresCallFrameCfa => evaluation.resume_with_call_frame_cfa(machine.cfa()?),
                EvaluationResult::RequiresRelocatedAddress(address) => {
                    evaluation.resume_with_relocated_address(address.wrapping_add(*bias))
                }
                EvaluationResult::RequiresFrameBase if may_use_frame_base => {
                    let base = match self.evaluate(frame_base.as_ref()?, machine, false)?.0.first()?.location {
                        gimli::Location::Register { register } => machine.base(register.0)?,
                        gimli::Location::Address { address } => address,
                        _ => return None,
                    };
                    evaluation.resume_with_frame_base(base)
                }
                _ => return None,
            };
        }
    }
}

/// Returns the expression itself, or that of a list which holds at `pc`.
fn choose(entry: &Entry<'_>, location: Value, pc: u64) -> Option<Expression<Reader>> {
    if let AttributeValue::Exprloc(expression) = location {
        return Some(expression);
    }
    let mut list = entry.unit().attr_locations(location).ok()??;
    let mut entries = std::iter::from_fn(|| list.next().ok()?);
    entries.find(|entry| (entry.range.begin..entry.range.end).contains(&pc)).map(|entry| entry.data)
}

/// Whether the source assigns to a parameter before any instruction runs, so that what holds at the entry is no longer
/// the argument. Its location list then starts with an empty range.
pub fn is_changed_at_once(entry: &Entry<'_>) -> bool {
    let (unit, location) = (entry.unit(), entry.die.attr_value(gimli::DW_AT_location));
    let offset = location.and_then(|location| unit.attr_locations_offset(location).ok()?);
    let Some(mut list) = offset.and_then(|offset| unit.raw_locations(offset).ok()) else { return false };
    let mut is_empty = std::iter::from_fn(|| list.next().ok()?).filter_map(|raw| match raw {
        RawLocListEntry::AddressOrOffsetPair { begin, end, .. }
        | RawLocListEntry::OffsetPair { begin, end, .. }
        | RawLocListEntry::StartEnd { begin, end, .. } => Some(begin == end),
        RawLocListEntry::StartLength { length, .. } | RawLocListEntry::StartxLength { length, .. } => Some(length == 0),
        _ => None,
    });
    is_empty.next() == Some(true)
}

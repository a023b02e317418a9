//! The arguments that a function was called with, where they are known.

use std::ops::Range;

use etmdb_core::{Address, Register, Registers, ThreadId, aarch64};
use etmdb_history::Position;
use etmdb_image::AddressSpace;
use etmdb_image::subprogram::{Machine, Parameter};
use etmdb_values::Location;

use super::model::Argument;
use super::past::Past;

/// The addresses that stand for offsets from a stack pointer whose value is not known, while a parameter's location is
/// worked out. Linux puts nothing here unasked.
const PLACEHOLDER_STACK: Range<Address> = Address(0xa_0000_0000)..Address(0xb_0000_0000);
/// The address that stands for that stack pointer itself.
const PLACEHOLDER_SP: Address = Address(PLACEHOLDER_STACK.start.0.midpoint(PLACEHOLDER_STACK.end.0));
const MAX_PROLOGUE: u64 = 256;
pub const MAX_STRING: usize = 64;
const DWARF_SP: u16 = 31;

/// The registers and memory of a function at its entry, or just after its prologue.
struct CalleeState<'a, 'b> {
    past: &'a mut Past<'b>,
    thread: ThreadId,
    entry: Position,
    position: Position,
    pc: Address,
    space: &'a AddressSpace,
}

/// Returns the arguments of the function whose first instruction is at `entry`, or `None` without debug information.
pub fn arguments(past: &mut Past<'_>, thread: ThreadId, entry: Position) -> Option<Vec<Argument>> {
    let history = past.history(thread)?;
    let (start, space) = (past.cursor().pc(history, entry)?, history.space_at(entry)?);
    let function = space.subprogram(start)?;
    let prologue = (0..MAX_PROLOGUE).map(|count| entry + count);
    let mut prologue = prologue.take_while(|&at| history.gaps_between(entry, at).next().is_none());
    let body = prologue.find(|&at| past.cursor().pc(history, at) == Some(function.body));
    let argument = |parameter: &Parameter| {
        let place = if parameter.is_set_at_entry { Some((entry, start)) } else { body.zip(Some(function.body)) };
        let bits = place
            .and_then(|(position, pc)| parameter.value(&mut CalleeState { past, thread, entry, position, pc, space }));
        let known = parameter.scalar.as_ref().zip(bits);
        let text = known.filter(|(scalar, _)| scalar.points_to_text());
        Argument {
            name: parameter.name.clone(),
            value: known.map(|(scalar, bits)| scalar.text(bits)),
            text: text.and_then(|(_, address)| past.c_string((thread, entry), Address(address), MAX_STRING)),
        }
    };
    Some(function.parameters.iter().map(argument).collect())
}

/// Returns the low `size` bytes of the register that DWARF gives this number.
pub fn by_dwarf_number(registers: &Registers, number: u16, size: usize) -> Option<u64> {
    let register = match number {
        0..=DWARF_SP => Register(number),
        64..96 => aarch64::v(number - 64),
        _ => return None,
    };
    Some(registers.get_u64(register)? & u64::MAX >> (64 - 8 * size))
}

/// Optimised code may have changed a parameter by the end of its prologue, or not yet have stored it. So there a value
/// counts only if it came in an argument register or on the caller's stack, or if the prologue stored it.
impl Machine for CalleeState<'_, '_> {
    fn register(&mut self, number: u16, size: usize) -> Option<u64> {
        let value = by_dwarf_number(&self.past.registers(self.thread, self.position), number, size)?;
        let at_entry = self.past.registers(self.thread, self.entry);
        let was_passed = (0..8).chain(64..72).any(|number| by_dwarf_number(&at_entry, number, size) == Some(value));
        (self.position == self.entry || was_passed).then_some(value)
    }

    fn base(&mut self, number: u16) -> Option<u64> {
        let value = by_dwarf_number(&self.past.registers(self.thread, self.position), number, 8);
        value.or((number == DWARF_SP).then_some(PLACEHOLDER_SP.0))
    }

    fn cfa(&mut self) -> Option<u64> {
        let (register, offset) = self.space.unwind_row(self.pc)?.cfa?;
        Some(self.base(register)?.wrapping_add_signed(offset))
    }

    fn memory(&mut self, address: Address, size: usize) -> Option<u64> {
        let is_relative = PLACEHOLDER_STACK.contains(&address) && self.base(DWARF_SP) == Some(PLACEHOLDER_SP.0);
        let location = if is_relative { Location::AboveSp(address - PLACEHOLDER_SP) } else { Location::At(address) };
        if address.0 < self.cfa()?
            && !self.past.has_stored(self.thread, self.entry..self.position, location, size as u64)
        {
            return None;
        }
        self.past.number((self.thread, self.position), location, size)
    }
}

//! The arguments that a function was called with, where they are known.

use etmdb_core::{Address, Register, Registers, ThreadId, aarch64};
use etmdb_frames::ARTIFICIAL_STACK;
use etmdb_history::Position;
use etmdb_image::AddressSpace;
use etmdb_image::subprogram::{Machine, Parameter};
use etmdb_values::Location;

use super::Subject;
use super::model::Argument;

/// Stands for a stack pointer whose value is not known.
const SOME_SP: Address = Address(ARTIFICIAL_STACK.start.0.midpoint(ARTIFICIAL_STACK.end.0));
const LONGEST_PROLOGUE: u64 = 256;
const LONGEST_TEXT: usize = 64;
const DWARF_SP: u16 = 31;

/// A function at its entry, or just after its prologue.
struct Moment<'a, 'b> {
    subject: &'a mut Subject<'b>,
    thread: ThreadId,
    entry: Position,
    position: Position,
    pc: Address,
    space: &'a AddressSpace,
}

impl Subject<'_> {
    /// `entry` is the position of a function's first instruction. `None` without debug information.
    pub(super) fn arguments(&mut self, thread: ThreadId, entry: Position) -> Option<Vec<Argument>> {
        let history = self.history(thread)?;
        let (start, space) = (self.cursor.pc(history, entry)?, history.space_at(entry)?);
        let function = space.subprogram(start)?;
        let prologue = (0..LONGEST_PROLOGUE).map(|count| entry + count);
        let mut prologue = prologue.take_while(|&at| history.gaps_between(entry, at).next().is_none());
        let body = prologue.find(|&at| self.cursor.pc(history, at) == Some(function.body));
        let argument = |parameter: &Parameter| {
            let place = if parameter.is_set_at_entry { Some((entry, start)) } else { body.zip(Some(function.body)) };
            let bits = place.and_then(|(position, pc)| {
                parameter.value(&mut Moment { subject: self, thread, entry, position, pc, space })
            });
            let known = parameter.scalar.as_ref().zip(bits);
            let text = known.filter(|(scalar, _)| scalar.points_to_text());
            Argument {
                name: parameter.name.clone(),
                value: known.map(|(scalar, bits)| scalar.text(bits)),
                text: text.and_then(|(_, address)| self.text(thread, entry, Address(address))),
            }
        };
        Some(function.parameters.iter().map(argument).collect())
    }

    /// A C string, unless some of it is not known.
    fn text(&mut self, thread: ThreadId, position: Position, address: Address) -> Option<String> {
        let bytes = self.read(thread, position, Location::At(address), LONGEST_TEXT);
        let bytes: Vec<u8> = bytes.into_iter().take_while(|&byte| byte != Some(0)).collect::<Option<_>>()?;
        Some(format!("{}{}", String::from_utf8_lossy(&bytes), if bytes.len() == LONGEST_TEXT { "..." } else { "" }))
    }
}

fn by_dwarf_number(registers: &Registers, number: u16, size: usize) -> Option<u64> {
    let register = match number {
        0..=DWARF_SP => Register(number),
        64..96 => aarch64::v(number - 64),
        _ => return None,
    };
    Some(registers.get_u64(register)? & u64::MAX >> (64 - 8 * size))
}

/// Optimised code may have changed a parameter by the end of its prologue, or not yet have stored it. So there a value
/// counts only if it came in an argument register or on the caller's stack, or if the prologue stored it.
impl Machine for Moment<'_, '_> {
    fn register(&mut self, number: u16, size: usize) -> Option<u64> {
        let value = by_dwarf_number(&self.subject.registers(self.thread, self.position), number, size)?;
        let at_entry = self.subject.registers(self.thread, self.entry);
        let was_passed = (0..8).chain(64..72).any(|number| by_dwarf_number(&at_entry, number, size) == Some(value));
        (self.position == self.entry || was_passed).then_some(value)
    }

    fn base(&mut self, number: u16) -> Option<u64> {
        let value = by_dwarf_number(&self.subject.registers(self.thread, self.position), number, 8);
        value.or((number == DWARF_SP).then_some(SOME_SP.0))
    }

    fn cfa(&mut self) -> Option<u64> {
        let (register, offset) = self.space.unwind_row(self.pc)?.cfa?;
        Some(self.base(register)?.wrapping_add_signed(offset))
    }

    fn memory(&mut self, address: Address, size: usize) -> Option<u64> {
        let is_relative = ARTIFICIAL_STACK.contains(&address) && self.base(DWARF_SP) == Some(SOME_SP.0);
        let location = if is_relative { Location::AboveSp(address - SOME_SP) } else { Location::At(address) };
        if address.0 < self.cfa()? {
            self.subject.last_store(self.thread, self.entry..self.position, location, size as u64).hit?;
        }
        let bytes = self.subject.read(self.thread, self.position, location, size);
        bytes.into_iter().rev().try_fold(0, |value, byte| Some(value << 8 | u64::from(byte?)))
    }
}

//! The variables of a frame, where they are known.

use etmdb_core::{Address, Registers, ThreadId};
use etmdb_history::Position;
use etmdb_image::AddressSpace;
use etmdb_image::subprogram::{Local, Machine};
use etmdb_values::Location;

use super::arguments::{MAX_STRING, by_dwarf_number};
use super::model::Argument;
use super::past::Past;
use crate::report::levels::Level;

/// The registers and memory of a thread at one instruction.
struct FrameState<'a, 'b> {
    past: &'a mut Past<'b>,
    place: (ThreadId, Position),
    registers: Registers,
    pc: Address,
    space: &'a AddressSpace,
}

/// Returns the variables for each of a level's places. Those of a caller are as they were when it made its call.
pub fn locals(past: &mut Past<'_>, thread: ThreadId, level: &Level) -> Option<Vec<Vec<Argument>>> {
    let (history, (mut position, depth)) = (past.history(thread)?, level.seen?);
    while past.cursor().depth(history, position)? > depth as u64 {
        position = past.cursor().call_of(history, position)?;
    }
    let (place, pc) = ((thread, position), past.cursor().pc(history, position)?);
    let mut state = FrameState { registers: past.registers(thread, position), past, place, pc, space: &level.space };
    let mut describe = |local: Local| {
        let bits = local.value(&mut state);
        let text = bits.filter(|_| local.scalar.points_to_text());
        Argument {
            value: bits.map(|bits| local.scalar.text(bits)),
            text: text.and_then(|address| state.past.c_string(place, Address(address), MAX_STRING)),
            name: local.name,
        }
    };
    Some(level.space.locals(pc)?.into_iter().map(|scope| scope.into_iter().map(&mut describe).collect()).collect())
}

impl Machine for FrameState<'_, '_> {
    fn register(&mut self, number: u16, size: usize) -> Option<u64> {
        by_dwarf_number(&self.registers, number, size)
    }

    fn base(&mut self, number: u16) -> Option<u64> {
        self.register(number, 8)
    }

    fn has_real_bases(&self) -> bool {
        true
    }

    fn cfa(&mut self) -> Option<u64> {
        let (register, offset) = self.space.unwind_row(self.pc)?.cfa?;
        Some(self.base(register)?.wrapping_add_signed(offset))
    }

    fn memory(&mut self, address: Address, size: usize) -> Option<u64> {
        self.past.number(self.place, Location::At(address), size)
    }
}

//! Reads a few values at each of many positions, as the condition of a breakpoint does.

use etmdb_capture::system_calls::Doubt;
use etmdb_core::{Address, Register, ThreadId, ThreadState, aarch64};
use etmdb_history::{Histories, Position};

use super::location::Location;
use super::values::Values;
use crate::algebra::Word;
use crate::forward::{Cause, Place, Present};
use crate::semantics::Reg;

/// The values at one position, fetched one by one. They are those that [`Values`] gives, which has no pc.
///
/// It is far cheaper, provided that the positions are visited in forward order: the replay then only runs on.
pub struct Probe<'a> {
    values: &'a mut Values,
    histories: &'a Histories,
    thread: ThreadId,
    position: Position,
    is_early: bool,
}

impl<'a> Probe<'a> {
    /// Makes ready to read what a thread saw at a position.
    pub fn new(values: &'a mut Values, histories: &'a Histories, (thread, position): (ThreadId, Position)) -> Self {
        Self { values, histories, thread, position, is_early: false }
    }

    /// Whether a value was called unknown only because it takes more work. A little of that has been done, so ask a new
    /// probe: the caller can then be interrupted.
    pub fn is_early(&self) -> bool {
        self.is_early
    }

    /// Returns the replayed process, if there is one and its check is over.
    fn replayed(&mut self, is_for_memory: bool) -> Option<Present<'_>> {
        let (engine, sources) = self.values.engine(self.histories)?;
        let place = Place { thread: self.thread, instruction: self.position, is_after: false };
        self.is_early = self.is_early || !engine.prepare(sources, place);
        if self.is_early { None } else { engine.in_passing(sources, place, is_for_memory) }
    }

    /// Returns the values, for a question that the replay alone cannot answer, if they are ready.
    fn prepared(&mut self) -> Option<&mut Values> {
        self.is_early = self.is_early || !self.values.prepare(self.histories, self.thread, self.position);
        (!self.is_early).then_some(self.values)
    }
}

impl ThreadState for Probe<'_> {
    fn register(&mut self, register: Register) -> Option<u64> {
        let Self { histories, thread, position, .. } = *self;
        if register <= aarch64::SP
            && let Some(present) = self.replayed(false)
            && let Some(value) = present.register(thread, Reg::x(register.0.into())).constant()
        {
            return Some(value);
        }
        self.prepared()?.registers(histories, thread, position).get_u64(register)
    }

    fn read(&mut self, address: Address, buffer: &mut [u8]) -> bool {
        let Self { histories, thread, position, .. } = *self;
        if self.replayed(true).is_some_and(|mut present| present.peek(address.0, buffer).is_ok()) {
            return true;
        }
        let Some(values) = self.prepared() else { return false };
        let bytes = values.read(histories, thread, position, Location::At(address), buffer.len());
        let Some(bytes) = bytes.into_iter().collect::<Option<Vec<_>>>() else { return false };
        buffer.copy_from_slice(&bytes);
        true
    }

    fn is_unmapped(&mut self, address: Address) -> bool {
        let loss = self.replayed(false).and_then(|mut present| present.peek(address.0, &mut [0]).err());
        loss.is_some_and(|loss| loss.cause == Cause::Memory(Doubt::Unmapped))
    }
}

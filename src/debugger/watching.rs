//! Watchpoints in the past.

use gdbstub_target::{Breakpoint, Signal, StopReason, Target, ThreadId, Watch};

use super::Debugger;
use crate::history::{Direction, Position};
use crate::image::Address;
use crate::recover::values::{Location, Progress, Suspects, Watched};
use crate::report::{Plain, counted};

struct Watchpoint {
    address: Address,
    length: u64,
    watch: Watch,
    /// Whether GDB had a value for it when the move began.
    was_readable: bool,
}

/// The watchpoints of one move, and what it has passed.
pub(super) struct Watching {
    points: Vec<Watchpoint>,
    suspects: Suspects,
    has_hit: bool,
}

impl Watching {
    pub fn is_empty(&self) -> bool {
        self.points.is_empty()
    }
}

impl Debugger {
    pub(super) fn watching(&mut self, thread: ThreadId) -> Watching {
        let breakpoints: Vec<_> = self.client.breakpoints.iter().copied().collect();
        // GDB takes its watchpoints out to step over the access that it has stopped at.
        let mut known = self.client.watched_values.clone();
        self.client.watched_values.retain(|_, _| self.client.is_at_watchpoint);
        let watchpoint = |breakpoint| {
            let Breakpoint::Watchpoint { address, length, watch } = breakpoint else { return None };
            let address = Address(address);
            let value = self.value(thread, address, length);
            let was_readable = value.is_some();
            let old = known.remove(&(address, length)).or(value);
            self.client.watched_values.extend(old.map(|old| ((address, length), old)));
            Some(Watchpoint { address, length, watch, was_readable })
        };
        Watching {
            points: breakpoints.into_iter().filter_map(watchpoint).collect(),
            suspects: Suspects::default(),
            has_hit: false,
        }
    }

    fn value(&mut self, thread: ThreadId, address: Address, length: u64) -> Option<Vec<u8>> {
        let mut buffer = vec![0; length.min(1 << 16) as usize];
        (self.read_memory(thread, address.0, &mut buffer) == buffer.len()).then_some(buffer)
    }

    /// Searches part of the way from one position to another.
    pub(super) fn search_watched(
        &mut self,
        watching: &mut Watching,
        thread: ThreadId,
        from: Position,
        to: Position,
    ) -> Progress {
        if watching.is_empty() || self.is_32_bit() {
            return Progress::Reached(to);
        }
        let watched = |point: &Watchpoint| {
            let location = self.location(thread, from, point.address);
            // A frame that is not there has nothing to write to.
            let (location, length) =
                location.map_or((Location::At(point.address), 0), |(location, _)| (location, point.length));
            Watched { location, length, watch: point.watch }
        };
        let watched: Vec<_> = watching.points.iter().map(watched).collect();
        let (values, histories) = self.values();
        values.search(histories, thread, (from, to), &watched, &mut watching.suspects)
    }

    /// Moves the thread to the instruction that has touched a watchpoint.
    ///
    /// GDB expects to be stopped short of it, steps over it, and goes on unless it then reads another value. Where it
    /// would see no change because it has no value or a stale one, we make the step and stop of our own accord.
    pub(super) fn stop_at_access(
        &mut self,
        watching: &mut Watching,
        thread: ThreadId,
        (instruction, index): (Position, usize),
        direction: Direction,
    ) -> StopReason {
        let Watchpoint { address, length, watch, was_readable } = watching.points[index];
        let (short, beyond) = if direction == Direction::Forward {
            (instruction, instruction + 1)
        } else {
            (instruction + 1, instruction)
        };
        (watching.has_hit, self.current) = (true, thread);
        self.move_to(thread, short);
        let old = self.client.watched_values.remove(&(address, length));
        let stale = old.filter(|old| self.value(thread, address, length).is_some_and(|value| value != *old));
        self.move_to(thread, beyond);
        let new = self.value(thread, address, length);
        self.client.watched_values.extend(new.clone().map(|new| ((address, length), new)));
        let is_rebuilt = self
            .past(thread)
            .and_then(|position| self.frames_at(thread, position, address..address + length))
            .is_some_and(|frames| (0..length.min(64)).any(|offset| frames.byte(address + offset).is_some()));
        let why = match new {
            _ if is_rebuilt => Some("GDB is shown the frame as it was built"),
            None if !was_readable => Some("Its value is not known here"),
            Some(_) if new == stale => Some("GDB may see no change, because its old value may be stale"),
            _ => None,
        };
        if let Some(why) = why.filter(|_| watch == Watch::Write) {
            self.say(format_args!(
                "\nInstruction {instruction} writes the memory that is watched at {address}. {why}."
            ));
            return StopReason::Signal(Signal(0));
        }
        if stale.is_some() && watch != Watch::Read {
            self.say(
                "Warning: the \"Old value\" may be from beyond a jump, a change made in GDB, or a write that \
                 the trace does not show.",
            );
        }
        self.move_to(thread, short);
        StopReason::Watchpoint(watch, address.0)
    }

    /// Says what a move has passed that may have been a hit. A step has no need to list it all.
    pub(super) fn explain_suspects(&mut self, watching: &Watching, is_step: bool) {
        if watching.is_empty() || is_step && self.client.knows_of_suspects {
            return;
        } else if self.is_32_bit() {
            self.client.knows_of_suspects = true;
            return self
                .say("Warning: watchpoints do not trigger in the past of 32-bit code, whose values are not known.");
        } else if !is_step && self.values().0.has_hidden_threads() {
            self.say("Warning: threads that were not traced may also have touched what is watched.");
        }
        let (total, list) = (watching.suspects.total(), watching.suspects.list());
        if total == 0 {
            return;
        }
        self.client.knows_of_suspects = true;
        let kind = if watching.points.iter().all(|point| point.watch == Watch::Write) { "store" } else { "access" };
        let passed = counted(total, "instruction");
        let shown = if watching.has_hit || is_step { 3 } else { 20 };
        self.say(match watching.has_hit || is_step {
            true => format!("Warning: passed {passed} whose {kind} has an unknown address, and may have hit a watchpoint:"),
            false => format!("No {kind} to what is watched can be proven. The candidates are {passed} with an unknown address, nearest first:"),
        });
        for suspect in list.iter().take(shown) {
            let space = self.histories.get(suspect.thread).and_then(|history| history.space_at(suspect.position));
            let function =
                space.and_then(|space| space.function(suspect.pc)).map(|function| format!(" in {}", function.name()));
            let line =
                space.and_then(|space| space.line(suspect.pc)).map(|line| format!(" at {}:{}", line.file, line.line));
            let thread =
                Some(suspect.thread).filter(|_| self.histories.iter().count() > 1).map(|id| format!(" of thread {id}"));
            let more = Some(suspect.count - 1).filter(|&more| more > 0).map(|more| format!(", and {more} more there"));
            let [function, line, thread, more] = [function, line, thread, more].map(Option::unwrap_or_default);
            self.say(Plain(format_args!(
                "  instruction {}{thread}, {}{function}{line}{more}",
                suspect.position, suspect.pc
            )));
        }
        if list.len() > shown {
            self.say(format_args!("  and those at {}.", counted((list.len() - shown) as u64, "other place")));
        }
    }
}

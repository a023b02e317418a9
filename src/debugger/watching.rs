//! Watchpoints in the past, and stores that GDB would take for no change.

use etmdb_core::{Address, Breakpoint, Signal, Stop, StopReason, ThreadId, Watch};
use etmdb_history::{Direction, Position};
use etmdb_values::{Location, Progress, Suspects, Watched};

use super::Debugger;
use super::old_values::{Reading, Span};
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

/// A store at which GDB has been stopped. It steps over that, and goes on by itself if it then sees no change.
pub(super) struct Store {
    thread: ThreadId,
    span: Span,
    /// The value on the side of the store where GDB was stopped.
    before: Option<Vec<u8>>,
    /// What GDB's old value may be made of.
    readings: Vec<Reading>,
}

impl Watching {
    pub fn is_empty(&self) -> bool {
        self.points.is_empty()
    }
}

impl Debugger {
    pub(super) fn watching(&mut self, thread: ThreadId) -> Watching {
        self.note_watchpoints();
        let breakpoints: Vec<_> = self.client.breakpoints.iter().copied().collect();
        let watchpoint = |breakpoint| {
            let Breakpoint::Watchpoint { address, length, watch } = breakpoint else { return None };
            let address = Address(address);
            Some(Watchpoint {
                address,
                length,
                watch,
                was_readable: self.known_bytes(thread, address, length).is_some(),
            })
        };
        Watching {
            points: breakpoints.into_iter().filter_map(watchpoint).collect(),
            suspects: Suspects::default(),
            has_hit: false,
        }
    }

    /// Takes note of the watchpoints with which GDB resumes.
    pub(super) fn note_watchpoints(&mut self) {
        // GDB takes its watchpoints out to step over the access that it has stopped at.
        if self.client.is_at_watchpoint {
            self.client.old_values.forget_recent();
        } else {
            self.client.old_values.note_resume(self.client.breakpoints.iter().filter_map(span));
        }
    }

    /// Remembers a stop at a watchpoint, live or in the past, for [`Self::missed_store`].
    pub(super) fn note_store(&mut self, Stop { thread, reason }: Stop) {
        let StopReason::Watchpoint(watch, hit) = reason else { return };
        let is_hit = |&(address, length): &Span| (address.0..address.0 + length).contains(&hit);
        let Some(span) = self.client.breakpoints.iter().filter_map(span).find(is_hit) else { return };
        let readings = self.client.old_values.take(span);
        if watch == Watch::Write {
            self.client.store =
                Some(Store { thread, span, before: self.known_bytes(thread, span.0, span.1), readings });
        }
    }

    /// Returns a stop of our own, if GDB is running on from a store because its old value equals the new one.
    pub(super) fn missed_store(&mut self) -> Option<Stop> {
        if self.client.is_at_watchpoint {
            return None;
        }
        let Store { thread, span, before, readings } = self.client.store.take()?;
        let after = self.known_bytes(thread, span.0, span.1);
        let hides_change = |old: &Reading| old.fits(span, after.as_deref()) && !old.fits(span, before.as_deref());
        if !readings.iter().any(hides_change) {
            return None;
        }
        self.say(format_args!(
            "\nThe memory that is watched at {} has changed. GDB has not said so, since its old value may be stale.\n\
             Without their type, the values are:\nOld value = {}\nNew value = {}",
            span.0,
            untyped(before.as_deref()),
            untyped(after.as_deref())
        ));
        if let Ok(live) = self.writable() {
            live.signal.note_forgotten();
        }
        Some(Stop { thread, reason: StopReason::Signal(Signal(0)) })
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
    /// can read no true value, we make the step and stop of our own accord.
    pub(super) fn stop_at_access(
        &mut self,
        watching: &mut Watching,
        thread: ThreadId,
        (instruction, index): (Position, usize),
        direction: Direction,
    ) -> StopReason {
        let (short, beyond) = if direction == Direction::Forward {
            (instruction, instruction + 1)
        } else {
            (instruction + 1, instruction)
        };
        (watching.has_hit, self.current) = (true, thread);
        let [mut befores, mut afters] = [short, beyond].map(|position| {
            self.move_to(thread, position);
            Vec::from_iter(watching.points.iter().map(|point| self.known_bytes(thread, point.address, point.length)))
        });
        // One instruction may store to two watchpoints, and GDB looks only at the one that it is told of.
        let changes =
            |&index: &usize| befores[index].is_some() && afters[index].is_some() && befores[index] != afters[index];
        let is_silent = watching.points[index].watch == Watch::Write && befores[index] == afters[index];
        let written = (0..befores.len()).filter(|&index| watching.points[index].watch == Watch::Write).find(changes);
        let index = written.filter(|_| is_silent).unwrap_or(index);
        let Watchpoint { address, length, watch, was_readable } = watching.points[index];
        let (before, new) = (befores.swap_remove(index), afters.swap_remove(index));
        let why = match new {
            None if !was_readable => Some("Its value is not known here"),
            _ => None,
        };
        if let Some(why) = why.filter(|_| watch == Watch::Write) {
            self.say(format_args!(
                "\nInstruction {instruction} writes the memory that is watched at {address}. {why}."
            ));
            return StopReason::Signal(Signal(0));
        }
        let span = (address, length);
        let is_stale = |old: &Reading| !old.fits(span, before.as_deref()) && !old.fits(span, new.as_deref());
        if watch != Watch::Read && before.is_some() && self.client.old_values.of(span).iter().any(is_stale) {
            self.say(format_args!(
                "Warning: the \"Old value\" may be from beyond a jump, a change made in GDB, or a write that \
                 the trace does not show. Without its type, the true one is {}.",
                untyped(before.as_deref())
            ));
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

fn span(breakpoint: &Breakpoint) -> Option<Span> {
    match *breakpoint {
        Breakpoint::Watchpoint { address, length, .. } => Some((Address(address), length)),
        Breakpoint::Software { .. } | Breakpoint::Hardware { .. } => None,
    }
}

/// Shows a value whose type the server does not know: as an unsigned integer if it has the size of one.
fn untyped(value: Option<&[u8]>) -> String {
    const MOST: usize = 64;
    match value {
        None => "<unreadable>".into(),
        Some(bytes) if matches!(bytes.len(), 1 | 2 | 4 | 8) => {
            let number = bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
            if number < 1 << 16 { number.to_string() } else { format!("{number:#x}") }
        }
        Some(bytes) if bytes.len() > MOST => format!("bytes {}...", etmdb_image::hex(&bytes[..MOST])),
        Some(bytes) => format!("bytes {}", etmdb_image::hex(bytes)),
    }
}

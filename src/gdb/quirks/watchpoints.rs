//! GDB decides by itself whether a watchpoint has triggered, from values that may be stale or unknown.
//!
//! It expects to be stopped short of the access, steps over that, and goes on unless it then reads another value than
//! the one that it holds. Where that would hide a store, the server stops of its own accord.

use etmdb_core::{Address, Breakpoint, Stop, StopReason, ThreadId, Watch};
use etmdb_replay::{Access, Breakpoints, Watchpoint};

use super::old_values::{OldValues, Reading, Span};
use crate::gdb::explain::plain_stop;
use crate::gdb::losses::name_code;
use crate::gdb::session::Session;

/// What GDB may believe of the memory that it watches.
#[derive(Default)]
pub struct Watchpoints {
    old_values: OldValues,
    /// The store at which it was last stopped, until it has shown that to the user or has run on.
    store: Option<Store>,
}

/// A store at which GDB has been stopped.
struct Store {
    thread: ThreadId,
    span: Span,
    /// The value on the side of the store where GDB was stopped.
    before: Option<Vec<u8>>,
    /// What GDB's old value may be made of.
    readings: Vec<Reading>,
}

impl Watchpoints {
    /// Notes the answer to a read of memory.
    pub fn note_read(&mut self, address: Address, bytes: &[u8]) {
        self.old_values.note_read(address, bytes);
    }

    /// Notes that GDB writes to memory.
    pub fn note_write(&mut self, address: Address, length: u64) {
        self.old_values.note_write((address, length));
    }

    /// Notes that the threads are elsewhere, without a move that GDB has seen.
    pub fn note_jump(&mut self) {
        self.old_values.note_jump();
    }

    /// Notes that the script is about to give GDB's watchpoints their new values.
    pub fn note_refresh(&mut self) {
        self.old_values = OldValues::default();
    }

    pub fn note_prompt(&mut self) {
        self.store = None;
    }

    /// Notes the watchpoints with which GDB resumes.
    pub fn note_resume(&mut self, breakpoints: &Breakpoints, is_at_watchpoint: bool) {
        // GDB takes its watchpoints out to step over the access that it has stopped at.
        if is_at_watchpoint {
            self.old_values.forget_recent();
        } else {
            self.old_values.note_resume(spans(breakpoints));
        }
    }

    /// Remembers a stop at a watchpoint, live or in the past, for [`Self::missed_store`].
    pub fn note_stop(&mut self, session: &mut Session, Stop { thread, reason }: Stop) {
        let StopReason::Watchpoint(watch, hit) = reason else { return };
        let is_hit = |&(address, length): &Span| (address.0..address.0 + length).contains(&hit);
        let Some(span) = spans(session.replayer().breakpoints()).find(is_hit) else { return };
        let readings = self.old_values.take(span);
        if watch == Watch::Write {
            let before = session.view().known_bytes(thread, span.0, span.1);
            self.store = Some(Store { thread, span, before, readings });
        }
    }

    /// Returns a stop of our own, if GDB is running on from a store because its old value equals the new one. Call it
    /// when GDB resumes, unless that is its step over the store.
    pub fn missed_store(&mut self, session: &mut Session) -> Option<Stop> {
        let Store { thread, span, before, readings } = self.store.take()?;
        let after = session.view().known_bytes(thread, span.0, span.1);
        let hides_change = |old: &Reading| old.fits(span, after.as_deref()) && !old.fits(span, before.as_deref());
        if !readings.iter().any(hides_change) {
            return None;
        }
        session.console().say(format_args!(
            "\nThe memory that is watched at {} has changed. GDB has not said so, since its old value may be stale.\n\
             Without their type, the values are:\nOld value = {}\nNew value = {}",
            span.0,
            untyped(before.as_deref()),
            untyped(after.as_deref())
        ));
        if let Ok(live) = session.writable() {
            live.signal().note_forgotten();
        }
        Some(plain_stop(thread))
    }

    /// Returns the reason to report for an access in the past. Where GDB can read no true value, this makes the step
    /// over the access too.
    pub fn stop_at(&self, session: &mut Session, thread: ThreadId, access: Access) -> StopReason {
        let Access { instruction, in_gap, beyond, watchpoint, before, after } = access;
        let Watchpoint { address, length, watch, was_readable } = watchpoint;
        if let Some(pc) = in_gap {
            let code = name_code(session.view().histories(), (thread, instruction), pc);
            session.console().say(format_args!(
                "\nThe memory that is watched at {address} is accessed inside the gap after instruction {instruction}, \
                 by {code}."
            ));
        }
        if watch == Watch::Write && after.is_none() && !was_readable {
            session.view().move_to(thread, beyond);
            session.console().say(format_args!(
                "\nInstruction {instruction} writes the memory that is watched at {address}. \
                 Its value is not known here."
            ));
            return plain_stop(thread).reason;
        }
        let span = (address, length);
        let is_stale = |old: &Reading| !old.fits(span, before.as_deref()) && !old.fits(span, after.as_deref());
        if watch != Watch::Read && before.is_some() && self.old_values.of(span).iter().any(is_stale) {
            session.console().say(format_args!(
                "Warning: the \"Old value\" may be from beyond a jump, a change made in GDB, or a write that \
                 the trace does not show. Without its type, the true one is {}.",
                untyped(before.as_deref())
            ));
        }
        StopReason::Watchpoint(watch, address.0)
    }
}

/// Returns the memory that each watchpoint covers.
fn spans(breakpoints: &Breakpoints) -> impl Iterator<Item = Span> {
    breakpoints.all().iter().filter_map(|breakpoint| match *breakpoint {
        Breakpoint::Watchpoint { address, length, .. } => Some((Address(address), length)),
        Breakpoint::Software { .. } | Breakpoint::Hardware { .. } => None,
    })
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

//! The commands that list the history: instructions, function calls and packets.

use std::io::Write;
use std::ops::Range;

use etmdb_core::ThreadId;
use etmdb_history::Position;
use gdbstub_target::Result;

use super::paging::{Page, Pager};
use crate::gdb::error::failure;
use crate::gdb::session::Session;
use crate::report::{self, CallStyle, InstructionStyle};

/// Splits `/MODIFIERS ARGUMENT`, and checks that each modifier is one of `known`.
fn modifiers<'a>(text: &'a str, known: &str) -> Result<(String, &'a str)> {
    let (mut found, mut rest) = (String::new(), text);
    while let Some(unslashed) = rest.strip_prefix('/') {
        let (letters, tail) = unslashed.split_once(' ').unwrap_or((unslashed, ""));
        found.extend(letters.chars().filter(|&letter| letter != '/'));
        rest = tail.trim_start();
    }
    match found.chars().find(|&letter| !known.contains(letter)) {
        Some(letter) => Err(failure(format!("Invalid modifier: {}.", letter.escape_default()))),
        None if found.is_empty() && text.starts_with('/') => Err(failure("Missing modifier.")),
        None => Ok((found, rest)),
    }
}

/// How many lines the script fetches at a time: few enough that Ctrl-C takes effect soon.
const PIECE: u64 = 2048;
/// The most lines that one answer holds. The script takes a listing in pieces, and so has no limit.
const MOST: u64 = 1 << 20;

/// What is still to be listed.
struct Listing {
    thread: ThreadId,
    numbers: Range<u64>,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Instructions(InstructionStyle),
    Calls(CallStyle),
    Packets,
}

/// Where one GDB is in each kind of listing.
#[derive(Default)]
pub struct Listings {
    instructions: Pager,
    calls: Pager,
    packets: Pager,
    /// What the last command has begun, and has not yet been sent.
    rest: Option<Listing>,
}

impl Listings {
    /// Makes each command start again from where the thread is.
    pub fn forget_pages(&mut self) {
        *self = Self { rest: self.rest.take(), ..Self::default() };
    }

    /// Drops what has not been sent.
    pub fn abandon(&mut self) {
        self.rest = None;
    }

    /// Begins `record instruction-history`.
    pub fn instruction_history(&mut self, session: &mut Session, thread: ThreadId, arguments: &str) -> Result<String> {
        let (flags, argument) = modifiers(arguments, "msrbfp")?;
        let size = session.settings().instruction_history_size;
        let view = session.view();
        let here = view.position(thread);
        let history = view.history(thread).map_err(failure)?;
        let source = flags.contains(['m', 's']);
        let style = InstructionStyle {
            source,
            source_text: source,
            raw_opcodes: flags.contains(['r', 'b']),
            omit_function: flags.contains('f'),
            omit_marker: flags.contains('p'),
            current: Some(here),
        };
        let all = history.first().0..history.end().0;
        let page = self.instructions.turn(argument, all, here.0, size)?;
        Ok(self.begin_listing(thread, page, Kind::Instructions(style)))
    }

    /// Begins `record function-call-history`.
    pub fn function_call_history(
        &mut self,
        session: &mut Session,
        thread: ThreadId,
        arguments: &str,
    ) -> Result<String> {
        let (flags, argument) = modifiers(arguments, "lic")?;
        let style =
            CallStyle { lines: flags.contains('l'), instructions: flags.contains('i'), indent: flags.contains('c') };
        let size = session.settings().function_call_history_size;
        let mut view = session.view();
        let position = view.position(thread);
        let history = view.history(thread).map_err(failure)?;
        let (functions, cursor) = view.functions(thread);
        let all = 1..functions.count(cursor, history) + 1;
        let here = functions.number_at(cursor, history, position);
        let page = self.calls.turn(argument, all, here, size)?;
        Ok(self.begin_listing(thread, page, Kind::Calls(style)))
    }

    /// Begins `maintenance btrace packet-history`.
    pub fn packet_history(&mut self, session: &mut Session, thread: ThreadId, argument: &str) -> Result<String> {
        const SIZE: u64 = 10;
        let view = session.view();
        let history = view.history(thread).map_err(failure)?;
        // Counting them all would be a pass over the whole trace.
        let wanted = match self.packets.clone().turn(argument, 0..u64::MAX, 0, SIZE) {
            Ok(Page::Show(numbers)) => numbers.end,
            _ => SIZE,
        };
        let mut count = 0;
        let _ = report::visit_packets(history.chunks(), &mut |_, _| {
            count += 1;
            if count < wanted { Ok(()) } else { Err(()) }
        });
        let page = self.packets.turn(argument, 0..count, 0, SIZE)?;
        Ok(self.begin_listing(thread, page, Kind::Packets))
    }

    /// Returns what to say in place of a page that is beyond an end, and otherwise nothing yet.
    fn begin_listing(&mut self, thread: ThreadId, page: Page, kind: Kind) -> String {
        match page {
            Page::Say(text) => return text.into(),
            Page::Show(numbers) => self.rest = Some(Listing { thread, numbers, kind }),
        }
        String::new()
    }

    /// Returns all of the listing that the last command began, if it began one.
    pub fn whole(&mut self, session: &mut Session) -> Result<String> {
        let text = self.list(session, MOST)?;
        Ok(match self.rest.take() {
            Some(Listing { numbers, .. }) => {
                format!("{text}[{MOST} lines is the most at once. Ask again from {}.]\n", numbers.start)
            }
            None => text,
        })
    }

    /// Returns the next piece of that listing, or nothing at its end.
    pub fn next_piece(&mut self, session: &mut Session) -> Result<String> {
        // Packets are found by reading from the first, so each piece has to be worth that.
        let is_sequential = matches!(self.rest, Some(Listing { kind: Kind::Packets, .. }));
        self.list(session, if is_sequential { MOST / 8 } else { PIECE })
    }

    /// Returns up to `most` more lines.
    fn list(&mut self, session: &mut Session, most: u64) -> Result<String> {
        let Some(Listing { thread, numbers: Range { start, end }, kind }) = self.rest.take() else {
            return Ok(String::new());
        };
        let mut view = session.view();
        let history = view.history(thread).map_err(failure)?;
        let stop = end.min(start.saturating_add(most));
        let mut out = Vec::new();
        match kind {
            Kind::Instructions(style) => {
                report::list_instructions(&mut out, &mut view, thread, Position(start)..Position(stop), style)?;
            }
            Kind::Calls(style) => {
                report::list_calls(&mut out, &mut view, thread, start..stop, style)?;
            }
            Kind::Packets => {
                let mut index = 0;
                // The error ends the visit at the end of the page.
                let _ = report::visit_packets(history.chunks(), &mut |offset, text| {
                    if (start..stop).contains(&index) {
                        let _ = writeln!(out, "{index}\t{offset:#x}\t{text}");
                    }
                    index += 1;
                    if index < stop { Ok(()) } else { Err(()) }
                });
            }
        }
        self.rest = (stop < end).then_some(Listing { thread, numbers: stop..end, kind });
        Ok(String::from_utf8_lossy(&out).into_owned())
    }
}

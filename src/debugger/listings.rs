//! The commands that list the history: instructions, function calls and packets.

use std::io::Write;
use std::ops::Range;

use etmdb_core::ThreadId;
use etmdb_history::Position;
use gdbstub_target::Result;

use super::paging::Page;
use super::{Debugger, failure};
use crate::report::{
    CallStyle, InstructionStyle, {self},
};

/// Splits `/MODIFIERS ARGUMENT`, and checks that each modifier is one of `known`.
fn modifiers<'a>(text: &'a str, known: &str) -> Result<(String, &'a str)> {
    let (mut found, mut rest) = (String::new(), text);
    while let Some(after) = rest.strip_prefix('/') {
        let (letters, tail) = after.split_once(' ').unwrap_or((after, ""));
        found.extend(letters.chars().filter(|&letter| letter != '/'));
        rest = tail.trim_start();
    }
    match found.chars().find(|&letter| !known.contains(letter)) {
        Some(letter) => Err(failure(format!("Invalid modifier: {}.", letter.escape_default()))),
        None if found.is_empty() && text.starts_with('/') => Err(failure("Missing modifier.")),
        None => Ok((found, rest)),
    }
}

/// How many lines are made in a moment.
const PIECE: u64 = 2048;
/// The most that one answer holds. The script takes a listing in pieces, and so has no limit.
const MOST: u64 = 1 << 20;

/// What is still to be listed.
pub(super) struct Listing {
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

impl Debugger {
    pub(super) fn instruction_history(&mut self, thread: ThreadId, arguments: &str) -> Result<String> {
        let (flags, argument) = modifiers(arguments, "msrbfp")?;
        let here = self.position(thread);
        let history = super::recorded(&self.histories, thread)?;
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
        let page = self.client.pagers[0].turn(argument, all, here.0, self.settings.instruction_history_size)?;
        Ok(self.begin_listing(thread, page, Kind::Instructions(style)))
    }

    pub(super) fn function_call_history(&mut self, thread: ThreadId, arguments: &str) -> Result<String> {
        let (flags, argument) = modifiers(arguments, "lic")?;
        let style =
            CallStyle { lines: flags.contains('l'), instructions: flags.contains('i'), indent: flags.contains('c') };
        let position = self.position(thread);
        let history = super::recorded(&self.histories, thread)?;
        let functions = &mut self.threads.entry(thread).or_default().functions;
        let all = 1..functions.count(&mut self.cursor, history) + 1;
        let here = functions.number_at(&mut self.cursor, history, position);
        let page = self.client.pagers[1].turn(argument, all, here, self.settings.function_call_history_size)?;
        Ok(self.begin_listing(thread, page, Kind::Calls(style)))
    }

    pub(super) fn packet_history(&mut self, thread: ThreadId, argument: &str) -> Result<String> {
        const SIZE: u64 = 10;
        let history = super::recorded(&self.histories, thread)?;
        // Counting them all would be a pass over the whole trace.
        let wanted = match self.client.pagers[2].clone().turn(argument, 0..u64::MAX, 0, SIZE) {
            Ok(Page::Show(numbers)) => numbers.end,
            _ => SIZE,
        };
        let mut count = 0;
        let _ = report::visit_packets(history.chunks(), &mut |_, _| {
            count += 1;
            if count < wanted { Ok(()) } else { Err(()) }
        });
        let page = self.client.pagers[2].turn(argument, 0..count, 0, SIZE)?;
        Ok(self.begin_listing(thread, page, Kind::Packets))
    }

    fn begin_listing(&mut self, thread: ThreadId, page: Page, kind: Kind) -> String {
        match page {
            Page::Say(text) => return text.into(),
            Page::Show(numbers) => self.client.listing = Some(Listing { thread, numbers, kind }),
        }
        String::new()
    }

    /// All of the listing that the last command began, if it began one.
    pub(super) fn whole_listing(&mut self) -> Result<String> {
        let text = self.list(MOST)?;
        Ok(match self.client.listing.take() {
            Some(Listing { numbers, .. }) => {
                format!("{text}[{MOST} lines is the most at once. Ask again from {}.]\n", numbers.start)
            }
            None => text,
        })
    }

    /// The next piece of it, or nothing at its end.
    pub(super) fn piece_of_listing(&mut self) -> Result<String> {
        // Packets are found by reading from the first, so each piece has to be worth that.
        let is_sequential = matches!(self.client.listing, Some(Listing { kind: Kind::Packets, .. }));
        self.list(if is_sequential { MOST / 8 } else { PIECE })
    }

    fn list(&mut self, most: u64) -> Result<String> {
        let Some(Listing { thread, numbers: Range { start, end }, kind }) = self.client.listing.take() else {
            return Ok(String::new());
        };
        let (history, cursor) = (super::recorded(&self.histories, thread)?, &mut self.cursor);
        let (mut out, stop) = (Vec::new(), end.min(start.saturating_add(most)));
        match kind {
            Kind::Instructions(style) => {
                report::list_instructions(&mut out, cursor, history, Position(start)..Position(stop), style)?;
            }
            Kind::Calls(style) => {
                let functions = &mut self.threads.entry(thread).or_default().functions;
                report::list_calls(&mut out, cursor, functions, history, start..stop, style)?;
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
        self.client.listing = (stop < end).then_some(Listing { thread, numbers: stop..end, kind });
        Ok(String::from_utf8_lossy(&out).into_owned())
    }
}

//! The commands that list the history: instructions, function calls and packets.

use std::convert::Infallible;
use std::io::Write;

use gdbstub_target::{Result, ThreadId};

use super::paging::Page;
use super::{Debugger, failure};
use crate::history::Position;
use crate::report::{self, CallStyle, InstructionStyle};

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

fn render(page: Page, list: impl FnOnce(&mut Vec<u8>, std::ops::Range<u64>) -> std::io::Result<()>) -> Result<String> {
    match page {
        Page::Say(text) => Ok(text.into()),
        Page::Show(numbers) => {
            let mut out = Vec::new();
            list(&mut out, numbers)?;
            Ok(String::from_utf8_lossy(&out).into_owned())
        }
    }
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
        render(page, |out, numbers| {
            report::list_instructions(
                out,
                &mut self.cursor,
                history,
                Position(numbers.start)..Position(numbers.end),
                style,
            )
        })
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
        render(page, |out, numbers| report::list_calls(out, &mut self.cursor, functions, history, numbers, style))
    }

    pub(super) fn packet_history(&mut self, thread: ThreadId, argument: &str) -> Result<String> {
        let streams = super::recorded(&self.histories, thread)?.chunks();
        let mut count = 0;
        let Ok(()) = report::visit_packets(streams.iter().copied(), &mut |_, _| {
            count += 1;
            Ok::<(), Infallible>(())
        });
        let page = self.client.pagers[2].turn(argument, 0..count, 0, 10)?;
        render(page, |out, numbers| {
            let mut index = 0;
            // The error ends the visit at the end of the page.
            let _ = report::visit_packets(streams, &mut |offset, text| {
                if numbers.contains(&index) {
                    let _ = writeln!(out, "{index}\t{offset:#x}\t{text}");
                }
                index += 1;
                if index < numbers.end { Ok(()) } else { Err(()) }
            });
            Ok(())
        })
    }
}

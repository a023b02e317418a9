//! `etmdb info`, and the formats of `decode` that are listings.

use std::io::Write;

use gdbstub_target::ThreadId;

use super::arguments::{Format, Input};
use super::input::{Opened, STANDARD_ERROR, present_sources};
use crate::capture::Capture;
use crate::decode::TraceId;
use crate::history::{Cursor, Functions};
use crate::report::{self, CallStyle, InstructionStyle};

pub fn info(out: &mut dyn Write, input: &Input, json: bool) -> anyhow::Result<()> {
    // The process is about to end, and freeing a large index takes a while.
    let opened = std::mem::ManuallyDrop::new(Opened::new(input)?);
    Ok(if json {
        writeln!(out, "{:#}", report::Json(opened.summary().json()))
    } else {
        write!(out, "{}", opened.summary())
    }?)
}

fn list_sources(out: &mut dyn Write, capture: &Capture, only: Option<ThreadId>, format: Format) -> anyhow::Result<()> {
    let is_chosen = |id: &TraceId| match &capture.source_threads {
        Some(threads) => threads.get(id).is_some_and(|&thread| only.is_none_or(|only| only == thread)),
        None => true,
    };
    let list = if format == Format::Packets { report::list_packets } else { report::list_source_ranges };
    for source in present_sources(capture).into_iter().filter(is_chosen) {
        writeln!(out, "source: trace ID {source}")?;
        list(out, &capture.chunks, source)?;
    }
    Ok(())
}

pub fn decode(out: &mut dyn Write, input: &Input, format: Format) -> anyhow::Result<()> {
    let is_by_source =
        |capture: &Capture| format == Format::Packets || format == Format::Ranges && capture.source_threads.is_some();
    let capture = Opened::read(input, STANDARD_ERROR)?;
    // These listings need no index, unless it is to check an option. It then comes last, for what it says is missing.
    if is_by_source(&capture) && input.thread.is_none() && input.pid.is_none() && input.core.is_none() {
        list_sources(out, &capture, None, format)?;
        out.flush()?;
        return Opened::index(input, capture, STANDARD_ERROR).map(drop);
    }
    let opened = Opened::index(input, capture, STANDARD_ERROR)?;
    if is_by_source(&opened.capture) {
        return list_sources(out, &opened.capture, opened.summary().thread, format);
    }
    let (summary, mut cursor) = (opened.summary(), Cursor::default());
    for (thread, history) in summary.threads() {
        writeln!(out, "thread: {}", summary.thread_label(thread))?;
        if format == Format::Ranges {
            report::list_thread_ranges(out, &mut cursor, history)?;
        } else if format == Format::Calls {
            let style = CallStyle { indent: true, instructions: true, lines: false };
            report::list_calls(out, &mut cursor, &mut Functions::default(), history, 1..u64::MAX, style)?;
        } else {
            let style = InstructionStyle { source: true, omit_marker: true, ..InstructionStyle::default() };
            report::list_instructions(out, &mut cursor, history, history.first()..history.end(), style)?;
        }
    }
    Ok(())
}

//! `etmdb info`, and the formats of `decode` that are listings.

use std::io::Write;

use etmdb_capture::Capture;
use etmdb_core::ThreadId;
use etmdb_decode::TraceId;

use super::arguments::{Format, Input};
use super::input::{Opened, STANDARD_ERROR, present_sources};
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

/// Returns the sources that have trace, or the one that stands for a thread.
fn chosen_sources(capture: &Capture, only: Option<ThreadId>) -> impl Iterator<Item = TraceId> {
    present_sources(capture).into_iter().filter(move |id| match &capture.source_threads {
        Some(threads) => threads.get(id).is_some_and(|&thread| only.is_none_or(|only| only == thread)),
        None => true,
    })
}

fn list_packets(out: &mut dyn Write, capture: &Capture, only: Option<ThreadId>) -> anyhow::Result<()> {
    for source in chosen_sources(capture, only) {
        writeln!(out, "source: trace ID {source}")?;
        report::list_packets(out, &capture.chunks, source)?;
    }
    Ok(out.flush()?)
}

/// Lists each source's ranges. This is for comparison with other decoders, so it goes through a wrong build too, and
/// marks it.
fn list_source_ranges(out: &mut dyn Write, opened: &Opened) -> anyhow::Result<()> {
    let wrong_builds = opened.capture.wrong_builds();
    for sentence in report::wrong_builds(&opened.capture) {
        writeln!(out, "note: {sentence}")?;
    }
    for source in chosen_sources(&opened.capture, opened.summary().thread) {
        writeln!(out, "source: trace ID {source}")?;
        report::list_source_ranges(out, &opened.chunks_as_given, source, &wrong_builds)?;
    }
    Ok(())
}

pub fn decode(out: &mut dyn Write, input: &Input, format: Format) -> anyhow::Result<()> {
    let capture = Opened::read(input, STANDARD_ERROR)?;
    // Packets need no index, unless it is to check an option.
    if format == Format::Packets && input.thread.is_none() && input.pid.is_none() && input.core.is_none() {
        return list_packets(out, &capture, None);
    }
    let opened = Opened::index(input, capture, STANDARD_ERROR)?;
    if format == Format::Packets {
        return list_packets(out, &opened.capture, opened.summary().thread);
    } else if format == Format::Ranges && opened.capture.source_threads.is_some() {
        return list_source_ranges(out, &opened);
    }
    opened.list(|summary, mut view| {
        for (thread, history) in summary.threads() {
            writeln!(out, "thread: {}", summary.thread_label(thread))?;
            if format == Format::Ranges {
                report::list_thread_ranges(out, view.cursor(), history)?;
            } else if format == Format::Calls {
                let style = CallStyle { indent: true, instructions: true, lines: false };
                report::list_calls(out, &mut view, thread, 1..u64::MAX, style)?;
            } else {
                let style = InstructionStyle { source: true, omit_marker: true, ..InstructionStyle::default() };
                report::list_instructions(out, &mut view, thread, history.first()..history.end(), style)?;
            }
        }
        Ok(())
    })
}

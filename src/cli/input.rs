//! The commands that read a file.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use anyhow::bail;
use gdbstub_target::ThreadId;

use super::arguments::{Format, Input};
use super::tell;
use crate::capture::{self, Capture};
use crate::decode::{self, TraceId};
use crate::history::{Attribution, Cursor, Functions, Histories};
use crate::report::{self, CallStyle, InstructionStyle, Plain, Summary};

/// An input, decoded.
pub struct Opened {
    pub capture: Capture,
    pub histories: Histories,
    thread: Option<ThreadId>,
}

impl Opened {
    /// Also tells the user of the choices made and of anything missing.
    pub fn new(input: &Input) -> anyhow::Result<Self> {
        let mut capture = capture::open(&input.path, &input.options())?;
        capture.notes.iter().for_each(|note| tell(Plain(note)));
        if let Some(id) = input.trace_id {
            let known: BTreeSet<_> =
                capture.chunks.iter().flat_map(|chunk| chunk.tracers.iter().map(|tracer| tracer.id)).collect();
            if !known.contains(&id) {
                bail!("no source that can be decoded has the trace ID {id}: there are {}", joined(known));
            }
            let thread = capture.source_threads.as_ref().and_then(|threads| threads.get(&id)).copied();
            if thread.is_none() {
                capture.thread_names = BTreeMap::from([(ThreadId(1), format!("trace ID {id}"))]);
            }
            capture.source_threads = Some(BTreeMap::from([(id, thread.unwrap_or(ThreadId(1)))]));
        }
        let mut histories =
            Histories::new(capture.source_threads.clone().map_or(Attribution::ByContext, Attribution::BySource));
        capture.chunks.iter().for_each(|chunk| histories.append(chunk.clone()));

        let opened = Self { capture, histories, thread: input.thread.map(ThreadId) };
        if let Some(thread) = opened.thread.filter(|_| opened.summary().threads().next().is_none()) {
            let all = Summary { thread: None, ..opened.summary() };
            bail!(
                "thread {thread} executed nothing in this trace: there are {}",
                joined(all.threads().map(|(id, _)| all.thread_label(id)))
            );
        }
        opened.summary().problems().into_iter().for_each(tell);
        Ok(opened)
    }

    pub fn summary(&self) -> Summary<'_> {
        Summary { capture: &self.capture, histories: &self.histories, thread: self.thread }
    }

    /// The chosen sources that have any trace.
    fn sources(&self) -> Vec<TraceId> {
        let present = self.capture.chunks.iter().flat_map(|chunk| {
            decode::sources_in(chunk).into_keys().filter(|&id| chunk.tracers.iter().any(|tracer| tracer.id == id))
        });
        let is_chosen = |id: &TraceId| match &self.capture.source_threads {
            Some(threads) => threads.get(id).is_some_and(|&thread| self.thread.is_none_or(|only| only == thread)),
            None => true,
        };
        present.filter(is_chosen).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

pub fn info(out: &mut dyn Write, input: &Input, json: bool) -> anyhow::Result<()> {
    let opened = Opened::new(input)?;
    Ok(if json { writeln!(out, "{:#}", opened.summary().json()) } else { write!(out, "{}", opened.summary()) }?)
}

pub fn decode(out: &mut dyn Write, input: &Input, format: Format) -> anyhow::Result<()> {
    let opened = Opened::new(input)?;
    let chunks = &opened.capture.chunks;
    if format == Format::Packets || format == Format::Ranges && opened.capture.source_threads.is_some() {
        let list = if format == Format::Packets { report::list_packets } else { report::list_source_ranges };
        for source in opened.sources() {
            writeln!(out, "source: trace ID {source}")?;
            list(out, chunks, source)?;
        }
        return Ok(());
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

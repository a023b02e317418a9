//! Arm Debugger's trace dumps. `contents.ini` lists the buffers, and a `trace.ini` has each source's registers. They hold no code.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_core::ThreadId;

use super::error::SnapshotError;
use super::ini::{self, IniFile};
use super::sources::{choose_buffer, read_buffer, tracer};
use crate::capture::Capture;
use crate::options::InputOptions;

pub fn open(index: &IniFile, options: &InputOptions) -> Result<Capture, SnapshotError> {
    let trace = index.require("trace")?;
    let metadata = IniFile::open(&index.neighbour(trace.require("metadata")?)?)?;
    let mut notes = Vec::new();
    let mut buffers = Vec::new();
    for (name, file) in trace.entries().filter(|(key, _)| key.to_ascii_lowercase().starts_with("buffer")) {
        let (section, mut sources) = (metadata.require(name)?, Vec::new());
        for listed in ini::list(section.require("sources")?) {
            let source = metadata.require(listed)?;
            let (own, core) = (source.get("name")?.unwrap_or(listed), source.get("core")?.unwrap_or_default());
            match tracer(source.require("format")?, || metadata.require(listed), core)? {
                Ok(tracer) => sources.push((tracer, if core.is_empty() { own } else { core })),
                Err(why) => notes.push(format!("Source {own:.80} is skipped: {why}.")),
            }
        }
        buffers.push((name, file, section, sources));
    }
    let listed = Vec::from_iter(buffers.iter().map(|(name, .., sources)| (*name, !sources.is_empty())));
    let (name, file, section, sources) = &buffers[choose_buffer(&listed, options.buffer.as_deref(), &mut notes)?];

    let (mut source_threads, mut thread_names) = (BTreeMap::new(), BTreeMap::new());
    for ((tracer, core), thread) in sources.iter().zip((1..).map(ThreadId)) {
        if source_threads.insert(tracer.id, thread).is_some() {
            return Err(SnapshotError::RepeatedTraceId { buffer: name.to_string(), id: tracer.id });
        }
        thread_names.insert(thread, format!("{core}, trace ID {}", tracer.id));
    }
    let (capture, code) = Capture::of_given_code(options)?;
    let tracers = sources.iter().map(|(tracer, _)| *tracer).collect();
    let format = section.require("format")?;
    Ok(Capture {
        description: format!("trace dump, buffer {name}"),
        chunks: vec![read_buffer((name, format), &index.neighbour(file)?, tracers, Arc::new(code), &mut notes)?],
        source_threads: Some(source_threads),
        thread_names,
        notes,
        ..capture
    })
}

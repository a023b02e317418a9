//! Arm Debugger's trace dumps. `contents.ini` lists the buffers, and a `trace.ini` has each source's registers. They hold no code.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_image::AddressSpace;

use super::error::SnapshotError;
use super::ini::{self, IniFile};
use super::sources::{read_buffer, tracer};
use crate::capture::Capture;
use crate::options::{GivenCode, InputOptions};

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
    let names = Vec::from_iter(buffers.iter().map(|(name, ..)| name.to_string()));
    let chosen = match &options.buffer {
        Some(wanted) => buffers.iter().find(|(name, ..)| name.eq_ignore_ascii_case(wanted)),
        None => buffers.iter().find(|(.., sources)| !sources.is_empty()).or(buffers.first()),
    };
    let Some((name, file, section, sources)) = chosen else {
        return Err(SnapshotError::NoSuchBuffer { wanted: options.buffer.clone(), names });
    };
    if options.buffer.is_none() && names.len() > 1 {
        notes.push(format!("Reading buffer {name}. Choose another with --buffer: {}.", names.join(", ")));
    }

    let (mut source_threads, mut thread_names) = (BTreeMap::new(), BTreeMap::new());
    for ((tracer, core), thread) in sources.iter().zip((1..).map(ThreadId)) {
        if source_threads.insert(tracer.id, thread).is_some() {
            return Err(SnapshotError::RepeatedTraceId { buffer: name.to_string(), id: tracer.id });
        }
        thread_names.insert(thread, format!("{core}, trace ID {}", tracer.id));
    }
    let given = options.elfs.iter().map(|elf| elf.open_code()).collect::<Result<Vec<_>, _>>()?;
    let mappings = given.iter().map(|code| code.mappings(&[])).collect::<Result<Vec<_>, _>>()?.concat();
    let (tracers, code) = (sources.iter().map(|(tracer, _)| *tracer).collect(), AddressSpace::new(mappings.clone()));
    let format = section.require("format")?;
    Ok(Capture {
        description: format!("trace dump, buffer {name}"),
        chunks: vec![read_buffer((name, format), &index.neighbour(file)?, tracers, Arc::new(code), &mut notes)?],
        source_threads: Some(source_threads),
        thread_names,
        program: mappings.iter().find_map(|mapping| mapping.module.clone()),
        unchecked: given.iter().map(GivenCode::file).collect(),
        dumps: given.iter().map(GivenCode::file).collect(),
        notes,
        ..Capture::default()
    })
}

//! Snapshot directories, as Arm's debuggers write them and OpenCSD reads them.
//!
//! `snapshot.ini` lists a file for each core and each trace source, and a `trace.ini` that says which source serves
//! which core and writes to which buffer. A core's file lists dumps of its memory.

mod dumps;
mod error;
mod halt;
mod ini;
mod memory_spaces;
mod sources;
mod trace_dump;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_decode::{CodeMap, Context, TraceId, Tracer};
use etmdb_image::{AddressSpace, Module};

use self::dumps::Dumps;
pub use self::error::SnapshotError;
use self::halt::{halted_registers, hide_variables};
use self::ini::{IniFile, Section};
use self::memory_spaces::{CoreMemory, MemorySpaces};
use self::sources::{SkipReason, choose_buffer, read_buffer};
use crate::capture::Capture;
use crate::core_file::Core;
use crate::limits::DEVICES;
use crate::options::{GivenCode, InputOptions};

const SNAPSHOT: &str = "snapshot.ini";
const TRACE_DUMP: &str = "contents.ini";

/// Returns the `snapshot.ini` or the `contents.ini` that `path` is or holds.
pub fn find(path: &Path) -> Option<PathBuf> {
    [SNAPSHOT, TRACE_DUMP].into_iter().find_map(|index| match path.file_name() {
        Some(name) if name.eq_ignore_ascii_case(index) => Some(path.into()),
        _ => ini::entry_ignoring_case(path, index),
    })
}

/// A core or a trace source, with the file that describes it.
struct Device {
    name: String,
    file: IniFile,
}

/// The devices by their names in lower case.
type Devices = HashMap<String, Device>;

/// A trace source that can be decoded, and the core that it traces.
#[derive(Clone, Copy)]
struct Source<'a> {
    device: &'a Device,
    core: Option<&'a Device>,
    tracer: Tracer,
}

/// A trace buffer, and the sources that write to it.
struct Buffer<'a> {
    name: &'a str,
    section: Section<'a>,
    sources: Vec<Source<'a>>,
    /// Why each of its other sources cannot be decoded.
    skipped: Vec<String>,
}

struct CodeBySource(BTreeMap<TraceId, CoreMemory>);

impl CodeMap for CodeBySource {
    fn space(&self, source: TraceId, context: &Context) -> Arc<AddressSpace> {
        self.0.get(&source).map_or_else(|| AddressSpace::new([]), |memory| memory.seen_from(context))
    }
}

pub fn open(index: &Path, options: &InputOptions) -> Result<Capture, SnapshotError> {
    let is_trace_dump = index.file_name().is_some_and(|name| name.eq_ignore_ascii_case(TRACE_DUMP));
    // A debugger asks for files by absolute names.
    let index = IniFile::open(&canonical(index)?)?;
    if is_trace_dump {
        return trace_dump::open(&index, options);
    }
    let devices = devices(&index)?;
    let metadata = IniFile::open(&index.neighbour(index.require("trace")?.require("metadata")?)?)?;

    let mut notes = Vec::new();
    let all = buffers(&metadata, &devices, &mut notes)?;
    let listed = Vec::from_iter(all.iter().map(|buffer| (buffer.name, !buffer.sources.is_empty())));
    let buffer = &all[choose_buffer(&listed, options.buffer.as_deref(), &mut notes)?];
    notes.extend(buffer.skipped.iter().cloned());

    let mut dumps = Dumps::new(options.sysroot.as_deref(), &mut notes);
    let given = options.elfs.iter().map(|elf| elf.open_code()).collect::<Result<Vec<_>, _>>()?;
    let (mut spaces, mut source_threads, mut thread_names) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    let (mut program, mut dumped_ids, mut halted) = (None, BTreeSet::new(), None);
    for (&Source { device, core, tracer }, thread) in buffer.sources.iter().zip((1..).map(ThreadId)) {
        let mut mappings = core.map(|core| dumps.mappings(&core.file)).transpose()?.unwrap_or_default();
        let dumped: Vec<Module> = mappings.iter().filter_map(|(_, mapping)| mapping.module.clone()).collect();
        dumped_ids.extend(dumped.iter().filter_map(|module| module.image.headers.build_id.clone()));
        let own = given.iter().map(|code| code.mappings(&dumped)).collect::<Result<Vec<_>, _>>()?.concat();
        let is_program =
            |module: &&Module| !module.image.headers.relocatable || module.image.headers.interpreter.is_some();
        let first = own.iter().find_map(|mapping| mapping.module.as_ref());
        program = program.or(first.or(dumped.iter().find(is_program)).cloned());

        let registers = core.map(|core| core.file.section("regs")).transpose()?.flatten();
        if let Some((class, registers)) = registers.as_ref().and_then(halted_registers) {
            let memory = mappings.iter().map(|(_, mapping)| mapping);
            halted.get_or_insert_with(|| Core::of_memory(class, memory)).add_thread(thread, registers.clone());
            hide_variables(&mut mappings, &own, class, &registers);
        }
        mappings.extend(own.into_iter().map(|mapping| (MemorySpaces::ANY, mapping)));

        if spaces.insert(tracer.id, CoreMemory::new(&mappings)).is_some() {
            return Err(SnapshotError::RepeatedTraceId { buffer: buffer.name.into(), id: tracer.id });
        }
        source_threads.insert(tracer.id, thread);
        thread_names.insert(thread, format!("{}, trace ID {}", core.unwrap_or(device).name, tracer.id));
    }

    let is_dumped = |code: &&GivenCode| matches!(code, GivenCode::Elf(_, image) if image.headers.build_id.as_ref().is_some_and(|id| dumped_ids.contains(id)));
    let dumps = dumps.into_files().into_iter().chain(given.iter().map(GivenCode::file)).collect();
    let tracers = buffer.sources.iter().map(|source| source.tracer).collect();
    let (format, path) = (buffer.section.require("format")?, metadata.neighbour(buffer.section.require("file")?)?);
    Ok(Capture {
        unchecked: given.iter().filter(|code| !is_dumped(code)).map(GivenCode::file).collect(),
        dumps,
        description: format!("snapshot, buffer {}", buffer.name),
        chunks: vec![read_buffer((buffer.name, format), &path, tracers, Arc::new(CodeBySource(spaces)), &mut notes)?],
        source_threads: Some(source_threads),
        thread_names,
        program,
        halted,
        notes,
        ..Capture::default()
    })
}

fn canonical(path: &Path) -> Result<PathBuf, SnapshotError> {
    path.canonicalize().map_err(|source| SnapshotError::Unreadable { path: path.into(), source })
}

fn devices(index: &IniFile) -> Result<Devices, SnapshotError> {
    let (list, mut paths, mut devices) = (index.require("device_list")?, BTreeSet::new(), Devices::new());
    DEVICES.check(index.path.display(), list.entries().count())?;
    for (_, name) in list.entries() {
        let path = index.neighbour(name)?;
        if paths.insert(canonical(&path)?) {
            let file = IniFile::open(&path)?;
            let name = file.require("device")?.require("name")?.to_owned();
            if let Some(Device { name, file }) = devices.insert(name.to_lowercase(), Device { name, file }) {
                return Err(SnapshotError::RepeatedDevice { first: file.path, second: path, name });
            }
        }
    }
    Ok(devices)
}

fn buffers<'a>(
    metadata: &'a IniFile,
    devices: &'a Devices,
    notes: &mut Vec<String>,
) -> Result<Vec<Buffer<'a>>, SnapshotError> {
    let (mut buffers, mut listed, mut indices) = (Vec::new(), BTreeSet::new(), HashMap::new());
    let sections = ini::list(metadata.require("trace_buffers")?.require("buffers")?);
    for section in sections {
        if !listed.insert(section.to_lowercase()) {
            continue;
        }
        let section = metadata.require(section)?;
        let name = section.require("name")?;
        if indices.insert(name.to_lowercase(), buffers.len()).is_some() {
            return Err(SnapshotError::RepeatedBuffer { path: metadata.path.clone(), name: name.into() });
        }
        buffers.push(Buffer { name, section, sources: Vec::new(), skipped: Vec::new() });
    }
    let mut cores = HashMap::new();
    for (core, source) in metadata.section("core_trace_sources")?.iter().flat_map(Section::entries) {
        cores.entry(source.to_lowercase()).or_insert(devices.get(&core.to_lowercase()).ok_or(core));
    }
    let source = |name: &str| -> Result<Result<Source<'a>, SkipReason>, SnapshotError> {
        let Some(device) = devices.get(&name.to_lowercase()) else { return Ok(Err(SkipReason::NoDevice)) };
        let core = cores.get(&name.to_lowercase()).and_then(|core| core.ok());
        Ok(tracer(&device.file, core)?.map(|tracer| Source { device, core, tracer }))
    };
    for (name, named) in metadata.require("source_buffers")?.entries() {
        let targets: BTreeSet<_> = ini::list(named).filter_map(|target| indices.get(&target.to_lowercase())).collect();
        if targets.is_empty() {
            notes.push(format!("Source {name} is skipped: it writes to {named}, and no buffer has that name."));
            continue;
        }
        let source = source(name)?;
        if let (Ok(_), Some(Err(core))) = (&source, cores.get(&name.to_lowercase())) {
            notes.push(format!("Source {name} has no dumps: it traces {core:.80}, and no device has that name."));
        }
        for &index in targets {
            match &source {
                Ok(source) => buffers[index].sources.push(*source),
                Err(why) => buffers[index].skipped.push(format!("Source {name:.80} is skipped: {why}.")),
            }
        }
    }
    Ok(buffers)
}

/// Returns a source's tracer, or else why its trace cannot be decoded.
fn tracer(file: &IniFile, core: Option<&Device>) -> Result<Result<Tracer, SkipReason>, SnapshotError> {
    let core = core.map(|core| core.file.require("device")?.get("type")).transpose()?.flatten();
    sources::tracer(file.require("device")?.require("type")?, || file.require("regs"), core.unwrap_or_default())
}

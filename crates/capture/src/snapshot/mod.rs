//! Snapshot directories, as Arm's debuggers write them and OpenCSD reads them.
//!
//! `snapshot.ini` lists a file for each core and each trace source, and a `trace.ini` that says which source serves
//! which core and writes to which buffer. A core's file lists dumps of its memory.

mod dumps;
mod error;
mod ini;
mod memory_spaces;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, CodeMap, Context, Framing, Protocol, TraceId, Tracer, etm3, etm4, port};
use etmdb_image::{AddressSpace, Image, Module, map_file};

use self::dumps::Dumps;
pub use self::error::SnapshotError;
use self::ini::{IniFile, Section};
use self::memory_spaces::{CoreMemory, MemorySpaces};
use crate::capture::Capture;
use crate::code_file::CodeFile;
use crate::limits::DEVICES;
use crate::options::InputOptions;

/// Returns the `snapshot.ini` that `path` is or holds.
pub fn find(path: &Path) -> Option<PathBuf> {
    match path.file_name() {
        Some(name) if name.eq_ignore_ascii_case("snapshot.ini") => Some(path.into()),
        _ => ini::entry_ignoring_case(path, "snapshot.ini"),
    }
}

/// A core or a trace source, with the file that describes it.
struct Device {
    name: String,
    file: IniFile,
}

/// The devices by their names in lower case.
type Devices = HashMap<String, Device>;

/// Why a source's trace is not decoded.
#[derive(Debug, thiserror::Error)]
enum SkipReason {
    #[error("snapshot.ini lists no such device")]
    NoDevice,
    #[error("{:.80} cannot be decoded", format!("{} trace", .0))]
    UnknownType(String),
    #[error("{0:.80} cannot be decoded")]
    UnsupportedSetting(&'static str),
}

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
    // A debugger asks for files by absolute names.
    let index = IniFile::open(&canonical(index)?)?;
    let devices = devices(&index)?;
    let metadata = IniFile::open(&index.neighbour(index.require("trace")?.require("metadata")?)?)?;

    let mut notes = Vec::new();
    let buffer = choose_buffer(buffers(&metadata, &devices, &mut notes)?, options.buffer.as_deref(), &mut notes)?;
    notes.extend(buffer.skipped.iter().cloned());
    let (bytes, framing) = read_buffer(&metadata, &buffer, &mut notes)?;

    let mut dumps = Dumps::new(options.sysroot.as_deref(), &mut notes);
    let elfs = options.elfs.iter().map(|elf| Ok((elf, elf.open()?))).collect::<Result<Vec<_>, SnapshotError>>()?;
    let (mut spaces, mut source_threads, mut thread_names) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    let (mut program, mut dumped_ids) = (None, BTreeSet::new());
    for (&Source { device, core, tracer }, thread) in buffer.sources.iter().zip((1..).map(ThreadId)) {
        let mut mappings = core.map(|core| dumps.mappings(&core.file)).transpose()?.unwrap_or_default();
        let dumped: Vec<Module> = mappings.iter().filter_map(|(_, mapping)| mapping.module.clone()).collect();
        dumped_ids.extend(dumped.iter().filter_map(|module| module.image.headers.build_id.clone()));
        let given = elfs.iter().map(|(elf, image)| elf.place(image, &dumped)).collect::<Result<Vec<_>, _>>()?;
        mappings.extend(given.iter().flat_map(Module::mappings).map(|mapping| (MemorySpaces::ANY, mapping)));
        let is_program =
            |module: &&Module| !module.image.headers.relocatable || module.image.headers.interpreter.is_some();
        program = program.or(given.first().or(dumped.iter().find(is_program)).cloned());

        if spaces.insert(tracer.id, CoreMemory::new(&mappings)).is_some() {
            return Err(SnapshotError::RepeatedTraceId { buffer: buffer.name.into(), id: tracer.id });
        }
        source_threads.insert(tracer.id, thread);
        thread_names.insert(thread, format!("{}, trace ID {}", core.unwrap_or(device).name, tracer.id));
    }

    let tracers = buffer.sources.iter().map(|source| source.tracer).collect();
    let is_dumped = |image: &Image| image.headers.build_id.as_ref().is_some_and(|id| dumped_ids.contains(id));
    Ok(Capture {
        unchecked: elfs.iter().filter(|(_, image)| !is_dumped(image)).map(|(_, image)| CodeFile::of(image)).collect(),
        dumps: dumps.into_files(),
        description: format!("snapshot, buffer {}", buffer.name),
        chunks: vec![Chunk { bytes, framing, tracers, code: Arc::new(CodeBySource(spaces)), thread: None, loss: None }],
        source_threads: Some(source_threads),
        thread_names,
        program,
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

fn read_buffer(
    metadata: &IniFile,
    buffer: &Buffer<'_>,
    notes: &mut Vec<String>,
) -> Result<(Bytes, Framing), SnapshotError> {
    let format = buffer.section.require("format")?.to_ascii_lowercase();
    let path = metadata.neighbour(buffer.section.require("file")?)?;
    let bytes = map_file(&path).map_err(|source| SnapshotError::UnreadableBuffer { path, source })?;
    Ok(match format.as_str() {
        "coresight" if port::is_from_port(&bytes) => {
            notes.push(format!("Buffer {} has synchronisation packets: it is read as a TPIU's output.", buffer.name));
            (port::frames(&bytes).into(), Framing::Frames)
        }
        "coresight" => (bytes, Framing::Frames),
        // Arm's DSTREAM probe ends each 512 bytes of a port's output with eight of its own.
        "dstream_coresight" => {
            let output: Vec<u8> = bytes.chunks(512).flat_map(|block| block.iter().take(504)).copied().collect();
            (port::frames(&output).into(), Framing::Frames)
        }
        "source_data" => (bytes, Framing::Raw(buffer.sources.first().map_or(TraceId(0), |source| source.tracer.id))),
        _ => return Err(SnapshotError::UnknownBufferFormat { buffer: buffer.name.into(), format }),
    })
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

fn choose_buffer<'a>(
    mut all: Vec<Buffer<'a>>,
    wanted: Option<&str>,
    notes: &mut Vec<String>,
) -> Result<Buffer<'a>, SnapshotError> {
    let names: Vec<String> = all.iter().map(|buffer| buffer.name.into()).collect();
    let index = match wanted {
        Some(name) => all.iter().position(|buffer| buffer.name.eq_ignore_ascii_case(name)),
        None => all.iter().position(|buffer| !buffer.sources.is_empty()).or((!all.is_empty()).then_some(0)),
    };
    let Some(index) = index else { return Err(SnapshotError::NoSuchBuffer { wanted: wanted.map(Into::into), names }) };
    if wanted.is_none() && all.len() > 1 {
        notes.push(format!("Reading buffer {}. Choose another with --buffer: {}.", all[index].name, names.join(", ")));
    }
    Ok(all.swap_remove(index))
}

/// Returns a source's tracer, or else why its trace cannot be decoded.
fn tracer(file: &IniFile, core: Option<&Device>) -> Result<Result<Tracer, SkipReason>, SnapshotError> {
    const ETE_DEVARCH: u32 = 0x4770_5a13;
    let kind = file.require("device")?.require("type")?.to_ascii_uppercase();
    let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| kind.starts_with(prefix));
    let (protocol, id) = if is(&["ETM4", "ETE"]) {
        let registers = file.require("regs")?;
        let config = etm4::Config {
            trcconfigr: registers.require_number("TRCCONFIGR")?,
            trcidr0: registers.require_number("TRCIDR0")?,
            trcidr1: registers.number("TRCIDR1")?.unwrap_or(0),
            trcidr2: registers.require_number("TRCIDR2")?,
            trcidr8: registers.number("TRCIDR8")?.unwrap_or(0),
            trcdevarch: registers.number("TRCDEVARCH")?.unwrap_or(if is(&["ETE"]) { ETE_DEVARCH } else { 0 }),
        };
        (Protocol::Etm4(config), registers.require_number::<u32>("TRCTRACEIDR")?)
    } else if is(&["ETM3", "PTM", "PFT"]) {
        let registers = file.require("regs")?;
        let core = core.map(|core| core.file.require("device")?.get("type")).transpose()?.flatten().unwrap_or_default();
        let config = etm3::Config {
            etmcr: registers.require_number("ETMCR")?,
            etmidr: registers.require_number("ETMIDR")?,
            etmccer: registers.require_number("ETMCCER")?,
            // As in Cortex-M4 and ARMv7-M.
            m_profile: core.to_ascii_uppercase().contains("-M"),
        };
        (Protocol::Etm3(config), registers.require_number("ETMTRACEIDR")?)
    } else {
        return Ok(Err(SkipReason::UnknownType(kind)));
    };
    Ok(match protocol.unsupported() {
        Some(what) => Err(SkipReason::UnsupportedSetting(what)),
        None => Ok(Tracer { id: TraceId(id as u8 & 0x7f), protocol }),
    })
}

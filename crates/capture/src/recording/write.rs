//! Turns a journal into a manifest and the files that it refers to, and archives them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{
    Seek, SeekFrom, Write, {self},
};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use etmdb_core::{Library, Stop, StopReason, ThreadId};
use etmdb_decode::{Blocks, Chunk, Framing, Loss, Protocol, Tracer};
use etmdb_image::{AddressSpace, Content, Image, Mapping, Module};
use rangemap::RangeSet;

use super::destination::Watcher;
use super::manifest::{
    Hex, Manifest, {self},
};
use super::{CORE, Destination, MANIFEST};
use crate::core_file::ReadMemory;
use crate::perf::{PerfWriter, slices};
use crate::{CoreSource, Entry, Journal, ThreadCode, UnstableMemory};

/// The first files of the manifest. The images follow.
const PERF_DATA: usize = 0;
const LOOSE_CODE: usize = 1;
const FIRST_IMAGE: usize = 2;
const SYSROOT: &str = "sysroot";

pub struct Recording {
    pub journal: Journal,
    /// What produced the trace, in words.
    pub source: String,
    pub pid: u32,
    pub program: Option<PathBuf>,
    pub thread_names: BTreeMap<ThreadId, String>,
    /// By the dynamic linker's names for them, which are the ones that GDB looks for when it opens the core.
    pub libraries: Vec<Library>,
    pub end: Option<Stop>,
    pub core: Option<CoreSource>,
    pub unstable: Option<UnstableMemory>,
}

impl Recording {
    /// `read` gives the memory for the core.
    pub fn save(&self, destination: &Destination, read: ReadMemory<'_>, watcher: Watcher<'_>) -> anyhow::Result<()> {
        destination.write(watcher, |out| self.write(out, read))
    }

    pub(super) fn write(&self, out: &mut (impl Write + Seek), read: ReadMemory<'_>) -> io::Result<()> {
        let mut code = Code::default();
        let spaces: Vec<_> = self.journal.entries.iter().map(|entry| entry.code().map(|s| code.space(&s))).collect();
        let mut thread_spaces = |chunk: &Chunk| -> BTreeMap<_, _> {
            let all =
                ThreadCode::of(chunk).filter(|_| !chunk.bytes.is_empty()).into_iter().flat_map(|code| &code.spaces);
            all.map(|(thread, space)| (thread.0, code.space(space))).collect()
        };
        let is_together = |entry: &&Entry| matches!(entry, Entry::Together(..));
        let shared = self.journal.entries.iter().filter(is_together).flat_map(Entry::chunks);
        let mut thread_spaces = Vec::from_iter(shared.map(&mut thread_spaces)).into_iter();
        let members = code.member_names();
        let mut manifest = self.describe(&code);

        let mut perf = PerfWriter::new(self.pid, self.journal.chunks());
        for thread in manifest.threads.iter().filter(|thread| thread.process.is_none()) {
            perf.thread(ThreadId(thread.id), thread.name.as_deref().unwrap_or("?"));
        }
        for (module, &file) in code.modules.iter().zip(&code.module_files) {
            members[file].strip_prefix(SYSROOT).into_iter().for_each(|name| perf.module(module, name));
        }
        let is_shared = |chunk: &Chunk| chunk.thread.is_none() || ThreadCode::of(chunk).is_some();
        let mut blocks = Blocks::default();
        let mut store = |chunk: &Chunk, is_shared: bool, perf: &mut PerfWriter| {
            if !is_shared {
                return (PERF_DATA, perf.chunk(chunk));
            }
            // perf gets it in pieces, so the whole has to be kept elsewhere.
            code.loose.extend_from_slice(&chunk.bytes);
            (LOOSE_CODE, code.loose.len() - chunk.bytes.len()..code.loose.len())
        };
        for (entry, space) in self.journal.entries.iter().zip(spaces.into_iter().map(Option::unwrap_or_default)) {
            let entry = match entry {
                Entry::Trace(chunk) => trace_entry(chunk, space, store(chunk, false, &mut perf), &mut manifest.tracers),
                Entry::Together(chunks, periods) => {
                    // The threads of a CPU's trace have no pieces of their own.
                    let cut = chunks.iter().filter(|chunk| chunk.thread.is_none() && ThreadCode::of(chunk).is_none());
                    let mut pieces: Vec<_> = cut.flat_map(|chunk| slices(chunk, &mut blocks)).collect();
                    pieces.sort_by_key(|&(time, _)| time);
                    for (_, piece) in &pieces {
                        perf.chunk(piece);
                    }
                    let dated = chunks.iter().zip(periods).map(|(chunk, period)| manifest::Dated {
                        stream: period.stream,
                        start: period.span.start,
                        end: period.span.end,
                        entry: trace_entry(
                            chunk,
                            space,
                            store(chunk, is_shared(chunk), &mut perf),
                            &mut manifest.tracers,
                        ),
                        spaces: thread_spaces.next().unwrap_or_default(),
                    });
                    manifest::Entry::Together(dated.collect())
                }
                Entry::Stop { thread, pc, .. } => manifest::Entry::Stop { thread: thread.0, pc: Hex(pc.0), space },
                Entry::Moved(thread) => manifest::Entry::Moved { thread: thread.0 },
            };
            manifest.journal.push(entry);
        }

        let links = self.links(&code, &members);
        let mut files: Vec<(String, Option<String>, Bytes)> =
            vec![("perf.data".into(), None, perf.finish().into()), ("code".into(), None, code.loose.into())];
        let images = code.images.iter().zip(members);
        files
            .extend(images.map(|(image, name)| (name, Some(image.path.to_string_lossy().into()), image.bytes.clone())));
        for (member, path, bytes) in &files {
            manifest.files.push(manifest::File {
                member: member.clone(),
                crc32: crc32fast::hash(bytes),
                path: path.clone(),
            });
        }
        let module =
            |(module, file): (&Module, &usize)| manifest::Module { file: FIRST_IMAGE + file, bias: Hex(module.bias) };
        manifest.modules = code.modules.iter().zip(&code.module_files).map(module).collect();
        (manifest.mappings, manifest.spaces, manifest.filters) = (code.mappings, code.spaces, code.filters);
        manifest.version = manifest.oldest_version();
        let manifest = serde_json::to_vec(&manifest)?;

        // What matters most comes first, in case a copy is cut short.
        let mut archive = tar::Builder::new(out);
        archive.append_data(&mut header(manifest.len() as u64), MANIFEST, &manifest[..])?;
        for (member, _, bytes) in &files {
            archive.append_data(&mut header(bytes.len() as u64), member, &bytes[..])?;
        }
        for (name, target) in links {
            let mut header = header(0);
            header.set_entry_type(tar::EntryType::Link);
            archive.append_link(&mut header, name, target)?;
        }
        self.core.as_ref().map_or(Ok(()), |core| append_core(archive.get_mut(), core, read))?;
        archive.finish()
    }

    fn describe(&self, code: &Code) -> Manifest {
        let mut threads: BTreeSet<ThreadId> = self.thread_names.keys().copied().collect();
        threads.extend(self.journal.first_numbers.keys().copied().chain([ThreadId(self.pid)]));
        // After an exit the process cannot say, but a space lists its program first.
        let last = self.journal.entries.iter().rev().filter_map(Entry::code).find(|space| !space.modules().is_empty());
        let named = code.images.iter().find(|image| Some(&image.path) == self.program.as_ref()).cloned();
        let first = || Some(last?.modules().iter().find(|module| module.image.path.is_absolute())?.image.clone());
        let program = named.or_else(first).map(|image| image.path.clone());
        let short_name = program.as_deref().and_then(Path::file_name).map(|name| name.to_string_lossy().into_owned());
        let thread = |id: ThreadId| manifest::Thread {
            id: id.0,
            name: self.thread_names.get(&id).or(short_name.as_ref().filter(|_| id.0 == self.pid)).cloned(),
            first_instruction: self.journal.first_numbers.get(&id).copied(),
            process: None,
        };
        let foreign_threads: BTreeMap<_, _> = self.journal.entries.iter().flat_map(Entry::foreign_threads).collect();
        let foreign_threads = foreign_threads.into_iter().map(|(id, foreign)| {
            let program = foreign.program.as_ref().map(|path| path.to_string_lossy().into());
            let process = Some(manifest::Process { pid: foreign.pid, program });
            manifest::Thread { name: foreign.name.clone(), process, ..thread(id) }
        });
        Manifest {
            format: manifest::FORMAT.into(),
            writer: concat!("etmdb ", env!("CARGO_PKG_VERSION")).into(),
            source: self.source.clone(),
            pid: self.pid,
            program: program.as_ref().map(|path| path.to_string_lossy().into()),
            threads: threads.into_iter().map(thread).chain(foreign_threads).collect(),
            end: self.end.and_then(|Stop { thread, reason }| match reason {
                StopReason::Signal(signal) => Some(manifest::End::Signal { thread: thread.0, signal: signal.0 }),
                StopReason::Killed(signal) => Some(manifest::End::Killed { signal: signal.0 }),
                StopReason::Exited(status) => Some(manifest::End::Exited { status }),
                _ => None,
            }),
            has_core: self.core.is_some(),
            unstable: self.unstable.as_ref().map(describe_unstable),
            ..Manifest::default()
        }
    }

    /// Other names for members, each with the member that it stands for.
    fn links(&self, code: &Code, members: &[String]) -> BTreeMap<String, String> {
        let link = |library: &Library| {
            let dynamic = |module: &Module| module.image.headers.dynamic.map(|at| at.wrapping_add(module.bias));
            let index = code.modules.iter().rposition(|module| dynamic(module) == Some(library.dynamic))?;
            let name = Some(under(SYSROOT, &library.path)).filter(|name| !members.contains(name))?;
            library.path.is_absolute().then(|| (name, members[code.module_files[index]].clone()))
        };
        self.libraries.iter().filter_map(link).collect()
    }
}

fn trace_entry(
    chunk: &Chunk,
    space: usize,
    (file, place): (usize, Range<usize>),
    sets: &mut Vec<Vec<manifest::Tracer>>,
) -> manifest::Entry {
    let set: Vec<_> = chunk.tracers.iter().map(tracer).collect();
    manifest::Entry::Trace {
        file,
        offset: place.start,
        size: place.len(),
        raw_source: if let Framing::Raw(id) = chunk.framing { Some(id.0) } else { None },
        tracers: sets.iter().position(|known| *known == set).unwrap_or_else(|| push(sets, set)),
        space,
        thread: chunk.thread.map(|thread| thread.0),
        loss: chunk.loss.map(|loss| match loss {
            Loss::Wrapped => manifest::Loss::Wrapped,
            Loss::Truncated | Loss::FileCut => manifest::Loss::Truncated,
            Loss::RecordsLost => manifest::Loss::RecordsLost,
            Loss::Paused => manifest::Loss::Paused,
            Loss::Untraced => manifest::Loss::Untraced,
        }),
    }
}

fn tracer(tracer: &Tracer) -> manifest::Tracer {
    let protocol = match tracer.protocol {
        Protocol::Etm4(_) => "etm4",
        Protocol::Etm3(_) => "etm3",
    };
    let registers = tracer.protocol.registers();
    let registers = registers.into_iter().map(|(name, value)| (name.into(), Hex(value.into()))).collect();
    manifest::Tracer { id: tracer.id.0, protocol: protocol.into(), registers }
}

/// Every version of the code, with all that they share stored once.
#[derive(Default)]
struct Code {
    images: Vec<Arc<Image>>,
    modules: Vec<Module>,
    /// The index of each module's image.
    module_files: Vec<usize>,
    /// Code that is in no image: generated, or patched.
    loose: Vec<u8>,
    loose_offsets: HashMap<Bytes, usize>,
    mappings: Vec<manifest::Mapping>,
    mapping_indices: HashMap<manifest::Mapping, usize>,
    spaces: Vec<Vec<usize>>,
    space_indices: HashMap<u64, usize>,
    filters: Vec<manifest::Filter>,
}

impl Code {
    fn space(&mut self, space: &AddressSpace) -> usize {
        if let Some(&index) = self.space_indices.get(&space.version()) {
            return index;
        }
        // A space takes the order of its modules from that of its mappings.
        let mut mappings: Vec<&Mapping> = space.mappings().iter().collect();
        mappings.sort_by_cached_key(|m| space.modules().iter().position(|module| m.module.as_ref() == Some(module)));
        let indices = mappings.into_iter().map(|mapping| self.mapping(mapping)).collect();
        self.space_indices.insert(space.version(), self.spaces.len());
        let ranges = space.filter().map(|ranges| ranges.iter().map(|r| [Hex(r.start.0), Hex(r.end.0)]).collect());
        self.filters.extend(ranges.map(|ranges| manifest::Filter { space: self.spaces.len(), ranges }));
        push(&mut self.spaces, indices)
    }

    fn mapping(&mut self, mapping: &Mapping) -> usize {
        let module = mapping.module.as_ref().map(|module| self.module(module));
        let content = match &mapping.content {
            Content::Bytes(bytes) => self.bytes(bytes, module),
            Content::Missing(name) => manifest::Content::Missing { name: name.to_string() },
            Content::Changed => manifest::Content::Changed,
        };
        let saved =
            manifest::Mapping { start: Hex(mapping.range.start.0), end: Hex(mapping.range.end.0), module, content };
        *self.mapping_indices.entry(saved.clone()).or_insert_with(|| push(&mut self.mappings, saved))
    }

    fn bytes(&mut self, bytes: &Bytes, module: Option<usize>) -> manifest::Content {
        let within = |module: usize| {
            let (whole, index) = (&self.modules[module].image.bytes, self.module_files[module]);
            let offset = bytes.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
            (offset + bytes.len() <= whole.len())
                .then_some(manifest::Content::Bytes { file: FIRST_IMAGE + index, offset })
        };
        module.and_then(within).unwrap_or_else(|| {
            let offset = *self.loose_offsets.entry(bytes.clone()).or_insert_with(|| {
                self.loose.extend_from_slice(bytes);
                self.loose.len() - bytes.len()
            });
            manifest::Content::Bytes { file: LOOSE_CODE, offset }
        })
    }

    fn module(&mut self, module: &Module) -> usize {
        self.modules.iter().position(|known| known == module).unwrap_or_else(|| {
            let (image, images) = (&module.image, &mut self.images);
            // A library that is loaded again and again is read again each time.
            let known = images.iter().position(|known| known.path == image.path && known.bytes == image.bytes);
            self.module_files.push(known.unwrap_or_else(|| push(images, image.clone())));
            push(&mut self.modules, module.clone())
        })
    }

    /// The newest file of each name is in the sysroot.
    fn member_names(&self) -> Vec<String> {
        let names: Vec<_> = self.images.iter().map(|image| under(SYSROOT, &image.path)).collect();
        let name = |(index, image): (usize, &Arc<Image>)| match names[index + 1..].contains(&names[index]) {
            true => under(&format!("older/{index}"), &image.path),
            false => names[index].clone(),
        };
        self.images.iter().enumerate().map(name).collect()
    }
}

/// Returns the new item's index.
fn push<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

/// `path` below `directory`, with nothing in it that could lead back out.
fn under(directory: &str, path: &Path) -> String {
    let parts = path.components().filter(|part| matches!(part, Component::Normal(_)));
    parts.fold(directory.into(), |name, part| format!("{name}/{}", part.as_os_str().to_string_lossy()))
}

pub(super) fn header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()));
    header
}

/// A core may be larger than memory, and its size is known only once it is written.
fn append_core(out: &mut (impl Write + Seek), core: &CoreSource, read: ReadMemory<'_>) -> io::Result<()> {
    const BLOCK: u64 = 512;
    let start = out.seek(SeekFrom::Current(BLOCK as i64))?;
    core.write(out, read)?;
    let size = out.stream_position()? - start;
    let mut header = header(size);
    header.set_path(CORE)?;
    header.set_cksum();
    out.seek(SeekFrom::Start(start - BLOCK))?;
    out.write_all(header.as_bytes())?;
    out.seek(SeekFrom::Start(start + size.next_multiple_of(BLOCK))).map(drop)
}

fn describe_unstable(unstable: &UnstableMemory) -> manifest::Unstable {
    let list = |ranges: &RangeSet<u64>| ranges.iter().map(|range| [Hex(range.start), Hex(range.end)]).collect();
    manifest::Unstable {
        unprotected: list(&unstable.unprotected),
        volatile: list(&unstable.volatile),
        call_outputs: unstable.call_outputs.iter().map(|(thread, outputs)| (thread.0, list(outputs))).collect(),
    }
}

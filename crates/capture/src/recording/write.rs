//! Turns a journal into a manifest and the files that it refers to, and archives them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use etmdb_core::{Library, Stop, StopReason, ThreadId};
use etmdb_decode::{BlockCache, Chunk, Framing, Loss, Protocol, Tracer};
use etmdb_image::{Image, Module};
use rangemap::RangeSet;

use super::archive::{BUFFER, END, MANIFEST, RECORDING_FORMAT, header};
use super::code_table::{CodeTable, FIRST_IMAGE, LOOSE_CODE, PERF_DATA, SYSROOT, push, under};
use super::destination::{Destination, OnProgress, SaveError};
use super::epoch::{Epoch, SavedArea};
use super::manifest::{self, Hex, Manifest};
use super::redaction::{DontDumpMarks, Redaction};
use super::values::{CoreMemory, Shortfall, append_core, append_epochs};
use crate::core_file::{CoreSource, ReadMemory};
use crate::journal::{Entry, Journal};
use crate::perf::{PerfWriter, slices};
use crate::thread_code::ThreadCode;
use crate::unstable::UnstableMemory;

/// All that is saved of a run.
pub struct Recording {
    /// All that was seen of the process.
    pub journal: Journal,
    /// What produced the trace, in words.
    pub source: String,
    /// The recorded process.
    pub pid: u32,
    /// The program that it ran, if that is known.
    pub program: Option<PathBuf>,
    /// The name of each thread that has one.
    pub thread_names: BTreeMap<ThreadId, String>,
    /// The libraries under the dynamic linker's names, which a debugger looks for when it opens the core.
    pub libraries: Vec<Library>,
    /// The last stop.
    pub end: Option<Stop>,
    /// The state at that stop, or just before the exit, if a core is to be saved.
    pub core: Option<CoreSource>,
    /// Has much of the core's memory. That needs no turn of the process's own thread, and is far quicker.
    pub core_memory: Option<CoreMemory>,
    /// The addresses that have ever been marked `MADV_DONTDUMP`. Nothing that they have held is saved.
    pub kept_from_cores: DontDumpMarks,
}

impl Recording {
    /// Saves the recording. `read` gives the rest of the core's memory, and `on_progress` hears of the progress.
    ///
    /// The oldest epochs are left out if there is no room for them, and the result then says so.
    pub fn save(
        &self,
        destination: &Destination,
        read: ReadMemory<'_>,
        on_progress: OnProgress<'_>,
    ) -> Result<Option<Shortfall>, SaveError> {
        destination.write(on_progress, |out| self.write(out, read))
    }

    pub(super) fn write(&self, out: &mut (impl Write + Seek), read: ReadMemory<'_>) -> io::Result<Option<Shortfall>> {
        let journal = Redaction::for_journal(&self.kept_from_cores, &self.journal).journal(&self.journal);
        let redaction = Redaction::for_core(&self.kept_from_cores, &self.journal);
        let epochs = Epoch::all_in(&journal);
        // What matters most comes first, in case the disk is short or a copy is cut.
        let mut buffered = BufWriter::with_capacity(BUFFER, &mut *out);
        let images = self.write_path(&mut buffered, epochs.len())?;
        buffered.seek(SeekFrom::Current(-(END.len() as i64)))?;
        let in_core = match &self.core {
            Some(core) => {
                append_core(&mut buffered, &redaction.core(core), self.core_memory.as_ref(), read, epochs.last())?
            }
            None => RangeSet::new(),
        };
        buffered.into_inner().map_err(io::IntoInnerError::into_error)?;
        append_epochs(out, &epochs, &in_core, &images)
    }

    /// Writes an archive of the manifest, the trace and the code. Returns the images among the manifest's files.
    fn write_path(&self, out: &mut impl Write, epochs: usize) -> io::Result<Vec<Arc<Image>>> {
        let mut code = CodeTable::default();
        let spaces: Vec<_> = self.journal.entries.iter().map(|entry| entry.code().map(|s| code.space(&s))).collect();
        let mut thread_spaces = |chunk: &Chunk| match ThreadCode::of(chunk) {
            Some(threads) if !chunk.bytes.is_empty() => {
                threads.spaces.iter().map(|(thread, space)| (thread.0, code.space(space))).collect()
            }
            _ => BTreeMap::new(),
        };
        let is_together = |entry: &&Entry| matches!(entry, Entry::Together(..));
        let shared = self.journal.entries.iter().filter(is_together).flat_map(Entry::chunks);
        let mut thread_spaces = Vec::from_iter(shared.map(&mut thread_spaces)).into_iter();
        let members = code.member_names();
        let mut manifest = Manifest { epochs, ..self.describe(&code) };

        let mut perf = PerfWriter::new(self.pid, self.journal.chunks());
        for thread in manifest.threads.iter().filter(|thread| thread.process.is_none()) {
            perf.thread(ThreadId(thread.id), thread.name.as_deref().unwrap_or("?"));
        }
        for (module, &file) in code.modules.iter().zip(&code.module_files) {
            if let Some(name) = members[file].strip_prefix(SYSROOT) {
                perf.module(module, name);
            }
        }
        let is_shared = |chunk: &Chunk| chunk.thread.is_none() || ThreadCode::of(chunk).is_some();
        let mut blocks = BlockCache::default();
        let mut store = |chunk: &Chunk, is_shared: bool, perf: &mut PerfWriter| {
            if !is_shared {
                return (PERF_DATA, perf.chunk(chunk));
            }
            // perf gets it in pieces, so the whole has to be kept elsewhere.
            code.loose.extend_from_slice(&chunk.bytes);
            (LOOSE_CODE, code.loose.len() - chunk.bytes.len()..code.loose.len())
        };
        let mut epoch = None;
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
                    let dated = chunks.iter().zip(periods).map(|(chunk, period)| manifest::ConcurrentTrace {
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
                    manifest::SavedEntry::Together(dated.collect())
                }
                Entry::Stop { thread, pc, .. } => manifest::SavedEntry::Stop { thread: thread.0, pc: Hex(pc.0), space },
                Entry::Moved(thread) => manifest::SavedEntry::Moved { thread: thread.0 },
                Entry::Edit { .. } => manifest::SavedEntry::Edit,
                Entry::Snapshot { .. } => {
                    let number = epoch.map_or(0, |before| before + 1);
                    manifest::SavedEntry::Epoch { number: *epoch.insert(number), count: 1 }
                }
                Entry::Syscall(_) | Entry::Signal(_) => {
                    if let Some(manifest::SavedEntry::Epoch { count, .. }) = manifest.journal.last_mut() {
                        *count += 1;
                        continue;
                    }
                    manifest::SavedEntry::Epoch { number: *epoch.get_or_insert(0), count: 1 }
                }
            };
            manifest.journal.push(entry);
        }

        let links = self.links(&code, &members);
        let mut files: Vec<(String, Option<String>, Vec<Bytes>)> =
            vec![("perf.data".into(), None, perf.finish()), ("code".into(), None, vec![code.loose.into()])];
        let images = code.images.iter().zip(members);
        files.extend(
            images.map(|(image, name)| (name, Some(image.path.to_string_lossy().into()), vec![image.bytes.clone()])),
        );
        for (member, path, pieces) in &files {
            let mut hasher = crc32fast::Hasher::new();
            for piece in pieces {
                hasher.update(piece);
            }
            manifest.files.push(manifest::File {
                member: member.clone(),
                crc32: hasher.finalize(),
                path: path.clone(),
            });
        }
        let module =
            |(module, file): (&Module, &usize)| manifest::Module { file: FIRST_IMAGE + file, bias: Hex(module.bias) };
        manifest.modules = code.modules.iter().zip(&code.module_files).map(module).collect();
        manifest.mappings = code.mappings;
        manifest.spaces = code.spaces;
        manifest.filters = code.filters;
        let manifest = serde_json::to_vec(&manifest)?;

        let mut archive = tar::Builder::new(out);
        archive.append_data(&mut header(manifest.len() as u64), MANIFEST, &manifest[..])?;
        for (member, _, pieces) in files {
            let size = pieces.iter().map(|piece| piece.len() as u64).sum();
            archive.append_data(&mut header(size), member, Pieces(pieces.into()))?;
        }
        for (name, target) in links {
            let mut header = header(0);
            header.set_entry_type(tar::EntryType::Link);
            archive.append_link(&mut header, name, target)?;
        }
        archive.finish()?;
        Ok(code.images)
    }

    /// Returns a manifest that describes the process, and has no trace or code yet.
    fn describe(&self, code: &CodeTable) -> Manifest {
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
            name: self.thread_names.get(&id).or(if id.0 == self.pid { short_name.as_ref() } else { None }).cloned(),
            first_instruction: self.journal.first_numbers.get(&id).copied(),
            process: None,
        };
        let foreign_threads: BTreeMap<_, _> = self.journal.entries.iter().flat_map(Entry::foreign_threads).collect();
        let foreign_threads = foreign_threads.into_iter().map(|(id, foreign)| {
            let program = foreign.program.as_ref().map(|path| path.to_string_lossy().into());
            let process = Some(manifest::ForeignProcess { pid: foreign.pid, program });
            manifest::Thread { name: foreign.name.clone(), process, ..thread(id) }
        });
        let facts = &self.journal.facts;
        Manifest {
            format: RECORDING_FORMAT.into(),
            version: manifest::NEWEST_VERSION,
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
            unstable: facts.unstable.as_ref().map(describe_unstable),
            auxv: facts.auxv.clone(),
            system_registers: facts.system_registers.iter().map(|(&name, &value)| (name, Hex(value))).collect(),
            earlier_areas: self.journal.earlier_areas.iter().map(SavedArea::of).collect(),
            ..Manifest::default()
        }
    }

    /// Returns other names for members, each with the member that it stands for.
    fn links(&self, code: &CodeTable, members: &[String]) -> BTreeMap<String, String> {
        let link = |library: &Library| {
            let dynamic = |module: &Module| module.image.headers.dynamic.map(|at| at.wrapping_add(module.bias));
            let index = code.modules.iter().rposition(|module| dynamic(module) == Some(library.dynamic))?;
            let name = Some(under(SYSROOT, &library.path)).filter(|name| !members.contains(name))?;
            library.path.is_absolute().then(|| (name, members[code.module_files[index]].clone()))
        };
        self.libraries.iter().filter_map(link).collect()
    }
}

/// Reads some pieces as one file.
struct Pieces(VecDeque<Bytes>);

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.0.pop_front_if(|piece| piece.is_empty()).is_some() {}
        self.0.front_mut().map_or(Ok(0), |piece| piece.reader().read(buffer))
    }
}

fn trace_entry(
    chunk: &Chunk,
    space: usize,
    (file, place): (usize, Range<usize>),
    sets: &mut Vec<Vec<manifest::Tracer>>,
) -> manifest::SavedEntry {
    let set: Vec<_> = chunk.tracers.iter().map(tracer).collect();
    manifest::SavedEntry::Trace {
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

fn describe_unstable(unstable: &UnstableMemory) -> manifest::Unstable {
    let list = |ranges: &RangeSet<u64>| ranges.iter().map(|range| [Hex(range.start), Hex(range.end)]).collect();
    manifest::Unstable {
        unprotected: list(&unstable.unprotected),
        volatile: list(&unstable.volatile),
        changed_files: list(&unstable.changed_files),
        call_outputs: unstable.call_outputs.iter().map(|(thread, outputs)| (thread.0, list(outputs))).collect(),
    }
}

//! Opens a recording in place. Nothing is extracted, so the names in it are only ever keys.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::{Address, Signal, Stop, StopReason, ThreadId};
use etmdb_decode::{Chunk, Framing, Loss, Protocol, TraceId, Tracer, etm3, etm4};
use etmdb_image::{AddressSpace, Content, Image, Mapping, Module};
use rangemap::RangeSet;

use super::archive::{BUNDLE_FORMAT, CORE, CORE_CHECKSUMS, MANIFEST, RECORDING_FORMAT, members};
use super::epoch::{Epochs, SavedArea};
use super::manifest::{self, Label, Manifest, NEWEST_VERSION};
use crate::capture::{Capture, Order};
use crate::core_file::Core;
use crate::images::ImageFinder;
use crate::journal::{Entry, Journal, ProcessFacts};
use crate::limits::{self, LimitError};
use crate::options::{ElfOptionError, InputOptions};
use crate::period::Period;
use crate::thread_code::ThreadCode;
use crate::unstable::UnstableMemory;

const COPY_AGAIN: &str = "Copy it again from where it was made.";

/// Why an archive cannot be read as a recording.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum RecordingError {
    #[error("it is an archive with no manifest.json, so it is not a recording")]
    NoManifest,
    #[error("its manifest is cut short or damaged: {0}. {COPY_AGAIN}")]
    DamagedManifest(serde_json::Error),
    #[error("it is from `etmdb doctor --save`, and holds a recording of each check. Unpack it with `tar -xf`")]
    DoctorBundle,
    #[error("it is an archive, but not a recording")]
    OtherFormat(String),
    #[error("it is a recording of version {0}, and this etmdb reads up to {NEWEST_VERSION}: use a newer etmdb")]
    UnknownVersion(u32),
    #[error("a recording says where its code was: give --elf no address")]
    ElfWithAddress,
    #[error("its manifest {0}, so it is damaged. {COPY_AGAIN}")]
    Inconsistent(ManifestMistake),
    #[error("its manifest refers to things that it does not hold. {COPY_AGAIN}")]
    DanglingIndex,
    #[error(transparent)]
    ElfOption(#[from] ElfOptionError),
    #[error(transparent)]
    Limit(#[from] LimitError),
}

/// Something that no writer puts in a manifest, and that the layers above rely on never meeting.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum ManifestMistake {
    #[error("lists a member twice")]
    RepeatedMember,
    #[error("gives two sources one trace ID")]
    RepeatedTraceId,
    #[error("ends in a signal to thread 0")]
    SignalToThreadZero,
    #[error("lists mappings that overlap or are out of order")]
    DisorderedAreas,
}

/// Whether the start of a file is that of a tar archive.
pub fn recognises(bytes: &[u8]) -> bool {
    bytes.get(257..262) == Some(b"ustar")
}

pub fn open(bytes: &Bytes, options: &InputOptions) -> Result<Capture, RecordingError> {
    let members = members(bytes);
    let text = members.get(MANIFEST).ok_or(RecordingError::NoManifest)?;
    limits::MANIFEST_BYTES.check("it", text.len())?;
    let Label { format, version } = serde_json::from_slice(text).map_err(RecordingError::DamagedManifest)?;
    if format == BUNDLE_FORMAT {
        return Err(RecordingError::DoctorBundle);
    } else if format != RECORDING_FORMAT {
        return Err(RecordingError::OtherFormat(format));
    } else if !(1..=NEWEST_VERSION).contains(&version) {
        return Err(RecordingError::UnknownVersion(version));
    } else if options.elfs.iter().any(|elf| elf.load_address.is_some()) {
        return Err(RecordingError::ElfWithAddress);
    }
    let manifest: Manifest = serde_json::from_slice(text).map_err(RecordingError::DamagedManifest)?;
    limits::THREADS.check("it", manifest.threads.len())?;
    limits::EPOCHS.check("it", manifest.epochs)?;
    if let Some(mistake) = mistake(&manifest) {
        return Err(RecordingError::Inconsistent(mistake));
    }

    let mut notes = Vec::new();
    let files = files(&manifest, &members, options, &mut notes)?;
    let core = if manifest.has_core { core(&members, &mut notes) } else { None };
    let sound_files: Vec<_> = files.iter().map(|file| file.bytes.clone()).collect();
    // Snapshots take from a core only what its checksums vouch for.
    let checked_core = core.clone().filter(|_| members.contains_key(CORE_CHECKSUMS));
    let epochs = Epochs::read(manifest.epochs, &members, &sound_files, checked_core, &mut notes);
    let entries = entries(&manifest, &files, epochs, &mut notes).ok_or(RecordingError::DanglingIndex)?;
    let first = |thread: &manifest::Thread| Some((ThreadId(thread.id), thread.first_instruction?.clamp(1, 1 << 62)));
    let journal = Journal {
        first_numbers: manifest.threads.iter().filter_map(first).collect(),
        earlier_areas: SavedArea::list(&manifest.earlier_areas)
            .ok_or(RecordingError::Inconsistent(ManifestMistake::DisorderedAreas))?,
        facts: ProcessFacts {
            auxv: manifest.auxv.clone(),
            unstable: manifest.unstable.as_ref().map(unstable_memory),
            system_registers: manifest.system_registers.iter().map(|(&name, value)| (name, value.0)).collect(),
        },
        entries,
    };
    limits::check_repeats(journal.chunks().map(|chunk| chunk.bytes.len() as u64).sum(), bytes.len() as u64)?;

    // After an exit, the core is of the last snapshot. The journal has that in its place, and nothing is left at the
    // end.
    let has_ended = matches!(manifest.end, Some(manifest::End::Exited { .. } | manifest::End::Killed { .. }));
    let core = core.filter(|_| version < 3 || !has_ended);
    let main = ThreadId(manifest.pid.max(1));
    let process = |thread: &manifest::Thread| thread.process.as_ref().map_or(main.0, |process| process.pid);
    let others = manifest.threads.iter().filter_map(|thread| thread.process.as_ref());
    let programs = others.map(|process| (process.pid, &process.program)).chain([(main.0, &manifest.program)]);
    Ok(Capture {
        description: format!("a recording from {}", manifest.source),
        chunks: journal.chunks().cloned().collect(),
        order: Order::Journal(journal),
        thread_names: manifest.threads.iter().filter_map(|t| Some((ThreadId(t.id), t.name.clone()?))).collect(),
        processes: manifest.threads.iter().map(|thread| (ThreadId(thread.id), process(thread))).collect(),
        recorded_process: Some(main.0),
        programs: programs.filter_map(|(pid, path)| Some((pid, path.as_ref()?.into()))).collect(),
        core,
        lists_edits: version >= 3,
        end: manifest.end.map(|end| match end {
            manifest::End::Signal { thread, signal } => {
                Stop { thread: ThreadId(thread), reason: StopReason::Signal(Signal(signal)) }
            }
            manifest::End::Killed { signal } => Stop { thread: main, reason: StopReason::Killed(Signal(signal)) },
            manifest::End::Exited { status } => Stop { thread: main, reason: StopReason::Exited(status) },
        }),
        notes,
        ..Capture::default()
    })
}

/// Returns the recording's core, or else notes why it cannot be used.
fn core(members: &HashMap<String, Bytes>, notes: &mut Vec<String>) -> Option<Core> {
    let reason = match members.get(CORE).map(|bytes| Core::parse(bytes, notes)) {
        Some(Ok(mut core)) => {
            if let Some(checksums) = members.get(CORE_CHECKSUMS) {
                core.check_against(checksums.clone(), notes);
            }
            return Some(core);
        }
        Some(Err(error)) => error.to_string(),
        None => "it is missing".into(),
    };
    notes.push(format!("The recording's core cannot be used: {reason}."));
    None
}

fn mistake(manifest: &Manifest) -> Option<ManifestMistake> {
    fn has_repeats<T: Ord>(mut items: impl Iterator<Item = T>) -> bool {
        let mut seen = BTreeSet::new();
        items.any(|item| !seen.insert(item))
    }
    if has_repeats(manifest.files.iter().map(|file| &file.member)) {
        Some(ManifestMistake::RepeatedMember)
    } else if manifest.tracers.iter().any(|set| has_repeats(set.iter().map(|tracer| tracer.id))) {
        Some(ManifestMistake::RepeatedTraceId)
    } else {
        matches!(manifest.end, Some(manifest::End::Signal { thread: 0, .. }))
            .then_some(ManifestMistake::SignalToThreadZero)
    }
}

/// One of the manifest's files, as the archive holds it.
struct ArchivedFile {
    name: Arc<str>,
    /// The bytes, or `None` if the file is missing or damaged.
    bytes: Option<Bytes>,
    image: Option<Arc<Image>>,
}

fn files(
    manifest: &Manifest,
    members: &HashMap<String, Bytes>,
    options: &InputOptions,
    notes: &mut Vec<String>,
) -> Result<Vec<ArchivedFile>, RecordingError> {
    let images = ImageFinder::new(options, None, Default::default())?;
    let file = |file: &manifest::File| {
        let bytes = members.get(&file.member).filter(|bytes| crc32fast::hash(bytes) == file.crc32).cloned();
        if bytes.is_none() {
            notes.push(format!("The recording's {} is cut short or damaged, and is not used.", file.member));
        }
        let image =
            file.path.as_ref().zip(bytes.clone()).and_then(|(path, bytes)| Image::parse(path.into(), bytes).ok());
        // The board's copy may be stripped, and this machine may have the rest.
        let image = image.map(|image| {
            let debug = images.debug_file(&image, &image.path);
            Arc::new(image.with_debug_file(debug))
        });
        ArchivedFile { name: file.path.as_deref().unwrap_or(&file.member).into(), bytes, image }
    };
    let files: Vec<ArchivedFile> = manifest.files.iter().map(file).collect();
    let held = files.iter().filter_map(|file| file.image.as_deref());
    let held: BTreeSet<(&Path, _)> = held.map(|image| (&*image.path, image.headers.build_id.as_deref())).collect();
    images.check_given(&held)?;
    Ok(files)
}

/// Returns the journal's entries, or `None` if an index or an offset is out of range.
fn entries(
    manifest: &Manifest,
    files: &[ArchivedFile],
    mut epochs: Epochs,
    notes: &mut Vec<String>,
) -> Option<Vec<Entry>> {
    let part = |bytes: &Bytes, offset: usize, size: usize| Some(bytes.slice_ref(bytes.get(offset..)?.get(..size)?));
    let mapping = |saved: &manifest::Mapping| {
        let range = Address(saved.start.0)..Address(saved.end.0);
        let size = usize::try_from(saved.end.0.checked_sub(saved.start.0)?).ok()?;
        let content = match &saved.content {
            manifest::Content::Bytes { file, offset } => match files.get(*file)? {
                ArchivedFile { bytes: Some(bytes), .. } => Content::Bytes(part(bytes, *offset, size)?),
                ArchivedFile { name, .. } => Content::Missing(name.clone()),
            },
            manifest::Content::Missing { name } => Content::Missing(name.as_str().into()),
            manifest::Content::Changed => Content::Changed,
        };
        let module = match saved.module {
            Some(index) => {
                let module = manifest.modules.get(index)?;
                files.get(module.file)?.image.clone().map(|image| Module { image, bias: module.bias.0 })
            }
            None => None,
        };
        Some(Mapping { range, content, module })
    };
    let mappings = manifest.mappings.iter().map(mapping).collect::<Option<Vec<_>>>()?;
    let filters: HashMap<_, _> = manifest.filters.iter().map(|filter| (filter.space, &filter.ranges)).collect();
    let space = |(number, indices): (usize, &Vec<usize>)| {
        let layers = indices.iter().map(|&index| mappings.get(index).cloned()).collect::<Option<Vec<_>>>()?;
        let range = |[start, end]: &[manifest::Hex; 2]| Address(start.0)..Address(end.0);
        Some(AddressSpace::filtered(layers, filters.get(&number).map(|ranges| ranges.iter().map(range).collect())))
    };
    let spaces = manifest.spaces.iter().enumerate().map(space).collect::<Option<Vec<_>>>()?;
    let mut known = |saved: &manifest::Tracer| {
        tracer(saved).or_else(|| {
            notes.push(format!("Source {} is skipped: this etmdb cannot decode its {}.", saved.id, saved.protocol));
            None
        })
    };
    let sets: Vec<Arc<[Tracer]>> =
        manifest.tracers.iter().map(|set| set.iter().filter_map(&mut known).collect()).collect();

    let id = |thread: u32| (thread != 0).then_some(ThreadId(thread));
    let entry = |saved: &manifest::SavedEntry| {
        Some(match *saved {
            manifest::SavedEntry::Trace { file, offset, size, raw_source, tracers, space, thread, loss } => {
                let loss = loss.map(|loss| match loss {
                    manifest::Loss::Wrapped => Loss::Wrapped,
                    manifest::Loss::Truncated => Loss::Truncated,
                    manifest::Loss::RecordsLost => Loss::RecordsLost,
                    manifest::Loss::Paused => Loss::Paused,
                    manifest::Loss::Untraced => Loss::Untraced,
                });
                let (bytes, loss) = match &files.get(file)?.bytes {
                    Some(bytes) => (part(bytes, offset, size)?, loss),
                    None => (Bytes::new(), Some(Loss::FileCut)),
                };
                Entry::Trace(Chunk {
                    bytes,
                    framing: raw_source.map_or(Framing::Frames, |id| Framing::Raw(TraceId(id))),
                    tracers: sets.get(tracers)?.clone(),
                    code: Arc::new(spaces.get(space)?.clone()),
                    thread: thread.and_then(id),
                    loss,
                })
            }
            manifest::SavedEntry::Stop { thread, pc, space } => {
                Entry::Stop { thread: id(thread)?, pc: Address(pc.0), code: spaces.get(space)?.clone() }
            }
            manifest::SavedEntry::Moved { thread } => Entry::Moved(id(thread)?),
            manifest::SavedEntry::Edit => Entry::edit(),
            manifest::SavedEntry::Together(_) | manifest::SavedEntry::Epoch { .. } => return None,
        })
    };
    let dated = |saved: &manifest::ConcurrentTrace| {
        let Entry::Trace(mut chunk) = entry(&saved.entry)? else { return None };
        if !saved.spaces.is_empty() {
            let each =
                saved.spaces.iter().map(|(&thread, &space)| Some((ThreadId(thread), spaces.get(space)?.clone())));
            let own = chunk.code.space(TraceId(0), &Default::default());
            chunk.code =
                Arc::new(ThreadCode { own, spaces: each.collect::<Option<_>>()?, foreign_threads: Default::default() });
        }
        Some((chunk, Period { stream: saved.stream, span: saved.start..saved.end, shared_clock: true }))
    };
    let mut entries = Vec::new();
    for saved in &manifest.journal {
        match saved {
            manifest::SavedEntry::Together(parts) => {
                let (chunks, periods) = parts.iter().map(dated).collect::<Option<_>>()?;
                entries.push(Entry::Together(chunks, periods));
            }
            manifest::SavedEntry::Epoch { number, count } => entries.extend(epochs.take(*number, *count)?),
            _ => entries.push(entry(saved)?),
        }
    }
    Some(entries)
}

fn tracer(saved: &manifest::Tracer) -> Option<Tracer> {
    let register = |name: &str| saved.registers.get(name).map(|value| value.0 as u32);
    let protocol = match saved.protocol.as_str() {
        "etm4" => Protocol::Etm4(etm4::Config {
            trcconfigr: register("TRCCONFIGR")?,
            trcidr0: register("TRCIDR0")?,
            trcidr1: register("TRCIDR1")?,
            trcidr2: register("TRCIDR2")?,
            trcidr8: register("TRCIDR8")?,
            trcdevarch: register("TRCDEVARCH")?,
        }),
        "etm3" => Protocol::Etm3(etm3::Config {
            etmcr: register("ETMCR")?,
            etmidr: register("ETMIDR")?,
            etmccer: register("ETMCCER")?,
            m_profile: false,
        }),
        _ => return None,
    };
    protocol.unsupported().is_none().then_some(Tracer { id: TraceId(saved.id), protocol })
}

fn unstable_memory(unstable: &manifest::Unstable) -> UnstableMemory {
    let set = |ranges: &[[manifest::Hex; 2]]| -> RangeSet<u64> {
        ranges.iter().map(|[start, end]| start.0..end.0).filter(|range| !range.is_empty()).collect()
    };
    UnstableMemory {
        changed_files: set(&unstable.changed_files),
        unprotected: set(&unstable.unprotected),
        volatile: set(&unstable.volatile),
        call_outputs: unstable.call_outputs.iter().map(|(&thread, outputs)| (ThreadId(thread), set(outputs))).collect(),
    }
}

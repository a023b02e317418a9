//! Opens a recording in place. Nothing is extracted, so the names in it are only ever keys.

use std::collections::{BTreeSet, HashMap};
use std::io::Cursor;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use bytes::Bytes;
use etmdb_core::{Address, Signal, Stop, StopReason, ThreadId};
use etmdb_decode::{Chunk, Framing, Loss, Protocol, TraceId, Tracer, etm3, etm4};
use etmdb_image::{AddressSpace, Content, Image, Mapping, Module};
use rangemap::RangeSet;

use super::manifest::{
    Label, Manifest, NEWEST_VERSION, {self},
};
use super::{CORE, MANIFEST};
use crate::fields::section;
use crate::images::Images;
use crate::{Capture, Core, Entry, InputOptions, Journal, Order, Period, ThreadCode, UnstableMemory, limits};

const COPY_AGAIN: &str = "Copy it again from where it was made.";

pub fn recognises(bytes: &[u8]) -> bool {
    bytes.get(257..262) == Some(b"ustar")
}

pub fn open(bytes: &Bytes, options: &InputOptions) -> anyhow::Result<Capture> {
    let members = members(bytes);
    let text = members.get(MANIFEST).context("it is an archive with no manifest.json, so it is not a recording")?;
    limits::MANIFEST_BYTES.check("it", text.len())?;
    let damaged = |error| anyhow::anyhow!("its manifest is cut short or damaged: {error}. {COPY_AGAIN}");
    let Label { format, version } = serde_json::from_slice(text).map_err(damaged)?;
    if format == super::bundle::FORMAT {
        bail!("it is from `etmdb doctor --save`, and holds a recording of each check. Unpack it with `tar -xf`");
    } else if format != manifest::FORMAT {
        bail!("it is an archive, but not a recording");
    } else if !(1..=NEWEST_VERSION).contains(&version) {
        bail!("it is a recording of version {version}, and this etmdb reads up to {NEWEST_VERSION}: use a newer etmdb");
    } else if options.elfs.iter().any(|elf| elf.load_address.is_some()) {
        bail!("a recording says where its code was: give --elf no address");
    }
    let manifest: Manifest = serde_json::from_slice(text).map_err(damaged)?;
    limits::THREADS.check("it", manifest.threads.len())?;
    if let Some(mistake) = mistake(&manifest) {
        bail!("its manifest {mistake}, so it is damaged. {COPY_AGAIN}");
    }

    let mut notes = Vec::new();
    let files = files(&manifest, &members, options, &mut notes)?;
    let entries = entries(&manifest, &files, &mut notes);
    let entries =
        entries.with_context(|| format!("its manifest refers to things that it does not hold. {COPY_AGAIN}"))?;
    let first = |thread: &manifest::Thread| Some((ThreadId(thread.id), thread.first_instruction?.clamp(1, 1 << 62)));
    let journal = Journal { first_numbers: manifest.threads.iter().filter_map(first).collect(), entries };
    limits::check_repeats(journal.chunks().map(|chunk| chunk.bytes.len() as u64).sum(), bytes.len() as u64)?;

    let core = manifest.has_core.then(|| Core::parse(members.get(CORE).context("it is missing")?, &mut notes));
    let core = core.transpose().unwrap_or_else(|error| {
        notes.push(format!("The recording's core cannot be used: {error}."));
        None
    });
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
        unstable: manifest.unstable.as_ref().map(unstable_memory),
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

/// What no writer puts in a manifest, and the layers above rely on never meeting.
fn mistake(manifest: &Manifest) -> Option<&'static str> {
    fn has_repeats<T: Ord>(mut items: impl Iterator<Item = T>) -> bool {
        let mut seen = BTreeSet::new();
        items.any(|item| !seen.insert(item))
    }
    if has_repeats(manifest.files.iter().map(|file| &file.member)) {
        Some("lists a member twice")
    } else if manifest.tracers.iter().any(|set| has_repeats(set.iter().map(|tracer| tracer.id))) {
        Some("gives two sources one trace ID")
    } else {
        matches!(manifest.end, Some(manifest::End::Signal { thread: 0, .. })).then_some("ends in a signal to thread 0")
    }
}

/// As much of each regular file as there is, up to the first damaged header.
fn members(bytes: &Bytes) -> HashMap<String, Bytes> {
    let mut archive = tar::Archive::new(Cursor::new(&bytes[..]));
    let entries = archive.entries_with_seek().into_iter().flatten().map_while(Result::ok);
    let member = |entry: tar::Entry<'_, _>| {
        let name = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
        (name, section(bytes, entry.raw_file_position(), entry.size()))
    };
    entries.filter(|entry| entry.header().entry_type().is_file()).map(member).collect()
}

struct File {
    name: Arc<str>,
    /// `None` if it is missing or damaged.
    bytes: Option<Bytes>,
    image: Option<Arc<Image>>,
}

fn files(
    manifest: &Manifest,
    members: &HashMap<String, Bytes>,
    options: &InputOptions,
    notes: &mut Vec<String>,
) -> anyhow::Result<Vec<File>> {
    let images = Images::new(options, None, Default::default())?;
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
        File { name: file.path.as_deref().unwrap_or(&file.member).into(), bytes, image }
    };
    let files: Vec<File> = manifest.files.iter().map(file).collect();
    let held = files.iter().filter_map(|file| file.image.as_deref());
    let held: BTreeSet<(&Path, _)> = held.map(|image| (&*image.path, image.headers.build_id.as_deref())).collect();
    images.check_given(&held)?;
    Ok(files)
}

/// `None` if an index or an offset is out of range.
fn entries(manifest: &Manifest, files: &[File], notes: &mut Vec<String>) -> Option<Vec<Entry>> {
    let part = |bytes: &Bytes, offset: usize, size: usize| Some(bytes.slice_ref(bytes.get(offset..)?.get(..size)?));
    let mapping = |saved: &manifest::Mapping| {
        let range = Address(saved.start.0)..Address(saved.end.0);
        let size = usize::try_from(saved.end.0.checked_sub(saved.start.0)?).ok()?;
        let content = match &saved.content {
            manifest::Content::Bytes { file, offset } => match files.get(*file)? {
                File { bytes: Some(bytes), .. } => Content::Bytes(part(bytes, *offset, size)?),
                File { name, .. } => Content::Missing(name.clone()),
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
    let entry = |saved: &manifest::Entry| {
        Some(match *saved {
            manifest::Entry::Trace { file, offset, size, raw_source, tracers, space, thread, loss } => {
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
            manifest::Entry::Stop { thread, pc, space } => {
                Entry::Stop { thread: id(thread)?, pc: Address(pc.0), code: spaces.get(space)?.clone() }
            }
            manifest::Entry::Moved { thread } => Entry::Moved(id(thread)?),
            manifest::Entry::Together(_) => return None,
        })
    };
    let dated = |saved: &manifest::Dated| {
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
    let any_entry = |saved: &manifest::Entry| match saved {
        manifest::Entry::Together(parts) => {
            parts.iter().map(dated).collect::<Option<_>>().map(|(chunks, periods)| Entry::Together(chunks, periods))
        }
        _ => entry(saved),
    };
    manifest.journal.iter().map(any_entry).collect()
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
        unprotected: set(&unstable.unprotected),
        volatile: set(&unstable.volatile),
        call_outputs: unstable.call_outputs.iter().map(|(&thread, outputs)| (ThreadId(thread), set(outputs))).collect(),
    }
}

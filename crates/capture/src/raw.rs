//! A raw capture: the bytes of a sink or a port, with nothing that describes them.
//!
//! The user names the tracer. Its framing, its trace IDs and its open settings are those that fit the code best.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::ThreadId;
use etmdb_decode::{BlockCache, Chunk, CodeMap, Fit, Framing, Protocol, Run, TraceId, Tracer};

use crate::capture::Capture;
use crate::framing::find_frames;
use crate::options::{ElfOptionError, InputOptions};
use crate::tracer_option::{Candidate, TracerOption};

/// How much of a capture each candidate is tried on.
const SAMPLE: usize = 128 << 10;

/// Why a raw capture cannot be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum RawError {
    #[error(
        "it has no synchronisation point of {0}, with or without formatter frames. Check --tracer, and that the file is \
         binary and has at least a few kilobytes."
    )]
    NoSync(&'static str),
    #[error(
        "the code does not settle the tracer's {settings}, and the instructions depend on that. Give --tracer one of:\n  {}",
        .options.join("\n  ")
    )]
    InDoubt { settings: String, options: Vec<String> },
    #[error(transparent)]
    ElfOption(#[from] ElfOptionError),
}

/// A capture as one candidate reads it.
struct Reading {
    chunk: Chunk,
    /// The points of its synchronisation points together.
    points: u64,
    notes: Vec<String>,
}

pub fn open(bytes: &Bytes, tracer: &TracerOption, options: &InputOptions) -> Result<Capture, RawError> {
    let (capture, code) = Capture::of_given_code(options)?;
    let code: Arc<dyn CodeMap> = Arc::new(code);

    let (protocol, choice) = choose(bytes, tracer, &code)?;
    let Reading { chunk, points, mut notes } = read(bytes, protocol, tracer, &code);
    if points == 0 {
        return Err(RawError::NoSync(protocol.name()));
    }
    notes.extend(choice);
    let threads = || chunk.tracers.iter().map(|tracer| tracer.id).zip((1..).map(ThreadId));
    Ok(Capture {
        description: "raw capture".into(),
        source_threads: Some(threads().collect()),
        thread_names: threads().map(|(id, thread)| (thread, format!("trace ID {id}"))).collect(),
        chunks: vec![chunk],
        notes,
        ..capture
    })
}

/// Reads a capture with or without frames, whichever fits better.
fn read(bytes: &Bytes, protocol: Protocol, option: &TracerOption, code: &Arc<dyn CodeMap>) -> Reading {
    let tracer = |id| Tracer { id: TraceId(id), protocol };
    let chunk =
        |bytes, framing, tracers| Chunk { bytes, framing, tracers, code: code.clone(), thread: None, loss: None };
    let all = Vec::from_iter(option.trace_id().map_or(1..=0x7e, |id| id..=id).map(tracer));
    let mut notes = Vec::new();
    let aligned = find_frames(bytes, &all, code.clone(), "The capture", &mut notes);

    let unframed: u64 = etmdb_decode::unframed_points(bytes, all[0], code.clone()).iter().sum();
    if unframed > aligned.total() {
        let notes =
            vec![format!("The capture is read as the {} of one core, with no formatter frames.", protocol.name())];
        return Reading {
            chunk: chunk(bytes.clone(), Framing::Raw(all[0].id), [all[0]].into()),
            points: unframed,
            notes,
        };
    }
    // An ITM's bytes have a pattern like ETMv3's A-sync, but do not go on like trace.
    let is_trace = |points: &Vec<u64>| points.contains(&2) || 2 * points.iter().sum::<u64>() > points.len() as u64;
    let sources: BTreeMap<_, _> = aligned.points.into_iter().filter(|(_, points)| is_trace(points)).collect();
    let chunk = chunk(aligned.frames, Framing::Frames, sources.keys().map(|id| tracer(id.0)).collect());
    let others =
        etmdb_decode::sources_in(&chunk).into_iter().filter(|(id, size)| !sources.contains_key(id) && *size > 64);
    let others = list(others.map(|(id, _)| id));
    let ids = list(sources.keys());
    notes.push(format!("The capture is read as formatter frames, with {} from trace ID {ids}.", protocol.name()));
    if !others.is_empty() {
        notes.push(format!("Trace ID {others} is skipped: nothing in it reads as {}.", protocol.name()));
    }
    Reading { chunk, points: sources.values().flatten().sum(), notes }
}

/// Returns the settings that fit the code best, with a sentence on them if any were open.
fn choose(
    bytes: &Bytes,
    option: &TracerOption,
    code: &Arc<dyn CodeMap>,
) -> Result<(Protocol, Option<String>), RawError> {
    let candidates = option.candidates();
    if let [only] = &candidates[..] {
        return Ok((only.protocol, None));
    }
    // A sink that has not filled up may begin with any number of zeros.
    let start = bytes.iter().position(|&byte| byte != 0).unwrap_or(0).saturating_sub(16) & !15;
    let sample = bytes.slice(start..bytes.len().min(start + SAMPLE));
    let mut tried = Vec::from_iter(candidates.iter().map(|candidate| {
        let Reading { chunk, points, .. } = read(&sample, candidate.protocol, option, code);
        let fit = Fit::of(chunk.clone(), &mut BlockCache::default());
        ((Reverse(points), fit.bad_packets + fit.contradictions + fit.strays), fit.instructions, candidate, chunk)
    }));
    tried.sort_by_key(|&(rank, instructions, ..)| (rank, Reverse(instructions)));
    let (rank, _, best, chunk) = &tried[0];
    let equals = Vec::from_iter(tried.iter().filter(|(own, ..)| own == rank));

    let path = paths(chunk);
    // What is uncommitted at the end is left out, so a depth of speculation that is too great only shortens a path.
    let speculates = |chunk: &Chunk| {
        chunk
            .tracers
            .iter()
            .any(|tracer| matches!(tracer.protocol, Protocol::Etm4(config) if config.max_speculation() > 0))
    };
    let agrees = |other: &Chunk| {
        paths(other).iter().zip(&path).all(|(path, own)| path == own || speculates(other) && own.starts_with(path))
    };
    let rivals = Vec::from_iter(equals.iter().filter(|(.., other)| !agrees(other)).map(|&&(_, _, rival, _)| rival));
    let settings = || option.open_settings().enumerate();
    if let Some(rival) = rivals.first() {
        let open = settings().filter(|&(index, _)| rival.choices[index] != best.choices[index]);
        let options = [best, rival].map(|candidate| as_option(candidate)).into();
        return Err(RawError::InDoubt { settings: list(open.map(|(_, setting)| setting.name)), options });
    }
    let is_shown = |index: usize| equals.iter().all(|(_, _, other, _)| other.choices[index] == best.choices[index]);
    let shown = settings().filter(|&(index, _)| is_shown(index));
    let shown = list(shown.map(|(index, setting)| format!("{} {}", setting.name, best.choices[index])));
    let finding =
        if shown.is_empty() { "All settings read it alike".into() } else { format!("It fits best with {shown}") };
    Ok((best.protocol, Some(format!("{finding}. That is --tracer {}.", as_option(best)))))
}

/// Returns what each source ran.
fn paths(chunk: &Chunk) -> Vec<Vec<Run>> {
    let path = |tracer: &Tracer| etmdb_decode::decode_runs(chunk, tracer.id).into_iter().flatten().collect();
    chunk.tracers.iter().map(path).collect()
}

/// Returns the value of `--tracer` that leaves nothing open.
fn as_option(candidate: &Candidate) -> String {
    let registers = candidate.protocol.registers().into_iter().map(|(name, value)| format!("{name}={value:#x}"));
    Vec::from_iter(registers).join(",")
}

fn list(items: impl Iterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.map(|item| item.to_string())).join(", ")
}

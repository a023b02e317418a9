//! Finds where formatter frames begin in a capture that does not mark them, and again after lost bytes.
//!
//! Frames that are read at a wrong offset still give bytes, and often even an A-sync. But what follows that does not fit
//! the code. So all sixteen offsets are tried at every synchronisation point.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;

use super::frames::{BARRIER, Deformatter, FRAME, Streams};
use super::trial::Trials;
use super::{CodeMap, TraceId, Tracer, port};

/// A capture of up to this size is searched throughout. Only a sink's memory is larger, and that loses no bytes.
const MOST_SEARCHED: usize = 16 << 20;
/// How much of a larger one is searched.
const START_OF_LARGE: usize = 256 << 10;
/// How many points another offset must gain before bytes count as lost. One synchronisation point is not enough.
const COST_OF_LOSS: u64 = 3;

/// The frames of a capture, as a sink would have stored them.
pub struct Aligned {
    /// The frames, with a barrier wherever bytes were lost.
    pub frames: Bytes,
    /// How many bytes come before the first whole frame.
    pub offset: usize,
    /// How often the offset changes.
    pub losses: usize,
    /// Whether halfword synchronisation packets have been taken out.
    pub was_padded: bool,
    /// The [points](crate::Fit::points) of each synchronisation point of each source.
    pub points: BTreeMap<TraceId, Vec<u64>>,
}

impl Aligned {
    /// Finds the frames in which these tracers fit the code best. Where nothing tells, they begin at the first byte.
    pub fn find(bytes: &Bytes, tracers: &[Tracer], code: Arc<dyn CodeMap>) -> Self {
        let mut trials = Trials::new(code);
        let plain = Self::search(bytes.clone(), tracers, &mut trials);
        // The packet would set the trace ID 0x7f, but at an odd offset its bytes are data and the ID 0x3f.
        let may_be_padded = !plain.points.contains_key(&TraceId(0x3f));
        if !may_be_padded || port::padding(searched(bytes)).next().is_none() {
            return plain;
        }
        let stripped = Self::search(port::without_padding(bytes).into(), tracers, &mut trials);
        if stripped.total() > plain.total() { Self { was_padded: true, ..stripped } } else { plain }
    }

    /// Takes frames that are known to begin at the first byte.
    pub fn as_it_is(frames: Bytes, tracers: &[Tracer], code: Arc<dyn CodeMap>) -> Self {
        let points = by_source(&syncs_at(searched(&frames), 0, tracers, &mut Trials::new(code)));
        Self { frames, offset: 0, losses: 0, was_padded: false, points }
    }

    /// Returns the points of all the sources together.
    pub fn total(&self) -> u64 {
        self.points.values().flatten().sum()
    }

    fn search(bytes: Bytes, tracers: &[Tracer], trials: &mut Trials) -> Self {
        let mut syncs = syncs_at(searched(&bytes), 0, tracers, trials);
        syncs.sort_by_key(|sync| sync.frame);
        if !is_plainly_aligned(&syncs, searched(&bytes).len()) {
            for offset in 1..FRAME.min(bytes.len()) {
                syncs.extend(syncs_at(searched(&bytes), offset, tracers, trials));
            }
        }
        syncs.sort_by_key(|sync| sync.frame);
        let chosen = best_chain(&syncs);
        let runs = Vec::from_iter(chosen.chunk_by(|a, b| a.offset() == b.offset()));
        let offset = chosen.first().map_or(0, |sync| sync.offset());
        let points = by_source(&chosen);
        let last = chosen.iter().rfind(|sync| sync.points > 0).filter(|_| bytes.len() <= MOST_SEARCHED);
        let cut = last.map(|sync| sync.frame).filter(|&frame| is_tail_shifted(&bytes, frame));
        let losses = runs.len().saturating_sub(1) + usize::from(cut.is_some());
        let frames = if losses > 0 { join(&bytes, &runs, cut).into() } else { bytes.slice(offset..) };
        Self { frames, offset, losses, was_padded: false, points }
    }
}

/// Returns the [points](crate::Fit::points) of each synchronisation point, if the bytes are one tracer's with no frames.
pub fn unframed_points(bytes: &[u8], tracer: Tracer, code: Arc<dyn CodeMap>) -> Vec<u64> {
    Trials::new(code).of(searched(bytes), tracer).map(|(_, points)| points).collect()
}

fn searched(bytes: &[u8]) -> &[u8] {
    if bytes.len() > MOST_SEARCHED { &bytes[..START_OF_LARGE] } else { bytes }
}

/// A synchronisation point, as one offset shows it.
#[derive(Clone, Copy)]
struct Sync {
    /// Where in the capture the frame begins that has its first byte.
    frame: usize,
    source: TraceId,
    points: u64,
}

impl Sync {
    fn offset(&self) -> usize {
        self.frame % FRAME
    }
}

fn by_source(syncs: &[Sync]) -> BTreeMap<TraceId, Vec<u64>> {
    let mut points: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for sync in syncs {
        points.entry(sync.source).or_default().push(sync.points);
    }
    points
}

/// Returns the synchronisation points that the frames at one offset have.
fn syncs_at(bytes: &[u8], offset: usize, tracers: &[Tracer], trials: &mut Trials) -> Vec<Sync> {
    let frames = &bytes[offset..];
    let (mut deformatter, mut streams, mut start) = (Deformatter::START, Streams::new(), 0);
    while let Some(barrier) = deformatter.separate(&frames[start..], &mut streams) {
        start += barrier + FRAME;
        deformatter = Deformatter::START;
    }
    let mut syncs = Vec::new();
    for &tracer in tracers {
        let mut found = trials.of(streams.of(tracer.id), tracer).peekable();
        if found.peek().is_none() {
            continue;
        }
        // A second pass, which ends with the last of them, finds the frame that each came from.
        let (mut deformatter, mut one) = (Deformatter::START, Streams::new());
        for (index, frame) in frames.chunks_exact(FRAME).enumerate() {
            if found.peek().is_none() {
                break;
            } else if deformatter.separate(frame, &mut one).is_some() {
                deformatter = Deformatter::START;
            }
            let length = one.of(tracer.id).len();
            while let Some((_, points)) = found.next_if(|&(start, _)| start < length) {
                syncs.push(Sync { frame: offset + index * FRAME, source: tracer.id, points });
            }
        }
    }
    syncs
}

/// Returns the synchronisation points that are worth the most together, when each change of offset has its cost.
fn best_chain(syncs: &[Sync]) -> Vec<Sync> {
    // For each offset, the worth of the best chain that is at it so far, and the last link of that.
    let mut chains: [(u64, Option<usize>); FRAME] = [(0, None); FRAME];
    let mut previous = Vec::with_capacity(syncs.len());
    let best = |chains: &[(u64, Option<usize>); FRAME]| {
        // Of equal chains the first wins, so that frames begin at the first byte unless something says otherwise.
        chains.iter().rev().copied().max_by_key(|(worth, _)| *worth).unwrap_or_default()
    };
    for (index, sync) in syncs.iter().enumerate() {
        let (own, other) = (chains[sync.offset()], best(&chains));
        // The same point may show at several offsets, and counts only once.
        let is_same = other.1.is_some_and(|last| sync.frame - syncs[last].frame < 2 * FRAME);
        let changes = sync.points > 0 && !is_same && other.0 > own.0 + COST_OF_LOSS;
        let (worth, link) = if changes { (other.0 - COST_OF_LOSS, other.1) } else { own };
        previous.push(link);
        chains[sync.offset()] = (worth + sync.points, Some(index));
    }
    let links = std::iter::successors(best(&chains).1, |&index| previous[index]);
    let mut chain = Vec::from_iter(links.map(|index| syncs[index]));
    chain.reverse();
    chain
}

/// Whether a long capture has sound synchronisation points at a steady rate, so that no other offset need be tried.
fn is_plainly_aligned(syncs: &[Sync], length: usize) -> bool {
    const LEAST_SYNCS: usize = 16;
    let places = Vec::from_iter([0].into_iter().chain(syncs.iter().map(|sync| sync.frame)).chain([length]));
    syncs.len() >= LEAST_SYNCS
        && syncs.iter().all(|sync| sync.points > 0)
        && places.windows(2).all(|pair| pair[1] - pair[0] <= 4 * length / syncs.len())
}

/// Whether an odd number of bytes has been lost since the last synchronisation point, which is in the frame at `last`.
/// The end of the capture then names new trace IDs, and only the old ones if it is read one byte further on.
fn is_tail_shifted(bytes: &[u8], last: usize) -> bool {
    const READ: usize = 16 * FRAME;
    let ids = |bytes: &[u8]| BTreeSet::from_iter(bytes.iter().step_by(2).copied().filter(|byte| byte & 1 != 0));
    let known = ids(&bytes[last - (last / FRAME).min(4096) * FRAME..last + FRAME]);
    let tail = &bytes[last + (bytes.len() - last).saturating_sub(READ) / FRAME * FRAME..];
    let (here, shifted) = (ids(tail), ids(&tail[1..]));
    // Sinks end with the IDs of padding, triggers and flushes.
    let is_new = |byte: &u8| !known.contains(byte) && (0x01..0x70).contains(&(byte >> 1));
    here.iter().any(is_new) && shifted.iter().any(|&byte| byte > 1) && shifted.is_subset(&known)
}

/// Returns the frames of several runs of synchronisation points, each run at its own offset. Nothing from `cut` on is used.
fn join(bytes: &[u8], runs: &[&[Sync]], cut: Option<usize>) -> Vec<u8> {
    let mut frames = Vec::with_capacity(bytes.len());
    for (index, run) in runs.iter().enumerate() {
        // The loss may be anywhere from the last point that is sound to the next.
        let mut sound = run.iter().filter(|sync| sync.points > 0);
        let (mut start, mut end) = (run[0].offset(), cut.unwrap_or(bytes.len()));
        if index > 0 {
            start = sound.clone().next().map_or(run[0].frame, |sync| sync.frame);
            frames.extend(BARRIER);
            frames.extend(Deformatter::START.after(&bytes[run[0].offset()..start]).as_frame());
        }
        if index + 1 < runs.len() {
            end = sound.next_back().map_or(start, |sync| sync.frame);
        }
        frames.extend(&bytes[start..end.max(start)]);
    }
    if cut.is_some() {
        frames.extend(BARRIER);
    }
    frames
}

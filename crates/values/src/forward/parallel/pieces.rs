//! Cuts each thread's instructions at its timestamps, its atomic accesses and its system calls.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use etmdb_capture::system_calls::number::{CLONE, CLONE3};
use etmdb_core::{Address, ThreadId};
use etmdb_history::{Cursor, History, Leg, Position};
use rustc_hash::FxHashMap;

use super::atomics::{Mark, allow_reordering};
use crate::evidence::Evidence;
use crate::forward::concurrency::{Atomic, Clock, Piece, PieceKind};
use crate::forward::epoch::{Epoch, Sources};
use crate::path::visit_runs;

/// How far from its timestamps an access may take effect, in parts of a second.
const MARGINS_PER_SECOND: u64 = 1_000_000;
/// The name of CNTFRQ_EL0 in MRS, and the highest rate that the architecture gives that counter.
const CNTFRQ: u32 = 0x5f00;
const HIGHEST_RATE: u64 = 1_000_000_000;
/// A timestamp ends no plain piece that is shorter than this.
const SHORTEST: u64 = 96;
/// The most instructions from a load-exclusive to its store.
const LONGEST_EXCLUSIVE: u64 = 64;

/// Returns each thread that has legs, with its pieces.
pub fn cut(sources: Sources<'_>, cursor: &mut Cursor, epoch: &Epoch, legs: &[Leg]) -> Vec<(ThreadId, Vec<Piece>)> {
    let rate = epoch.processor.system_registers.get(&CNTFRQ).copied().filter(|&rate| rate > 0);
    let stamps_of = |(&thread, part): (&ThreadId, &Range<Position>)| {
        let history = sources.histories.get(thread)?;
        Some((thread, history.timestamps((part.start - 1).max(history.first())..part.end + 1)))
    };
    let stamps = BTreeMap::from_iter(epoch.parts.iter().filter_map(stamps_of));
    // A counter may go up in steps, and then reads up to one step early.
    let step = stamps.values().flatten().map(|&(_, time)| time).fold(0, greatest_common_divisor);
    let margin = rate.unwrap_or(HIGHEST_RATE).div_ceil(MARGINS_PER_SECOND).saturating_add(step);
    let mut threads = Vec::new();
    for (&thread, part) in epoch.parts.iter().filter(|&(&thread, _)| legs.iter().any(|leg| leg.thread() == thread)) {
        let Some(history) = sources.histories.get(thread) else { continue };
        let gaps = legs.iter().filter_map(|leg| match *leg {
            Leg::Lost(own, position) if own == thread => Some(position),
            _ => None,
        });
        let cutter = Cutter { stamps: &stamps[&thread], start: part.start, margin, pieces: vec![], fences: vec![] };
        threads.push((thread, cutter.cut(cursor, history, gaps, part.end)));
    }
    order_by_calls(sources.evidence, epoch, &mut threads);
    threads
}

fn greatest_common_divisor(one: u64, other: u64) -> u64 {
    if one == 0 { other } else { greatest_common_divisor(other % one, one) }
}

/// Returns the instructions among some positions that matter for the order of threads.
fn marks(cursor: &mut Cursor, history: &History, part: Range<Position>) -> Vec<(Position, Mark)> {
    let mut of_runs: FxHashMap<(u64, Address, u32), Vec<(u64, Mark)>> = FxHashMap::default();
    let (mut marks, mut position) = (Vec::new(), part.start);
    visit_runs(cursor, history, part, |space, run, _| {
        let own = of_runs.entry((space.version(), run.start, run.count)).or_insert_with(|| {
            (0..)
                .zip(run.addresses(space))
                .filter_map(|(index, pc)| Some((index, Mark::of(space.word(pc)?)?)))
                .collect()
        });
        marks.extend(own.iter().map(|&(index, mark)| (position + index, mark)));
        position = position + u64::from(run.count);
        ControlFlow::Continue(())
    });
    marks
}

/// Makes one thread's pieces in order.
struct Cutter<'a> {
    /// Its timestamps, each with the position just after it.
    stamps: &'a [(Position, u64)],
    /// Where the next piece starts.
    start: Position,
    margin: u64,
    pieces: Vec<Piece>,
    /// The positions of its barriers and calls.
    fences: Vec<Position>,
}

impl Cutter<'_> {
    /// Returns the pieces up to `end`, of a thread that has gaps before these positions.
    fn cut(
        mut self,
        cursor: &mut Cursor,
        history: &History,
        gaps: impl Iterator<Item = Position>,
        end: Position,
    ) -> Vec<Piece> {
        for gap in gaps {
            self.add_traced(cursor, history, gap);
            self.add(gap, PieceKind::Lost);
        }
        self.add_traced(cursor, history, end);

        // The clocks of two CPUs may differ a little, so a thread that has moved can seem to have gone back in time.
        let mut pieces = self.pieces;
        for index in 1..pieces.len() {
            pieces[index].latest = pieces[index].latest.max(pieces[index - 1].latest);
        }
        for index in (1..pieces.len()).rev() {
            pieces[index - 1].earliest = pieces[index - 1].earliest.min(pieces[index].earliest);
        }
        allow_reordering(&mut pieces, &self.fences);
        pieces
    }

    /// Adds the pieces up to a position, with no gap among them.
    fn add_traced(&mut self, cursor: &mut Cursor, history: &History, end: Position) {
        let mut marks = marks(cursor, history, self.start..end).into_iter().peekable();
        while let Some((position, mark)) = marks.next() {
            let (last, atomic) = match mark {
                Mark::Call => {
                    self.add_plain(position + 1);
                    if let Some(last) = self.pieces.last_mut() {
                        last.ends_in_call = true;
                    }
                    self.fences.push(position);
                    continue;
                }
                Mark::Barrier => {
                    self.fences.push(position);
                    continue;
                }
                Mark::Atomic(atomic) => (position, atomic),
                Mark::StoreExclusive { releases } => (position, Atomic::store(false, releases)),
                Mark::LoadExclusive { acquires } => match marks.peek() {
                    Some(&(store, Mark::StoreExclusive { releases })) if store - position <= LONGEST_EXCLUSIVE => {
                        marks.next();
                        (store, Atomic::store(acquires, releases))
                    }
                    _ if acquires => (position, Atomic::load_acquire()),
                    _ => continue,
                },
            };
            self.add_plain(position);
            self.add(last + 1, PieceKind::Atomic(atomic));
        }
        self.add_plain(end);
    }

    /// Adds plain pieces up to a position.
    fn add_plain(&mut self, end: Position) {
        while self.start < end {
            let next = self.stamps.get(self.stamps.partition_point(|&(at, _)| at < self.start + SHORTEST));
            self.add(next.map_or(end, |&(at, _)| at.min(end)), PieceKind::Plain);
        }
    }

    fn add(&mut self, end: Position, kind: PieceKind) {
        // A timestamp at the position of a gap may be from either side of it.
        let reach = u64::from(kind == PieceKind::Lost);
        let before = self.stamps[..self.stamps.partition_point(|&(at, _)| at + reach <= self.start)].last();
        let after = self.stamps.get(self.stamps.partition_point(|&(at, _)| at < end + reach));
        let earliest = before.map_or(0, |&(_, time)| time);
        let latest = after.map_or(u64::MAX, |&(_, time)| time.max(earliest).saturating_add(self.margin));
        let (positions, clock) = (self.start..end, Clock::default());
        self.pieces.push(Piece { positions, earliest, latest, kind, ends_in_call: false, clock });
        self.start = end;
    }
}

/// Gives each piece its clock. A thread goes on from a call only after the SVC of every call that was logged before.
fn order_by_calls(evidence: &Evidence, epoch: &Epoch, threads: &mut [(ThreadId, Vec<Piece>)]) {
    // The slot of each call's thread, and the index of the piece after the call.
    let mut places = BTreeMap::new();
    for (slot, (thread, pieces)) in threads.iter().enumerate() {
        let count = epoch.log.counts.get(thread).copied().unwrap_or(0);
        if epoch.log.calls_in_progress.contains_key(thread) {
            places.insert((*thread, count), (slot, 0));
        }
        let ordinals = (count + 1..).filter(|&ordinal| evidence.syscalls.delivery(*thread, ordinal).is_none());
        let calls = pieces.iter().enumerate().filter(|(_, piece)| piece.ends_in_call);
        places.extend(calls.zip(ordinals).map(|((index, _), ordinal)| ((*thread, ordinal), (slot, index + 1))));
    }
    let mut entered = vec![0; threads.len()];
    for call in evidence.syscalls.in_order() {
        let Some(&(slot, next)) = places.get(&(call.thread, call.ordinal)) else { continue };
        entered[slot] = next as u32;
        let clock = Clock::from(&entered[..]);
        let is_child = |id: ThreadId| u64::from(id.0) == call.result && !epoch.departure.threads.contains_key(&id);
        if matches!(call.number, CLONE | CLONE3)
            && let Some((_, child)) = threads.iter_mut().find(|(id, _)| is_child(*id))
            && let Some(first) = child.first_mut().filter(|first| first.clock.is_empty())
        {
            first.clock = clock.clone();
        }
        if let Some(piece) = threads[slot].1.get_mut(next) {
            piece.clock = clock;
        }
    }
    let none = Clock::from(vec![0; threads.len()]);
    for (_, pieces) in threads {
        let mut last = none.clone();
        for piece in pieces {
            if piece.clock.is_empty() {
                piece.clock = last;
            }
            last = piece.clock.clone();
        }
    }
}

//! Cuts each thread's instructions at its timestamps, its atomic accesses and its system calls.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use etmdb_capture::system_calls::number::{CLONE, CLONE3};
use etmdb_core::{Address, ThreadId};
use etmdb_history::{Cursor, History, Leg, Position};
use rustc_hash::FxHashMap;

use crate::evidence::Evidence;
use crate::forward::concurrency::{Clock, Piece, PieceKind};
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

/// An instruction at which a thread is cut.
#[derive(Clone, Copy)]
enum Mark {
    Call,
    Atomic { acquires: bool, releases: bool },
    LoadExclusive { acquires: bool },
    StoreExclusive { releases: bool },
}

impl Mark {
    fn of(opcode: u32) -> Option<Self> {
        let bit = |n: u32| opcode >> n & 1 == 1;
        if opcode & 0xffe0_001f == 0xd400_0001 {
            Some(Self::Call)
        } else if opcode & 0x3f20_0c00 == 0x3820_0000 {
            // LDADD to SWP, and LDAPR. With no register to load, they do not acquire.
            Some(Self::Atomic { acquires: bit(23) && opcode & 31 != 31, releases: bit(22) })
        } else if opcode & 0x3f00_0000 != 0x0800_0000 {
            None
        } else if bit(21) && (bit(23) || !bit(31)) {
            // CAS and CASP.
            Some(Self::Atomic { acquires: bit(22), releases: bit(15) })
        } else {
            let (is_exclusive, is_load, is_ordered) = (!bit(23), bit(22), bit(15));
            Some(match (is_exclusive, is_load) {
                (true, true) => Self::LoadExclusive { acquires: is_ordered },
                (true, false) => Self::StoreExclusive { releases: is_ordered },
                (false, _) => Self::Atomic { acquires: is_load && is_ordered, releases: !is_load && is_ordered },
            })
        }
    }
}

/// The pieces of one thread.
struct Cut {
    thread: ThreadId,
    pieces: Vec<Piece>,
    /// The index of each piece that ends with an SVC.
    calls: Vec<usize>,
}

/// Returns each thread that has legs, with its pieces up to its first gap.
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
    let mut cuts = Vec::new();
    for (&thread, part) in epoch.parts.iter().filter(|&(&thread, _)| legs.iter().any(|leg| leg.thread() == thread)) {
        let Some(history) = sources.histories.get(thread) else { continue };
        let gap = legs.iter().find_map(|leg| {
            if let Leg::Lost(own, at) = *leg
                && own == thread
            {
                Some(at)
            } else {
                None
            }
        });
        let mut cut =
            cut_thread(cursor, (thread, history), part.start..gap.unwrap_or(part.end), (&stamps[&thread], margin));
        if let Some(gap) = gap {
            let earliest = cut.pieces.last().map_or(0, |last| last.earliest);
            let clock = Clock::default();
            cut.pieces.push(Piece { positions: gap..gap, earliest, latest: u64::MAX, kind: PieceKind::Lost, clock });
        }
        cuts.push(cut);
    }
    order_by_calls(sources.evidence, epoch, &mut cuts);
    cuts.into_iter().map(|cut| (cut.thread, cut.pieces)).collect()
}

fn greatest_common_divisor(one: u64, other: u64) -> u64 {
    if one == 0 { other } else { greatest_common_divisor(other % one, one) }
}

fn cut_thread(
    cursor: &mut Cursor,
    (thread, history): (ThreadId, &History),
    part: Range<Position>,
    (stamps, margin): (&[(Position, u64)], u64),
) -> Cut {
    let mut cutter = Cutter { stamps, start: part.start, margin, pieces: Vec::new() };
    let (marks, mut calls) = (marks(cursor, history, part.clone()), Vec::new());
    let mut marks = marks.into_iter().peekable();
    while let Some((position, mark)) = marks.next() {
        let (last, acquires, releases) = match mark {
            Mark::Call => {
                cutter.add_plain(position + 1);
                calls.push(cutter.pieces.len() - 1);
                continue;
            }
            Mark::Atomic { acquires, releases } => (position, acquires, releases),
            Mark::StoreExclusive { releases } => (position, false, releases),
            Mark::LoadExclusive { acquires } => match marks.peek() {
                Some(&(store, Mark::StoreExclusive { releases })) if store - position <= LONGEST_EXCLUSIVE => {
                    marks.next();
                    (store, acquires, releases)
                }
                _ => (position, acquires, false),
            },
        };
        cutter.add_plain(position);
        cutter.add(last + 1, PieceKind::Atomic { acquires, releases });
    }
    cutter.add_plain(part.end);

    // The clocks of two CPUs may differ a little, so a thread that has moved can seem to have gone back in time.
    let mut pieces = cutter.pieces;
    for index in 1..pieces.len() {
        pieces[index].latest = pieces[index].latest.max(pieces[index - 1].latest);
    }
    for index in (1..pieces.len()).rev() {
        pieces[index - 1].earliest = pieces[index - 1].earliest.min(pieces[index].earliest);
    }
    Cut { thread, pieces, calls }
}

/// Returns the instructions at which some positions must be cut.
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
}

impl Cutter<'_> {
    /// Adds plain pieces up to a position.
    fn add_plain(&mut self, end: Position) {
        while self.start < end {
            let next = self.stamps.get(self.stamps.partition_point(|&(at, _)| at < self.start + SHORTEST));
            self.add(next.map_or(end, |&(at, _)| at.min(end)), PieceKind::Plain);
        }
    }

    fn add(&mut self, end: Position, kind: PieceKind) {
        let before = self.stamps[..self.stamps.partition_point(|&(at, _)| at <= self.start)].last();
        let after = self.stamps.get(self.stamps.partition_point(|&(at, _)| at < end));
        let earliest = before.map_or(0, |&(_, time)| time);
        let latest = after.map_or(u64::MAX, |&(_, time)| time.max(earliest).saturating_add(self.margin));
        self.pieces.push(Piece { positions: self.start..end, earliest, latest, kind, clock: Clock::default() });
        self.start = end;
    }
}

/// Gives each piece its clock. A thread goes on from a call only after the SVC of every call that was logged before.
fn order_by_calls(evidence: &Evidence, epoch: &Epoch, cuts: &mut [Cut]) {
    // The slot of each call's thread, and the index of the piece after the call.
    let mut places = BTreeMap::new();
    for (slot, Cut { thread, calls, .. }) in cuts.iter().enumerate() {
        let count = epoch.log.counts.get(thread).copied().unwrap_or(0);
        if epoch.log.calls_in_progress.contains_key(thread) {
            places.insert((*thread, count), (slot, 0));
        }
        let ordinals = (count + 1..).filter(|&ordinal| evidence.syscalls.delivery(*thread, ordinal).is_none());
        places.extend(calls.iter().zip(ordinals).map(|(index, ordinal)| ((*thread, ordinal), (slot, index + 1))));
    }
    let mut entered = vec![0; cuts.len()];
    for call in evidence.syscalls.in_order() {
        let Some(&(slot, next)) = places.get(&(call.thread, call.ordinal)) else { continue };
        entered[slot] = next as u32;
        let clock = Clock::from(&entered[..]);
        let is_child = |cut: &&mut Cut| matches!(call.number, CLONE | CLONE3) && u64::from(cut.thread.0) == call.result;
        if let Some(child) =
            cuts.iter_mut().find(is_child).filter(|cut| !epoch.departure.threads.contains_key(&cut.thread))
            && let Some(first) = child.pieces.first_mut().filter(|first| first.clock.is_empty())
        {
            first.clock = clock.clone();
        }
        if let Some(piece) = cuts[slot].pieces.get_mut(next) {
            piece.clock = clock;
        }
    }
    let none = Clock::from(vec![0; cuts.len()]);
    for cut in cuts {
        let mut last = none.clone();
        for piece in &mut cut.pieces {
            if piece.clock.is_empty() {
                piece.clock = last;
            }
            last = piece.clock.clone();
        }
    }
}

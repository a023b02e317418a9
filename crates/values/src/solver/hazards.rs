//! What may write to memory during a window, besides the window's own instructions.
//!
//! A recorder that has followed every system call says exactly, in an
//! [`UnstableMemory`](etmdb_capture::UnstableMemory). Otherwise there are the mappings at the snapshots, and those say
//! enough only if nothing was mapped and unmapped between.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_capture::system_calls::number;
use etmdb_capture::system_calls::{is_svc, syscall_number_at};
use etmdb_capture::{EVERYWHERE, ProcessState};
use etmdb_core::aarch64::SP;
use etmdb_core::{Address, ThreadId};
use etmdb_history::{Cursor, Direction, Histories, History, Position};
use etmdb_image::Area;
use rangemap::RangeSet;

use super::history_reader::HistoryReader;
use crate::evidence::{Evidence, Interval};
use crate::interpreter::{PendingSyscalls, Time};
use crate::path::{ExecutedRange, Moment, Timeline};
use crate::state::loaded_ranges;

/// A window, and all that is known around it.
#[derive(Clone, Copy)]
pub struct WindowScope<'a> {
    pub histories: &'a Histories,
    pub evidence: &'a Evidence,
    pub timeline: &'a Timeline,
    pub interval: &'a Interval<'a>,
    pub span: &'a Range<Moment>,
    pub executed: &'a [ExecutedRange],
}

/// When the calls were made that matter to the mappings of one interval.
#[derive(Clone, Copy)]
struct MappingCalls {
    first_map: Option<Moment>,
    last_unmap: Option<Moment>,
    /// The first `exit` of a thread. The kernel clears a word in the stack's mapping some time after that.
    first_exit: Option<Moment>,
}

/// Finds the hazards of one timeline's windows.
#[derive(Default)]
pub struct Hazards {
    /// The mapping calls of each interval, by its start.
    calls: BTreeMap<Moment, MappingCalls>,
    /// What [`is_writing`] has said. An idle thread stands at one place for many windows, far from their trace.
    is_writing: BTreeMap<(ThreadId, Position), bool>,
}

impl Hazards {
    /// Returns the memory that may change at any time in a window.
    pub fn volatile(&mut self, reader: &mut HistoryReader, scope: WindowScope<'_>) -> RangeSet<u64> {
        if let Some(unstable) = &scope.evidence.unstable {
            return unstable.volatile.clone();
        }
        let mut images = RangeSet::new();
        let mut version = None;
        for range in scope.executed {
            if version != Some(range.space.version()) {
                version = Some(range.space.version());
                images.extend(loaded_ranges(&range.space));
            }
        }
        // Nothing says how these were changed.
        let mut volatile = scope.evidence.overwritten.clone();
        let earlier = if scope.interval.departure().is_none() { &scope.evidence.earlier_areas[..] } else { &[] };
        for area in
            scope.interval.states().flat_map(|state| &state.areas).chain(earlier).filter(|area| !area.range.is_empty())
        {
            let range = area.range.start.0..area.range.end.0;
            if is_ring_of_asynchronous_io(area) {
                volatile.insert(EVERYWHERE);
            } else if area.shared || area.file.is_some() && !images.overlaps(&range) {
                volatile.insert(range);
            }
        }
        if self.may_have_unseen_mappings(reader, scope) {
            let mut private = images;
            private.extend(scope.interval.states().flat_map(|state| stacks(state, scope.executed)));
            // Leaving out address zero keeps this apart from `EVERYWHERE`, which takes in stacks at unknown addresses
            // too.
            volatile.extend(private.gaps(&(1..u64::MAX)));
        }
        volatile
    }

    /// Returns the threads that are in system calls which may write memory while the window's own threads run.
    pub fn pending_syscalls(&mut self, cursor: &mut Cursor, scope: WindowScope<'_>) -> Vec<PendingSyscalls> {
        let WindowScope { histories, evidence, timeline, span, .. } = scope;
        let suspects: Vec<(ThreadId, RangeSet<u64>)> = match &evidence.unstable {
            Some(unstable) => unstable.call_outputs.clone().into_iter().collect(),
            None if timeline.threads().count() < 2 => Vec::new(),
            None => timeline.threads().map(|thread| (thread, [EVERYWHERE].into())).collect(),
        };
        let mut all = Vec::new();
        for (thread, outputs) in suspects {
            let time = |moment: Moment| Time::after(moment.0 - span.start.0);
            let mut waits = Vec::new();
            for (pause, position) in timeline.pauses(thread, span.clone()) {
                let is_waiting = match histories.get(thread).zip(position) {
                    None => !pause.is_empty(),
                    // A history may begin with the return from a call, even if no other thread has run first.
                    Some((history, position)) if pause.is_empty() && position != history.first() => false,
                    Some((history, position)) => {
                        let known = self.is_writing.entry((thread, position));
                        *known.or_insert_with(|| is_writing(cursor, history, position, evidence))
                    }
                };
                if is_waiting {
                    waits.push(time(pause.start)..time(pause.end).next());
                }
            }
            if !waits.is_empty() {
                all.push(PendingSyscalls { thread, outputs, waits });
            }
        }
        all
    }

    /// Whether a mapping may exist during the window that neither snapshot shows.
    fn may_have_unseen_mappings(&mut self, reader: &mut HistoryReader, scope: WindowScope<'_>) -> bool {
        let WindowScope { histories, timeline, interval, span, .. } = scope;
        let (sites, cursor) = (reader.syscall_sites(histories), &mut reader.cursor);
        let mut find = |direction, numbers: &[u64]| {
            let found = histories.iter().filter_map(|(thread, history)| {
                let [start, end] = [interval.span.start, interval.span.end].map(|at| timeline.position(thread, at));
                timeline.moment(thread, sites.find(cursor, (history, start?..end?), direction, numbers)?)
            });
            if direction == Direction::Forward { found.min() } else { found.max() }
        };
        let calls = *self.calls.entry(interval.span.start).or_insert_with(|| MappingCalls {
            first_map: find(Direction::Forward, &[number::MMAP, number::MREMAP, number::SHMAT]),
            last_unmap: find(Direction::Backward, &[number::MUNMAP, number::MREMAP, number::SHMDT]),
            first_exit: if timeline.threads().count() > 1 { find(Direction::Forward, &[number::EXIT]) } else { None },
        });
        let is_start_known = interval.departure().is_some() || starts_program(cursor, scope);
        let none_is_new = is_start_known && calls.first_map.is_none_or(|map| map >= span.end);
        let all_are_still_there =
            interval.arrival().is_some() && calls.last_unmap.is_none_or(|unmap| unmap < span.start);
        !(none_is_new || all_are_still_there) || calls.first_exit.is_some_and(|exit| exit < span.end)
    }
}

/// Whether an area is a ring of io_uring or AIO. With one of these, the kernel may be filling any buffer.
fn is_ring_of_asynchronous_io(area: &Area) -> bool {
    let name = area.file.as_ref().map(|(path, _)| path.to_string_lossy());
    name.is_some_and(|name| name.contains("[io_uring]") || name.contains("[aio]"))
}

/// Whether the interval begins at the entry point of a program that has loaded nothing else.
fn starts_program(cursor: &mut Cursor, WindowScope { histories, timeline, interval, .. }: WindowScope<'_>) -> bool {
    let first = timeline.turns(interval.span.clone()).next();
    let instruction = first.and_then(|turn| cursor.instruction(histories.get(turn.thread)?, turn.positions.start));
    instruction.is_some_and(|first| first.space.modules().len() == 1 && first.space.is_program_start(first.address))
}

/// Returns the mappings that hold the stacks of the threads which run in a window.
fn stacks(state: &ProcessState, executed: &[ExecutedRange]) -> Vec<Range<u64>> {
    let running =
        executed.iter().filter(|range| range.starts_turn).filter_map(|range| state.threads.get(&range.thread));
    let pointers: RangeSet<u64> = running
        .filter_map(|registers| registers.get_u64(SP))
        .map(|sp| sp..sp.saturating_add(1))
        .filter(|sp| !sp.is_empty())
        .collect();
    let ranges = state.areas.iter().map(|area| area.range.start.0..area.range.end.0);
    ranges.filter(|range| !range.is_empty() && pointers.overlaps(range)).collect()
}

/// Whether a thread that stands still at a position may be in a system call that has outputs.
fn is_writing(cursor: &mut Cursor, history: &History, position: Position, evidence: &Evidence) -> bool {
    const SILENT: [u64; 4] = [number::FUTEX, number::NANOSLEEP, number::CLOCK_NANOSLEEP, number::SCHED_YIELD];
    let previous = if position > history.first() {
        cursor.instruction(history, position - 1).map(|previous| (previous.space, previous.address))
    } else {
        cursor.instruction(history, position).map(|first| (first.space, first.address - 4))
    };
    let is_silent = |space: &_, svc: Address| match syscall_number_at(space, svc) {
        Some(number::CLONE | number::CLONE3 | number::EXIT) => true,
        // The recorder has left these out already, but for the few operations that do write.
        Some(number) => SILENT.contains(&number) && evidence.unstable.is_none(),
        None => false,
    };
    match previous {
        Some((space, address)) if is_svc(&space, address) => !is_silent(&space, address),
        // Where trace was lost, it may have been doing anything.
        Some(_) => position == history.first() && !history.lost_before().is_empty(),
        None => true,
    }
}

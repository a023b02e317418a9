//! Watchpoints: tells the plugin which memory to watch, and turns the accesses that it finds into stops.
//!
//! A core stops short of an access, and a debugger then steps over it. QEMU can stop only after it, so that step is
//! answered without moving.

use std::ops::Range;
use std::sync::atomic::Ordering;

use etmdb_capture::system_calls::{Call, Change, Doubt};
use etmdb_core::{Stop, StopReason, ThreadId, Watch};
use rangemap::RangeSet;

use super::channel::{
    Access, AccessKind, CALL_HAS_HIT, CPU_SAMPLE, CPU_SEARCH, HAS_HIDDEN_ACCESSES, MOST_WATCHED, SEARCH_SUCCEEDED,
    SEARCH_WANTED, SharedMemory, WATCHED_LOADS, WATCHED_STORES, WATCHING, ZEROED_BYTES,
};
use super::error::EmulatorError;
use super::registers::CoreRegisters;
use super::stub::Stub;
use crate::Result;

/// The bits of a pointer that are not its tag.
const UNTAGGED: u64 = u64::MAX >> 8;

/// Some memory, and the accesses to it that count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Watchpoint {
    pub address: u64,
    pub length: u64,
    pub watch: Watch,
}

impl Watchpoint {
    fn range(&self) -> Range<u64> {
        let start = self.address & UNTAGGED;
        start..start.saturating_add(self.length)
    }

    fn is_triggered_by(&self, kind: AccessKind) -> bool {
        match kind {
            AccessKind::Load => self.watch != Watch::Write,
            AccessKind::Store => self.watch != Watch::Read,
            // A debugger passes over a store that has changed nothing, but would show any other access.
            AccessKind::PossibleStore => self.watch == Watch::Write,
        }
    }
}

/// An access to a watchpoint that has not been reported.
#[derive(Clone, Copy)]
struct Hit {
    thread: ThreadId,
    watchpoint: Watchpoint,
    /// The watchpoint's own address, which is all that some debuggers recognise. If another watchpoint has that byte
    /// too, it is that of the first watched byte of the access.
    address: u64,
}

/// The watchpoints of a process, and their hits.
pub struct Watchpoints {
    memory: SharedMemory,
    inserted: Vec<Watchpoint>,
    /// The watchpoints that the plugin has been given.
    published: Vec<Watchpoint>,
    /// The hits to report, oldest first. One instruction may hit several watchpoints, and each gets a stop.
    hits: Vec<Hit>,
    /// The thread whose hit was the last stop.
    beyond_access: Option<ThreadId>,
}

impl Watchpoints {
    pub fn new(memory: SharedMemory) -> Self {
        Self { memory, inserted: Vec::new(), published: Vec::new(), hits: Vec::new(), beyond_access: None }
    }

    fn get(&self, index: usize) -> u32 {
        self.memory.words()[index].load(Ordering::SeqCst)
    }

    fn set(&self, index: usize, words: impl IntoIterator<Item = u32>) {
        for (place, word) in self.memory.words()[index..].iter().zip(words) {
            place.store(word, Ordering::SeqCst);
        }
    }

    /// Makes the plugin ready for watchpoints, unless it is. `core` is that of the thread in the stub, and DC ZVA
    /// clears `zeroed_bytes`.
    pub fn prepare(&self, stub: &mut Stub, core: &CoreRegisters, zeroed_bytes: u32) -> Result<()> {
        if self.get(CPU_SEARCH) != SEARCH_SUCCEEDED {
            self.set(ZEROED_BYTES, [zeroed_bytes]);
            self.set(CPU_SAMPLE, core.sample());
            self.set(CPU_SEARCH, [SEARCH_WANTED]);
            // The plugin searches when it is given any packet.
            stub.threads()?;
        }
        if self.get(CPU_SEARCH) == SEARCH_SUCCEEDED { Ok(()) } else { Err(EmulatorError::CannotWatch.into()) }
    }

    /// Adds a watchpoint. The plugin must have been [made ready](Self::prepare).
    pub fn insert(&mut self, watchpoint: Watchpoint) {
        if watchpoint.length != 0 && !self.inserted.contains(&watchpoint) {
            self.inserted.push(watchpoint);
        }
    }

    pub fn remove(&mut self, watchpoint: Watchpoint) {
        self.inserted.retain(|&other| other != watchpoint);
    }

    /// Gives the plugin the watchpoints. A thread must be in the stub.
    pub fn publish(&mut self) {
        if self.published == self.inserted {
            return;
        }
        for (table, kind) in [(WATCHED_LOADS, AccessKind::Load), (WATCHED_STORES, AccessKind::Store)] {
            let triggered = self.inserted.iter().filter(|watchpoint| watchpoint.is_triggered_by(kind));
            let ranges = fit_in_table(triggered.map(Watchpoint::range).collect());
            let bounds = ranges.iter().flat_map(|range| [range.start, range.end]);
            let longs = [ranges.len() as u64].into_iter().chain(bounds);
            self.set(table, longs.flat_map(|long| [long as u32, (long >> 32) as u32]));
        }
        self.set(WATCHING, [(!self.inserted.is_empty()).into()]);
        self.published.clone_from(&self.inserted);
    }

    /// Notes an access that a thread has made, or will have made by its next stop.
    pub fn note_access(&mut self, thread: ThreadId, Access { kind, range }: &Access) {
        for &watchpoint in &self.published {
            let watched = watchpoint.range();
            let first = range.start.max(watched.start);
            let is_hit = watchpoint.is_triggered_by(*kind) && first < range.end.min(watched.end);
            if is_hit && !self.hits.iter().any(|hit| hit.thread == thread && hit.watchpoint == watchpoint) {
                let has_start = |other: &Watchpoint| *other != watchpoint && other.range().contains(&watched.start);
                let offset = if self.published.iter().any(has_start) { first - watched.start } else { 0 };
                self.hits.push(Hit { thread, watchpoint, address: watchpoint.address.wrapping_add(offset) });
            }
        }
    }

    /// Notes what a system call has written.
    pub fn note_call(&mut self, call: &Call) {
        for change in &call.changes {
            let kind = match change {
                Change::Volatile(..) | Change::Stable(_) => continue,
                Change::Forget(_, Doubt::UndescribedCall) => AccessKind::PossibleStore,
                _ => AccessKind::Store,
            };
            for range in change.ranges() {
                self.note_access(call.thread, &Access { kind, range });
            }
        }
    }

    /// Tells a thread that waits at the return of a system call whether to stop there.
    pub fn answer_return(&self, thread: ThreadId) {
        if !self.published.is_empty() {
            self.set(CALL_HAS_HIT, [self.hits.iter().any(|hit| hit.thread == thread).into()]);
        }
    }

    /// Takes the oldest hit of a thread that `is_wanted`, and returns the stop for it.
    pub fn take_hit(&mut self, is_wanted: impl Fn(ThreadId) -> bool) -> Option<Stop> {
        self.hits.retain(|hit| !is_wanted(hit.thread) || self.inserted.contains(&hit.watchpoint));
        let Hit { thread, watchpoint, address } = *self.hits.iter().find(|hit| is_wanted(hit.thread))?;
        // A debugger looks at every watchpoint that has the address.
        self.hits.retain(|hit| hit.thread != thread || !hit.watchpoint.range().contains(&(address & UNTAGGED)));
        self.beyond_access = Some(thread);
        Some(Stop { thread, reason: StopReason::Watchpoint(watchpoint.watch, address) })
    }

    /// Drops the hits of a thread that has been sent elsewhere.
    pub fn forget_hits(&mut self, thread: ThreadId) {
        self.hits.retain(|hit| hit.thread != thread);
    }

    /// Returns the thread that is already beyond the access at which it has been reported, once.
    pub fn take_beyond_access(&mut self) -> Option<ThreadId> {
        self.beyond_access.take()
    }

    /// Whether the program has come to an instruction that only a watchpoint for stores can see, and there is another.
    pub fn may_miss_accesses(&self) -> bool {
        self.get(HAS_HIDDEN_ACCESSES) != 0 && self.published.iter().any(|watchpoint| watchpoint.watch != Watch::Write)
    }
}

/// Returns ranges that cover `watched`, in order. If there are too many, the last stands for the rest, at the cost of
/// some stops for nothing.
fn fit_in_table(watched: RangeSet<u64>) -> Vec<Range<u64>> {
    let mut ranges = Vec::from_iter(watched);
    if let Some(end) = ranges.get(MOST_WATCHED..).and_then(<[_]>::last).map(|last| last.end) {
        ranges.truncate(MOST_WATCHED);
        ranges[MOST_WATCHED - 1].end = end;
    }
    ranges
}

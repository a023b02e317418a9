//! What is known of a process besides its trace, as it is read from the journal.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use etmdb_capture::system_calls::{Call, number};
use etmdb_capture::{Capture, Delivery, Entry, InstructionNumbers, Journal, ProcessState, UnstableMemory};
use etmdb_core::ThreadId;
use etmdb_core::aarch64::{CPSR, PAUTH_CMASK, PAUTH_DMASK};
use etmdb_history::{Histories, History, Position};
use etmdb_image::auxv::{AT_HWCAP, AT_PAGESZ, Auxv, HWCAP_ATOMICS, HWCAP_PACA, HWCAP_SSBS};
use etmdb_image::{AddressSpace, Area};
use rangemap::RangeSet;

use crate::path::{Moment, Positions, Timeline};
use crate::state::{Platform, segments};

/// The bit of PSTATE that lets loads bypass stores speculatively.
pub const SSBS: u64 = 1 << 12;

/// A stop of the whole process, or the end of its history.
#[derive(Clone)]
pub struct Snapshot {
    /// Where each thread stood.
    pub positions: Positions,
    /// The state in which the process stopped.
    pub arrival: Option<Arc<ProcessState>>,
    /// The state in which it went on. A debugger may have changed it since the arrival.
    pub departure: Option<Arc<ProcessState>>,
}

impl Snapshot {
    fn at(numbers: &InstructionNumbers, state: Option<Arc<ProcessState>>) -> Self {
        let positions = numbers.iter().map(|(&thread, &number)| (thread, Position(number))).collect();
        Self { positions, arrival: state.clone(), departure: state }
    }

    /// Returns where a thread stood. One that had not started stood at its first instruction.
    fn position(&self, thread: ThreadId) -> Position {
        self.positions.get(&thread).copied().unwrap_or(Position::FIRST)
    }

    /// Returns a snapshot at the end of each history.
    pub fn now(histories: &Histories, state: Option<Arc<ProcessState>>) -> Self {
        Self::at(&histories.ends(), state)
    }
}

/// Returns a snapshot for each stop that a journal has copied or that the debugger has changed.
fn snapshots_in(journal: &Journal) -> Vec<Snapshot> {
    let mut snapshots: Vec<Snapshot> = Vec::new();
    for entry in &journal.entries {
        let next = match entry {
            Entry::Snapshot { at, state, .. } => Snapshot::at(at, Some(state.clone())),
            Entry::Edit { at } => Snapshot::at(at, None),
            _ => continue,
        };
        match snapshots.last_mut() {
            // An edit makes the departure unknown, and the copy after it makes that known again.
            Some(last)
                if last.positions == next.positions && (next.departure.is_none() || last.departure.is_none()) =>
            {
                last.departure = next.departure;
            }
            _ => snapshots.push(next),
        }
    }
    snapshots
}

/// The system calls and signal deliveries of a journal, by thread and ordinal.
#[derive(Clone, Default)]
pub struct Syscalls {
    calls: Arc<BTreeMap<(ThreadId, u64), Arc<Call>>>,
    deliveries: Arc<BTreeMap<(ThreadId, u64), Arc<Delivery>>>,
    /// The calls in the order in which they were seen to return.
    in_order: Arc<[Arc<Call>]>,
}

impl Syscalls {
    fn of(journal: &Journal) -> Self {
        let in_order = journal.entries.iter().filter_map(|entry| match entry {
            Entry::Syscall(call) => Some(call.clone()),
            _ => None,
        });
        let in_order: Arc<[_]> = in_order.collect();
        let calls = in_order.iter().map(|call| ((call.thread, call.ordinal), call.clone()));
        let deliveries = journal.entries.iter().filter_map(|entry| match entry {
            Entry::Signal(delivery) => Some(((delivery.thread, delivery.ordinal), delivery.clone())),
            _ => None,
        });
        Self { calls: Arc::new(calls.collect()), deliveries: Arc::new(deliveries.collect()), in_order }
    }

    /// Returns the calls in the order in which they were seen to return.
    pub(crate) fn in_order(&self) -> impl Iterator<Item = &Call> {
        self.in_order.iter().map(Arc::as_ref)
    }

    pub(crate) fn get(&self, thread: ThreadId, ordinal: u64) -> Option<&Call> {
        self.calls.get(&(thread, ordinal)).map(Arc::as_ref)
    }

    /// Returns a thread's calls that have these ordinals.
    pub(crate) fn calls(&self, thread: ThreadId, ordinals: RangeInclusive<u64>) -> impl Iterator<Item = &Arc<Call>> {
        let later = self.calls.range((thread, *ordinals.start())..=(thread, u64::MAX)).map(|(_, call)| call);
        later.take_while(move |call| call.ordinal <= *ordinals.end())
    }

    /// Returns a thread's signal deliveries that have these ordinals.
    pub(crate) fn deliveries(
        &self,
        thread: ThreadId,
        ordinals: RangeInclusive<u64>,
    ) -> impl Iterator<Item = &Arc<Delivery>> {
        let later =
            self.deliveries.range((thread, *ordinals.start())..=(thread, u64::MAX)).map(|(_, delivery)| delivery);
        later.take_while(move |delivery| delivery.ordinal <= *ordinals.end())
    }

    pub(crate) fn delivery(&self, thread: ThreadId, ordinal: u64) -> Option<&Delivery> {
        self.deliveries.get(&(thread, ordinal)).map(Arc::as_ref)
    }
}

/// The part of a timeline from one snapshot, or its start, to the next.
#[derive(Clone)]
pub(super) struct Interval<'a> {
    pub span: Range<Moment>,
    pub first: Option<&'a Snapshot>,
    pub last: Option<&'a Snapshot>,
}

impl<'a> Interval<'a> {
    /// Returns the state at its start.
    pub fn departure(&self) -> Option<&'a Arc<ProcessState>> {
        self.first?.departure.as_ref()
    }

    /// Returns the state at its end.
    pub fn arrival(&self) -> Option<&'a Arc<ProcessState>> {
        self.last?.arrival.as_ref()
    }

    pub fn states(&self) -> impl Iterator<Item = &'a Arc<ProcessState>> + use<'a> {
        self.departure().into_iter().chain(self.arrival())
    }
}

/// How snapshots cut a timeline into intervals.
pub(super) struct Intervals {
    /// The moment of each snapshot that has one, and its index.
    snapshots: Vec<(Moment, usize)>,
    end: Moment,
}

impl Intervals {
    pub fn new(timeline: &Timeline, evidence: &Evidence) -> Self {
        let moments = evidence.snapshots.iter().map(|snapshot| timeline.moment_of_all(&snapshot.positions));
        let snapshots = moments.zip(0..).filter_map(|(moment, index)| Some((moment?, index))).collect();
        Self { snapshots, end: timeline.end() }
    }

    /// Returns the interval that holds a moment.
    pub fn at<'a>(&self, evidence: &'a Evidence, moment: Moment) -> Interval<'a> {
        let (before, after) = self.snapshots.split_at(self.snapshots.partition_point(|&(at, _)| at <= moment));
        let (first, last) = (before.last(), after.first());
        Interval {
            span: first.map_or(Moment(0), |&(at, _)| at)..last.map_or(self.end, |&(at, _)| at),
            first: first.map(|&(_, index)| &evidence.snapshots[index]),
            last: last.map(|&(_, index)| &evidence.snapshots[index]),
        }
    }
}

/// All that is known of a process besides its trace.
#[derive(Clone, Default)]
pub struct Evidence {
    /// The snapshots, oldest first. The last is at the end of history.
    pub snapshots: Vec<Snapshot>,
    /// The mappings at the last snapshot before these, which has been dropped.
    pub earlier_areas: Vec<Area>,
    /// The system calls that were recorded, with their results and outputs.
    pub syscalls: Syscalls,
    /// The memory that may change unseen, if a recorder followed every system call.
    pub unstable: Option<UnstableMemory>,
    /// The constants that a core shows to have been changed.
    pub overwritten: RangeSet<u64>,
    /// The process's auxiliary vector, or nothing if it is not known.
    pub auxv: Vec<u8>,
    /// What MRS reads from the system registers that never change, by bits 19 to 5 of that instruction.
    pub system_registers: BTreeMap<u32, u64>,
    /// Whether the trace is of a Linux process, and not of a whole machine.
    pub is_process: bool,
    /// Whether threads that have no history may have been running.
    pub has_hidden_threads: bool,
    /// Whether a debugger may have changed the process at stops that are not among the snapshots.
    pub has_hidden_edits: bool,
}

impl Evidence {
    /// Returns the evidence in the journal of `histories`, given the state at their end if that is known.
    pub fn of_journal(histories: &Histories, end: Option<Arc<ProcessState>>) -> Self {
        let mut snapshots = snapshots_in(histories.journal());
        snapshots.push(Snapshot::now(histories, end));
        let journal = histories.journal();
        Self {
            snapshots,
            earlier_areas: journal.earlier_areas.clone(),
            syscalls: Syscalls::of(journal),
            unstable: journal.facts.unstable.clone(),
            auxv: journal.facts.auxv.clone(),
            system_registers: journal.facts.system_registers.clone(),
            ..Self::default()
        }
    }

    /// Returns the evidence for the process that a thread of a file belongs to. `histories` must have all that it has
    /// of that process.
    pub fn of_file(capture: &Capture, histories: &Histories, thread: ThreadId) -> Self {
        let code = &histories.latest_code(thread);
        let state = capture.core.as_ref().map(|core| Arc::new(core.state(code.clone())));
        let pid = capture.processes.get(&thread);
        let named = capture.processes.iter().filter(|&(_, process)| Some(process) == pid).map(|(thread, _)| thread);
        let mut threads = named.chain(state.iter().flat_map(|state| state.threads.keys()));
        let entries = &histories.journal().entries;
        let mut after_a_stop = entries.iter().skip_while(|entry| !matches!(entry, Entry::Stop { .. }));
        // Only etmdb's own recordings are sure to have traced every thread.
        let may_lack_threads = entries.is_empty()
            && (capture.processes.is_empty() || state.as_ref().is_some_and(|state| has_had_threads(state, code)));
        // A thread may have run for any time outside a filter.
        let may_hide_others = code.filter().is_some() && histories.iter().count() > 1;
        let facts = &histories.journal().facts;
        Self {
            has_hidden_threads: may_lack_threads || may_hide_others || threads.any(|&id| histories.get(id).is_none()),
            has_hidden_edits: !capture.lists_edits && after_a_stop.any(|entry| !matches!(entry, Entry::Stop { .. })),
            auxv: capture.core.as_ref().map_or(&facts.auxv, |core| &core.auxv).clone(),
            is_process: !capture.processes.is_empty(),
            overwritten: state.as_ref().map(|core| segments::overwritten(core, code)).unwrap_or_default(),
            ..Self::of_journal(histories, state)
        }
    }

    /// Returns a thread's instructions in the span that ends at the snapshot with this index.
    pub(super) fn part(&self, span: usize, thread: ThreadId, history: &History) -> Range<Position> {
        let position = |snapshot: &Snapshot| snapshot.position(thread).clamp(history.first(), history.end());
        let start = span.checked_sub(1).map_or(history.first(), |before| position(&self.snapshots[before]));
        start..position(&self.snapshots[span]).max(start)
    }

    /// Returns the index of the span that has a thread's instruction. The end of its history is in the last.
    pub(super) fn span_of(&self, thread: ThreadId, position: Position) -> usize {
        let ended = self.snapshots.partition_point(|snapshot| snapshot.position(thread) <= position);
        ended.min(self.snapshots.len().saturating_sub(1))
    }

    /// Whether a PSTATE.SSBS that a snapshot shows is real. Linux sets that bit at a context switch even if the core
    /// lacks it. It also hides the feature on some cores for an erratum, but on none of Armv8.0.
    pub(super) fn always_has_ssbs(&self) -> bool {
        let states = self.snapshots.iter().flat_map(|snapshot| [&snapshot.arrival, &snapshot.departure]).flatten();
        let mut stops = states.flat_map(|state| state.threads.values());
        Auxv(&self.auxv).get(AT_HWCAP).is_none_or(|features| features & (HWCAP_SSBS | HWCAP_ATOMICS) != 0)
            && stops.all(|registers| registers.get_u64(CPSR).is_none_or(|cpsr| cpsr & SSBS != 0))
    }

    /// Whether the program may have changed PSTATE.SSBS, by itself or through the kernel.
    pub(super) fn may_control_speculation(&self) -> bool {
        Auxv(&self.auxv).get(AT_HWCAP).is_none_or(|features| features & HWCAP_SSBS != 0)
            || self.syscalls.in_order().any(|call| matches!(call.number, number::PRCTL | number::SECCOMP))
    }

    pub(super) fn platform(&self) -> Platform {
        let entry = |key| Auxv(&self.auxv).get(key);
        let last = self.snapshots.iter().rev().find_map(|snapshot| snapshot.arrival.as_ref()?.threads.values().next());
        let signature_bits = match entry(AT_HWCAP) {
            Some(features) if features & HWCAP_PACA == 0 => 0,
            _ => signature_bits([PAUTH_CMASK, PAUTH_DMASK].map(|mask| last?.get_u64(mask))),
        };
        let page_size = entry(AT_PAGESZ).filter(|size| size.is_power_of_two());
        Platform { signature_bits, page_size, knows_volatile_memory: self.unstable.is_some() }
    }
}

/// Returns [`Platform::signature_bits`], given the masks of signatures in pointers to code and to data.
fn signature_bits(masks: [Option<u64>; 2]) -> u64 {
    const KERNEL_BIT: u64 = 1 << 55;
    match masks {
        // QEMU counts the bit that tells the kernel's addresses apart, which no signature changes.
        [Some(code), Some(data)] if code == data && code != 0 && code >> 56 == 0 => code & !KERNEL_BIT,
        [Some(code), data] => code | data.unwrap_or(0) | u64::MAX << 55,
        // Linux's addresses have at least 36 bits.
        [None, _] => u64::MAX << 36,
    }
}

/// glibc clears a flag for good when it starts a second thread.
fn has_had_threads(state: &ProcessState, code: &AddressSpace) -> bool {
    code.modules().iter().any(|module| {
        let mut flag = [1];
        let address = module.image.symbol_address("__libc_single_threaded");
        address.is_some_and(|address| (state.read)(module.loaded(address), &mut flag) == 1 && flag == [0])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the number, arrival and departure of each snapshot. A copy is named by its index in `entries`.
    fn read(entries: &[(u64, &str)]) -> Vec<(u64, Option<u64>, Option<u64>)> {
        let thread = ThreadId(1);
        let entry = |(&(number, kind), index): (&(u64, &str), u64)| {
            let (at, log) = (
                [(thread, number)].into(),
                Some(etmdb_capture::LogState { counts: [(thread, index)].into(), ..Default::default() }),
            );
            let state = ProcessState {
                threads: [].into(),
                areas: Vec::new(),
                read: Box::new(|_, _| 0),
                log,
                changed: None,
                unwritten: Default::default(),
            };
            if kind == "edit" {
                Entry::Edit { at }
            } else {
                Entry::Snapshot { at, state: state.into(), replaced_bytes: 0 }
            }
        };
        let journal = Journal { entries: entries.iter().zip(0..).map(entry).collect(), ..Journal::default() };
        let index = |state: Option<Arc<ProcessState>>| Some(state?.log.as_ref()?.counts[&thread]);
        let describe = |stop: Snapshot| (stop.positions[&thread].0, index(stop.arrival), index(stop.departure));
        snapshots_in(&journal).into_iter().map(describe).collect()
    }

    #[test]
    fn the_copies_around_an_edit_are_its_arrival_and_departure() {
        let entries = [(1, "copy"), (5, "copy"), (5, "edit"), (5, "copy"), (9, "copy")];
        assert_eq!(read(&entries), [(1, Some(0), Some(0)), (5, Some(1), Some(3)), (9, Some(4), Some(4))]);
    }

    #[test]
    fn the_bits_of_a_signature_are_exact_only_if_code_and_data_have_the_same() {
        let [linux, qemu, whole_top] = [0x007f << 48, 0x00ff << 48, 0xff7f << 48];
        assert_eq!([linux, qemu].map(|mask| signature_bits([Some(mask); 2])), [linux; 2]);
        assert_eq!(signature_bits([Some(whole_top), Some(linux)]), 0xffff << 48);
        assert_eq!(signature_bits([Some(linux), None]), 0xffff << 48);
    }

    #[test]
    fn no_state_is_carried_across_an_edit_that_lacks_a_copy() {
        assert_eq!(read(&[(5, "edit"), (5, "copy")]), [(5, None, Some(1))]);
        assert_eq!(read(&[(5, "copy"), (5, "edit")]), [(5, Some(0), None)]);
        assert_eq!(read(&[(5, "edit"), (9, "copy")]), [(5, None, None), (9, Some(1), Some(1))]);
    }
}

//! What is known of a process besides its trace.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use etmdb_capture::{Capture, Entry, ProcessState, SyscallLog, UnstableMemory};
use etmdb_core::ThreadId;
use etmdb_history::Histories;
use etmdb_image::AddressSpace;
use etmdb_image::auxv::{AT_HWCAP, AT_PAGESZ, Auxv, HWCAP_PACA};
use rangemap::RangeSet;

use crate::path::{Moment, Positions};
use crate::state::{Platform, segments};

/// A stop of the whole process, or the end of its history.
#[derive(Clone)]
pub struct Snapshot {
    /// Where each thread stood.
    pub positions: Positions,
    /// The state in which the process stopped.
    pub arrival: Option<Rc<ProcessState>>,
    /// The state in which it went on. A debugger may have changed it since the arrival.
    pub departure: Option<Rc<ProcessState>>,
}

impl Snapshot {
    /// At the end of each history.
    pub fn now(histories: &Histories, state: Option<Rc<ProcessState>>) -> Self {
        let positions = histories.iter().map(|(thread, history)| (thread, history.end())).collect();
        Self { positions, arrival: state.clone(), departure: state }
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
    pub fn departure(&self) -> Option<&'a Rc<ProcessState>> {
        self.first?.departure.as_ref()
    }

    /// Returns the state at its end.
    pub fn arrival(&self) -> Option<&'a Rc<ProcessState>> {
        self.last?.arrival.as_ref()
    }

    pub fn states(&self) -> impl Iterator<Item = &'a Rc<ProcessState>> + use<'a> {
        self.departure().into_iter().chain(self.arrival())
    }
}

/// All that is known of a process besides its trace.
#[derive(Clone, Default)]
pub struct Evidence {
    /// Oldest first.
    pub snapshots: Vec<Snapshot>,
    /// The system calls that were recorded, with their results and outputs.
    pub log: Option<Rc<RefCell<SyscallLog>>>,
    /// The memory that may change unseen, if a recorder followed every system call.
    pub unstable: Option<UnstableMemory>,
    /// The constants that a core shows to have been changed.
    pub overwritten: RangeSet<u64>,
    /// The process's auxiliary vector, or nothing if it is not known.
    pub auxv: Vec<u8>,
    /// Whether the trace is of a Linux process, and not of a whole machine.
    pub is_process: bool,
    /// Whether threads that have no history may have been running.
    pub has_hidden_threads: bool,
    /// Whether a debugger may have changed the process at stops that are not among the snapshots.
    pub has_hidden_edits: bool,
}

impl Evidence {
    /// For the process that a thread of a file belongs to. `histories` must have all that it has of that process.
    pub fn of_file(capture: &Capture, histories: &Histories, thread: ThreadId) -> Self {
        let code = &histories.latest_code(thread);
        let state = capture.core.as_ref().map(|core| Rc::new(core.state(code.clone())));
        let pid = capture.processes.get(&thread);
        let named = capture.processes.iter().filter(|&(_, process)| Some(process) == pid).map(|(thread, _)| thread);
        let mut threads = named.chain(state.iter().flat_map(|state| state.threads.keys()));
        let entries = &histories.journal().entries;
        let mut after_a_stop = entries.iter().skip_while(|entry| !matches!(entry, Entry::Stop { .. }));
        // Only etmdb's own recordings are sure to have traced every thread.
        let may_lack_threads = entries.is_empty()
            && (capture.processes.is_empty() || state.as_ref().is_some_and(|state| has_had_threads(state, code)));
        Self {
            has_hidden_threads: may_lack_threads || threads.any(|&id| histories.get(id).is_none()),
            has_hidden_edits: after_a_stop.any(|entry| !matches!(entry, Entry::Stop { .. })),
            auxv: capture.core.as_ref().map(|core| core.auxv.clone()).unwrap_or_default(),
            is_process: !capture.processes.is_empty(),
            unstable: capture.unstable.clone(),
            overwritten: state.as_ref().map(|core| segments::overwritten(core, code)).unwrap_or_default(),
            snapshots: vec![Snapshot::now(histories, state)],
            log: None,
        }
    }

    pub(super) fn platform(&self) -> Platform {
        let entry = |key| Auxv(&self.auxv).get(key);
        let last = self.snapshots.iter().rev().find_map(|snapshot| snapshot.arrival.as_ref()?.threads.values().next());
        let mask = last.and_then(|registers| registers.get_u64(etmdb_core::aarch64::PAUTH_CMASK));
        let signature_bits = match entry(AT_HWCAP) {
            Some(features) if features & HWCAP_PACA == 0 => 0,
            // Linux's addresses have at least 36 bits.
            _ => mask.map_or(u64::MAX << 36, |mask| mask | 0xff80 << 48),
        };
        let page_size = entry(AT_PAGESZ).filter(|size| size.is_power_of_two());
        Platform { signature_bits, page_size, knows_volatile_memory: self.unstable.is_some() }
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

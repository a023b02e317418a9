//! Traces whole CPUs, with an event for each that runs from one stop to the next, whatever the thread.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use etmdb_capture::{Entry, ThreadCode};
use etmdb_core::ThreadId;
use etmdb_decode::Loss;
use etmdb_image::AddressSpace;

use super::foreign_processes::ForeignProcesses;
use super::guest_watch::GuestWatch;
use super::mode::{CompleteCode, TraceMode};
use super::sideband::Sideband;
use crate::Result;
use crate::board::trace::event::{PerfEvent, Ring, enable_on_cpus, now};
use crate::board::trace::plan::{TracePlan, buffer};
use crate::board::trace::records;
use crate::board::trace::records::{Record, Stamp};
use crate::board::trace::tracker::{AuxTracker, ByTime, LossPolicy};
use crate::code::Code;

/// To the tracker, a CPU's whole run is one time slice of this thread. No real thread has the number.
const ANYONE: ThreadId = ThreadId(i32::MAX as u32);

/// Each traced CPU's event, and what is known of the processes that run there.
pub struct PerCpu {
    tracers: BTreeMap<u32, Ring>,
    sideband: Sideband,
    guests: GuestWatch,
    tracker: AuxTracker<ByTime>,
    /// Whether a CPU has come online since the events were opened, so that any thread may run there unseen.
    cpus_changed: bool,
    foreign: ForeignProcesses,
    process: ThreadId,
    /// The process's threads, with those that have exited since the last stop.
    threads: BTreeSet<ThreadId>,
    /// An address space with no code, for trace that names no thread.
    nothing: Arc<AddressSpace>,
    enabled: bool,
    /// Whether the process has called exec. What it maps from then on is no part of the run that this traced.
    executed: bool,
}

impl PerCpu {
    pub fn open(threads: &[ThreadId], request: &mut TracePlan, warnings: &mut Vec<String>) -> Result<Self> {
        let (sideband, guests, tracers) = buffer::fit(request, warnings, |request| {
            let tracer =
                |cpu| Ok((cpu, Ring::map(PerfEvent::on_cpu(request.ring_config(cpu), cpu)?, request.area(cpu))?));
            let sideband = Sideband::open(&request.pmu.online)?;
            let guests = GuestWatch::open(&request.pmu.online)?;
            Ok((sideband, guests, request.routes.cpus().iter().map(tracer).collect::<std::result::Result<_, _>>()?))
        })?;
        let mut tracker = request.per_cpu_tracker();
        tracker.policy.threads.insert(ANYONE);
        Ok(Self {
            tracers,
            sideband,
            guests,
            tracker,
            cpus_changed: false,
            foreign: ForeignProcesses::default(),
            process: request.process,
            threads: threads.iter().copied().collect(),
            nothing: AddressSpace::new([]),
            enabled: false,
            executed: false,
        })
    }

    /// Passes the records of the tracers' rings to the tracker.
    fn read_tracers(&mut self) {
        for (cpu, stamp, record) in records::take_all(&mut self.tracers) {
            self.tracker.add(cpu, Stamp { thread: ANYONE, ..stamp }, &record);
            if let Record::ItraceStart { .. } = record {
                // This is all that is heard of a thread that keeps its CPU throughout.
                self.foreign.add(stamp, &Record::Switch, true);
                // We start and stop the tracers one at a time, so the drivers have no race.
                self.tracker.add(cpu, Stamp { thread: ANYONE, ..stamp }, &Record::Arrived);
            }
        }
    }

    /// Stops the tracers. The first to start stops last, since an ETB knows only where in that one's ring to copy to.
    fn stop_tracers(&mut self) {
        self.read_tracers();
        for (&cpu, ring) in self.tracers.iter().rev() {
            self.tracker.add(cpu, Stamp { thread: ANYONE, time: now(), ..Stamp::default() }, &Record::Left);
            if ring.event.disable().is_err() {
                self.tracker.policy.lose_rest(ANYONE);
            }
        }
        self.read_tracers();
    }
}

impl TraceMode for PerCpu {
    fn covers(&self, _: ThreadId) -> bool {
        true
    }

    fn add(&mut self, thread: ThreadId, _: &TracePlan) -> Result<()> {
        self.threads.insert(thread);
        Ok(())
    }

    fn enable(&mut self) -> io::Result<()> {
        self.enabled = true;
        self.guests.drain();
        self.sideband.enable()?;
        self.foreign.begin_run();
        enable_on_cpus(&self.tracers)
    }

    fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.tracers
            .values()
            .map(|ring| ring.event.as_fd())
            .chain(self.sideband.alarms().chain(self.guests.alarms()))
            .collect()
    }

    fn drain(&mut self, code: &mut Code) {
        self.guests.drain();
        self.read_tracers();
        if self.enabled && !self.tracker.policy.may_be_disabled().is_empty() {
            self.stop_tracers();
            if enable_on_cpus(&self.tracers).is_ok() {
                self.tracker.policy.enabled_again(ANYONE, now());
            }
        }
        for (cpu, stamp, record) in self.sideband.take() {
            let (is_own, is_traced) = (stamp.process == self.process, self.tracers.contains_key(&cpu));
            self.foreign.add(stamp, &record, is_traced);
            match record {
                Record::Exec if is_own => self.executed = true,
                Record::Mmap(region) if is_own && !self.executed => code.mapped(region),
                Record::Switch if is_own && !is_traced => self.tracker.policy.strayed(stamp.thread, cpu, stamp.time),
                Record::Lost => {
                    code.mappings_lost();
                    self.tracker.policy.lose(ANYONE, 0..stamp.time, Loss::RecordsLost);
                }
                _ => {}
            }
        }
    }

    fn disable(&mut self, code: &mut Code) {
        let was_enabled = std::mem::take(&mut self.enabled);
        self.stop_tracers();
        if was_enabled && self.sideband.misses_a_cpu() {
            self.cpus_changed = true;
            self.foreign.add(Stamp::default(), &Record::Lost, false);
            self.tracker.policy.lose(ANYONE, 0..now(), Loss::Truncated);
            code.mappings_lost();
        }
        self.sideband.disable();
        self.drain(code);
    }

    fn take(&mut self, own: Arc<AddressSpace>, code: &mut Code, complete: CompleteCode<'_>) -> Vec<Entry> {
        let own = complete(own);
        let mut spaces: BTreeMap<_, _> = self.threads.iter().map(|&thread| (thread, own.clone())).collect();
        // A thread still runs in the kernel after it has reported its exit.
        self.threads.retain(|thread| Path::new(&format!("/proc/{}/task/{thread}", self.process)).exists());
        spaces.insert(ThreadCode::UNKNOWN, complete(self.nothing.clone()));
        let mut foreign_threads = BTreeMap::new();
        for run in self.foreign.end_run(self.process, code) {
            // Nothing was traced while our process was stopped, and this one went on.
            for span in std::iter::once(0..0).chain(run.elsewhere) {
                self.tracker.policy.lose(run.thread, span, Loss::Untraced);
            }
            spaces.insert(run.thread, complete(run.code));
            foreign_threads.insert(run.thread, run.foreign);
        }
        let code = Arc::new(ThreadCode { own, spaces, foreign_threads });
        let (mut chunks, periods) = self.tracker.take(code, &self.tracers);
        for chunk in &mut chunks {
            if chunk.thread == Some(ANYONE) {
                chunk.thread = None;
            }
        }
        vec![Entry::Together(chunks, periods)]
    }

    fn may_have_traced_guest(&self) -> bool {
        self.guests.has_seen_guest()
    }

    fn take_strays(&mut self) -> Vec<(ThreadId, u32)> {
        self.tracker.policy.take_strays()
    }

    fn start_failed(&self) -> bool {
        self.tracker.start_failed()
    }

    fn misses_a_cpu(&self) -> bool {
        self.cpus_changed
    }
}

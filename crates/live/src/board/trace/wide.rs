//! Traces whole CPUs, with an event for each that runs from one stop to the next, whatever the thread.

mod census;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use etmdb_capture::{Entry, ThreadCode};
use etmdb_core::ThreadId;
use etmdb_decode::Loss;
use etmdb_image::AddressSpace;

use self::census::Census;
use super::buffer;
use super::event::{Event, Ring, enable_on_cpus, now};
use super::records::{
    Record, Stamp, {self},
};
use super::request::Request;
use super::roster::Roster;
use super::watchers::Watchers;
use crate::Result;
use crate::code::Code;

/// To the roster, a CPU's whole run is one time slice of this thread. No real one has the number.
const ANYONE: ThreadId = ThreadId(i32::MAX as u32);

pub struct Wide {
    tracers: BTreeMap<u32, Ring>,
    watchers: Watchers,
    pub roster: Roster,
    /// Whether a CPU has come online since the events were opened, so that any thread may run there unseen.
    pub cpus_changed: bool,
    census: Census,
    process: ThreadId,
    /// The process's threads, with those that have exited since the last stop.
    threads: BTreeSet<ThreadId>,
    /// The code of no process.
    nothing: Arc<AddressSpace>,
    enabled: bool,
    /// Whether the process has called exec. What it maps from then on is no part of the run that this traced.
    executed: bool,
}

impl Wide {
    pub fn open(threads: &[ThreadId], request: &mut Request, warnings: &mut Vec<String>) -> Result<Self> {
        let (watchers, tracers) = buffer::fit(request, warnings, |request| {
            let tracer = |cpu| Ok((cpu, Ring::map(Event::on_cpu(request.ring_config(cpu), cpu)?, request.area(cpu))?));
            let watchers = Watchers::open(&request.pmu.online)?;
            Ok((watchers, request.routes.cpus().iter().map(tracer).collect::<std::result::Result<_, _>>()?))
        })?;
        let mut roster = request.roster();
        roster.threads.insert(ANYONE);
        Ok(Self {
            tracers,
            watchers,
            roster,
            cpus_changed: false,
            census: Census::default(),
            process: request.process,
            threads: threads.iter().copied().collect(),
            nothing: AddressSpace::new([]),
            enabled: false,
            executed: false,
        })
    }

    pub fn add(&mut self, thread: ThreadId) {
        self.threads.insert(thread);
    }

    pub fn enable(&mut self) -> io::Result<()> {
        self.enabled = true;
        self.watchers.enable()?;
        self.census.begin_run();
        enable_on_cpus(&self.tracers)
    }

    pub fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.tracers.values().map(|ring| ring.event.as_fd()).chain(self.watchers.alarms()).collect()
    }

    pub fn drain(&mut self, code: &mut Code) {
        self.read_tracers();
        if self.enabled && !self.roster.may_be_disabled().is_empty() {
            self.stop_tracers();
            if enable_on_cpus(&self.tracers).is_ok() {
                self.roster.enabled_again(ANYONE, now());
            }
        }
        for (cpu, stamp, record) in self.watchers.take() {
            let (is_own, is_traced) = (stamp.process == self.process, self.tracers.contains_key(&cpu));
            self.census.add(stamp, &record, is_traced);
            match record {
                Record::Exec if is_own => self.executed = true,
                Record::Mmap(region) if is_own && !self.executed => code.mapped(region),
                Record::Switch if is_own && !is_traced => self.roster.strayed(stamp.thread, cpu, stamp.time),
                Record::Lost => {
                    code.mappings_lost();
                    self.roster.lose(ANYONE, 0..stamp.time, Loss::RecordsLost);
                }
                _ => {}
            }
        }
    }

    pub fn disable(&mut self, code: &mut Code) {
        let was_enabled = std::mem::take(&mut self.enabled);
        self.stop_tracers();
        if was_enabled && self.watchers.miss_a_cpu() {
            self.cpus_changed = true;
            self.census.add(Stamp::default(), &Record::Lost, false);
            self.roster.lose(ANYONE, 0..now(), Loss::Truncated);
            code.mappings_lost();
        }
        self.watchers.disable();
        self.drain(code);
    }

    /// The trace of the run that [`Self::disable`] ended. `complete` turns a process's code into all that was traced.
    pub fn take(
        &mut self,
        own: Arc<AddressSpace>,
        code: &mut Code,
        complete: &mut dyn FnMut(Arc<AddressSpace>) -> Arc<AddressSpace>,
    ) -> Entry {
        let own = complete(own);
        let mut spaces: BTreeMap<_, _> = self.threads.iter().map(|&thread| (thread, own.clone())).collect();
        // A thread still runs in the kernel after it has reported its exit.
        self.threads.retain(|thread| Path::new(&format!("/proc/{}/task/{thread}", self.process)).exists());
        spaces.insert(ThreadCode::UNKNOWN, complete(self.nothing.clone()));
        let mut foreign_threads = BTreeMap::new();
        for visitor in self.census.end_run(self.process, code) {
            // Nothing was traced while our process was stopped, and this one went on.
            for span in std::iter::once(0..0).chain(visitor.elsewhere) {
                self.roster.lose(visitor.thread, span, Loss::Untraced);
            }
            spaces.insert(visitor.thread, complete(visitor.code));
            foreign_threads.insert(visitor.thread, visitor.foreign);
        }
        let code = Arc::new(ThreadCode { own, spaces, foreign_threads });
        let window = |cpu| self.tracers.get(&cpu).map_or(0..0, Ring::aux_window);
        let (mut chunks, periods) = self.roster.take(code, &window, &|cpu, range| self.tracers[&cpu].read_aux(range));
        chunks.iter_mut().for_each(|chunk| chunk.thread = chunk.thread.filter(|&thread| thread != ANYONE));
        Entry::Together(chunks, periods)
    }

    fn read_tracers(&mut self) {
        for (cpu, stamp, record) in records::take_all(&mut self.tracers) {
            self.roster.add(cpu, Stamp { thread: ANYONE, ..stamp }, &record);
            if let Record::ItraceStart { .. } = record {
                // This is all that is heard of a thread that keeps its CPU throughout.
                self.census.add(stamp, &Record::Switch, true);
                // We start and stop the tracers one at a time, so the drivers have no race.
                self.roster.add(cpu, Stamp { thread: ANYONE, ..stamp }, &Record::Arrived);
            }
        }
    }

    /// The first to start stops last, since an ETB knows only where in that one's ring to copy to.
    fn stop_tracers(&mut self) {
        self.read_tracers();
        for (&cpu, ring) in self.tracers.iter().rev() {
            self.roster.add(cpu, Stamp { thread: ANYONE, time: now(), ..Stamp::default() }, &Record::Left);
            if ring.event.disable().is_err() {
                self.roster.lose_rest(ANYONE);
            }
        }
        self.read_tracers();
    }
}

//! Pairs the trace of each run with the code that it ran.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use etmdb_capture::{DontDumpMarks, EVERYWHERE, Entry, UnstableMemory};
use etmdb_core::{Thread, ThreadId};
use etmdb_image::AddressSpace;

use super::drain::Fill;
use super::epochs::Epochs;
use super::guardian::Channel;
use super::memory::ReadMemory;
use super::observer::{Observer, TraceeEvent};
use super::task::thread_name;
use super::trace::{
    AffinityGuard, CoreSightTrace, Pmu, ProcessFacts, TracePlan, end_marker, is_virtual_cpu, wait_for_buffer_release,
};
use crate::code::Code;
use crate::exited_threads::ExitedThreads;
use crate::kernel_log::{KernelLog, ThreadFacts};
use crate::maps::Region;
use crate::{Error, Result, TraceOptions, TraceSetup};

/// Collects the trace of a process as journal entries, and follows its threads and its code meanwhile.
pub struct TraceCollector {
    process: ThreadId,
    guardian: Option<Channel>,
    code: Code,
    /// Whether the process has run, or been written to, since `code` last looked.
    code_is_stale: bool,
    /// Whether the process had a KVM guest at that look.
    has_guest: bool,
    trace: Option<CoreSightTrace>,
    /// What is recorded for past values, if anything is.
    pub epochs: Option<Epochs>,
    /// How many calls and signals each thread had in the last log that has ended.
    counts: BTreeMap<ThreadId, u64>,
    /// The memory that was unstable in the runs before this log.
    unstable: UnstableMemory,
    /// The addresses that the log or a listing of memory has shown to be marked `MADV_DONTDUMP`.
    pub kept_from_cores: DontDumpMarks,
    /// The entries that the debugger has yet to take.
    pub entries: Vec<Entry>,
    pub exited_threads: ExitedThreads,
    /// The thread whose call has ended the program, and its x7.
    pub x7_at_exit: Option<(ThreadId, u64)>,
    warnings: Vec<String>,
}

impl TraceCollector {
    pub fn new(process: ThreadId, guardian: Option<Channel>) -> Self {
        let code = Code::new(process.0);
        Self {
            process,
            guardian,
            code,
            code_is_stale: true,
            has_guest: false,
            trace: None,
            epochs: None,
            counts: BTreeMap::new(),
            unstable: UnstableMemory::default(),
            kept_from_cores: DontDumpMarks::default(),
            entries: Vec::new(),
            exited_threads: ExitedThreads::default(),
            x7_at_exit: None,
            warnings: Vec::new(),
        }
    }

    pub fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        if let Some(trace) = &mut self.trace {
            self.warnings.extend(trace.take_warnings());
        }
        std::mem::take(&mut self.warnings)
    }

    /// Returns the code of the stopped process, of which `live_thread` is any thread.
    pub fn code(&mut self, live_thread: ThreadId, memory: &dyn ReadMemory) -> Arc<AddressSpace> {
        if self.code_is_stale {
            self.code_is_stale = false;
            let regions = self.read_mappings(live_thread);
            self.code.refresh(&regions, &mut |address, buffer| memory.read(address, buffer));
        }
        self.code.now()
    }

    /// Looks at the mappings of the stopped process, and returns those that are executable.
    fn read_mappings(&mut self, live_thread: ThreadId) -> Vec<Region> {
        self.code.read_proc_through(live_thread.0);
        let mut regions = Vec::from_iter(Region::all(live_thread.0));
        self.has_guest = regions.iter().any(is_virtual_cpu);
        regions.retain(|region| region.executable);
        regions
    }

    pub fn memory_written(&mut self) {
        self.code_is_stale = true;
    }

    /// Starts tracing, or moves it to other options. After a failure, a trace under way goes on.
    pub fn start(&mut self, options: &TraceOptions, threads: &[ThreadId]) -> Result<TraceSetup> {
        // A thread can have only one cs_etm event, so the old ones go first. Nothing runs in between.
        let old = self.close();
        let request =
            Pmu::discover().and_then(|pmu| TracePlan::new(pmu, options, &ProcessFacts::of(self.process, threads)));
        let notice = request.as_ref().ok().and_then(|request| request.pinned.as_ref()).map(|cpus| {
            format!("The process is pinned to {} until recording stops. That changes its timing.", cpus.named())
        });
        match request.and_then(|request| {
            CoreSightTrace::open(threads, request, self.new_affinity_guard()).map_err(|(error, _)| error)
        }) {
            Ok(trace) => {
                self.warnings.extend(notice);
                Ok(self.trace.insert(trace).setup())
            }
            Err(error) => {
                if let Some(request) = old {
                    self.reopen(threads, request);
                }
                Err(error)
            }
        }
    }

    pub fn stop(&mut self) {
        self.trace = None;
        self.end_log();
    }

    /// Begins to log the kernel's work for the stopped process.
    pub fn begin_log(&mut self, live_thread: ThreadId, threads: &[ThreadFacts], memory: &dyn ReadMemory) {
        let (code, counts) = (self.code(live_thread, memory), std::mem::take(&mut self.counts));
        let epochs = self.epochs.insert(Epochs::new(KernelLog::of_running(live_thread.0, threads, &code, counts)));
        if threads.len() > 1 {
            epochs.drains.relearn_rate();
        }
    }

    /// Ends the log, if there is one. What it has logged can still be taken with the trace.
    pub fn end_log(&mut self) {
        if let Some(mut epochs) = self.epochs.take() {
            self.entries.extend(epochs.log.take());
            self.counts = epochs.log.state().counts;
            self.unstable.add(epochs.log.unstable_memory());
        }
    }

    /// Returns the memory that may have changed unseen in any run, if there is a log.
    pub fn unstable_memory(&self) -> Option<UnstableMemory> {
        let mut unstable = self.epochs.as_ref()?.log.unstable_memory();
        unstable.add(self.unstable.clone());
        Some(unstable)
    }

    /// Returns how long the process may go on before it must pause, if it ever must. The arguments are those of
    /// [`DrainSchedule::time_left`](super::drain::DrainSchedule::time_left).
    pub fn time_left(&mut self, is_busy: bool, unbroken_run: Option<Duration>) -> Option<Duration> {
        let (trace, epochs) = (self.trace.as_ref()?, self.epochs.as_mut()?);
        let fill = Fill { used: trace.delivered_bytes(), size: trace.buffer_size() };
        Some(if epochs.is_log_full() { Duration::ZERO } else { epochs.drains.time_left(fill, is_busy, unbroken_run) })
    }

    /// Whether the trace lets threads run at the same time.
    pub fn allows_parallelism(&self) -> bool {
        self.trace.as_ref().is_some_and(|trace| !trace.is_on_one_cpu())
    }

    pub fn setup(&self) -> Option<TraceSetup> {
        self.trace.as_ref().map(CoreSightTrace::setup)
    }

    /// Goes over to another way of tracing, if the last run showed the need. The threads must be stopped.
    pub fn adapt(&mut self, threads: &[ThreadId]) {
        if !threads.is_empty()
            && self.trace.as_mut().is_some_and(CoreSightTrace::fall_back_if_needed)
            && let Some(request) = self.close()
        {
            self.reopen(threads, request);
        }
    }

    /// Notes the code as it is, and enables the trace. It is called before any thread moves.
    pub fn begin_run(&mut self, live_thread: ThreadId, memory: &dyn ReadMemory) -> Result<()> {
        if self.trace.is_some() {
            self.code(live_thread, memory);
        }
        self.code_is_stale = true;
        if let Some(trace) = &mut self.trace {
            if self.has_guest {
                trace.note_guest();
            }
            trace.enable()?;
        }
        if let Some(epochs) = &mut self.epochs {
            epochs.drains.begin();
        }
        Ok(())
    }

    /// Returns the descriptors that become readable when it is time to [`Self::drain`].
    pub fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.trace.as_ref().map(CoreSightTrace::alarms).unwrap_or_default()
    }

    pub fn drain(&mut self) {
        if let Some(trace) = &mut self.trace {
            trace.drain(&mut self.code);
        }
    }

    /// Collects the trace of the run that has just stopped.
    pub fn end_run(&mut self, live_thread: ThreadId, memory: &dyn ReadMemory) {
        if self.trace.is_some() {
            let regions = self.read_mappings(live_thread);
            self.collect(&regions, memory);
        }
    }

    fn collect(&mut self, regions: &[Region], memory: &dyn ReadMemory) {
        let Some(trace) = &mut self.trace else { return };
        let ended = Instant::now();
        trace.disable(&mut self.code);
        if self.has_guest {
            trace.note_guest();
        }
        let code = self.code.end_run(regions, &mut |address, buffer| memory.read(address, buffer));
        self.code_is_stale = false;
        let mut traced = trace.take(code, &mut self.code);
        if self.epochs.is_none() && traced.iter().flat_map(Entry::chunks).any(|chunk| !chunk.bytes.is_empty()) {
            // No later log will say what this run has mapped.
            self.unstable.volatile.insert(EVERYWHERE);
        }
        if let Some(epochs) = &mut self.epochs {
            let kept: u64 = traced.iter().flat_map(Entry::chunks).map(|chunk| chunk.bytes.len() as u64).sum();
            epochs.drains.end(kept.max(trace.unfiltered_bytes()), ended);
            traced = epochs.admit(traced);
        }
        self.entries.extend(traced);
    }

    fn new_affinity_guard(&self) -> AffinityGuard {
        AffinityGuard::new(self.guardian.clone())
    }

    /// Ends the trace, and returns the request with which it can be opened again.
    fn close(&mut self) -> Option<TracePlan> {
        self.warnings = self.take_warnings();
        let request = self.trace.take()?.into_request();
        wait_for_buffer_release();
        Some(request)
    }

    fn reopen(&mut self, threads: &[ThreadId], request: TracePlan) {
        match CoreSightTrace::open(threads, request, self.new_affinity_guard()) {
            Ok(trace) => self.trace = Some(trace),
            Err((error, _)) => self.lose_trace(threads, &error),
        }
    }

    /// Goes on with a run in which every thread is stopped for the moment.
    fn carry_on(&mut self, threads: &[ThreadId], memory: &dyn ReadMemory) {
        if let Err(error) = self.begin_run(threads[0], memory) {
            self.lose_trace(threads, &error);
        }
    }

    /// Gives up tracing, ends each thread's history, and tells the user why.
    fn lose_trace(&mut self, threads: &[ThreadId], error: &Error) {
        self.close();
        self.end_log();
        self.entries.extend(threads.iter().map(|&thread| Entry::Trace(end_marker(thread))));
        self.warnings.push(format!("Tracing has stopped: {error}."));
    }

    fn thread_born(&mut self, parent: ThreadId, thread: ThreadId, is_second: bool, memory: &dyn ReadMemory) {
        if self.trace.as_ref().is_some_and(CoreSightTrace::must_reopen_for_threads) {
            self.end_run(parent, memory);
            let Some(request) = self.close() else { return };
            match CoreSightTrace::open(&[parent, thread], request, self.new_affinity_guard()) {
                Ok(trace) => self.trace = Some(trace),
                Err((error, mut request)) => {
                    self.warnings.push(format!("Only the first thread is recorded: {error}."));
                    request.keep_to_one_thread();
                    self.reopen(&[parent], *request);
                    self.leave_out(thread);
                }
            }
            if let Some(epochs) = &mut self.epochs {
                epochs.drains.relearn_rate();
            }
            self.carry_on(&[parent, thread], memory);
            return;
        }
        let Some(trace) = &mut self.trace else { return };
        let is_traced = trace.add(parent, thread);
        if !is_traced {
            // The libraries loaded so far must be known before unseen mappings can put them in doubt.
            if is_second {
                self.end_run(parent, memory);
                self.carry_on(&[parent], memory);
            }
            self.leave_out(thread);
        }
    }

    /// Notes that a new thread is not traced. Nothing can be replayed without it, so the log ends.
    fn leave_out(&mut self, thread: ThreadId) {
        self.end_log();
        self.entries.push(Entry::Trace(end_marker(thread)));
    }

    /// Notes that mappings may be missed if `thread` is not traced. A perf event reports the mappings of its own thread
    /// alone.
    fn thread_runs(&mut self, thread: ThreadId) {
        if self.trace.as_ref().is_some_and(|trace| !trace.covers(thread)) {
            self.code.mappings_lost();
        }
    }

    fn signal_arrives(&mut self, thread: ThreadId) {
        if let Some(trace) = &mut self.trace {
            trace.signal_arrives(thread, &mut self.code);
        }
    }

    fn thread_exiting(&mut self, thread: ThreadId, is_last: bool, memory: &dyn ReadMemory) {
        // Only a thread that has a history is ever named again.
        if self.trace.is_some()
            && let Some(name) = thread_name(thread)
        {
            self.exited_threads.push(Thread { id: thread, name });
        }
        if is_last {
            self.end_run(thread, memory);
            self.code_is_stale = true;
        }
        if let Some(trace) = &mut self.trace {
            trace.remove(thread);
        }
    }

    fn child_born(&mut self, parent: ThreadId, child: ThreadId) {
        if let Some(trace) = &mut self.trace {
            trace.pins.inherit(parent, child);
            trace.pins.release(child);
        }
    }

    fn executed(&mut self, caller: ThreadId, memory: &dyn ReadMemory) {
        if let Some(trace) = &mut self.trace {
            trace.pins.renumber(caller, self.process);
        }
        self.collect(&[], memory);
        self.end_log();
        self.code_is_stale = true;
        // An event does not survive an exec by another thread, nor one that gains privileges.
        if let Some(request) = self.close() {
            self.reopen(&[self.process], request);
        }
        self.carry_on(&[self.process], memory);
    }
}

impl Observer for TraceCollector {
    fn notify(&mut self, event: TraceeEvent, memory: &dyn ReadMemory) {
        match event {
            TraceeEvent::CallEntered { .. } | TraceeEvent::CallReturned(..) | TraceeEvent::HandlerEntered { .. } => {
                if let Some(epochs) = &mut self.epochs {
                    epochs.note(event, &mut self.code, &mut self.kept_from_cores);
                }
            }
            TraceeEvent::ThreadBorn { parent, thread, is_second } => {
                self.thread_born(parent, thread, is_second, memory)
            }
            TraceeEvent::ThreadRuns(thread) => self.thread_runs(thread),
            TraceeEvent::SignalArrives(thread) => self.signal_arrives(thread),
            TraceeEvent::ThreadExiting { thread, is_last, x7 } => {
                self.x7_at_exit = x7.map(|x7| (thread, x7)).or(self.x7_at_exit);
                self.thread_exiting(thread, is_last, memory);
            }
            TraceeEvent::ChildBorn { parent, child } => self.child_born(parent, child),
            TraceeEvent::Executed { caller, .. } => self.executed(caller, memory),
        }
    }
}

//! A live process, with what has to be remembered of it from one stop to the next.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use etmdb_capture::{Entry, ProcessFacts};
use etmdb_core::{Action, Address, Breakpoint, Register, Signal, Stop, StopReason, Thread, ThreadId};
use etmdb_decode::{Chunk, Framing, Loss};
use etmdb_history::Histories;
use etmdb_live::{Error, Process, Result, TraceOptions, TraceSetup, current_state};
use etmdb_replay::Breakpoints;
use etmdb_values::Evidence;

use super::false_hits::{Continue, Verdict};
use super::last_stop::LastStop;
use super::pending_signal::PendingSignal;
use super::planted::{PlantError, Planted};
use super::recording::{take_entries, update_facts};
use super::snapshotter::Snapshotter;

/// A process on a board or in the emulator.
pub struct LiveProcess {
    process: Box<dyn Process>,
    recording: Option<TraceSetup>,
    /// Whether that recording has only some of the code.
    is_filtered: bool,
    /// Whether it has the path alone.
    values_off: bool,
    planted: Planted,
    signal: PendingSignal,
    last_stop: LastStop,
    /// The client's resume under way, if it can be taken past false hits.
    continuing: Option<Continue>,
    /// The entries up to the last stop that the client was not told of, until they are taken.
    passed: Vec<Entry>,
    /// Whether its last stop was inside a vfork, where the child has yet to change their memory.
    is_in_vfork: bool,
    /// The threads at the last stop.
    alive: BTreeSet<ThreadId>,
    /// The names of all the threads that have been seen at a stop.
    names: BTreeMap<ThreadId, String>,
    program: Option<PathBuf>,
    snapshotter: Snapshotter,
    facts: ProcessFacts,
    /// Whether the process has run or been changed since the journal was given the facts.
    are_facts_stale: bool,
    /// How often it has been about to run or to be changed.
    revision: u64,
}

impl LiveProcess {
    pub(super) fn new(process: Box<dyn Process>) -> Self {
        let mut live = Self {
            process,
            recording: None,
            is_filtered: false,
            values_off: false,
            planted: Planted::default(),
            signal: PendingSignal::default(),
            last_stop: LastStop::default(),
            continuing: None,
            passed: Vec::new(),
            is_in_vfork: false,
            alive: BTreeSet::new(),
            names: BTreeMap::new(),
            program: None,
            snapshotter: Snapshotter::default(),
            facts: ProcessFacts::default(),
            are_facts_stale: true,
            revision: 0,
        };
        update_facts(&mut *live.process, &mut live.facts);
        live.note_threads();
        live
    }

    /// Returns the process itself.
    pub fn process(&self) -> &dyn Process {
        &*self.process
    }

    /// Returns the process itself, for the requests that change nothing which is remembered here.
    pub fn process_mut(&mut self) -> &mut dyn Process {
        &mut *self.process
    }

    /// Returns the signal that the process is about to take.
    pub fn signal(&mut self) -> &mut PendingSignal {
        &mut self.signal
    }

    pub fn last_stop(&mut self) -> &mut LastStop {
        &mut self.last_stop
    }

    /// Returns the program that it ran at its last stop.
    pub fn program(&self) -> Option<&Path> {
        self.program.as_deref()
    }

    // Threads.

    /// Remembers which threads there are, and the names of those that may not be there later.
    pub fn note_threads(&mut self) {
        let threads = self.process.threads();
        self.alive = threads.iter().map(|thread| thread.id).collect();
        self.names.extend(threads.into_iter().map(|thread| (thread.id, thread.name)));
        if let Some(program) = self.process.executable() {
            self.program = Some(program);
        }
    }

    /// Whether the thread was there at the last stop.
    pub fn is_alive(&self, thread: ThreadId) -> bool {
        self.alive.contains(&thread)
    }

    /// Returns a thread with the last name that it had.
    pub(super) fn named(&self, id: ThreadId) -> Thread {
        Thread { id, name: self.names.get(&id).cloned().unwrap_or_default() }
    }

    /// Returns the thread that is on the breakpoint where the process stopped, or else one that has not exited.
    pub(super) fn thread_to_select(&self, selected: ThreadId) -> ThreadId {
        self.first_alive(self.last_stop.thread_on_breakpoint(), selected)
    }

    fn first_alive(&self, best: Option<ThreadId>, selected: ThreadId) -> ThreadId {
        let mut choices = best.into_iter().chain([selected]).chain(self.alive.first().copied());
        choices.find(|&thread| self.is_alive(thread)).unwrap_or(selected)
    }

    // Tracing.

    /// Returns the setup of the recording under way.
    pub fn recording(&self) -> Option<&TraceSetup> {
        self.recording.as_ref()
    }

    /// Whether the thread is being recorded.
    pub fn traces(&self, thread: ThreadId) -> bool {
        self.recording.as_ref().is_some_and(|setup| setup.traces(thread))
    }

    /// Starts recording, or moves it to other options.
    pub fn start_recording(&mut self, options: &TraceOptions) -> Result<TraceSetup> {
        let setup = self.process.start_trace(options)?;
        self.recording = Some(setup.clone());
        self.is_filtered = !options.filter.is_empty();
        self.values_off = options.values_off;
        self.are_facts_stale = true;
        Ok(setup)
    }

    /// Stops recording. Returns false if there was no recording.
    pub fn stop_recording(&mut self) -> bool {
        let was_recording = self.forget_recording();
        if was_recording {
            self.process.stop_trace();
            self.restart_snapshots();
        }
        was_recording
    }

    /// Notes that the process is no longer traced, and returns whether it was being recorded.
    pub fn forget_recording(&mut self) -> bool {
        self.recording.take().is_some()
    }

    /// Stops tracing until a client comes, and returns the entry that marks the gap.
    pub(super) fn pause_recording(&mut self) -> Option<Entry> {
        self.recording.as_ref()?;
        self.process.stop_trace();
        Some(Entry::Trace(Chunk {
            bytes: Default::default(),
            framing: Framing::Frames,
            tracers: Default::default(),
            code: Arc::new(self.process.code()),
            thread: None,
            loss: Some(Loss::Paused),
        }))
    }

    // Breakpoints.

    pub fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        self.planted.insert(&mut *self.process, breakpoint)
    }

    /// Removes a breakpoint, if it was planted.
    pub fn remove_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        self.planted.remove(&mut *self.process, breakpoint)
    }

    /// Makes the process's breakpoints those that are `wanted`, and returns what went wrong.
    pub fn plant(&mut self, wanted: &HashSet<Breakpoint>) -> Vec<PlantError> {
        self.planted.update(&mut *self.process, wanted)
    }

    // Running.

    /// Resumes the process. Returns a stop instead if the client must first be reminded of a signal.
    pub fn resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Result<Option<Stop>> {
        if let Some(stop) = self.signal.note_resume(actions, others_continue) {
            return Ok(Some(stop));
        }
        self.process.resume(actions, others_continue)?;
        self.continuing = Continue::new(actions, others_continue);
        Ok(None)
    }

    /// Asks the running process to stop.
    pub fn interrupt(&mut self) -> Result<()> {
        if let Some(continuing) = &mut self.continuing {
            continuing.note_interrupt();
        }
        self.process.interrupt()
    }

    /// Returns the thread that stopped at a breakpoint, with its pc, if the client has been to the past since then and
    /// this resume would just continue that thread. It would then report the same hit again.
    pub fn hit_to_step_off(
        &mut self,
        actions: &[(ThreadId, Action)],
        others_continue: bool,
    ) -> Result<Option<(ThreadId, Address)>> {
        let Some(thread) = self.last_stop.thread_on_breakpoint() else { return Ok(None) };
        let continues =
            others_continue && actions.iter().all(|(id, action)| *id != thread || *action == Action::Continue(None));
        if !continues {
            return Ok(None);
        }
        let has_gone_back = self.last_stop.take_visit_to_past();
        if !has_gone_back {
            return Ok(None);
        }
        Ok(self.pc(thread)?.map(|pc| (thread, pc)))
    }

    /// Waits for the process to stop. Returns the stop, and the journal's entries up to it.
    ///
    /// A hit whose condition in `breakpoints` is false is not a stop, unless the resume has a step.
    pub fn wait(&mut self, timeout: Duration, breakpoints: &Breakpoints) -> Result<Option<(Stop, Vec<Entry>)>> {
        let deadline = Instant::now() + timeout;
        let stop = loop {
            let Some(stop) = self.process.wait(deadline.saturating_duration_since(Instant::now()))? else {
                return Ok(None);
            };
            match self.pass_false_hit(stop, breakpoints)? {
                Some(stop) => break stop,
                None if Instant::now() >= deadline => return Ok(None),
                None => {}
            }
        };
        self.are_facts_stale = true;
        self.signal.note(stop);
        self.last_stop.note_stop(stop);
        self.is_in_vfork = matches!(stop.reason, StopReason::Vforked(_));
        self.collect_entries();
        // Nothing can be replayed across an exec, so the next run starts from a snapshot of its own.
        if stop.reason == StopReason::Executed && self.recording.as_ref().is_some_and(|setup| setup.has_epochs) {
            self.snapshotter.note_edit();
            self.passed.push(Entry::edit());
        }
        self.names.extend(self.process.exited_threads().iter().map(|thread| (thread.id, thread.name.clone())));
        Ok(Some((stop, std::mem::take(&mut self.passed))))
    }

    /// Returns the stop to report, or else sets the process going again and returns `None`.
    fn pass_false_hit(&mut self, stop: Stop, breakpoints: &Breakpoints) -> Result<Option<Stop>> {
        let Some(mut continuing) = self.continuing.take() else { return Ok(Some(stop)) };
        match continuing.judge(&mut *self.process, &mut self.planted, breakpoints, stop)? {
            Verdict::Report(stop) => return Ok(Some(stop)),
            Verdict::StepOver(thread, pc) => {
                self.collect_entries_in_passing();
                continuing.step_over(&mut *self.process, &mut self.planted, thread, pc)?;
            }
            Verdict::Resume => {
                self.collect_entries_in_passing();
                continuing.resume(&mut *self.process)?;
            }
        }
        self.continuing = Some(continuing);
        Ok(None)
    }

    fn collect_entries(&mut self) {
        let entries = take_entries(&mut *self.process, self.recording.as_mut());
        self.snapshotter.note_entries(&entries);
        self.passed.extend(entries);
    }

    fn collect_entries_in_passing(&mut self) {
        if !self.process.traces_through_stops() {
            self.collect_entries();
        }
    }

    /// Returns the entries of a process that is still running, if there are any: those up to its last false hit, and if
    /// the last wait returned at the end of an epoch, the rest of that with its snapshot.
    pub fn take_entries_so_far(&mut self, history_limit: u64) -> Option<Vec<Entry>> {
        let mut entries = std::mem::take(&mut self.passed);
        entries.extend(self.snapshotter.end_epoch(&mut *self.process, history_limit).into_iter().flatten());
        (!entries.is_empty()).then_some(entries)
    }

    /// Changes a register. Returns the entries that tell the history, if that has put a traced thread elsewhere.
    pub fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<Vec<Entry>> {
        let is_pc = register == self.process.architecture().pc();
        let from = if is_pc { self.pc(thread)? } else { None };
        self.process.write_register(thread, register, value)?;
        let to = Address(value as u64);
        if !is_pc || from == Some(to) {
            return Ok(Vec::new());
        }
        let code = self.process.code();
        // A function that the client calls returns to the start of the program.
        let ends_call = from.is_some_and(|from| code.is_program_start(from));
        if let Some(from) = from {
            self.signal.note_jump(thread, from, to, ends_call);
        }
        if ends_call {
            self.last_stop.note_end_of_call(thread, to);
        } else {
            self.last_stop.note_jump(thread, from);
        }
        Ok(if self.traces(thread) { vec![Entry::Moved(thread), Entry::Stop { thread, pc: to, code }] } else { vec![] })
    }

    fn pc(&mut self, thread: ThreadId) -> Result<Option<Address>> {
        Ok(self.process.registers(thread)?.get_u64(self.process.architecture().pc()).map(Address))
    }

    // Forks, execs, and the client's leaving.

    /// Becomes the child that is held. That may have happened even if there is an error, which the ID then shows.
    /// The recording must be forgotten or started again afterwards.
    pub fn follow_child(&mut self, child: u32) -> Result<()> {
        let result = self.process.follow_child(child);
        if self.process.id() == child {
            self.signal = PendingSignal::default();
            self.last_stop = LastStop::default();
            self.is_in_vfork = false;
            self.planted = Planted::default();
            self.names.clear();
            self.are_facts_stale = true;
            self.restart_snapshots();
            self.note_threads();
        }
        result
    }

    /// Notes that an exec has taken the breakpoints with it.
    pub(super) fn note_exec(&mut self) {
        update_facts(&mut *self.process, &mut self.facts);
        self.planted = Planted::default();
    }

    /// Notes that the client has gone. Returns the thread that the next is to find selected: the one that stopped.
    pub fn note_disconnection(&mut self, selected: ThreadId) -> ThreadId {
        self.signal.note_forgotten();
        self.last_stop.take_visit_to_past();
        self.first_alive(self.signal.get().map(|(thread, _)| thread).or(self.last_stop.thread()), selected)
    }

    /// Stops reporting forks, and frees a child that was waiting for the client's choice.
    pub(super) fn ignore_forks(&mut self) -> Result<()> {
        match self.process.report_events(false) {
            Ok(()) | Err(Error::Unsupported) => self.is_in_vfork = false,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Lets the process run with no client, and take all its signals.
    pub(super) fn run_free(&mut self) -> Result<()> {
        self.process.pass_signals(&(1..=64).map(Signal).collect::<Vec<_>>());
        let pending = self.signal.take().map(|(thread, signal)| (thread, Action::Continue(Some(signal))));
        self.process.resume(pending.as_slice(), true)
    }

    // The evidence for past values.

    /// Returns the facts for the journal, if they may have changed since the last call.
    pub fn take_facts(&mut self) -> Option<ProcessFacts> {
        if !std::mem::take(&mut self.are_facts_stale) {
            return None;
        }
        update_facts(&mut *self.process, &mut self.facts);
        Some(self.facts.clone())
    }

    /// Returns the entries for the journal that are due before the client changes a register or memory.
    pub fn before_edit(&mut self, history_limit: u64) -> Vec<Entry> {
        self.are_facts_stale = true;
        self.revision += 1;
        if !self.can_have_values() || !self.snapshotter.note_edit() {
            return Vec::new();
        }
        let snapshot = self.has_values().then(|| self.snapshotter.take_at_stop(&mut *self.process, history_limit));
        snapshot.into_iter().chain([Entry::edit()]).collect()
    }

    /// Returns the entries for the journal that are due before the process runs.
    pub fn before_run(&mut self, histories: &Histories, history_limit: u64) -> Vec<Entry> {
        // The state from which the next instruction runs is the one at the end of the vfork.
        if self.is_in_vfork {
            return Vec::new();
        }
        self.revision += 1;
        if !self.has_values() {
            self.restart_snapshots();
            return Vec::new();
        }
        self.snapshotter.before_run(&mut *self.process, histories, history_limit)
    }

    /// Returns the snapshot that is due before a recording is saved.
    pub fn before_save(&mut self, history_limit: u64) -> Option<Entry> {
        if self.has_values() { self.snapshotter.before_save(&mut *self.process, history_limit) } else { None }
    }

    /// Makes the next snapshot a first one, since the history that the others belonged to is gone.
    pub fn restart_snapshots(&mut self) {
        self.snapshotter = Snapshotter::default();
    }

    /// Returns the memory of the snapshots that the journal does not count.
    pub fn snapshot_bytes(&self) -> u64 {
        self.snapshotter.bytes()
    }

    pub(super) fn revision(&self) -> u64 {
        self.revision
    }

    /// Returns all that is known besides the trace. A process that `has_exited` has no state at the end.
    pub(super) fn evidence(&mut self, histories: &Histories, has_exited: bool) -> Evidence {
        let now = if has_exited { None } else { Some(Arc::new(current_state(&mut *self.process))) };
        let is_hidden = |&thread: &_| !self.traces(thread) || self.is_filtered;
        Evidence {
            has_hidden_threads: self.names.len() > 1 && self.names.keys().any(is_hidden),
            is_process: true,
            ..Evidence::of_journal(histories, now)
        }
    }

    /// Whether the user has asked for the path alone.
    pub fn are_values_off(&self) -> bool {
        self.values_off
    }

    /// Whether snapshots are being taken.
    pub fn has_values(&self) -> bool {
        self.can_have_values() && !self.values_off
    }

    /// Whether any values are worked out, if only from the state at the end.
    fn can_have_values(&self) -> bool {
        self.recording.is_some() && !self.process.architecture().is_aarch32()
    }
}

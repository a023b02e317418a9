//! The live process: running it, and adding to the history at each stop.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use etmdb_capture::Entry;
use etmdb_core::{Action, Address, Breakpoint, Register, Signal, Stop, StopReason, ThreadId};
use etmdb_live::{Process, TraceOptions, TraceSetup};
use gdbstub_target::{ClientKind, Error, Result};

use super::pending::PendingSignal;
use super::replay::{is_breakpoint, site};
use super::{Debugger, Subject, failure, take_entries};

pub struct Live {
    pub(super) process: Box<dyn Process>,
    pub(super) recording: Option<TraceSetup>,
    /// The breakpoints that are really in the process. Those set in the past are planted only when it runs.
    pub(super) planted: HashSet<Breakpoint>,
    pub(super) signal: PendingSignal,
    /// Until GDB puts that thread elsewhere.
    pub(super) last_stop: Option<Stop>,
    /// That stop, the pc from which GDB has made a call, and whether it had gone back, for when the call has returned.
    before_call: Option<(Stop, Address, bool)>,
    /// The threads at the last stop.
    pub(super) alive: BTreeSet<ThreadId>,
    /// Of every thread that has been seen at a stop.
    pub(super) names: BTreeMap<ThreadId, String>,
    pub(super) program: Option<PathBuf>,
    /// Whether it is running while no GDB is connected.
    pub(super) is_unattended: bool,
    /// Whether its last stop was inside a vfork, where the child has yet to change their memory.
    pub(super) is_in_vfork: bool,
}

impl Live {
    pub fn new(process: Box<dyn Process>) -> Self {
        Self {
            process,
            recording: None,
            planted: HashSet::new(),
            signal: PendingSignal::default(),
            last_stop: None,
            before_call: None,
            alive: BTreeSet::new(),
            names: BTreeMap::new(),
            program: None,
            is_unattended: false,
            is_in_vfork: false,
        }
    }

    /// The one whose hit stopped the process, unless GDB has since put it elsewhere.
    pub(super) fn thread_on_breakpoint(&self) -> Option<ThreadId> {
        self.last_stop.filter(|stop| is_breakpoint(stop.reason)).map(|stop| stop.thread)
    }

    pub(super) fn traces(&self, thread: ThreadId) -> bool {
        self.recording.as_ref().is_some_and(|setup| setup.traces(thread))
    }
}

impl Debugger {
    /// Starts recording, or moves it to other options. Returns what to tell the user.
    pub fn start_recording(&mut self, options: &TraceOptions) -> Result<String> {
        let Subject::Live(live) = &mut self.subject else {
            return Err(failure("This is a replay of a file: there is no process to record."));
        };
        let setup = live.process.start_trace(options).map_err(super::refused)?;
        let mut text: String =
            live.process.take_warnings().iter().map(|warning| format!("Warning: {warning}\n")).collect();
        text += &format!("Recording ETM trace into {}, with a buffer of {}kB.\n", setup.sink, setup.buffer_size / 1024);
        live.recording = Some(setup);
        self.settings.trace = options.clone();
        Ok(text)
    }

    pub(super) fn stop_recording(&mut self) -> Result<String> {
        let Subject::Live(live) = &mut self.subject else {
            return Err(failure("This is a replay of a file: there is no recording to stop."));
        };
        live.recording.take().ok_or_else(|| failure("No recording is currently active."))?;
        live.process.stop_trace();
        self.histories.restart();
        self.origins.clear();
        self.forget_analysis();
        Ok("Process record is stopped and all execution logs are deleted.\n".into())
    }

    /// Returns a stop if there is one to report before the process can run.
    pub(super) fn run_process(
        &mut self,
        actions: &[(ThreadId, Action)],
        others_continue: bool,
    ) -> Result<Option<Stop>> {
        if !self.plant_breakpoints() {
            self.writable()?.signal.note_forgotten();
            return Ok(Some(Stop { thread: self.current, reason: StopReason::Signal(Signal(0)) }));
        }
        let (client, mut actions) = (self.client.kind, actions.to_vec());
        let live = self.writable()?;
        if client == ClientKind::Lldb {
            live.signal.deliver_crash(&mut actions, others_continue);
        }
        if let Some(stop) = live.signal.note_resume(&actions, others_continue) {
            return Ok(Some(stop));
        }
        live.process.resume(&actions, others_continue).map(|()| None).map_err(super::refused)
    }

    /// After a visit to the past, GDB steps only the selected thread off a breakpoint. If another would report its hit
    /// again, this starts the step, and returns true. The resume must then follow.
    pub(super) fn step_off_last_hit(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Result<bool> {
        let Subject::Live(live) = &mut self.subject else { return Ok(false) };
        let Some(thread) = live.thread_on_breakpoint() else { return Ok(false) };
        let is_moved =
            others_continue && actions.iter().all(|(id, action)| *id != thread || *action == Action::Continue(None));
        if !is_moved || !std::mem::take(&mut self.client.has_gone_back) {
            return Ok(false);
        }
        let pc = live.process.registers(thread).map_err(super::refused)?.get_u64(live.process.architecture().pc());
        let here: Vec<_> =
            self.client.breakpoints.extract_if(|breakpoint| pc.is_some() && site(breakpoint) == pc).collect();
        if here.is_empty() {
            return Ok(false);
        }
        self.plant_breakpoints();
        self.client.breakpoints.extend(here);
        self.writable()?.process.resume(&[(thread, Action::Step(None))], false).map(|()| true).map_err(super::refused)
    }

    /// Waits for all of the trace to be decoded too.
    pub(super) fn wait_for_process(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let Some(stop) = self.take_stop(timeout)? else { return Ok(None) };
        self.finish_decoding();
        Ok(Some(self.arrive(stop)))
    }

    /// Starts to decode the trace up to the stop. [`Self::arrive`] must follow.
    pub(super) fn take_stop(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let live = self.writable()?;
        let stop = live.process.wait(timeout).map_err(super::refused)?;
        if let Some(stop) = stop {
            live.signal.note(stop);
            live.last_stop = Some(stop);
            live.is_in_vfork = matches!(stop.reason, StopReason::Vforked(_));
            self.collect_trace();
        }
        Ok(stop)
    }

    /// Returns the stop to report. Only the end of a program needs its history for that.
    pub(super) fn arrive(&mut self, stop: Stop) -> Stop {
        if let StopReason::Exited(_) | StopReason::Killed(_) = stop.reason {
            return self.outlive(stop);
        }
        self.note_threads();
        if stop.reason == StopReason::Executed { self.executed(stop) } else { stop }
    }

    fn collect_trace(&mut self) {
        let Subject::Live(live) = &mut self.subject else { return };
        (self.frames, self.is_untrimmed) = (None, true);
        let entries = take_entries(&mut *live.process, live.recording.as_mut());
        live.names.extend(live.process.departed_threads().iter().map(|thread| (thread.id, thread.name.clone())));
        // A history that starts again numbers its frames afresh.
        if entries.iter().any(Entry::restarts) {
            self.threads.clear();
            self.lose_bookmarks();
        }
        let bytes = entries.iter().flat_map(Entry::chunks).map(|chunk| chunk.bytes.len() as u64).sum();
        self.histories.extend(bytes, |histories| {
            for entry in entries {
                let foreign_threads: BTreeSet<_> = entry.foreign_threads().map(|(thread, _)| thread).collect();
                histories.apply(entry);
                // GDB debugs one process. The journal keeps the others for `record save`.
                histories.retain(|thread| !foreign_threads.contains(&thread));
            }
        });
    }

    /// Whether the history has reached the last stop.
    pub(super) fn is_decoded_within(&mut self, patience: Duration) -> bool {
        let is_ready = self.histories.is_ready_within(patience);
        if is_ready && std::mem::take(&mut self.is_untrimmed) {
            self.trim_history();
        }
        is_ready
    }

    pub(super) fn finish_decoding(&mut self) {
        self.histories.wait();
        self.is_decoded_within(Duration::ZERO);
    }

    /// The history must know the process as it was before an edit, and GDB waits only two seconds for the answer to one.
    pub(super) fn begin_edit(&mut self) -> Result<()> {
        if !self.is_decoded_within(Duration::from_millis(1500)) {
            return Err(failure("The trace is still being decoded. `info record` waits for that."));
        }
        self.note_edit();
        Ok(())
    }

    pub fn set_history_size(&mut self, bytes: Option<u64>) {
        self.settings.history_size = bytes;
    }

    /// How many bytes the live history may take.
    pub(super) fn history_limit(&self) -> u64 {
        let setup = if let Subject::Live(live) = &self.subject { live.recording.as_ref() } else { None };
        etmdb_history::limit(self.settings.history_size, setup.map_or(0, |setup| setup.buffer_size))
    }

    fn trim_history(&mut self) {
        let limit = self.history_limit().saturating_sub(self.landmarks.bytes());
        if self.histories.end_run(limit) {
            log::info!("dropped the oldest history, to keep {} bytes", self.histories.bytes());
            for (&thread, state) in &mut self.threads {
                state.anchors.retain(|id| self.histories.get(thread).is_some_and(|history| history.has_frame(id)));
            }
        }
    }

    pub(super) fn set_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()> {
        // This is the last chance to see the stack as the program left it.
        self.anchor(thread);
        let Subject::Live(live) = &mut self.subject else { return Err(Error::Unsupported) };
        let pc = live.process.architecture().pc();
        let from = if register == pc {
            live.process.registers(thread).map_err(super::refused)?.get_u64(pc).map(Address)
        } else {
            None
        };
        live.process.write_register(thread, register, value).map_err(super::refused)?;
        let to = Address(value as u64);
        if register != pc || from == Some(to) {
            return Ok(());
        }
        let code = live.process.code();
        let ends_call = from.is_some_and(|from| code.is_program_start(from));
        from.inspect(|&from| live.signal.note_jump(thread, from, to, ends_call));
        if !ends_call {
            live.before_call = live.last_stop.zip(from).map(|(stop, pc)| (stop, pc, self.client.has_gone_back));
            live.last_stop.take_if(|stop| stop.thread == thread);
        } else if let Some((stop, _, has_gone_back)) =
            live.before_call.take().filter(|&(stop, pc, _)| (stop.thread, pc) == (thread, to))
        {
            (live.last_stop, self.client.has_gone_back) = (Some(stop), has_gone_back);
        }
        if live.traces(thread) {
            self.histories.apply(Entry::Moved(thread));
            self.histories.apply(Entry::Stop { thread, pc: to, code });
        }
        Ok(())
    }

    /// Makes the process's breakpoints those that GDB wants now. Returns false if one is refused, and says why.
    pub(super) fn plant_breakpoints(&mut self) -> bool {
        let Subject::Live(Live { process, planted, .. }) = &mut self.subject else { return true };
        let (wanted, mut lines) = (&self.client.breakpoints, Vec::new());
        for stale in planted.extract_if(|breakpoint| !wanted.contains(breakpoint)) {
            if let Err(error) = process.remove_breakpoint(stale) {
                lines.push(format!("Warning: cannot remove a breakpoint: {error}."));
            }
        }
        for new in wanted - planted {
            match process.insert_breakpoint(new) {
                Ok(()) => drop(planted.insert(new)),
                Err(error) => lines.push(format!("Cannot insert a breakpoint: {error}.")),
            }
        }
        let is_complete = planted == wanted;
        lines.iter().for_each(|line| self.say(line));
        is_complete
    }
}

//! The beginnings and ends of a live process, and of GDB's interest in it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use etmdb_capture::Entry;
use etmdb_core::{Action, Signal, Stop, StopReason, Thread, ThreadId};
use etmdb_decode::{Chunk, Framing, Loss, default_jobs};
use etmdb_frames::Layouts;
use etmdb_history::{Attribution, Histories};
use etmdb_live::{Process, TraceOptions};
use gdbstub_target::{Error, Result};

use super::{Client, Debugger, Live, Recorded, Subject, failure};
use crate::report::SignalName;

pub enum Start<'a> {
    Run(&'a [OsString]),
    Attach(u32),
}

type StartProcess = dyn Fn(Start<'_>) -> anyhow::Result<Box<dyn Process>>;

/// How to get a process, at first and whenever GDB asks for another.
pub struct Launcher {
    pub start: Box<StartProcess>,
    /// Tells the server's user why GDB's `run` or `attach` has failed, since GDB 13 does not.
    pub report: fn(&str),
    /// Whether to record from the start.
    pub records: bool,
    /// The program and arguments that were run last.
    pub command: Vec<OsString>,
}

impl Debugger {
    /// Also returns what to tell the user.
    pub fn launch(launcher: Launcher, start: Start<'_>, options: TraceOptions) -> anyhow::Result<(Self, String)> {
        let (mut debugger, text) = Self::start_process(&launcher, start, options)?;
        debugger.launcher = Some(launcher);
        Ok((debugger, text))
    }

    fn start_process(launcher: &Launcher, start: Start<'_>, options: TraceOptions) -> anyhow::Result<(Self, String)> {
        let process = (launcher.start)(start)?;
        let main_thread = ThreadId(process.id());
        let histories = Histories::new(Attribution::ByContext).with_jobs(default_jobs());
        let mut debugger = Self::new(Subject::Live(Live::new(process)), histories, main_thread, options.clone());
        debugger.note_threads();
        debugger.signature_masks(main_thread);
        let started = if launcher.records { debugger.start_recording(&options) } else { Ok(String::new()) };
        let text = started
            .map_err(|error| anyhow::anyhow!("cannot record: {error}\nTo debug without history, add --no-record."))?;
        Ok((debugger, text))
    }

    /// What GDB leaves out is as it was the last time.
    pub(super) fn rerun(&mut self, program: Option<&Path>, args: &[OsString]) -> Result<()> {
        let last = &self.launcher.as_ref().ok_or(Error::Unsupported)?.command;
        let command = match program {
            Some(program) => [&[program.into()], args].concat(),
            None if args.is_empty() => last.clone(),
            None => last.iter().take(1).chain(args).cloned().collect(),
        };
        self.relaunch(Start::Run(&command))?;
        self.launcher.iter_mut().for_each(|launcher| launcher.command.clone_from(&command));
        Ok(())
    }

    /// Replaces a process that is gone, for `run` and `attach` under `target extended-remote`.
    pub(super) fn relaunch(&mut self, start: Start<'_>) -> Result<()> {
        let launcher = self.launcher.as_ref().ok_or(Error::Unsupported)?;
        if !self.is_gone {
            return Err(failure("Kill or detach from the present process first."));
        }
        let started = Self::start_process(launcher, start, self.settings.trace.clone());
        let (mut new, text) = started.map_err(|error| format!("{error:#}")).map_err(|reason| {
            (launcher.report)(&reason);
            failure(reason.lines().next().unwrap_or_default())
        })?;
        std::mem::swap(&mut new.settings, &mut self.settings);
        (new.launcher, new.client.has_script, new.console) = (self.launcher.take(), self.client.has_script, text);
        new.client.has_terminal = self.client.has_terminal;
        new.client.kind = self.client.kind;
        new.client.finish = std::mem::take(&mut self.client.finish);
        *self = new;
        Ok(())
    }

    /// Remembers which threads there are, and the names of those that may not be there later.
    pub(super) fn note_threads(&mut self) {
        if let Subject::Live(live) = &mut self.subject {
            let threads = live.process.threads();
            live.alive = threads.iter().map(|thread| thread.id).collect();
            live.names.extend(threads.into_iter().map(|thread| (thread.id, thread.name)));
            live.program = live.process.executable().or(live.program.take());
        }
    }

    pub(super) fn relay_warnings(&mut self) {
        let Subject::Live(live) = &mut self.subject else { return };
        for warning in live.process.take_warnings() {
            self.say(format_args!("Warning: {warning}"));
        }
    }

    /// Turns the end of a recorded process into the end of its history, so that GDB can still go back.
    pub(super) fn outlive(&mut self, end: Stop) -> Stop {
        // These may say why it ended, and cannot be had afterwards.
        self.relay_warnings();
        let ran: BTreeMap<_, _> = self.histories.iter().filter(|(_, history)| history.instructions() > 0).collect();
        let last =
            ran.iter().max_by_key(|&(&thread, history)| (history.time_at(history.end()), thread == self.current));
        let (Subject::Live(live), Some((&thread, history))) = (&mut self.subject, last) else {
            self.is_gone = true;
            return end;
        };
        let threads = ran.keys().map(|&id| Thread { id, name: live.names.get(&id).cloned().unwrap_or_default() });
        let remains = Recorded::remains(live, threads.collect(), history);
        if let Subject::Live(live) = std::mem::replace(&mut self.subject, Subject::File(Box::new(remains))) {
            self.ended = Some((live, end));
        }
        // The words are GDB's own, which it will use when it is told.
        let how = match end.reason {
            StopReason::Exited(0) => "exited normally".into(),
            StopReason::Exited(status) => format!("exited with code 0{status:o}"),
            StopReason::Killed(signal) => format!("terminated with signal {}", SignalName(signal)),
            _ => "ended".into(),
        };
        self.say(format_args!("The process {how}. You can still go back in its history, or continue to let it go."));
        self.end_of_history(thread, StopReason::HistoryEnd, self.client.holds_other_threads)
    }

    /// The exit that [`Self::outlive`] held back, once every thread is at its end.
    pub(super) fn take_exit(&mut self) -> Option<Stop> {
        let (_, end) = self.ended.as_ref().filter(|_| self.positions.is_empty() && !self.client.hold_next_step)?;
        self.is_gone = true;
        Some(*end)
    }

    pub(super) fn let_go(&mut self, kill: bool) -> Result<()> {
        match (std::mem::replace(&mut self.is_gone, true), &mut self.subject) {
            (false, Subject::Live(live)) if kill => live.process.kill().map_err(super::refused),
            (false, Subject::Live(live)) => live.process.detach().map_err(super::refused),
            _ => Ok(()),
        }
    }

    /// Forgets what belonged to a GDB that has gone. The history stays, and a process that we attached to runs on.
    pub fn disconnected(&mut self) -> Result<()> {
        self.client = Client::default();
        self.layouts = Layouts::default();
        self.positions.clear();
        self.frames = None;
        self.plant_breakpoints();
        let Subject::Live(live) = &mut self.subject else { return Ok(()) };
        live.signal.note_forgotten();
        // The next connection finds the process as it stopped, wherever in the past this one has been.
        let stopped = live.signal.get().map(|(thread, _)| thread).or(live.last_stop.map(|stop| stop.thread));
        let mut threads = stopped.into_iter().chain([self.current]).chain(live.alive.first().copied());
        self.current = threads.find(|thread| live.alive.contains(thread)).unwrap_or(self.current);
        self.lead = None;
        if self.is_gone {
            return Ok(());
        }
        // A child that was waiting for GDB's choice goes free.
        match live.process.report_events(false).map_err(super::refused) {
            Ok(()) | Err(Error::Unsupported) => live.is_in_vfork = false,
            Err(error) => return Err(error),
        }
        if !live.process.is_attached() {
            return Ok(());
        }
        // Tracing may have pinned it, and would go on costing it time for as long as nobody comes.
        if live.recording.is_some() {
            live.process.stop_trace();
            self.histories.apply(Entry::Trace(Chunk {
                bytes: Default::default(),
                framing: Framing::Frames,
                tracers: Default::default(),
                code: Arc::new(live.process.code()),
                thread: None,
                loss: Some(Loss::Paused),
            }));
        }
        live.process.pass_signals(&(1..=64).map(Signal).collect::<Vec<_>>());
        let pending = live.signal.take().map(|(thread, signal)| (thread, Action::Continue(Some(signal))));
        live.process.resume(pending.as_slice(), true).map_err(super::refused)?;
        live.is_unattended = true;
        Ok(())
    }

    /// Keeps a process going while no GDB is connected. Returns false once there is nothing left to serve.
    pub fn attend(&mut self) -> Result<bool> {
        while matches!(&self.subject, Subject::Live(live) if live.is_unattended) && !self.is_gone {
            let Some(stop) = self.wait_for_process(Duration::ZERO)? else { break };
            if let (Subject::Live(live), false) = (&mut self.subject, self.is_gone) {
                let signal =
                    if let StopReason::Signal(signal @ Signal(1..)) = stop.reason { Some(signal) } else { None };
                live.signal.take();
                live.process.resume(&[(stop.thread, Action::Continue(signal))], true).map_err(super::refused)?;
            }
        }
        Ok(!self.is_gone)
    }

    /// Stops a process that ran on by itself, and records it again. Returns what to tell the user.
    pub fn connected(&mut self) -> Result<String> {
        let Subject::Live(live) = &mut self.subject else { return Ok(std::mem::take(&mut self.console)) };
        if !std::mem::take(&mut live.is_unattended) {
            return Ok(String::new());
        }
        live.process.pass_signals(&[]);
        live.process.interrupt().map_err(super::refused)?;
        let stop = loop {
            if let Some(stop) = self.wait_for_process(Duration::from_secs(1))? {
                break stop;
            }
        };
        self.current = stop.thread;
        let Subject::Live(live) = &mut self.subject else { return Ok(std::mem::take(&mut self.console)) };
        if live.recording.take().is_some() {
            self.start_recording(&self.settings.trace.clone())
        } else {
            Ok(String::new())
        }
    }
}

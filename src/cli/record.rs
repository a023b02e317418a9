//! `etmdb record`: keeps a process's newest history with no debugger, and saves it when something happens.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow};
use etmdb_capture::{Destination, Entry, Journal, SaveError};
use etmdb_core::progress::Progress;
use etmdb_core::{Action, Signal, Stop, StopReason};
use etmdb_live::{Process, TraceSetup};
use nix::sys::signal::{SIGINT, kill};
use nix::unistd::Pid;
use signal_hook::consts::SIGUSR2;

use super::arguments::Record;
use super::messages::tell;
use super::{process, server};
use crate::inferior::{Snapshotter, history_limit, recording_of, take_entries, update_facts};
use crate::report::{Plain, SignalName};

/// How soon a signal to us is noticed.
const POLL: Duration = Duration::from_millis(50);

/// A process that is being recorded, and its newest history.
struct Recorder<'a> {
    options: &'a Record,
    process: Box<dyn Process>,
    destination: Destination,
    /// The recording under way, until a crash is saved: what its handlers do next must not replace it.
    setup: Option<TraceSetup>,
    journal: Journal,
    snapshotter: Snapshotter,
    /// Whether the last attempt to save failed.
    failed: bool,
}

/// Runs `etmdb record`. Returns the program's exit code, unless its recording could not be saved.
pub fn record(options: &Record) -> anyhow::Result<ExitCode> {
    // All this comes before the process is touched, so that nothing can leave it stopped.
    let destination = Destination::new(&options.output)?;
    let (quit, snapshot) = (server::quit_flag()?, Arc::new(AtomicBool::new(false)));
    signal_hook::flag::register(SIGUSR2, snapshot.clone())?;
    let mut process = match options.pid {
        Some(pid) => process::attach(pid)?,
        None => process::launch(&options.command, &options.machine, false)?,
    };
    let setup = process.start_trace(&options.tracing.options()).map_err(|error| anyhow!("cannot record: {error}"))?;
    // A stop for SIGINT is how our own interrupt shows, so a real one has to be looked at too.
    let passed = (1..=64).map(Signal).filter(|signal| *signal != Signal::INT && !options.on_signal.contains(signal));
    process.pass_signals(&passed.collect::<Vec<_>>());
    tell(format_args!(
        "Recording process {} into {}, with a buffer of {}kB. To save and go on: kill -USR2 {}",
        process.id(),
        setup.sink,
        setup.buffer_size / 1024,
        std::process::id()
    ));
    if let Some(cost) = &setup.cost {
        tell(cost);
    }
    let mut journal = Journal::default();
    update_facts(&mut *process, &mut journal.facts);
    let mut recorder = Recorder {
        options,
        process,
        destination,
        setup: Some(setup),
        journal,
        snapshotter: Snapshotter::default(),
        failed: false,
    };
    let code = recorder.run(&quit, &snapshot).context("lost control of the process")?;
    Ok(if recorder.failed { ExitCode::FAILURE } else { code.into() })
}

/// Whether the process is gone.
fn is_end(stop: Stop) -> bool {
    matches!(stop.reason, StopReason::Exited(_) | StopReason::Killed(_))
}

impl Recorder<'_> {
    /// Keeps the process going until it ends or we are to quit. Returns the exit code.
    fn run(&mut self, quit: &AtomicBool, snapshot: &AtomicBool) -> anyhow::Result<u8> {
        let is_asked = || quit.load(Ordering::Relaxed) || snapshot.load(Ordering::Relaxed);
        let mut delivery = None;
        self.take_snapshot();
        loop {
            self.process.resume(delivery.take().as_slice(), true)?;
            let mut interrupted = false;
            let stop = loop {
                self.relay_warnings();
                if is_asked() && !interrupted {
                    interrupted = true;
                    self.process.interrupt()?;
                }
                if let Some(stop) = self.process.wait(POLL)? {
                    break stop;
                }
                let limit = self.history_limit();
                if let Some(entries) = self.snapshotter.end_epoch(&mut *self.process, limit) {
                    self.add(entries);
                }
            };
            let entries = take_entries(&mut *self.process, self.setup.as_mut());
            self.snapshotter.note_entries(&entries);
            self.add(entries);
            if stop.reason == StopReason::Executed {
                self.add(vec![Entry::edit()]);
                self.take_snapshot();
            } else if self.snapshotter.is_epoch_full(self.history_limit()) && !is_end(stop) {
                self.take_snapshot();
            }
            self.relay_warnings();

            match stop.reason {
                StopReason::Exited(status) => {
                    self.save(stop, &format!("The process exited with status {status}"));
                    return Ok(status);
                }
                StopReason::Killed(signal) => {
                    self.save(stop, &format!("The process was killed by {}", SignalName(signal)));
                    return Ok(128 + signal.0 as u8);
                }
                StopReason::Signal(signal) if self.is_real(stop, signal, interrupted) => {
                    if self.options.on_signal.contains(&signal) {
                        self.save(stop, &format!("Thread {} received {}", stop.thread, SignalName(signal)));
                        self.process.stop_trace();
                        self.setup = None;
                        self.journal = Journal::default();
                        self.snapshotter = Snapshotter::default();
                    }
                    delivery = Some((stop.thread, Action::Continue(Some(signal))));
                    // A fatal signal must not be lost with the detach. Any other request can be met now, before the
                    // SIGINT that a terminal sends to us both has ended the program.
                    if signal != Signal::INT {
                        continue;
                    }
                }
                _ => {}
            }
            let paused = Stop { reason: StopReason::Stepped, ..stop };
            if quit.load(Ordering::Relaxed) {
                self.save(paused, "Letting the process go");
                self.process.detach()?;
                // A detach keeps SIGINT from the process, and this one was really meant for it.
                if delivery.is_some() {
                    let _ = kill(Pid::from_raw(self.process.id() as i32), SIGINT);
                }
                return Ok(0);
            } else if snapshot.swap(false, Ordering::Relaxed) {
                self.save(paused, "Asked to save");
            }
        }
    }

    fn relay_warnings(&mut self) {
        for warning in self.process.take_warnings() {
            tell(Plain(warning));
        }
    }

    /// Adds the last run to the journal, and drops the oldest runs or epochs if it has grown too large.
    fn add(&mut self, entries: Vec<Entry>) {
        let count = entries.len();
        for entry in entries {
            self.journal.push(entry);
        }
        let limit = self.history_limit().saturating_sub(self.snapshotter.bytes());
        self.journal.trim(limit, self.journal.entries.len().saturating_sub(count));
    }

    /// Begins an epoch at this stop, if there are epochs.
    fn take_snapshot(&mut self) {
        if self.setup.as_ref().is_some_and(|setup| setup.has_epochs) {
            let limit = self.history_limit();
            let snapshot = self.snapshotter.take_at_stop(&mut *self.process, limit);
            self.add(vec![snapshot]);
        }
    }

    fn history_limit(&self) -> u64 {
        history_limit(self.options.tracing.history_size, self.setup.as_ref())
    }

    /// Whether the process was sent the signal, rather than stopped by us.
    fn is_real(&mut self, stop: Stop, signal: Signal, interrupted: bool) -> bool {
        let mut was_sent =
            || self.process.signal_info(stop.thread).is_ok_and(|i| i.starts_with(&signal.0.to_le_bytes()));
        signal.0 != 0 && (signal != Signal::INT || !interrupted || was_sent())
    }

    /// Saves the recording, and tells the user on what `occasion`.
    fn save(&mut self, stop: Stop, occasion: &str) {
        let limit = self.history_limit();
        if !is_end(stop)
            && let Some(snapshot) = self.snapshotter.before_save(&mut *self.process, limit)
        {
            self.add(vec![snapshot]);
        }
        let path = Plain(self.destination.path.display());
        let Some(setup) = &self.setup else {
            return tell(format_args!("{occasion}. Recording stopped at the earlier signal."));
        };
        let mut attempt = |with_core| {
            let recording = recording_of(&mut *self.process, setup, &self.journal, stop, with_core);
            let mut progress = Progress::new("Saving", None);
            let mut read = |address, buffer: &mut [u8]| self.process.read_memory(address, buffer);
            let mut watcher = |bytes| {
                progress.advance(bytes as u64);
                Ok(())
            };
            let shortfall = recording.save(&self.destination, &mut read, &mut watcher)?;
            Ok::<_, SaveError>((recording.core.is_some(), shortfall))
        };
        let mut result = attempt(!self.options.no_core);
        // The history alone is better than nothing, but not than an earlier file.
        if let Err(error) = &result
            && !self.options.no_core
            && !self.destination.path.exists()
        {
            tell(format_args!("{} Trying without the core.", Plain(error)));
            result = attempt(false);
        }
        self.failed = result.is_err();
        match result {
            Ok((has_core, shortfall)) => {
                let core = if has_core { " and a core" } else { "" };
                tell(format_args!("{occasion}. Saved the history{core} to {path}"));
                if let Some(shortfall) = shortfall {
                    tell(shortfall);
                }
            }
            Err(error) => tell(format_args!("{occasion}, but {}", Plain(error))),
        }
    }
}

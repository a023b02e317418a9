//! Starts, stops and saves the recording of a live process.

use etmdb_capture::Recording;
use etmdb_core::{Stop, StopReason, ThreadId};
use etmdb_live::{TraceOptions, TraceSetup};
use etmdb_replay::Replayer;
use gdbstub_target::Result;

use crate::gdb::error::{failure, refused};
use crate::gdb::settings::Settings;
use crate::inferior::{Inferior, LiveProcess, history_limit, recording_of};

/// Controls recording. The options that are remembered are the last that worked, and history ends with its recording.
pub struct Recorder<'a> {
    inferior: &'a mut Inferior,
    replayer: &'a mut Replayer,
    settings: &'a mut Settings,
}

impl<'a> Recorder<'a> {
    pub(super) fn new(inferior: &'a mut Inferior, replayer: &'a mut Replayer, settings: &'a mut Settings) -> Self {
        Self { inferior, replayer, settings }
    }

    /// Starts recording, or moves it to other options. Returns what to tell the user.
    pub fn start(&mut self, options: TraceOptions) -> Result<String> {
        let Some(live) = self.inferior.live_mut() else {
            return Err(failure("This is a replay of a file: there is no process to record."));
        };
        // As at an edit, the epoch must end here, since nothing can be replayed beyond the end of the log.
        if options.values_off && live.has_values() {
            let limit = history_limit(self.settings.history_size, live.recording());
            self.replayer.add_evidence(live.before_edit(limit), limit);
        }
        let setup = live.start_recording(&options).map_err(refused)?;
        let warnings = live.process_mut().take_warnings();
        let mut text: String = warnings.iter().map(|warning| format!("Warning: {warning}\n")).collect();
        text += &format!("Recording ETM trace into {}, with a buffer of {}kB.\n", setup.sink, setup.buffer_size / 1024);
        text.extend(setup.cost.map(|cost| cost + "\n"));
        self.settings.trace = options;
        Ok(text)
    }

    /// Starts again a recording that a fork or a pause has ended, if there was one. Returns what to tell the user.
    pub fn restart(&mut self) -> Result<String> {
        let was_recording = self.inferior.live_mut().is_some_and(LiveProcess::forget_recording);
        if was_recording { self.start(self.settings.trace.clone()) } else { Ok(String::new()) }
    }

    /// Stops recording, and deletes the history.
    pub fn stop(&mut self) -> Result<()> {
        let Some(live) = self.inferior.live_mut() else {
            return Err(failure("This is a replay of a file: there is no recording to stop."));
        };
        if !live.stop_recording() {
            return Err(failure("No recording is currently active."));
        }
        self.replayer.delete_history();
        Ok(())
    }

    /// Returns the setup and the last stop of a recording that is saved now, or why none can be. The stop is in
    /// `thread`, unless the process has ended or another thread has a signal.
    pub fn state_to_save(&mut self, thread: ThreadId) -> Result<(TraceSetup, Stop)> {
        let (live, end) = live_or_exited(self.inferior)?;
        let setup = live.recording().cloned().ok_or_else(|| failure("No recording is currently active."))?;
        let stop = end.unwrap_or(match live.signal().get() {
            Some((thread, signal)) => Stop { thread, reason: StopReason::Signal(signal) },
            None => Stop { thread, reason: StopReason::Stepped },
        });
        Ok((setup, stop))
    }

    /// Waits for the last run to be decoded, and returns the recording.
    pub fn recording(&mut self, setup: &TraceSetup, stop: Stop) -> Result<Recording> {
        let (live, end) = live_or_exited(self.inferior)?;
        if end.is_none() {
            let limit = history_limit(self.settings.history_size, Some(setup));
            self.replayer.add_evidence(Vec::from_iter(live.before_save(limit)), limit);
        }
        Ok(recording_of(live.process_mut(), setup, self.replayer.wait().journal(), stop, true))
    }
}

/// Returns a process that is or was live, with its end if it has exited.
fn live_or_exited(inferior: &mut Inferior) -> Result<(&mut LiveProcess, Option<Stop>)> {
    let found = if inferior.exited().is_some() {
        inferior.exited().map(|(live, end)| (live, Some(end)))
    } else {
        inferior.live_mut().map(|live| (live, None))
    };
    found.ok_or_else(|| failure("This is a replay of a file: there is no live recording to save."))
}

//! One process with its history, for as long as the server has it. It keeps the two in step.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use etmdb_core::{Breakpoint, Register, Stop, Thread, ThreadId};
use etmdb_decode::default_jobs;
use etmdb_history::{Attribution, Histories, Position};
use etmdb_image::AddressSpace;
use etmdb_live::{Process, TraceOptions};
use etmdb_replay::Replayer;
use gdbstub_target::{Error, Result};

use super::console::Console;
use super::error::{failure, refused};
use super::modules::{LinkMapEntries, is_same, overlaps};
use super::settings::Settings;
use super::unwinder::{FrameBuilder, GdbView};
use crate::inferior::{Inferior, LiveProcess, PlantError, RecordedProcess};

/// What outlasts a connection of GDB.
pub struct Session {
    pub inferior: Inferior,
    pub replayer: Replayer,
    /// What is made up for the unwinder of the GDB that is connected. It is part of every view.
    pub frame_builder: FrameBuilder,
    pub settings: Settings,
    pub link_map_entries: LinkMapEntries,
    pub console: Console,
}

/// Returns the empty histories of a live process.
pub fn live_histories() -> Histories {
    Histories::new(Attribution::ByContext).with_jobs(default_jobs())
}

impl Session {
    /// Takes a process that is stopped, and is not yet recorded.
    pub fn of_process(process: Box<dyn Process>, settings: Settings) -> Self {
        let replayer = Replayer::new(live_histories(), ThreadId(process.id()));
        Self::new(Inferior::of_process(process), replayer, settings)
    }

    /// Takes one process of an input, with `current` selected.
    pub fn of_file(mut recorded: RecordedProcess, histories: Histories, current: ThreadId) -> Self {
        let mut replayer = Replayer::new(histories, current);
        drop_displaced_programs(&mut recorded, &mut replayer);
        Self::new(Inferior::of_file(recorded), replayer, Settings::new(TraceOptions::default()))
    }

    fn new(inferior: Inferior, replayer: Replayer, settings: Settings) -> Self {
        Self {
            inferior,
            replayer,
            frame_builder: FrameBuilder::default(),
            settings,
            link_map_entries: LinkMapEntries::default(),
            console: Console::default(),
        }
    }

    /// Waits for the last run to be decoded, and returns what can be asked about the past.
    pub fn view(&mut self) -> GdbView<'_> {
        if let Some(facts) = self.inferior.take_facts() {
            self.replayer.set_facts(facts);
        }
        let view = self.replayer.view(&mut self.inferior).with_present_memory(self.settings.present_memory);
        GdbView::new(view, &mut self.frame_builder)
    }

    /// Returns that view, unless the present answers for this thread. GDB can then be answered during decoding.
    pub fn view_for(&mut self, thread: ThreadId) -> Option<GdbView<'_>> {
        if self.replayer.is_present(&self.inferior, thread) { None } else { Some(self.view()) }
    }

    /// Returns where the thread is in its history, unless it is in the present.
    pub fn past(&mut self, thread: ThreadId) -> Option<Position> {
        self.view_for(thread)?.past(thread)
    }

    /// Returns the thread that moved or stopped last.
    pub fn current(&self) -> ThreadId {
        self.replayer.places().current()
    }

    /// Whether every thread is at the end of its history.
    pub fn is_at_end(&self) -> bool {
        self.replayer.places().is_at_end()
    }

    /// Returns the threads that GDB is to list.
    pub fn threads(&mut self) -> Vec<Thread> {
        let places = self.replayer.places();
        self.inferior.threads(places.in_past().keys().copied().chain([places.current()]))
    }

    /// Returns the code at the end of the thread's history.
    pub fn latest_code(&mut self, thread: ThreadId) -> Arc<AddressSpace> {
        self.replayer.latest_code(&mut self.inferior, thread)
    }

    /// Returns the live process, wherever the threads stand.
    pub fn process(&mut self) -> Result<&mut dyn Process> {
        self.inferior.live_mut().map(LiveProcess::process_mut).ok_or(Error::Unsupported)
    }

    /// Returns the live process, if it may be changed.
    pub fn writable(&mut self) -> Result<&mut LiveProcess> {
        match self.inferior.live_mut() {
            Some(live) if self.replayer.places().is_at_end() => Ok(live),
            _ => Err(failure("The past cannot be changed.")),
        }
    }

    /// Drops the breakpoints and the frames of a GDB that has gone, and puts every thread at its end.
    pub fn forget_client(&mut self) {
        self.replayer.forget_client();
        self.frame_builder = FrameBuilder::default();
    }

    /// Notes that GDB has moved or jumped in the past.
    pub fn note_visit_to_past(&mut self) {
        if let Some(live) = self.inferior.live_mut() {
            live.last_stop().note_visit_to_past();
        }
    }

    /// Starts recording, or moves it to other options. Returns what to tell the user.
    pub fn start_recording(&mut self, options: TraceOptions) -> Result<String> {
        let Some(live) = self.inferior.live_mut() else {
            return Err(failure("This is a replay of a file: there is no process to record."));
        };
        let setup = live.start_recording(&options).map_err(refused)?;
        let warnings = live.process_mut().take_warnings();
        let mut text: String = warnings.iter().map(|warning| format!("Warning: {warning}\n")).collect();
        text += &format!("Recording ETM trace into {}, with a buffer of {}kB.\n", setup.sink, setup.buffer_size / 1024);
        self.settings.trace = options;
        Ok(text)
    }

    /// Starts again a recording that a fork or a pause has ended, if there was one. Returns what to tell the user.
    pub fn restart_recording(&mut self) -> Result<String> {
        let was_recording = self.inferior.live_mut().is_some_and(LiveProcess::forget_recording);
        if was_recording { self.start_recording(self.settings.trace.clone()) } else { Ok(String::new()) }
    }

    /// Stops recording, and deletes the history.
    pub fn stop_recording(&mut self) -> Result<()> {
        let Some(live) = self.inferior.live_mut() else {
            return Err(failure("This is a replay of a file: there is no recording to stop."));
        };
        if !live.stop_recording() {
            return Err(failure("No recording is currently active."));
        }
        self.replayer.delete_history();
        Ok(())
    }

    /// Passes the process's warnings on to the console.
    pub fn relay_warnings(&mut self) {
        let Some(live) = self.inferior.live_mut() else { return };
        for warning in live.process_mut().take_warnings() {
            self.console.say(format_args!("Warning: {warning}"));
        }
    }

    /// Makes the process's breakpoints those that GDB wants now. Returns false if one is refused, and says why.
    pub fn plant_breakpoints(&mut self) -> bool {
        self.plant_breakpoints_if(|_| true)
    }

    /// Does the same with only those of them that `is_wanted` accepts.
    pub fn plant_breakpoints_if(&mut self, is_wanted: impl Fn(&Breakpoint) -> bool) -> bool {
        let Some(live) = self.inferior.live_mut() else { return true };
        let wanted: HashSet<_> = self.replayer.breakpoints().all().iter().copied().filter(is_wanted).collect();
        let mut is_complete = true;
        for error in live.plant(&wanted) {
            match error {
                PlantError::Remove(error) => {
                    self.console.say(format_args!("Warning: cannot remove a breakpoint: {error}."));
                }
                PlantError::Insert(error) => {
                    self.console.say(format_args!("Cannot insert a breakpoint: {error}."));
                    is_complete = false;
                }
            }
        }
        is_complete
    }

    /// Lets the process take a snapshot before it runs. The last run must have been decoded.
    pub fn before_run(&mut self) {
        let limit = self.history_limit();
        if let Some(live) = self.inferior.live_mut() {
            let entries = live.before_run(self.replayer.wait(), limit);
            self.replayer.add_evidence(entries, limit);
        }
        self.replayer.free_stale_values(&self.inferior);
    }

    /// Lets the process take a snapshot before GDB changes it, since the history must know it as it was.
    pub fn before_edit(&mut self) -> Result<()> {
        // GDB waits only two seconds for the answer to a change.
        if !self.is_decoded_within(Duration::from_millis(1500)) {
            return Err(failure("The trace is still being decoded. `info record` waits for that."));
        }
        let limit = self.history_limit();
        if let Some(live) = self.inferior.live_mut() {
            let entries = live.before_edit(limit);
            self.replayer.add_evidence(entries, limit);
        }
        self.replayer.free_stale_values(&self.inferior);
        Ok(())
    }

    /// Changes a register of the live process.
    pub fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()> {
        self.writable()?;
        self.before_edit()?;
        self.view().anchor_before_edit(thread);
        for entry in self.writable()?.write_register(thread, register, value).map_err(refused)? {
            self.replayer.add_entry(entry);
        }
        Ok(())
    }

    /// Waits for the process to stop, and starts to decode the trace up to there. `lifetime::arrive` must follow.
    pub fn take_stop(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let Some((stop, entries)) = self.writable()?.wait(timeout).map_err(refused)? else { return Ok(None) };
        self.replayer.add_run(entries);
        Ok(Some(stop))
    }

    /// Waits no longer than `patience`, and returns whether the history has reached the last stop.
    pub fn is_decoded_within(&mut self, patience: Duration) -> bool {
        let is_ready = self.replayer.wait_for(patience);
        if is_ready {
            let snapshots = self.inferior.live().map_or(0, LiveProcess::snapshot_bytes);
            self.replayer.trim(self.history_limit().saturating_sub(snapshots));
        }
        is_ready
    }

    /// Waits until the history has reached the last stop.
    pub fn finish_decoding(&mut self) {
        self.replayer.wait();
        self.is_decoded_within(Duration::ZERO);
    }

    /// Returns how many bytes the live history may take.
    fn history_limit(&self) -> u64 {
        let setup = self.inferior.live().and_then(LiveProcess::recording);
        etmdb_history::limit(self.settings.history_size, setup.map_or(0, |setup| setup.buffer_size))
    }
}

/// Drops a program that ran before an exec, if it lay where the last one does. GDB is given any other as a library.
fn drop_displaced_programs(recorded: &mut RecordedProcess, replayer: &mut Replayer) {
    let Some(program) = recorded.program() else { return };
    if !recorded.has_real_threads() {
        return;
    }
    let mut gone = replayer.drop_other_programs(|space| {
        let is_elsewhere = !space.modules().iter().any(|module| is_same(module, program));
        is_elsewhere && space.modules().iter().any(|module| overlaps(module, program))
    });
    let current = replayer.places().current();
    let histories = replayer.wait();
    let is_shown = |id| id == current || histories.get(id).is_some_and(|history| history.instructions() > 0);
    gone.retain(|&id| !is_shown(id) && recorded.registers(id).is_none());
    recorded.forget_threads(&gone);
}

//! One process with its history, for as long as the server has it.
//!
//! [`Session`] keeps the two in step, so it lends out neither the inferior nor the replayer to be changed. It lends a
//! narrower type for each of three jobs: a [`Recorder`], a [`BreakpointEditor`] and the [`Present`].

mod breakpoints;
mod present;
mod recorder;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use etmdb_core::{CaughtCalls, LibraryList, Register, Signal, Stop, Thread, ThreadId};
use etmdb_decode::default_jobs;
use etmdb_history::{Attribution, Histories, Position};
use etmdb_image::AddressSpace;
use etmdb_live::{Process, TraceOptions};
use etmdb_replay::{Bookmark, Bookmarks, Jump, Places, Replayer};
use gdbstub_target::{Error, Result};

use self::breakpoints::BreakpointEditor;
use self::present::Present;
use self::recorder::Recorder;
use super::console::Console;
use super::error::{failure, refused};
use super::modules::{LinkMapEntries, is_same, overlaps};
use super::settings::{Setting, Settings};
use super::unwinder::{FrameBuilder, GdbView, SymbolFiles, UnwinderStyle};
use crate::inferior::{Inferior, LiveProcess, RecordedProcess, history_limit};

/// What outlasts a connection of GDB.
pub struct Session {
    inferior: Inferior,
    replayer: Replayer,
    /// What is made up for the unwinder of the GDB that is connected. It is part of every view.
    frame_builder: FrameBuilder,
    settings: Settings,
    link_map_entries: LinkMapEntries,
    console: Console,
}

/// What an exec has done to a session.
pub struct Exec {
    /// The program that now runs.
    pub program: PathBuf,
    /// Whether the history of the program before it has been dropped.
    pub has_cut_history: bool,
}

/// Returns the empty histories of a live process.
fn live_histories() -> Histories {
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

    pub fn inferior(&self) -> &Inferior {
        &self.inferior
    }

    pub fn replayer(&self) -> &Replayer {
        &self.replayer
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn link_map_entries(&self) -> &LinkMapEntries {
        &self.link_map_entries
    }

    pub fn console(&mut self) -> &mut Console {
        &mut self.console
    }

    pub fn symbol_files(&mut self) -> &mut SymbolFiles {
        &mut self.frame_builder.symbol_files
    }

    pub fn bookmarks(&mut self) -> &mut Bookmarks {
        self.replayer.bookmarks()
    }

    pub fn recorder(&mut self) -> Recorder<'_> {
        Recorder::new(&mut self.inferior, &mut self.replayer, &mut self.settings)
    }

    pub fn edit_breakpoints(&mut self) -> BreakpointEditor<'_> {
        BreakpointEditor::new(&mut self.inferior, &mut self.replayer, &mut self.console)
    }

    pub fn present(&mut self) -> Present<'_> {
        Present::new(&mut self.inferior)
    }

    /// Runs `set`, which has no output.
    pub fn set(&mut self, setting: &Setting, value: &str) -> Result<String> {
        self.settings.set(setting, value)
    }

    /// Makes frames suit this way of unwinding from now on.
    pub fn suit_unwinder(&mut self, style: UnwinderStyle) {
        self.frame_builder.style = style;
    }

    /// Waits for the last run to be decoded, and returns the histories.
    pub fn histories(&mut self) -> &Histories {
        self.replayer.wait()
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

    /// Returns the libraries at the end of history, where the code is `latest`. The linker's names are remembered.
    pub fn libraries(&mut self, latest: &AddressSpace) -> Result<LibraryList> {
        if let Some(recorded) = self.inferior.recorded() {
            let libraries = latest.modules().iter().filter(|&module| Some(module) != recorded.program());
            return Ok(recorded.with_link_maps(libraries.map(|module| self.link_map_entries.loaded(module)).collect()));
        }
        let list = self.process()?.libraries().map_err(refused)?;
        self.link_map_entries.note(&list, latest);
        Ok(list)
    }

    /// Makes a thread the current one.
    pub fn select(&mut self, thread: ThreadId) {
        self.replayer.places_mut().select(thread);
    }

    /// Forgets how the threads came to their places, since the process is to run.
    pub fn forget_moves(&mut self) {
        self.replayer.places_mut().forget_moves();
    }

    /// Puts the threads back where an earlier copy of the places has them.
    pub fn restore_places(&mut self, places: Places) {
        *self.replayer.places_mut() = places;
    }

    /// Calls `read` with the threads at other places, and then puts them back.
    pub fn read_at<T>(&mut self, places: &mut Places, read: impl FnOnce(&mut Self) -> T) -> T {
        std::mem::swap(self.replayer.places_mut(), places);
        let answer = read(self);
        std::mem::swap(self.replayer.places_mut(), places);
        answer
    }

    /// Makes a bookmark where a thread is.
    pub fn add_bookmark(&mut self, thread: ThreadId) -> Result<Bookmark> {
        self.replayer.add_bookmark(thread).map_err(failure)
    }

    /// Returns the jump to a bookmark.
    pub fn jump_to_bookmark(&mut self, number: u64) -> Result<Jump> {
        self.replayer.jump_to_bookmark(number).map_err(failure)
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

    /// Returns the signal that a live process is about to take, and in which thread.
    pub fn pending_signal(&mut self) -> Option<(ThreadId, Signal)> {
        self.inferior.live_mut()?.signal().get()
    }

    /// Returns the current thread's pending signal, which GDB is then taken to know of.
    pub fn announce_signal(&mut self) -> Option<Signal> {
        let thread = self.current();
        self.inferior.live_mut()?.signal().announce(thread)
    }

    /// Notes that GDB no longer holds the signal at which a live process stopped.
    pub fn note_signal_forgotten(&mut self) {
        if let Some(live) = self.inferior.live_mut() {
            live.signal().note_forgotten();
        }
    }

    /// Notes that GDB has moved or jumped in the past.
    pub fn note_visit_to_past(&mut self) {
        if let Some(live) = self.inferior.live_mut() {
            live.last_stop().note_visit_to_past();
        }
    }

    /// Passes the process's warnings on to the console.
    pub fn relay_warnings(&mut self) {
        let Some(live) = self.inferior.live_mut() else { return };
        for warning in live.process_mut().take_warnings() {
            self.console.say(format_args!("Warning: {warning}"));
        }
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
    fn before_edit(&mut self) -> Result<()> {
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

    /// Returns the live process, ready for a write to its memory. In the past, that takes `read-write` access.
    pub fn before_memory_edit(&mut self) -> Result<&mut dyn Process> {
        if !self.settings.present_memory || self.inferior.live().is_none() {
            self.writable()?;
        }
        self.before_edit()?;
        self.process()
    }

    /// Waits for the process to stop, and starts to decode the trace up to there. `lifetime::arrive` must follow.
    ///
    /// It returns nothing at the end of an epoch too, once that is on its way into the history.
    pub fn take_stop(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let limit = self.history_limit();
        self.writable()?;
        let live = self.inferior.live_mut().ok_or(Error::Unsupported)?;
        if let Some((stop, entries)) = live.wait(timeout, self.replayer.breakpoints()).map_err(refused)? {
            self.replayer.add_run(entries);
            return Ok(Some(stop));
        }
        if let Some(entries) = live.take_entries_so_far(limit) {
            self.finish_decoding();
            self.replayer.add_epoch(entries);
        }
        Ok(None)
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

    /// Notes which threads a live process has at a stop.
    pub fn note_threads(&mut self) {
        if let Some(live) = self.inferior.live_mut() {
            live.note_threads();
        }
    }

    /// Notes that the process has ended. Returns the thread to stop in, if there is a history to go back in.
    pub fn note_end(&mut self, end: Stop) -> Option<ThreadId> {
        // The warnings may say why it ended, and cannot be had afterwards.
        self.relay_warnings();
        let current = self.current();
        self.inferior.note_end(end, self.replayer.wait(), current)
    }

    /// Returns the end that has been held back from GDB. The process is then gone.
    pub fn take_exit(&mut self) -> Option<Stop> {
        self.inferior.take_exit()
    }

    /// Notes that a live process has stopped at an exec, and drops the old program's breakpoints and history. If GDB
    /// `is_told` of the exec, the pointer authentication masks are read again too.
    pub fn note_exec(&mut self, thread: ThreadId, is_told: bool) -> Option<Exec> {
        let live = self.inferior.note_exec()?;
        let code = live.process_mut().code();
        let program = live.program().map(Path::to_owned).unwrap_or_default();
        self.replayer.breakpoints_mut().clear();
        let module = code.modules().iter().find(|module| module.image.path == program);
        // A program that executes itself again keeps its symbols, and so its past.
        let cut = self.replayer.drop_other_programs(|space| !module.is_some_and(|own| space.modules().contains(own)));
        if !cut.is_empty() {
            live.restart_snapshots();
        }
        if is_told {
            self.inferior.read_signature_masks(thread);
        }
        Some(Exec { program, has_cut_history: !cut.is_empty() })
    }

    /// Leaves the process for a child that it has forked, which gets a history of its own and is recorded as its parent
    /// was. That may have happened even if this fails.
    pub fn follow_child(&mut self, child: u32) -> Result<()> {
        let live = self.inferior.live_mut().ok_or(Error::Unsupported)?;
        let parent = live.process().id();
        let result = live.follow_child(child).map_err(refused);
        if live.process().id() == child {
            self.replayer.follow_fork(parent, ThreadId(child), live_histories());
            if let Err(error) = self.recorder().restart() {
                self.console.say(format_args!("Warning: the child is not being recorded: {error}."));
            }
        }
        result
    }

    /// Kills a live process, or detaches from it. The process is then gone, even if that has failed.
    pub fn let_go(&mut self, kill: bool) -> Result<()> {
        self.inferior.let_go(kill).map_err(refused)
    }

    /// Drops the breakpoints and the frames of a GDB that has gone, and puts every thread at its end. The history
    /// stays, and a process that we attached to runs on.
    pub fn forget_client(&mut self) -> Result<()> {
        if self.replayer.breakpoints().caught_calls != CaughtCalls::None {
            self.edit_breakpoints().catch_calls(CaughtCalls::None)?;
        }
        self.replayer.forget_client();
        self.frame_builder = FrameBuilder::default();
        self.edit_breakpoints().plant();
        let Some(live) = self.inferior.live_mut() else { return Ok(()) };
        // The next connection finds the process as it stopped, wherever in the past this one has been.
        let places = self.replayer.places_mut();
        places.select(live.note_disconnection(places.current()));
        places.forget_moves();
        // As at an edit, the epoch must end here, since the log does.
        if live.process().is_attached() && live.recording().is_some_and(|setup| setup.has_epochs) {
            let limit = history_limit(self.settings.history_size, live.recording());
            self.replayer.add_evidence(live.before_edit(limit), limit);
        }
        if let Some(pause) = self.inferior.leave_unattended().map_err(refused)? {
            self.replayer.add_entry(pause);
        }
        Ok(())
    }

    /// Sends an unattended process on from a stop, with the signal of that stop.
    pub fn pass_stop(&mut self, stop: Stop) -> Result<()> {
        self.inferior.pass_stop(stop).map_err(refused)
    }

    /// Interrupts an unattended process, for a GDB that has come. Returns whether there is a stop to wait for.
    pub fn reclaim(&mut self) -> Result<bool> {
        self.inferior.reclaim().map_err(refused)
    }

    /// Returns how many bytes the live history may take.
    fn history_limit(&self) -> u64 {
        history_limit(self.settings.history_size, self.inferior.live().and_then(LiveProcess::recording))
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

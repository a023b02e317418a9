//! Answers each of GDB's requests, from the live process or from the past.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use etmdb_capture::Capture;
use etmdb_core::{
    Address, Architecture, Breakpoint, CaughtCalls, LibraryList, OpenFile, Register, Registers, Signal, Stop, Thread,
    ThreadId,
};
use etmdb_history::Histories;
use etmdb_live::TraceOptions;
use etmdb_replay::EndState;
use gdbstub_target::{ClientKind, Conditions, Error, Result, Resume, Selection, Target};

use super::client::Client;
use super::error::{failure, refused};
use super::modules::gdb_name;
use super::motion::Motion;
use super::quirks::finish::registers_short_of_result;
use super::session::Session;
use super::settings::Settings;
use super::{explain, files, lifetime, monitor};
use crate::inferior::{LaunchError, Launcher, RecordedProcess, Start};

/// What GDB talks to: a live process or a file, with a past that it can move through.
pub struct Frontend {
    session: Session,
    client: Client,
    motion: Motion,
    /// How to get another process. A replay of a file cannot.
    launcher: Option<Launcher>,
}

impl Frontend {
    /// Starts a process or attaches to one. Also returns what to tell the user.
    pub fn launch(
        launcher: Launcher,
        start: Start<'_>,
        options: TraceOptions,
        history_size: Option<u64>,
    ) -> std::result::Result<(Self, String), LaunchError> {
        let (session, text) = start_session(&launcher, start, Settings { history_size, ..Settings::new(options) })?;
        Ok((Self::new(session, Some(launcher)), text))
    }

    /// Replays one process of an input. `histories` holds its threads, and GDB finds `current` selected.
    pub fn replay(capture: &Capture, histories: Histories, current: ThreadId) -> Self {
        let recorded = RecordedProcess::new(capture, &histories, current);
        Self::new(Session::of_file(recorded, histories, current), None)
    }

    fn new(session: Session, launcher: Option<Launcher>) -> Self {
        Self { session, client: Client::default(), motion: Motion::Idle, launcher }
    }

    /// Returns how the process of a file ended, in a sentence.
    pub fn ending(&self) -> Option<String> {
        explain::ending(self.session.inferior())
    }

    /// Stops a process that ran on by itself, and records it again. Returns what to tell the user.
    pub fn connected(&mut self) -> Result<String> {
        lifetime::connected(&mut self.session, &mut self.client)
    }

    /// Drops what belonged to a GDB that has gone. The history stays, and a process that we attached to runs on.
    pub fn disconnected(&mut self) -> Result<()> {
        self.client = Client::default();
        self.session.forget_client()
    }

    /// Keeps a process going while no GDB is connected. Returns false once there is nothing left to serve.
    pub fn attend(&mut self) -> Result<bool> {
        lifetime::attend(&mut self.session, &mut self.client)
    }

    /// Replaces a process that is gone, for `run` and `attach` under `target extended-remote`.
    fn relaunch(&mut self, start: Start<'_>) -> Result<()> {
        let launcher = self.launcher.as_ref().ok_or(Error::Unsupported)?;
        if !self.session.inferior().is_gone() {
            return Err(failure("Kill or detach from the present process first."));
        }
        let (mut session, text) = start_session(launcher, start, self.session.settings().clone()).map_err(|error| {
            // GDB 13 does not show the reason.
            let reason = error.to_string();
            (launcher.report)(&reason);
            failure(reason.lines().next().unwrap_or_default())
        })?;
        session.console().say_all(text.split_terminator('\n'));
        self.client.change_process(&mut self.session, &mut session);
        self.session = session;
        self.motion = Motion::Idle;
        Ok(())
    }
}

/// Gets a process, and starts recording it unless the launcher says not to. Also returns what to tell the user.
fn start_session(
    launcher: &Launcher,
    start: Start<'_>,
    settings: Settings,
) -> std::result::Result<(Session, String), LaunchError> {
    let mut session = Session::of_process((launcher.start)(start)?, settings);
    if !launcher.records {
        return Ok((session, String::new()));
    }
    let options = session.settings().trace.clone();
    match session.recorder().start(options) {
        Ok(text) => Ok((session, text)),
        Err(error) => Err(LaunchError::CannotRecord(error.into())),
    }
}

impl Target for Frontend {
    fn architecture(&self) -> Architecture {
        self.session.inferior().architecture()
    }

    fn process_id(&self) -> u32 {
        self.session.inferior().process_id()
    }

    fn is_attached(&self) -> bool {
        self.session.inferior().live().is_none_or(|live| live.process().is_attached())
    }

    fn threads(&mut self) -> Vec<Thread> {
        self.session.threads()
    }

    fn thread_state(&mut self, thread: ThreadId) -> Option<String> {
        let is_unborn = !self.session.is_at_end() && self.session.view().is_unborn(thread);
        is_unborn.then(|| "not yet started".into())
    }

    fn note_prompt(&mut self) {
        self.client.note_prompt(&mut self.session);
    }

    fn note_flush(&mut self) {
        self.client.note_flush();
    }

    fn current_thread(&self) -> ThreadId {
        self.session.current()
    }

    fn take_pending_signal(&mut self) -> Option<Signal> {
        self.session.announce_signal()
    }

    fn note_client_kind(&mut self, kind: ClientKind) {
        self.client.note_kind(&mut self.session, kind);
    }

    fn note_gdb_15(&mut self) {
        self.client.note_recent_gdb(&mut self.session);
    }

    fn read_registers(&mut self, thread: ThreadId) -> Result<Registers> {
        self.client.read_registers(&mut self.session, thread)
    }

    fn guard_registers(&mut self, stop: Stop) -> Option<Registers> {
        if !self.client.profile().is_gdb() || self.client.calls().is_under_way() {
            return None;
        }
        registers_short_of_result(&mut self.session.view_for(stop.thread)?, stop)
    }

    fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()> {
        self.client.write_register(&mut self.session, thread, register, value)
    }

    fn read_memory(&mut self, thread: ThreadId, address: u64, buffer: &mut [u8]) -> usize {
        self.client.read_memory(&mut self.session, thread, Address(address), buffer)
    }

    fn write_memory(&mut self, thread: ThreadId, address: u64, bytes: &[u8]) -> Result<()> {
        self.client.write_memory(&mut self.session, thread, Address(address), bytes)
    }

    fn insert_breakpoint(&mut self, breakpoint: Breakpoint, conditions: Option<Conditions>) -> Result<()> {
        self.client.insert_breakpoint(&mut self.session, breakpoint, conditions)
    }

    fn remove_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        self.client.remove_breakpoint(&mut self.session, breakpoint)
    }

    fn resume(&mut self, mut resume: Resume) -> Result<()> {
        if self.client.calls().note_resume() {
            self.motion = Motion::Calling;
            return Ok(());
        }
        self.client.note_request(&mut self.session, &mut resume);
        self.motion = Motion::start(&mut self.session, &mut self.client, resume)?;
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        self.motion.advance(&mut self.session, &mut self.client, timeout)
    }

    fn interrupt(&mut self) -> Result<()> {
        self.motion.interrupt(&mut self.session, &mut self.client)
    }

    fn run(&mut self, program: Option<&Path>, args: &[OsString]) -> Result<()> {
        let command = self.launcher.as_ref().ok_or(Error::Unsupported)?.next_command(program, args);
        self.relaunch(Start::Run(&command))?;
        if let Some(launcher) = &mut self.launcher {
            launcher.command = command;
        }
        Ok(())
    }

    fn attach(&mut self, process: u32) -> Result<()> {
        self.relaunch(Start::Attach(process))
    }

    fn detach(&mut self) -> Result<()> {
        self.session.let_go(false)
    }

    fn kill(&mut self) -> Result<()> {
        self.session.let_go(true)
    }

    fn report_events(&mut self) -> Result<()> {
        self.session.process()?.report_events(true).map_err(refused)?;
        self.client.note_hears_of_events();
        Ok(())
    }

    fn follow_child(&mut self, child: u32) -> Result<()> {
        lifetime::follow_child(&mut self.session, &mut self.client, child)
    }

    fn detach_relative(&mut self, process: u32) -> Result<()> {
        // The end of a vfork's child has already let its parent go.
        self.session.process().map_or(Ok(()), |own| own.release_relative(process, false).map_err(refused))
    }

    fn kill_relative(&mut self, process: u32) -> Result<()> {
        self.session.process()?.release_relative(process, true).map_err(refused)
    }

    fn pass_signals(&mut self, signals: &[Signal]) {
        if let Ok(process) = self.session.process() {
            process.pass_signals(signals);
        }
        // LLDB could not go back from a stop at a signal.
        if self.client.profile().is_gdb() {
            self.session.edit_breakpoints().pass_signals(signals);
        }
    }

    fn catch_calls(&mut self, calls: CaughtCalls) -> Result<()> {
        self.session.edit_breakpoints().catch_calls(calls)
    }

    fn take_console_output(&mut self) -> String {
        let work = self.motion.work_under_way(&mut self.session);
        self.client.take_console_output(&mut self.session, work)
    }

    fn monitor(&mut self, selection: &Selection, command: &str) -> Result<String> {
        monitor::run_line(&mut self.session, &mut self.client, selection, command)
    }

    fn retract_monitor(&mut self, selected: ThreadId) -> Result<()> {
        self.client.retract_line(&mut self.session, selected)
    }

    fn query(&mut self, request: &str) -> Result<String> {
        monitor::script::query(&mut self.client, request)
    }

    fn executable(&mut self) -> Option<PathBuf> {
        match self.session.inferior().recorded() {
            Some(recorded) => recorded.program().map(gdb_name),
            None => self.session.process().ok()?.executable(),
        }
    }

    fn auxv(&mut self) -> Result<Vec<u8>> {
        let latest = self.session.latest_code(self.session.current());
        self.session.present().auxv(&latest)
    }

    fn libraries(&mut self) -> Result<LibraryList> {
        self.client.list_libraries(&mut self.session)
    }

    fn open_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        files::open(&mut self.session, self.client.libraries(), path)
    }

    fn open_symbol_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        files::open_symbol_file(&mut self.session, self.client.libraries(), path)
    }

    fn read_link(&mut self, path: &Path) -> Result<PathBuf> {
        files::read_link(&mut self.session, self.client.libraries(), path)
    }

    fn signal_info(&mut self, thread: ThreadId) -> Result<Vec<u8>> {
        self.client.signal_info(&mut self.session, thread)
    }

    fn thread_local_address(&mut self, thread: ThreadId, link_map: u64, offset: u64) -> Result<u64> {
        Ok(self.session.present().thread_local_address(thread, Address(link_map), offset)?.0)
    }
}

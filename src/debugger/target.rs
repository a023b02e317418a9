//! Answers GDB from the live process or from the past.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use etmdb_core::{
    Address, Architecture, Breakpoint, LibraryList, OpenFile, Register, Registers, Signal, Stop, Thread, ThreadId,
};
use etmdb_live::Process;
use gdbstub_target::{ClientKind, Error, Result, Resume, Selection, Target};

use super::{Debugger, Start, Subject, libraries};

impl Debugger {
    fn process(&mut self) -> Result<&mut dyn Process> {
        match &mut self.subject {
            Subject::Live(live) => Ok(&mut *live.process),
            Subject::File(_) => Err(Error::Unsupported),
        }
    }

    fn registers(&mut self, thread: ThreadId) -> Result<Registers> {
        match self.past_registers(thread) {
            Some(registers) => Ok(registers),
            None if self.time_of_idle(thread).is_some() && self.may_have_run_unseen(thread) => Ok(Registers::default()),
            None => match &mut self.subject {
                Subject::Live(live) => live.process.registers(thread).map_err(super::refused),
                Subject::File(file) => file.registers(thread).cloned().ok_or(Error::Unsupported),
            },
        }
    }

    fn memory(&mut self, thread: ThreadId, address: Address, buffer: &mut [u8]) -> usize {
        // GDB stays with a thread that has exited under scheduler locking, but means the process as it is.
        let has_exited = matches!(&self.subject, Subject::Live(live) if !live.alive.contains(&thread));
        let thread = if has_exited && self.positions.is_empty() { self.current } else { thread };
        self.read_visible(thread, address, buffer)
    }
}

impl Target for Debugger {
    fn architecture(&self) -> Architecture {
        match &self.subject {
            Subject::Live(live) => live.process.architecture(),
            Subject::File(file) => file.architecture(),
        }
    }

    fn process_id(&self) -> u32 {
        match &self.subject {
            Subject::Live(live) => live.process.id(),
            Subject::File(file) => file.pid,
        }
    }

    fn is_attached(&self) -> bool {
        if let Subject::Live(live) = &self.subject { live.process.is_attached() } else { true }
    }

    fn threads(&mut self) -> Vec<Thread> {
        match &mut self.subject {
            _ if self.is_gone => Vec::new(),
            Subject::Live(live) => {
                // A thread that has exited is there again for as long as it is in the past.
                let revived = self.positions.keys().chain([&self.current]).filter(|id| !live.alive.contains(id));
                let revived = revived.collect::<BTreeSet<_>>().into_iter();
                let revived = revived.map(|&id| Thread { id, name: live.names.get(&id).cloned().unwrap_or_default() });
                live.process.threads().into_iter().chain(revived).collect()
            }
            Subject::File(file) => file.threads.clone(),
        }
    }

    fn thread_state(&mut self, thread: ThreadId) -> Option<String> {
        self.is_unborn(thread).then(|| "not yet started".into())
    }

    fn note_prompt(&mut self) {
        (self.client.was_at_prompt, self.client.knows_of_suspects) = (true, false);
        self.client.had_drifted = self.client.has_drifted;
        if self.client.knows_stack_is_artificial {
            self.client.knows_stack_is_artificial = self.explain_artificial_stack(self.current).is_some();
        }
        self.settle_offers();
        self.client.store = None;
        self.client.finish.note_intent(None);
    }

    fn note_flush(&mut self) {
        self.client.shown = None;
    }

    fn current_thread(&self) -> ThreadId {
        self.current
    }

    fn announce_signal(&mut self) -> Option<Signal> {
        let Subject::Live(live) = &mut self.subject else { return None };
        live.signal.announce(self.current)
    }

    fn meet_client(&mut self, kind: ClientKind) {
        self.client.kind = kind;
    }

    fn meet_recent_gdb(&mut self) {
        self.client.is_recent_gdb = true;
    }

    fn read_registers(&mut self, thread: ThreadId) -> Result<Registers> {
        self.read_as_shown(|debugger| debugger.registers(thread)).unwrap_or(Ok(Registers::default()))
    }

    fn guard_registers(&mut self, stop: Stop) -> Option<Registers> {
        self.registers_short_of_result(stop)
    }

    fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()> {
        self.refuse_unless_shown()?;
        self.writable()?;
        self.begin_edit()?;
        self.set_register(thread, register, value)
    }

    fn read_memory(&mut self, thread: ThreadId, address: u64, buffer: &mut [u8]) -> usize {
        let length = self.read_as_shown(|debugger| debugger.memory(thread, Address(address), buffer)).unwrap_or(0);
        self.client.old_values.note_read(Address(address), &buffer[..length]);
        self.client.finish.note_read(thread, Address(address), buffer.len());
        length
    }

    fn write_memory(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.refuse_unless_shown()?;
        if !self.settings.present_memory || matches!(self.subject, Subject::File(_)) {
            self.writable()?;
        }
        self.begin_edit()?;
        self.client.old_values.note_write((Address(address), bytes.len() as u64));
        self.process()?.write_memory(Address(address), bytes).map_err(super::refused)
    }

    fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        self.client.finish.note_insertion(breakpoint);
        if let Ok(live) = self.writable() {
            match (live.process.insert_breakpoint(breakpoint).map_err(super::refused), breakpoint) {
                (Ok(()), _) => drop(live.planted.insert(breakpoint)),
                // GDB's only words for a refusal are that it cannot access the memory. Where that is untrue, the
                // breakpoint is refused when the process is to run, which is a time when we can print the reason.
                (Err(Error::Failed(_)), Breakpoint::Software { address, .. })
                    if live.process.read_memory(Address(address), &mut [0]) == 1 => {}
                (Err(error), _) => return Err(error),
            }
        }
        self.client.breakpoints.insert(breakpoint);
        Ok(())
    }

    fn remove_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        self.client.breakpoints.remove(&breakpoint);
        match &mut self.subject {
            Subject::Live(live) if live.planted.contains(&breakpoint) => {
                live.planted.remove(&breakpoint);
                live.process.remove_breakpoint(breakpoint).map_err(super::refused)
            }
            _ => Ok(()),
        }
    }

    fn resume(&mut self, resume: Resume) -> Result<()> {
        self.client.shown = None;
        self.start(resume)
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        self.advance(timeout)
    }

    fn interrupt(&mut self) -> Result<()> {
        self.halt()
    }

    fn run(&mut self, program: Option<&Path>, args: &[OsString]) -> Result<()> {
        self.rerun(program, args)
    }

    fn attach(&mut self, process: u32) -> Result<()> {
        self.relaunch(Start::Attach(process))
    }

    fn detach(&mut self) -> Result<()> {
        self.let_go(false)
    }

    fn kill(&mut self) -> Result<()> {
        self.let_go(true)
    }

    fn report_events(&mut self) -> Result<()> {
        self.process()?.report_events(true).map_err(super::refused)?;
        self.client.hears_of_events = true;
        Ok(())
    }

    fn follow_child(&mut self, child: u32) -> Result<()> {
        self.follow(child)
    }

    fn detach_relative(&mut self, process: u32) -> Result<()> {
        // The end of a vfork's child has already let its parent go.
        self.process().map_or(Ok(()), |own| own.release_relative(process, false).map_err(super::refused))
    }

    fn kill_relative(&mut self, process: u32) -> Result<()> {
        self.process()?.release_relative(process, true).map_err(super::refused)
    }

    fn pass_signals(&mut self, signals: &[Signal]) {
        if let Ok(process) = self.process() {
            process.pass_signals(signals);
        }
    }

    fn take_console_output(&mut self) -> String {
        self.relay_warnings();
        self.untold_doubts() + &self.tick() + &std::mem::take(&mut self.console)
    }

    fn monitor(&mut self, selection: &Selection, command: &str) -> Result<String> {
        self.command(selection, command)
    }

    fn retract_monitor(&mut self, selected: ThreadId) -> Result<()> {
        self.retract_command(selected)
    }

    fn query(&mut self, request: &str) -> Result<String> {
        self.script_query(request)
    }

    fn executable(&mut self) -> Option<PathBuf> {
        match &mut self.subject {
            Subject::Live(live) => live.process.executable(),
            Subject::File(file) => file.program.as_ref().map(libraries::gdb_name),
        }
    }

    fn auxv(&mut self) -> Result<Vec<u8>> {
        let latest = self.latest_code(self.current);
        match &mut self.subject {
            Subject::Live(live) => live.process.auxv().map_err(super::refused),
            Subject::File(file) => Ok(file.auxv(&latest)),
        }
    }

    fn libraries(&mut self) -> Result<LibraryList> {
        self.library_list()
    }

    fn open_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        self.open(path)
    }

    fn open_symbol_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        self.open_supplemented(path)
    }

    fn read_link(&mut self, path: &Path) -> Result<PathBuf> {
        self.link_target(path)
    }

    fn signal_info(&mut self, thread: ThreadId) -> Result<Vec<u8>> {
        match &self.subject {
            _ if self.past(thread).is_some() => Err(Error::Unsupported),
            Subject::Live(_) => self.process()?.signal_info(thread).map_err(super::refused),
            Subject::File(file) => file.signal_info(thread),
        }
    }

    fn thread_local_address(&mut self, thread: ThreadId, link_map: u64, offset: u64) -> Result<u64> {
        let address = match &mut self.subject {
            Subject::Live(live) => {
                live.process.thread_local_address(thread, Address(link_map), offset).map_err(super::refused)
            }
            Subject::File(file) => file.thread_local_address(thread, Address(link_map), offset),
        };
        address.map(|address| address.0)
    }
}

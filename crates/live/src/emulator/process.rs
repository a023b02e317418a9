//! [`Emulator`], which answers a debugger's requests about a program under QEMU.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Cursor;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, iter, mem};

use etmdb_capture::{Delivery, DontDumpMarks, Entry, LogState, UnstableMemory, VECTOR_LENGTH};
use etmdb_core::{
    Action, Address, Architecture, Breakpoint, CaughtCalls, LibraryList, OpenFile, Register, Registers, Signal, Stop,
    StopReason, Thread, ThreadId,
};
use etmdb_image::auxv::Auxv;
use etmdb_image::{AddressSpace, Area};

use super::code::GuestCode;
use super::epochs::Pause;
use super::error::EmulatorError;
use super::guest::{Guest, Lifecycle};
use super::host::HostMemory;
use super::procfs::ProcFs;
use super::program::Program;
use super::qemu::Qemu;
use super::recorder::Recorder;
use super::registers::RegisterLayout;
use super::scheduler::{Outcome, Scheduler};
use super::setup;
use super::start_error::EmulatorStartError;
use super::watchpoints::{Watchpoint, Watchpoints};
use crate::areas::Selection;
use crate::process::{Control, EpochLength, ProcessInfo, Tracing};
use crate::states::WriteTracker;
use crate::trace_options::{TraceOptions, TraceSetup};
use crate::{Error, Result, link_map};

const HIDDEN_ACCESSES: &str = "The program uses SVE, some of whose accesses QEMU hides from rwatch and awatch. To see \
    them all, set QEMU_CPU to a core without SVE.";
const FORKED: &str = "The program has forked. The emulator cannot follow a child, whatever follow-fork-mode says, so \
    children run untraced.";

const EXECUTED: &str = "The program has called exec. The new program runs outside the emulator, untraced.";

/// A process under qemu-user, traced by a model of an ETMv4.
pub struct Emulator {
    pub(super) qemu: Qemu,
    pub(super) guest: Guest,
    layout: RegisterLayout,
    /// Whether every recording uses the return stack, whatever its options say.
    pub(super) return_stack: bool,
    /// Whether the recording has epochs, and so a log of the kernel's work.
    has_epochs: bool,
    breakpoints: HashSet<Breakpoint>,
    /// The registers that have been read at this stop. Reading them takes a packet each.
    registers: HashMap<ThreadId, Registers>,
    last_stop: Option<Stop>,
    warnings: Vec<String>,
    has_told_of_fork: bool,
    has_told_of_hidden_accesses: bool,
    /// A stop to report without running.
    early_stop: Option<Stop>,
}

impl Emulator {
    /// Starts `program` and stops it before its first instruction. It dies with the thread that calls this.
    ///
    /// If our standard input and output carry the remote protocol, the program reads nothing and writes to standard
    /// error.
    pub fn launch(
        program: &OsStr,
        args: &[OsString],
        sysroot: Option<&Path>,
        stdio_is_protocol: bool,
    ) -> Result<Self, EmulatorStartError> {
        let mut emulator = Self::launch_under(|_| {}, program, args, sysroot, stdio_is_protocol)?;
        emulator.return_stack =
            env::var_os("ETMDB_RETURN_STACK").is_some_and(|value| !value.is_empty() && value != "0");
        Ok(emulator)
    }

    /// Does as [`Self::launch`] does, with more options for QEMU.
    pub fn launch_under(
        add_options: impl FnOnce(&mut Command),
        name: &OsStr,
        args: &[OsString],
        sysroot: Option<&Path>,
        stdio_is_protocol: bool,
    ) -> Result<Self, EmulatorStartError> {
        let program = Program::find(name, sysroot)?;
        let architecture = program.target.architecture;
        let mut qemu = Qemu::command(program.target);
        add_options(&mut qemu);
        let (qemu, mut stub, channel) = Qemu::start(qemu, &program, name, args, stdio_is_protocol)?;
        let auxv = stub.read_object("auxv", "", 1024)?;
        let layout = RegisterLayout::read(&mut stub, architecture, Auxv(&auxv))?;
        let mut read = |address, buffer: &mut [u8]| stub.read_memory(address, buffer);
        let modules = program.modules(&auxv, &mut read);
        stub.host = modules.first().and_then(|program| HostMemory::find(qemu.id(), program, architecture, read));
        let short_name = program.image.path.file_name().unwrap_or_default().display().to_string();
        let watchpoints = Watchpoints::new(channel.memory());
        let recorder = Recorder::new(qemu.id(), short_name, GuestCode::new(&modules), Auxv(&auxv), watchpoints);
        let mut scheduler = Scheduler::new(stub, channel, recorder, ThreadId(qemu.id()), layout.clone())?;
        let (_, first_sp) = scheduler.core(scheduler.holder())?.pc_and_sp();
        let command = iter::once(name.into()).chain(args.iter().cloned()).collect();
        Ok(Self {
            guest: Guest {
                id: ThreadId(qemu.id()),
                lifecycle: Lifecycle::Debugged,
                scheduler,
                program,
                command,
                first_sp,
                auxv,
            },
            qemu,
            layout,
            return_stack: false,
            has_epochs: false,
            breakpoints: HashSet::new(),
            registers: HashMap::new(),
            last_stop: None,
            warnings: Vec::new(),
            has_told_of_fork: false,
            has_told_of_hidden_accesses: false,
            early_stop: None,
        })
    }

    /// Waits for the end of a process that no longer has a stub.
    fn wait_for_death(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let Some(reason) = self.qemu.status()? else {
            std::thread::sleep(timeout.min(Duration::from_millis(5)));
            return Ok(None);
        };
        Ok(Some(self.note_end(reason)))
    }

    fn note_stub_gone(&mut self) {
        self.guest.lifecycle = Lifecycle::Dying;
        if self.guest.scheduler.channel.has_executed() {
            self.warnings.push(EXECUTED.into());
            self.guest.lifecycle = Lifecycle::Executed;
        }
    }

    /// Kills a program that can no longer be controlled, and tells the user why.
    fn give_up(&mut self, cause: &str) -> Result<Stop> {
        self.warnings.push(format!("The emulator has lost control of the program, and has killed it: {cause}."));
        self.qemu.kill()?;
        Ok(self.note_end(StopReason::Killed(Signal(libc::SIGKILL))))
    }

    fn note_end(&mut self, reason: StopReason) -> Stop {
        self.guest.lifecycle = Lifecycle::Ended;
        let is_traced = self.guest.scheduler.recorder.is_recording();
        self.guest.scheduler.recorder.names.note_exit_of_all(is_traced);
        Stop { thread: ThreadId(self.id()), reason }
    }

    /// Begins an epoch of this length. With none, the process is no longer paused.
    fn set_epoch(&mut self, length: Option<EpochLength>) {
        let Scheduler { epochs, recorder, channel, .. } = &mut self.guest.scheduler;
        epochs.begin(length, recorder, channel);
    }

    fn prepare_watchpoints(&mut self) -> Result<()> {
        if self.guest.lifecycle != Lifecycle::Debugged {
            return Ok(());
        }
        let scheduler = &mut self.guest.scheduler;
        let core = scheduler.core(scheduler.holder())?;
        scheduler.recorder.watchpoints.prepare(&mut scheduler.stub, &core, self.qemu.system_registers.zeroed_bytes())
    }

    /// Brings the stub into line with our breakpoints at `address`, where it can hold one.
    fn update_breakpoint(&mut self, address: u64) -> Result<()> {
        let here = self.breakpoints.iter().filter_map(|breakpoint| match *breakpoint {
            Breakpoint::Software { address: at, .. } if at == address => Some(StopReason::SoftwareBreakpoint),
            Breakpoint::Hardware { address: at, .. } if at == address => Some(StopReason::HardwareBreakpoint),
            _ => None,
        });
        let reason = here.last();
        let address = Address(address);
        let old = match reason {
            Some(reason) => self.guest.scheduler.breakpoints.insert(address, reason),
            None => self.guest.scheduler.breakpoints.remove(&address),
        };
        if old.is_some() != reason.is_some() && self.guest.lifecycle == Lifecycle::Debugged {
            self.guest.scheduler.stub.set_breakpoint(address, reason.is_some())?;
        }
        Ok(())
    }
}

impl ProcessInfo for Emulator {
    fn id(&self) -> u32 {
        self.qemu.id()
    }

    fn architecture(&self) -> Architecture {
        self.layout.architecture
    }

    fn is_attached(&self) -> bool {
        false
    }

    fn threads(&mut self) -> Vec<Thread> {
        self.guest.threads()
    }

    fn registers(&mut self, thread: ThreadId) -> Result<Registers> {
        if let Some(registers) = self.registers.get(&thread) {
            return Ok(registers.clone());
        }
        let core = self.guest.debugged()?.core(thread)?;
        let registers = self.layout.read_all(&mut self.guest.scheduler.stub, thread, &core)?;
        self.registers.insert(thread, registers.clone());
        Ok(registers)
    }

    fn register(&mut self, thread: ThreadId, register: Register) -> Option<u64> {
        let core = self.guest.debugged().ok()?.core(thread).ok()?;
        if core.holds(register) { Some(core.get(register)) } else { self.registers(thread).ok()?.get_u64(register) }
    }

    fn read_memory(&mut self, address: Address, buffer: &mut [u8]) -> usize {
        self.guest.debugged().map_or(0, |scheduler| scheduler.stub.read_memory(address, buffer))
    }

    fn areas(&mut self) -> Vec<Area> {
        self.guest.memory().map(|memory| memory.areas).unwrap_or_default()
    }

    fn areas_of_any_protection(&mut self) -> Vec<Area> {
        self.guest.memory_of(Selection::Mapped).map(|memory| memory.areas).unwrap_or_default()
    }

    fn kept_from_cores(&self) -> DontDumpMarks {
        self.guest.scheduler.recorder.mappings.kept_from_cores.clone()
    }

    fn signal_info(&mut self, thread: ThreadId) -> Result<Vec<u8>> {
        match self.last_stop {
            // An interrupt is reported as SIGINT, but no such signal was sent.
            Some(Stop { thread: stopped, reason: StopReason::Signal(signal) }) if stopped == thread => {
                let info = self.guest.debugged()?.stub.read_object("siginfo", "", Delivery::INFO_SIZE)?;
                if info.starts_with(&signal.0.to_le_bytes()) { Ok(info) } else { Err(Error::Unsupported) }
            }
            _ => Err(EmulatorError::NotAtSignal.into()),
        }
    }

    fn thread_local_address(&mut self, thread: ThreadId, link_map: Address, offset: u64) -> Result<Address> {
        let pointer =
            Address(self.registers(thread)?.get_u64(self.architecture().thread_pointer()).ok_or(Error::Unsupported)?);
        let code = self.code();
        let mut read = |address, buffer: &mut [u8]| self.guest.scheduler.stub.read_memory(address, buffer);
        link_map::thread_local_address(&self.guest.auxv, &code, pointer, link_map, offset, &mut read)
    }

    fn executable(&mut self) -> Option<PathBuf> {
        Some(self.guest.program.image.path.clone())
    }

    fn auxv(&mut self) -> Result<Vec<u8>> {
        Ok(self.guest.auxv.clone())
    }

    fn libraries(&mut self) -> Result<LibraryList> {
        self.guest.debugged()?;
        link_map::libraries(&self.guest.auxv, &mut |address, buffer| {
            self.guest.scheduler.stub.read_memory(address, buffer)
        })
    }

    fn open_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        let mut procfs = ProcFs(&mut self.guest);
        let path = match procfs.find(path) {
            Some(file) => match procfs.contents(&file)? {
                Some(contents) => return Ok(Box::new(Cursor::new(contents))),
                None => procfs.host_path(&file),
            },
            None => {
                let directory = PathBuf::from(format!("/proc/{}/cwd", self.guest.scheduler.holder()));
                self.guest.program.resolve(&directory.join(path))
            }
        };
        // Opening a pipe must not block the server.
        Ok(Box::new(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?))
    }

    fn read_link(&mut self, path: &Path) -> Result<PathBuf> {
        let mut procfs = ProcFs(&mut self.guest);
        Ok(match procfs.find(path) {
            Some(file) if file.is_executable() => procfs.host_path(&file),
            Some(file) => fs::read_link(procfs.host_path(&file))?,
            None => fs::read_link(self.guest.program.resolve(path))?,
        })
    }

    fn code(&mut self) -> Arc<AddressSpace> {
        self.guest.scheduler.recorder.code()
    }
}

impl Control for Emulator {
    fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()> {
        if self.registers(thread)?.get(register) == Some(value) {
            return Ok(());
        }
        self.registers.remove(&thread);
        if self.guest.scheduler.core(thread)?.holds(register) {
            self.guest.scheduler.write_core(thread, register, value as u64)
        } else {
            self.layout.write(&mut self.guest.scheduler.stub, thread, register, value)
        }
    }

    fn write_memory(&mut self, address: Address, bytes: &[u8]) -> Result<()> {
        let scheduler = self.guest.debugged()?;
        scheduler.stub.write_memory(address, bytes)?;
        scheduler.recorder.note_writable(address..address + bytes.len() as u64);
        Ok(())
    }

    fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        match breakpoint {
            Breakpoint::Software { address, .. } | Breakpoint::Hardware { address, .. } => {
                self.breakpoints.insert(breakpoint);
                self.update_breakpoint(address)
            }
            Breakpoint::Watchpoint { address, length, watch } => {
                self.prepare_watchpoints()?;
                self.breakpoints.insert(breakpoint);
                self.guest.scheduler.recorder.watchpoints.insert(Watchpoint { address, length, watch });
                Ok(())
            }
        }
    }

    fn remove_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        self.breakpoints.remove(&breakpoint);
        match breakpoint {
            Breakpoint::Software { address, .. } | Breakpoint::Hardware { address, .. } => {
                self.update_breakpoint(address)
            }
            Breakpoint::Watchpoint { address, length, watch } => {
                self.guest.scheduler.recorder.watchpoints.remove(Watchpoint { address, length, watch });
                Ok(())
            }
        }
    }

    fn resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Result<()> {
        self.registers.clear();
        self.guest.debugged()?.plan(actions, others_continue);
        match self.guest.scheduler.go() {
            Ok(stop) => self.early_stop = stop,
            // It was killed while stopped, and `wait` will say so.
            Err(_) if self.guest.scheduler.stub.is_gone() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        if self.early_stop.is_some() {
            self.last_stop = self.early_stop.take();
            return Ok(self.last_stop);
        }
        if let Lifecycle::Dying | Lifecycle::Executed = self.guest.lifecycle {
            return self.wait_for_death(timeout);
        }
        self.registers.clear();
        self.last_stop = match self.guest.scheduler.wait(timeout) {
            Ok(None) => None,
            Ok(Some(Outcome::Stopped(stop))) => Some(stop),
            Ok(Some(Outcome::Ended(reason))) => Some(self.note_end(reason)),
            Err(Error::Io(_)) if self.guest.scheduler.stub.is_gone() => {
                self.note_stub_gone();
                None
            }
            Err(error) => Some(self.give_up(&error.to_string())?),
        };
        Ok(self.last_stop)
    }

    fn interrupt(&mut self) -> Result<()> {
        match self.guest.lifecycle {
            Lifecycle::Executed => self.qemu.interrupt()?,
            _ => self.guest.scheduler.interrupt(),
        }
        Ok(())
    }

    fn pass_signals(&mut self, signals: &[Signal]) {
        self.guest.scheduler.passed_signals = signals.iter().copied().collect();
    }

    fn catch_calls(&mut self, calls: &CaughtCalls) -> Result<()> {
        self.guest.scheduler.catcher.catch(calls);
        Ok(())
    }

    fn take_warnings(&mut self) -> Vec<String> {
        if self.guest.scheduler.recorder.kernel.has_forked && !self.has_told_of_fork {
            self.has_told_of_fork = true;
            self.warnings.push(FORKED.into());
        }
        if self.guest.scheduler.recorder.watchpoints.may_miss_accesses() && !self.has_told_of_hidden_accesses {
            self.has_told_of_hidden_accesses = true;
            self.warnings.push(HIDDEN_ACCESSES.into());
        }
        mem::take(&mut self.warnings)
    }

    fn detach(&mut self) -> Result<()> {
        if self.guest.lifecycle != Lifecycle::Debugged {
            return Ok(());
        }
        self.stop_trace();
        self.catch_calls(&CaughtCalls::None)?;
        for breakpoint in self.breakpoints.clone() {
            self.remove_breakpoint(breakpoint)?;
        }
        // The signal of the last stop is delivered, as on a board, unless it was the debugger's own.
        let action = self.last_stop.map(|stop| match stop.reason {
            StopReason::Signal(signal) if signal != Signal::INT && signal != Signal::TRAP => {
                (stop.thread, Action::Continue(Some(signal)))
            }
            _ => (stop.thread, Action::Continue(None)),
        });
        self.resume(action.as_slice(), true)?;
        self.guest.lifecycle = Lifecycle::Detached;
        Ok(())
    }

    fn kill(&mut self) -> Result<()> {
        self.guest.lifecycle = Lifecycle::Ended;
        Ok(self.qemu.kill()?)
    }
}

impl Tracing for Emulator {
    fn sinks(&self) -> Vec<String> {
        setup::SINKS.map(String::from).into()
    }

    fn start_trace(&mut self, options: &TraceOptions) -> Result<TraceSetup> {
        let (options, setup) = setup::plan(options, self.return_stack, self.architecture())?;
        self.guest.debugged()?.recorder.start(options, setup::capacity(&setup));
        self.has_epochs = setup.has_epochs;
        self.guest.scheduler.recorder.kernel.set_logging(self.has_epochs);
        if !self.has_epochs {
            self.set_epoch(None);
        }
        Ok(setup)
    }

    fn stop_trace(&mut self) {
        self.set_epoch(None);
        self.guest.scheduler.recorder.stop();
    }

    fn take_trace(&mut self) -> Vec<Entry> {
        self.guest.scheduler.recorder.take().into_iter().map(Entry::Trace).collect()
    }

    fn traces_through_stops(&self) -> bool {
        true
    }

    fn exited_threads(&self) -> &[Thread] {
        self.guest.scheduler.recorder.names.exited.threads()
    }

    fn begin_epoch(&mut self, length: EpochLength) {
        self.set_epoch(self.has_epochs.then_some(length));
    }

    fn is_between_epochs(&self) -> bool {
        self.guest.scheduler.epochs.pause == Pause::Reported
    }

    fn take_syscalls(&mut self) -> Vec<Entry> {
        self.guest.scheduler.recorder.kernel.take()
    }

    fn log_state(&self) -> Option<LogState> {
        self.has_epochs.then(|| self.guest.scheduler.recorder.kernel.state())
    }

    fn write_tracker(&mut self) -> Option<&mut WriteTracker> {
        self.qemu.write_tracker.as_mut()
    }

    fn system_registers(&mut self) -> BTreeMap<u32, u64> {
        let mut registers = self.qemu.system_registers.get().clone();
        if self.guest.scheduler.recorder.kernel.has_set_vector_length {
            registers.insert(VECTOR_LENGTH, 0);
        }
        registers
    }

    fn unstable_memory(&self) -> Option<UnstableMemory> {
        self.has_epochs.then(|| self.guest.scheduler.recorder.kernel.unstable_memory())
    }
}

impl Drop for Emulator {
    /// QEMU cannot outlive us, so a detached program is seen to its end.
    fn drop(&mut self) {
        if self.guest.lifecycle != Lifecycle::Detached {
            return;
        }
        // Nobody is left to act on a request to quit.
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            signal_hook::flag::register_conditional_default(signal, Arc::new(true.into())).ok();
        }
        while self.guest.lifecycle != Lifecycle::Ended {
            let Ok(stop) = self.wait(Duration::from_secs(1)) else { return };
            if let Some(Stop { thread, reason: StopReason::Signal(signal) }) = stop {
                self.guest.scheduler.plan(&[(thread, Action::Continue(Some(signal)))], true);
                let Ok(early_stop) = self.guest.scheduler.go() else { return };
                self.early_stop = early_stop;
            }
        }
    }
}

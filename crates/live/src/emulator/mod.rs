//! A process under qemu-user, traced by a model of an ETM. docs/emulator.md has the whole picture.

mod channel;
mod code;
mod control;
mod ending;
mod error;
mod host;
mod link;
mod mappings;
mod memory;
mod model;
mod names;
mod procfs;
mod program;
mod qemu;
mod qemu_choice;
mod qemu_version;
mod recorder;
mod refusals;
mod registers;
mod smaps;
mod start_error;
mod stub;
mod target;
mod unstable;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{
    File, {self},
};
use std::io::Cursor;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{env, iter, mem};

use etmdb_capture::{Entry, SyscallLog, UnstableMemory};
use etmdb_core::{
    Action, Address, Architecture, Breakpoint, LibraryList, OpenFile, Register, Registers, Signal, Stop, StopReason,
    Thread, ThreadId,
};
use etmdb_image::auxv::Auxv;
use etmdb_image::{AddressSpace, Area};

use self::code::Code;
use self::control::{Outcome, Scheduler};
pub use self::error::EmulatorError;
use self::memory::GuestMemory;
use self::program::Program;
use self::qemu::Qemu;
pub use self::qemu_version::QemuVersion;
use self::recorder::Recorder;
use self::registers::Layout;
pub use self::start_error::{EmulatorStartError, QemuProblem};
use crate::process::{Control, ProcessInfo, Tracing};
use crate::trace_options::{TraceOptions, TraceSetup};
use crate::{Error, Result, link_map};

/// The default sink, whose buffer is in memory and can have any size.
const ETR: &str = "tmc_etr0";
/// A sink with a small RAM of its own.
const ETF: &str = "tmc_etf0";
const ETF_SIZE: u64 = 64 << 10;
const PAGE: u64 = 4096;

const NO_WATCHPOINTS: &str = "QEMU's user mode has no watchpoints, so the program can go no further. They do work in the \
    past: disable this one, run on, and come back with it. Or type `set can-use-hw-watchpoints 0`, delete the \
    watchpoint and set it again. GDB then watches by single-stepping, which is slow.";
const FORKED: &str = "The program has forked. The emulator cannot follow a child, whatever follow-fork-mode says, so \
    children run untraced.";

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Debugged,
    /// GDB has left, but threads still need us in order to take turns.
    Detached,
    /// QEMU has gone without a word, and has yet to be reaped.
    Dying,
    /// Another program has replaced QEMU.
    Executed,
    Ended,
}

pub struct Emulator {
    qemu: Qemu,
    control: Scheduler,
    state: State,
    program: Program,
    /// Its arguments, from the zeroth on.
    command: Vec<OsString>,
    /// The stack pointer at its first instruction.
    first_sp: Address,
    layout: Layout,
    auxv: Vec<u8>,
    return_stack: bool,
    breakpoints: HashSet<Breakpoint>,
    /// Reading them takes a packet each.
    registers: HashMap<ThreadId, Registers>,
    last_stop: Option<Stop>,
    warnings: Vec<String>,
    has_told_of_fork: bool,
    /// A stop to report without running.
    early_stop: Option<Stop>,
}

impl Emulator {
    /// Starts `program` and stops it before its first instruction. It dies with the thread that calls this.
    ///
    /// If our standard input and output carry GDB's protocol, the program reads nothing and writes to standard error.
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

    /// The same, with more options for QEMU.
    pub fn launch_under(
        add_options: impl FnOnce(&mut Command),
        name: &OsStr,
        args: &[OsString],
        sysroot: Option<&Path>,
        stdio_is_protocol: bool,
    ) -> Result<Self, EmulatorStartError> {
        let program = Program::find(name, sysroot)?;
        let (mut qemu, is_32_bit) = (Qemu::command(program.target), program.target.is_32_bit);
        add_options(&mut qemu);
        let (qemu, mut stub, channel) = Qemu::start(qemu, &program, name, args, stdio_is_protocol)?;
        let auxv = stub.read_object("auxv", "", 1024)?;
        let layout = Layout::read(&mut stub, is_32_bit, Auxv(&auxv))?;
        let mut read = |address, buffer: &mut [u8]| stub.read_memory(address, buffer);
        let modules = program.modules(&auxv, &mut read);
        stub.host = modules.first().and_then(|program| host::Host::find(qemu.id(), program, is_32_bit, read));
        let short_name = program.image.path.file_name().unwrap_or_default().display().to_string();
        let recorder = Recorder::new(qemu.id(), short_name, Code::new(&modules));
        let mut control = Scheduler::new(stub, channel, recorder, ThreadId(qemu.id()), is_32_bit)?;
        let (_, first_sp) = control.core(control.holder())?.pc_and_sp();
        Ok(Self {
            control,
            qemu,
            state: State::Debugged,
            program,
            command: iter::once(name.into()).chain(args.iter().cloned()).collect(),
            first_sp,
            layout,
            auxv,
            return_stack: false,
            breakpoints: HashSet::new(),
            registers: HashMap::new(),
            last_stop: None,
            warnings: Vec::new(),
            has_told_of_fork: false,
            early_stop: None,
        })
    }

    fn control(&mut self) -> Result<&mut Scheduler> {
        match self.state {
            State::Debugged => Ok(&mut self.control),
            _ => Err(EmulatorError::NotRunning.into()),
        }
    }

    fn guest_memory(&mut self) -> Result<GuestMemory> {
        let (code, is_32_bit) = (self.code(), self.program.target.is_32_bit);
        let control = self.control()?;
        Ok(GuestMemory::read(control.holder().0, &mut control.stub, &code, &control.recorder.mappings, is_32_bit))
    }

    /// Brings the stub into line with our breakpoints at `address`, where it can hold one.
    fn update_breakpoint(&mut self, address: u64) -> Result<()> {
        let here = self.breakpoints.iter().filter_map(|breakpoint| match *breakpoint {
            Breakpoint::Software { address: at, .. } if at == address => Some(StopReason::SoftwareBreakpoint),
            Breakpoint::Hardware { address: at, .. } if at == address => Some(StopReason::HardwareBreakpoint),
            _ => None,
        });
        let (address, reason) = (Address(address), here.last());
        let old = match reason {
            Some(reason) => self.control.breakpoints.insert(address, reason),
            None => self.control.breakpoints.remove(&address),
        };
        if old.is_some() != reason.is_some() && self.state == State::Debugged {
            self.control.stub.set_breakpoint(address, reason.is_some())?;
        }
        Ok(())
    }
}

impl ProcessInfo for Emulator {
    fn id(&self) -> u32 {
        self.qemu.id()
    }

    fn architecture(&self) -> Architecture {
        if self.program.target.is_32_bit {
            return Architecture::Arm;
        }
        Architecture::AArch64 { pointer_authentication: self.layout.has_pointer_authentication }
    }

    fn is_attached(&self) -> bool {
        false
    }

    fn threads(&mut self) -> Vec<Thread> {
        let ids = self.control().and_then(|control| control.stub.threads()).unwrap_or_default();
        ids.into_iter().map(|id| Thread { id, name: self.control.recorder.names.current(id) }).collect()
    }

    fn registers(&mut self, thread: ThreadId) -> Result<Registers> {
        if let Some(registers) = self.registers.get(&thread) {
            return Ok(registers.clone());
        }
        let core = self.control()?.core(thread)?;
        let registers = self.layout.read_all(&mut self.control.stub, thread, &core)?;
        self.registers.insert(thread, registers.clone());
        Ok(registers)
    }

    fn read_memory(&mut self, address: Address, buffer: &mut [u8]) -> usize {
        self.control().map_or(0, |control| control.stub.read_memory(address, buffer))
    }

    fn areas(&mut self) -> Vec<Area> {
        self.guest_memory().map(|memory| memory.areas).unwrap_or_default()
    }

    fn signal_info(&mut self, thread: ThreadId) -> Result<Vec<u8>> {
        const SIZE: usize = 128;
        match self.last_stop {
            // An interrupt is reported as SIGINT, but no such signal was sent.
            Some(Stop { thread: stopped, reason: StopReason::Signal(signal) }) if stopped == thread => {
                let info = self.control()?.stub.read_object("siginfo", "", SIZE)?;
                Some(info).filter(|info| info.starts_with(&signal.0.to_le_bytes())).ok_or(Error::Unsupported)
            }
            _ => Err(EmulatorError::NotAtSignal.into()),
        }
    }

    fn thread_local_address(&mut self, thread: ThreadId, link_map: Address, offset: u64) -> Result<Address> {
        let pointer =
            Address(self.registers(thread)?.get_u64(self.architecture().thread_pointer()).ok_or(Error::Unsupported)?);
        let code = self.code();
        let mut read = |address, buffer: &mut [u8]| self.control.stub.read_memory(address, buffer);
        link_map::thread_local_address(&self.auxv, &code, pointer, link_map, offset, &mut read)
    }

    fn executable(&mut self) -> Option<PathBuf> {
        Some(self.program.image.path.clone())
    }

    fn auxv(&mut self) -> Result<Vec<u8>> {
        Ok(self.auxv.clone())
    }

    fn libraries(&mut self) -> Result<LibraryList> {
        self.control()?;
        link_map::libraries(&self.auxv, &mut |address, buffer| self.control.stub.read_memory(address, buffer))
    }

    fn open_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        let path = match self.proc_file(path) {
            Some(file) => match self.proc_contents(&file)? {
                Some(contents) => return Ok(Box::new(Cursor::new(contents))),
                None => self.host_path(&file),
            },
            None => self.program.resolve(&Path::new(&format!("/proc/{}/cwd", self.control.holder())).join(path)),
        };
        // Opening a pipe must not block the server.
        Ok(Box::new(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?))
    }

    fn read_link(&mut self, path: &Path) -> Result<PathBuf> {
        Ok(match self.proc_file(path) {
            Some(file) if file.is_executable() => self.host_path(&file),
            Some(file) => fs::read_link(self.host_path(&file))?,
            None => fs::read_link(self.program.resolve(path))?,
        })
    }

    fn code(&mut self) -> Arc<AddressSpace> {
        self.control.recorder.code()
    }
}

impl Control for Emulator {
    fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()> {
        if self.registers(thread)?.get(register) == Some(value) {
            return Ok(());
        }
        self.registers.remove(&thread);
        if self.control.core(thread)?.holds(register) {
            self.control.write_core(thread, register, value as u64)
        } else {
            self.layout.write(&mut self.control.stub, thread, register, value)
        }
    }

    fn write_memory(&mut self, address: Address, bytes: &[u8]) -> Result<()> {
        let control = self.control()?;
        control.stub.write_memory(address, bytes)?;
        control.recorder.note_writable(address..address + bytes.len() as u64);
        Ok(())
    }

    fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        let (Breakpoint::Software { address, .. } | Breakpoint::Hardware { address, .. }) = breakpoint else {
            // It may be for the past. If not, the resume stops at once and says why.
            self.breakpoints.insert(breakpoint);
            return Ok(());
        };
        self.breakpoints.insert(breakpoint);
        self.update_breakpoint(address)
    }

    fn remove_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        self.breakpoints.remove(&breakpoint);
        match breakpoint {
            Breakpoint::Software { address, .. } | Breakpoint::Hardware { address, .. } => {
                self.update_breakpoint(address)
            }
            Breakpoint::Watchpoint { .. } => Ok(()),
        }
    }

    fn resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Result<()> {
        self.registers.clear();
        self.control()?.plan(actions, others_continue);
        if self.breakpoints.iter().any(|breakpoint| matches!(breakpoint, Breakpoint::Watchpoint { .. })) {
            self.warnings.push(NO_WATCHPOINTS.into());
            let thread = actions.first().map_or(self.control.holder(), |(thread, _)| *thread);
            self.early_stop = Some(Stop { thread, reason: StopReason::Signal(Signal(0)) });
            return Ok(());
        }
        match self.control.go() {
            Ok(stop) => self.early_stop = stop,
            // It was killed while stopped, and `wait` will say so.
            Err(_) if self.control.stub.is_gone() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        if self.early_stop.is_some() {
            self.last_stop = self.early_stop.take();
            return Ok(self.last_stop);
        }
        if let State::Dying | State::Executed = self.state {
            return self.wait_for_death(timeout);
        }
        self.last_stop = match self.control.wait(timeout) {
            Ok(None) => None,
            Ok(Some(Outcome::Stopped(stop))) => Some(stop),
            Ok(Some(Outcome::Ended(reason))) => Some(self.end(reason)),
            Err(Error::Io(_)) if self.control.stub.is_gone() => {
                self.note_stub_gone();
                None
            }
            Err(error) => Some(self.give_up(&error.to_string())?),
        };
        Ok(self.last_stop)
    }

    fn interrupt(&mut self) -> Result<()> {
        match self.state {
            State::Executed => self.qemu.interrupt()?,
            _ => self.control.interrupt(),
        }
        Ok(())
    }

    fn pass_signals(&mut self, signals: &[Signal]) {
        self.control.passed_signals = signals.iter().copied().collect();
    }

    fn take_warnings(&mut self) -> Vec<String> {
        if self.control.recorder.has_forked && !mem::replace(&mut self.has_told_of_fork, true) {
            self.warnings.push(FORKED.into());
        }
        mem::take(&mut self.warnings)
    }

    fn detach(&mut self) -> Result<()> {
        if self.state != State::Debugged {
            return Ok(());
        }
        self.stop_trace();
        for breakpoint in self.breakpoints.clone() {
            self.remove_breakpoint(breakpoint)?;
        }
        // As gdbserver does, unless the signal was the debugger's own.
        let action = self.last_stop.map(|stop| match stop.reason {
            StopReason::Signal(signal) if signal != Signal::INT && signal != Signal::TRAP => {
                (stop.thread, Action::Continue(Some(signal)))
            }
            _ => (stop.thread, Action::Continue(None)),
        });
        self.resume(action.as_slice(), true)?;
        self.state = State::Detached;
        Ok(())
    }

    fn kill(&mut self) -> Result<()> {
        self.state = State::Ended;
        Ok(self.qemu.kill()?)
    }
}

impl Tracing for Emulator {
    fn sinks(&self) -> Vec<String> {
        vec![ETR.into(), ETF.into()]
    }

    fn start_trace(&mut self, options: &TraceOptions) -> Result<TraceSetup> {
        refusals::check(options)?;
        let sink = options.sink.as_deref().unwrap_or(ETR);
        let wanted = options.buffer_size.unwrap_or(TraceOptions::DEFAULT_BUFFER_SIZE);
        let wanted = wanted.clamp(PAGE, isize::MAX as u64 / 2).next_multiple_of(PAGE);
        let buffer_size = match sink {
            ETR => wanted,
            ETF => wanted.min(ETF_SIZE),
            _ => return Err(EmulatorError::NoSuchSink { name: sink.into(), sinks: [ETR, ETF] }.into()),
        };
        // Linux's period, unless that would leave a small buffer with little to decode.
        let sync_period = (buffer_size / 8).min(4096) as usize;
        let options = model::Options { return_stack: self.return_stack || options.return_stack, sync_period };
        self.control()?.recorder.start(options, buffer_size as usize);
        let kib = buffer_size / 1024;
        let wrap_advice = if sink == ETF && wanted >= ETF_SIZE {
            format!("{ETF} holds only {kib}kB. To keep more, use an ETR: record btrace etm sink={ETR}.")
        } else {
            format!("To keep more, raise buffer-size (now {kib}kB): record btrace etm buffer-size=N.")
        };
        Ok(TraceSetup {
            wrap_advice,
            source: "a model of an ETMv4, under QEMU".into(),
            sink: sink.into(),
            buffer_size,
            mode: None,
            notes: Vec::new(),
            threads: None,
        })
    }

    fn stop_trace(&mut self) {
        self.control.recorder.stop();
        self.control.recorder.calls.borrow_mut().forget_calls();
    }

    fn take_trace(&mut self) -> Vec<Entry> {
        self.control.recorder.take().into_iter().map(Entry::Trace).collect()
    }

    fn departed_threads(&self) -> &[Thread] {
        self.control.recorder.names.departed.threads()
    }

    fn syscall_log(&self) -> Option<Rc<RefCell<SyscallLog>>> {
        Some(self.control.recorder.calls.clone())
    }

    fn unstable_memory(&self) -> Option<UnstableMemory> {
        Some(self.control.recorder.unstable_memory())
    }
}

#[cfg(test)]
pub mod tests;

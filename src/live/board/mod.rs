//! A process on this machine, controlled by ptrace and traced by CoreSight.
//!
//! ptrace and a sink both belong to the thread that first asked for them, so a [`Board`] must stay on one thread.

mod capture;
mod debug_registers;
mod files;
mod memory;
mod perf;
mod registers;
mod soft_step;
mod start;
mod successor;
mod sys;
mod task;
mod trace;
mod tracee;
mod wakeup;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use gdbstub_target::{
    Action, Architecture, Breakpoint, Error, LibraryList, OpenFile, Register, Registers, Result, Signal, Stop,
    StopReason, Thread, ThreadId,
};

use self::capture::Capture;
use self::trace::Pmu;
pub use self::trace::{Survey, affinity, paranoid_level, set_affinity};
use self::tracee::Tracee;
use self::wakeup::Wakeup;
use super::{Process, TraceOptions, TraceSetup, link_map};
use crate::capture::Entry;
use crate::decode::isa::{Isa, P0Options, it_before};
use crate::image::{Address, AddressSpace, Area, Module};

pub struct Board {
    tracee: Tracee,
    capture: Capture,
    wakeup: Wakeup,
    attached: bool,
    detached: bool,
    architecture: Architecture,
    /// Whether GDB hears of an exec, and so asks for the registers' layout again.
    reports_events: bool,
}

impl Board {
    /// Whether this is an Arm machine.
    pub const IS_POSSIBLE: bool = cfg!(any(target_arch = "aarch64", target_arch = "arm"));

    /// Starts a program without address-space randomisation, and stops it at its first instruction. If our standard
    /// input and output carry the remote protocol, it gets `/dev/null` and our standard error instead.
    pub fn launch(program: &OsStr, args: &[OsString], stdio_is_protocol: bool) -> anyhow::Result<Self> {
        Self::new(Wakeup::new()?, start::launch(program, args, stdio_is_protocol)?, false)
    }

    pub fn attach(pid: u32) -> anyhow::Result<Self> {
        Self::new(Wakeup::new()?, start::attach(pid)?, true)
    }

    fn new(wakeup: Wakeup, tracee: Tracee, attached: bool) -> anyhow::Result<Self> {
        let capture = Capture::new(tracee.id);
        let mut board = Self {
            tracee,
            capture,
            wakeup,
            attached,
            detached: false,
            architecture: Architecture::Arm,
            reports_events: false,
        };
        board.tracee.stop_all(&mut board.capture)?;
        ensure!(board.tracee.threads().next().is_some(), "process {} has exited", board.tracee.id);
        board.note_architecture();
        Ok(board)
    }

    fn note_architecture(&mut self) {
        self.architecture = registers::architecture(self.tracee.live_thread(), self.tracee.memory.is_32_bit);
    }

    /// A client that does not hear of an exec cannot be told of other registers than those that it connected to.
    fn is_32_bit(&self) -> Result<bool> {
        let is_32_bit = self.tracee.memory.is_32_bit;
        if is_32_bit != (self.architecture == Architecture::Arm) {
            let cause = "the process has executed a program of another word size. Detach, and attach to it again";
            return Err(Error::Failed(cause.into()));
        }
        Ok(is_32_bit)
    }

    /// A trap that an IT block skips has no atom, where the branch under it would have one. Only ETMv3, which has an
    /// atom for every instruction, would not be put out of step.
    fn check_thumb_breakpoint(&mut self, address: Address) -> Result<()> {
        let code = self.code();
        let branch =
            Isa::T32.fetch(&code, address).and_then(|op| Isa::T32.classify(&code, op, address, P0Options::default()));
        let Some(it) = branch.and_then(|_| it_before(&code, address)) else { return Ok(()) };
        if Pmu::discover().is_ok_and(|pmu| pmu.tracers.values().any(|tracer| tracer.name() != "ETMv3")) {
            return Err(Error::Failed(format!(
                "a breakpoint on the conditional branch at {address} would spoil this machine's trace. Put it at *{it}, \
                 or use hbreak"
            )));
        }
        Ok(())
    }

    fn proc_file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.tracee.live_thread()).into()
    }
}

impl Process for Board {
    fn id(&self) -> u32 {
        self.tracee.id.0
    }

    fn architecture(&self) -> Architecture {
        self.architecture
    }

    fn is_attached(&self) -> bool {
        self.attached
    }

    fn threads(&mut self) -> Vec<Thread> {
        self.tracee.threads().map(|id| Thread { id, name: task::thread_name(id).unwrap_or_default() }).collect()
    }

    fn departed_threads(&self) -> &[Thread] {
        self.capture.departed.threads()
    }

    fn registers(&mut self, thread: ThreadId) -> Result<Registers> {
        let mut registers = registers::read(thread, self.is_32_bit()?)?;
        // The pc is past the call, but the first register still holds its argument.
        if self.tracee.is_in_vfork(thread) {
            registers.forget(Register(0));
        }
        Ok(registers)
    }

    fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()> {
        registers::write(thread, self.is_32_bit()?, register, value)
    }

    fn read_memory(&mut self, address: Address, buffer: &mut [u8]) -> usize {
        self.tracee.memory.read(address, buffer)
    }

    fn areas(&mut self) -> Vec<Area> {
        super::areas::areas(self.tracee.live_thread().0)
    }

    fn write_memory(&mut self, address: Address, bytes: &[u8]) -> Result<()> {
        self.capture.memory_written();
        self.tracee.memory.write(address, bytes)
    }

    fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        if let (Breakpoint::Software { address, length: 2 | 3 }, true) = (breakpoint, cfg!(target_arch = "arm")) {
            self.check_thumb_breakpoint(Address(address))?;
        }
        self.tracee.insert_breakpoint(breakpoint)
    }

    fn remove_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        self.tracee.remove_breakpoint(breakpoint);
        Ok(())
    }

    fn resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Result<()> {
        self.capture.begin_run(self.tracee.live_thread(), &self.tracee.memory)?;
        Ok(self.tracee.resume(actions, others_continue, &mut self.capture)?)
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let start = Instant::now();
        loop {
            let busy = self.tracee.poll(&mut self.capture)?;
            if let Some(stop) = self.tracee.conclude(&mut self.capture)? {
                self.capture.end_run(self.tracee.live_thread(), &self.tracee.memory);
                if stop.reason == StopReason::Executed && self.reports_events {
                    self.note_architecture();
                }
                return Ok(Some(stop));
            }
            self.capture.drain();
            match timeout.checked_sub(start.elapsed()) {
                None => return Ok(None),
                Some(_) if busy => {}
                Some(left) => self.wakeup.sleep(self.capture.alarms(), left)?,
            }
        }
    }

    fn interrupt(&mut self) -> Result<()> {
        self.tracee.interrupt();
        Ok(())
    }

    fn pass_signals(&mut self, signals: &[Signal]) {
        self.tracee.passed_signals = signals.to_vec();
    }

    fn report_events(&mut self, wanted: bool) -> Result<()> {
        self.reports_events = wanted;
        if wanted {
            self.note_architecture();
        }
        Ok(self.tracee.report_children(wanted, &mut self.capture)?)
    }

    fn follow_child(&mut self, child: u32) -> Result<()> {
        // This gives the parent its affinity back, and frees the sink.
        self.capture.stop();
        let result = self.tracee.follow(ThreadId(child), &mut self.capture);
        self.capture = Capture::new(self.tracee.id);
        Ok(result?)
    }

    fn release_relative(&mut self, process: u32, kills: bool) -> Result<()> {
        Ok(self.tracee.release_relative(ThreadId(process), kills)?)
    }

    fn signal_info(&mut self, thread: ThreadId) -> Result<Vec<u8>> {
        Ok(self.tracee.signal_info(thread)?.0.into())
    }

    fn thread_local_address(&mut self, thread: ThreadId, link_map: Address, offset: u64) -> Result<Address> {
        let thread_pointer = Address(self.registers(thread)?.get_u64(self.architecture.thread_pointer()).unwrap_or(0));
        let (auxv, code) = (self.auxv()?, self.code());
        let mut read = |address, buffer: &mut [u8]| self.tracee.memory.read(address, buffer);
        link_map::thread_local_address(&auxv, &code, thread_pointer, link_map, offset, &mut read)
    }

    fn executable(&mut self) -> Option<PathBuf> {
        let link = self.proc_file("exe");
        let path = fs::read_link(&link).ok()?;
        // The link still leads to a program that has been deleted or rebuilt.
        Some(if path.as_os_str().as_bytes().ends_with(b" (deleted)") { link } else { path })
    }

    fn auxv(&mut self) -> Result<Vec<u8>> {
        Ok(fs::read(self.proc_file("auxv"))?)
    }

    fn libraries(&mut self) -> Result<LibraryList> {
        let (auxv, code) = (self.auxv()?, self.code());
        let mut list = link_map::libraries(&auxv, &mut |address, buffer| self.tracee.memory.read(address, buffer))?;
        // GDB would look for `./plugin.so` on its own machine.
        for library in list.libraries.iter_mut().filter(|library| library.path.is_relative()) {
            let is_its = |module: &&Module| module.range().contains(&Address(library.dynamic));
            if let Some(module) = code.modules().iter().find(is_its).filter(|module| module.image.path.is_absolute()) {
                library.path.clone_from(&module.image.path);
            }
        }
        Ok(list)
    }

    fn open_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        Ok(Box::new(files::open(self.tracee.live_thread(), path)?))
    }

    fn read_link(&mut self, path: &Path) -> Result<PathBuf> {
        Ok(files::read_link(self.tracee.live_thread(), path)?)
    }

    fn code(&mut self) -> Arc<AddressSpace> {
        self.capture.code(self.tracee.live_thread(), &self.tracee.memory)
    }

    fn sinks(&self) -> Vec<String> {
        Pmu::discover().map(|pmu| pmu.sinks.into_keys().collect()).unwrap_or_default()
    }

    fn start_trace(&mut self, options: &TraceOptions) -> Result<TraceSetup> {
        self.capture.start(options, &Vec::from_iter(self.tracee.threads()))
    }

    fn stop_trace(&mut self) {
        self.capture.stop();
    }

    fn take_trace(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.capture.traced)
    }

    fn take_warnings(&mut self) -> Vec<String> {
        self.capture.take_warnings()
    }

    fn detach(&mut self) -> Result<()> {
        // While it runs, a thread could be born with a pin that nobody would undo.
        let stopped = self.tracee.stop_all(&mut self.capture);
        self.capture.stop();
        self.detached = true;
        Ok(self.tracee.detach(&mut self.capture).and(stopped)?)
    }

    fn kill(&mut self) -> Result<()> {
        self.capture.stop();
        Ok(self.tracee.kill(&mut self.capture)?)
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        if !self.detached {
            // There is nobody left to tell of a failure.
            let _ = if self.attached { self.detach() } else { self.kill() };
        }
    }
}

//! [`Board`], which joins run control to the collection of trace.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use etmdb_capture::{DontDumpMarks, Entry};
use etmdb_core::{
    Action, Address, Architecture, Breakpoint, LibraryList, OpenFile, Register, Registers, Signal, Stop, StopReason,
    Thread, ThreadId,
};
use etmdb_decode::isa::{Isa, P0Options, it_before};
use etmdb_image::{AddressSpace, Area, Module};

use super::collector::TraceCollector;
use super::error::BoardError;
use super::execution_state::ExecutionState;
use super::guardian::Guardian;
use super::memory::ReadMemory;
use super::ptracer::{Ptracer, wrong_reply};
use super::request::{Progress, Reply, TraceeRequest};
use super::start_error::BoardStartError;
use super::trace::Pmu;
use super::wakeup::Wakeup;
use super::{files, start, task};
use crate::areas::{Listing, Selection};
use crate::process::{Control, ProcessInfo, Tracing};
use crate::trace_options::{TraceOptions, TraceSetup};
use crate::{Result, link_map};

/// A process on this Arm machine, controlled by ptrace and traced by CoreSight. It must stay on the thread that made
/// it.
pub struct Board {
    ptracer: Ptracer,
    collector: TraceCollector,
    wakeup: Wakeup,
    attached: bool,
    detached: bool,
    /// The architecture that the debugger knows of, which an unreported exec leaves as it was.
    architecture: Architecture,
    /// Whether the debugger hears of an exec, and so asks for the registers' layout again.
    reports_events: bool,
    /// The addresses that any listing of its memory has shown to be marked `MADV_DONTDUMP`.
    kept_from_cores: DontDumpMarks,
}

impl Board {
    /// Whether this is an Arm machine.
    pub const IS_POSSIBLE: bool = cfg!(any(target_arch = "aarch64", target_arch = "arm"));

    /// Starts a program without address-space randomisation, and stops it at its first instruction. If our standard
    /// input and output carry the remote protocol, it gets `/dev/null` and our standard error instead.
    pub fn launch(program: &OsStr, args: &[OsString], stdio_is_protocol: bool) -> Result<Self, BoardStartError> {
        let (wakeup, _) = Wakeup::new()?;
        Self::new(wakeup, Ptracer::own(start::launch(program, args, stdio_is_protocol)?), false)
    }

    /// Stops a running process. A guardian process makes the ptrace calls if it can, so that the process outlives a
    /// SIGKILL of this one.
    pub fn attach(pid: u32) -> Result<Self, BoardStartError> {
        let (wakeup, alarm) = Wakeup::new()?;
        let cause = match Guardian::attach(pid, &alarm) {
            Ok((guardian, process)) => return Self::new(wakeup, Ptracer::guarded(guardian, process), true),
            Err(cause) => cause,
        };
        // Yama can allow a process what it forbids to that process's children.
        let mut board = Self::new(wakeup, Ptracer::own(start::attach(pid)?), true)?;
        board.collector.warn(format!(
            "There is no guardian process ({cause}). If etmdb gets SIGKILL, a breakpoint can kill process {pid}."
        ));
        Ok(board)
    }

    fn new(wakeup: Wakeup, ptracer: Ptracer, attached: bool) -> Result<Self, BoardStartError> {
        let collector = TraceCollector::new(ptracer.process.id, ptracer.channel());
        let mut board = Self {
            ptracer,
            collector,
            wakeup,
            attached,
            detached: false,
            architecture: Architecture::Arm,
            reports_events: false,
            kept_from_cores: DontDumpMarks::default(),
        };
        board.order(TraceeRequest::StopAll)?;
        if board.ptracer.process.threads.is_empty() {
            return Err(BoardStartError::Exited(board.ptracer.process.id));
        }
        board.note_architecture()?;
        Ok(board)
    }

    fn ask(&mut self, request: TraceeRequest) -> Result<Reply> {
        self.ptracer.ask(request, &mut self.collector)
    }

    /// Makes a request whose reply holds nothing.
    fn order(&mut self, request: TraceeRequest) -> Result<()> {
        self.ask(request)?;
        Ok(())
    }

    fn live_thread(&self) -> ThreadId {
        self.ptracer.process.live_thread
    }

    fn note_architecture(&mut self) -> Result<()> {
        let Reply::Architecture(architecture) = self.ask(TraceeRequest::Architecture)? else {
            return Err(wrong_reply());
        };
        self.architecture = architecture;
        Ok(())
    }

    /// Refuses to go on after an exec has changed the word size unseen. A client that does not hear of an exec cannot
    /// be told of other registers than those that it connected to.
    fn check_word_size(&self) -> Result<()> {
        if (self.ptracer.process.state == ExecutionState::AArch32) != self.architecture.is_aarch32() {
            return Err(BoardError::WordSizeChanged.into());
        }
        Ok(())
    }

    /// Refuses a breakpoint on a branch in an IT block. A trap that an IT block skips has no atom, where the branch
    /// under it would have one. Only ETMv3, which has an atom for every instruction, would not be put out of step.
    fn check_thumb_breakpoint(&mut self, address: Address) -> Result<()> {
        let code = self.code();
        let branch =
            Isa::T32.fetch(&code, address).and_then(|op| Isa::T32.classify(&code, op, address, P0Options::default()));
        if branch.is_none() {
            return Ok(());
        }
        let Some(it) = it_before(&code, address) else { return Ok(()) };
        if Pmu::discover().is_ok_and(|pmu| pmu.tracers.values().any(|tracer| tracer.name() != "ETMv3")) {
            return Err(BoardError::BreakpointInItBlock { branch: address, it }.into());
        }
        Ok(())
    }

    fn proc_file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.live_thread()).into()
    }
}

impl ProcessInfo for Board {
    fn id(&self) -> u32 {
        self.ptracer.process.id.0
    }

    fn architecture(&self) -> Architecture {
        self.architecture
    }

    fn is_attached(&self) -> bool {
        self.attached
    }

    fn threads(&mut self) -> Vec<Thread> {
        let thread = |&id| Thread { id, name: task::thread_name(id).unwrap_or_default() };
        self.ptracer.process.threads.iter().map(thread).collect()
    }

    fn registers(&mut self, thread: ThreadId) -> Result<Registers> {
        self.check_word_size()?;
        let Reply::Registers(registers) = self.ask(TraceeRequest::ReadRegisters(thread))? else {
            return Err(wrong_reply());
        };
        Ok(registers)
    }

    fn read_memory(&mut self, address: Address, buffer: &mut [u8]) -> usize {
        self.ptracer.read(address, buffer)
    }

    fn areas(&mut self) -> Vec<Area> {
        let listing = Listing::read(self.live_thread().0, Selection::Readable);
        self.kept_from_cores.add(listing.kept_from_cores);
        listing.areas
    }

    fn kept_from_cores(&self) -> DontDumpMarks {
        self.kept_from_cores.clone()
    }

    fn signal_info(&mut self, thread: ThreadId) -> Result<Vec<u8>> {
        let Reply::SignalInfo(info) = self.ask(TraceeRequest::SignalInfo(thread))? else { return Err(wrong_reply()) };
        Ok(info)
    }

    fn thread_local_address(&mut self, thread: ThreadId, link_map: Address, offset: u64) -> Result<Address> {
        let thread_pointer = Address(self.registers(thread)?.get_u64(self.architecture.thread_pointer()).unwrap_or(0));
        let (auxv, code) = (self.auxv()?, self.code());
        let mut read = |address, buffer: &mut [u8]| self.ptracer.read(address, buffer);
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
        let mut list = link_map::libraries(&auxv, &mut |address, buffer| self.ptracer.read(address, buffer))?;
        // The debugger would look for `./plugin.so` on its own machine.
        for library in list.libraries.iter_mut().filter(|library| library.path.is_relative()) {
            let is_its = |module: &&Module| module.range().contains(&Address(library.dynamic));
            if let Some(module) = code.modules().iter().find(is_its).filter(|module| module.image.path.is_absolute()) {
                library.path.clone_from(&module.image.path);
            }
        }
        Ok(list)
    }

    fn open_file(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        Ok(Box::new(files::open(self.live_thread(), path)?))
    }

    fn read_link(&mut self, path: &Path) -> Result<PathBuf> {
        Ok(files::read_link(self.live_thread(), path)?)
    }

    fn code(&mut self) -> Arc<AddressSpace> {
        self.collector.code(self.live_thread(), &self.ptracer)
    }
}

impl Control for Board {
    fn write_register(&mut self, thread: ThreadId, register: Register, value: u128) -> Result<()> {
        self.check_word_size()?;
        self.order(TraceeRequest::WriteRegister(thread, register, value))
    }

    fn write_memory(&mut self, address: Address, bytes: &[u8]) -> Result<()> {
        self.collector.memory_written();
        self.order(TraceeRequest::WriteMemory(address.0, bytes.into()))
    }

    fn insert_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        if let (Breakpoint::Software { address, length: 2 | 3 }, true) = (breakpoint, cfg!(target_arch = "arm")) {
            self.check_thumb_breakpoint(Address(address))?;
        }
        self.order(TraceeRequest::InsertBreakpoint(breakpoint))
    }

    fn remove_breakpoint(&mut self, breakpoint: Breakpoint) -> Result<()> {
        self.order(TraceeRequest::RemoveBreakpoint(breakpoint))
    }

    fn resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Result<()> {
        self.collector.begin_run(self.live_thread(), &self.ptracer)?;
        self.order(TraceeRequest::Resume { actions: actions.into(), others_continue })
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let start = Instant::now();
        loop {
            let Reply::Progress(progress) = self.ask(TraceeRequest::Poll)? else { return Err(wrong_reply()) };
            if let Progress::Stopped(stop) = progress {
                self.collector.end_run(self.live_thread(), &self.ptracer);
                self.collector.adapt(&self.ptracer.process.threads);
                if stop.reason == StopReason::Executed {
                    self.kept_from_cores.note_exec();
                    if self.reports_events {
                        self.note_architecture()?;
                    }
                }
                return Ok(Some(stop));
            }
            self.collector.drain();
            match timeout.checked_sub(start.elapsed()) {
                None => return Ok(None),
                Some(_) if matches!(progress, Progress::Busy) => {}
                Some(left) => self.wakeup.sleep(self.collector.alarms(), left)?,
            }
        }
    }

    fn interrupt(&mut self) -> Result<()> {
        self.order(TraceeRequest::Interrupt)
    }

    fn pass_signals(&mut self, signals: &[Signal]) {
        // This fails only if the guardian has gone, which the next resume will say.
        let _ = self.order(TraceeRequest::PassSignals(signals.into()));
    }

    fn report_events(&mut self, wanted: bool) -> Result<()> {
        self.reports_events = wanted;
        if wanted {
            self.note_architecture()?;
        }
        self.order(TraceeRequest::ReportChildren(wanted))
    }

    fn follow_child(&mut self, child: u32) -> Result<()> {
        // This gives the parent its affinity back, and frees the sink.
        self.collector.stop();
        let result = self.order(TraceeRequest::Follow(ThreadId(child)));
        self.collector = TraceCollector::new(self.ptracer.process.id, self.ptracer.channel());
        result
    }

    fn release_relative(&mut self, process: u32, kills: bool) -> Result<()> {
        self.order(TraceeRequest::ReleaseRelative { process: ThreadId(process), kills })
    }

    fn take_warnings(&mut self) -> Vec<String> {
        self.collector.take_warnings()
    }

    fn detach(&mut self) -> Result<()> {
        // While it runs, a thread could be born with a pin that nobody would undo.
        let stopped = self.order(TraceeRequest::StopAll);
        self.collector.stop();
        self.detached = true;
        self.order(TraceeRequest::Detach).and(stopped)
    }

    fn kill(&mut self) -> Result<()> {
        self.collector.stop();
        self.order(TraceeRequest::Kill)
    }
}

impl Tracing for Board {
    fn sinks(&self) -> Vec<String> {
        Pmu::discover().map(|pmu| pmu.sinks.into_keys().collect()).unwrap_or_default()
    }

    fn start_trace(&mut self, options: &TraceOptions) -> Result<TraceSetup> {
        self.collector.start(options, &self.ptracer.process.threads)
    }

    fn trace_setup(&self) -> Option<TraceSetup> {
        self.collector.setup()
    }

    fn stop_trace(&mut self) {
        self.collector.stop();
    }

    fn take_trace(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.collector.entries)
    }

    fn exited_threads(&self) -> &[Thread] {
        self.collector.exited_threads.threads()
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

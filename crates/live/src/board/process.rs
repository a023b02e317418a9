//! [`Board`], which joins run control to the collection of trace.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use etmdb_capture::{DontDumpMarks, Entry, LogState, UnstableMemory, VECTOR_LENGTH};
use etmdb_core::{
    Action, Address, Architecture, Breakpoint, CaughtCalls, LibraryList, OpenFile, Register, Registers, Signal, Stop,
    StopReason, Thread, ThreadId, aarch64,
};
use etmdb_decode::isa::{Isa, P0Options, it_before};
use etmdb_image::{AddressSpace, Area, Module};

use super::collector::TraceCollector;
use super::error::BoardError;
use super::execution_state::ExecutionState;
use super::guardian::Guardian;
use super::memory::ReadMemory;
use super::ptracer::{Ptracer, wrong_reply};
use super::request::{Reply, TraceeRequest};
use super::start_error::BoardStartError;
use super::trace::Pmu;
use super::tracee::Progress;
use super::wakeup::Wakeup;
use super::{epochs, files, start, system_registers, task};
use crate::areas::{Listing, Selection};
use crate::process::{Control, EpochLength, ProcessInfo, Tracing};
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
    /// The options of the recording under way.
    options: Option<TraceOptions>,
    /// Whether the process stands still at the end of an epoch.
    is_between_epochs: bool,
    /// Whether the next poll is to ask for a pause.
    wants_pause: bool,
    system_registers: OnceCell<BTreeMap<u32, u64>>,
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
            options: None,
            is_between_epochs: false,
            wants_pause: false,
            system_registers: OnceCell::new(),
        };
        board.order(TraceeRequest::StopFirst)?;
        if board.ptracer.process.threads.is_empty() {
            return Err(BoardStartError::Exited(board.ptracer.process.id));
        }
        board.note_architecture()?;
        Ok(board)
    }

    fn ask(&mut self, request: TraceeRequest) -> Result<Reply> {
        self.ptracer.ask(request, &self.wakeup, &mut self.collector)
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

    fn list_areas(&mut self, selection: Selection) -> Vec<Area> {
        let listing = Listing::read(self.live_thread().0, selection);
        self.collector.kept_from_cores.add(listing.kept_from_cores);
        listing.areas
    }

    /// Begins or ends the log of the kernel's work, as the options and the program now call for.
    fn update_log(&mut self) -> Result<()> {
        let wants_values = |options: &TraceOptions| !options.values_off && epochs::obstacle(options).is_none();
        let is_wanted = self.options.as_ref().is_some_and(wants_values)
            && self.ptracer.process.state == ExecutionState::AArch64
            && self
                .collector
                .setup()
                .is_some_and(|setup| self.ptracer.process.threads.iter().all(|&id| setup.traces(id)));
        if !is_wanted {
            self.collector.end_log();
        } else if self.collector.epochs.is_none() {
            let Reply::ThreadFacts(threads) = self.ask(TraceeRequest::ThreadFacts)? else { return Err(wrong_reply()) };
            self.collector.begin_log(self.live_thread(), &threads, &self.ptracer);
        }
        Ok(())
    }

    /// Adds to the setup of the trace what is recorded for past values.
    fn with_values(&self, setup: TraceSetup) -> TraceSetup {
        let has_epochs = self.collector.epochs.is_some();
        let obstacle = self.options.as_ref().filter(|options| !options.values_off).and_then(epochs::obstacle);
        let cost = if has_epochs { Some(epochs::COST.into()) } else { obstacle };
        let board_memory = nix::sys::sysinfo::sysinfo().ok().map(|machine| machine.ram_total());
        TraceSetup { has_epochs, cost, board_memory, ..setup }
    }

    /// Collects the trace up to a stop or a pause.
    fn end_run(&mut self) {
        self.wants_pause = false;
        self.collector.end_run(self.live_thread(), &self.ptracer);
        self.collector.adapt(&self.ptracer.process.threads);
    }

    fn note_exec(&mut self) -> Result<()> {
        self.collector.kept_from_cores.note_exec();
        if self.reports_events {
            self.note_architecture()?;
        }
        self.update_log()
    }

    /// Ends an epoch at this pause, with where each thread stands, which shows any trace that is missing before it.
    fn end_epoch(&mut self) {
        let code = self.code();
        for thread in self.ptracer.process.threads.clone() {
            if let Some(pc) = self.register(thread, self.architecture.pc()) {
                self.collector.entries.push(Entry::Stop { thread, pc: Address(pc), code: code.clone() });
            }
        }
        self.is_between_epochs = true;
    }

    fn end_pause(&mut self) -> Result<()> {
        self.is_between_epochs = false;
        self.collector.begin_run(self.live_thread(), &self.ptracer)?;
        self.order(TraceeRequest::EndPause)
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
        self.list_areas(Selection::Readable)
    }

    fn areas_of_any_protection(&mut self) -> Vec<Area> {
        let (mut areas, volatile) = (self.list_areas(Selection::Mapped), self.log_state().unwrap_or_default().volatile);
        // A file that nobody writes is as good as private.
        for area in areas.iter_mut().filter(|area| !area.writable) {
            area.shared &= volatile.overlaps(&(area.range.start.0..area.range.end.0));
        }
        areas
    }

    fn under_breakpoints(&mut self) -> Vec<(u64, Vec<u8>)> {
        if let Ok(Reply::UnderTraps(traps)) = self.ask(TraceeRequest::UnderTraps) { traps } else { Vec::new() }
    }

    fn kept_from_cores(&self) -> DontDumpMarks {
        self.collector.kept_from_cores.clone()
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
        let code = self.code();
        if let Some(epochs) = &mut self.collector.epochs {
            epochs.log.note_writable(address.0..address.0.saturating_add(bytes.len() as u64), &code);
        }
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
        let follows_calls = self.collector.epochs.is_some();
        self.order(TraceeRequest::Resume { actions: actions.into(), others_continue, follows_calls })
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let start = Instant::now();
        if self.is_between_epochs {
            self.end_pause()?;
        }
        loop {
            let poll = TraceeRequest::Poll { wants_pause: self.wants_pause };
            let Reply::Progress(progress) = self.ask(poll)? else { return Err(wrong_reply()) };
            let next_poll = match progress {
                Progress::Stopped(stop) => {
                    self.end_run();
                    if stop.reason == StopReason::Executed {
                        self.note_exec()?;
                    }
                    return Ok(Some(stop));
                }
                Progress::Paused { is_final } => {
                    self.end_run();
                    let is_parallel = self.ptracer.process.threads.len() > 1 && self.collector.allows_parallelism();
                    if self.collector.epochs.as_mut().is_some_and(|epochs| epochs.ends_here(is_final, is_parallel)) {
                        self.end_epoch();
                        return Ok(None);
                    }
                    self.end_pause()?;
                    Some(Duration::ZERO)
                }
                Progress::Running { next_poll, had_event, unbroken_run } => {
                    self.collector.drain();
                    let left = self.collector.time_left(had_event || unbroken_run.is_some(), unbroken_run);
                    let left = left.filter(|_| !self.wants_pause);
                    self.wants_pause |= left == Some(Duration::ZERO);
                    next_poll.into_iter().chain(left).min()
                }
            };
            match timeout.checked_sub(start.elapsed()).map(|left| left.min(next_poll.unwrap_or(left))) {
                None => return Ok(None),
                Some(Duration::ZERO) => {}
                Some(time) => self.wakeup.sleep(self.collector.alarms(), time)?,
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

    fn catch_calls(&mut self, calls: &CaughtCalls) -> Result<()> {
        self.order(TraceeRequest::CatchCalls(calls.clone()))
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
        self.stop_trace();
        let result = self.order(TraceeRequest::Follow(ThreadId(child)));
        // The child has the parent's marks.
        let marks = self.kept_from_cores();
        self.collector = TraceCollector::new(self.ptracer.process.id, self.ptracer.channel());
        self.collector.kept_from_cores = marks;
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
        let setup = self.collector.start(options, &self.ptracer.process.threads)?;
        self.options = Some(options.clone());
        self.update_log()?;
        Ok(self.with_values(setup))
    }

    fn trace_setup(&self) -> Option<TraceSetup> {
        self.collector.setup().map(|setup| self.with_values(setup))
    }

    fn stop_trace(&mut self) {
        self.options = None;
        self.collector.stop();
    }

    fn take_trace(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.collector.entries)
    }

    fn registers_at_exit(&self, thread: ThreadId, mut at_call: Registers) -> Registers {
        if let Some((_, x7)) = self.collector.x7_at_exit.filter(|&(exited, _)| exited == thread) {
            at_call.set(aarch64::x(7), x7);
        }
        at_call
    }

    fn exited_threads(&self) -> &[Thread] {
        self.collector.exited_threads.threads()
    }

    fn begin_epoch(&mut self, length: EpochLength) {
        if let Some(epochs) = &mut self.collector.epochs {
            epochs.begin(length);
        }
    }

    fn is_between_epochs(&self) -> bool {
        self.is_between_epochs
    }

    fn take_syscalls(&mut self) -> Vec<Entry> {
        self.collector.epochs.as_mut().map(|epochs| epochs.log.take()).unwrap_or_default()
    }

    fn log_state(&self) -> Option<LogState> {
        self.collector.epochs.as_ref().map(|epochs| epochs.log.state())
    }

    fn system_registers(&mut self) -> BTreeMap<u32, u64> {
        let Some(epochs) = &self.collector.epochs else { return BTreeMap::new() };
        let mut values = self.system_registers.get_or_init(system_registers::read).clone();
        if epochs.log.has_set_vector_length {
            values.insert(VECTOR_LENGTH, 0);
        } else if let Ok(Reply::VectorLength(Some(length))) = self.ask(TraceeRequest::VectorLength) {
            values.insert(VECTOR_LENGTH, length);
        }
        values
    }

    fn unstable_memory(&self) -> Option<UnstableMemory> {
        self.collector.unstable_memory()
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

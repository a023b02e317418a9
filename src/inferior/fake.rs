//! A process for tests, which stops as its script says and logs what it is asked to do.
//!
//! Its program is a loop of two instructions, and each run that is traced goes round that twice.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use etmdb_capture::{Entry, LogState};
use etmdb_core::{
    Action, Address, Architecture, Breakpoint, LibraryList, OpenFile, Register, Registers, Signal, Stop, StopReason,
    Thread, ThreadId, aarch64,
};
use etmdb_decode::{Chunk, Framing, Protocol, TraceId, Tracer, etm4};
use etmdb_image::{AddressSpace, Area, Mapping};
use etmdb_live::{Control, EpochLength, Error, Process, ProcessInfo, Result, TraceOptions, TraceSetup, Tracing};

/// The main thread, until a child is followed. Its ID is beyond any of Linux, so that no real process is looked at.
pub const MAIN: ThreadId = ThreadId(5_000_000);
/// Another thread, or a child.
pub const OTHER: ThreadId = ThreadId(5_000_001);
/// Where the loop starts, and where every thread stops.
pub const LOOP: Address = Address(0x1000);

/// A test's side of a fake process.
#[derive(Clone, Default)]
pub struct Script(Rc<RefCell<Shared>>);

#[derive(Default)]
struct Shared {
    stops: VecDeque<Stop>,
    log: Vec<String>,
    other_threads: Vec<ThreadId>,
    allows_epochs: bool,
}

impl Script {
    /// Returns a stopped process that follows this script.
    pub fn process(&self, is_attached: bool) -> Box<dyn Process> {
        let (nop, branch_back) = (0xd503_201f_u32, 0x17ff_ffff_u32);
        let program = [nop, branch_back].map(u32::to_le_bytes).concat();
        let code = AddressSpace::new([Mapping::of_bytes(LOOP, program.into())]);
        Box::new(FakeProcess {
            script: self.clone(),
            id: MAIN.0,
            is_attached,
            is_traced: false,
            has_epochs: false,
            is_in_epoch: false,
            is_between_epochs: false,
            code,
        })
    }

    /// Adds a stop for a later wait to return. With none left, the process is still running.
    pub fn will_stop(&self, thread: ThreadId, reason: StopReason) {
        self.0.borrow_mut().stops.push_back(Stop { thread, reason });
    }

    /// Gives its recordings epochs, each of which ends at a wait that has no stop to return.
    pub fn allow_epochs(&self) {
        self.0.borrow_mut().allows_epochs = true;
    }

    /// Sets which threads there are besides the main one.
    pub fn set_other_threads(&self, threads: &[ThreadId]) {
        self.0.borrow_mut().other_threads = threads.to_vec();
    }

    /// Returns what the process has been asked to do since the last call.
    pub fn take_log(&self) -> Vec<String> {
        std::mem::take(&mut self.0.borrow_mut().log)
    }

    fn log(&self, line: impl ToString) -> Result<()> {
        self.0.borrow_mut().log.push(line.to_string());
        Ok(())
    }
}

struct FakeProcess {
    script: Script,
    id: u32,
    is_attached: bool,
    is_traced: bool,
    has_epochs: bool,
    is_in_epoch: bool,
    is_between_epochs: bool,
    code: Arc<AddressSpace>,
}

impl ProcessInfo for FakeProcess {
    fn id(&self) -> u32 {
        self.id
    }

    fn architecture(&self) -> Architecture {
        Architecture::AArch64 { pointer_authentication: false }
    }

    fn is_attached(&self) -> bool {
        self.is_attached
    }

    fn threads(&mut self) -> Vec<Thread> {
        let ids = [ThreadId(self.id)].into_iter().chain(self.script.0.borrow().other_threads.clone());
        ids.map(|id| Thread { id, name: format!("thread-{id}") }).collect()
    }

    fn registers(&mut self, _: ThreadId) -> Result<Registers> {
        let mut registers = Registers::default();
        registers.set(aarch64::PC, LOOP.0);
        Ok(registers)
    }

    fn read_memory(&mut self, _: Address, _: &mut [u8]) -> usize {
        0
    }

    fn areas(&mut self) -> Vec<Area> {
        Vec::new()
    }

    fn signal_info(&mut self, _: ThreadId) -> Result<Vec<u8>> {
        Err(Error::Unsupported)
    }

    fn thread_local_address(&mut self, _: ThreadId, _: Address, _: u64) -> Result<Address> {
        Err(Error::Unsupported)
    }

    fn executable(&mut self) -> Option<PathBuf> {
        Some("/program".into())
    }

    fn auxv(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn libraries(&mut self) -> Result<LibraryList> {
        Ok(LibraryList::default())
    }

    fn open_file(&mut self, _: &Path) -> Result<Box<dyn OpenFile>> {
        Err(Error::Unsupported)
    }

    fn read_link(&mut self, _: &Path) -> Result<PathBuf> {
        Err(Error::Unsupported)
    }

    fn code(&mut self) -> Arc<AddressSpace> {
        self.code.clone()
    }
}

impl Control for FakeProcess {
    fn write_register(&mut self, _: ThreadId, _: Register, _: u128) -> Result<()> {
        Err(Error::Unsupported)
    }

    fn write_memory(&mut self, _: Address, _: &[u8]) -> Result<()> {
        Err(Error::Unsupported)
    }

    fn insert_breakpoint(&mut self, _: Breakpoint) -> Result<()> {
        self.script.log("insert")
    }

    fn remove_breakpoint(&mut self, _: Breakpoint) -> Result<()> {
        self.script.log("remove")
    }

    fn resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Result<()> {
        let mut line = String::from(if others_continue { "resume all" } else { "resume" });
        for (thread, action) in actions {
            let thread = if *thread == MAIN { "main" } else { "other" };
            line += &match action {
                Action::Continue(None) => format!(", {thread} continues"),
                Action::Continue(Some(Signal(signal))) => format!(", {thread} takes signal {signal}"),
                Action::Step(_) | Action::RangeStep(_) => format!(", {thread} steps"),
            };
        }
        self.script.log(line)
    }

    fn wait(&mut self, _: Duration) -> Result<Option<Stop>> {
        let stop = self.script.0.borrow_mut().stops.pop_front();
        self.is_between_epochs = self.is_in_epoch && stop.is_none();
        Ok(stop)
    }

    fn interrupt(&mut self) -> Result<()> {
        self.script.will_stop(ThreadId(self.id), StopReason::Signal(Signal::INT));
        self.script.log("interrupt")
    }

    fn pass_signals(&mut self, signals: &[Signal]) {
        let _ = self.script.log(format_args!("pass {} signals", signals.len()));
    }

    fn report_events(&mut self, wanted: bool) -> Result<()> {
        self.script.log(if wanted { "report forks" } else { "ignore forks" })
    }

    fn follow_child(&mut self, child: u32) -> Result<()> {
        self.id = child;
        self.is_traced = false;
        self.script.log("follow")
    }

    fn take_warnings(&mut self) -> Vec<String> {
        Vec::new()
    }

    fn detach(&mut self) -> Result<()> {
        self.script.log("detach")
    }

    fn kill(&mut self) -> Result<()> {
        self.script.log("kill")
    }
}

impl Tracing for FakeProcess {
    fn sinks(&self) -> Vec<String> {
        Vec::new()
    }

    fn start_trace(&mut self, options: &TraceOptions) -> Result<TraceSetup> {
        self.has_epochs = self.script.0.borrow().allows_epochs && !options.values_off;
        self.is_traced = true;
        self.script.log("start trace")?;
        Ok(TraceSetup {
            source: "a fake".into(),
            sink: "nowhere".into(),
            buffer_size: 1024,
            wrap_advice: String::new(),
            mode: None,
            notes: Vec::new(),
            has_epochs: self.has_epochs,
            cost: None,
            board_memory: None,
            threads: Some(vec![ThreadId(self.id)]),
        })
    }

    fn stop_trace(&mut self) {
        self.is_traced = false;
        let _ = self.script.log("stop trace");
    }

    fn take_trace(&mut self) -> Vec<Entry> {
        const SYNC: &[u8] = b"\0\0\0\0\0\0\0\0\0\0\0\x80\x01\x01\0";
        const TRACE_ON_AT_LOOP: &[u8] = b"\x04\x85\0\x08\0\0\0\0\0\0\x30";
        const TWO_TAKEN_BRANCHES: &[u8] = b"\xf7\xf7";
        if !self.is_traced {
            return Vec::new();
        }
        let (trcidr0, trcidr1, trcidr2) = (0x2800_0ea1, 0x4100_f403, 0x488);
        let config = etm4::Config { trcconfigr: 1, trcidr0, trcidr1, trcidr2, trcidr8: 0, trcdevarch: 0 };
        let tracer = Tracer { id: TraceId(0x10), protocol: Protocol::Etm4(config) };
        vec![Entry::Trace(Chunk {
            bytes: [SYNC, TRACE_ON_AT_LOOP, TWO_TAKEN_BRANCHES].concat().into(),
            framing: Framing::Raw(tracer.id),
            tracers: [tracer].into(),
            code: Arc::new(self.code.clone()),
            thread: Some(ThreadId(self.id)),
            loss: None,
        })]
    }

    fn begin_epoch(&mut self, _: EpochLength) {
        self.is_in_epoch = self.has_epochs;
    }

    fn is_between_epochs(&self) -> bool {
        self.is_between_epochs
    }

    fn log_state(&self) -> Option<LogState> {
        self.has_epochs.then(LogState::default)
    }

    fn exited_threads(&self) -> &[Thread] {
        &[]
    }
}

//! Presents a [`Target`] to `gdbstub`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::ffi::OsStr;
use std::fmt::Write;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use etmdb_core::{Action, LibraryList, OpenFile, Thread, ThreadId, remote_signals};
use gdbstub::common::{Pid, Signal, Tid};
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::base::reverse_exec::{ReverseCont, ReverseContOps, ReverseStep, ReverseStepOps};
use gdbstub::target::ext::extended_mode::*;
use gdbstub::target::ext::target_description_xml_override::*;
use gdbstub::target::ext::{auxv, breakpoints, exec_file, host_io, libraries};
use gdbstub::target::{TargetError, TargetResult};

use crate::family::Family;
use crate::layout::{AnyArchitecture, Bytes, Layout};
use crate::selection::SelectionTracker;
use crate::{ClientKind, Error, Resume, Target};

pub struct Adapter<'a> {
    /// In a cell because `gdbstub` asks for some objects through a shared reference.
    target: RefCell<&'a mut dyn Target>,
    pub layout: Layout,
    /// The thread whose registers GDB last asked for, or that last stopped.
    pub selected: ThreadId,
    pub selection: SelectionTracker,
    /// The thread whose registers GDB may not read, beyond those that came with its stop.
    pub guarded: Option<ThreadId>,
    /// The thread that GDB last named to move alone, as it does to step one that is not selected off a breakpoint.
    pub resumed: Option<ThreadId>,
    /// The thread that was selected before such a step. GDB goes on to move it backwards without naming it again.
    pub waiting: Option<ThreadId>,
    pub files: HashMap<u32, Box<dyn OpenFile>>,
    /// Whether GDB last chose the file system of the process, rather than that of the server.
    pub reads_for_process: bool,
    /// Whether GDB stays connected when the process is gone.
    pub is_extended: bool,
    /// Whether the client can be told that no resumed thread is left.
    pub takes_no_resumed: bool,
    pub client: ClientKind,
    /// Why the `run` or `attach` that is being answered has failed. `gdbstub` would send only a number.
    pub refusal: Option<Error>,
    /// What GDB has asked for and the server has yet to start.
    pub request: Option<Resume>,
    pub family: Family,
    actions: Vec<(ThreadId, Action)>,
    others_continue: bool,
}

impl<'a> Adapter<'a> {
    pub fn new(target: &'a mut dyn Target) -> Self {
        Self {
            layout: Layout::new(target.architecture()),
            selected: target.current_thread(),
            selection: SelectionTracker::new(target.current_thread()),
            target: RefCell::new(target),
            guarded: None,
            resumed: None,
            waiting: None,
            files: HashMap::new(),
            reads_for_process: false,
            is_extended: false,
            takes_no_resumed: false,
            client: ClientKind::Other,
            refusal: None,
            request: None,
            family: Family::default(),
            actions: Vec::new(),
            others_continue: true,
        }
    }

    pub fn meet_process(&mut self) {
        self.family.has_events = self.family.has_events && self.target().report_events().is_ok();
        self.layout = Layout::new(self.target().architecture());
        let thread = self.target().current_thread();
        self.select(thread);
    }

    pub fn meet_client(&mut self, kind: ClientKind) {
        self.client = kind;
        self.target().meet_client(kind);
    }

    /// Takes note that GDB selects this thread, as it does at a stop.
    pub fn select(&mut self, thread: ThreadId) {
        self.selected = thread;
        self.selection = SelectionTracker::new(thread);
        self.guarded = None;
    }

    /// Keeps the reason for a failure to start a process, so that the reply can give it.
    fn meet_new_process(&mut self, outcome: crate::Result<()>) -> TargetResult<(), Self> {
        if let Err(error) = outcome {
            self.refusal = Some(error);
            return Err(TargetError::NonFatal);
        }
        self.meet_process();
        Ok(())
    }

    pub fn target(&mut self) -> &mut dyn Target {
        *self.target.get_mut()
    }

    /// The selected thread, unless that is another process's.
    pub fn own_thread(&mut self) -> ThreadId {
        if self.family.has(self.selected.0) {
            self.selected = self.target().current_thread();
        }
        self.selected
    }

    pub fn threads_xml(&mut self, threads: &[Thread]) -> String {
        // GDB asks whenever it goes back to its prompt.
        self.waiting = None;
        let process = self.target().process_id();
        let mut xml = String::from("<threads>");
        for thread in threads {
            let name =
                if thread.name.is_empty() { String::new() } else { format!(r#" name="{}""#, escape(&thread.name)) };
            let _ = write!(xml, r#"<thread id="p{process:x}.{:x}"{name}"#, thread.id.0);
            xml += &self
                .target()
                .thread_state(thread.id)
                .map_or("/>".into(), |text| format!(">{}</thread>", escape(&text)));
        }
        xml + "</threads>"
    }

    fn act(&mut self, tid: Tid, action: Action) -> Result<(), Infallible> {
        self.actions.push((thread(tid), action));
        Ok(())
    }
}

fn thread(tid: Tid) -> ThreadId {
    ThreadId(tid.get() as u32)
}

pub fn nonzero(id: u32) -> NonZeroUsize {
    NonZeroUsize::new(id as usize).unwrap_or(NonZeroUsize::MIN)
}

fn signal(signal: Option<Signal>) -> Option<etmdb_core::Signal> {
    remote_signals::from_gdb(signal?.0)
}

impl From<Error> for TargetError<Infallible> {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => Self::Io(error),
            _ => Self::NonFatal,
        }
    }
}

/// Whether this is GDB's read of the tag on the SVE record of a signal frame. Given no SVE registers, GDB 13 would read
/// it for ever. If it cannot, it stops there, having already seen the record that holds the V registers.
fn is_sve_context(address: u64, bytes: &[u8]) -> bool {
    const SVE_MAGIC: u32 = 0x5356_4501;
    address.is_multiple_of(16) && bytes == SVE_MAGIC.to_le_bytes()
}

/// Copies a window of an object, as `qXfer` reads it.
fn window(object: &[u8], offset: u64, length: usize, buffer: &mut [u8]) -> usize {
    let rest = object.get(offset as usize..).unwrap_or_default();
    let length = length.min(rest.len()).min(buffer.len());
    buffer[..length].copy_from_slice(&rest[..length]);
    length
}

/// Text for an XML attribute. XML cannot carry control characters at all.
fn escape(text: &str) -> String {
    text.chars().fold(String::new(), |mut xml, character| {
        match character {
            '&' | '<' | '>' | '"' => drop(write!(xml, "&#{};", u32::from(character))),
            _ if character.is_control() => xml.push('?'),
            _ => xml.push(character),
        }
        xml
    })
}

fn libraries_xml(list: &LibraryList) -> String {
    let main = list.main_link_map.map(|address| format!(r#" main-lm="{address:#x}""#)).unwrap_or_default();
    let mut xml = format!(r#"<library-list-svr4 version="1.0"{main}>"#);
    for library in &list.libraries {
        let name = escape(&library.path.to_string_lossy());
        let _ = write!(
            xml,
            r#"<library name="{name}" lm="{:#x}" l_addr="{:#x}" l_ld="{:#x}" lmid="0x0"/>"#,
            library.link_map, library.bias, library.dynamic
        );
    }
    xml + "</library-list-svr4>"
}

/// Declares that an extension of `gdbstub` is implemented.
macro_rules! supports {
    ($($method:ident: $ops:ty),* $(,)?) => {
        $(fn $method(&mut self) -> Option<$ops> {
            Some(self)
        })*
    };
}
pub(crate) use supports;

impl gdbstub::target::Target for Adapter<'_> {
    type Arch = AnyArchitecture;
    type Error = Infallible;

    fn base_ops(&mut self) -> BaseOps<'_, Self::Arch, Self::Error> {
        BaseOps::MultiThread(self)
    }

    supports! {
        support_auxv: auxv::AuxvOps<'_, Self>,
        support_breakpoints: breakpoints::BreakpointsOps<'_, Self>,
        support_exec_file: exec_file::ExecFileOps<'_, Self>,
        support_extended_mode: ExtendedModeOps<'_, Self>,
        support_host_io: host_io::HostIoOps<'_, Self>,
        support_libraries_svr4: libraries::LibrariesSvr4Ops<'_, Self>,
        support_target_description_xml_override: TargetDescriptionXmlOverrideOps<'_, Self>,
    }

    fn use_fork_stop_reason(&self) -> bool {
        false
    }

    fn use_vfork_stop_reason(&self) -> bool {
        false
    }

    fn use_vforkdone_stop_reason(&self) -> bool {
        false
    }

    fn use_lldb_register_info(&self) -> bool {
        false
    }
}

impl MultiThreadBase for Adapter<'_> {
    fn read_registers(&mut self, bytes: &mut Bytes, tid: Tid) -> TargetResult<(), Self> {
        let registers = self.target().read_registers(thread(tid))?;
        *bytes = self.layout.serialize(&registers);
        Ok(())
    }

    fn write_registers(&mut self, bytes: &Bytes, tid: Tid) -> TargetResult<(), Self> {
        let target = self.target.get_mut();
        let old = target.read_registers(thread(tid))?;
        for (register, value) in
            self.layout.deserialize(bytes).filter(|&(register, value)| old.get(register) != Some(value))
        {
            target.write_register(thread(tid), register, value)?;
        }
        Ok(())
    }

    fn read_addrs(&mut self, address: u64, buffer: &mut [u8], tid: Tid) -> TargetResult<usize, Self> {
        // An empty reply would tell GDB that the packet is unknown.
        match self.target().read_memory(thread(tid), address, buffer) {
            0 => Err(TargetError::NonFatal),
            length if is_sve_context(address, &buffer[..length]) => Err(TargetError::NonFatal),
            length => Ok(length),
        }
    }

    fn write_addrs(&mut self, address: u64, bytes: &[u8], _: Tid) -> TargetResult<(), Self> {
        if self.family.selected.is_some() {
            return Err(TargetError::NonFatal);
        }
        // GDB probes for binary writes with an empty one.
        if bytes.is_empty() { Ok(()) } else { Ok(self.target().write_memory(address, bytes)?) }
    }

    fn list_active_threads(&mut self, each: &mut dyn FnMut(Tid)) -> Result<(), Infallible> {
        // `gdbstub` takes the first for the current thread.
        let (current, mut threads) = (self.target().current_thread(), self.target().threads());
        threads.sort_by_key(|thread| thread.id != current);
        threads.iter().for_each(|thread| each(nonzero(thread.id.0)));
        Ok(())
    }

    supports! {
        support_resume: MultiThreadResumeOps<'_, Self>,
    }
}

impl MultiThreadResume for Adapter<'_> {
    fn resume(&mut self) -> Result<(), Infallible> {
        let actions = std::mem::take(&mut self.actions);
        self.request = Some(Resume::Forward { actions, others_continue: self.others_continue });
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<(), Infallible> {
        self.actions.clear();
        self.others_continue = true;
        Ok(())
    }

    fn set_resume_action_continue(&mut self, tid: Tid, with: Option<Signal>) -> Result<(), Infallible> {
        self.act(tid, Action::Continue(signal(with)))
    }

    supports! {
        support_range_step: MultiThreadRangeSteppingOps<'_, Self>,
        support_reverse_cont: ReverseContOps<'_, Tid, Self>,
        support_reverse_step: ReverseStepOps<'_, Tid, Self>,
        support_scheduler_locking: MultiThreadSchedulerLockingOps<'_, Self>,
        support_single_step: MultiThreadSingleStepOps<'_, Self>,
    }
}

impl MultiThreadSingleStep for Adapter<'_> {
    fn set_resume_action_step(&mut self, tid: Tid, with: Option<Signal>) -> Result<(), Infallible> {
        self.act(tid, Action::Step(signal(with)))
    }
}

impl MultiThreadRangeStepping for Adapter<'_> {
    fn set_resume_action_range_step(&mut self, tid: Tid, start: u64, end: u64) -> Result<(), Infallible> {
        self.act(tid, Action::RangeStep(start..end))
    }
}

impl MultiThreadSchedulerLocking for Adapter<'_> {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<(), Infallible> {
        self.others_continue = false;
        Ok(())
    }
}

/// The filter has already made the request.
impl ReverseCont<Tid> for Adapter<'_> {
    fn reverse_cont(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

/// The filter has already made the request.
impl ReverseStep<Tid> for Adapter<'_> {
    fn reverse_step(&mut self, _: Tid) -> Result<(), Infallible> {
        Ok(())
    }
}

impl breakpoints::Breakpoints for Adapter<'_> {
    supports! {
        support_hw_breakpoint: breakpoints::HwBreakpointOps<'_, Self>,
        support_hw_watchpoint: breakpoints::HwWatchpointOps<'_, Self>,
        support_sw_breakpoint: breakpoints::SwBreakpointOps<'_, Self>,
    }
}

/// `gdbstub` reports these kinds of stop only if it can set them. The filter does that, so only bad packets get here.
macro_rules! refuses {
    ($extension:ident: $($method:ident($($argument:ty),*)),*) => {
        impl breakpoints::$extension for Adapter<'_> {
            $(fn $method(&mut self, $(_: $argument),*) -> TargetResult<bool, Self> {
                Ok(false)
            })*
        }
    };
}
refuses!(SwBreakpoint: add_sw_breakpoint(u64, usize), remove_sw_breakpoint(u64, usize));
refuses!(HwBreakpoint: add_hw_breakpoint(u64, usize), remove_hw_breakpoint(u64, usize));
refuses!(HwWatchpoint: add_hw_watchpoint(u64, u64, breakpoints::WatchKind), remove_hw_watchpoint(u64, u64, breakpoints::WatchKind));

/// Only with this does `gdbstub` tell GDB the real process number, and whether it was attached.
impl ExtendedMode for Adapter<'_> {
    fn on_start(&mut self) -> Result<(), Infallible> {
        self.is_extended = true;
        Ok(())
    }

    fn run(&mut self, program: Option<&[u8]>, args: Args<'_, '_>) -> TargetResult<Pid, Self> {
        let args: Vec<_> = args.map(|arg| OsStr::from_bytes(arg).to_owned()).collect();
        let outcome = self.target().run(program.map(|name| Path::new(OsStr::from_bytes(name))), &args);
        self.meet_new_process(outcome)?;
        Ok(nonzero(self.target().process_id()))
    }

    fn attach(&mut self, process: Pid) -> TargetResult<(), Self> {
        let outcome = self.target().attach(process.get().try_into().map_err(|_| TargetError::NonFatal)?);
        self.meet_new_process(outcome)
    }

    fn query_if_attached(&mut self, _: Pid) -> TargetResult<AttachKind, Self> {
        Ok(if self.target().is_attached() { AttachKind::Attach } else { AttachKind::Run })
    }

    fn kill(&mut self, _: Option<Pid>) -> TargetResult<ShouldTerminate, Self> {
        self.target().kill()?;
        Ok(if self.is_extended || self.family.has_parents() { ShouldTerminate::No } else { ShouldTerminate::Yes })
    }

    fn restart(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    supports!(support_current_active_pid: CurrentActivePidOps<'_, Self>);
}

impl CurrentActivePid for Adapter<'_> {
    fn current_active_pid(&mut self) -> Result<Pid, Infallible> {
        Ok(nonzero(self.family.selected.unwrap_or(self.target().process_id())))
    }
}

impl TargetDescriptionXmlOverride for Adapter<'_> {
    fn target_description_xml(
        &self,
        _: &[u8],
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        Ok(window(self.layout.xml.as_bytes(), offset, length, buffer))
    }
}

impl auxv::Auxv for Adapter<'_> {
    fn get_auxv(&self, offset: u64, length: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        Ok(window(&self.target.borrow_mut().auxv()?, offset, length, buffer))
    }
}

impl exec_file::ExecFile for Adapter<'_> {
    fn get_exec_file(
        &self,
        _: Option<Pid>,
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let path = self.target.borrow_mut().executable().ok_or(TargetError::NonFatal)?;
        Ok(window(path.as_os_str().as_bytes(), offset, length, buffer))
    }
}

impl libraries::LibrariesSvr4 for Adapter<'_> {
    fn get_libraries_svr4(&self, offset: u64, length: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        Ok(window(libraries_xml(&self.target.borrow_mut().libraries()?).as_bytes(), offset, length, buffer))
    }
}

//! The extension traits of `gdbstub`, through which it asks a [`Session`] for what the client wants.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use etmdb_core::{Action, Breakpoint, CaughtCalls, Stop, StopReason, ThreadId, Watch, remote_signals};
use gdbstub::common::{Pid, Signal, Tid};
use gdbstub::stub::MultiThreadStopReason;
use gdbstub::target::ext::base::BaseOps;
use gdbstub::target::ext::base::multithread::*;
use gdbstub::target::ext::base::reverse_exec::{
    ReplayLogPosition, ReverseCont, ReverseContOps, ReverseStep, ReverseStepOps,
};
use gdbstub::target::ext::breakpoints::WatchKind;
use gdbstub::target::ext::catch_syscalls::{CatchSyscallPosition, CatchSyscalls, CatchSyscallsOps, SyscallNumbers};
use gdbstub::target::ext::extended_mode::*;
use gdbstub::target::ext::target_description_xml_override::*;
use gdbstub::target::ext::{auxv, breakpoints, exec_file, host_io, libraries};
use gdbstub::target::{TargetError, TargetResult};

use crate::layout::{AnyArchitecture, RegisterBytes};
use crate::session::{ErrorReply, Session};
use crate::{ClientKind, Error, Resume, xml};

fn thread(tid: Tid) -> ThreadId {
    ThreadId(tid.get() as u32)
}

/// Returns a thread's or a process's number as `gdbstub` takes it.
fn nonzero(id: u32) -> NonZeroUsize {
    NonZeroUsize::new(id as usize).unwrap_or(NonZeroUsize::MIN)
}

fn signal(signal: Option<Signal>) -> Option<etmdb_core::Signal> {
    remote_signals::from_remote(signal?.0)
}

/// Returns a stop as `gdbstub` reports it.
pub fn stop_reason(stop: Stop) -> MultiThreadStopReason<u64> {
    use MultiThreadStopReason as Gdb;
    let tid = nonzero(stop.thread.0);
    let signal = |signal| Signal(remote_signals::to_remote(signal));
    match stop.reason {
        // `DoneStep` would not name the thread.
        StopReason::Stepped => Gdb::SignalWithThread { tid, signal: Signal::SIGTRAP },
        // `workarounds` adds the field that says which of these it is.
        StopReason::Forked(_) | StopReason::Vforked(_) | StopReason::VforkDone | StopReason::Executed => {
            Gdb::SignalWithThread { tid, signal: Signal::SIGTRAP }
        }
        StopReason::SoftwareBreakpoint => Gdb::SwBreak(tid),
        StopReason::HardwareBreakpoint => Gdb::HwBreak(tid),
        StopReason::Watchpoint(Watch::Write, addr) => Gdb::Watch { tid, kind: WatchKind::Write, addr },
        StopReason::Watchpoint(Watch::Read, addr) => Gdb::Watch { tid, kind: WatchKind::Read, addr },
        StopReason::Watchpoint(Watch::Access, addr) => Gdb::Watch { tid, kind: WatchKind::ReadWrite, addr },
        StopReason::Signal(number) => Gdb::SignalWithThread { tid, signal: signal(number) },
        StopReason::CallEntered(number) => {
            Gdb::CatchSyscall { tid: Some(tid), number, position: CatchSyscallPosition::Entry }
        }
        StopReason::CallReturned(number) => {
            Gdb::CatchSyscall { tid: Some(tid), number, position: CatchSyscallPosition::Return }
        }
        StopReason::NoneResumed => Gdb::SignalWithThread { tid, signal: Signal::SIGZERO },
        StopReason::LibrariesChanged => Gdb::Library(tid),
        StopReason::HistoryBegin => Gdb::ReplayLog { tid: Some(tid), pos: ReplayLogPosition::Begin },
        StopReason::HistoryEnd => Gdb::ReplayLog { tid: Some(tid), pos: ReplayLogPosition::End },
        StopReason::Exited(status) => Gdb::Exited(status),
        StopReason::Killed(number) => Gdb::Terminated(signal(number)),
    }
}

/// Fails the packet in hand, with a reply that `workarounds` sends in place of `gdbstub`'s error number.
fn fail<'a, T>(session: &mut Session<'a>, reply: ErrorReply) -> TargetResult<T, Session<'a>> {
    session.error_reply = Some(reply);
    Err(TargetError::NonFatal)
}

impl From<Error> for TargetError<Infallible> {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => Self::Io(error),
            _ => Self::NonFatal,
        }
    }
}

/// Returns whether this is GDB's read of the tag on the SVE record of a signal frame. Given no SVE registers, GDB 13
/// would read it for ever. If it cannot, it stops there, having already seen the record that holds the V registers.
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

/// Declares that an extension of `gdbstub` is implemented.
macro_rules! supports {
    ($($method:ident: $ops:ty),* $(,)?) => {
        $(fn $method(&mut self) -> Option<$ops> {
            Some(self)
        })*
    };
}
pub(crate) use supports;

impl gdbstub::target::Target for Session<'_> {
    type Arch = AnyArchitecture;
    type Error = Infallible;

    fn base_ops(&mut self) -> BaseOps<'_, Self::Arch, Self::Error> {
        BaseOps::MultiThread(self)
    }

    supports! {
        support_auxv: auxv::AuxvOps<'_, Self>,
        support_breakpoints: breakpoints::BreakpointsOps<'_, Self>,
        support_catch_syscalls: CatchSyscallsOps<'_, Self>,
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

impl MultiThreadBase for Session<'_> {
    fn read_registers(&mut self, bytes: &mut RegisterBytes, tid: Tid) -> TargetResult<(), Self> {
        if let Err(error) = self.note_register_read() {
            return fail(self, ErrorReply::Text(error.to_string()));
        }
        let registers = self.target().read_registers(thread(tid))?;
        *bytes = self.layout.serialize(&registers);
        Ok(())
    }

    fn write_registers(&mut self, bytes: &RegisterBytes, tid: Tid) -> TargetResult<(), Self> {
        let old = self.target().read_registers(thread(tid))?;
        for (register, value) in self.layout.deserialize(bytes) {
            if old.get(register) != Some(value) {
                self.target().write_register(thread(tid), register, value)?;
            }
        }
        Ok(())
    }

    fn read_addrs(&mut self, address: u64, buffer: &mut [u8], tid: Tid) -> TargetResult<usize, Self> {
        if self.client.kind == ClientKind::Gdb {
            self.selection.note_read(self.selected);
        }
        // An empty reply would tell GDB that the packet is unknown.
        match self.target().read_memory(thread(tid), address, buffer) {
            0 => Err(TargetError::NonFatal),
            length if is_sve_context(address, &buffer[..length]) => Err(TargetError::NonFatal),
            length => Ok(length),
        }
    }

    fn write_addrs(&mut self, address: u64, bytes: &[u8], tid: Tid) -> TargetResult<(), Self> {
        if self.relatives.selected().is_some() {
            return Err(TargetError::NonFatal);
        }
        // GDB probes for binary writes with an empty one.
        if bytes.is_empty() { Ok(()) } else { Ok(self.target().write_memory(thread(tid), address, bytes)?) }
    }

    fn list_active_threads(&mut self, each: &mut dyn FnMut(Tid)) -> Result<(), Infallible> {
        // `gdbstub` takes the first for the current thread.
        let current = self.target().current_thread();
        let mut threads = self.target().threads();
        threads.sort_by_key(|thread| thread.id != current);
        for thread in threads {
            each(nonzero(thread.id.0));
        }
        Ok(())
    }

    supports! {
        support_resume: MultiThreadResumeOps<'_, Self>,
    }
}

impl MultiThreadResume for Session<'_> {
    fn resume(&mut self) -> Result<(), Infallible> {
        self.resume.request_forward();
        Ok(())
    }

    fn clear_resume_actions(&mut self) -> Result<(), Infallible> {
        self.resume.clear_actions();
        Ok(())
    }

    fn set_resume_action_continue(&mut self, tid: Tid, with: Option<Signal>) -> Result<(), Infallible> {
        self.resume.add_action(thread(tid), Action::Continue(signal(with)));
        Ok(())
    }

    supports! {
        support_range_step: MultiThreadRangeSteppingOps<'_, Self>,
        support_reverse_cont: ReverseContOps<'_, Tid, Self>,
        support_reverse_step: ReverseStepOps<'_, Tid, Self>,
        support_scheduler_locking: MultiThreadSchedulerLockingOps<'_, Self>,
        support_single_step: MultiThreadSingleStepOps<'_, Self>,
    }
}

impl MultiThreadSingleStep for Session<'_> {
    fn set_resume_action_step(&mut self, tid: Tid, with: Option<Signal>) -> Result<(), Infallible> {
        self.resume.add_action(thread(tid), Action::Step(signal(with)));
        Ok(())
    }
}

impl MultiThreadRangeStepping for Session<'_> {
    fn set_resume_action_range_step(&mut self, tid: Tid, start: u64, end: u64) -> Result<(), Infallible> {
        self.resume.add_action(thread(tid), Action::RangeStep(start..end));
        Ok(())
    }
}

impl MultiThreadSchedulerLocking for Session<'_> {
    fn set_resume_action_scheduler_lock(&mut self) -> Result<(), Infallible> {
        self.resume.lock_scheduler();
        Ok(())
    }
}

impl ReverseCont<Tid> for Session<'_> {
    fn reverse_cont(&mut self) -> Result<(), Infallible> {
        // A `bs` arrives here too, with its request already made: see the table in `workarounds`.
        if !self.resume.has_request() {
            self.resume.request_reverse(Resume::ReverseContinue, self.selected);
        }
        Ok(())
    }
}

/// `gdbstub` offers `bs` to the client only if this is implemented.
impl ReverseStep<Tid> for Session<'_> {
    fn reverse_step(&mut self, _: Tid) -> Result<(), Infallible> {
        self.resume.request_reverse(Resume::ReverseStep, self.selected);
        Ok(())
    }
}

impl breakpoints::Breakpoints for Session<'_> {
    supports! {
        support_hw_breakpoint: breakpoints::HwBreakpointOps<'_, Self>,
        support_hw_watchpoint: breakpoints::HwWatchpointOps<'_, Self>,
        support_sw_breakpoint: breakpoints::SwBreakpointOps<'_, Self>,
    }
}

impl breakpoints::SwBreakpoint for Session<'_> {
    fn add_sw_breakpoint(&mut self, address: u64, length: usize) -> TargetResult<bool, Self> {
        change_breakpoint(self, software_breakpoint(address, length), true)
    }

    fn remove_sw_breakpoint(&mut self, address: u64, length: usize) -> TargetResult<bool, Self> {
        change_breakpoint(self, software_breakpoint(address, length), false)
    }
}

impl breakpoints::HwBreakpoint for Session<'_> {
    fn add_hw_breakpoint(&mut self, address: u64, length: usize) -> TargetResult<bool, Self> {
        change_breakpoint(self, hardware_breakpoint(address, length), true)
    }

    fn remove_hw_breakpoint(&mut self, address: u64, length: usize) -> TargetResult<bool, Self> {
        change_breakpoint(self, hardware_breakpoint(address, length), false)
    }
}

impl breakpoints::HwWatchpoint for Session<'_> {
    fn add_hw_watchpoint(&mut self, address: u64, length: u64, kind: WatchKind) -> TargetResult<bool, Self> {
        change_breakpoint(self, watchpoint(address, length, kind), true)
    }

    fn remove_hw_watchpoint(&mut self, address: u64, length: u64, kind: WatchKind) -> TargetResult<bool, Self> {
        change_breakpoint(self, watchpoint(address, length, kind), false)
    }
}

impl CatchSyscalls for Session<'_> {
    fn enable_catch_syscalls(&mut self, filter: Option<SyscallNumbers<'_, u64>>) -> TargetResult<(), Self> {
        let calls = filter.map_or(CaughtCalls::All, |numbers| CaughtCalls::Only(numbers.collect()));
        Ok(self.target().catch_calls(calls)?)
    }

    fn disable_catch_syscalls(&mut self) -> TargetResult<(), Self> {
        Ok(self.target().catch_calls(CaughtCalls::None)?)
    }
}

fn software_breakpoint(address: u64, length: usize) -> Option<Breakpoint> {
    address.checked_add(length as u64)?;
    Some(Breakpoint::Software { address, length: length.try_into().ok()? })
}

fn hardware_breakpoint(address: u64, length: usize) -> Option<Breakpoint> {
    address.checked_add(length as u64)?;
    Some(Breakpoint::Hardware { address, length: length.try_into().ok()? })
}

fn watchpoint(address: u64, length: u64, kind: WatchKind) -> Option<Breakpoint> {
    address.checked_add(length)?;
    let watch = match kind {
        WatchKind::Write => Watch::Write,
        WatchKind::Read => Watch::Read,
        WatchKind::ReadWrite => Watch::Access,
    };
    Some(Breakpoint::Watchpoint { address, length, watch })
}

/// Inserts or removes a breakpoint. `None` stands for one whose length is impossible.
fn change_breakpoint<'a>(
    session: &mut Session<'a>,
    breakpoint: Option<Breakpoint>,
    is_wanted: bool,
) -> TargetResult<bool, Session<'a>> {
    let Some(breakpoint) = breakpoint else { return Ok(false) };
    match session.change_breakpoint(breakpoint, is_wanted) {
        Ok(()) => Ok(true),
        Err(Error::Unsupported) => fail(session, ErrorReply::Unsupported),
        // GDB shows a reason only for `hbreak`, and only what follows a second full stop.
        Err(Error::Failed(reason)) if is_wanted && session.client.kind == ClientKind::Gdb => {
            fail(session, ErrorReply::Text(format!("etmdb.{reason}")))
        }
        Err(_) => Err(TargetError::Errno(1)),
    }
}

/// Completes a `run` or an `attach`.
fn start_process<'a>(session: &mut Session<'a>, outcome: crate::Result<()>) -> TargetResult<(), Session<'a>> {
    if let Err(error) = outcome {
        return fail(session, ErrorReply::Text(error.to_string()));
    }
    session.note_new_process();
    Ok(())
}

/// `gdbstub` tells GDB the real process number, and whether it was attached, only if this is implemented.
impl ExtendedMode for Session<'_> {
    fn on_start(&mut self) -> Result<(), Infallible> {
        self.client.is_extended = true;
        Ok(())
    }

    fn run(&mut self, program: Option<&[u8]>, args: Args<'_, '_>) -> TargetResult<Pid, Self> {
        let args: Vec<_> = args.map(|arg| OsStr::from_bytes(arg).to_owned()).collect();
        let outcome = self.target().run(program.map(|name| Path::new(OsStr::from_bytes(name))), &args);
        start_process(self, outcome)?;
        Ok(nonzero(self.target().process_id()))
    }

    fn attach(&mut self, process: Pid) -> TargetResult<(), Self> {
        let outcome = self.target().attach(process.get().try_into().map_err(|_| TargetError::NonFatal)?);
        start_process(self, outcome)
    }

    fn query_if_attached(&mut self, _: Pid) -> TargetResult<AttachKind, Self> {
        Ok(if self.target().is_attached() { AttachKind::Attach } else { AttachKind::Run })
    }

    fn kill(&mut self, _: Option<Pid>) -> TargetResult<ShouldTerminate, Self> {
        self.target().kill()?;
        Ok(if self.client.is_extended || self.relatives.has_vfork_parents() {
            ShouldTerminate::No
        } else {
            ShouldTerminate::Yes
        })
    }

    fn restart(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    supports!(support_current_active_pid: CurrentActivePidOps<'_, Self>);
}

impl CurrentActivePid for Session<'_> {
    fn current_active_pid(&mut self) -> Result<Pid, Infallible> {
        Ok(nonzero(self.relatives.selected().unwrap_or(self.target().process_id())))
    }
}

impl TargetDescriptionXmlOverride for Session<'_> {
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

impl auxv::Auxv for Session<'_> {
    fn get_auxv(&self, offset: u64, length: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        Ok(window(&self.borrow_target().auxv()?, offset, length, buffer))
    }
}

impl exec_file::ExecFile for Session<'_> {
    fn get_exec_file(
        &self,
        _: Option<Pid>,
        offset: u64,
        length: usize,
        buffer: &mut [u8],
    ) -> TargetResult<usize, Self> {
        let path = self.borrow_target().executable().ok_or(TargetError::NonFatal)?;
        Ok(window(path.as_os_str().as_bytes(), offset, length, buffer))
    }
}

impl libraries::LibrariesSvr4 for Session<'_> {
    fn get_libraries_svr4(&self, offset: u64, length: usize, buffer: &mut [u8]) -> TargetResult<usize, Self> {
        Ok(window(xml::library_list(&self.borrow_target().libraries()?).as_bytes(), offset, length, buffer))
    }
}

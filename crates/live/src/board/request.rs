//! What can be asked of the process that makes the ptrace calls. It all can cross the guardian's channel.

use etmdb_core::{Action, Address, Architecture, Breakpoint, CaughtCalls, Register, Registers, Signal, ThreadId};
use serde::{Deserialize, Serialize};

use super::execution_state::ExecutionState;
use super::observer::Observer;
use super::registers;
use super::tracee::{Progress, Tracee};
use super::wakeup::Wakeup;
use crate::Result;
use crate::kernel_log::ThreadFacts;

/// An operation on the tracee. Its reply is [`Reply::Done`] unless it says otherwise.
#[derive(Serialize, Deserialize)]
pub enum TraceeRequest {
    /// The reply is [`Reply::Architecture`].
    Architecture,
    /// The reply is [`Reply::Registers`].
    ReadRegisters(ThreadId),
    WriteRegister(ThreadId, Register, u128),
    WriteMemory(u64, Vec<u8>),
    /// The reply is [`Reply::SignalInfo`].
    SignalInfo(ThreadId),
    /// The reply is [`Reply::ThreadFacts`].
    ThreadFacts,
    /// The reply is [`Reply::VectorLength`].
    VectorLength,
    /// The reply is [`Reply::UnderTraps`].
    UnderTraps,
    InsertBreakpoint(Breakpoint),
    RemoveBreakpoint(Breakpoint),
    PassSignals(Vec<Signal>),
    CatchCalls(CaughtCalls),
    Resume {
        actions: Vec<(ThreadId, Action)>,
        others_continue: bool,
        follows_calls: bool,
    },
    /// The reply is [`Reply::Progress`].
    Poll {
        wants_pause: bool,
    },
    EndPause,
    Interrupt,
    StopFirst,
    StopAll,
    ReportChildren(bool),
    /// Turns to this child, which is held.
    Follow(ThreadId),
    ReleaseRelative {
        process: ThreadId,
        kills: bool,
    },
    Detach,
    Kill,
}

/// The result of a [`TraceeRequest`].
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Architecture(Architecture),
    Registers(Registers),
    SignalInfo(Vec<u8>),
    ThreadFacts(Vec<ThreadFacts>),
    /// The length of an SVE vector in bytes, if the core has those.
    VectorLength(Option<u64>),
    /// The address of each trap, with the program's own bytes.
    UnderTraps(Vec<(u64, Vec<u8>)>),
    Progress(Progress),
}

impl TraceeRequest {
    pub fn execute(self, tracee: &mut Tracee, wakeup: &Wakeup, observer: &mut dyn Observer) -> Result<Reply> {
        let state = tracee.memory.state;
        match self {
            Self::Architecture => {
                return Ok(Reply::Architecture(registers::architecture(tracee.live_thread(), state)));
            }
            Self::ReadRegisters(thread) => return Ok(Reply::Registers(tracee.registers(thread)?)),
            Self::ThreadFacts => return Ok(Reply::ThreadFacts(tracee.thread_facts())),
            Self::VectorLength => return Ok(Reply::VectorLength(registers::vector_length(tracee.live_thread()))),
            Self::UnderTraps => return Ok(Reply::UnderTraps(tracee.memory.under_traps())),
            Self::SignalInfo(thread) => return Ok(Reply::SignalInfo(tracee.signal_info(thread)?.0.into())),
            Self::Poll { wants_pause } => return Ok(Reply::Progress(tracee.poll(wants_pause, wakeup, observer)?)),
            Self::EndPause => tracee.end_pause(observer)?,
            Self::WriteRegister(thread, register, value) => registers::write(thread, state, register, value)?,
            Self::WriteMemory(address, bytes) => tracee.memory.write(Address(address), &bytes)?,
            Self::InsertBreakpoint(breakpoint) => tracee.insert_breakpoint(breakpoint)?,
            Self::RemoveBreakpoint(breakpoint) => tracee.remove_breakpoint(breakpoint),
            Self::PassSignals(signals) => tracee.passed_signals = signals,
            Self::CatchCalls(calls) => tracee.catch_calls(calls),
            Self::Resume { actions, others_continue, follows_calls } => {
                tracee.follow_calls(follows_calls);
                tracee.resume(&actions, others_continue, observer)?;
            }
            Self::StopFirst => tracee.stop_first(observer)?,
            Self::Interrupt => tracee.interrupt(),
            Self::StopAll => tracee.stop_all(observer)?,
            Self::ReportChildren(wanted) => tracee.report_children(wanted, observer)?,
            Self::Follow(child) => tracee.follow(child, observer)?,
            Self::ReleaseRelative { process, kills } => tracee.release_relative(process, kills)?,
            Self::Detach => tracee.detach(observer)?,
            Self::Kill => tracee.kill(observer)?,
        }
        Ok(Reply::Done)
    }
}

/// Which process and threads are traced. Only a request changes that.
#[derive(Serialize, Deserialize)]
pub struct TraceeSummary {
    pub id: ThreadId,
    /// The main thread comes first, until it exits.
    pub threads: Vec<ThreadId>,
    /// A thread through which `/proc` shows the process.
    pub live_thread: ThreadId,
    pub state: ExecutionState,
}

impl TraceeSummary {
    pub fn of(tracee: &Tracee) -> Self {
        Self {
            id: tracee.id,
            threads: tracee.threads().collect(),
            live_thread: tracee.live_thread(),
            state: tracee.memory.state,
        }
    }
}

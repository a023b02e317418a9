//! What can be asked of the process that makes the ptrace calls. It all can cross the guardian's channel.

use etmdb_core::{Action, Address, Architecture, Breakpoint, Register, Registers, Signal, Stop, ThreadId};
use serde::{Deserialize, Serialize};

use super::execution_state::ExecutionState;
use super::observer::Observer;
use super::registers;
use super::tracee::Tracee;
use crate::Result;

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
    InsertBreakpoint(Breakpoint),
    RemoveBreakpoint(Breakpoint),
    PassSignals(Vec<Signal>),
    Resume {
        actions: Vec<(ThreadId, Action)>,
        others_continue: bool,
    },
    /// The reply is [`Reply::Progress`].
    Poll,
    Interrupt,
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
    Progress(Progress),
}

/// What a poll of the running process found.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    Stopped(Stop),
    /// There was an event, and so there may be more.
    Busy,
    /// Nothing has happened.
    Idle,
}

impl TraceeRequest {
    pub fn execute(self, tracee: &mut Tracee, observer: &mut dyn Observer) -> Result<Reply> {
        let state = tracee.memory.state;
        match self {
            Self::Architecture => {
                return Ok(Reply::Architecture(registers::architecture(tracee.live_thread(), state)));
            }
            Self::ReadRegisters(thread) => {
                let mut registers = registers::read(thread, state)?;
                // The pc is past the call, but the first register still holds its argument.
                if tracee.is_in_vfork(thread) {
                    registers.forget(Register(0));
                }
                return Ok(Reply::Registers(registers));
            }
            Self::SignalInfo(thread) => return Ok(Reply::SignalInfo(tracee.signal_info(thread)?.0.into())),
            Self::Poll => {
                let running = if tracee.poll(observer)? { Progress::Busy } else { Progress::Idle };
                return Ok(Reply::Progress(tracee.conclude(observer)?.map_or(running, Progress::Stopped)));
            }
            Self::WriteRegister(thread, register, value) => registers::write(thread, state, register, value)?,
            Self::WriteMemory(address, bytes) => tracee.memory.write(Address(address), &bytes)?,
            Self::InsertBreakpoint(breakpoint) => tracee.insert_breakpoint(breakpoint)?,
            Self::RemoveBreakpoint(breakpoint) => tracee.remove_breakpoint(breakpoint),
            Self::PassSignals(signals) => tracee.passed_signals = signals,
            Self::Resume { actions, others_continue } => tracee.resume(&actions, others_continue, observer)?,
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

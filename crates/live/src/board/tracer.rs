//! The process that makes the ptrace calls, and what it can be asked to do.

use std::io;

use etmdb_core::{Action, Address, Architecture, Breakpoint, Register, Registers, Signal, Stop, ThreadId};
use serde::{Deserialize, Serialize};

use super::guardian::{Channel, Guardian};
use super::memory::ReadMemory;
use super::registers;
use super::tracee::{Observer, Tracee};
use crate::{Error, Result};

/// An operation on the tracee. Its reply is [`Reply::Done`] unless it says otherwise.
#[derive(Serialize, Deserialize)]
pub enum Request {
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
    Follow(ThreadId),
    ReleaseRelative {
        process: ThreadId,
        kills: bool,
    },
    Detach,
    Kill,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Architecture(Architecture),
    Registers(Registers),
    SignalInfo(Vec<u8>),
    Progress(Progress),
}

/// What a look at the running process found.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    Stopped(Stop),
    /// There was an event, and so there may be more.
    Busy,
    Idle,
}

impl Request {
    pub fn execute(self, tracee: &mut Tracee, observer: &mut dyn Observer) -> Result<Reply> {
        let is_32_bit = tracee.memory.is_32_bit;
        match self {
            Self::Architecture => {
                return Ok(Reply::Architecture(registers::architecture(tracee.live_thread(), is_32_bit)));
            }
            Self::ReadRegisters(thread) => {
                let mut registers = registers::read(thread, is_32_bit)?;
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
            Self::WriteRegister(thread, register, value) => registers::write(thread, is_32_bit, register, value)?,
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
pub struct Outline {
    pub id: ThreadId,
    /// The main thread comes first, until it exits.
    pub threads: Vec<ThreadId>,
    /// A thread through which `/proc` shows the process.
    pub live_thread: ThreadId,
    pub is_32_bit: bool,
}

impl Outline {
    pub fn of(tracee: &Tracee) -> Self {
        Self {
            id: tracee.id,
            threads: tracee.threads().collect(),
            live_thread: tracee.live_thread(),
            is_32_bit: tracee.memory.is_32_bit,
        }
    }
}

enum Holder {
    ThisThread(Box<Tracee>),
    Guardian(Guardian),
}

pub struct Tracer {
    holder: Holder,
    pub process: Outline,
}

impl Tracer {
    /// Makes the calls on this thread, which has seized the process.
    pub fn own(tracee: Tracee) -> Self {
        Self { process: Outline::of(&tracee), holder: Holder::ThisThread(Box::new(tracee)) }
    }

    pub fn guarded(guardian: Guardian, process: Outline) -> Self {
        Self { holder: Holder::Guardian(guardian), process }
    }

    /// The way to the guardian, if there is one.
    pub fn channel(&self) -> Option<Channel> {
        match &self.holder {
            Holder::ThisThread(_) => None,
            Holder::Guardian(guardian) => Some(guardian.channel.clone()),
        }
    }

    pub fn ask(&mut self, request: Request, observer: &mut dyn Observer) -> Result<Reply> {
        let (reply, process) = match &mut self.holder {
            Holder::ThisThread(tracee) => (request.execute(tracee, observer), Outline::of(tracee)),
            Holder::Guardian(guardian) => guardian.ask(request, observer)?,
        };
        self.process = process;
        reply
    }
}

impl ReadMemory for Tracer {
    fn read(&self, address: Address, buffer: &mut [u8]) -> usize {
        match &self.holder {
            Holder::ThisThread(tracee) => tracee.memory.read(address, buffer),
            Holder::Guardian(guardian) => guardian.channel.read(address, buffer),
        }
    }
}

/// The error for a reply that does not belong to its request.
pub fn wrong_reply() -> Error {
    io::Error::other("the guardian process gave an answer to another question").into()
}

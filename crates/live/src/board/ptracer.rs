//! Whoever makes the ptrace calls: this thread, or the guardian process.

use std::io;

use etmdb_core::Address;

use super::guardian::{Channel, Guardian};
use super::memory::ReadMemory;
use super::observer::Observer;
use super::request::{Reply, TraceeRequest, TraceeSummary};
use super::tracee::Tracee;
use super::wakeup::Wakeup;
use crate::{Error, Result};

/// Who has seized the process.
enum Holder {
    ThisThread(Box<Tracee>),
    Guardian(Guardian),
}

/// Carries out requests, on this thread or in the guardian.
pub struct Ptracer {
    holder: Holder,
    /// The process as it was after the last request.
    pub process: TraceeSummary,
}

impl Ptracer {
    /// Makes the calls on this thread, which has seized the process.
    pub fn own(tracee: Tracee) -> Self {
        Self { process: TraceeSummary::of(&tracee), holder: Holder::ThisThread(Box::new(tracee)) }
    }

    /// Has the calls made by a guardian, which has seized the process.
    pub fn guarded(guardian: Guardian, process: TraceeSummary) -> Self {
        Self { holder: Holder::Guardian(guardian), process }
    }

    /// Returns the channel to the guardian, if there is one.
    pub fn channel(&self) -> Option<Channel> {
        match &self.holder {
            Holder::ThisThread(_) => None,
            Holder::Guardian(guardian) => Some(guardian.channel.clone()),
        }
    }

    pub fn ask(&mut self, request: TraceeRequest, wakeup: &Wakeup, observer: &mut dyn Observer) -> Result<Reply> {
        let (reply, process) = match &mut self.holder {
            Holder::ThisThread(tracee) => (request.execute(tracee, wakeup, observer), TraceeSummary::of(tracee)),
            Holder::Guardian(guardian) => guardian.ask(request, observer)?,
        };
        self.process = process;
        reply
    }
}

impl ReadMemory for Ptracer {
    fn read(&self, address: Address, buffer: &mut [u8]) -> usize {
        match &self.holder {
            Holder::ThisThread(tracee) => tracee.memory.read(address, buffer),
            Holder::Guardian(guardian) => guardian.channel.read(address, buffer),
        }
    }
}

/// Returns the error for a reply that does not belong to its request.
pub fn wrong_reply() -> Error {
    io::Error::other("the guardian process gave an answer to another question").into()
}

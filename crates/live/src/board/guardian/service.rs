//! What the guardian process runs.

use std::ffi::CString;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::{io, mem};

use etmdb_core::Address;
use nix::sys::prctl;
use nix::sys::signal::{SIGCHLD, SigSet};
use nix::unistd::setsid;

use super::channel::{Channel, Failure, FromGuardian, ToGuardian};
use super::name::GUARDIAN_NAME;
use crate::board::memory::ReadMemory;
use crate::board::observer::{Observer, TraceeEvent};
use crate::board::request::{TraceeRequest, TraceeSummary};
use crate::board::start;
use crate::board::trace::AffinityGuard;
use crate::board::tracee::Tracee;
use crate::board::wakeup::Wakeup;

/// Seizes the process that etmdb names on standard input, and does as etmdb asks until that input ends.
pub fn guard() -> io::Result<()> {
    // What is aimed at etmdb's terminal, process group or name must miss.
    setsid()?;
    prctl::set_name(&CString::new(GUARDIAN_NAME)?)?;
    let mut blocked = SigSet::all();
    blocked.remove(SIGCHLD);
    blocked.thread_set_mask()?;
    signal_hook::low_level::pipe::register(libc::SIGCHLD, io::stdout().as_fd().try_clone_to_owned()?)?;

    let (wakeup, _) = Wakeup::new()?;
    let channel = Channel(Rc::new(io::stdin().as_fd().try_clone_to_owned()?.into()));
    let pid = channel.receive()?;
    // After a refusal etmdb tries by itself, and so finds the reason.
    let tracee =
        if start::is_thread_of(pid, std::os::unix::process::parent_id()) { None } else { start::attach(pid).ok() };
    let Some(tracee) = tracee else { return channel.send(&None::<TraceeSummary>) };
    let mut service =
        Service { tracee, wakeup, etmdb: EtmdbLink { channel, pins: AffinityGuard::default(), events: Vec::new() } };
    // The only failure is that etmdb has gone.
    let _ = service.run();
    Ok(())
}

/// The guardian's state. Dropping it lets the process go.
struct Service {
    tracee: Tracee,
    wakeup: Wakeup,
    etmdb: EtmdbLink,
}

impl Service {
    fn run(&mut self) -> io::Result<()> {
        self.etmdb.channel.send(&Some(TraceeSummary::of(&self.tracee)))?;
        while let Some(request) = self.etmdb.next_request(&self.tracee.memory)? {
            let reply = request.execute(&mut self.tracee, &self.wakeup, &mut self.etmdb).map_err(Failure::from);
            let (events, answer) = (mem::take(&mut self.etmdb.events), Some((reply, TraceeSummary::of(&self.tracee))));
            self.etmdb.channel.send(&FromGuardian { events, answer })?;
        }
        Ok(())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.tracee.threads().next().is_none() {
            return;
        }
        // There is nobody left to tell of a failure. The pins go while no thread can pass one on.
        self.tracee.leave_waiting_threads();
        let _ = self.tracee.stop_all(&mut self.etmdb);
        self.etmdb.pins = AffinityGuard::default();
        let _ = self.tracee.detach(&mut self.etmdb);
    }
}

/// The guardian's link to etmdb.
struct EtmdbLink {
    channel: Channel,
    /// A copy of etmdb's pins, which is kept up as threads come and go.
    pins: AffinityGuard,
    /// The events that wait for the next message.
    events: Vec<TraceeEvent>,
}

impl EtmdbLink {
    /// Deals with messages up to the next request, or else up to the end of an event.
    fn next_request(&mut self, memory: &dyn ReadMemory) -> io::Result<Option<TraceeRequest>> {
        loop {
            match self.channel.receive()? {
                ToGuardian::Request(request) => return Ok(Some(request)),
                ToGuardian::EventHandled => return Ok(None),
                ToGuardian::Read { address, length } => {
                    let mut bytes = vec![0; length];
                    let length = memory.read(Address(address), &mut bytes);
                    self.channel.send(&&bytes[..length])?;
                }
                ToGuardian::Pinning(thread, pin) => self.pins.insert(thread, pin),
                ToGuardian::Unpinned => self.pins.forget(),
            }
        }
    }
}

impl Observer for EtmdbLink {
    fn notify(&mut self, event: TraceeEvent, memory: &dyn ReadMemory) {
        match event {
            TraceeEvent::ThreadBorn { parent, thread, .. } => self.pins.inherit(parent, thread),
            TraceeEvent::ThreadExiting { thread, .. } => self.pins.release(thread),
            TraceeEvent::ChildBorn { parent, child } => {
                self.pins.inherit(parent, child);
                self.pins.release(child);
            }
            TraceeEvent::Executed { caller, main } => self.pins.renumber(caller, main),
            _ => {}
        }
        let can_wait = event.can_wait();
        self.events.push(event);
        // If etmdb has gone, the request is finished without it.
        if !can_wait && self.channel.send(&FromGuardian { events: mem::take(&mut self.events), answer: None }).is_ok() {
            let _ = self.next_request(memory);
        }
    }
}

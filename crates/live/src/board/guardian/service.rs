//! What the guardian process runs.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;

use etmdb_core::Address;
use nix::sys::prctl;
use nix::sys::signal::{SIGCHLD, SigSet};
use nix::unistd::setsid;

use super::GUARDIAN_NAME;
use super::channel::{Channel, Failure, FromGuardian, ToGuardian};
use crate::board::memory::ReadMemory;
use crate::board::start;
use crate::board::trace::Pins;
use crate::board::tracee::{Event, Observer, Tracee};
use crate::board::tracer::{Outline, Request};

/// Seizes the process that etmdb names on standard input, and does as etmdb asks until that input ends.
pub fn guard() -> io::Result<()> {
    // What is aimed at etmdb's terminal, process group or name must miss.
    setsid()?;
    prctl::set_name(&CString::new(GUARDIAN_NAME)?)?;
    let mut blocked = SigSet::all();
    blocked.remove(SIGCHLD);
    blocked.thread_set_mask()?;
    signal_hook::low_level::pipe::register(libc::SIGCHLD, io::stdout().as_fd().try_clone_to_owned()?)?;

    let channel = Channel(Rc::new(io::stdin().as_fd().try_clone_to_owned()?.into()));
    let pid = channel.receive()?;
    // After a refusal etmdb tries by itself, and so finds the reason.
    let tracee =
        if start::is_thread_of(pid, std::os::unix::process::parent_id()) { None } else { start::attach(pid).ok() };
    let Some(tracee) = tracee else { return channel.send(&None::<Outline>) };
    let mut service = Service { tracee, server: Server { channel, pins: Pins::default() } };
    // The only failure is that etmdb has gone.
    let _ = service.run();
    Ok(())
}

/// Dropping it lets the process go.
struct Service {
    tracee: Tracee,
    server: Server,
}

impl Service {
    fn run(&mut self) -> io::Result<()> {
        self.server.channel.send(&Some(Outline::of(&self.tracee)))?;
        while let Some(request) = self.server.next_request(&self.tracee.memory)? {
            let reply = request.execute(&mut self.tracee, &mut self.server).map_err(Failure::from);
            self.server.channel.send(&FromGuardian::Answer(reply, Outline::of(&self.tracee)))?;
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
        let _ = self.tracee.stop_all(&mut self.server);
        self.server.pins = Pins::default();
        let _ = self.tracee.detach(&mut self.server);
    }
}

/// The guardian's view of etmdb.
struct Server {
    channel: Channel,
    /// A copy of etmdb's, which is kept up as threads come and go.
    pins: Pins,
}

impl Server {
    /// Deals with messages up to the next request, or else up to the end of an event.
    fn next_request(&mut self, memory: &dyn ReadMemory) -> io::Result<Option<Request>> {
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

impl Observer for Server {
    fn notify(&mut self, event: Event, memory: &dyn ReadMemory) {
        match event {
            Event::ThreadBorn { parent, thread, .. } => self.pins.inherit(parent, thread),
            Event::ThreadExiting { thread, .. } => self.pins.release(thread),
            Event::ChildBorn { parent, child } => {
                self.pins.inherit(parent, child);
                self.pins.release(child);
            }
            Event::Executed { caller, main } => self.pins.renumber(caller, main),
            Event::ThreadRuns(_) | Event::SignalArrives(_) => {}
        }
        // If etmdb has gone, the request is finished without it.
        if self.channel.send(&FromGuardian::Event(event)).is_ok() {
            let _ = self.next_request(memory);
        }
    }
}

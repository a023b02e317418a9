//! Traces several threads, with an event for each thread and CPU that writes to that CPU's ring.
//!
//! Rings by thread would each need locked memory, and on an ETR would lose trace whenever two threads overlapped.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use etmdb_capture::Period;
use etmdb_core::ThreadId;
use etmdb_decode::Chunk;
use etmdb_image::AddressSpace;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::buffer;
use super::event::{Event, Failure, Ring, now};
use super::records::{
    Record, {self},
};
use super::request::Request;
use super::roster::Roster;
use crate::Result;
use crate::code::Code;

pub struct Team {
    events: BTreeMap<ThreadId, Vec<Event>>,
    /// A CPU that is not traced has a ring too, with no AUX area, to show when a thread strays there.
    rings: BTreeMap<u32, Ring>,
    pub roster: Roster,
    enabled: bool,
    /// Whether a thread has called exec. What is mapped from then on is no part of the run that this traced.
    executed: bool,
}

impl Team {
    pub fn open(threads: &[ThreadId], request: &mut Request, warnings: &mut Vec<String>) -> Result<Self> {
        // If the limit stays too low, opening the events says so.
        let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
        let rings = buffer::fit(request, warnings, |request| {
            let ring = |cpu| {
                // The event is our own and is never enabled, so that the ring outlasts any thread.
                let event = Event::open(request.ring_config(cpu), ThreadId(0), Some(cpu))?;
                Ok((cpu, Ring::map(event, request.area(cpu))?))
            };
            request.pmu.present.iter().map(ring).collect()
        })?;
        let roster = request.roster();
        let mut team = Self { events: BTreeMap::new(), rings, roster, enabled: false, executed: false };
        threads.iter().try_for_each(|&thread| team.add(thread, request))?;
        Ok(team)
    }

    pub fn add(&mut self, thread: ThreadId, request: &Request) -> Result<()> {
        let open = |(&cpu, ring): (&u32, &Ring)| {
            let event = request.open(request.team_config(), thread, Some(cpu))?;
            event.write_to(ring).map(|()| event)
        };
        let events: Vec<_> = match self.rings.iter().map(open).collect() {
            Ok(events) => events,
            Err(Failure::Open(Errno::ESRCH)) => return Ok(()),
            Err(failure) => return Err(request.explain(failure).into()),
        };
        if self.enabled {
            events.iter().try_for_each(Event::enable)?;
        }
        self.roster.threads.insert(thread);
        self.events.insert(thread, events);
        Ok(())
    }

    /// The thread must have run its last instruction.
    pub fn remove(&mut self, thread: ThreadId) {
        self.events.remove(&thread);
    }

    pub fn covers(&self, thread: ThreadId) -> bool {
        self.events.contains_key(&thread)
    }

    pub fn enable(&mut self) -> io::Result<()> {
        self.enabled = true;
        self.roster.threads = self.events.keys().copied().collect();
        self.events.values().flatten().try_for_each(Event::enable)
    }

    pub fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.rings.values().map(|ring| ring.event.as_fd()).collect()
    }

    pub fn drain(&mut self, code: &mut Code) {
        let mut batch = records::take_all(&mut self.rings);
        batch.iter().for_each(|(cpu, stamp, record)| self.roster.add(*cpu, *stamp, record));
        batch.sort_by_key(|(_, stamp, _)| stamp.time);
        for (_, _, record) in batch {
            match record {
                Record::Exec => self.executed = true,
                Record::Mmap(region) if !self.executed => code.mapped(region),
                _ => {}
            }
        }
        for thread in self.roster.may_be_disabled() {
            // A disabled event reports no mappings either.
            code.mappings_lost();
            // Disabling first settles a request of the kernel's own that is still on its way.
            let mut events = self.events.get(&thread).into_iter().flatten();
            if !self.enabled || events.try_for_each(|event| event.disable().and_then(|()| event.enable())).is_ok() {
                self.roster.enabled_again(thread, now());
            }
        }
    }

    pub fn disable(&mut self, code: &mut Code) {
        self.enabled = false;
        for (&thread, events) in &self.events {
            if events.iter().try_for_each(Event::disable).is_err() {
                self.roster.lose_rest(thread);
            }
        }
        self.drain(code);
    }

    /// The trace of the run that [`Self::disable`] ended.
    pub fn take(&mut self, code: Arc<AddressSpace>) -> (Vec<Chunk>, Vec<Period>) {
        let window = |cpu| self.rings[&cpu].aux_window();
        self.roster.take(Arc::new(code), &window, &|cpu, positions| self.rings[&cpu].read_aux(positions))
    }
}

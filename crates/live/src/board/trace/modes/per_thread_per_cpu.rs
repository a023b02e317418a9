//! Traces several threads, with an event for each thread and CPU that writes to that CPU's ring.
//!
//! Rings by thread would each need locked memory, and on an ETR would lose trace whenever two threads overlapped.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use etmdb_capture::Entry;
use etmdb_core::ThreadId;
use etmdb_decode::Loss;
use etmdb_image::AddressSpace;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::mode::{CompleteCode, TraceMode};
use crate::Result;
use crate::board::trace::event::{OpenFailure, PerfEvent, Ring, now};
use crate::board::trace::plan::{TracePlan, buffer};
use crate::board::trace::records;
use crate::board::trace::records::Record;
use crate::board::trace::tracker::{AuxTracker, ByTime, LossPolicy};
use crate::code::Code;

/// Each thread's events, and each CPU's ring.
pub struct PerThreadPerCpu {
    events: BTreeMap<ThreadId, Vec<PerfEvent>>,
    /// A CPU that is not traced has a ring too, with no AUX area, to show when a thread strays there.
    rings: BTreeMap<u32, Ring>,
    tracker: AuxTracker<ByTime>,
    enabled: bool,
    /// Whether a thread has called exec. What is mapped from then on is no part of the run that this traced.
    executed: bool,
    /// Whether a virtual CPU has been mapped in this run.
    mapped_virtual_cpu: bool,
}

impl PerThreadPerCpu {
    pub fn open(threads: &[ThreadId], request: &mut TracePlan, warnings: &mut Vec<String>) -> Result<Self> {
        // If the limit stays too low, opening the events says so.
        let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
        let rings = buffer::fit(request, warnings, |request| {
            let ring = |cpu| {
                // The event is our own and is never enabled, so that the ring outlasts any thread.
                let event = PerfEvent::open(request.ring_config(cpu), ThreadId(0), Some(cpu))?;
                Ok((cpu, Ring::map(event, request.area(cpu))?))
            };
            request.pmu.present.iter().map(ring).collect()
        })?;
        let tracker = request.per_cpu_tracker();
        let mut mode = Self {
            events: BTreeMap::new(),
            rings,
            tracker,
            enabled: false,
            executed: false,
            mapped_virtual_cpu: false,
        };
        for &thread in threads {
            mode.add(thread, request)?;
        }
        Ok(mode)
    }

    /// Turns a thread's events off and on. Turning them off settles a request of the kernel's own that is still on its
    /// way.
    fn restart(&self, thread: ThreadId) -> io::Result<()> {
        for event in self.events.get(&thread).into_iter().flatten() {
            event.disable()?;
            event.enable()?;
        }
        Ok(())
    }
}

impl TraceMode for PerThreadPerCpu {
    fn add(&mut self, thread: ThreadId, request: &TracePlan) -> Result<()> {
        let open = |(&cpu, ring): (&u32, &Ring)| {
            let event = request.open(request.threads_config(), thread, Some(cpu))?;
            event.write_to(&ring.event)?;
            Ok(event)
        };
        let events: Vec<_> = match self.rings.iter().map(open).collect() {
            Ok(events) => events,
            Err(OpenFailure::Open(Errno::ESRCH)) => return Ok(()),
            Err(failure) => return Err(request.explain(failure).into()),
        };
        if self.enabled {
            for event in &events {
                event.enable()?;
            }
        }
        self.tracker.policy.threads.insert(thread);
        self.events.insert(thread, events);
        Ok(())
    }

    fn remove(&mut self, thread: ThreadId) {
        self.events.remove(&thread);
    }

    fn covers(&self, thread: ThreadId) -> bool {
        self.events.contains_key(&thread)
    }

    fn enable(&mut self) -> io::Result<()> {
        self.enabled = true;
        self.mapped_virtual_cpu = false;
        self.tracker.policy.threads = self.events.keys().copied().collect();
        self.events.values().flatten().try_for_each(PerfEvent::enable)
    }

    fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        self.rings.values().map(|ring| ring.event.as_fd()).collect()
    }

    fn drain(&mut self, code: &mut Code) {
        let mut batch = records::take_all(&mut self.rings);
        for (cpu, stamp, record) in &batch {
            self.tracker.add(*cpu, *stamp, record);
        }
        batch.sort_by_key(|(_, stamp, _)| stamp.time);
        for (_, _, record) in batch {
            match record {
                Record::Exec => self.executed = true,
                Record::Mmap(region) if !self.executed => code.mapped(region),
                Record::VirtualCpu => self.mapped_virtual_cpu = true,
                _ => {}
            }
        }
        for thread in self.tracker.policy.may_be_disabled() {
            // A disabled event reports no mappings either.
            code.mappings_lost();
            if !self.enabled || self.restart(thread).is_ok() {
                self.tracker.policy.enabled_again(thread, now());
            }
        }
    }

    fn delivered_bytes(&self) -> u64 {
        self.tracker.delivered_bytes()
    }

    fn leaves_filter(&mut self, thread: ThreadId) {
        let time = now();
        self.tracker.policy.lose(thread, time..time, Loss::Untraced);
    }

    fn disable(&mut self, code: &mut Code) {
        self.enabled = false;
        for (&thread, events) in &self.events {
            if events.iter().try_for_each(PerfEvent::disable).is_err() {
                self.tracker.policy.lose_rest(thread);
            }
        }
        self.drain(code);
    }

    fn take(&mut self, own: Arc<AddressSpace>, _: &mut Code, complete: CompleteCode<'_>) -> Vec<Entry> {
        let (chunks, periods) = self.tracker.take(Arc::new(complete(own)), &self.rings);
        vec![Entry::Together(chunks, periods)]
    }

    fn may_have_traced_guest(&self) -> bool {
        self.mapped_virtual_cpu
    }

    fn take_strays(&mut self) -> Vec<(ThreadId, u32)> {
        self.tracker.policy.take_strays()
    }

    fn start_failed(&self) -> bool {
        self.tracker.start_failed()
    }
}

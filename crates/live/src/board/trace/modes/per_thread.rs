//! Traces a single thread, with one event that follows it from CPU to CPU. It has any sink to itself.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use etmdb_capture::Entry;
use etmdb_core::ThreadId;
use etmdb_image::AddressSpace;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::mode::{CompleteCode, TraceMode};
use crate::Result;
use crate::board::trace::error::TraceError;
use crate::board::trace::event::{AuxConfig, Ring};
use crate::board::trace::plan::{TracePlan, buffer};
use crate::board::trace::records;
use crate::board::trace::records::{Record, Stamp};
use crate::board::trace::tracker::{AuxTracker, InOrder, LossPolicy, ONLY_RING};
use crate::code::Code;

/// The event of a single thread, and its ring.
pub struct PerThread {
    thread: ThreadId,
    ring: Ring,
    tracker: AuxTracker<InOrder>,
    enabled: bool,
    /// Whether the thread has called exec. What it maps from then on is no part of the run that this traced.
    executed: bool,
    /// Whether a virtual CPU has been mapped in this run.
    mapped_virtual_cpu: bool,
}

impl PerThread {
    pub fn open(thread: ThreadId, request: &mut TracePlan, warnings: &mut Vec<String>) -> Result<Self> {
        let ring = buffer::fit(request, warnings, |request| {
            let area = AuxConfig { size: request.size, is_drained: request.is_drained() };
            Ring::map(request.open(request.one_thread_config(), thread, None)?, Some(area))
        })?;
        let tracker = AuxTracker::new(InOrder::new(thread), request.tracers(&request.words), request.size);
        Ok(Self { thread, ring, tracker, enabled: false, executed: false, mapped_virtual_cpu: false })
    }
}

impl TraceMode for PerThread {
    fn covers(&self, thread: ThreadId) -> bool {
        self.thread == thread
    }

    fn only_thread(&self) -> Option<ThreadId> {
        Some(self.thread)
    }

    fn add(&mut self, _: ThreadId, _: &TracePlan) -> Result<()> {
        Err(TraceError::OnlyOneThread.into())
    }

    fn enable(&mut self) -> io::Result<()> {
        self.enabled = true;
        self.mapped_virtual_cpu = false;
        self.ring.event.enable()
    }

    /// There is none once the thread has exited, since the event would then always be ready.
    fn alarms(&self) -> Vec<BorrowedFd<'_>> {
        let mut hang_up = [PollFd::new(self.ring.event.as_fd(), PollFlags::empty())];
        let is_alive = poll(&mut hang_up, PollTimeout::ZERO) == Ok(0);
        if is_alive { vec![self.ring.event.as_fd()] } else { Vec::new() }
    }

    fn drain(&mut self, code: &mut Code) {
        for (stamp, record) in records::take(&mut self.ring) {
            self.tracker.add(ONLY_RING, stamp, &record);
            match record {
                Record::Exec => self.executed = true,
                Record::Mmap(region) if !self.executed => code.mapped(region),
                Record::VirtualCpu => self.mapped_virtual_cpu = true,
                // A disabled event reports no mappings either.
                _ if self.tracker.policy.may_be_disabled() => code.mappings_lost(),
                _ => {}
            }
        }
        if self.enabled && self.tracker.policy.may_be_disabled() {
            // If this fails, the loss that is already noted goes on.
            let _ = self.ring.event.enable();
        }
    }

    fn delivered_bytes(&self) -> u64 {
        self.tracker.delivered_bytes()
    }

    fn leaves_filter(&mut self, _: ThreadId) {
        self.tracker.policy.leaves_filter();
    }

    fn disable(&mut self, code: &mut Code) {
        self.enabled = false;
        if self.ring.event.disable().is_err() {
            self.tracker.add(ONLY_RING, Stamp::default(), &Record::Lost);
        }
        self.drain(code);
    }

    fn take(&mut self, own: Arc<AddressSpace>, _: &mut Code, complete: CompleteCode<'_>) -> Vec<Entry> {
        self.tracker.take(Arc::new(complete(own)), &self.ring).into_iter().map(Entry::Trace).collect()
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

//! The decisions that depend on how the rings are laid out.

use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_decode::CodeMap;

use super::delivery::{AuxAreas, Deliveries};
use super::tracers::Tracers;
use crate::board::trace::event::Time;

/// Where and when a record was written, and by which thread.
#[derive(Clone, Copy)]
pub struct Origin {
    pub cpu: u32,
    pub thread: ThreadId,
    pub time: Time,
}

/// What the tracker has gathered in a run that has ended.
pub struct EndedRun<'a, C> {
    pub deliveries: Deliveries<C>,
    pub tracers: &'a Tracers,
    pub areas: &'a dyn AuxAreas,
    /// The code to decode the run with.
    pub code: Arc<dyn CodeMap>,
}

/// Decides which trace is lost, and where in a thread's history each loss goes.
///
/// One ring puts one thread's trace in order by itself, but its event gets no records of context switches. A ring on
/// each CPU gets those records, but only their times order the rings, and CPUs race for a shared sink. So the two
/// policies differ in these decisions:
///
/// | | `InOrder` | `ByTime` |
/// |---|---|---|
/// | A loss is | a mark on the next chunk, with one cause | a span of one thread's time |
/// | A failed start is an empty AUX record that is | truncated or partial | truncated |
/// | The event then counts as disabled | at once, and after the next delivery | after its next good slice there |
/// | Truncated trace is a loss | before and after it | from then until the event is enabled again |
/// | Partial trace, or a collision, | may have disabled the event | is only a loss |
/// | A CPU is not traced if | it has given neither an ID nor trace by the end of a slice | it has no sink |
/// | Missing records are a loss | before the next chunk | for every thread, since that CPU's last record |
/// | Trace needs no ID if | that delivery is raw | its CPU has ever delivered raw trace |
/// | A slice that delivers nothing on a traced CPU is | no loss | a loss if CPUs can race for the sink |
pub trait LossPolicy {
    /// What the policy keeps with each delivery.
    type Context;
    /// The trace of a run.
    type Output;

    /// Whether each ring belongs to the CPU of its number. Otherwise each record names its CPU.
    const HAS_RING_PER_CPU: bool;
    /// An AUX record with no trace and any of these flags says that the tracer did not start.
    const FAILED_START_FLAGS: u32;

    /// Notes that a thread was scheduled in, and that the kernel tried to start the tracer.
    fn slice_begins(&mut self, origin: Origin);

    /// Notes that the thread's events have been started on the CPU.
    fn thread_arrived(&mut self, _: Origin) {}

    /// Notes that the thread is about to leave the CPU.
    fn thread_leaves(&mut self, _: Origin) {}

    /// Notes that the kernel reported the CPU's trace ID.
    fn id_reported(&mut self, _: Origin) {}

    /// Notes that the tracer or its sink was busy, or refused an option.
    fn start_failed(&mut self, origin: Origin);

    /// Notes any other AUX record. Returns what to keep with its delivery, or `None` to keep no delivery.
    fn delivered(&mut self, origin: Origin, is_empty: bool, flags: u32) -> Option<Self::Context>;

    /// Notes that records are missing before this point.
    fn records_lost(&mut self, origin: Origin);

    /// Notes a record of any kind, after the method for its kind has been called.
    fn record_ends(&mut self, _: Origin) {}

    /// Ends a run, and returns its trace with its losses.
    fn settle(&mut self, run: EndedRun<'_, Self::Context>) -> Self::Output;

    /// Returns each thread that has run on an untraced CPU since the last call, with that CPU.
    fn take_strays(&mut self) -> Vec<(ThreadId, u32)>;
}

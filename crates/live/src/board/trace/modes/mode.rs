//! What every mode does.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use etmdb_capture::Entry;
use etmdb_core::ThreadId;
use etmdb_image::AddressSpace;

use crate::Result;
use crate::board::trace::error::Limitation;
use crate::board::trace::plan::TracePlan;
use crate::code::Code;

/// Turns a process's own code into all the code that was traced.
pub type CompleteCode<'a> = &'a mut dyn FnMut(Arc<AddressSpace>) -> Arc<AddressSpace>;

/// The perf events of a process, laid out in one way.
///
/// A run is one call of `enable`, any number of `drain`, one of `disable` and one of `take`. The methods that have a
/// `Code` tell it of the mappings that the records report.
pub trait TraceMode {
    /// Returns whether the thread is traced.
    fn covers(&self, thread: ThreadId) -> bool;

    /// Returns the traced thread, if this mode can never take on another.
    fn only_thread(&self) -> Option<ThreadId> {
        None
    }

    /// Takes on a thread that has yet to run.
    fn add(&mut self, thread: ThreadId, request: &TracePlan) -> Result<()>;

    /// Lets go of a thread that has run its last instruction.
    fn remove(&mut self, _: ThreadId) {}

    /// Begins a run.
    fn enable(&mut self) -> io::Result<()>;

    /// Returns the descriptors that become readable when it is time to drain.
    fn alarms(&self) -> Vec<BorrowedFd<'_>>;

    /// Reads the records so far, so that their rings do not fill while the process runs.
    fn drain(&mut self, code: &mut Code);

    /// Returns how many bytes the records so far show in the fullest ring. Events for whole CPUs deliver only at the end.
    fn delivered_bytes(&self) -> u64 {
        0
    }

    /// Returns how many bytes the fullest buffer had in the last run, if it held more than the trace that was kept.
    fn unfiltered_bytes(&self) -> u64 {
        0
    }

    /// Notes that a thread is about to run code outside the filter. Events for whole CPUs have no filter.
    fn leaves_filter(&mut self, _: ThreadId) {}

    /// Ends a run, which makes the sinks deliver what they hold.
    fn disable(&mut self, code: &mut Code);

    /// Returns the trace of the run that has ended. `own` is the process's code in that run.
    fn take(&mut self, own: Arc<AddressSpace>, code: &mut Code, complete: CompleteCode<'_>) -> Vec<Entry>;

    /// Returns whether the records show that the run which has ended may have traced a KVM guest.
    fn may_have_traced_guest(&self) -> bool;

    /// Returns each thread that has run on an untraced CPU since the last call, with that CPU.
    fn take_strays(&mut self) -> Vec<(ThreadId, u32)>;

    /// Returns whether a tracer has ever failed to start.
    fn start_failed(&self) -> bool;

    /// Returns whether a CPU has come online that this mode goes on without, so that any thread may run there unseen.
    fn misses_a_cpu(&self) -> bool {
        false
    }

    /// Returns why the threads must take turns on one CPU from the next run on, if they must.
    fn obstacle(&self) -> Option<Limitation> {
        None
    }
}

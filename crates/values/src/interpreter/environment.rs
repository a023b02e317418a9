//! What holds of memory throughout a window: which bytes are constant, and which may change unseen.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use etmdb_capture::EVERYWHERE;
use etmdb_core::{Address, ThreadId};
use etmdb_image::AddressSpace;
use rangemap::RangeSet;

use super::constants::Constants;
use super::extent::Extent;
use super::time::Time;
use crate::algebra::{Graph, Value, Word};

/// The system calls of one thread during which the kernel may write memory while other threads run.
#[derive(Clone)]
pub struct PendingSyscalls {
    pub thread: ThreadId,
    /// The addresses that the calls may write.
    pub outputs: RangeSet<u64>,
    /// The times at which the thread is in one of the calls, in order.
    pub waits: Vec<Range<Time>>,
}

impl PendingSyscalls {
    /// Whether the thread is in one of the calls at a time.
    pub fn is_waiting(&self, time: Time) -> bool {
        self.waits.get(self.waits.partition_point(|wait| wait.end <= time)).is_some_and(|wait| wait.contains(&time))
    }
}

/// What holds of memory throughout a window.
#[derive(Clone, Default)]
pub struct Environment {
    /// The versions of the code that the window ran, in order.
    pub spaces: Vec<Arc<AddressSpace>>,
    pub constants: Rc<Constants>,
    /// Where the ELF files are loaded.
    pub globals: RangeSet<u64>,
    /// What the kernel, another process, or a thread that we do not follow may write at any time.
    pub volatile: RangeSet<u64>,
    pub pending: Vec<PendingSyscalls>,
    /// Where each thread's rseq area may be, from its thread pointer.
    pub rseq: Range<i64>,
    /// The values that the threads' thread pointers have had.
    pub thread_pointers: Vec<Value>,
}

impl Environment {
    /// Whether something that we do not see may be writing to an extent at a time.
    pub fn is_volatile(&self, graph: &Graph, extent: &Extent, time: Time) -> bool {
        if extent.bounds.is_empty() {
            return false;
        }
        let is_always = if graph.is_stack(extent.class) && !extent.is_concrete() {
            self.volatile.get(&0) == Some(&EVERYWHERE)
        } else {
            !self.volatile.is_empty() && self.volatile.overlaps(&extent.bounds)
        };
        let is_pending = |calls: &PendingSyscalls| calls.is_waiting(time) && calls.outputs.overlaps(&extent.bounds);
        is_always || self.pending.iter().any(is_pending) || self.may_be_rseq(graph, extent)
    }

    /// Whether an extent may be in some thread's rseq area.
    fn may_be_rseq(&self, graph: &Graph, extent: &Extent) -> bool {
        let Range { start, end } = self.rseq;
        let area = |pointer: &Value| Extent::new(graph, pointer.plus(start as u64), start.abs_diff(end));
        start < end
            && (graph.is_thread_local(extent.class)
                || self.thread_pointers.iter().any(|pointer| area(pointer).overlaps(extent)))
    }

    /// Returns the constants of an ELF file, from the start of an extent on.
    pub fn constants(&self, space: u32, extent: &Extent) -> &[u8] {
        let (space, address) = (&self.spaces[space as usize], Address(extent.range.start));
        if extent.is_concrete() { self.constants.of_file(space, address) } else { &[] }
    }
}

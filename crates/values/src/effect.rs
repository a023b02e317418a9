//! What a window's instructions did to memory, and the rules for when two addresses may be the same.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_capture::EVERYWHERE;
use etmdb_core::{Address, ThreadId};
use etmdb_image::AddressSpace;
use rangemap::RangeSet;

use super::algebra::{Class, Graph, Value, ones};
use super::constants::Constants;
use super::machine::Access;

/// A point in a window. The kernel may act between any two instructions, so each has two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u32);

impl Time {
    /// When this many instructions have run.
    pub fn after(instructions: u64) -> Self {
        Self(2 * instructions as u32)
    }

    /// When, besides, the kernel has done what it does before the next.
    pub fn ready(instructions: u64) -> Self {
        Self(2 * instructions as u32 + 1)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// How many instructions came before the one that acts at this time, and whether the kernel does so first.
    pub fn instruction(self) -> (u64, bool) {
        ((self.0.saturating_sub(1) / 2).into(), self.0 % 2 == 1)
    }
}

/// Among a window's threads.
pub type ThreadIndex = usize;

pub struct Effect {
    pub time: Time,
    pub thread: ThreadIndex,
    /// How many of the graph's operations came before it.
    pub operations: usize,
    pub kind: Kind,
}

pub enum Kind {
    Load {
        access: Access,
        value: Value,
        /// Which of the window's versions of the code has the constants.
        space: u32,
        /// Whether something that we do not see may write there.
        is_volatile: bool,
    },
    Store {
        access: Access,
        value: Value,
        condition: Value,
    },
    Fill {
        address: Value,
        length: Value,
        content: Content,
    },
    /// A change of mapping or protection.
    Remap {
        address: Value,
        length: Value,
    },
    /// Anything writable may have been written.
    Scribble,
    /// Anything at all may have happened.
    Gap,
}

pub enum Content {
    Unknown,
    Zero,
    Bytes(Bytes),
}

/// Bytes at known offsets within a class.
#[derive(Clone, Debug)]
pub struct Extent {
    pub class: Class,
    /// Addresses, for the constants.
    pub range: Range<u64>,
    /// Between which addresses it lies.
    pub bounds: Range<u64>,
}

impl Extent {
    #[inline]
    pub fn new(graph: &Graph, address: Value, length: u64) -> Self {
        // The core ignores the top byte of an address.
        const UNTAGGED: u64 = ones(56);
        let Value { class, offset } = graph.resolve(address);
        if class == Class::CONSTANTS {
            let range = offset & UNTAGGED..(offset & UNTAGGED).saturating_add(length);
            return Self { class, bounds: range.clone(), range };
        }
        // Offsets are often negative, and a range must not wrap.
        let (start, bits) = (offset ^ 1 << 63, graph.bits(address));
        let bounds =
            (bits.min() & UNTAGGED).min(UNTAGGED - 1)..(bits.max() & UNTAGGED).saturating_add(length).min(UNTAGGED);
        Self { class, range: start..start.saturating_add(length), bounds }
    }

    /// As far as a length that is not known may reach.
    pub fn up_to(graph: &Graph, address: Value, length: Value) -> Self {
        Self::new(graph, address, graph.bits(length).max())
    }

    pub fn is_concrete(&self) -> bool {
        self.class == Class::CONSTANTS
    }

    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether they certainly share a byte.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.class == other.class && intersect(&self.range, &other.range)
    }

    /// Whether they are of different classes, and can share a byte. A stack may be anywhere, even in a file's data.
    pub fn may_alias(&self, other: &Self) -> bool {
        self.class != other.class && intersect(&self.bounds, &other.bounds)
    }
}

pub fn intersect(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// The system calls of one thread during which the kernel may write memory while other threads run.
#[derive(Clone)]
pub struct PendingCalls {
    pub thread: ThreadId,
    pub outputs: RangeSet<u64>,
    /// When it is in one of them, in order.
    pub waits: Vec<Range<Time>>,
}

impl PendingCalls {
    pub fn is_waiting(&self, time: Time) -> bool {
        self.waits.get(self.waits.partition_point(|wait| wait.end <= time)).is_some_and(|wait| wait.contains(&time))
    }
}

/// What holds of memory throughout a window.
#[derive(Clone, Default)]
pub struct Surroundings {
    pub spaces: Vec<Arc<AddressSpace>>,
    pub constants: Rc<Constants>,
    /// Where the ELF files are loaded.
    pub globals: RangeSet<u64>,
    /// What the kernel, another process, or a thread that we do not follow may write at any time.
    pub volatile: RangeSet<u64>,
    pub pending: Vec<PendingCalls>,
    /// Where each thread's rseq area may be, from its thread pointer.
    pub rseq: Range<i64>,
    pub thread_pointers: Vec<Value>,
}

impl Surroundings {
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
        let is_pending = |calls: &PendingCalls| calls.is_waiting(time) && calls.outputs.overlaps(&extent.bounds);
        is_always || self.pending.iter().any(is_pending) || self.may_be_rseq(graph, extent)
    }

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

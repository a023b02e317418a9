//! Ranges of memory at symbolic addresses, and the rules for when two of them may overlap.

use std::ops::Range;

use crate::algebra::{Class, Graph, UNTAGGED, Value};

/// Bytes at known offsets within a class.
#[derive(Clone, Debug)]
pub struct Extent {
    pub class: Class,
    /// The offsets within the class. For the class of constants, these are addresses.
    pub range: Range<u64>,
    /// The addresses between which it lies.
    pub bounds: Range<u64>,
}

impl Extent {
    /// Returns the extent of `length` bytes at an address.
    #[inline]
    pub fn new(graph: &Graph, address: Value, length: u64) -> Self {
        // The core ignores the top byte of an address.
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

    /// Returns the longest extent that a partly known length allows.
    pub fn up_to(graph: &Graph, address: Value, length: Value) -> Self {
        Self::new(graph, address, graph.bits(length).max())
    }

    /// Whether its address is known.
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

/// Whether two ranges share a number.
pub fn intersect(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

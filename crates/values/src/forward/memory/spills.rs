//! The bounds of the last few numbers that were stored partly known. Memory itself knows only whole bytes, which is too
//! little for an index that a function saves on its stack.

use std::ops::Range;

use crate::forward::bounds::Bounds;
use crate::forward::loss::Partial;
use crate::interpreter::intersect;

const MOST_SPILLS: usize = 16;

#[derive(Clone, PartialEq)]
struct Spill {
    range: Range<u64>,
    /// What its bytes make. A load that gets anything else has met a later store, a guard or a race.
    stored: Partial,
    bounds: Bounds,
}

/// The spills, oldest first.
#[derive(Clone, Default)]
pub struct Spills(Vec<Spill>);

impl Spills {
    /// Notes the bounds of a number whose bytes, which make `stored`, have just been written.
    pub fn note_store(&mut self, range: Range<u64>, stored: Partial, bounds: Bounds) {
        if self.0.len() == MOST_SPILLS {
            self.0.remove(0);
        }
        self.0.push(Spill { range, stored, bounds });
    }

    /// Notes a write to a range. Every write to a byte that is not known must be noted.
    pub(super) fn note_write(&mut self, range: &Range<u64>) {
        self.0.retain(|spill| !intersect(&spill.range, range));
    }

    /// Returns the bounds of what a load has got from a range, if they were kept.
    pub fn bounds_of(&self, range: Range<u64>, loaded: Partial) -> Option<Bounds> {
        self.0.iter().find(|spill| spill.range == range && spill.stored == loaded).map(|spill| spill.bounds)
    }

    /// Returns the ranges of those that another list does not have.
    pub(super) fn missing_from<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().filter(|spill| !other.0.contains(spill)).map(|spill| spill.range.clone())
    }
}

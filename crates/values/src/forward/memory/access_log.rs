//! A list of every access that some instructions make, for finding what two threads have in common.

use std::ops::Range;
use std::sync::Arc;

use etmdb_core::Address;

use crate::path::Moment;

/// One access to memory, or a range in which there may have been one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub moment: Moment,
    pub pc: Address,
    pub range: Range<u64>,
    pub is_store: bool,
    /// The number that its known bytes make, or `None` if it has none or is a bulk write.
    pub value: Option<u64>,
}

/// A set of addresses that is made once, and is then only searched.
#[derive(Default)]
pub struct Footprint(Vec<Range<u64>>);

impl Footprint {
    pub fn of<'a>(accesses: impl Iterator<Item = &'a Access>) -> Self {
        let mut ranges = Vec::from_iter(accesses.map(|access| access.range.clone()));
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let is_joined = next.start <= kept.end;
            if is_joined {
                kept.end = kept.end.max(next.end);
            }
            is_joined
        });
        Self(ranges)
    }

    pub fn ranges(&self) -> &[Range<u64>] {
        &self.0
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.0.get(self.0.partition_point(|own| own.end <= range.start)).is_some_and(|own| own.start < range.end)
    }
}

/// The accesses so far, and the loads that are to give no value because another thread may be storing there.
#[derive(Default)]
pub struct AccessLog {
    pub accesses: Vec<Access>,
    /// The loads that have been vetoed. They are among the accesses too.
    pub vetoed: Vec<Access>,
    /// Loads are vetoed at these moments, which are sorted.
    pub racing_moments: Vec<Moment>,
    /// They are also vetoed in this memory.
    pub racing_memory: Vec<Arc<Footprint>>,
    /// And so is each of these instructions, at its address in memory.
    pub racing_sites: Arc<[(Address, u64)]>,
    /// The moment and the address of the instruction or the block that is running.
    pub(in crate::forward) place: Option<(Moment, Address)>,
}

impl AccessLog {
    /// Notes an access by the instruction that is so many after [`Self::place`].
    pub(super) fn note(&mut self, instruction: u16, range: Range<u64>, is_store: bool, value: Option<u64>) {
        let access = self.access(instruction, range, is_store, value);
        self.accesses.push(access);
    }

    /// Whether a load by such an instruction is to give no value.
    pub(super) fn is_racing(&self, instruction: u16, range: &Range<u64>) -> bool {
        let Access { moment, pc, .. } = self.access(instruction, 0..0, false, None);
        self.racing_memory.iter().any(|stores| stores.overlaps(range))
            || self.racing_moments.binary_search(&moment).is_ok()
            || self.racing_sites.contains(&(pc, range.start))
    }

    pub(super) fn note_veto(&mut self, range: Range<u64>) {
        let access = self.access(0, range, false, None);
        self.vetoed.push(access);
    }

    fn access(&self, instruction: u16, range: Range<u64>, is_store: bool, value: Option<u64>) -> Access {
        let ((moment, pc), after) = (self.place.unwrap_or((Moment(0), Address(0))), u64::from(instruction));
        Access { moment: Moment(moment.0 + after), pc: pc + 4 * after, range, is_store, value }
    }
}

//! A list of every access that some instructions make, for finding what two threads have in common.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::Address;

use crate::algebra::ones;
use crate::interpreter::intersect;
use crate::path::Moment;

/// The most values that a racing load may have, and the most loads in one log that may have several. Others have none.
pub const MOST_VALUES: usize = 8;
const MOST_FORKS: usize = 6;

/// One access to memory, or a range in which there may have been one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub moment: Moment,
    pub pc: Address,
    pub range: Range<u64>,
    pub is_store: bool,
    /// The number that its known bytes make, or `None` if it has none or is a bulk write.
    pub value: Option<u64>,
    /// What a store has replaced and what it has stored, if both are wholly known.
    pub change: Option<[u64; 2]>,
}

impl Access {
    /// Returns what a range held before this store and after it, if the store covers it and both are known.
    pub fn change_of(&self, range: &Range<u64>) -> Option<[u64; 2]> {
        let change = self.change.filter(|_| self.range.start <= range.start && range.end <= self.range.end)?;
        Some(
            change.map(|value| {
                value >> (8 * (range.start - self.range.start)) & ones(8 * (range.end - range.start) as u32)
            }),
        )
    }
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

/// The stores of some instructions.
pub struct Stores {
    pub footprint: Footprint,
    list: Vec<Access>,
}

impl Stores {
    pub fn among(accesses: &[Access]) -> Self {
        let list = Vec::from_iter(accesses.iter().filter(|access| access.is_store).cloned());
        Self { footprint: Footprint::of(list.iter()), list }
    }

    /// Returns those to any of a range, in order.
    pub fn to(&self, range: &Range<u64>) -> impl Iterator<Item = &Access> {
        let list = if self.footprint.overlaps(range) { &self.list[..] } else { &[] };
        list.iter().filter(|store| intersect(&store.range, range))
    }
}

/// What is given to a load that races with stores of other threads.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub moment: Moment,
    pub address: u64,
    /// Its value, unless it is to be unknown.
    pub value: Option<u64>,
}

/// Which value each racing load takes, among those that it may have.
#[derive(Clone, Default)]
pub struct Picks {
    /// The index for each load that has several. Any later load takes its first.
    wanted: Vec<usize>,
    /// The moment of each such load that has run, and how many values it had.
    met: Vec<(Moment, usize)>,
}

impl Picks {
    pub fn has_forked(&self) -> bool {
        !self.met.is_empty()
    }

    /// Leaves out the loads from a moment on, since the run had gone wrong by then.
    pub fn end_at(&mut self, end: Moment) {
        self.met.retain(|&(moment, _)| moment < end);
    }

    /// Returns the picks to try after these have been run, unless they were the last.
    pub fn next(mut self) -> Option<Self> {
        self.wanted.resize(self.met.len(), 0);
        let last = self.wanted.iter().zip(&self.met).rposition(|(index, (_, count))| index + 1 < *count)?;
        self.wanted.truncate(last + 1);
        self.wanted[last] += 1;
        Some(Self { wanted: self.wanted, met: Vec::new() })
    }

    fn pick(&mut self, moment: Moment, values: &[u64]) -> Option<u64> {
        if let [only] = *values {
            return Some(only);
        } else if values.len() > MOST_VALUES || self.met.len() == MOST_FORKS {
            return None;
        }
        self.met.push((moment, values.len()));
        values.get(self.wanted.get(self.met.len() - 1).copied().unwrap_or(0)).copied()
    }
}

/// The accesses so far, and what the loads may get where another thread is storing too.
///
/// Nothing orders such a load with those stores. So it may have any value that they replace or store.
#[derive(Default)]
pub struct AccessLog {
    pub accesses: Vec<Access>,
    /// The loads that have raced. They are among the accesses too, with the values that they were given.
    pub raced: Vec<Access>,
    /// The loads whose outcomes are settled.
    pub settled: Vec<Outcome>,
    /// The stores of other threads that have been run, and that may have come later.
    pub earlier_stores: Vec<Arc<Stores>>,
    /// The values of the stores that are still to be run, and that may have come before these loads.
    pub later_stores: Vec<Outcome>,
    /// The instructions whose loads have no value, each at one address in memory.
    pub racing_sites: Arc<[(Address, u64)]>,
    pub picks: Picks,
    /// The moment and the address of the instruction or the block that is running.
    pub(in crate::forward) place: Option<(Moment, Address)>,
}

impl AccessLog {
    /// Notes a load by the instruction that is so many after [`Self::place`].
    pub(super) fn note_load(&mut self, instruction: u16, range: Range<u64>, value: Option<u64>) {
        self.accesses.push(Access { value, ..self.load(instruction, range) });
    }

    /// Notes a store by such an instruction.
    pub(super) fn note_store(
        &mut self,
        instruction: u16,
        range: Range<u64>,
        value: Option<u64>,
        change: Option<[u64; 2]>,
    ) {
        self.accesses.push(Access { is_store: true, value, change, ..self.load(instruction, range) });
    }

    /// Whether a load by such an instruction races.
    pub(super) fn is_racing(&self, instruction: u16, range: &Range<u64>) -> bool {
        let load = self.load(instruction, range.clone());
        self.earlier_stores.iter().any(|stores| stores.footprint.overlaps(range))
            || outcomes_of(&self.settled, &load).chain(outcomes_of(&self.later_stores, &load)).next().is_some()
            || self.racing_sites.contains(&(load.pc, range.start))
    }

    /// Returns the value for a racing load by the instruction at [`Self::place`], given what memory holds.
    pub(super) fn settle_race(&mut self, range: Range<u64>, present: Option<u64>) -> Option<u64> {
        let load = self.load(0, range);
        let settled = outcomes_of(&self.settled, &load).next();
        let value = settled.unwrap_or_else(|| {
            let values = self.values_for(&load, present?)?;
            self.picks.pick(load.moment, &values)
        });
        self.raced.push(Access { value, ..load });
        value
    }

    /// Returns all the values that a racing load may have, unless one is not known.
    fn values_for(&self, load: &Access, present: u64) -> Option<Vec<u64>> {
        if self.racing_sites.contains(&(load.pc, load.range.start)) {
            return None;
        }
        let mut others: Vec<u64> = outcomes_of(&self.later_stores, load).collect::<Option<_>>()?;
        for store in self.earlier_stores.iter().flat_map(|stores| stores.to(&load.range)) {
            others.extend(store.change_of(&load.range)?);
        }
        Some(
            [present]
                .into_iter()
                .chain(BTreeSet::from_iter(others).into_iter().filter(|&value| value != present))
                .collect(),
        )
    }

    fn load(&self, instruction: u16, range: Range<u64>) -> Access {
        let ((moment, pc), after) = (self.place.unwrap_or((Moment(0), Address(0))), u64::from(instruction));
        Access {
            moment: Moment(moment.0 + after),
            pc: pc + 4 * after,
            range,
            is_store: false,
            value: None,
            change: None,
        }
    }
}

/// Returns the values of those outcomes that are of one load.
fn outcomes_of(outcomes: &[Outcome], load: &Access) -> impl Iterator<Item = Option<u64>> {
    let own = outcomes.iter().filter(|outcome| (outcome.moment, outcome.address) == (load.moment, load.range.start));
    own.map(|outcome| outcome.value)
}

//! How an epoch is to be replayed: the order of its threads, and what is done where trace or order is lacking.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_history::{Leg, Position};
use rangemap::RangeSet;

use super::concurrency::Concurrency;
use super::loss::{Cause, Loss};
use super::memory::{Finding, Outcome, WatchedRange};
use super::process::Checkpoint;
use crate::path::{Moment, Timeline};
use crate::semantics::Reg;

/// What decides the branches in a gap whose conditions are not known.
#[derive(Clone, Default)]
pub struct Guide {
    /// Whether each of the vDSO's is usually taken. Its results are unknown whichever way they go.
    pub vdso: Arc<BTreeMap<Address, bool>>,
    /// Whether each of the others is taken, in order.
    pub choices: Vec<bool>,
}

/// The way of one thread through a gap.
#[derive(Clone)]
pub struct Crossing {
    pub thread: ThreadId,
    /// The position after the gap.
    pub position: Position,
    /// How many instructions it runs.
    pub instructions: u64,
    pub guide: Guide,
    /// Whether the thread is proven to have run just those instructions in this gap.
    pub is_certain: bool,
}

/// Some bits of registers and some memory that become unknown.
#[derive(Clone)]
pub struct Forgetting {
    pub registers: Vec<(ThreadId, Reg, u64)>,
    pub memory: RangeSet<u64>,
    pub cause: Cause,
}

impl Forgetting {
    pub fn new(cause: Cause) -> Self {
        Self { registers: Vec::new(), memory: RangeSet::new(), cause }
    }

    pub fn is_empty(&self) -> bool {
        self.registers.is_empty() && self.memory.is_empty()
    }

    /// Adds the bits of the registers in which two states of a process differ.
    pub fn add_registers(&mut self, one: &Checkpoint, other: &Checkpoint) {
        for (id, own) in &one.threads.named {
            let Some(theirs) = other.threads.named.get(id).filter(|theirs| !Arc::ptr_eq(own, theirs)) else { continue };
            for register in Reg::all().filter(|&register| !own.registers.knows_alike(&theirs.registers, register)) {
                let [own, theirs] = [own, theirs].map(|thread| thread.registers.get(register).bits);
                self.registers.push((*id, register, !own.either(theirs).known));
            }
        }
    }

    /// Adds all in which two states of a process differ.
    pub fn add(&mut self, one: &Checkpoint, other: &Checkpoint) {
        self.add_registers(one, other);
        self.memory.extend(one.memory.disagreements(&other.memory));
    }
}

/// Something that a replay does between two instructions.
#[derive(Clone)]
pub enum Intervention {
    Cross(Crossing),
    Forget(Forgetting),
}

/// The plan of one epoch.
pub struct Plan {
    pub timeline: Timeline,
    /// What is done before the instructions at some moments, in order.
    pub interventions: Vec<(Moment, Intervention)>,
    /// What the loads that race are given, in order.
    pub outcomes: Vec<Outcome>,
    /// The moment from which the epoch cannot be replayed, and why.
    pub failure: Option<Loss>,
    /// The moments that are replayed, but of which nothing may be shown.
    pub unplaced: RangeSet<Moment>,
    /// What is known of the order of the threads, if they did not take turns.
    pub concurrency: Option<Concurrency>,
}

impl Plan {
    /// Returns the plan that runs the traced ones of some legs in their order, from the moment `start`.
    pub fn of_legs(start: Moment, legs: &[Leg]) -> Self {
        let turns = legs.iter().filter_map(|leg| match leg {
            Leg::Traced(thread, positions) => Some((*thread, positions.clone())),
            Leg::Lost(..) => None,
        });
        Self {
            timeline: Timeline::starting_at(start, turns),
            interventions: Vec::new(),
            outcomes: Vec::new(),
            failure: None,
            unplaced: RangeSet::new(),
            concurrency: None,
        }
    }

    /// Returns the moment up to which it can be followed.
    pub fn end(&self) -> Moment {
        self.failure.map_or(self.timeline.end(), |loss| loss.moment)
    }

    pub fn interventions_at(&self, moment: Moment) -> impl Iterator<Item = &Intervention> {
        let from = &self.interventions[self.interventions.partition_point(|(at, _)| *at < moment)..];
        from.iter().take_while(move |(at, _)| *at == moment).map(|(_, intervention)| intervention)
    }

    pub fn outcomes_at(&self, moment: Moment) -> &[Outcome] {
        let from = &self.outcomes[self.outcomes.partition_point(|outcome| outcome.moment < moment)..];
        &from[..from.partition_point(|outcome| outcome.moment == moment)]
    }

    /// Returns the first moment after this one that has an intervention or a racing load.
    pub fn next_event(&self, moment: Moment) -> Moment {
        let intervention = self.interventions.get(self.interventions.partition_point(|(at, _)| *at <= moment));
        let outcome = self.outcomes.get(self.outcomes.partition_point(|outcome| outcome.moment <= moment));
        let moments = intervention.map(|&(at, _)| at).into_iter().chain(outcome.map(|outcome| outcome.moment));
        moments.min().unwrap_or(Moment(u64::MAX))
    }

    /// Returns why nothing may be shown of the instruction at a moment, if that is so.
    pub fn loss_at(&self, moment: Moment) -> Option<Loss> {
        let unplaced = self.unplaced.get(&moment).map(|span| Loss { moment: span.start, cause: Cause::Unplaced });
        self.failure.filter(|loss| loss.moment <= moment).or(unplaced)
    }

    /// Corrects what a replay has found in a span, for the accesses that it may have had in the wrong place.
    pub fn qualify(&self, findings: &mut Vec<Finding>, span: &Range<Moment>, watched: &[WatchedRange]) {
        for finding in findings.iter_mut().filter(|finding| self.unplaced.contains(&finding.moment)) {
            finding.hit = None;
        }
        let doubtful = self.concurrency.iter().flat_map(|concurrency| concurrency.doubtful_accesses(span, watched));
        for moment in doubtful {
            match findings.binary_search_by_key(&moment, |finding| finding.moment) {
                Ok(index) => findings[index].hit = None,
                Err(index) => findings.insert(index, Finding { moment, hit: None }),
            }
        }
    }
}

//! What the interpreter leaves of a window, for the sweeps to work on.

use etmdb_core::ThreadId;

use super::algebra::{Graph, Value};
use super::effect::{Effect, Surroundings, Time};
use super::machine::{Reg, RegisterFile};
use super::view::Facts;

/// Every value that one thread's registers take in a window.
pub struct Thread {
    pub id: ThreadId,
    /// Each value with the time from which it holds. The first is that at the start.
    pub values: RegisterFile<Vec<(Time, Value)>>,
}

impl Thread {
    pub fn at(&self, register: Reg, time: Time) -> Value {
        match &self.values[register.index()][..] {
            [.., (since, last)] if *since <= time => *last,
            values => values[values.partition_point(|&(since, _)| since <= time) - 1].1,
        }
    }
}

#[derive(Default)]
pub struct Transcript {
    pub graph: Graph,
    pub effects: Vec<Effect>,
    pub threads: Vec<Thread>,
    pub surroundings: Surroundings,
}

impl Transcript {
    pub fn facts(&mut self) -> Facts<'_> {
        Facts { graph: &mut self.graph, effects: &self.effects, surroundings: &self.surroundings }
    }
}

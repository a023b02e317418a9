//! What the interpreter leaves of a window, for the sweeps to work on.

use etmdb_core::ThreadId;

use super::effect::Effect;
use super::environment::Environment;
use super::time::Time;
use crate::algebra::{Graph, Value};
use crate::semantics::{Reg, RegisterFile};

/// Every value that one thread's registers take in a window.
pub struct RegisterLog {
    pub id: ThreadId,
    /// Each value with the time from which it holds. The first is that at the start.
    pub values: RegisterFile<Vec<(Time, Value)>>,
}

impl RegisterLog {
    /// Returns a register's value at a time.
    pub fn at(&self, register: Reg, time: Time) -> Value {
        match &self.values[register.index()][..] {
            [.., (since, last)] if *since <= time => *last,
            values => values[values.partition_point(|&(since, _)| since <= time) - 1].1,
        }
    }
}

/// All that a window's instructions did, in terms of symbolic values.
#[derive(Default)]
pub struct Transcript {
    pub graph: Graph,
    pub effects: Vec<Effect>,
    pub threads: Vec<RegisterLog>,
    pub environment: Environment,
}

/// The parts of a transcript that a sweep works on. Only the graph changes.
pub struct SweepData<'a> {
    pub graph: &'a mut Graph,
    pub effects: &'a [Effect],
    pub environment: &'a Environment,
}

impl Transcript {
    pub fn sweep_data(&mut self) -> SweepData<'_> {
        SweepData { graph: &mut self.graph, effects: &self.effects, environment: &self.environment }
    }
}

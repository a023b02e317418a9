//! States between snapshots, kept so that the next question need not start from a snapshot again.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use crate::path::Moment;

/// A bounded set of states, by their moments.
pub struct Checkpoints<State>(BTreeMap<Moment, State>);

impl<State> Default for Checkpoints<State> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<State> Checkpoints<State> {
    const COUNT: usize = 64;
    /// The limit on the memory of all checkpoints together.
    const BYTES: usize = 128 << 20;

    pub fn within(&self, moments: impl RangeBounds<Moment>) -> impl DoubleEndedIterator<Item = (Moment, &State)> {
        self.0.range(moments).map(|(&moment, state)| (moment, state))
    }

    /// Keeps a state, and makes room by thinning out those far from `focus`. A walk back through any history then
    /// repeats little work. The first always stays. `bytes` measures the memory that they all take.
    pub fn insert(&mut self, moment: Moment, state: State, focus: Moment, bytes: impl Fn() -> usize) {
        self.0.insert(moment, state);
        while self.0.len() > Self::COUNT || (self.0.len() > 2 && bytes() > Self::BYTES) {
            let moments: Vec<Moment> = self.0.keys().copied().collect();
            // The cost of dropping the middle one is the hole that it leaves, divided by its distance from the focus.
            let cost = |three: &[Moment]| (three[2].0 - three[0].0) as f64 / (three[1].0.abs_diff(focus.0) + 1) as f64;
            let spare =
                moments.windows(3).filter(|three| three[1] != moment).min_by(|a, b| cost(a).total_cmp(&cost(b)));
            let Some(three) = spare else { break };
            self.0.remove(&three[1]);
        }
    }
}

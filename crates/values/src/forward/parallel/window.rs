//! All that the worlds have done since there was only one, as a graph.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_history::Position;
use rangemap::RangeSet;

use super::execution::Execution;
use super::open_stores::OpenStores;
use super::schedule::{Notes, Step};
use super::world::{Threads, combine};
use crate::forward::concurrency::Doubts;
use crate::forward::plan::Forgetting;
use crate::semantics::Reg;

/// What has brought a world to one state.
pub enum Node {
    /// It has run these pieces, from that node or from the start of the window.
    Ran(Option<usize>, Vec<Arc<Execution>>),
    /// The worlds of these nodes have become one, which is the first with what differed forgotten.
    Met(Vec<Option<usize>>, Forgetting),
}

#[derive(Clone, Default)]
pub struct Window {
    nodes: Vec<Arc<Node>>,
    /// How many executions they have.
    pub size: usize,
}

impl Window {
    /// Adds a node, and returns its index.
    pub fn add(&mut self, node: Node) -> Option<usize> {
        if let Node::Ran(_, executions) = &node {
            self.size += executions.len();
        }
        self.nodes.push(node.into());
        Some(self.nodes.len() - 1)
    }

    /// Adds to `steps` the first way to the node of the only world that is left, and what differs on the others.
    pub fn settle(self, last: Option<usize>, threads: &Threads, steps: &mut Vec<Step>) {
        let mut is_live = vec![false; self.nodes.len()];
        let mut variants: BTreeMap<(usize, usize), Vec<&Execution>> = BTreeMap::new();
        let (mut unseen, mut has_other_ways) = (Vec::from_iter(last), false);
        while let Some(index) = unseen.pop() {
            match &*self.nodes[index] {
                _ if std::mem::replace(&mut is_live[index], true) => {}
                Node::Ran(parent, executions) => {
                    unseen.extend(parent);
                    for execution in executions {
                        variants.entry((execution.slot, execution.index)).or_default().push(execution);
                    }
                }
                Node::Met(parents, _) => {
                    has_other_ways = true;
                    unseen.extend(parents.iter().flatten());
                }
            }
        }
        let first_parent = |&index: &usize| match &*self.nodes[index] {
            Node::Ran(parent, _) => *parent,
            Node::Met(parents, _) => parents[0],
        };
        let way = Vec::from_iter(std::iter::successors(last, first_parent));
        let (mut ambiguous, mut race, mut stores) = (RangeSet::new(), None, OpenStores::default());
        for &index in way.iter().rev() {
            match &*self.nodes[index] {
                Node::Ran(_, executions) => {
                    for own in executions {
                        steps.push(Step::Pieces(own.slot, own.index..own.index + 1));
                        let (mut notes, differing) = compare(own, &variants[&(own.slot, own.index)], &mut ambiguous);
                        let piece = &threads[own.slot].1[own.index];
                        if let Some(way) = &own.way {
                            let stored = own.stores.footprint.ranges().iter().filter(|range| !range.is_empty());
                            steps.push(Step::Cross(way.clone(), notes.wavering.is_empty()));
                            steps.push(Step::Ambiguous(piece.earliest..piece.latest, stored.cloned().collect()));
                        }
                        if has_other_ways
                            && let Some(memory) = stores.note(own, (piece.earliest, &notes.clock), differing)
                        {
                            notes.doubts.get_or_insert_default().memory = memory;
                        }
                        if let Some(doubts) = &mut notes.doubts {
                            let is_open = |position| doubts.loads.contains(&position);
                            let open = own.outcomes.iter().find(|(outcome, _)| is_open(Position(outcome.moment.0)));
                            race = open.map(|&(_, race)| race).or(race);
                            doubts.race = race.filter(|race| race[0].thread == own.thread);
                        }
                        let is_plain =
                            notes.outcomes.is_empty() && notes.overwritten.is_none() && notes.doubts.is_none();
                        if !is_plain || !notes.wavering.is_empty() || notes.clock != piece.clock {
                            steps.push(Step::Notes(Box::new(notes)));
                        }
                    }
                }
                Node::Met(_, forgetting) if forgetting.is_empty() => {}
                Node::Met(_, forgetting) => steps.push(Step::Forget(Box::new(forgetting.clone()))),
            }
        }
        if !ambiguous.is_empty() {
            let pieces = || variants.keys().map(|&(slot, index)| &threads[slot].1[index]);
            let earliest = pieces().map(|piece| piece.earliest).min().unwrap_or(0);
            steps.push(Step::Ambiguous(earliest..pieces().map(|piece| piece.latest).max().unwrap_or(0), ambiguous));
        }
    }
}

/// Returns the notes on a piece, given all the ways in which it may have run, and the memory to which those store
/// different values. The memory to which only some of them store is added to `ambiguous`.
fn compare(own: &Execution, variants: &[&Execution], ambiguous: &mut RangeSet<u64>) -> (Notes, RangeSet<u64>) {
    let mut differing = RangeSet::new();
    let (mut clock, mut doubts, mut wavering) = (own.clock.clone(), Doubts::default(), Vec::new());
    for other in variants.iter().filter(|other| !std::ptr::eq(own, **other)) {
        clock = combine(&clock, &other.clock, u32::min);
        for register in Reg::all() {
            let [ours, theirs] = [own, other].map(|run| run.registers.as_ref().map(|file| file[register.index()]));
            if ours != theirs {
                doubts.registers.insert(register);
            }
        }
        let is_aligned =
            own.accesses.iter().map(|access| access.moment).eq(other.accesses.iter().map(|access| access.moment));
        for (list, counterparts) in [(&own.accesses, &other.accesses), (&other.accesses, &own.accesses)] {
            for (index, access) in list.iter().enumerate() {
                let from = if is_aligned {
                    index
                } else {
                    counterparts.partition_point(|theirs| theirs.moment < access.moment)
                };
                let mut alike = counterparts[from..].iter().take_while(|theirs| theirs.moment == access.moment);
                if alike.clone().any(|theirs| theirs == access) {
                    continue;
                } else if access.is_store {
                    differing.insert(access.range.clone());
                } else {
                    doubts.loads.push(Position(access.moment.0));
                }
                if !alike.any(|theirs| (&theirs.range, theirs.is_store) == (&access.range, access.is_store)) {
                    ambiguous.extend(access.is_store.then(|| access.range.clone()));
                    wavering.push(access.clone());
                }
            }
        }
        ambiguous.extend(other.overwritten.iter().flat_map(|(memory, _)| memory.iter().cloned()));
    }
    doubts.loads.sort_unstable();
    doubts.loads.dedup();
    let has_doubts = !doubts.loads.is_empty() || doubts.registers != Default::default();
    let notes = Notes {
        clock,
        outcomes: own.outcomes.clone(),
        overwritten: own.overwritten.clone(),
        doubts: has_doubts.then_some(doubts),
        wavering,
    };
    (notes, differing)
}

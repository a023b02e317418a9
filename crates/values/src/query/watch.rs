//! Finds the accesses to a piece of memory in a window.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_core::{Address, ThreadId, Watch};
use etmdb_history::{Direction, Position};

use super::location::Location;
use super::overlap::Overlap;
use crate::algebra::Graph;
use crate::interpreter::{Effect, EffectKind, Extent, Time};
use crate::solver::Window;

/// A piece of memory to search for accesses to.
#[derive(Clone, Copy, Debug)]
pub struct Watched {
    /// Where it starts.
    pub location: Location,
    /// Its length, in bytes.
    pub length: u64,
    /// Which kinds of access count.
    pub watch: Watch,
}

/// How far one call of [`Values::search`](crate::Values::search) has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SearchProgress {
    /// The instruction at this position touches the piece of memory with this index, or one in the gap after it does.
    Hit(Position, usize),
    /// No instruction up to this position is known to touch any.
    Reached(Position),
}

/// An instruction that may have touched what is watched, each time that it ran with an address that is not known.
#[derive(Clone, Copy, Debug)]
pub struct Suspect {
    /// The thread in which a search first passed it.
    pub thread: ThreadId,
    /// Its address.
    pub pc: Address,
    /// The position at which a search first passed it.
    pub position: Position,
    /// How many times a search passed it.
    pub count: u64,
}

/// The suspect instructions that searches have passed.
#[derive(Clone, Debug, Default)]
pub struct Suspects {
    list: Vec<Suspect>,
    indexes: BTreeMap<Address, usize>,
    pub(super) inferred: u64,
    pub(super) hits_in_gaps: BTreeMap<(ThreadId, Position), Address>,
}

impl Suspects {
    /// Returns them in the order in which a search first passed them.
    pub fn list(&self) -> &[Suspect] {
        &self.list
    }

    /// Returns how many times they were passed in all.
    pub fn total(&self) -> u64 {
        self.list.iter().map(|suspect| suspect.count).sum()
    }

    /// Returns how many instructions the searches have passed by inference, which is far slower than replay.
    pub fn inferred(&self) -> u64 {
        self.inferred
    }

    /// Returns the address of the instruction that made a hit, if that ran in the gap after the one that it is given as.
    pub fn hit_in_gap(&self, thread: ThreadId, position: Position) -> Option<Address> {
        self.hits_in_gaps.get(&(thread, position)).copied()
    }

    /// Forgets the instructions that have been passed so far.
    pub fn forget_passed(&mut self) {
        self.list.clear();
        self.indexes.clear();
    }

    pub(super) fn add(&mut self, thread: ThreadId, position: Position, pc: Address) {
        let index = *self.indexes.entry(pc).or_insert(self.list.len());
        match self.list.get_mut(index) {
            Some(suspect) => suspect.count += 1,
            None => self.list.push(Suspect { thread, pc, position, count: 1 }),
        }
    }
}

/// An instruction that a search has found, named by how many came before it in the window.
pub(super) enum Finding {
    /// The instruction touched the piece of memory with this index.
    Hit(u64, usize),
    /// The instruction may have touched one.
    Suspect(u64),
}

/// Returns what one thread's instructions did to `watched`, in the order of `direction`.
pub(super) fn findings<'a>(
    window: &'a Window,
    thread: ThreadId,
    instructions: Range<u64>,
    direction: Direction,
    watched: &'a [(Extent, Watch)],
) -> impl Iterator<Item = Finding> {
    let effects = &window.transcript.effects;
    let index = |count| effects.partition_point(|effect| effect.time <= Time::after(count));
    let mut effects = effects[index(instructions.start)..index(instructions.end)].iter();
    let in_order =
        std::iter::from_fn(move || if direction == Direction::Forward { effects.next() } else { effects.next_back() });
    let own = in_order.filter(move |effect| window.transcript.threads[effect.thread].id == thread);
    let mut last_suspect = None;
    own.filter_map(move |effect| {
        let overlaps =
            || watched.iter().map(|(extent, watch)| overlap(&window.transcript.graph, effect, extent, *watch));
        let (instruction, is_kernel) = effect.time.instruction();
        // What the kernel leaves on return has been found already, at the call. A signal's frame has not.
        if is_kernel && !matches!(effect.kind, EffectKind::ClobberMemory) {
            return None;
        }
        match overlaps().position(|overlap| matches!(overlap, Overlap::Exactly(_))) {
            Some(index) => Some(Finding::Hit(instruction, index)),
            None if overlaps().all(|overlap| matches!(overlap, Overlap::None)) => None,
            None if last_suspect == Some(instruction) => None,
            None => {
                last_suspect = Some(instruction);
                Some(Finding::Suspect(instruction))
            }
        }
    })
}

/// Returns how an effect relates to a watched extent, counting only the accesses that `watch` asks for.
fn overlap(graph: &Graph, effect: &Effect, watched: &Extent, watch: Watch) -> Overlap {
    match (&effect.kind, watch) {
        (EffectKind::Load { .. }, Watch::Write) | (EffectKind::Gap, _) => Overlap::None,
        (EffectKind::Load { access, .. }, _) => {
            Overlap::of_extent(Extent::new(graph, access.address, access.size.into()), true, watched)
        }
        (_, Watch::Read) => Overlap::None,
        _ => Overlap::of_write(graph, effect, watched),
    }
}

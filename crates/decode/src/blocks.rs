//! Basic blocks, each decoded once, so that an atom is one step through a table.

use std::ops::AddAssign;

use etmdb_core::Address;
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use super::isa::{P0, P0Options, StackSwitch};
use super::{Exit, Place, Run};

/// A block's place in its cache. IDs are small and dense, so observers can index by them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockId(pub u32);

impl BlockId {
    /// The mark in a [`Link`] whose atom needs more than a table step, or has not been seen yet.
    pub(super) const UNLINKED: Self = Self(u32::MAX);
    /// The mark in a [`Link`] whose atom leads where the trace will say.
    pub(super) const INDIRECT: Self = Self(u32::MAX - 1);
    /// The mark in a [`Link`] whose atom pushes on to the tracer's return stack, and then leads to the block's callee.
    pub(super) const PUSH: Self = Self(u32::MAX - 2);
}

/// What one atom does in one block.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub next: BlockId,
    pub weight: Weight,
}

/// What one atom adds to a [`Tally`].
#[derive(Clone, Copy)]
pub(super) struct Weight(u32);

/// Counts of instructions and of calls in one word, so that one addition keeps both.
#[derive(Clone, Copy, Default)]
pub struct Tally(u64);

impl Tally {
    /// The count of calls must stay below this.
    pub const CALLS: usize = 256;

    /// Returns the tally with its count of calls set to zero.
    #[inline]
    pub fn without_calls(self) -> Self {
        Self(self.0 - self.calls() as u64)
    }

    /// Returns the tally with one call fewer if `returns`, in which case it must have one.
    #[inline]
    pub fn after_return(self, returns: bool) -> Self {
        Self(self.0 - u64::from(returns))
    }

    /// Returns the count of instructions.
    #[inline]
    pub fn instructions(self) -> u64 {
        self.0 / Self::CALLS as u64
    }

    /// Returns the count of calls.
    #[inline]
    pub fn calls(self) -> usize {
        self.0 as usize % Self::CALLS
    }
}

impl AddAssign<Weight> for Tally {
    #[inline]
    fn add_assign(&mut self, weight: Weight) {
        self.0 += u64::from(weight.0);
    }
}

/// The code that blocks belong to, and how a tracer divides it. An address space's version stands for the space as
/// well.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct CodeView {
    options: P0Options,
    /// The version and the options in one word, with room for the instruction set.
    packed: u64,
}

impl CodeView {
    #[inline]
    pub fn new(version: u64, options: P0Options) -> Self {
        let P0Options { return_stack, wait, transaction_start, data_barriers } = options;
        let flags = [return_stack, wait, transaction_start, data_barriers];
        Self { options, packed: flags.iter().fold(version, |packed, &flag| packed << 1 | u64::from(flag)) << 2 }
    }

    #[inline(always)]
    fn key(self, place: Place) -> Key {
        (self.packed | place.isa as u64, place.address)
    }
}

type Key = (u64, Address);

/// A cache of basic blocks. One cache may serve any number of decoders, sources and address spaces.
pub struct BlockCache {
    /// Each block's successor when not taken, and when taken. An atom waits for nothing else, so these lie apart.
    pub(super) links: [Vec<Link>; 2],
    /// The instructions of each block.
    pub(super) runs: Vec<Run>,
    /// The block that each block calls, where its link is [`BlockId::PUSH`].
    pub(super) callees: Vec<BlockId>,
    /// The instruction that ends each block, or `None` where the known code ends first.
    ends: Vec<Option<P0>>,
    index: FxHashMap<Key, BlockId>,
    /// How many times it has been emptied.
    pub(super) generation: u64,
    /// The recently used part of the index, by the low bits of the address. The whole is too large for the processor's
    /// nearer caches.
    recent: Box<[(Key, BlockId); Self::RECENT]>,
}

impl Default for BlockCache {
    fn default() -> Self {
        let recent = vec![((u64::MAX, Address(0)), BlockId::UNLINKED); Self::RECENT];
        let recent = recent.try_into().expect("the lengths are the same");
        Self {
            links: Default::default(),
            runs: Vec::new(),
            callees: Vec::new(),
            ends: Vec::new(),
            index: FxHashMap::default(),
            generation: 0,
            recent,
        }
    }
}

impl BlockCache {
    /// The most blocks to keep: about 400 MB, which only a trace through many versions of large programs reaches.
    const LIMIT: usize = 1 << 22;
    const RECENT: usize = if cfg!(fuzzing) { 1 << 6 } else { 1 << 14 };

    #[inline]
    pub(super) fn get(&self, id: BlockId) -> (Run, Option<P0>) {
        (self.runs[id.0 as usize], self.ends[id.0 as usize])
    }

    /// Returns the block that starts at `place`, or `None` if there is no code there that we can read.
    #[inline(always)]
    pub(super) fn find(&mut self, space: &AddressSpace, view: CodeView, place: Place) -> Option<BlockId> {
        self.known(view, place).or_else(|| self.add(space, view, place))
    }

    /// Returns the block that starts at `place`, if it is in the cache already.
    #[inline(always)]
    pub(super) fn known(&mut self, view: CodeView, place: Place) -> Option<BlockId> {
        let key = view.key(place);
        let recent = &mut self.recent[(place.address.0 >> 2) as usize % Self::RECENT];
        if recent.0 != key {
            *recent = (key, *self.index.get(&key)?);
        }
        Some(recent.1)
    }

    /// Does as [`Self::known`], without noting the block as recent.
    #[inline]
    pub(super) fn peek(&self, view: CodeView, place: Place) -> Option<BlockId> {
        self.index.get(&view.key(place)).copied()
    }

    #[cold]
    fn add(&mut self, space: &AddressSpace, view: CodeView, place: Place) -> Option<BlockId> {
        let (run, end) = scan(space, place, view.options);
        if run.count == 0 {
            return None;
        }
        let id = BlockId(self.runs.len() as u32);
        self.runs.push(run);
        for links in &mut self.links {
            links.push(Link { next: BlockId::UNLINKED, weight: Weight(0) });
        }
        self.callees.push(BlockId::UNLINKED);
        self.ends.push(end);
        self.index.insert(view.key(place), id);
        Some(id)
    }

    /// Lets the table take this atom from now on, unless the block is too long to be weighed.
    pub(super) fn link(&mut self, id: BlockId, taken: bool, pushes: bool, mut next: BlockId) {
        if pushes && next != BlockId::UNLINKED {
            self.callees[id.0 as usize] = next;
            next = BlockId::PUSH;
        }
        let run = &self.runs[id.0 as usize];
        if let Some(instructions) = run.count.checked_mul(Tally::CALLS as u32) {
            let weight = Weight(instructions + u32::from(taken && run.exit == Exit::Call));
            self.links[usize::from(taken)][id.0 as usize] = Link { next, weight };
        }
    }

    /// Empties a cache that has grown too large. IDs from before the call mean nothing after it.
    pub(super) fn trim(&mut self) {
        if self.runs.len() > Self::LIMIT {
            *self = Self { generation: self.generation + 1, ..Self::default() };
        }
    }
}

/// Reads one block: the instructions up to the first that has an atom, which is returned too.
fn scan(space: &AddressSpace, Place { address: start, isa }: Place, options: P0Options) -> (Run, Option<P0>) {
    let mut run = Run { start, end: start, count: 0, isa, exit: Exit::Fall };
    while let Some(opcode) = isa.fetch(space, run.end)
        && run.count < u32::MAX
    {
        let p0 = isa.classify(space, opcode, run.end, options);
        run.end = run.end + opcode.size;
        run.count += 1;
        if let Some(p0) = p0 {
            let switch = || isa.stack_switch_before(space, run.end);
            let may_return = || isa.may_return(space, opcode, run.end - opcode.size);
            run.exit = match p0.exit {
                Exit::Jump if p0.target.is_none() && (switch().is_some() || may_return()) => Exit::Unwind,
                Exit::Return if switch() == Some(StackSwitch::Move) => Exit::Unwind,
                exit => exit,
            };
            return (run, Some(p0));
        }
    }
    (run, None)
}

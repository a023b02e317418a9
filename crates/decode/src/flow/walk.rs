//! Atoms and addresses as steps through the table of blocks. Most of the time spent in decoding is spent here.

use std::hint::select_unpredictable;

use etmdb_core::Address;

use super::location::isa_of;
use super::return_stack::ReturnStack;
use super::{Atoms, Location};
use crate::blocks::{CodeView, Link};
use crate::isa::Isa;
use crate::{BlockCache, BlockId, Exit, Place, Run, Tally};

/// Atoms, and the address that follows them, if one does. Most trace is nothing but these.
#[derive(Clone, Copy)]
pub struct Hop {
    pub(super) atoms: Atoms,
    /// The address. It may be anything if `has_address` is false.
    pub(super) address: Address,
    pub(super) thumb: bool,
    has_address: bool,
    /// The block at that address, once it has been looked up.
    pub(super) target: BlockId,
}

impl Hop {
    /// How many to parse before following any.
    pub const BATCH: usize = 128;

    #[inline(always)]
    pub fn new(atoms: Atoms, to: Option<Location>) -> Self {
        Self::leading_to(atoms, to.unwrap_or_default(), to.is_some())
    }

    /// Does as [`Self::new`], for a caller that must not branch on whether there is an address.
    #[inline(always)]
    pub fn leading_to(atoms: Atoms, Location { address, thumb }: Location, has_address: bool) -> Self {
        Self { atoms, address, thumb, has_address, target: BlockId::UNLINKED }
    }

    #[inline(always)]
    pub(super) fn to(&self) -> Option<Location> {
        self.has_address.then_some(Location { address: self.address, thumb: self.thumb })
    }
}

/// What a walk needs where the tracer has a return stack.
pub(super) struct Returns<'a> {
    pub stack: &'a mut ReturnStack,
    pub blocks: &'a BlockCache,
    pub view: CodeView,
}

impl Returns<'_> {
    /// Pushes the return address of a call, and returns the block that the call leads to.
    #[inline(never)]
    fn push(&mut self, call: BlockId) -> BlockId {
        let run = &self.blocks.runs[call.0 as usize];
        self.stack.push(run.end, run.isa == Isa::T32);
        self.blocks.callees[call.0 as usize]
    }

    /// Pops the target of a branch whose address was left out, if that is a known block.
    #[inline(never)]
    fn pop(&mut self, from: &Run) -> Option<BlockId> {
        let place = |address, thumb| Place { address, isa: isa_of(from.isa == Isa::A64, thumb) };
        self.stack
            .pop_target_if(from.exit == Exit::Call, |address, thumb| self.blocks.peek(self.view, place(address, thumb)))
    }
}

/// Follows hops for as long as the table knows the way.
///
/// As an iterator, it yields the blocks that the atoms of one hop pass through. [`Self::hop`] then goes on to the next.
pub struct Walk<'a, 'b> {
    returns: Option<&'b mut Returns<'a>>,
    runs: &'a [Run],
    links: [&'a [Link]; 2],
    generation: u64,
    /// The hops that remain. The first is under way.
    pub(super) hops: &'a [Hop],
    /// The atoms that the first hop has left.
    pub(super) atoms: Atoms,
    /// The block about to run, and the one before it.
    pub(super) at: BlockId,
    pub(super) last: BlockId,
    /// What has run so far. The observer must take calls off it before they overflow: a hop adds up to 63.
    pub tally: Tally,
    /// The last block that an address led to, and the tally there.
    pub(super) confirmed: (BlockId, Tally),
}

/// One block that a [`Walk`] passed through.
pub struct BlockStep {
    /// The block, which is an index into [`Walk::runs`].
    pub block: BlockId,
    /// Whether its last instruction branched.
    pub taken: bool,
    /// The walk's tally as it was before the block.
    pub tally: Tally,
}

/// An indirect branch that a [`Walk`] followed.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    /// The run that ends with the branch.
    pub from: &'a Run,
    /// Where the branch went.
    pub target: Address,
    /// The block there.
    to: &'a Run,
}

impl Arrival<'_> {
    /// Returns the arguments for [`Observer::arrive`](crate::Observer::arrive).
    #[inline]
    pub fn parts(self) -> (Exit, Place, Place) {
        let Self { from, target, to } = self;
        (from.exit, Place { address: from.end, isa: from.isa }, Place { address: target, isa: to.isa })
    }
}

impl<'a, 'b> Walk<'a, 'b> {
    /// Starts a walk at the block `at`. `atoms` stand for those of the first hop.
    #[inline(always)]
    pub(super) fn new(
        blocks: &'a BlockCache,
        returns: Option<&'b mut Returns<'a>>,
        at: BlockId,
        atoms: Atoms,
        hops: &'a [Hop],
    ) -> Self {
        // With one length for all three, one comparison checks an ID for each.
        let (runs, tally) = (&blocks.runs[..], Tally::default());
        let links = [&blocks.links[0][..runs.len()], &blocks.links[1][..runs.len()]];
        let confirmed = (BlockId::UNLINKED, tally);
        Self { returns, runs, links, generation: blocks.generation, hops, atoms, at, last: at, tally, confirmed }
    }

    /// Returns the instructions of each block, by its ID.
    #[inline(always)]
    pub fn runs(&self) -> &'a [Run] {
        self.runs
    }

    /// Returns a number that changes when the IDs come to mean other blocks.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Goes on from where the iterator stopped, which is usually the end of a hop. Returns `None` at the end of the
    /// walk, and otherwise the indirect branch that was followed, if there was one.
    #[inline(always)]
    pub fn hop(&mut self) -> Option<Option<Arrival<'a>>> {
        if self.at == BlockId::PUSH {
            self.at = self.returns.as_mut()?.push(self.last);
            return Some(None);
        } else if !self.atoms.is_empty() {
            let from = self.runs.get(self.last.0 as usize)?;
            if self.at != BlockId::INDIRECT {
                return None;
            }
            self.at = self.returns.as_mut()?.pop(from)?;
            self.confirmed = (self.at, self.tally);
            let to = &self.runs[self.at.0 as usize];
            return Some(Some(Arrival { from, target: to.start, to }));
        }
        let [hop, next, ..] = self.hops else { return None };
        let arrival = match (hop.to(), self.at) {
            (Some(Location { address, .. }), BlockId::INDIRECT) => {
                let (from, to) = (self.runs.get(self.last.0 as usize)?, self.runs.get(hop.target.0 as usize)?);
                self.at = hop.target;
                self.confirmed = (hop.target, self.tally);
                Some(Arrival { from, target: address, to })
            }
            (None, _) => None,
            (Some(_), _) => return None,
        };
        self.hops = &self.hops[1..];
        self.atoms = next.atoms;
        Some(arrival)
    }
}

impl Iterator for Walk<'_, '_> {
    type Item = BlockStep;

    /// Takes one step. Nothing here branches on an atom: the traced program's branches are as hard to predict now as
    /// they were then.
    #[inline(always)]
    fn next(&mut self) -> Option<BlockStep> {
        let mut rest = self.atoms;
        let taken = rest.next()?;
        // The table is chosen first, so that each step waits for one load and nothing else.
        let links = select_unpredictable(taken, self.links[1], self.links[0]);
        let Link { next, weight } = *links.get(self.at.0 as usize)?;
        if next == BlockId::UNLINKED {
            return None;
        }
        self.last = self.at;
        self.at = next;
        self.atoms = rest;
        let tally = self.tally;
        self.tally += weight;
        Some(BlockStep { block: self.last, taken, tally })
    }
}

//! Basic blocks, each decoded once, so that an atom is one step through a table.

use rustc_hash::FxHashMap;

use super::isa::{Isa, P0, P0Options, StackSwitch};
use super::{Exit, Run};
use crate::image::{Address, AddressSpace};

/// A block's place in its cache. IDs are small and dense, so observers can index by them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockId(pub u32);

impl BlockId {
    /// In [`Block::next`]: this atom needs more than a table step, or has not been seen yet.
    pub(super) const UNLINKED: Self = Self(u32::MAX);
}

/// What the atom loop reads. Two fit in a cache line.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub run: Run,
    /// The successors when not taken and when taken.
    pub next: [BlockId; 2],
}

/// Which code a block belongs to. The address space's version stands for the space as well.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    version: u64,
    address: Address,
    isa: Isa,
    options: P0Options,
}

/// The cache. It may serve any number of decoders, sources and address spaces.
#[derive(Default)]
pub struct Blocks {
    pub(super) table: Vec<Block>,
    /// The instruction that ends each block, or `None` where the known code ends first.
    ends: Vec<Option<P0>>,
    index: FxHashMap<Key, BlockId>,
}

impl Blocks {
    /// About 400 MB, which only a trace through many versions of large programs reaches.
    const LIMIT: usize = 1 << 22;

    #[inline]
    pub(super) fn get(&self, id: BlockId) -> (Run, Option<P0>) {
        (self.table[id.0 as usize].run, self.ends[id.0 as usize])
    }

    /// The block that starts at `address`, or `None` if there is no code there that we can read.
    #[inline(always)]
    pub(super) fn find(
        &mut self,
        space: &AddressSpace,
        address: Address,
        isa: Isa,
        options: P0Options,
    ) -> Option<BlockId> {
        let key = Key { version: space.version(), address, isa, options };
        self.index.get(&key).copied().or_else(|| self.add(space, key))
    }

    #[cold]
    fn add(&mut self, space: &AddressSpace, key: Key) -> Option<BlockId> {
        let (run, end) = scan(space, key);
        if run.count == 0 {
            return None;
        }
        let id = BlockId(self.table.len() as u32);
        self.table.push(Block { run, next: [BlockId::UNLINKED; 2] });
        self.ends.push(end);
        self.index.insert(key, id);
        Some(id)
    }

    /// Empties a cache that has grown too large. IDs from before the call mean nothing after it.
    pub(super) fn trim(&mut self) {
        if self.table.len() > Self::LIMIT {
            *self = Self::default();
        }
    }
}

fn scan(space: &AddressSpace, Key { address: start, isa, options, .. }: Key) -> (Run, Option<P0>) {
    let mut run = Run { start, end: start, count: 0, isa, exit: Exit::Fall };
    while let Some(opcode) = isa.fetch(space, run.end).filter(|_| run.count < u32::MAX) {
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

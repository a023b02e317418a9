//! Follows atoms and addresses through the code. Every protocol's front end drives this one mechanism.
//!
//! This file has the state, and takes `atoms` on a `walk` through the table of blocks. The rarer things that a trace says
//! are in `elements` and `straight`, and `locate` finds the way again after them.

mod atoms;
mod elements;
mod locate;
mod straight;
mod walk;

use std::sync::Arc;

pub use atoms::{AtomTable, Atoms};
use etmdb_core::Address;
use etmdb_image::AddressSpace;
use walk::Returns;
pub use walk::{Hop, Walk};

use super::blocks::Reading;
use super::isa::{Isa, P0Options};
use super::return_stack::ReturnStack;
use super::{BlockId, Blocks, CodeMap, Context, Event, Exception, ExceptionKind, Exit, Observer, Place, Run, TraceId};

/// What an M-profile ETMv4 tracer gives as the return address when one handler follows another directly.
pub(super) const TAIL_CHAIN: Address = Address(0xffff_fffe);

/// An address from the trace, with the bit that tells T32 from the other instruction sets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Location {
    pub address: Address,
    pub thumb: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pc {
    /// Nothing is executing: the trace has just begun, or an exception was taken.
    Suspended,
    At(Address),
    /// An indirect branch was taken, and its target is still to come.
    Target {
        exit: Exit,
        from: Address,
    },
    /// Where the code leads, though the trace does not bear it out.
    Astray(Address),
    /// Inside a gap that has been reported.
    Unknown,
    /// The same, just after the indirect branch that ends here, for which the trace gave no target.
    Stranded(Address),
}

/// The part of a checkpoint that all protocols share.
#[derive(Clone, Debug)]
pub(super) struct Flow {
    source: TraceId,
    options: P0Options,
    return_stack: Option<ReturnStack>,
    pc: Pc,
    thumb: bool,
    /// An address that does not follow from what came before. It counts only once something executes there: tracers
    /// also report addresses in code that they are not tracing.
    offered: Option<Location>,
    /// The return address of an exception since which tracing has stayed on.
    in_exception: Option<Address>,
    /// Whether no timestamp and no synchronisation point has followed that exception.
    exception_is_undated: bool,
    /// Whether a Trace On has come as part of a synchronisation point. The next address shows if tracing was ever off.
    may_have_paused: bool,
    context: Option<(Context, Arc<AddressSpace>)>,
    /// A context that takes effect at the target of the branch under way.
    next_context: Option<Context>,
    /// How many instructions have been decoded and not withdrawn, counting from any place before the two below.
    executed: u64,
    /// The last address that the trace gave, and `executed` as it was then.
    confirmed: (Location, u64),
    /// `executed` as it was when the transaction under way began.
    transaction: Option<u64>,
}

impl Flow {
    pub fn new(source: TraceId, options: P0Options) -> Self {
        Self {
            source,
            options,
            return_stack: options.return_stack.then(ReturnStack::default),
            pc: Pc::Suspended,
            thumb: false,
            offered: None,
            in_exception: None,
            exception_is_undated: false,
            may_have_paused: false,
            context: None,
            next_context: None,
            executed: 0,
            confirmed: (Location::default(), 0),
            transaction: None,
        }
    }

    pub fn context(&self) -> Option<&(Context, Arc<AddressSpace>)> {
        self.context.as_ref()
    }
}

impl PartialEq for Flow {
    fn eq(&self, other: &Self) -> bool {
        let state = |flow: &Self| {
            #[rustfmt::skip]
            let Self {
                source, options, return_stack: _, pc, thumb, offered, in_exception, ref context, next_context, executed,
                confirmed, transaction, exception_is_undated, may_have_paused,
            } = *flow;
            let context = context.as_ref().map(|(context, space)| (*context, space.version()));
            let pending = (offered, in_exception, exception_is_undated, may_have_paused, next_context);
            (source, options, pc, thumb, pending, context, executed, confirmed, transaction)
        };
        state(self) == state(other) && self.return_stack == other.return_stack
    }
}

/// A [`Flow`] at work.
pub(super) struct Follower<'a, O: Observer> {
    flow: &'a mut Flow,
    blocks: &'a mut Blocks,
    code: &'a dyn CodeMap,
    observer: &'a mut O,
    /// The block about to run. While it is set it stands for `flow.pc`, which is stale.
    block: BlockId,
    /// That of the flow's context, ready for looking up blocks.
    reading: Reading,
    batch: Option<Box<[Hop; Hop::BATCH]>>,
}

impl<O: Observer> Drop for Follower<'_, O> {
    /// Leaves the flow independent of this cache, and of where decoding began, and so fit to be a checkpoint.
    fn drop(&mut self) {
        self.leave_table();
        let Flow { executed, confirmed: (_, confirmed), transaction, .. } = self.flow;
        let origin = transaction.map_or(*confirmed, |start| start.min(*confirmed));
        [executed, confirmed].into_iter().chain(transaction).for_each(|count| *count -= origin);
    }
}

impl<'a, O: Observer> Follower<'a, O> {
    pub fn new(flow: &'a mut Flow, blocks: &'a mut Blocks, code: &'a dyn CodeMap, observer: &'a mut O) -> Self {
        let version = flow.context.as_ref().map_or(0, |(_, space)| space.version());
        let reading = Reading::new(version, flow.options);
        Self { flow, blocks, code, observer, block: BlockId::UNLINKED, reading, batch: None }
    }

    pub fn atoms(&mut self, atoms: Atoms) {
        self.hops(&mut [Hop::new(atoms, None)]);
    }

    /// Follows the hops that `parse` puts at the start of a batch and counts, until it has no more.
    #[inline]
    pub fn batches(&mut self, mut parse: impl FnMut(&mut [Hop; Hop::BATCH]) -> usize) {
        let mut batch = self.batch.take().unwrap_or_else(|| Box::new([Hop::new(Atoms::NONE, None); Hop::BATCH]));
        loop {
            let count = parse(&mut batch);
            self.hops(&mut batch[..count]);
            if count < Hop::BATCH {
                break;
            }
        }
        self.batch = Some(batch);
    }

    /// Walks the table, and does the long way whatever the table cannot.
    #[inline(never)]
    fn hops(&mut self, mut hops: &mut [Hop]) {
        let Some(mut atoms) = hops.first().map(|hop| hop.atoms) else { return };
        let mut aimed = None;
        loop {
            // No context is pending while a block is known, so the code cannot change during a walk.
            let (reading, aarch64) = (self.reading, self.is_aarch64());
            if hops.len() > 1 && aimed.replace((reading, aarch64)) != Some((reading, aarch64)) {
                aim(hops, self.blocks, reading, aarch64);
            }
            let blocks = &*self.blocks;
            let mut returns = self.flow.return_stack.as_mut().map(|stack| Returns { stack, blocks, reading });
            let mut walk = Walk::new(blocks, returns.as_mut(), self.block, atoms, hops);
            self.observer.walk(&mut walk);
            let Walk { at, last, tally, confirmed, .. } = walk;
            let done = hops.len() - walk.hops.len();
            (atoms, hops) = (walk.atoms, &mut hops[done..]);
            if let Some(run) = self.blocks.runs.get(confirmed.0.0 as usize) {
                let location = Location { address: run.start, thumb: run.isa == Isa::T32 };
                self.flow.confirmed = (location, self.flow.executed + confirmed.1.instructions());
            }
            (self.block, self.flow.executed) = (at, self.flow.executed + tally.instructions());
            if at == BlockId::INDIRECT {
                let run = self.blocks.runs[last.0 as usize];
                (self.block, self.flow.thumb) = (BlockId::UNLINKED, run.isa == Isa::T32);
                self.flow.pc = Pc::Target { exit: run.exit, from: run.end };
            }

            if let Some(taken) = atoms.next() {
                self.unlinked_atom(taken);
                continue;
            }
            hops[0].to().into_iter().for_each(|location| self.address(location));
            let [_, next, ..] = hops else { return };
            (atoms, hops) = (next.atoms, &mut hops[1..]);
        }
    }

    #[inline]
    fn leave_table(&mut self) {
        if let Some(run) = self.blocks.runs.get(self.block.0 as usize) {
            self.flow.pc = Pc::At(run.start);
            self.flow.thumb = run.isa == Isa::T32;
            self.block = BlockId::UNLINKED;
        }
    }

    #[inline]
    fn confirm(&mut self, location: Location) {
        self.flow.pc = Pc::At(location.address);
        self.flow.thumb = location.thumb;
        self.flow.confirmed = (location, self.flow.executed);
    }

    #[inline(always)]
    fn arrive(&mut self, exit: Exit, from: Address, target: Location) {
        if self.flow.next_context.is_some() {
            return self.arrive_in_new_context(exit, from, target);
        }
        let aarch64 = self.is_aarch64();
        let to = Place { address: target.address, isa: isa_of(aarch64, target.thumb) };
        self.observer.arrive(exit, Place { address: from, isa: isa_of(aarch64, self.flow.thumb) }, to);
        self.confirm(target);
        self.block = self.find(target.address).unwrap_or(BlockId::UNLINKED);
    }

    #[cold]
    fn arrive_in_new_context(&mut self, exit: Exit, from: Address, target: Location) {
        let Some(context) = self.flow.next_context.take() else { return };
        let to = Place { address: target.address, isa: isa_of(context.aarch64, target.thumb) };
        self.observer.arrive(exit, self.place(from), to);
        self.confirm(target);
        self.context(context);
        if let Pc::At(address) = self.flow.pc {
            self.block = self.find(address).unwrap_or(BlockId::UNLINKED);
        }
    }

    fn suspend(&mut self, kind: ExceptionKind, return_address: Address) {
        self.observer.event(Event::Exception(Exception { kind, return_address, isa: self.isa() }));
        self.flow.pc = Pc::Suspended;
    }

    #[inline]
    fn is_aarch64(&self) -> bool {
        self.flow.context.as_ref().is_some_and(|(context, _)| context.aarch64)
    }

    #[inline]
    fn isa(&self) -> Isa {
        isa_of(self.is_aarch64(), self.flow.thumb)
    }

    #[inline]
    fn place(&self, address: Address) -> Place {
        Place { address, isa: self.isa() }
    }

    #[inline(always)]
    fn find(&mut self, address: Address) -> Option<BlockId> {
        let (_, space) = self.flow.context.as_ref()?;
        self.blocks.find(space, self.reading, self.place(address))
    }

    /// Does what the table step does, for every other case, and links the blocks so that the table can do it next time.
    #[inline(never)]
    fn unlinked_atom(&mut self, taken: bool) {
        let mut id = self.block;
        if id == BlockId::UNLINKED {
            let Some(found) = self.locate() else { return };
            id = found;
        }
        self.leave_table();
        let (run, p0) = self.blocks.get(id);
        let Some(p0) = p0 else {
            self.execute(&run);
            return self.unreadable(run.end);
        };
        let target = if taken { p0.target } else { Some(run.end) };
        // Some tracers report a branch to the next instruction as not taken.
        if !taken && !p0.conditional && p0.target != Some(run.end) {
            self.contradict(self.last_of(&run));
        }
        self.flow.thumb ^= taken && p0.exchanges;
        if let Pc::Astray(_) = self.flow.pc {
            self.observer.event(Event::Astray(run));
            self.flow.pc = target.map_or(Pc::Unknown, Pc::Astray);
            return;
        }

        self.observer.run(&run, taken);
        self.flow.executed += u64::from(run.count);
        let pushed = self.push_return(&run, taken);
        let link = if let Some(target) = target {
            self.flow.pc = Pc::At(target);
            self.block = self.find(target).unwrap_or(BlockId::UNLINKED);
            self.block
        } else {
            self.flow.pc = Pc::Target { exit: run.exit, from: run.end };
            BlockId::INDIRECT
        };
        self.blocks.link(id, taken, pushed, link);
    }

    /// Returns whether the tracer pushes on to its return stack after this run.
    #[inline]
    fn push_return(&mut self, run: &Run, taken: bool) -> bool {
        let stack = self.flow.return_stack.as_mut().filter(|_| taken && run.exit == Exit::Call);
        stack.map(|stack| stack.push(run.end, run.isa == Isa::T32)).is_some()
    }
}

/// Looks up all the targets together, so that the processor can wait for many of them at once.
#[inline(never)]
fn aim(hops: &mut [Hop], blocks: &mut Blocks, reading: Reading, aarch64: bool) {
    for hop in hops {
        let place = Place { address: hop.address, isa: isa_of(aarch64, hop.thumb) };
        hop.target = blocks.known(reading, place).unwrap_or(BlockId::UNLINKED);
    }
}

#[inline]
fn isa_of(aarch64: bool, thumb: bool) -> Isa {
    match (aarch64, thumb) {
        (true, _) => Isa::A64,
        (false, true) => Isa::T32,
        (false, false) => Isa::A32,
    }
}

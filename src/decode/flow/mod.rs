//! Follows atoms and addresses through the code. Every protocol's front end drives this one mechanism.

mod atoms;
mod straight;
mod walk;

use std::sync::Arc;

use super::blocks::Reading;
use super::isa::{Isa, P0Options};
use super::return_stack::ReturnStack;
use super::{
    BlockId, Blocks, CodeMap, Context, Event, Exception, ExceptionKind, Exit, Gap, Observer, Place, Run, TraceId,
};
use crate::image::{Address, AddressSpace, Content};

pub use atoms::{AtomTable, Atoms};
use walk::Returns;
pub use walk::{Hop, Walk};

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
                confirmed, transaction,
            } = *flow;
            let context = context.as_ref().map(|(context, space)| (*context, space.version()));
            (source, options, pc, thumb, offered, in_exception, context, next_context, executed, confirmed, transaction)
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

    /// The target of a branch, or the place where tracing starts, or a repeat of where we are.
    pub fn address(&mut self, location: Location) {
        self.leave_table();
        match self.flow.pc {
            Pc::Target { exit, from } => self.arrive(exit, from, location),
            Pc::At(address) if address == location.address => {
                self.flow.offered = None;
                self.confirm(location);
            }
            _ => self.flow.offered = Some(location),
        }
    }

    pub fn context(&mut self, context: Context) {
        self.leave_table();
        let old = self.flow.context.as_ref().map(|(old, _)| *old);
        if let Pc::Target { .. } = self.flow.pc {
            self.flow.next_context = Some(context);
        } else if old != Some(context) {
            if let (Pc::At(address), Some(old)) = (self.flow.pc, old)
                && old.thread != context.thread
            {
                self.suspend(ExceptionKind::ContextSwitch, address);
                self.flow.offered.get_or_insert(Location { address, thumb: self.flow.thumb });
            }
            let space = self.code.space(self.flow.source, &context);
            self.reading = Reading::new(space.version(), self.flow.options);
            self.flow.context = Some((context, space.clone()));
            self.observer.event(Event::Context(context, space));
        }
    }

    /// Everything up to the return address ran. If `at_target`, that address is also where the last branch went.
    pub fn exception(&mut self, kind: ExceptionKind, return_address: Location, at_target: bool) {
        if at_target {
            self.address(return_address);
        }
        self.settle();
        // The code need not have a branch where the image does.
        if let Pc::Stranded(from) = self.flow.pc
            && from < return_address.address
        {
            self.flow.pc = Pc::Astray(from);
        }
        self.run_until(return_address.address);
        self.flow.thumb = return_address.thumb;
        self.suspend(kind, return_address.address);
        self.flow.in_exception = Some(return_address.address);
        // The thread will go on outside the filter, and its next visit must not pass for a signal handler.
        let filter = self.flow.context.as_ref().and_then(|(_, space)| space.filter());
        if filter.is_some_and(|ranges| !ranges.iter().any(|range| range.contains(&return_address.address))) {
            self.gap(Gap::NotTraced);
        }
    }

    /// An exception that comes with no return address, just after the last instruction traced.
    pub fn exception_here(&mut self, kind: ExceptionKind) {
        self.settle();
        match self.flow.pc {
            Pc::At(address) => self.exception(kind, Location { address, thumb: self.flow.thumb }, false),
            Pc::Astray(_) => self.flow.pc = Pc::Unknown,
            Pc::Suspended | Pc::Target { .. } | Pc::Unknown | Pc::Stranded(_) => {}
        }
    }

    pub fn start_transaction(&mut self) {
        self.flow.transaction = Some(self.flow.executed);
    }

    pub fn commit_transaction(&mut self) {
        self.flow.transaction = None;
    }

    /// The trace does not say how far the transaction got beyond its last atom.
    pub fn fail_transaction(&mut self) {
        let undone = self.flow.transaction.take().map_or(0, |start| self.flow.executed.saturating_sub(start));
        self.gap(Gap::TransactionFailure { undone });
    }

    /// Tracing was off until now. That loses nothing if it stopped at an exception.
    pub fn trace_on(&mut self) {
        self.trace_off();
        self.flow.in_exception = None;
    }

    /// Tracing stops here. What ran after the last atom is unknown, unless an exception has accounted for it.
    pub fn trace_off(&mut self) {
        self.leave_table();
        self.flow.offered = None;
        self.flow.return_stack.iter_mut().for_each(ReturnStack::clear);
        match self.flow.pc {
            Pc::At(_) | Pc::Target { .. } => self.gap(Gap::NotTraced),
            Pc::Astray(_) | Pc::Stranded(_) => self.flow.pc = Pc::Unknown,
            Pc::Suspended | Pc::Unknown => {}
        }
    }

    /// A periodic synchronisation point.
    pub fn synchronise(&mut self) {
        self.leave_table();
        // The branch under way may yet need the return stack.
        if !matches!(self.flow.pc, Pc::Target { .. }) {
            self.flow.return_stack.iter_mut().for_each(ReturnStack::synchronise);
        }
    }

    pub fn timestamp(&mut self, time: u64) {
        self.observer.event(Event::Timestamp(time));
    }

    pub fn gap(&mut self, gap: Gap) {
        self.leave_table();
        let next = if let Pc::At(address) = self.flow.pc { Some(self.place(address)) } else { None };
        self.observer.event(Event::Gap { gap, next });
        self.flow.pc = Pc::Unknown;
        self.flow.offered = None;
        self.flow.in_exception = None;
        self.flow.return_stack.iter_mut().for_each(ReturnStack::clear);
        if let Some(context) = self.flow.next_context.take() {
            self.context(context);
        }
    }

    /// A gap in the trace itself, after which not even the context is known.
    pub fn lose_trace(&mut self, gap: Gap) {
        self.gap(gap);
        self.flow.context = None;
        self.flow.transaction = None;
    }

    /// Something ran, and we do not know where.
    pub fn lose_way(&mut self) {
        match self.flow.pc {
            Pc::Unknown | Pc::Stranded(_) => {}
            Pc::Astray(_) => self.flow.pc = Pc::Unknown,
            _ => {
                self.gap(Gap::Unsynchronised);
                // Observers forget the context at such a gap, and the trace will not repeat it.
                if let Some((context, space)) = self.flow.context.clone() {
                    self.observer.event(Event::Context(context, space));
                }
            }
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

    /// Works out where we are, now that something is known to have executed there.
    fn settle(&mut self) {
        self.leave_table();
        if let Pc::Target { exit, from } = self.flow.pc {
            match self.flow.return_stack.as_mut().map(|stack| stack.pop_target(exit == Exit::Call)) {
                Some(Some((address, thumb))) => self.arrive(exit, from, Location { address, thumb }),
                Some(None) => self.gap(Gap::ReturnStackEmpty),
                // The tracer saw no indirect branch here.
                None => {
                    self.contradict(from - self.isa().alignment());
                    self.flow.pc = Pc::Stranded(from);
                    self.flow.next_context.take().into_iter().for_each(|context| self.context(context));
                }
            }
            self.leave_table();
        }
        let Some(location) = self.flow.offered.take() else { return };
        if let Pc::At(address) = self.flow.pc {
            self.contradict(address);
        }
        self.flow.thumb = location.thumb;
        if self.flow.context.is_none() {
            self.lose_way();
        } else if self.find(location.address).is_none() {
            self.unreadable(location.address);
        } else {
            let vector = self.flow.in_exception.take().is_some();
            self.observer.event(Event::Resume { address: location.address, isa: self.isa(), vector });
            self.confirm(location);
        }
    }

    /// The block at the pc, now that something is known to have executed there. If there is none, that is a gap.
    #[inline]
    fn locate(&mut self) -> Option<BlockId> {
        self.settle();
        let (Pc::At(address) | Pc::Astray(address)) = self.flow.pc else {
            // The handler's address is missing. The return address is only a guess.
            let guess = self.flow.in_exception.filter(|_| self.flow.pc == Pc::Suspended);
            self.lose_way();
            let id = self.find(guess?)?;
            self.flow.pc = Pc::Astray(guess?);
            return Some(id);
        };
        let found = self.find(address);
        if found.is_none() {
            self.unreadable(address);
        }
        found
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

    fn contradict(&mut self, address: Address) {
        let (start, executed) = self.flow.confirmed;
        let start = Place { address: start.address, isa: isa_of(self.is_aarch64(), start.thumb) };
        let suspect = self.flow.executed - executed;
        let (next, suspect) = if let Pc::Astray(_) = self.flow.pc { (None, 0) } else { (Some(start), suspect) };
        self.flow.executed -= suspect;
        self.flow.transaction = self.flow.transaction.map(|start| start.min(self.flow.executed));
        self.observer.event(Event::Gap { gap: Gap::Contradiction { address, suspect }, next });
        self.flow.return_stack.iter_mut().for_each(ReturnStack::clear);
        self.flow.pc = match self.flow.pc {
            Pc::At(pc) | Pc::Astray(pc) => Pc::Astray(pc),
            _ => Pc::Unknown,
        };
    }

    /// Reports why there is no block at `address`.
    fn unreadable(&mut self, address: Address) {
        let mapping = self.flow.context.as_ref().and_then(|(_, space)| space.mapping(address));
        let gap = match mapping.map(|mapping| &mapping.content) {
            Some(Content::Changed) => Gap::ChangedCode(address),
            Some(Content::Missing(file)) => Gap::MissingCode { address, file: Some(file.clone()) },
            _ => Gap::MissingCode { address, file: None },
        };
        self.gap(gap);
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

//! The state machine that turns what a trace says into runs and events.
//!
//! This file takes atoms on a walk through the table of blocks, which is nearly all the work, and finds the place in
//! the code again when the table cannot. `elements` has a method for each of the rarer things that a trace says.
//!
//! They are one type because they call each other in a circle: a walk ends at an address, which may change the context
//! or report a gap, and each of those first leaves the walk.

mod elements;

use etmdb_core::Address;
use etmdb_image::Content;

use super::location::isa_of;
use super::state::Pc;
use super::walk::Returns;
use super::{Atoms, Flow, Hop, Location, Walk};
use crate::blocks::CodeView;
use crate::isa::Isa;
use crate::{BlockCache, BlockId, CodeMap, Event, Exception, ExceptionKind, Exit, Gap, Observer, Place, Run};

/// Applies the elements of a trace to a [`Flow`], and tells an observer what ran.
pub struct Follower<'a, O: Observer> {
    flow: &'a mut Flow,
    blocks: &'a mut BlockCache,
    code: &'a dyn CodeMap,
    observer: &'a mut O,
    /// The block about to run. While it is set it stands for `flow.pc`, which is stale.
    block: BlockId,
    /// The code of the flow's context, ready for looking up blocks.
    view: CodeView,
    batch: Option<Box<[Hop; Hop::BATCH]>>,
}

impl<O: Observer> Drop for Follower<'_, O> {
    /// Leaves the flow independent of this cache, and of where decoding began, and so fit to be a checkpoint.
    fn drop(&mut self) {
        self.leave_table();
        let Flow { executed, confirmed: (_, confirmed), transaction, .. } = self.flow;
        let origin = transaction.map_or(*confirmed, |start| start.min(*confirmed));
        *executed -= origin;
        *confirmed -= origin;
        if let Some(start) = transaction {
            *start -= origin;
        }
    }
}

impl<'a, O: Observer> Follower<'a, O> {
    pub fn new(flow: &'a mut Flow, blocks: &'a mut BlockCache, code: &'a dyn CodeMap, observer: &'a mut O) -> Self {
        let version = flow.context.as_ref().map_or(0, |(_, space)| space.version());
        let view = CodeView::new(version, flow.options);
        Self { flow, blocks, code, observer, block: BlockId::UNLINKED, view, batch: None }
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

    /// Follows hops through the table, and takes the slow path for whatever the table cannot do.
    #[inline(never)]
    fn hops(&mut self, mut hops: &mut [Hop]) {
        let Some(mut atoms) = hops.first().map(|hop| hop.atoms) else { return };
        // The code in which the targets of the hops were last looked up.
        let mut looked_up_in = None;
        loop {
            // No context is pending while a block is known, so the code cannot change during a walk.
            let (view, aarch64) = (self.view, self.is_aarch64());
            if hops.len() > 1 && looked_up_in != Some((view, aarch64)) {
                looked_up_in = Some((view, aarch64));
                look_up_targets(hops, self.blocks, view, aarch64);
            }
            let blocks = &*self.blocks;
            let mut returns = self.flow.return_stack.as_mut().map(|stack| Returns { stack, blocks, view });
            let mut walk = Walk::new(blocks, returns.as_mut(), self.block, atoms, hops);
            self.observer.walk(&mut walk);
            let Walk { at, last, tally, confirmed, .. } = walk;
            let done = hops.len() - walk.hops.len();
            atoms = walk.atoms;
            hops = &mut hops[done..];
            if let Some(run) = self.blocks.runs.get(confirmed.0.0 as usize) {
                let location = Location { address: run.start, thumb: run.isa == Isa::T32 };
                self.flow.confirmed = (location, self.flow.executed + confirmed.1.instructions());
            }
            self.block = at;
            self.flow.executed += tally.instructions();
            if at == BlockId::INDIRECT {
                let run = self.blocks.runs[last.0 as usize];
                self.block = BlockId::UNLINKED;
                self.flow.thumb = run.isa == Isa::T32;
                self.flow.pc = Pc::Target { exit: run.exit, from: run.end };
            }

            if let Some(taken) = atoms.next() {
                self.unlinked_atom(taken);
                continue;
            }
            if let Some(location) = hops[0].to() {
                self.address(location);
            }
            let [_, next, ..] = hops else { return };
            atoms = next.atoms;
            hops = &mut hops[1..];
        }
    }

    /// Makes `flow.pc` current again, in place of `block`.
    #[inline]
    fn leave_table(&mut self) {
        if let Some(run) = self.blocks.runs.get(self.block.0 as usize) {
            self.flow.pc = Pc::At(run.start);
            self.flow.thumb = run.isa == Isa::T32;
            self.block = BlockId::UNLINKED;
        }
    }

    /// Moves to an address that the trace itself has given.
    #[inline]
    fn confirm(&mut self, location: Location) {
        self.flow.pc = Pc::At(location.address);
        self.flow.thumb = location.thumb;
        self.flow.confirmed = (location, self.flow.executed);
    }

    /// Completes the indirect branch that ends at `from`.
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

    /// Reports an exception, after which nothing is executing.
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
        self.blocks.find(space, self.view, self.place(address))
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
            return self.report_missing_code(run.end);
        };
        let target = if taken { p0.target } else { Some(run.end) };
        // Some tracers report a branch to the next instruction as not taken.
        if !taken && !p0.conditional && p0.target != Some(run.end) {
            self.report_contradiction(self.last_address_of(&run));
        }
        self.flow.thumb ^= taken && p0.exchanges;
        if let Pc::Doubtful(_) = self.flow.pc {
            self.observer.event(Event::Doubtful(run));
            self.flow.pc = target.map_or(Pc::Unknown, Pc::Doubtful);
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

    /// Pushes on to the return stack if the tracer does so after this run. Returns whether it does.
    #[inline]
    fn push_return(&mut self, run: &Run, taken: bool) -> bool {
        if let Some(stack) = &mut self.flow.return_stack
            && taken
            && run.exit == Exit::Call
        {
            stack.push(run.end, run.isa == Isa::T32);
            return true;
        }
        false
    }
}

/// The slow paths, which find the place in the code again and report where trace and code do not fit.
impl<O: Observer> Follower<'_, O> {
    /// Works out where we are, now that something is known to have executed there.
    fn resolve_pc(&mut self) {
        self.leave_table();
        if self.flow.may_have_paused {
            self.trace_on();
        }
        if let Pc::Target { exit, from } = self.flow.pc {
            match self.flow.return_stack.as_mut().map(|stack| stack.pop_target(exit == Exit::Call)) {
                Some(Some((address, thumb))) => self.arrive(exit, from, Location { address, thumb }),
                Some(None) => self.gap(Gap::ReturnStackEmpty),
                // The tracer saw no indirect branch here.
                None => {
                    self.report_contradiction(from - self.isa().alignment());
                    self.flow.pc = Pc::MissingTarget(from);
                    if let Some(context) = self.flow.next_context.take() {
                        self.context(context);
                    }
                }
            }
            self.leave_table();
        }
        let Some(location) = self.flow.pending_address.take() else { return };
        if let Pc::At(address) = self.flow.pc {
            self.report_contradiction(address);
        }
        self.flow.thumb = location.thumb;
        if self.flow.context.is_none() {
            self.lose_position();
        } else if self.find(location.address).is_none() {
            self.report_missing_code(location.address);
        } else {
            let vector = self.flow.in_exception.take().is_some();
            self.observer.event(Event::Resume { address: location.address, isa: self.isa(), vector });
            self.confirm(location);
        }
    }

    /// Returns the block at the pc, now that something is known to have executed there. If there is none, it reports a
    /// gap.
    #[inline]
    fn locate(&mut self) -> Option<BlockId> {
        self.resolve_pc();
        let (Pc::At(address) | Pc::Doubtful(address)) = self.flow.pc else {
            // The handler's address is missing. The return address is only a guess.
            let guess = if self.flow.pc == Pc::Suspended { self.flow.in_exception } else { None };
            self.lose_position();
            let id = self.find(guess?)?;
            self.flow.pc = Pc::Doubtful(guess?);
            return Some(id);
        };
        let found = self.find(address);
        if found.is_none() {
            self.report_missing_code(address);
        }
        found
    }

    /// Reports that the trace cannot be true of the code at `address`, and withdraws what ran since the trace last gave
    /// an address.
    fn report_contradiction(&mut self, address: Address) {
        let (start, executed) = self.flow.confirmed;
        let start = Place { address: start.address, isa: isa_of(self.is_aarch64(), start.thumb) };
        let suspect = self.flow.executed - executed;
        let (next, suspect) = if let Pc::Doubtful(_) = self.flow.pc { (None, 0) } else { (Some(start), suspect) };
        self.flow.executed -= suspect;
        self.flow.transaction = self.flow.transaction.map(|start| start.min(self.flow.executed));
        self.observer.event(Event::Gap { gap: Gap::Contradiction { address, suspect }, next });
        self.flow.clear_return_stack();
        self.flow.pc = match self.flow.pc {
            Pc::At(pc) | Pc::Doubtful(pc) => Pc::Doubtful(pc),
            _ => Pc::Unknown,
        };
    }

    /// Reports why there is no block at `address`.
    fn report_missing_code(&mut self, address: Address) {
        let mapping = self.flow.context.as_ref().and_then(|(_, space)| space.mapping(address));
        let gap = match mapping.map(|mapping| &mapping.content) {
            Some(Content::Changed) => Gap::ChangedCode(address),
            Some(Content::Missing(file)) => Gap::MissingCode { address, file: Some(file.clone()) },
            _ => Gap::MissingCode { address, file: None },
        };
        self.gap(gap);
    }

    /// Executes straight-line code up to `end`.
    fn run_until(&mut self, end: Address) {
        while let Pc::At(address) | Pc::Doubtful(address) = self.flow.pc {
            if address == end {
                return;
            }
            let Some(id) = self.find(address) else { return self.report_missing_code(address) };
            let (run, p0) = self.blocks.get(id);
            if end < address {
                return self.report_contradiction(address);
            }
            if end < run.end {
                return match self.flow.context.as_ref().and_then(|(_, space)| run.index_of(space, end)) {
                    Some(count) => self.execute(&Run { end, count, exit: Exit::Fall, ..run }),
                    // It is inside an instruction.
                    None => self.report_contradiction(end),
                };
            }
            if p0.is_some() && self.flow.pc == Pc::At(address) {
                // It would have had an atom.
                self.report_contradiction(self.last_address_of(&run));
            }
            self.execute(&run);
        }
    }

    /// Executes a run that does not branch.
    fn execute(&mut self, run: &Run) {
        if let Pc::Doubtful(_) = self.flow.pc {
            self.observer.event(Event::Doubtful(*run));
            self.flow.pc = Pc::Doubtful(run.end);
        } else {
            self.observer.run(run, false);
            self.flow.executed += u64::from(run.count);
            self.flow.pc = Pc::At(run.end);
        }
    }

    /// Returns the first `count` instructions of a run in the present context.
    fn prefix_of(&self, run: &Run, count: u32) -> Run {
        let end = self.flow.context.as_ref().map_or(run.start, |(_, space)| run.address_at(space, count.into()));
        Run { end, count, exit: Exit::Fall, ..*run }
    }

    fn last_address_of(&self, run: &Run) -> Address {
        self.prefix_of(run, run.count - 1).end
    }
}

/// Looks up all the targets together, so that the processor can wait for many of them at once.
#[inline(never)]
fn look_up_targets(hops: &mut [Hop], blocks: &mut BlockCache, view: CodeView, aarch64: bool) {
    for hop in hops {
        let place = Place { address: hop.address, isa: isa_of(aarch64, hop.thumb) };
        hop.target = blocks.known(view, place).unwrap_or(BlockId::UNLINKED);
    }
}

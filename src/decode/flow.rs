//! Follows atoms and addresses through the code. Every protocol's front end drives this one mechanism.

use std::sync::Arc;

use super::isa::{Isa, P0Options, a64};
use super::return_stack::ReturnStack;
use super::{BlockId, Blocks, CodeMap, Context, Event, Exception, ExceptionKind, Exit, Gap, Observer, Run, TraceId};
use crate::image::{Address, AddressSpace, Content};

/// Up to 24 branch outcomes. The oldest is bit 0, and a set bit is E: taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Atoms {
    pub bits: u32,
    pub count: u32,
}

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
    /// Where the code leads after a contradiction.
    Astray(Address),
    /// Inside a gap that has been reported.
    Unknown,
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
    /// Whether tracing has stayed on since an exception.
    in_exception: bool,
    context: Option<(Context, Arc<AddressSpace>)>,
    /// A context that takes effect at the target of the branch under way.
    next_context: Option<Context>,
    /// The last address that the trace gave, and how many instructions have been decoded since.
    confirmed: (Address, u64),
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
            in_exception: false,
            context: None,
            next_context: None,
            confirmed: (Address(0), 0),
        }
    }

    pub fn context(&self) -> Option<&(Context, Arc<AddressSpace>)> {
        self.context.as_ref()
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
}

impl<O: Observer> Drop for Follower<'_, O> {
    /// Leaves the flow independent of this cache, and so fit to be a checkpoint.
    fn drop(&mut self) {
        self.leave_table();
    }
}

impl<'a, O: Observer> Follower<'a, O> {
    pub fn new(flow: &'a mut Flow, blocks: &'a mut Blocks, code: &'a dyn CodeMap, observer: &'a mut O) -> Self {
        Self { flow, blocks, code, observer, block: BlockId::UNLINKED }
    }

    #[inline]
    pub fn atoms(&mut self, Atoms { mut bits, count }: Atoms) {
        for _ in 0..count {
            let taken = bits & 1 != 0;
            bits >>= 1;
            match self.blocks.table.get(self.block.0 as usize) {
                Some(block) if block.next[usize::from(taken)] != BlockId::UNLINKED => {
                    self.observer.block(self.block, &block.run, taken);
                    self.flow.confirmed.1 += u64::from(block.run.count);
                    self.block = block.next[usize::from(taken)];
                }
                _ => self.unlinked_atom(taken),
            }
        }
    }

    /// The target of a branch, or the place where tracing starts, or a repeat of where we are.
    #[inline]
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
        self.run_until(return_address.address);
        self.suspend(kind, return_address.address);
        self.flow.in_exception = true;
    }

    /// The branch at `source` was taken, and none on the way to it was.
    pub fn taken_at(&mut self, source: Location) {
        self.settle();
        while let Pc::At(address) | Pc::Astray(address) = self.flow.pc {
            let Some(id) = self.find(address) else { break };
            let run = self.blocks.get(id).0;
            if address > source.address {
                self.contradict(address);
                break;
            }
            let is_last = source.address < run.end;
            self.unlinked_atom(is_last);
            self.leave_table();
            if is_last {
                return;
            }
        }
        // We do not know how the core got there, but we do know that one instruction.
        self.lose_way();
        self.flow.offered = Some(source);
        self.unlinked_atom(true);
    }

    /// A Q element: `count` instructions ran, by a path that is not given, and the next is at `next`.
    pub fn uncharted(&mut self, count: Option<u32>, next: Location) {
        self.settle();
        let block = match self.flow.pc {
            Pc::At(address) => self.find(address).map(|id| self.blocks.get(id).0),
            _ => None,
        };
        // The path is plain only if no branch comes before the last instruction.
        match (block, count) {
            (Some(run), Some(count)) if count == run.count => {
                self.observer.run(&run, next.address != run.end);
                self.arrive(run.exit, run.end, next);
            }
            (Some(run), Some(count)) if count < run.count && next.address == run.start + 4 * u64::from(count) => {
                self.run_until(next.address);
                self.confirm(next);
            }
            _ => {
                self.gap(Gap::UnknownPath);
                self.flow.offered = Some(next);
            }
        }
    }

    /// Tracing was off until now. That loses nothing if it stopped at an exception.
    pub fn trace_on(&mut self) {
        self.trace_off();
        self.flow.in_exception = false;
    }

    /// Tracing stops here. What ran after the last atom is unknown, unless an exception has accounted for it.
    pub fn trace_off(&mut self) {
        self.leave_table();
        self.flow.offered = None;
        self.flow.return_stack.iter_mut().for_each(ReturnStack::clear);
        match self.flow.pc {
            Pc::At(_) | Pc::Target { .. } => self.gap(Gap::NotTraced),
            Pc::Astray(_) => self.flow.pc = Pc::Unknown,
            Pc::Suspended | Pc::Unknown => {}
        }
    }

    pub fn timestamp(&mut self, time: u64) {
        self.observer.event(Event::Timestamp(time));
    }

    pub fn gap(&mut self, gap: Gap) {
        self.leave_table();
        let next = if let Pc::At(address) = self.flow.pc { Some(address) } else { None };
        self.observer.event(Event::Gap { gap, next });
        self.flow.pc = Pc::Unknown;
        self.flow.offered = None;
        self.flow.in_exception = false;
        self.flow.return_stack.iter_mut().for_each(ReturnStack::clear);
        if let Some(context) = self.flow.next_context.take() {
            self.context(context);
        }
    }

    /// A gap in the trace itself, after which not even the context is known.
    pub fn lose_trace(&mut self, gap: Gap) {
        self.gap(gap);
        self.flow.context = None;
    }

    /// Something ran, and we do not know where.
    pub fn lose_way(&mut self) {
        match self.flow.pc {
            Pc::Unknown | Pc::Astray(_) => self.flow.pc = Pc::Unknown,
            _ => self.gap(Gap::Unsynchronised),
        }
    }

    #[inline]
    fn leave_table(&mut self) {
        if let Some(block) = self.blocks.table.get(self.block.0 as usize) {
            self.flow.pc = Pc::At(block.run.start);
            self.flow.thumb = block.run.isa == Isa::T32;
            self.block = BlockId::UNLINKED;
        }
    }

    #[inline]
    fn confirm(&mut self, location: Location) {
        self.flow.pc = Pc::At(location.address);
        self.flow.thumb = location.thumb;
        self.flow.confirmed = (location.address, 0);
    }

    #[inline]
    fn arrive(&mut self, exit: Exit, from: Address, target: Location) {
        self.observer.arrive(exit, from, target.address);
        self.confirm(target);
        if let Some(context) = self.flow.next_context.take() {
            self.context(context);
        }
        if let Pc::At(address) = self.flow.pc {
            self.block = self.find(address).unwrap_or(BlockId::UNLINKED);
        }
    }

    fn suspend(&mut self, kind: ExceptionKind, return_address: Address) {
        self.observer.event(Event::Exception(Exception { kind, return_address }));
        self.flow.pc = Pc::Suspended;
    }

    fn isa(&self) -> Isa {
        match &self.flow.context {
            Some((context, _)) if context.aarch64 => Isa::A64,
            _ if self.flow.thumb => Isa::T32,
            _ => Isa::A32,
        }
    }

    #[inline]
    fn find(&mut self, address: Address) -> Option<BlockId> {
        let (_, space) = self.flow.context.as_ref()?;
        self.blocks.find(space, address, self.isa(), self.flow.options)
    }

    /// Works out where we are, now that something is known to have executed there.
    fn settle(&mut self) {
        self.leave_table();
        if let Pc::Target { exit, from } = self.flow.pc {
            match self.flow.return_stack.as_mut().map(ReturnStack::pop) {
                Some(Some((address, thumb))) => self.arrive(exit, from, Location { address, thumb }),
                Some(None) => self.gap(Gap::ReturnStackEmpty),
                // The tracer saw no indirect branch here.
                None => {
                    self.contradict(from - a64::INSTRUCTION_SIZE);
                    self.lose_way();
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
            self.observer.event(Event::Resume { address: location.address, vector: self.flow.in_exception });
            self.flow.in_exception = false;
            self.confirm(location);
        }
    }

    /// Does what the table step does, for every other case, and links the blocks so that the table can do it next time.
    #[inline(never)]
    fn unlinked_atom(&mut self, taken: bool) {
        let mut id = self.block;
        if id == BlockId::UNLINKED {
            self.settle();
            let (Pc::At(address) | Pc::Astray(address)) = self.flow.pc else { return self.lose_way() };
            let Some(found) = self.find(address) else { return self.unreadable(address) };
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
            self.contradict(run.end - a64::INSTRUCTION_SIZE);
        }
        if let Pc::Astray(_) = self.flow.pc {
            self.observer.event(Event::Astray(run));
            self.flow.pc = target.map_or(Pc::Unknown, Pc::Astray);
            return;
        }

        self.observer.block(id, &run, taken);
        self.flow.confirmed.1 += u64::from(run.count);
        let pushed = self.flow.return_stack.as_mut().filter(|_| taken && run.exit == Exit::Call);
        let pushed = pushed.map(|stack| stack.push(run.end, run.isa == Isa::T32)).is_some();
        let Some(target) = target else {
            self.flow.pc = Pc::Target { exit: run.exit, from: run.end };
            return;
        };
        self.flow.pc = Pc::At(target);
        self.block = self.find(target).unwrap_or(BlockId::UNLINKED);
        // The table step does not push, so such a call must come here every time.
        if !pushed {
            self.blocks.table[id.0 as usize].next[usize::from(taken)] = self.block;
        }
    }

    /// Executes straight-line code up to `end`.
    fn run_until(&mut self, end: Address) {
        while let Pc::At(address) | Pc::Astray(address) = self.flow.pc {
            if address == end {
                return;
            }
            let Some(id) = self.find(address) else { return self.unreadable(address) };
            let (run, p0) = self.blocks.get(id);
            if end < address {
                return self.contradict(address);
            }
            if end < run.end {
                let count = ((end - address) / a64::INSTRUCTION_SIZE) as u32;
                return self.execute(&Run { end, count, exit: Exit::Fall, ..run });
            }
            if p0.is_some() {
                // It would have had an atom.
                self.contradict(run.end - a64::INSTRUCTION_SIZE);
            }
            self.execute(&run);
        }
    }

    /// Executes a run that does not branch.
    fn execute(&mut self, run: &Run) {
        if let Pc::Astray(_) = self.flow.pc {
            self.observer.event(Event::Astray(*run));
            self.flow.pc = Pc::Astray(run.end);
        } else {
            self.observer.run(run, false);
            self.flow.confirmed.1 += u64::from(run.count);
            self.flow.pc = Pc::At(run.end);
        }
    }

    fn contradict(&mut self, address: Address) {
        let (start, suspect) = std::mem::take(&mut self.flow.confirmed);
        let (next, suspect) = if let Pc::Astray(_) = self.flow.pc { (None, 0) } else { (Some(start), suspect) };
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
        let gap = match (mapping.map(|mapping| &mapping.content), self.isa()) {
            (Some(Content::Changed), _) => Gap::ChangedCode(address),
            (Some(Content::Missing(file)), _) => Gap::MissingCode { address, file: Some(file.clone()) },
            (Some(Content::Bytes(_)), isa @ (Isa::A32 | Isa::T32)) => Gap::UnsupportedIsa(isa),
            _ => Gap::MissingCode { address, file: None },
        };
        self.gap(gap);
    }
}

//! The elements of a trace other than atoms, as the front ends pass them on.

use etmdb_core::Address;

use super::Follower;
use crate::blocks::CodeView;
use crate::flow::state::Pc;
use crate::flow::{Location, TAIL_CHAIN};
use crate::{BlockId, Context, Event, ExceptionKind, Exit, Gap, Observer};

/// Elements that say where and when the core ran: addresses, contexts, exceptions and breaks in the trace.
impl<O: Observer> Follower<'_, O> {
    /// Follows an address: the target of a branch, the place where tracing starts, or a repeat of where we are.
    pub fn address(&mut self, location: Location) {
        self.leave_table();
        let may_have_paused = std::mem::take(&mut self.flow.may_have_paused);
        if may_have_paused && !self.leads_to(location) {
            self.trace_on();
        }
        match self.flow.pc {
            Pc::Target { exit, from } => self.arrive(exit, from, location),
            Pc::At(address) if address == location.address => {
                self.flow.pending_address = None;
                self.confirm(location);
            }
            _ => self.flow.pending_address = Some(location),
        }
    }

    /// Returns whether the next instruction is known to be at `location`, by the code or by the return stack.
    fn leads_to(&mut self, location: Location) -> bool {
        match (self.flow.pc, &mut self.flow.return_stack) {
            (Pc::At(address), _) => address == location.address && self.flow.pending_address.is_none(),
            (Pc::Target { exit, .. }, Some(stack)) => {
                let is_there = |address, thumb| (Location { address, thumb } == location).then_some(());
                stack.pop_target_if(exit == Exit::Call, is_there).is_some()
            }
            _ => false,
        }
    }

    /// Follows a context, which takes effect now or at the target of the branch under way.
    pub fn context(&mut self, context: Context) {
        self.leave_table();
        let old = self.flow.context.as_ref().map(|(old, _)| *old);
        if self.flow.may_have_paused && old != Some(context) {
            self.trace_on();
        }
        if let Pc::Target { .. } = self.flow.pc {
            self.flow.next_context = Some(context);
        } else if old != Some(context) {
            if let (Pc::At(address), Some(old)) = (self.flow.pc, old)
                && old.thread != context.thread
            {
                self.suspend(ExceptionKind::ContextSwitch, address);
                self.flow.pending_address.get_or_insert(Location { address, thumb: self.flow.thumb });
            }
            let space = self.code.space(self.flow.source, &context);
            self.view = CodeView::new(space.version(), self.flow.options);
            self.flow.context = Some((context, space.clone()));
            self.observer.event(Event::Context(context, space));
        }
    }

    /// Follows an exception. Everything up to the return address ran. If `at_target`, that address is also where the
    /// last branch went.
    pub fn exception(&mut self, kind: ExceptionKind, return_address: Location, at_target: bool) {
        if at_target {
            self.address(return_address);
        }
        self.resolve_pc();
        // The code need not have a branch where the image does.
        if let Pc::MissingTarget(from) = self.flow.pc
            && from < return_address.address
        {
            self.flow.pc = Pc::Doubtful(from);
        }
        self.run_until(return_address.address);
        self.flow.thumb = return_address.thumb;
        self.suspend(kind, return_address.address);
        self.flow.in_exception = Some(return_address.address);
        self.flow.exception_is_undated = true;
        // The thread will go on outside the filter, and its next visit must not pass for a signal handler.
        let filter = self.flow.context.as_ref().and_then(|(_, space)| space.filter());
        if filter.is_some_and(|ranges| !ranges.iter().any(|range| range.contains(&return_address.address))) {
            self.gap(Gap::NotTraced);
        }
    }

    /// Follows an exception that comes with no return address, just after the last instruction traced.
    pub fn exception_here(&mut self, kind: ExceptionKind) {
        self.resolve_pc();
        match self.flow.pc {
            Pc::At(address) => self.exception(kind, Location { address, thumb: self.flow.thumb }, false),
            Pc::Doubtful(_) => self.flow.pc = Pc::Unknown,
            Pc::Suspended | Pc::Target { .. } | Pc::Unknown | Pc::MissingTarget(_) => {}
        }
    }

    /// Does as [`Self::exception_here`], on a core that can go from the return of one handler straight into the next.
    /// That return has no target.
    pub fn m_profile_exception(&mut self, kind: ExceptionKind) {
        self.leave_table();
        match self.flow.pc {
            Pc::Target { .. } => self.exception(kind, Location { address: TAIL_CHAIN, thumb: true }, true),
            _ => self.exception_here(kind),
        }
    }

    /// Follows the mark by which an M-profile tracer says that the branch under way leaves a handler. Such a core does
    /// that with an ordinary return or jump.
    pub fn m_profile_return(&mut self) {
        self.leave_table();
        if let Pc::Target { exit, .. } = &mut self.flow.pc {
            *exit = Exit::ExceptionReturn;
        }
    }

    pub fn start_transaction(&mut self) {
        self.flow.transaction = Some(self.flow.executed);
    }

    pub fn commit_transaction(&mut self) {
        self.flow.transaction = None;
    }

    /// Reports a failed transaction as a gap, since the trace does not say how far it got beyond its last atom.
    pub fn fail_transaction(&mut self) {
        let undone = self.flow.transaction.take().map_or(0, |start| self.flow.executed.saturating_sub(start));
        self.gap(Gap::TransactionFailure { undone });
    }

    /// Follows a Trace On: tracing was off until now. That loses nothing if it stopped at an exception.
    pub fn trace_on(&mut self) {
        self.trace_off();
        self.flow.in_exception = None;
    }

    /// Follows a Trace On that comes straight after Trace Info. Some tracers write one at every periodic point.
    pub fn trace_on_at_sync(&mut self) {
        self.leave_table();
        if matches!(self.flow.pc, Pc::At(_) | Pc::Target { .. }) {
            self.flow.may_have_paused = true;
        } else {
            self.trace_on();
        }
    }

    /// Notes that tracing stops here. What ran after the last atom is unknown, unless an exception has accounted for
    /// it.
    pub fn trace_off(&mut self) {
        self.leave_table();
        self.flow.pending_address = None;
        self.flow.clear_return_stack();
        match self.flow.pc {
            Pc::At(_) | Pc::Target { .. } => self.gap(Gap::NotTraced),
            Pc::Doubtful(_) | Pc::MissingTarget(_) => self.flow.pc = Pc::Unknown,
            Pc::Suspended | Pc::Unknown => {}
        }
    }

    /// Follows a periodic synchronisation point.
    pub fn synchronise(&mut self) {
        self.leave_table();
        self.flow.exception_is_undated = false;
        // The branch under way may yet need the return stack.
        if !matches!(self.flow.pc, Pc::Target { .. })
            && let Some(stack) = &mut self.flow.return_stack
        {
            stack.synchronise();
        }
    }

    pub fn timestamp(&mut self, time: u64) {
        self.observer.event(Event::Timestamp(time));
        let is_undated = std::mem::take(&mut self.flow.exception_is_undated);
        if is_undated && self.flow.in_exception.is_some() {
            self.observer.exception_time(time);
        }
    }

    /// Reports a gap, and forgets the pc.
    pub fn gap(&mut self, gap: Gap) {
        self.leave_table();
        let next = if let Pc::At(address) = self.flow.pc { Some(self.place(address)) } else { None };
        self.observer.event(Event::Gap { gap, next });
        self.flow.pc = Pc::Unknown;
        self.flow.pending_address = None;
        self.flow.in_exception = None;
        self.flow.may_have_paused = false;
        self.flow.clear_return_stack();
        if let Some(context) = self.flow.next_context.take() {
            self.context(context);
        }
    }

    /// Reports a gap in the trace itself, after which not even the context is known.
    pub fn lose_trace(&mut self, gap: Gap) {
        self.gap(gap);
        self.flow.context = None;
        self.flow.transaction = None;
    }

    /// Notes that something ran at an unknown place. It reports a gap, unless one is open already.
    pub fn lose_position(&mut self) {
        match self.flow.pc {
            Pc::Unknown | Pc::MissingTarget(_) => {}
            Pc::Doubtful(_) => self.flow.pc = Pc::Unknown,
            _ => {
                self.gap(Gap::Unsynchronised);
                // Observers forget the context at such a gap, and the trace will not repeat it.
                if let Some((context, space)) = self.flow.context.clone() {
                    self.observer.event(Event::Context(context, space));
                }
            }
        }
    }
}

/// Elements that say how far straight-line code ran, rather than which way a branch went.
impl<O: Observer> Follower<'_, O> {
    /// Follows a Source Address: the branch at `source` was taken, and none on the way to it was.
    pub fn source_address(&mut self, source: Location) {
        self.resolve_pc();
        while let Pc::At(address) | Pc::Doubtful(address) = self.flow.pc {
            let Some(id) = self.find(address) else { break };
            let run = self.blocks.get(id).0;
            if address > source.address {
                self.report_contradiction(address);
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
        self.lose_position();
        self.flow.pending_address = Some(source);
        self.unlinked_atom(true);
    }

    /// Follows a Q element: `count` instructions ran, by a path that is not given, and the next is at `next`.
    pub fn q_element(&mut self, count: Option<u32>, next: Location) {
        self.resolve_pc();
        let block = match self.flow.pc {
            Pc::At(address) => self.find(address).map(|id| self.blocks.get(id).0),
            _ => None,
        };
        // The path is plain only if no branch comes before the last instruction.
        match (block, count) {
            (Some(run), Some(count)) if count == run.count => {
                let taken = next.address != run.end;
                self.observer.run(&run, taken);
                self.flow.executed += u64::from(count);
                self.push_return(&run, taken);
                self.arrive(if taken { run.exit } else { Exit::Fall }, run.end, next);
            }
            (Some(run), Some(count)) if count < run.count && next.address == self.prefix_of(&run, count).end => {
                self.run_until(next.address);
                self.confirm(next);
            }
            _ => {
                self.gap(Gap::UnknownPath);
                self.flow.pending_address = Some(next);
            }
        }
    }

    /// Returns how many instructions there are from one that has just run to the end of its block, if we know where it
    /// is.
    pub fn block_length(&mut self) -> Option<u32> {
        let id = if self.block == BlockId::UNLINKED { self.locate()? } else { self.block };
        Some(self.blocks.get(id).0.count)
    }

    /// Executes the first `count` instructions of the block at the pc.
    pub fn run_into_block(&mut self, count: u32) {
        self.leave_table();
        if let Some(id) = self.locate() {
            self.execute(&self.prefix_of(&self.blocks.get(id).0, count));
        }
    }

    /// Executes everything before the instruction at `address`.
    pub fn run_up_to(&mut self, address: Address) {
        self.resolve_pc();
        self.run_until(address);
    }

    /// Executes everything up to and including the instruction at `address`.
    pub fn run_through(&mut self, address: Address) {
        self.leave_table();
        if let (Some(_), Some((_, space))) = (self.locate(), &self.flow.context) {
            self.run_until(self.isa().next(space, address));
        }
    }
}

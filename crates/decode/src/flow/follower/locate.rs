//! Finds the place in the code again after a break, and reports where trace and code do not fit.

use etmdb_core::Address;
use etmdb_image::Content;

use super::Follower;
use crate::flow::Location;
use crate::flow::location::isa_of;
use crate::flow::state::Pc;
use crate::{BlockId, Event, Exit, Gap, Observer, Place};

impl<O: Observer> Follower<'_, O> {
    /// Works out where we are, now that something is known to have executed there.
    pub(super) fn resolve_pc(&mut self) {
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
    pub(super) fn locate(&mut self) -> Option<BlockId> {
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
    pub(super) fn report_contradiction(&mut self, address: Address) {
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
    pub(super) fn report_missing_code(&mut self, address: Address) {
        let mapping = self.flow.context.as_ref().and_then(|(_, space)| space.mapping(address));
        let gap = match mapping.map(|mapping| &mapping.content) {
            Some(Content::Changed) => Gap::ChangedCode(address),
            Some(Content::Missing(file)) => Gap::MissingCode { address, file: Some(file.clone()) },
            _ => Gap::MissingCode { address, file: None },
        };
        self.gap(gap);
    }
}

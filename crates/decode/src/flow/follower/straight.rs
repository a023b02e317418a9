//! Elements that say how far straight-line code ran, rather than which way a branch went.

use etmdb_core::Address;

use super::Follower;
use crate::flow::Location;
use crate::flow::state::Pc;
use crate::{BlockId, Event, Exit, Gap, Observer, Run};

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

    /// Executes straight-line code up to `end`.
    pub(super) fn run_until(&mut self, end: Address) {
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
    pub(super) fn execute(&mut self, run: &Run) {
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

    pub(super) fn last_address_of(&self, run: &Run) -> Address {
        self.prefix_of(run, run.count - 1).end
    }
}

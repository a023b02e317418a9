//! Keeps GDB at the old place after a jump that it has not noticed, and takes back one that was for the wrong thread.
//!
//! Nothing in the answer to a `monitor` command makes GDB drop what it has cached. Its old registers would then lead it
//! through the new place's memory. So its reads are answered from the old place, until it resumes or reads those again.

use std::collections::{BTreeMap, HashSet};

use etmdb_core::ThreadId;
use etmdb_history::Position;
use gdbstub_target::Result;

use super::{Debugger, failure};

pub(super) const HOW_TO_SEE: &str =
    "To see the new place: maintenance flush register-cache, maintenance flush dcache, and then frame.";

/// Where all the threads stand.
#[derive(Clone)]
pub(super) struct Standpoint {
    pub positions: BTreeMap<ThreadId, Position>,
    current: ThreadId,
    lead: Option<ThreadId>,
    bystanders: HashSet<ThreadId>,
}

/// A `monitor` command whose thread was inferred.
pub(super) struct Inference {
    pub thread: ThreadId,
    pub before: Standpoint,
}

impl Debugger {
    pub(super) fn standpoint(&self) -> Standpoint {
        let (positions, bystanders) = (self.positions.clone(), self.client.bystanders.clone());
        Standpoint { positions, current: self.current, lead: self.lead, bystanders }
    }

    fn swap_standpoint(&mut self, other: &mut Standpoint) {
        std::mem::swap(&mut self.positions, &mut other.positions);
        std::mem::swap(&mut self.current, &mut other.current);
        std::mem::swap(&mut self.lead, &mut other.lead);
        std::mem::swap(&mut self.client.bystanders, &mut other.bystanders);
    }

    /// Does a read at the place that GDB shows. Returns `None` if `record stop` has deleted that place.
    pub(super) fn read_as_shown<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let Some(mut shown) = self.client.shown.take() else { return Some(read(self)) };
        let is_kept = |(&thread, &position)| self.history(thread).is_some_and(|history| history.first() <= position);
        let mut answer = None;
        if shown.positions.iter().all(is_kept) {
            self.swap_standpoint(&mut shown);
            answer = Some(read(self));
            self.swap_standpoint(&mut shown);
        }
        self.client.shown = Some(shown);
        answer
    }

    /// GDB would work out what to write, and where, from the registers of the old place.
    pub(super) fn refuse_unless_shown(&self) -> Result<()> {
        match &self.client.shown {
            Some(shown) if shown.positions != self.positions => {
                Err(failure(format!("GDB has not noticed the jump. {HOW_TO_SEE}")))
            }
            _ => Ok(()),
        }
    }

    /// Undoes the last command and fails, if it was for another thread than the one that GDB now turns out to be in.
    pub(super) fn retract_command(&mut self, selected: ThreadId) -> Result<()> {
        match self.client.inference.take() {
            Some(Inference { thread, mut before }) if thread != selected => {
                self.swap_standpoint(&mut before);
                Err(failure(format!(
                    "The last monitor command was taken to be for thread {thread}, but GDB is now in {selected}. \
                     Nothing has moved. Name the thread, as in `monitor thread {selected} COMMAND`"
                )))
            }
            _ => Ok(()),
        }
    }
}

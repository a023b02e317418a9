//! Our copy of the tracer's return stack, which stands in for the addresses that it leaves out.
//!
//! The copy is right as long as the tracer's entries are the top of ours. Extra entries below them do no harm, so the
//! copy need not be emptied whenever the tracer's is. It must be emptied whenever a call may have gone unseen.

use etmdb_core::Address;

/// No tracer has more than 15 entries.
const DEPTH: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct ReturnStack {
    /// Each address, and whether it is T32 code.
    entries: Vec<(Address, bool)>,
    /// How many of them are from before the last synchronisation point.
    old: usize,
}

impl ReturnStack {
    #[inline]
    pub fn push(&mut self, address: Address, thumb: bool) {
        if self.entries.len() == 2 * DEPTH {
            self.entries.drain(..DEPTH);
            self.old = self.old.saturating_sub(DEPTH);
        }
        self.entries.push((address, thumb));
    }

    /// Pops the target of a branch whose address was left out. The tracer pops that before it pushes for a call, but a
    /// call that is `pushed` is already on our copy.
    #[inline]
    pub fn pop_target(&mut self, pushed: bool) -> Option<(Address, bool)> {
        self.pop_target_if(pushed, |address, thumb| Some((address, thumb)))
    }

    /// Does as [`Self::pop_target`], but only if `accept` makes something of the target.
    #[inline]
    pub fn pop_target_if<T>(&mut self, pushed: bool, accept: impl Fn(Address, bool) -> Option<T>) -> Option<T> {
        let index = self.entries.len().checked_sub(1 + usize::from(pushed))?;
        let accepted = accept(self.entries[index].0, self.entries[index].1)?;
        self.old -= usize::from(index < self.old);
        // At most one entry is above it.
        self.entries.swap_remove(index);
        Some(accepted)
    }

    /// Notes a synchronisation point. The tracer empties its stack at about this place, so what is left from before the
    /// last such place is dead. Dropping that lets a decoder which started there reach the same state as this one.
    pub fn synchronise(&mut self) {
        self.entries.drain(..self.old);
        self.old = self.entries.len();
    }

    #[inline]
    pub fn clear(&mut self) {
        self.entries.clear();
        self.old = 0;
    }
}

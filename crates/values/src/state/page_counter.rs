//! Counts the room that shared pages take, so that checkpoints can be kept within a bound.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The room that the pages of all the copies of some memories take.
#[derive(Clone, Default)]
pub struct PageCounter(Arc<AtomicUsize>);

impl PageCounter {
    /// Returns that room, in bytes.
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// Counts some bytes for as long as the result lasts.
    pub fn count(&self, bytes: usize) -> Counted {
        self.0.fetch_add(bytes, Ordering::Relaxed);
        Counted { counter: self.clone(), bytes }
    }
}

/// One page's share of a [`PageCounter`]. A copy is counted too.
pub struct Counted {
    counter: PageCounter,
    bytes: usize,
}

impl Clone for Counted {
    fn clone(&self) -> Self {
        self.counter.count(self.bytes)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.counter.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

//! The names of threads that have exited.

use etmdb_core::Thread;

/// The latest threads to have exited, each with its last name.
#[derive(Default)]
pub struct ExitedThreads(Vec<Thread>);

impl ExitedThreads {
    /// The most threads that are kept. A server may start and end threads for months.
    const LIMIT: usize = 1 << 16;

    /// Adds a thread. At the limit, the older half is forgotten first.
    pub fn push(&mut self, thread: Thread) {
        if self.0.len() == Self::LIMIT {
            self.0.drain(..Self::LIMIT / 2);
        }
        self.0.push(thread);
    }

    pub fn threads(&self) -> &[Thread] {
        &self.0
    }
}

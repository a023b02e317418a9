//! Threads.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A thread, by the kernel's number for it. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ThreadId(pub u32);

impl fmt::Display for ThreadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A thread as a debugger lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Thread {
    /// The thread's number.
    pub id: ThreadId,
    /// Its name, or empty.
    pub name: String,
}

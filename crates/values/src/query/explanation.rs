//! Why a value is not known.

use etmdb_core::ThreadId;
use etmdb_history::{Histories, Position};

use crate::evidence::Evidence;
use crate::forward::{Cause, Racer};

/// Why a register or some memory is not known at a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Explanation {
    /// The replay of its epoch lost it at an instruction.
    Lost {
        /// The thread that ran the instruction.
        thread: ThreadId,
        /// The instruction's position.
        position: Position,
        /// What happened there.
        cause: Cause,
    },
    /// It comes from memory that two threads accessed so, in an order that nothing shows.
    Race([Racer; 2]),
    /// The position cannot be replayed, and inference has not found the value.
    NotReplayed(Obstacle),
    /// It is a register that is not followed.
    NotFollowed,
}

/// What keeps a part of the history from being replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The code is 32-bit.
    AArch32,
    /// No recorder logged the system calls.
    NoLog,
    /// Some threads, or some of their code, were not traced.
    HiddenThreads,
    /// The snapshot before it is not there.
    NoSnapshot,
}

impl Obstacle {
    /// Returns the first obstacle for a thread's position that is in no epoch.
    pub(super) fn find(histories: &Histories, evidence: &Evidence, thread: ThreadId) -> Self {
        let has_log = evidence
            .snapshots
            .iter()
            .filter_map(|snapshot| snapshot.departure.as_ref())
            .any(|state| state.log.is_some());
        if histories.get(thread).is_some_and(|history| history.is_aarch32()) {
            Self::AArch32
        } else if !has_log || evidence.has_hidden_edits {
            Self::NoLog
        } else if evidence.has_hidden_threads {
            Self::HiddenThreads
        } else {
            Self::NoSnapshot
        }
    }
}

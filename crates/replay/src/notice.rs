//! What a user should be told about a move.

use etmdb_decode::Gap;
use etmdb_history::Position;
use etmdb_values::Suspects;

/// Something that limits what a move can be trusted for. The front end puts it into words.
#[derive(Clone, Debug)]
pub enum Notice {
    /// No timestamps order the threads, so only one of them moves.
    ThreadsUnordered,
    /// No timestamps order the threads, so a hit of a watchpoint in one may not be the nearest of all.
    HitsUnordered,
    /// The thread has crossed trace that was lost.
    CrossedGaps {
        /// How many gaps it crossed.
        count: u64,
        /// The instruction after the gap that is nearest to where it stopped.
        nearest: Position,
        /// What caused that gap.
        causes: Vec<Gap>,
    },
    /// Watchpoints cannot trigger, since values are not recovered for this architecture.
    WatchpointsUnsupported,
    /// Threads that were not traced may also have touched what is watched.
    UntracedThreads,
    /// The move has passed accesses whose addresses are not known, and which may have hit a watchpoint.
    PassedSuspects {
        /// The accesses, nearest to the start first.
        suspects: Suspects,
        /// Whether only stores were watched for.
        only_stores: bool,
        /// Whether the move has ended at a proven hit.
        has_hit: bool,
    },
}

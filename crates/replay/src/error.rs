//! Why a request about the history failed.

use etmdb_history::Position;

/// Why a request about the history failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The thread has no instructions in the history.
    #[error("No trace.")]
    NoTrace,
    /// A position lies outside the thread's history.
    #[error("No such instruction: the history goes from {first} to {last}.")]
    NoSuchInstruction {
        /// The position that was asked for.
        wanted: Position,
        /// The earliest position that there is.
        first: Position,
        /// The latest.
        last: Position,
    },
    /// The innermost function was called before the history starts, or in a gap.
    #[error("The call of this function is not in the history.")]
    CallNotInHistory,
    /// No bookmark has this number.
    #[error("No bookmark #{0}. `info bookmarks` lists them.")]
    NoSuchBookmark(u64),
    /// The bookmark with this number was made in a history that has been deleted.
    #[error("History has started again since that bookmark was made, so its place is gone.")]
    BookmarkLost(u64),
}

/// The result of a request about the history.
pub type Result<T> = std::result::Result<T, Error>;

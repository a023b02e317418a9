//! Turns the errors of the layers below into what GDB is told.

use gdbstub_target::Error;

/// Returns an error whose text the user reads.
pub fn failure(message: impl ToString) -> Error {
    Error::Failed(message.to_string())
}

/// Returns what GDB is told of a live process's failure.
pub fn refused(error: etmdb_live::Error) -> Error {
    match error {
        etmdb_live::Error::Unsupported => Error::Unsupported,
        etmdb_live::Error::Io(error) => Error::Io(error),
        other => failure(other),
    }
}

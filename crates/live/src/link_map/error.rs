//! Why the dynamic linker's data did not give an answer.

use etmdb_core::Address;

/// Why a library list, a thread pointer or a thread-local variable was not found.
#[derive(Debug, thiserror::Error)]
pub enum LinkMapError {
    /// The memory at this address cannot be read.
    #[error("cannot read the dynamic linker's data at {0}")]
    Unreadable(Address),
    /// The thread pointer is still zero.
    #[error("the thread has no thread-local storage yet")]
    NoThreadPointer,
    /// The program has no `PT_TLS` segment.
    #[error("the program has no thread-local storage")]
    NoProgramTls,
    /// The library has no TLS module ID.
    #[error("the library has no thread-local storage")]
    NoLibraryTls,
    /// The library's block is allocated on first use, and this thread has not used it.
    #[error("the thread has not yet used this library's thread-local storage")]
    BlockNotAllocated,
    /// The list of TLS slots does not end.
    #[error("the dynamic linker's list of thread-local storage is damaged")]
    DamagedSlotList,
    /// Neither of glibc's lists of threads has the thread.
    #[error("the thread is not in the C library's lists")]
    UnlistedThread,
    /// No module has this symbol of glibc's.
    #[error("this thread-local storage cannot be found without glibc's {0}")]
    MissingSymbol(String),
}

//! Why a request to a process failed.

/// Why a request to a process failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// This kind of process has no such feature.
    #[error("not supported")]
    Unsupported,
    /// The request failed, for a reason that the user can read.
    #[error("{0}")]
    Failed(String),
    /// The operating system refused.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// The result of a request to a process.
pub type Result<T> = std::result::Result<T, Error>;

//! Why a file cannot be used as an image.

use std::path::PathBuf;

/// Why a file cannot be used as an [`Image`](crate::Image).
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    /// The file cannot be read.
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// The file is not ELF, or its headers are damaged.
    #[error("{} is not a usable ELF file: {cause}", path.display())]
    NotElf {
        /// The file.
        path: PathBuf,
        /// What the parser said.
        cause: object::Error,
    },
}

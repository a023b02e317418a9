//! Why a file cannot be used as an image.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("{} is not a usable ELF file: {cause}", path.display())]
    NotElf { path: PathBuf, cause: object::Error },
}

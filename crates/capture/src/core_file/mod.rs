//! Core files of AArch64 and 32-bit Arm Linux processes: the state at the end of a history.

mod checksums;
mod file_part;
mod layout;
mod read;
mod write;

pub(crate) use self::file_part::FilePart;
pub use self::file_part::differences;
pub use self::read::{Core, CoreError};
pub use self::write::{CoreSource, ReadMemory};

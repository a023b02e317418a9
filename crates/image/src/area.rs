//! A process's memory, as a core file describes it.

use std::ops::Range;
use std::path::PathBuf;

use etmdb_core::Address;

/// A mapping, or a part of one.
#[derive(Clone, Debug)]
pub struct Area {
    /// The addresses that it covers.
    pub range: Range<Address>,
    /// Whether the process may write it.
    pub writable: bool,
    /// Whether the process may execute it.
    pub executable: bool,
    /// Whether another process may write it.
    pub shared: bool,
    /// The file behind it, and the offset in that.
    pub file: Option<(PathBuf, u64)>,
    /// How much of it a core file must hold.
    pub keep: CoreContents,
}

/// What a core needs of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoreContents {
    /// Every byte.
    All,
    /// Its first page, by which its file can be identified.
    Headers,
    /// Nothing, because it has never been touched and so is zero.
    Zero,
    /// Nothing, because its file has it, or because it must not be read.
    Nothing,
}

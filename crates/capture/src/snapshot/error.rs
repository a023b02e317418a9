//! Why a snapshot cannot be read.

use std::io;
use std::path::PathBuf;

use etmdb_decode::TraceId;

use super::memory_spaces::MemorySpaces;
use crate::limits::LimitError;
use crate::options::ElfOptionError;

/// Why a snapshot cannot be read. `path` is the file at fault.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum SnapshotError {
    #[error("cannot read {path}")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("cannot read the trace buffer {path}")]
    UnreadableBuffer { path: PathBuf, source: io::Error },
    #[error("cannot read {path}")]
    Syntax { path: PathBuf, source: ini::ParseError },
    #[error("{path}, line {number}: `{line:.60}` is neither [SECTION] nor KEY=VALUE. Correct it, or put ; before it.")]
    BadLine { path: PathBuf, number: usize, line: String },
    #[error("{path} has no [{section}] section")]
    MissingSection { path: PathBuf, section: String },
    #[error("{path} has two [{section}] sections: make them one")]
    RepeatedSection { path: PathBuf, section: String },
    #[error("{path}: [{section}] has no value for {key}")]
    MissingKey { path: PathBuf, section: String, key: &'static str },
    #[error("{path}, [{section}]: {key} is both {} and {}: remove one", .values[0], .values[1])]
    TwoValues { path: PathBuf, section: String, key: &'static str, values: Box<[String; 2]> },
    #[error(
        "{path}, [{section}]: {key}={value} is not a number that fits: write it in hex after 0x, or in decimal with no \
         leading zero"
    )]
    BadNumber { path: PathBuf, section: String, key: &'static str, value: String },
    #[error("{path}: the name {name} is not in UTF-8. Save that file as UTF-8.")]
    NameNotUtf8 { path: PathBuf, name: String },
    #[error("{first} and {second} both have name={name}: correct it in one")]
    RepeatedDevice { first: PathBuf, second: PathBuf, name: String },
    #[error("{path} has two buffers with name={name}: correct it in one")]
    RepeatedBuffer { path: PathBuf, name: String },
    #[error("two sources of buffer {buffer} have the trace ID {id}: correct it in one")]
    RepeatedTraceId { buffer: String, id: TraceId },
    #[error("the snapshot has no buffer {}: it has {}", .wanted.as_deref().unwrap_or("at all"), .names.join(", "))]
    NoSuchBuffer { wanted: Option<String>, names: Vec<String> },
    #[error("buffer {buffer} has format={format}: only coresight, dstream_coresight and source_data can be read")]
    UnknownBufferFormat { buffer: String, format: String },
    #[error("the dump {dump} has space={space}, which is not one of {}", MemorySpaces::names())]
    UnknownSpace { dump: String, space: String },
    #[error(transparent)]
    ElfOption(#[from] ElfOptionError),
    #[error(transparent)]
    Limit(#[from] LimitError),
}

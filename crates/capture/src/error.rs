//! Why an input cannot be opened.

use std::path::PathBuf;

use crate::core_file::CoreError;
use crate::perf::PerfError;
use crate::recording::RecordingError;
use crate::snapshot::SnapshotError;
use crate::unpack::UnpackError;

const EXPECTED: &str = "expected a perf.data file or directory, a recording, or a snapshot directory";

/// Why [`open`](crate::open) failed. The whole message is this one followed by those of its sources.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum Error {
    #[error("--sysroot {0} is not a directory")]
    SysrootNotDirectory(PathBuf),
    #[error("--buffer applies only to a snapshot directory")]
    BufferWithoutSnapshot,
    #[error("a snapshot names no processes, so no core can be matched to it")]
    CoreWithSnapshot,
    #[error("{0} has a core of its own: leave out --core")]
    SecondCore(PathBuf),
    #[error("{0} holds neither `data` nor `snapshot.ini`: {EXPECTED}")]
    UnknownDirectory(PathBuf),
    #[error("{0} is empty: {EXPECTED}")]
    Empty(PathBuf),
    #[error("{0} is a program or a core: give it with --elf or --core, after the trace")]
    ElfAsTrace(PathBuf),
    #[error("{0} is not a trace: {EXPECTED}")]
    UnknownFormat(PathBuf),
    #[error(transparent)]
    Unpack(#[from] UnpackError),
    #[error("cannot use {path} as a core")]
    Core { path: PathBuf, source: CoreError },
    #[error("cannot read {path}")]
    Perf { path: PathBuf, source: Box<PerfError> },
    #[error("cannot read {path}")]
    Recording { path: PathBuf, source: Box<RecordingError> },
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
}

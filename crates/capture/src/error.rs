//! Why an input cannot be opened.

use std::path::PathBuf;

use crate::core_file::CoreError;
use crate::perf::PerfError;
use crate::raw::RawError;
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
    #[error("a snapshot or a raw capture names no processes, so no core can be matched to it")]
    CoreWithSnapshot,
    #[error("{0} has a core of its own: leave out --core")]
    SecondCore(PathBuf),
    #[error("{0} holds neither `data` nor `snapshot.ini` nor `contents.ini`: {EXPECTED}")]
    UnknownDirectory(PathBuf),
    #[error("{0} is empty: {EXPECTED}")]
    Empty(PathBuf),
    #[error("{0} is a program or a core: give it with --elf or --core, after the trace")]
    ElfAsTrace(PathBuf),
    #[error(
        "{0} is not a trace that describes itself: {EXPECTED}. If it is a raw capture from a sink, a trace port or SWO, name \
         its core and its code, as in:\n  etmdb info {0} --tracer cortex-m4 --elf firmware.elf"
    )]
    UnknownFormat(PathBuf),
    #[error("{0} describes its own tracers: leave out --tracer")]
    NeedsNoTracer(PathBuf),
    #[error("cannot read {path}")]
    Raw { path: PathBuf, source: RawError },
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

//! Why a perf.data cannot be read.

use bytes::TryGetError;
use etmdb_image::ImageError;

use crate::limits::LimitError;
use crate::options::ElfOptionError;

const RECORD: &str = "Record it with `perf record -e cs_etm//u`";

/// Why a perf.data cannot be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum PerfError {
    #[error("it is from a big-endian machine or a perf older than Linux 3.4, and neither can be read")]
    UnsupportedMagic,
    #[error("its header is cut short: copy the file again")]
    CutHeader,
    #[error("its list of events is missing or damaged: copy the file again")]
    DamagedEvents,
    #[error("it holds no ETM trace. {RECORD}.")]
    NoTrace,
    #[error("`perf inject --strip` removed its trace, and left only samples. Give etmdb the file that perf recorded.")]
    Stripped,
    #[error("it holds {} data, not ETM trace. {RECORD}.", auxtrace_name(*.kind))]
    OtherTrace { kind: u32 },
    #[error("its description of the tracers is damaged: copy the file again")]
    DamagedTracers(#[source] Option<TryGetError>),
    #[error("its cs_etm header has version {0}, and this etmdb reads up to 2: use a newer etmdb")]
    NewerHeader(u64),
    #[error("its trace IDs are in format {0}, which this etmdb cannot read: use a newer etmdb")]
    NewerTraceIds(u8),
    /// An error in a file that is also damaged, with the note on that damage, which is likely to be the cause.
    #[error("{}\n{note}", with_source(.error))]
    InDamagedFile { error: Box<PerfError>, note: String },
    #[error("kcore is damaged")]
    DamagedKcore(#[source] ImageError),
    #[error(transparent)]
    ElfOption(#[from] ElfOptionError),
    #[error(transparent)]
    Limit(#[from] LimitError),
}

fn auxtrace_name(kind: u32) -> &'static str {
    match kind {
        1 => "Intel PT",
        2 => "Intel BTS",
        4 => "Arm SPE",
        _ => "another kind of",
    }
}

fn with_source(error: &PerfError) -> String {
    match std::error::Error::source(error) {
        Some(source) => format!("{error}: {source}"),
        None => error.to_string(),
    }
}

//! The records that the kernel writes for a perf event, in a live ring or in a perf.data. They are little-endian.
//!
//! A record is a [`RecordHeader`] and a body. [`KernelRecord`] parses the start of the body, and [`SampleId`] its end.

pub mod abi;
mod record;

pub use self::record::{FileId, HardwareId, KernelRecord, MmapRecord, RecordHeader, SampleId, Task};
pub(crate) use self::record::{halves, take, words};

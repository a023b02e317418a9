//! Reads and writes the files that hold trace, and defines the journal that a live recorder fills.
//!
//! [`open`] recognises a perf.data, a snapshot directory or a recording by its content, and returns a [`Capture`]:
//! chunks of trace, each with its tracers' settings and its code. [`Recording::save`] writes a [`Journal`] to a
//! file. [`perf_event`] has the kernel's perf records, which the board backend parses too.
//!
//! - No input is trusted. Every size is checked against the bytes that are there, and every count against a limit.
//! - Damage that leaves something usable is reported in [`Capture::notes`]. Anything worse is an [`Error`].
//! - A file of another build is never used where that can be told, since it would decode to plausible nonsense.
//! - Recordings are written in the newest format, and read in every format that a release has written.

#![deny(missing_docs)]

mod capture;
mod clocks;
mod code_file;
mod core_file;
mod delivery;
mod elf_class;
mod error;
mod executable;
mod fields;
mod file_checks;
mod framing;
mod guests;
mod images;
mod input;
mod journal;
mod kallsyms;
mod limits;
mod names;
mod options;
mod perf;
pub mod perf_event;
mod period;
mod raw;
mod recording;
mod save_sink;
mod snapshot;
mod state;
pub mod system_calls;
mod thread_code;
mod tracer_option;
mod unpack;
mod unstable;

pub use self::capture::{Capture, Order};
pub use self::clocks::Clocks;
pub use self::code_file::{CodeFile, ContradictedFile};
pub use self::core_file::{Core, CoreError, CoreSource, ReadMemory, differences};
pub use self::delivery::Delivery;
pub use self::elf_class::Class;
pub use self::error::Error;
pub use self::executable::executable;
pub use self::guests::Guests;
pub use self::images::ImageFinder;
pub use self::input::open;
pub use self::journal::{Entry, InstructionNumbers, Journal, ProcessFacts, VECTOR_LENGTH};
pub use self::kallsyms::{Kallsyms, kernel_image};
pub use self::limits::LimitError;
pub use self::names::{ANONYMOUS, GUEST, VDSO};
pub use self::options::{BuildIdMismatch, ElfOption, ElfOptionError, InputOptions};
pub use self::perf::PerfError;
pub use self::period::Period;
pub use self::raw::RawError;
pub use self::recording::{
    CoreMemory, Destination, DontDumpMarks, ManifestMistake, Recording, RecordingError, SaveError, Shortfall,
    rewrite_epoch, save_bundle,
};
pub use self::save_sink::{SinkError, save_sink};
pub use self::snapshot::SnapshotError;
pub use self::state::{LogState, ProcessState, StateReader};
pub use self::thread_code::{ForeignThread, ThreadCode};
pub use self::tracer_option::{TracerOption, TracerOptionError};
pub use self::unpack::UnpackError;
pub use self::unstable::{EVERYWHERE, UnstableMemory};

//! The cause and the cure of each way in which the kernel refuses an event.

use std::fs;

use nix::errno::Errno;

use crate::board::trace::error::TraceError;
use crate::{Scope, TraceOptions};

/// The step at which opening an event failed. Each gives the same errno another meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenFailure {
    Open(Errno),
    Filter(Errno),
    MapRecords(Errno),
    MapAux(Errno),
}

/// Returns `kernel.perf_event_paranoid`, which limits what users other than root may trace.
pub fn paranoid_level() -> Option<i32> {
    fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok()?.trim().parse().ok()
}

/// What is asked for, and the highest `perf_event_paranoid` that allows it.
#[derive(Clone, Copy)]
pub struct Privilege {
    what: &'static str,
    allowed: i32,
}

impl Privilege {
    pub const USER: Self = Self { what: "tracing", allowed: 2 };

    pub fn of(options: &TraceOptions) -> Self {
        match options {
            TraceOptions { scope: Scope::Cpu, .. } => Self { what: "tracing whole CPUs", allowed: 0 },
            TraceOptions { kernel: true, .. } => Self { what: "tracing the kernel", allowed: 1 },
            _ => Self::USER,
        }
    }
}

/// Returns the cause of a failure to open an event whose trace buffer has `size` bytes.
pub fn explain(failure: OpenFailure, size: u64, Privilege { what, allowed }: Privilege) -> TraceError {
    match failure {
        OpenFailure::Open(Errno::EACCES) => match paranoid_level() {
            Some(level) if level > allowed => TraceError::Paranoid { what, level, allowed },
            _ => TraceError::AccessDenied,
        },
        OpenFailure::Open(Errno::EPERM | Errno::ENOSYS) => TraceError::PerfBlocked,
        OpenFailure::Open(Errno::EBUSY) => TraceError::PmuBusy,
        OpenFailure::Open(Errno::ESRCH) => TraceError::ThreadExited,
        OpenFailure::Open(Errno::ENOENT) => TraceError::PmuGone,
        OpenFailure::Open(Errno::ENODEV) => TraceError::CpuOffline,
        OpenFailure::Open(Errno::EMFILE | Errno::ENFILE) => TraceError::TooManyFiles,
        OpenFailure::Open(Errno::ENOMEM) | OpenFailure::MapRecords(Errno::ENOMEM) => TraceError::OutOfMemory,
        OpenFailure::MapRecords(Errno::EPERM) | OpenFailure::MapAux(Errno::EPERM) => {
            TraceError::LockedMemoryLimit(size)
        }
        // The driver gives this errno for every refusal, but the paths to the sinks have been tried by now.
        OpenFailure::MapAux(Errno::ENOMEM) => TraceError::BufferRefused(size),
        OpenFailure::Filter(errno) => TraceError::FilterRefused(errno),
        OpenFailure::Open(errno) => TraceError::EventRefused(errno),
        OpenFailure::MapRecords(errno) | OpenFailure::MapAux(errno) => TraceError::CannotMap { size, errno },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_errno_has_its_cure() {
        let cures = [
            (OpenFailure::Open(Errno::EACCES), "as root"),
            (OpenFailure::Open(Errno::EPERM), "CAP_PERFMON"),
            (OpenFailure::Open(Errno::ENOSYS), "seccomp"),
            (OpenFailure::Open(Errno::EBUSY), "Stop it"),
            (OpenFailure::Open(Errno::ESRCH), "has exited"),
            (OpenFailure::Open(Errno::ENOENT), "Load the coresight modules"),
            (OpenFailure::Open(Errno::ENODEV), "offline"),
            (OpenFailure::Open(Errno::EMFILE), "ulimit -Hn"),
            (OpenFailure::Open(Errno::ENOMEM), "out of memory"),
            (OpenFailure::Open(Errno::E2BIG), "too old"),
            (OpenFailure::Open(Errno::EINVAL), "too old"),
            (OpenFailure::Filter(Errno::EOPNOTSUPP), "without filter="),
            (OpenFailure::MapRecords(Errno::EPERM), "ulimit -l"),
            (OpenFailure::MapAux(Errno::EPERM), "64 KiB does not fit"),
            (OpenFailure::MapAux(Errno::ENOMEM), "a smaller one"),
            (OpenFailure::MapAux(Errno::EINVAL), "another size"),
        ];
        for (failure, cure) in cures {
            let message = explain(failure, 64 << 10, Privilege::USER).to_string();
            assert!(message.contains(cure), "{failure:?}: {message}");
        }
    }
}

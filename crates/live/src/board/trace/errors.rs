//! The cause and the cure of each way in which the kernel refuses an event.

use std::fs;

use nix::errno::Errno;

use super::error::TraceError;
use super::event::Failure;
use crate::{Scope, TraceOptions};

pub fn paranoid_level() -> Option<i32> {
    fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok()?.trim().parse().ok()
}

/// What is asked for, and the highest `perf_event_paranoid` that allows it.
#[derive(Clone, Copy)]
pub struct Need(&'static str, i32);

impl Need {
    pub const USER: Self = Self("tracing", 2);

    pub fn of(options: &TraceOptions) -> Self {
        match options {
            TraceOptions { scope: Scope::Cpu, .. } => Self("tracing whole CPUs", 0),
            TraceOptions { kernel: true, .. } => Self("tracing the kernel", 1),
            _ => Self::USER,
        }
    }
}

/// Returns the cause of a failure to open an event whose trace buffer has `size` bytes.
pub fn explain(failure: Failure, size: u64, Need(what, allowed): Need) -> TraceError {
    match failure {
        Failure::Open(Errno::EACCES) => match paranoid_level() {
            Some(level) if level > allowed => TraceError::Paranoid { what, level, allowed },
            _ => TraceError::AccessDenied,
        },
        Failure::Open(Errno::EPERM | Errno::ENOSYS) => TraceError::PerfBlocked,
        Failure::Open(Errno::EBUSY) => TraceError::PmuBusy,
        Failure::Open(Errno::ESRCH) => TraceError::ThreadExited,
        Failure::Open(Errno::ENOENT) => TraceError::PmuGone,
        Failure::Open(Errno::ENODEV) => TraceError::CpuOffline,
        Failure::Open(Errno::EMFILE | Errno::ENFILE) => TraceError::TooManyFiles,
        Failure::Open(Errno::ENOMEM) | Failure::MapRecords(Errno::ENOMEM) => TraceError::OutOfMemory,
        Failure::MapRecords(Errno::EPERM) | Failure::MapAux(Errno::EPERM) => TraceError::LockedMemoryLimit(size),
        // The driver gives this errno for every refusal, but the paths to the sinks have been tried by now.
        Failure::MapAux(Errno::ENOMEM) => TraceError::BufferRefused(size),
        Failure::Filter(errno) => TraceError::FilterRefused(errno),
        Failure::Open(errno) => TraceError::EventRefused(errno),
        Failure::MapRecords(errno) | Failure::MapAux(errno) => TraceError::CannotMap { size, errno },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_errno_has_its_cure() {
        let cures = [
            (Failure::Open(Errno::EACCES), "as root"),
            (Failure::Open(Errno::EPERM), "CAP_PERFMON"),
            (Failure::Open(Errno::ENOSYS), "seccomp"),
            (Failure::Open(Errno::EBUSY), "Stop it"),
            (Failure::Open(Errno::ESRCH), "has exited"),
            (Failure::Open(Errno::ENOENT), "Load the coresight modules"),
            (Failure::Open(Errno::ENODEV), "offline"),
            (Failure::Open(Errno::EMFILE), "ulimit -Hn"),
            (Failure::Open(Errno::ENOMEM), "out of memory"),
            (Failure::Open(Errno::E2BIG), "too old"),
            (Failure::Open(Errno::EINVAL), "too old"),
            (Failure::Filter(Errno::EOPNOTSUPP), "without filter="),
            (Failure::MapRecords(Errno::EPERM), "ulimit -l"),
            (Failure::MapAux(Errno::EPERM), "64 KiB does not fit"),
            (Failure::MapAux(Errno::ENOMEM), "a smaller one"),
            (Failure::MapAux(Errno::EINVAL), "another size"),
        ];
        for (failure, cure) in cures {
            let message = explain(failure, 64 << 10, Need::USER).to_string();
            assert!(message.contains(cure), "{failure:?}: {message}");
        }
    }
}

//! The cause and the cure of each way in which the kernel refuses an event.

use std::fs;

use nix::errno::Errno;

use super::event::Failure;
use crate::{Error, Scope, TraceOptions};

pub const LOCKED_MEMORY_ADVICE: &str = "raise `ulimit -l` or kernel.perf_event_mlock_kb";
pub const OLDEST_KERNEL: &str = "etmdb needs the CoreSight drivers of Linux 5.4 or later";
pub const BUSY_ADVICE: &str = "Stop perf or an external debugger, or end a capture through sysfs by writing 0 to each \
                               /sys/bus/coresight/devices/*/enable_source";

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

/// `size` is that of the trace buffer.
pub fn explain(failure: Failure, size: u64, Need(what, allowed): Need) -> Error {
    let kib = size >> 10;
    Error::Failed(match failure {
        Failure::Open(Errno::EACCES) => match paranoid_level() {
            Some(level) if level > allowed => format!(
                "{what} is not permitted while kernel.perf_event_paranoid is {level}. Run etmdb as root, or allow it \
                 with `sysctl kernel.perf_event_paranoid={allowed}`"
            ),
            _ => "a security module, or the process's privileges, forbid tracing it. Run etmdb as root or with \
                  CAP_PERFMON"
                .into(),
        },
        Failure::Open(Errno::EPERM | Errno::ENOSYS) => {
            "perf_event_open is blocked, probably by a container's seccomp profile. Give the container CAP_PERFMON"
                .into()
        }
        Failure::Open(Errno::EBUSY) => {
            "another tool is using CoreSight, and either it traces this process too, or one of the two traces whole \
             CPUs. Stop it, and try again"
                .into()
        }
        Failure::Open(Errno::ESRCH) => "the thread has exited".into(),
        Failure::Open(Errno::ENOENT) => "the cs_etm PMU has gone. Load the coresight modules again".into(),
        Failure::Open(Errno::ENODEV) => "a CPU has just gone offline. Try again".into(),
        Failure::Open(Errno::EMFILE | Errno::ENFILE) => {
            "there are too many open files: tracing takes one for each thread and CPU. Raise `ulimit -Hn`".into()
        }
        Failure::Open(Errno::ENOMEM) | Failure::MapRecords(Errno::ENOMEM) => {
            "the kernel is out of memory. Free some, and try again".into()
        }
        Failure::MapRecords(Errno::EPERM) | Failure::MapAux(Errno::EPERM) => format!(
            "a trace buffer of {kib} KiB does not fit the limit on locked memory. Ask for a smaller one, or \
             {LOCKED_MEMORY_ADVICE}"
        ),
        // The driver gives this errno for every refusal, but the paths to the sinks have been tried by now.
        Failure::MapAux(Errno::ENOMEM) => {
            format!(
                "the kernel cannot set up a trace buffer of {kib} KiB. Memory is short, unless another tool has just \
                 begun to trace: ask for a smaller one"
            )
        }
        Failure::Filter(errno) => format!("the kernel refused the filter ({}). Record without filter=", errno.desc()),
        Failure::Open(errno) => {
            format!("the kernel refused the cs_etm event ({}). It may be too old: {OLDEST_KERNEL}", errno.desc())
        }
        Failure::MapRecords(errno) | Failure::MapAux(errno) => {
            format!("cannot map a trace buffer of {kib} KiB ({}). Ask for another size", errno.desc())
        }
    })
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

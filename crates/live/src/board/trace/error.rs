//! Why a process cannot be traced, or cannot be traced in some way. Each message also says what to do about it.

use std::io;

use nix::errno::Errno;

use crate::Cpus;

pub(super) const LOCKED_MEMORY_ADVICE: &str = "raise `ulimit -l` or kernel.perf_event_mlock_kb";
pub(super) const BUSY_ADVICE: &str = "Stop perf or an external debugger, or end a capture through sysfs by writing 0 \
                                      to each /sys/bus/coresight/devices/*/enable_source";
const CANNOT_TRACE: &str = "this machine cannot trace";
const OLDEST_KERNEL: &str = "etmdb needs the CoreSight drivers of Linux 5.4 or later";

/// Why CoreSight cannot trace a process as asked.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    /// The kernel has no `cs_etm` PMU.
    #[error("{CANNOT_TRACE}: its kernel has no cs_etm PMU. Load the coresight modules, or enable CONFIG_CORESIGHT")]
    NoPmu,
    /// The PMU has no option that selects a sink.
    #[error("{CANNOT_TRACE}: its kernel is too old to be told which sink to use. {OLDEST_KERNEL}")]
    NoSinkSelection,
    /// The kernel's AUX records do not say where the trace ends.
    #[error("{CANNOT_TRACE}: its kernel is too old to say where the newest trace is. {OLDEST_KERNEL}")]
    NoAuxPositions,
    /// No CPU has a tracer.
    #[error("{CANNOT_TRACE}: no CPU has a tracer. {advice}")]
    NoTracers {
        /// The likely cause, and its cure.
        advice: &'static str,
    },
    /// The machine has no sink.
    #[error("{CANNOT_TRACE}: there is no CoreSight sink. {advice}")]
    NoSinks {
        /// The likely cause, and its cure.
        advice: String,
    },
    /// The PMU has no option of this name.
    #[error("this kernel's cs_etm has no {0} option")]
    NoSuchOption(&'static str),
    /// The user named a sink that the machine does not have.
    #[error(
        "there is no sink named {name}. The sinks are: {}{}",
        sinks.join(", "),
        advice.as_ref().map(|advice| format!(". {advice}")).unwrap_or_default()
    )]
    NoSuchSink {
        /// The name that the user gave.
        name: String,
        /// The sinks that the machine has.
        sinks: Vec<String>,
        /// Why there is no TRBE, if the name is that of one.
        advice: Option<String>,
    },
    /// Some of the CPUs that the process may use cannot be traced.
    #[error("nothing can be traced on {obstacles}. You can {}", cures.join(", or "))]
    UntraceableCpus {
        /// The CPUs, each with its cause.
        obstacles: String,
        /// What the user can do instead.
        cures: Vec<String>,
    },
    /// The tracers of these CPUs, or their sinks, are in use.
    #[error("the tracer of {} will not start: it or its sink is in use. {BUSY_ADVICE}", .0.named())]
    TracerBusy(Cpus),
    /// Another etmdb holds the lock of this sink.
    #[error("another etmdb is recording into {0}, which serves one at a time. Stop that recording first")]
    SinkLocked(String),

    /// `filter=` was given with `scope=cpu`.
    #[error("the kernel applies filter= only to threads. Drop it, or use scope=thread")]
    FilterWithCpuScope,
    /// `filter=` was given with `kernel=on`.
    #[error("filter= would leave the kernel out. Drop either it or kernel=on")]
    FilterWithKernel,
    /// `timestamps=off` was given with `scope=cpu`.
    #[error("scope=cpu needs timestamps to follow a thread between CPUs. Drop timestamps=off")]
    CpuScopeWithoutTimestamps,
    /// A buffer of this many bytes cannot be rounded up to a power of two.
    #[error("no machine has room for a buffer of {0} bytes")]
    BufferTooLarge(u64),
    /// Some tracers lack what an option needs.
    #[error(
        "the tracer of {} lacks {feature}. Record without {option}{}",
        unable.named(),
        if able.is_empty() { String::new() } else { format!(", or with cpus={able}") }
    )]
    MissingFeature {
        /// The option, as the user writes it.
        option: &'static str,
        /// What the option needs.
        feature: String,
        /// The CPUs whose tracers lack it.
        unable: Cpus,
        /// The CPUs whose tracers have it.
        able: Cpus,
    },
    /// A tracer has been left with a setting whose packets the decoder cannot read.
    #[error(
        "the tracer of CPU {cpu} would write {setting}, which etmdb cannot read. If a debugger or a capture through \
         sysfs has left it set that way, power the board off and on"
    )]
    UnreadableSetting {
        /// The tracer's CPU.
        cpu: u32,
        /// What the tracer would write.
        setting: &'static str,
    },
    /// `timestamps=on` cannot be met.
    #[error("{0}. Record without timestamps=on")]
    NoTimestamps(Limitation),
    /// `mode=parallel` cannot be met.
    #[error(
        "threads that share a sink cannot be told apart, because {0}. With mode=exact (--mode exact) they take turns \
         on one CPU instead"
    )]
    NoParallelMode(Limitation),
    /// `scope=cpu` cannot be met.
    #[error("scope=cpu cannot tell threads apart, because {0}. Use scope=thread")]
    NoCpuScope(Limitation),
    /// A name in `filter=` leads to no code that can be traced.
    #[error("cannot filter on '{}': {problem}", name.escape_debug())]
    BadFilter {
        /// The name that the user gave.
        name: String,
        /// What is wrong with it.
        problem: FilterProblem,
    },
    /// `kernel=on` cannot read the kernel's code.
    #[error(
        "kernel=on needs the kernel's code, and /proc/kcore cannot be read. Run etmdb as root, on a kernel with \
         CONFIG_PROC_KCORE and no lockdown"
    )]
    KcoreUnreadable,
    /// `kernel=on` cannot find the kernel's code.
    #[error(
        "kernel=on needs the kernel's code, and /proc/kallsyms does not say where it is. Run etmdb as root, after \
         `sysctl kernel.kptr_restrict=1`"
    )]
    KernelAddressesHidden,
    /// The kernel refused to change a thread's affinity.
    #[error("cannot keep the process to {}: {errno}", cpus.named())]
    CannotPin {
        /// The CPUs that the thread was to be kept to.
        cpus: Cpus,
        /// The kernel's answer.
        errno: Errno,
    },
    /// A new thread cannot join a recording that has one event for one thread.
    #[error("only one thread is being traced")]
    OnlyOneThread,

    /// `kernel.perf_event_paranoid` is too high.
    #[error(
        "{what} is not permitted while kernel.perf_event_paranoid is {level}. Run etmdb as root, or allow it with \
         `sysctl kernel.perf_event_paranoid={allowed}`"
    )]
    Paranoid {
        /// What was asked for.
        what: &'static str,
        /// The present level.
        level: i32,
        /// The highest level that permits it.
        allowed: i32,
    },
    /// Access was denied, though `kernel.perf_event_paranoid` allows it.
    #[error("a security module, or the process's privileges, forbid tracing it. Run etmdb as root or with CAP_PERFMON")]
    AccessDenied,
    /// The system call `perf_event_open` is not available.
    #[error("perf_event_open is blocked, probably by a container's seccomp profile. Give the container CAP_PERFMON")]
    PerfBlocked,
    /// Another tool has a `cs_etm` event that excludes ours.
    #[error(
        "another tool is using CoreSight, and either it traces this process too, or one of the two traces whole CPUs. \
         Stop it, and try again"
    )]
    PmuBusy,
    /// The thread exited before its event was opened.
    #[error("the thread has exited")]
    ThreadExited,
    /// The PMU was removed after it was discovered.
    #[error("the cs_etm PMU has gone. Load the coresight modules again")]
    PmuGone,
    /// A CPU went offline after it was discovered.
    #[error("a CPU has just gone offline. Try again")]
    CpuOffline,
    /// No file descriptor is left for an event.
    #[error("there are too many open files: tracing takes one for each thread and CPU. Raise `ulimit -Hn`")]
    TooManyFiles,
    /// The kernel has no memory for an event or its records.
    #[error("the kernel is out of memory. Free some, and try again")]
    OutOfMemory,
    /// A buffer of this many bytes exceeds the limit on locked memory.
    #[error(
        "a trace buffer of {} KiB does not fit the limit on locked memory. Ask for a smaller one, or \
         {LOCKED_MEMORY_ADVICE}",
        .0 >> 10
    )]
    LockedMemoryLimit(u64),
    /// The driver refused to set up a buffer of this many bytes.
    #[error(
        "the kernel cannot set up a trace buffer of {} KiB. Memory is short, unless another tool has just begun to \
         trace: ask for a smaller one",
        .0 >> 10
    )]
    BufferRefused(u64),
    /// The kernel refused the address filter.
    #[error("the kernel refused the filter ({}). Record without filter=", .0.desc())]
    FilterRefused(Errno),
    /// The kernel refused the event, for a reason that has no variant of its own.
    #[error("the kernel refused the cs_etm event ({}). It may be too old: {OLDEST_KERNEL}", .0.desc())]
    EventRefused(Errno),
    /// A buffer could not be mapped, for a reason that has no variant of its own.
    #[error("cannot map a trace buffer of {} KiB ({}). Ask for another size", size >> 10, errno.desc())]
    CannotMap {
        /// The buffer's size in bytes.
        size: u64,
        /// The kernel's answer.
        errno: Errno,
    },
}

/// Why a name in `filter=` leads to no code that can be traced.
#[derive(Debug, thiserror::Error)]
pub enum FilterProblem {
    /// No loaded file has that name, or a function of that name.
    #[error(
        "no such function or library is loaded. For a library that is not loaded yet, give its path, as in \
         ./libfoo.so or parse@./libfoo.so"
    )]
    NotLoaded,
    /// The function lies on a page that an earlier segment maps too.
    #[error("it shares a page with its file's headers, and the kernel would trace that page instead")]
    SharesPageWithHeaders,
    /// The file cannot be opened or mapped.
    #[error("cannot read the file: {0}")]
    Unreadable(io::Error),
    /// The path names a directory, a device or the like.
    #[error("that is not a file")]
    NotAFile,
    /// The file is not an ELF file with code.
    #[error("that is not a program or a library")]
    NotExecutable,
}

/// What rules out timestamps, or a way of tracing threads in parallel. Each message is a clause that can follow
/// "because".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limitation {
    /// The driver of ETMv3 and PTM cannot turn context IDs on.
    #[error("the kernel gives no context IDs with ETMv3 or PTM")]
    Etm3ContextIds,
    /// The kernel traces a context ID register in which it does not keep the thread ID.
    #[error("this kernel's trace has no thread IDs, as where Linux 5.10 or older runs at EL2")]
    FalseContextIds,
    /// The PMU has no option for context IDs.
    #[error("this kernel offers no context IDs")]
    KernelLacksContextIds,
    /// A tracer's context IDs are absent or too short.
    #[error("a tracer has no context IDs")]
    TracerLacksContextIds,
    /// The process is in a container.
    #[error("the kernel gives no context IDs inside a PID namespace")]
    PidNamespace,
    /// The PMU has no option for timestamps.
    #[error("this kernel offers no timestamps")]
    KernelLacksTimestamps,
    /// A tracer does not implement timestamps.
    #[error("a tracer has no timestamps")]
    TracerLacksTimestamps,
    /// The kernel times its timestamps with a counter, and a tracer has none.
    #[error("a tracer lacks the counter that this kernel needs for timestamps")]
    TracerLacksCounter,
    /// The user gave `timestamps=off`.
    #[error("timestamps are off")]
    TimestampsOff,
    /// Several CPUs share an ETB.
    #[error("an ETB's driver can misplace the trace of several CPUs")]
    SharedEtb,
    /// A sink is not an ETR.
    #[error("only an ETR has room for the trace of whole CPUs")]
    NotAnEtr,
    /// The user may not open events for whole CPUs.
    #[error("tracing whole CPUs takes root, or kernel.perf_event_paranoid=0")]
    Unprivileged,
    /// The user gave `filter=`.
    #[error("the kernel applies no filter to whole CPUs")]
    Filtered,
    /// The user gave `kernel=on`.
    #[error("with kernel=on, other processes' trace cannot be taken out")]
    KernelTraced,
    /// A tracer reports instructions before they are committed.
    #[error("other processes' trace cannot be taken out where a tracer speculates")]
    Speculation,
    /// The events for whole CPUs could not be opened or started.
    #[error("the kernel refused to trace whole CPUs, as it does while another tool traces")]
    CpuEventsRefused,
    /// Other processes write too much trace.
    #[error("other processes are busy, and tracing whole CPUs would fill the buffer with them")]
    OthersBusy,
    /// A process has a KVM guest, whose context IDs may equal our thread IDs.
    #[error("this machine runs a KVM guest, whose trace could pass for a thread's")]
    GuestRuns,
    /// The kernel has KVM, and the user may not look at other users' mappings.
    #[error("only root can see whether a KVM guest runs, whose trace could pass for a thread's")]
    GuestsHidden,
    /// A tracer loses its settings when its CPU is idle.
    #[error("a tracer that is left on stops when its CPU sleeps")]
    TracerSleeps,
    /// A cpuset keeps etmdb off the traced CPUs, so it cannot probe them.
    #[error("etmdb may not run on the CPUs that are traced")]
    CpusOffLimits,
    /// A probe's trace did not name the thread that ran it.
    #[error("the tracers' context IDs do not name the threads")]
    ProbeLacksThread,
    /// A probe's trace had no timestamp.
    #[error("the tracers give no timestamps")]
    ProbeLacksTimestamp,
    /// The timestamps did not rise between two probes.
    #[error("the tracers' clock stands still")]
    ClockStopped,
    /// A CPU came online during the recording.
    #[error("a CPU has come online, which events for whole CPUs do not follow")]
    CpuCameOnline,
    /// A traced CPU went offline during the recording.
    #[error("a CPU has gone offline, and its events with it")]
    CpuWentOffline,
}

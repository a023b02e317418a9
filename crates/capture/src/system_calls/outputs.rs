//! The table of the buffers that each system call fills.

use std::ops::Range;

use syscalls::aarch64::Sysno;

use super::flags::{CLONE_PARENT_SETTID, CLONE_PIDFD};

const F_GETLK: u32 = 5;
const PR_SET_NAME: u32 = 15;
const TCGETS: u32 = 0x5401;
const TCSETS: u32 = 0x5402;
const TCSETSW: u32 = 0x5403;
const TCSETSF: u32 = 0x5404;
const TIOCGWINSZ: u32 = 0x5413;
const FIONREAD: u32 = 0x541b;

/// A buffer that a call fills.
#[derive(Clone, Copy)]
pub struct Output {
    /// The index of the argument that points to it.
    pub pointer: usize,
    /// The size of one element, in bytes.
    pub unit: u64,
    /// How many elements it has.
    pub count: Count,
}

/// How many elements a call writes.
#[derive(Clone, Copy)]
pub enum Count {
    /// Exactly one.
    One,
    /// As many as the argument with this index says.
    Argument(usize),
    /// As many as the call returns, and at most this argument.
    Result(usize),
}

/// Returns whether a call's result is an error number.
pub fn is_error(result: u64) -> bool {
    result > -4096_i64 as u64
}

/// The calls that only read memory, or touch none.
#[rustfmt::skip]
const WRITE_NO_MEMORY: &[Sysno] = {
    use Sysno::*;
    &[
        eventfd2, epoll_create1, epoll_ctl, dup, dup3, inotify_init1, inotify_add_watch, inotify_rm_watch, flock,
        mknodat, mkdirat, unlinkat, symlinkat, linkat, renameat, truncate, ftruncate, fallocate, faccessat, chdir,
        fchdir, chroot, fchmod, fchmodat, fchownat, fchown, openat, close, lseek, write, writev, pwrite64, pwritev,
        signalfd4, sync, fsync, fdatasync, sync_file_range, timerfd_create, utimensat, exit_group, set_robust_list,
        sched_setaffinity, sched_yield, kill, tkill, tgkill, rt_sigsuspend, setpriority, getpriority, setregid, setgid,
        setreuid, setuid, setresuid, setresgid, setfsuid, setfsgid, setpgid, getpgid, getsid, setsid, setrlimit, umask,
        getpid, getppid, getuid, geteuid, getgid, getegid, gettid, socket, bind, listen, connect, sendto, setsockopt,
        shutdown, sendmsg, readahead, fadvise64, msync, mlock, munlock, mlockall, munlockall, renameat2, memfd_create,
        membarrier, close_range, faccessat2, set_tid_address,
    ]
};

/// Returns the buffers that a call fills, by its manual page and the kernel's structures, or `None` if it may write
/// anywhere.
///
/// An arm can describe only buffers that an argument points to. The emulator copies 512 bytes of one with a fixed size
/// (`report_return` in its plugin), and any more are unknown. If an arm looks at an argument, see [`output_pointers`].
pub fn outputs(number: u64, argument: impl Fn(usize) -> Option<u64>) -> Option<Vec<Output>> {
    use Sysno::*;
    const TIME: u64 = 16;
    const SOCKET_ADDRESS: u64 = 128;
    let one = |pointer, unit| Output { pointer, unit, count: Count::One };
    let filled = |pointer, limit, unit| Output { pointer, unit, count: Count::Result(limit) };
    let word = |index| argument(index).map(|value| value as u32);
    Some(match Sysno::new(usize::try_from(number).ok()?)? {
        getcwd | getrandom => vec![filled(0, 1, 1)],
        epoll_pwait => vec![filled(1, 2, 16)],
        // These commands duplicate the descriptor, get or set its flags, or set a lock.
        fcntl if matches!(word(1)?, 0..=4 | 6 | 7 | 1030) => vec![],
        fcntl if word(1)? == F_GETLK => vec![one(2, 32)],
        ioctl => vec![one(2, ioctl_size(word(1)?)?)],
        statfs | fstatfs => vec![one(1, 120)],
        pipe2 => vec![one(0, 8)],
        getdents64 | read | pread64 => vec![filled(1, 2, 1)],
        pselect6 => {
            let set = u64::from(word(0)?).div_ceil(64) * 8;
            vec![one(1, set), one(2, set), one(3, set), one(4, TIME)]
        }
        ppoll => vec![Output { pointer: 0, unit: 8, count: Count::Argument(1) }, one(2, TIME)],
        readlinkat => vec![filled(2, 3, 1)],
        fstatat => vec![one(2, 128)],
        fstat => vec![one(1, 128)],
        // Waking and requeueing write nothing. The kernel may clear a word that is waited on, as a thread exits.
        futex => match word(1)? & 0x7f {
            1 | 3 | 4 | 10 => vec![],
            0 | 9 => vec![one(0, 4)],
            _ => vec![one(0, 4), one(4, 4)],
        },
        nanosleep | clock_gettime | clock_getres => vec![one(1, TIME)],
        setitimer => vec![one(2, 2 * TIME)],
        clock_nanosleep => vec![one(3, TIME)],
        sched_getaffinity => vec![filled(2, 1, 1)],
        sigaltstack => vec![one(1, 24)],
        rt_sigaction => vec![one(2, 32)],
        rt_sigprocmask => vec![one(2, 8)],
        rt_sigpending => vec![one(0, 8)],
        rt_sigtimedwait => vec![one(1, 128)],
        times => vec![one(0, 32)],
        uname => vec![one(0, 390)],
        getrlimit => vec![one(1, 16)],
        getrusage => vec![one(1, 144)],
        prctl if word(0)? == PR_SET_NAME => vec![],
        getcpu => vec![one(0, 4), one(1, 4)],
        gettimeofday => vec![one(0, TIME), one(1, 8)],
        sysinfo => vec![one(0, 112)],
        shmget => vec![],
        shmctl if word(1)? <= 1 => vec![], // IPC_RMID and IPC_SET
        socketpair => vec![one(3, 8)],
        accept | getsockname | getpeername | accept4 => vec![one(1, SOCKET_ADDRESS), one(2, 4)],
        recvfrom => vec![filled(1, 2, 1), one(4, SOCKET_ADDRESS), one(5, 4)],
        wait4 => vec![one(1, 4), one(3, 144)],
        prlimit64 => vec![one(3, 16)],
        statx => vec![one(4, 256)],
        // With either flag, the kernel stores an `int` through the third argument.
        clone if argument(0)? & (CLONE_PARENT_SETTID | CLONE_PIDFD) != 0 => vec![one(2, 4)],
        clone => vec![],
        call if WRITE_NO_MEMORY.contains(&call) => vec![],
        _ => return None,
    })
}

/// Returns a bit for each argument of a call that may point to an output.
pub fn output_pointers(number: u64) -> u32 {
    // Between them, these values of the arguments reach every arm of `outputs` that has a pointer.
    const PROBES: [u64; 4] = [0, F_GETLK as u64, TCGETS as u64, CLONE_PARENT_SETTID];
    let all = PROBES.into_iter().filter_map(|value| outputs(number, |_| Some(value)));
    all.flatten().fold(0, |mask, output| mask | 1 << output.pointer)
}

/// Returns what a call has written, or the most that it may write if it has no result yet. `None` if that may be
/// anything.
pub fn written_ranges(number: u64, arguments: [u64; 6], result: Option<u64>) -> Option<Vec<Range<u64>>> {
    let range = |output: Output| {
        let count = match (output.count, result) {
            (Count::One, _) => 1,
            (Count::Argument(index), _) | (Count::Result(index), None) => arguments[index],
            (Count::Result(_), Some(result)) if is_error(result) => 0,
            (Count::Result(limit), Some(result)) => result.min(arguments[limit]),
        };
        let start = arguments[output.pointer];
        start..start.saturating_add(count.saturating_mul(output.unit))
    };
    let outputs = outputs(number, |index| Some(arguments[index]))?;
    Some(outputs.into_iter().map(range).filter(|range| range.start != 0).collect())
}

/// Returns how many bytes an `ioctl` request writes. A device may do anything with one that is not listed.
fn ioctl_size(request: u32) -> Option<u64> {
    match request {
        TCGETS => Some(36),
        TCSETS | TCSETSW | TCSETSF => Some(0),
        TIOCGWINSZ => Some(8),
        FIONREAD => Some(4),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restarted_call_may_write_anywhere_and_clone_writes_its_pidfd() {
        assert!(outputs(Sysno::restart_syscall as u64, |_| Some(0)).is_none());
        let written = outputs(Sysno::clone as u64, |_| Some(CLONE_PIDFD)).unwrap();
        assert_eq!(Vec::from_iter(written.iter().map(|output| (output.pointer, output.unit))), [(2, 4)]);
    }
}

//! The memory that AArch64 Linux's system calls write.

mod syscall_log;

use std::ops::Range;

use syscalls::aarch64::Sysno;

use self::flags::{CLONE_PARENT_SETTID, CLONE_PIDFD};
pub use self::syscall_log::{Call, Return, SyscallLog};

/// The numbers of some calls, as a register holds them.
#[allow(missing_docs, reason = "each has the name of its call")]
pub mod number {
    use syscalls::aarch64::Sysno;

    pub const IO_SETUP: u64 = Sysno::io_setup as u64;
    pub const IO_SUBMIT: u64 = Sysno::io_submit as u64;
    pub const OPENAT: u64 = Sysno::openat as u64;
    pub const LSEEK: u64 = Sysno::lseek as u64;
    pub const WRITE: u64 = Sysno::write as u64;
    pub const WRITEV: u64 = Sysno::writev as u64;
    pub const PWRITE64: u64 = Sysno::pwrite64 as u64;
    pub const PWRITEV: u64 = Sysno::pwritev as u64;
    pub const EXIT: u64 = Sysno::exit as u64;
    pub const EXIT_GROUP: u64 = Sysno::exit_group as u64;
    pub const SET_TID_ADDRESS: u64 = Sysno::set_tid_address as u64;
    pub const FUTEX: u64 = Sysno::futex as u64;
    pub const NANOSLEEP: u64 = Sysno::nanosleep as u64;
    pub const CLOCK_NANOSLEEP: u64 = Sysno::clock_nanosleep as u64;
    pub const SCHED_YIELD: u64 = Sysno::sched_yield as u64;
    pub const RT_SIGRETURN: u64 = Sysno::rt_sigreturn as u64;
    pub const SHMAT: u64 = Sysno::shmat as u64;
    pub const SHMDT: u64 = Sysno::shmdt as u64;
    pub const BRK: u64 = Sysno::brk as u64;
    pub const MUNMAP: u64 = Sysno::munmap as u64;
    pub const MREMAP: u64 = Sysno::mremap as u64;
    pub const CLONE: u64 = Sysno::clone as u64;
    pub const EXECVE: u64 = Sysno::execve as u64;
    pub const MMAP: u64 = Sysno::mmap as u64;
    pub const MPROTECT: u64 = Sysno::mprotect as u64;
    pub const MADVISE: u64 = Sysno::madvise as u64;
    pub const EXECVEAT: u64 = Sysno::execveat as u64;
    pub const USERFAULTFD: u64 = Sysno::userfaultfd as u64;
    pub const RSEQ: u64 = Sysno::rseq as u64;
    pub const IO_URING_SETUP: u64 = Sysno::io_uring_setup as u64;
    pub const IO_URING_ENTER: u64 = Sysno::io_uring_enter as u64;
    pub const CLONE3: u64 = Sysno::clone3 as u64;
}

/// The traced machine's flags, which need not be those of the host's C library.
#[allow(missing_docs, reason = "each has its name in Linux")]
pub mod flags {
    pub const O_ACCMODE: u64 = 3;
    pub const PROT_WRITE: u64 = 2;
    pub const MAP_SHARED: u64 = 0x01;
    pub const MAP_ANONYMOUS: u64 = 0x20;
    pub const MADV_FREE: u64 = 8;
    pub const CLONE_VM: u64 = 0x100;
    pub const CLONE_PIDFD: u64 = 0x1000;
    pub const CLONE_VFORK: u64 = 0x4000;
    pub const CLONE_THREAD: u64 = 0x1_0000;
    pub const CLONE_SETTLS: u64 = 0x8_0000;
    pub const CLONE_PARENT_SETTID: u64 = 0x10_0000;
    pub const CLONE_CHILD_CLEARTID: u64 = 0x20_0000;
    pub const CLONE_CHILD_SETTID: u64 = 0x100_0000;
}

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
pub fn outputs(number: u64, argument: impl Fn(usize) -> Option<u64>) -> Option<Vec<Output>> {
    use Sysno::*;
    const F_GETLK: u32 = 5;
    const PR_SET_NAME: u32 = 15;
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

/// Returns what TCGETS, TCSETS and its variants, TIOCGWINSZ, or FIONREAD writes. Another request may do anything.
fn ioctl_size(request: u32) -> Option<u64> {
    match request {
        0x5401 => Some(36),
        0x5402..=0x5404 => Some(0),
        0x5413 => Some(8),
        0x541b => Some(4),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restarted_call_may_write_anywhere_and_clone_writes_its_pidfd() {
        assert!(outputs(Sysno::restart_syscall as u64, |_| Some(0)).is_none());
        let written = outputs(number::CLONE, |_| Some(CLONE_PIDFD)).unwrap();
        assert_eq!(Vec::from_iter(written.iter().map(|output| (output.pointer, output.unit))), [(2, 4)]);
    }
}

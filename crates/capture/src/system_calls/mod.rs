//! The memory that AArch64 Linux's system calls write.

mod syscall_log;

use std::ops::Range;

use self::flags::{CLONE_PARENT_SETTID, CLONE_PIDFD};
pub use self::syscall_log::{Call, Return, SyscallLog};

/// The calls that are known by name.
pub mod number {
    pub const IO_SETUP: u64 = 0;
    pub const IO_SUBMIT: u64 = 2;
    pub const OPENAT: u64 = 56;
    pub const LSEEK: u64 = 62;
    pub const WRITE: u64 = 64;
    pub const WRITEV: u64 = 66;
    pub const PWRITE64: u64 = 68;
    pub const PWRITEV: u64 = 70;
    pub const EXIT: u64 = 93;
    pub const EXIT_GROUP: u64 = 94;
    pub const SET_TID_ADDRESS: u64 = 96;
    pub const FUTEX: u64 = 98;
    pub const NANOSLEEP: u64 = 101;
    pub const CLOCK_NANOSLEEP: u64 = 115;
    pub const SCHED_YIELD: u64 = 124;
    pub const RT_SIGRETURN: u64 = 139;
    pub const SHMAT: u64 = 196;
    pub const SHMDT: u64 = 197;
    pub const BRK: u64 = 214;
    pub const MUNMAP: u64 = 215;
    pub const MREMAP: u64 = 216;
    pub const CLONE: u64 = 220;
    pub const EXECVE: u64 = 221;
    pub const MMAP: u64 = 222;
    pub const MPROTECT: u64 = 226;
    pub const MADVISE: u64 = 233;
    pub const EXECVEAT: u64 = 281;
    pub const USERFAULTFD: u64 = 282;
    pub const RSEQ: u64 = 293;
    pub const IO_URING_SETUP: u64 = 425;
    pub const IO_URING_ENTER: u64 = 426;
    pub const CLONE3: u64 = 435;
}

/// The traced machine's flags, which need not be those of the host's C library.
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

/// `count` units of `unit` bytes, at the address in one argument.
#[derive(Clone, Copy)]
pub struct Output {
    pub pointer: usize,
    pub unit: u64,
    pub count: Count,
}

#[derive(Clone, Copy)]
pub enum Count {
    One,
    Argument(usize),
    /// As many as the call returns, and at most this argument.
    Result(usize),
}

pub fn is_error(result: u64) -> bool {
    result > -4096_i64 as u64
}

/// The buffers of a call, by its manual page and the kernel's structures. `None` if it may write anywhere.
pub fn outputs(number: u64, argument: impl Fn(usize) -> Option<u64>) -> Option<Vec<Output>> {
    const TIME: u64 = 16;
    const SOCKET_ADDRESS: u64 = 128;
    let one = |pointer, unit| Output { pointer, unit, count: Count::One };
    let filled = |pointer, limit, unit| Output { pointer, unit, count: Count::Result(limit) };
    let word = |index| argument(index).map(|value| value as u32);
    Some(match number {
        // Those that only read memory, or touch none: from eventfd2 to faccessat2.
        19..=21 | 23 | 24 | 26..=28 | 32..=38 | 45..=57 | 62 | 64 | 66 | 68 | 70 | 74 | 81..=85 | 88 | 94 | 99 => {
            vec![]
        }
        122 | 124 | 129..=131 | 133 | 140 | 141 | 143..=147 | 149 | 151 | 152 | 154..=157 | 164 | 166 => vec![],
        172..=178 | 198 | 200 | 201 | 203 | 206 | 208 | 210 | 211 | 213 | 223 | 227..=231 | 276 | 279 | 283 => vec![],
        436 | 439 | number::SET_TID_ADDRESS => vec![],
        17 | 278 => vec![filled(0, 1, 1)],                        // getcwd, getrandom
        22 => vec![filled(1, 2, 16)],                             // epoll_pwait
        25 if matches!(word(1)?, 0..=4 | 6 | 7 | 1030) => vec![], // fcntl, but for F_GETLK and the like
        25 if word(1)? == 5 => vec![one(2, 32)],
        29 => vec![one(2, ioctl_size(word(1)?)?)],
        43 | 44 => vec![one(1, 120)],          // statfs, fstatfs
        59 => vec![one(0, 8)],                 // pipe2
        61 | 63 | 67 => vec![filled(1, 2, 1)], // getdents64, read, pread64
        72 => {
            // pselect6
            let set = u64::from(word(0)?).div_ceil(64) * 8;
            vec![one(1, set), one(2, set), one(3, set), one(4, TIME)]
        }
        73 => vec![Output { pointer: 0, unit: 8, count: Count::Argument(1) }, one(2, TIME)], // ppoll
        78 => vec![filled(2, 3, 1)],                                                         // readlinkat
        79 => vec![one(2, 128)],                                                             // newfstatat
        80 => vec![one(1, 128)],                                                             // fstat
        // futex. Waking and requeueing write nothing. The kernel may clear a word that is waited on, as a thread exits.
        98 => match word(1)? & 0x7f {
            1 | 3 | 4 | 10 => vec![],
            0 | 9 => vec![one(0, 4)],
            _ => vec![one(0, 4), one(4, 4)],
        },
        101 | 113 | 114 => vec![one(1, TIME)], // nanosleep, clock_gettime, clock_getres
        103 => vec![one(2, 2 * TIME)],         // setitimer
        115 => vec![one(3, TIME)],             // clock_nanosleep
        123 => vec![filled(2, 1, 1)],          // sched_getaffinity
        132 => vec![one(1, 24)],               // sigaltstack
        134 => vec![one(2, 32)],               // rt_sigaction
        135 => vec![one(2, 8)],                // rt_sigprocmask
        136 => vec![one(0, 8)],                // rt_sigpending
        137 => vec![one(1, 128)],              // rt_sigtimedwait
        153 => vec![one(0, 32)],               // times
        160 => vec![one(0, 390)],              // uname
        163 => vec![one(1, 16)],               // getrlimit
        165 => vec![one(1, 144)],              // getrusage
        167 if word(0)? == 15 => vec![],       // prctl(PR_SET_NAME)
        168 => vec![one(0, 4), one(1, 4)],     // getcpu
        169 => vec![one(0, TIME), one(1, 8)],  // gettimeofday
        179 => vec![one(0, 112)],              // sysinfo
        194 => vec![],                         // shmget
        195 if word(1)? <= 1 => vec![],        // shmctl: IPC_RMID and IPC_SET
        199 => vec![one(3, 8)],                // socketpair
        202 | 204 | 205 | 242 => vec![one(1, SOCKET_ADDRESS), one(2, 4)], // accept, getsockname, getpeername, accept4
        207 => vec![filled(1, 2, 1), one(4, SOCKET_ADDRESS), one(5, 4)], // recvfrom
        260 => vec![one(1, 4), one(3, 144)],   // wait4
        261 => vec![one(3, 16)],               // prlimit64
        291 => vec![one(4, 256)],              // statx
        // With either flag, the kernel stores an `int` through the third argument.
        number::CLONE if argument(0)? & (CLONE_PARENT_SETTID | CLONE_PIDFD) != 0 => vec![one(2, 4)],
        number::CLONE => vec![],
        _ => return None,
    })
}

/// Returns what a call has written, or the most that it may write if it has no result yet. `None` if that may be anything.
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

/// For TCGETS, TCSETS and its variants, TIOCGWINSZ, and FIONREAD. A device may do anything with another request.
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
        const RESTART_SYSCALL: u64 = 128;
        assert!(outputs(RESTART_SYSCALL, |_| Some(0)).is_none());
        let written = outputs(number::CLONE, |_| Some(CLONE_PIDFD)).unwrap();
        assert_eq!(Vec::from_iter(written.iter().map(|output| (output.pointer, output.unit))), [(2, 4)]);
    }
}

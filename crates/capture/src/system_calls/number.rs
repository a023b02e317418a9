//! The numbers of some calls, as a register holds them.

#![allow(missing_docs, reason = "each has the name of its call")]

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
pub const RESTART_SYSCALL: u64 = Sysno::restart_syscall as u64;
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
pub const PRCTL: u64 = Sysno::prctl as u64;
pub const SECCOMP: u64 = Sysno::seccomp as u64;
pub const USERFAULTFD: u64 = Sysno::userfaultfd as u64;
pub const RSEQ: u64 = Sysno::rseq as u64;
pub const IO_URING_SETUP: u64 = Sysno::io_uring_setup as u64;
pub const IO_URING_ENTER: u64 = Sysno::io_uring_enter as u64;
pub const CLONE3: u64 = Sysno::clone3 as u64;
pub const IOCTL: u64 = Sysno::ioctl as u64;
pub const SET_ROBUST_LIST: u64 = Sysno::set_robust_list as u64;
pub const PKEY_MPROTECT: u64 = Sysno::pkey_mprotect as u64;
pub const OPENAT2: u64 = Sysno::openat2 as u64;
pub const FSTAT: u64 = Sysno::fstat as u64;
pub const FSTATAT: u64 = Sysno::fstatat as u64;
pub const STATX: u64 = Sysno::statx as u64;

/// Returns the name of a call, or else its number.
pub fn name(number: u64) -> String {
    let known = usize::try_from(number).ok().and_then(Sysno::new);
    known.map_or_else(|| format!("syscall_{number}"), |call| call.name().into())
}

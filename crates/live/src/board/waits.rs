//! Keeps a stop from cutting a wait short.
//!
//! Linux restarts most calls after a ptrace stop, or after an ignored signal, which wakes only a traced thread. Those
//! here fail with `EINTR` instead, since it does not keep the time that they have left. So we restart them, and end
//! them ourselves when that time is up.

use std::fs;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use etmdb_core::{Address, ThreadId};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use syscalls::aarch64::Sysno;

use super::memory::{Memory, ReadMemory};
use super::registers::AArch64Registers;

pub const EINTR: u64 = -libc::EINTR as u64;
const EAGAIN: u64 = -libc::EAGAIN as u64;

/// Where a wait has its time-out.
#[derive(Clone, Copy)]
enum Limit {
    Never,
    /// The argument with this index is a number of milliseconds.
    Milliseconds(usize),
    /// The argument with this index points to a `timespec`.
    Timespec(usize),
    /// The first argument is a socket, whose `SO_RCVTIMEO` counts.
    Receiving,
    /// The same, with its `SO_SNDTIMEO`.
    Sending,
}

/// A call that has done nothing if it fails with `EINTR`, and so can be made again.
#[derive(Clone, Copy)]
pub struct Wait {
    limit: Limit,
    /// What it returns when its time is up.
    timed_out: u64,
}

/// When a wait that has been restarted must end, and its result then.
#[derive(Clone, Copy)]
pub struct Deadline {
    pub time: Instant,
    pub result: u64,
}

impl Wait {
    /// Returns the wait with this number, if it is one.
    pub fn of(number: u64) -> Option<Self> {
        use Sysno::*;
        let (limit, timed_out) = match Sysno::new(usize::try_from(number).ok()?)? {
            epoll_pwait => (Limit::Milliseconds(3), 0),
            epoll_pwait2 => (Limit::Timespec(3), 0),
            io_getevents => (Limit::Timespec(4), 0),
            rt_sigtimedwait => (Limit::Timespec(2), EAGAIN),
            semtimedop => (Limit::Timespec(3), EAGAIN),
            semop => (Limit::Never, EAGAIN),
            read | readv | recvfrom | recvmsg | recvmmsg | accept | accept4 => (Limit::Receiving, EAGAIN),
            write | writev | sendto | sendmsg | sendmmsg => (Limit::Sending, EAGAIN),
            _ => return None,
        };
        Some(Self { limit, timed_out })
    }

    /// Returns its deadline, if it has one, given when and how `process` began it.
    pub fn deadline(self, start: Instant, arguments: [u64; 6], process: ThreadId, memory: &Memory) -> Option<Deadline> {
        let length = match self.limit {
            Limit::Never => return None,
            Limit::Milliseconds(index) => Duration::from_millis((arguments[index] as i32).try_into().ok()?),
            Limit::Timespec(index) => {
                let mut fields = [[0; 8]; 2];
                if memory.read(Address(arguments[index]), fields.as_flattened_mut()) < size_of_val(&fields) {
                    return None;
                }
                let [seconds, nanoseconds] = fields.map(u64::from_le_bytes);
                Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanoseconds))?
            }
            Limit::Receiving => socket(process, arguments[0])?.read_timeout().ok()??,
            Limit::Sending => socket(process, arguments[0])?.write_timeout().ok()??,
        };
        Some(Deadline { time: start.checked_add(length)?, result: self.timed_out })
    }
}

/// Returns a copy of a process's descriptor, for the options that sockets of every family have. This needs Linux 5.6.
fn socket(process: ThreadId, descriptor: u64) -> Option<UnixStream> {
    let process = pidfd_open(Pid::from_raw(process.0 as i32)?, PidfdFlags::empty()).ok()?;
    pidfd_getfd(process, descriptor as i32, PidfdGetfdFlags::empty()).ok().map(UnixStream::from)
}

/// A wait that a thread was in when it was seized, and that its first stop will end.
#[derive(Clone, Copy)]
pub struct EarlierWait {
    first_argument: u64,
    /// The address after its SVC.
    pc: u64,
}

impl EarlierWait {
    /// Returns the wait that a 64-bit thread is in. It must not have been stopped yet.
    pub fn of(thread: ThreadId) -> Option<Self> {
        let line = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
        let [number, first_argument, .., pc] = Vec::from_iter(line.split_whitespace())[..] else { return None };
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        Wait::of(number.parse().ok()?)?;
        Some(Self { first_argument: hex(first_argument)?, pc: hex(pc)? })
    }

    /// Sends the thread back to the SVC, if its stop has ended the wait. Returns whether it has.
    pub fn restart(self, thread: ThreadId) -> bool {
        Self::replace(thread, (self.pc, EINTR), (self.pc - 4, self.first_argument))
    }

    /// Undoes that, for a signal with a handler has come, which would have ended the wait as well.
    pub fn fail(self, thread: ThreadId) {
        Self::replace(thread, (self.pc - 4, self.first_argument), (self.pc, EINTR));
    }

    /// Gives a thread a new pc and x0 if it has the old ones, and returns whether it has.
    fn replace(thread: ThreadId, old: (u64, u64), new: (u64, u64)) -> bool {
        let Ok(mut registers) = AArch64Registers::read(thread) else { return false };
        let was_old = (registers.pc, registers.x[0]) == old;
        (registers.pc, registers.x[0]) = new;
        was_old && registers.write(thread).is_ok()
    }
}

//! The system calls that nix does not cover: it knows neither real-time signals nor Arm's register sets.

#![allow(unsafe_code)]

use std::ffi::{CString, c_uint};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;

use etmdb_core::{Signal, ThreadId};
use nix::errno::Errno;
use nix::unistd::{ForkResult, Pid, fork};

pub fn pid(thread: ThreadId) -> Pid {
    Pid::from_raw(thread.0 as i32)
}

/// What `waitpid` says of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitStatus {
    Exited(u8),
    Killed(Signal),
    /// It is about to take this signal.
    Signal(Signal),
    /// It has stopped at this PTRACE_EVENT.
    Event(i32),
    /// It is entering or leaving a system call, after [`Restart::SystemCall`].
    SystemCall,
}

/// Returns the next change in `thread`, or in any thread that the caller traces. Without `block` there may be none.
pub fn wait(thread: Option<ThreadId>, block: bool) -> io::Result<Option<(ThreadId, WaitStatus)>> {
    let flags = libc::__WALL | libc::__WNOTHREAD | if block { 0 } else { libc::WNOHANG };
    let mut status = 0;
    let changed = loop {
        // SAFETY: `status` is valid for the write.
        match Errno::result(unsafe { libc::waitpid(thread.map_or(-1, |id| id.0 as i32), &mut status, flags) }) {
            Err(Errno::EINTR) => {}
            Ok(0) => return Ok(None),
            result => break ThreadId(result? as u32),
        }
    };
    let status = match status >> 16 {
        _ if libc::WIFEXITED(status) => WaitStatus::Exited(libc::WEXITSTATUS(status) as u8),
        _ if libc::WIFSIGNALED(status) => WaitStatus::Killed(Signal(libc::WTERMSIG(status))),
        0 if libc::WSTOPSIG(status) == libc::SIGTRAP | 0x80 => WaitStatus::SystemCall,
        0 => WaitStatus::Signal(Signal(libc::WSTOPSIG(status))),
        event => WaitStatus::Event(event),
    };
    Ok(Some((changed, status)))
}

/// Makes a ptrace request.
///
/// # Safety
/// `address` and `data` must be what `request` expects.
unsafe fn ptrace(request: c_uint, thread: ThreadId, address: usize, data: usize) -> nix::Result<usize> {
    // SAFETY: passed on to the caller.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, request as usize, thread.0 as usize, address, data) })
        .map(|result| result as usize)
}

/// A ptrace request that takes a thread out of its stop.
#[derive(Clone, Copy)]
pub enum Restart {
    Continue = libc::PTRACE_CONT as isize,
    Step = libc::PTRACE_SINGLESTEP as isize,
    /// Runs to the next entry to a system call, or exit from one.
    SystemCall = libc::PTRACE_SYSCALL as isize,
    Detach = libc::PTRACE_DETACH as isize,
}

pub fn restart(thread: ThreadId, how: Restart, signal: Option<Signal>) -> nix::Result<()> {
    // SAFETY: these requests take no pointers.
    unsafe { ptrace(how as c_uint, thread, 0, signal.map_or(0, |signal| signal.0 as usize)) }.map(drop)
}

/// Sends a signal to one thread.
pub fn raise(process: ThreadId, thread: ThreadId, signal: Signal) -> nix::Result<()> {
    // SAFETY: the call takes no pointers.
    Errno::result(unsafe { libc::syscall(libc::SYS_tgkill, process.0 as usize, thread.0 as usize, signal.0 as usize) })
        .map(drop)
}

/// A register set, by its ELF note type.
#[derive(Clone, Copy)]
pub enum Regset {
    General = 1,
    FloatingPoint = 2,
    Vfp = 0x400,
    ThreadPointer = 0x401,
    Breakpoints = 0x402,
    Watchpoints = 0x403,
    /// The number of the system call that the thread has entered.
    SystemCall = 0x404,
    Sve = 0x405,
    PointerAuthenticationMasks = 0x406,
}

/// Reads the first `N` bytes of a register set. One that is shorter, as a 32-bit thread's is, is an error.
pub fn read_regset<const N: usize>(thread: ThreadId, set: Regset) -> nix::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: N };
    // SAFETY: the kernel writes at most `iov_len` bytes, and then the length.
    unsafe { ptrace(libc::PTRACE_GETREGSET, thread, set as usize, &raw mut vector as usize) }?;
    if vector.iov_len == N { Ok(bytes) } else { Err(Errno::EINVAL) }
}

pub fn write_regset(thread: ThreadId, set: Regset, bytes: &[u8]) -> nix::Result<()> {
    let mut vector = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    // SAFETY: the kernel only reads the bytes, and writes the length.
    unsafe { ptrace(libc::PTRACE_SETREGSET, thread, set as usize, &raw mut vector as usize) }.map(drop)
}

/// Returns a thread's area of restartable sequences, which is empty if it has none. This needs Linux 5.13.
pub fn rseq_area(thread: ThreadId) -> nix::Result<Range<u64>> {
    const PTRACE_GET_RSEQ_CONFIGURATION: c_uint = 0x420f;
    let mut fields = [0_u64; 3];
    // SAFETY: the request writes no more than the size that it is given.
    unsafe { ptrace(PTRACE_GET_RSEQ_CONFIGURATION, thread, size_of_val(&fields), &raw mut fields as usize) }?;
    let (start, size) = (fields[0], fields[1] as u32);
    Ok(start..start + u64::from(size))
}

/// A word that a 32-bit kernel gives through a request of its own, in place of a register set.
#[derive(Clone, Copy)]
pub enum ArmWord {
    ThreadPointer,
    /// A debug register. Number zero says what there is. Breakpoints count up from 1 and watchpoints down from -1, an
    /// address and then a control.
    Debug(isize),
}

pub fn read_word(thread: ThreadId, which: ArmWord) -> nix::Result<u32> {
    const PTRACE_GET_THREAD_AREA: c_uint = 22;
    const PTRACE_GETHBPREGS: c_uint = 29;
    let (request, address) = match which {
        ArmWord::ThreadPointer => (PTRACE_GET_THREAD_AREA, 0),
        ArmWord::Debug(number) => (PTRACE_GETHBPREGS, number as usize),
    };
    let mut word = 0_usize;
    // SAFETY: both requests write one word.
    unsafe { ptrace(request, thread, address, &raw mut word as usize) }.map(|_| word as u32)
}

/// Writes the debug register that [`ArmWord::Debug`] gives this number.
pub fn write_debug_word(thread: ThreadId, number: isize, word: u32) -> nix::Result<()> {
    const PTRACE_SETHBPREGS: c_uint = 30;
    // SAFETY: the request reads one word.
    unsafe { ptrace(PTRACE_SETHBPREGS, thread, number as usize, &raw const word as usize) }.map(drop)
}

/// A `siginfo_t` of our own word size, whatever the thread's.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct SignalInfo(pub [u8; 128]);

impl SignalInfo {
    /// The offset of the part that depends on the signal.
    const FIELDS: usize = 12_usize.next_multiple_of(size_of::<usize>());

    /// Reads the `siginfo_t` of the thread's present stop.
    pub fn of(thread: ThreadId) -> nix::Result<Self> {
        let mut info = Self([0; 128]);
        // SAFETY: `info` has the size of a `siginfo_t`.
        unsafe { ptrace(libc::PTRACE_GETSIGINFO, thread, 0, &raw mut info as usize) }?;
        Ok(info)
    }

    /// Reads the `siginfo_t` of each signal that waits for this thread in particular, oldest first.
    pub fn queued(thread: ThreadId) -> impl Iterator<Item = Self> {
        (0..).map_while(move |off| {
            let arguments = libc::ptrace_peeksiginfo_args { off, flags: 0, nr: 1 };
            let mut info = Self([0; 128]);
            let (address, data) = (&raw const arguments as usize, &raw mut info as usize);
            // SAFETY: `arguments` asks for one `siginfo_t`, and `info` has room for it.
            (unsafe { ptrace(libc::PTRACE_PEEKSIGINFO, thread, address, data) } == Ok(1)).then_some(info)
        })
    }

    pub fn signal(&self) -> Signal {
        Signal(i32::from_ne_bytes(self.0.as_chunks().0[0]))
    }

    pub fn code(&self) -> i32 {
        i32::from_ne_bytes(self.0.as_chunks().0[2])
    }

    /// Returns `si_pid`, for a signal that was sent.
    pub fn sender(&self) -> u32 {
        self.address() as u32
    }

    /// Returns `si_addr`, for a fault.
    pub fn address(&self) -> u64 {
        usize::from_ne_bytes(self.0[Self::FIELDS..].as_chunks().0[0]) as u64
    }

    /// Returns it as a 32-bit thread would see it.
    pub fn narrowed(mut self) -> Self {
        // An address keeps its low half. Otherwise there are two IDs, and then a status or a value.
        self.0.copy_within(Self::FIELDS..Self::FIELDS + 12, 12);
        self.0[24..].fill(0);
        self
    }
}

/// Forks a child that waits for a byte on `gate` and then executes `program`. If it cannot, its exit status is the
/// errno. With `stdin`, it reads from there and its output goes to our standard error.
pub fn fork_gated(
    program: &CString,
    arguments: &[CString],
    stdin: Option<&File>,
    gate: (&PipeReader, &PipeWriter),
) -> nix::Result<ThreadId> {
    let argv: Vec<_> = arguments.iter().map(|argument| argument.as_ptr()).chain([ptr::null()]).collect();
    let ignored = crate::inherited::ignored_signals();
    // SAFETY: the child makes only system calls, which is all that is safe after a fork with other threads about.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return Ok(ThreadId(child.as_raw() as u32));
    }
    // SAFETY: the pointers are to locals and to strings that outlive the calls, and `argv` ends with a null.
    unsafe {
        if let Some(stdin) = stdin {
            libc::dup2(stdin.as_raw_fd(), libc::STDIN_FILENO);
            libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO);
        }
        // Rust's runtime ignores SIGPIPE, and that would survive the exec.
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        for &signal in ignored {
            libc::signal(signal as libc::c_int, libc::SIG_IGN);
        }
        libc::personality((libc::personality(0xffff_ffff) | libc::ADDR_NO_RANDOMIZE) as libc::c_ulong);
        libc::close(gate.1.as_raw_fd());
        let mut byte = 0u8;
        if libc::read(gate.0.as_raw_fd(), (&raw mut byte).cast(), 1) == 1 {
            libc::execv(program.as_ptr(), argv.as_ptr());
        }
        libc::_exit(Errno::last_raw())
    }
}

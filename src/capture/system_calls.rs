//! The memory that AArch64 Linux's system calls write, and a log of what they really did.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use gdbstub_target::ThreadId;

use crate::image::Address;

/// The calls that do more than fill buffers.
pub mod number {
    pub const EXIT: u64 = 93;
    pub const SET_TID_ADDRESS: u64 = 96;
    pub const RT_SIGRETURN: u64 = 139;
    pub const BRK: u64 = 214;
    pub const MUNMAP: u64 = 215;
    pub const MREMAP: u64 = 216;
    pub const CLONE: u64 = 220;
    pub const EXECVE: u64 = 221;
    pub const MMAP: u64 = 222;
    pub const MPROTECT: u64 = 226;
    pub const MADVISE: u64 = 233;
    pub const EXECVEAT: u64 = 281;
    pub const RSEQ: u64 = 293;
    pub const CLONE3: u64 = 435;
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
        122 | 124 | 128..=131 | 133 | 140 | 141 | 143..=147 | 149 | 151 | 152 | 154..=157 | 164 | 166 => vec![],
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
        199 => vec![one(3, 8)],                // socketpair
        202 | 204 | 205 | 242 => vec![one(1, SOCKET_ADDRESS), one(2, 4)], // accept, getsockname, getpeername, accept4
        207 => vec![filled(1, 2, 1), one(4, SOCKET_ADDRESS), one(5, 4)], // recvfrom
        260 => vec![one(1, 4), one(3, 144)],   // wait4
        261 => vec![one(3, 16)],               // prlimit64
        291 => vec![one(4, 256)],              // statx
        number::CLONE if argument(0)? & CLONE_PARENT_SETTID != 0 => vec![one(2, 4)],
        number::CLONE => vec![],
        _ => return None,
    })
}

const CLONE_PARENT_SETTID: u64 = 0x0010_0000;
const CLONE_CHILD_CLEARTID: u64 = 0x0020_0000;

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

/// A call as it was seen to return.
#[derive(Debug)]
pub struct Return {
    pub number: u64,
    pub arguments: [u64; 6],
    pub result: u64,
    /// For `brk`.
    pub previous_break: Option<u64>,
    /// Memory at each of its [`CallLog::pointers`], and at the start of any pages that it has mapped.
    pub copies: Vec<(Address, Vec<u8>)>,
}

/// What one call really did.
#[derive(Clone, Debug)]
pub struct Call {
    pub number: u64,
    /// No state has this once the result has taken its place.
    pub first_argument: u64,
    pub result: u64,
    /// Its outputs, as they were on return.
    pub buffers: Vec<(Address, Bytes)>,
    /// For `brk`.
    pub previous_break: Option<u64>,
}

/// The newest calls of a process, by thread and by how many calls that thread has made.
#[derive(Default)]
pub struct CallLog {
    pub counts: BTreeMap<ThreadId, u64>,
    calls: BTreeMap<(ThreadId, u64), Call>,
    /// Oldest first, each with its size.
    order: VecDeque<((ThreadId, u64), usize)>,
    size: usize,
    /// The word that the kernel clears when each thread exits.
    exit_words: BTreeMap<ThreadId, Address>,
}

impl CallLog {
    const CAPACITY: usize = 32 << 20;

    /// A bit for each argument of a call that may point to an output.
    pub fn pointers(number: u64) -> u32 {
        // These values reach every arm of the calls that look at an argument.
        let all = [0, 5, 0x5401, CLONE_PARENT_SETTID].into_iter().filter_map(|value| outputs(number, |_| Some(value)));
        all.flatten().fold(0, |mask, output| mask | 1 << output.pointer)
    }

    pub fn entered(&mut self, thread: ThreadId) {
        *self.counts.entry(thread).or_default() += 1;
    }

    pub fn returned(&mut self, thread: ThreadId, Return { number, arguments, result, previous_break, copies }: Return) {
        let ranges = outputs(number, |index| Some(arguments[index])).unwrap_or_default().into_iter().map(|output| {
            let count = match output.count {
                Count::One => 1,
                Count::Argument(index) => arguments[index],
                Count::Result(_) if is_error(result) => 0,
                Count::Result(limit) => result.min(arguments[limit]),
            };
            (arguments[output.pointer], count.saturating_mul(output.unit))
        });
        let pages = match number {
            // A heap that grows keeps what was in the rest of its last page.
            number::BRK => previous_break.map(|start| (start, result.saturating_sub(start))),
            number::MMAP => Some((result, arguments[1])),
            number::MADVISE => Some((arguments[0], arguments[1])),
            _ => None,
        };
        let copied = |(start, length): (u64, u64)| {
            let (address, bytes) = copies.iter().find(|(address, _)| address.0 == start)?;
            Some((*address, Bytes::copy_from_slice(&bytes[..length.min(bytes.len() as u64) as usize])))
        };
        let buffers: Vec<_> = ranges.chain(pages).filter_map(copied).collect();
        match number {
            number::SET_TID_ADDRESS => drop(self.exit_words.insert(thread, Address(arguments[0]))),
            number::CLONE if arguments[0] & CLONE_CHILD_CLEARTID != 0 && !is_error(result) => {
                self.exit_words.insert(ThreadId(result as u32), Address(arguments[4]));
            }
            _ => {}
        }
        let size = 256 + buffers.iter().map(|(_, bytes)| bytes.len()).sum::<usize>();
        let key = (thread, self.counts.get(&thread).copied().unwrap_or(0));
        self.calls.insert(key, Call { number, first_argument: arguments[0], result, buffers, previous_break });
        self.order.push_back((key, size));
        self.size += size;
        while let Some((oldest, size)) = self.order.pop_front_if(|_| self.size > Self::CAPACITY) {
            self.calls.remove(&oldest);
            self.size -= size;
        }
    }

    /// For when their history has been deleted. The numbers go on from where they were.
    pub fn forget_calls(&mut self) {
        (self.calls, self.order, self.size) = Default::default();
    }

    /// Calls are numbered from one.
    pub fn call(&self, thread: ThreadId, ordinal: u64) -> Option<&Call> {
        self.calls.get(&(thread, ordinal))
    }

    pub fn exit_word(&self, thread: ThreadId) -> Option<Address> {
        self.exit_words.get(&thread).copied()
    }
}

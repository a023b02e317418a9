//! The structures and system calls of `linux/perf_event.h` that live capture needs. No crate has them for 32-bit Arm.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

pub use etmdb_capture::perf_event::abi::*;
use nix::errno::Errno;

/// `struct perf_event_attr`, as far as PERF_ATTR_SIZE_VER3.
#[derive(Default)]
#[repr(C)]
pub struct Attr {
    pub type_: u32,
    size: u32,
    pub config: u64,
    pub sample_period: u64,
    pub sample_type: u64,
    pub read_format: u64,
    flags: u64,
    pub wakeup_watermark: u32,
    bp_type: u32,
    pub config1: u64,
    pub config2: u64,
    branch_sample_type: u64,
    sample_regs_user: u64,
    sample_stack_user: u32,
    pub clockid: i32,
}

impl Attr {
    pub fn set(&mut self, flag: Flag, on: bool) {
        if on {
            self.flags |= flag.bit();
        } else {
            self.flags &= !flag.bit();
        }
    }

    /// Calls `perf_event_open`, in which -1 stands for any thread or any CPU.
    pub fn open(mut self, thread: i32, cpu: i32) -> nix::Result<File> {
        const PERF_FLAG_FD_CLOEXEC: usize = 8;
        self.size = size_of::<Self>() as u32;
        let (thread, cpu, no_group) = (thread as isize, cpu as isize, -1_isize);
        // SAFETY: the attribute is initialised, and as long as it says.
        let result = unsafe {
            libc::syscall(libc::SYS_perf_event_open, &raw mut self, thread, cpu, no_group, PERF_FLAG_FD_CLOEXEC)
        };
        // SAFETY: the descriptor is new, so nothing else owns it.
        Errno::result(result).map(|descriptor| unsafe { File::from_raw_fd(descriptor as i32) })
    }
}

/// `struct perf_event_mmap_page`: the first page of an event's mapping.
#[repr(C)]
pub struct MmapPage {
    for_counters: [u8; 1024],
    pub data_head: u64,
    pub data_tail: u64,
    data_offset: u64,
    data_size: u64,
    pub aux_head: u64,
    pub aux_tail: u64,
    pub aux_offset: u64,
    pub aux_size: u64,
}

/// The `PERF_EVENT_IOC_*` requests, with their arguments.
pub enum IoctlRequest<'a> {
    Enable,
    Disable,
    SetOutput(&'a File),
    SetFilter(&'a CStr),
}

pub fn ioctl(event: &File, request: IoctlRequest<'_>) -> nix::Result<()> {
    let (number, argument) = match request {
        IoctlRequest::Enable => (libc::_IO(b'$'.into(), 0), 0),
        IoctlRequest::Disable => (libc::_IO(b'$'.into(), 1), 0),
        IoctlRequest::SetOutput(other) => (libc::_IO(b'$'.into(), 5), other.as_raw_fd() as usize),
        IoctlRequest::SetFilter(text) => (libc::_IOW::<*const libc::c_char>(b'$'.into(), 6), text.as_ptr() as usize),
    };
    // SAFETY: each request has the argument that it takes, and writes to no memory.
    Errno::result(unsafe { libc::ioctl(event.as_raw_fd(), number, argument) }).map(drop)
}

/// Returns the count that follows `earlier`, from a kernel that may keep only as many bits of it as a pointer has.
pub fn widen(earlier: u64, count: u64) -> u64 {
    earlier + (count as usize).wrapping_sub(earlier as usize) as u64
}

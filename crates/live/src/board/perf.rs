//! The part of `linux/perf_event.h` that live capture needs. No crate has it for 32-bit Arm.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

use nix::errno::Errno;

pub const PERF_TYPE_SOFTWARE: u32 = 1;
pub const PERF_COUNT_SW_DUMMY: u64 = 9;

pub const PERF_RECORD_LOST: u32 = 2;
pub const PERF_RECORD_COMM: u32 = 3;
pub const PERF_RECORD_EXIT: u32 = 4;
pub const PERF_RECORD_FORK: u32 = 7;
pub const PERF_RECORD_MMAP2: u32 = 10;
pub const PERF_RECORD_AUX: u32 = 11;
pub const PERF_RECORD_ITRACE_START: u32 = 12;
pub const PERF_RECORD_SWITCH: u32 = 14;
pub const PERF_RECORD_SWITCH_CPU_WIDE: u32 = 15;
pub const PERF_RECORD_AUX_OUTPUT_HW_ID: u32 = 21;
pub const PERF_RECORD_MISC_COMM_EXEC: u32 = 1 << 13;
pub const PERF_RECORD_MISC_SWITCH_OUT: u32 = 1 << 13;

pub const PERF_AUX_FLAG_TRUNCATED: u32 = 1;
pub const PERF_AUX_FLAG_OVERWRITE: u32 = 2;
pub const PERF_AUX_FLAG_PARTIAL: u32 = 4;
pub const PERF_AUX_FLAG_COLLISION: u32 = 8;
pub const PERF_AUX_FLAG_PMU_FORMAT_TYPE_MASK: u32 = 0xff00;
pub const PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW: u32 = 0x100;

pub const PERF_SAMPLE_TID: u64 = 1 << 1;
pub const PERF_SAMPLE_TIME: u64 = 1 << 2;
pub const PERF_SAMPLE_CPU: u64 = 1 << 7;

pub const PERF_FORMAT_TOTAL_TIME_ENABLED: u64 = 1;

/// The bit fields of [`Attr`], by their numbers.
#[derive(Clone, Copy)]
pub enum Flag {
    Disabled = 0,
    Pinned = 2,
    ExcludeKernel = 5,
    ExcludeHv = 6,
    Mmap = 8,
    Comm = 9,
    Task = 13,
    Watermark = 14,
    SampleIdAll = 18,
    ExcludeGuest = 20,
    Mmap2 = 23,
    UseClockid = 25,
    ContextSwitch = 26,
}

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
        self.flags = self.flags & !(1 << flag as u32) | u64::from(on) << flag as u32;
    }

    /// `perf_event_open`, in which -1 stands for any thread or any CPU.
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

/// `struct perf_event_mmap_page`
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

/// `PERF_EVENT_IOC_*`
pub enum Request<'a> {
    Enable,
    Disable,
    SetOutput(&'a File),
    SetFilter(&'a CStr),
}

pub fn ioctl(event: &File, request: Request<'_>) -> nix::Result<()> {
    let (number, argument) = match request {
        Request::Enable => (libc::_IO(b'$'.into(), 0), 0),
        Request::Disable => (libc::_IO(b'$'.into(), 1), 0),
        Request::SetOutput(other) => (libc::_IO(b'$'.into(), 5), other.as_raw_fd() as usize),
        Request::SetFilter(text) => (libc::_IOW::<*const libc::c_char>(b'$'.into(), 6), text.as_ptr() as usize),
    };
    // SAFETY: each request has the argument that it takes, and writes to no memory.
    Errno::result(unsafe { libc::ioctl(event.as_raw_fd(), number, argument) }).map(drop)
}

/// The count that follows `earlier`, from a kernel that may keep only as many bits of it as a pointer has.
pub fn widen(earlier: u64, count: u64) -> u64 {
    earlier + (count as usize).wrapping_sub(earlier as usize) as u64
}

//! Opens perf events, and turns them on and off.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};

use etmdb_core::ThreadId;
use nix::errno::Errno;

use super::failure::OpenFailure;
use crate::board::perf::{self, Attr, Flag, IoctlRequest};
use crate::board::trace::guests;

/// The size of a ring of records. It holds those of about 800 time slices.
pub const RECORDS_SIZE: u64 = 128 << 10;

/// `perf_event_attr`'s `config`, `config1` and `config2`.
pub type ConfigWords = [u64; 3];

/// A perf event. It is opened disabled, unless its constructor says otherwise.
pub struct PerfEvent {
    pub(super) file: File,
}

/// What an event traces, wherever it is opened.
#[derive(Clone, Copy)]
pub struct EventConfig {
    pub type_number: u32,
    pub words: ConfigWords,
    /// Whether the kernel and the hypervisor are traced too.
    pub kernel: bool,
}

impl EventConfig {
    /// The software event that only writes records.
    const NOTHING: Self =
        Self { type_number: perf::PERF_TYPE_SOFTWARE, words: [perf::PERF_COUNT_SW_DUMMY, 0, 0], kernel: false };

    fn attr(self, reports_mappings: bool) -> Attr {
        let mut attr = Attr::default();
        attr.type_ = self.type_number;
        [attr.config, attr.config1, attr.config2] = self.words;
        attr.sample_period = 1;
        attr.sample_type = perf::PERF_SAMPLE_TID | perf::PERF_SAMPLE_TIME | perf::PERF_SAMPLE_CPU;
        attr.set(Flag::UseClockid, true);
        attr.clockid = libc::CLOCK_MONOTONIC;
        attr.set(Flag::SampleIdAll, true);
        attr.set(Flag::Disabled, true);
        attr.set(Flag::ExcludeKernel, !self.kernel);
        attr.set(Flag::ExcludeHv, !self.kernel);
        // A virtual CPU is a thread of the process, but its code is not the process's. Few drivers obey this.
        attr.set(Flag::ExcludeGuest, true);
        for flag in [Flag::Comm, Flag::Mmap, Flag::Mmap2] {
            attr.set(flag, reports_mappings);
        }
        // Waking at every record would preempt the thread, and so make more records.
        attr.set(Flag::Watermark, true);
        attr.wakeup_watermark = RECORDS_SIZE as u32 / 4;
        attr
    }
}

impl PerfEvent {
    /// Opens an event that traces a thread, on one CPU or on any. Thread 0 is the caller.
    pub fn open(config: EventConfig, thread: ThreadId, cpu: Option<u32>) -> Result<Self, OpenFailure> {
        let mut attr = config.attr(true);
        attr.set(Flag::ContextSwitch, cpu.is_some());
        // A virtual CPU is mapped as data.
        attr.set(Flag::MmapData, guests::has_kvm());
        Self::new(attr, thread.0 as i32, cpu)
    }

    /// Opens an event that traces all that a CPU runs.
    pub fn on_cpu(config: EventConfig, cpu: u32) -> Result<Self, OpenFailure> {
        let mut attr = config.attr(false);
        // Otherwise perf would stop and start it around each thread that has a hardware breakpoint.
        attr.set(Flag::Pinned, true);
        Self::new(attr, -1, Some(cpu))
    }

    /// Opens an event that traces nothing, but reports each switch, fork and mapping on a CPU.
    pub fn sideband(cpu: u32) -> Result<Self, OpenFailure> {
        let mut attr = EventConfig::NOTHING.attr(true);
        attr.set(Flag::ContextSwitch, true);
        attr.set(Flag::Task, true);
        attr.read_format = perf::PERF_FORMAT_TOTAL_TIME_ENABLED;
        Self::new(attr, -1, Some(cpu))
    }

    /// Opens an event that traces nothing, but reports each mapping on a CPU, of data too. It is enabled at once.
    pub fn mappings(cpu: u32) -> Result<Self, OpenFailure> {
        let mut attr = EventConfig::NOTHING.attr(true);
        attr.set(Flag::MmapData, true);
        attr.set(Flag::Disabled, false);
        Self::new(attr, -1, Some(cpu))
    }

    /// Returns whether an enabled event from [`Self::sideband`] is still enabled. A CPU that goes offline drops its
    /// events for good.
    pub fn is_alive(&self) -> bool {
        let time_enabled = || {
            let mut count_and_time = [0; 16];
            (&self.file).read_exact(&mut count_and_time).ok().map(|()| count_and_time)
        };
        time_enabled() != time_enabled()
    }

    fn new(attr: Attr, thread: i32, cpu: Option<u32>) -> Result<Self, OpenFailure> {
        Ok(Self { file: attr.open(thread, cpu.map_or(-1, |cpu| cpu as i32)).map_err(OpenFailure::Open)? })
    }

    /// Sets an address filter, in perf's syntax.
    pub fn set_filter(&self, text: &str) -> Result<(), OpenFailure> {
        let text = CString::new(text).map_err(|_| OpenFailure::Filter(Errno::EINVAL))?;
        perf::ioctl(&self.file, IoctlRequest::SetFilter(&text)).map_err(OpenFailure::Filter)
    }

    /// Makes the event write to the ring of another event on the same CPU.
    pub fn write_to(&self, owner: &PerfEvent) -> Result<(), OpenFailure> {
        perf::ioctl(&self.file, IoctlRequest::SetOutput(&owner.file)).map_err(OpenFailure::Open)
    }

    pub fn enable(&self) -> io::Result<()> {
        Ok(perf::ioctl(&self.file, IoctlRequest::Enable)?)
    }

    /// Turns the event off. When this returns, the sink has delivered all that it held.
    pub fn disable(&self) -> io::Result<()> {
        Ok(perf::ioctl(&self.file, IoctlRequest::Disable)?)
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

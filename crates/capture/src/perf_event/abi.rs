//! The numbers of `linux/perf_event.h` and of the perf.data format, under the kernel's and perf's names.

#![allow(missing_docs, reason = "the kernel and perf document these names")]

/// The first bytes of a little-endian perf.data.
pub const PERF_MAGIC: &[u8; 8] = b"PERFILE2";

pub const PERF_TYPE_SOFTWARE: u32 = 1;
pub const PERF_COUNT_SW_DUMMY: u64 = 9;
pub const PERF_FORMAT_TOTAL_TIME_ENABLED: u64 = 1;

// The kinds of record. Those from 64 up are perf's own, and have no `sample_id`.
pub const PERF_RECORD_MMAP: u32 = 1;
pub const PERF_RECORD_LOST: u32 = 2;
pub const PERF_RECORD_COMM: u32 = 3;
pub const PERF_RECORD_EXIT: u32 = 4;
pub const PERF_RECORD_FORK: u32 = 7;
pub const PERF_RECORD_SAMPLE: u32 = 9;
pub const PERF_RECORD_MMAP2: u32 = 10;
pub const PERF_RECORD_AUX: u32 = 11;
pub const PERF_RECORD_ITRACE_START: u32 = 12;
pub const PERF_RECORD_SWITCH: u32 = 14;
pub const PERF_RECORD_SWITCH_CPU_WIDE: u32 = 15;
pub const PERF_RECORD_TEXT_POKE: u32 = 20;
pub const PERF_RECORD_AUX_OUTPUT_HW_ID: u32 = 21;
pub const PERF_RECORD_HEADER_ATTR: u32 = 64;
pub const PERF_RECORD_HEADER_TRACING_DATA: u32 = 66;
pub const PERF_RECORD_HEADER_BUILD_ID: u32 = 67;
pub const PERF_RECORD_ID_INDEX: u32 = 69;
pub const PERF_RECORD_AUXTRACE_INFO: u32 = 70;
pub const PERF_RECORD_AUXTRACE: u32 = 71;
pub const PERF_RECORD_HEADER_FEATURE: u32 = 80;
pub const PERF_RECORD_COMPRESSED: u32 = 81;
pub const PERF_RECORD_COMPRESSED2: u32 = 83;
/// The first of simpleperf's own kinds, in which `misc` holds the high half of the size.
pub const SIMPLE_PERF_RECORD_TYPE_START: u32 = 32768;

// The bits of a record's `misc`. A bit's meaning depends on the kind of record.
pub const PERF_RECORD_MISC_CPUMODE_MASK: u16 = 7;
pub const PERF_RECORD_MISC_KERNEL: u16 = 1;
pub const PERF_RECORD_MISC_USER: u16 = 2;
pub const PERF_RECORD_MISC_MMAP_DATA: u16 = 0x2000;
pub const PERF_RECORD_MISC_COMM_EXEC: u16 = 0x2000;
pub const PERF_RECORD_MISC_FORK_EXEC: u16 = 0x2000;
pub const PERF_RECORD_MISC_SWITCH_OUT: u16 = 0x2000;
pub const PERF_RECORD_MISC_MMAP_BUILD_ID: u16 = 0x4000;
pub const PERF_RECORD_MISC_BUILD_ID_SIZE: u16 = 0x8000;

pub const PERF_SAMPLE_IP: u64 = 1;
pub const PERF_SAMPLE_TID: u64 = 1 << 1;
pub const PERF_SAMPLE_TIME: u64 = 1 << 2;
pub const PERF_SAMPLE_ID: u64 = 1 << 6;
pub const PERF_SAMPLE_CPU: u64 = 1 << 7;
pub const PERF_SAMPLE_STREAM_ID: u64 = 1 << 9;
pub const PERF_SAMPLE_IDENTIFIER: u64 = 1 << 16;

// The flags of an AUX record. The field has 64 bits, of which the high half is unused.
pub const PERF_AUX_FLAG_TRUNCATED: u32 = 0x1;
pub const PERF_AUX_FLAG_OVERWRITE: u32 = 0x2;
pub const PERF_AUX_FLAG_PARTIAL: u32 = 0x4;
pub const PERF_AUX_FLAG_COLLISION: u32 = 0x8;
pub const PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW: u32 = 0x100;
pub const PERF_AUX_FLAG_PMU_FORMAT_TYPE_MASK: u32 = 0xff00;

// The feature sections of a perf.data.
pub const HEADER_BUILD_ID: u64 = 2;
pub const HEADER_AUXTRACE: u64 = 18;
pub const SIMPLEPERF_FEAT_META_INFO: u64 = 129;
pub const SIMPLEPERF_FEAT_INIT_MAP: u64 = 134;
pub const HEADER_CMDLINE: u64 = 11;

// The kind of an AUXTRACE_INFO record, and the kinds of tracer in it.
pub const PERF_AUXTRACE_CS_ETM: u32 = 3;
pub const CS_ETMV3_MAGIC: u64 = 0x3030_3030_3030_3030;
pub const CS_ETMV4_MAGIC: u64 = 0x4040_4040_4040_4040;
pub const CS_ETE_MAGIC: u64 = 0x5050_5050_5050_5050;

/// The bit fields of `perf_event_attr`, by their numbers.
#[derive(Clone, Copy)]
pub enum Flag {
    Disabled = 0,
    Pinned = 2,
    ExcludeKernel = 5,
    ExcludeHv = 6,
    Mmap = 8,
    Comm = 9,
    EnableOnExec = 12,
    Task = 13,
    Watermark = 14,
    MmapData = 17,
    SampleIdAll = 18,
    ExcludeGuest = 20,
    Mmap2 = 23,
    UseClockid = 25,
    ContextSwitch = 26,
}

impl Flag {
    /// Returns the flag as a mask.
    pub const fn bit(self) -> u64 {
        1 << self as u32
    }
}

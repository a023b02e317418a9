//! The numbers of the perf.data format, under the kernel's and perf's names.

pub const MAGIC: &[u8; 8] = b"PERFILE2";

/// `PERF_RECORD_*`. Those from 64 up are perf's own, and have no `sample_id`.
pub mod record {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const AUX: u32 = 11;
    pub const ITRACE_START: u32 = 12;
    pub const SWITCH: u32 = 14;
    pub const SWITCH_CPU_WIDE: u32 = 15;
    pub const TEXT_POKE: u32 = 20;
    pub const AUX_OUTPUT_HW_ID: u32 = 21;
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const ID_INDEX: u32 = 69;
    pub const AUXTRACE_INFO: u32 = 70;
    pub const AUXTRACE: u32 = 71;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
    /// From here up, `misc` holds the high half of the size.
    pub const SIMPLEPERF_FIRST: u32 = 32768;
}

/// `PERF_RECORD_MISC_*`. A bit's meaning depends on the record.
pub mod misc {
    pub const CPUMODE: u16 = 7;
    pub const KERNEL: u16 = 1;
    pub const USER: u16 = 2;
    pub const MMAP_DATA: u16 = 0x2000;
    pub const COMM_EXEC: u16 = 0x2000;
    pub const FORK_EXEC: u16 = 0x2000;
    pub const SWITCH_OUT: u16 = 0x2000;
    pub const MMAP_BUILD_ID: u16 = 0x4000;
    pub const BUILD_ID_SIZE: u16 = 0x8000;
}

/// `PERF_SAMPLE_*`
pub mod sample {
    pub const IP: u64 = 1;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const IDENTIFIER: u64 = 1 << 16;
}

/// The bit fields of `perf_event_attr`.
pub mod attr {
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const ENABLE_ON_EXEC: u64 = 1 << 12;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const CONTEXT_SWITCH: u64 = 1 << 26;
}

/// `PERF_AUX_FLAG_*`
pub mod aux {
    pub const TRUNCATED: u64 = 0x1;
    pub const OVERWRITE: u64 = 0x2;
    pub const PARTIAL: u64 = 0x4;
    pub const COLLISION: u64 = 0x8;
    pub const RAW: u64 = 0x100;
}

/// `HEADER_*`
pub mod feature {
    pub const BUILD_ID: u64 = 2;
    pub const AUXTRACE: u64 = 18;
    pub const SIMPLEPERF_META_INFO: u64 = 129;
}

/// In AUXTRACE_INFO.
pub mod cs_etm {
    pub const TYPE: u32 = 3;
    pub const ETM3: u64 = 0x3030_3030_3030_3030;
    pub const ETM4: u64 = 0x4040_4040_4040_4040;
    pub const ETE: u64 = 0x5050_5050_5050_5050;
}

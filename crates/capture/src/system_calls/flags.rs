//! The traced machine's flags, which need not be those of the host's C library.

#![allow(missing_docs, reason = "each has its name in Linux")]

pub const O_ACCMODE: u64 = 3;
pub const PROT_WRITE: u64 = 2;
pub const PROT_EXEC: u64 = 4;
pub const MAP_SHARED: u64 = 0x01;
pub const MAP_DROPPABLE: u64 = 0x08;
pub const MAP_TYPE: u64 = 0x0f;
pub const MAP_ANONYMOUS: u64 = 0x20;
pub const MREMAP_DONTUNMAP: u64 = 4;
pub const RSEQ_FLAG_UNREGISTER: u64 = 1;
pub const MADV_FREE: u64 = 8;
pub const MADV_DONTDUMP: u64 = 16;
pub const PR_SVE_SET_VL: u64 = 50;
pub const CLONE_VM: u64 = 0x100;
pub const CLONE_PIDFD: u64 = 0x1000;
pub const CLONE_VFORK: u64 = 0x4000;
pub const CLONE_THREAD: u64 = 0x1_0000;
pub const CLONE_SETTLS: u64 = 0x8_0000;
pub const CLONE_PARENT_SETTID: u64 = 0x10_0000;
pub const CLONE_CHILD_CLEARTID: u64 = 0x20_0000;
pub const CLONE_CHILD_SETTID: u64 = 0x100_0000;

/// Whether `madvise` with this advice leaves memory as it is.
pub fn keeps_contents(advice: u64) -> bool {
    const MADV_NORMAL: u64 = 0;
    const MADV_WILLNEED: u64 = 3;
    const MADV_DONTFORK: u64 = 10;
    const MADV_POPULATE_WRITE: u64 = 23;
    const MADV_COLLAPSE: u64 = 25;
    matches!(advice, MADV_NORMAL..=MADV_WILLNEED | MADV_DONTFORK..=MADV_POPULATE_WRITE | MADV_COLLAPSE)
}

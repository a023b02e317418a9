//! Reads the whole seconds and the ticks that the vDSO gives a process of this machine, without touching that process.
//!
//! The vDSO reads them from a page of the kernel's, which ptrace cannot read. But every process has the same page.

use std::collections::BTreeSet;
use std::fs;
use std::sync::LazyLock;
use std::sync::atomic::{Ordering, fence};

use nix::time::{ClockId, clock_gettime};

/// The clocks are within this many bytes of the start of that page. Their places depend on the kernel.
const CLOCK_BYTES: usize = 1024;

/// The offset in the page and the value of each word that [`Clocks`](etmdb_capture::Clocks) has.
pub type ClockWords = Vec<(u64, u64)>;

/// The address of our own page, and the offsets of those words.
static WORDS: LazyLock<(u64, Vec<u64>)> = LazyLock::new(|| {
    let Some(page) = page_of("self") else { return (0, Vec::new()) };
    let clocks = [
        ClockId::CLOCK_REALTIME,
        ClockId::CLOCK_MONOTONIC,
        ClockId::CLOCK_MONOTONIC_RAW,
        ClockId::CLOCK_BOOTTIME,
        ClockId::CLOCK_TAI,
    ];
    let now = Vec::from_iter(clocks.into_iter().flat_map(clock_gettime).map(|time| time.tv_sec() as u64));
    let counts_seconds = |offset: &u64| now.iter().any(|seconds| seconds.abs_diff(read_word(page + offset)) <= 1);
    // The other clocks keep their nanoseconds shifted, and add the counter to them.
    let is_tick = |offset: &u64| read_word(page + offset) < 1_000_000_000;
    let with_tick = |offset: u64| [offset].into_iter().chain(Some(offset + 8).filter(is_tick));
    let offsets = (0..CLOCK_BYTES as u64).step_by(8).filter(counts_seconds).flat_map(with_tick);
    (page, Vec::from_iter(BTreeSet::from_iter(offsets)))
});

/// Returns the words as they are now, or none if the kernel is changing them.
pub fn read_clocks() -> ClockWords {
    let (page, offsets) = &*WORDS;
    if offsets.is_empty() {
        return Vec::new();
    }
    // The page starts with a count of changes, which is odd during one.
    let count = read_word(*page);
    fence(Ordering::Acquire);
    let words = offsets.iter().map(|&offset| (offset, read_word(page + offset))).collect();
    fence(Ordering::Acquire);
    if count.is_multiple_of(2) && read_word(*page) == count { words } else { Vec::new() }
}

/// Returns where a process has the page, unless its clocks are those of another namespace.
pub fn clock_page(pid: u32) -> Option<u64> {
    let [own, theirs] = ["self", &pid.to_string()].map(|name| fs::read_link(format!("/proc/{name}/ns/time")).ok());
    page_of(&pid.to_string()).filter(|_| own == theirs)
}

fn page_of(process: &str) -> Option<u64> {
    let maps = fs::read(format!("/proc/{process}/maps")).ok()?;
    let line = maps.split(|&byte| byte == b'\n').find(|line| line.ends_with(b" [vvar]") && !line.contains(&b'/'))?;
    Some(crate::maps::Region::parse(line)?.range.start.0)
}

#[allow(unsafe_code)]
fn read_word(address: u64) -> u64 {
    // SAFETY: the address is an aligned one in the first page of `[vvar]`, which can be read for as long as we run.
    unsafe { std::ptr::with_exposed_provenance::<u64>(address as usize).read_volatile() }
}

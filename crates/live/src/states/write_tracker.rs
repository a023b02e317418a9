//! Has the kernel note which pages a process writes, so that a snapshot need not read the others.
//!
//! A userfaultfd write-protects the pages. In its asynchronous mode the kernel lifts that at the first write, whoever
//! makes it, and the process sees nothing. `PAGEMAP_SCAN` lists the pages and protects them again. Both need Linux 6.7.
//!
//! A page counts as unchanged only if it is still there and still protected:
//!
//! | What happens | Why it is not missed |
//! |---|---|
//! | A write by the program, the kernel or a debugger, also after `fork` or to a huge page | It lifts the protection |
//! | `munmap`, `MADV_DONTNEED`, or the reclaim of `MADV_FREE` | The page is gone, and a new one is not protected |
//! | `mmap` over it, or `mremap` to it | The mapping that is there now is not registered |
//! | `mprotect`, swapping, or merging by KSM | They keep both the bytes and the protection |
//! | Anything in a mapping of a file | Those are not tracked, since a page that is discarded there stays protected |
//! | Direct I/O to a page that was pinned before the scan | The caller must [leave it out](Baseline::leave_out) |

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use linux_raw_sys::general::{
    PAGE_IS_WRITTEN, PM_SCAN_CHECK_WPASYNC, PM_SCAN_WP_MATCHING, UFFD_API, UFFD_FEATURE_WP_ASYNC,
    UFFD_FEATURE_WP_UNPOPULATED, UFFDIO_REGISTER_MODE_WP, uffdio_api, uffdio_range, uffdio_register,
    uffdio_writeprotect,
};
use nix::errno::Errno;
use rangemap::RangeSet;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::maps::{Backing, Pagemap, Region, page_size};

/// A mapping with less than this to read is left alone. To read it is cheap, and one that is registered no longer
/// merges with new neighbours.
const WORTH_TRACKING: u64 = 2 << 20;

/// The kernel's record of the pages that one process writes.
///
/// A mapping can belong to only one userfaultfd, so this does not suit a program that uses one itself.
pub struct WriteTracker {
    userfaultfd: OwnedFd,
    /// The number of its latest scan. No two scans have the same, even in different processes.
    scan: Option<u64>,
}

/// The pages that one scan has protected.
pub(super) struct Baseline {
    scan: u64,
    pages: RangeSet<u64>,
}

impl Baseline {
    /// Makes a range count as written at the next scan.
    pub fn leave_out(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            let page = page_size();
            let end = range.end.checked_next_multiple_of(page).unwrap_or(u64::MAX);
            self.pages.remove(range.start / page * page..end);
        }
    }
}

impl WriteTracker {
    /// Takes over a new userfaultfd that a process has made, and may then close. Only its own can protect its memory.
    ///
    /// Returns `None` if the kernel is too old, or forbids this.
    pub fn adopt(pid: u32, descriptor: RawFd) -> Option<Self> {
        let process = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
        let userfaultfd = pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty()).ok()?;
        let features = (UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED).into();
        let tracker = Self { userfaultfd, scan: None };
        tracker.request(Request::Api(uffdio_api { api: UFFD_API.into(), features, ioctls: 0 })).ok()?;
        Some(tracker)
    }

    /// Protects the `wanted` pages, which the caller must read afterwards. Returns those that it need not, since they
    /// have not changed since the `last` scan.
    pub(super) fn scan(
        &mut self,
        pagemap: &Pagemap,
        regions: &[Region],
        wanted: &RangeSet<u64>,
        last: Option<Baseline>,
    ) -> (RangeSet<u64>, Baseline) {
        static SCANS: AtomicU64 = AtomicU64::new(0);
        // Each scan takes the writes for itself, so one in between has hidden some from this caller.
        let known = last.filter(|last| Some(last.scan) == self.scan).map(|last| last.pages).unwrap_or_default();
        let scan = *self.scan.insert(SCANS.fetch_add(1, Ordering::Relaxed));
        let (mut unchanged, mut pages) = (RangeSet::new(), RangeSet::new());
        let private = regions.iter().filter(|region| region.backing == Backing::Anonymous && !region.shared);
        let mappings = Vec::from_iter(private.map(|region| region.range.start.0..region.range.end.0));
        for adjoining in mappings.chunk_by(|lower, upper| lower.end == upper.start) {
            for mapping in adjoining {
                let parts = Vec::from_iter(within(wanted, mapping));
                if parts.iter().map(|part| part.end - part.start).sum::<u64>() < WORTH_TRACKING {
                    continue;
                }
                if is_unregistered(pagemap, mapping) {
                    // `mprotect` may have split one mapping into these. They can merge again only if all are
                    // registered, and `mremap` fails across a split.
                    for piece in adjoining.iter().filter(|piece| is_unregistered(pagemap, piece)) {
                        self.register(piece).ok();
                    }
                }
                let Ok(unwritten) = protect(pagemap, &parts) else { continue };
                unchanged.extend(unwritten.iter().flat_map(|run| within(&known, run)));
                pages.extend(parts);
            }
        }
        (unchanged, Baseline { scan, pages })
    }

    /// Registers a whole mapping, with all of its pages counted as written.
    fn register(&self, mapping: &Range<u64>) -> nix::Result<()> {
        let range = uffdio_range { start: mapping.start, len: mapping.end - mapping.start };
        self.request(Request::Register(uffdio_register { range, mode: UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 }))?;
        // Older kernels let `mremap` carry a page's protection along, where writes no longer lift it.
        self.request(Request::Unprotect(uffdio_writeprotect { range, mode: 0 }))
    }

    #[allow(unsafe_code)]
    fn request(&self, mut request: Request) -> nix::Result<()> {
        use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
        let (number, argument): (u32, *mut libc::c_void) = match &mut request {
            Request::Api(argument) => (UFFDIO_API, (&raw mut *argument).cast()),
            Request::Register(argument) => (UFFDIO_REGISTER, (&raw mut *argument).cast()),
            Request::Unprotect(argument) => (UFFDIO_WRITEPROTECT, (&raw mut *argument).cast()),
        };
        // SAFETY: each number has the structure that the kernel expects, whose addresses are the other process's.
        Errno::result(unsafe { libc::ioctl(self.userfaultfd.as_raw_fd(), number as _, argument) }).map(drop)
    }
}

/// An `ioctl` of a userfaultfd.
enum Request {
    Api(uffdio_api),
    Register(uffdio_register),
    Unprotect(uffdio_writeprotect),
}

fn is_unregistered(pagemap: &Pagemap, mapping: &Range<u64>) -> bool {
    pagemap.scan(mapping.start..mapping.start + page_size(), PM_SCAN_CHECK_WPASYNC, 0) == Err(Errno::EPERM)
}

/// Protects the pages in some parts of a registered mapping. Returns the runs that were protected already.
fn protect(pagemap: &Pagemap, parts: &[Range<u64>]) -> nix::Result<Vec<Range<u64>>> {
    let mut unwritten = Vec::new();
    for part in parts {
        let runs = pagemap.scan(part.clone(), PM_SCAN_WP_MATCHING | PM_SCAN_CHECK_WPASYNC, PAGE_IS_WRITTEN)?;
        unwritten.extend(runs.into_iter().filter(|(_, categories)| *categories == 0).map(|(run, _)| run));
    }
    Ok(unwritten)
}

/// Returns the parts of `range` that are in `set`.
fn within<'a>(set: &'a RangeSet<u64>, range: &'a Range<u64>) -> impl Iterator<Item = Range<u64>> + 'a {
    set.overlapping(range).map(|part| part.start.max(range.start)..part.end.min(range.end))
}

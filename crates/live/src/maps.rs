//! The kernel's account of a process's memory: `/proc/PID/maps` and `/proc/PID/pagemap`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use etmdb_core::Address;
use linux_raw_sys::general::{PAGE_IS_PRESENT, PAGE_IS_SWAPPED, page_region, pm_scan_arg};
use nix::errno::Errno;
use nix::unistd::{SysconfVar, sysconf};
use rustix::ioctl::{Opcode, opcode};

/// What a mapping shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backing {
    Anonymous,
    Vdso,
    File { path: PathBuf, inode: u64, offset: u64 },
}

impl Backing {
    /// Works it out from the fields that a line of `maps` and a PERF_RECORD_MMAP2 have in common.
    pub fn new(name: &[u8], inode: u64, offset: u64) -> Self {
        match (name, inode) {
            (b"[vdso]", _) => Self::Vdso,
            (_, 0) => Self::Anonymous,
            _ => {
                let path = OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)).into();
                Self::File { path, inode, offset }
            }
        }
    }
}

/// One mapping.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub range: Range<Address>,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub backing: Backing,
}

impl Region {
    /// Returns the mappings of a process, in address order, or none once it has exited. Any live thread names it.
    pub fn all(pid: u32) -> impl Iterator<Item = Self> {
        let text = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        Vec::from_iter(text.split(|&byte| byte == b'\n').filter_map(Self::parse)).into_iter()
    }

    pub fn all_executable(pid: u32) -> Vec<Self> {
        Self::all(pid).filter(|region| region.executable).collect()
    }

    /// Parses a line of `maps`.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let (range, permissions, offset, _device, inode) = (text()?, text()?, text()?, text()?, text()?);
        let name = fields.next().unwrap_or_default().trim_ascii_start();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) = range.split_once('-')?;
        Some(Self {
            range: Address(hex(start)?)..Address(hex(end)?),
            writable: permissions.contains('w'),
            executable: permissions.contains('x'),
            shared: permissions.contains('s'),
            backing: Backing::new(name, inode.parse().ok()?, hex(offset)?),
        })
    }
}

pub fn page_size() -> u64 {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as u64)
}

/// Returns the pieces that page boundaries cut `range` into.
pub fn pages(range: Range<Address>) -> impl Iterator<Item = Range<Address>> {
    let size = page_size();
    (range.start.0 / size..range.end.0.div_ceil(size))
        .map(move |page| Address(page * size).max(range.start)..(Address(page * size) + size).min(range.end))
}

/// Which pages to pick from a [`Pagemap`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    /// The pages that the process has touched.
    Populated,
    /// The pages that a write has parted from their file.
    Private,
}

/// A process's `pagemap` file, if it can be opened.
pub struct Pagemap(Option<File>);

impl Pagemap {
    const PRESENT: u64 = 1 << 63;
    const SWAPPED: u64 = 1 << 62;
    const FILE_OR_SHARED: u64 = 1 << 61;

    pub fn open(pid: u32) -> Self {
        Self(File::open(format!("/proc/{pid}/pagemap")).ok())
    }

    /// Returns the runs of pages that are of one kind. The gaps between them that are shorter than `gap` are included.
    pub fn runs(&self, range: Range<Address>, which: Pages, gap: u64) -> Vec<Range<Address>> {
        /// How much memory the page map is read for at once.
        const WINDOW: u64 = 1 << 30;
        let mut runs: Vec<Range<Address>> = Vec::new();
        let mut add = |pages: Range<Address>| match runs.last_mut() {
            Some(run) if pages.start - run.end < gap => run.end = pages.end,
            _ => runs.push(pages),
        };
        if which == Pages::Populated
            && let Ok(found) = self.scan(range.start.0..range.end.0, 0, 0)
        {
            for (run, _) in found {
                add(Address(run.start)..Address(run.end).min(range.end));
            }
            return runs;
        }
        for start in (range.start.0..range.end.0).step_by(WINDOW as usize).map(Address) {
            for page in self.select(start..range.end.min(start + WINDOW), which) {
                add(page);
            }
        }
        runs
    }

    /// Returns the runs of populated pages, each with those of the `categories` that it is in. It needs Linux 6.7, and
    /// the `flags` are those of its `PAGEMAP_SCAN`.
    #[allow(unsafe_code)]
    pub fn scan(&self, mut range: Range<u64>, flags: u32, categories: u32) -> nix::Result<Vec<(Range<u64>, u64)>> {
        const PAGEMAP_SCAN: Opcode = opcode::read_write::<pm_scan_arg>(b'f', 16);
        let file = self.0.as_ref().ok_or(Errno::EBADF)?;
        // The scan of a process that has died finds no pages, where a read fails.
        let check_alive = || file.read_exact_at(&mut [0; 8], 0).map_err(|_| Errno::ESRCH);
        check_alive()?;
        let (mut runs, mut batch) = (Vec::new(), [page_region { start: 0, end: 0, categories: 0 }; 256]);
        while !range.is_empty() {
            let mut request = pm_scan_arg {
                size: size_of::<pm_scan_arg>() as u64,
                flags: flags.into(),
                start: range.start,
                end: range.end,
                walk_end: 0,
                vec: batch.as_mut_ptr() as usize as u64,
                vec_len: batch.len() as u64,
                max_pages: 0,
                category_inverted: 0,
                category_mask: 0,
                category_anyof_mask: (PAGE_IS_PRESENT | PAGE_IS_SWAPPED).into(),
                return_mask: (PAGE_IS_PRESENT | PAGE_IS_SWAPPED | categories).into(),
            };
            // SAFETY: the kernel writes only to the request, and to as many regions as `batch` has.
            let count = Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), PAGEMAP_SCAN as _, &raw mut request) })?;
            let found = &batch[..count as usize];
            runs.extend(found.iter().map(|run| (run.start..run.end, run.categories & u64::from(categories))));
            range.start = if found.len() == batch.len() { found[found.len() - 1].end } else { range.end };
        }
        check_alive().map(|()| runs)
    }

    /// Returns the pages of `range` that are of one kind. Where the kernel does not say, it returns every page, which
    /// is slow but never misses one.
    pub fn select(&self, range: Range<Address>, which: Pages) -> Vec<Range<Address>> {
        let size = page_size();
        let first = range.start.0 / size;
        let mut entries = vec![0; (range.end.0.div_ceil(size) - first) as usize * 8];
        if self.0.as_ref().is_none_or(|file| file.read_exact_at(&mut entries, first * 8).is_err()) {
            return pages(range).collect();
        }
        let wanted = |entry: u64| {
            entry & (Self::PRESENT | Self::SWAPPED) != 0
                && (which == Pages::Populated || entry & Self::FILE_OR_SHARED == 0)
        };
        let entries = entries.as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry));
        pages(range).zip(entries).filter_map(|(page, entry)| wanted(entry).then_some(page)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_spaces_and_loses_the_deleted_mark() {
        let region = Region::parse(b"1000-3000 r-xs 00002000 fe:01 77      /a b/c.so (deleted)").unwrap();
        let backing = Backing::File { path: "/a b/c.so".into(), inode: 77, offset: 0x2000 };
        let range = Address(0x1000)..Address(0x3000);
        assert_eq!(region, Region { range, writable: false, executable: true, shared: true, backing });
    }

    #[test]
    fn nameless_and_special_regions() {
        let backing = |line: &[u8]| Region::parse(line).unwrap().backing;
        assert_eq!(backing(b"1000-2000 rwxp 00000000 00:00 0 "), Backing::Anonymous);
        assert_eq!(backing(b"1000-2000 rwxp 00000000 00:00 0     [stack]"), Backing::Anonymous);
        assert_eq!(backing(b"1000-2000 r-xp 00000000 00:00 0     [vdso]"), Backing::Vdso);
    }
}

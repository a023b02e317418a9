//! The program's memory at a system call, when neither QEMU's stub nor the guardian can be asked.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use etmdb_capture::system_calls::ProcessMemory;
use etmdb_core::{Address, ThreadId};

use crate::maps::{Pagemap, Pages, Region};

/// How much of the page map is read at once.
const WINDOW: u64 = 1 << 30;

/// The program's memory, as the kernel shows it. It may be used only while the calling thread stands still.
pub struct StillMemory {
    file: Option<File>,
    pagemap: Pagemap,
    /// A thread that is alive.
    pub thread: ThreadId,
    /// The address in QEMU of the program's address zero.
    pub base: u64,
}

impl StillMemory {
    pub fn open(pid: u32) -> Self {
        let file = File::open(format!("/proc/{pid}/mem")).ok();
        Self { file, pagemap: Pagemap::open(pid), thread: ThreadId(pid), base: 0 }
    }

    /// Returns the host's mapping that holds `address`.
    pub fn mapping(&self, address: u64) -> Option<Range<u64>> {
        let address = Address(address.checked_add(self.base)?);
        let range = Region::all(self.thread.0).find(|region| region.range.contains(&address))?.range;
        Some(range.start.0.saturating_sub(self.base)..range.end.0 - self.base)
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let Some(file) = &self.file else { return 0 };
        let mut done = 0;
        while done < buffer.len()
            && let Some(start) = address.checked_add(self.base + done as u64)
            && let Ok(length @ 1..) = file.read_at(&mut buffer[done..], start)
        {
            done += length;
        }
        done
    }

    fn populated(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for start in range.clone().step_by(WINDOW as usize) {
            let window = Address(start) + self.base..Address(range.end.min(start + WINDOW)) + self.base;
            for page in self.pagemap.select(window, Pages::Populated) {
                let page = page.start.0 - self.base..page.end.0 - self.base;
                match runs.last_mut() {
                    Some(run) if run.end == page.start => run.end = page.end,
                    _ => runs.push(page),
                }
            }
        }
        runs
    }
}

/// What can be seen of memory at one event: all of it if the program is waiting, and the plugin's copies in any case.
#[derive(Default)]
pub struct CallMemory<'a> {
    pub still: Option<&'a StillMemory>,
    pub copies: &'a [(u64, Vec<u8>)],
}

impl ProcessMemory for CallMemory<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let copies = self.copies.iter();
        let rests =
            copies.filter_map(|(start, bytes)| bytes.get(usize::try_from(address.checked_sub(*start)?).ok()?..));
        let copy = rests.max_by_key(|rest| rest.len()).unwrap_or_default();
        let length = copy.len().min(buffer.len());
        buffer[..length].copy_from_slice(&copy[..length]);
        length + self.still.map_or(0, |still| still.read(address + length as u64, &mut buffer[length..]))
    }

    fn populated(&self, range: Range<u64>) -> Vec<Range<u64>> {
        match self.still {
            Some(still) => still.populated(range),
            None => vec![range],
        }
    }

    fn mapping_end(&self, address: u64) -> Option<u64> {
        Some(self.still?.mapping(address)?.end)
    }
}

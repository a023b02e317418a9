//! The state of a process as it is now.

use std::sync::{Arc, Mutex, PoisonError};

use etmdb_capture::ProcessState;
use etmdb_core::Address;
use etmdb_image::{Area, CoreContents};
use rustc_hash::FxHashMap;

use super::outline::{PAGE, Page, area_at, is_copied, outline, reader};
use super::process_memory::ProcessMemory;
use crate::process::Process;

/// Returns the state of a stopped process, which reads its memory on demand. It is valid until the process runs or is
/// changed.
pub fn current_state(process: &mut dyn Process) -> ProcessState {
    const CACHED_PAGES: usize = 4096;
    let mut state = outline(process);
    let (memory, areas) = (ProcessMemory::open(process, &state).map(Arc::new), Arc::<[_]>::from(&state.areas[..]));
    let (read_in_bulk, is_whole) = (bulk_reader(memory.clone(), areas.clone()), state.log.is_some());
    let cache = Mutex::new(FxHashMap::<u64, Option<Page>>::default());
    let read_page = move |start: u64| {
        let mut bytes = [0; PAGE];
        let area = area_at(&areas, Address(start))?;
        let is_known = area.keep == CoreContents::Zero
            || is_copied(area, is_whole) && memory.as_ref()?.read(start, &mut bytes) == PAGE;
        is_known.then(|| Arc::new(bytes))
    };
    let read = move |address: u64, buffer: &mut [u8]| {
        let mut cache = cache.lock().unwrap_or_else(PoisonError::into_inner);
        if cache.len() >= CACHED_PAGES {
            cache.clear();
        }
        let offset = address as usize % PAGE;
        let page = cache.entry(address - offset as u64).or_insert_with_key(|&start| read_page(start));
        page.as_ref().map(|page| buffer.copy_from_slice(&page[offset..][..buffer.len()])).is_some()
    };
    let read_by_pages = reader(read, &state, process.code());
    state.read = Box::new(move |address, buffer| {
        let done = read_in_bulk(address, buffer);
        done + read_by_pages(address + done as u64, &mut buffer[done..])
    });
    state
}

/// Returns a reader that serves the start of a long read, such as a core's, with one copy. It gives a short one
/// nothing.
fn bulk_reader(memory: Option<Arc<ProcessMemory>>, areas: Arc<[Area]>) -> impl Fn(Address, &mut [u8]) -> usize {
    const LONG: usize = 64 << 10;
    move |address, buffer| match (&memory, area_at(&areas, address)) {
        (Some(memory), Some(area)) if buffer.len() >= LONG && is_copied(area, false) => {
            let length = (area.range.end - address).min(buffer.len() as u64);
            memory.read_in_bulk(address.0, &mut buffer[..length as usize])
        }
        _ => 0,
    }
}

//! The registers and memory of a stopped process: as they are, and as copies that outlast the stop.
//!
//! With a log of the kernel's work, a state has all private memory, since a replay will go on from it. With none, it
//! has what a core would, and the code.

mod copier;
mod mapped_files;
mod process_memory;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use etmdb_capture::{ProcessState, StateReader};
use etmdb_core::Address;
use etmdb_image::{AddressSpace, Area, CoreContents};
use rustc_hash::FxHashMap;

pub use self::copier::Copier;
use self::process_memory::ProcessMemory;
use super::Process;

const PAGE: usize = 4096;
type Page = Arc<[u8; PAGE]>;

/// Returns the state of a stopped process, which reads its memory on demand. It is valid until the process runs or is
/// changed.
pub fn current_state(process: &mut dyn Process) -> ProcessState {
    const CACHED_PAGES: usize = 4096;
    let mut state = outline(process);
    let (memory, areas, is_whole) = (ProcessMemory::open(process, &state), state.areas.clone(), state.log.is_some());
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
    state.read = reader(read, &state, process.code());
    state
}

/// Returns all of the process's state but the contents of its memory.
fn outline(process: &mut dyn Process) -> ProcessState {
    let threads =
        process.threads().into_iter().filter_map(|thread| Some((thread.id, process.registers(thread.id).ok()?)));
    let threads: BTreeMap<_, _> = threads.collect();
    let log = process.log_state();
    let areas = if log.is_some() { process.areas_of_any_protection() } else { process.areas() };
    ProcessState { threads, areas, read: Box::new(|_, _| 0), log, changed: None }
}

/// Whether a state has the bytes of an area. One that `is_whole` lacks only shared memory and devices.
fn is_copied(area: &Area, is_whole: bool) -> bool {
    let is_device = area.file.as_ref().is_some_and(|(path, _)| path.starts_with("/dev"));
    !area.shared && (area.keep == CoreContents::All || is_whole && !is_device)
}

fn area_at(areas: &[Area], address: Address) -> Option<&Area> {
    areas.get(areas.partition_point(|area| area.range.end <= address)).filter(|area| area.range.contains(&address))
}

/// Returns a reader of the state's memory. `read_in_page` fills a buffer that lies within one page, if it can. A state
/// with no log has `code` in place of the pages of files that have not been written.
fn reader(
    read_in_page: impl Fn(u64, &mut [u8]) -> bool + Send + Sync + 'static,
    state: &ProcessState,
    code: Arc<AddressSpace>,
) -> Box<StateReader> {
    let is_constant = |area: &&Area| {
        state.log.is_none() && area.file.is_some() && !area.writable && !area.shared && area.keep != CoreContents::All
    };
    let constants: Vec<_> = state.areas.iter().filter(is_constant).cloned().collect();
    Box::new(move |address, buffer| {
        if let Some(area) = area_at(&constants, address) {
            let length = (area.range.end - address).min(buffer.len() as u64);
            return code.read(address, &mut buffer[..length as usize]);
        }
        let mut done = 0;
        while done < buffer.len() {
            let at = (address + done as u64).0;
            let length = (PAGE - at as usize % PAGE).min(buffer.len() - done);
            if !read_in_page(at, &mut buffer[done..][..length]) {
                break;
            }
            done += length;
        }
        done
    })
}

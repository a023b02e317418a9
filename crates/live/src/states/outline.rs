//! What every state is made from, whether it reads the process or a copy.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_capture::{ProcessState, StateReader};
use etmdb_core::Address;
use etmdb_image::{AddressSpace, Area, CoreContents};

use crate::process::Process;

pub const PAGE: usize = 4096;
pub type Page = Arc<[u8; PAGE]>;

/// Returns all of the process's state but the contents of its memory.
pub fn outline(process: &mut dyn Process) -> ProcessState {
    let threads =
        process.threads().into_iter().filter_map(|thread| Some((thread.id, process.registers(thread.id).ok()?)));
    let threads: BTreeMap<_, _> = threads.collect();
    let log = process.log_state();
    let areas = if log.is_some() { process.areas_of_any_protection() } else { process.areas() };
    ProcessState { threads, areas, read: Box::new(|_, _| 0), log, changed: None, unwritten: Default::default() }
}

/// Whether a state has the bytes of an area. One that `is_whole` lacks only shared memory and devices.
pub fn is_copied(area: &Area, is_whole: bool) -> bool {
    let is_device = area.file.as_ref().is_some_and(|(path, _)| path.starts_with("/dev"));
    !area.shared && (area.keep == CoreContents::All || is_whole && !is_device)
}

pub fn area_at(areas: &[Area], address: Address) -> Option<&Area> {
    areas.get(areas.partition_point(|area| area.range.end <= address)).filter(|area| area.range.contains(&address))
}

/// Returns a reader of the state's memory. `read_in_page` fills a buffer that lies within one page, if it can. A state
/// with no log has `code` in place of the pages of files that have not been written.
pub fn reader(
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

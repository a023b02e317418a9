//! The registers and memory of a stopped process: as they are, and as copies that outlast the stop.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

use etmdb_capture::{ProcessState, StateReader};
use etmdb_core::Address;
use etmdb_core::aarch64::SP;
use etmdb_image::{AddressSpace, Area, CoreContents};
use rustc_hash::FxHashMap;

use super::Process;

const PAGE: usize = 4096;
type Page = Arc<[u8; PAGE]>;

/// Returns the state of a stopped process, which reads its memory on demand. It is valid until the process runs or is
/// changed.
pub fn current_state(process: &mut dyn Process) -> ProcessState {
    const CACHED_PAGES: usize = 4096;
    let mut state = outline(process);
    let (file, areas) = (memory_file(process, &state), state.areas.clone());
    let cache = Mutex::new(FxHashMap::default());
    let page = move |start: Address| {
        let mut cache = cache.lock().unwrap_or_else(PoisonError::into_inner);
        if cache.len() >= CACHED_PAGES {
            cache.clear();
        }
        let is_safe =
            || area_at(&areas, start).is_some_and(|area| has_own_bytes(area) || area.keep == CoreContents::Zero);
        let read = || if is_safe() { read_page(file.as_ref()?, start).map(Arc::new) } else { None };
        cache.entry(start).or_insert_with(read).clone()
    };
    state.read = reader(page, &state, process.code());
    state
}

/// Takes copies that share their unchanged pages.
#[derive(Default)]
pub struct Copier {
    last: Arc<FxHashMap<Address, Page>>,
    /// How many bytes the last copy had to read.
    pub cost: usize,
}

impl Copier {
    /// Copies at most `limit` bytes, the stacks first. Also returns how many are not shared with the last copy.
    pub fn copy(&mut self, process: &mut dyn Process, limit: usize) -> (ProcessState, usize) {
        let mut state = outline(process);
        let file = memory_file(process, &state);
        let is_stack = |area: &Area| {
            state
                .threads
                .values()
                .any(|registers| registers.get_u64(SP).is_some_and(|sp| area.range.contains(&Address(sp))))
        };
        let mut areas: Vec<&Area> = state.areas.iter().filter(|area| has_own_bytes(area)).collect();
        areas.sort_by_cached_key(|area| (!is_stack(area), area.range.end - area.range.start));
        let starts = areas.iter().flat_map(|area| (area.range.start.0..area.range.end.0).step_by(PAGE)).map(Address);
        let mut size = 0;
        let copy = |start: Address| {
            let (bytes, old) = (read_page(file.as_ref()?, start)?, self.last.get(&start));
            let same = old.filter(|old| ***old == bytes).cloned();
            size += if same.is_some() { size_of::<(Address, Page)>() } else { PAGE };
            Some((start, same.unwrap_or_else(|| Arc::new(bytes))))
        };
        let pages: Arc<FxHashMap<_, _>> = Arc::new(starts.take(limit / PAGE).filter_map(copy).collect());
        self.last = pages.clone();
        self.cost = pages.len() * PAGE;

        let (areas, zero) = (state.areas.clone(), Arc::new([0; PAGE]));
        let untouched =
            move |start| area_at(&areas, start).filter(|area| area.keep == CoreContents::Zero).map(|_| zero.clone());
        let page = move |start: Address| pages.get(&start).cloned().or_else(|| untouched(start));
        state.read = reader(page, &state, process.code());
        (state, size)
    }
}

/// Returns all of the process's state but the contents of its memory.
fn outline(process: &mut dyn Process) -> ProcessState {
    let threads =
        process.threads().into_iter().filter_map(|thread| Some((thread.id, process.registers(thread.id).ok()?)));
    let threads: BTreeMap<_, _> = threads.collect();
    ProcessState { threads, areas: process.areas(), read: Box::new(|_, _| 0), log: process.log_state(), changed: None }
}

/// Opens the process's memory in `/proc`, which is much faster than an emulator's stub. Returns `None` unless the
/// emulator has left the program's addresses alone.
fn memory_file(process: &mut dyn Process, state: &ProcessState) -> Option<File> {
    let (thread, registers) = state.threads.first_key_value()?;
    let (file, sp) = (File::open(format!("/proc/{thread}/mem")).ok()?, Address(registers.get_u64(SP)?));
    let (mut ours, mut theirs) = ([0; 32], [0; 32]);
    let length = process.read_memory(sp, &mut theirs);
    (length > 0 && file.read_exact_at(&mut ours[..length], sp.0).is_ok() && ours == theirs).then_some(file)
}

fn has_own_bytes(area: &Area) -> bool {
    area.keep == CoreContents::All && !area.shared
}

fn area_at(areas: &[Area], address: Address) -> Option<&Area> {
    areas.get(areas.partition_point(|area| area.range.end <= address)).filter(|area| area.range.contains(&address))
}

fn read_page(file: &File, start: Address) -> Option<[u8; PAGE]> {
    let mut bytes = [0; PAGE];
    file.read_exact_at(&mut bytes, start.0).ok().map(|()| bytes)
}

/// Returns a reader of the pages that the process has of its own, and of `code` where it has not written to a file's.
fn reader(
    page: impl Fn(Address) -> Option<Page> + Send + Sync + 'static,
    state: &ProcessState,
    code: Arc<AddressSpace>,
) -> Box<StateReader> {
    let areas = state.areas.clone();
    Box::new(move |address, buffer| match area_at(&areas, address) {
        Some(area) if area.file.is_some() && !area.writable && !area.shared && area.keep != CoreContents::All => {
            let length = (area.range.end - address).min(buffer.len() as u64);
            code.read(address, &mut buffer[..length as usize])
        }
        _ => read_pages(address, buffer, &page),
    })
}

fn read_pages(address: Address, buffer: &mut [u8], page: &impl Fn(Address) -> Option<Page>) -> usize {
    let mut done = 0;
    while done < buffer.len() {
        let at = address + done as u64;
        let offset = at.0 as usize % PAGE;
        let Some(page) = page(at - offset as u64) else { break };
        let length = (PAGE - offset).min(buffer.len() - done);
        buffer[done..][..length].copy_from_slice(&page[offset..][..length]);
        done += length;
    }
    done
}

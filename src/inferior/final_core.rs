//! The core of a recording: the process as it is at a stop, or as it was just before it exited.

use etmdb_capture::system_calls::number::{EXIT, EXIT_GROUP};
use etmdb_capture::{Class, CoreMemory, CoreSource, Entry, Journal, ProcessState, StateReader};
use etmdb_core::aarch64::{PC, x};
use etmdb_core::{Address, Registers, Stop, StopReason};
use etmdb_image::Area;
use etmdb_live::{Process, current_state};

/// `svc #0`.
const SVC: [u8; 4] = 0xd400_0001_u32.to_le_bytes();

/// A core, and the source of as much of its memory as can be had without asking the process.
type FinalCore = (CoreSource, CoreMemory);

/// Returns the core of a stopped process that is called `name`, unless no thread's registers can be read.
pub fn at_stop(process: &mut dyn Process, journal: &Journal, stop: Stop, name: String) -> Option<FinalCore> {
    let class = Class::of(process.architecture());
    let areas = process.areas();
    // Any run or edit since a snapshot has added an entry. One that starts no epoch may lack much.
    let (threads, memory) = match journal.entries.last() {
        Some(entry @ Entry::Snapshot { state, .. }) if entry.starts_epoch() => {
            (state.threads.clone(), CoreMemory::LastSnapshot)
        }
        _ => {
            let ProcessState { threads, read, .. } = current_state(process);
            (threads, CoreMemory::Process(only_data(read, &areas)))
        }
    };
    let mut threads: Vec<_> =
        threads.into_iter().filter(|(_, registers)| CoreSource::can_hold(class, registers)).collect();
    threads.sort_by_key(|(thread, _)| *thread != stop.thread);
    let (first, _) = threads.first()?;
    let signal = match stop.reason {
        StopReason::Signal(signal) if *first == stop.thread => Some(signal),
        _ => None,
    };
    let signal_info = signal.and_then(|_| process.signal_info(stop.thread).ok());
    let auxv = process.auxv().unwrap_or_default();
    Some((CoreSource { class, pid: process.id(), name, threads, signal, signal_info, auxv, areas }, memory))
}

/// Returns a reader that gives no code. That may have breakpoints in it, which only the process itself can hide.
fn only_data(read: Box<StateReader>, areas: &[Area]) -> Box<StateReader> {
    let data: Vec<_> =
        areas.iter().filter(|area| area.writable && !area.executable).map(|area| area.range.clone()).collect();
    Box::new(move |address, buffer| {
        let area = data.get(data.partition_point(|range| range.end <= address));
        if area.is_some_and(|range| range.contains(&address)) { read(address, buffer) } else { 0 }
    })
}

/// Returns a core of the journal's last snapshot, if that was taken as the process exited. An older one would mislead.
pub fn before_exit(process: &dyn Process, journal: &Journal, name: String) -> Option<FinalCore> {
    let last = journal.entries.iter().rev().find_map(|entry| match entry {
        Entry::Snapshot { state, .. } => Some(state),
        _ => None,
    })?;
    let class = Class::of(process.architecture());
    let threads =
        last.threads.iter().map(|(&thread, at_call)| (thread, process.registers_at_exit(thread, at_call.clone())));
    let mut threads: Vec<_> = threads.filter(|(_, registers)| CoreSource::can_hold(class, registers)).collect();
    let is_alone = last.threads.len() == 1;
    let exiting = threads.iter().position(|(_, registers)| match call_at(last, registers) {
        Some(EXIT_GROUP) => true,
        Some(EXIT) => is_alone,
        _ => false,
    })?;
    threads[..=exiting].rotate_right(1);
    // A snapshot lacks shared memory, which other tools would then show as zeros.
    let areas = last.areas.iter().filter(|area| !area.shared).cloned().collect();
    let auxv = journal.facts.auxv.clone();
    let core = CoreSource { class, pid: process.id(), name, threads, signal: None, signal_info: None, auxv, areas };
    Some((core, CoreMemory::LastSnapshot))
}

/// Returns the number of the system call that a thread is about to make, or has entered.
fn call_at(state: &ProcessState, registers: &Registers) -> Option<u64> {
    let pc = Address(registers.get_u64(PC)?);
    let is_svc = |address| {
        let mut word = [0; 4];
        (state.read)(address, &mut word) == word.len() && word == SVC
    };
    if is_svc(pc) || is_svc(pc - 4) { registers.get_u64(x(8)) } else { None }
}

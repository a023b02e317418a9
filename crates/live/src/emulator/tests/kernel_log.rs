//! The logged changes, applied to the memory from before a system call or a signal, give the memory after it.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use etmdb_capture::Entry;
use etmdb_capture::system_calls::{Call, Change, Doubt, number};
use etmdb_core::aarch64::x;
use etmdb_core::{Stop, StopReason};
use rangemap::RangeSet;

use super::{Built, Session, build};
use crate::{ProcessInfo, Tracing};

const PAGE: u64 = 4096;

/// The memory that is known.
#[derive(Default)]
struct Memory {
    pages: BTreeMap<u64, Vec<u8>>,
    known: RangeSet<u64>,
    volatile: RangeSet<u64>,
}

impl Memory {
    fn write(&mut self, start: u64, bytes: &[u8]) {
        self.known.insert(start..start + bytes.len() as u64);
        let mut done = 0;
        while done < bytes.len() {
            let (address, offset) = (start + done as u64, ((start + done as u64) % PAGE) as usize);
            let length = (PAGE as usize - offset).min(bytes.len() - done);
            let page = self.pages.entry(address - offset as u64).or_insert_with(|| vec![0; PAGE as usize]);
            page[offset..][..length].copy_from_slice(&bytes[done..][..length]);
            done += length;
        }
    }

    fn apply(&mut self, change: &Change) {
        match change.clone() {
            Change::Write(address, bytes) => self.write(address, &bytes),
            Change::Zero(range) => self.write(range.start, &vec![0; (range.end - range.start) as usize]),
            Change::Forget(range, _) => self.known.remove(range),
            Change::Move(range, to) => {
                for page in pages(&range) {
                    self.write(page - range.start + to, &self.pages[&page].clone());
                }
                self.known.remove(range);
            }
            Change::Volatile(range, _) => self.volatile.insert(range),
            Change::Stable(range) => {
                self.volatile.remove(range.clone());
                self.known.remove(range);
            }
        }
    }

    /// Checks that every page which the process can read is known and right, unless it is shared.
    fn check(&self, actual: &[(u64, Vec<u8>, bool)], event: &str) {
        for (start, bytes, is_shared) in actual {
            let range = *start..start + PAGE;
            if self.volatile.overlaps(&range) {
                assert!(is_shared, "{start:#x} is volatile after {event}");
                continue;
            }
            assert_eq!(self.known.gaps(&range).next(), None, "after {event}");
            if self.pages[start] != *bytes {
                let offset = self.pages[start].iter().zip(bytes).position(|(ours, theirs)| ours != theirs).unwrap();
                panic!("{:#x} is wrong after {event}", start + offset as u64);
            }
        }
    }
}

fn pages(range: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
    range.clone().step_by(PAGE as usize)
}

/// Returns the pages that the process can read, and whether each may be written by another.
fn dump(session: &mut Session) -> Vec<(u64, Vec<u8>, bool)> {
    let file = File::open(format!("/proc/{}/mem", session.process.id())).unwrap();
    let mut dump = Vec::new();
    for area in session.process.areas() {
        for start in pages(&(area.range.start.0..area.range.end.0)) {
            let mut bytes = vec![0; PAGE as usize];
            if session.process.read_memory(etmdb_core::Address(start), &mut bytes[..1]) == 1 {
                file.read_exact_at(&mut bytes, start).unwrap();
                dump.push((start, bytes, area.shared && area.writable));
            }
        }
    }
    dump
}

/// Runs a group of tests/programs/emulator/system_calls.c, stopping at `here` and at signals.
fn run(group: &str, at_stop: impl FnMut(&mut Session, Stop)) -> (Session, Built) {
    let program = build("system_calls.c", &["-O1", "-w", "-static", "-pthread"]);
    let small_stack = |qemu: &mut std::process::Command| {
        qemu.args(["-s", "262144"]);
    };
    let mut session =
        Session::start_under(small_stack, &program, &[group.into(), program.directory.path().into()], false);
    session.warning = (group == "process").then_some("The program has forked");
    let here = session.symbol("here");
    session.finish(Some(here), at_stop);
    (session, program)
}

/// Checks each call and signal of a group, and returns how many there were.
fn check(group: &str) -> usize {
    let (mut memory, mut checked) = (Memory::default(), 0);
    let (mut is_after_call, mut is_after_signal) = (false, false);
    run(group, |session, stop| {
        let (entries, mut actual) = (session.process.take_syscalls(), dump(session));
        let registers = session.process.registers(stop.thread).unwrap();
        let event = match &entries[..] {
            [Entry::Syscall(call)] if is_after_call => {
                assert_eq!((Some(call.result), call.is_overlapped), (registers.get_u64(x(0)), false));
                // QEMU 7.2 leaves readable the pages that a heap has given back.
                if let (number::BRK, Some(Change::Forget(released, Doubt::Unmapped))) =
                    (call.number, call.changes.last())
                {
                    assert_eq!(released.start, call.result.next_multiple_of(PAGE));
                    actual.retain(|(start, ..)| !released.contains(start));
                }
                Some((&call.changes, format!("call {} with {:x?}", call.number, call.arguments)))
            }
            [Entry::Signal(delivery)] if is_after_signal => {
                assert_eq!(delivery.registers, registers);
                assert_eq!(Some(delivery.signal as u64), registers.get_u64(x(0)));
                assert_eq!(session.process.log_state().unwrap().counts[&stop.thread], delivery.ordinal);
                Some((&delivery.changes, format!("signal {}", delivery.signal)))
            }
            _ => {
                assert!(!is_after_call && entries.iter().all(|entry| matches!(entry, Entry::Syscall(_))));
                None
            }
        };
        if let Some((changes, event)) = event {
            for change in changes {
                memory.apply(change);
            }
            memory.check(&actual, &event);
            checked += 1;
        }
        for (start, bytes, _) in &actual {
            memory.write(*start, bytes);
        }
        let volatile = session.process.log_state().unwrap().volatile;
        assert_eq!(memory.volatile, volatile.into_iter().map(|(range, _)| range).collect());
        assert!(session.process.unstable_memory().unwrap().changed_files.is_empty());
        is_after_signal = matches!(stop.reason, StopReason::Signal(_));
        is_after_call = !is_after_signal && registers.get_u64(x(30)) == Some(session.symbol("before_call").0);
    });
    checked
}

#[test]
fn calls_on_files() {
    assert_eq!(check("files"), 35);
}

#[test]
fn calls_on_sockets() {
    assert_eq!(check("sockets"), 13);
}

#[test]
fn calls_about_the_process() {
    assert_eq!(check("process"), 37);
}

#[test]
fn a_call_that_the_table_lacks() {
    assert_eq!(check("undescribed"), 2);
}

#[test]
fn calls_that_map_memory() {
    assert_eq!(check("mappings"), 31);
}

#[test]
fn signals_with_handlers() {
    assert_eq!(check("signals"), 2);
}

#[test]
fn threads_that_start_wait_and_exit() {
    let mut calls: Vec<Arc<Call>> = Vec::new();
    let mut take = |session: &mut Session| {
        let entries = session.process.take_syscalls().into_iter();
        calls.extend(entries.filter_map(|entry| if let Entry::Syscall(call) = entry { Some(call) } else { None }));
    };
    let (mut session, _program) = run("threads", |session, _| {
        let buffer = session.symbol("a").0;
        let in_progress = session.process.log_state().unwrap().calls_in_progress;
        assert_eq!(in_progress, [(session.main_thread(), std::iter::once(buffer..buffer + 100).collect())].into());
        take(session);
    });
    take(&mut session);

    let with_number = |number| calls.iter().filter(move |call| call.number == number).collect::<Vec<_>>();
    let ([first, second], [exit, ..]) = (&with_number(number::CLONE)[..], &with_number(number::EXIT)[..]) else {
        panic!("{calls:?}");
    };
    let word = first.arguments[2]..first.arguments[2] + 4;
    let id = |call: &Call| Change::Write(word.start, (call.result as u32).to_le_bytes().to_vec().into());
    assert!(!first.is_overlapped && !second.is_overlapped);
    assert_eq!(first.changes, [id(first)]);
    assert_eq!(
        (u64::from(exit.thread.0), &exit.changes[..]),
        (first.result, &[Change::Volatile(word.clone(), Doubt::ThreadExit)][..])
    );
    assert_eq!(second.changes, [Change::Stable(word.clone()), id(second)]);

    let reply = [Change::Write(session.symbol("a").0, "hello".into())];
    let reads = calls.iter().filter(|call| call.changes == reply);
    assert_eq!(Vec::from_iter(reads.map(|call| call.is_overlapped)), [true, true]);
}

#[test]
fn a_restarted_call_is_two_calls_around_its_handler() {
    const READ: u64 = 63;
    let (mut session, _program) = run("restart", |_, _| {});
    let main = session.main_thread();
    let describe = |entry: &Entry| match entry {
        Entry::Syscall(call) if call.thread == main => Some((call.ordinal, Some((call.number, call.result)))),
        Entry::Signal(delivery) => Some((delivery.ordinal, None)),
        _ => None,
    };
    let (ordinals, events): (Vec<_>, Vec<_>) = session.process.take_syscalls().iter().filter_map(describe).unzip();
    assert_eq!(ordinals, Vec::from_iter(1..=events.len() as u64));
    let signal = events.iter().position(Option::is_none).unwrap();
    assert_eq!(events[signal - 1..signal + 2], [Some((READ, Call::RESTARTED)), None, Some((number::WRITE, 5))]);
    assert_eq!(events[signal + 2].unwrap().0, number::RT_SIGRETURN);
    assert_eq!(events[signal + 3], Some((READ, 5)));
}

#[test]
fn system_registers_are_those_that_the_program_reads() {
    const DCZID_EL0: u32 = 0x5807;
    const MIDR_EL1: u32 = 0x4000;
    const ID_AA64ISAR0_EL1: u32 = 0x4030;
    let mut read = Vec::new();
    let (mut session, _program) = run("registers", |session, stop| {
        let registers = session.process.registers(stop.thread).unwrap();
        read = Vec::from_iter((0..3).map(|n| registers.get_u64(x(n)).unwrap()));
    });
    let probed = session.process.system_registers();
    assert_eq!(read, [DCZID_EL0, MIDR_EL1, ID_AA64ISAR0_EL1].map(|name| probed[&name]));
}

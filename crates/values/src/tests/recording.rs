//! Runs a program under the emulator, beside QEMU's log, and keeps what value recovery is given and what it is not.

use std::collections::HashSet;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use etmdb_capture::{Entry, ProcessFacts};
use etmdb_core::aarch64::{self, PC};
use etmdb_core::{Action, Address, Breakpoint, StopReason, ThreadId};
use etmdb_history::{Attribution, Cursor, Histories, Position};
use etmdb_image::Image;
use etmdb_image::auxv::{AT_ENTRY, Auxv};
use etmdb_live::{Control, Copier, Emulator, ProcessInfo, TraceOptions, Tracing};

use super::programs::source;
use crate::{Evidence, Snapshot};

pub struct Recording {
    pub histories: Histories,
    pub evidence: Evidence,
    /// Stops of which value recovery is not told, each with the thread that was running.
    pub samples: Vec<(ThreadId, Snapshot)>,
    /// The program's load address, less its link-time address.
    bias: u64,
}

/// Runs a program to `finish`, and takes a sample at each of the link-time addresses in `places` in turn.
///
/// The snapshots are those of a plain `continue` in a debugger, which stops once libraries load.
pub fn record(program: &Path, add_options: impl FnOnce(&mut Command), places: &[u64]) -> Recording {
    etmdb_decode::use_tiny_segments();
    // Start-up code walks the environment, so the shares would vary with it.
    let configure = |qemu: &mut Command| add_options(qemu.env_clear().env("PATH", std::env::var_os("PATH").unwrap()));
    let mut process =
        Emulator::launch_under(configure, program.as_os_str(), &[source("calls.c").into()], None, true).unwrap();
    process.start_trace(&TraceOptions::default()).unwrap();
    let (auxv, code) = (process.auxv().unwrap(), process.code());
    let own = code.modules().iter().find(|module| module.image.path == program).unwrap();
    let (finish, bias) = (own.image.symbol_address("finish").unwrap() + own.bias, own.bias);
    let breakpoint = |address| Breakpoint::Software { address, length: 4 };

    let mut stops = Vec::new();
    if code.modules().len() > 1 {
        stops.push((Auxv(&auxv).get(AT_ENTRY).unwrap(), Purpose::Snapshot));
    }
    stops.extend(places.iter().map(|place| (place + bias, Purpose::Sample)));

    let (mut histories, mut copier) = (Histories::new(Attribution::ByContext), Copier::default());
    let mut copy = |process: &mut Emulator| copier.copy(process, usize::MAX).0;
    let mut samples = Vec::new();
    histories.apply(Entry::snapshot(copy(&mut process), 0));
    for (address, purpose) in stops {
        process.insert_breakpoint(breakpoint(address)).unwrap();
        let thread = run_to_breakpoint(&mut process, &mut histories);
        match purpose {
            Purpose::Snapshot => histories.apply(Entry::snapshot(copy(&mut process), 0)),
            Purpose::Sample => samples.push((thread, Snapshot::now(&histories, Some(Arc::new(copy(&mut process)))))),
        }
        process.remove_breakpoint(breakpoint(address)).unwrap();
    }
    process.insert_breakpoint(breakpoint(finish)).unwrap();
    let thread = run_to_breakpoint(&mut process, &mut histories);
    let result = process.registers(thread).unwrap().get_u64(aarch64::x(0));
    assert_eq!(result, Some(1), "the program's own check");
    let (unstable, system_registers) = (process.unstable_memory(), process.system_registers());
    histories.set_facts(ProcessFacts { auxv, unstable, system_registers });
    let end = Arc::new(copy(&mut process));
    let evidence = Evidence { is_process: true, ..Evidence::of_journal(&histories, Some(end)) };
    Recording { histories, evidence, samples, bias }
}

enum Purpose {
    Snapshot,
    Sample,
}

/// Continues, passing on any signal, and returns the thread that has hit a breakpoint.
fn run_to_breakpoint(process: &mut Emulator, histories: &mut Histories) -> ThreadId {
    let mut action = None;
    loop {
        process.resume(action.take().as_slice(), true).unwrap();
        let stop = process.wait(Duration::from_secs(600)).unwrap().expect("the program did not stop");
        assert!(matches!(stop.reason, StopReason::SoftwareBreakpoint | StopReason::Signal(_)), "{stop:?}");
        for entry in process.take_trace().into_iter().chain(process.take_syscalls()) {
            histories.apply(entry);
        }
        for thread in process.threads().into_iter().map(|thread| thread.id) {
            let pc = Address(process.registers(thread).unwrap().get_u64(PC).unwrap());
            histories.apply(Entry::Stop { thread, pc, code: process.code() });
        }
        let StopReason::Signal(signal) = stop.reason else { return stop.thread };
        action = Some((stop.thread, Action::Continue(Some(signal))));
    }
}

/// Chooses `count` places for [`record`] in a program with one thread: `main`, and others spread over the rest of a
/// run.
///
/// Each is in the program's own file, and does not run between the place before it and the moment that it stands for.
pub fn choose_places(program: &Path, count: usize) -> Vec<u64> {
    let Recording { histories, bias, .. } = record(program, |_| {}, &[]);
    let (_, history) = histories.iter().next().unwrap();
    let (mut cursor, mut own) = (Cursor::default(), Vec::new());
    for position in (history.first().0..history.end().0).map(Position) {
        let instruction = cursor.instruction(history, position).unwrap();
        if instruction.space.module(instruction.address).is_some_and(|module| module.image.path == program) {
            own.push(instruction.address.0 - bias);
        }
    }
    let main = Image::open(program).unwrap().symbol_address("main").unwrap();
    let start = own.iter().position(|&address| address == main).unwrap();
    let (mut places, mut previous) = (vec![main], start);
    for number in 1..count {
        let mut seen = HashSet::new();
        let stretch = previous..start + (own.len() - start) * number / count;
        previous = stretch.filter(|&index| seen.insert(own[index])).max().unwrap();
        places.push(own[previous]);
    }
    places
}

//! Every recovered value of whole programs, against QEMU's registers at each instruction and its memory at stops.

use std::process::Command;

use etmdb_capture::ProcessState;
use etmdb_core::{Register, Registers, ThreadId, ThreadState};
use etmdb_history::{Cursor, Histories, Position};

use super::oracles::{OperandFinder, compare_memory, compare_registers};
use super::programs::{LUA, Library, SQLITE, ZLIB, compile, compiler_version};
use super::qemu_log::Log;
use super::recording::{Recording, choose_places, record};
use crate::{Evidence, Explanation, Location, Probe, Snapshot, Values};

/// How many of a history's last instructions count, where there is only a core.
const TAIL: u64 = 10_000;
/// The number of places in a run at which all known memory is compared with the process's.
const SAMPLES: usize = 6;
/// The fewest bytes that must be known at each sample, when the system calls are logged.
const LEAST_BYTES: usize = 16 << 10;

/// One way of knowing the past, and how it has fared.
struct Trial {
    name: &'static str,
    values: Values,
    /// How many of each thread's last instructions count towards its share.
    reach: u64,
    operands: u64,
    recovered: u64,
    /// Why the first operand that was unknown was so.
    first_loss: Option<Explanation>,
    /// How many bytes were known at each sample.
    bytes: Vec<usize>,
}

impl Trial {
    fn share(&self) -> f64 {
        100.0 * self.recovered as f64 / self.operands as f64
    }

    fn registers(
        &mut self,
        histories: &Histories,
        thread: ThreadId,
        position: Position,
        truth: &Registers,
        operands: &[Register],
    ) {
        while !self.values.prepare(histories, thread, position) {}
        let ours = self.values.registers(histories, thread, position);
        if position.0.is_multiple_of(16)
            && let Some(&register) = operands.first()
        {
            let probed = Probe::new(&mut self.values, histories, (thread, position)).register(register);
            assert_eq!(probed, ours.get_u64(register), "{} at {position}", self.name);
        }
        compare_registers(&ours, truth, format_args!("{} at {position}", self.name));
        if self.first_loss.is_none()
            && let Some(&lost) = operands.iter().find(|&&register| ours.get(register).is_none())
        {
            self.first_loss = self.values.explain_register(histories, (thread, position), lost);
        }
        self.operands += operands.len() as u64;
        self.recovered += operands.iter().filter(|&&register| ours.get(register).is_some()).count() as u64;
    }

    fn memory(&mut self, histories: &Histories, thread: ThreadId, position: Position, truth: &ProcessState) {
        while !self.values.prepare(histories, thread, position) {}
        let read = |location, length| self.values.read(histories, thread, position, location, length);
        self.bytes.push(compare_memory(read, truth, format_args!("{} at {position}", self.name)).known as usize);
    }
}

fn examine(name: &str, library: Option<Library>, optimisation: &str, least_shares: [u8; 4]) {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("program");
    let mut flags = library.map(|library| library.arguments(optimisation)).unwrap_or_default();
    // One of each. But loading libstdc++, or sorting a plain static program's unwind tables, takes millions of
    // instructions.
    flags.extend(
        if name.ends_with(".cpp") { Some("-static-pie") } else { (optimisation == "-O0").then_some("-static") }
            .map(Into::into),
    );
    compile(name, &flags.iter().map(String::as_str).chain([optimisation]).collect::<Vec<_>>(), &program);
    // Between a thread's stop and its next instruction, another may change memory.
    let has_threads = name == "threads.c";
    let places = if has_threads { Vec::new() } else { choose_places(&program, SAMPLES) };
    let log_everything = |qemu: &mut Command| {
        let with_vectors = ["floats.c", "strings.c"].contains(&name);
        qemu.env("QEMU_SINGLESTEP", "1").env("QEMU_ONE_INSN_PER_TB", "1");
        qemu.args(["-d", if with_vectors { "cpu,fpu,nochain,tid" } else { "cpu,nochain,tid" }]);
        qemu.arg("-D").arg(directory.path().join("%d"));
    };
    let Recording { histories, evidence, samples, .. } = record(&program, log_everything, &places);

    let last = &evidence.snapshots[evidence.snapshots.len() - 1..];
    let mut trials = [
        ("emulator", evidence.clone(), u64::MAX),
        ("with no log", Evidence { syscalls: Default::default(), unstable: None, ..evidence.clone() }, u64::MAX),
        (
            "core alone",
            Evidence { syscalls: Default::default(), unstable: None, snapshots: last.to_vec(), ..evidence.clone() },
            TAIL,
        ),
        ("trace alone", Evidence { is_process: true, ..Evidence::default() }, TAIL),
    ]
    .map(|(name, evidence, reach)| Trial {
        name,
        values: Values::new(&histories, evidence),
        reach,
        operands: 0,
        recovered: 0,
        first_loss: None,
        bytes: Vec::new(),
    });

    let (mut operands, mut cursor) = (OperandFinder::new(), Cursor::default());
    for (thread, history) in histories.iter() {
        let mut log = Log::open(&directory.path().join(thread.to_string()));
        for position in (history.first().0..history.end().0).map(Position) {
            let instruction = cursor.instruction(history, position).unwrap();
            let (truth, operands) =
                (log.next_at(instruction.address), operands.of(instruction.space.word(instruction.address).unwrap()));
            // Far from the end, the last two know the same.
            let distinct = trials.len() - usize::from(history.end() - position > 5 * TAIL);
            for trial in &mut trials[..distinct] {
                let counts = history.end() - position <= trial.reach;
                trial.registers(&histories, thread, position, &truth, if counts { operands } else { &[] });
            }
        }
    }
    for (thread, Snapshot { positions, arrival, .. }) in &samples {
        for trial in &mut trials {
            trial.memory(&histories, *thread, positions[thread], arrival.as_ref().unwrap());
        }
    }

    let instructions: u64 = histories.iter().map(|(_, history)| history.instructions()).sum();
    let published = trials.iter().filter(|trial| trial.name != "with no log");
    let shares: String = published.map(|trial| format!(" {:.1} |", trial.share())).collect();
    println!("| {name} {optimisation} | {instructions} |{shares}");
    // To know nothing would never be wrong.
    let known = &trials[0].bytes;
    assert_eq!(known.len(), places.len());
    assert!(
        known.iter().all(|&bytes| bytes >= LEAST_BYTES),
        "too few bytes are known: {known:?}. First: {:?}",
        trials[0].first_loss
    );
    for (trial, least) in trials.iter().zip(least_shares) {
        assert!(
            trial.share() >= least.into(),
            "{}: {:.1}% is known, not {least}%. First: {:?}",
            trial.name,
            trial.share(),
            trial.first_loss
        );
    }
}

#[test]
fn unseen_threads_hide_the_variables_and_the_got_which_they_can_unprotect() {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("program");
    compile("calls.c", &["-O2", "-static"], &program);
    let Recording { histories, evidence, .. } = record(&program, |_| {}, &[]);
    let areas = &evidence.snapshots.last().unwrap().arrival.as_ref().unwrap().areas;
    let edge = areas.iter().find(|area| area.writable).unwrap().range.start;
    let (thread, history) = histories.iter().next().unwrap();
    let known = [false, true].map(|has_hidden_threads| {
        let mut values = Values::new(&histories, Evidence { has_hidden_threads, ..evidence.clone() });
        let bytes = values.read(&histories, thread, history.last() - 2, Location::At(edge - 8), 16);
        bytes.iter().take_while(|byte| byte.is_some()).count()
    });
    assert_eq!(known, [16, 0]);
}

macro_rules! programs {
    ($($name:ident: $source:literal, $library:expr, $with_gcc_12:expr, $with_later:expr;)*) => {$(
        mod $name {
            use super::*;

            fn least_shares() -> [[u8; 4]; 2] {
                if compiler_version().starts_with("12.") { $with_gcc_12 } else { $with_later }
            }

            #[test]
            fn unoptimised() {
                examine($source, $library, "-O0", least_shares()[0]);
            }

            #[test]
            fn optimised() {
                examine($source, $library, "-O2", least_shares()[1]);
            }
        }
    )*};
}

// The least percentage of operands that each trial must recover, at -O0 and at -O2: first for GCC 12 with glibc 2.36,
// and then for GCC 14 with glibc 2.41. Each is within a twentieth of the measured figure, except in threads.c, whose
// figures vary with the schedule.
programs! {
    zlib: "zlib.c", Some(ZLIB),
        [[98, 37, 42, 2], [98, 15, 14, 8]], [[98, 36, 42, 2], [98, 18, 15, 8]];
    lua: "lua.c", Some(LUA),
        [[98, 51, 55, 14], [98, 31, 30, 11]], [[98, 45, 54, 14], [98, 31, 29, 10]];
    sqlite: "sqlite.c", Some(SQLITE),
        [[98, 56, 58, 13], [98, 32, 34, 17]], [[98, 48, 59, 12], [98, 33, 35, 16]];
    strings: "strings.c", None,
        [[98, 55, 59, 22], [98, 34, 56, 22]], [[98, 47, 61, 22], [98, 41, 57, 21]];
    floats: "floats.c", None,
        [[98, 93, 95, 8], [98, 27, 31, 24]], [[98, 37, 39, 8], [98, 24, 30, 23]];
    containers: "containers.cpp", None,
        [[98, 59, 89, 5], [98, 59, 46, 25]], [[98, 70, 78, 6], [98, 65, 56, 17]];
    calls: "calls.c", None,
        [[98, 49, 44, 12], [98, 16, 9, 4]], [[98, 41, 45, 12], [98, 28, 10, 4]];
    threads: "threads.c", None,
        [[98, 30, 33, 29], [98, 18, 28, 24]], [[98, 25, 30, 25], [98, 25, 27, 22]];
    sharing: "sharing.c", None,
        [[88, 57, 48, 9], [97, 21, 44, 12]], [[93, 35, 57, 9], [97, 37, 59, 12]];
    remapping: "remapping.c", None,
        [[88, 57, 49, 7], [94, 18, 33, 15]], [[93, 36, 56, 7], [94, 34, 43, 15]];
    signals: "signals.c", None,
        [[98, 58, 56, 14], [98, 17, 1, 1]], [[98, 49, 64, 14], [98, 29, 2, 1]];
    overflow: "overflow.c", None,
        [[98, 53, 49, 26], [98, 25, 48, 25]], [[98, 39, 53, 24], [98, 39, 55, 23]];
}

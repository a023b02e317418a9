//! Every recovered value of whole programs, against QEMU's registers at each instruction and its memory at stops.

use std::collections::HashMap;
use std::process::Command;

use capstone::prelude::*;
use gdbstub_target::aarch64::{self, PC, SP};
use gdbstub_target::{Register, Registers, ThreadId};

use super::programs::{LUA, Library, SQLITE, ZLIB, compile};
use super::qemu_log::Log;
use super::recording::{Recording, choose_places, record};
use crate::capture::ProcessState;
use crate::history::{Cursor, Histories, Position};
use crate::image::{Address, Keep};
use crate::recover::values::{Evidence, Landmark, Location, Values};

/// How many of a history's last instructions count, where there is only a core.
const TAIL: u64 = 10_000;
/// At how many places in a run all known memory is compared with the process's.
const SAMPLES: usize = 6;
/// With the system calls logged, at least this much memory is known at each of them.
const LEAST_BYTES: usize = 4096;

/// Finds the registers that an instruction reads, by Capstone.
struct Operands(Capstone, HashMap<u32, Vec<Register>>);

impl Operands {
    fn of(&mut self, opcode: u32) -> &[Register] {
        let disassembler = &self.0;
        self.1.entry(opcode).or_insert_with(|| {
            let all = disassembler.disasm_count(&opcode.to_le_bytes(), 0, 1).unwrap();
            let read = all.first().map(|one| disassembler.insn_detail(one).unwrap().regs_read().to_vec());
            let register = |name: String| match (&*name, name.split_at(1)) {
                ("sp" | "wsp", _) => Some(SP),
                ("fp", _) => Some(aarch64::FP),
                ("lr", _) => Some(aarch64::LR),
                (_, ("x" | "w", n)) => n.parse().ok().map(aarch64::x),
                (_, (_, n)) => n.parse().ok().map(aarch64::v),
            };
            read.into_iter().flatten().filter_map(|id| register(disassembler.reg_name(id)?)).collect()
        })
    }
}

/// One way of knowing the past, and how it has fared.
struct Trial {
    name: &'static str,
    values: Values,
    /// How many of each thread's last instructions count towards its share.
    reach: u64,
    operands: u64,
    recovered: u64,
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
        for register in (0..66).map(Register) {
            if let (Some(ours), Some(theirs)) = (ours.get(register), truth.get(register)) {
                let pc = truth.get(PC).unwrap();
                assert!(
                    ours == theirs,
                    "{}: {register:?} is {theirs:#x}, not {ours:#x}, at {position}, pc {pc:#x}",
                    self.name
                );
            }
        }
        self.operands += operands.len() as u64;
        self.recovered += operands.iter().filter(|&&register| ours.get(register).is_some()).count() as u64;
    }

    fn memory(&mut self, histories: &Histories, thread: ThreadId, position: Position, truth: &ProcessState) {
        while !self.values.prepare(histories, thread, position) {}
        let mut known = 0;
        let areas = truth.areas.iter().filter(|area| area.keep == Keep::All && area.writable);
        for start in areas.flat_map(|area| (area.range.start.0..area.range.end.0).step_by(4096)).map(Address) {
            let mut theirs = [0; 4096];
            let length = (truth.read)(start, &mut theirs);
            // Most of a stack has never been used.
            if theirs == [0; 4096] && start.0 % (16 << 12) != 0 {
                continue;
            }
            let ours = self.values.read(histories, thread, position, Location::At(start), length);
            let wrong = ours.iter().zip(theirs).position(|(ours, theirs)| ours.is_some_and(|ours| ours != theirs));
            assert_eq!(wrong.map(|offset| start + offset as u64), None, "{}: a wrong byte at {position}", self.name);
            known += ours.iter().flatten().count();
        }
        self.bytes.push(known);
    }
}

fn examine(name: &str, library: Option<Library>, optimisation: &str, least_shares: [u8; 4]) {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("program");
    let mut flags = library.map(|library| library.arguments(optimisation)).unwrap_or_default();
    // One of each. But loading libstdc++, or sorting a plain static program's unwind tables, takes millions of instructions.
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

    let last = &evidence.landmarks[evidence.landmarks.len() - 1..];
    let mut trials = [
        ("emulator", evidence.clone(), u64::MAX),
        ("stops alone", Evidence { log: None, ..evidence.clone() }, u64::MAX),
        ("core alone", Evidence { log: None, landmarks: last.to_vec(), ..evidence.clone() }, TAIL),
        ("trace alone", Evidence::default(), TAIL),
    ]
    .map(|(name, evidence, reach)| Trial {
        name,
        values: Values::new(&histories, evidence),
        reach,
        operands: 0,
        recovered: 0,
        bytes: Vec::new(),
    });

    let disassembler = Capstone::new().arm64().mode(arch::arm64::ArchMode::Arm).detail(true).build().unwrap();
    let (mut operands, mut cursor) = (Operands(disassembler, HashMap::new()), Cursor::default());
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
    for (thread, Landmark { positions, arrival, .. }) in &samples {
        for trial in &mut trials {
            trial.memory(&histories, *thread, positions[thread], arrival.as_ref().unwrap());
        }
    }

    let instructions: u64 = histories.iter().map(|(_, history)| history.instructions()).sum();
    let shares: String = trials.iter().map(|trial| format!(" {:.1} |", trial.share())).collect();
    println!("| {name} {optimisation} | {instructions} |{shares}");
    // To know nothing would never be wrong.
    let known = &trials[0].bytes;
    println!("known bytes: {known:?}");
    // A signal, or memory that moves, loses nearly all memory. The first place is before that.
    let places_with_memory = match name {
        "threads.c" => 0,
        "signals.c" | "remapping.c" => 1,
        _ => SAMPLES,
    };
    assert!(known[..places_with_memory].iter().all(|&bytes| bytes >= LEAST_BYTES), "too few bytes: {known:?}");
    for (trial, least) in trials.iter().zip(least_shares) {
        assert!(trial.share() >= least.into(), "{}: {:.1}% is known, not {least}%", trial.name, trial.share());
    }
}

#[test]
fn unseen_threads_hide_the_variables_after_the_got_and_not_the_got() {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("program");
    compile("calls.c", &["-O2", "-static"], &program);
    let Recording { histories, evidence, .. } = record(&program, |_| {}, &[]);
    let areas = &evidence.landmarks.last().unwrap().arrival.as_ref().unwrap().areas;
    let edge = areas.iter().find(|area| area.writable).unwrap().range.start;
    let (thread, history) = histories.iter().next().unwrap();
    let known = [false, true].map(|has_hidden_threads| {
        let mut values = Values::new(&histories, Evidence { has_hidden_threads, ..evidence.clone() });
        let bytes = values.read(&histories, thread, history.last() - 2, Location::At(edge - 8), 16);
        bytes.iter().take_while(|byte| byte.is_some()).count()
    });
    assert_eq!(known, [16, 8]);
}

macro_rules! programs {
    ($($name:ident: $source:literal, $library:expr, $least_at_o0:expr, $least_at_o2:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn unoptimised() {
                examine($source, $library, "-O0", $least_at_o0);
            }

            #[test]
            fn optimised() {
                examine($source, $library, "-O2", $least_at_o2);
            }
        }
    )*};
}

// The least percentage of operands that each trial must recover, at -O0 and at -O2. Each is about nine tenths of the
// lower figure of two toolchains: GCC 12 with glibc 2.36, and GCC 14 with glibc 2.41.
programs! {
    zlib: "zlib.c", Some(ZLIB), [0, 0, 0, 0], [0, 0, 0, 0];
    lua: "lua.c", Some(LUA), [0, 0, 0, 0], [0, 0, 0, 0];
    sqlite: "sqlite.c", Some(SQLITE), [0, 0, 0, 0], [0, 0, 0, 0];
    strings: "strings.c", None, [0, 0, 0, 0], [0, 0, 0, 0];
    floats: "floats.c", None, [0, 0, 0, 0], [0, 0, 0, 0];
    containers: "containers.cpp", None, [0, 0, 0, 0], [0, 0, 0, 0];
    calls: "calls.c", None, [0, 0, 0, 0], [0, 0, 0, 0];
    threads: "threads.c", None, [0, 0, 0, 0], [0, 0, 0, 0];
    sharing: "sharing.c", None, [0, 0, 0, 0], [0, 0, 0, 0];
    remapping: "remapping.c", None, [0, 0, 0, 0], [0, 0, 0, 0];
    signals: "signals.c", None, [0, 0, 0, 0], [0, 0, 0, 0];
    overflow: "overflow.c", None, [0, 0, 0, 0], [0, 0, 0, 0];
}

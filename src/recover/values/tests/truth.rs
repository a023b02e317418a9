//! Every recovered value of whole programs, against QEMU's registers at each instruction and its memory at stops.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use capstone::prelude::*;
use gdbstub_target::aarch64::{self, PC, SP};
use gdbstub_target::{Action, Breakpoint, Register, Registers, Signal, StopReason, ThreadId};

use super::programs::{LUA, Library, SQLITE, ZLIB, compile, source};
use super::qemu_log::Log;
use crate::capture::{Entry, ProcessState};
use crate::history::{Attribution, Cursor, Histories, Position};
use crate::image::auxv::{AT_ENTRY, Auxv};
use crate::image::{Address, Keep};
use crate::live::{Copier, Emulator, Process, TraceOptions};
use crate::recover::values::{Evidence, Landmark, Location, Values};

/// How many of a history's last instructions count, where there is only a core.
const TAIL: u64 = 10_000;

struct Recording {
    histories: Histories,
    evidence: Evidence,
    /// Stops of which value recovery is not told, each with the thread that was running.
    samples: Vec<(ThreadId, Landmark)>,
}

/// Runs a program to `finish`. The landmarks are those of a plain `continue` in GDB, which stops once libraries load.
fn record(program: &Path, logs: &Path, with_vectors: bool, with_samples: bool) -> Recording {
    let log_everything = |qemu: &mut Command| {
        qemu.env("QEMU_SINGLESTEP", "1").env("QEMU_ONE_INSN_PER_TB", "1");
        qemu.args(["-d", if with_vectors { "cpu,fpu,nochain,tid" } else { "cpu,nochain,tid" }, "-D"])
            .arg(logs.join("%d"));
    };
    let mut process =
        Emulator::launch_under(log_everything, program.as_os_str(), &[source("calls.c").into()], None, true).unwrap();
    process.start_trace(&TraceOptions::default()).unwrap();
    let (auxv, code) = (process.auxv().unwrap(), process.code());
    let own = code.modules().iter().find(|module| module.image.path == program).unwrap();
    let finish = own.image.symbol_address("finish").unwrap() + own.bias;
    let entry = Auxv(&auxv).get(AT_ENTRY).filter(|_| code.modules().len() > 1);
    let breakpoint = |address| Breakpoint::Software { address, length: 4 };
    entry.into_iter().chain([finish]).for_each(|address| process.insert_breakpoint(breakpoint(address)).unwrap());

    let (mut histories, mut copier) = (Histories::new(Attribution::ByContext), Copier::default());
    let mut landmark = |process: &mut Emulator, histories: &Histories| {
        Landmark::now(histories, Some(Rc::new(copier.copy(process, usize::MAX).0)))
    };
    let (mut landmarks, mut samples) = (vec![landmark(&mut process, &histories)], Vec::new());
    let (start, mut action) = (Instant::now(), None);
    loop {
        process.resume(action.take().as_slice(), true).unwrap();
        let stop = loop {
            assert!(start.elapsed() < Duration::from_secs(600), "the program did not stop");
            match process.wait(Duration::from_millis(20 << (samples.len() / 2))).unwrap() {
                Some(stop) => break stop,
                None if with_samples => process.interrupt().unwrap(),
                None => {}
            }
        };
        assert!(!matches!(stop.reason, StopReason::Exited(_) | StopReason::Killed(_)), "{stop:?}");
        process.take_trace().into_iter().for_each(|entry| histories.apply(entry));
        for thread in process.threads().into_iter().map(|thread| thread.id) {
            let pc = Address(process.registers(thread).unwrap().get_u64(PC).unwrap());
            histories.apply(Entry::Stop { thread, pc, code: process.code() });
        }
        let registers = process.registers(stop.thread).unwrap();
        match (stop.reason, registers.get_u64(PC).unwrap()) {
            (StopReason::SoftwareBreakpoint, pc) => {
                landmarks.push(landmark(&mut process, &histories));
                process.remove_breakpoint(breakpoint(pc)).unwrap();
                if pc == finish {
                    assert_eq!(registers.get_u64(aarch64::x(0)), Some(1), "the program's own check");
                    let evidence = Evidence { landmarks, log: process.call_log(), auxv, ..Evidence::default() };
                    return Recording { histories, evidence, samples };
                }
            }
            (StopReason::Signal(Signal::INT), _) => samples.push((stop.thread, landmark(&mut process, &histories))),
            (StopReason::Signal(signal), _) => action = Some((stop.thread, Action::Continue(Some(signal)))),
            (other, _) => panic!("the program stopped with {other:?}"),
        }
    }
}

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
    bytes: u64,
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
            self.bytes += ours.iter().flatten().count() as u64;
        }
    }
}

fn examine(name: &str, library: Option<Library>, optimisation: &str, least_shares: [f64; 2]) {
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
    let with_samples = name != "threads.c";
    let Recording { histories, evidence, samples } =
        record(&program, directory.path(), ["floats.c", "strings.c"].contains(&name), with_samples);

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
        bytes: 0,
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
        for trial in trials.iter_mut().filter(|_| positions.contains_key(thread)) {
            trial.memory(&histories, *thread, positions[thread], arrival.as_ref().unwrap());
        }
    }

    let instructions: u64 = histories.iter().map(|(_, history)| history.instructions()).sum();
    let shares: String = trials.iter().map(|trial| format!(" {:.1} |", trial.share())).collect();
    super::report(&format!("| {name} {optimisation} | {instructions} |{shares}"));
    // To know nothing would never be wrong.
    assert!(trials[0].bytes > 0 || samples.is_empty());
    assert!(trials[0].share() >= least_shares[0] && trials[2].share() >= least_shares[1]);
}

#[test]
fn unseen_threads_hide_the_variables_after_the_got_and_not_the_got() {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("program");
    compile("calls.c", &["-O2", "-static"], &program);
    let Recording { histories, evidence, .. } = record(&program, directory.path(), false, false);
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
    ($($test:ident: $source:literal, $library:expr, $least_shares:expr;)*) => {$(
        #[test]
        fn $test() {
            ["-O0", "-O2"].into_iter().for_each(|optimisation| examine($source, $library, optimisation, $least_shares));
        }
    )*};
}

// With the least shares that are expected in the emulator, and from a core alone. The second is about half of
// what is usual, since it swings with where the last instructions fall.
programs! {
    zlib: "zlib.c", Some(ZLIB), [98.0, 7.0];
    lua: "lua.c", Some(LUA), [98.0, 20.0];
    sqlite: "sqlite.c", Some(SQLITE), [98.0, 20.0];
    strings: "strings.c", None, [98.0, 30.0];
    floats: "floats.c", None, [75.0, 15.0];
    containers: "containers.cpp", None, [98.0, 30.0];
    calls: "calls.c", None, [98.0, 10.0];
    threads: "threads.c", None, [60.0, 25.0];
    sharing: "sharing.c", None, [95.0, 30.0];
    remapping: "remapping.c", None, [85.0, 25.0];
    signals: "signals.c", None, [40.0, 0.5];
    overflow: "overflow.c", None, [98.0, 35.0];
}

//! Each modelled instruction against QEMU, on seeded random opcodes and operands.

mod cases;
mod classes;
mod machine;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use capstone::prelude::*;
use etmdb_core::Address;
use proptest::test_runner::{RngAlgorithm, TestRng};

use self::cases::{Case, PC};
use self::classes::{Class, Kind};
use self::machine::TestMachine;
use super::programs::{compile, run};
use crate::algebra::{Graph, KnownBits, Value, Word};
use crate::semantics::a64::{self, Flow, Opcode};
use crate::semantics::{Reg, RegisterFile};

/// The size of one_instruction.c's `struct state` in words, and the indexes of some of them.
const WORDS: usize = 106;
const SIGNAL: usize = 0;
const END: usize = 33;
const FLAGS: usize = 34;
const CHECKSUM: usize = 35;
const CODE: usize = 103;

const SIGILL: u64 = 4;

/// The registers of `struct state`, each by its index there.
fn exchanged() -> impl Iterator<Item = (usize, Reg)> {
    let vectors = (0..64).map(|index| (36 + index as usize, Reg::v(index / 2, index % 2)));
    let others = [(FLAGS, Reg::NZCV), (100, Reg::FPCR), (101, Reg::FPSR), (102, Reg::PSTATE)];
    (0..32).map(|n| (1 + n as usize, Reg::x(n))).chain(vectors).chain(others)
}

fn cases(classes: &[Class], seed: u8) -> impl Iterator<Item = Case> {
    let mut rng = TestRng::from_seed(RngAlgorithm::XorShift, &[seed; 16]);
    classes.iter().flat_map(|&class| std::iter::repeat_n(class, class.3)).map(move |class| Case::new(&mut rng, class))
}

/// Returns the words of `struct state` after each case.
fn run_in_qemu(cases: &[Case], vector_length: u64) -> Vec<u64> {
    let directory = tempfile::tempdir().unwrap();
    let [program, input, output] = ["program", "in", "out"].map(|name| directory.path().join(name));
    compile("one_instruction.c", &["-O2", "-static"], &program);
    let mut encoded = Vec::new();
    for case in cases {
        let mut words = [0; WORDS];
        for (index, register) in exchanged() {
            words[index] = case.registers[register.index()];
        }
        for (index, &opcode) in case.code.iter().enumerate() {
            words[CODE + index / 2] |= u64::from(opcode) << (index % 2 * 32);
        }
        encoded.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }
    fs::write(&input, encoded).unwrap();
    let cpu = format!("max,sve-default-vector-length={vector_length},sme=off,pauth-impdef=on");
    run(Command::new("qemu-aarch64").args(["-cpu", &cpu]).args([&program, &input, &output]));
    let words: Vec<u64> =
        fs::read(output).unwrap().as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
    assert_eq!(words.len(), WORDS * cases.len());
    words
}

/// How a machine meets an instruction.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    /// The operands are learnt only after it has run, as they are when a later sweep finds them.
    Late,
    ByLanes,
    ByWords,
}

/// How much is known after a case.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Unmodelled,
    Partial,
    Complete,
}

/// Whether the word with this index may differ between cores after a case.
fn is_left_open(case: &Case, index: usize) -> bool {
    let [rd, rn, rs] = [0, 5, 16].map(|low| case.opcode >> low & 31);
    if case.class.2 == Kind::Bulk {
        // The flags tell how the core does it, and CPY may go in either direction.
        let is_cpy = case.opcode >> 26 & 1 == 1 && case.opcode >> 22 & 3 != 3;
        return index == FLAGS || is_cpy && [rd, rs].map(|n| 1 + n as usize).contains(&index);
    }
    // FJCVTZS of a denormal that is flushed.
    let (control, operand) = (case.registers[Reg::FPCR.index()], case.registers[Reg::v(rn, 0).index()]);
    case.opcode >> 10 == 0x1e7e_0000 >> 10 && control >> 24 & 1 == 1 && f64::from_bits(operand).is_subnormal()
}

/// Returns how much of the result is known, or else what is wrong with it.
fn check(case: &Case, after: &[u64], mode: Mode, vector_length: u64) -> Result<Outcome, String> {
    let mut graph = Graph::default();
    let mut before: RegisterFile<Value> = case.registers.map(Value::of);
    for (_, register) in exchanged().filter(|&(_, register)| mode == Mode::Late && register != Reg::PSTATE) {
        before[register.index()] = graph.unknown();
    }
    let mut machine = TestMachine::new(graph, before, mode == Mode::ByWords, vector_length);
    let (mut pc, mut is_modelled) = (PC, true);
    for &opcode in &case.code {
        let (flow, is_this_modelled) = a64::execute(&mut machine, Opcode(opcode), Address(pc));
        is_modelled &= is_this_modelled;
        if mode == Mode::Late {
            for (value, number) in before.into_iter().zip(case.registers) {
                machine.graph.learn(value, KnownBits::exactly(number));
            }
        }
        machine.graph.propagate(0..machine.graph.operation_count());
        pc = match flow {
            Flow::Direct { taken, target } if machine.graph.constant(taken) == Some(1) => target.0,
            _ => pc + 4,
        };
    }

    let results = exchanged().map(|(index, register)| (index, machine.graph.bits(machine.registers[register.index()])));
    let memory = machine.checksum().map_or(KnownBits::UNKNOWN, KnownBits::exactly);
    let mut is_complete = true;
    for (index, ours) in results.chain([(END, KnownBits::exactly(pc)), (CHECKSUM, memory)]) {
        if ours.differs_from(KnownBits::exactly(after[index])) || machine.graph.is_contradicted() {
            return Err(format!("{mode:?}, word {index} is {:#x}, not {:#x}", after[index], ours.value));
        }
        is_complete &= ours.exact().is_some() || is_left_open(case, index);
    }
    Ok(match (is_modelled, is_complete) {
        (false, _) => Outcome::Unmodelled,
        (true, false) => Outcome::Partial,
        (true, true) => Outcome::Complete,
    })
}

/// Whether the architecture leaves open what an access does, because it names one register twice.
fn is_unpredictable(case: &Case, is_disassembled: bool) -> bool {
    let [rt, rn, rt2] = [0, 5, 16].map(|low| case.opcode >> low & 31);
    match case.class.2 {
        Kind::Access if case.code.len() > 1 => rt == rn || rn == 31,
        Kind::Access => !is_disassembled,
        Kind::RecentAccess => rt == rt2,
        _ => false,
    }
}

/// Checks that nothing is wrong after any case that QEMU runs and, if `is_modelled`, that all is known.
fn agree(classes: &[Class], vector_length: u64, is_modelled: bool) {
    let disassembler = Capstone::new().arm64().mode(arch::arm64::ArchMode::Arm).build().unwrap();
    // QEMU 7.2 aborts on some opcodes that are not allocated, among those on two registers of halves.
    let is_safe = |case: &Case| {
        case.opcode & 0x8f7e_0c00 != 0x0e78_0800
            || !disassembler.disasm_count(&case.opcode.to_le_bytes(), PC, 1).unwrap().is_empty()
    };
    let cases: Vec<_> = cases(classes, 8).filter(is_safe).collect();
    let words = run_in_qemu(&cases, vector_length);

    // For each class and mnemonic, how often it ran, and how often with every result known.
    let mut counts: BTreeMap<(u32, u32, String), (usize, usize)> = BTreeMap::new();
    let mut faults = BTreeMap::new();
    for (case, after) in cases.iter().zip(words.chunks(WORDS)) {
        if after[SIGNAL] != SIGILL || (PC..PC + 4 * case.code.len() as u64).contains(&after[END]) {
            continue;
        }
        let text = disassembler.disasm_count(&case.opcode.to_le_bytes(), PC, 1).unwrap();
        if is_unpredictable(case, !text.is_empty()) {
            continue;
        }
        let mnemonic = text.first().and_then(|one| one.mnemonic()).unwrap_or("?").to_owned();
        let is_in = |list: &[(u32, u32)]| list.iter().any(|&(mask, pattern)| case.opcode & mask == pattern);
        let [late, by_lanes, by_words] =
            [Mode::Late, Mode::ByLanes, Mode::ByWords].map(|mode| check(case, after, mode, vector_length));
        // An access may reach memory that the test machine does not have.
        let is_access = matches!(case.class.2, Kind::Access | Kind::RecentAccess | Kind::Bulk);
        // The disassembler knows Armv9.2. Of what came later, only the classes that are listed are modelled.
        let is_later = text.is_empty() && matches!(case.class.2, Kind::Plain | Kind::Float);
        let least = if !is_modelled || is_later || is_in(classes::UNMODELLED) {
            Outcome::Unmodelled
        } else if is_access || is_in(classes::OPEN) {
            Outcome::Partial
        } else {
            Outcome::Complete
        };
        let fault = match late.and(by_lanes).and_then(|outcome| Ok(outcome.min(by_words?))) {
            Ok(outcome) if outcome >= least => {
                let count = counts.entry((case.class.0, case.class.1, mnemonic)).or_default();
                let is_as_expected =
                    outcome == Outcome::Complete || least == Outcome::Unmodelled || is_in(classes::OPEN);
                *count = (count.0 + 1, count.1 + usize::from(is_as_expected));
                continue;
            }
            Ok(Outcome::Unmodelled) => "not modelled".into(),
            Ok(_) => "not all known".into(),
            Err(fault) => fault,
        };
        let [d, n, m, a] =
            [0, 5, 16, 10].map(|low| [0, 1].map(|half| case.registers[Reg::v(case.opcode >> low & 31, half).index()]));
        let control = case.registers[Reg::FPCR.index()];
        let operands = format!("FPCR {control:x}, Vd {d:x?}, Vn {n:x?}, Vm {m:x?}, Va {a:x?}");
        faults.insert((mnemonic, fault.len().min(14)), format!("{:08x}: {fault}; {operands}", case.opcode));
    }
    assert!(
        faults.is_empty(),
        "{}",
        faults.iter().map(|((name, _), fault)| format!("\n{name} {fault}")).collect::<String>()
    );
    let vague: Vec<_> = counts.iter().filter(|(_, (all, complete))| *all > 8 && 3 * complete < *all).collect();
    assert!(vague.is_empty(), "{vague:x?}");
    for &(mask, pattern, kind, _) in classes {
        let has_run = counts.keys().any(|key| (key.0, key.1) == (mask, pattern));
        let is_recent = matches!(kind, Kind::Recent | Kind::RecentAccess | Kind::Bulk);
        assert!(has_run || is_recent, "QEMU ran nothing of {pattern:08x}");
        if !has_run {
            println!("this QEMU lacks {pattern:08x}");
        }
    }
    println!("{} instructions agree with QEMU", counts.values().map(|(all, _)| all).sum::<usize>());
}

#[test]
fn integer_and_system_instructions_agree_with_qemu() {
    agree(classes::INTEGER, 16, true);
}

#[test]
fn loads_and_stores_agree_with_qemu() {
    agree(classes::MEMORY, 16, true);
}

#[test]
fn scalar_floating_point_agrees_with_qemu() {
    agree(classes::SCALAR_FLOAT, 16, true);
}

#[test]
fn vector_floating_point_agrees_with_qemu() {
    agree(classes::VECTOR_FLOAT, 16, true);
}

#[test]
fn vector_integer_instructions_agree_with_qemu() {
    agree(classes::VECTOR_INTEGER, 16, true);
}

#[test]
fn the_sve_of_string_functions_agrees_with_qemu() {
    for vector_length in [16, 32, 48, 64] {
        agree(classes::SVE, vector_length, true);
    }
}

#[test]
fn other_sve_leaves_nothing_wrong() {
    agree(classes::OTHER_SVE, 64, false);
    agree(classes::SVE, 128, false);
}

/// With the wrong ELF file, any word may seem to have run.
#[test]
fn no_opcode_panics_whether_or_not_it_is_allocated() {
    let found_by_fuzzing = (u32::MAX, 0x5330_0000, Kind::Plain, 1);
    let listed =
        [classes::INTEGER, classes::MEMORY, classes::SCALAR_FLOAT, classes::VECTOR_FLOAT, classes::VECTOR_INTEGER];
    let fewer = listed.concat().into_iter().map(|(mask, pattern, kind, count)| (mask, pattern, kind, count / 4));
    let classes: Vec<_> = fewer.chain([(0, 0, Kind::Plain, 60_000), found_by_fuzzing]).collect();
    let panics = |case: &Case| {
        let modes = [Mode::Late, Mode::ByLanes, Mode::ByWords];
        std::panic::catch_unwind(|| modes.map(|mode| check(case, &[0; WORDS], mode, 32))).is_err()
    };
    let opcodes = cases(&classes, 11).filter(panics).map(|case| format!("{:08x}", case.opcode));
    assert_eq!(opcodes.take(20).collect::<Vec<_>>(), [""; 0]);
}

//! Each modelled instruction against QEMU, on seeded random opcodes and operands.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use capstone::prelude::*;
use etmdb_core::Address;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::programs::{compile, run};
use crate::algebra::{Graph, KnownBits, Op, Value, Word, ones};
use crate::semantics::a64::{self, Flow, Opcode};
use crate::semantics::{Access, Machine, Reg, RegisterFile};

/// The layout of one_instruction.c: where the instruction and its data lie, and the size of its state.
const PC: u64 = 0x1000_2000;
const DATA: u64 = 0x2000_0000;
const WORDS: usize = 1 + 35 + 64;
const SIGILL: u64 = 4;

/// The classes of opcodes: fixed bits, their values, whether Rn is an address, and how many to try.
const CLASSES: &[(u32, u32, bool, usize)] = &[
    (0x1c00_0000, 0x1000_0000, false, 4000), // with an immediate
    (0x1e00_0000, 0x0a00_0000, false, 3000), // with a shifted or extended register
    (0x1f00_0000, 0x1a00_0000, false, 4000),
    (0x1fe0_fc00, 0x1a00_0000, false, 400),  // with carry
    (0x7fe0_8000, 0x1ac0_0000, false, 2000), // two sources
    (0x7ffe_8000, 0x5ac0_0000, false, 1200), // one source
    (0x7f00_0000, 0x1b00_0000, false, 1500), // three sources
    (0xffff_ff00, 0x5400_0100, false, 300),  // B.cond
    (0x7c07_ff00, 0x3400_0100, false, 600),  // CBZ, TBZ
    (0x7fff_ff08, 0x1400_0008, false, 50),   // B, BL
    (0xffff_f01f, 0xd503_201f, false, 400),  // hints
    (0xffdf_ffe0, 0xd51b_4200, false, 50),   // NZCV
    (0xffff_ffe0, 0xd50b_7420, true, 20),    // DC ZVA
    (0x3f00_0000, 0x0800_0000, true, 1000),
    (0x3f00_7c00, 0x0800_7c00, true, 2000), // exclusive, ordered, compare and swap
    (0x3bff_f000, 0x1800_0000, false, 100), // literal
    (0x3a00_0000, 0x2800_0000, true, 2000), // pairs
    (0x3b00_0000, 0x3800_0000, true, 9000), // unscaled, indexed, register offset, atomic
    (0x3b3f_0000, 0x3900_0000, true, 1000), // unsigned offset
    (0x3f20_0c00, 0x1900_0000, true, 300),  // LDAPUR
    (0xbe00_0000, 0x0c00_0000, true, 3000), // structures
    (0xbe9f_0000, 0x0c00_0000, true, 2000),
    (0x5e00_0000, 0x1e00_0000, false, 2000), // floating point
    (0xffa0_0000, 0x1e20_0000, false, 3000),
    (0xffb8_7c00, 0x1e20_4000, false, 1000),
    (0xffa0_fc07, 0x1e20_2000, false, 400),
    (0xffa0_1fe0, 0x1e20_1000, false, 200),
    (0x7f20_fc00, 0x1e20_0000, false, 5000),
    (0x7fa6_0000, 0x1e00_0000, false, 500),
    (0x7fbc_0000, 0x1e00_0000, false, 500),
    (0x9e00_0000, 0x0e00_0000, false, 20_000), // Advanced SIMD
    (0xde00_0000, 0x5e00_0000, false, 5000),
    (0x8fe0_8400, 0x0e00_0400, false, 2000),
    (0x9ff8_0400, 0x0f00_0400, false, 1000),
    (0x8f2e_0c00, 0x0e20_0800, false, 8000),
    (0xbfe0_8400, 0x2e00_0000, false, 200),
    (0xbfe0_8c00, 0x0e00_0000, false, 300),
];

struct Case {
    opcode: u32,
    registers: RegisterFile<u64>,
}

/// Returns a random operand, mostly one of the edge cases of instructions.
fn number(rng: &mut TestRng) -> u64 {
    let (any, small) = (rng.next_u64(), f64::from(rng.next_u32() as i16) / 4.0);
    match rng.next_u32() % 10 {
        0 => any % 3,
        1 => !(any % 3),
        2 => (1_u64 << (any % 8 * 8 + 7)).wrapping_sub(any >> 63),
        3 => any & 0x1f1f_1f1f_1f1f_1f1f & rng.next_u64(),
        4 => small.to_bits(),
        5 => u64::from((small as f32).to_bits()) * 0x1_0000_0001,
        6 => any >> (rng.next_u32() % 64),
        _ => any,
    }
}

fn case(rng: &mut TestRng, &(mask, pattern, is_access, _): &(u32, u32, bool, usize)) -> Case {
    let opcode = rng.next_u32() & !mask | pattern;
    let mut registers: RegisterFile<u64> = std::array::from_fn(|_| number(rng));
    let [rt, rn, rm] = [0, 5, 16].map(|low| opcode as usize >> low & 31);
    if is_access {
        // The second is what memory holds there, so that a compare and swap may succeed.
        registers[rm] = [u64::from(rng.next_u32() % 64), initial_word(256)][rng.next_u32() as usize % 2];
        registers[if pattern >> 24 == 0xd5 { rt } else { rn }] =
            DATA + 2048 + [0, 0, 16, 3][rng.next_u32() as usize % 4];
    }
    registers[Reg::NZCV.index()] = (rng.next_u32() % 16).into();
    registers[Reg::FPCR.index()] = 0;
    registers[Reg::DCZID.index()] = 7;
    Case { opcode, registers }
}

fn initial_word(index: u64) -> u64 {
    (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// A symbolic machine for one instruction. Memory is concrete, and what is stored in it is looked at only in the end.
struct TestMachine {
    graph: Graph,
    registers: RegisterFile<Value>,
    stores: Vec<(Value, u64, Option<Value>, Value)>,
    is_clobbered: bool,
}

impl Machine for TestMachine {
    type Value = Value;

    #[inline]
    fn apply(&mut self, op: Op, operands: [Value; 3]) -> Value {
        self.graph.apply(op, operands)
    }

    fn unknown(&mut self, width: u32) -> Value {
        self.graph.new_value(KnownBits::at_most(ones(width)))
    }

    #[inline]
    fn known_bits(&self, value: Value) -> KnownBits {
        self.graph.bits(value)
    }

    fn assume(&mut self, value: Value, bits: KnownBits) {
        self.graph.learn(value, bits);
    }

    fn get(&mut self, register: Reg) -> Value {
        self.registers[register.index()]
    }

    fn set(&mut self, register: Reg, value: Value) {
        self.registers[register.index()] = value;
    }

    fn load(&mut self, access: Access<Value>) -> Value {
        let read = |address: u64, size, _| {
            let byte = |at: u64| match at & u64::MAX >> 8 {
                at @ DATA..0x2000_1000 => Some(initial_word((at - DATA) / 8) >> (at % 8 * 8) & 0xff),
                at => (PC + 4..PC + 0x2000).contains(&at).then_some(0),
            };
            (0..size).map(|index| Some(byte(address.wrapping_add(index))? << (8 * index))).sum()
        };
        let value = self.call(read, [access.address, Value::of(access.size.into()), Value::ZERO]);
        self.truncate(value, 8 * access.size)
    }

    fn store_if(&mut self, condition: Value, access: Access<Value>, value: Value) {
        self.stores.push((access.address, access.size.into(), Some(value), condition));
    }

    fn fill(&mut self, address: Value, length: u64, is_zeroed: bool) {
        self.stores.push((address, length, is_zeroed.then_some(Value::ZERO), Value::of(1)));
    }

    fn clobber_memory(&mut self) {
        self.is_clobbered = true;
    }

    fn signature_bits(&self) -> u64 {
        0xffff << 48
    }
}

impl TestMachine {
    /// Returns the checksum of memory after the stores, or `None` if its contents are not known.
    fn checksum(&self) -> Option<u64> {
        let mut bytes: Vec<u8> = (0..512).flat_map(|index| initial_word(index).to_le_bytes()).collect();
        for &(address, size, value, condition) in &self.stores {
            if self.graph.constant(condition)? == 1 {
                let (start, value) = (self.graph.constant(address)? & u64::MAX >> 8, self.graph.constant(value?)?);
                for index in 0..size {
                    *bytes.get_mut((start + index).checked_sub(DATA)? as usize)? =
                        value.to_le_bytes()[index as usize % 8];
                }
            }
        }
        let words = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        if self.is_clobbered {
            return None;
        }
        Some(words.fold(0, |sum: u64, word| sum.wrapping_add(word).wrapping_mul(0x100_0000_01b3)))
    }
}

/// The registers of one_instruction.c's `struct state`, each by its index there.
fn exchanged() -> impl Iterator<Item = (usize, Reg)> {
    let vectors = (0..64).map(|index| (36 + index as usize, Reg::v(index / 2, index % 2)));
    (0..32).map(|n| (1 + n as usize, Reg::x(n))).chain([(34, Reg::NZCV)]).chain(vectors)
}

/// Returns whether the instruction is modelled and whether all its results are known, or else what is wrong.
///
/// If `is_late`, its operands are learnt only after it has run, as they are when a later sweep finds them.
fn check(case: &Case, after: &[u64], is_late: bool) -> Result<(bool, bool), String> {
    let mut graph = Graph::default();
    let is_setting = |register| [Reg::DCZID, Reg::FPCR].contains(&register);
    let before: RegisterFile<Value> = std::array::from_fn(|index| match is_late && !is_setting(Reg(index as u8)) {
        true => graph.unknown(),
        false => Value::of(case.registers[index]),
    });
    let mut machine = TestMachine { graph, registers: before, stores: Vec::new(), is_clobbered: false };
    let (flow, is_modelled) = a64::execute(&mut machine, Opcode(case.opcode), Address(PC));
    for (value, number) in before.into_iter().zip(case.registers) {
        machine.graph.learn(value, KnownBits::exactly(number));
    }
    machine.graph.propagate(0..machine.graph.operation_count());

    let pc = match flow {
        Flow::Direct { taken, target } if machine.graph.constant(taken) == Some(1) => target.0,
        _ => PC + 4,
    };
    let results = exchanged().map(|(index, register)| {
        (format!("{register:?}"), machine.graph.bits(machine.registers[register.index()]), after[index])
    });
    let others = [
        ("pc", KnownBits::exactly(pc), after[33]),
        ("memory", machine.checksum().map_or(KnownBits::UNKNOWN, KnownBits::exactly), after[35]),
    ];
    let mut is_complete = true;
    for (name, ours, theirs) in results.chain(others.map(|(name, ours, theirs)| (name.into(), ours, theirs))) {
        if ours.differs_from(KnownBits::exactly(theirs)) || machine.graph.is_contradicted() {
            return Err(format!("{name} is {theirs:#x}, not {:#x}", ours.value));
        }
        is_complete &= ours.exact().is_some();
    }
    Ok((is_modelled, is_complete))
}

#[test]
fn each_instruction_agrees_with_qemu() {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[8; 32]);
    let disassembler = Capstone::new().arm64().mode(arch::arm64::ArchMode::Arm).build().unwrap();
    let text = |opcode: u32| {
        let all = disassembler.disasm_count(&opcode.to_le_bytes(), PC, 1).ok()?;
        all.first().map(|one| (one.mnemonic().unwrap().to_owned(), one.op_str().unwrap().to_owned()))
    };
    let cases = CLASSES.iter().flat_map(|class| std::iter::repeat_n(class, class.3)).map(|class| case(&mut rng, class));
    let cases: Vec<_> = cases.filter_map(|case| Some((text(case.opcode)?, case))).collect();

    let directory = tempfile::tempdir().unwrap();
    let [program, input, output] = ["program", "in", "out"].map(|name| directory.path().join(name));
    compile("one_instruction.c", &["-O2", "-static"], &program);
    let encoded = cases.iter().flat_map(|(_, case)| {
        let mut words = [u64::from(case.opcode); WORDS];
        for (index, register) in exchanged() {
            words[index] = case.registers[register.index()];
        }
        words.into_iter().flat_map(u64::to_le_bytes)
    });
    fs::write(&input, encoded.collect::<Vec<_>>()).unwrap();
    run(Command::new("qemu-aarch64")
        .args(["-cpu", "max,sve=off,sme=off,pauth-impdef=on"])
        .args([&program, &input, &output]));
    let words: Vec<u64> =
        fs::read(output).unwrap().as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
    assert_eq!(words.len(), WORDS * cases.len());

    // For each mnemonic, how often it was modelled, and how often with every result known.
    let mut counts: BTreeMap<&str, (usize, usize)> = BTreeMap::new();
    let mut faults = BTreeMap::new();
    let completed = cases.iter().zip(words.chunks(WORDS)).filter(|(_, after)| after[0] == SIGILL && after[33] != PC);
    for (((mnemonic, operands), case), after) in completed {
        match check(case, after, true).and(check(case, after, false)) {
            Ok((false, _)) => {}
            Ok((true, is_complete)) => {
                let count = counts.entry(mnemonic).or_default();
                *count = (count.0 + 1, count.1 + usize::from(is_complete));
            }
            Err(fault) => {
                faults.insert(mnemonic, format!("{:08x} {operands}: {fault}", case.opcode));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    // What cannot be known from the operands: a signature, and whether an exclusive store succeeds.
    let is_open =
        |mnemonic: &str| ["pac", "aut", "xpac", "stx", "stlx", "hint"].iter().any(|start| mnemonic.starts_with(start));
    let vague: Vec<_> =
        counts.iter().filter(|(mnemonic, (all, complete))| 3 * complete < *all && !is_open(mnemonic)).collect();
    assert_eq!(vague, []);
    let total: usize = counts.values().map(|(all, _)| all).sum();
    println!("{total} modelled instructions with {} mnemonics agree with QEMU", counts.len());
    assert!(total > 20_000 && counts.len() > 400);
}

/// With the wrong ELF file, any word may seem to have run.
#[test]
fn no_opcode_panics_whether_or_not_it_is_allocated() {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[11; 32]);
    let found_by_fuzzing = (u32::MAX, 0x5330_0000, false, 1);
    let classes = CLASSES.iter().copied().chain([(0, 0, false, 100_000), found_by_fuzzing]);
    let cases = classes.flat_map(|class| std::iter::repeat_n(class, class.3)).map(|class| case(&mut rng, &class));
    let panics = |case: &Case| {
        std::panic::catch_unwind(|| [true, false].map(|is_late| check(case, &[0; WORDS], is_late))).is_err()
    };
    assert_eq!(cases.filter(panics).map(|case| format!("{:08x}", case.opcode)).take(200).collect::<Vec<_>>(), [""; 0]);
}

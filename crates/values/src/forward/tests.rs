//! The two ways to run an instruction against each other, and memory against a plain array.

use std::collections::BTreeMap;

use bytes::Bytes;
use capstone::prelude::{BuildsCapstone, Capstone, arch};
use etmdb_core::Address;
use etmdb_image::AddressSpace;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};

use super::blocks::LoweredCode;
use super::loss::{Cause, Loss};
use super::memory::{Contents, Memory, Source, UNTAGGED};
use super::partial::{PartialMachine, Processor};
use super::registers::RegisterSet;
use crate::algebra::{KnownBits, Word};
use crate::path::Moment;
use crate::semantics::a64::{self, Flow, Opcode};
use crate::semantics::{Reg, RegisterFile};
use crate::state::PageCounter;

pub const PC: Address = Address(0x40_0000);
pub const LOSS: Loss = Loss { moment: Moment(7), cause: Cause::Instruction };
/// The memory from address zero that has random bytes.
pub const DATA: u64 = 0x4000;

pub fn memory(source: Source) -> Memory {
    Memory::new(Contents::new(source, &PageCounter::default()))
}

/// Returns registers of which many point into the data, and some are at the edges of a type.
pub fn random_registers(random: &mut TestRng) -> RegisterFile<KnownBits> {
    let mut file = std::array::from_fn(|_| {
        let value = random.next_u64();
        KnownBits::exactly(match value % 8 {
            0..4 => (value >> 8) % DATA,
            4 => [0, 1, u64::MAX, 1 << 63, 1 << 31, 0xffff_ffff][(value >> 8) as usize % 6],
            _ => random.next_u64(),
        })
    });
    file[Reg::NZCV.index()] = KnownBits::exactly(random.next_u64() % 16);
    file[Reg::FPCR.index()] = KnownBits::exactly(0);
    file
}

/// Returns any instruction that Capstone knows, often with one register in several places.
pub fn random_opcode(random: &mut TestRng, disassembler: &Capstone) -> u32 {
    loop {
        let opcode = random.next_u32() & if random.next_u32().is_multiple_of(2) { !0x001e_03de } else { u32::MAX };
        if !disassembler.disasm_count(&opcode.to_le_bytes(), 0, 1).unwrap().is_empty() {
            return opcode;
        }
    }
}

pub fn disassembler() -> Capstone {
    Capstone::new().arm64().mode(arch::arm64::ArchMode::Arm).build().unwrap()
}

fn run_partial(opcode: u32, registers: &mut RegisterSet, memory: &mut Memory) -> Option<Address> {
    run_partial_at(PC, opcode, registers, memory)
}

/// Runs an instruction on the partial machine, and returns where it goes if that is known.
pub fn run_partial_at(pc: Address, opcode: u32, registers: &mut RegisterSet, memory: &mut Memory) -> Option<Address> {
    let processor = Processor { signature_bits: 0, system_registers: BTreeMap::new() };
    let mut machine = PartialMachine {
        registers,
        memory,
        processor: &processor,
        moment: Moment(0),
        exclusive_status: None,
        clock_word: &|_| None,
    };
    match a64::execute(&mut machine, Opcode(opcode), pc).0 {
        Flow::Direct { taken, target } => taken.constant().map(|taken| if taken == 1 { target } else { pc + 4 }),
        Flow::Indirect(target) => target.bits.exact_within(UNTAGGED).map(Address),
        Flow::Next | Flow::SystemCall => Some(pc + 4),
    }
}

/// Makes two memories with the same random data, in which some words are unknown.
pub fn twin_memories(random: &mut TestRng) -> [Memory; 2] {
    let bytes: Bytes = (0..DATA).map(|_| random.next_u32() as u8).collect();
    [(); 2].map(|()| {
        let mut memory = memory(Source::Zero);
        memory.overwrite(0..DATA, &Source::Buffer { bytes: bytes.clone(), base: 0 });
        for start in (0..DATA).step_by(200) {
            memory.overwrite(start..start + 3, &Source::Lost(LOSS));
        }
        memory
    })
}

#[test]
fn a_block_does_what_the_partial_machine_does_even_if_it_stops_halfway() {
    let (random, disassembler) = (&mut TestRng::deterministic_rng(RngAlgorithm::ChaCha), disassembler());
    let (mut blocks, mut finished, mut stopped) = (LoweredCode::new(0), 0, 0);
    for _ in 0..400 {
        let [mut fast_memory, mut slow_memory] = twin_memories(random);
        let mut opcodes = Vec::new();
        for _ in 0..500 {
            let opcode = random_opcode(random, &disassembler);
            let space = AddressSpace::of_bytes(PC, opcode.to_le_bytes().to_vec());
            blocks.use_code(&space);
            let block = blocks.get(&space, PC);
            if block.count == 0 {
                continue;
            }
            let mut slow = RegisterSet::new(&random_registers(random), LOSS);
            let mut fast = slow.clone();
            let expected = run_partial(opcode, &mut slow, &mut slow_memory);
            let next = if block.run(&mut fast, &mut fast_memory) == 1 {
                finished += 1;
                Some(block.ending.next(&fast.slots))
            } else {
                stopped += 1;
                run_partial(opcode, &mut fast, &mut fast_memory)
            };
            assert!((next, fast.to_file()) == (expected, slow.to_file()), "{opcode:08x}");
            opcodes.push(opcode);
        }
        let [fast, slow] = [fast_memory, slow_memory].map(|mut memory| memory.contents().read(0..2 * DATA, Moment(0)));
        assert!(fast == slow, "one of {opcodes:08x?}");
    }
    assert!(finished > 50_000 && stopped > 500, "{finished} blocks finished, and {stopped} stopped");
}

#[test]
fn what_is_known_from_partly_known_registers_is_true() {
    let (random, disassembler) = (&mut TestRng::deterministic_rng(RngAlgorithm::ChaCha), disassembler());
    let mut recovered = 0;
    for _ in 0..200 {
        let [mut whole_memory, mut partial_memory] = twin_memories(random);
        for _ in 0..100 {
            let (opcode, file) = (random_opcode(random, &disassembler), random_registers(random));
            let hidden = file.map(|bits| match random.next_u32() % 4 {
                0 => bits.within(!(0xff << (random.next_u32() % 57))),
                _ => bits,
            });
            let (mut whole, mut partial) = (RegisterSet::new(&file, LOSS), RegisterSet::new(&hidden, LOSS));
            let next = run_partial(opcode, &mut whole, &mut whole_memory);
            assert!(run_partial(opcode, &mut partial, &mut partial_memory).zip(next).is_none_or(|(a, b)| a == b));
            for (index, (ours, theirs)) in partial.to_file().into_iter().zip(whole.to_file()).enumerate() {
                assert!(!ours.differs_from(theirs), "{opcode:08x}, register {index}");
                recovered += usize::from(ours.exact().is_some() && hidden[index].exact().is_none());
            }
        }
        let [ours, theirs] =
            [partial_memory, whole_memory].map(|mut memory| memory.contents().read(0..DATA, Moment(0)));
        assert!(
            ours.into_iter().zip(theirs).all(|(ours, theirs)| ours.ok().zip(theirs.ok()).is_none_or(|(a, b)| a == b))
        );
    }
    assert!(recovered > 500, "{recovered}");
}

#[test]
fn a_memory_copy_within_its_source_is_unknown_until_it_ends_and_known_then() {
    // CPYP, CPYM and CPYE of [x0]!, [x1]!, x2!.
    const PARTS: [u32; 3] = [0x1d01_0440, 0x1d41_0440, 0x1d81_0440];
    for (destination, source) in [(103, 100), (100, 103), (4000, 4090)] {
        let [mut memory, _] = twin_memories(&mut TestRng::deterministic_rng(RngAlgorithm::ChaCha));
        let read = |memory: &mut Memory, start: u64| memory.contents().read(start..start + 300, Moment(0));
        let expected = read(&mut memory, source).into_iter().map(Result::ok);
        let mut file = [KnownBits::exactly(0); Reg::COUNT];
        file[..3].copy_from_slice(&[destination, source, 300].map(KnownBits::exactly));
        let mut registers = RegisterSet::new(&file, LOSS);
        for opcode in &PARTS[..2] {
            run_partial(*opcode, &mut registers, &mut memory);
            assert!(read(&mut memory, destination).iter().all(Result::is_err));
        }
        let checkpoint = memory.contents().clone();
        memory.restore(checkpoint);
        run_partial(PARTS[2], &mut registers, &mut memory);
        assert!(read(&mut memory, destination).into_iter().map(Result::ok).eq(expected));
    }
}

const PAGES: u64 = 12;
const SIZE: u64 = PAGES * 4096;

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_copy_of_memory_keeps_its_own_bytes(changes in prop::collection::vec((0..6_u8, 0..SIZE, 1..10_000_u64), 0..60)) {
        let (mut memory, mut plain, mut copies) = (memory(Source::Zero), vec![Some(0); SIZE as usize], Vec::new());
        for (number, (kind, start, length)) in (0_u8..).zip(changes) {
            let range = start..SIZE.min(start + if kind == 3 { 8 } else { length });
            let part = &mut plain[range.start as usize..range.end as usize];
            let bytes: Vec<u8> = range.clone().map(|address| address as u8 ^ number).collect();
            match kind {
                0 => {
                    part.fill(None);
                    memory.overwrite(range, &Source::Lost(LOSS));
                }
                1 => {
                    part.fill(Some(0));
                    memory.overwrite(range, &Source::Zero);
                }
                2 => {
                    part.copy_from_slice(&Vec::from_iter(bytes.iter().copied().map(Some)));
                    memory.overwrite(range, &Source::Buffer { bytes: bytes.into(), base: start });
                }
                3 => {
                    part.fill(Some(number));
                    memory.store(start, &vec![Ok(number); part.len()], Moment(0), true);
                }
                4 => {
                    let (from, to) = (start % (PAGES - 1) * 4096, length % (PAGES - 1) * 4096);
                    let moved = plain[from as usize..][..8192].to_vec();
                    plain[from as usize..][..8192].fill(None);
                    plain[to as usize..][..8192].copy_from_slice(&moved);
                    memory.move_pages(from..from + 8192, to, Moment(0));
                }
                _ => copies.push((memory.contents().clone(), plain.clone())),
            }
        }
        copies.push((memory.contents().clone(), plain));
        for (contents, plain) in copies {
            memory.restore(contents.clone());
            prop_assert!(contents.read(0..SIZE, Moment(0)).into_iter().map(Result::ok).eq(plain.iter().copied()));
            prop_assert!((0..SIZE).map(|address| memory.peek(address, Moment(0)).ok()).eq(plain));
        }
    }
}

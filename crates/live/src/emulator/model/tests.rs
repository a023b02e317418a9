//! Random control flow, encoded with random options and cut at random, decodes to itself.

use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::isa::Isa;
use etmdb_decode::{Chunk, Gap, Loss, Place};
use etmdb_image::{AddressSpace, Mapping};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Block, Exception, Model, ModelOptions};
use crate::emulator::tests::past::{Past, assert_same};

/// Far enough apart to need every form of address packet.
const BASES: [u64; 4] = [0x40_0000, 0x41_0000, 0x5000_0000, 0xffff_8000_1000];
const WORDS: usize = 160;
const NOP: u32 = 0xd503_201f;

/// An instruction, whose meaning the test knows without reading its opcode. Targets are indexes within a region.
#[derive(Clone, Copy, Debug)]
enum Instruction {
    Plain(u32),
    Jump { target: usize, link: bool },
    Conditional { target: usize, form: usize },
    Indirect { form: usize, link: bool },
    Return { form: usize },
    Isb,
    Svc,
}

impl Instruction {
    fn any() -> impl Strategy<Value = Self> {
        // NOP, ADD, LDR, DSB, WFE, PACIASP and MRS.
        let plain = [NOP, 0x9100_0400, 0xf940_0000, 0xd503_3f9f, 0xd503_205f, 0xd503_233f, 0xd53b_d040];
        prop_oneof![
            12 => proptest::sample::select(plain.to_vec()).prop_map(Self::Plain),
            3 => (0..WORDS, any::<bool>()).prop_map(|(target, link)| Self::Jump { target, link }),
            8 => (0..WORDS, 0..5usize).prop_map(|(target, form)| Self::Conditional { target, form }),
            1 => (0..2usize, any::<bool>()).prop_map(|(form, link)| Self::Indirect { form, link }),
            2 => (0..2usize).prop_map(|form| Self::Return { form }),
            1 => prop_oneof![Just(Self::Isb), Just(Self::Svc)],
        ]
    }

    fn opcode(self, index: usize) -> u32 {
        let offset = |target: usize, bits: u32| target.wrapping_sub(index) as u32 & ((1 << bits) - 1);
        match self {
            Self::Plain(opcode) => opcode,
            Self::Jump { target, link } => 0x1400_0000 | u32::from(link) << 31 | offset(target, 26),
            // B.NE, CBZ, CBNZ, TBZ and TBNZ.
            Self::Conditional { target, form } => {
                let opcode = [0x5400_0001, 0x3400_0000, 0xb500_0000, 0x3600_0000, 0xb708_0000][form];
                opcode | offset(target, if form < 3 { 19 } else { 14 }) << 5
            }
            // BR and BRAA, or BLR and BLRAA.
            Self::Indirect { form, link } => [0xd61f_0020, 0xd71f_0822][form] | u32::from(link) << 21,
            // RET and RETAA.
            Self::Return { form } => [0xd65f_03c0, 0xd65f_0bff][form],
            Self::Isb => 0xd503_3fdf,
            Self::Svc => 0xd400_0001,
        }
    }
}

/// The choices for one block.
#[derive(Clone, Debug)]
struct Move {
    longest: usize,
    taken: bool,
    /// Where an indirect branch goes, unless it is a return to the last call.
    anywhere: (usize, usize),
    interruption: Option<Interruption>,
}

#[derive(Clone, Debug)]
struct Interruption {
    /// The instruction in the block that faults. If there is none, the block completes.
    fault: usize,
    cut: bool,
    /// The thread that goes on from `anywhere`, as after a signal or a context switch.
    switch: Option<u32>,
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let interruption = (0..6usize, any::<bool>(), proptest::option::of(1..u32::MAX));
    let interruption = interruption.prop_map(|(fault, cut, switch)| Interruption { fault, cut, switch });
    (0.0..1.0f64, 0.001..0.2f64).prop_flat_map(move |(taken, interrupted)| {
        let interruption = proptest::option::weighted(interrupted, interruption.clone());
        let one = (1..8usize, proptest::bool::weighted(taken), (0..BASES.len(), 0..WORDS), interruption);
        vec(
            one.prop_map(|(longest, taken, anywhere, interruption)| Move { longest, taken, anywhere, interruption }),
            1..1500,
        )
    })
}

fn address((region, index): (usize, usize)) -> Address {
    Address(BASES[region]) + 4 * index as u64
}

fn a64(address: Address) -> Place {
    Place { address, isa: Isa::A64 }
}

fn block(start: Address, opcodes: &[u32]) -> Block {
    let code: Vec<u16> = opcodes.iter().flat_map(|&opcode| [opcode as u16, (opcode >> 16) as u16]).collect();
    Block::new(a64(start), opcodes.len() as u32, &code).unwrap()
}

/// Runs the program on `model`. Returns the chunks, and the instructions that really ran.
fn run(program: &[Instruction], moves: &[Move], mut model: Model) -> (Vec<Chunk>, Vec<(ThreadId, Address)>) {
    let opcodes: Vec<u32> = program.iter().enumerate().map(|(index, instruction)| instruction.opcode(index)).collect();
    let bytes: Vec<u8> = opcodes.iter().flat_map(|opcode| opcode.to_le_bytes()).collect();
    let code: Arc<AddressSpace> =
        AddressSpace::new(BASES.map(|base| Mapping::of_bytes(Address(base), bytes.clone().into())));

    let (mut thread, mut pc, mut calls, mut ran) = (ThreadId(1), (0, 0), Vec::new(), Vec::new());
    for step in moves {
        let (region, first) = pc;
        let plain = program[first..].iter().take_while(|instruction| matches!(instruction, Instruction::Plain(_)));
        let last = first + plain.count().min(step.longest - 1);
        let fault = step.interruption.as_ref().map(|i| first + i.fault).filter(|&fault| fault <= last);
        model.enter(thread, block(address(pc), &opcodes[first..=last]));
        if fault.is_none_or(|fault| fault == last) {
            model.reach_last();
        }
        // An SVC cannot fault.
        let fault = fault.filter(|&fault| !matches!(program[fault], Instruction::Svc));
        ran.extend((first..fault.unwrap_or(last + 1)).map(|index| (thread, address((region, index)))));

        let next = (region, last + 1);
        pc = match (fault, program[last]) {
            (Some(fault), _) => (region, fault),
            (_, Instruction::Jump { target, .. }) => (region, target),
            (_, Instruction::Conditional { target, .. }) if step.taken => (region, target),
            (_, Instruction::Return { .. }) => match calls.pop() {
                Some(caller) if step.longest > 1 => caller,
                _ => step.anywhere,
            },
            (_, Instruction::Indirect { .. }) => step.anywhere,
            _ => next,
        };
        if let (None, Instruction::Jump { link: true, .. } | Instruction::Indirect { link: true, .. }) =
            (fault, program[last])
        {
            calls.push(next);
        }
        if let Some(interruption) = &step.interruption {
            model.exception(thread, if fault.is_some() { Exception::Trap } else { Exception::Irq }, a64(address(pc)));
            if interruption.cut {
                model.cut(|| code.clone());
            }
            if let Some(next) = interruption.switch {
                thread = ThreadId(next);
                pc = step.anywhere;
            }
        }
        model.flush();
    }
    model.exception(thread, Exception::InstructionDebug, a64(address(pc)));
    model.cut(|| code.clone());
    (model.take(), ran)
}

fn programs() -> impl Strategy<Value = Vec<Instruction>> {
    // The last instruction must not fall off the end.
    vec(Instruction::any(), WORDS)
        .prop_map(|body| [body, vec![Instruction::Indirect { form: 0, link: false }]].concat())
}

fn options() -> impl Strategy<Value = ModelOptions> {
    (any::<bool>(), 40..1000usize).prop_map(|(return_stack, sync_period)| ModelOptions { return_stack, sync_period })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0xe7d4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn decodes_to_itself(program in programs(), moves in moves(), options in options(), time in 0..u64::MAX / 2) {
        let (chunks, ran) = run(&program, &moves, Model::new(options, 1 << 20, time));
        let past = Past::of(&chunks);
        assert_same(&past.instructions, &ran);
        prop_assert_eq!(past.timestamps[0], time + 1);
    }

    #[test]
    fn a_wrapped_sink_decodes_to_the_end_of_itself(
        program in programs(), moves in moves(), options in options(), frames in 2..200usize,
    ) {
        let (chunks, ran) = run(&program, &moves, Model::new(options, 16 * frames, 0));
        prop_assert!(chunks.iter().map(|chunk| chunk.bytes.len()).sum::<usize>() <= 16 * frames);
        prop_assert!(chunks[1..].iter().all(|chunk| chunk.loss.is_none()));
        let past = Past::with_gaps(&chunks);
        assert_same(&past.instructions, &ran[ran.len() - past.instructions.len()..]);
        prop_assert!(chunks[0].loss == Some(Loss::Wrapped) || past.instructions.len() == ran.len());
    }
}

#[test]
fn a_move_that_the_opcodes_cannot_explain_is_a_gap() {
    let code = AddressSpace::new([Mapping::of_bytes(Address(0), NOP.to_le_bytes().repeat(8).into())]);
    let mut model = Model::new(ModelOptions { return_stack: false, sync_period: 4096 }, 4096, 0);
    for start in [0, 16] {
        model.enter(ThreadId(1), block(Address(start), &[NOP]));
        model.reach_last();
    }
    model.exception(ThreadId(1), Exception::Irq, a64(Address(20)));
    model.cut(|| code);
    let past = Past::with_gaps(&model.take());
    assert_eq!((past.addresses(), past.gaps), (vec![Address(16)], vec![Gap::Overflow]));
}

#[test]
fn endless_small_chunks_do_not_pin_endless_versions_of_the_code() {
    let mut model = Model::new(ModelOptions { return_stack: false, sync_period: 4096 }, 1 << 30, 0);
    for _ in 0..5000 {
        model.exception(ThreadId(1), Exception::Irq, a64(Address(0)));
        model.cut(|| AddressSpace::new([]));
    }
    let chunks = model.take();
    assert_eq!((chunks.len(), chunks[0].loss), (4096, Some(Loss::Wrapped)));
}

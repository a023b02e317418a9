//! Machine code against the partial machine, on seeded random runs.

use etmdb_image::AddressSpace;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::abi::{Code, Context, NO_ADDRESS};
use super::compiler::Compiler;
use crate::algebra::{KnownBits, Word};
use crate::forward::blocks::Block;
use crate::forward::loss::Partial;
use crate::forward::memory::{Memory, PAGE, Source, WatchedRange};
use crate::forward::registers::RegisterSet;
use crate::forward::tests::{
    DATA, LOSS, PC, disassembler, memory, random_opcode, random_registers, run_partial_at, twin_memories,
};
use crate::path::Moment;
use crate::semantics::Reg;

/// `str x1, [x0]` and `ldr x2, [x0]`.
const STORE: u32 = 0xf900_0001;
const LOAD: u32 = 0xf940_0002;

fn block_of(opcodes: &[u32]) -> Block {
    let bytes = opcodes.iter().flat_map(|opcode| opcode.to_le_bytes()).collect::<Vec<_>>();
    Block::new(&AddressSpace::of_bytes(PC, bytes), PC, opcodes.len(), 0)
}

/// A compiled run, and a path in which one with no code follows it.
struct Compiled<'a> {
    compiler: &'a Compiler,
    code: [Code; 2],
    count: u32,
}

impl<'a> Compiled<'a> {
    const STEPS: [u32; 2] = [0, 2];

    fn new(compiler: &'a mut Compiler, opcodes: &[u32]) -> Self {
        let block = block_of(opcodes);
        let count = block.count;
        let code = [compiler.compile([(block, count)].into_iter()).unwrap()[0], compiler.no_code()];
        Self { compiler, code, count }
    }

    /// Returns how many instructions have run, and the pc that the context then has.
    fn run(&self, registers: &mut RegisterSet, memory: &mut Memory, change: impl FnOnce(&mut Context)) -> (u32, u64) {
        let (steps, left) = (Self::STEPS, u64::from(self.count) + 1);
        let mut context = Context {
            step: steps.as_ptr().cast(),
            left,
            pc: PC.0,
            handler: NO_ADDRESS,
            code: self.code.as_ptr(),
            result: 0,
        };
        change(&mut context);
        let limit = context.left;
        // SAFETY: Both steps have code of this compiler's, and the second returns at once.
        let skip = unsafe { self.compiler.enter(self.code[0], &mut context, registers, memory.tlb()) };
        (skip + (limit - context.left) as u32, context.pc)
    }
}

/// Puts a page in the TLB, for stores too.
fn warm(memory: &mut Memory, page: u64) {
    if let Some(byte) = memory.try_load::<1>(page + 7, 0) {
        memory.try_store::<1>(page + 7, byte, 0);
    }
}

#[test]
fn machine_code_does_what_the_partial_machine_does_even_if_it_stops_halfway() {
    let (random, disassembler) = (&mut TestRng::deterministic_rng(RngAlgorithm::ChaCha), disassembler());
    let (mut compiler, mut finished, mut stopped) = (Compiler::new().unwrap(), 0, 0);
    for _ in 0..3000 {
        let length = 1 + random.next_u32() as usize % 8;
        let opcodes = std::iter::repeat_with(|| random_opcode(random, &disassembler));
        let opcodes: Vec<_> = opcodes.filter(|&opcode| block_of(&[opcode]).count == 1).take(length).collect();
        let compiled = Compiled::new(&mut compiler, &opcodes);
        let [mut fast_memory, mut slow_memory] = twin_memories(random);
        for _ in 0..4 {
            let run_from = |first: u32, registers: &mut RegisterSet, memory: &mut Memory| {
                let mut next = None;
                for index in first..compiled.count {
                    next = run_partial_at(PC + 4 * u64::from(index), opcodes[index as usize], registers, memory);
                }
                next.map(|next| next.0)
            };
            let mut slow = RegisterSet::new(&random_registers(random), LOSS);
            let mut fast = slow.clone();
            let expected = run_from(0, &mut slow, &mut slow_memory);
            for page in slow_memory.touched.iter().flat_map(|range| range.clone().step_by(PAGE)) {
                warm(&mut fast_memory, page);
            }
            let (done, pc) = compiled.run(&mut fast, &mut fast_memory, |_| {});
            let next = if done == compiled.count { Some(pc) } else { run_from(done, &mut fast, &mut fast_memory) };
            assert!((next, fast.to_file()) == (expected, slow.to_file()), "{opcodes:08x?}");
            *if done == compiled.count { &mut finished } else { &mut stopped } += 1;
        }
        let [fast, slow] = [fast_memory, slow_memory].map(|mut memory| memory.contents().read(0..2 * DATA, Moment(0)));
        assert!(fast == slow, "{opcodes:08x?}");
    }
    assert!(finished > 8000 && stopped > 100, "{finished} runs finished, and {stopped} stopped");
}

fn registers_with_x0(address: u64) -> RegisterSet {
    let mut registers = RegisterSet::new(&[KnownBits::exactly(5); Reg::COUNT], LOSS);
    registers.set(Reg::x(0), Partial::of(address));
    registers
}

#[test]
fn a_run_does_not_start_unless_the_trace_and_the_registers_allow() {
    let (mut compiler, mut memory) = (Compiler::new().unwrap(), memory(Source::Zero));
    let compiled = Compiled::new(&mut compiler, &[STORE, LOAD]);
    warm(&mut memory, 0);
    let mut done = |unknown: u32, change: fn(&mut Context)| {
        let mut registers = registers_with_x0(64);
        registers.set(Reg::x(unknown), Partial::lost(LOSS));
        compiled.run(&mut registers, &mut memory, change).0
    };
    assert_eq!([0, 1, 2, 3].map(|unknown| done(unknown, |_| {})), [0, 0, 0, 2]);
    assert_eq!(done(3, |context| context.pc += 4), 0);
    assert_eq!(done(3, |context| context.handler = PC.0), 0);
    assert_eq!(done(3, |context| context.left = 2), 0);
}

#[test]
fn machine_code_sees_every_change_to_a_page_that_it_has_used() {
    let mut compiler = Compiler::new().unwrap();
    let compiled = Compiled::new(&mut compiler, &[LOAD, STORE]);
    let done = |address: u64, change: fn(&mut Memory)| {
        let mut memory = memory(Source::Zero);
        warm(&mut memory, 0);
        warm(&mut memory, PAGE as u64);
        change(&mut memory);
        let stale = compiled.run(&mut registers_with_x0(address), &mut memory, |_| {}).0;
        memory.try_load::<1>(0, 0);
        [stale, compiled.run(&mut registers_with_x0(address), &mut memory, |_| {}).0]
    };
    assert_eq!(done(64, |_| {}), [2, 2]);
    assert_eq!(done(0xb4 << 56 | 64, |_| {}), [2, 2]);
    assert_eq!(done(PAGE as u64 - 7, |_| {}), [0, 0]);
    assert_eq!(done(64, |memory| memory.store(71, &[Err(LOSS)], Moment(0), true)), [0, 0]);
    assert_eq!(done(64, |memory| memory.store(72, &[Err(LOSS)], Moment(0), true)), [0, 2]);
    assert_eq!(done(64, |memory| memory.overwrite(60..65, &Source::Lost(LOSS))), [0, 0]);
    assert_eq!(done(64, |memory| memory.overwrite(0..DATA, &Source::Lost(LOSS))), [0, 0]);
    assert_eq!(
        done(64, |memory| memory.watch(&[WatchedRange { range: 66..67, watch: etmdb_core::Watch::Write }])),
        [0, 0]
    );
    // A checkpoint shares the page, so the next store must be noted.
    assert_eq!(done(64, |memory| _ = memory.contents()), [0, 1]);
}

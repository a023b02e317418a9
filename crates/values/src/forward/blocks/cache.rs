//! Blocks of micro-operations, each made once for a version of the code.

use etmdb_core::Address;
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use super::expression::Expressions;
use super::lowering::lower;
use super::micro::{self, Ending, MicroOp};
use crate::algebra::Function;
use crate::forward::memory::Memory;
use crate::forward::registers::{RegisterMask, RegisterSet};
use crate::semantics::a64::{self, Opcode};

const LONGEST_BLOCK: usize = 128;
/// How many blocks are kept. They take about 50 MiB.
const MOST_BLOCKS: usize = 1 << 17;
const RECENT: usize = 1 << 14;

/// The instructions from an address to the next branch, or to the next that needs the partial machine.
pub struct Block {
    pub start: Address,
    /// How many instructions it has, which may be none.
    pub count: u32,
    /// The registers that it reads before it has written them.
    pub inputs: RegisterMask,
    pub outputs: RegisterMask,
    pub ending: Ending,
    pub ops: Box<[MicroOp]>,
    pub functions: Box<[Function]>,
    /// The registers that it has written before each instruction.
    written: Box<[RegisterMask]>,
}

impl Block {
    /// Returns the block at an address, of at most `longest` instructions.
    pub fn new(space: &AddressSpace, start: Address, longest: usize, signature_bits: u64) -> Self {
        let (mut inputs, mut outputs) = (RegisterMask::default(), RegisterMask::default());
        let (mut ops, mut functions, mut written) = (Vec::new(), Vec::new(), Vec::new());
        let (mut pc, mut ending) = (start, None);
        while ending.is_none()
            && written.len() < longest
            && let Some(opcode) = space.word(pc)
        {
            let mut expressions = Expressions::new(signature_bits);
            let (flow, _) = a64::execute(&mut expressions, Opcode(opcode), pc);
            let Some(lowered) = lower(&expressions, flow, pc + 4, &mut functions) else { break };
            ops.extend(lowered.ops.into_iter().map(|op| MicroOp { instruction: written.len() as u16, ..op }));
            written.push(outputs);
            for register in expressions.inputs().filter(|&register| !outputs.contains(register)) {
                inputs.insert(register);
            }
            for &(register, _) in &expressions.outputs {
                outputs.insert(register);
            }
            ending = lowered.ending;
            pc = pc + 4;
        }
        Self {
            start,
            count: written.len() as u32,
            inputs,
            outputs,
            ending: ending.unwrap_or(Ending::Jump(pc)),
            ops: ops.into(),
            functions: functions.into(),
            written: written.into(),
        }
    }

    /// Runs it on registers that know its [`Self::inputs`]. Returns how many instructions have run.
    #[inline(always)]
    pub fn run(&self, registers: &mut RegisterSet, memory: &mut Memory) -> u32 {
        match micro::run(&self.ops, &self.functions, &mut registers.slots, memory) {
            None => {
                registers.mark_known(&self.outputs);
                self.count
            }
            Some(stopped) => {
                registers.mark_known(&self.written[usize::from(stopped)]);
                stopped.into()
            }
        }
    }
}

/// The blocks of one version of the code.
pub struct LoweredCode {
    /// The index of a block that was used lately, by the low bits of its address.
    recent: Box<[u32; RECENT]>,
    blocks: Vec<Block>,
    indexes: FxHashMap<Address, u32>,
    version: Option<u64>,
    signature_bits: u64,
}

impl LoweredCode {
    pub fn new(signature_bits: u64) -> Self {
        Self {
            recent: Box::new([0; RECENT]),
            blocks: Vec::new(),
            indexes: FxHashMap::default(),
            version: None,
            signature_bits,
        }
    }

    /// Makes ready for [`Self::get`] with this code.
    pub fn use_code(&mut self, space: &AddressSpace) {
        if self.version != Some(space.version()) || self.blocks.len() > MOST_BLOCKS {
            self.version = Some(space.version());
            self.blocks.clear();
            self.indexes.clear();
        }
    }

    #[inline(always)]
    pub fn get(&mut self, space: &AddressSpace, start: Address) -> &Block {
        let place = (start.0 / 4) as usize % RECENT;
        if self.blocks.get(self.recent[place] as usize).is_none_or(|block| block.start != start) {
            self.recent[place] = self.find(space, start);
        }
        &self.blocks[self.recent[place] as usize]
    }

    #[cold]
    #[inline(never)]
    fn find(&mut self, space: &AddressSpace, start: Address) -> u32 {
        *self.indexes.entry(start).or_insert_with(|| {
            self.blocks.push(Block::new(space, start, LONGEST_BLOCK, self.signature_bits));
            self.blocks.len() as u32 - 1
        })
    }
}

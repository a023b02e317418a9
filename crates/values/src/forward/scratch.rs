//! A copy of one thread and its memory, which runs with no trace to follow and is then thrown away.

use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::system_calls::Doubt;
use etmdb_core::aarch64::{CPSR, PC};
use etmdb_core::{Address, Register, Registers, ThreadId};
use etmdb_image::AddressSpace;

use super::blocks::LoweredCode;
use super::loss::{Cause, Loss, Partial};
use super::memory::{Contents, Memory, Source, UNTAGGED};
use super::partial::{PartialMachine, Processor};
use super::process::Thread;
use super::registers::RegisterSet;
use crate::algebra::{KnownBits, Op, Word};
use crate::evidence::Evidence;
use crate::path::Moment;
use crate::semantics::a64::{self, Flow, Opcode};
use crate::semantics::{Access, Machine, Reg};
use crate::state::{PageCounter, parts_of, to_cpsr, to_register_file, to_registers};

/// A scratch copy is on no timeline.
const NO_MOMENT: Moment = Moment(0);

/// Why a scratch copy has stopped. Its pc is at the instruction concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// It has run the instructions that it was allowed.
    Paused,
    /// It has come to one of the addresses at which it was to stop.
    Arrived,
    /// The instruction is an SVC.
    SystemCall,
    /// The instruction needs a condition or an address that is unknown, for this reason.
    Unknown(Cause),
    /// The instruction would fault, at this address.
    Fault(Address),
    /// The instruction would trap, or is not modelled.
    Trap,
}

/// One thread with a copy of the process's memory. Nothing that it does reaches the history.
pub struct Scratch {
    registers: RegisterSet,
    pc: Address,
    memory: Memory,
    space: Arc<AddressSpace>,
    processor: Processor,
    blocks: LoweredCode,
    /// The stack that the kernel would map on demand.
    growth: Range<u64>,
}

/// The registers and memory of a [`Scratch`], to go back to.
pub struct Saved(RegisterSet, Address, Contents);

impl Scratch {
    /// How far a stack may grow.
    const STACK: u64 = 1 << 20;

    /// Makes a copy of a thread that has these registers and this code, with all its memory from one source.
    pub(crate) fn new(registers: &Registers, memory: Source, space: Arc<AddressSpace>, evidence: &Evidence) -> Self {
        let processor = Processor::of(evidence);
        let mut thread = Thread::new(ThreadId(0), RegisterSet::lost(Loss::NONE), None);
        thread.set_registers(registers, &processor, NO_MOMENT);
        let sp = thread.registers.get(Reg::SP).constant().unwrap_or(0);
        Self {
            pc: thread.next.unwrap_or_default(),
            registers: thread.registers,
            memory: Memory::new(Contents::new(memory, &PageCounter::default())),
            space,
            blocks: LoweredCode::new(processor.signature_bits),
            processor,
            growth: sp.saturating_sub(Self::STACK)..sp,
        }
    }

    /// Returns its code.
    pub fn space(&self) -> &Arc<AddressSpace> {
        &self.space
    }

    /// Returns the address of its next instruction.
    pub fn pc(&self) -> Address {
        self.pc
    }

    /// Returns the registers that are known.
    pub fn registers(&self) -> Registers {
        let file = self.registers.to_file();
        let mut registers = to_registers(&file);
        registers.set(PC, self.pc.0);
        if let Some(cpsr) = to_cpsr(&file) {
            registers.set(CPSR, cpsr);
        }
        registers
    }

    /// Returns the low 64 bits of a register other than the pc, or why they are not known.
    pub fn register(&self, register: Register) -> Result<u64, Cause> {
        let value = self.registers.get(*parts_of(register).first().ok_or(Cause::NotInSnapshot)?);
        value.constant().ok_or(value.loss.cause)
    }

    /// Changes a register.
    pub fn set_register(&mut self, register: Register, value: u128) {
        if register == PC {
            self.pc = Address(value as u64);
        }
        let mut one = Registers::default();
        one.set(register, value);
        let file = to_register_file(&one);
        for part in parts_of(register) {
            self.registers.set(part, Partial::new(file[part.index()], Loss::NONE));
        }
    }

    /// Leaves the function at whose first instruction it stands.
    pub fn return_to_caller(&mut self) -> Result<(), Halt> {
        self.pc = self.target(self.registers.get(Reg::LR))?;
        Ok(())
    }

    /// Returns a byte, or why it is not known.
    pub fn byte(&mut self, address: Address) -> Result<u8, Cause> {
        self.memory.peek(address.0, NO_MOMENT).map_err(|loss| loss.cause)
    }

    /// Changes a byte, which may become unknown for a reason.
    pub fn set_byte(&mut self, address: Address, byte: Result<u8, Cause>) {
        self.memory.store(address.0, &[byte.map_err(|cause| Loss { moment: NO_MOMENT, cause })], NO_MOMENT, true);
    }

    /// Maps zeros at some addresses.
    pub fn map_zeros(&mut self, range: Range<Address>) {
        self.memory.overwrite(range.start.0..range.end.0, &Source::Zero);
    }

    /// Replaces some memory with that of another copy.
    pub fn take_memory_from(&mut self, other: &mut Self, range: Range<Address>) {
        let contents = other.memory.contents().clone();
        let source = Source::Reader(Arc::new(move |range| contents.read(range, NO_MOMENT)));
        self.memory.overwrite(range.start.0..range.end.0, &source);
    }

    /// Returns its state, for [`Self::restore`].
    pub fn save(&mut self) -> Saved {
        Saved(self.registers.clone(), self.pc, self.memory.contents().clone())
    }

    /// Goes back to the registers of an earlier state, and to its memory too unless that is to be kept.
    pub fn restore(&mut self, Saved(registers, pc, memory): Saved, keeps_memory: bool) {
        self.registers = registers;
        self.pc = pc;
        if !keeps_memory {
            self.memory.restore(memory);
        }
    }

    /// Runs until it branches to one of `stops`, which are sorted, or has spent about all of an allowance of instructions.
    pub fn run(&mut self, stops: &[Address], allowance: &mut u64) -> Halt {
        self.blocks.use_code(&self.space);
        self.memory.keep_within_limit(NO_MOMENT);
        while stops.binary_search(&self.pc).is_err() {
            if *allowance == 0 {
                return Halt::Paused;
            }
            let block = self.blocks.get(&self.space, self.pc);
            let is_ready = self.registers.knows(&block.inputs);
            let done = if is_ready { block.run(&mut self.registers, &mut self.memory) } else { 0 };
            *allowance = allowance.saturating_sub(done.max(1).into());
            if done == block.count && done > 0 {
                self.pc = block.ending.next(&self.registers.slots);
                continue;
            }
            self.pc = self.pc + 4 * u64::from(done);
            if let Err(halt) = self.run_partly_known() {
                return halt;
            }
        }
        Halt::Arrived
    }

    /// Runs the next instruction on the partial machine, unless it cannot be known to go on.
    fn run_partly_known(&mut self) -> Result<(), Halt> {
        let pc = self.pc;
        let opcode = self.space.word(pc).filter(|_| pc.0.is_multiple_of(4)).ok_or(Halt::Fault(pc))?;
        let inner = PartialMachine {
            registers: &mut self.registers,
            memory: &mut self.memory,
            processor: &self.processor,
            moment: NO_MOMENT,
            // No other thread runs.
            exclusive_status: Some(0),
            clock_word: &|_| None,
        };
        let mut machine = Guarded { inner, growth: &self.growth, halt: None };
        let (flow, _) = a64::execute(&mut machine, Opcode(opcode), pc);
        if let Some(halt) = machine.halt {
            return Err(halt);
        }
        self.pc = match flow {
            Flow::Next if is_trap(opcode) => return Err(Halt::Trap),
            Flow::Next => pc + 4,
            Flow::Direct { taken, target } => match taken.constant().ok_or(Halt::Unknown(taken.loss.cause))? {
                0 => pc + 4,
                _ => target,
            },
            Flow::Indirect(target) => self.target(target)?,
            Flow::SystemCall => return Err(Halt::SystemCall),
        };
        Ok(())
    }

    /// Returns where a pointer to code leads. Its signature is taken to be good.
    fn target(&self, pointer: Partial) -> Result<Address, Halt> {
        let address = pointer.bits.exact_within(UNTAGGED & !self.processor.signature_bits);
        address.map(Address).ok_or(Halt::Unknown(pointer.loss.cause))
    }
}

/// Whether an instruction is BRK, HLT or UDF.
fn is_trap(opcode: u32) -> bool {
    matches!(opcode & 0xffe0_001f, 0xd420_0000 | 0xd440_0000) || opcode >> 16 == 0
}

/// The partial machine, which also notes an access that is not known to succeed. In a replay, the trace shows that.
struct Guarded<'a> {
    inner: PartialMachine<'a>,
    growth: &'a Range<u64>,
    halt: Option<Halt>,
}

impl Guarded<'_> {
    fn check(&mut self, address: Partial) {
        let halt = match address.bits.exact_within(UNTAGGED) {
            None => Halt::Unknown(address.loss.cause),
            Some(address) => {
                let byte = self.inner.memory.peek(address, NO_MOMENT);
                let is_mapped = !byte.is_err_and(|loss| loss.cause == Cause::Memory(Doubt::Unmapped));
                if is_mapped || self.growth.contains(&address) {
                    return;
                }
                Halt::Fault(Address(address))
            }
        };
        self.halt.get_or_insert(halt);
    }
}

impl Machine for Guarded<'_> {
    type Value = Partial;

    fn apply(&mut self, op: Op, operands: [Partial; 3]) -> Partial {
        self.inner.apply(op, operands)
    }

    fn unknown(&mut self, width: u32) -> Partial {
        self.inner.unknown(width)
    }

    fn known_bits(&self, value: Partial) -> KnownBits {
        value.bits
    }

    fn assume(&mut self, _: Partial, _: KnownBits) {}

    fn get(&mut self, register: Reg) -> Partial {
        self.inner.get(register)
    }

    fn set(&mut self, register: Reg, value: Partial) {
        self.inner.set(register, value);
    }

    fn load(&mut self, access: Access<Partial>) -> Partial {
        self.check(access.address);
        self.inner.load(access)
    }

    fn store_if(&mut self, condition: Partial, access: Access<Partial>, value: Partial) {
        if condition.constant() != Some(0) {
            self.check(access.address);
        }
        self.inner.store_if(condition, access, value);
    }

    fn fill(&mut self, address: Partial, length: u64, is_zeroed: bool) {
        self.check(address);
        self.inner.fill(address, length, is_zeroed);
    }

    fn clobber_memory(&mut self) {
        self.halt.get_or_insert(Halt::Trap);
    }

    fn set_aside(&mut self, overlap: Range<u64>) {
        self.inner.set_aside(overlap);
    }

    fn put_back(&mut self, overlap: Range<u64>) {
        self.inner.put_back(overlap);
    }

    fn signature_bits(&self) -> u64 {
        self.inner.signature_bits()
    }

    fn system_register(&mut self, name: u32) -> Partial {
        self.inner.system_register(name)
    }

    fn exclusive_status(&mut self) -> Partial {
        self.inner.exclusive_status()
    }
}

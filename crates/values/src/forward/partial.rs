//! The machine for instructions whose inputs may be partly unknown.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_capture::EVERYWHERE;
use etmdb_capture::system_calls::Doubt;
use etmdb_core::Watch;

use super::bounds::Bounds;
use super::loss::{Cause, Loss, Partial};
use super::memory::{Byte, Memory, Source, UNTAGGED};
use super::registers::RegisterSet;
use crate::algebra::{Function, KnownBits, Op, Word, ones};
use crate::evidence::Evidence;
use crate::path::Moment;
use crate::semantics::{Access, Machine, Reg};

/// What is known of the processor.
pub struct Processor {
    /// The bits of a pointer that authentication may change.
    pub signature_bits: u64,
    /// The system registers that never change, by their names in MRS.
    pub system_registers: BTreeMap<u32, u64>,
}

impl Processor {
    pub fn of(evidence: &Evidence) -> Self {
        Self { signature_bits: evidence.platform().signature_bits, system_registers: evidence.system_registers.clone() }
    }
}

/// A [`Machine`] that runs the instruction at one moment, on [`Partial`] numbers.
pub struct PartialMachine<'a> {
    pub registers: &'a mut RegisterSet,
    pub memory: &'a mut Memory,
    pub processor: &'a Processor,
    pub moment: Moment,
    /// The status of the instruction, if it is a store-exclusive whose outcome the trace shows.
    pub exclusive_status: Option<u64>,
    /// Gives the bounds of the word at an address of the kernel's clocks, if it has any.
    pub clock_word: &'a dyn Fn(u64) -> Option<Bounds>,
}

impl PartialMachine<'_> {
    fn loss(&self, cause: Cause) -> Loss {
        Loss { moment: self.moment, cause }
    }

    /// Forgets a range in which anything may have been written.
    fn forget_range(&mut self, range: Range<u64>, cause: Cause) {
        self.memory.note_access(self.moment, &range, Watch::Write, false);
        self.memory.overwrite(range, &Source::Lost(self.loss(cause)));
    }
}

/// Returns the addresses that an access may reach.
fn reach(address: Partial, length: u64) -> Range<u64> {
    let bounds = if *address.bounds.range().end() <= UNTAGGED { address.bounds } else { Bounds::of(address.bits) };
    bounds.range().start() & UNTAGGED..(bounds.range().end() & UNTAGGED).saturating_add(length)
}

/// Joins up to eight bytes, the lowest first.
pub fn join(bytes: &[Byte]) -> Partial {
    let (mut bits, mut loss) = (KnownBits::exactly(0), Loss::NONE);
    for (shift, byte) in (0..).step_by(8).zip(bytes) {
        match *byte {
            Ok(byte) => bits.value |= u64::from(byte) << shift,
            Err(own) => {
                bits.known &= !(0xff << shift);
                loss = own;
            }
        }
    }
    Partial::new(bits, loss)
}

impl Machine for PartialMachine<'_> {
    type Value = Partial;

    #[inline]
    fn apply(&mut self, op: Op, operands: [Partial; 3]) -> Partial {
        let Some(unknown) = operands.iter().find(|operand| operand.constant().is_none()) else {
            let result = op.evaluate(operands.map(|operand| operand.bits.value));
            return result.map_or(Partial::lost(self.loss(Cause::Instruction)), Partial::of);
        };
        if let (Op::Select, Some(condition)) = (op, operands[0].constant()) {
            return operands[if condition == 0 { 2 } else { 1 }];
        }
        let bounds = Bounds::of_result(op, operands.map(|operand| operand.bounds));
        Partial::new(op.known_result(operands.map(|operand| operand.bits)), unknown.loss).within(bounds)
    }

    /// Keeps the high bits of a quotient, such as those of the seconds in a time whose fraction is not known.
    fn call_rising(&mut self, function: Function, first: Partial, second: Partial) -> Partial {
        let result = self.call(function, [first, second, second]);
        let (None, Some(second)) = (result.constant(), second.constant()) else { return result };
        if (first.bits.max() | second) >> 63 != 0 {
            return result;
        }
        let end = |end| function(end, second, second);
        let bounds = |own: Bounds| Bounds::covering([[end(*own.range().start())?, end(*own.range().end())?]]);
        let bits = bounds(Bounds::of(first.bits)).map_or(KnownBits::UNKNOWN, Bounds::bits);
        Partial::new(bits, result.loss).within(bounds(first.bounds))
    }

    fn unknown(&mut self, width: u32) -> Partial {
        Partial::new(KnownBits::at_most(ones(width)), self.loss(Cause::Instruction))
    }

    fn known_bits(&self, value: Partial) -> KnownBits {
        value.bits
    }

    fn assume(&mut self, _: Partial, _: KnownBits) {}

    fn get(&mut self, register: Reg) -> Partial {
        let value = self.registers.get(register);
        if register != Reg::NZCV {
            return value;
        }
        Partial::new(value.bits.with(KnownBits::at_most(15)), value.loss).within(Some(value.bounds))
    }

    fn set(&mut self, register: Reg, value: Partial) {
        self.registers.set(register, value);
    }

    fn load(&mut self, Access { address, size, .. }: Access<Partial>) -> Partial {
        let bytes = &mut [Err(address.loss); 8][..size as usize];
        match address.bits.exact_within(UNTAGGED) {
            Some(address) => self.memory.load(address, bytes, self.moment),
            None => self.memory.note_access(self.moment, &reach(address, size.into()), Watch::Read, false),
        }
        let loaded = join(bytes);
        let Some(start) = address.bits.exact_within(UNTAGGED).filter(|_| loaded.constant().is_none()) else {
            return loaded;
        };
        let is_clock = size == 8 && bytes[0].is_err_and(|loss| loss.cause == Cause::Memory(Doubt::Clock));
        if is_clock && let Some(bounds) = (self.clock_word)(start) {
            return Partial::new(bounds.bits(), loaded.loss).within(Some(bounds));
        }
        loaded.within(self.memory.spills().bounds_of(start..start + u64::from(size), loaded))
    }

    fn store_if(&mut self, condition: Partial, Access { address, size, .. }: Access<Partial>, value: Partial) {
        if condition.constant() == Some(0) {
            return;
        }
        let Some(address) = address.bits.exact_within(UNTAGGED) else {
            return self.forget_range(reach(address, size.into()), Cause::StoreToUnknownAddress);
        };
        let is_certain = condition.constant().is_some();
        let bytes = &mut [Ok(0); 8][..size as usize];
        for (index, byte) in (0..).zip(&mut *bytes) {
            *byte = value.bits.byte(index).ok_or(value.loss);
            if !is_certain && *byte != self.memory.peek(address + u64::from(index), self.moment) {
                *byte = Err(condition.loss);
            }
        }
        self.memory.store(address, bytes, self.moment, is_certain);
        // Only a load that gets some known byte is checked for races.
        let stored = join(bytes);
        if is_certain && value.bounds != stored.bounds && bytes.iter().any(Result::is_ok) {
            self.memory.spills().note_store(address..address + u64::from(size), stored, value.bounds);
        }
    }

    fn fill(&mut self, address: Partial, length: u64, is_zeroed: bool) {
        let range = reach(address, length);
        if address.bits.exact_within(UNTAGGED).is_none() {
            self.forget_range(range, Cause::StoreToUnknownAddress);
        } else if is_zeroed {
            self.memory.note_access(self.moment, &range, Watch::Write, true);
            self.memory.overwrite(range, &Source::Zero);
        } else {
            self.forget_range(range, Cause::Instruction);
        }
    }

    fn clobber_memory(&mut self) {
        self.forget_range(EVERYWHERE, Cause::Instruction);
    }

    fn set_aside(&mut self, overlap: Range<u64>) {
        self.memory.set_aside(overlap, self.moment);
    }

    fn put_back(&mut self, overlap: Range<u64>) {
        self.memory.put_back(overlap);
    }

    fn signature_bits(&self) -> u64 {
        self.processor.signature_bits
    }

    fn system_register(&mut self, name: u32) -> Partial {
        let value = self.processor.system_registers.get(&name).copied();
        value.map_or(Partial::lost(self.loss(Cause::SystemRegister)), Partial::of)
    }

    fn exclusive_status(&mut self) -> Partial {
        self.exclusive_status.map_or(Partial::new(KnownBits::at_most(1), self.loss(Cause::Exclusive)), Partial::of)
    }
}

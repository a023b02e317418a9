//! Reads a thread's registers from the frame that Linux builds for a signal handler.

use etmdb_capture::Delivery;
use etmdb_core::{Address, Register, Registers, aarch64};

use super::loss::{Cause, Loss, Partial};
use super::memory::Memory;
use super::partial::join;
use super::registers::RegisterSet;
use crate::algebra::{KnownBits, Word, ones};
use crate::path::Moment;
use crate::semantics::Reg;
use crate::state::to_register_file;

/// The offsets in a frame of x0 to x30 and sp, of the pc, of PSTATE, and of the records that hold other registers.
const GENERAL: u64 = Delivery::SAVED_REGISTERS;
const PC: u64 = GENERAL + 32 * 8;
const PSTATE: u64 = PC + 8;
const RECORDS: u64 = PSTATE + 16;

const FPSIMD_MAGIC: u64 = 0x4650_8001;
const SVE_MAGIC: u64 = 0x5356_4501;
const EXTRA_MAGIC: u64 = 0x4558_5401;
/// A frame has fewer records than this.
const MOST_RECORDS: usize = 32;

/// Whether a signal came before the first instruction of the handler of the `previous` one.
fn interrupts_at_once(delivery: &Delivery, previous: &Delivery) -> bool {
    [aarch64::PC, aarch64::SP].into_iter().all(|own| delivery.interrupted(own) == previous.registers.get_u64(own))
}

/// Returns how many of a thread's next deliveries it takes to come to a handler at `pc`.
pub fn deliveries_to<'a>(next: impl Iterator<Item = &'a Delivery>, pc: Address) -> Option<usize> {
    let (mut found, mut previous) = (None, None);
    for (count, delivery) in (1..).zip(next) {
        // Signals that are pending together may share a handler, which then first runs for the last of them.
        if found.is_some() && !previous.is_some_and(|previous| interrupts_at_once(delivery, previous)) {
            break;
        }
        if delivery.handler() == Some(pc) {
            found = Some(count);
        }
        previous = Some(delivery);
    }
    found
}

/// Returns where a signal found its thread.
pub fn interrupted_pc(delivery: &Delivery) -> Option<Address> {
    delivery.interrupted(aarch64::PC).map(Address)
}

/// Whether a signal may have found its thread with these general registers.
pub fn may_interrupt(delivery: &Delivery, registers: &RegisterSet) -> bool {
    (0..32).all(|n| {
        let own = registers.get(Reg::x(n.into())).bits;
        delivery.interrupted(Register(n)).is_some_and(|theirs| !own.differs_from(KnownBits::exactly(theirs)))
    })
}

pub struct SignalFrame<'a> {
    pub memory: &'a mut Memory,
    pub start: u64,
    pub moment: Moment,
}

impl SignalFrame<'_> {
    fn read(&mut self, address: u64, size: u64) -> Partial {
        let bytes: Vec<_> = (0..size).map(|index| self.memory.peek(address.wrapping_add(index), self.moment)).collect();
        join(&bytes)
    }

    /// Returns a general register. Number 31 is sp.
    pub fn general(&mut self, n: u32) -> Partial {
        self.read(self.start.wrapping_add(GENERAL + 8 * u64::from(n)), 8)
    }

    /// Does what `rt_sigreturn` does to the registers, and returns the pc.
    pub fn restore(&mut self, registers: &mut RegisterSet) -> Partial {
        let kept = [Reg::TPIDR, Reg::DCZID].map(|register| (register, registers.get(register)));
        *registers = RegisterSet::lost(Loss { moment: self.moment, cause: Cause::Instruction });
        for (register, value) in kept {
            registers.set(register, value);
        }
        for n in 0..32 {
            registers.set(Reg::x(n), self.general(n));
        }
        let pstate = self.read(self.start.wrapping_add(PSTATE), 4);
        let mut saved = Registers::default();
        if let Some(pstate) = pstate.constant() {
            saved.set(aarch64::CPSR, pstate);
        }
        let file = to_register_file(&saved);
        for register in [Reg::NZCV, Reg::PSTATE] {
            registers.set(register, Partial::new(file[register.index()], pstate.loss));
        }
        self.restore_vectors(registers);
        self.read(self.start.wrapping_add(PC), 8)
    }

    /// Restores the SIMD registers. They stay unknown unless all the records can be found.
    fn restore_vectors(&mut self, registers: &mut RegisterSet) -> Option<()> {
        let (simd, scalable) = self.find_vectors()?;
        registers.set(Reg::FPSR, self.read(simd + 8, 4));
        registers.set(Reg::FPCR, self.read(simd + 12, 4));
        for (n, half) in (0..32).flat_map(|n| [(n, 0), (n, 1)]) {
            let offset = 8 * u64::from(half);
            let value = self.read(simd + 16 + 16 * u64::from(n) + offset, 8);
            // Linux and QEMU disagree on which copy counts, if a handler has changed only one.
            if scalable.is_none_or(|(first, length)| self.read(first + length * u64::from(n) + offset, 8) == value) {
                registers.set(Reg::v(n, half), value);
            }
        }
        Some(())
    }

    /// Returns the address of the SIMD record, and the address and length of z0 if the frame has that.
    fn find_vectors(&mut self) -> Option<(u64, Option<(u64, u64)>)> {
        let (mut record, mut simd, mut scalable) = (self.start.wrapping_add(RECORDS) & ones(56), None, None);
        for _ in 0..MOST_RECORDS {
            let (magic, size) = (self.read(record, 4).constant()?, self.read(record + 4, 4).constant()?);
            match magic {
                0 => return Some((simd?, scalable)),
                FPSIMD_MAGIC => simd = Some(record),
                SVE_MAGIC if size > 16 => scalable = Some((record + 16, self.read(record + 8, 2).constant()?)),
                EXTRA_MAGIC => {
                    record = self.read(record + 8, 8).constant()? & ones(56);
                    continue;
                }
                _ => {}
            }
            record += size;
        }
        None
    }
}

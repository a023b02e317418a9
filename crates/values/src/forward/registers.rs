//! One thread's registers in a replay.

use std::mem::offset_of;

use super::loss::{Loss, Partial};
use crate::algebra::{KnownBits, Word};
use crate::semantics::{Reg, RegisterFile};

/// The numbers that micro-operations act on: each [`Reg`] at its index, and then temporaries.
pub type Slots = [u64; 256];

/// A set of registers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct RegisterMask([u64; Self::WORDS]);

impl RegisterMask {
    const WORDS: usize = Reg::COUNT.div_ceil(64);

    /// Returns its bits, each at the index of its register.
    pub fn words(&self) -> [u64; Self::WORDS] {
        self.0
    }

    pub fn contains(&self, register: Reg) -> bool {
        self.0[register.index() / 64] >> (register.index() % 64) & 1 == 1
    }

    pub fn insert(&mut self, register: Reg) {
        self.0[register.index() / 64] |= 1 << (register.index() % 64);
    }

    pub fn remove(&mut self, register: Reg) {
        self.0[register.index() / 64] &= !(1 << (register.index() % 64));
    }
}

/// A thread's registers, each of which may be partly unknown.
#[derive(Clone)]
pub struct RegisterSet {
    pub slots: Slots,
    /// The registers with unknown bits. The two fields below hold only for these.
    incomplete: RegisterMask,
    known: RegisterFile<u64>,
    losses: RegisterFile<Loss>,
}

impl RegisterSet {
    /// Where machine code finds the slots.
    pub const SLOTS: usize = offset_of!(Self, slots);
    /// Where it finds the mask of the registers with unknown bits.
    pub const INCOMPLETE: usize = offset_of!(Self, incomplete);

    /// Returns these registers. `loss` is the reason for what is not known of them.
    pub fn new(file: &RegisterFile<KnownBits>, loss: Loss) -> Self {
        let mut set = Self {
            slots: [0; 256],
            incomplete: RegisterMask::default(),
            known: [0; Reg::COUNT],
            losses: [loss; Reg::COUNT],
        };
        for register in Reg::all() {
            set.set(register, Partial::new(file[register.index()], loss));
        }
        set
    }

    pub fn lost(loss: Loss) -> Self {
        Self::new(&[KnownBits::UNKNOWN; Reg::COUNT], loss)
    }

    #[inline]
    pub fn get(&self, register: Reg) -> Partial {
        let index = register.index();
        if self.incomplete.contains(register) {
            Partial { bits: KnownBits::new(self.slots[index], self.known[index]), loss: self.losses[index] }
        } else {
            Partial::of(self.slots[index])
        }
    }

    #[inline]
    pub fn set(&mut self, register: Reg, value: Partial) {
        let index = register.index();
        self.slots[index] = value.bits.value;
        if value.constant().is_some() {
            self.incomplete.remove(register);
        } else {
            self.incomplete.insert(register);
            self.known[index] = value.bits.known;
            self.losses[index] = value.loss;
        }
    }

    /// Whether all of these registers are wholly known.
    #[inline]
    pub fn knows(&self, registers: &RegisterMask) -> bool {
        self.incomplete.0.iter().zip(registers.0).fold(0, |common, (own, other)| common | own & other) == 0
    }

    /// Notes that these registers have been given known values in [`Self::slots`].
    #[inline]
    pub fn mark_known(&mut self, registers: &RegisterMask) {
        for (own, other) in self.incomplete.0.iter_mut().zip(registers.0) {
            *own &= !other;
        }
    }

    /// Makes some bits of a register unknown.
    pub fn forget(&mut self, register: Reg, bits: u64, loss: Loss) {
        let old = self.get(register).bits;
        if old.known & bits != 0 {
            self.set(register, Partial::new(old.within(!bits), loss));
        }
    }

    pub fn to_file(&self) -> RegisterFile<KnownBits> {
        std::array::from_fn(|index| self.get(Reg(index as u8)).bits)
    }
}

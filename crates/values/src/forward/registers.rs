//! One thread's registers in a replay.

use std::mem::offset_of;

use super::bounds::Bounds;
use super::branch_test::BranchTest;
use super::loss::{Loss, Partial};
use crate::algebra::{KnownBits, Word};
use crate::semantics::a64::Opcode;
use crate::semantics::{Reg, RegisterFile};

/// The numbers that micro-operations act on: each [`Reg`] at its index, and then temporaries.
pub type Slots = [u64; 256];

/// How many registers have bounds. They are the general ones and the flags, which have the first indexes.
const BOUNDED: usize = Reg::NZCV.index() + 1;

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
    /// The registers with unknown bits. The fields below hold only for these.
    incomplete: RegisterMask,
    known: RegisterFile<u64>,
    losses: RegisterFile<Loss>,
    bounds: [Bounds; BOUNDED],
    /// The test that has set the flags, unless they or its register have changed since.
    test: Option<BranchTest>,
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
            bounds: [Bounds::ANY; BOUNDED],
            test: None,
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
            let bits = KnownBits::new(self.slots[index], self.known[index]);
            let bounds = self.bounds.get(index).copied().unwrap_or(Bounds::of(bits));
            Partial { bits, bounds, loss: self.losses[index] }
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
            if index < BOUNDED {
                self.bounds[index] = value.bounds;
            }
            self.test.take_if(|test| register == test.register || register == Reg::NZCV);
        }
    }

    /// Notes an instruction that has just run, in case it has compared an unknown register.
    pub fn note_compare(&mut self, opcode: Opcode) {
        if let Some(test) = BranchTest::of_arithmetic(opcode, |register| self.get(register).constant()) {
            self.test = Some(test);
        }
    }

    /// Narrows the bounds of the register that a branch with an unknown condition has tested.
    pub fn note_branch(&mut self, opcode: Opcode, is_taken: bool) {
        let Some((test, condition)) = BranchTest::of_branch(opcode, self.test) else { return };
        if let Some(bounds) = test.narrow(self.get(test.register).bounds, condition, is_taken) {
            self.bounds[test.register.index()] = bounds;
        }
    }

    /// Whether the same is known of a register here and in another set.
    pub fn knows_alike(&self, other: &Self, register: Reg) -> bool {
        let [own, theirs] = [self, other].map(|set| set.get(register));
        let has_test = register == Reg::NZCV && own.constant().is_none();
        (own.bits, own.bounds) == (theirs.bits, theirs.bounds) && (!has_test || self.test == other.test)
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

    /// Makes some bits of a register unknown, and its bounds.
    pub fn forget(&mut self, register: Reg, bits: u64, loss: Loss) {
        let old = self.get(register);
        let loss = if old.bits.known & bits == 0 { old.loss } else { loss };
        self.set(register, Partial::new(old.bits.within(!bits), loss));
    }

    pub fn to_file(&self) -> RegisterFile<KnownBits> {
        std::array::from_fn(|index| self.get(Reg(index as u8)).bits)
    }
}

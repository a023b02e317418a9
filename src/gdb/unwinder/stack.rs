//! The registers and stack slots that are made up at one position, for an unwinder to find.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_core::{Address, Register, Registers};

/// Why a register is given a value that is not, or may not be, its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StandIn {
    /// No unwind table describes the instruction, so the value is as GDB expects it. This is the true one, if known.
    Expected(Option<u64>),
    /// The value is right unless it has been restored from a slot that was overwritten.
    Presumed,
    /// The value lacks its authentication code.
    Unsigned,
    /// The value is the address of an artificial `jmp_buf`.
    JumpBuffer,
}

/// How far a slot can be taken for what was really in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotKind {
    /// The slot is part of a table or a trampoline that the program has no other value for.
    Fixed,
    /// A function saved this, and later returned by it or still had it at the end of history.
    Checked,
    /// A function saved this. It may since have been overwritten.
    Saved,
}

impl SlotKind {
    /// Returns the kind of the slots of a frame whose return address has or has not been checked.
    pub(super) fn saved(is_checked: bool) -> Self {
        if is_checked { Self::Checked } else { Self::Saved }
    }
}

/// The registers and stack slots that lead an unwinder along the call stack at one position.
pub struct SyntheticStack {
    /// The registers from which the unwinder starts.
    pub registers: Registers,
    /// The word in each slot, by address.
    slots: BTreeMap<Address, (SlotKind, u64)>,
    word_size: usize,
    /// Whether sp is in the artificial stack.
    pub is_artificial: bool,
    /// Whether GDB's own view of the innermost frame lags behind the instructions of a prologue or an epilogue.
    pub lags: bool,
    /// The registers that are given other values than their own, for another reason than the artificial stack.
    pub stand_ins: BTreeMap<Register, StandIn>,
    /// The addresses from sp up, as far as the frames have their true sizes, and so lie at true distances from it.
    pub true_to_scale: Range<Address>,
    /// Where GDB, misled by the unwind tables, would look for a caller. What is really there would give it a false one.
    pub misread: Range<Address>,
    /// The registers whose real values would give GDB a false caller.
    pub misleading: Vec<Register>,
    /// Whether x29 or x30 may not be as the calls have left it, so that GDB cannot unwind by itself.
    pub has_smashed_register: bool,
}

impl SyntheticStack {
    /// Returns a stack with no registers and no slots.
    pub(super) fn new(word_size: usize) -> Self {
        Self {
            registers: Registers::default(),
            slots: BTreeMap::new(),
            word_size,
            is_artificial: false,
            lags: false,
            stand_ins: BTreeMap::new(),
            true_to_scale: Range::default(),
            misread: Range::default(),
            misleading: Vec::new(),
            has_smashed_register: false,
        }
    }

    /// Drops the stand-ins that recovered values make needless, and gives the others their true values.
    pub fn correct_stand_ins(&mut self, recovered: &Registers) {
        self.stand_ins.retain(|&register, stand_in| match (recovered.get_u64(register), stand_in) {
            (Some(value), StandIn::Expected(real)) => {
                *real = Some(value);
                *real != self.registers.get_u64(register)
            }
            (Some(_), StandIn::Presumed | StandIn::Unsigned) => false,
            (None, _) | (_, StandIn::JumpBuffer) => true,
        });
    }

    /// Returns the byte at an address, if that is in a slot.
    pub fn slot_byte(&self, address: Address) -> Option<(SlotKind, u8)> {
        let (&start, &(kind, value)) = self.slots.range(..=address).next_back()?;
        Some((kind, *value.to_le_bytes()[..self.word_size].get(usize::try_from(address - start).ok()?)?))
    }

    /// Returns whether some addresses are those of exactly one slot.
    pub fn is_slot(&self, addresses: Range<Address>) -> bool {
        addresses.end - addresses.start == self.word_size as u64 && self.slots.contains_key(&addresses.start)
    }

    pub(super) fn add_slot(&mut self, address: Address, kind: SlotKind, value: u64) {
        self.slots.insert(address, (kind, value));
    }
}

//! The registers and stack slots that are rebuilt at one position, for GDB's unwinder to find.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_core::{Address, Register, Registers};
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_history::{Cursor, History, Position, Stack};
use etmdb_image::AddressSpace;

use super::outline::Outline;
use super::{Anchors, Layouts};

/// Who the frames are for.
#[derive(Clone, Copy)]
pub struct Request {
    /// Whether that is a GDB which is debugging 32-bit Arm.
    pub is_32_bit: bool,
    pub unwinder: Unwinder,
    /// Whether GDB takes a frame with no unwind table to be gone at a `ret`, as versions after 13 do.
    pub sees_returns: bool,
    /// How many of the innermost frames it needs at least.
    pub reach: usize,
    /// What the recovered values say of x29 and x30.
    pub fp: Option<u64>,
    pub link: Link,
    /// Whether the instructions that sign x30 may have had an effect.
    pub may_sign: bool,
}

impl Request {
    /// For frames that are to be worked out from the trace and the anchors alone.
    pub fn new(is_32_bit: bool, unwinder: Unwinder, reach: usize) -> Self {
        Self { is_32_bit, unwinder, reach, fp: None, link: Link::Untouched, may_sign: false, sees_returns: false }
    }
}

/// What will unwind the frames.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unwinder {
    /// GDB alone, which some registers have to suit.
    Gdb,
    /// GDB with the unwinder in gdb/etmdb.py, which can be told of any frame.
    Script,
    /// Another client, whose mistakes we do not know.
    Other,
}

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

/// What is known of x30.
#[derive(Clone, Copy)]
pub enum Link {
    /// Nothing is, but no recent instruction has written it.
    Untouched,
    /// It has been given a value that is not known, as from a slot that may have been overwritten.
    Lost,
    /// These are its [`Self::COMPARED`] bits.
    Holds(u64),
}

impl Link {
    /// The bits that are no part of an authentication code, and that the trace has of any branch's target.
    pub const COMPARED: u64 = 0xf_ffff_fffc;
}

/// How far a slot can be taken for what was really in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotKind {
    /// It is part of a table or a trampoline that the program has no other value for.
    Fixed,
    /// A function saved this, and later returned by it or still had it at the end of history.
    Checked,
    /// A function saved this. It may since have been overwritten.
    Saved,
}

pub struct Frames {
    pub registers: Registers,
    /// A word at each address.
    pub(super) slots: BTreeMap<Address, (SlotKind, u64)>,
    word_size: usize,
    /// Whether sp is in the artificial stack.
    pub is_artificial: bool,
    /// Whether GDB's own view of the innermost frame lags behind the instructions of a prologue or an epilogue.
    pub lags: bool,
    /// The registers that are given other values than their own, for another reason than the artificial stack.
    pub stand_ins: BTreeMap<Register, StandIn>,
    /// The addresses that the frames will return to.
    pub return_addresses: Vec<Address>,
    /// From sp up, as far as the frames have their true sizes, and so lie at true distances from it.
    pub true_to_scale: Range<Address>,
    /// Where GDB, misled by the unwind tables, would look for a caller. What is really there would give it a false one.
    pub misread: Range<Address>,
    /// The registers that would do the same.
    pub misleading: Vec<Register>,
    /// Whether x29 or x30 may not be as the calls have left it, so that GDB cannot unwind by itself.
    pub has_smashed_register: bool,
    /// Where frames may be that have been left out.
    pub(super) unbuilt: [Range<Address>; 2],
}

impl Frames {
    pub(super) fn of_words(word_size: usize) -> Self {
        let (registers, slots, return_addresses, true_to_scale, misread, misleading) = Default::default();
        Self {
            registers,
            slots,
            word_size,
            is_artificial: false,
            lags: false,
            stand_ins: BTreeMap::new(),
            return_addresses,
            true_to_scale,
            misread,
            misleading,
            has_smashed_register: false,
            unbuilt: Default::default(),
        }
    }

    /// Unless the pc there is not known.
    pub fn at(
        cursor: &mut Cursor,
        (history, position): (&History, Position),
        anchors: &mut Anchors,
        layouts: &mut Layouts,
        request: Request,
    ) -> Option<Self> {
        let (address, space) = (cursor.pc(history, position)?, history.space_at(position)?);
        let isa = cursor.isa(history, position).or((!request.is_32_bit).then_some(Isa::A64))?;
        [request.reach, usize::MAX].into_iter().find_map(|reach| {
            let outline = anchors.outline(cursor, (history, position), (space.version(), layouts.generation), reach);
            Self::build(Place { address, isa }, outline, space, layouts, request)
        })
    }

    /// The return addresses of all the frames of a thread that is at `pc`, with the anchors that it gave.
    pub fn callers(
        pc: Place,
        stack: &Stack,
        space: &AddressSpace,
        anchors: &mut Anchors,
        layouts: &mut Layouts,
    ) -> Vec<Address> {
        let request = Request::new(pc.isa != Isa::A64, Unwinder::Script, usize::MAX);
        let frames = Self::build(pc, anchors.whole_outline(stack), space, layouts, request);
        frames.map(|frames| frames.return_addresses).unwrap_or_default()
    }

    /// `None` if the outline is cut where it cannot be.
    fn build(
        pc: Place,
        mut outline: Outline<'_>,
        space: &AddressSpace,
        layouts: &mut Layouts,
        request: Request,
    ) -> Option<Self> {
        outline.end_at_debugger(space);
        if request.is_32_bit {
            Self::aarch32(pc, outline, space, &mut layouts.arm, request.unwinder)
        } else {
            Self::aarch64(pc, outline, space, &mut layouts.aarch64, request)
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

    /// Whether a request that reached further might say more of these addresses.
    pub fn leaves_out(&self, addresses: &Range<Address>) -> bool {
        self.unbuilt.iter().any(|span| addresses.start < span.end && span.start < addresses.end)
    }

    /// Returns the byte at an address, if that is in a slot.
    pub fn slot_byte(&self, address: Address) -> Option<(SlotKind, u8)> {
        let (&start, &(kind, value)) = self.slots.range(..=address).next_back()?;
        Some((kind, *value.to_le_bytes()[..self.word_size].get(usize::try_from(address - start).ok()?)?))
    }

    /// Whether some addresses are those of exactly one slot.
    pub fn is_slot(&self, addresses: Range<Address>) -> bool {
        addresses.end - addresses.start == self.word_size as u64 && self.slots.contains_key(&addresses.start)
    }

    pub(super) fn add_slot(&mut self, address: Address, kind: SlotKind, value: u64) {
        self.slots.insert(address, (kind, value));
    }
}

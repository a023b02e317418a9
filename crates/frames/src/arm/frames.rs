//! sp, lr, the frame pointers, their saved slots and the Thumb bit at one position, for GDB's unwinder to find.

use std::ops::Range;

use etmdb_core::Address;
use etmdb_core::arm::{CPSR, CPSR_THUMB, PC, SP, r};
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_history::FrameKind;
use etmdb_image::{AddressSpace, Saved};

use super::layout::{Layout, Layouts, Stop, signal_registers};
use super::state::{FOLLOWED, LR, State};
use crate::outline::{Boundary, Outline};
use crate::{Frames, SlotKind, StandIn, Unwinder};

/// Where frames go when their real place cannot be proven. It is below Linux's stacks, as GDB requires of inner frames.
pub const ARTIFICIAL_STACK: Range<Address> = Address(0x0a00_0000)..Address(0x0b00_0000);

/// Stands in for the signal trampoline when the trace has not shown where it is.
const ARTIFICIAL_TRAMPOLINE: Place = Place { address: Address(ARTIFICIAL_STACK.end.0 - 0x10), isa: Isa::A32 };
/// `mov r7, #__NR_sigreturn; svc #0`
const TRAMPOLINE_CODE: [u64; 2] = [0xe3a0_7077, 0xef00_0000];
/// The first word of a signal frame, by which GDB knows its layout.
const SIGFRAME_MAGIC: u64 = 0x5ac3_c35a;
/// For a register that is unknown but that cannot be unavailable. Nothing can be read at this address.
pub const PLACEHOLDER: Address = Address(ARTIFICIAL_STACK.end.0 - 0x1000);
pub const ARTIFICIAL_JUMP_BUFFER: Address = Address(ARTIFICIAL_STACK.end.0 - 0x800);
/// A table of the frames that GDB cannot unwind by itself, for the unwinder in gdb/etmdb.py.
const HINTS: Range<Address> = ARTIFICIAL_STACK.start..Address(ARTIFICIAL_STACK.start.0 + 0x10_0000);
const OUTERMOST_CFA: Address = Address(ARTIFICIAL_STACK.end.0 - 0x1_0000);
/// The room given to a frame whose size is not known. It holds a signal frame.
const UNKNOWN_SIZE: u64 = 0x1000;

/// One activation on the stack.
struct Level {
    pc: Place,
    /// `None` for a signal trampoline, whose frame the kernel made.
    layout: Option<Layout>,
    real_cfa: Option<Address>,
    cfa: Address,
    sp: Address,
    /// Those of [`FOLLOWED`].
    values: [Option<u64>; 3],
    /// How far its saved return address can be trusted.
    slot_kind: SlotKind,
}

/// An address as the link register holds it.
fn link(place: Place) -> u64 {
    place.address.0 | u64::from(place.isa == Isa::T32)
}

fn cpsr(place: Place) -> u64 {
    if place.isa == Isa::T32 { CPSR_THUMB.into() } else { 0 }
}

impl Frames {
    /// For a GDB that is debugging 32-bit Arm. Its unwinder from the script, if it has that, reads [`HINTS`].
    pub(crate) fn aarch32(
        pc: Place,
        mut outline: Outline<'_>,
        space: &AddressSpace,
        layouts: &mut Layouts,
        unwinder: Unwinder,
    ) -> Option<Self> {
        let mut frames = Self::of_words(4);
        // The pc of AArch64 code, such as the kernel's, does not fit.
        if pc.isa == Isa::A64 {
            return Some(frames);
        }
        frames.registers.set(PC, pc.address.0);
        frames.registers.set(CPSR, cpsr(pc));
        let mut levels = levels(pc, &outline, space, layouts);
        if let Some(layout) = &mut levels[0].layout {
            frames.lags = layout.lags();
            if frames.lags && layout.real.sp.is_some() && unwinder != Unwinder::Gdb {
                layout.view = (unwinder == Unwinder::Other).then_some(layout.real);
            }
        }
        let is_free = space.mappings().iter().all(|mapping| mapping.clipped(ARTIFICIAL_STACK).is_none());
        if is_free && place(&mut levels, &mut outline)? {
            frames.fill_aarch32(&levels, space, unwinder == Unwinder::Script);
            frames.note_aarch32_stand_ins(&levels);
            frames.unbuilt = if outline.is_cut(levels.len()) { outline.unbuilt } else { Default::default() };
        }
        // GDB refuses to step if it unwinds through a register that is unavailable. Without a table it may try any of
        // these, and it knows of no variable that could be in one.
        let row = space.arm_debug_frame_row(pc.address);
        for number in FOLLOWED {
            let is_needed = row.is_none_or(|row| number == LR && row.saved[usize::from(LR)] == Saved::InPlace);
            if is_needed && frames.registers.get(r(number)).is_none() {
                frames.registers.set(r(number), PLACEHOLDER.0);
            }
        }
        Some(frames)
    }

    fn fill_aarch32(&mut self, levels: &[Level], space: &AddressSpace, has_unwinder: bool) {
        let innermost = &levels[0];
        self.registers.set(SP, innermost.sp.0);
        for (number, value) in FOLLOWED.into_iter().zip(innermost.values) {
            value.inspect(|&value| self.registers.set(r(number), value));
        }
        self.is_artificial = ARTIFICIAL_STACK.contains(&innermost.sp);
        self.return_addresses = levels[1..].iter().map(|level| level.pc.address).collect();

        let mut hints = Vec::new();
        for (level, caller) in levels.iter().zip(&levels[1..]) {
            let Some(layout) = level.layout else {
                self.add_signal_frame(level, caller, space);
                continue;
            };
            let [r7, r11, _] = caller.values;
            let Some(view) = layout.view else {
                let pointers = [r7, r11].map(|value| value.unwrap_or(PLACEHOLDER.0));
                hints.push([level.pc.address.0, level.sp.0, level.cfa.0, link(caller.pc), pointers[0], pointers[1]]);
                // Once GDB has a wrong CFA, any slot that it hit upon would give it a false frame.
                if has_unwinder {
                    continue;
                }
                break;
            };
            for (register, value) in view.registers.into_iter().zip([r7, r11, Some(link(caller.pc))]) {
                if let (Saved::At(offset), Some(value)) = (register.saved, value) {
                    self.add_slot(level.cfa.offset(offset), level.slot_kind, value);
                }
            }
        }
        hints.truncate((HINTS.end - HINTS.start) as usize / 32);
        for (index, word) in (0..).zip([hints.len() as u64].into_iter().chain(hints.into_iter().flatten())) {
            self.add_slot(HINTS.start + 4 * index, SlotKind::Fixed, word);
        }
    }

    /// Notes the registers that are not known to hold what they have been given.
    fn note_aarch32_stand_ins(&mut self, levels: &[Level]) {
        let Level { layout: Some(layout), cfa, sp, values, .. } = levels[0] else { return };
        let is_real = |value: &u64| !ARTIFICIAL_STACK.contains(&Address(*value));
        let at = |offset: i64| cfa.offset(offset).0;
        if is_real(&sp.0) && layout.shown().sp != layout.real.sp {
            self.stand_ins.insert(SP, StandIn::Expected(layout.real.sp.map(at)));
        }
        for (index, number) in FOLLOWED.into_iter().enumerate() {
            if !values[index].as_ref().is_some_and(is_real) {
                continue;
            }
            let (shown, real) = (layout.shown().registers[index], layout.real.registers[index]);
            // A frame that goes on to return properly has had the right lr, and the right pointer to find it by.
            let sets =
                |level: &&Level| number == LR || level.layout.is_some_and(|own| own.shown().value(number).is_some());
            let is_checked = levels.iter().find(sets).is_some_and(|owner| owner.slot_kind == SlotKind::Checked);
            if shown.points != real.points || shown.points.is_none() && !real.is_intact {
                self.stand_ins.insert(r(number), StandIn::Expected(real.points.map(at)));
            } else if !is_checked {
                self.stand_ins.insert(r(number), StandIn::Presumed);
            }
        }
    }

    fn add_signal_frame(&mut self, level: &Level, interrupted: &Level, space: &AddressSpace) {
        if level.pc == ARTIFICIAL_TRAMPOLINE {
            self.add_slot(level.pc.address, SlotKind::Fixed, TRAMPOLINE_CODE[0]);
            self.add_slot(level.pc.address + 4, SlotKind::Fixed, TRAMPOLINE_CODE[1]);
        } else if space.module(level.pc.address).is_none() {
            // The kernel's own trampoline is in no file, and yet never changes.
            for address in [level.pc.address - 4, level.pc.address, level.pc.address + 4] {
                if let Some(opcode) = space.word(address) {
                    self.add_slot(address, SlotKind::Fixed, opcode.into());
                }
            }
        }
        self.add_slot(level.sp, SlotKind::Fixed, SIGFRAME_MAGIC);
        let start = level.sp + signal_registers(space, level.pc);
        let fixed = [(SP.0, level.cfa.0), (PC.0, interrupted.pc.address.0), (CPSR.0, cpsr(interrupted.pc))];
        let followed =
            FOLLOWED.into_iter().zip(interrupted.values).filter_map(|(number, value)| Some((number, value?)));
        for (number, value) in followed.chain(fixed) {
            self.add_slot(start + 4 * u64::from(number), level.slot_kind, value);
        }
    }
}

/// The activations, innermost first.
fn levels(pc: Place, outline: &Outline<'_>, space: &AddressSpace, layouts: &mut Layouts) -> Vec<Level> {
    let mut levels = Vec::new();
    let (mut pc, mut stop) = (pc, Stop::Innermost);
    for boundary @ &Boundary { kind, isa, cfa: real_cfa, .. } in &outline.boundaries {
        let layout = match kind {
            Some(FrameKind::Interrupted(_)) => None,
            Some(FrameKind::Call(address)) => Some(layouts.at(space, pc, stop, Some(Place { address, isa }))),
            _ => Some(layouts.at(space, pc, stop, None)),
        };
        levels.push(Level {
            pc,
            layout,
            real_cfa,
            cfa: Address(0),
            sp: Address(0),
            values: [None; 3],
            slot_kind: boundary.slot_kind(),
        });
        (pc, stop) = match kind {
            Some(FrameKind::Handler(None)) => (ARTIFICIAL_TRAMPOLINE, Stop::InCall),
            _ if isa == Isa::A64 => break,
            Some(FrameKind::Call(address) | FrameKind::Handler(Some(address))) => {
                (Place { address, isa }, Stop::InCall)
            }
            Some(FrameKind::Interrupted(Some(address))) => (Place { address, isa }, Stop::Interrupted),
            Some(FrameKind::Interrupted(None)) | None => break,
        };
    }
    levels
}

/// Gives every level its addresses and registers. Returns false if the artificial stack has no room for them, and `None` if
/// the outline is cut where it cannot be.
///
/// A frame's place depends only on the frames outside it and on the anchors, so it is the same at every position: GDB
/// knows a frame by its CFA.
fn place(levels: &mut [Level], outline: &mut Outline<'_>) -> Option<bool> {
    let state = |level: &Level| level.layout.map_or(State::UNKNOWN, |layout| layout.shown());
    for index in 1..levels.len() {
        let outer = levels[index - 1].real_cfa.zip(state(&levels[index]).sp).map(|(sp, offset)| sp.offset(-offset));
        levels[index].real_cfa = levels[index].real_cfa.or(outer);
    }
    let needs_hint = |index: usize| levels[index].layout.is_some_and(|layout| layout.view.is_none());
    outline.holds(levels.len(), levels.last()?.real_cfa, needs_hint).then_some(())?;
    let mut base = outline.base(levels.len(), OUTERMOST_CFA);
    for index in (0..levels.len()).rev() {
        let inner_cfa = index.checked_sub(1).and_then(|inner| levels[inner].real_cfa);
        let level = &mut levels[index];
        outline.note(index, level.real_cfa, &base);
        let state = state(level);
        let Some(cfa) = level.real_cfa.or(base.sp).or(base.artificial) else { return Some(false) };
        // A frame pointer lies inside its frame, however large that is.
        let known = state.base().map_or(0, |(_, offset)| offset);
        let below = |cfa: Address| state.sp.map_or(cfa.offset(known) - UNKNOWN_SIZE, |offset| cfa.offset(offset));
        let has_room = |sp: &Address| (HINTS.end..ARTIFICIAL_STACK.end).contains(sp);
        base.artificial = base.artificial.map(below).filter(has_room);
        let sp = state.sp.map(|offset| cfa.offset(offset)).or(inner_cfa).or(base.artificial);
        let Some(sp) = sp.filter(|_| base.artificial.is_some() || !ARTIFICIAL_STACK.contains(&cfa)) else {
            return Some(false);
        };
        for ((value, register), inherited) in level.values.iter_mut().zip(state.registers).zip(base.inherited) {
            *value = register.points.map(|offset| cfa.offset(offset).0).or(inherited.filter(|_| register.is_intact));
        }
        (base.sp, base.inherited) = (Some(sp), [level.values[0], level.values[1], Some(link(level.pc))]);
        [cfa, sp].into_iter().for_each(|end| base.cover(end..end + 16, ARTIFICIAL_STACK.contains(&end)));
        (level.cfa, level.sp) = (cfa, sp);
    }
    Some(true)
}

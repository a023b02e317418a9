//! Sets sp, lr, the frame pointers, their saved slots and the Thumb bit at one position, for GDB's unwinder to find.

use etmdb_core::Address;
use etmdb_core::arm::{CPSR, CPSR_THUMB, PC, SP, r};
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_frames::placing::aarch32::{AArch32, LR, TRACKED, sigframe};
use etmdb_frames::placing::{Activation, Arch, Fallback, Outline};
use etmdb_image::{AddressSpace, Saved};

use super::addresses::{ARTIFICIAL_STACK, HINTS, OUTERMOST_CFA, PLACEHOLDER, ROOM, UNKNOWN_SIZE};
use super::view::FrameView;
use crate::gdb::unwinder::build::SyntheticArch;
use crate::gdb::unwinder::request::{UnwindRequest, Unwinder};
use crate::gdb::unwinder::stack::{SlotKind, StandIn, SyntheticStack};

type Frame = Activation<FrameView>;

/// The code of the artificial trampoline: `mov r7, #__NR_sigreturn; svc #0`.
const TRAMPOLINE_CODE: [u64; 2] = [0xe3a0_7077, 0xef00_0000];
/// The first word of a signal frame, by which GDB knows its layout.
const SIGFRAME_MAGIC: u64 = 0x5ac3_c35a;

impl SyntheticArch for AArch32 {
    type FrameView = FrameView;
    const ARTIFICIAL: Fallback = Fallback {
        range: ARTIFICIAL_STACK,
        room: ROOM,
        top: OUTERMOST_CFA,
        unknown_size: UNKNOWN_SIZE,
        must_fit: true,
    };

    fn has_artificial_stack(space: &AddressSpace) -> bool {
        space.mappings().iter().all(|mapping| mapping.clipped(ARTIFICIAL_STACK).is_none())
    }

    fn lags(view: &FrameView) -> bool {
        view.seen.is_some_and(|seen| seen.sp != view.real.sp || seen.base() != view.real.base())
    }

    /// Gives the innermost frame its true shape for any client that can do without GDB's view of it.
    fn suit_client(view: &mut FrameView, _: Place, _: &AddressSpace, request: UnwindRequest) {
        if Self::lags(view) && view.real.sp.is_some() && request.unwinder != Unwinder::Gdb {
            view.seen = (request.unwinder == Unwinder::Other).then_some(view.real);
        }
    }

    fn fill(
        stack: &mut SyntheticStack,
        frames: &mut [Frame],
        _: &Outline<'_>,
        space: &AddressSpace,
        request: UnwindRequest,
    ) {
        if let Some(sp) = frames[0].sp {
            stack.registers.set(SP, sp.0);
        }
        for (number, value) in TRACKED.into_iter().zip(frames[0].values) {
            if let Some(value) = value {
                stack.registers.set(r(number), value);
            }
        }
        add_slots(stack, frames, space, request.unwinder == Unwinder::Script);
        note_stand_ins(stack, frames);
    }

    fn finish(stack: &mut SyntheticStack, pc: Place, space: &AddressSpace) {
        // The pc of AArch64 code, such as the kernel's, does not fit.
        if !Self::runs(pc.isa) {
            return;
        }
        stack.registers.set(PC, pc.address.0);
        stack.registers.set(CPSR, cpsr(pc));
        // GDB refuses to step if it unwinds through a register that is unavailable. Without a table it may try any of
        // these, and it knows of no variable that could be in one.
        let row = space.arm_debug_frame_row(pc.address);
        for number in TRACKED {
            let is_needed = row.is_none_or(|row| number == LR && row.saved[usize::from(LR)] == Saved::InPlace);
            if is_needed && stack.registers.get(r(number)).is_none() {
                stack.registers.set(r(number), PLACEHOLDER.0);
            }
        }
    }
}

/// Returns a CPSR in which only the Thumb bit is right.
fn cpsr(place: Place) -> u64 {
    if place.isa == Isa::T32 { CPSR_THUMB.into() } else { 0 }
}

/// Puts each caller's registers where GDB will look for them, and writes the [`HINTS`] for the script's unwinder.
fn add_slots(stack: &mut SyntheticStack, frames: &[Frame], space: &AddressSpace, has_unwinder: bool) {
    let mut hints = Vec::new();
    for (frame, caller) in frames.iter().zip(&frames[1..]) {
        let (Some(sp), Some(cfa)) = (frame.sp, frame.cfa) else { break };
        let Some(layout) = frame.layout else {
            add_signal_frame(stack, frame, sp, caller, cfa, space);
            continue;
        };
        let [r7, r11, _] = caller.values;
        let link = AArch32::link(caller.pc);
        let Some(seen) = layout.seen else {
            let pointers = [r7, r11].map(|value| value.unwrap_or(PLACEHOLDER.0));
            hints.push([frame.pc.address.0, sp.0, cfa.0, link, pointers[0], pointers[1]]);
            // Once GDB has a wrong CFA, any slot that it hit upon would give it a false frame.
            if has_unwinder {
                continue;
            }
            break;
        };
        for (register, value) in seen.registers.into_iter().zip([r7, r11, Some(link)]) {
            if let (Saved::At(offset), Some(value)) = (register.saved, value) {
                stack.add_slot(cfa.offset(offset), SlotKind::saved(frame.is_checked), value);
            }
        }
    }
    hints.truncate((HINTS.end - HINTS.start) as usize / 32);
    for (index, word) in (0..).zip([hints.len() as u64].into_iter().chain(hints.into_iter().flatten())) {
        stack.add_slot(HINTS.start + 4 * index, SlotKind::Fixed, word);
    }
}

/// Notes the registers that are not known to hold what they have been given.
fn note_stand_ins(stack: &mut SyntheticStack, frames: &[Frame]) {
    let Frame { layout: Some(layout), cfa: Some(cfa), sp: Some(sp), values, .. } = frames[0] else { return };
    let is_real = |value: &u64| !ARTIFICIAL_STACK.contains(&Address(*value));
    let at = |offset: i64| cfa.offset(offset).0;
    if is_real(&sp.0) && layout.shown().sp != layout.real.sp {
        stack.stand_ins.insert(SP, StandIn::Expected(layout.real.sp.map(at)));
    }
    for (index, number) in TRACKED.into_iter().enumerate() {
        if !values[index].as_ref().is_some_and(is_real) {
            continue;
        }
        let (shown, real) = (layout.shown().registers[index], layout.real.registers[index]);
        // A frame that goes on to return properly has had the right lr, and the right pointer to find it by.
        let sets = |frame: &&Frame| number == LR || frame.layout.is_some_and(|own| own.shown().value(number).is_some());
        let is_checked = frames.iter().find(sets).is_some_and(|owner| owner.is_checked);
        if shown.points != real.points || shown.points.is_none() && !real.is_intact {
            stack.stand_ins.insert(r(number), StandIn::Expected(real.points.map(at)));
        } else if !is_checked {
            stack.stand_ins.insert(r(number), StandIn::Presumed);
        }
    }
}

/// Adds the slots of the signal frame at `sp`, and the code of its trampoline if that is in no file.
fn add_signal_frame(
    stack: &mut SyntheticStack,
    frame: &Frame,
    sp: Address,
    interrupted: &Frame,
    cfa: Address,
    space: &AddressSpace,
) {
    if !frame.is_pc_known {
        stack.add_slot(frame.pc.address, SlotKind::Fixed, TRAMPOLINE_CODE[0]);
        stack.add_slot(frame.pc.address + 4, SlotKind::Fixed, TRAMPOLINE_CODE[1]);
    } else if space.module(frame.pc.address).is_none() {
        // The kernel's own trampoline is in no file, and yet never changes.
        for address in [frame.pc.address - 4, frame.pc.address, frame.pc.address + 4] {
            if let Some(opcode) = space.word(address) {
                stack.add_slot(address, SlotKind::Fixed, opcode.into());
            }
        }
    }
    stack.add_slot(sp, SlotKind::Fixed, SIGFRAME_MAGIC);
    let start = sp + sigframe::registers_offset(space, frame.pc);
    let fixed = [(SP.0, cfa.0), (PC.0, interrupted.pc.address.0), (CPSR.0, cpsr(interrupted.pc))];
    let tracked = TRACKED.into_iter().zip(interrupted.values).filter_map(|(number, value)| Some((number, value?)));
    for (number, value) in tracked.chain(fixed) {
        stack.add_slot(start + 4 * u64::from(number), SlotKind::saved(frame.is_checked), value);
    }
}

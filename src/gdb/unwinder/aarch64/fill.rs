//! Sets sp, x29, x30 and their saved slots at one position, for GDB's unwinder to find.

use etmdb_core::aarch64::{FP, LR, PC, SP};
use etmdb_core::{Address, Register};
use etmdb_decode::isa::P0Options;
use etmdb_decode::isa::a64::{self, INSTRUCTION_SIZE, SIGNAL_TRAMPOLINE};
use etmdb_decode::{Exit, Place};
use etmdb_frames::Link;
use etmdb_frames::placing::aarch64::{AArch64, FramePointer, sigframe};
use etmdb_frames::placing::{Activation, Fallback, Outline};
use etmdb_image::{AddressSpace, Saved};

use super::addresses::{ARTIFICIAL_STACK, HINTS, OUTERMOST_CFA, ROOM, UNKNOWN_FRAME_POINTER, UNKNOWN_SIZE};
use super::view::FrameView;
use crate::gdb::unwinder::build::SyntheticArch;
use crate::gdb::unwinder::request::{UnwindRequest, Unwinder};
use crate::gdb::unwinder::stack::{SlotKind, StandIn, SyntheticStack};

type Frame = Activation<FrameView>;

/// The index of x29 among the tracked registers.
const X29: usize = 0;

impl SyntheticArch for AArch64 {
    type FrameView = FrameView;
    const ARTIFICIAL: Fallback = Fallback {
        range: ARTIFICIAL_STACK,
        room: ROOM,
        top: OUTERMOST_CFA,
        unknown_size: UNKNOWN_SIZE,
        must_fit: false,
    };

    fn has_artificial_stack(_: &AddressSpace) -> bool {
        true
    }

    fn lags(view: &FrameView) -> bool {
        view.real.is_some()
    }

    /// Gives the innermost frame its true shape for any client that can do without GDB's view of it.
    fn suit_client(view: &mut FrameView, pc: Place, space: &AddressSpace, request: UnwindRequest) {
        let UnwindRequest { unwinder, may_sign, sees_returns, .. } = request;
        let is_ret = || space.word(pc.address).is_some_and(|opcode| opcode & 0xffff_fc1f == 0xd65f_0000);
        if let Some(real) = view.real
            && unwinder != Unwinder::Gdb
        {
            *view = FrameView::exact(real, unwinder == Unwinder::Other);
        } else if view.real.is_some() && sees_returns && is_ret() && space.unwind_row(pc.address).is_none() {
            // GDB then takes the register that the frame hung from for the CFA itself.
            view.state.sp = Some(0);
            if view.hangs_from_fp {
                view.state.fp = FramePointer::At(0);
            }
        }
        // x30 will be unavailable, unless its code has been recovered.
        let needs_signed_lr = may_sign && view.state.lr_is_signed && view.state.saved_lr == Saved::InPlace;
        if needs_signed_lr && unwinder == Unwinder::Script {
            view.gdb_follows = false;
        }
    }

    fn fill(
        stack: &mut SyntheticStack,
        frames: &mut [Frame],
        outline: &Outline<'_>,
        space: &AddressSpace,
        request: UnwindRequest,
    ) {
        let has_unwinder = request.unwinder == Unwinder::Script;
        // `longjmp` loads both registers on purpose, and GDB could not have unwound it anyway.
        let was_followed = frames[0].layout.is_some_and(|layout| layout.gdb_follows);
        let smashed = smashed_registers(frames, request);
        let shown = &frames[..count_to_show(frames, space, has_unwinder)];
        set_registers(stack, shown);
        add_slots(stack, shown, space, request);
        note_misreadings(stack, shown, space, has_unwinder);
        note_true_scale(stack, shown);
        for &register in &smashed {
            stack.registers.forget(register);
        }
        note_stand_ins(stack, frames, request);
        if was_followed && !smashed.is_empty() {
            // The true values win, even if GDB then finds a false caller, as it would have at the time.
            stack.misleading.clear();
            stack.has_smashed_register = true;
        }
        if outline.is_called_by_debugger || shown.len() < frames.len() {
            hide_caller(stack, shown);
        }
    }

    /// Sets the pc. That is all that a GDB which is debugging AArch64 is given in AArch32 code, since it
    /// cannot unwind that.
    fn finish(stack: &mut SyntheticStack, pc: Place, _: &AddressSpace) {
        stack.registers.set(PC, pc.address.0);
    }
}

/// Notes the registers that are not known to hold what they have been given, and corrects one that GDB does not use.
fn note_stand_ins(stack: &mut SyntheticStack, frames: &[Frame], request: UnwindRequest) {
    let Frame { layout: Some(layout), cfa, .. } = frames[0] else { return };
    if request.may_sign && layout.state.lr_is_signed && stack.registers.get(LR).is_some() {
        if request.unwinder == Unwinder::Gdb && layout.state.saved_lr == Saved::InPlace {
            stack.stand_ins.insert(LR, StandIn::Unsigned);
        } else {
            stack.registers.forget(LR);
        }
    }
    if stack.is_artificial {
        return;
    }
    let fp = stack.registers.get_u64(FP);
    if fp.is_some() {
        stack.stand_ins.insert(FP, StandIn::Presumed);
    }
    let Some(real) = layout.real else { return };
    let at = |offset| cfa.map(|cfa| cfa.offset(offset).0);
    let real_sp = real.sp.and_then(at);
    if let Some(sp) = real_sp
        && layout.hangs_from_fp
    {
        stack.registers.set(SP, sp);
    } else if real_sp != stack.registers.get_u64(SP) {
        stack.stand_ins.insert(SP, StandIn::Expected(real_sp));
    }
    if fp.is_some() && real.fp != layout.state.fp {
        let real_fp = if let FramePointer::At(offset) = real.fp { at(offset) } else { None };
        stack.stand_ins.insert(FP, StandIn::Expected(real_fp));
    }
}

/// Notes the memory and registers in which GDB would find a false caller, beyond the first frame that it cannot unwind.
fn note_misreadings(stack: &mut SyntheticStack, frames: &[Frame], space: &AddressSpace, has_unwinder: bool) {
    // The script's unwinder has a hint for each such frame but the outermost.
    let first = if has_unwinder { frames.len() - 1 } else { 0 };
    let misleads = |frame: &Frame| frame.layout.is_some_and(|layout| !layout.gdb_follows);
    if let Some(index) = frames[first..].iter().position(misleads).map(|index| first + index) {
        let end = frames.get(index + 1).unwrap_or(&frames[index]).cfa;
        stack.misread = frames[index].sp.zip(end).map(|(sp, end)| sp..end + 16).unwrap_or_default();
        if index == 0 {
            // The table of `longjmp` hangs from its argument.
            let base =
                space.unwind_row(frames[0].pc.address).and_then(|row| row.cfa).map(|(number, _)| Register(number));
            stack.misleading = [FP, LR].into_iter().chain(base).collect();
        }
    }
}

/// Notes how far from sp the frames have their true sizes.
fn note_true_scale(stack: &mut SyntheticStack, frames: &[Frame]) {
    let is_exact = |frame: &&Frame| frame.layout.is_some_and(|layout| layout.real.is_none());
    let sized = frames
        .iter()
        .take_while(is_exact)
        .take_while(|frame| frame.layout.is_some_and(|layout| layout.state.sp.is_some()));
    stack.true_to_scale =
        frames[0].sp.zip(sized.last().and_then(|frame| frame.cfa)).map(|(sp, cfa)| sp..cfa).unwrap_or_default();
}

/// Keeps GDB from finding the outermost frame's return address among the recovered values.
fn hide_caller(stack: &mut SyntheticStack, frames: &[Frame]) {
    if let Some(&Frame { cfa: Some(cfa), layout: Some(layout), .. }) = frames.last()
        && let Saved::At(offset) = layout.state.saved_lr
        && stack.misread.is_empty()
    {
        stack.misread = cfa.offset(offset)..cfa.offset(offset) + 8;
    }
    if frames.len() == 1 {
        stack.misleading.push(LR);
    }
}

/// Sets sp and x29.
fn set_registers(stack: &mut SyntheticStack, frames: &[Frame]) {
    if let Some(sp) = frames[0].sp {
        stack.registers.set(SP, sp.0);
    }
    // A callee may have restored x29 from a slot that was overwritten, so it is given only if GDB needs it.
    if let Some(fp) = frames[0].values[X29]
        && user_of_fp(frames).is_some()
    {
        stack.registers.set(FP, fp);
    }
}

/// Puts each caller's pc and x29 where GDB will look for them, and writes the [`HINTS`] for the script's unwinder.
fn add_slots(stack: &mut SyntheticStack, frames: &[Frame], space: &AddressSpace, request: UnwindRequest) {
    // The signal frame that holds the registers of the frame under way, unless they are the thread's own.
    let mut context: Option<Address> = None;
    let mut holds_registers = true;
    let mut hints = Vec::new();
    for (frame, caller) in frames.iter().zip(&frames[1..]) {
        let (Some(sp), Some(cfa)) = (frame.sp, frame.cfa) else { break };
        let Some(layout) = frame.layout else {
            add_signal_frame(stack, frame, sp, caller, cfa, space);
            context = Some(sp);
            holds_registers = true;
            continue;
        };
        if !layout.gdb_follows {
            let fp = caller.values[X29].unwrap_or(UNKNOWN_FRAME_POINTER.0);
            hints.extend([frame.pc.address.0, sp.0, cfa.0, caller.pc.address.0, fp]);
        }
        // What was really saved of a signed address has a code that we lack.
        let is_signed = request.may_sign && layout.state.lr_is_signed;
        let link_kind = SlotKind::saved(frame.is_checked && !is_signed);
        match (layout.state.saved_lr, context) {
            (Saved::At(offset), _) if layout.gdb_follows || !would_repeat(cfa.offset(offset), caller, space) => {
                stack.add_slot(cfa.offset(offset), link_kind, caller.pc.address.0);
            }
            (Saved::InRegister(n @ 0..=28), None) if holds_registers => {
                stack.registers.set(Register(n), caller.pc.address.0)
            }
            _ => {}
        }
        if holds_registers && layout.state.lr_is_intact {
            match context {
                Some(context) => stack.add_slot(context + sigframe::LR, link_kind, caller.pc.address.0),
                None => stack.registers.set(LR, caller.pc.address.0),
            }
        }
        if let (Saved::At(offset), Some(fp), true) = (layout.state.saved_fp, caller.values[X29], layout.gdb_follows) {
            // Only a function that finds its own return address by x29 checks that.
            let is_used = caller.layout.is_some_and(|layout| layout.hangs_from_fp);
            stack.add_slot(cfa.offset(offset), SlotKind::saved(is_used && caller.is_checked), fp);
        }
        // Once GDB has a wrong CFA, any slot that it hit upon would give it a false frame.
        if !layout.gdb_follows && request.unwinder != Unwinder::Script {
            break;
        }
        holds_registers = false;
    }
    for (index, word) in (0..).zip([hints.len() as u64 / 5].into_iter().chain(hints)) {
        stack.add_slot(HINTS + 8 * index, SlotKind::Fixed, word);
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
    let pc = frame.pc.address;
    let start = if space.word(pc) == Some(SIGNAL_TRAMPOLINE[1]) { pc - INSTRUCTION_SIZE } else { pc };
    if space.module(start).is_none() {
        let code = u64::from(SIGNAL_TRAMPOLINE[1]) << 32 | u64::from(SIGNAL_TRAMPOLINE[0]);
        stack.add_slot(start, SlotKind::Fixed, code);
    }
    let kind = SlotKind::saved(frame.is_checked);
    stack.add_slot(sp + sigframe::PC, kind, interrupted.pc.address.0);
    stack.add_slot(sp + sigframe::SP, kind, cfa.0);
    if let Some(fp) = interrupted.values[X29] {
        stack.add_slot(sp + sigframe::FP, kind, fp);
    }
}

/// Returns how many frames GDB may be led to. It must not reach one that it would repeat.
fn count_to_show(frames: &[Frame], space: &AddressSpace, has_unwinder: bool) -> usize {
    // To step over a call, GDB must find the caller at the callee's first and last instructions.
    let pc = frames[0].pc.address;
    let is_return = space.word(pc).and_then(|opcode| a64::classify(opcode, pc, P0Options::default()));
    let is_at_edge = is_return.is_some_and(|branch| branch.exit == Exit::Return)
        || space.function_extent(pc).is_some_and(|function| function.start == pc);
    // The script's unwinder has a hint for each frame but the outermost.
    let first = (if has_unwinder { frames.len() - 1 } else { 0 }).max(1 + usize::from(is_at_edge));
    let repeats = |index: &usize| frames[*index].layout.is_some_and(|layout| layout.repeats);
    (first..frames.len()).find(repeats).unwrap_or(frames.len())
}

/// Returns the index of the frame whose CFA GDB takes from the thread's own x29, if there is one.
fn user_of_fp(frames: &[Frame]) -> Option<usize> {
    let layouts = frames.iter().map_while(|frame| frame.layout).enumerate();
    let mut holders = layouts.filter(|(_, layout)| layout.hangs_from_fp || layout.state.saved_fp != Saved::InPlace);
    holders.next().filter(|(_, layout)| layout.hangs_from_fp).map(|(index, _)| index)
}

/// Returns those of x29 and x30 that may differ from what GDB needs, and marks the frames that it then cannot unwind.
fn smashed_registers(frames: &mut [Frame], request: UnwindRequest) -> Vec<Register> {
    let mut smashed = Vec::new();
    if let [Frame { layout: Some(layout), is_checked, .. }, caller, ..] = frames
        && layout.state.saved_lr == Saved::InPlace
        && match request.link {
            Link::Untouched => false,
            Link::Lost => !*is_checked,
            Link::Holds(address) => address != caller.pc.address.0 & Link::COMPARED,
        }
        && caller.is_pc_known
    {
        layout.gdb_follows = false;
        smashed.push(LR);
    }
    if let Some(index) = user_of_fp(frames)
        && let Frame { layout: Some(layout @ FrameView { real: None, .. }), values: [Some(fp), ..], .. } =
            &mut frames[index]
        && !ARTIFICIAL_STACK.contains(&Address(*fp))
        && request.fp.is_some_and(|real| real != *fp)
    {
        layout.gdb_follows = false;
        smashed.push(FP);
    }
    smashed
}

/// Returns whether a return address in `slot` would make GDB show the caller twice.
///
/// After the lazy resolver, GDB's sp is 16 bytes too low. It then finds the resolver's `slot` where it looks for the
/// caller's own, if that is at the bottom of the caller's frame, and shows the caller twice. It does not look past
/// `main`.
fn would_repeat(slot: Address, caller: &Frame, space: &AddressSpace) -> bool {
    let Some((Saved::At(offset), cfa)) = caller.layout.map(|layout| layout.state.saved_lr).zip(caller.cfa) else {
        return false;
    };
    cfa.offset(offset) - 16 == slot
        && space.function(caller.pc.address - 1).is_none_or(|function| function.name() != "main")
}

//! sp, x29, x30 and their saved slots at one position, for GDB's unwinder to find.

use std::ops::Range;

use etmdb_core::aarch64::{FP, LR, PC, SP};
use etmdb_core::{Address, Register};
use etmdb_decode::isa::a64::{
    INSTRUCTION_SIZE, SIGNAL_TRAMPOLINE, {self},
};
use etmdb_decode::isa::{Isa, P0Options};
use etmdb_decode::{Exit, Place};
use etmdb_history::FrameKind;
use etmdb_image::{AddressSpace, Saved};

use super::layout::{Layout, Layouts};
use super::prologue::FramePointer;
use crate::frames::{Frames, Link, Request, SlotKind, StandIn, Unwinder};
use crate::outline::{Boundary, Outline};

/// Where frames go when their real place cannot be proven. Linux puts nothing here unasked, and it is below every real
/// stack, as GDB requires of inner frames.
pub const ARTIFICIAL_STACK: Range<Address> = Address(0xa_0000_0000)..Address(0xb_0000_0000);

/// Stands in for the signal trampoline when the trace has not shown where it is.
const ARTIFICIAL_TRAMPOLINE: Address = Address(ARTIFICIAL_STACK.end.0 - 0x10);
/// A table of the frames that GDB cannot unwind by itself, for the unwinder in gdb/etmdb.py.
const HINTS: Address = ARTIFICIAL_STACK.start;
/// What the hints leave for frames.
const ROOM: Range<Address> = Address(HINTS.0 + 0x1000_0000)..ARTIFICIAL_STACK.end;
/// An unwinder in Python cannot call a register unavailable, so it gets an address at which nothing can be read.
const UNKNOWN_FRAME_POINTER: Address = Address(ARTIFICIAL_STACK.end.0 - 0x1000);
/// Stands in for the argument of `longjmp`.
pub const ARTIFICIAL_JUMP_BUFFER: Address = Address(ARTIFICIAL_STACK.end.0 - 0x800);
const OUTERMOST_CFA: Address = Address(ARTIFICIAL_STACK.end.0 - 0x1_0000);
/// The room given to a frame whose size is not known. It holds a signal frame.
const UNKNOWN_SIZE: u64 = 0x1_0000;

/// Offsets in the `rt_sigframe` that Linux pushes for a handler.
pub(super) mod sigframe {
    const REGISTERS: u64 = 128 + 176 + 8;
    pub const FP: u64 = REGISTERS + 8 * 29;
    pub const LR: u64 = REGISTERS + 8 * 30;
    pub const SP: u64 = REGISTERS + 8 * 31;
    pub const PC: u64 = REGISTERS + 8 * 32;
}

/// One activation on the stack.
struct Level {
    pc: Address,
    /// `None` for a signal trampoline, whose frame the kernel made.
    layout: Option<Layout>,
    /// Real addresses at first, where they are known.
    cfa: Option<Address>,
    sp: Option<Address>,
    fp: Option<Address>,
    /// How far its saved return address can be trusted.
    slot_kind: SlotKind,
}

impl Frames {
    /// For a GDB that is debugging AArch64. Its unwinder from the script, if it has that, reads [`HINTS`].
    pub(crate) fn aarch64(
        pc: Place,
        mut outline: Outline<'_>,
        space: &AddressSpace,
        layouts: &mut Layouts,
        request: Request,
    ) -> Option<Self> {
        let has_unwinder = request.unwinder == Unwinder::Script;
        let mut frames = Self::of_words(8);
        // A GDB that is debugging AArch64 cannot unwind AArch32 code.
        if pc.isa != Isa::A64 {
            frames.registers.set(PC, pc.address.0);
            return Some(frames);
        }
        let mut levels = levels(pc.address, &outline, space, layouts);
        if let Some(layout) = &mut levels[0].layout {
            frames.lags = layout.real.is_some();
            suit(layout, pc.address, space, request);
        }
        place(&mut levels, &mut outline)?;
        // `longjmp` loads both registers on purpose, and GDB could not have unwound it anyway.
        let was_followed = levels[0].layout.is_some_and(|layout| layout.gdb_follows);
        let smashed = smashed_registers(&mut levels, request);
        let shown = &levels[..count_to_show(&levels, space, has_unwinder)];
        frames.fill(shown, space, request);
        frames.measure(shown, space, has_unwinder);
        frames.return_addresses = levels[1..].iter().map(|level| level.pc).collect();
        for &register in &smashed {
            frames.registers.forget(register);
        }
        frames.note_stand_ins(&levels, request);
        if was_followed && !smashed.is_empty() {
            // The true values win, even if GDB then finds a false caller, as it would have at the time.
            frames.misleading.clear();
            frames.has_smashed_register = true;
        }
        if outline.is_called_by_debugger || shown.len() < levels.len() {
            frames.hide_caller(shown);
        }
        frames.unbuilt = if outline.is_cut(levels.len()) { outline.unbuilt } else { Default::default() };
        Some(frames)
    }

    /// Notes the registers that are not known to hold what they have been given, and corrects one that GDB does not use.
    fn note_stand_ins(&mut self, levels: &[Level], request: Request) {
        let Level { layout: Some(layout), cfa, .. } = levels[0] else { return };
        if request.may_sign && layout.state.lr_is_signed && self.registers.get(LR).is_some() {
            if request.unwinder == Unwinder::Gdb && layout.state.saved_lr == Saved::InPlace {
                self.stand_ins.insert(LR, StandIn::Unsigned);
            } else {
                self.registers.forget(LR);
            }
        }
        if self.is_artificial {
            return;
        }
        let fp = self.registers.get_u64(FP);
        if fp.is_some() {
            self.stand_ins.insert(FP, StandIn::Presumed);
        }
        let Some(real) = layout.real else { return };
        let at = |offset| cfa.map(|cfa| cfa.offset(offset).0);
        let real_sp = real.sp.and_then(at);
        if let Some(sp) = real_sp.filter(|_| layout.hangs_from_fp) {
            self.registers.set(SP, sp);
        } else if real_sp != self.registers.get_u64(SP) {
            self.stand_ins.insert(SP, StandIn::Expected(real_sp));
        }
        if fp.is_some() && real.fp != layout.state.fp {
            let real_fp = if let FramePointer::At(offset) = real.fp { at(offset) } else { None };
            self.stand_ins.insert(FP, StandIn::Expected(real_fp));
        }
    }

    fn measure(&mut self, levels: &[Level], space: &AddressSpace, has_unwinder: bool) {
        // The script's unwinder has a hint for each such frame but the outermost.
        let first = if has_unwinder { levels.len() - 1 } else { 0 };
        let misleads = |level: &Level| level.layout.is_some_and(|layout| !layout.gdb_follows);
        if let Some(index) = levels[first..].iter().position(misleads).map(|index| first + index) {
            let end = levels.get(index + 1).unwrap_or(&levels[index]).cfa;
            self.misread = levels[index].sp.zip(end).map(|(sp, end)| sp..end + 16).unwrap_or_default();
            // The table of `longjmp` hangs from its argument.
            let base = space.unwind_row(levels[0].pc).and_then(|row| row.cfa).map(|(number, _)| Register(number));
            self.misleading = [FP, LR].into_iter().chain(base).filter(|_| index == 0).collect();
        }
        let is_exact = |level: &&Level| level.layout.is_some_and(|layout| layout.real.is_none());
        let sized = levels
            .iter()
            .take_while(is_exact)
            .take_while(|level| level.layout.is_some_and(|layout| layout.state.sp.is_some()));
        self.true_to_scale =
            levels[0].sp.zip(sized.last().and_then(|level| level.cfa)).map(|(sp, cfa)| sp..cfa).unwrap_or_default();
    }

    /// Keeps GDB from finding the outermost frame's return address among the recovered values.
    fn hide_caller(&mut self, levels: &[Level]) {
        if let Some(&Level { cfa: Some(cfa), layout: Some(layout), .. }) = levels.last()
            && let Saved::At(offset) = layout.state.saved_lr
            && self.misread.is_empty()
        {
            self.misread = cfa.offset(offset)..cfa.offset(offset) + 8;
        }
        self.misleading.extend((levels.len() == 1).then_some(LR));
    }

    fn fill(&mut self, levels: &[Level], space: &AddressSpace, request: Request) {
        let innermost = &levels[0];
        self.registers.set(PC, innermost.pc.0);
        innermost.sp.inspect(|sp| self.registers.set(SP, sp.0));
        // A callee may have restored x29 from a slot that was overwritten, so it is given only if GDB needs it.
        if let Some(fp) = innermost.fp.filter(|_| user_of_fp(levels).is_some()) {
            self.registers.set(FP, fp.0);
        }
        self.is_artificial = innermost.sp.is_some_and(|sp| ARTIFICIAL_STACK.contains(&sp));

        // The signal frame that holds the registers of the level under way, unless they are the thread's own.
        let mut context: Option<Address> = None;
        let mut holds_registers = true;
        let mut hints = Vec::new();
        for (level, caller) in levels.iter().zip(&levels[1..]) {
            let (Some(sp), Some(cfa)) = (level.sp, level.cfa) else { break };
            let Some(layout) = level.layout else {
                let start = if space.word(level.pc) == Some(SIGNAL_TRAMPOLINE[1]) {
                    level.pc - INSTRUCTION_SIZE
                } else {
                    level.pc
                };
                if space.module(start).is_none() {
                    self.add_slot(
                        start,
                        SlotKind::Fixed,
                        u64::from(SIGNAL_TRAMPOLINE[1]) << 32 | u64::from(SIGNAL_TRAMPOLINE[0]),
                    );
                }
                self.add_slot(sp + sigframe::PC, level.slot_kind, caller.pc.0);
                self.add_slot(sp + sigframe::SP, level.slot_kind, cfa.0);
                if let Some(fp) = caller.fp {
                    self.add_slot(sp + sigframe::FP, level.slot_kind, fp.0);
                }
                (context, holds_registers) = (Some(sp), true);
                continue;
            };
            if !layout.gdb_follows {
                hints.extend([level.pc.0, sp.0, cfa.0, caller.pc.0, caller.fp.unwrap_or(UNKNOWN_FRAME_POINTER).0]);
            }
            // What was really saved of a signed address has a code that we lack.
            let is_signed = request.may_sign && layout.state.lr_is_signed;
            let link_kind = if is_signed { SlotKind::Saved } else { level.slot_kind };
            match (layout.state.saved_lr, context) {
                (Saved::At(offset), _) if layout.gdb_follows || !would_repeat(cfa.offset(offset), caller, space) => {
                    self.add_slot(cfa.offset(offset), link_kind, caller.pc.0);
                }
                (Saved::InRegister(n @ 0..=28), None) if holds_registers => {
                    self.registers.set(Register(n), caller.pc.0)
                }
                _ => {}
            }
            if holds_registers && layout.state.lr_is_intact {
                match context {
                    Some(context) => self.add_slot(context + sigframe::LR, link_kind, caller.pc.0),
                    None => self.registers.set(LR, caller.pc.0),
                }
            }
            if let (Saved::At(offset), Some(fp), true) = (layout.state.saved_fp, caller.fp, layout.gdb_follows) {
                // Only a function that finds its own return address by x29 checks that.
                let is_used = caller.layout.is_some_and(|layout| layout.hangs_from_fp);
                self.add_slot(cfa.offset(offset), if is_used { caller.slot_kind } else { SlotKind::Saved }, fp.0);
            }
            // Once GDB has a wrong CFA, any slot that it hit upon would give it a false frame.
            if !layout.gdb_follows && request.unwinder != Unwinder::Script {
                break;
            }
            holds_registers = false;
        }
        for (index, word) in (0..).zip([hints.len() as u64 / 5].into_iter().chain(hints)) {
            self.add_slot(HINTS + 8 * index, SlotKind::Fixed, word);
        }
    }
}

/// Gives the innermost frame its true shape for any client that can do without GDB's view of it.
fn suit(layout: &mut Layout, pc: Address, space: &AddressSpace, request: Request) {
    let Request { unwinder, may_sign, sees_returns, .. } = request;
    let is_ret = || space.word(pc).is_some_and(|opcode| opcode & 0xffff_fc1f == 0xd65f_0000);
    if let Some(real) = layout.real.filter(|_| unwinder != Unwinder::Gdb) {
        *layout = Layout::exact(real, unwinder == Unwinder::Other);
    } else if layout.real.is_some() && sees_returns && is_ret() && space.unwind_row(pc).is_none() {
        // GDB then takes the register that the frame hung from for the CFA itself.
        layout.state.sp = Some(0);
        if layout.hangs_from_fp {
            layout.state.fp = FramePointer::At(0);
        }
    }
    // x30 will be unavailable, unless its code has been recovered.
    let needs_signed_lr = may_sign && layout.state.lr_is_signed && layout.state.saved_lr == Saved::InPlace;
    if needs_signed_lr && unwinder == Unwinder::Script {
        layout.gdb_follows = false;
    }
}

/// Returns how many levels GDB may be led to. It must not reach one that it would repeat.
fn count_to_show(levels: &[Level], space: &AddressSpace, has_unwinder: bool) -> usize {
    // To step over a call, GDB must find the caller at the callee's first and last instructions.
    let pc = levels[0].pc;
    let is_return = space.word(pc).and_then(|opcode| a64::classify(opcode, pc, P0Options::default()));
    let is_at_edge = is_return.is_some_and(|branch| branch.exit == Exit::Return)
        || space.function_extent(pc).is_some_and(|function| function.start == pc);
    // The script's unwinder has a hint for each frame but the outermost.
    let first = (if has_unwinder { levels.len() - 1 } else { 0 }).max(1 + usize::from(is_at_edge));
    let repeats = |index: &usize| levels[*index].layout.is_some_and(|layout| layout.repeats);
    (first..levels.len()).find(repeats).unwrap_or(levels.len())
}

/// Returns the index of the level whose CFA GDB takes from the thread's own x29, if there is one.
fn user_of_fp(levels: &[Level]) -> Option<usize> {
    let layouts = levels.iter().map_while(|level| level.layout).enumerate();
    let mut holders = layouts.filter(|(_, layout)| layout.hangs_from_fp || layout.state.saved_fp != Saved::InPlace);
    holders.next().filter(|(_, layout)| layout.hangs_from_fp).map(|(index, _)| index)
}

/// Returns those of x29 and x30 that may differ from what GDB needs, and marks the levels that it then cannot unwind.
fn smashed_registers(levels: &mut [Level], request: Request) -> Vec<Register> {
    let mut smashed = Vec::new();
    if let [Level { layout: Some(layout), slot_kind, .. }, caller, ..] = levels
        && layout.state.saved_lr == Saved::InPlace
        && match request.link {
            Link::Untouched => false,
            Link::Lost => *slot_kind != SlotKind::Checked,
            Link::Holds(address) => address != caller.pc.0 & Link::COMPARED,
        }
        && caller.pc != ARTIFICIAL_TRAMPOLINE
    {
        layout.gdb_follows = false;
        smashed.push(LR);
    }
    let is_real = |fp: &Address| !ARTIFICIAL_STACK.contains(fp);
    if let Some(index) = user_of_fp(levels)
        && let Level { layout: Some(layout @ Layout { real: None, .. }), fp: Some(fp), .. } = &mut levels[index]
        && is_real(fp)
        && request.fp.is_some_and(|real| real != fp.0)
    {
        layout.gdb_follows = false;
        smashed.push(FP);
    }
    smashed
}

/// After the lazy resolver, GDB's sp is 16 bytes too low. It then finds the resolver's `slot` where it looks for the
/// caller's own, if that is at the bottom of the caller's frame, and shows the caller twice. It does not look past `main`.
fn would_repeat(slot: Address, caller: &Level, space: &AddressSpace) -> bool {
    let Some((Saved::At(offset), cfa)) = caller.layout.map(|layout| layout.state.saved_lr).zip(caller.cfa) else {
        return false;
    };
    cfa.offset(offset) - 16 == slot && space.function(caller.pc - 1).is_none_or(|function| function.name() != "main")
}

/// The activations, innermost first.
fn levels(pc: Address, outline: &Outline<'_>, space: &AddressSpace, layouts: &mut Layouts) -> Vec<Level> {
    let mut levels = Vec::new();
    let (mut pc, mut site) = (pc, pc);
    for boundary @ &Boundary { kind, cfa, .. } in &outline.boundaries {
        let layout = match kind {
            Some(FrameKind::Interrupted(_)) => None,
            Some(FrameKind::Call(address)) => Some(layouts.at(space, site, Some(address))),
            _ => Some(layouts.at(space, site, None)),
        };
        levels.push(Level { pc, layout, cfa, sp: None, fp: None, slot_kind: boundary.slot_kind() });
        (pc, site) = match kind {
            Some(FrameKind::Call(address)) => (address, address - INSTRUCTION_SIZE),
            Some(FrameKind::Handler(trampoline)) => {
                (trampoline.unwrap_or(ARTIFICIAL_TRAMPOLINE), ARTIFICIAL_TRAMPOLINE)
            }
            Some(FrameKind::Interrupted(Some(pc))) => (pc, pc),
            Some(FrameKind::Interrupted(None)) | None => break,
        };
    }
    levels
}

/// Gives every level its addresses. A level's sp is the CFA of the level inside it.
///
/// A frame's place depends only on the frames outside it and on the anchors, so it is the same at every position: GDB
/// knows a frame by its CFA.
fn place(levels: &mut [Level], outline: &mut Outline<'_>) -> Option<()> {
    let size = |level: &Level| level.layout.and_then(|layout| layout.state.sp).map(|offset| -offset);
    for index in 1..levels.len() {
        let outer = levels[index - 1].cfa.zip(size(&levels[index])).map(|(sp, size)| sp.offset(size));
        levels[index].cfa = levels[index].cfa.or(outer);
    }
    let needs_hint = |index: usize| levels[index].layout.is_some_and(|layout| !layout.gdb_follows);
    outline.holds(levels.len(), levels.last()?.cfa, needs_hint).then_some(())?;
    let mut base = outline.base(levels.len(), OUTERMOST_CFA);
    for index in (0..levels.len()).rev() {
        let inner_cfa = index.checked_sub(1).and_then(|inner| levels[inner].cfa);
        let level = &mut levels[index];
        outline.note(index, level.cfa, &base);
        let cfa = level.cfa.or(base.sp).or(base.artificial);
        let below = |cfa: Address| size(level).map(|size| cfa.offset(-size));
        // Beyond its room, an artificial address would pass for a real one.
        base.artificial =
            base.artificial.map(|cfa| below(cfa).unwrap_or(cfa - UNKNOWN_SIZE)).filter(|sp| ROOM.contains(sp));
        let is_artificial = cfa.is_some_and(|cfa| ARTIFICIAL_STACK.contains(&cfa));
        let sp = cfa.and_then(below).filter(|sp| !is_artificial || ROOM.contains(sp));
        base.sp = sp.or(inner_cfa).or(base.artificial);
        let fp = match level.layout.map(|layout| layout.state.fp) {
            Some(FramePointer::At(offset)) => cfa.map(|cfa| cfa.offset(offset)),
            Some(FramePointer::Inherited) => base.inherited[0].map(Address),
            Some(FramePointer::Unknown) | None => None,
        };
        base.inherited[0] = fp.map(|fp| fp.0);
        // Its slots lie at one end or the other, and the ends may be on different stacks.
        for end in [cfa, base.sp].into_iter().flatten() {
            base.cover(end..end + 16, ARTIFICIAL_STACK.contains(&end));
        }
        (level.cfa, level.sp, level.fp) = (cfa, base.sp, fp);
    }
    Some(())
}

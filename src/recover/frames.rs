//! sp, x29, x30 and their saved slots at one position, for GDB's unwinder to find.

use std::collections::BTreeMap;
use std::ops::Range;

use gdbstub_target::aarch64::{FP, LR, PC, SP};
use gdbstub_target::{Register, Registers};

use super::layout::Layout;
use super::prologue::FramePointer;
use super::{Anchors, Layouts};
use crate::decode::isa::a64::{INSTRUCTION_SIZE, SIGNAL_TRAMPOLINE};
use crate::history::{FrameKind, Stack};
use crate::image::{Address, AddressSpace, Saved};

/// Where frames go when their real place cannot be proven. Linux puts nothing here unasked, and it is below every real
/// stack, as GDB requires of inner frames.
pub const ARTIFICIAL_STACK: Range<Address> = Address(0xa_0000_0000)..Address(0xb_0000_0000);

/// Stands in for the signal trampoline when the trace has not shown where it is.
const ARTIFICIAL_TRAMPOLINE: Address = Address(ARTIFICIAL_STACK.end.0 - 0x10);
/// A table of the frames that GDB cannot unwind by itself, for the unwinder in gdb/etmdb.py.
const HINTS: Address = ARTIFICIAL_STACK.start;
/// An unwinder in Python cannot call a register unavailable, so it gets an address at which nothing can be read.
const UNKNOWN_FRAME_POINTER: Address = Address(ARTIFICIAL_STACK.end.0 - 0x1000);
/// Stands in for the argument of `longjmp`.
pub(super) const ARTIFICIAL_JUMP_BUFFER: Address = Address(ARTIFICIAL_STACK.end.0 - 0x800);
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
}

pub struct Frames {
    pub registers: Registers,
    /// A word at each address.
    slots: BTreeMap<Address, u64>,
    word_size: usize,
    /// Whether sp is in [`ARTIFICIAL_STACK`].
    pub is_artificial: bool,
    /// Whether sp and x29 are those of the function's body, though its epilogue has already changed them.
    pub lags: bool,
    /// The addresses that the frames will return to.
    pub return_addresses: Vec<Address>,
    /// From sp up, as far as the frames have their true sizes, and so lie at true distances from it.
    pub true_to_scale: Range<Address>,
    /// Where GDB, misled by the unwind tables, would look for a caller. What is really there would give it a false one.
    pub misread: Range<Address>,
    /// The registers that would do the same.
    pub misleading: Vec<Register>,
    /// Those of the frames that are in their real places, from the innermost to the first that is not.
    pub(super) activations: Vec<Activation>,
}

pub(super) struct Activation {
    /// The instruction that it is at, or the call that it is in.
    pub site: Address,
    pub cfa: Address,
    pub return_address: Option<Address>,
}

impl Frames {
    pub(super) fn of_words(word_size: usize) -> Self {
        let (registers, slots, return_addresses, true_to_scale, misread, misleading, activations) = Default::default();
        Self {
            registers,
            slots,
            word_size,
            is_artificial: false,
            lags: false,
            return_addresses,
            true_to_scale,
            misread,
            misleading,
            activations,
        }
    }

    /// `has_unwinder` says that GDB has loaded the unwinder that reads [`HINTS`].
    pub fn new(
        pc: Address,
        stack: Option<&Stack>,
        space: &AddressSpace,
        anchors: &Anchors,
        layouts: &mut Layouts,
        has_unwinder: bool,
    ) -> Self {
        let mut levels = levels(pc, stack, space, anchors, layouts);
        place(&mut levels);
        let mut frames = Self::of_words(8);
        frames.fill(&levels, space, has_unwinder);
        frames.measure(&levels, space, has_unwinder);
        frames
    }

    /// For AArch32 code, which a GDB that is debugging AArch64 cannot unwind.
    pub fn pc_alone(pc: Address) -> Self {
        let mut frames = Self::of_words(8);
        frames.registers.set(PC, pc.0);
        frames
    }

    /// The byte at an address, if that is in a slot.
    pub fn byte(&self, address: Address) -> Option<u8> {
        let (start, value) = self.slots.range(..=address).next_back()?;
        value.to_le_bytes()[..self.word_size].get(usize::try_from(address - *start).ok()?).copied()
    }

    pub(super) fn add_slot(&mut self, address: Address, value: u64) {
        self.slots.insert(address, value);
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
        let is_exact = |level: &&Level| level.layout.is_some_and(|layout| !layout.lags);
        let exact = || levels.iter().take_while(is_exact);
        let sized = exact().take_while(|level| level.layout.is_some_and(|layout| layout.state.sp.is_some()));
        self.true_to_scale =
            levels[0].sp.zip(sized.last().and_then(|level| level.cfa)).map(|(sp, cfa)| sp..cfa).unwrap_or_default();
        let activation = |(index, level): (usize, &Level)| {
            let site = if index == 0 { level.pc } else { level.pc - INSTRUCTION_SIZE };
            let cfa = level.cfa.filter(|cfa| !ARTIFICIAL_STACK.contains(cfa))?;
            Some(Activation { site, cfa, return_address: levels.get(index + 1).map(|caller| caller.pc) })
        };
        self.activations = exact().enumerate().map_while(activation).collect();
    }

    fn fill(&mut self, levels: &[Level], space: &AddressSpace, has_unwinder: bool) {
        let innermost = &levels[0];
        self.registers.set(PC, innermost.pc.0);
        innermost.sp.inspect(|sp| self.registers.set(SP, sp.0));
        innermost.fp.inspect(|fp| self.registers.set(FP, fp.0));
        self.is_artificial = innermost.sp.is_some_and(|sp| ARTIFICIAL_STACK.contains(&sp));
        self.lags = innermost.layout.is_some_and(|layout| layout.lags);
        self.return_addresses = levels[1..].iter().map(|level| level.pc).collect();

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
                if space.word(start).is_none() {
                    self.slots.insert(start, u64::from(SIGNAL_TRAMPOLINE[1]) << 32 | u64::from(SIGNAL_TRAMPOLINE[0]));
                }
                self.slots.extend([(sp + sigframe::PC, caller.pc.0), (sp + sigframe::SP, cfa.0)]);
                self.slots.extend(caller.fp.map(|fp| (sp + sigframe::FP, fp.0)));
                (context, holds_registers) = (Some(sp), true);
                continue;
            };
            if !layout.gdb_follows {
                hints.extend([level.pc.0, sp.0, cfa.0, caller.pc.0, caller.fp.unwrap_or(UNKNOWN_FRAME_POINTER).0]);
            }
            match (layout.state.saved_lr, context) {
                (Saved::At(offset), _) if layout.gdb_follows || !would_repeat(cfa.offset(offset), caller, space) => {
                    self.slots.insert(cfa.offset(offset), caller.pc.0);
                }
                (Saved::InRegister(n @ 0..=28), None) if holds_registers => {
                    self.registers.set(Register(n), caller.pc.0)
                }
                _ => {}
            }
            if holds_registers && layout.state.lr_is_intact {
                match context {
                    Some(context) => drop(self.slots.insert(context + sigframe::LR, caller.pc.0)),
                    None => self.registers.set(LR, caller.pc.0),
                }
            }
            if let (Saved::At(offset), Some(fp), true) = (layout.state.saved_fp, caller.fp, layout.gdb_follows) {
                self.slots.insert(cfa.offset(offset), fp.0);
            }
            // Once GDB has a wrong CFA, any slot that it hit upon would give it a false frame.
            if !layout.gdb_follows && !has_unwinder {
                break;
            }
            holds_registers = false;
        }
        self.slots.extend((0..).map(|index| HINTS + 8 * index).zip([hints.len() as u64 / 5].into_iter().chain(hints)));
    }
}

/// After the lazy resolver, GDB's sp is 16 bytes too low. It then finds the resolver's `slot` where it looks for the
/// caller's own, if that is at the bottom of the caller's frame, and shows the caller twice. It does not look past `main`.
fn would_repeat(slot: Address, caller: &Level, space: &AddressSpace) -> bool {
    let Some((Saved::At(offset), cfa)) = caller.layout.map(|layout| layout.state.saved_lr).zip(caller.cfa) else {
        return false;
    };
    cfa.offset(offset) - 16 == slot && space.function(caller.pc - 1).is_none_or(|function| function.name() != "main")
}

/// The activations, innermost first: those that the trace shows, and then those that only the real stack does.
fn levels(
    pc: Address,
    stack: Option<&Stack>,
    space: &AddressSpace,
    anchors: &Anchors,
    layouts: &mut Layouts,
) -> Vec<Level> {
    let traced = stack.iter().flat_map(|stack| &stack.frames).map(|frame| {
        let anchor = frame.id.and_then(|id| anchors.frames.get(&id));
        let kind = match frame.kind {
            FrameKind::Handler(None) | FrameKind::Interrupted(None) => anchor.and_then(|anchor| anchor.kind),
            _ => None,
        };
        (Some(kind.unwrap_or(frame.kind)), anchor.map(|anchor| anchor.cfa))
    });
    let beyond = stack.and_then(|stack| anchors.beyond.get(&stack.root)).map_or(&[][..], |beyond| beyond);
    let boundaries = traced.chain(beyond.iter().map(|anchor| (anchor.kind, Some(anchor.cfa)))).chain([(None, None)]);

    let mut levels = Vec::new();
    let (mut pc, mut site) = (pc, pc);
    for (kind, cfa) in boundaries {
        let layout = match kind {
            Some(FrameKind::Interrupted(_)) => None,
            Some(FrameKind::Call(address)) => Some(layouts.at(space, site, Some(address))),
            _ => Some(layouts.at(space, site, None)),
        };
        levels.push(Level { pc, layout, cfa, sp: None, fp: None });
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
fn place(levels: &mut [Level]) {
    let size = |level: &Level| level.layout.and_then(|layout| layout.state.sp).map(|offset| -offset);
    for index in 1..levels.len() {
        let outer = levels[index - 1].cfa.zip(size(&levels[index])).map(|(sp, size)| sp.offset(size));
        levels[index].cfa = levels[index].cfa.or(outer);
    }
    let (mut artificial, mut sp, mut fp) = (OUTERMOST_CFA, None, None);
    for index in (0..levels.len()).rev() {
        let inner_cfa = index.checked_sub(1).and_then(|inner| levels[inner].cfa);
        let level = &mut levels[index];
        let cfa = level.cfa.or(sp).unwrap_or(artificial);
        artificial = size(level).map_or(artificial - UNKNOWN_SIZE, |size| artificial.offset(-size));
        sp = Some(size(level).map(|size| cfa.offset(-size)).or(inner_cfa).unwrap_or(artificial));
        fp = match level.layout.map(|layout| layout.state.fp) {
            Some(FramePointer::At(offset)) => Some(cfa.offset(offset)),
            Some(FramePointer::Inherited) => fp,
            Some(FramePointer::Unknown) | None => None,
        };
        (level.cfa, level.sp, level.fp) = (Some(cfa), sp, fp);
    }
}

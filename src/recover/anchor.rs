//! Ties frames of the call stack to the real stack of a process or a core.
//!
//! A frame stays where it is for as long as it lives. So what is learnt at a stop holds for all the past in which that
//! frame was on the stack, and for good.

use std::rc::Rc;

use gdbstub_target::Registers;
use gdbstub_target::aarch64::{FP, LR, PAUTH_CMASK, PC, SP};
use rustc_hash::FxHashMap;

use super::Layouts;
use super::frames::sigframe;
use super::outline::Bases;
use super::prologue::FramePointer;
use crate::decode::isa::Isa;
use crate::decode::isa::a64::{self, INSTRUCTION_SIZE};
use crate::history::{Frame, FrameId, FrameKind, Stack};
use crate::image::{Address, AddressSpace, Saved};

/// A thread as it really is at the end of its history.
pub struct Present<'a> {
    pub registers: &'a Registers,
    /// Fills the start of a buffer, and says how much.
    pub read: &'a mut dyn FnMut(Address, &mut [u8]) -> usize,
    pub space: &'a AddressSpace,
    pub is_32_bit: bool,
}

/// The same, with its memory in words.
pub(super) struct Thread<'a> {
    pub registers: &'a Registers,
    pub read_word: &'a mut dyn FnMut(Address) -> Option<u64>,
    pub space: &'a AddressSpace,
}

/// Where an activation really is, and how it was entered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Anchor {
    pub cfa: Address,
    /// `None` for the outermost one.
    pub kind: Option<FrameKind>,
    /// That of the address in `kind`.
    pub isa: Isa,
}

/// For one thread.
#[derive(Default)]
pub struct Anchors {
    /// By the boundary through which the activation was entered.
    pub(super) frames: FxHashMap<FrameId, Anchor>,
    /// The activations from an unknown end of the call stack outwards, which only the real stack shows.
    pub(super) beyond: FxHashMap<FrameId, Rc<[Anchor]>>,
    pub(super) bases: Bases,
}

/// The registers of one frame.
#[derive(Clone, Copy)]
struct Level {
    pc: Address,
    /// Whether `pc` is a return address, and so follows the instruction that the frame is at.
    returns: bool,
    sp: Address,
    fp: Option<u64>,
    lr: Option<u64>,
}

impl Anchors {
    /// Longer stacks than this are corrupt, or loop.
    const LIMIT: usize = 1 << 24;

    /// `stack` is the call stack at the end of history. If the real stack disagrees with it, nothing is learnt.
    pub fn learn(&mut self, stack: &Stack, present: Present<'_>, layouts: &mut Layouts) {
        let Present { registers, read, space, is_32_bit } = present;
        let size = if is_32_bit { 4 } else { 8 };
        // A stack that has overflowed has a quarter of a million frames, so read ahead.
        let (mut ahead, mut start, mut length) = ([0; 4096], Address(0), 0);
        let read_word = &mut |address: Address| {
            if (address - start).saturating_add(size as u64) > length as u64 {
                let rest_of_page = ahead.len() - address.0 as usize % ahead.len();
                (start, length) = (address, read(address, &mut ahead[..rest_of_page.max(size)]));
            }
            let mut bytes = [0; 8];
            bytes[..size].copy_from_slice(ahead[..length][(address - start) as usize..].get(..size)?);
            Some(u64::from_le_bytes(bytes))
        };
        let learn = if is_32_bit { Self::learn_aarch32 } else { Self::learn_aarch64 };
        learn(self, stack, &mut Thread { registers, read_word, space }, layouts);
    }

    fn learn_aarch64(&mut self, stack: &Stack, present: &mut Thread<'_>, layouts: &mut Layouts) {
        let register = |register| present.registers.get_u64(register);
        let (Some(pc), Some(sp)) = (register(PC), register(SP)) else { return };
        let innermost =
            Some(Level { pc: Address(pc), returns: false, sp: Address(sp), fp: register(FP), lr: register(LR) });
        self.learn_by(stack, innermost, |inner, traced| {
            let (cfa, outer) = unwind(inner, traced.map(|frame| frame.kind), present, layouts)?;
            Some((cfa, outer.map(|(kind, level)| (kind, Isa::A64, level))))
        });
    }

    pub fn retain(&mut self, keep: impl Fn(FrameId) -> bool) {
        self.frames.retain(|&id, _| keep(id));
        self.beyond.retain(|&id, _| keep(id));
    }

    /// `unwind` gives a level's CFA and the level outside it, with the boundary between them.
    pub(super) fn learn_by<L: Copy>(
        &mut self,
        stack: &Stack,
        mut level: Option<L>,
        mut unwind: impl FnMut(L, Option<Frame>) -> Option<(Address, Option<(FrameKind, Isa, L)>)>,
    ) {
        let mut found = Vec::new();
        while let Some(inner) = level.filter(|_| found.len() < Self::LIMIT) {
            let traced = stack.frames.get(found.len()).copied();
            let Some((cfa, outer)) = unwind(inner, traced) else { break };
            match (traced, outer) {
                (Some(traced), Some((real, ..))) if contradicts(traced.kind, real) => return,
                (Some(_), None) => return,
                _ => {}
            }
            let (kind, isa) = outer.map_or((None, Isa::A64), |(kind, isa, _)| (Some(kind), isa));
            found.push(Anchor { cfa, kind, isa });
            level = outer.map(|(.., level)| level);
        }
        self.bases = Bases::default();
        let ids = stack.frames.iter().map(|frame| frame.id).chain([Some(stack.root)]);
        self.frames.extend(ids.zip(&found).filter_map(|(id, &anchor)| Some((id?, anchor))));
        if let Some(beyond) = found.get(stack.frames.len()..) {
            self.beyond.insert(stack.root, beyond.into());
        }
    }
}

/// A handler may change where it returns to, and a system call may be set to restart, so only calls must agree.
fn contradicts(traced: FrameKind, real: FrameKind) -> bool {
    match (traced, real) {
        (FrameKind::Call(a), FrameKind::Call(b)) => a != b,
        _ => std::mem::discriminant(&traced) != std::mem::discriminant(&real),
    }
}

/// The frame's CFA, and the frame outside it unless that cannot be trusted.
fn unwind(
    inner: Level,
    traced: Option<FrameKind>,
    present: &mut Thread<'_>,
    layouts: &mut Layouts,
) -> Option<(Address, Option<(FrameKind, Level)>)> {
    let space = present.space;
    let read = &mut *present.read_word;
    let in_trampoline = [inner.pc, inner.pc - INSTRUCTION_SIZE].iter().any(|&pc| a64::is_signal_trampoline(space, pc));
    if matches!(traced, Some(FrameKind::Interrupted(_))) || traced.is_none() && in_trampoline {
        let (pc, sp) = (Address(read(inner.sp + sigframe::PC)?), Address(read(inner.sp + sigframe::SP)?));
        let level =
            Level { pc, returns: false, sp, fp: read(inner.sp + sigframe::FP), lr: read(inner.sp + sigframe::LR) };
        return Some((sp, Some((FrameKind::Interrupted(Some(pc)), level))));
    }

    let site = if inner.returns { inner.pc - INSTRUCTION_SIZE } else { inner.pc };
    let hint = if let Some(FrameKind::Call(address)) = traced { Some(address) } else { None };
    let layout = layouts.at(space, site, hint);
    let state = layout.state;
    // A layout that lags is not the real one. Code that we merely lack is not a wild jump.
    let is_just_called = !inner.returns && hint.is_some() && inner.lr == hint.map(|address| address.0);
    if layout.lags || space.mapping(site).is_none() && !is_just_called {
        return None;
    }
    let cfa = match (state.sp, state.fp) {
        (Some(offset), _) => inner.sp.offset(-offset),
        (None, FramePointer::At(offset)) => Address(inner.fp?).offset(-offset),
        (None, _) => return None,
    };
    let mut restore = |saved, own| match saved {
        Saved::InPlace => own,
        Saved::At(offset) => read(cfa.offset(offset)),
        Saved::InRegister(register) if !inner.returns => present.registers.get_u64(gdbstub_target::Register(register)),
        _ => None,
    };
    let fp = restore(state.saved_fp, inner.fp);
    // Without the mask, take a signature to fill all the bits that no address of Linux uses unasked.
    let signature = present.registers.get_u64(PAUTH_CMASK).unwrap_or(0xffff << 48);
    let unsigned =
        |address: u64| Address(if address >> 55 & 1 == 0 { address & !signature } else { address | signature });
    let pc = restore(state.saved_lr, inner.lr).map(unsigned);
    let outer = pc.filter(|_| cfa > inner.sp || !inner.returns && cfa == inner.sp).and_then(|pc| {
        let kind = if a64::is_signal_trampoline(space, pc) || matches!(traced, Some(FrameKind::Handler(_))) {
            FrameKind::Handler(Some(pc))
        } else {
            Some(FrameKind::Call(pc)).filter(|_| traced.is_some() || a64::follows_call(space, pc))?
        };
        Some((kind, Level { pc, returns: matches!(kind, FrameKind::Call(_)), sp: cfa, fp, lr: None }))
    });
    Some((cfa, outer))
}

//! Ties frames of the call stack to the real stack of a 64-bit process.

use etmdb_core::Address;
use etmdb_core::aarch64::{FP, LR, PAUTH_CMASK, PC, SP};
use etmdb_decode::isa::Isa;
use etmdb_decode::isa::a64::{
    INSTRUCTION_SIZE, {self},
};
use etmdb_history::{FrameKind, Stack};
use etmdb_image::Saved;

use super::frames::sigframe;
use super::layout::Layouts;
use super::prologue::FramePointer;
use crate::anchor::{Thread, Walk};

/// The registers of one frame.
#[derive(Clone, Copy)]
struct Level {
    pc: Address,
    /// Whether `pc` is a return address, and so follows the instruction that the frame is at.
    returns: bool,
    sp: Address,
    fp: Option<u64>,
    lr: Option<u64>,
    /// Whether `pc` is taken from the trace, because the real return address is another or is not known.
    is_by_trace: bool,
}

impl Walk {
    pub(crate) fn aarch64(stack: &Stack, present: &mut Thread<'_>, layouts: &mut Layouts) -> Self {
        let register = |register| present.registers.get_u64(register);
        let (Some(pc), Some(sp)) = (register(PC).map(Address), register(SP).map(Address)) else {
            return Self::default();
        };
        let innermost = Level { pc, returns: false, sp, fp: register(FP), lr: register(LR), is_by_trace: false };
        let (mut intact, mut is_smashed) = (0, false);
        let walk = Self::by(stack, Some(innermost), |inner, traced| {
            let (cfa, outer) = unwind(inner, traced.map(|frame| frame.kind), present, layouts)?;
            is_smashed |= outer.is_some_and(|(_, level)| level.is_by_trace);
            intact += usize::from(!is_smashed);
            // Beyond the trace there is only the stack, and what has smashed part of that may have smashed more.
            let outer = outer.filter(|_| traced.is_some() || !is_smashed);
            Some((cfa, outer.map(|(kind, level)| (kind, Isa::A64, level))))
        });
        Self { intact: walk.intact.min(intact), ..walk }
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
        let level = Level {
            pc,
            returns: false,
            sp,
            fp: read(inner.sp + sigframe::FP),
            lr: read(inner.sp + sigframe::LR),
            is_by_trace: false,
        };
        return Some((sp, Some((FrameKind::Interrupted(Some(pc)), level))));
    }

    let site = if inner.returns { inner.pc - INSTRUCTION_SIZE } else { inner.pc };
    let hint = if let Some(FrameKind::Call(address)) = traced { Some(address) } else { None };
    let layout = layouts.at(space, site, hint);
    let state = layout.state;
    // A layout that lags is not the real one. Code that we merely lack is not a wild jump.
    let is_just_called = !inner.returns && hint.is_some() && inner.lr == hint.map(|address| address.0);
    if layout.real.is_some() || space.mapping(site).is_none() && !is_just_called {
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
        Saved::InRegister(register) if !inner.returns => present.registers.get_u64(etmdb_core::Register(register)),
        _ => None,
    };
    let fp = restore(state.saved_fp, inner.fp);
    // Without the mask, take a signature to fill all the bits that no address of Linux uses unasked.
    let signature = present.registers.get_u64(PAUTH_CMASK).unwrap_or(0xffff << 48);
    let unsigned =
        |address: u64| Address(if address >> 55 & 1 == 0 { address & !signature } else { address | signature });
    let pc = restore(state.saved_lr, inner.lr).map(unsigned);
    // A smashed return address moves no frame whose size is known. But a wrong x29 would.
    if let Some(traced) = hint.filter(|&traced| pc != Some(traced) && (state.sp.is_some() || pc.is_none())) {
        let level =
            Level { pc: traced, returns: true, sp: cfa, fp: fp.filter(|_| pc.is_none()), lr: None, is_by_trace: true };
        return Some((cfa, Some((FrameKind::Call(traced), level))));
    }
    let outer = pc.filter(|_| cfa > inner.sp || !inner.returns && cfa == inner.sp).and_then(|pc| {
        let kind = if a64::is_signal_trampoline(space, pc) || matches!(traced, Some(FrameKind::Handler(_))) {
            FrameKind::Handler(Some(pc))
        } else {
            Some(FrameKind::Call(pc)).filter(|_| traced.is_some() || a64::follows_call(space, pc))?
        };
        Some((
            kind,
            Level { pc, returns: matches!(kind, FrameKind::Call(_)), sp: cfa, fp, lr: None, is_by_trace: false },
        ))
    });
    Some((cfa, outer))
}

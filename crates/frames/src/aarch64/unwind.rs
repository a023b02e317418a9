//! The architecture's trait for AArch64, most of which is how to unwind a real stack.

use etmdb_core::aarch64::{FP, LR, PAUTH_CMASK, PC, SP};
use etmdb_core::{Address, Register, Registers};
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_decode::isa::a64::{self, INSTRUCTION_SIZE};
use etmdb_history::{Frame, FrameKind};
use etmdb_image::Saved;

use super::layout::instruction_of;
use super::sigframe;
use super::state::{FramePointer, State};
use crate::arch::{Arch, Caller, LayoutSource, Pause, Site, Thread, Unwound};

/// 64-bit Arm.
pub struct AArch64;

/// The registers of one frame of a real stack.
#[derive(Clone, Copy)]
pub struct UnwindRegisters {
    pc: Address,
    /// Whether `pc` is a return address, and so follows the instruction that the frame is at.
    returns: bool,
    sp: Address,
    fp: Option<u64>,
    lr: Option<u64>,
}

impl Arch for AArch64 {
    const WORD_SIZE: usize = 8;
    const ONLY_ISA: Option<Isa> = Some(Isa::A64);
    type State = State;
    type UnwindRegisters = UnwindRegisters;

    fn runs(isa: Isa) -> bool {
        isa == Isa::A64
    }

    /// Returns true, since an exception handler may have interrupted code of either architecture.
    fn returns_to(_: Isa) -> bool {
        true
    }

    fn link(to: Place) -> u64 {
        to.address.0
    }

    fn innermost(registers: &Registers) -> Option<UnwindRegisters> {
        let get = |register| registers.get_u64(register);
        Some(UnwindRegisters { pc: Address(get(PC)?), returns: false, sp: Address(get(SP)?), fp: get(FP), lr: get(LR) })
    }

    fn unwind(
        inner: UnwindRegisters,
        traced: Option<Frame>,
        thread: &mut Thread<'_>,
        layouts: &mut impl LayoutSource<Self>,
    ) -> Option<Unwound<UnwindRegisters>> {
        let traced = traced.map(|frame| frame.kind);
        let space = thread.space;
        let read = &mut *thread.read_word;
        let caller = |kind, registers| Caller { kind, isa: Isa::A64, registers, is_by_trace: false };
        let in_trampoline =
            [inner.pc, inner.pc - INSTRUCTION_SIZE].iter().any(|&pc| a64::is_signal_trampoline(space, pc));
        if matches!(traced, Some(FrameKind::Interrupted(_))) || traced.is_none() && in_trampoline {
            let (pc, sp) = (Address(read(inner.sp + sigframe::PC)?), Address(read(inner.sp + sigframe::SP)?));
            let registers = UnwindRegisters {
                pc,
                returns: false,
                sp,
                fp: read(inner.sp + sigframe::FP),
                lr: read(inner.sp + sigframe::LR),
            };
            return Some(Unwound { cfa: sp, caller: Some(caller(FrameKind::Interrupted(Some(pc)), registers)) });
        }

        let hint = if let Some(FrameKind::Call(address)) = traced { Some(address) } else { None };
        let at = |address| Place { address, isa: Isa::A64 };
        let pause = if inner.returns { Pause::InCall } else { Pause::Innermost };
        let site = Site { pc: at(inner.pc), pause, caller: hint.map(at) };
        let state = layouts.exact_state(space, site)?;
        // Code that we merely lack is not a wild jump.
        let is_just_called = !inner.returns && hint.is_some() && inner.lr == hint.map(|address| address.0);
        if space.mapping(instruction_of(site)).is_none() && !is_just_called {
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
            Saved::InRegister(register) if !inner.returns => thread.registers.get_u64(Register(register)),
            _ => None,
        };
        let fp = restore(state.saved_fp, inner.fp);
        // Without the mask, take a signature to fill all the bits that no address of Linux uses unasked.
        let signature = thread.registers.get_u64(PAUTH_CMASK).unwrap_or(0xffff << 48);
        let unsigned =
            |address: u64| Address(if address >> 55 & 1 == 0 { address & !signature } else { address | signature });
        let pc = restore(state.saved_lr, inner.lr).map(unsigned);
        // A smashed return address moves no frame whose size is known. But a wrong x29 would.
        if let Some(traced) = hint.filter(|&traced| pc != Some(traced) && (state.sp.is_some() || pc.is_none())) {
            let fp = if pc.is_none() { fp } else { None };
            let registers = UnwindRegisters { pc: traced, returns: true, sp: cfa, fp, lr: None };
            let caller = Caller { is_by_trace: true, ..caller(FrameKind::Call(traced), registers) };
            return Some(Unwound { cfa, caller: Some(caller) });
        }
        let moves_outwards = cfa > inner.sp || !inner.returns && cfa == inner.sp;
        let (Some(pc), true) = (pc, moves_outwards) else { return Some(Unwound { cfa, caller: None }) };
        let kind = if a64::is_signal_trampoline(space, pc) || matches!(traced, Some(FrameKind::Handler(_))) {
            FrameKind::Handler(Some(pc))
        } else if traced.is_some() || a64::follows_call(space, pc) {
            FrameKind::Call(pc)
        } else {
            return Some(Unwound { cfa, caller: None });
        };
        let registers = UnwindRegisters { pc, returns: matches!(kind, FrameKind::Call(_)), sp: cfa, fp, lr: None };
        Some(Unwound { cfa, caller: Some(caller(kind, registers)) })
    }
}

//! The architecture's trait for AArch32, most of which is how to unwind a real stack.

use etmdb_core::arm::{CPSR, CPSR_THUMB, PC, SP, r};
use etmdb_core::{Address, Registers};
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_history::{Frame, FrameKind};
use etmdb_image::Saved;

use super::sigframe;
use super::state::{State, TRACKED};
use crate::arch::{Arch, Caller, LayoutSource, Pause, Site, Thread, Unwound};
use crate::shape::{LINK, TrackedValues};

/// 32-bit Arm.
pub struct AArch32;

/// The registers of one frame of a real stack.
#[derive(Clone, Copy)]
pub struct UnwindRegisters {
    pc: Place,
    pause: Pause,
    sp: Address,
    values: TrackedValues,
}

impl UnwindRegisters {
    /// Collects the registers from a function that reads each by its number.
    fn read(pause: Pause, mut register: impl FnMut(u16) -> Option<u64>) -> Option<Self> {
        let pc = place(register(PC.0)?, register(CPSR.0)? & u64::from(CPSR_THUMB) != 0);
        Some(Self { pc, pause, sp: Address(register(SP.0)?), values: TRACKED.map(register) })
    }

    /// Returns the result of unwinding to these registers, from a frame that was entered by `kind`.
    fn unwound(self, kind: FrameKind) -> Unwound<Self> {
        Unwound { cfa: self.sp, caller: Some(Caller { kind, isa: self.pc.isa, registers: self, is_by_trace: false }) }
    }
}

fn place(address: u64, thumb: bool) -> Place {
    Place { address: Address(address & !1), isa: if thumb { Isa::T32 } else { Isa::A32 } }
}

impl Arch for AArch32 {
    const WORD_SIZE: usize = 4;
    const ONLY_ISA: Option<Isa> = None;
    type State = State;
    type UnwindRegisters = UnwindRegisters;

    fn runs(isa: Isa) -> bool {
        isa != Isa::A64
    }

    fn returns_to(isa: Isa) -> bool {
        Self::runs(isa)
    }

    fn link(to: Place) -> u64 {
        to.address.0 | u64::from(to.isa == Isa::T32)
    }

    fn innermost(registers: &Registers) -> Option<UnwindRegisters> {
        let register = |number| registers.get_u64(if number == CPSR.0 { CPSR } else { r(number) });
        UnwindRegisters::read(Pause::Innermost, register)
    }

    fn unwind(
        inner: UnwindRegisters,
        traced: Option<Frame>,
        thread: &mut Thread<'_>,
        layouts: &mut impl LayoutSource<Self>,
    ) -> Option<Unwound<UnwindRegisters>> {
        let space = thread.space;
        let read = &mut *thread.read_word;
        let kind = traced.map(|frame| frame.kind);
        let is_trampoline = |pc: Place| pc.isa.is_signal_trampoline(space, pc.address);
        if matches!(kind, Some(FrameKind::Interrupted(_))) || kind.is_none() && is_trampoline(inner.pc) {
            let start = inner.sp + sigframe::registers_offset(space, inner.pc);
            let outer = UnwindRegisters::read(Pause::Interrupted, |number| read(start + 4 * u64::from(number)))?;
            return Some(outer.unwound(FrameKind::Interrupted(Some(outer.pc.address))));
        }

        let caller = match traced {
            Some(Frame { kind: FrameKind::Call(address), isa, .. }) => Some(Place { address, isa }),
            _ => None,
        };
        // Nothing can have run where there is no code, as after a call through a wild pointer.
        let is_just_called = inner.pause != Pause::InCall
            && space.mapping(inner.pc.address).is_none()
            && caller.is_some_and(|caller| inner.values[LINK].map(|lr| lr & !1) == Some(caller.address.0));
        let site = Site { pc: inner.pc, pause: inner.pause, caller };
        let state = if is_just_called { State::ENTRY } else { layouts.exact_state(space, site)? };
        let bases = [(Some(inner.sp.0), state.sp)].into_iter();
        let mut bases = bases.chain(inner.values.into_iter().zip(state.registers.map(|register| register.points)));
        let cfa = bases.find_map(|(value, offset)| Some(Address(value?).offset(-offset?)))?;
        let [r7, r11, lr] = std::array::from_fn(|index| match state.registers[index].saved {
            Saved::InPlace => inner.values[index],
            Saved::At(offset) => read(cfa.offset(offset)),
            _ => None,
        });
        let moves_outwards = cfa > inner.sp || inner.pause != Pause::InCall && cfa == inner.sp;
        let (Some(lr), true) = (lr, moves_outwards) else { return Some(Unwound { cfa, caller: None }) };
        let pc = place(lr, lr & 1 != 0);
        let kind = if is_trampoline(pc) || matches!(kind, Some(FrameKind::Handler(_))) {
            FrameKind::Handler(Some(pc.address))
        } else if kind.is_some() || pc.isa.call_before(space, pc.address).is_some() {
            FrameKind::Call(pc.address)
        } else {
            return Some(Unwound { cfa, caller: None });
        };
        Some(UnwindRegisters { pc, pause: Pause::InCall, sp: cfa, values: [r7, r11, None] }.unwound(kind))
    }
}

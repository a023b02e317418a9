//! Ties frames of the call stack to the real stack of a 32-bit process.

use etmdb_core::Address;
use etmdb_core::arm::{CPSR, CPSR_THUMB, PC, SP, r};
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_history::{Frame, FrameKind, Stack};
use etmdb_image::Saved;

use super::layout::{Layouts, Stop, signal_registers};
use super::state::{FOLLOWED, State};
use crate::anchor::{Thread, Walk};

/// The registers of one frame.
#[derive(Clone, Copy)]
struct Level {
    pc: Place,
    stop: Stop,
    sp: Address,
    /// Those of [`FOLLOWED`].
    values: [Option<u64>; 3],
}

impl Level {
    fn of(stop: Stop, mut register: impl FnMut(u16) -> Option<u64>) -> Option<Self> {
        let pc = place(register(PC.0)?, register(CPSR.0)? & u64::from(CPSR_THUMB) != 0);
        Some(Self { pc, stop, sp: Address(register(SP.0)?), values: FOLLOWED.map(register) })
    }
}

fn place(address: u64, thumb: bool) -> Place {
    Place { address: Address(address & !1), isa: if thumb { Isa::T32 } else { Isa::A32 } }
}

impl Walk {
    pub(crate) fn aarch32(stack: &Stack, present: &mut Thread<'_>, layouts: &mut Layouts) -> Self {
        let register = |number| present.registers.get_u64(if number == CPSR.0 { CPSR } else { r(number) });
        let innermost = Level::of(Stop::Innermost, register);
        Self::by(stack, innermost, |inner, traced| {
            let (cfa, outer) = unwind(inner, traced, present, layouts)?;
            Some((cfa, outer.map(|(kind, level)| (kind, level.pc.isa, level))))
        })
    }
}

/// The frame's CFA, and the frame outside it unless that cannot be trusted.
fn unwind(
    inner: Level,
    traced: Option<Frame>,
    present: &mut Thread<'_>,
    layouts: &mut Layouts,
) -> Option<(Address, Option<(FrameKind, Level)>)> {
    let (space, read) = (present.space, &mut *present.read_word);
    let kind = traced.map(|frame| frame.kind);
    let is_trampoline = |pc: Place| pc.isa.is_signal_trampoline(space, pc.address);
    if matches!(kind, Some(FrameKind::Interrupted(_))) || kind.is_none() && is_trampoline(inner.pc) {
        let start = inner.sp + signal_registers(space, inner.pc);
        let level = Level::of(Stop::Interrupted, |number| read(start + 4 * u64::from(number)))?;
        return Some((level.sp, Some((FrameKind::Interrupted(Some(level.pc.address)), level))));
    }

    let caller = match traced {
        Some(Frame { kind: FrameKind::Call(address), isa, .. }) => Some(Place { address, isa }),
        _ => None,
    };
    // Nothing can have run where there is no code, as after a call through a wild pointer.
    let is_just_called = inner.stop != Stop::InCall
        && space.mapping(inner.pc.address).is_none()
        && caller.is_some_and(|caller| inner.values[2].map(|lr| lr & !1) == Some(caller.address.0));
    let state = if is_just_called { State::ENTRY } else { layouts.at(space, inner.pc, inner.stop, caller).real };
    let bases = [(Some(inner.sp.0), state.sp)].into_iter();
    let mut bases = bases.chain(inner.values.into_iter().zip(state.registers.map(|register| register.points)));
    let cfa = bases.find_map(|(value, offset)| Some(Address(value?).offset(-offset?)))?;
    let [r7, r11, lr] = std::array::from_fn(|index| match state.registers[index].saved {
        Saved::InPlace => inner.values[index],
        Saved::At(offset) => read(cfa.offset(offset)),
        _ => None,
    });
    let outer = lr.filter(|_| cfa > inner.sp || inner.stop != Stop::InCall && cfa == inner.sp).and_then(|lr| {
        let pc = place(lr, lr & 1 != 0);
        let kind = if is_trampoline(pc) || matches!(kind, Some(FrameKind::Handler(_))) {
            FrameKind::Handler(Some(pc.address))
        } else {
            Some(FrameKind::Call(pc.address))
                .filter(|_| kind.is_some() || pc.isa.call_before(space, pc.address).is_some())?
        };
        Some((kind, Level { pc, stop: Stop::InCall, sp: cfa, values: [r7, r11, None] }))
    });
    Some((cfa, outer))
}

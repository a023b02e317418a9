//! The shape of one frame at one instruction: as it really is, and as GDB will take it to be.

use std::rc::Rc;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_image::{AddressSpace, ArmRow, Image, Module, Saved};
use rustc_hash::FxHashMap;

use super::analysis::{
    States, {self},
};
use super::state::{FOLLOWED, LR, State};
use super::supplement::is_describable;

/// How a frame came to be at its pc.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stop {
    Innermost,
    Interrupted,
    /// The pc is a return address.
    InCall,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub real: State,
    /// What to give GDB so that it finds the caller, or `None` if nothing would do.
    pub view: Option<State>,
}

impl Layout {
    pub fn shown(&self) -> State {
        self.view.unwrap_or(self.real)
    }

    /// Whether GDB is given another sp or frame pointer than the real one.
    pub fn lags(&self) -> bool {
        self.view.is_some_and(|view| view.sp != self.real.sp || view.base() != self.real.base())
    }
}

/// Caches what has been worked out, by version of the code.
#[derive(Default)]
pub struct Layouts {
    layouts: FxHashMap<(u64, Place, Stop, Option<Place>), Layout>,
    functions: FxHashMap<(u64, Place), Rc<States>>,
    /// The files that GDB has been given with rows for their epilogues.
    described: Vec<Arc<Image>>,
}

impl Layouts {
    /// `caller` is the return address, which helps to find the start of a function that has no symbol.
    pub(super) fn at(&mut self, space: &AddressSpace, pc: Place, stop: Stop, caller: Option<Place>) -> Layout {
        let key = (space.version(), pc, stop, caller);
        let layout = self.layouts.get(&key).copied().unwrap_or_else(|| self.work_out(space, pc, stop, caller));
        self.layouts.insert(key, layout);
        layout
    }

    pub(super) fn describe(&mut self, image: &Arc<Image>) {
        self.withdraw(image);
        self.described.push(image.clone());
    }

    pub(crate) fn withdraw(&mut self, image: &Arc<Image>) {
        self.described.retain(|known| !Arc::ptr_eq(known, image));
        self.layouts.clear();
    }

    /// The frame just before the instruction at `site`, by the instructions of its function.
    fn analysed(&mut self, space: &AddressSpace, site: Place, caller: Option<Place>) -> Option<State> {
        let bounds = space.function_extent(site.address);
        let entry = match &bounds {
            Some(bounds) => Place { address: bounds.start, ..site },
            None => {
                let caller = caller?;
                let (_, call) = caller.isa.call_before(space, caller.address)?;
                Place { address: call.target.filter(|_| call.exchanges == (caller.isa != site.isa))?, ..site }
            }
        };
        let states = self.functions.entry((space.version(), entry));
        states.or_insert_with(|| analysis::analyse(space, entry, bounds).into()).get(&site.address).copied()
    }

    /// The cases are in the order in which GDB tries its unwinders.
    fn work_out(&mut self, space: &AddressSpace, pc: Place, stop: Stop, caller: Option<Place>) -> Layout {
        let call = (stop == Stop::InCall).then(|| pc.isa.call_before(space, pc.address)).flatten();
        let site = Place { address: call.map_or(pc.address, |(address, _)| address), ..pc };
        let inside = if stop == Stop::InCall { pc.address - 1 } else { pc.address };
        let mut analysed = self.analysed(space, site, caller);
        if let (Stop::InCall, Some(state)) = (stop, &mut analysed) {
            state.write(LR, None);
        }
        let by_table = |row: &ArmRow, is_exact: bool| {
            let view = State::of_row(row, analysed);
            let real = if is_exact { view } else { analysed.unwrap_or(State::UNKNOWN) };
            let is_usable =
                view.value(row.cfa.0).is_some() && (view.lr().saved != Saved::InPlace || real.lr().is_intact);
            Layout { real, view: is_usable.then_some(view) }
        };

        if let Some(offset) = space.offset_in_plt(inside) {
            // The header pushes lr and then uses it.
            let state = (!(4..20).contains(&offset)).then_some(State::ENTRY);
            return Layout { real: state.unwrap_or(State::UNKNOWN), view: state };
        }
        if let Some(row) = space.arm_debug_frame_row(inside) {
            // Some compilers do not describe epilogues.
            let lags = analysed.and_then(|real| real.value(row.cfa.0)).is_some_and(|offset| offset != -row.cfa.1);
            return by_table(&row, !lags || stop == Stop::InCall);
        }
        let symbol = space.function(inside).map(|function| Place { address: function.range.start, ..pc });
        let in_epilogue =
            stop != Stop::InCall && symbol.is_some_and(|entry| analysis::gdb_sees_epilogue(space, pc, entry.address));
        let is_described = |module: &Module| self.described.iter().any(|image| Arc::ptr_eq(image, &module.image));
        if let Some(real) = analysed.filter(|real| in_epilogue && is_describable(real))
            && space.module(inside).is_some_and(is_described)
        {
            return Layout { real, view: Some(real) };
        }
        let is_at_call = stop == Stop::InCall || follows_svc(space, pc);
        if let Some(row) = space.exidx_row(inside).filter(|_| is_at_call || symbol.is_none()) {
            return by_table(&row, stop == Stop::InCall);
        }

        let Some(real) = analysed else { return Layout { real: State::UNKNOWN, view: None } };
        // Without a symbol, GDB takes the function to have no frame.
        let seen = symbol.map_or(Some(State::ENTRY), |entry| analysis::as_gdb_scans(space, entry, pc.address));
        Layout { real, view: seen.and_then(|seen| reconcile(real, seen, in_epilogue && stop == Stop::Innermost, stop)) }
    }
}

/// What to show a GDB whose scan of the prologue gives `seen`.
fn reconcile(real: State, mut seen: State, in_epilogue: bool, stop: Stop) -> Option<State> {
    if in_epilogue {
        seen.sp = Some(0);
        seen.registers.iter_mut().for_each(|register| register.points = None);
    }
    let (base, offset) = seen.base()?;
    let same_slots = (0..FOLLOWED.len()).all(|index| seen.registers[index].saved == real.registers[index].saved);
    if same_slots && real.value(base) == Some(offset) {
        return Some(real);
    }
    for (seen, real) in seen.registers.iter_mut().zip(real.registers) {
        seen.is_intact = real.is_intact;
    }
    // An outer frame's sp is its callee's CFA, so only the innermost can be given another.
    let finds_lr = seen.lr().saved != Saved::InPlace || real.lr().is_intact;
    (stop == Stop::Innermost && finds_lr).then_some(seen)
}

fn follows_svc(space: &AddressSpace, pc: Place) -> bool {
    let before = pc.isa.fetch(space, pc.address - pc.isa.alignment());
    before.is_some_and(
        |opcode| if pc.isa == Isa::T32 { opcode.bits >> 8 == 0xdf } else { opcode.bits >> 24 & 0xf == 0xf },
    )
}

/// Where the `sigcontext` that Linux pushes for a handler has r0, from the sp of its trampoline. r1 to r15 and the
/// CPSR follow.
pub(super) fn signal_registers(space: &AddressSpace, pc: Place) -> u64 {
    const RT_SIGRETURN: u32 = 173;
    const SIGINFO: u64 = 128;
    let starts = [0, 2, 4].map(|back| pc.address - back);
    let start: Option<Address> = starts.into_iter().find(|&start| pc.isa.is_signal_trampoline(space, start));
    let is_rt = start.and_then(|start| pc.isa.fetch(space, start)).is_some_and(|load| load.bits & 0xff == RT_SIGRETURN);
    32 + if is_rt { SIGINFO } else { 0 }
}

//! The shape of one frame at one instruction: as it really is, and as GDB will take it to be.

use std::rc::Rc;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_decode::isa::P0Options;
use etmdb_decode::isa::a64::{
    INSTRUCTION_SIZE, {self},
};
use etmdb_image::{AddressSpace, Image, Saved, UnwindRow};
use rustc_hash::FxHashMap;

use super::prologue::{
    Analysis, FramePointer, State, {self},
};
use super::supplement::States;

/// DWARF register numbers.
const FP: u16 = 29;
const SP: u16 = 31;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub state: State,
    /// Whether GDB's unwinder finds the right CFA. If not, it must be given nothing that would lead it further.
    pub gdb_follows: bool,
    /// The frame by its instructions, where `state` lags behind them in a prologue or an epilogue as GDB's view does.
    pub real: Option<State>,
    /// Whether GDB may take the CFA from x29.
    pub hangs_from_fp: bool,
    /// Whether GDB sees the frame but not where x30 is saved. As a caller it would then be its own caller, for ever.
    pub repeats: bool,
}

impl Layout {
    pub(super) fn exact(state: State, gdb_follows: bool) -> Self {
        Self { state, gdb_follows, real: None, hangs_from_fp: matches!(state.fp, FramePointer::At(_)), repeats: false }
    }

    /// Returns this view of a frame whose instructions have gone on to `real`. They may have loaded x30 again.
    fn lagging_behind(mut self, real: State) -> Self {
        self.state.lr_is_intact &= self.state.saved_lr == Saved::InPlace;
        Self { real: Some(real), ..self }
    }
}

/// Caches what has been worked out, by version of the code.
#[derive(Default)]
pub struct Layouts {
    layouts: FxHashMap<(u64, Address, Option<Address>), Layout>,
    functions: FxHashMap<(u64, Address), Rc<Analysis>>,
    /// The files that GDB has been given with tables of our making.
    described: Vec<(Arc<Image>, States)>,
}

impl Layouts {
    /// `pc` is the next instruction of the innermost frame, or the call instruction of any other. `return_address` helps
    /// to find the start of a function that has no symbol.
    pub(crate) fn at(&mut self, space: &AddressSpace, pc: Address, return_address: Option<Address>) -> Layout {
        let key = (space.version(), pc, return_address);
        if let Some(&layout) = self.layouts.get(&key) {
            return layout;
        }
        let described = space.module(pc).and_then(|module| {
            let (_, states) = self.described.iter().find(|(image, _)| Arc::ptr_eq(image, &module.image))?;
            states.get(&module.linked(pc)).copied()
        });
        let layout = match (described, space.unwind_row(pc)) {
            (Some(state), _) => Layout::exact(state, state.sp.is_some() || matches!(state.fp, FramePointer::At(_))),
            (None, Some(row)) => self.by_table(space, pc, row),
            (None, None) => self.by_instructions(space, pc, return_address),
        };
        self.layouts.insert(key, layout);
        layout
    }

    pub(super) fn describe(&mut self, image: &Arc<Image>, states: States) {
        self.withdraw(image);
        self.described.push((image.clone(), states));
    }

    pub(crate) fn withdraw(&mut self, image: &Arc<Image>) {
        self.described.retain(|(known, _)| !Arc::ptr_eq(known, image));
        self.layouts.clear();
    }

    fn analyse(&mut self, space: &AddressSpace, entry: Address) -> Rc<Analysis> {
        let analysis = self.functions.entry((space.version(), entry)).or_insert_with(|| {
            // The cold part of a function starts with its frame in place.
            let state = space.unwind_row(entry).map_or(State::ENTRY, |row| state_of(row, None));
            Rc::new(Analysis::new(space, entry, state, space.function_extent(entry)))
        });
        analysis.clone()
    }

    pub(super) fn by_table(&mut self, space: &AddressSpace, pc: Address, row: UnwindRow) -> Layout {
        let entry = space.function_extent(pc).map_or(pc, |function| function.start);
        let analysed = self.analyse(space, entry).at(pc);
        let mut state = state_of(row, analysed);

        if let Some(pushed) = pushed_by_plt(space, entry) {
            state.sp = state.sp.map(|sp| sp - pushed);
            state.saved_lr =
                if let Saved::At(slot) = state.saved_lr { Saved::At(slot - pushed) } else { state.saved_lr };
            return Layout::exact(state, false);
        }
        let real = analysed.filter(|real| match row.cfa {
            Some((SP, _)) => real.sp.is_some() && real.sp != state.sp,
            _ => real.fp == FramePointer::Inherited,
        });
        let layout = Layout {
            state,
            gdb_follows: matches!(row.cfa, Some((SP | FP, _))),
            real: None,
            hangs_from_fp: matches!(row.cfa, Some((FP, _))),
            repeats: false,
        };
        real.map_or(layout, |real| layout.lagging_behind(real))
    }

    fn by_instructions(&mut self, space: &AddressSpace, pc: Address, return_address: Option<Address>) -> Layout {
        // Nothing can have run where there is no code, as after a call through a wild pointer.
        if space.mapping(pc).is_none() {
            return Layout::exact(State::ENTRY, true);
        }
        if space.is_in_plt(pc) {
            let is_branch = |address: &Address| space.word(*address).is_none_or(|opcode| opcode >> 25 == 0x6b);
            let stub = (1..8)
                .map(|back| pc - back * INSTRUCTION_SIZE)
                .take_while(|address| space.is_in_plt(*address) && !is_branch(address));
            let state = self.analyse(space, stub.last().unwrap_or(pc)).at(pc).unwrap_or(State::ENTRY);
            return Layout::exact(state, state.sp == Some(0));
        }
        let symbol = space.function(pc).map(|function| function.range.start);
        let called = return_address.and_then(|address| {
            let call = address - INSTRUCTION_SIZE;
            a64::classify(space.word(call)?, call, P0Options::default())?.target
        });
        let Some(analysis) = symbol.or(called).map(|entry| self.analyse(space, entry)) else { return UNKNOWN };
        let Some(real) = analysis.at(pc) else { return UNKNOWN };
        // Without a symbol GDB does not scan, and looks for the return address in the caller's frame.
        let Some(seen) = symbol.and_then(|start| analysis.at(prologue::end_of_gdb_scan(space, start, pc))) else {
            return Layout::exact(real, false);
        };
        let same_base = if let FramePointer::At(_) = seen.fp { seen.fp == real.fp } else { seen.sp == real.sp };
        if same_base && seen.saved_lr == real.saved_lr {
            Layout::exact(real, true)
        } else if real.sp > seen.sp || real.saved_lr == Saved::InPlace && seen.saved_lr != Saved::InPlace {
            Layout::exact(seen, true).lagging_behind(real)
        } else {
            Layout { repeats: seen.saved_lr == Saved::InPlace && seen.sp != Some(0), ..Layout::exact(real, false) }
        }
    }
}

/// glibc's lazy resolver is entered with bytes that the PLT pushed, and many releases leave those out of its table. The
/// sign is a return address above the CFA.
pub(super) fn pushed_by_plt(space: &AddressSpace, entry: Address) -> Option<i64> {
    match space.unwind_row(entry + INSTRUCTION_SIZE)? {
        UnwindRow { cfa: Some((SP, _)), return_address: Saved::At(slot @ 0..0x100), .. } => Some((slot + 8 + 15) & !15),
        _ => None,
    }
}

const UNKNOWN: Layout = Layout {
    state: State {
        sp: None,
        fp: FramePointer::Unknown,
        saved_fp: Saved::Elsewhere,
        saved_lr: Saved::Elsewhere,
        lr_is_intact: false,
        lr_is_signed: false,
    },
    gdb_follows: false,
    real: None,
    hangs_from_fp: false,
    repeats: false,
};

/// A table gives one of sp and x29. The instructions may give the other.
fn state_of(row: UnwindRow, analysed: Option<State>) -> State {
    let sp = match row.cfa {
        Some((SP, offset)) => Some(-offset),
        _ => analysed.and_then(|state| state.sp),
    };
    let fp = match (row.cfa, row.frame_pointer) {
        (Some((FP, offset)), _) => FramePointer::At(-offset),
        (_, Saved::InPlace) => FramePointer::Inherited,
        _ => analysed.map_or(FramePointer::Unknown, |state| state.fp),
    };
    let lr_is_intact = row.return_address == Saved::InPlace || analysed.is_some_and(|state| state.lr_is_intact);
    let lr_is_signed = analysed.map_or(row.is_signed, |state| state.lr_is_signed);
    State { sp, fp, saved_fp: row.frame_pointer, saved_lr: row.return_address, lr_is_intact, lr_is_signed }
}

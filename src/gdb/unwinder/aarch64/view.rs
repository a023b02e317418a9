//! One frame at one instruction, as GDB will take it to be.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_decode::isa::a64::field;
use etmdb_frames::placing::aarch64::{Analyser, DWARF_FP, DWARF_SP, Derivation, FramePointer, NOP, SP, State};
use etmdb_frames::placing::{Layout, Shape};
use etmdb_image::{AddressSpace, Image, Saved};
use rustc_hash::FxHashMap;

/// The frame at each instruction that a supplement describes, by link-time address.
pub type States = BTreeMap<u64, State>;

/// A frame as GDB will take it to be.
#[derive(Clone, Copy, Debug)]
pub struct FrameView {
    /// The state by which the frame is placed and its slots are filled.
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

impl FrameView {
    /// Returns a view that is the true frame.
    pub fn exact(state: State, gdb_follows: bool) -> Self {
        Self { state, gdb_follows, real: None, hangs_from_fp: matches!(state.fp, FramePointer::At(_)), repeats: false }
    }

    /// Returns this view of a frame whose instructions have gone on to `real`. They may have loaded x30 again.
    fn lagging_behind(mut self, real: State) -> Self {
        self.state.lr_is_intact &= self.state.saved_lr == Saved::InPlace;
        Self { real: Some(real), ..self }
    }
}

impl Layout for FrameView {
    fn shape(&self) -> Shape {
        self.state.shape()
    }

    /// Whether the script's unwinder needs a hint for this frame.
    fn must_be_built(&self) -> bool {
        !self.gdb_follows
    }
}

/// Works out GDB's views, and caches them by version of the code.
#[derive(Default)]
pub struct FrameViews {
    analyser: Analyser,
    cache: FxHashMap<(u64, Address, Option<Address>), FrameView>,
    /// The files that GDB has been given with tables of our making.
    described: Vec<(Arc<Image>, States)>,
}

impl FrameViews {
    /// Returns the view at `pc`, which is the next instruction of the innermost frame or the call instruction of any
    /// other. `return_address` helps to find the start of a function that has no symbol.
    pub fn at(&mut self, space: &AddressSpace, pc: Address, return_address: Option<Address>) -> FrameView {
        let key = (space.version(), pc, return_address);
        if let Some(&view) = self.cache.get(&key) {
            return view;
        }
        let described = space.module(pc).and_then(|module| {
            let (_, states) = self.described.iter().find(|(image, _)| Arc::ptr_eq(image, &module.image))?;
            states.get(&module.linked(pc)).copied()
        });
        let view = match described {
            Some(state) => FrameView::exact(state, state.sp.is_some() || matches!(state.fp, FramePointer::At(_))),
            None => self.without_supplement(space, pc, return_address),
        };
        self.cache.insert(key, view);
        view
    }

    /// Notes that GDB has been given a supplement of a file, which describes these states.
    pub fn describe(&mut self, image: &Arc<Image>, states: States) {
        self.withdraw(image);
        self.described.push((image.clone(), states));
    }

    /// Notes that GDB does not have the supplement of a file.
    pub fn withdraw(&mut self, image: &Arc<Image>) {
        self.described.retain(|(known, _)| !Arc::ptr_eq(known, image));
        self.cache.clear();
    }

    /// Returns the view that GDB takes of a file that has no supplement.
    pub fn without_supplement(
        &mut self,
        space: &AddressSpace,
        pc: Address,
        return_address: Option<Address>,
    ) -> FrameView {
        match self.analyser.derive(space, pc, return_address) {
            Derivation::Table { state, base, by_instructions } => {
                let gdb_follows = matches!(base, Some(DWARF_SP | DWARF_FP));
                let view = FrameView { hangs_from_fp: base == Some(DWARF_FP), ..FrameView::exact(state, gdb_follows) };
                by_instructions.map_or(view, |real| view.lagging_behind(real))
            }
            Derivation::Resolver(state) => FrameView::exact(state, false),
            Derivation::Unmapped => FrameView::exact(State::ENTRY, true),
            Derivation::Plt(state) => FrameView::exact(state, state.sp == Some(0)),
            Derivation::Instructions { state, analysis, symbol } => {
                // Without a symbol GDB does not scan, and looks for the return address in the caller's frame.
                match symbol.and_then(|start| analysis.at(end_of_scan(space, start, pc))) {
                    Some(seen) => reconcile(state, seen),
                    None => FrameView::exact(state, false),
                }
            }
            Derivation::Unknown => FrameView::exact(State::UNKNOWN, false),
        }
    }
}

/// Returns the view of a GDB whose scan of the prologue gives `seen`.
fn reconcile(real: State, seen: State) -> FrameView {
    let same_base = if let FramePointer::At(_) = seen.fp { seen.fp == real.fp } else { seen.sp == real.sp };
    if same_base && seen.saved_lr == real.saved_lr {
        FrameView::exact(real, true)
    } else if real.sp > seen.sp || real.saved_lr == Saved::InPlace && seen.saved_lr != Saved::InPlace {
        FrameView::exact(seen, true).lagging_behind(real)
    } else {
        FrameView { repeats: seen.saved_lr == Saved::InPlace && seen.sp != Some(0), ..FrameView::exact(real, false) }
    }
}

/// Returns where GDB's own scan of a prologue stops: at the first instruction that a prologue would not have, or at
/// `pc`.
fn end_of_scan(space: &AddressSpace, start: Address, pc: Address) -> Address {
    let understood = |opcode: u32| {
        let is = |mask: u32, value: u32| opcode & mask == value;
        let arithmetic = is(0x1f80_0000, 0x1100_0000) || is(0x1fe0_0000, 0x0b20_0000) && field(opcode, 0, 5) == SP;
        let constant = is(0x9f00_0000, 0x9000_0000) || is(0x7f80_0000, 0x5280_0000);
        let store = is(0x3a40_0000, 0x2800_0000) || is(0x3a40_0000, 0x3800_0000);
        arithmetic || constant || store || is(0x7fe0_ffe0, 0x2a00_03e0) || is(0xffff_f01f, NOP)
    };
    let mut addresses = (start.0..pc.0).step_by(4).map(Address);
    addresses.find(|&address| !space.word(address).is_some_and(understood)).unwrap_or(pc)
}

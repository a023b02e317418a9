//! One frame at one instruction, as GDB will take it to be.

use std::sync::Arc;

use etmdb_decode::Place;
use etmdb_frames::placing::aarch32::{Analyser, Derivation, State, TRACKED, address_in_function, state_in_plt};
use etmdb_frames::placing::{Layout, Pause, Shape, Site};
use etmdb_image::{AddressSpace, ArmRow, Image, Module, Saved};
use rustc_hash::FxHashMap;

use super::scan;

/// A frame as it really is, and as GDB will take it to be.
#[derive(Clone, Copy, Debug)]
pub struct FrameView {
    /// The true state.
    pub real: State,
    /// The state to give GDB so that it finds the caller, or `None` if none would do.
    pub seen: Option<State>,
}

impl FrameView {
    /// Returns the state by which the frame is placed.
    pub fn shown(&self) -> State {
        self.seen.unwrap_or(self.real)
    }
}

impl Layout for FrameView {
    fn shape(&self) -> Shape {
        self.shown().shape()
    }

    /// Whether the script's unwinder needs a hint for this frame.
    fn must_be_built(&self) -> bool {
        self.seen.is_none()
    }
}

/// Works out GDB's views, and caches them by version of the code.
#[derive(Default)]
pub struct FrameViews {
    analyser: Analyser,
    cache: FxHashMap<(u64, Site), FrameView>,
    /// The files that GDB has been given with rows for their epilogues.
    described: Vec<Arc<Image>>,
}

impl FrameViews {
    /// Returns the view of a frame.
    pub fn at(&mut self, space: &AddressSpace, site: Site) -> FrameView {
        let key = (space.version(), site);
        if let Some(&view) = self.cache.get(&key) {
            return view;
        }
        let derivation = self.analyser.derive(space, site);
        let view = FrameView { real: derivation.real, seen: self.seen(space, site, derivation) };
        self.cache.insert(key, view);
        view
    }

    /// Notes that GDB has been given a supplement of a file.
    pub fn describe(&mut self, image: &Arc<Image>) {
        self.withdraw(image);
        self.described.push(image.clone());
    }

    /// Notes that GDB does not have the supplement of a file.
    pub fn withdraw(&mut self, image: &Arc<Image>) {
        self.described.retain(|known| !Arc::ptr_eq(known, image));
        self.cache.clear();
    }

    /// Returns [`FrameView::seen`]. The cases are in the order in which GDB tries its unwinders.
    fn seen(&self, space: &AddressSpace, site: Site, Derivation { real, analysed }: Derivation) -> Option<State> {
        let Site { pc, pause, .. } = site;
        let inside = address_in_function(site);
        let by_table = |row: &ArmRow| {
            let seen = State::of_row(row, analysed);
            (seen.value(row.cfa.0).is_some() && finds_lr(&seen, &real)).then_some(seen)
        };

        if let Some(offset) = space.offset_in_plt(inside) {
            return state_in_plt(offset);
        }
        if let Some(row) = space.arm_debug_frame_row(inside) {
            return by_table(&row);
        }
        let symbol = space.function(inside).map(|function| Place { address: function.range.start, ..pc });
        let in_epilogue =
            !pause.awaits_return() && symbol.is_some_and(|entry| scan::sees_epilogue(space, pc, entry.address));
        let is_described = |module: &Module| self.described.iter().any(|image| Arc::ptr_eq(image, &module.image));
        if in_epilogue && is_describable(&real) && space.module(inside).is_some_and(is_described) {
            return Some(real);
        }
        if (pause.awaits_return() || scan::follows_svc(space, pc) || symbol.is_none())
            && let Some(row) = space.exidx_row(inside)
        {
            return by_table(&row);
        }

        let real = analysed?;
        // Without a symbol, GDB takes the function to have no frame.
        let seen = symbol.map_or(Some(State::ENTRY), |entry| scan::scan_prologue(space, entry, pc.address))?;
        reconcile(real, seen, in_epilogue && pause == Pause::Innermost, pause)
    }
}

/// Returns whether a supplement can have a row for a frame in this state.
pub fn is_describable(state: &State) -> bool {
    state.sp.is_some() && matches!(state.lr().saved, Saved::InPlace | Saved::At(_))
}

/// Returns whether GDB looks for the return address in a slot, or in an lr that really holds it.
fn finds_lr(seen: &State, real: &State) -> bool {
    seen.lr().saved != Saved::InPlace || real.lr().is_intact
}

/// Returns what to show a GDB whose scan of the prologue gives `seen`.
fn reconcile(real: State, mut seen: State, in_epilogue: bool, pause: Pause) -> Option<State> {
    if in_epilogue {
        seen.sp = Some(0);
        for register in &mut seen.registers {
            register.points = None;
        }
    }
    let (base, offset) = seen.base()?;
    let same_slots = (0..TRACKED.len()).all(|index| seen.registers[index].saved == real.registers[index].saved);
    if same_slots && real.value(base) == Some(offset) {
        return Some(real);
    }
    for (seen, real) in seen.registers.iter_mut().zip(real.registers) {
        seen.is_intact = real.is_intact;
    }
    // An outer frame's sp is its callee's CFA, so only the innermost can be given another.
    (pause == Pause::Innermost && finds_lr(&seen, &real)).then_some(seen)
}

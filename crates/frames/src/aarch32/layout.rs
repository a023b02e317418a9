//! The true state of a frame at one instruction, from the unwind tables and from the function's instructions.

use std::rc::Rc;

use etmdb_core::Address;
use etmdb_decode::Place;
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use super::analysis::{self, States};
use super::instruction::LR;
use super::state::State;
use crate::arch::Site;

/// The state of a frame, with what it was made from.
pub struct Derivation {
    /// The true state, as far as it is known.
    pub real: State,
    /// The state by the function's instructions alone, if they lead to the site.
    pub analysed: Option<State>,
}

/// Returns an address inside a frame's function. A return address may lie just beyond it.
pub fn address_in_function(site: Site) -> Address {
    if site.pause.awaits_return() { site.pc.address - 1 } else { site.pc.address }
}

/// Returns the state at an offset in the PLT, or `None` in the header, which pushes lr and then uses it.
pub fn state_in_plt(offset: u64) -> Option<State> {
    (!(4..20).contains(&offset)).then_some(State::ENTRY)
}

/// Works out the states of frames. It caches the analysis of each function, by version of the code.
#[derive(Default)]
pub struct Analyser {
    functions: FxHashMap<(u64, Place), Rc<States>>,
}

impl Analyser {
    /// Returns the state of a frame.
    pub fn derive(&mut self, space: &AddressSpace, site: Site) -> Derivation {
        let Site { pc, pause, caller } = site;
        let in_call = pause.awaits_return();
        let call = if in_call { pc.isa.call_before(space, pc.address) } else { None };
        let instruction = Place { address: call.map_or(pc.address, |(address, _)| address), ..pc };
        let mut analysed = self.analysed(space, instruction, caller);
        if in_call && let Some(state) = &mut analysed {
            state.write(LR, None);
        }

        let inside = address_in_function(site);
        let real = if let Some(offset) = space.offset_in_plt(inside) {
            state_in_plt(offset)
        } else if let Some(row) = space.arm_debug_frame_row(inside) {
            // Some compilers do not describe epilogues.
            let lags = analysed.and_then(|real| real.value(row.cfa.0)).is_some_and(|offset| offset != -row.cfa.1);
            if lags && !in_call { analysed } else { Some(State::of_row(&row, analysed)) }
        } else if in_call && let Some(row) = space.exidx_row(inside) {
            // An exception table is exact only at calls.
            Some(State::of_row(&row, analysed))
        } else {
            analysed
        };
        Derivation { real: real.unwrap_or(State::UNKNOWN), analysed }
    }

    /// Returns the state just before the instruction at `site`, by the instructions of its function.
    fn analysed(&mut self, space: &AddressSpace, site: Place, caller: Option<Place>) -> Option<State> {
        let bounds = space.function_extent(site.address);
        let entry = match &bounds {
            Some(bounds) => Place { address: bounds.start, ..site },
            None => {
                let caller = caller?;
                let (_, call) = caller.isa.call_before(space, caller.address)?;
                if call.exchanges != (caller.isa != site.isa) {
                    return None;
                }
                Place { address: call.target?, ..site }
            }
        };
        let states = self.functions.entry((space.version(), entry));
        states.or_insert_with(|| analysis::analyse(space, entry, bounds).into()).get(&site.address).copied()
    }
}

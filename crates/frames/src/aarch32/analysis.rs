//! What a function's own instructions do to its frame, along every path through it.

use std::collections::VecDeque;
use std::ops::Range;

use etmdb_core::Address;
use etmdb_decode::{Exit, Place};
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use super::instruction::{LR, Reader};
use super::state::State;

/// The state just before each instruction that can be reached.
pub type States = FxHashMap<Address, State>;

/// Follows branches from `entry`, within `bounds` if the function has any.
pub fn analyse(space: &AddressSpace, entry: Place, bounds: Option<Range<Address>>) -> States {
    // Stops the analysis of code that has no known bounds.
    const LIMIT: usize = 1 << 15;
    let mut states = States::default();
    let Some(reader) = Reader::new(space, entry.isa) else { return states };
    let mut work = vec![(entry.address, State::ENTRY)];
    // These are followed only where nothing else leads, since a call may never return.
    let mut after_calls = VecDeque::new();
    while let Some((address, state)) = work.pop().or_else(|| {
        let new = std::iter::from_fn(|| after_calls.pop_front()).find(|(address, _)| !states.contains_key(address));
        if states.len() < LIMIT { new } else { None }
    }) {
        let inside = bounds.as_ref().map_or(states.len() < 2 * LIMIT, |bounds| bounds.contains(&address));
        if !inside {
            continue;
        }
        let Some(instruction) = reader.at(address) else { continue };
        let before = states.get(&address).map_or(state, |old| old.meet(state));
        let previous = states.insert(address, before);
        if previous == Some(before) {
            continue;
        }
        let (following, mut after) = (address + instruction.opcode.size, before);
        match instruction.p0 {
            Some(p0) if p0.exit == Exit::Call => {
                after.write(LR, None);
                after_calls.push_back((following, after));
            }
            Some(p0) => {
                let targets = p0.target.into_iter().chain(p0.conditional.then_some(following));
                work.extend(targets.chain(reader.cases(&instruction, following)).map(|target| (target, before)));
            }
            None => {
                after.execute(&instruction.operation);
                let exit = if instruction.conditional && after.sp != before.sp { reader.at(following) } else { None };
                match exit.filter(|exit| exit.conditional && exit.p0.is_some_and(|p0| p0.exit != Exit::Call)) {
                    // A conditional epilogue: what comes after it has seen neither instruction.
                    Some(exit) => {
                        states.insert(following, before.meet(after));
                        work.push((following + exit.opcode.size, before));
                    }
                    None => work.push((following, if instruction.conditional { before.meet(after) } else { after })),
                }
            }
        }
    }
    states
}

//! What a function's own instructions do to sp, x29 and x30, along every path through it.

use std::collections::VecDeque;
use std::ops::Range;

use etmdb_core::Address;
use etmdb_decode::Exit;
use etmdb_decode::isa::P0Options;
use etmdb_decode::isa::a64::{self, INSTRUCTION_SIZE};
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use super::state::{LR, State};

/// The state at each instruction that can be reached.
pub struct Analysis {
    states: FxHashMap<Address, State>,
}

impl Analysis {
    /// The most instructions that are followed, which stops the analysis of code that has no known bounds.
    const LIMIT: usize = 1 << 18;

    /// Follows branches from `entry`, within `bounds` if the function has any.
    pub fn new(space: &AddressSpace, entry: Address, state: State, bounds: Option<Range<Address>>) -> Self {
        let mut states: FxHashMap<Address, State> = FxHashMap::default();
        let mut work = vec![(entry, state)];
        // These are followed only where nothing else leads. A call may never return, and the trace alone knows the
        // targets of a jump table.
        let mut after_calls = VecDeque::new();
        let mut at_tables: Option<State> = None;
        let mut unreached = bounds.iter().flat_map(|bounds| (bounds.start.0..bounds.end.0).step_by(4).map(Address));
        while states.len() < Self::LIMIT {
            let is_new = |address: &Address| !states.contains_key(address);
            let next = work
                .pop()
                .or_else(|| std::iter::from_fn(|| after_calls.pop_front()).find(|(address, _)| is_new(address)));
            let is_case = |address: &Address| is_new(address) && !space.word(*address).is_some_and(is_padding);
            let Some((address, state)) = next.or_else(|| {
                at_tables.and_then(|state| {
                    Some((unreached.find(is_case).filter(|&case| !starts_frame(space, case))?, state))
                })
            }) else {
                break;
            };
            if bounds.as_ref().is_some_and(|bounds| !bounds.contains(&address)) {
                continue;
            }
            let Some(opcode) = space.word(address) else { continue };
            let mut state = states.get(&address).map_or(state, |old| old.meet(state));
            let previous = states.insert(address, state);
            if previous == Some(state) {
                continue;
            }
            let following = address + INSTRUCTION_SIZE;
            match a64::classify(opcode, address, P0Options::default()) {
                None => {
                    state.execute(opcode);
                    work.push((following, state));
                }
                Some(p0) if p0.exit == Exit::Call => {
                    state.clobber(LR);
                    if !starts_frame(space, following) {
                        after_calls.push_back((following, state));
                    }
                }
                // With no frame left, it is a tail call.
                Some(p0) if p0.exit == Exit::Jump && p0.target.is_none() && state.sp != Some(0) => {
                    at_tables = Some(at_tables.map_or(state, |other| other.meet(state)));
                }
                Some(p0) => {
                    work.extend(p0.target.into_iter().chain(p0.conditional.then_some(following)).map(|to| (to, state)))
                }
            }
        }
        Self { states }
    }

    /// Returns each address that was reached, with its state.
    pub fn into_states(self) -> impl Iterator<Item = (u64, State)> {
        self.states.into_iter().map(|(address, state)| (address.0, state))
    }

    /// Returns the state just before an instruction, if that was reached.
    pub fn at(&self, address: Address) -> Option<State> {
        self.states.get(&address).copied()
    }
}

/// The opcode of `nop`.
pub const NOP: u32 = 0xd503_201f;

/// Returns whether an opcode is one that fills the room between functions.
pub fn is_padding(opcode: u32) -> bool {
    opcode == NOP || opcode == 0
}

/// Returns whether an instruction is PACIASP, PACIBSP or a push of x29 and x30. A function that has made its frame does
/// none of these again.
fn starts_frame(space: &AddressSpace, address: Address) -> bool {
    space.word(address).is_some_and(|opcode| opcode & 0xffff_ffbf == 0xd503_233f || opcode & 0xffe0_7fff == 0xa9a0_7bfd)
}

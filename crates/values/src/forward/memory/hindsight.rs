//! Learns what a store of a value from the clock has stored, from the next snapshot.
//!
//! That matters for a seed that then decides where other stores go. A first replay lists the
//! bytes that may have lasted until the snapshot. A second gives them its values, and must find that they do last.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use etmdb_capture::ProcessState;
use etmdb_capture::system_calls::Doubt;
use etmdb_core::Address;

use crate::forward::loss::{Cause, Loss};
use crate::path::Moment;

/// How many bytes are followed.
const MOST_BYTES: usize = 1 << 16;

/// The value of each byte that is taken from the snapshot, by the moment of its store and its address.
pub type Foresight = BTreeMap<(Moment, u64), u8>;

/// Whether a value was lost to a clock. No other is taken from the snapshot: it may be a stray pointer through which the
/// program has overwritten that very value.
pub(super) fn is_of_clock(loss: Loss) -> bool {
    matches!(loss.cause, Cause::Memory(Doubt::Clock) | Cause::SystemRegister)
}

/// What one replay has found of the bytes that were stored unknown.
#[derive(Default)]
pub struct Hindsight {
    /// The moment at which each was stored, unless it has surely been overwritten since.
    lasting: BTreeMap<u64, Moment>,
    /// Whether there has been a store to an unknown address. What is unknown after that is mostly its doing.
    pub has_wild_store: bool,
    /// The bytes with a foreseen value that may have been overwritten since.
    pub spoilt: BTreeSet<u64>,
}

impl Hindsight {
    /// Notes a write that covers all of a range.
    pub(super) fn note_write(&mut self, range: &Range<u64>) {
        if !self.lasting.is_empty() && !range.is_empty() {
            self.lasting.extract_if(range.clone(), |_, _| true).for_each(drop);
        }
    }

    pub(super) fn note_unknown(&mut self, address: u64, moment: Moment) {
        if !self.has_wild_store && self.lasting.len() < MOST_BYTES {
            self.lasting.insert(address, moment);
        }
    }

    /// Returns the values that a snapshot has for the bytes which may have lasted until it.
    pub fn foresight(&self, arrival: &ProcessState) -> Foresight {
        let value = |(&address, &moment): (&u64, &Moment)| {
            let mut byte = [0];
            ((arrival.read)(Address(address), &mut byte) == 1).then_some(((moment, address), byte[0]))
        };
        self.lasting.iter().filter_map(value).collect()
    }
}

//! The memory spaces of a snapshot: one address can hold different code at each exception level and security state.

use std::sync::Arc;

use etmdb_decode::{Context, Security};
use etmdb_image::{AddressSpace, Mapping};

/// A set of spaces. EL0 shares that of EL1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct MemorySpaces(u8);

const EL1S: u8 = 1 << 0;
const EL1N: u8 = 1 << 1;
const EL1R: u8 = 1 << 2;
const EL2S: u8 = 1 << 3;
const EL2N: u8 = 1 << 4;
const EL2R: u8 = 1 << 5;
const EL3: u8 = 1 << 6;
const ROOT: u8 = 1 << 7;

/// The values of a dump's `space=`. The last four are AArch32's.
const NAMES: [(&str, u8); 17] = [
    ("EL1S", EL1S),
    ("EL1N", EL1N),
    ("EL1R", EL1R),
    ("EL2", EL2N),
    ("EL2S", EL2S),
    ("EL2N", EL2N),
    ("EL2R", EL2R),
    ("EL3", EL3),
    ("ROOT", ROOT),
    ("S", EL1S | EL2S | EL3),
    ("N", EL1N | EL2N),
    ("R", EL1R | EL2R),
    ("ANY", u8::MAX),
    ("H", EL2N),
    ("P", EL1N),
    ("NP", EL1N),
    ("SP", EL1S),
];

impl MemorySpaces {
    pub const ANY: Self = Self(u8::MAX);

    pub fn named(name: &str) -> Option<Self> {
        NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, spaces)| Self(spaces))
    }

    pub fn names() -> String {
        NAMES.map(|(name, _)| name).join(", ")
    }
}

/// What one core sees in each space.
pub(super) struct CoreMemory(Vec<Arc<AddressSpace>>);

impl CoreMemory {
    pub fn new(dumps: &[(MemorySpaces, Mapping)]) -> Self {
        let mut views: Vec<Arc<AddressSpace>> = Vec::new();
        for bit in 0..u8::BITS {
            let has = |spaces: &MemorySpaces, bit: u32| spaces.0 >> bit & 1 != 0;
            // Spaces with the same dumps are one address space, so that a call can cross from one to another.
            let same = (0..bit).find(|&other| dumps.iter().all(|(spaces, _)| has(spaces, other) == has(spaces, bit)));
            let visible = dumps.iter().filter(|(spaces, _)| has(spaces, bit)).map(|(_, mapping)| mapping.clone());
            views.push(same.map_or_else(|| AddressSpace::new(visible), |other| views[other as usize].clone()));
        }
        Self(views)
    }

    pub fn seen_from(&self, context: &Context) -> Arc<AddressSpace> {
        let space = match (context.security, context.exception_level) {
            (Security::Root, _) => ROOT,
            (Security::Realm, Some(2)) => EL2R,
            (Security::Realm, _) => EL1R,
            (_, Some(3)) => EL3,
            (Security::Secure, Some(2)) => EL2S,
            (Security::Secure, _) => EL1S,
            (Security::NonSecure, Some(2)) => EL2N,
            (Security::NonSecure, _) => EL1N,
        };
        self.0[space.ilog2() as usize].clone()
    }
}

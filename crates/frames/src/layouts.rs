//! The true layouts of frames, in every architecture.

use etmdb_core::Address;
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use crate::aarch32::{self, AArch32};
use crate::aarch64::{self, AArch64};
use crate::arch::{LayoutSource, Site};

/// The layouts that functions really give their frames, cached by version of the code.
#[derive(Default)]
pub struct TrueLayouts {
    aarch64: aarch64::Analyser,
    aarch64_sites: FxHashMap<(u64, Site), aarch64::Derivation>,
    aarch32: aarch32::Analyser,
    aarch32_sites: FxHashMap<(u64, Site), aarch32::State>,
}

impl TrueLayouts {
    fn derive_aarch64(&mut self, space: &AddressSpace, site: Site) -> &aarch64::Derivation {
        self.aarch64_sites.entry((space.version(), site)).or_insert_with(|| {
            self.aarch64.derive(space, aarch64::instruction_of(site), site.caller.map(|caller| caller.address))
        })
    }
}

impl LayoutSource<AArch64> for TrueLayouts {
    type Layout = aarch64::State;
    const UNKNOWN_TRAMPOLINE: Place = Place { address: Address(0), isa: Isa::A64 };

    fn layout(&mut self, space: &AddressSpace, site: Site) -> aarch64::State {
        self.derive_aarch64(space, site).state()
    }

    fn exact_state(&mut self, space: &AddressSpace, site: Site) -> Option<aarch64::State> {
        match self.derive_aarch64(space, site) {
            aarch64::Derivation::Table { by_instructions: Some(_), .. } => None,
            derivation => Some(derivation.state()),
        }
    }
}

impl LayoutSource<AArch32> for TrueLayouts {
    type Layout = aarch32::State;
    const UNKNOWN_TRAMPOLINE: Place = Place { address: Address(0), isa: Isa::A32 };

    fn layout(&mut self, space: &AddressSpace, site: Site) -> aarch32::State {
        *self.aarch32_sites.entry((space.version(), site)).or_insert_with(|| self.aarch32.derive(space, site).real)
    }

    fn exact_state(&mut self, space: &AddressSpace, site: Site) -> Option<aarch32::State> {
        Some(LayoutSource::<AArch32>::layout(self, space, site))
    }
}

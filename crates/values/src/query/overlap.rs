//! Whether an effect reaches a given piece of memory.

use crate::algebra::Graph;
use crate::interpreter::{Effect, EffectKind, Extent};

/// How an access relates to an extent that is asked about.
pub enum Overlap {
    /// It does not reach the extent.
    None,
    /// It certainly covers these bytes, some of which are in the extent.
    Exactly(Extent),
    /// It lies within these bytes, but whether it happened, or how far it reached, is not known.
    Within(Extent),
    /// Its address is not known well enough to tell.
    Maybe,
}

impl Overlap {
    /// Returns how what an effect writes relates to `wanted`.
    #[inline]
    pub fn of_write(graph: &Graph, effect: &Effect, wanted: &Extent) -> Self {
        let (extent, is_certain) = match effect.kind {
            EffectKind::Store { access, condition, .. } => match graph.constant(condition) {
                Some(0) => return Self::None,
                condition => (Extent::new(graph, access.address, access.size.into()), condition.is_some()),
            },
            EffectKind::Fill { address, length, .. } => {
                (Extent::up_to(graph, address, length), graph.constant(length).is_some())
            }
            EffectKind::ClobberMemory | EffectKind::Gap => return Self::Maybe,
            EffectKind::Load { .. } | EffectKind::Remap { .. } => return Self::None,
        };
        Self::of_extent(extent, is_certain, wanted)
    }

    /// Returns how an access to `extent` relates to `wanted`. `is_certain` says that all of it was accessed.
    #[inline]
    pub fn of_extent(extent: Extent, is_certain: bool, wanted: &Extent) -> Self {
        if extent.overlaps(wanted) {
            if is_certain { Self::Exactly(extent) } else { Self::Within(extent) }
        } else if extent.may_alias(wanted) {
            Self::Maybe
        } else {
            Self::None
        }
    }
}

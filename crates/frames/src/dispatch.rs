//! The one place that chooses an [`Arch`](crate::arch::Arch) for an [`Architecture`](etmdb_core::Architecture).

use crate::aarch32::AArch32;
use crate::aarch64::AArch64;
use crate::arch::LayoutSource;

/// Evaluates an expression in which a name stands for the `Arch` of an `Architecture`.
macro_rules! with_arch {
    ($architecture:expr, $arch:ident => $body:expr) => {
        match $architecture {
            etmdb_core::Architecture::AArch64 { .. } => {
                type $arch = $crate::aarch64::AArch64;
                $body
            }
            etmdb_core::Architecture::Arm => {
                type $arch = $crate::aarch32::AArch32;
                $body
            }
        }
    };
}
pub(crate) use with_arch;

/// A supplier of layouts for every architecture.
pub trait AnyLayouts: LayoutSource<AArch64> + LayoutSource<AArch32> {}

impl<T: LayoutSource<AArch64> + LayoutSource<AArch32>> AnyLayouts for T {}

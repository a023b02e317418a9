//! Finds the loads that restore saved registers, by the unwind tables.

use rustc_hash::FxHashMap;

use super::machine::Reg;
use crate::image::{Address, AddressSpace, Saved};
use crate::recover::Layouts;

#[derive(Default)]
pub struct Restores {
    pub layouts: Layouts,
    known: FxHashMap<(u64, Address, u8), bool>,
}

impl Restores {
    /// For the load at `pc`, from `offset` bytes above sp.
    pub fn is_restore(&mut self, space: &AddressSpace, pc: Address, register: Reg, offset: u64) -> bool {
        let Some(number) = register.preserved() else { return false };
        *self.known.entry((space.version(), pc, register.0)).or_insert_with(|| {
            let layout = self.layouts.aarch64.at(space, pc, None);
            let saved = match register {
                Reg::FP => layout.state.saved_fp,
                Reg::LR => layout.state.saved_lr,
                _ => space.saved_register(pc, number),
            };
            !layout.lags && layout.state.sp.is_some_and(|sp| saved == Saved::At(sp.wrapping_add(offset as i64)))
        })
    }
}

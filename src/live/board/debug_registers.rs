//! Hardware breakpoints and watchpoints, as values for DBGBVR, DBGBCR, DBGWVR and DBGWCR.

use gdbstub_target::{Breakpoint, Error, Result, StopReason, ThreadId, Watch};

use super::sys::{Regset, read_regset, write_regset};
use crate::image::Address;

/// The architecture's limit on each kind of register.
const MAX_SLOTS: usize = 16;

/// A value register and its control register.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Slot {
    address: u64,
    control: u32,
}

impl Slot {
    /// Enabled, for EL0.
    fn new(address: u64, byte_select: u32, load_store: u32) -> Self {
        Self { address, control: byte_select << 5 | load_store << 3 | 0b10 << 1 | 1 }
    }
}

/// What a thread's debug registers hold, or should hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DebugRegisters(Vec<Breakpoint>);

impl DebugRegisters {
    /// These and one more, if `thread`'s core has the registers for it.
    pub fn with(&self, breakpoint: Breakpoint, thread: ThreadId) -> Result<Self> {
        let mut new = self.without(breakpoint);
        new.0.push(breakpoint);
        for (set, name) in [(Regset::Breakpoints, "breakpoint"), (Regset::Watchpoints, "watchpoint")] {
            let capacity = read_regset::<8>(thread, set).map_or(0, |info| usize::from(info[0]).min(MAX_SLOTS));
            if new.slots(set).len() > capacity {
                return Err(Error::Failed(format!("this core has only {capacity} {name} registers")));
            }
        }
        Ok(new)
    }

    pub fn without(&self, breakpoint: Breakpoint) -> Self {
        Self(self.0.iter().copied().filter(|&other| other != breakpoint).collect())
    }

    /// Brings `thread`, whose registers hold `self`, up to date with `wanted`.
    pub fn update(&mut self, thread: ThreadId, wanted: &Self) -> nix::Result<()> {
        let mut result = Ok(());
        for set in [Regset::Breakpoints, Regset::Watchpoints] {
            let (old, mut new) = (self.slots(set), wanted.slots(set));
            if old != new {
                // The kernel reserves each register that is written, so those never used are left out.
                new.resize(new.len().max(old.len()), Slot::default());
                let pairs = new.iter().flat_map(|slot| [slot.address, slot.control.into()]);
                let state: Vec<u8> = [0].into_iter().chain(pairs).flat_map(u64::to_le_bytes).collect();
                result = result.and(write_regset(thread, set, &state));
            }
        }
        // Even a failed write may have set some registers, which the next one must clear.
        self.clone_from(wanted);
        result
    }

    /// Explains a TRAP_HWBKPT for `address`.
    pub fn hit(&self, pc: Address, address: u64) -> Option<StopReason> {
        if address == pc.0
            && self.0.iter().any(|b| matches!(b, Breakpoint::Hardware { address, .. } if *address == pc.0))
        {
            return Some(StopReason::HardwareBreakpoint);
        }
        // The core may report any address that the instruction accesses, and GDB needs one that it is watching.
        let untagged = address & u64::MAX >> 8;
        let watched = self.0.iter().filter_map(|breakpoint| match *breakpoint {
            Breakpoint::Watchpoint { address, length, watch } => {
                Some((watch, untagged.clamp(address, address.saturating_add(length.saturating_sub(1)))))
            }
            _ => None,
        });
        let (watch, nearest) = watched.min_by_key(|(_, nearest)| nearest.abs_diff(untagged))?;
        Some(StopReason::Watchpoint(watch, nearest))
    }

    fn slots(&self, set: Regset) -> Vec<Slot> {
        let mut slots = Vec::new();
        for breakpoint in &self.0 {
            match (*breakpoint, set) {
                (Breakpoint::Hardware { address, .. }, Regset::Breakpoints) => slots.push(Slot::new(address, 0xf, 0)),
                (Breakpoint::Watchpoint { address, length, watch }, Regset::Watchpoints) => {
                    slots.extend(watch_slots(address, length, watch).take(MAX_SLOTS + 1));
                }
                _ => {}
            }
        }
        slots
    }
}

/// A register watches any run of bytes within one aligned doubleword.
fn watch_slots(start: u64, length: u64, watch: Watch) -> impl Iterator<Item = Slot> {
    let end = start.saturating_add(length);
    let load_store = match watch {
        Watch::Read => 0b01,
        Watch::Write => 0b10,
        Watch::Access => 0b11,
    };
    (start & !7..end).step_by(8).map(move |doubleword| {
        let bytes = (0..8).filter(|byte| (start..end).contains(&(doubleword + byte)));
        Slot::new(doubleword, bytes.map(|byte| 1 << byte).sum(), load_store)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn watching(ranges: &[(u64, u64)]) -> DebugRegisters {
        let watchpoint = |&(address, length)| Breakpoint::Watchpoint { address, length, watch: Watch::Write };
        DebugRegisters(ranges.iter().map(watchpoint).collect())
    }

    #[test]
    fn an_unaligned_watchpoint_selects_its_bytes_in_each_doubleword() {
        let slots = watching(&[(0x1005, 12)]).slots(Regset::Watchpoints);
        assert_eq!(slots, [(0x1000, 0xe0), (0x1008, 0xff), (0x1010, 0x01)].map(|(at, bytes)| Slot::new(at, bytes, 2)));
        assert_eq!(slots[1].control, 0x1ff5);
    }

    #[test]
    fn a_huge_watchpoint_needs_more_registers_than_any_core_has() {
        assert_eq!(watching(&[(8, u64::MAX)]).slots(Regset::Watchpoints).len(), MAX_SLOTS + 1);
    }

    #[test]
    fn a_wide_or_tagged_access_is_reported_within_the_nearest_watchpoint() {
        let registers = watching(&[(0x2000, 4), (0x100c, 2)]);
        for address in [0x1000, 0x0a00_0000_0000_100c] {
            assert_eq!(registers.hit(Address(0x40), address), Some(StopReason::Watchpoint(Watch::Write, 0x100c)));
        }
    }
}

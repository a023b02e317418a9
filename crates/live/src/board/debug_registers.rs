//! Hardware breakpoints and watchpoints, as values for DBGBVR, DBGBCR, DBGWVR and DBGWCR.

use etmdb_core::{Address, Breakpoint, StopReason, ThreadId, Watch};

use super::error::BoardError;
use super::execution_state::ExecutionState;
use super::sys::{ArmWord, Regset, read_regset, read_word, write_debug_word, write_regset};
use crate::Result;

/// The architecture's limit on each kind of register.
const MAX_SLOTS: usize = 16;

/// A value register and its control register.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Slot {
    address: u64,
    control: u32,
}

impl Slot {
    /// Returns a slot that is enabled for EL0.
    fn new(address: u64, byte_select: u32, load_store: u32) -> Self {
        Self { address, control: byte_select << 5 | load_store << 3 | 0b10 << 1 | 1 }
    }
}

/// What a thread's debug registers hold, or should hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DebugRegisters {
    set: Vec<Breakpoint>,
    state: ExecutionState,
}

impl DebugRegisters {
    /// Returns these and one more, if `thread`'s core has the registers for it.
    pub fn with(&self, breakpoint: Breakpoint, thread: ThreadId, state: ExecutionState) -> Result<Self> {
        let mut new = Self { state, ..self.without(breakpoint) };
        new.set.push(breakpoint);
        for (set, kind) in [(Regset::Breakpoints, "breakpoint"), (Regset::Watchpoints, "watchpoint")] {
            let capacity = capacity(thread, set).map_or(0, usize::from).min(MAX_SLOTS);
            if new.slots(set).len() > capacity {
                return Err(BoardError::TooFewDebugRegisters { capacity, kind }.into());
            }
        }
        Ok(new)
    }

    pub fn without(&self, breakpoint: Breakpoint) -> Self {
        Self { set: self.set.iter().copied().filter(|&other| other != breakpoint).collect(), ..*self }
    }

    /// Brings `thread`, whose registers hold `self`, up to date with `wanted`.
    pub fn update(&mut self, thread: ThreadId, wanted: &Self) -> nix::Result<()> {
        let mut result = Ok(());
        for set in [Regset::Breakpoints, Regset::Watchpoints] {
            let (old, mut new) = (self.slots(set), wanted.slots(set));
            if old != new {
                // The kernel reserves each register that is written, so those never used are left out.
                let is_aarch32 = [self.state, wanted.state].contains(&ExecutionState::AArch32);
                let disabled =
                    |slot: &Slot| Slot { address: 0, control: if is_aarch32 { slot.control & !1 } else { 0 } };
                new.extend(old.iter().skip(new.len()).map(disabled));
                // For a 32-bit thread, the kernel checks each new address against the length that is already there.
                // arm64 takes a length only from a slot that is enabled.
                if is_aarch32 {
                    let lengths = new.iter().map(|slot| {
                        if cfg!(target_arch = "arm") { disabled(slot) } else { Slot { address: 0, ..*slot } }
                    });
                    result = result.and(write(thread, set, &Vec::from_iter(lengths)));
                }
                result = result.and(write(thread, set, &new));
            }
        }
        // Even a failed write may have set some registers, which the next one must clear.
        self.clone_from(wanted);
        result
    }

    /// Explains a TRAP_HWBKPT for `address`.
    pub fn hit(&self, pc: Address, address: u64) -> Option<StopReason> {
        if address == pc.0
            && self.set.iter().any(|b| matches!(b, Breakpoint::Hardware { address, .. } if *address == pc.0))
        {
            return Some(StopReason::HardwareBreakpoint);
        }
        // The core may report any address that the instruction accesses, and the debugger needs one that it is
        // watching.
        let untagged = address & u64::MAX >> 8;
        let watched = self.set.iter().filter_map(|breakpoint| match *breakpoint {
            Breakpoint::Watchpoint { address, length, watch } => {
                Some((watch, untagged.clamp(address, address.saturating_add(length.saturating_sub(1)))))
            }
            _ => None,
        });
        let (watch, nearest) = watched.min_by_key(|(_, nearest)| nearest.abs_diff(untagged))?;
        Some(StopReason::Watchpoint(watch, nearest))
    }

    /// Returns the values for one kind of register. There may be more than the core has.
    fn slots(&self, set: Regset) -> Vec<Slot> {
        let mut slots = Vec::new();
        for breakpoint in &self.set {
            match (*breakpoint, set, self.state) {
                (Breakpoint::Hardware { address, length: ..4 }, Regset::Breakpoints, ExecutionState::AArch32) => {
                    slots.push(Slot::new(address, 0x3, 0));
                }
                (Breakpoint::Hardware { address, .. }, Regset::Breakpoints, _) => {
                    slots.push(Slot::new(address, 0xf, 0))
                }
                (Breakpoint::Watchpoint { address, length, watch }, Regset::Watchpoints, ExecutionState::AArch32) => {
                    slots.extend(aarch32_watch_slots(address, length, watch).take(MAX_SLOTS + 1));
                }
                (Breakpoint::Watchpoint { address, length, watch }, Regset::Watchpoints, ExecutionState::AArch64) => {
                    slots.extend(aarch64_watch_slots(address, length, watch).take(MAX_SLOTS + 1));
                }
                _ => {}
            }
        }
        slots
    }
}

/// Returns how many registers of one kind `thread`'s core has.
fn capacity(thread: ThreadId, set: Regset) -> nix::Result<u8> {
    if cfg!(target_arch = "arm") {
        let byte = usize::from(matches!(set, Regset::Watchpoints));
        return read_word(thread, ArmWord::Debug(0)).map(|info| info.to_le_bytes()[byte]);
    }
    read_regset::<8>(thread, set).map(|info| info[0])
}

fn write(thread: ThreadId, set: Regset, slots: &[Slot]) -> nix::Result<()> {
    let words = slots.iter().flat_map(|slot| [slot.address, slot.control.into()]);
    if cfg!(target_arch = "arm") {
        let sign = if let Regset::Watchpoints = set { -1 } else { 1 };
        for (word, number) in words.zip(1..) {
            write_debug_word(thread, sign * number, word as u32)?;
        }
        return Ok(());
    }
    write_regset(thread, set, &Vec::from_iter([0].into_iter().chain(words).flat_map(u64::to_le_bytes)))
}

/// Returns the LSC field of a watchpoint's control register.
fn load_store(watch: Watch) -> u32 {
    match watch {
        Watch::Read => 0b01,
        Watch::Write => 0b10,
        Watch::Access => 0b11,
    }
}

/// Covers a range for a 32-bit thread. The kernel takes an aligned byte, halfword or word, and selects the bytes
/// itself.
fn aarch32_watch_slots(mut address: u64, length: u64, watch: Watch) -> impl Iterator<Item = Slot> {
    let end = address.saturating_add(length);
    std::iter::from_fn(move || {
        let size = [4, 2, 1].into_iter().find(|&size| address.is_multiple_of(size) && size <= end - address)?;
        address += size;
        Some(Slot::new(address - size, (1 << size) - 1, load_store(watch)))
    })
}

/// Covers a range for a 64-bit thread. A register watches any run of bytes within one aligned doubleword.
fn aarch64_watch_slots(start: u64, length: u64, watch: Watch) -> impl Iterator<Item = Slot> {
    let end = start.saturating_add(length);
    (start & !7..end).step_by(8).map(move |doubleword| {
        let bytes = (0..8).filter(|byte| (start..end).contains(&(doubleword + byte)));
        Slot::new(doubleword, bytes.map(|byte| 1 << byte).sum(), load_store(watch))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn watching(ranges: &[(u64, u64)]) -> DebugRegisters {
        let watchpoint = |&(address, length)| Breakpoint::Watchpoint { address, length, watch: Watch::Write };
        DebugRegisters { set: ranges.iter().map(watchpoint).collect(), state: ExecutionState::AArch64 }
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

//! The breakpoints and watchpoints that a client has set.

use std::collections::HashSet;

use etmdb_core::{Address, Breakpoint, StopReason};

/// The breakpoints and watchpoints that a client has set, whether or not a live process has them yet.
#[derive(Default)]
pub struct Breakpoints(HashSet<Breakpoint>);

impl Breakpoints {
    /// Returns all of them.
    pub fn all(&self) -> &HashSet<Breakpoint> {
        &self.0
    }

    /// Adds one. Adding it twice is the same as adding it once.
    pub fn insert(&mut self, breakpoint: Breakpoint) {
        self.0.insert(breakpoint);
    }

    /// Removes one.
    pub fn remove(&mut self, breakpoint: Breakpoint) {
        self.0.remove(&breakpoint);
    }

    /// Removes the breakpoints on the instructions whose addresses `is_gone` accepts.
    pub fn remove_sites(&mut self, is_gone: impl Fn(Address) -> bool) {
        self.0.retain(|breakpoint| !site(breakpoint).is_some_and(&is_gone));
    }

    /// Returns the addresses of the breakpoints on instructions, sorted.
    pub fn sites(&self) -> Vec<Address> {
        let mut sites: Vec<_> = self.0.iter().filter_map(site).collect();
        sites.sort_unstable();
        sites
    }

    /// Returns why a thread stops at this address, if a breakpoint is there.
    pub fn hit_at(&self, pc: Address) -> Option<StopReason> {
        match self.0.iter().find(|breakpoint| site(breakpoint) == Some(pc))? {
            Breakpoint::Hardware { .. } => Some(StopReason::HardwareBreakpoint),
            _ => Some(StopReason::SoftwareBreakpoint),
        }
    }
}

/// Returns the address of a breakpoint on an instruction, or `None` for a watchpoint.
pub fn site(breakpoint: &Breakpoint) -> Option<Address> {
    match *breakpoint {
        Breakpoint::Software { address, .. } | Breakpoint::Hardware { address, .. } => Some(Address(address)),
        Breakpoint::Watchpoint { .. } => None,
    }
}

//! The breakpoints and watchpoints that a client has set.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use etmdb_core::{Address, Breakpoint, CaughtCalls, Condition, Signal, StopReason, ThreadState};

/// A breakpoint on an instruction. One address may have several, of different kinds.
struct AtSite {
    breakpoint: Breakpoint,
    condition: Option<Rc<dyn Condition>>,
}

/// The breakpoints and watchpoints that a client has set, whether or not a live process has them yet.
#[derive(Default)]
pub struct Breakpoints {
    all: HashSet<Breakpoint>,
    /// The breakpoints that are on instructions, by address. No list is empty.
    sites: BTreeMap<Address, Vec<AtSite>>,
    /// The system calls at whose entry and return to stop.
    pub caught_calls: CaughtCalls,
    /// The signals at which not to stop. A client that has not named those stops at none.
    pub passed_signals: Option<Vec<Signal>>,
}

impl Breakpoints {
    /// Removes all of them. What is caught stays so.
    pub fn clear(&mut self) {
        self.all.clear();
        self.sites.clear();
    }

    /// Whether a signal in the past is a stop.
    pub fn stops_at(&self, signal: Signal) -> bool {
        self.passed_signals.as_ref().is_some_and(|passed| !passed.contains(&signal))
    }

    /// Returns all of them.
    pub fn all(&self) -> &HashSet<Breakpoint> {
        &self.all
    }

    /// Adds one, or replaces its condition if it is there already. A watchpoint has no condition.
    pub fn insert(&mut self, breakpoint: Breakpoint, condition: Option<Rc<dyn Condition>>) {
        self.remove(breakpoint);
        self.all.insert(breakpoint);
        if let Some(address) = site(&breakpoint) {
            self.sites.entry(address).or_default().push(AtSite { breakpoint, condition });
        }
    }

    /// Removes one.
    pub fn remove(&mut self, breakpoint: Breakpoint) {
        self.all.remove(&breakpoint);
        if let Some(address) = site(&breakpoint)
            && let Some(here) = self.sites.get_mut(&address)
        {
            here.retain(|other| other.breakpoint != breakpoint);
            if here.is_empty() {
                self.sites.remove(&address);
            }
        }
    }

    /// Removes the breakpoints on the instructions whose addresses `is_gone` accepts.
    pub fn remove_sites(&mut self, is_gone: impl Fn(Address) -> bool) {
        self.all.retain(|breakpoint| !site(breakpoint).is_some_and(&is_gone));
        self.sites.retain(|&address, _| !is_gone(address));
    }

    /// Removes the conditions at the addresses that `is_wanted` accepts, and returns the addresses that had any.
    pub fn remove_conditions(&mut self, is_wanted: impl Fn(Address) -> bool) -> Vec<Address> {
        let mut changed = Vec::new();
        for (&address, here) in self.sites.iter_mut().filter(|(address, _)| is_wanted(**address)) {
            for own in here {
                if own.condition.take().is_some() {
                    changed.push(address);
                }
            }
        }
        changed
    }

    /// Returns the addresses of the breakpoints on instructions, sorted.
    pub fn sites(&self) -> Vec<Address> {
        self.sites.keys().copied().collect()
    }

    /// Returns why a thread stops at this address, if a breakpoint is there, whatever its condition.
    pub fn hit_at(&self, pc: Address) -> Option<StopReason> {
        match self.sites.get(&pc)?.first()?.breakpoint {
            Breakpoint::Hardware { .. } => Some(StopReason::HardwareBreakpoint),
            _ => Some(StopReason::SoftwareBreakpoint),
        }
    }

    /// Whether any breakpoint has a condition.
    pub fn has_conditions(&self) -> bool {
        self.sites.values().flatten().any(|own| own.condition.is_some())
    }

    /// Whether a breakpoint at this address has a condition.
    pub fn has_condition_at(&self, pc: Address) -> bool {
        self.sites.get(&pc).into_iter().flatten().any(|own| own.condition.is_some())
    }

    /// Whether a breakpoint is at this address that has no condition, or one that is not proven false.
    pub fn may_stop(&self, pc: Address, state: &mut dyn ThreadState) -> bool {
        let mut here = self.sites.get(&pc).into_iter().flatten();
        here.any(|own| own.condition.as_ref().is_none_or(|condition| condition.may_hold(state)))
    }
}

/// Returns the address of a breakpoint on an instruction, or `None` for a watchpoint.
pub fn site(breakpoint: &Breakpoint) -> Option<Address> {
    match *breakpoint {
        Breakpoint::Software { address, .. } | Breakpoint::Hardware { address, .. } => Some(Address(address)),
        Breakpoint::Watchpoint { .. } => None,
    }
}

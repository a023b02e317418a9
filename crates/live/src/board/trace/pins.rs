//! Keeps threads on the CPUs that are traced, and gives them their own affinity back.

use std::collections::BTreeMap;

use etmdb_core::ThreadId;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::Cpus;
use crate::board::guardian::{Channel, ToGuardian};
use crate::board::sys::pid;

/// The online CPUs that a thread may use. Thread 0 is the caller.
pub fn affinity(thread: ThreadId) -> Option<Cpus> {
    Some(members(&sched_getaffinity(pid(thread)).ok()?))
}

pub fn set_affinity(thread: ThreadId, cpus: &Cpus) -> nix::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|cpu| set.set(cpu as usize))?;
    sched_setaffinity(pid(thread), &set)
}

fn members(set: &CpuSet) -> Cpus {
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).map(|cpu| cpu as u32).collect()
}

/// The affinity that a thread had, and the one that it was given.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pin {
    own: Cpus,
    given: Cpus,
}

impl Pin {
    /// An affinity that the program has chosen since is left alone.
    fn undo(&self, thread: ThreadId) {
        if affinity(thread).as_ref() == Some(&self.given) {
            // This fails only if the thread is dying, or has none of its own CPUs left.
            let _ = set_affinity(thread, &self.own);
        }
    }
}

/// Dropping it undoes every pin.
#[derive(Default)]
pub struct Pins {
    pins: BTreeMap<ThreadId, Pin>,
    /// It undoes the pins if etmdb is killed.
    guardian: Option<Channel>,
}

impl Pins {
    pub fn new(guardian: Option<Channel>) -> Self {
        Self { pins: BTreeMap::new(), guardian }
    }

    /// Keeps a thread to those of its CPUs that are among `cpus`, or else to all of `cpus`.
    pub fn confine(&mut self, thread: ThreadId, cpus: &Cpus) -> nix::Result<()> {
        let Some(own) = affinity(thread).filter(|own| !own.without(cpus).is_empty()) else { return Ok(()) };
        let common = own.and(cpus);
        let wanted = if common.is_empty() { cpus } else { &common };
        self.tell_guardian(&ToGuardian::Pinning(thread, Pin { own: own.clone(), given: wanted.clone() }));
        set_affinity(thread, wanted)?;
        // A cpuset may have narrowed it further.
        if let Some(given) = affinity(thread) {
            let pin = Pin { own, given };
            self.tell_guardian(&ToGuardian::Pinning(thread, pin.clone()));
            self.insert(thread, pin);
        }
        Ok(())
    }

    /// Takes on the duty to undo a pin.
    pub fn insert(&mut self, thread: ThreadId, pin: Pin) {
        self.pins.insert(thread, pin);
    }

    /// Gives up the duty to undo any pin.
    pub fn forget(&mut self) {
        self.pins.clear();
    }

    /// A new thread or child has its parent's pin, and is owed its parent's affinity.
    pub fn inherit(&mut self, parent: ThreadId, child: ThreadId) {
        if let Some(pin) = self.pins.get(&parent).cloned() {
            self.pins.insert(child, pin);
        }
    }

    pub fn release(&mut self, thread: ThreadId) {
        self.pins.remove(&thread).into_iter().for_each(|pin| pin.undo(thread));
    }

    /// An exec has given `caller` the main thread's number.
    pub fn renumber(&mut self, caller: ThreadId, main: ThreadId) {
        self.pins = self.pins.remove(&caller).map(|pin| (main, pin)).into_iter().collect();
    }

    fn tell_guardian(&self, message: &ToGuardian) {
        if let Some(guardian) = &self.guardian {
            // If it has gone, the next request will say so.
            let _ = guardian.send(message);
        }
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        self.pins.iter().for_each(|(&thread, pin)| pin.undo(thread));
        self.tell_guardian(&ToGuardian::Unpinned);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THIS: ThreadId = ThreadId(0);

    #[test]
    fn a_panic_undoes_a_pin() {
        let own = affinity(THIS).unwrap();
        let first: Cpus = own.iter().take(1).collect();
        let panic = std::panic::catch_unwind(|| {
            let mut pins = Pins::default();
            pins.confine(THIS, &first).unwrap();
            std::panic::panic_any(affinity(THIS).unwrap());
        });
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&first));
        assert_eq!(affinity(THIS).unwrap(), own);
    }

    #[test]
    fn the_programs_own_choice_outlasts_a_pin() {
        let own = affinity(THIS).unwrap();
        let last: Cpus = own.iter().last().into_iter().collect();
        let mut pins = Pins::default();
        pins.confine(THIS, &own.iter().take(1).collect()).unwrap();
        set_affinity(THIS, &last).unwrap();
        drop(pins);
        assert_eq!(affinity(THIS).unwrap(), last);
    }
}

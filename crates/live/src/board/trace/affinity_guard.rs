//! Keeps threads on the CPUs that are traced, and gives them their own affinity back.

use std::collections::BTreeMap;

use etmdb_core::ThreadId;

use super::affinity::{SavedAffinity, affinity, set_affinity};
use crate::Cpus;
use crate::board::guardian::{Channel, ToGuardian};

/// The threads whose affinity we have narrowed. Dropping it gives each its own affinity back.
#[derive(Default)]
pub struct AffinityGuard {
    pins: BTreeMap<ThreadId, SavedAffinity>,
    /// The channel to the guardian, which undoes the pins if etmdb is killed.
    guardian: Option<Channel>,
}

impl AffinityGuard {
    pub fn new(guardian: Option<Channel>) -> Self {
        Self { pins: BTreeMap::new(), guardian }
    }

    /// Keeps a thread to those of its CPUs that are among `cpus`, or else to all of `cpus`.
    pub fn confine(&mut self, thread: ThreadId, cpus: &Cpus) -> nix::Result<()> {
        let Some(own) = affinity(thread).filter(|own| !own.without(cpus).is_empty()) else { return Ok(()) };
        let common = own.and(cpus);
        let wanted = if common.is_empty() { cpus } else { &common };
        self.tell_guardian(&ToGuardian::Pinning(thread, SavedAffinity { own: own.clone(), given: wanted.clone() }));
        set_affinity(thread, wanted)?;
        // A cpuset may have narrowed it further.
        if let Some(given) = affinity(thread) {
            let pin = SavedAffinity { own, given };
            self.tell_guardian(&ToGuardian::Pinning(thread, pin.clone()));
            self.insert(thread, pin);
        }
        Ok(())
    }

    /// Takes on the duty to undo a pin.
    pub fn insert(&mut self, thread: ThreadId, pin: SavedAffinity) {
        self.pins.insert(thread, pin);
    }

    /// Gives up the duty to undo any pin.
    pub fn forget(&mut self) {
        self.pins.clear();
    }

    /// Notes a new thread or child, which has its parent's pin and is owed its parent's affinity.
    pub fn inherit(&mut self, parent: ThreadId, child: ThreadId) {
        if let Some(pin) = self.pins.get(&parent).cloned() {
            self.pins.insert(child, pin);
        }
    }

    /// Undoes the pin of one thread.
    pub fn release(&mut self, thread: ThreadId) {
        if let Some(pin) = self.pins.remove(&thread) {
            pin.undo(thread);
        }
    }

    /// Notes an exec, which gives `caller` the main thread's number and ends all other threads.
    pub fn renumber(&mut self, caller: ThreadId, main: ThreadId) {
        let pin = self.pins.remove(&caller);
        self.pins.clear();
        if let Some(pin) = pin {
            self.pins.insert(main, pin);
        }
    }

    fn tell_guardian(&self, message: &ToGuardian) {
        if let Some(guardian) = &self.guardian {
            // If it has gone, the next request will say so.
            let _ = guardian.send(message);
        }
    }
}

impl Drop for AffinityGuard {
    fn drop(&mut self) {
        for (&thread, pin) in &self.pins {
            pin.undo(thread);
        }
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
            let mut pins = AffinityGuard::default();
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
        let mut pins = AffinityGuard::default();
        pins.confine(THIS, &own.iter().take(1).collect()).unwrap();
        set_affinity(THIS, &last).unwrap();
        drop(pins);
        assert_eq!(affinity(THIS).unwrap(), last);
    }
}

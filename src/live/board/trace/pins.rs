//! Keeps threads on the CPUs that are traced, and gives them their own affinity back.

use std::collections::BTreeMap;

use gdbstub_target::ThreadId;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::live::Cpus;
use crate::live::board::sys::pid;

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

#[derive(Clone)]
struct Pin {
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
pub struct Pins(BTreeMap<ThreadId, Pin>);

impl Pins {
    /// Keeps a thread to those of its CPUs that are among `cpus`, or else to all of `cpus`.
    pub fn confine(&mut self, thread: ThreadId, cpus: &Cpus) -> nix::Result<()> {
        let Some(own) = affinity(thread).filter(|own| !own.without(cpus).is_empty()) else { return Ok(()) };
        let common = own.and(cpus);
        set_affinity(thread, if common.is_empty() { cpus } else { &common })?;
        // A cpuset may have narrowed it further.
        self.0.extend(affinity(thread).map(|given| (thread, Pin { own, given })));
        Ok(())
    }

    /// A new thread or child has its parent's pin, and is owed its parent's affinity.
    pub fn inherit(&mut self, parent: ThreadId, child: ThreadId) {
        if let Some(pin) = self.0.get(&parent).cloned() {
            self.0.insert(child, pin);
        }
    }

    pub fn release(&mut self, thread: ThreadId) {
        self.0.remove(&thread).into_iter().for_each(|pin| pin.undo(thread));
    }

    /// An exec has given `caller` the main thread's number.
    pub fn renumber(&mut self, caller: ThreadId, main: ThreadId) {
        self.0 = self.0.remove(&caller).map(|pin| (main, pin)).into_iter().collect();
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        self.0.iter().for_each(|(&thread, pin)| pin.undo(thread));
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

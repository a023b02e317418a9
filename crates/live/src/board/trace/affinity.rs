//! Reads and sets the CPUs that a thread may use.

use etmdb_core::ThreadId;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::Cpus;
use crate::board::sys::pid;

/// Returns the online CPUs that a thread may use. Thread 0 is the caller.
pub fn affinity(thread: ThreadId) -> Option<Cpus> {
    Some(members(&sched_getaffinity(pid(thread)).ok()?))
}

/// Keeps a thread to these CPUs. Thread 0 is the caller.
pub fn set_affinity(thread: ThreadId, cpus: &Cpus) -> nix::Result<()> {
    let mut set = CpuSet::new();
    for cpu in cpus.iter() {
        set.set(cpu as usize)?;
    }
    sched_setaffinity(pid(thread), &set)
}

fn members(set: &CpuSet) -> Cpus {
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).map(|cpu| cpu as u32).collect()
}

/// The affinity that a thread had, and the one that it was given.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedAffinity {
    pub(super) own: Cpus,
    pub(super) given: Cpus,
}

impl SavedAffinity {
    /// Gives the thread its own affinity back, unless the program has chosen another since.
    pub(super) fn undo(&self, thread: ThreadId) {
        if affinity(thread).as_ref() == Some(&self.given) {
            // This fails only if the thread is dying, or has none of its own CPUs left.
            let _ = set_affinity(thread, &self.own);
        }
    }
}

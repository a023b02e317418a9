//! Keeps the code of KVM guests from being looked up in the host.
//!
//! Where the host's kernel runs at EL2, only a guest runs at EL1. A guest's programs run at EL0 under the thread ID of
//! their virtual CPU, just as that thread's own code does, so no code at EL0 of such a thread can be trusted.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use etmdb_core::{Address, ThreadId};
use etmdb_decode::{Chunk, Protocol, etm4, first_contexts};
use etmdb_image::{AddressSpace, Content, Mapping};

use crate::names::GUEST;

/// The number of chunks in which the host's kernel is looked for.
const SAMPLED_CHUNKS: usize = 8;

/// The guests of a host whose kernel runs at EL2. They are found as the trace is decoded.
pub struct Guests {
    /// The threads that have been seen to run a guest's kernel. `None` stands for trace that names no thread.
    virtual_cpus: Mutex<BTreeSet<Option<ThreadId>>>,
    /// The address space of every guest, which has no code.
    space: Arc<AddressSpace>,
}

impl Guests {
    /// Returns `None` unless the host's kernel is known to have run at EL2. Only then does it put thread IDs in the
    /// VMID, or start a tracer from there.
    pub(crate) fn of<'a>(chunks: impl Iterator<Item = &'a Chunk>) -> Option<Self> {
        let has_vmids = |protocol| matches!(protocol, Protocol::Etm4(c) if c.trcconfigr & etm4::Config::VMIDOPT != 0);
        let is_at_el2 = chunks.filter(|chunk| !chunk.bytes.is_empty()).take(SAMPLED_CHUNKS).any(|chunk| {
            chunk.tracers.iter().any(|tracer| has_vmids(tracer.protocol))
                || first_contexts(chunk).first().is_some_and(|context| context.exception_level == Some(2))
        });
        let all =
            Mapping { range: Address(0)..Address(u64::MAX), content: Content::Missing(GUEST.into()), module: None };
        is_at_el2.then(|| Self { virtual_cpus: Mutex::default(), space: AddressSpace::new([all]) })
    }

    /// Whether decoding has met a guest. Then it must be done again, since the guest's programs may have come first.
    pub fn were_met(&self) -> bool {
        !self.virtual_cpus().is_empty()
    }

    /// Returns the address space of a thread at an exception level, if a guest may be running there.
    pub(crate) fn space(&self, thread: Option<ThreadId>, exception_level: Option<u8>) -> Option<Arc<AddressSpace>> {
        if exception_level == Some(1) {
            self.virtual_cpus().insert(thread);
        }
        (exception_level != Some(2) && self.virtual_cpus().contains(&thread)).then(|| self.space.clone())
    }

    fn virtual_cpus(&self) -> MutexGuard<'_, BTreeSet<Option<ThreadId>>> {
        self.virtual_cpus.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

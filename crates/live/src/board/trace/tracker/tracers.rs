//! The trace ID and the protocol of each CPU's tracer.

use std::collections::BTreeMap;

use etmdb_decode::{Protocol, TraceId, Tracer};

use crate::board::trace::records::{legacy_id, unframed_id};

/// The tracers of one set of events. Their IDs become known as the kernel reports them.
pub struct Tracers {
    protocols: BTreeMap<u32, Protocol>,
    ids: BTreeMap<u32, TraceId>,
}

impl Tracers {
    pub fn new(protocols: BTreeMap<u32, Protocol>) -> Self {
        Self { protocols, ids: BTreeMap::new() }
    }

    pub fn set_id(&mut self, cpu: u32, id: TraceId) {
        self.ids.insert(cpu, id);
    }

    /// Returns the tracer of a CPU, or `None` if its trace cannot be told from that of others.
    ///
    /// The fixed IDs of older kernels apply only as long as the kernel has reported none. Raw trace needs no ID.
    pub fn get(&self, cpu: u32, is_raw: bool) -> Option<Tracer> {
        let known = if self.ids.is_empty() { legacy_id(cpu) } else { self.ids.get(&cpu).copied() };
        let id = known.or_else(|| is_raw.then(|| unframed_id(cpu)))?;
        Some(Tracer { id, protocol: *self.protocols.get(&cpu)? })
    }
}

//! The old values that GDB may hold for its watchpoints.
//!
//! GDB stops for a store only if the value then differs from the one that it read last. It does not read again after a
//! jump, so that value may be from another time. The server cannot tell which read was for a watchpoint, and keeps all.

use std::collections::{HashMap, VecDeque};

use etmdb_core::Address;

/// The address and the length of a watchpoint.
pub(super) type Span = (Address, u64);

/// One answer to a read of memory.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Reading {
    address: Address,
    /// The bytes, or none if the read failed.
    bytes: Vec<u8>,
}

impl Reading {
    /// Returns the part of the reading that lies in a span, if any does.
    fn within(&self, (address, length): Span) -> Option<Self> {
        let start = self.address.0.max(address.0);
        let end = self.address.0.saturating_add(self.bytes.len().max(1) as u64).min(address.0.saturating_add(length));
        if start >= end {
            return None;
        }
        let part = self.bytes.get((start - self.address.0) as usize..(end - self.address.0) as usize);
        Some(Self { address: Address(start), bytes: part.unwrap_or_default().to_vec() })
    }

    /// Whether a reading within a span could be of this value of it. `None` is a value that cannot be read.
    pub fn fits(&self, (address, length): Span, value: Option<&[u8]>) -> bool {
        match value {
            Some(value) => {
                let rest = value.get((self.address.0 - address.0) as usize..).unwrap_or_default();
                !self.bytes.is_empty() && rest.starts_with(&self.bytes)
            }
            None => (self.bytes.len() as u64) < length,
        }
    }
}

/// The reads of memory from which GDB may have taken the old values of its watchpoints.
#[derive(Default)]
pub(super) struct OldValues {
    /// What GDB has read since it last resumed, oldest first, and about how much memory that takes.
    recent: VecDeque<Reading>,
    size: usize,
    has_jumped: bool,
    /// The readings of which each watchpoint's old value may be made.
    held: HashMap<Span, Vec<Reading>>,
}

impl OldValues {
    pub fn note_read(&mut self, address: Address, bytes: &[u8]) {
        const MOST: usize = 16 << 20;
        self.recent.push_back(Reading { address, bytes: bytes.to_vec() });
        self.size += bytes.len() + size_of::<Reading>();
        while self.size > MOST
            && let Some(oldest) = self.recent.pop_front()
        {
            self.size -= oldest.bytes.len() + size_of::<Reading>();
        }
    }

    /// Forgets the readings of memory that GDB writes to, since it then reads a watchpoint's value again.
    pub fn note_write(&mut self, written: Span) {
        let written = Reading { address: written.0, bytes: vec![0; written.1 as usize] };
        self.held.retain(|&span, _| written.within(span).is_none());
        self.recent.retain(|reading| written.within((reading.address, reading.bytes.len() as u64)).is_none());
        self.size = self.recent.iter().map(|reading| reading.bytes.len() + size_of::<Reading>()).sum();
    }

    pub fn note_jump(&mut self) {
        self.has_jumped = true;
    }

    /// Notes that GDB resumes with these watchpoints. A new one has been read since the last time, and after a jump
    /// the user may have disabled and enabled any.
    pub fn note_resume(&mut self, watchpoints: impl Iterator<Item = Span>) {
        let mut before = std::mem::take(&mut self.held);
        for span in watchpoints {
            let is_new = !before.contains_key(&span);
            let readings = self.held.entry(span).or_insert_with(|| before.remove(&span).unwrap_or_default());
            if is_new || self.has_jumped {
                for reading in self.recent.iter().filter_map(|reading| reading.within(span)) {
                    if !readings.contains(&reading) {
                        readings.push(reading);
                    }
                }
            }
        }
        self.forget_recent();
    }

    pub fn forget_recent(&mut self) {
        self.recent.clear();
        self.size = 0;
        self.has_jumped = false;
    }

    /// Returns the readings of which a watchpoint's old value may be made.
    pub fn of(&self, span: Span) -> &[Reading] {
        self.held.get(&span).map_or(&[], Vec::as_slice)
    }

    /// Returns the readings of a watchpoint that GDB is about to read again.
    pub fn take(&mut self, span: Span) -> Vec<Reading> {
        self.held.remove(&span).unwrap_or_default()
    }
}

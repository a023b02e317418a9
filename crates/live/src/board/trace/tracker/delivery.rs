//! The pieces of trace that sinks have delivered to the AUX areas, and how much of each is still there.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use etmdb_decode::{Framing, Tracer};

use super::tracer_starts::opens_with_async;
use crate::board::trace::event::Ring;

/// The AUX areas of a set of rings. Positions count all the bytes ever written to a ring.
pub trait AuxAreas {
    /// Returns the positions that a ring still holds.
    fn window(&self, ring: u32) -> Range<u64>;

    /// Returns the bytes at positions within the ring's window.
    fn read(&self, ring: u32, positions: Range<u64>) -> Vec<u8>;
}

/// A single ring answers to any number.
impl AuxAreas for Ring {
    fn window(&self, _: u32) -> Range<u64> {
        self.aux_window()
    }

    fn read(&self, _: u32, positions: Range<u64>) -> Vec<u8> {
        self.read_aux(positions)
    }
}

/// Rings are numbered by their CPUs.
impl AuxAreas for BTreeMap<u32, Ring> {
    fn window(&self, cpu: u32) -> Range<u64> {
        self.get(&cpu).map_or(0..0, Ring::aux_window)
    }

    fn read(&self, cpu: u32, positions: Range<u64>) -> Vec<u8> {
        self[&cpu].read_aux(positions)
    }
}

/// Trace that a sink copied to a ring, as one AUX record reports it.
pub struct Delivery<C> {
    pub ring: u32,
    pub cpu: u32,
    pub positions: Range<u64>,
    /// Whether the trace has no formatter frames, as a TRBE's has none.
    pub is_raw: bool,
    /// What the loss policy knew when the record came.
    pub context: C,
}

/// What a ring still holds of a delivery.
pub struct DeliveredTrace {
    pub bytes: Vec<u8>,
    pub framing: Framing,
    /// Whether it still has its start, which either the ring or the sink's own buffer may have overwritten.
    pub is_whole: bool,
}

impl<C> Delivery<C> {
    pub fn length(&self) -> u64 {
        self.positions.end - self.positions.start
    }

    /// Returns the positions that the ring still holds.
    pub fn kept(&self, areas: &dyn AuxAreas) -> Range<u64> {
        areas.window(self.ring).start.clamp(self.positions.start, self.positions.end)..self.positions.end
    }

    /// Reads what the ring still holds. `tracer` is that of the delivery's CPU.
    pub fn read(&self, tracer: Tracer, areas: &dyn AuxAreas) -> DeliveredTrace {
        let kept = self.kept(areas);
        let framing = if self.is_raw { Framing::Raw(tracer.id) } else { Framing::Frames };
        let bytes = areas.read(self.ring, kept.clone());
        // A sink's own buffer wraps with no flag. A TRBE has no such buffer, and may go on in the middle of a packet.
        let is_whole = kept == self.positions && (self.is_raw || opens_with_async(&bytes, framing, tracer));
        DeliveredTrace { bytes, framing, is_whole }
    }
}

/// The deliveries to one ring in one run. Those that the ring has overwritten are dropped as the run goes on, so that
/// a long run cannot fill our memory.
pub struct DeliveryQueue<C> {
    /// The newest delivery of which nothing is left. It shows that the ring has wrapped, and when.
    pub overwritten: Option<Delivery<C>>,
    /// The later deliveries, oldest first.
    pub live: VecDeque<Delivery<C>>,
}

impl<C> Default for DeliveryQueue<C> {
    fn default() -> Self {
        Self { overwritten: None, live: VecDeque::new() }
    }
}

impl<C> DeliveryQueue<C> {
    /// Adds a delivery to a ring of `aux_size` bytes. An empty one only tells how far the ring has come.
    pub fn push(&mut self, delivery: Delivery<C>, aux_size: u64) {
        let head = delivery.positions.end;
        if !delivery.positions.is_empty() {
            self.live.push_back(delivery);
        }
        self.overwrite_before(head.saturating_sub(aux_size));
    }

    /// Drops the deliveries of which nothing is left at or after `position`.
    pub fn overwrite_before(&mut self, position: u64) {
        while let Some(old) = self.live.pop_front_if(|old| old.positions.end <= position) {
            self.overwritten = Some(old);
        }
    }
}

/// The deliveries of a run, by ring.
pub type Deliveries<C> = BTreeMap<u32, DeliveryQueue<C>>;

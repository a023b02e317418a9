//! Watches every online CPU, traced or not: who runs there, and what they map.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use crate::Cpus;
use crate::board::trace::discovery::Pmu;
use crate::board::trace::event::{OpenFailure, PerfEvent, Ring};
use crate::board::trace::records;
use crate::board::trace::records::{Record, Stamp};

/// An event on each online CPU, which traces nothing and only writes records.
pub struct Sideband(BTreeMap<u32, Ring>);

impl Sideband {
    /// Opens the events of [`PerfEvent::sideband`].
    pub fn open(cpus: &Cpus) -> Result<Self, OpenFailure> {
        Self::of(cpus, PerfEvent::sideband)
    }

    /// Opens the events of [`PerfEvent::mappings`].
    pub fn of_mappings(cpus: &Cpus) -> Result<Self, OpenFailure> {
        Self::of(cpus, PerfEvent::mappings)
    }

    fn of(cpus: &Cpus, open: fn(u32) -> Result<PerfEvent, OpenFailure>) -> Result<Self, OpenFailure> {
        let watch = |cpu| Ok((cpu, Ring::map(open(cpu)?, None)?));
        cpus.iter().map(watch).collect::<Result<_, _>>().map(Self)
    }

    pub fn enable(&self) -> io::Result<()> {
        self.0.values().try_for_each(|ring| ring.event.enable())
    }

    pub fn disable(&self) {
        for ring in self.0.values() {
            // An event that stays on only reports more.
            let _ = ring.event.disable();
        }
    }

    pub fn alarms(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.values().map(|ring| ring.event.as_fd())
    }

    /// Returns the records so far, each with its CPU, in the order of their times.
    pub fn take(&mut self) -> Vec<(u32, Stamp, Record)> {
        let mut batch = records::take_all(&mut self.0);
        batch.sort_by_key(|(_, stamp, _)| stamp.time);
        batch
    }

    /// Returns whether a CPU has come online since the events were opened. They must be enabled.
    pub fn misses_a_cpu(&self) -> bool {
        let watched = self.0.iter().filter(|(_, ring)| ring.event.is_alive()).map(|(&cpu, _)| cpu).collect();
        Pmu::online_now().is_some_and(|online| !online.without(&watched).is_empty())
    }
}

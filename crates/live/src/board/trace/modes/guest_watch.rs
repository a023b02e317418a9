//! Watches the whole machine for KVM guests, which matter wherever whole CPUs are traced.
//!
//! Where the kernel runs at EL1, a guest's trace has the guest's own context IDs. So another process's guest can seem
//! to be any thread, one of ours too.

use std::os::fd::BorrowedFd;

use super::sideband::Sideband;
use crate::Cpus;
use crate::board::trace::event::OpenFailure;
use crate::board::trace::guests;
use crate::board::trace::records::Record;

/// Finds out whether any process has had a virtual CPU since this was opened.
#[derive(Default)]
pub struct GuestWatch {
    /// These stay on between runs, which spares a search of every process at each step. There are none without KVM.
    mappings: Option<Sideband>,
    has_seen_guest: bool,
}

impl GuestWatch {
    pub fn open(cpus: &Cpus) -> Result<Self, OpenFailure> {
        if !guests::has_kvm() {
            return Ok(Self::default());
        }
        // The records come first, so that nothing falls between them and the search.
        let mappings = Sideband::of_mappings(cpus)?;
        Ok(Self { mappings: Some(mappings), has_seen_guest: guests::any_process_has_virtual_cpu() })
    }

    pub fn alarms(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.mappings.iter().flat_map(Sideband::alarms)
    }

    /// Reads the records so far. A run must begin with this, since a long stop fills the rings.
    pub fn drain(&mut self) {
        let Some(mappings) = &mut self.mappings else { return };
        let records = mappings.take();
        let has = |wanted| records.iter().any(|(_, _, record)| *record == wanted);
        if !self.has_seen_guest {
            self.has_seen_guest = has(Record::VirtualCpu) || has(Record::Lost) && guests::any_process_has_virtual_cpu();
        }
    }

    pub fn has_seen_guest(&self) -> bool {
        self.has_seen_guest
    }
}

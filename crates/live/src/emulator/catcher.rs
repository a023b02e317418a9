//! Stops a 64-bit program at the entries and the returns of some system calls.
//!
//! The plugin hears of a call too late to put it off, so there is a breakpoint on each SVC that may make one of those.
//! A thread passes one while it is lifted. The plugin meanwhile stops every thread that comes back from a call, which is
//! the only way to get the turn. So the breakpoint is back before another thread runs.

use std::collections::{HashMap, HashSet};

use etmdb_capture::system_calls::{svc_sites, syscall_number_at};
use etmdb_core::{Address, CaughtCalls, StopReason, ThreadId, aarch64};
use etmdb_image::AddressSpace;

use super::registers::CoreRegisters;
use super::stub::Stub;
use crate::Result;

/// A caught call whose entry has been reported.
struct OpenCall {
    svc: Address,
    number: u64,
}

/// The breakpoints for the caught calls, and the calls that are under way.
#[derive(Default)]
pub struct Catcher {
    caught: CaughtCalls,
    sites: HashSet<Address>,
    /// The version of the code that `sites` are of.
    version: Option<u64>,
    /// The one of them that is not in the stub.
    lifted: Option<Address>,
    open: HashMap<ThreadId, OpenCall>,
}

impl Catcher {
    pub fn catch(&mut self, calls: &CaughtCalls) {
        self.caught = calls.clone();
        self.version = None;
    }

    pub fn is_catching(&self) -> bool {
        self.caught != CaughtCalls::None
    }

    /// Whether a trap at this address may be ours.
    pub fn has_site(&self, pc: Address) -> bool {
        self.sites.contains(&pc)
    }

    /// Puts a breakpoint on every SVC of `code` that needs one, and on no other.
    pub fn plant(&mut self, stub: &mut Stub, code: &AddressSpace) -> Result<()> {
        if let Some(site) = self.lifted.take() {
            stub.set_breakpoint(site, true)?;
        }
        if self.version.replace(code.version()) == Some(code.version()) {
            return Ok(());
        }
        let modules = if self.is_catching() { code.modules() } else { &[] };
        let may_be_caught = |&site: &Address| syscall_number_at(code, site).is_none_or(|own| self.caught.contains(own));
        let wanted: HashSet<_> = modules.iter().flat_map(svc_sites).filter(may_be_caught).collect();
        for &site in wanted.symmetric_difference(&self.sites) {
            stub.set_breakpoint(site, wanted.contains(&site))?;
        }
        self.sites = wanted;
        Ok(())
    }

    /// Whether [`Self::plant`] may have anything to do.
    pub fn is_in_use(&self) -> bool {
        self.is_catching() || !self.sites.is_empty()
    }

    /// Returns the stop for a thread that is at the SVC of a caught call, unless that has been reported.
    pub fn entry(&mut self, thread: ThreadId, core: &CoreRegisters) -> Option<StopReason> {
        let svc = core.pc().address;
        if !self.has_site(svc) || self.open.get(&thread).is_some_and(|call| call.svc == svc) {
            return None;
        }
        let number = Some(core.get(aarch64::x(8))).filter(|&number| self.caught.contains(number))?;
        self.open.insert(thread, OpenCall { svc, number });
        Some(StopReason::CallEntered(number))
    }

    /// Returns the stop for a thread that has come to the stub at `pc`, if that is the return from a caught call.
    pub fn exit(&mut self, thread: ThreadId, pc: Address) -> Option<StopReason> {
        if self.open.get(&thread)?.svc == pc {
            return None;
        }
        let OpenCall { number, .. } = self.open.remove(&thread)?;
        self.caught.contains(number).then_some(StopReason::CallReturned(number))
    }

    /// Notes that a thread is sent elsewhere than into its call: to a signal handler, or by the debugger.
    pub fn note_diversion(&mut self, thread: ThreadId) {
        self.open.remove(&thread);
    }

    /// Lets a thread leave the stub at `pc`.
    pub fn let_pass(&mut self, stub: &mut Stub, pc: Address) -> Result<()> {
        if self.has_site(pc) {
            stub.set_breakpoint(pc, false)?;
            self.lifted = Some(pc);
        }
        Ok(())
    }
}

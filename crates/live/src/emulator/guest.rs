//! The emulated program as it runs: what it is, whether it can still be debugged, and the way to its threads.

use std::ffi::OsString;

use etmdb_core::{Address, Thread, ThreadId};

use super::error::EmulatorError;
use super::memory::GuestMemory;
use super::program::Program;
use super::scheduler::Scheduler;
use crate::Result;
use crate::areas::{Listing, Selection};

/// How far the program is through its life.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifecycle {
    Debugged,
    /// The debugger has left, but threads still need us in order to take turns.
    Detached,
    /// QEMU has gone without a word, and has yet to be reaped.
    Dying,
    /// Another program has replaced QEMU.
    Executed,
    Ended,
}

/// The program that QEMU runs.
pub struct Guest {
    /// The process ID, which is QEMU's too.
    pub id: ThreadId,
    pub lifecycle: Lifecycle,
    pub scheduler: Scheduler,
    pub program: Program,
    /// Its arguments, from the zeroth on.
    pub command: Vec<OsString>,
    /// The stack pointer at its first instruction.
    pub first_sp: Address,
    pub auxv: Vec<u8>,
}

impl Guest {
    /// Returns the scheduler, if the program can still be debugged through it.
    pub fn debugged(&mut self) -> Result<&mut Scheduler> {
        match self.lifecycle {
            Lifecycle::Debugged => Ok(&mut self.scheduler),
            _ => Err(EmulatorError::NotRunning.into()),
        }
    }

    /// Returns its threads, or none if it can no longer be debugged.
    pub fn threads(&mut self) -> Vec<Thread> {
        let ids = self.debugged().and_then(|scheduler| scheduler.stub.threads()).unwrap_or_default();
        ids.into_iter().map(|id| Thread { id, name: self.scheduler.recorder.names.current(id) }).collect()
    }

    /// Returns its memory, with the areas that it can read.
    pub fn memory(&mut self) -> Result<GuestMemory> {
        self.memory_of(Selection::Readable)
    }

    /// Returns its memory, with the areas that are selected.
    pub fn memory_of(&mut self, selection: Selection) -> Result<GuestMemory> {
        let code = self.scheduler.recorder.code();
        let architecture = self.program.target.architecture;
        let scheduler = self.debugged()?;
        Ok(GuestMemory::read(
            Listing::read(scheduler.holder().0, selection).areas,
            selection,
            &mut scheduler.stub,
            &code,
            &scheduler.recorder.mappings,
            architecture,
        ))
    }
}

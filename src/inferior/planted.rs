//! The breakpoints that are really in a live process.

use std::collections::HashSet;

use etmdb_core::{Address, Breakpoint};
use etmdb_live::{Error, Process, Result};
use etmdb_replay::site;

/// Why the process's breakpoints could not be made those that are wanted.
#[derive(Debug)]
pub enum PlantError {
    /// One that is no longer wanted may still be there.
    Remove(Error),
    /// One is missing, so the process must not run.
    Insert(Error),
}

/// The breakpoints that are really in the process. Those set in the past are planted only when it runs.
#[derive(Default)]
pub(super) struct Planted(HashSet<Breakpoint>);

impl Planted {
    pub fn insert(&mut self, process: &mut dyn Process, breakpoint: Breakpoint) -> Result<()> {
        process.insert_breakpoint(breakpoint)?;
        self.0.insert(breakpoint);
        Ok(())
    }

    /// Removes a breakpoint, if it was planted.
    pub fn remove(&mut self, process: &mut dyn Process, breakpoint: Breakpoint) -> Result<()> {
        if self.0.remove(&breakpoint) { process.remove_breakpoint(breakpoint) } else { Ok(()) }
    }

    /// Removes the breakpoints on one instruction, and returns them.
    pub fn lift(&mut self, process: &mut dyn Process, address: Address) -> Result<Vec<Breakpoint>> {
        let here: Vec<_> = self.0.iter().copied().filter(|breakpoint| site(breakpoint) == Some(address)).collect();
        for &breakpoint in &here {
            self.remove(process, breakpoint)?;
        }
        Ok(here)
    }

    /// Makes the process's breakpoints those that are `wanted`, and returns what went wrong.
    pub fn update(&mut self, process: &mut dyn Process, wanted: &HashSet<Breakpoint>) -> Vec<PlantError> {
        let mut errors = Vec::new();
        for stale in &self.0 - wanted {
            if let Err(error) = self.remove(process, stale) {
                errors.push(PlantError::Remove(error));
            }
        }
        for new in wanted - &self.0 {
            if let Err(error) = self.insert(process, new) {
                errors.push(PlantError::Insert(error));
            }
        }
        errors
    }
}

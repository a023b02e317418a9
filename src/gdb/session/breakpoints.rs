//! Keeps the breakpoints that are planted in the process in step with those that GDB wants.

use std::collections::HashSet;
use std::rc::Rc;

use etmdb_core::{Address, Breakpoint, CaughtCalls, Condition, Signal};
use etmdb_replay::{EndState, Replayer};
use gdbstub_target::{Error, Result};

use crate::gdb::console::Console;
use crate::gdb::error::{failure, refused};
use crate::inferior::{Inferior, PlantError};

/// Changes GDB's breakpoints. The replayer has them all. One that is set in the past is planted before the next run.
pub struct BreakpointEditor<'a> {
    inferior: &'a mut Inferior,
    replayer: &'a mut Replayer,
    console: &'a mut Console,
}

impl<'a> BreakpointEditor<'a> {
    pub(super) fn new(inferior: &'a mut Inferior, replayer: &'a mut Replayer, console: &'a mut Console) -> Self {
        Self { inferior, replayer, console }
    }

    /// Adds a breakpoint or replaces its condition, and plants it if every thread is at the end of its history.
    pub fn insert(&mut self, breakpoint: Breakpoint, condition: Option<Rc<dyn Condition>>) -> Result<()> {
        if let Some(live) = self.inferior.live_mut()
            && self.replayer.places().is_at_end()
        {
            match (live.insert_breakpoint(breakpoint).map_err(refused), breakpoint) {
                (Ok(()), _) => {}
                // GDB's only words for a refusal are that it cannot access the memory. Where that is untrue, the
                // breakpoint is refused when the process is to run, which is a time when we can print the reason.
                (Err(Error::Failed(_)), Breakpoint::Software { address, .. })
                    if live.process_mut().read_memory(Address(address), &mut [0]) == 1 => {}
                (Err(error), _) => return Err(error),
            }
        }
        self.replayer.breakpoints_mut().insert(breakpoint, condition);
        Ok(())
    }

    /// Removes a breakpoint, from the process too.
    pub fn remove(&mut self, breakpoint: Breakpoint) -> Result<()> {
        self.replayer.breakpoints_mut().remove(breakpoint);
        self.inferior.live_mut().map_or(Ok(()), |live| live.remove_breakpoint(breakpoint).map_err(refused))
    }

    /// Names the signals at which a move through the past does not stop.
    pub fn pass_signals(&mut self, signals: &[Signal]) {
        self.replayer.breakpoints_mut().passed_signals = Some(signals.into());
    }

    /// Names the system calls at which to stop, in the past and live.
    pub fn catch_calls(&mut self, calls: CaughtCalls) -> Result<()> {
        if self.inferior.architecture().is_aarch32() && calls != CaughtCalls::None {
            return Err(failure("System calls cannot be caught in 32-bit code."));
        }
        if let Some(live) = self.inferior.live_mut() {
            live.process_mut().catch_calls(&calls).map_err(refused)?;
        }
        self.replayer.breakpoints_mut().caught_calls = calls;
        Ok(())
    }

    /// Removes the breakpoints at the addresses that `is_gone` accepts.
    pub fn remove_sites(&mut self, is_gone: impl Fn(Address) -> bool) {
        self.replayer.breakpoints_mut().remove_sites(is_gone);
        if self.replayer.places().is_at_end() {
            self.plant();
        }
    }

    /// Removes the conditions at the addresses that `is_wanted` accepts, and returns the addresses that had any.
    pub fn remove_conditions(&mut self, is_wanted: impl Fn(Address) -> bool) -> Vec<Address> {
        self.replayer.breakpoints_mut().remove_conditions(is_wanted)
    }

    /// Makes the process's breakpoints those that GDB wants now. Returns false if one is refused, and says why.
    pub fn plant(&mut self) -> bool {
        self.plant_if(|_| true)
    }

    /// Does the same with only those of them that `is_wanted` accepts.
    pub fn plant_if(&mut self, is_wanted: impl Fn(&Breakpoint) -> bool) -> bool {
        let Some(live) = self.inferior.live_mut() else { return true };
        let wanted: HashSet<_> = self.replayer.breakpoints().all().iter().copied().filter(is_wanted).collect();
        let mut is_complete = true;
        for error in live.plant(&wanted) {
            match error {
                PlantError::Remove(error) => {
                    self.console.say(format_args!("Warning: cannot remove a breakpoint: {error}."));
                }
                PlantError::Insert(error) => {
                    self.console.say(format_args!("Cannot insert a breakpoint: {error}."));
                    is_complete = false;
                }
            }
        }
        is_complete
    }
}

//! The recording options that only real hardware can meet.

use super::error::EmulatorError;
use crate::{Mode, Result, Scope, TraceOptions};

pub fn check(options: &TraceOptions) -> Result<()> {
    let one_cpu = "has one CPU, on which threads take turns";
    let refusals = [
        (options.scope == Scope::Cpu, "scope=cpu", "runs one process and sees no other"),
        (options.cpus.is_some(), "cpus=", one_cpu),
        (options.mode == Some(Mode::Parallel), "mode=parallel", one_cpu),
        (options.kernel, "kernel=on", "runs no Arm kernel"),
        (options.cycles, "cycles=on", "does not model time"),
        (!options.filter.is_empty(), "filter=", "has no address comparators"),
    ];
    match refusals.into_iter().find(|&(is_asked, ..)| is_asked) {
        Some((_, option, reason)) => Err(EmulatorError::NeedsBoard { option, reason }.into()),
        None => Ok(()),
    }
}

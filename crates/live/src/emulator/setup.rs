//! What the model makes of the user's recording options.

use etmdb_core::Architecture;

use super::error::EmulatorError;
use super::model::{DRAINED, ModelOptions};
use crate::Result;
use crate::trace_options::{Mode, Scope, TraceOptions, TraceSetup};

/// The default sink, whose buffer is in memory and can have any size.
const ETR: &str = "tmc_etr0";
/// A sink with a small RAM of its own.
const ETF: &str = "tmc_etf0";
const ETF_SIZE: u64 = 64 << 10;
const PAGE: u64 = 4096;
pub const SINKS: [&str; 2] = [ETR, ETF];

/// Returns the options for the model, and the setup to tell the user of. `return_stack` turns that feature on, whatever
/// the options say.
pub fn plan(
    options: &TraceOptions,
    return_stack: bool,
    architecture: Architecture,
) -> Result<(ModelOptions, TraceSetup)> {
    refuse_hardware_options(options)?;
    let sink = options.sink.as_deref().unwrap_or(ETR);
    let has_chosen_size = options.buffer_size.is_some();
    let wanted = options.buffer_size.unwrap_or(TraceOptions::DEFAULT_BUFFER_SIZE);
    let wanted = wanted.clamp(PAGE, isize::MAX as u64 / 2).next_multiple_of(PAGE);
    let buffer_size = match sink {
        ETR => wanted,
        ETF => wanted.min(ETF_SIZE),
        _ => return Err(EmulatorError::NoSuchSink { name: sink.into(), sinks: SINKS }.into()),
    };
    let has_epochs = !options.values_off && !architecture.is_aarch32();
    // Linux's period, unless that would leave a small buffer with little to decode.
    let sync_period = (buffer_size / 8).min(4096) as usize;
    let options = ModelOptions { return_stack: return_stack || options.return_stack, sync_period };
    let kib = buffer_size / 1024;
    let wrap_advice = if sink == ETF && wanted >= ETF_SIZE {
        format!("{ETF} holds only {kib}kB. To keep more, use an ETR: record btrace etm sink={ETR}.")
    } else {
        format!("To keep more, raise buffer-size (now {kib}kB): record btrace etm buffer-size=N.")
    };
    let mut notes = Vec::new();
    if has_epochs && sink == ETR && has_chosen_size {
        notes.push("The buffer is drained as it fills, so only history-size bounds the history.".into());
    }
    let setup = TraceSetup {
        wrap_advice,
        source: "a model of an ETMv4, under QEMU".into(),
        sink: sink.into(),
        buffer_size,
        mode: None,
        notes,
        threads: None,
        has_epochs,
        cost: None,
        board_memory: None,
    };
    Ok((options, setup))
}

/// Returns how many bytes the model's sink holds before it wraps.
pub fn capacity(setup: &TraceSetup) -> usize {
    if setup.has_epochs && setup.sink == ETR { DRAINED } else { setup.buffer_size as usize }
}

/// Refuses the options that only real hardware can meet.
fn refuse_hardware_options(options: &TraceOptions) -> Result<()> {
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

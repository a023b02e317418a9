//! Chooses what runs the program.

use anyhow::{Context, ensure};

use super::arguments::Run;
use super::tell;
use crate::live::{Board, Emulator, Process};

pub fn launch(run: &Run) -> anyhow::Result<Box<dyn Process>> {
    let (program, args) = run.command.split_first().context("no program to run")?;
    if cfg!(target_arch = "aarch64") && !run.emulate {
        return Ok(Box::new(Board::launch(program, args, run.server.stdio)?));
    }
    let emulator = Emulator::launch(program, args, run.sysroot.as_deref(), run.server.stdio)?;
    let why = if run.emulate { "" } else { "This is not an Arm machine. " };
    tell(format_args!("{why}Running under QEMU, with a model of ETM."));
    Ok(Box::new(emulator))
}

pub fn attach(pid: u32) -> anyhow::Result<Box<dyn Process>> {
    ensure!(cfg!(target_arch = "aarch64"), "cannot attach to process {pid}: attaching needs an arm64 Linux machine");
    Ok(Box::new(Board::attach(pid)?))
}

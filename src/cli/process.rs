//! Chooses what runs the program.

use anyhow::bail;

use super::arguments::Run;
use crate::live::Process;

pub fn launch(run: &Run) -> anyhow::Result<Box<dyn Process>> {
    let _ = (&run.command, &run.sysroot, run.emulate);
    bail!("this build cannot run programs")
}

pub fn attach(pid: u32) -> anyhow::Result<Box<dyn Process>> {
    bail!("cannot attach to process {pid}: attaching needs an arm64 Linux machine")
}

//! Chooses what runs the program.

use std::ffi::OsString;

use etmdb_live::{Board, Control, Emulator, Process};

use super::arguments::Machine;
use super::messages::tell;
use crate::inferior::LaunchError;

/// Starts a program on this machine if it can be traced here, and otherwise in the emulator.
pub fn launch(
    command: &[OsString],
    machine: &Machine,
    stdio_is_protocol: bool,
) -> Result<Box<dyn Process>, LaunchError> {
    let (program, args) = command.split_first().ok_or(LaunchError::NoProgram)?;
    if Board::IS_POSSIBLE && !machine.emulate {
        return Ok(Box::new(Board::launch(program, args, stdio_is_protocol)?));
    }
    let emulator = Emulator::launch(program, args, machine.sysroot.as_deref(), stdio_is_protocol)?;
    let why = if machine.emulate { "" } else { "This is not an Arm machine. " };
    tell(format_args!("{why}Running under QEMU, with a model of ETM."));
    Ok(Box::new(emulator))
}

/// Attaches to a process of this machine.
pub fn attach(pid: u32) -> Result<Box<dyn Process>, LaunchError> {
    if !Board::IS_POSSIBLE {
        return Err(LaunchError::CannotAttachHere(pid));
    }
    let mut board = Board::attach(pid)?;
    for warning in board.take_warnings() {
        tell(format_args!("Warning: {warning}"));
    }
    Ok(Box::new(board))
}

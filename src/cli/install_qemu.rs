//! `etmdb install-qemu`, which runs the shell functions that the project's own scripts use.

use std::process::{Command, ExitCode};

use anyhow::Context;

const SCRIPT: &str = concat!(
    "set -euo pipefail\n",
    include_str!("../../scripts/lib/system.sh"),
    include_str!("../../scripts/lib/debian.sh"),
    include_str!("../../scripts/lib/qemu.sh"),
    "need_qemu_user\n",
    "say \"the emulator can use $(command -v qemu-aarch64) and $(command -v qemu-arm)\"\n",
);

pub fn install_qemu() -> anyhow::Result<ExitCode> {
    // The last argument is the name that the script's messages start with.
    let status = Command::new("bash").args(["-c", SCRIPT, "etmdb"]).status().context("cannot run bash")?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

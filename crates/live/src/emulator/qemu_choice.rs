//! Which QEMU to run, whether etmdb can use it, and how the user gets one that it can.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::program::on_path;
use super::qemu_version::{NEWEST_TESTED, OLDEST, QemuVersion};
use super::start_error::{EmulatorStartError, QemuProblem};
use super::target::Target;

/// Returns the QEMU that the user has named, or else the one from `etmdb install-qemu`, or else the one on PATH.
pub fn choose(target: &Target) -> OsString {
    if let Some(named) = env::var_os(target.qemu_variable).filter(|name| !name.is_empty()) {
        return named;
    }
    match installed(target) {
        Some(path) if path.exists() => path.into(),
        _ => target.qemu.into_iter().find(|name| on_path(name).is_some()).unwrap_or(target.qemu[0]).into(),
    }
}

/// Returns where `scripts/lib/qemu.sh` puts a QEMU.
fn installed(target: &Target) -> Option<PathBuf> {
    let data = match env::var_os("XDG_DATA_HOME") {
        Some(directory) if !directory.is_empty() => directory.into(),
        _ => env::home_dir()?.join(".local/share"),
    };
    Some(data.join("etmdb/qemu/bin").join(target.qemu[0]))
}

/// Asks `qemu` for its version, and refuses one that is too old.
pub fn check_version(qemu: &OsStr, target: &Target) -> Result<QemuVersion, EmulatorStartError> {
    let problem = match ask(qemu, "-version").map(|banner| QemuVersion::parse(&banner)) {
        Err(cause) => QemuProblem::CannotRun(qemu.into(), cause),
        Ok(None) => QemuProblem::NotQemu(qemu.into()),
        Ok(Some(version)) if version < OLDEST => QemuProblem::TooOld(qemu.into(), version),
        Ok(Some(version)) => return Ok(version),
    };
    Err(EmulatorStartError::UnusableQemu { problem, remedy: remedy(target) })
}

/// Explains why `qemu` ended before it had opened its stub.
pub fn explain_failed_start(qemu: &OsStr, version: QemuVersion, target: &Target) -> EmulatorStartError {
    let problem = if ask(qemu, "-help").is_ok_and(|help| !help.contains("\n-plugin ")) {
        QemuProblem::NoPlugins(qemu.into(), version)
    } else if version > NEWEST_TESTED {
        QemuProblem::TooNew(qemu.into(), version)
    } else {
        return EmulatorStartError::QemuDidNotStart(qemu.into(), version);
    };
    EmulatorStartError::UnusableQemu { problem, remedy: remedy(target) }
}

/// Returns what `qemu` prints for an option that makes it exit at once.
fn ask(qemu: &OsStr, option: &str) -> std::io::Result<String> {
    let output = Command::new(qemu).arg(option).stdin(Stdio::null()).output()?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Says how to get a QEMU that works, on this system.
fn remedy(target: &Target) -> String {
    let (usual, variable) = (target.qemu[0], target.qemu_variable);
    let how = if Path::new("/etc/debian_version").exists() {
        "Run `etmdb install-qemu` to get one"
    } else {
        "Install this system's dynamically linked qemu-user, or build QEMU with \
         `./configure --enable-plugins --target-list=aarch64-linux-user,arm-linux-user`"
    };
    let is_named = env::var_os(variable).is_some_and(|name| !name.is_empty());
    let then = if is_named { format!(", and unset {variable}") } else { format!(". {variable} can name another") };
    format!("The emulator needs {usual} {OLDEST} to {NEWEST_TESTED} with plugin support.\n{how}{then}.")
}

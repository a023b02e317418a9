//! Which QEMU to run, whether etmdb can use it, and how the user gets one that it can.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, anyhow, bail};

use super::program::on_path;
use super::target::Target;

/// QEMU's major and minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(u32, u32);

const OLDEST: Version = Version(7, 2);
const NEWEST_TESTED: Version = Version(11, 1);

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

impl Version {
    /// Asks `qemu` for its version, and refuses one that is too old.
    pub fn of(qemu: &OsStr, target: &Target) -> Result<Self> {
        let name = qemu.display();
        let banner =
            ask(qemu, "-version").map_err(|error| anyhow!("cannot run {name}: {error}. {}", remedy(target)))?;
        let Some(version) = Self::parse(&banner) else {
            bail!("{name} does not answer -version as QEMU does. {}", remedy(target));
        };
        if version < OLDEST {
            bail!("{name} is QEMU {version}, which is too old. {}", remedy(target));
        }
        Ok(version)
    }

    /// Reads a line such as `qemu-aarch64 version 7.2.22 (Debian 1:7.2+dfsg-7)`.
    fn parse(banner: &str) -> Option<Self> {
        let (_, rest) = banner.split_once(" version ")?;
        let mut numbers = rest.split(|c: char| !c.is_ascii_digit());
        Some(Self(numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    }

    /// Returns the build of our plugin that this QEMU loads. Each is for one version of the plugin interface.
    pub fn plugin(self) -> &'static [u8] {
        if self < Version(9, 0) {
            include_bytes!(concat!(env!("OUT_DIR"), "/plugin-1.so"))
        } else if self < Version(11, 1) {
            include_bytes!(concat!(env!("OUT_DIR"), "/plugin-2.so"))
        } else {
            include_bytes!(concat!(env!("OUT_DIR"), "/plugin-7.so"))
        }
    }

    /// Explains why `qemu`, which has this version, ended before it had opened its stub.
    pub fn explain_failed_start(self, qemu: &OsStr, target: &Target) -> anyhow::Error {
        let name = qemu.display();
        if ask(qemu, "-help").is_ok_and(|help| !help.contains("\n-plugin ")) {
            anyhow!("{name} (QEMU {self}) cannot load plugins. No static build can. {}", remedy(target))
        } else if self > NEWEST_TESTED {
            anyhow!("{name} did not start the program, and QEMU {self} is newer than etmdb knows. {}", remedy(target))
        } else {
            anyhow!("{name} (QEMU {self}) did not start the program. Its own message, if it gave one, is above.")
        }
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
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

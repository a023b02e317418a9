//! The script that adds the record commands to GDB, and its installation.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;

pub const SCRIPT: &str = include_str!("../../gdb/etmdb.py");

/// Saves the script, and adds one line to the init file that loads it, unless the line is there already.
pub fn install(out: &mut dyn Write) -> anyhow::Result<()> {
    let home = std::env::home_dir().context("HOME is not set, so there is no GDB init file to add to")?;
    let directory = |variable, default| {
        std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute()).unwrap_or(home.join(default))
    };
    let script = directory("XDG_DATA_HOME", ".local/share").join("etmdb/etmdb.py");
    let saved = script.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&script, SCRIPT));
    saved.with_context(|| format!("cannot write {}", script.display()))?;

    // GDB reads only the first of these that exists.
    let init = Some(directory("XDG_CONFIG_HOME", ".config").join("gdb/gdbinit")).filter(|path| path.exists());
    let init = init.unwrap_or(home.join(".gdbinit"));
    let added = add_line(&init, &format!("source {}", script.display()))
        .with_context(|| format!("cannot update {}", init.display()))?;
    let verb = if added { "now loads" } else { "already loads" };
    Ok(writeln!(out, "{} {verb} {}", init.display(), script.display())?)
}

/// Appends, so that the file's content, mode and links stay as they are.
fn add_line(path: &Path, line: &str) -> io::Result<bool> {
    let old = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other?,
    };
    if String::from_utf8_lossy(&old).lines().any(|known| known.trim() == line) {
        return Ok(false);
    }
    let separator = if old.is_empty() || old.ends_with(b"\n") { "" } else { "\n" };
    fs::OpenOptions::new()
        .create(true)
        .append(true)
        .open(path)?
        .write_all(format!("{separator}{line}\n").as_bytes())?;
    Ok(true)
}

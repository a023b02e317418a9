//! The script that adds the record commands to GDB, and its installation.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::gdb::{COMMANDS, SETTINGS, describe};

/// The Python script.
pub const SCRIPT: &str = include_str!("../../gdb/etmdb.py");

/// Writes the commands in GDB's own language, which cannot wait for a connection, complete names, or unwind.
pub fn write_plain(out: &mut dyn Write) -> io::Result<()> {
    const MOST_ARGUMENTS: usize = 12;
    writeln!(out, "# The record commands of etmdb, for a GDB without Python. Load this after connecting to etmdb.")?;
    writeln!(out, "# It replaces GDB's own commands of the same names.")?;
    writeln!(out, "set $etmdb_confirm = $_gdb_setting(\"confirm\")\nset confirm off")?;
    let commands = COMMANDS.iter().map(|command| (command.name.to_owned(), describe(command), command.moves));
    let settings = SETTINGS.iter().flat_map(|setting| {
        ["set", "show"].map(|verb| (format!("{verb} {}", setting.name), setting.help.into(), false))
    });
    writeln!(out, "define-prefix set record btrace etm\ndefine-prefix show record btrace etm")?;
    for (name, help, moves) in commands.chain(settings) {
        // GDB's language cannot replace a built-in prefix.
        let is_prefix = COMMANDS.iter().any(|other| other.name.starts_with(&format!("{name} ")));
        if is_prefix {
            continue;
        }
        writeln!(out, "\ndefine {name}")?;
        // GDB tells the server which thread is selected only when it needs registers that it has not cached.
        if !name.starts_with("set ") && !name.starts_with("show ") {
            writeln!(out, "  if $_thread\n    maintenance flush register-cache\n    set $etmdb_pc = $pc\n  end")?;
        }
        for count in 0..=MOST_ARGUMENTS {
            let arguments: String = (0..count).map(|index| format!(" $arg{index}")).collect();
            let test = if count == MOST_ARGUMENTS { ">=" } else { "==" };
            writeln!(out, "  if $argc {test} {count}\n    monitor quietly {name}{arguments}\n  end")?;
        }
        if moves {
            // With other threads free, GDB would first step the one that is on a breakpoint.
            let has_others = "!$_isvoid($_inferior_thread_count) && $_inferior_thread_count > 1";
            let alone = "with scheduler-locking on -- stepi\n    maintenance flush register-cache";
            writeln!(out, "  monitor quietly hold\n  if {has_others}\n    {alone}\n  else\n    stepi\n  end")?;
        }
        writeln!(out, "end\ndocument {name}\n{help}\nend")?;
    }
    // GDB keeps its own subcommands of a command that is replaced.
    for place in ["begin", "end"] {
        writeln!(out, "\ndefine record goto {place}\n  goto-bookmark {place}\nend")?;
    }
    writeln!(out, "\nif $etmdb_confirm\n  set confirm on\nend")
}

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

/// Adds a line unless the file has it, and returns whether it did. It appends, so that the file's content, mode and
/// links stay as they are.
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

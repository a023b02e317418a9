//! Real GDB in batch mode. `ETMDB_GDB` names another one than `gdb-multiarch`.

use std::process::Command;

/// Loads the record commands. It may come before or after the connection.
pub const LOAD_SCRIPT: &str = concat!("source ", env!("CARGO_MANIFEST_DIR"), "/gdb/etmdb.py");

/// Steps back to the start of history, printing `pc=0x...` at each instruction. Read it with [`visited_pcs`].
pub const WALK_BACK: &str = concat!("source ", env!("CARGO_MANIFEST_DIR"), "/tests/support/walk_back.py");

pub fn program() -> String {
    std::env::var("ETMDB_GDB").unwrap_or("gdb-multiarch".into())
}

/// Runs commands, going on after any that fails, and returns all that GDB printed, errors included, in order.
pub fn run(commands: &[&str]) -> String {
    let mut gdb = Command::new("sh");
    gdb.args(["-c", r#"exec "$@" 2>&1"#, "sh", &program(), "-nx", "-batch"]).env("DEBUGINFOD_URLS", "");
    for command in commands {
        gdb.args(["-ex", command]);
    }
    // Tests expect GDB 13's words for an end of history, which later versions have changed.
    super::run(&mut gdb)
        .stdout
        .replace("Reached end of recorded history; stopping.", "No more reverse-execution history.")
}

/// [`run`], after connecting to a server on loopback with no file argument.
pub fn session(port: u16, commands: &[&str]) -> String {
    run(&[&["set remotetimeout 60", &format!("target remote 127.0.0.1:{port}")], commands].concat())
}

/// The pcs that [`WALK_BACK`] printed, oldest first.
pub fn visited_pcs(transcript: &str) -> Vec<u64> {
    let pcs = transcript.lines().rev().filter_map(|line| line.strip_prefix("pc=0x"));
    pcs.map(|digits| u64::from_str_radix(digits, 16).unwrap()).collect()
}

//! Records a workload on the virtual board with `etmdb record`, and holds snapshots of that back as dumps.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use etmdb_capture::{Entry, Journal};

use super::run::Dump;
use super::workloads::Workload;

const BOARD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/board");
const GUEST_SCRIPT: &str = include_str!("on-board.sh");

/// How a workload is recorded.
pub struct Setting {
    /// The options of `scripts/board`.
    pub board: String,
    /// The options of `etmdb record`.
    pub record: String,
    /// Whether etmdb attaches to the program in mid-run.
    pub attaches: bool,
}

/// Runs a workload with `directory` as its root, and returns the path of its recording.
pub fn record(workload: Workload, sysroot: &Path, directory: &Path, setting: &Setting) -> PathBuf {
    let copied = Command::new("cp").args(["-a", "--link"]).arg(sysroot.join(".")).arg(directory).status();
    assert!(copied.unwrap().success());
    fs::write(directory.join("on-board.sh"), GUEST_SCRIPT).unwrap();

    let mut board = Command::new("timeout");
    board.args(["900", BOARD, "--append", "kpti=off"]).args(setting.board.split_whitespace());
    if workload.client.is_some() {
        board.args(["--port", &workload.port.to_string()]);
    }
    board.arg("--share").arg(directory).args(["--", "sh", "on-board.sh"]);
    board.args([if setting.attaches { "attach" } else { "start" }, &setting.record, &workload.port.to_string()]);
    board.arg(Path::new("/").join(workload.program(sysroot).strip_prefix(sysroot).unwrap())).args(&workload.arguments);
    let mut board = board.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();

    if let Some(client) = workload.client {
        while !directory.join("listening").exists() && board.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_millis(50));
        }
        let outcome = thread::spawn(client).join();
        fs::write(directory.join("served"), "").unwrap();
        outcome.expect("the client failed");
    }
    let output = board.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(workload.status.into()), "{output:?}");
    directory.join("run.etmdb")
}

/// Takes every second snapshot out of a journal, except the last, and returns those.
pub fn hold_back(journal: &mut Journal, setting: &Setting) -> Vec<Dump> {
    // The default core has no PSTATE.SSBS, but Linux sets that in the saved state of a thread that it has switched to.
    let false_cpsr_bits = if setting.board.contains("--cpu ") { 0 } else { 1 << 12 };
    let total = journal.entries.iter().filter(|entry| entry.starts_epoch()).count();
    let (mut dumps, mut count) = (Vec::new(), 0);
    journal.entries.retain(|entry| match entry {
        Entry::Snapshot { at, state, .. } if entry.starts_epoch() => {
            count += 1;
            let is_held = count % 2 == 0 && count < total;
            dumps.extend(is_held.then(|| Dump { at: at.clone(), state: state.clone(), false_cpsr_bits }));
            !is_held
        }
        _ => true,
    });
    dumps
}

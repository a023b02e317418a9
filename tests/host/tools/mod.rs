//! Users who type no GDB command: scripts, editors, other debuggers, reports and pictures.

mod lldb;
mod manual;
mod mi;
mod python;
mod reports;
mod timelines;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::cross::Program;
use crate::harness::{Server, etmdb, samples};
use crate::support;

/// Returns the input options for a file of the samples, with its core if that is named too.
fn sample(name: &str, core: Option<&str>) -> Vec<OsString> {
    let samples = samples();
    let mut arguments = vec![samples.join(name).into(), "--sysroot".into(), samples.clone().into()];
    arguments.extend(core.into_iter().flat_map(|core| ["--core".into(), samples.join(core).into()]));
    arguments
}

/// Returns the input options for the `ledger` sample, which dies calling a pointer that `rename_account` overwrote long
/// before.
pub fn ledger() -> Vec<OsString> {
    sample("ledger.perf.data", Some("ledger.core"))
}

pub fn replay(arguments: &[OsString]) -> Server {
    Server::start("replay", |command| command.args(arguments))
}

fn in_project(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Runs a program under the emulator to its end, and returns the recording.
pub fn record(program: &Program, options: &[&str], arguments: &[&str]) -> PathBuf {
    let file = program.directory.path().join(format!("{}.etmdb", arguments.concat()));
    let mut command = etmdb();
    command.args(["record", "--emulate", "-o"]).arg(&file).args(options).arg("--").arg(&program.path).args(arguments);
    let output = support::run(program.environment(&mut command).current_dir(program.directory.path()));
    assert!(file.exists(), "{}", output.stderr);
    file
}

/// A name that would break out of any format that did not escape it.
const AWKWARD: &str = "</title><script>&\"\x1b[2J\u{9b}\u{202e}";

/// Fails if a terminal would obey any of the text.
#[track_caller]
fn assert_inert(text: &str) {
    assert!(!text.contains(['\x1b', '\u{9b}', '\u{202e}']), "{text:?}");
}

/// Records a crash in a function that is named [`AWKWARD`], as is its directory and a comment on its line.
fn awkward_crash() -> (Program, PathBuf) {
    let sources = TempDir::new().unwrap();
    let source = sources.path().join(AWKWARD).join("awkward.c");
    std::fs::create_dir_all(source.parent().unwrap()).unwrap();
    let text = format!("void f(int *p) {{ *p = 1; /* {AWKWARD} */ }}\nint main(void) {{ f(0); }}\n");
    std::fs::write(&source, &text).unwrap();
    let program = Program::build(source.to_str().unwrap(), &["-static"]);
    std::fs::write(program.directory.path().join("awkward.c"), text).unwrap();
    support::succeed(
        Command::new("aarch64-linux-gnu-objcopy").arg(format!("--redefine-sym=f={AWKWARD}")).arg(&program.path),
    );
    let recording = record(&program, &[], &["crash"]);
    (program, recording)
}

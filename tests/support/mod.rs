//! What the tests on this machine and in the VM share: commands with time-outs, and real GDB.

pub mod gdb;
pub mod leaks;
pub mod remote;

use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// The limit on a command's time. It is generous, because it only has to turn a hang into a failure.
pub const TIME_LIMIT: Duration = Duration::from_secs(300);

pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end, with no input.
pub fn run(command: &mut Command) -> Output {
    let (mut stdout, mut stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
    command.stdin(Stdio::null()).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let status = wait(&mut child);
    let (stdout, stderr) = (contents(&mut stdout), contents(&mut stderr));
    Output { status: status.unwrap_or_else(|| panic!("{command:?} timed out:\n{stdout}\n{stderr}")), stdout, stderr }
}

/// Runs a command that must succeed, and returns its standard output.
pub fn succeed(command: &mut Command) -> String {
    let output = run(command);
    assert!(output.status.success(), "{command:?} failed:\n{}\n{}", output.stdout, output.stderr);
    output.stdout
}

/// Waits for a child. If it outlasts [`TIME_LIMIT`], kills it and returns `None`.
pub fn wait(child: &mut Child) -> Option<ExitStatus> {
    let start = Instant::now();
    while start.elapsed() < TIME_LIMIT {
        if let Some(status) = child.try_wait().unwrap() {
            return Some(status);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    None
}

fn contents(file: &mut std::fs::File) -> String {
    let mut bytes = Vec::new();
    file.rewind().unwrap();
    file.read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Returns a path as one word for a shell, or for a GDB command that splits its arguments.
pub fn quoted(path: impl AsRef<Path>) -> String {
    format!("'{}'", path.as_ref().display().to_string().replace('\'', r"'\''"))
}

/// Asserts that each piece of text appears, after the one before it.
#[track_caller]
pub fn assert_in_order(text: &str, pieces: &[&str]) {
    let mut rest = text;
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else {
            panic!("{piece:?} is missing or out of order in:\n{text}")
        };
        rest = after;
    }
}

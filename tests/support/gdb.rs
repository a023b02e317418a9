//! Real GDB, driven one command at a time. `ETMDB_GDB` names another one than `gdb-multiarch`.
//!
//! Each command is checked against its own answer, and an error in GDB fails the test unless the test expects it. A
//! test that fails shows the whole dialogue.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Instant;

use tempfile::NamedTempFile;

use super::{TIME_LIMIT, assert_in_order};

/// The marker that GDB prints after a command that has succeeded.
const SUCCEEDED: &str = "<<succeeded>>";
/// The marker that GDB prints after every command.
const ANSWERED: &str = "<<answered>>";
/// What GDB prints when it or a script has gone wrong, even if the command goes on to succeed.
const FAULTS: [&str; 3] = ["internal-error:", "internal-warning:", "Python Exception"];

pub fn program() -> String {
    std::env::var("ETMDB_GDB").unwrap_or("gdb-multiarch".into())
}

/// All that one command printed, on both streams and in order.
pub struct Answer {
    pub text: String,
    pub is_error: bool,
}

/// A running GDB. It quits when dropped, which ends its connection as a user's `quit` does.
pub struct Gdb {
    child: Child,
    lines: Receiver<String>,
    /// The file that holds the current command. GDB abandons a sourced file at an error, which is how an error is
    /// detected.
    command_file: NamedTempFile,
}

impl Gdb {
    /// Starts a GDB that has no file and no connection.
    pub fn start() -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = Command::new(program());
        command.args(["-nx", "-q"]).env("DEBUGINFOD_URLS", "");
        for setting in ["prompt", "confirm off", "height 0", "width 0", "remotetimeout 60"] {
            command.args(["-iex", &format!("set {setting}")]);
        }
        command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {}: {error}", program()));

        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                if sender.send(String::from_utf8_lossy(&line).into_owned()).is_err() {
                    break;
                }
            }
        });
        Self { child, lines, command_file: NamedTempFile::new().unwrap() }
    }

    /// Starts a GDB with no file argument, and connects it to a server on loopback.
    #[track_caller]
    pub fn connect(port: u16) -> Self {
        let mut gdb = Self::start();
        gdb.run(&target_remote(port));
        gdb
    }

    /// Runs a command that must succeed, and returns its answer.
    #[track_caller]
    pub fn run(&mut self, command: &str) -> String {
        let answer = self.attempt(command);
        assert!(!answer.is_error, "`{command}` failed:\n{}", answer.text);
        answer.text
    }

    /// Runs commands that must succeed and whose answers do not matter.
    #[track_caller]
    pub fn run_all(&mut self, commands: &[&str]) {
        for command in commands {
            self.run(command);
        }
    }

    /// Runs a command that must succeed, and whose answer must have these pieces in this order. Returns the answer.
    #[track_caller]
    pub fn expect(&mut self, command: &str, pieces: &[&str]) -> String {
        let answer = self.run(command);
        assert_in_order(&answer, pieces);
        answer
    }

    /// Runs a command that must fail, and whose answer must have these pieces in this order. Returns the answer.
    #[track_caller]
    pub fn expect_error(&mut self, command: &str, pieces: &[&str]) -> String {
        let answer = self.attempt(command);
        assert!(answer.is_error, "`{command}` should have failed:\n{}", answer.text);
        assert_in_order(&answer.text, pieces);
        answer.text
    }

    /// Runs a command that may fail, for a test that checks both outcomes. It may have several lines.
    #[track_caller]
    pub fn attempt(&mut self, command: &str) -> Answer {
        println!("(gdb) {command}");
        let path = self.command_file.path().display().to_string();
        let script = format!("{command}\necho {SUCCEEDED}\n");
        // The file is overwritten in place, because ext4 goes to the disk for one that is emptied and written again.
        self.command_file.as_file().write_all_at(script.as_bytes(), 0).unwrap();
        self.command_file.as_file().set_len(script.len() as u64).unwrap();
        let input = self.child.stdin.as_mut().expect("GDB has quit");
        writeln!(input, "source {path}\necho {ANSWERED}\\n").expect("GDB has died");

        let (text, is_complete) = self.read_answer();
        assert!(is_complete, "GDB ended during `{command}`:\n{text}");
        let is_error = !text.contains(SUCCEEDED);
        let has_fault = FAULTS.iter().any(|fault| text.contains(fault));
        let text = text
            .replace(SUCCEEDED, "")
            .replace(&format!("{path}:1: Error in sourced command file:\n"), "")
            // Tests expect GDB 13's words for an end of history, which later versions have changed.
            .replace("Reached end of recorded history; stopping.", "No more reverse-execution history.");
        print!("{text}");
        Answer { text, is_error: is_error || has_fault }
    }

    /// Loads the record commands. That may come before or after the connection.
    #[track_caller]
    pub fn load_script(&mut self) -> String {
        self.source("gdb/etmdb.py")
    }

    /// Runs a script, given by its path in the project.
    #[track_caller]
    pub fn source(&mut self, script: &str) -> String {
        self.run(&format!("source {}/{script}", env!("CARGO_MANIFEST_DIR")))
    }

    /// Steps back to the start of history, and returns the pc of each instruction, oldest first.
    #[track_caller]
    pub fn walk_back(&mut self) -> Vec<u64> {
        let answer = self.source("tests/support/walk_back.py");
        let pcs = answer.lines().rev().filter_map(|line| line.strip_prefix("pc=0x"));
        pcs.map(|digits| u64::from_str_radix(digits, 16).unwrap()).collect()
    }

    /// Quits, and returns what GDB printed as it did.
    #[track_caller]
    pub fn quit(&mut self) -> String {
        let Some(mut input) = self.child.stdin.take() else { return String::new() };
        writeln!(input, "quit").expect("GDB has died");
        let status = super::wait(&mut self.child).expect("GDB did not quit");
        let (text, _) = self.read_answer();
        print!("(gdb) quit\n{text}");
        assert!(status.success(), "GDB ended with {status}");
        text
    }

    /// Reads to the end of an answer or of GDB's output, and says whether it was the end of an answer.
    #[track_caller]
    fn read_answer(&mut self) -> (String, bool) {
        let (mut text, deadline) = (String::new(), Instant::now() + TIME_LIMIT);
        loop {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => match line.strip_suffix(ANSWERED) {
                    Some(last) => return (text + last, true),
                    None => text += &(line + "\n"),
                },
                Err(RecvTimeoutError::Disconnected) => return (text, false),
                Err(RecvTimeoutError::Timeout) => panic!("GDB timed out:\n{text}"),
            }
            assert!(Instant::now() < deadline, "GDB timed out:\n{text}");
        }
    }
}

impl Drop for Gdb {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.child.kill();
            let _ = self.child.wait();
        } else {
            self.quit();
        }
    }
}

/// Returns the command that connects to a server on loopback.
pub fn target_remote(port: u16) -> String {
    format!("target remote 127.0.0.1:{port}")
}

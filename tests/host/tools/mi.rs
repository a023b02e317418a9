//! GDB/MI, with the commands that VS Code's Native Debug extension sends for examples/vscode/launch.json.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};

use tempfile::TempDir;

use super::{in_project, ledger, replay};
use crate::cross::Program;
use crate::harness::{Server, samples};
use crate::support::{TIME_LIMIT, assert_in_order, gdb};

struct Editor {
    gdb: Child,
    lines: Receiver<String>,
    transcript: String,
    place: String,
}

impl Editor {
    fn connect(server: &Server) -> Self {
        let launch = std::fs::read_to_string(in_project("examples/vscode/launch.json")).unwrap();
        let settings = &serde_json::from_str::<serde_json::Value>(&launch).unwrap()["configurations"][0];
        let target = settings["target"].as_str().unwrap().replace("1234", &server.port.to_string());

        let mut command = Command::new(gdb::program());
        command.args(["-nx", "-q", "--interpreter=mi2"]).env("DEBUGINFOD_URLS", "");
        let mut gdb = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let output = BufReader::new(gdb.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                if sender.send(line).is_err() {
                    break;
                }
            }
        });
        let mut editor = Self { gdb, lines, transcript: String::new(), place: String::new() };
        for command in ["-gdb-set target-async on", "-gdb-set remotetimeout 60", "-list-features"] {
            editor.ask(command);
        }
        assert_eq!(editor.send(&format!("-target-select remote {target}")), "^connected");
        editor
    }

    fn read_until(&mut self, start: &str) -> String {
        loop {
            let line =
                self.lines.recv_timeout(TIME_LIMIT).unwrap_or_else(|error| panic!("{error}:\n{}", self.transcript));
            self.transcript += &format!("{line}\n");
            if line.starts_with(start) {
                return line;
            }
        }
    }

    /// Sends a command, and returns its result record.
    fn send(&mut self, command: &str) -> String {
        self.transcript += &format!("{command}\n");
        writeln!(self.gdb.stdin.as_ref().unwrap(), "{command}").unwrap();
        self.read_until("^")
    }

    fn ask(&mut self, command: &str) -> String {
        let result = self.send(command);
        assert!(result.starts_with("^done"), "{}", self.transcript);
        result
    }

    /// Resumes, and asks all that an editor does at a stop. Returns the reason, then `FUNCTION:LINE` for each frame.
    fn resume(&mut self, command: &str) -> String {
        let start = self.transcript.len();
        assert_eq!(self.send(command), "^running", "{}", self.transcript);
        let stop = self.read_until("*stopped");
        // GDB 13 gives this one reason only in words.
        let is_at_edge = self.transcript[start..].contains("No more reverse-execution history");
        let reason = fields(&stop, "reason").first().copied().or(is_at_edge.then_some("no-history")).map(String::from);
        let threads = self.ask("-thread-info");
        assert_eq!(fields(&threads, "state"), ["stopped"], "{}", self.transcript);
        let depth: usize = fields(&self.ask("-stack-info-depth --thread 1"), "depth")[0].parse().unwrap();
        let stack = self.ask(&format!("-stack-list-frames --thread 1 0 {}", depth - 1));
        self.variables();
        self.ask("-data-list-register-values --skip-unavailable N");
        let frames = stack
            .split("frame={")
            .skip(1)
            .map(|frame| [fields(frame, "func"), fields(frame, "line")].concat().join(":"));
        self.place = reason.into_iter().chain(frames).collect::<Vec<_>>().join(" ");
        self.place.clone()
    }

    #[track_caller]
    fn go(&mut self, command: &str, expected: &str) {
        assert_eq!(self.resume(command), expected, "{}", self.transcript);
    }

    /// Repeats a command until GDB leaves the present line. Going backwards, GDB stops at the start of the present line
    /// first, and GDB 13 at each of its statements.
    #[track_caller]
    fn leave_line(&mut self, command: &str, expected: &str) {
        let here = self.place.clone();
        let elsewhere = (0..4).map(|_| self.resume(command)).find(|place| *place != here);
        assert_eq!(elsewhere.as_deref(), Some(expected), "{}", self.transcript);
    }

    fn variables(&mut self) -> String {
        self.ask("-stack-list-variables --thread 1 --frame 0 --simple-values")
    }
}

impl Drop for Editor {
    fn drop(&mut self) {
        let _ = self.gdb.kill();
        let _ = self.gdb.wait();
    }
}

/// Returns the value of each `name="..."`.
fn fields<'a>(record: &'a str, name: &str) -> Vec<&'a str> {
    let parts: Vec<_> = record.split('"').collect();
    let is_name = |before: &str| before.rsplit([',', '{']).next() == Some(&format!("{name}="));
    parts.windows(2).filter(|pair| is_name(pair[0])).map(|pair| pair[1]).collect()
}

/// Returns the MI command that the editor sends for a line typed in its Debug Console.
fn typed(command: &str) -> String {
    format!("-interpreter-exec --thread 1 --frame 0 console \"{}\"", command.replace('\\', r"\\").replace('"', "\\\""))
}

#[test]
fn an_editor_runs_to_a_crash_and_steps_back_to_its_cause() {
    // An editor names the source by its whole path, and GDB cannot parse every path that a checkout may have.
    let workspace = TempDir::new().unwrap();
    let source = workspace.path().join("ledger.c");
    std::fs::copy(samples().join("ledger.c"), &source).unwrap();
    let program = Program::build(source.to_str().unwrap(), &["-O0", "-static"]);
    let server = program.serve();
    let mut editor = Editor::connect(&server);
    editor.ask(&format!("-break-insert -f \"{}:22\"", source.display()));
    editor.go("-exec-continue", "breakpoint-hit interest:22 interest:24 interest:24 interest:24 settle:33 main:47");
    assert_in_order(&editor.variables(), &[r#"name="years",arg="1",type="int",value="0""#]);
    editor.ask("-break-delete 1");
    editor.go("-exec-continue", "signal-received ?? settle:34 main:47");

    // GDB does not step by lines where it knows no function, so the first step back is of one instruction.
    assert_in_order(&editor.send("-exec-step --reverse"), &["^error", "Cannot find bounds of current function"]);
    editor.go(&typed("reverse-stepi"), "end-stepping-range settle:34 main:47");
    editor.leave_line("-exec-next --reverse", "end-stepping-range settle:33 main:47");
    editor.ask(&format!("-break-insert -t \"{}:25\"", source.display()));
    editor.go("-exec-continue --reverse", "breakpoint-hit interest:25 settle:33 main:47");
    editor.ask(&format!("-break-insert -f \"{}:16\"", source.display()));
    editor.go("-exec-continue --reverse", "breakpoint-hit rename_account:16 main:44");
    assert_in_order(&editor.variables(), &[r#"name="account""#, r#"name="name""#]);
    editor.go("-exec-next", "end-stepping-range rename_account:17 main:44");
    editor.ask("-break-delete 3");
    editor.go("-exec-finish --reverse", "end-stepping-range main:44");
    editor.leave_line("-exec-next --reverse", "end-stepping-range main:43");
    editor.go("-exec-step", "end-stepping-range rename_account:16 main:43");
    editor.go("-exec-finish", "function-finished main:44");
    editor.go("-exec-step --reverse", "end-stepping-range rename_account:18 main:43");
    editor.go("-exec-continue --reverse", "no-history _start");
    editor.go("-exec-continue", "no-history ?? settle:34 main:47");
}

#[test]
fn an_editor_follows_a_jump_in_a_replay_and_stays_connected_at_its_end() {
    let server = replay(&ledger());
    let mut editor = Editor::connect(&server);
    editor.ask(&typed(&format!("source {}", in_project("gdb/etmdb.py"))));
    editor.go("-exec-continue", "signal-received ?? settle:34 main:47");
    editor.go(&typed("record goto 15634"), "end-stepping-range settle:34 main:47");
    editor.go(&typed("record goto begin"), "end-stepping-range _start");
    editor.go("-exec-continue", "no-history ?? settle:34 main:47");
    editor.go("-exec-continue", "signal-received ?? settle:34 main:47");
    editor.ask("-stack-select-frame 1");
    assert_in_order(&editor.ask("-data-evaluate-expression account->name"), &["summer h"]);
}

//! `scripts/board`, as a person or a script uses it.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::bench::compiler;
use crate::guest::free_port;
use crate::support::gdb::Gdb;
use crate::support::{self, TIME_LIMIT, assert_in_order, quoted};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/board");
/// The binary for the guest. The tests name it, so that the script does not start cargo.
pub const ETMDB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/aarch64-unknown-linux-gnu/release/etmdb");

/// A process that is killed if a test fails while it runs.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // These calls fail only if the process is already gone.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn board(share: &Path) -> Command {
    let mut command = Command::new(SCRIPT);
    command.args(["--etmdb", ETMDB, "--share"]).arg(share);
    command
}

fn awkward_directory() -> TempDir {
    TempDir::with_prefix("a board's, share ").unwrap()
}

#[track_caller]
fn wait_for_text(file: &Path, text: &str) {
    let (start, read) = (Instant::now(), || String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned());
    while !read().contains(text) {
        assert!(start.elapsed() < TIME_LIMIT, "{text:?} did not appear in:\n{}", read());
        thread::sleep(Duration::from_millis(10));
    }
}

/// Says whether any process has this text on its command line.
fn is_any_running(text: &str) -> bool {
    let mut command_lines =
        fs::read_dir("/proc").unwrap().flatten().flat_map(|entry| fs::read(entry.path().join("cmdline")));
    command_lines.any(|line| String::from_utf8_lossy(&line).contains(text))
}

#[test]
fn a_command_gets_its_arguments_and_input_and_gives_its_output_status_and_files() {
    let share = awkward_directory();
    support::succeed(compiler("aarch64-linux-gnu-gcc").args(["exceptions.c", "-o"]).arg(share.path().join("dynamic")));
    let script = r#"pwd; id -u; nproc; printf '[%s]' "$@"; cat; echo error >/dev/stderr; sleep 1000 &
        etmdb record -o saved ./dynamic 2>/dev/null && exit 3"#;
    let arguments = ["two words", "", "it's \"$HOME\" *", "--cpus", "a\nb\\"];
    let mut command = board(share.path());
    command.args(["--cpus", "3", "--", "sh", "-c", script, "sh"]).args(arguments);
    let mut child =
        Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    child.0.stdin.take().unwrap().write_all(b"input\0\r\n").unwrap();
    let status = support::wait(&mut child.0).unwrap();

    let read = |stream: &mut dyn Read| std::io::read_to_string(stream).unwrap();
    let (stdout, stderr) = (read(child.0.stdout.as_mut().unwrap()), read(child.0.stderr.as_mut().unwrap()));
    let directory = share.path().canonicalize().unwrap();
    let expected = format!("{}\n0\n3\n[{}]input\0\r\n", directory.display(), arguments.join("]["));
    assert_eq!((status.code(), stdout, stderr), (Some(3), expected, "error\n".into()));
    let info = support::succeed(Command::new(env!("CARGO_BIN_EXE_etmdb")).arg("info").arg(directory.join("saved")));
    assert_in_order(&info, &["dynamic"]);
}

#[test]
fn commands_join_a_running_board_and_a_signal_leaves_nothing_behind() {
    let (share, port) = (TempDir::new().unwrap(), free_port());
    let control = share.path().join("control");
    let mut command = board(share.path());
    command.args(["--port", &port.to_string(), "--control"]).arg(&control);
    command.args(["--", "sh", "-c", "trap 'echo saved >last-words; exit' TERM; echo ready >ready; sleep 1000 & wait"]);
    let mut host = Running(command.stdin(Stdio::null()).spawn().unwrap());
    wait_for_text(&share.path().join("ready"), "ready");

    let server = format!("etmdb run --listen 0.0.0.0:{port} -- /bin/true 2>log");
    let mut joined =
        Running(board(share.path()).arg("--join").arg(&control).args(["--", "sh", "-c", &server]).spawn().unwrap());
    wait_for_text(&share.path().join("log"), "Listening on");
    let mut gdb = Gdb::connect(port);
    gdb.run("stepi 3");
    gdb.expect("monitor info record", &["Sink: tmc_etr0.", "Recorded 3 instructions"]);
    gdb.quit();
    assert!(support::wait(&mut joined.0).unwrap().success());

    let qemu = format!("mount_tag=control,path={}", control.display());
    assert!(is_any_running(&qemu));
    kill(Pid::from_raw(host.0.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(support::wait(&mut host.0).unwrap().code(), Some(128 + libc::SIGTERM));
    assert!(!is_any_running(&qemu) && !control.exists());
    assert_eq!(fs::read_to_string(share.path().join("last-words")).unwrap(), "saved\n");
}

#[test]
fn a_terminal_gets_a_shell_in_which_ctrl_c_ends_only_the_command() {
    let share = awkward_directory();
    let screen = share.path().join("screen");
    let line = format!("stty rows 31 cols 97; {} --etmdb {}; echo status $?", quoted(SCRIPT), quoted(ETMDB));
    let mut command = Command::new("script");
    command.args(["-qfc", &line, "screen"]).current_dir(&share).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut terminal = Running(command.spawn().unwrap());
    let mut keyboard = terminal.0.stdin.take().unwrap();
    for (shown, typed) in [
        (" # ", "stty size; sh -c 'echo slee''ping; exec sleep 1000'\r"),
        ("31 97\r\nsleeping", "\x03"),
        ("^C", "echo ended $?\r"),
        ("ended 130", "exit 7\r"),
        ("status 7", ""),
    ] {
        wait_for_text(&screen, shown);
        keyboard.write_all(typed.as_bytes()).unwrap();
    }
}

#[test]
fn a_board_that_cannot_be_is_refused_with_the_reason() {
    let share = TempDir::new().unwrap();
    for (options, reason) in [
        ("--kernel 6.1 --topology etf", "no sink but TRBE"),
        ("--kernel 5.10", "choose from 6.12, 6.1, newest"),
        ("--topology ring", "per-core-etf"),
        ("--cpus 9", "from 1 to 8"),
        ("--share absent", "absent is not a directory"),
        ("--cpu z80", "z80"),
    ] {
        let output = support::run(board(share.path()).args(options.split(' ')).args(["--", "true"]));
        assert!(!output.status.success());
        assert_in_order(&output.stderr, &[reason]);
    }
}

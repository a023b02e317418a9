//! `etmdb record` and `record save` under the emulator, and the files that they write.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::{compile, info, isolated, perf};
use crate::harness::{Server, Session};
use crate::support::gdb::Gdb;
use crate::support::{self, Output, quoted, succeed};

/// A directory with a program in it.
pub struct Place(TempDir);

impl Place {
    pub fn new(source: &str, flags: &[&str]) -> Self {
        let place = Self(TempDir::new().unwrap());
        compile(&Path::new(env!("CARGO_MANIFEST_DIR")).join(source), &place.path("program"), flags);
        place
    }

    pub fn mishaps() -> Self {
        Self::new("tests/programs/mishaps.c", &[])
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn recorder(&self, options: &[&str], arguments: &[&str]) -> Command {
        let mut command = isolated();
        command.current_dir(self.0.path()).args(["record", "--emulate", "-o", "out"]).args(options);
        command.args(["--", "./program"]).args(arguments);
        command
    }

    pub fn record(&self, options: &[&str], arguments: &[&str]) -> Output {
        support::run(&mut self.recorder(options, arguments))
    }

    /// Records a program that runs until the file `go` exists.
    pub fn hang(&self) -> Hanging<'_> {
        let log = || fs::OpenOptions::new().create(true).append(true).open(self.path("log")).unwrap();
        let child = self.recorder(&[], &["hang", "go"]).stdin(Stdio::null()).stdout(log()).stderr(log()).spawn();
        let hanging = Hanging { child: child.unwrap(), place: self };
        hanging.wait_for("waiting");
        hanging
    }

    /// Connects GDB to a replay of the recording.
    pub fn replay(&self) -> Session {
        Server::replay(&self.path("out")).debug()
    }

    pub fn extract(&self) -> PathBuf {
        fs::create_dir_all(self.path("x")).unwrap();
        succeed(Command::new("tar").current_dir(self.path("x")).args(["xf", "../out"]));
        self.path("x")
    }
}

pub struct Hanging<'a> {
    pub child: Child,
    place: &'a Place,
}

impl Hanging<'_> {
    pub fn wait_for(&self, text: &str) {
        let (start, log) = (Instant::now(), || fs::read_to_string(self.place.path("log")).unwrap());
        while !log().contains(text) {
            assert!(start.elapsed() < support::TIME_LIMIT, "no {text:?} in {}", log());
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub fn finish(&mut self) -> Option<i32> {
        fs::write(self.place.path("go"), "").unwrap();
        self.wait_for("done");
        support::wait(&mut self.child).unwrap().code()
    }
}

impl Drop for Hanging<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn a_crash_is_saved_before_its_handler_and_replays_with_no_options() {
    let place = Place::mishaps();
    let output = place.record(&[], &["crash"]);
    assert_eq!(output.status.code(), Some(7), "{}", output.stderr);
    assert_eq!(place.path("out").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    // Neither the untouched array nor the threads' stacks take room.
    assert!(place.path("out").metadata().unwrap().len() < 6 << 20);
    fs::remove_file(place.path("program")).unwrap();

    let mut gdb = place.replay();
    gdb.expect("bt", &["in fall_over (nowhere=0x0)", " in main ("]);
    gdb.expect("print handled", &["= 0\n"]);
    gdb.expect("print own", &["= 41\n"]);
    gdb.expect("print untouched[1 << 23]", &["= 0 '\\000'"]);
    gdb.expect("thread apply all bt -1", &["Thread 2 (", "Thread 1 (", " in main ("]);
    gdb.expect("continue", &["received signal SIGSEGV"]);
    gdb.run("break crash");
    gdb.expect("reverse-continue", &["Breakpoint 1, ", "crash ("]);
    gdb.expect("bt", &["#0 ", "crash (", "#1 ", " in main ("]);
}

/// Joins the instructions of all threads. At a context change, perf gives the ranges that it has queued to the next
/// thread. So threads are compared as one.
fn together(threads: perf::Instructions) -> perf::Instructions {
    let mut all: Vec<u64> = threads.into_values().flatten().collect();
    all.sort_unstable();
    [(0, all)].into()
}

#[test]
fn threads_that_have_exited_keep_their_names_and_perf_decodes_them() {
    let place = Place::new("tests/programs/emulator/names.c", &["-static"]);
    place.record(&[], &[]);
    let (summary, _) = info(&[&place.path("out")]);
    let names: Vec<_> = summary["threads"].as_array().unwrap().iter().map(|thread| thread["name"].as_str()).collect();
    let expected = ["program", "leaver", "stayer"].map(Some);
    assert!(names.len() == 3 && expected.iter().all(|name| names.contains(name)), "{names:?}");
    let root = place.extract();
    let perfs = perf::script(&root.join("perf.data"), &root.join("sysroot"));
    perf::assert_same(&together(perf::decoded(&[&place.path("out")], &[])), &together(perfs));
}

#[test]
fn perf_decodes_a_recordings_trace_and_gdb_opens_its_core() {
    let place = Place::mishaps();
    place.record(&[], &["crash"]);
    let root = place.extract();
    let perfs = || perf::script(&root.join("perf.data"), &root.join("sysroot"));
    let ours = || perf::decoded(&[&place.path("out")], &[]);
    perf::assert_same(&together(ours()), &together(perfs()));

    let sysroot = root.join("sysroot").display().to_string();
    let program = place.path("program").canonicalize().unwrap();
    let mut gdb = Gdb::start();
    gdb.run(&format!("cd {}", root.display()));
    gdb.run(&format!("set sysroot {sysroot}"));
    gdb.run(&format!("file {}", quoted(format!("{sysroot}{}", program.display()))));
    gdb.expect("core core", &["signal SIGSEGV"]);
    gdb.expect("bt", &["fall_over (nowhere=0x0)", " in main ("]);
    gdb.expect("print untouched[1 << 23]", &["= 0 '\\000'"]);
    gdb.expect("info threads", &["\n* 1 ", "\n  2 "]);
    gdb.expect("info sharedlibrary", &[&format!("{sysroot}/lib/libc.so.6")]);
    gdb.quit();

    // No handler returns here: QEMU's signal trampoline is in no file, so perf could not follow it.
    place.record(&[], &["exit"]);
    place.extract();
    perf::assert_same(&ours(), &perfs());
}

#[test]
fn the_exit_is_saved_unless_a_chosen_signal_comes_first() {
    let place = Place::mishaps();
    assert_eq!(place.record(&[], &["usr1"]).status.code(), Some(4));
    place.replay().expect("continue", &["The process exited with status 4", "No more reverse-execution history"]);

    assert_eq!(place.record(&["--on-signal", "usr1,11"], &["usr1"]).status.code(), Some(4));
    let mut gdb = place.replay();
    gdb.expect("continue", &["received signal SIGUSR1"]);
    gdb.expect("print handled", &["= 0\n"]);
    gdb.quit();

    place.record(&["--no-core"], &["crash"]);
    let mut gdb = place.replay();
    gdb.expect("continue", &["received signal SIGSEGV", "fall_over ("]);
    gdb.expect_error("print handled", &["Cannot access memory"]);
    assert!(!place.extract().join("core").exists());
    assert_eq!(place.record(&["--on-signal", "KILL"], &[]).status.code(), Some(2));
}

#[test]
fn sigusr2_saves_and_goes_on_and_sigterm_saves_and_lets_go() {
    let place = Place::mishaps();
    let mut hanging = place.hang();
    hanging.signal(Signal::SIGUSR2);
    hanging.wait_for("Asked to save. Saved the history and a core");
    let before = info(&[&place.path("out")]).0["instructions"].as_u64();
    place.replay().expect("bt", &["in wait_for (file=", "\"go\"", " in main ("]);

    hanging.signal(Signal::SIGTERM);
    hanging.wait_for("Letting the process go. Saved");
    assert!(info(&[&place.path("out")]).0["instructions"].as_u64() > before);
    assert_eq!(hanging.finish(), Some(0));
}

#[test]
fn record_save_keeps_exactly_the_live_history() {
    let place = Place::new("tests/programs/emulator/jit.c", &["-static"]);
    let server = Server::start("run", |etmdb| etmdb.current_dir(place.0.path()).args(["--emulate", "./program"]));
    let mut live = server.debug();
    live.load_script();
    // History starts again with higher numbers, then has several versions of the generated code, and then a gap.
    live.run_all(&["break main", "continue", "record stop", "record", "break exit", "continue"]);
    live.run_all(&["set $pc = $pc + 4", "stepi"]);
    live.expect_error("record save", &["Name the file"]);
    live.expect("record save out", &["Saved the history and a core to /", "where the server runs"]);

    let mut replayed = place.replay();
    replayed.load_script();
    for gdb in [&mut live, &mut replayed] {
        gdb.run("monitor set record instruction-history-size unlimited");
    }
    let listing = live.run("record instruction-history");
    assert!(listing.lines().count() > 100);
    assert_eq!(replayed.run("record instruction-history"), listing);

    let status = |gdb: &mut Gdb| {
        let answer = gdb.expect("info record", &["(1 gaps)"]);
        let is_about_source =
            |line: &str| ["Source:", "Sink:", "Buffer size:"].iter().any(|word| line.starts_with(word));
        answer.lines().filter(|line| !is_about_source(line)).map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(status(&mut replayed), status(&mut live));
    for command in ["bt", "info registers"] {
        assert_eq!(replayed.run(command), live.run(command));
    }
    replayed.expect_error("record save again", &["no live recording to save"]);
    assert!(!fs::read(place.extract().join("code")).unwrap().is_empty());
}

#[test]
fn a_wrapped_buffer_keeps_the_newest_history() {
    let place = Place::new("examples/settings.c", &["-fno-stack-protector"]);
    let history = |options| {
        place.record(options, &[]);
        perf::decoded(&[&place.path("out")], &[]).into_values().next().unwrap()
    };
    let (all, newest) = (history(&[]), history(&["--sink", "tmc_etf0", "--buffer-size", "4K"]));
    assert!(newest.len() > 1000 && newest.len() < all.len() / 2 && all.ends_with(&newest));
    assert_eq!(info(&[&place.path("out")]).0["threads"][0]["lost_before"][0], "wrapped");
}

//! `etmdb record` and `record save` under the emulator, and the files that they write.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::{compile, info, isolated, perf, refusal, run, survives_damage};
use crate::harness::Server;
use crate::support::{self, Output, assert_in_order, gdb, succeed};

/// A directory with a program in it.
struct Place(TempDir);

impl Place {
    fn new(source: &str, flags: &[&str]) -> Self {
        let place = Self(TempDir::new().unwrap());
        compile(&Path::new(env!("CARGO_MANIFEST_DIR")).join(source), &place.path("program"), flags);
        place
    }

    fn mishaps() -> Self {
        Self::new("tests/programs/mishaps.c", &[])
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn recorder(&self, options: &[&str], arguments: &[&str]) -> Command {
        let mut command = isolated();
        command.current_dir(self.0.path()).args(["record", "--emulate", "-o", "out"]).args(options);
        command.args(["--", "./program"]).args(arguments);
        command
    }

    fn record(&self, options: &[&str], arguments: &[&str]) -> Output {
        support::run(&mut self.recorder(options, arguments))
    }

    /// Records a program that runs until the file `go` exists.
    fn hang(&self) -> Hanging<'_> {
        let log = || fs::OpenOptions::new().create(true).append(true).open(self.path("log")).unwrap();
        let child = self.recorder(&[], &["hang", "go"]).stdin(Stdio::null()).stdout(log()).stderr(log()).spawn();
        let hanging = Hanging { child: child.unwrap(), place: self };
        hanging.wait_for("waiting");
        hanging
    }

    fn extract(&self) -> PathBuf {
        fs::create_dir_all(self.path("x")).unwrap();
        succeed(Command::new("tar").current_dir(self.path("x")).args(["xf", "../out"]));
        self.path("x")
    }
}

struct Hanging<'a> {
    child: Child,
    place: &'a Place,
}

impl Hanging<'_> {
    fn wait_for(&self, text: &str) {
        let (start, log) = (Instant::now(), || fs::read_to_string(self.place.path("log")).unwrap());
        while !log().contains(text) {
            assert!(start.elapsed() < support::TIME_LIMIT, "no {text:?} in {}", log());
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    fn finish(&mut self) -> Option<i32> {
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

    let transcript = Server::replay(&place.path("out")).gdb(&[
        "bt",
        "print handled",
        "print own",
        "print untouched[1 << 23]",
        "thread apply all bt -1",
        "continue",
        "break crash",
        "reverse-continue",
        "bt",
    ]);
    let expected = ["in fall_over (nowhere=0x0)", " in main ", "= 0\n", "= 41\n", "= 0 '\\000'", "Thread 2", "SIGSEGV"];
    assert_in_order(&transcript, &[&expected[..], &["Breakpoint 1, ", "#1 ", " in main "]].concat());
}

/// At a context change, perf gives the ranges that it has queued to the next thread. So threads are compared as one.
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
    let transcript = gdb::run(&[
        &format!("set sysroot {sysroot}"),
        &format!("file {sysroot}{}", program.display()),
        &format!("core {}", root.join("core").display()),
        "bt",
        "print untouched[1 << 23]",
        "info threads",
        "info sharedlibrary",
    ]);
    let library = format!("{sysroot}/lib/libc.so.6");
    assert_in_order(
        &transcript,
        &["signal SIGSEGV", "fall_over (nowhere=0x0)", " in main ", "= 0 '\\000'", "  2 ", &library],
    );

    // No handler returns here: QEMU's signal trampoline is in no file, so perf could not follow it.
    place.record(&[], &["exit"]);
    place.extract();
    perf::assert_same(&ours(), &perfs());
}

#[test]
fn the_exit_is_saved_unless_a_chosen_signal_comes_first() {
    let place = Place::mishaps();
    let ending = || Server::replay(&place.path("out")).gdb(&["continue", "print handled"]);
    assert_eq!(place.record(&[], &["usr1"]).status.code(), Some(4));
    assert_in_order(&ending(), &["The process exited with status 4", "No more reverse-execution history"]);

    assert_eq!(place.record(&["--on-signal", "usr1,11"], &["usr1"]).status.code(), Some(4));
    assert_in_order(&ending(), &["received signal SIGUSR1", "= 0\n"]);

    place.record(&["--no-core"], &["crash"]);
    assert_in_order(&ending(), &["received signal SIGSEGV", "fall_over", "Cannot access memory"]);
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
    assert_in_order(&Server::replay(&place.path("out")).gdb(&["bt"]), &["in wait_for (file=", "\"go\"", " in main "]);

    hanging.signal(Signal::SIGTERM);
    hanging.wait_for("Letting the process go. Saved");
    assert!(info(&[&place.path("out")]).0["instructions"].as_u64() > before);
    assert_eq!(hanging.finish(), Some(0));
}

#[test]
fn a_failure_to_write_leaves_the_earlier_file() {
    let place = Place::mishaps();
    fs::write(place.path("out"), "earlier").unwrap();
    let mut hanging = place.hang();
    succeed(Command::new("prlimit").args(["--fsize=100000", "--pid", &hanging.child.id().to_string()]));
    assert_eq!(hanging.finish(), Some(1));
    hanging.wait_for("Make room");
    assert_eq!(fs::read_to_string(place.path("out")).unwrap(), "earlier");
    assert_eq!(place.0.path().read_dir().unwrap().count(), ["program", "out", "log", "go"].len());

    // A place that cannot work is refused before the program runs.
    std::os::unix::fs::symlink("program", place.path("link")).unwrap();
    for (name, reason) in [("absent/out", "its directory exists"), ("link", "not a regular file")] {
        let output = run(&[&"record", &"-o", &place.path(name), &place.path("program")]);
        assert!(output.stderr.contains(reason) && !output.stderr.contains("Recording"), "{}", output.stderr);
    }
}

#[test]
fn record_save_keeps_exactly_the_live_history() {
    let place = Place::new("tests/programs/emulator/jit.c", &["-static"]);
    let look = [
        "echo BEGIN\\n",
        "monitor set record instruction-history-size unlimited",
        "record instruction-history",
        "info record",
        "bt",
        "info registers",
        "echo END\\n",
    ];
    let part = |transcript: &str| {
        let lines = transcript.split_once("BEGIN").unwrap().1.split_once("END").unwrap().0.lines();
        let is_about_source =
            |line: &&str| ["Source:", "Sink:", "Buffer size:"].iter().any(|word| line.starts_with(word));
        lines.filter(|line| !is_about_source(line)).map(String::from).collect::<Vec<_>>()
    };
    let server = Server::start("run", |etmdb| etmdb.current_dir(place.0.path()).args(["--emulate", "./program"]));
    // History starts again with higher numbers, then has several versions of the generated code, and then a gap.
    let run =
        ["break main", "continue", "record stop", "record", "break exit", "continue", "set $pc = $pc + 4", "stepi"];
    let live = server.gdb(&[&[gdb::LOAD_SCRIPT], &run[..], &["record save", "record save out"], &look].concat());
    assert_in_order(
        &live,
        &["Name the file", "Saved the history and a core to /", "where the server runs", "(1 gaps)"],
    );

    let replayed =
        Server::replay(&place.path("out")).gdb(&[&[gdb::LOAD_SCRIPT], &look[..], &["record save again"]].concat());
    assert!(part(&live).len() > 100, "{live}");
    assert_eq!(part(&replayed), part(&live));
    assert!(replayed.contains("no live recording to save"), "{replayed}");
    assert!(!fs::read(place.extract().join("code")).unwrap().is_empty());
}

#[test]
fn a_wrapped_buffer_keeps_the_newest_history() {
    let place = Place::new("examples/settings.c", &["-fno-stack-protector"]);
    let history = |options| {
        place.record(options, &[]);
        perf::decoded(&[&place.path("out")], &[]).into_values().next().unwrap()
    };
    let (all, newest) = (history(&[]), history(&["--buffer-size", "4K"]));
    assert!(newest.len() > 1000 && newest.len() < all.len() / 2 && all.ends_with(&newest));
    assert_eq!(info(&[&place.path("out")]).0["threads"][0]["lost_before"][0], "wrapped");
}

/// What `perf script` counts in it.
const FIXTURE_COUNT: u64 = 851;

/// examples/settings.c with no C library, recorded by etmdb 0.1.0. Never make it again: every release must open it.
fn version_1() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/settings-v1.etmdb.xz")
}

pub fn unpacked() -> Vec<u8> {
    let mut bytes = Vec::new();
    std::io::copy(&mut lzma_rust2::XzReader::new(fs::File::open(version_1()).unwrap(), false), &mut bytes).unwrap();
    bytes
}

#[test]
fn a_recording_of_version_1_still_opens() {
    let (json, said) = info(&[&version_1()]);
    assert_eq!((&json["instructions"], &json["gaps"], &*said), (&FIXTURE_COUNT.into(), &0.into(), ""));
    let transcript =
        Server::replay(&version_1()).gdb(&["print 'load_settings'::line", "continue", "reverse-stepi", "bt"]);
    assert_in_order(&transcript, &["= 3\n", "received signal SIGSEGV", "#0 ", "load_settings"]);
}

#[test]
fn a_damaged_recording_gives_what_is_sound() {
    let (bytes, file) = (unpacked(), tempfile::NamedTempFile::new().unwrap());
    let find = |text: &[u8]| bytes.windows(text.len()).position(|window| window == text).unwrap();
    let with =
        |at: usize, text: &[u8]| fs::write(file.path(), [&bytes[..at], text, &bytes[at + text.len()..]].concat());

    with(find(b"\x7fELF") + 0x200, b"changed").unwrap();
    let (json, said) = info(&[&file.path()]);
    assert!(json["instructions"] == 0 && said.contains("settings is cut short or damaged"), "{said}");

    fs::write(file.path(), &bytes[..bytes.len() - 10_000]).unwrap();
    let (json, said) = info(&[&file.path()]);
    assert!(json["instructions"] == FIXTURE_COUNT && said.contains("The core is cut short"), "{said}");

    with(find(b"\"version\":1"), b"\"version\":3").unwrap();
    assert!(refusal(&[&file.path()]).contains("version 3, and this etmdb reads up to 2: use a newer etmdb"));

    let places = (0..2500).step_by(41).chain((2500..bytes.len()).step_by(bytes.len() / 30));
    survives_damage(&bytes, places, |file| run(&[&"info", &file]));
}

#[test]
fn opening_a_recording_writes_nothing_whatever_names_it_holds() {
    let directory = TempDir::new().unwrap();
    let (inner, file) = (directory.path().join("inner"), directory.path().join("recording"));
    fs::create_dir(&inner).unwrap();
    let mut archive = tar::Builder::new(Vec::new());
    for name in ["../escaped".into(), directory.path().join("absolute").display().to_string(), "plain".into()] {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(1);
        header.set_cksum();
        archive.append(&header, &b"x"[..]).unwrap();
    }
    fs::write(&file, [&archive.get_ref()[..], &unpacked()].concat()).unwrap();
    let listing = succeed(isolated().current_dir(&inner).env("TMPDIR", &inner).arg("info").arg(&file));
    assert!(listing.contains(&format!("Instructions: {FIXTURE_COUNT}")), "{listing}");
    assert_eq!((directory.path().read_dir().unwrap().count(), inner.read_dir().unwrap().count()), (2, 0));
}

//! `etmdb run` under QEMU, through real GDB. `ETMDB_QEMU` chooses the QEMU.

mod aarch32;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::harness::{Server, etmdb, samples};
use crate::support::{self, assert_in_order, gdb, leaks};

/// A file built from tests/programs/emulator.
struct Program {
    path: PathBuf,
    directory: TempDir,
}

impl Program {
    fn build(source: &str, flags: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs/emulator").join(source);
        let path = directory.path().join(source.file_stem().unwrap());
        support::succeed(Command::new("aarch64-linux-gnu-gcc").arg("-g").arg(source).args(flags).arg("-o").arg(&path));
        Self { path, directory }
    }

    fn serve(&self, args: &[&str]) -> Server {
        Server::start("run", |command| command.args(["--emulate", "--"]).arg(&self.path).args(args))
    }
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < support::TIME_LIMIT);
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The message with which `etmdb run` refuses to start.
fn refusal(configure: impl FnOnce(&mut Command) -> &mut Command) -> String {
    let output = support::run(configure(etmdb().args(["run", "--emulate", "--listen", ":0"])));
    assert_eq!(output.status.code(), Some(1), "{}", output.stderr);
    output.stderr
}

#[test]
fn one_reverse_step_from_the_ledger_crash_is_the_wild_call() {
    let ledger = samples().join("opt/ledger");
    let server = Server::start("run", |command| {
        command.args(cfg!(target_arch = "aarch64").then_some("--emulate")).arg("--").arg(&ledger)
    });
    let transcript = server.gdb(&[
        gdb::LOAD_SCRIPT,
        "record btrace etm sink=tmc_etr0",
        "continue",
        "info record",
        "reverse-stepi",
        "x/i $pc",
        "break rename_account",
        "reverse-continue",
    ]);
    assert_in_order(
        &transcript,
        &[
            "received signal",
            "0x0000796164696c6f",
            "model",
            "(0 gaps)",
            "=> 0x400888",
            "blr",
            "Breakpoint 1, rename_account",
        ],
    );
    assert_eq!(server.log().matches("Running under QEMU, with a model of ETM.").count(), 1);
}

#[test]
fn a_program_gets_its_arguments_environment_and_input_and_gives_its_status() {
    let program = Program::build("echo.c", &[]);
    let input = program.directory.path().join("input");
    fs::write(&input, "typed\n").unwrap();
    let server = Server::start("run", |command| {
        command.args(["--emulate", "--"]).arg(&program.path).args(["-g", "two words", ""]);
        command.env("GREETING", "hello, world").stdin(fs::File::open(&input).unwrap())
    });
    assert_in_order(&server.gdb(&["continue"]), &["exited with code 052"]);
    let printed = "argument: <-g>\nargument: <two words>\nargument: <>\nenvironment: hello, world\ninput: typed\n";
    assert_in_order(&server.log(), &[printed]);
}

#[test]
fn over_stdio_the_program_keeps_out_of_the_protocol() {
    let program = Program::build("echo.c", &["-static"]);
    let log = program.directory.path().join("log");
    let etmdb = env!("CARGO_BIN_EXE_etmdb");
    let target =
        format!("target remote | {etmdb} run --emulate --stdio -- {} 2>{}", program.path.display(), log.display());
    assert_in_order(&gdb::run(&[&target, "continue"]), &["exited with code 052"]);
    assert_in_order(&fs::read_to_string(log).unwrap(), &["input: nothing"]);
}

#[test]
fn history_runs_through_shared_libraries_with_or_without_a_return_stack() {
    let program = Program::build("branches.c", &["-O0"]);
    let [plain, compressed] = ["0", "1"].map(|return_stack| {
        let server = Server::start("run", |command| {
            // The loader's path depends on where the libraries land, which this makes repeatable.
            command.env("QEMU_RESERVED_VA", "4G");
            command.args(["--emulate", "--"]).arg(&program.path).env("ETMDB_RETURN_STACK", return_stack)
        });
        let commands = ["tbreak dive", "continue", "monitor info record", "break qsort", "reverse-continue"];
        let transcript = server.gdb(&commands);
        assert_in_order(&transcript, &["dive (depth=0)", "(0 gaps)", "Breakpoint 2", "qsort", "libc.so.6"]);
        transcript.split_once("Recorded ").unwrap().1.split_once(' ').unwrap().0.to_owned()
    });
    assert_eq!(plain, compressed);
}

#[test]
fn the_small_sink_wraps_and_says_so() {
    let program = Program::build("workload.c", &["-O2", "-static"]);
    let transcript = program.serve(&["1"]).gdb(&[
        "monitor record btrace etm sink=tmc_etf0",
        "break exit",
        "continue",
        "monitor info record",
        "reverse-continue",
    ]);
    assert_in_order(&transcript, &["Sink: tmc_etf0", "64kB", "(0 gaps)", "the trace buffer wrapped"]);
}

#[test]
fn recording_can_start_late() {
    let program = Program::build("branches.c", &["-O0", "-static"]);
    let server = Server::start("run", |command| command.args(["--emulate", "--no-record", "--"]).arg(&program.path));
    let commands = ["break dive", "continue", "monitor record btrace etm", "stepi 5", "monitor info record"];
    assert_in_order(&server.gdb(&commands), &["Recorded 5 instructions in 1 function", "(0 gaps)"]);
}

#[test]
fn signals_reach_their_handler_and_history_leads_back_out_of_it() {
    let program = Program::build("signals.c", &["-O0"]);
    let transcript = program.serve(&[]).gdb(&[
        "handle SIGUSR1 SIGSEGV nostop noprint",
        "continue",
        "break *on_signal",
        "continue",
        "backtrace",
        "reverse-stepi",
        "reverse-stepi",
        "delete",
        "continue",
        "continue",
    ]);
    assert_in_order(
        &transcript,
        &["SIGILL", "on_signal", "<signal handler called>", "main", "main ()", "exited normally"],
    );
}

#[test]
fn an_unloaded_library_can_be_walked_back_into() {
    let program = Program::build("loader.c", &[]);
    let libraries = ["-DFIRST", "-DSECOND"]
        .map(|which| Program::build("library.c", &["-shared", "-fPIC", "-Wl,-Ttext-segment=0x20000000", which]));
    let transcript = program.serve(&libraries.each_ref().map(|library| library.path.to_str().unwrap())).gdb(&[
        "break all_unloaded",
        "continue",
        "monitor info record",
        "set breakpoint pending on",
        "break first_work",
        "reverse-continue",
    ]);
    assert_in_order(&transcript, &["Breakpoint 1, all_unloaded", "(0 gaps)", "Breakpoint 2, first_work"]);
}

#[test]
fn gdb_counts_a_shared_breakpoint_exactly() {
    let program = Program::build("threads.c", &[]);
    let transcript = program.serve(&[]).gdb(&["break visit", "ignore 1 1000", "continue", "info breakpoints"]);
    assert_in_order(&transcript, &["exited normally", "already hit 100 times"]);
}

#[test]
fn threads_have_their_own_registers_and_storage() {
    let program = Program::build("threads.c", &[]);
    let transcript = program.serve(&[]).gdb(&[
        "break visit if worker == 2 && visits == 7",
        "continue",
        "print visits",
        "thread 1",
        "print visits",
        "backtrace",
        "continue",
    ]);
    assert_in_order(&transcript, &["visit (worker=2)", "$1 = 7", "$2 = 0", "main ()", "exited normally"]);
}

#[test]
fn a_spin_wait_makes_progress() {
    let program = Program::build("spin.c", &[]);
    let transcript = program.serve(&[]).gdb(&["break take_turn", "ignore 1 100", "continue", "info breakpoints"]);
    assert_in_order(&transcript, &["exited normally", "already hit 10 times"]);
}

#[test]
fn a_preempted_thread_has_a_whole_history_and_can_call_functions() {
    let program = Program::build("spin.c", &["-static"]);
    let transcript = program.serve(&[]).gdb(&[
        "break take_turn if player == 1",
        "ignore 1 2",
        "continue",
        "delete",
        "monitor info record",
        "thread 1",
        "monitor info record",
        "set scheduler-locking on",
        "print (int) getpagesize()",
        "set scheduler-locking off",
        "continue",
    ]);
    assert_in_order(
        &transcript,
        &["take_turn (player=1)", "(0 gaps)", "play (", "(0 gaps)", "$1 = 4096", "exited normally"],
    );
}

#[test]
fn children_run_past_breakpoints() {
    let program = Program::build("forks.c", &[]);
    let transcript = program.serve(&[]).gdb(&["break both", "continue", "monitor info record", "continue"]);
    assert_in_order(&transcript, &["both (status=0)", "(0 gaps)", "exited normally"]);
}

#[test]
fn a_request_to_catch_or_follow_a_child_is_answered_with_the_limit() {
    let program = Program::build("forks.c", &[]);
    let commands = ["catch fork", "set follow-fork-mode child", "break both", "continue"];
    let transcript = program.serve(&[]).gdb(&commands);
    assert_in_order(&transcript, &["not support this type", "cannot follow a child", "both (status=0)"]);
    assert_eq!(transcript.matches("cannot follow a child").count(), 1, "{transcript}");
}

#[test]
fn a_thousand_rounds_of_record_stop_and_reconnect_leak_nothing() {
    let program = Program::build("ticks.c", &["-static"]);
    let server = Server::start("run", |command| command.envs([leaks::MARK_HOLES]).arg("--emulate").arg(&program.path));
    let pid = server.child.id().to_string();
    let measure = || {
        let memory = fs::File::open(format!("/proc/{pid}/mem")).unwrap();
        let output = Command::new("sh").args(["-c", leaks::MEASURE, "sh", &pid]).stdin(memory).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    leaks::assert_none(server.port, leaks::tick_address(&program.path), 1000, measure);
}

#[test]
fn ctrl_c_stops_a_busy_program_and_a_sleeping_one() {
    let program = Program::build("busy.c", &[]);
    for way in ["spin", "sleep"] {
        let server = program.serve(&[way]);
        let pid_file = program.directory.path().join(way);
        let note_pid = format!("shell echo $PPID >{}", pid_file.display());
        let port = server.port;
        let transcript = std::thread::scope(|scope| {
            let commands = [&note_pid, "continue", "monitor info record", "set var done = 1", "continue"];
            let gdb = scope.spawn(move || gdb::session(port, &commands));
            wait_until(|| server.log().contains("ready\n"));
            support::succeed(Command::new("sh").args(["-c", r#"kill -INT "$(cat "$0")""#]).arg(&pid_file));
            gdb.join().unwrap()
        });
        assert_in_order(&transcript, &["received signal SIGINT", "(0 gaps)", "exited normally"]);
    }
}

#[test]
fn watch_says_what_to_type_and_that_works() {
    let program = Program::build("signals.c", &["-static"]);
    let transcript = program.serve(&[]).gdb(&[
        "handle SIGUSR1 nostop noprint",
        "tbreak on_signal",
        "continue",
        "watch handled",
        "continue",
        "set can-use-hw-watchpoints 0",
        "delete",
        "watch handled",
        "continue",
    ]);
    assert_in_order(&transcript, &["`set can-use-hw-watchpoints 0`", "Old value = 0", "New value = 1"]);
}

#[test]
fn gdb_can_call_functions_and_change_registers() {
    let program = Program::build("branches.c", &["-O0", "-static"]);
    let transcript = program.serve(&[]).gdb(&[
        "tbreak dive",
        "continue",
        "print fibonacci(10)",
        "set $d7 = 2.5",
        "stepi",
        "print $d7.f",
        "continue",
    ]);
    assert_in_order(&transcript, &["$1 = 55", "$2 = 2.5", "exited normally"]);
}

#[test]
fn a_cpu_with_sve_and_signed_returns_can_be_chosen() {
    let program = Program::build("branches.c", &["-O0", "-static", "-mbranch-protection=pac-ret"]);
    let server = Server::start("run", |command| {
        command.args(["--emulate", "--"]).arg(&program.path).env("QEMU_CPU", "max,pauth-impdef=on")
    });
    let transcript = server.gdb(&["info auxv", "break exit", "continue", "monitor info record", "continue"]);
    let hwcap = transcript.lines().find(|line| line.contains("AT_HWCAP ")).unwrap().rsplit("0x").next().unwrap();
    const HWCAP_SVE: u64 = 1 << 22;
    assert_ne!(u64::from_str_radix(hwcap, 16).unwrap() & HWCAP_SVE, 0);
    assert_in_order(&transcript, &["Breakpoint 1,", "(0 gaps)", "exited normally"]);
}

#[test]
fn a_detached_program_runs_to_its_end() {
    let program = Program::build("spin.c", &[]);
    let log = program.directory.path().join("calls");
    let mut server = Server::start("run", |command| {
        command.args(["--emulate", "--"]).arg(&program.path).env("QEMU_STRACE", "1").env("QEMU_LOG_FILENAME", &log)
    });
    server.gdb(&["break take_turn", "ignore 1 3", "continue", "detach"]);
    assert!(support::wait(&mut server.child).unwrap().success());
    assert_in_order(&fs::read_to_string(log).unwrap(), &["exit_group(0)"]);
}

#[test]
fn a_program_that_leaves_the_emulator_is_explained() {
    let program = Program::build("escape.c", &["-static"]);
    for (way, expected) in [
        ("exec", &["called exec", "exited with code 05"][..]),
        ("kill", &["terminated with signal SIGKILL"]),
        ("close", &["closed the descriptor of QEMU's GDB stub", "SIGKILL"]),
    ] {
        assert_in_order(&program.serve(&[way]).gdb(&["continue"]), expected);
    }
}

#[test]
fn no_qemu_outlives_a_killed_etmdb() {
    let program = Program::build("orphans.c", &["-static"]);
    // Only etmdb and the two QEMUs hold this pipe open.
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut server =
        Server::start("run", |command| command.args(["--emulate", "--"]).arg(&program.path).stdout(writer));
    let port = server.port;
    let gdb = std::thread::spawn(move || gdb::session(port, &["continue"]));
    wait_until(|| server.log().matches("ready\n").count() == 2);
    server.child.kill().unwrap();
    let closed = std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()).unwrap());
    wait_until(|| closed.is_finished());
    gdb.join().unwrap();
}

#[test]
fn a_sysroot_supplies_the_loader_and_its_absence_is_explained() {
    let program = Program::build("echo.c", &["-Wl,--dynamic-linker=/board/ld.so"]);
    let sysroot = program.directory.path().join("sysroot");
    fs::create_dir_all(sysroot.join("board")).unwrap();
    assert_in_order(
        &refusal(|command| command.arg("--").arg(&program.path)),
        &["/board/ld.so", "apt install", "--sysroot"],
    );
    let message = refusal(|command| command.arg("--sysroot").arg(&sysroot).arg("--").arg(&program.path));
    assert_in_order(&message, &["/board/ld.so", "not in the sysroot"]);

    fs::create_dir(sysroot.join("lib")).unwrap();
    for (name, copy) in [("ld-linux-aarch64.so.1", "board/ld.so"), ("libc.so.6", "lib/libc.so.6")] {
        let original = support::succeed(Command::new("aarch64-linux-gnu-gcc").arg(format!("-print-file-name={name}")));
        fs::copy(original.trim_end(), sysroot.join(copy)).unwrap();
    }
    let server = Server::start("run", |command| {
        command.args(["--emulate", "--sysroot"]).arg(&sysroot).arg("--").arg(&program.path)
    });
    let transcript = server.gdb(&["break main", "continue", "info sharedlibrary", "monitor info record", "continue"]);
    assert_in_order(&transcript, &["/board/ld.so", "libc.so.6", "(0 gaps)", "exited with code 052"]);
}

#[test]
fn what_cannot_run_is_refused_with_the_fix() {
    let program = Program::build("echo.c", &["-static"]);
    let under = |qemu: &str| refusal(|command| command.env("ETMDB_QEMU", qemu).arg("--").arg(&program.path));
    assert_in_order(&under("no-such-qemu"), &["cannot run no-such-qemu", "apt install qemu-user"]);
    assert_in_order(&under("false"), &["did not start the program", "plugin support", "ETMDB_QEMU"]);

    let other = program.directory.path().join("other");
    let refused = || refusal(|command| command.arg("--").arg(&other));
    assert_in_order(&refused(), &["cannot run", "other", "No such file"]);
    let mut bytes = fs::read(&program.path).unwrap();
    fs::write(&other, &bytes).unwrap();
    assert_in_order(&refused(), &["chmod +x"]);
    const E_MACHINE: usize = 18;
    bytes[E_MACHINE] = 62;
    fs::write(&other, &bytes).unwrap();
    assert_in_order(&refused(), &["X86_64", "aarch64-linux-gnu-gcc"]);
    fs::write(&other, "#!/bin/sh\n").unwrap();
    assert_in_order(&refused(), &["not a usable ELF file"]);
}

#[test]
fn a_named_pipe_does_not_block_the_server() {
    let program = Program::build("ticks.c", &["-static"]);
    let pipe = program.directory.path().join("pipe");
    support::succeed(Command::new("mkfifo").arg(&pipe));
    let get = format!("remote get {0} {0}.copy", pipe.display());
    assert_in_order(&program.serve(&[]).gdb(&[&get, "break tick", "continue"]), &["Breakpoint 1, tick"]);
}

#[test]
fn memory_beyond_the_end_of_a_file_is_unreadable_and_harms_nothing() {
    for flags in [&["-w", "-static"][..], &["-w", "-mthumb"]] {
        let program = crate::cross::Program::build("beyond.c", flags);
        let saved = program.directory.path().join("saved");
        let save = format!("monitor record save {}", saved.display());
        let look = ["print mapped", "print mapped[100000]"];
        let rest = ["set var mapped[200000] = 1", &save, "continue", "continue"];
        let transcript = program.debug(&[&["break mark", "continue"], &look[..], &rest].concat());
        assert_in_order(&transcript, &["\"data\"", "Cannot access", "Cannot access", "and a core", "exited normally]"]);
        assert_in_order(&Server::replay(&saved).gdb(&look), &["\"data\"", "Cannot access"]);
    }
}

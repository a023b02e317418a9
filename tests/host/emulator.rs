//! `etmdb run` under QEMU, through real GDB. `ETMDB_QEMU` chooses the QEMU.

mod aarch32;
mod choice_of_qemu;
mod debuggee;
mod libraries;
mod proc_files;
mod run_control;
mod watchpoints;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Server, etmdb, samples, wait_until};
use crate::support::gdb::Gdb;
use crate::support::{self, assert_in_order, leaks, quoted};

/// A file built from tests/programs/emulator.
struct Program {
    path: PathBuf,
    directory: TempDir,
    /// The cross compiler's prefix.
    triple: &'static str,
}

impl Program {
    /// Builds a program, which is 32-bit if the flags name one of those instruction sets.
    fn build(source: &str, flags: &[&str]) -> Self {
        let is_32_bit = flags.iter().any(|flag| ["-marm", "-mthumb"].contains(flag));
        let triple = if is_32_bit { "arm-linux-gnueabihf" } else { "aarch64-linux-gnu" };
        let directory = TempDir::new().unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs/emulator").join(source);
        let path = directory.path().join(source.file_stem().unwrap());
        support::succeed(Command::new(format!("{triple}-gcc")).arg("-g").arg(source).args(flags).arg("-o").arg(&path));
        Self { path, directory, triple }
    }

    /// Returns the QEMU that runs the program without etmdb.
    fn qemu(&self) -> String {
        let (variable, usual) = if self.triple.starts_with("arm") {
            ("ETMDB_QEMU_ARM", "qemu-arm")
        } else {
            ("ETMDB_QEMU", "qemu-aarch64")
        };
        std::env::var(variable).unwrap_or(usual.into())
    }

    fn serve(&self, args: &[&str]) -> Server {
        Server::start("run", |command| command.args(["--emulate", "--"]).arg(&self.path).args(args))
    }
}

/// Returns the message with which `etmdb run` refuses to start.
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
    let mut gdb = server.connect();
    gdb.load_script();
    gdb.run("record btrace etm sink=tmc_etr0");
    gdb.expect("continue", &["received signal", "0x0000796164696c6f"]);
    gdb.expect("info record", &["a model of an ETM", "(0 gaps)"]);
    gdb.run("reverse-stepi");
    gdb.expect("x/i $pc", &["=> 0x400888", "\tblr\t"]);
    gdb.run("break rename_account");
    gdb.expect("reverse-continue", &["Breakpoint 1, rename_account"]);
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
    server.connect().expect("continue", &["exited with code 052"]);
    let printed = "argument: <-g>\nargument: <two words>\nargument: <>\nenvironment: hello, world\ninput: typed\n";
    assert_in_order(&server.log(), &[printed]);
}

#[test]
fn over_stdio_the_program_keeps_out_of_the_protocol() {
    let program = Program::build("echo.c", &["-static"]);
    let log = program.directory.path().join("log");
    let etmdb = quoted(env!("CARGO_BIN_EXE_etmdb"));
    let mut gdb = Gdb::start();
    gdb.run(&format!("target remote | {etmdb} run --emulate --stdio -- {} 2>{}", quoted(&program.path), quoted(&log)));
    gdb.expect("continue", &["exited with code 052"]);
    gdb.quit();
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
        let mut gdb = server.debug();
        gdb.run("tbreak dive");
        gdb.expect("continue", &["dive (depth=0)"]);
        let info = gdb.expect("monitor info record", &["(0 gaps)"]);
        gdb.run("break qsort");
        gdb.expect("reverse-continue", &["Breakpoint 2", "qsort (", "libc.so.6"]);
        info.split_once("Recorded ").unwrap().1.split_once(' ').unwrap().0.to_owned()
    });
    assert_eq!(plain, compressed);
}

#[test]
fn the_small_sink_wraps_and_says_so() {
    let program = Program::build("workload.c", &["-O2", "-static"]);
    let mut gdb = program.serve(&["1"]).debug();
    gdb.run_all(&["monitor record btrace etm sink=tmc_etf0", "break exit", "continue"]);
    gdb.expect("monitor info record", &["Sink: tmc_etf0", "64kB", "(0 gaps)", "the trace buffer wrapped"]);
    gdb.expect("reverse-continue", &["the trace buffer wrapped", "No more reverse-execution history"]);
}

#[test]
fn recording_can_start_late() {
    let program = Program::build("branches.c", &["-O0", "-static"]);
    let server = Server::start("run", |command| command.args(["--emulate", "--no-record", "--"]).arg(&program.path));
    let mut gdb = server.debug();
    gdb.run_all(&["break dive", "continue", "monitor record btrace etm", "stepi 5"]);
    gdb.expect("monitor info record", &["Recorded 5 instructions in 1 function", "(0 gaps)"]);
}

#[test]
fn signals_reach_their_handler_and_history_leads_back_out_of_it() {
    let program = Program::build("signals.c", &["-O0"]);
    let mut gdb = program.serve(&[]).debug();
    gdb.run("handle SIGUSR1 SIGSEGV nostop noprint");
    gdb.expect("continue", &["received signal SIGILL"]);
    gdb.run("break *on_signal");
    gdb.expect("continue", &["Breakpoint 1, on_signal ("]);
    gdb.expect("backtrace", &["#0  on_signal (", "#1  <signal handler called>", "main ()"]);
    gdb.expect("reverse-stepi", &["main ()"]);
    gdb.run_all(&["reverse-stepi", "delete"]);
    assert!(gdb.run("continue").starts_with("\nProgram received signal SIGILL"));
    gdb.expect("continue", &["No more reverse-execution history", "on_signal ("]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn history_that_starts_in_a_signal_trampoline_has_no_gap() {
    let program = Program::build("signals.c", &["-O0"]);
    let mut gdb = program.serve(&["--no-record"]).debug();
    gdb.run_all(&["handle SIGUSR1 SIGSEGV SIGILL nostop noprint", "tbreak *on_signal", "continue"]);
    gdb.run_all(&["tbreak *$lr", "continue"]);
    gdb.expect("x/2i $pc", &["#0x8b", "svc"]);
    gdb.run_all(&["monitor record", "tbreak *on_signal", "continue"]);
    gdb.expect("monitor info record", &["(0 gaps)"]);
}

#[test]
fn an_unloaded_library_can_be_walked_back_into() {
    let program = Program::build("loader.c", &[]);
    let libraries = ["-DFIRST", "-DSECOND"]
        .map(|which| Program::build("library.c", &["-shared", "-fPIC", "-Wl,-Ttext-segment=0x20000000", which]));
    let mut gdb = program.serve(&libraries.each_ref().map(|library| library.path.to_str().unwrap())).debug();
    gdb.run("break all_unloaded");
    gdb.expect("continue", &["Breakpoint 1, all_unloaded"]);
    gdb.expect("monitor info record", &["(0 gaps)"]);
    gdb.run_all(&["set breakpoint pending on", "break first_work"]);
    gdb.expect("reverse-continue", &["Breakpoint 2, first_work"]);
}

#[test]
fn gdb_counts_a_shared_breakpoint_exactly() {
    let program = Program::build("threads.c", &[]);
    let mut gdb = program.serve(&[]).debug();
    gdb.run_all(&["break visit", "ignore 1 1000"]);
    gdb.expect("continue", &["exited normally"]);
    gdb.expect("info breakpoints", &["already hit 100 times"]);
}

#[test]
fn threads_have_their_own_registers_and_storage() {
    let program = Program::build("threads.c", &[]);
    let mut gdb = program.serve(&[]).debug();
    gdb.run("break visit if worker == 2 && visits == 7");
    gdb.expect("continue", &["visit (worker=2)"]);
    gdb.expect("print visits", &["$1 = 7\n"]);
    gdb.run("thread 1");
    gdb.expect("print visits", &["$2 = 0\n"]);
    gdb.expect("backtrace", &["main ()"]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn a_spin_wait_makes_progress() {
    let program = Program::build("spin.c", &[]);
    let mut gdb = program.serve(&[]).debug();
    gdb.run_all(&["break take_turn", "ignore 1 100"]);
    gdb.expect("continue", &["exited normally"]);
    gdb.expect("info breakpoints", &["already hit 10 times"]);
}

#[test]
fn a_preempted_thread_has_a_whole_history_and_can_call_functions() {
    let program = Program::build("spin.c", &["-static"]);
    let mut gdb = program.serve(&[]).debug();
    gdb.run_all(&["break take_turn if player == 1", "ignore 1 2"]);
    gdb.expect("continue", &["take_turn (player=1)"]);
    gdb.run("delete");
    gdb.expect("monitor info record", &["(0 gaps)"]);
    gdb.expect("thread 1", &["play ("]);
    gdb.run("maintenance flush register-cache");
    gdb.expect("monitor info record", &["(0 gaps)"]);
    gdb.run("set scheduler-locking on");
    gdb.expect("print (int) getpagesize()", &["$1 = 4096\n"]);
    gdb.run("set scheduler-locking off");
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn children_run_past_breakpoints() {
    let program = Program::build("forks.c", &[]);
    let mut gdb = program.serve(&[]).debug();
    gdb.run("break both");
    gdb.expect("continue", &["both (status=0)"]);
    gdb.expect("monitor info record", &["(0 gaps)"]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn a_request_to_catch_or_follow_a_child_is_answered_with_the_limit() {
    let program = Program::build("forks.c", &[]);
    let mut gdb = program.serve(&[]).debug();
    gdb.run_all(&["catch fork", "set follow-fork-mode child", "break both"]);
    let answer = gdb.expect("continue", &["not support this type", "cannot follow a child", "both (status=0)"]);
    assert_eq!(answer.matches("cannot follow a child").count(), 1);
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
        let mut gdb = server.connect();
        let gdb_pid = gdb.run("python import os; print(os.getpid())");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                wait_until(|| server.log().contains("ready\n"));
                support::succeed(Command::new("sh").args(["-c", r#"kill -INT "$0""#, gdb_pid.trim()]));
            });
            gdb.expect("continue", &["received signal SIGINT"]);
        });
        gdb.expect("monitor info record", &["(0 gaps)"]);
        gdb.run("set var done = 1");
        gdb.expect("continue", &["exited normally"]);
    }
}

#[test]
fn gdb_can_call_functions_and_change_registers() {
    let program = Program::build("branches.c", &["-O0", "-static"]);
    let mut gdb = program.serve(&[]).debug();
    gdb.run_all(&["tbreak dive", "continue"]);
    gdb.expect("print fibonacci(10)", &["$1 = 55\n"]);
    gdb.run_all(&["set $d7 = 2.5", "stepi"]);
    gdb.expect("print $d7.f", &["$2 = 2.5\n"]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn a_cpu_with_sve_and_signed_returns_can_be_chosen() {
    let program = Program::build("branches.c", &["-O0", "-static", "-mbranch-protection=pac-ret"]);
    let server = Server::start("run", |command| {
        command.args(["--emulate", "--"]).arg(&program.path).env("QEMU_CPU", "max,pauth-impdef=on")
    });
    let mut gdb = server.debug();
    let auxv = gdb.run("info auxv");
    let hwcap = auxv.lines().find(|line| line.contains("AT_HWCAP ")).unwrap().rsplit("0x").next().unwrap();
    const HWCAP_SVE: u64 = 1 << 22;
    assert_ne!(u64::from_str_radix(hwcap, 16).unwrap() & HWCAP_SVE, 0);
    gdb.run("break exit");
    gdb.expect("continue", &["Breakpoint 1,"]);
    gdb.expect("monitor info record", &["(0 gaps)"]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn a_detached_program_runs_to_its_end() {
    let program = Program::build("spin.c", &[]);
    let log = program.directory.path().join("calls");
    let mut server = Server::start("run", |command| {
        command.args(["--emulate", "--"]).arg(&program.path).env("QEMU_STRACE", "1").env("QEMU_LOG_FILENAME", &log)
    });
    let mut gdb = server.connect();
    gdb.run_all(&["break take_turn", "ignore 1 3"]);
    gdb.expect("continue", &["Breakpoint 1, take_turn ("]);
    gdb.expect("detach", &["detached]"]);
    assert!(support::wait(&mut server.child).unwrap().success());
    assert_in_order(&fs::read_to_string(log).unwrap(), &["exit_group(0)"]);
}

#[test]
fn a_program_that_leaves_the_emulator_is_explained() {
    let program = Program::build("escape.c", &["-static"]);
    for (way, expected) in
        [("exec", &["called exec", "exited with code 05"][..]), ("kill", &["terminated with signal SIGKILL"])]
    {
        program.serve(&[way]).debug().expect("continue", expected);
    }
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
    let mut gdb = server.debug();
    gdb.run_all(&["break main", "continue"]);
    gdb.expect("info sharedlibrary", &["/board/ld.so", "libc.so.6"]);
    gdb.expect("monitor info record", &["(0 gaps)"]);
    gdb.expect("continue", &["exited with code 052"]);
}

#[test]
fn what_cannot_run_is_refused_with_the_fix() {
    let program = Program::build("echo.c", &["-static"]);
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
    let mut gdb = program.serve(&[]).debug();
    gdb.expect_error(&format!("remote get {0} {0}.copy", quoted(&pipe)), &[" I/O error"]);
    gdb.run("break tick");
    gdb.expect("continue", &["Breakpoint 1, tick"]);
}

#[test]
fn memory_beyond_the_end_of_a_file_is_unreadable_and_harms_nothing() {
    for flags in [&["-w", "-static"][..], &["-w", "-mthumb"]] {
        let program = crate::cross::Program::build("beyond.c", flags);
        let saved = program.directory.path().join("saved");
        let mut gdb = program.serve().debug();
        gdb.run_all(&["break mark", "continue"]);
        gdb.expect("print mapped", &["\"data\""]);
        gdb.expect_error("print mapped[100000]", &["Cannot access"]);
        gdb.expect_error("set var mapped[200000] = 1", &["Cannot access"]);
        gdb.expect(&format!("monitor record save {}", saved.display()), &["and a core"]);
        gdb.expect("continue", &["The process exited normally"]);
        gdb.expect("continue", &["exited normally]"]);

        let mut replayed = Server::replay(&saved).debug();
        replayed.expect("print mapped", &["\"data\""]);
        replayed.expect_error("print mapped[100000]", &["Cannot access"]);
    }
}

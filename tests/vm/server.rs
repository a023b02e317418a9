//! What GDB expects of any server. Each test has CoreSight recording as it does by default, unless it says otherwise.

use crate::bench::Bench;
use crate::guest::{Cpu, GUEST_PORT};
use crate::support::{assert_in_order, gdb};

/// Sends GDB the SIGINT of a Ctrl-C, a second after the process next resumes.
pub const PRESS_CTRL_C: &str = "python import os, threading; gdb.events.cont.connect(press := lambda _: \
    (gdb.events.cont.disconnect(press), threading.Timer(1, os.kill, (os.getpid(), 2)).start()))";

#[test]
fn a_dynamic_pie_needs_no_file_argument() {
    let commands = [
        "break add",
        "continue",
        "backtrace",
        "info sharedlibrary",
        "info proc exe",
        "finish",
        "delete",
        "print add(20, 22)",
        "print halve(5)",
        "set var $v7.d.u[1] = 77",
        "maintenance flush register-cache",
        "print $v7.d.u[1]",
        "continue",
    ];
    let expected = [
        "Breakpoint 1, add (a=1, b=2)",
        " in outer ()",
        " in main (",
        "libc.so.6",
        "exe = '/tmp/features'",
        "Value returned is $1 = 3",
        "$2 = 42",
        "$3 = 2.5",
        "$4 = 77",
        "exited with code 052",
    ];
    assert_in_order(&Bench::take().debug("--no-record ./features plain", &commands), &expected);
}

#[test]
fn hardware_breakpoints_and_unaligned_watchpoints() {
    let commands = [
        "hbreak hit",
        "continue",
        "watch odd.value",
        "continue",
        "delete",
        "rwatch odd.value",
        "continue",
        "delete",
        "watch *(char (*)[512]) &odd",
        "continue",
        "delete",
        "continue",
    ];
    let expected = [
        "Breakpoint 1, hit ()",
        "Old value = 0\nNew value = 287454020",
        "Value = 287454020",
        "Could not insert hardware watchpoint 4",
        "exited with code 052",
    ];
    assert_in_order(&Bench::take().debug("./features-static plain", &commands), &expected);
}

#[test]
fn a_line_with_an_exclusive_loop_can_be_stepped() {
    let commands = ["break hit", "continue", "next", "print total"];
    assert_in_order(&Bench::take().debug("--no-record ./features plain", &commands), &["Breakpoint 1, hit", "$1 = 1"]);
}

#[test]
fn signals_are_reported_passed_or_withheld() {
    let commands = [
        "break done",
        "continue",
        "print $_siginfo._sifields._rt.si_sigval.sival_int",
        "continue",
        "print signals",
        // SIGUSR2 is withheld, and GDB has SIGALRM passed without a stop.
        "signal 0",
        "print signals",
        "continue",
        "print signals",
        "continue",
        "continue",
    ];
    let expected = [
        "received signal SIGUSR1",
        "$1 = 100",
        "received signal SIGUSR2",
        "$2 = 1",
        "received signal SIG40",
        "$3 = 2",
        "Breakpoint 1, done",
        "$4 = 3",
        "received signal SIGABRT",
        "terminated with signal SIGABRT",
    ];
    let transcript = Bench::take().debug("./features-static signals", &commands);
    assert_in_order(&transcript, &expected);
    assert!(!transcript.contains("SIGALRM"), "{transcript}");
}

#[test]
fn ctrl_c_stops_the_process_and_a_signal_can_be_sent_from_there() {
    let commands = [
        "tbreak usleep",
        "continue",
        PRESS_CTRL_C,
        "continue",
        "info record",
        "set var released = 1",
        "signal SIGUSR1",
    ];
    let transcript = Bench::take().debug("./features-static idle", &commands);
    assert_in_order(&transcript, &["received signal SIGINT", "(0 gaps)", "exited with code 013"]);
}

#[test]
fn signed_return_addresses_unwind_live_and_in_a_core_file() {
    let bench = Bench::boot(Cpu::Max);
    let (program, core) = (bench.share().join("features-static"), bench.share().join("core"));
    let gcore = format!("gcore {}", core.display());
    let commands = ["break add", "continue", "backtrace", "print own", "set var total = 123", &gcore];
    let frames = ["add (a=1, b=2)", "[PAC] in inner ()", "[PAC] in outer ()", "[PAC] in plain ()"];
    let transcript = bench.debug("./features-static plain", &commands);
    assert_in_order(&transcript, &[&frames[..], &["$1 = 7", "Saved corefile"]].concat());

    let (file, core) = (format!("file {}", program.display()), format!("core-file {}", core.display()));
    assert_in_order(&gdb::run(&[&file, &core, "frame", "print total"]), &["add (a=1, b=2)", "$1 = 123"]);
}

#[test]
fn thread_local_variables_of_the_program_and_its_libraries() {
    let commands = [
        "set breakpoint pending on",
        "break remember",
        "continue",
        "print remembered",
        "break done",
        "continue",
        "print remembered",
        "print own",
        "print (int) close(-1)",
        "print (int) errno",
    ];
    let expected = ["Cannot find thread-local storage", "$1 = 31", "$2 = 7", "$3 = -1", "$4 = 9"];
    assert_in_order(&Bench::take().debug("--no-record ./features load", &commands), &expected);
}

#[test]
fn no_hit_or_signal_of_any_thread_is_lost_or_doubled() {
    let commands = [
        "handle SIGUSR1 nostop print",
        "break hit",
        "continue",
        "print own / 100",
        "ignore 1 1000",
        "break done",
        "continue",
        "info breakpoints 1",
        "print total",
        "print signals",
        "info threads",
        "info record",
    ];
    let transcript = Bench::take().debug("./features-static threads", &commands);
    let expected = ["$1 = 1", "Breakpoint 2, done", "already hit 24 times", "$2 = 24", "$3 = 24", "(0 gaps)"];
    assert_in_order(&transcript, &expected);
    assert_eq!(transcript.matches("received signal SIGUSR1").count(), 24, "{transcript}");
}

#[test]
fn a_watchpoint_covers_threads_that_are_born_later() {
    let commands = ["handle SIGUSR1 noprint", "watch odd.value", "continue", "delete", "continue"];
    let transcript = Bench::take().debug("--no-record ./features-static threads", &commands);
    assert_in_order(&transcript, &["hit Hardware watchpoint 1", "New value = 10", "work (", "exited normally"]);
}

#[test]
fn a_process_can_outlive_its_main_thread() {
    let commands = ["break done", "continue", "backtrace", "continue"];
    let transcript = Bench::take().debug("./features-static leave-early", &commands);
    assert_in_order(&transcript, &["Breakpoint 1, done", " in outlive (", "exited with code 05"]);
}

#[test]
fn children_of_fork_and_vfork_run_without_breakpoints() {
    let commands = ["break add", "continue", "info record", "continue"];
    let transcript = Bench::take().debug("./features-static children", &commands);
    assert_in_order(&transcript, &["Breakpoint 1, add (a=7, b=0)", "(0 gaps)", "exited with code 07"]);
}

#[test]
fn detach_leaves_no_breakpoint_and_keeps_a_pending_signal() {
    let bench = Bench::take();
    let program = bench.start("exec ./features-static idle-thread");
    program.wait_for_output("idle");
    let server = bench.serve("attach", &program.pid().to_string());
    bench.shell(&format!("kill -USR1 {}", program.pid()));
    let commands = ["info threads", "continue", "set var released = 1", "detach"];
    assert_in_order(&bench.gdb(&commands), &["  2  ", "received signal SIGUSR1", "detached"]);
    assert_eq!((server.wait(), program.wait()), (0, 11));
}

#[test]
fn a_program_that_has_been_deleted_can_be_debugged_and_decoded() {
    let bench = Bench::take();
    let program = bench.start("cp features-static doomed && exec ./doomed idle");
    program.wait_for_output("idle");
    bench.shell("rm doomed");
    let server = bench.serve("attach", &program.pid().to_string());
    let commands = ["set var released = 1", "break hit", "continue", "reverse-stepi", "info record", "kill"];
    assert_in_order(&bench.gdb(&commands), &["Breakpoint 1, hit ()", "(0 gaps)", "Replay in progress"]);
    assert_eq!((server.wait(), program.wait()), (0, 128 + 9));
}

#[test]
fn a_server_that_is_terminated_lets_its_process_go_unharmed() {
    let bench = Bench::take();
    let program = bench.start("exec ./features-static idle-thread");
    program.wait_for_output("idle");
    let server = bench.serve("attach", &program.pid().to_string());
    let resumed = bench.share().join("resumed");
    let announce = format!("shell touch {}", resumed.display());
    let commands = [
        "set breakpoint always-inserted on",
        "break hit",
        "watch odd.value",
        "thread apply 2 stepi",
        "set var released = 1",
        &announce,
        &format!("shell timeout 200 sh -c 'while [ -e {} ]; do sleep 0.1; done'", resumed.display()),
    ];
    let killer = bench.spawn(&format!("until [ -e resumed ]; do sleep 0.1; done; kill {}", server.pid()));
    std::thread::scope(|scope| {
        scope.spawn(|| bench.gdb(&commands));
        let statuses = (killer.wait(), server.wait(), program.wait());
        std::fs::remove_file(&resumed).unwrap();
        assert_eq!(statuses, (0, 0, 10));
    });
}

#[test]
fn only_loopback_is_listened_on_without_a_warning() {
    let bench = Bench::take();
    for (option, address) in
        [("", "127.0.0.1:1234"), ("--listen :77", "127.0.0.1:77"), ("--listen 0.0.0.0:77", "0.0.0.0:77")]
    {
        let server = bench.start(&format!("exec etmdb run --no-record {option} ./journey"));
        let said = server.wait_for_output(&format!("Listening on {address}\n"));
        assert_eq!(said.contains("Warning: anyone who can reach this port"), address.starts_with('0'), "{said}");
        assert_in_order(&bench.shell(&format!("netstat -ltn; kill {}", server.pid())).1, &[address]);
        assert_eq!(server.wait(), 0);
    }
}

#[test]
fn on_standard_io_the_program_keeps_off_the_protocol() {
    let bench = Bench::take();
    let server = bench.start(&format!(
        "exec nc -l -p {} -e sh -c 'exec etmdb run --stdio ./features-static idle 2>/tmp/errors'",
        GUEST_PORT
    ));
    bench.shell(&format!("until netstat -ltn | grep -q :{}; do sleep 0.1; done", GUEST_PORT));
    let transcript = bench.gdb(&["set var released = 1", "continue"]);
    assert_in_order(&transcript, &["exited with code 012"]);
    assert_eq!(server.wait(), 0);
    assert_in_order(&bench.shell("cat errors").1, &["\nidle\n"]);
}

#[test]
fn gdb_attaches_through_ssh_with_no_port_of_its_own() {
    let bench = Bench::take();
    let program = bench.start("exec ./features-static idle");
    program.wait_for_output("idle");
    // Debian's Dropbear, for one connection. It lets in the guest's root, who has no password.
    let ssh_server = bench.start(&format!(
        "echo root::0:0::/tmp:/bin/sh >/etc/passwd; mkdir -p /etc/dropbear; libraries=lib/aarch64-linux-gnu; \
         exec nc -l -p {GUEST_PORT} -e /debian/$libraries/ld-linux-aarch64.so.1 \
         --library-path /debian/$libraries:/debian/usr/$libraries /debian/usr/sbin/dropbear -i -R -B"
    ));
    bench.shell(&format!("until netstat -ltn | grep -q :{GUEST_PORT}; do sleep 0.1; done"));
    let ssh = "ssh -F none -o BatchMode=yes -o IdentityAgent=none -o PubkeyAuthentication=no \
               -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
    let connect =
        format!("target remote | {ssh} -p {} root@127.0.0.1 etmdb attach --stdio {}", bench.port(), program.pid());
    let commands = ["break hit", "set var released = 1", "continue", "reverse-finish", "bt", "delete", "detach"];
    let transcript = gdb::run(&[&["set remotetimeout 60", &connect][..], &commands].concat());
    assert_in_order(&transcript, &["Recording ETM trace", "Breakpoint 1, hit", "#0  idle ", "in main ", "detached"]);
    assert_eq!((program.wait(), program.output().as_str()), (10, "idle\n"));
    ssh_server.wait();
}

#[test]
fn an_attached_process_runs_on_when_gdb_goes_and_its_history_is_there_afterwards() {
    let bench = Bench::take();
    let program = bench.start("exec ./features-static idle");
    program.wait_for_output("idle");
    let server = bench.serve("attach", &program.pid().to_string());
    let first = bench.gdb(&["set breakpoint always-inserted on", "break hit", "stepi 3", "info record", "disconnect"]);
    let second = bench.gdb(&["info record", "set var released = 1", "break hit", "stepi", "disconnect"]);
    assert_in_order(&first, &["(0 gaps)"]);
    assert_in_order(&second, &["(1 gaps)"]);
    assert_eq!(program.wait(), 10);
    let third = bench.gdb(&["reverse-continue"]);
    assert_in_order(&third, &["recording was paused while no GDB was connected", "No more reverse-execution history"]);
    assert_eq!(server.wait(), 0);
}

//! What GDB expects of any server. Each test has CoreSight recording as it does by default, unless it says otherwise.

use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::bench::{Bench, END_OF_HISTORY, await_progress};
use crate::guest::{GUEST_PORT, Guest};
use crate::support::assert_in_order;
use crate::support::gdb::Gdb;

/// Continues, sends GDB the SIGINT of a Ctrl-C once the process is well under way, and returns GDB's answer.
pub fn continue_until_ctrl_c(guest: &Guest, gdb: &mut Gdb) -> String {
    let ids = gdb.run("python import os; print(os.getpid(), gdb.selected_inferior().pid)");
    let (debugger, process) = ids.trim().split_once(' ').unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            guest.run(&await_progress(process));
            kill(Pid::from_raw(debugger.parse().unwrap()), Signal::SIGINT).unwrap();
        });
        gdb.run("continue")
    })
}

/// Sets a breakpoint and a watchpoint that `features idle-thread` would die of, and has GDB insert them.
pub fn plant_traps(gdb: &mut Gdb) {
    gdb.run_all(&["set breakpoint always-inserted on", "break hit"]);
    gdb.expect("watch odd.value", &["Hardware watchpoint 2"]);
    gdb.run("thread apply 2 stepi");
}

#[test]
fn a_dynamic_pie_needs_no_file_argument() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--no-record ./features plain");
    gdb.run("break add");
    gdb.expect("continue", &["Breakpoint 1, add (a=1, b=2)"]);
    gdb.expect("backtrace", &[" in outer ()", " in main ("]);
    gdb.expect("info sharedlibrary", &["libc.so.6"]);
    gdb.expect("info proc exe", &["exe = '/tmp/features'"]);
    gdb.expect("finish", &["Value returned is $1 = 3\n"]);
    gdb.run("delete");
    gdb.expect("print add(20, 22)", &["= 42\n"]);
    gdb.expect("print halve(5)", &["= 2.5\n"]);
    gdb.run_all(&["set var $v7.d.u[1] = 77", "maintenance flush register-cache"]);
    gdb.expect("print $v7.d.u[1]", &["= 77\n"]);
    gdb.expect("continue", &["exited with code 052"]);
}

#[test]
fn hardware_breakpoints_and_unaligned_watchpoints() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features-static plain");
    gdb.run("hbreak hit");
    gdb.expect("continue", &["Breakpoint 1, hit ()"]);
    gdb.run("watch odd.value");
    gdb.expect("continue", &["Old value = 0\nNew value = 287454020"]);
    gdb.run_all(&["delete", "rwatch odd.value"]);
    gdb.expect("continue", &["Value = 287454020"]);
    gdb.run_all(&["delete", "watch *(char (*)[512]) &odd"]);
    gdb.expect_error("continue", &["Could not insert hardware watchpoint 4"]);
    gdb.run("delete");
    gdb.expect("continue", &["exited with code 052"]);
}

#[test]
fn a_line_with_an_exclusive_loop_can_be_stepped() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--no-record ./features plain");
    gdb.run("break hit");
    gdb.expect("continue", &["Breakpoint 1, hit ("]);
    gdb.expect("next", &["\t}\n"]);
    gdb.expect("print total", &["= 1\n"]);
}

#[test]
fn signals_are_reported_passed_or_withheld() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features-static signals");
    gdb.run("break done");
    gdb.expect("continue", &["received signal SIGUSR1"]);
    gdb.expect("print $_siginfo._sifields._rt.si_sigval.sival_int", &["= 100\n"]);
    gdb.expect("continue", &["received signal SIGUSR2"]);
    gdb.expect("print signals", &["= 1\n"]);
    // SIGUSR2 is withheld, and GDB has SIGALRM passed without a stop.
    assert!(!gdb.expect("signal 0", &["received signal SIG40"]).contains("SIGALRM"));
    gdb.expect("print signals", &["= 2\n"]);
    gdb.expect("continue", &["Breakpoint 1, done ("]);
    gdb.expect("print signals", &["= 3\n"]);
    gdb.expect("continue", &["received signal SIGABRT"]);
    gdb.expect("continue", &["terminated with signal SIGABRT"]);
}

#[test]
fn ctrl_c_stops_the_process_and_a_signal_can_be_sent_from_there() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features-static idle");
    gdb.run("tbreak usleep");
    gdb.expect("continue", &["Temporary breakpoint 1, "]);
    assert_in_order(&continue_until_ctrl_c(&bench, &mut gdb), &["received signal SIGINT"]);
    gdb.expect("info record", &["(0 gaps)"]);
    gdb.run("set var released = 1");
    gdb.expect("signal SIGUSR1", &["exited with code 013"]);
}

#[test]
fn signed_return_addresses_unwind_live_and_in_a_core_file() {
    let bench = Bench::take_with("--cpu max");
    let (program, core) = (bench.share().join("features-static"), bench.share().join("core"));
    let mut gdb = bench.debug("./features-static plain");
    gdb.run("break add");
    gdb.expect("continue", &["Breakpoint 1, add (a=1, b=2)"]);
    gdb.expect("backtrace", &["add (a=1, b=2)", "[PAC] in inner ()", "[PAC] in outer ()", "[PAC] in plain ()"]);
    gdb.expect("print own", &["= 7\n"]);
    gdb.run("set var total = 123");
    gdb.expect(&format!("gcore {}", core.display()), &["Saved corefile"]);
    gdb.end();

    let mut gdb = Gdb::start();
    gdb.run_all(&[&format!("file {}", program.display()), &format!("core-file {}", core.display())]);
    gdb.expect("frame", &["add (a=1, b=2)"]);
    gdb.expect("print total", &["= 123\n"]);
}

#[test]
fn thread_local_variables_of_the_program_and_its_libraries() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--no-record ./features load");
    gdb.run_all(&["set breakpoint pending on", "break remember"]);
    gdb.expect("continue", &["Breakpoint 1, remember ("]);
    gdb.expect_error("print remembered", &["Cannot find thread-local storage"]);
    gdb.run("break done");
    gdb.expect("continue", &["Breakpoint 2, done ("]);
    gdb.expect("print remembered", &["= 31\n"]);
    gdb.expect("print own", &["= 7\n"]);
    gdb.expect("print (int) close(-1)", &["= -1\n"]);
    gdb.expect("print (int) errno", &["= 9\n"]);
}

#[test]
fn no_hit_or_signal_of_any_thread_is_lost_or_doubled() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features-static threads");
    gdb.run_all(&["handle SIGUSR1 nostop print", "break hit"]);
    // A thread raises its first signal only after its first hit.
    assert!(!gdb.expect("continue", &["Breakpoint 1, hit ("]).contains("SIGUSR1"));
    gdb.expect("print own / 100", &["= 1\n"]);
    gdb.run_all(&["ignore 1 1000", "break done"]);
    assert_eq!(gdb.expect("continue", &["Breakpoint 2, done ("]).matches("received signal SIGUSR1").count(), 24);
    gdb.expect("info breakpoints 1", &["already hit 24 times"]);
    gdb.expect("print total", &["= 24\n"]);
    gdb.expect("print signals", &["= 24\n"]);
    gdb.expect("info threads", &["* 1 ", " done ("]);
    gdb.expect("info record", &["(0 gaps)"]);
}

#[test]
fn a_watchpoint_covers_threads_that_are_born_later() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--no-record ./features-static threads");
    gdb.run_all(&["handle SIGUSR1 noprint", "watch odd.value"]);
    gdb.expect("continue", &["hit Hardware watchpoint 1", "New value = 10", "work ("]);
    gdb.run("delete");
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn a_process_can_outlive_its_main_thread() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features-static leave-early");
    gdb.run("break done");
    gdb.expect("continue", &["Breakpoint 1, done ("]);
    gdb.expect("backtrace", &[" in outlive ("]);
    gdb.expect("continue", &["exited with code 05"]);
}

#[test]
fn children_of_fork_and_vfork_run_without_breakpoints() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features-static children");
    gdb.run("break add");
    gdb.expect("continue", &["Breakpoint 1, add (a=7, b=0)"]);
    gdb.expect("info record", &["(0 gaps)"]);
    gdb.expect("continue", &["exited with code 07"]);
}

#[test]
fn detach_leaves_no_breakpoint_and_keeps_a_pending_signal() {
    let bench = Bench::take();
    let program = bench.start("exec ./features-static idle-thread");
    program.wait_for_output("idle");
    let server = bench.serve("attach", &program.pid().to_string());
    bench.succeed(&format!("kill -USR1 {}", program.pid()));
    let mut gdb = bench.session(server);
    gdb.expect("info threads", &["\n  2  "]);
    gdb.run_all(&["set breakpoint always-inserted on", "break hit"]);
    gdb.expect("continue", &["received signal SIGUSR1"]);
    gdb.run("set var released = 1");
    gdb.expect("detach", &["detached]"]);
    assert_eq!(program.wait(), 11);
}

#[test]
fn a_program_that_has_been_deleted_can_be_debugged_and_decoded() {
    let bench = Bench::take();
    let program = bench.start("cp features-static doomed && exec ./doomed idle");
    program.wait_for_output("idle");
    bench.succeed("rm doomed");
    let mut gdb = bench.session(bench.serve("attach", &program.pid().to_string()));
    gdb.run_all(&["set var released = 1", "break hit"]);
    gdb.expect("continue", &["Breakpoint 1, hit ()"]);
    gdb.run("reverse-stepi");
    gdb.expect("info record", &["(0 gaps)", "Replay in progress"]);
    gdb.expect("kill", &["killed]"]);
    assert_eq!(program.wait(), 128 + 9);
}

#[test]
fn a_server_that_is_terminated_lets_its_process_go_unharmed() {
    let bench = Bench::take();
    let program = bench.start("exec ./features-static idle-thread");
    program.wait_for_output("idle");
    let server = bench.serve("attach", &program.pid().to_string());
    let mut gdb = bench.connect();
    plant_traps(&mut gdb);
    gdb.run("set var released = 1");
    bench.succeed(&format!("kill {}", server.pid()));
    assert_eq!((server.wait(), program.wait()), (0, 10));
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
        assert_in_order(&bench.succeed(&format!("netstat -ltn; kill {}", server.pid())), &[address]);
        assert_eq!(server.wait(), 0);
    }
}

#[test]
fn on_standard_io_the_program_keeps_off_the_protocol() {
    let bench = Bench::take();
    let server = bench.start(&format!(
        "exec nc -l -p {GUEST_PORT} -e sh -c 'exec etmdb run --stdio ./features-static idle 2>/tmp/errors'"
    ));
    bench.wait_for_listener();
    let mut gdb = bench.connect();
    gdb.run("set var released = 1");
    gdb.expect("continue", &["exited with code 012"]);
    gdb.quit();
    assert_eq!(server.wait(), 0);
    assert_in_order(&bench.succeed("cat errors"), &["\nidle\n"]);
}

#[test]
fn gdb_attaches_through_ssh_with_no_port_of_its_own() {
    let bench = Bench::take();
    let program = bench.start("exec ./features-static idle");
    program.wait_for_output("idle");
    // This runs Debian's Dropbear, for one connection. It lets in the guest's root, who has no password.
    let ssh_server = bench.start(&format!(
        "echo root::0:0::/tmp:/bin/sh >/etc/passwd; mkdir -p /etc/dropbear; libraries=lib/aarch64-linux-gnu; \
         exec nc -l -p {GUEST_PORT} -e /debian/$libraries/ld-linux-aarch64.so.1 \
         --library-path /debian/$libraries:/debian/usr/$libraries /debian/usr/sbin/dropbear -i -R -B"
    ));
    bench.wait_for_listener();
    let ssh = "ssh -F none -o BatchMode=yes -o IdentityAgent=none -o PubkeyAuthentication=no \
               -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
    let connect =
        format!("target remote | {ssh} -p {} root@127.0.0.1 etmdb attach --stdio {}", bench.port(), program.pid());
    let mut gdb = Gdb::start();
    gdb.expect(&connect, &["Recording ETM trace"]);
    gdb.run_all(&["break hit", "set var released = 1"]);
    gdb.expect("continue", &["Breakpoint 1, hit ("]);
    gdb.run("reverse-finish");
    gdb.expect("bt", &["#0  idle (", " in main ("]);
    gdb.run("delete");
    gdb.expect("detach", &["detached]"]);
    assert_eq!((program.wait(), program.output().as_str()), (10, "idle\n"));
    ssh_server.wait();
}

#[test]
fn an_attached_process_runs_on_when_gdb_goes_and_its_history_is_there_afterwards() {
    let bench = Bench::take();
    let program = bench.start("exec ./features-static idle");
    program.wait_for_output("idle");
    let server = bench.serve("attach", &program.pid().to_string());
    let mut first = bench.connect();
    first.run_all(&["set breakpoint always-inserted on", "break hit", "stepi 3"]);
    first.expect("info record", &["(0 gaps)"]);
    first.run("disconnect");

    let mut second = bench.connect();
    second.expect("info record", &["(1 gaps)"]);
    second.run_all(&["set var released = 1", "break hit", "stepi", "disconnect"]);
    assert_eq!(program.wait(), 10);

    let mut third = bench.session(server);
    third.expect("reverse-continue", &["recording was paused while no GDB was connected", END_OF_HISTORY]);
}

//! Fork, vfork and exec. Each test pins the process, so that an affinity which is not given back shows.

use crate::bench::{Bench, END_OF_HISTORY, Session, compiler};
use crate::guest::GUEST_PORT;
use crate::server::continue_until_ctrl_c;
use crate::support::gdb::Gdb;
use crate::support::{assert_in_order, succeed};

const FOLLOW_CHILD: &str = "set follow-fork-mode child";
const PENDING: &str = "set breakpoint pending on";
const ALWAYS_INSERTED: &str = "set breakpoint always-inserted on";
const FREE_CHILD: &str = "child: free, cpus 3, status 0.";

fn debug<'a>(bench: &'a Bench, arguments: &str) -> Session<'a> {
    // The shell stays for as long as any of the processes holds the pipe.
    let server = format!("etmdb run --listen 0.0.0.0:{GUEST_PORT} --cpus 0 ./family {arguments}");
    bench.session(bench.start(&format!("({server}; echo server $?.) 2>&1 | cat")))
}

/// Quits GDB, waits until every process has ended, and returns what they printed, which must have `last_words`.
#[track_caller]
fn finish(mut session: Session, last_words: &[&str]) -> String {
    let farewell = session.quit();
    for trouble in ["internal-error", "Remote connection closed", "Remote communication error"] {
        assert!(!farewell.contains(trouble), "{farewell}");
    }
    session.server.wait();
    let output = session.server.output();
    assert_in_order(&output, &["server 0."]);
    assert_in_order(&output, last_words);
    output
}

/// Continues to the stop that comes before the exit of a recorded process, and then to the exit itself.
#[track_caller]
fn continue_to_exit(gdb: &mut Gdb, how: &str) {
    gdb.expect("continue", &[&format!("The process {how}.")]);
    gdb.expect("continue", &[&format!("{how}]")]);
}

/// Goes from the past to the present, and from there to the exit.
#[track_caller]
fn leave_the_past_and_exit(gdb: &mut Gdb, how: &str) {
    gdb.run("delete");
    gdb.expect("continue", &[END_OF_HISTORY]);
    continue_to_exit(gdb, how);
}

#[test]
fn a_fork_is_caught_and_the_child_goes_free() {
    let bench = Bench::take();
    let mut gdb = debug(&bench, "fork");
    gdb.run_all(&["break both", "catch fork"]);
    let caught = gdb.run("continue");
    let child = caught.split_once("Catchpoint 2 (forked process ").expect(&caught).1.split(')').next().unwrap();
    gdb.expect("backtrace", &[" in by_fork ("]);
    gdb.expect("print $x0", &[&format!("= {child}\n")]);
    gdb.expect("continue", &[&format!("Detaching after fork from child process {child}"), "both (value=768)"]);
    gdb.expect("info record", &["(0 gaps)"]);
    gdb.run_all(&["break by_fork", "delete 1"]);
    gdb.expect("reverse-continue", &["Breakpoint 3, by_fork ("]);
    leave_the_past_and_exit(&mut gdb, "exited normally");
    finish(gdb, &[FREE_CHILD, "parent: traced, cpus 1, status 300."]);
}

#[test]
fn a_vfork_is_caught_and_the_past_does_not_hide_what_the_child_wrote() {
    let bench = Bench::take();
    let mut gdb = debug(&bench, "vfork ./successor");
    gdb.run_all(&["break both", "catch vfork"]);
    gdb.expect("continue", &["Catchpoint 2 (vforked process"]);
    gdb.expect("print $x0", &["= <unavailable>\n"]);
    gdb.expect("print shared", &["= 1\n"]);
    gdb.expect("continue", &["Detaching after vfork from child", "both (value=1280)"]);
    gdb.expect("info record", &["(0 gaps)"]);
    gdb.run("break reap");
    gdb.expect("reverse-continue", &["Breakpoint 3, reap ("]);
    gdb.expect("print shared", &["= 2\n"]);
    gdb.expect("kill", &["killed]"]);
    finish(gdb, &[]);
}

#[test]
fn steps_over_the_calls_are_of_one_instruction() {
    let bench = Bench::take();
    for (way, function) in [("fork", "_Fork"), ("vfork", "vfork")] {
        let mut gdb = debug(&bench, way);
        let step = |gdb: &mut Gdb, command, pieces: &[&str]| assert!(!gdb.expect(command, pieces).contains("SIGTRAP"));
        gdb.run(&format!("break {function}"));
        gdb.expect("continue", &["Breakpoint 1, "]);
        while !gdb.run("x/i $pc").contains("\tsvc\t") {
            step(&mut gdb, "stepi", &[]);
        }
        gdb.run("set $call = $pc");
        step(&mut gdb, "stepi", &["Detaching after"]);
        gdb.expect("print $pc - $call", &["= 4\n"]);
        step(&mut gdb, "reverse-stepi", &[]);
        gdb.expect("print $pc - $call", &["= 0\n"]);
        leave_the_past_and_exit(&mut gdb, "exited normally");
        finish(gdb, &["status 300."]);
    }
}

#[test]
fn the_child_of_a_fork_is_followed_and_recorded() {
    let bench = Bench::take();
    let mut gdb = debug(&bench, "fork");
    gdb.run_all(&[FOLLOW_CHILD, "break both", "hbreak describe"]);
    gdb.expect("continue", &["fork to child Thread", "both (value=0)"]);
    gdb.expect("continue", &["describe (who="]);
    gdb.expect("info record", &["(0 gaps)", "Pinned to CPU 0"]);
    gdb.expect("reverse-continue", &["both (value=0)"]);
    gdb.expect("backtrace", &[" in by_fork ("]);
    gdb.expect("reverse-continue", &["forked this one", END_OF_HISTORY]);
    leave_the_past_and_exit(&mut gdb, "exited with code 03");
    finish(gdb, &["child: traced, cpus 1", "parent: free, cpus 3, status 300."]);
}

#[test]
fn the_child_of_a_vfork_is_followed_into_its_program() {
    let bench = Bench::take();
    for way in ["vfork", "spawn"] {
        let mut gdb = debug(&bench, &format!("{way} ./successor"));
        gdb.run_all(&[FOLLOW_CHILD, PENDING, "break both", "break execve", "break second"]);
        if way == "vfork" {
            gdb.expect("continue", &["vfork to child Thread", "both (value=2)"]);
            gdb.expect("continue", &["execve ("]);
        } else {
            gdb.expect("continue", &["vfork to child Thread", "execve ("]);
        }
        let executed = ["Detaching vfork parent", "is executing new program: /tmp/successor", "second (value=3)"];
        gdb.expect("continue", &executed);
        gdb.run("break first");
        gdb.expect("reverse-continue", &["first (value=2)"]);
        leave_the_past_and_exit(&mut gdb, "exited with code 05");
        finish(gdb, &["parent: free, cpus 3, status 500."]);
    }
}

#[test]
fn the_parent_of_a_vfork_goes_on_however_its_child_ends() {
    let bench = Bench::take();
    let stop_in_child = || {
        let mut gdb = debug(&bench, "vfork");
        gdb.run_all(&[FOLLOW_CHILD, ALWAYS_INSERTED, "break both"]);
        gdb.expect("continue", &["both (value=2)"]);
        gdb
    };
    let mut gdb = stop_in_child();
    continue_to_exit(&mut gdb, "exited with code 03");
    finish(gdb, &["parent: free, cpus 3, status 300."]);

    for (ending, said, status) in [("detach", "detached]", "300"), ("kill", "killed]", "9")] {
        let mut gdb = stop_in_child();
        gdb.expect(ending, &["[Inferior 2 ", said]);
        gdb.run("detach inferiors 1");
        finish(gdb, &[&format!("parent: free, cpus 3, status {status}.")]);
    }
}

#[test]
fn after_an_exec_gdb_has_the_new_program_and_history_starts_there() {
    let bench = Bench::take();
    let go_back_to = |gdb: &mut Gdb, entry: &str| {
        gdb.run("break first");
        gdb.expect("reverse-continue", &["first (value=2)"]);
        gdb.expect("backtrace", &[" in main ("]);
        gdb.expect("reverse-continue", &["after an exec", END_OF_HISTORY, entry]);
        gdb.expect_error("record goto 1", &["No such instruction"]);
    };
    let mut entry = String::new();
    // One program has libraries to load, and the other lies where the old program did.
    for program in ["successor-pie", "successor"] {
        let mut gdb = bench.debug(&format!("./family exec ./{program}"));
        gdb.run_all(&[PENDING, "break second", "catch exec"]);
        let caught = format!("Catchpoint 2 (exec'd /tmp/{program}), ");
        let stop = gdb.expect("continue", &["is executing new program", &caught]);
        entry = stop.split_once(&caught).unwrap().1.lines().next().unwrap().into();
        gdb.expect("continue", &["second (value=3)"]);
        gdb.expect("info record", &["(0 gaps)"]);
        gdb.run("monitor record save /tmp/exec.etmdb");
        go_back_to(&mut gdb, &entry);
    }
    go_back_to(&mut bench.session(bench.serve("replay", "exec.etmdb")), &entry);
    assert_in_order(&bench.succeed("etmdb decode exec.etmdb --format calls"), &["execve", "first", "second"]);
}

#[test]
fn an_exec_can_start_an_aarch32_program() {
    let bench = Bench::take();
    let mut gcc = compiler("arm-linux-gnueabihf-gcc");
    succeed(gcc.args(["-g", "-static", "successor.c", "-o"]).arg(bench.share().join("32")));
    let mut gdb = bench.debug("--no-record ./family exec /share/32");
    gdb.run_all(&[PENDING, "break second"]);
    gdb.expect("continue", &["executing new program", "second (value=3)"]);
    gdb.expect("show architecture", &["\"arm"]);
    gdb.expect("continue", &["exited with code 05]"]);
}

#[test]
fn forks_by_several_threads_at_once_are_all_reported() {
    let bench = Bench::take();
    let mut gdb = debug(&bench, "crowd");
    gdb.run_all(&["break both", "catch fork", "catch vfork", "ignore 2 99", "ignore 3 99"]);
    gdb.expect("continue", &["Breakpoint 1, both (value=0)"]);
    gdb.expect("info breakpoints 2", &["already hit 6 times"]);
    gdb.expect("info breakpoints 3", &["already hit 6 times"]);
    finish(gdb, &[]);
}

#[test]
fn ctrl_c_stops_a_process_that_never_stops_forking() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--no-record ./family storm");
    gdb.run("tbreak storm");
    gdb.expect("continue", &["Temporary breakpoint 1, storm ("]);
    assert_in_order(&continue_until_ctrl_c(&bench, &mut gdb), &["Detaching after fork", "received signal SIGINT"]);
    gdb.run("set var calm = 1");
    gdb.expect("continue", &["exited normally]"]);
}

#[test]
fn keeping_both_processes_is_refused_until_one_is_let_go() {
    let bench = Bench::take();
    for (followed, kept, freed, stop, last_words) in [
        ("parent", 1, 2, "both (value=768)", FREE_CHILD),
        ("child", 2, 1, "both (value=0)", "parent: free, cpus 3, status 9."),
    ] {
        let mut gdb = debug(&bench, "fork");
        gdb.run_all(&[&format!("set follow-fork-mode {followed}"), "set detach-on-fork off", "break both"]);
        for _ in 0..2 {
            let refusal = gdb.expect("continue", &["`detach-on-fork off` is not supported", "`detach inferiors N`"]);
            assert!(!refusal.contains("SIGTRAP"));
        }
        gdb.expect(&format!("detach inferiors {freed}"), &["detached]"]);
        gdb.run(&format!("inferior {kept}"));
        gdb.expect("continue", &[stop]);
        gdb.expect("kill", &["killed]"]);
        finish(gdb, &[last_words]);
    }
}

#[test]
fn no_child_is_left_stopped_when_gdb_leaves_at_a_fork() {
    let bench = Bench::take();
    for way in ["fork", "vfork"] {
        let catch = |gdb: &mut Gdb| {
            gdb.run_all(&[ALWAYS_INSERTED, "break both", &format!("catch {way}")]);
            gdb.expect("continue", &[&format!("Catchpoint 2 ({way}ed process")]);
        };
        let mut gdb = debug(&bench, way);
        catch(&mut gdb);
        gdb.expect("detach", &["detached]"]);
        finish(gdb, &["parent: free, cpus 3, status 300."]);

        let mut gdb = debug(&bench, way);
        catch(&mut gdb);
        gdb.expect("kill", &["killed]"]);
        let output = finish(gdb, &[]);
        assert!(!output.contains("child:") && !output.contains("parent:"), "{output}");

        let server = bench.serve("run", &format!("./family {way}"));
        let mut first = bench.connect();
        catch(&mut first);
        first.run("disconnect");
        let mut second = Session { gdb: Gdb::connect(bench.port()), server };
        second.run("break both");
        second.expect("continue", &["both (value=768)"]);
        second.expect("monitor info record", &["(0 gaps)"]);
    }
}

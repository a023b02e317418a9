//! Fork, vfork and exec. Each test pins the process, so that an affinity which is not given back shows.

use std::process::Command;

use crate::bench::Bench;
use crate::server::PRESS_CTRL_C;
use crate::support::{assert_in_order, gdb, succeed};

const FOLLOW_CHILD: &str = "set follow-fork-mode child";
const PENDING: &str = "set breakpoint pending on";
const AT_START: &str = "No more reverse-execution history";
const FREE_CHILD: &str = "child: free, cpus 3, status 0.";

/// Returns what GDB printed, and what the programs did up to `last_words`.
fn debug(arguments: &str, commands: &[&str], last_words: &str) -> (String, String) {
    let bench = Bench::take();
    // The shell stays for as long as any of them holds the pipe.
    let server = bench.start(&format!(
        "(etmdb run --listen 0.0.0.0:{} --cpus 0 ./family {arguments}; echo server $?.) 2>&1 | cat",
        crate::guest::GUEST_PORT
    ));
    server.wait_for_output("Listening on");
    let transcript = bench.gdb(commands);
    println!("{transcript}");
    server.wait();
    let output = server.output();
    assert!(output.contains("server 0.") && output.contains(last_words), "{output}");
    for trouble in ["internal-error", "Remote connection closed", "Remote communication error", "SIGTRAP"] {
        assert!(!transcript.contains(trouble), "{transcript}");
    }
    (transcript, output)
}

#[test]
fn a_fork_is_caught_and_the_child_goes_free() {
    let commands = [
        "break both",
        "catch fork",
        "continue",
        "backtrace",
        "print $x0",
        "continue",
        "info record",
        "break by_fork",
        "delete 1",
        "reverse-continue",
        "delete",
        "continue",
        "continue",
        "continue",
    ];
    let (transcript, output) = debug("fork", &commands, "parent: traced, cpus 1, status 300.");
    let child = transcript.split_once("Catchpoint 2 (forked process ").unwrap().1.split(')').next().unwrap();
    let (result, detach) = (format!("$1 = {child}\n"), format!("Detaching after fork from child process {child}"));
    let expected = [" in by_fork ", &result, &detach, "both (value=768)", "(0 gaps)", "Breakpoint 3, by_fork"];
    assert_in_order(&transcript, &[&expected[..], &["exited normally]"]].concat());
    assert_in_order(&output, &[FREE_CHILD]);
}

#[test]
fn a_vfork_is_caught_and_the_past_does_not_hide_what_the_child_wrote() {
    let commands = [
        "break both",
        "catch vfork",
        "continue",
        "print $x0",
        "print shared",
        "continue",
        "info record",
        "break reap",
        "reverse-continue",
        "print shared",
        "kill",
    ];
    let (transcript, _) = debug("vfork ./successor", &commands, "");
    let caught = ["Catchpoint 2 (vforked process", "$1 = <unavailable>", "$2 = 1", "Detaching after vfork from child"];
    assert_in_order(&transcript, &[&caught[..], &["both (value=1280)", "(0 gaps)", "reap (", "$3 = 2"]].concat());
}

#[test]
fn steps_over_the_calls_are_of_one_instruction() {
    for (way, function) in [("fork", "_Fork"), ("vfork", "vfork")] {
        let to_call =
            "python exec('while \"svc\" not in gdb.execute(\"x/i $pc\", to_string=True): gdb.execute(\"stepi\")')";
        let commands =
            [&format!("break {function}"), "continue", to_call, "set $call = $pc", "stepi", "print $pc - $call"];
        let ending = ["reverse-stepi", "print $pc - $call", "delete", "continue", "continue", "continue"];
        let (transcript, _) = debug(way, &[&commands[..], &ending].concat(), "status 300.");
        assert_in_order(&transcript, &["Detaching after", "$1 = 4", "$2 = 0", "exited normally]"]);
    }
}

#[test]
fn the_child_of_a_fork_is_followed_and_recorded() {
    let commands = [
        FOLLOW_CHILD,
        "break both",
        "hbreak describe",
        "continue",
        "continue",
        "info record",
        "reverse-continue",
        "backtrace",
        "reverse-continue",
        "delete",
        "continue",
        "continue",
        "continue",
    ];
    let (transcript, output) = debug("fork", &commands, "parent: free, cpus 3, status 300.");
    let expected = [
        "fork to child Thread",
        "both (value=0)",
        "describe (who=",
        "(0 gaps)",
        "Pinned to CPU 0",
        "both (value=0)",
        " in by_fork ",
        "forked this one",
        AT_START,
        "exited with code 03]",
    ];
    assert_in_order(&transcript, &expected);
    assert_in_order(&output, &["child: traced, cpus 1"]);
}

#[test]
fn the_child_of_a_vfork_is_followed_into_its_program() {
    for way in ["vfork", "spawn"] {
        let start = [FOLLOW_CHILD, PENDING, "break both", "break execve", "break second", "continue"];
        let more = if way == "vfork" { &["continue"][..] } else { &[] };
        let rest = ["continue", "break first", "reverse-continue", "delete", "continue", "continue", "continue"];
        let commands = [&start[..], more, &rest].concat();
        let (transcript, _) = debug(&format!("{way} ./successor"), &commands, "parent: free, cpus 3, status 500.");
        let expected = [
            "vfork to child Thread",
            "execve (",
            "Detaching vfork parent",
            "is executing new program: /tmp/successor",
            "second (value=3)",
            "first (value=2)",
            "exited with code 05]",
        ];
        assert_in_order(&transcript, &expected);
    }
}

#[test]
fn the_parent_of_a_vfork_goes_on_however_its_child_ends() {
    for (ending, said, status) in [
        (&["continue", "continue"][..], "exited with code 03]", "300"),
        (&["detach", "detach inferiors 1"], "detached]", "300"),
        (&["kill", "detach inferiors 1"], "killed]", "9"),
    ] {
        let commands =
            [&[FOLLOW_CHILD, "set breakpoint always-inserted on", "break both", "continue"], ending].concat();
        let (transcript, _) = debug("vfork", &commands, &format!("parent: free, cpus 3, status {status}."));
        assert_in_order(&transcript, &["both (value=2)", said]);
    }
}

#[test]
fn after_an_exec_gdb_has_the_new_program_and_history_starts_there() {
    let commands = [
        PENDING,
        "break second",
        "catch exec",
        "continue",
        "continue",
        "info record",
        "monitor record save /tmp/exec.etmdb",
        "break first",
        "reverse-continue",
        "backtrace",
        "reverse-continue",
        "record goto 1",
    ];
    let bench = Bench::take();
    let assert_goes_back_to = |transcript: &str, entry: &str| {
        assert_in_order(
            transcript,
            &["first (value=2)", " in main ", "after an exec", AT_START, entry, "No such instr"],
        );
    };
    let mut entry = String::new();
    // One has libraries to load, and the other lies where the old program did.
    for program in ["successor-pie", "successor"] {
        let transcript = bench.debug(&format!("./family exec ./{program}"), &commands);
        let caught = format!("Catchpoint 2 (exec'd /tmp/{program}), ");
        assert_in_order(&transcript, &["is executing new program", &caught, "second (value=3)", "(0 gaps)"]);
        entry = transcript.split_once(&caught).unwrap().1.lines().next().unwrap().into();
        assert_goes_back_to(&transcript, &entry);
    }
    let replay = bench.serve("replay", "exec.etmdb");
    assert_goes_back_to(&bench.gdb(&commands[7..]), &entry);
    assert_eq!(replay.wait(), 0);
    assert_in_order(&bench.shell("etmdb decode exec.etmdb --format calls").1, &["execve", "first", "second"]);
}

#[test]
fn an_exec_can_start_an_aarch32_program() {
    let bench = Bench::take();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vm/programs/successor.c");
    succeed(
        Command::new("arm-linux-gnueabihf-gcc").args(["-g", "-static", source, "-o"]).arg(bench.share().join("32")),
    );
    let commands = [PENDING, "break second", "continue", "show architecture", "continue"];
    let transcript = bench.debug("--no-record ./family exec /share/32", &commands);
    assert_in_order(&transcript, &["executing new program", "second (value=3)", "\"arm", "exited with code 05]"]);
}

#[test]
fn forks_by_several_threads_at_once_are_all_reported() {
    let commands = ["break both", "catch fork", "catch vfork", "ignore 2 99", "ignore 3 99", "continue", "info break"];
    let (transcript, _) = debug("crowd", &commands, "");
    assert_in_order(&transcript, &["both (value=0)", "already hit 6 times", "already hit 6 times"]);
}

#[test]
fn ctrl_c_stops_a_process_that_never_stops_forking() {
    let commands = ["tbreak storm", "continue", PRESS_CTRL_C, "continue", "set var calm = 1", "continue"];
    let transcript = Bench::take().debug("--no-record ./family storm", &commands);
    assert_in_order(&transcript, &["Detaching after fork", "received signal SIGINT", "exited normally"]);
}

#[test]
fn keeping_both_processes_is_refused_until_one_is_let_go() {
    let start = ["set detach-on-fork off", "break both", "continue", "continue"];
    let refusals = ["`detach-on-fork off` is not supported", "`detach inferiors N`", "is not supported"];
    let commands = [&start[..], &["detach inferiors 2", "inferior 1", "continue", "kill"]].concat();
    let (transcript, _) = debug("fork", &commands, FREE_CHILD);
    assert_in_order(&transcript, &[&refusals[..], &["both (value=768)"]].concat());

    let commands = [&[FOLLOW_CHILD], &start[..], &["detach inferiors 1", "inferior 2", "continue", "kill"]].concat();
    let (transcript, _) = debug("fork", &commands, "parent: free, cpus 3, status 9.");
    assert_in_order(&transcript, &[&refusals[..], &["both (value=0)"]].concat());
}

#[test]
fn no_child_is_left_stopped_when_gdb_leaves_at_a_fork() {
    for way in ["fork", "vfork"] {
        let catch = ["set breakpoint always-inserted on", "break both", &format!("catch {way}"), "continue"];
        debug(way, &[&catch[..], &["detach"]].concat(), "parent: free, cpus 3, status 300.");
        let (_, output) = debug(way, &[&catch[..], &["kill"]].concat(), "");
        assert!(!output.contains("child:") && !output.contains("parent:"), "{output}");

        let bench = Bench::take();
        let server = bench.serve("run", &format!("./family {way}"));
        bench.gdb(&[&catch[..], &["disconnect"]].concat());
        let transcript = gdb::session(bench.port(), &["break both", "continue", "monitor info record"]);
        assert_in_order(&transcript, &["both (value=768)", "(0 gaps)"]);
        assert_eq!(server.wait(), 0);
    }
}

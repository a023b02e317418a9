//! `finish` in the past shows a result only if it is known, and the commands that look like it are left alone.

use std::process::Command;

use crate::commands::load_script_without_python;
use crate::cross::{Program, source};
use crate::harness::Session;
use crate::support::gdb::{self, Gdb};
use crate::support::{self, assert_in_order, quoted, succeed};

const UNKNOWN: &str = "has returned. Its result is not known here.";

/// Each function of results.c that has a result, and that result in the second round.
const RESULTS: [(&str, &str); 6] = [
    ("integer", "7"),
    ("real", "7"),
    ("imaginary", "1 + 7i"),
    ("in_x1", "{first = 1, second = 7}"),
    ("in_v3", "{parts = {1, 2, 3}, last = 7}"),
    ("through_x8", "{first = 1, second = 2, third = 7}"),
];

#[derive(Clone, Copy, PartialEq)]
enum Script {
    None,
    Plain,
    Python,
}

const SCRIPTS: [Script; 3] = [Script::None, Script::Plain, Script::Python];

fn results(flags: &[&str]) -> Program {
    Program::build("results.c", &[&["-O0"], flags].concat())
}

/// Returns the line of results.c that has this comment.
fn line(comment: &str) -> usize {
    std::fs::read_to_string(source("results.c")).unwrap().lines().position(|line| line.contains(comment)).unwrap() + 1
}

/// Runs the program, and goes back to the start of its first round, whose results are not known.
fn first_round(program: &Program, script: Script) -> Session {
    let mut gdb = program.serve().debug();
    match script {
        Script::None => {}
        Script::Plain => load_script_without_python(&mut gdb, program),
        Script::Python => {
            gdb.load_script();
        }
    }
    rewind(&mut gdb);
    gdb
}

fn rewind(gdb: &mut Gdb) {
    gdb.run_all(&["tbreak done", "continue", "break call_all", "reverse-continue", "reverse-continue", "delete"]);
}

fn enter(gdb: &mut Gdb, function: &str) {
    gdb.run(&format!("tbreak {function}"));
    gdb.expect("continue", &["Temporary breakpoint", &format!("{function} (")]);
}

#[track_caller]
fn expect_undisturbed(gdb: &mut Gdb, command: &str, pieces: &[&str]) {
    let answer = gdb.expect(command, pieces);
    assert!(!answer.contains(UNKNOWN) && !answer.contains("stopped"));
}

fn expect_no_results(gdb: &mut Gdb) {
    for (function, _) in RESULTS {
        enter(gdb, function);
        gdb.expect("finish", &[&format!("{function} {UNKNOWN}"), "call_all ("]);
    }
    assert_eq!(gdb.run("show values"), "");
}

#[test]
fn a_result_of_any_kind_is_shown_and_stored_only_if_it_is_known() {
    let program = results(&[]);
    for script in SCRIPTS {
        let mut gdb = first_round(&program, script);
        expect_no_results(&mut gdb);
        enter(&mut gdb, "nothing");
        expect_undisturbed(&mut gdb, "finish", &["call_all ("]);
        for (number, (function, result)) in (1..).zip(RESULTS) {
            enter(&mut gdb, function);
            expect_undisturbed(&mut gdb, "finish", &[&format!("Value returned is ${number} = {result}\n")]);
        }
    }
}

/// A script that prints the result of each call of a function, as a user's tracing script does.
const TRACER: &str = "python
class Return(gdb.FinishBreakpoint):
    def stop(self):
        print('result:', self.return_value)
class Call(gdb.Breakpoint):
    def stop(self):
        Return(internal=True)
end";

#[test]
fn a_finish_breakpoint_in_python_gets_a_result_only_if_it_is_known() {
    let program = results(&[]);
    for script in [Script::None, Script::Python] {
        let mut gdb = first_round(&program, script);
        for result in ["None\n", "7\n"] {
            enter(&mut gdb, "integer");
            gdb.run("python point = gdb.FinishBreakpoint(internal=True)");
            // GDB reports why it has no result as an exception.
            let stop = gdb.attempt("continue").text;
            assert_eq!(stop.contains("The result of the function is not known here"), result == "None\n");
            assert_in_order(&stop, &["reakpoint -", "call_all ("]);
            assert_eq!(gdb.run("python print(point.return_value)"), result);
            gdb.expect("print $x0", &[if result == "None\n" { "<unavailable>" } else { result }]);
            gdb.run_all(&["tbreak nothing", "continue", "finish"]);
        }
    }
}

#[test]
fn a_finish_breakpoint_that_is_made_on_the_way_gets_no_false_result_of_any_kind() {
    // `nothing` ends each round with another call of `integer`.
    let known: [_; 7] = std::array::from_fn(|index| RESULTS[index % RESULTS.len()].1);
    let unknown = known.map(|_| "None");
    for (flags, script, second_round) in
        [(&[][..], Script::None, known), (&[], Script::Python, known), (&["-mthumb"], Script::None, unknown)]
    {
        let mut gdb = first_round(&results(flags), script);
        gdb.run(TRACER);
        for (function, _) in RESULTS {
            gdb.run(&format!("python Call('{function}')"));
        }
        let answer = gdb.attempt("continue").text;
        let printed = Vec::from_iter(answer.lines().filter_map(|line| line.strip_prefix("result: ")));
        assert_eq!(printed, [unknown, second_round].concat());
    }
}

#[test]
fn no_result_is_shown_in_32_bit_code() {
    for (flags, script) in [(["-mthumb"], Script::None), (["-marm"], Script::None), (["-mthumb"], Script::Python)] {
        let program = results(&flags);
        let mut gdb = first_round(&program, script);
        // The breakpoint with the lowest address is inserted first, whichever was made last.
        gdb.run("break main");
        expect_no_results(&mut gdb);
        enter(&mut gdb, "nothing");
        expect_undisturbed(&mut gdb, "finish", &["call_all ("]);
        enter(&mut gdb, "integer");
        expect_undisturbed(&mut gdb, "advance done", &["call_all ("]);
    }
}

#[test]
fn other_commands_that_stop_at_a_return_address_are_left_alone() {
    let after = line("after integer");
    for flags in [&[][..], &["-static"]] {
        let program = results(flags);
        for script in [Script::None, Script::Python] {
            let mut gdb = first_round(&program, script);
            expect_undisturbed(&mut gdb, "next", &["after integer"]);
            for command in ["advance done".into(), format!("until {}", line("end of call_all")), "next 2".into()] {
                gdb.run_all(&["tbreak integer", "reverse-continue"]);
                expect_undisturbed(&mut gdb, &command, &[]);
                gdb.expect("frame", &["call_all ("]);
            }
            gdb.run_all(&["tbreak integer", "reverse-continue", &format!("break {after}")]);
            expect_undisturbed(&mut gdb, "continue", &["Breakpoint ", "after integer"]);
            for command in ["next", "step"] {
                gdb.run_all(&["tbreak integer", "reverse-continue"]);
                expect_undisturbed(&mut gdb, command, &["Breakpoint ", "after integer"]);
            }

            // GDB would read the result at a breakpoint of the user's too.
            gdb.run_all(&["tbreak integer", "reverse-continue"]);
            gdb.expect("finish", &[UNKNOWN]);
            gdb.run_all(&["delete", "tbreak integer", "reverse-continue", "set trust-readonly-sections on"]);
            gdb.expect("finish", &[UNKNOWN]);
            assert_eq!(gdb.run("show values"), "");
        }
    }
}

#[test]
fn finish_in_a_recursion_ends_in_the_right_frame() {
    let depth = |gdb: &mut Gdb| gdb.run("backtrace").matches("recurse (").count();
    let program = results(&[]);
    for script in [Script::None, Script::Python] {
        let mut gdb = first_round(&program, script);
        enter(&mut gdb, "recurse");
        enter(&mut gdb, "recurse");
        gdb.expect("finish", &[UNKNOWN]);
        assert_eq!(depth(&mut gdb), 1);

        // Each `finish` below starts on its own breakpoint.
        gdb.run_all(&["tbreak recurse", "reverse-continue"]);
        for left in [3, 2, 1] {
            gdb.expect("finish", &[UNKNOWN]);
            assert_eq!(depth(&mut gdb), left);
        }
        if script == Script::Python {
            gdb.run_all(&["tbreak recurse", "reverse-continue", "up 2"]);
            gdb.expect("finish", &[UNKNOWN]);
            assert_eq!(depth(&mut gdb), 1);
        }
        assert_eq!(gdb.run("show values"), "");
    }
}

#[test]
fn another_threads_return_to_the_same_address_does_not_end_finish() {
    let program = Program::build("rendezvous.c", &["-mthumb", "-O0", "-static", "-pthread"]);
    for thread in ["1", "2"] {
        let mut gdb = program.serve().debug();
        gdb.run_all(&["break done", "continue", "break both_are_in", "reverse-continue", "delete"]);
        gdb.run_all(&[&format!("thread {thread}"), "frame function meet"]);
        gdb.expect("finish", &[&format!("meet {UNKNOWN}"), "run ("]);
        gdb.expect("thread", &[&format!("Current thread is {thread} ")]);
    }
}

#[test]
fn a_result_is_guarded_when_only_gdb_has_the_types() {
    let program = results(&["-static"]);
    let symbols = program.path.with_extension("debug");
    std::fs::copy(&program.path, &symbols).unwrap();
    succeed(Command::new("aarch64-linux-gnu-strip").arg(&program.path));
    for script in [Script::None, Script::Python] {
        let server = program.serve();
        let mut gdb = Gdb::start();
        gdb.run_all(&[&format!("file {}", quoted(&symbols)), &gdb::target_remote(server.port)]);
        if script == Script::Python {
            gdb.load_script();
        }
        rewind(&mut gdb);
        enter(&mut gdb, "real");
        gdb.expect("finish", &[UNKNOWN]);
        if script == Script::Python {
            enter(&mut gdb, "real");
            gdb.expect("finish", &["Value returned is $1 = 7\n"]);
        }
    }
}

#[test]
fn a_front_end_gets_a_stop_with_no_result() {
    let program = results(&[]);
    for load in ["echo", concat!("source ", env!("CARGO_MANIFEST_DIR"), "/gdb/etmdb.py")] {
        let server = program.serve();
        let connect = gdb::target_remote(server.port);
        let commands = [
            load,
            &connect,
            "tbreak done",
            "continue",
            "break real",
            "reverse-continue",
            "reverse-continue",
            "finish",
            "continue",
            "finish",
            "quit",
        ];
        let mut mi = Command::new(gdb::program());
        mi.args(["-nx", "-batch", "--interpreter=mi"]).args(commands.iter().flat_map(|command| ["-ex", command]));
        let output = support::run(&mut mi).stdout;
        assert_in_order(
            &output,
            &[UNKNOWN, "*stopped", r#"func="call_all""#, r#"gdb-result-var="$1",return-value="7""#],
        );
    }
}

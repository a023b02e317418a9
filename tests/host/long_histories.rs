//! Histories that outgrow their bound, or that take long to go through.

use std::fs;
use std::process::Command;

use crate::commands::numbers;
use crate::cross::Program;
use crate::harness::{Server, etmdb, public_data};
use crate::support::gdb::Gdb;
use crate::support::{assert_in_order, run, succeed};

fn rounds() -> Program {
    Program::build("rounds.c", &["-O0", "-static"])
}

/// Runs a command of the script, and presses Ctrl-C as it sends the server `request`. Returns the answer.
#[track_caller]
fn interrupt_at(gdb: &mut Gdb, request: &str, command: &str) -> String {
    gdb.run(&format!(
        "python
import etmdb, os, signal
ask = etmdb.ask
def press_and_ask(request, *rest):
    if request.split()[0] == '{request}':
        os.kill(os.getpid(), signal.SIGINT)
    return ask(request, *rest)
etmdb.ask = press_and_ask
end"
    ));
    let answer = gdb.expect_error(command, &["Quit"]);
    gdb.run("python etmdb.ask = ask");
    answer
}

fn number_after(text: &str, label: &str) -> u64 {
    let (_, rest) = text.split_once(label).unwrap_or_else(|| panic!("{label:?} is missing from:\n{text}"));
    rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
}

/// Returns the backtrace and the instructions here, and then the instructions at the end of history.
fn here_and_at_the_end(gdb: &mut Gdb) -> [String; 4] {
    [
        gdb.expect("bt -frame-arguments none", &["mark ()", " in play (", " in main ("]),
        gdb.run("record instruction-history"),
        gdb.run("record goto end"),
        gdb.run("record instruction-history"),
    ]
}

#[test]
fn a_bounded_history_is_the_end_of_the_whole_with_its_numbers_and_its_callers() {
    let program = rounds();
    let saved = program.directory.path().join("saved");
    let forty_rounds = ["break mark", "continue", "continue 39", "delete"];

    let mut bounded = program.serve_with(&["--history-size", "128K", "--values", "off"]).debug();
    bounded.load_script();
    bounded.run_all(&forty_rounds);
    bounded.run(&format!("record save {}", saved.display()));
    let info = bounded.expect("info record", &["(0 gaps)", "History starts at", "history-size"]);
    let (first, kept) = (number_after(&info, "starts at instruction "), number_after(&info, "Recorded "));
    // A round is about 20 kB of trace.
    assert!((2..10).contains(&(40 * kept / (first + kept))), "{kept} of {}", first + kept);
    bounded.expect("reverse-continue", &["No more reverse-execution history"]);

    let mut whole = program.serve().debug();
    whole.load_script();
    whole.run_all(&forty_rounds);
    assert_eq!(number_after(&whole.run("info record"), "Recorded "), first - 1 + kept);
    whole.run(&format!("record goto {first}"));
    let expected = here_and_at_the_end(&mut whole);
    assert_eq!(here_and_at_the_end(&mut bounded), expected);

    let mut replayed = Server::replay(&saved).debug();
    replayed.expect("monitor info record", &[&format!("{first}. What came before")]);
    replayed.load_script();
    replayed.run("record goto begin");
    assert_eq!(here_and_at_the_end(&mut replayed), expected);
}

#[test]
fn the_newest_run_stays_whatever_the_bound_and_the_bound_can_be_raised() {
    let program = rounds();
    let mut gdb = program.serve_with(&["--values", "off"]).debug();
    gdb.load_script();
    gdb.expect("show record btrace etm history-size", &["history-size is default"]);
    gdb.expect_error("set record btrace etm history-size none", &["64K"]);
    gdb.run_all(&["set record btrace etm history-size 1", "break mark", "continue", "continue 3"]);
    let one_round = number_after(&gdb.expect("info record", &["History starts at"]), "Recorded ");

    gdb.run_all(&["set record btrace etm history-size default", "continue 2"]);
    let three_rounds = number_after(&gdb.run("info record"), "Recorded ");
    // The step over the breakpoint was a run of its own.
    assert_eq!(three_rounds + 1, 3 * (one_round + 1));
}

#[test]
fn a_recorder_drops_what_came_before_earlier_stops() {
    let program = rounds();
    let saved = program.directory.path().join("saved");
    let instructions = |options: &[&str]| {
        let mut recorder: Command = etmdb();
        program.environment(&mut recorder).args(["record", "--emulate", "--no-core", "-o"]).arg(&saved).args(options);
        run(recorder.arg("--").arg(&program.path).arg("interrupt"));
        let info: serde_json::Value =
            serde_json::from_str(&succeed(etmdb().args(["info", "--json"]).arg(&saved))).unwrap();
        (info["instructions"].as_u64().unwrap(), info["gaps"].clone(), info["threads"][0]["lost_before"][0].clone())
    };
    let (whole, bounded) = (instructions(&[]), instructions(&["--history-size", "128K", "--values", "off"]));
    assert!(bounded.0 > whole.0 / 20 && bounded.0 < whole.0 / 4, "{bounded:?} of {whole:?}");
    assert_eq!((bounded.1, bounded.2), (0.into(), "wrapped".into()));
}

/// Builds a program that runs some millions of instructions with no stop.
fn workload() -> Program {
    Program::build("../emulator/workload.c", &["-O2", "-static"]).with_args(&["1"])
}

#[test]
fn a_small_buffer_is_drained_unless_values_are_off() {
    let program = rounds();
    let info = |values| {
        let mut gdb = program.serve_with(&["--buffer-size", "8K", "--values", values]).debug();
        gdb.run_all(&["break mark", "continue"]);
        gdb.run("monitor info record")
    };
    let (on, off) = (info("on"), info("off"));
    assert!(on.contains("drained as it fills") && !on.contains("History starts"), "{on}");
    assert_in_order(&off, &["With values=off", "the trace buffer wrapped"]);
}

#[test]
fn a_run_with_no_stop_loses_whole_epochs_and_has_values_at_the_start_of_the_rest() {
    let program = workload();
    let saved = program.directory.path().join("saved");
    let mut gdb = program.serve_with(&["--history-size", "256K"]).debug();
    gdb.load_script();
    gdb.expect("continue", &["exited normally"]);
    gdb.expect("info record", &["(0 gaps)", "History starts at", "history-size"]);
    gdb.run("record goto begin");
    assert!(!gdb.run("info registers x19 x20 x21 x22 x23 x24 x25 x26 x27 x28 sp").contains("unavailable"));

    let mut recorder: Command = etmdb();
    program.environment(&mut recorder).args(["record", "--emulate", "--history-size", "256K", "-o"]).arg(&saved);
    succeed(recorder.arg("--").arg(&program.path).arg("1"));
    let mut replayed = Server::replay(&saved).debug();
    replayed.load_script();
    replayed.expect("info record", &["(0 gaps)", "History starts at", "history-size"]);
    replayed.run("record goto begin");
    assert!(!replayed.run("info registers x19 x20 x21 x22 x23 x24 x25 x26 x27 x28 sp").contains("unavailable"));
}

#[test]
fn changed_pages_count_against_the_bound_and_the_oldest_that_are_kept_are_right() {
    let program = Program::build("../values/churn.c", &["-O0", "-static"]).with_args(&["30000", "4"]);
    let mut gdb = program.serve_with(&["--history-size", "12M"]).debug();
    gdb.load_script();
    // Each call comes after a round in every page, and each edit ends an epoch. The trace alone would fit many times.
    gdb.run_all(&["break getppid", "continue"]);
    for _ in 0..12 {
        gdb.run_all(&["set variable digest += 1", "continue"]);
    }
    gdb.expect("info record", &["(0 gaps)", "History starts at", "history-size"]);
    gdb.run_all(&["delete", "record goto begin"]);
    gdb.expect("print done > 1024 && done < 12 * 1024", &["= 1"]);
    gdb.expect("print table[(done - 1) % pages * 512] == done - 1", &["= 1"]);
}

#[test]
#[ignore = "needs the public traces"]
fn a_long_listing_comes_in_pieces_and_ctrl_c_comes_between_them() {
    let mut gdb = Server::replay(&public_data("traces/bugfix-exact-match")).debug();
    gdb.load_script();
    for name in ["record instruction-history", "record function-call-history", "maintenance btrace packet-history"] {
        let in_pieces = gdb.run(&format!("{name} 5,5004"));
        assert_eq!(numbers(&in_pieces), Vec::from_iter(5..5005), "{name}");
        assert_eq!(numbers(&gdb.run(name)), Vec::from_iter(5005..5015), "{name}");
        assert!(gdb.run(&format!("monitor {name} 5,5004")) == in_pieces, "{name}");
    }
    let first_piece = interrupt_at(&mut gdb, "more", "record instruction-history 1,7000000");
    assert_eq!(numbers(&first_piece), Vec::from_iter(1..=2048));
    assert_eq!(numbers(&gdb.run("record instruction-history 9000,9000")), [9000]);
}

#[test]
#[ignore = "needs the public traces"]
fn functions_are_counted_in_pieces_and_ctrl_c_comes_between_them() {
    // This many copies have more instructions than `info record` counts at a time.
    const COPIES: usize = 19;
    let (one, many) = (public_data("traces/bugfix-exact-match"), tempfile::tempdir().unwrap());
    for file in one.read_dir().unwrap().map(Result::unwrap).filter(|file| file.path().is_file()) {
        let mut bytes = fs::read(file.path()).unwrap();
        if file.file_name() == "cstrace.bin" {
            bytes = [b"\xff\xff\xff\x7f".repeat(4), bytes].concat().repeat(COPIES);
        }
        fs::write(many.path().join(file.file_name()), bytes).unwrap();
    }
    // The listing numbers the functions in one pass.
    let calls = succeed(etmdb().arg("decode").arg(&one));
    let total = COPIES as u64 * number_after(calls.lines().rfind(|line| !line.starts_with('[')).unwrap(), "");

    let mut gdb = Server::replay(many.path()).debug();
    gdb.load_script();
    assert!(!interrupt_at(&mut gdb, "count", "record function-call-history").contains("\t??"));
    let answer = gdb.run("monitor record goto 1");
    assert!(answer.starts_with("The real stack pointer is not known") && answer.contains("\nTo see the new place"));

    let mut gdb = Server::replay(many.path()).debug();
    gdb.load_script();
    gdb.expect("info record", &["in at least", "not all counted"]);
    gdb.expect("record function-call-history", &[&format!("\n{total}\t??")]);
    gdb.expect("info record", &[&format!("instructions in {total} functions")]);
}

#[test]
fn ctrl_c_abandons_a_save_and_leaves_the_old_file() {
    let (program, place) = (rounds(), tempfile::tempdir().unwrap());
    let (old, new) = (place.path().join("old"), place.path().join("new"));
    let mut gdb = program.serve().debug();
    gdb.load_script();
    gdb.run(&format!("record save {}", old.display()));
    let earlier = fs::read(&old).unwrap();
    gdb.run_all(&["break mark", "continue"]);
    let answer = interrupt_at(&mut gdb, "save-begin", &format!("record save {}", old.display()));
    assert_in_order(&answer, &["Nothing was saved", "Quit"]);

    // A client that begins a save and then runs on must not get a core of two different moments.
    gdb.expect(&format!("monitor script save-begin {}", old.display()), &["etmdb ok"]);
    gdb.run("continue");
    gdb.expect("monitor script save-more", &["Nothing is being saved"]);

    gdb.expect(&format!("record save {}", new.display()), &["Saved the history and a core"]);
    assert!(fs::read(&old).unwrap() == earlier);
    assert_eq!(place.path().read_dir().unwrap().count(), 2);
    Server::replay(&new).debug().expect("bt", &["mark ()", " in main ("]);
}

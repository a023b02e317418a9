//! The server evaluates the conditions of breakpoints. GDB's own evaluation is the oracle.

use crate::cross::{Program, source};
use crate::harness::{Server, Session};
use crate::support::gdb::Gdb;

/// Breakpoints of conditions.c that the server can decide at every hit. Each holds at some turns and not at others.
const DECIDED: [&str; 12] = [
    "visit if i == -3",
    "visit if i > 2 || i <= -6",
    "visit if small < -100",
    "visit if large > 50000 && i != -1",
    "visit if i % 4 == -1 || i / 2 == 2",
    "visit if (unsigned) i >> 31 && !(i & 1)",
    "visit if current->next->tiny < -60 || items[1].byte == 236",
    "visit if current->next->next[1].half < -9000 || items[1].word == 3000",
    "visit if items[1].low == -2",
    "visit if items[1].middle > 1700",
    "visit if items[1].high == -10000000000 || items[1].high > 20000000000",
    "visit if items[1].wide > 3 && -i * 3 != 15",
];

/// Breakpoints whose conditions GDB cannot compile, or compiles wrongly, or fails to evaluate at some hits.
const UNDECIDED: [&str; 6] = [
    "visit if real > 1.2",
    "visit if (int) real == 2",
    "visit if items[1].ratio < -2",
    "visit if 12 / i == 4",
    "visit if i == 1 && nothing->byte",
    "visit if $_streq(\"a\", \"a\") && i == 2",
];

/// What a series of continues has shown.
#[derive(Default)]
struct Tour {
    /// The value of `turn` at each stop.
    turns: Vec<i64>,
    /// How many hits the server reported that GDB went on from by itself.
    false_hits: usize,
    packets: usize,
}

/// Repeats a command until it stops in `edge`.
fn tour(gdb: &mut Gdb, command: &str) -> Tour {
    let mut tour = Tour::default();
    loop {
        let answer = gdb.run(&format!("set debug remote 1\n{command}\nset debug remote 0"));
        tour.packets += answer.matches("Sending packet").count();
        tour.false_hits += answer.matches("swbreak:").count() - 1;
        if answer.contains("edge () at") {
            return tour;
        }
        tour.turns.push(gdb.run("output turn").trim().parse().unwrap());
    }
}

/// Stops at the first `edge`, and leaves breakpoint 1 there.
fn start(program: &Program, options: &[&str]) -> Session {
    let mut gdb = program.serve_with(options).debug();
    gdb.run_all(&["break edge", "continue"]);
    gdb
}

/// Goes from an `edge` at which the process is stopped to the next: live, back, and forward in the past.
fn three_tours(gdb: &mut Gdb) -> [Tour; 3] {
    let live = tour(gdb, "continue");
    gdb.run_all(&["stepi", "reverse-continue"]);
    let tours = [live, tour(gdb, "reverse-continue"), tour(gdb, "continue")];
    gdb.expect("continue", &["No more reverse-execution history"]);
    tours
}

/// Makes the same tours with the conditions evaluated by GDB and by the server, which must stop at the same turns.
/// Returns the server's.
fn compare<const N: usize>(gdb: &mut Gdb, breakpoints: &[&str], tours: impl Fn(&mut Gdb) -> [Tour; N]) -> [Tour; N] {
    let [by_gdb, by_server] = ["host", "target"].map(|evaluator| {
        gdb.run(&format!("set breakpoint condition-evaluation {evaluator}"));
        for breakpoint in breakpoints {
            gdb.run(&format!("break {breakpoint}"));
        }
        let tours = tours(gdb);
        gdb.run_all(&["delete", "break edge"]);
        tours
    });
    for (expected, found) in by_gdb.iter().zip(&by_server) {
        assert!(!expected.turns.is_empty(), "{breakpoints:?} never stop");
        assert_eq!(found.turns, expected.turns, "{breakpoints:?}");
    }
    by_server
}

fn false_hits(tours: &[Tour]) -> usize {
    tours.iter().map(|tour| tour.false_hits).sum()
}

/// Returns the location of the line of conditions.c that has this comment.
fn line_of(comment: &str) -> String {
    let text = std::fs::read_to_string(source("conditions.c")).unwrap();
    format!("conditions.c:{}", 1 + text.lines().position(|line| line.contains(&format!("/* {comment} */"))).unwrap())
}

fn agrees_with_gdb(optimisation: &str) {
    let program = Program::build("conditions.c", &[optimisation, "-static"]);
    let mut gdb = start(&program, &[]);
    for breakpoint in DECIDED {
        assert_eq!(false_hits(&compare(&mut gdb, &[breakpoint], three_tours)), 0, "{breakpoint}");
    }
    for breakpoint in UNDECIDED {
        compare(&mut gdb, &[breakpoint], three_tours);
    }
    for condition in ["below == -4", "below < -5", "below + 1L < 0", "(unsigned long) below >> 40"] {
        compare(&mut gdb, &[&format!("{} if {condition}", line_of("in formula"))], three_tours);
    }
}

#[test]
fn the_server_stops_where_gdb_would_without_optimisation() {
    agrees_with_gdb("-O0");
}

#[test]
fn the_server_stops_where_gdb_would_with_optimisation() {
    agrees_with_gdb("-O2");
}

#[test]
fn a_false_hit_on_a_load_exclusive_does_not_hold_up_the_program() {
    for flags in [&["-O0", "-static"][..], &["-O0", "-static", "-mthumb"], &["-O0", "-static", "-marm"]] {
        let program = Program::build("exclusive_count.c", flags);
        let mut gdb = program.serve_with(&[]).debug();
        gdb.run_all(&["break edge", "break *reserve if count == 100"]);
        gdb.expect("continue", &["edge ()"]);
        gdb.expect("print count", &["= 3\n"]);
    }
}

#[test]
fn a_reference_is_not_taken_for_its_address() {
    for optimisation in ["-O0", "-O2"] {
        let program = Program::build("references.cpp", &[optimisation, "-static"]);
        let mut gdb = start(&program, &[]);
        for breakpoint in ["visit if number == 3", "visit if number + 1 < 0", "visit if number > 3"] {
            compare(&mut gdb, &[breakpoint], three_tours);
        }
        for breakpoint in ["visit if pair.second == 2", "visit if count == 100003"] {
            assert_eq!(false_hits(&compare(&mut gdb, &[breakpoint], three_tours)), 0, "{breakpoint}");
        }
    }
}

#[test]
fn breakpoints_may_share_a_place() {
    let program = Program::build("conditions.c", &["-O0", "-static"]);
    let mut gdb = start(&program, &[]);
    let tours = compare(&mut gdb, &["visit if i == -2", "visit if i == 4", "caller if i == 0"], three_tours);
    assert_eq!((&tours[1].turns[..], false_hits(&tours)), (&[4, 0, -2][..], 0));
    assert_eq!(compare(&mut gdb, &["visit if i == -2", "visit"], three_tours)[1].turns.len(), 12);
    compare(&mut gdb, &["visit if i == -2", "visit if real > 2.2"], three_tours);

    // A condition that is changed while it is inserted is sent again. Only true hits are counted, or ignored.
    gdb.run_all(&["set breakpoint always-inserted on", "break visit if i == 100", "condition $bpnum i > 1"]);
    gdb.run("ignore $bpnum 2");
    assert_eq!(tour(&mut gdb, "continue").turns, [4, 5]);
    gdb.expect("info breakpoints $bpnum", &["already hit 4 times"]);
    gdb.run("condition $bpnum twice(i) == 6");
    assert_eq!(tour(&mut gdb, "continue").turns, [3]);
}

#[test]
fn a_false_condition_does_not_hide_a_breakpoint_of_gdbs_own() {
    let program = Program::build("conditions.c", &["-O0", "-static"]);
    for setting in ["confirm off", "trust-readonly-sections on", "breakpoint always-inserted on"] {
        let mut gdb = start(&program, &[]);
        gdb.run_all(&[&format!("set {setting}"), "tbreak caller if i == 2", "continue"]);
        for place in [&line_of("after the call"), "formula", "*formula"] {
            gdb.run(&format!("break {place} if turn == 100"));
        }
        // GDB waits at the return address, after the prologue, or at the entry. Live comes first, and then the past.
        for _ in 0..2 {
            gdb.expect("next", &["after the call"]);
            gdb.expect("reverse-next", &["formula(i);"]);
        }
        gdb.expect("step", &["formula (number=2)"]);
        if !setting.starts_with("breakpoint") {
            gdb.expect("reverse-finish", &["caller (i=2)"]);
            gdb.expect("step", &["formula (number=2)"]);
        }
        gdb.expect("finish", &["caller (i=2)"]);
    }
}

#[test]
fn false_hits_cost_no_packets() {
    let program = Program::build("conditions.c", &["-O2"]).with_args(&["1500"]);
    let mut gdb = start(&program, &[]);
    gdb.run("break visit if i == 0 || i == 1400");
    for (tour, turns) in three_tours(&mut gdb).iter().zip([[0, 1400], [1400, 0], [0, 1400]]) {
        assert_eq!((&tour.turns[..], tour.false_hits), (&turns[..], 0));
        assert!(tour.packets < 200, "{} packets", tour.packets);
    }
    gdb.expect("monitor info record", &["(0 gaps)"]);

    // A hit that GDB goes on from does not make it slow.
    gdb.run("ignore $bpnum 2");
    let ignored = tour(&mut gdb, "continue");
    assert_eq!((ignored.turns.len(), ignored.false_hits), (0, 2));

    // Nor does it when GDB reads no code from the server.
    gdb.run_all(&["set trust-readonly-sections on", "stepi", "reverse-continue", "ignore $bpnum 2"]);
    let ignored = tour(&mut gdb, "reverse-continue");
    assert_eq!((ignored.turns.len(), ignored.false_hits), (0, 2));
}

#[test]
fn the_loading_of_libraries_does_not_hand_a_condition_back_to_gdb() {
    let program = Program::build("conditions.c", &["-O2"]);
    let mut gdb = program.serve_with(&[]).debug();
    gdb.run_all(&["set trust-readonly-sections on", "break visit if i == 3"]);
    let answer = gdb.run("set debug remote 1\ncontinue\nset debug remote 0");
    let (_, after_loading) = answer.rsplit_once("qXfer:libraries-svr4:read::0,").unwrap();
    assert_eq!(after_loading.matches("swbreak:").count(), 1);
    gdb.expect("print i", &["= 3\n"]);
}

#[test]
fn a_watchpoint_comes_in_its_turn() {
    let program = Program::build("conditions.c", &["-O0", "-static"]);
    let mut gdb = start(&program, &[]);
    gdb.run_all(&["continue", "reverse-stepi"]);
    gdb.run_all(&["break visit if i == 2 || i == -5", "watch turn if turn == 0"]);
    for expected in ["visit (i=2,", "New value = 0", "visit (i=-5,"] {
        gdb.expect("reverse-continue", &[expected]);
    }
    for expected in ["New value = 0", "visit (i=2,"] {
        gdb.expect("continue", &[expected]);
    }
}

/// Goes back from the last `edge` of a history to the one before, and forward again.
fn two_tours(gdb: &mut Gdb) -> [Tour; 2] {
    [tour(gdb, "reverse-continue"), tour(gdb, "continue")]
}

#[test]
fn a_recording_is_searched_alike() {
    let program = Program::build("conditions.c", &["-O2", "-static"]);
    let saved = program.directory.path().join("saved.etmdb");
    start(&program, &[]).run_all(&["continue", "stepi", &format!("monitor record save {}", saved.display())]);
    let mut gdb = Server::replay(&saved).debug();
    gdb.run_all(&["break edge", "reverse-continue"]);
    for breakpoint in DECIDED {
        assert_eq!(false_hits(&compare(&mut gdb, &[breakpoint], two_tours)), 0, "{breakpoint}");
    }
}

#[test]
fn without_replay_a_hit_is_passed_only_where_inference_knows() {
    let program = Program::build("conditions.c", &["-O2", "-static"]);
    let mut gdb = start(&program, &["--values", "off"]);
    gdb.run_all(&["continue", "stepi", "reverse-continue"]);
    let tours = compare(&mut gdb, &["visit if i == -3"], two_tours);
    assert_eq!((&tours[0].turns[..], false_hits(&tours)), (&[-3][..], 0));

    // Nothing shows what this was before the edit.
    gdb.run_all(&["continue", "set var items[0].wide = 1", "break visit if items[0].wide == 7"]);
    gdb.expect("reverse-continue", &["edge ()"]);
    gdb.expect("reverse-continue", &["Error in testing", "Cannot access memory", "visit ("]);
}

#[test]
fn a_32_bit_process_is_judged_live_and_left_to_gdb_in_the_past() {
    let program = Program::build("conditions.c", &["-O0", "-static", "-mthumb"]);
    let mut gdb = start(&program, &[]);
    for breakpoint in DECIDED {
        let tours = compare(&mut gdb, &[breakpoint], |gdb| [tour(gdb, "continue")]);
        assert_eq!(false_hits(&tours), 0, "{breakpoint}");
    }
    gdb.run("break visit if i == 100");
    gdb.expect("reverse-continue", &["Error in testing", "visit ("]);
}

#[test]
fn each_thread_is_judged_by_its_own_values() {
    let program = Program::build("condition_threads.c", &["-O2", "-static", "-pthread"]);
    let breakpoint = "visit if who == 1 && count % 8 == 3 || who == 0 && count == 12";
    let mut gdb = start(&program, &[]);
    gdb.run(&format!("break {breakpoint}"));
    let live = tour(&mut gdb, "continue");
    assert_eq!((&live.turns[..], live.false_hits), (&[7, 23, 24, 39][..], 0));
    gdb.run_all(&["stepi", "delete", "break edge", "reverse-continue"]);
    let [back, forward] = compare(&mut gdb, &[breakpoint], two_tours);
    assert_eq!((&back.turns[..], back.false_hits), (&[39, 24, 23, 7][..], 0));
    assert_eq!(forward.turns, live.turns);
}

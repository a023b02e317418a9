//! Past values on a board. Recordings are replayed on the host, and compared with what the program wrote down.

use crate::bench::{Bench, debug_on_host, provoke};
use crate::notes::{compare, record_and_compare};
use crate::support::assert_in_order;

/// The line of `notes.c` that ends with this comment, as GDB names it.
fn line_of(comment: &str) -> String {
    let index = include_str!("programs/notes.c").lines().position(|line| line.ends_with(comment));
    format!("notes.c:{}", index.unwrap() + 1)
}

/// A host that keeps one of the board's CPUs waiting stretches the time between its timestamps, and so leaves more
/// orders open. No run may have a wrong value, and one must have 90% of the locked data.
fn assert_knows_locked_data(bench: &Bench) {
    provoke("90% of the locked data", || {
        let known = record_and_compare(bench, "", "locked 600");
        known.assert_at_least(99, 0);
        (known.shared * 100 >= known.calls * 90).then_some(())
    });
}

#[test]
fn one_thread_has_all_its_values_in_an_etr_and_a_trbe() {
    for board in ["", "--topology trbe"] {
        let known = record_and_compare(&Bench::take_with(board), "", "alone 60000");
        assert_eq!(known.gaps, 0);
        known.assert_at_least(100, 100);
    }
}

#[test]
fn values_are_known_from_an_attach_in_mid_run() {
    let bench = Bench::take();
    bench.succeed("touch hold");
    let program = bench.start("exec ./notes alone 60000");
    let recorder = bench.start(&format!("sleep 0.2; etmdb record -o notes.etmdb --pid {}", program.pid()));
    recorder.wait_for_output("For past values");
    bench.succeed("rm hold");
    assert_eq!((program.wait(), recorder.wait()), (0, 0));
    compare(&bench).assert_at_least(100, 100);
}

#[test]
fn values_carry_across_overflows() {
    let bench = Bench::take();
    bench.habits("overflow=2000");
    let known = record_and_compare(&bench, "", "alone 20000");
    assert!(known.gaps > 500, "{known:?}");
    known.assert_at_least(99, 99);
}

#[test]
fn a_small_etf_has_values_for_the_history_that_it_keeps() {
    record_and_compare(&Bench::take_with("--topology etf"), "", "alone 60000").assert_at_least(99, 99);
}

#[test]
fn a_program_that_reads_the_clock_and_seeds_a_table_from_it_keeps_its_values() {
    record_and_compare(&Bench::take(), "", "clock 20000").assert_at_least(99, 99);
}

#[test]
fn a_store_whose_index_is_from_the_clock_loses_only_its_table() {
    record_and_compare(&Bench::take(), "", "timing 10000").assert_at_least(99, 99);
}

#[test]
fn the_seconds_of_a_clock_are_known_and_so_is_a_tick_that_lasts_from_call_to_call() {
    let bench = Bench::take();
    record_and_compare(&bench, "", "seconds 2000").assert_at_least(99, 99);
    provoke("half of the ticks", || {
        let known = record_and_compare(&bench, "", "ticks 1000");
        (known.shared * 2 >= known.calls).then_some(())
    });
}

#[test]
fn threads_that_take_turns_have_all_their_values() {
    record_and_compare(&Bench::take(), "--mode exact", "locked 3000").assert_at_least(100, 100);
}

#[test]
fn private_and_locked_data_are_known_in_parallel() {
    assert_knows_locked_data(&Bench::take());
    assert_knows_locked_data(&Bench::take_with("--topology per-core"));
    // One order that nothing shows makes such a digest unknown until the next snapshot.
    record_and_compare(&Bench::take_with("--topology clusters"), "", "chained 600").assert_at_least(99, 0);
}

#[test]
fn threads_in_parallel_keep_their_values_across_overflows() {
    let bench = Bench::take_with("--topology per-core");
    bench.habits("overflow=50000");
    provoke("gaps with no atomic access or call in them", || {
        let known = record_and_compare(&bench, "", "apart 8000");
        assert!(known.gaps > 50, "{known:?}");
        (known.own * 100 >= known.calls * 99).then_some(())
    });
    // Many of these gaps hide a lock.
    bench.habits("overflow=2000");
    record_and_compare(&bench, "", "locked 300").assert_at_least(0, 0);
}

#[test]
fn threads_that_raise_the_rate_of_trace_do_not_wrap_the_buffer() {
    let bench = Bench::take();
    bench.habits("dense-timestamps");
    // A busy host can keep etmdb from pausing the process in time.
    provoke("a run with no gap", || (record_and_compare(&bench, "", "apart 6000").gaps == 0).then_some(()));
}

#[test]
fn timestamps_that_are_coarse_or_skewed_give_no_wrong_value() {
    let bench = Bench::take_with("--topology per-core");
    bench.habits("coarse-timestamps=480 skewed-timestamps=480");
    assert_knows_locked_data(&bench);
    bench.habits("coarse-timestamps=32000");
    record_and_compare(&bench, "", "locked 1000").assert_at_least(99, 0);
}

#[test]
fn a_race_between_two_cpus_is_unknown_and_both_accesses_are_named() {
    let bench = Bench::take_with("--topology per-core");
    let line = line_of("The race is here.");
    let answer = provoke("a race", || {
        record_and_compare(&bench, "", "racing 50000").assert_at_least(99, 0);
        let mut gdb = debug_on_host("replay", &bench.share().join("notes.etmdb"));
        gdb.load_script();
        gdb.run_all(&["break deposit", "reverse-continue"]);
        Some(gdb.run("record why balance")).filter(|answer| answer.contains("is unknown"))
    });
    assert_in_order(&answer, &["a race", "of thread", "in deposit", &line, "of thread", "in deposit", &line]);
}

#[test]
fn a_watchpoint_names_a_store_in_a_gap_and_frames_are_real_on_both_sides() {
    let bench = Bench::take();
    bench.habits("overflow=300");
    let mut gdb = bench.debug("./notes alone 2000");
    gdb.run_all(&["handle SIGUSR1 nostop noprint", "break done", "continue", "delete", "watch milestone"]);
    let (mut round, mut in_gaps) = (1999, 0);
    while round > 1800 {
        let stop = gdb.expect("reverse-continue", &[&format!("Old value = {round}\nNew value = ")]);
        let earlier: u32 = stop.split("New value = ").nth(1).unwrap().lines().next().unwrap().parse().unwrap();
        if stop.contains("inside the gap") {
            // One gap may hide several rounds.
            assert!(earlier < round, "{stop}");
            assert_in_order(&stop, &[&line_of("The milestone is stored.")]);
            gdb.expect("backtrace", &["alone (book=", "<notebooks>", " in start (", " in main ("]);
            in_gaps += 1;
        } else {
            assert_eq!(earlier, round - 1, "{stop}");
        }
        round = earlier;
    }
    assert!(in_gaps > 0);
}

#[test]
fn options_that_rule_out_replay_say_so() {
    let bench = Bench::take();
    let say = |options: &str| bench.succeed(&format!("etmdb record -o notes.etmdb {options} ./notes alone 10"));
    assert_in_order(&say(""), &["each system call stops its thread", "a core"]);
    assert!(!say("--values off").contains("past values"));
    for (options, name) in [("--kernel on", "kernel=on"), ("--filter note", "filter="), ("--scope cpu", "scope=cpu")] {
        assert_in_order(&say(options), &[&format!("With {name}, past values are known only near stops")]);
    }
}

//! The past that GDB is shown, against an independent single-step log of the same program.

use crate::bench::{Bench, END_OF_HISTORY};
use crate::stretches::stretches;
use crate::support::gdb::Gdb;

const PASS_SIGNAL: &str = "handle SIGUSR1 nostop noprint pass";

/// Stops in every way that a debugger can, on the way to `finish` in journey.c.
pub fn disturb_until_finish(gdb: &mut Gdb) {
    gdb.run("break *fibonacci");
    gdb.expect("continue", &["Breakpoint 1, fibonacci (n="]);
    gdb.expect("continue", &["Breakpoint 1, fibonacci (n="]);
    gdb.run("stepi 9");
    gdb.expect("continue", &["Breakpoint 1, fibonacci (n="]);
    gdb.run_all(&["delete", "hbreak *system_calls"]);
    gdb.expect("continue", &["Breakpoint 2, system_calls ("]);
    gdb.run("delete");
    // These steps go over system calls, and into the stop for the signal.
    gdb.expect("stepi 100", &["received signal SIGUSR1"]);
    gdb.expect("stepi", &["handler ("]);
    gdb.run("watch watched");
    gdb.expect("continue", &["New value = 10\n"]);
    gdb.run("delete");
    // These steps go through the vDSO and `sigreturn`.
    gdb.run("stepi 6");
    gdb.run("tbreak repeat");
    gdb.expect("continue", &["Temporary breakpoint 4, repeat ("]);
    gdb.run_all(&["next", "next", "break *finish"]);
    gdb.expect("continue", &["Breakpoint 5, "]);
    gdb.run("delete");
    // This halves the round trips of a walk back.
    gdb.run("set trust-readonly-sections on");
}

/// Returns where the log first has the current pc.
#[track_caller]
pub fn place_in(log: &[u64], gdb: &mut Gdb) -> usize {
    let pc: u64 = gdb.run("printf \"%lu\\n\", $pc").trim().parse().unwrap();
    log.iter().position(|&logged| logged == pc).expect("the log lacks the pc")
}

#[track_caller]
fn assert_visited(visited: &[u64], expected: &[u64]) {
    let common = visited.iter().rev().zip(expected.iter().rev()).take_while(|(a, b)| a == b).count();
    let (ours, theirs) = (visited.len(), expected.len());
    assert!(visited == expected, "{ours} visited and {theirs} logged pcs differ {common} from the end");
}

#[test]
fn run_has_every_instruction_once() {
    let bench = Bench::take();
    let log = bench.step_log("./journey");
    let mut gdb = bench.debug("./journey");
    disturb_until_finish(&mut gdb);
    let end = place_in(&log, &mut gdb);
    gdb.expect("info record", &[&format!("Recorded {end} instructions"), "(0 gaps)"]);
    assert_visited(&gdb.walk_back(), &log[..end]);
}

#[test]
fn a_buffer_that_wraps_keeps_the_tail_and_says_so() {
    let bench = Bench::take();
    let log = bench.step_log("./long-journey");
    let mut gdb = bench.debug("--values off --buffer-size 8192 ./long-journey");
    disturb_until_finish(&mut gdb);
    let end = place_in(&log, &mut gdb);

    // One or two of the tracer's 4 KiB sync periods survive, at about two instructions to a byte.
    gdb.run("record save /share/recording");
    let [kept] = &stretches(&bench.share().join("recording"), &[])[..] else { panic!("the history has a gap") };
    assert!((5_000..16_000).contains(&kept.len()), "{} instructions were kept", kept.len());
    assert_visited(kept, &log[end - kept.len()..end]);
    gdb.run_all(&["record goto begin", "stepi 20"]);
    assert_visited(&gdb.walk_back(), &kept[..20]);
    gdb.expect("reverse-stepi", &["the trace buffer wrapped", "buffer-size (now 8kB)", END_OF_HISTORY]);
}

#[test]
fn a_dynamic_program_is_traced_from_the_first_instruction_of_its_loader() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features plain");
    gdb.run_all(&["set $entry = $pc", "break done"]);
    gdb.expect("continue", &["Breakpoint 1, done ("]);
    gdb.expect("info record", &["(0 gaps)"]);
    gdb.run("break add");
    gdb.expect("reverse-continue", &["Breakpoint 2, add ("]);
    gdb.expect("reverse-continue", &[END_OF_HISTORY]);
    gdb.expect("print $pc == $entry", &["= 1\n"]);
}

#[test]
fn a_jump_through_a_wild_pointer_is_one_step_back() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features-static crash");
    gdb.expect("continue", &["SIGSEGV", "0x00000000dead0000"]);
    gdb.run("reverse-stepi");
    gdb.expect("x/i $pc", &["<jump+", "\tblr\t"]);
    gdb.expect("info record", &["(0 gaps)"]);
}

#[test]
fn the_past_is_read_only_and_replay_stops_where_the_process_is() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./journey");
    gdb.run("break *system_calls");
    gdb.expect("continue", &["Breakpoint 1, system_calls ("]);
    gdb.run_all(&["delete", "reverse-stepi 5"]);
    gdb.expect_error("set var watched = 99", &["Cannot access memory"]);
    gdb.expect_error("set var $x0 = 99", &["Could not write register"]);
    gdb.expect("print $cpsr", &["= [ EL=0 ", " C Z ]\n"]);
    gdb.expect("print $fpsr", &["= <unavailable>\n"]);
    gdb.expect("continue", &[END_OF_HISTORY]);
    gdb.expect("print $pc", &["<system_calls>"]);
    gdb.expect("print watched", &["= 0\n"]);
    gdb.expect("continue", &["received signal SIGUSR1"]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn patched_code_is_decoded_as_it_was_when_it_ran() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./journey");
    gdb.run(PASS_SIGNAL);
    for _ in 0..3 {
        gdb.run("tbreak *nothing");
        gdb.expect("continue", &[", nothing ("]);
    }
    // `ret` becomes `br x30`, for the last two of the four calls.
    gdb.run_all(&["set var *(unsigned *) nothing = 0xd61f03c0", "tbreak *finish"]);
    gdb.expect("continue", &["Temporary breakpoint 4, "]);
    gdb.expect("info record", &["(0 gaps)"]);
    gdb.run("break *nothing");
    for instruction in ["<nothing>:\tbr\tx30", "<nothing>:\tbr\tx30", "<nothing>:\tret"] {
        gdb.expect("reverse-continue", &["Breakpoint 5, nothing ("]);
        gdb.expect("x/i $pc", &[instruction]);
    }
}

#[test]
fn generated_code_is_a_gap_only_in_the_run_that_changed_it() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features-static generate");
    gdb.run("break done");
    gdb.expect("continue", &["Breakpoint 1, done ("]);
    gdb.expect("continue", &["Breakpoint 1, done ("]);
    gdb.expect("info record", &["(0 gaps)"]);
    gdb.expect("continue", &["Breakpoint 1, done ("]);
    gdb.expect("info record", &["(2 gaps)"]);
    gdb.expect("reverse-continue", &["may have changed while it was traced"]);
}

#[test]
fn a_library_can_be_revisited_after_it_is_unloaded() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features load");
    gdb.run("break done");
    gdb.expect("continue", &["Breakpoint 1, done ("]);
    gdb.expect("continue", &["Breakpoint 1, done ("]);
    gdb.expect("info record", &["(0 gaps)"]);
    gdb.run_all(&["delete", "set breakpoint pending on", "break remember"]);
    gdb.expect("reverse-continue", &["Breakpoint 2, remember ("]);
}

#[test]
fn tracing_survives_an_exec() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./features-static exec");
    gdb.expect("continue", &["is executing new program: /tmp/features-static", "SIGSEGV"]);
    gdb.run("reverse-stepi");
    gdb.expect("x/i $pc", &["\tblr\t"]);
    gdb.run("break execute");
    gdb.expect("reverse-continue", &["Breakpoint 1, execute ("]);
}

#[test]
fn the_backtrace_goes_through_the_vdso() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./journey");
    gdb.run_all(&[PASS_SIGNAL, "break *finish"]);
    gdb.expect("continue", &["Breakpoint 1, "]);
    gdb.run_all(&["delete", "break *__kernel_rt_sigreturn"]);
    gdb.expect("reverse-continue", &["Breakpoint 2,"]);
    gdb.expect("bt", &["#0  <signal handler called>", "system_calls ("]);
    gdb.run("reverse-stepi");
    gdb.expect("bt", &["#1  <signal handler called>", "system_calls ("]);
}

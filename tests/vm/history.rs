//! The past that GDB is shown, against an independent single-step log of the same program.

use crate::bench::Bench;
use crate::support::assert_in_order;
use crate::support::gdb::{WALK_BACK, visited_pcs};

/// Stops in every way that a debugger can, on the way to `finish` in journey.c.
const DISTURBANCES: &[&str] = &[
    "break *fibonacci",
    "continue",
    "continue",
    "stepi 9",
    "continue",
    "delete",
    "hbreak *system_calls",
    "continue",
    "delete",
    // Over system calls, and into the stop for SIGUSR1.
    "stepi 100",
    "stepi",
    "watch watched",
    "continue",
    "delete",
    // Through the vDSO and `sigreturn`.
    "stepi 6",
    "tbreak repeat",
    "continue",
    "next",
    "next",
    "break *finish",
    "continue",
    "delete",
    // Halves the round trips of the walk back.
    "set trust-readonly-sections on",
];

const STOPS: &[&str] =
    &["Breakpoint 1,", "Breakpoint 2,", "SIGUSR1", "New value = 10", "breakpoint 4,", "Breakpoint 5,"];

/// The log up to the pc that `print/x $pc` printed first, which the program reaches once.
fn before_stop<'a>(log: &'a [u64], transcript: &str) -> &'a [u64] {
    let digits = transcript.lines().find_map(|line| line.strip_prefix("$1 = 0x")).expect(transcript);
    let stop = u64::from_str_radix(digits, 16).unwrap();
    &log[..log.iter().position(|&pc| pc == stop).expect(transcript)]
}

#[track_caller]
fn assert_visited(transcript: &str, expected: &[u64]) {
    let visited = visited_pcs(transcript);
    let common = visited.iter().rev().zip(expected.iter().rev()).take_while(|(a, b)| a == b).count();
    let (ours, theirs) = (visited.len(), expected.len());
    assert!(visited == expected, "{ours} visited and {theirs} logged pcs differ {common} from the end:\n{transcript}");
}

#[test]
fn run_has_every_instruction_once() {
    let bench = Bench::take();
    let log = bench.step_log("./journey");
    let transcript = bench.debug("./journey", &[DISTURBANCES, &["print/x $pc", "info record", WALK_BACK]].concat());

    let expected = before_stop(&log, &transcript);
    assert_in_order(&transcript, STOPS);
    assert_in_order(&transcript, &[&format!("Recorded {} instructions", expected.len()), "(0 gaps)"]);
    assert_visited(&transcript, expected);
}

#[test]
fn attach_has_every_instruction_from_the_blocked_system_call_on() {
    let bench = Bench::take();
    let log = bench.step_log("./journey");
    assert_eq!(bench.shell("rm -f gate && mkfifo gate").0, 0);
    // Without randomisation, the vDSO is where steplog saw it.
    let program = bench.start("exec linux64 -R ./journey <>gate");
    let pid = program.pid();
    bench.shell(&format!(
        "until grep -q '^63 0x0 ' /proc/{pid}/syscall && grep -q journey /proc/{pid}/comm; do :; done"
    ));

    let server = bench.serve("attach", &format!("--no-record {pid}"));
    bench.shell("echo >gate");
    let first = ["x/i $pc", "record btrace etm sink=tmc_etr0"];
    let transcript = bench.gdb(&[&first, DISTURBANCES, &["print/x $pc", "info record", WALK_BACK, "detach"]].concat());

    let digits = transcript.lines().find_map(|line| line.strip_prefix("=> 0x")?.split(' ').next()).expect(&transcript);
    let start = log.iter().position(|&pc| Ok(pc) == u64::from_str_radix(digits, 16)).unwrap();
    assert_in_order(&transcript, &[&["svc"], STOPS, &["(0 gaps)"]].concat());
    assert_visited(&transcript, &before_stop(&log, &transcript)[start..]);
    assert_eq!((server.wait(), program.wait()), (0, 0));
}

#[test]
fn a_buffer_that_wraps_keeps_the_tail_and_says_so() {
    let bench = Bench::take();
    let log = bench.step_log("./long-journey");
    let last = ["print/x $pc", WALK_BACK];
    let transcript = bench.debug("--buffer-size 8192 ./long-journey", &[DISTURBANCES, &last].concat());

    // One or two of the tracer's 4 KiB sync periods survive, at about 8 bytes to an instruction.
    let kept = visited_pcs(&transcript).len();
    assert!((450..900).contains(&kept), "{kept} instructions were kept:\n{transcript}");
    let expected = before_stop(&log, &transcript);
    assert_visited(&transcript, &expected[expected.len() - kept..]);
    assert_in_order(&transcript, &["the trace buffer wrapped", "buffer-size (now 8kB)"]);
}

#[test]
fn a_dynamic_program_is_traced_from_the_first_instruction_of_its_loader() {
    let commands = [
        "set $entry = $pc",
        "break done",
        "continue",
        "info record",
        "break add",
        "reverse-continue",
        "reverse-continue",
        "print $pc == $entry",
    ];
    let expected = ["Breakpoint 1, done", "(0 gaps)", "Breakpoint 2, add", "No more reverse", "$1 = 1"];
    assert_in_order(&Bench::take().debug("./features plain", &commands), &expected);
}

#[test]
fn a_jump_through_a_wild_pointer_is_one_step_back() {
    let commands = ["continue", "reverse-stepi", "x/i $pc", "info record"];
    let transcript = Bench::take().debug("./features-static crash", &commands);
    assert_in_order(&transcript, &["SIGSEGV", "0x00000000dead0000", "<jump+", "blr", "(0 gaps)"]);
}

#[test]
fn the_past_is_read_only_and_replay_stops_where_the_process_is() {
    let commands = [
        "break *system_calls",
        "continue",
        "delete",
        "reverse-stepi 5",
        "set var watched = 99",
        "set var $x0 = 99",
        "print $cpsr",
        "continue",
        "print $pc",
        "print watched",
        "continue",
        "continue",
    ];
    let expected = [
        "Cannot access memory",
        "$1 = <unavailable>",
        "No more reverse",
        "<system_calls>",
        "$3 = 0",
        "SIGUSR1",
        "exited normally",
    ];
    assert_in_order(&Bench::take().debug("./journey", &commands), &expected);
}

#[test]
fn patched_code_is_decoded_as_it_was_when_it_ran() {
    let commands = [
        "tbreak *nothing",
        "continue",
        "tbreak *nothing",
        "continue",
        "tbreak *nothing",
        "continue",
        // `ret` becomes `br x30`.
        "set var *(unsigned *) nothing = 0xd61f03c0",
        "tbreak *finish",
        "continue",
        "info record",
        "break *nothing",
        "reverse-continue",
        "reverse-continue",
        "x/i $pc",
        "reverse-continue",
        "x/i $pc",
    ];
    let transcript = Bench::take().debug("./journey", &[&["handle SIGUSR1 nostop noprint"], &commands[..]].concat());
    assert_in_order(&transcript, &["(0 gaps)", "<nothing>:\tbr\tx30", "<nothing>:\tret"]);
}

#[test]
fn generated_code_is_a_gap_only_in_the_run_that_changed_it() {
    let commands = ["break done", "continue", "continue", "info record", "continue", "info record", "reverse-continue"];
    let transcript = Bench::take().debug("./features-static generate", &commands);
    assert_in_order(&transcript, &["(0 gaps)", "(2 gaps)", "may have changed while it was traced"]);
}

#[test]
fn a_library_can_be_revisited_after_it_is_unloaded() {
    let commands = [
        "break done",
        "continue",
        "continue",
        "info record",
        "delete",
        "set breakpoint pending on",
        "break remember",
        "reverse-continue",
    ];
    assert_in_order(&Bench::take().debug("./features load", &commands), &["(0 gaps)", "Breakpoint 2, remember ("]);
}

#[test]
fn tracing_survives_an_exec() {
    let commands = ["continue", "reverse-stepi", "x/i $pc", "break execute", "reverse-continue"];
    let expected = ["is executing new program: /tmp/features-static", "SIGSEGV", "blr", "Breakpoint 1, execute"];
    assert_in_order(&Bench::take().debug("./features-static exec", &commands), &expected);
}

#[test]
fn the_backtrace_goes_through_the_vdso() {
    let bench = Bench::take();
    let commands = [
        "handle SIGUSR1 nostop noprint pass",
        "break *finish",
        "continue",
        "delete",
        "break *__kernel_rt_sigreturn",
        "reverse-continue",
        "bt",
        "reverse-stepi",
        "bt",
    ];
    let transcript = bench.debug("./journey", &commands);
    assert_in_order(
        &transcript,
        &[
            "Breakpoint 2,",
            "#0  <signal handler called>",
            "system_calls",
            "#1  <signal handler called>",
            "system_calls",
        ],
    );
}

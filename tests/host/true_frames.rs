//! What GDB's unwinder needs is never shown as data, and frames are where they really were.

use std::fs;

use serde_json::Value;

use crate::cross::Program;
use crate::harness::{Server, etmdb, samples};
use crate::support::gdb::{Gdb, target_remote};
use crate::support::{self, quoted};

const SMASHED: &str = "0x4141414141414141";
const ARTIFICIAL: &str = "The real stack pointer is not known here.";

/// Returns the functions of the backtrace, innermost first.
pub fn functions(gdb: &mut Gdb) -> Vec<String> {
    let backtrace = gdb.run("backtrace 20");
    let frames = backtrace.lines().filter(|line| line.starts_with('#'));
    frames.map(|line| line.split(" (").next().unwrap().rsplit(' ').next().unwrap().into()).collect()
}

/// Connects a GDB that reads its own copy of the program, and so has none of the server's unwind tables.
pub fn with_own_file(program: &Program, server: &Server) -> Gdb {
    let mut gdb = Gdb::start();
    gdb.run_all(&[&format!("file {}", quoted(&program.path)), &target_remote(server.port)]);
    gdb
}

pub fn record(program: &Program, options: &[&str]) -> Server {
    let recording = program.directory.path().join("recording");
    let mut command = etmdb();
    program.environment(&mut command).args(["record", "--emulate", "-o"]).arg(&recording).args(options);
    support::run(command.arg(&program.path).args(&program.args));
    Server::replay(&recording)
}

fn smashing() -> Program {
    Program::build("accidents.c", &["-O0", "-static", "-fno-stack-protector"]).with_args(&["smash"])
}

/// Goes back to `overrun`, after it has overwritten the frame record of `victim`.
fn back_to_the_overrun(gdb: &mut Gdb) {
    gdb.run_all(&["tbreak leaf", "ignore $bpnum 1", "reverse-continue", "delete"]);
    assert_eq!(functions(gdb), ["leaf", "overrun", "victim", "main"]);
    gdb.run("up");
}

#[test]
fn a_smashed_stack_has_its_true_bytes_and_its_true_backtrace_at_once() {
    let program = smashing();
    for has_script in [false, true] {
        let server = program.serve();
        let mut gdb = with_own_file(&program, &server);
        if has_script {
            gdb.load_script();
        }
        gdb.run_all(&["tbreak overrun", "continue", "set $bytes = &bytes", "continue"]);
        back_to_the_overrun(&mut gdb);
        gdb.expect("print &bytes == $bytes", &[" = 1\n"]);
        assert_eq!(gdb.run("x/5gx bytes").matches(SMASHED).count(), 5);
        gdb.expect("print/x *(long *)bytes@5", &[&format!("{{{}}}", [SMASHED; 5].join(", "))]);
        assert_eq!(functions(&mut gdb), ["leaf", "overrun", "victim", "main"]);
    }
}

#[test]
fn a_recording_shows_no_return_address_where_a_stack_was_smashed() {
    let program = smashing();
    for options in [&[][..], &["--no-core"]] {
        let mut gdb = record(&program, options).debug();
        back_to_the_overrun(&mut gdb);
        for word in 2..5 {
            let answer = gdb.attempt(&format!("x/gx bytes + 8 * {word}"));
            assert!(answer.text.contains(SMASHED) || answer.text.contains("Cannot access memory"), "{}", answer.text);
        }
        let has_core = options.is_empty();
        assert_eq!(gdb.run("monitor info record").contains(ARTIFICIAL), !has_core);
        gdb.run_all(&["monitor record goto end", "maintenance flush register-cache", "reverse-stepi"]);
        let link = gdb.run("print/x $x30");
        assert!(link.contains(SMASHED) || link.contains("<unavailable>"), "{link}");
    }
}

#[test]
fn a_smashed_link_register_is_shown_and_the_callers_come_from_the_script_or_as_text() {
    let program = smashing();
    let mut gdb = program.serve().debug();
    gdb.run("continue");
    gdb.expect("reverse-stepi", &["the debugger cannot unwind", "#0 ", " in victim at ", "#1 ", " in main at "]);
    gdb.expect("print/x $x30", &[SMASHED]);
    gdb.expect("print/x $x29", &[SMASHED]);
    gdb.expect("monitor record backtrace 2", &["#0 ", " in victim at ", "#1 ", " in main at ", "More frames follow"]);
    gdb.expect_error("monitor record backtrace many", &["'many' is not a number of frames."]);

    let mut gdb = program.serve().debug();
    gdb.load_script();
    gdb.run_all(&["continue", "reverse-stepi"]);
    gdb.expect("print/x $x30", &[SMASHED]);
    assert_eq!(functions(&mut gdb), ["victim", "main"]);
}

#[test]
fn a_watchpoint_on_a_return_address_shows_the_store_that_smashed_it() {
    let mut gdb = smashing().serve().debug();
    gdb.run_all(&["tbreak victim", "continue", "set $slot = (char *)$x29 + 8", "continue", "reverse-stepi"]);
    gdb.run("watch -l *$slot");
    gdb.expect("reverse-continue", &["Old value = 65 'A'", "New value = ", "fill ("]);
    assert_eq!(functions(&mut gdb), ["fill", "overrun", "victim", "main"]);
}

#[test]
fn frames_have_their_real_addresses_after_the_program_has_exited() {
    for flags in [&["-O0", "-static", "-pthread"], &["-O2", "-pie", "-pthread"]] {
        let mut gdb = Program::build("whereabouts.c", flags).serve().debug();
        gdb.run_all(&["continue", "break look"]);
        for value in (1..=5).rev() {
            assert!(!gdb.expect("reverse-continue", &["look ("]).contains(ARTIFICIAL));
            gdb.run_all(&["set $pointer = pointer", "up"]);
            gdb.expect("print local", &[&format!(" = {value}\n")]);
            gdb.expect("print &local == $pointer", &[" = 1\n"]);
        }
    }
}

#[test]
fn a_step_into_longjmp_shows_its_true_argument() {
    let mut gdb = Program::build("whereabouts.c", &["-O0", "-static", "-pthread"]).serve().debug();
    gdb.run_all(&["continue", "tbreak *((char *)longjmp + 4)", "reverse-continue", "reverse-stepi"]);
    gdb.expect("print $x0 == &escape", &[" = 1\n"]);
}

#[test]
fn the_advice_after_a_jump_leaves_nothing_of_the_old_stack() {
    let mut gdb = Program::build("whereabouts.c", &["-O0", "-static", "-pthread"]).serve().debug();
    gdb.run_all(&["break look", "continue", "continue", "continue", "reverse-continue", "reverse-continue"]);
    gdb.run_all(&["monitor bookmark", "continue", "continue", "backtrace full"]);
    let answer = gdb.run("monitor goto-bookmark 1");
    let advice = answer.split_once("To see the new place: ").unwrap().1.replace("and then ", "");
    gdb.run_all(&Vec::from_iter(advice.trim_end().trim_end_matches('.').split(", ")));
    gdb.expect("backtrace", &["holder (value=1)", " in main ("]);
}

#[test]
fn gdb_shows_one_place_or_the_other_after_a_jump_and_never_a_mixture() {
    let mut gdb = Program::build("stores.c", &["-O0", "-static"]).serve().debug();
    gdb.run_all(&["tbreak middle", "continue", "monitor bookmark", "tbreak done", "continue"]);
    gdb.expect("monitor goto-bookmark 1", &["GDB shows the old place until it resumes."]);
    gdb.expect("print value", &[" = 1\n"]);
    assert_eq!(functions(&mut gdb), ["done", "main"]);
    gdb.run("stepi");
    gdb.expect("print value", &[" = 3\n"]);

    gdb.run("monitor record goto end");
    gdb.expect("print value", &[" = 3\n"]);
    gdb.expect_error("set var value = 9", &[]);
    gdb.run("maintenance flush register-cache");
    gdb.expect("print value", &[" = 1\n"]);

    gdb.run_all(&["tbreak middle", "reverse-continue", "monitor record stop"]);
    gdb.expect_error("print value", &["Cannot access memory"]);
    gdb.run("maintenance flush register-cache");
    gdb.expect("print value", &[" = 1\n"]);
}

#[test]
fn arriving_at_artificial_addresses_is_said_once() {
    let samples = samples();
    let server =
        Server::start("replay", |command| command.arg(samples.join("ledger.perf.data")).arg("--sysroot").arg(&samples));
    let mut gdb = server.debug();
    gdb.run("break rename_account");
    gdb.expect("reverse-continue", &[ARTIFICIAL, "rename_account ("]);
    assert!(!gdb.expect("reverse-continue", &["rename_account ("]).contains(ARTIFICIAL));
}

#[test]
fn a_function_that_gdb_cannot_scan_is_never_its_own_caller() {
    // With these flags, the file has a `.debug_frame` of its own, which says nothing of the function.
    let program =
        Program::build("unscannable.c", &["-O0", "-static", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables"]);
    let into_the_past = ["tbreak done", "continue", "reverse-stepi", "reverse-stepi"];

    let mut gdb = program.serve().debug();
    gdb.run_all(&into_the_past[..2]);
    assert_eq!(functions(&mut gdb), ["done", "callback", "relay", "main"]);
    gdb.run_all(&["reverse-finish"]);
    assert_eq!(functions(&mut gdb), ["callback", "relay", "main"]);

    let server = program.serve();
    let mut gdb = with_own_file(&program, &server);
    gdb.run_all(&into_the_past);
    assert_eq!(functions(&mut gdb), ["callback"]);
    gdb.expect("monitor record backtrace", &[" in callback ", " in relay", " in main "]);
    gdb.load_script();
    gdb.run("reverse-stepi");
    assert_eq!(functions(&mut gdb), ["callback", "relay", "main"]);
}

#[test]
fn frames_that_an_exception_or_longjmp_has_left_are_no_callers_in_a_report() {
    for arguments in [&["throw"][..], &[]] {
        let program = Program::build("caught.cpp", &["-O0"]).with_args(arguments);
        let recording = program.directory.path().join("recording");
        let mut gdb = program.serve_with(&["--no-record"]).debug();
        gdb.run_all(&["tbreak fail", "continue", "monitor record btrace etm", "continue"]);
        gdb.run(&format!("monitor record save {}", recording.display()));
        // Without its core, the trace alone gives the callers.
        let mut bytes = fs::read(&recording).unwrap();
        let core_name = bytes.chunks(512).position(|block| block.starts_with(b"core\0")).unwrap();
        bytes.truncate(512 * core_name);
        fs::write(&recording, bytes).unwrap();

        let report = support::succeed(etmdb().args(["report", "--json"]).arg(&recording));
        let report: Value = serde_json::from_str(&report).unwrap();
        let frames = report["backtrace"].as_array().unwrap().iter().map(|frame| frame["function"].as_str().unwrap());
        assert_eq!(Vec::from_iter(frames), ["later()", "serve()"]);
    }
}

#[test]
fn a_thread_with_no_history_shows_the_time_that_the_others_are_at() {
    let mut gdb = Program::build("idle.c", &["-O0", "-static", "-pthread"]).serve_with(&["--no-record"]).debug();
    gdb.run_all(&["tbreak begin", "continue", "monitor record btrace etm", "tbreak done", "continue"]);
    gdb.run_all(&["tbreak halfway", "reverse-continue", "thread 2"]);
    gdb.expect("print count", &[" = 1\n"]);
    gdb.expect("backtrace", &[" in idle ("]);
    gdb.run_all(&["thread 1", "continue", "thread 2"]);
    gdb.expect("print count", &[" = 2\n"]);
}

#[test]
fn a_thread_keeps_its_number_and_is_marked_until_the_clone_that_makes_it() {
    const UNBORN: &str = "not yet started";
    for flags in [&["-O0", "-static", "-pthread"][..], &["-O0", "-static", "-pthread", "-mthumb"]] {
        let mut gdb = Program::build("faulting_thread.c", flags).serve().debug();
        gdb.run_all(&["tbreak prepare", "continue", "thread 1", "tbreak main", "reverse-continue"]);
        gdb.expect("thread apply 2 monitor info record", &[UNBORN]);
        assert!(!gdb.run("info threads 1").contains(UNBORN));
        gdb.run_all(&["tbreak *clone", "continue"]);
        while !gdb.run("x/i $pc").contains("svc") {
            gdb.run("stepi");
        }
        gdb.expect("info threads 2", &[UNBORN]);
        gdb.run("stepi");
        assert!(!gdb.expect("info threads 2", &["clone"]).contains(UNBORN));
    }
}

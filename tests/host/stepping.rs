//! Source-level movement in the past, with no script, and the situations that users of `record btrace` expect to work.

use crate::cross::{Program, SYSROOT};
use crate::support::{assert_in_order, gdb};

const TO_THE_END: [&str; 3] = ["handle SIGUSR1 SIGUSR2 nostop noprint pass", "tbreak done", "continue"];

/// Prints the functions of the backtrace on one line.
const WHERE: &str = "python f = gdb.newest_frame(); names = []; \
                     exec('while f:\\n names.append(\"<signal>\" if f.type() == gdb.SIGTRAMP_FRAME else f.name() or \"??\"); f = f.older()'); \
                     print('[' + ' '.join(names) + ']', gdb.newest_frame().find_sal().line)";

fn from_the_end(program: &Program, commands: &[&str]) -> String {
    program.debug(&[&TO_THE_END[..], commands].concat())
}

/// The number of the line of a test program that holds `text`.
fn line(file: &str, text: &str) -> usize {
    let source = std::fs::read_to_string(crate::cross::source(file)).unwrap();
    source.lines().position(|line| line.contains(text)).unwrap() + 1
}

/// The lines that [`WHERE`] printed.
fn places(transcript: &str) -> Vec<&str> {
    transcript.lines().filter(|line| line.starts_with('[') && !line.starts_with("[Inferior")).collect()
}

#[test]
fn reverse_next_stays_in_main_over_every_kind_of_call() {
    for flags in [["-O0", "-pie"], ["-O2", "-static"]] {
        let program = Program::build("calls.c", &flags);
        let (first, last) = (line("calls.c", "begin();"), line("calls.c", "done();"));
        // The first line's own code may lie anywhere at -O2, so go by the call that it makes.
        let walk = format!(
            "python exec('while gdb.newest_frame().find_sal().line != {first}:\\n gdb.execute(\"reverse-next\"); gdb.execute(where)')"
        );
        let transcript = from_the_end(&program, &["reverse-finish", &format!("python where = {WHERE:?}"), &walk]);
        let mut lines = Vec::new();
        for place in places(&transcript) {
            lines.push(
                place.strip_prefix("[main] ").unwrap_or_else(|| panic!("{transcript}")).parse::<usize>().unwrap(),
            );
        }
        assert!((first..last).all(|line| lines.contains(&line)), "{transcript}");
    }
}

#[test]
fn reverse_next_over_a_recursive_call_stays_in_its_activation() {
    let program = Program::build("calls.c", &["-O0"]);
    let (call, after) = (line("calls.c", "int below = recurse"), line("calls.c", "return below * sink"));
    let stop = format!("break calls.c:{after}");
    let commands =
        [&stop, "reverse-continue", "reverse-continue", "delete", WHERE, "reverse-next", WHERE, "next", WHERE];
    let transcript = from_the_end(&program, &commands);
    let at = |line| format!("[recurse recurse main] {line}");
    assert_eq!(places(&transcript), [at(after), at(call), at(after)], "{transcript}");

    let commands = [gdb::LOAD_SCRIPT, &stop, "reverse-continue", "reverse-continue", "record goto call", WHERE];
    assert_eq!(places(&from_the_end(&program, &commands)), [format!("[recurse main] {call}")]);
}

#[test]
fn step_finish_until_and_advance_work_in_the_past() {
    let program = Program::build("calls.c", &["-O0"]);
    let at = |stack: &str, text| format!("[{stack}] {}", line("calls.c", text));
    let advance = format!("advance calls.c:{}", line("calls.c", "return sum;"));
    let commands = [
        ["tbreak with_arrays", "reverse-continue", "up", "down", WHERE].as_slice(),
        &["next", "next", "next", "step", WHERE],
        &["finish", WHERE],
        &["reverse-step", WHERE],
        &["reverse-finish", "until", "until", WHERE],
        &["reverse-next", "reverse-next", &advance, WHERE],
    ];
    let transcript = from_the_end(&program, &commands.concat());
    let expected = [
        at("with_arrays main", "int sum = 0;"),
        at("use with_arrays main", "memset(bytes"),
        at("with_arrays main", "sum += use"),
        format!("[use with_arrays main] {}", line("calls.c", "return leaf(bytes[0])") + 1),
        at("with_arrays main", "return sum;"),
        at("with_arrays main", "return sum;"),
    ];
    assert_eq!(places(&transcript), expected, "{transcript}");
}

#[test]
fn finish_shows_return_values_in_the_past_and_live() {
    let program = Program::build("calls.c", &["-O0"]);
    let commands = ["tbreak leaf", "reverse-continue", "finish"];
    assert_in_order(&from_the_end(&program, &commands), &["leaf (n=2)", "Value returned is $1 = 7\n"]);

    let live_finish = ["tbreak leaf", "continue", "finish", "tbreak done", "continue"];
    let scripted = program.debug(
        &[&[gdb::LOAD_SCRIPT], &live_finish[..], &commands, &["continue", "stepi", "show print finish"]].concat(),
    );
    assert_in_order(&scripted, &["Value returned is $1 = 1\n", "Value returned is $2 = 7\n", "`finish' is on"]);
    assert!(!scripted.contains("Warning"));
}

#[test]
fn a_wild_call_and_a_jump_to_zero_lead_back_to_the_caller() {
    for accident in ["wild", "null"] {
        let program = Program::build("accidents.c", &["-O2"]).with_args(&[accident]);
        let transcript = program.debug(&[
            "continue",
            "reverse-stepi",
            "x/i $pc",
            WHERE,
            "monitor info record",
            "reverse-finish",
            WHERE,
        ]);
        assert_in_order(&transcript, &["SIGSEGV", "blr", "[dispatch main]", "(0 gaps)", "[main]"]);
        assert!(!transcript.contains("artificial"), "{transcript}");
    }
}

#[test]
fn the_backtrace_before_a_smashed_return_is_the_true_one() {
    let program = Program::build("accidents.c", &["-O0", "-fno-stack-protector"]).with_args(&["smash"]);
    let transcript = program.debug(&[
        "continue",
        "reverse-stepi",
        "x/i $pc",
        WHERE,
        "monitor info record",
        "tbreak fill",
        "reverse-continue",
        WHERE,
    ]);
    assert_in_order(
        &transcript,
        &["414141414141", "ret", "[victim main]", "(0 gaps)", "are artificial", "[fill overrun victim main]"],
    );
}

#[test]
fn a_crash_in_a_handler_leads_back_through_the_signal_frame() {
    let program = Program::build("accidents.c", &["-O0", "-static"]).with_args(&["handler"]);
    let transcript = program.debug(&[
        TO_THE_END[0],
        "continue",
        "up",
        "print $sp",
        "reverse-stepi",
        WHERE,
        "print $sp",
        "print $1 == $2",
    ]);
    assert_in_order(&transcript, &["SIGSEGV", "[dispatch crash_in_handler <signal> ", " raise main]", "$3 = 1"]);
}

#[test]
fn history_that_starts_deep_takes_its_outer_frames_from_returns_and_the_real_stack() {
    let program = Program::build("calls.c", &["-O2", "-fomit-frame-pointer"]);
    let start = ["tbreak leaf", "continue", WHERE, "print $sp", "monitor record btrace etm"];
    let back = ["reverse-continue", WHERE, "print $sp == $1"];
    // Stopping in the first case before any of those frames has returned, and in the second after all have.
    for (stop, place) in [("stepi", "[leaf "), ("tbreak done", "[leaf ")] {
        let go = if stop == "stepi" { "stepi" } else { "continue" };
        let transcript = program.serve_with(&["--no-record"]).gdb(&[&start[..], &[stop, go], &back].concat());
        let places = places(&transcript);
        assert!(
            places[0].starts_with(place) && places[0].contains("recurse recurse recurse recurse main]"),
            "{transcript}"
        );
        assert_eq!(places[0], places[1], "{transcript}");
        assert_in_order(&transcript, &["$2 = 1"]);
    }
}

#[test]
fn after_a_gap_the_backtrace_does_not_guess() {
    let program = Program::build("calls.c", &["-O0"]);
    let commands = [
        "tbreak leaf",
        "continue",
        "stepi",
        "print tail_last(5)",
        "stepi",
        "monitor info record",
        "tbreak tail_last",
        "reverse-continue",
        WHERE,
        "reverse-continue",
    ];
    let transcript = program.debug(&commands);
    assert_in_order(
        &transcript,
        &["$1 = 17", "(2 gaps)", "crossed a gap", "the debugger moved the pc", "[tail_last", "crossed a gap"],
    );
    assert!(!places(&transcript)[0].contains("recurse"), "{transcript}");
}

#[test]
fn reverse_step_goes_through_lazy_binding_and_into_a_library_that_is_gone() {
    let program = Program::build("linking.c", &["-O0"]);
    let library = program.compile("plugin.c", "plugin.so", &["-g", "-shared", "-fPIC"]);
    let after_call = format!("tbreak linking.c:{}", line("linking.c", "dlclose(library)"));
    let commands = [
        &after_call,
        "reverse-continue",
        "reverse-step",
        WHERE,
        "tbreak callback",
        "reverse-continue",
        WHERE,
        "next",
        "next",
        WHERE,
        "continue",
        "info sharedlibrary plugin",
        "continue",
    ];
    let transcript = from_the_end(&program.with_args(&[&library]), &commands);
    assert_in_order(
        &transcript,
        &[
            "[plugin_entry visit main]",
            "[callback hidden plugin_entry visit main]",
            "plugin_entry visit main]",
            "exited normally",
        ],
    );
}

#[test]
fn the_lazy_resolver_and_stripped_code_with_no_tables_unwind() {
    let program = Program::build("linking.c", &["-O0"]);
    let flags = ["-O1", "-s", "-shared", "-fPIC", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables"];
    let library = program.compile("plugin.c", "plugin.so", &flags);
    let program = program.with_args(&[&library]);
    let commands = [
        "tbreak callback",
        "reverse-continue",
        WHERE,
        "tbreak *atoi",
        "continue",
        "reverse-stepi",
        "reverse-stepi",
        WHERE,
    ];
    let whole = ["[callback ?? plugin_entry visit main]", "[?? callback ?? plugin_entry visit main]"];
    assert_in_order(&from_the_end(&program, &commands), &whole);

    // A GDB that has its own copies of the files gets no tables from the server. It needs the script, or else stops.
    let with_own_files = |script: &str| {
        let server = program.serve_with(&[]);
        let search = format!("set solib-search-path {}", program.directory.path().display());
        let (file, target) =
            (format!("file {}", program.path.display()), format!("target remote 127.0.0.1:{}", server.port));
        gdb::run(
            &[&[script, &format!("set sysroot {SYSROOT}"), &search, &file, &target], &TO_THE_END[..], &commands]
                .concat(),
        )
    };
    assert_in_order(&with_own_files(gdb::LOAD_SCRIPT), &whole);
    assert_in_order(&with_own_files("echo"), &["[callback ??]", "[??]"]);
}

#[test]
fn remote_get_fetches_a_file_as_it_is() {
    let program = Program::build("calls.c", &["-O2", "-s"]);
    let copy = program.directory.path().join("copy");
    program.debug(&[&format!("remote get {} {}", program.path.display(), copy.display())]);
    assert!(std::fs::read(copy).unwrap() == std::fs::read(&program.path).unwrap());
}

#[test]
fn the_end_of_history_at_a_breakpoint_does_not_hang_the_next_resume() {
    let program = Program::build("calls.c", &["-O0"]);
    let commands = [
        "tbreak leaf",
        "continue",
        "reverse-stepi",
        "break *$pc",
        "continue",
        "delete",
        "tbreak done",
        "continue",
        "continue",
    ];
    assert_in_order(&program.debug(&commands), &["No more reverse-execution history", "done ()", "exited normally"]);
}

#[test]
fn a_signal_that_gdb_drops_to_go_backwards_is_still_delivered() {
    let program = Program::build("accidents.c", &["-O0"]).with_args(&["handler"]);
    let commands = ["break crash_in_handler", "continue", "reverse-stepi", "continue", "continue", "continue"];
    assert_in_order(
        &program.debug(&commands),
        &["signal SIGUSR1", "history", "signal SIGUSR1", "Breakpoint 1, crash_in_handler (number=10)"],
    );
}

#[test]
fn next_goes_over_and_through_longjmp_in_both_directions() {
    for flags in [&["-O0", "-static"][..], &["-O0", "-pie"], &["-O0", "-static", "-mthumb"]] {
        let program = Program::build("jumps.c", flags);
        let at = |stack: &str, text| format!("[{stack}] {}", line("jumps.c", text));
        let stop = format!("tbreak jumps.c:{}", line("jumps.c", "    consume();"));
        let over = [
            "handle SIGUSR1 SIGUSR2 SIGSEGV nostop noprint pass",
            &stop,
            "continue",
            "reverse-next",
            WHERE,
            "reverse-next",
            WHERE,
            "next",
            WHERE,
        ];
        let through = ["tbreak descend", "continue", "next", "next", "next", WHERE];
        let transcript = program.debug(&[&over[..], &through].concat());
        let expected = [
            at("main", "    jump_out();"),
            at("main", "    survive_fault();"),
            at("main", "    jump_out();"),
            at("jump_out main", "if (!setjmp(escape))"),
        ];
        assert_eq!(places(&transcript), expected, "{transcript}");
    }
}

#[test]
fn steps_go_over_a_caught_exception_and_back_from_its_handler_to_the_throw() {
    for flags in [&["-O0", "-static"][..], &["-O0", "-pie"], &["-O0", "-static", "-mthumb"]] {
        let program = Program::build("throws.cpp", flags);
        let at = |stack: &str, text| format!("[{stack}] {}", line("throws.cpp", text));
        let handler = format!("tbreak throws.cpp:{}", line("throws.cpp", "return code;"));
        let commands = [&handler, "reverse-continue", WHERE, "tbreak shop::fail<int>", "reverse-continue", WHERE];
        let over = ["tbreak begin", "reverse-continue", "finish", "next", WHERE, "reverse-next", WHERE];
        let transcript = from_the_end(&program, &[&commands[..], &over].concat());
        let expected = [
            at("shop::nest shop::nest main", "return code;"),
            at("shop::fail<int> shop::nest shop::nest shop::nest shop::nest main", "void fail("),
            at("main", "sink = shop::outer();"),
            at("main", "sink = shop::nest(3);"),
        ];
        assert_eq!(places(&transcript), expected, "{transcript}");
    }
}

#[test]
fn tail_calls_show_in_the_backtrace_and_are_stepped_back_through() {
    let program = Program::build("calls.c", &["-O2"]);
    let commands =
        ["tbreak tail_middle", "reverse-continue", "step", WHERE, "reverse-stepi", WHERE, "reverse-finish", WHERE];
    let transcript = from_the_end(&program, &commands);
    assert_in_order(
        &transcript,
        &["[tail_last tail_middle tail_first main]", "[tail_middle tail_first main]", "[tail_first main]"],
    );
}

#[test]
fn a_longjmp_is_not_matched_to_a_frame_when_more_may_lie_beyond_the_history() {
    let program = Program::build("accidents.c", &["-O0"]).with_args(&["longjmp"]);
    let start = [
        "break evaluate if depth == 1",
        "continue",
        "delete",
        "monitor record btrace etm",
        "tbreak fail",
        "continue",
        WHERE,
    ];
    let back = ["tbreak done", "continue", "tbreak fail", "reverse-continue", WHERE, "monitor info record"];
    let transcript = program.serve_with(&["--no-record"]).gdb(&[&start[..], &back].concat());
    assert_in_order(
        &transcript,
        &["[fail evaluate evaluate evaluate evaluate main]", "[fail evaluate evaluate evaluate]", "are artificial"],
    );
}

#[test]
fn a_handler_that_moves_the_pc_within_the_function_leaves_no_gap() {
    let program = Program::build("accidents.c", &["-O0"]).with_args(&["skip"]);
    let commands = [
        "handle SIGILL nostop noprint pass",
        "tbreak done",
        "continue",
        "tbreak skip_two",
        "reverse-continue",
        WHERE,
        "monitor info record",
    ];
    assert_in_order(&program.debug(&commands), &["[skip_two <signal> trip main]", "(0 gaps)"]);
}

#[test]
fn a_stack_overflow_can_be_stepped_back_from() {
    let program = Program::build("accidents.c", &["-O0", "-static"]).with_args(&["overflow"]);
    let transcript = program.debug(&["continue", "reverse-stepi", "bt 2", "monitor info record"]);
    assert_in_order(&transcript, &["SIGSEGV", "#1 ", " in forever ", "(0 gaps)"]);
    assert!(!transcript.contains("artificial"), "{transcript}");
}

#[test]
fn neither_a_jump_nor_the_script_disturbs_the_commands_of_a_breakpoint() {
    let program = Program::build("calls.c", &["-O0"]);
    let script = program.directory.path().join("commands");
    let text = "break *with_alloca\ncommands\necho hit\\n\nreverse-continue\nend\nreverse-continue\n\
                echo jumping\\n\ndisable\ntbreak *with_alloca\ncontinue\nenable\nbookmark\nstepi\ngoto-bookmark 1\ngoto-bookmark 1\ninfo breakpoints\n";
    std::fs::write(&script, text).unwrap();
    let transcript = from_the_end(&program, &[gdb::LOAD_SCRIPT, &format!("source {}", script.display())]);
    assert_in_order(
        &transcript,
        &["hit\n", "hit\n", "No more reverse-execution history", "jumping", "already hit 2 times"],
    );
    assert_eq!(transcript.matches("\nhit\n").count(), 2, "{transcript}");
}

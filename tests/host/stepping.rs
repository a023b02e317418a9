//! Source-level movement in the past, with no script, and the situations that users of `record btrace` expect to work.

use crate::cross::{Program, SYSROOT};
use crate::harness::Session;
use crate::support::gdb::{Gdb, target_remote};
use crate::support::quoted;

const PASS_SIGNALS: &str = "handle SIGUSR1 SIGUSR2 nostop noprint pass";

const PRINT_STACK: &str = "python
frame, names = gdb.newest_frame(), []
while frame:
    names.append('<signal>' if frame.type() == gdb.SIGTRAMP_FRAME else frame.name() or '??')
    frame = frame.older()
print(*names)
end";

/// Returns the functions of the backtrace on one line, innermost first.
fn stack(gdb: &mut Gdb) -> String {
    gdb.run(PRINT_STACK).lines().last().unwrap().into()
}

fn current_line(gdb: &mut Gdb) -> usize {
    gdb.run("python print(gdb.newest_frame().find_sal().line)").trim().parse().unwrap()
}

#[track_caller]
fn assert_at(gdb: &mut Gdb, functions: &str, line: usize) {
    assert_eq!((stack(gdb).as_str(), current_line(gdb)), (functions, line));
}

/// Returns the number of the line of a test program that holds `text`.
fn line(file: &str, text: &str) -> usize {
    let source = std::fs::read_to_string(crate::cross::source(file)).unwrap();
    source.lines().position(|line| line.contains(text)).unwrap() + 1
}

fn run_to_the_end(gdb: &mut Gdb) {
    gdb.run_all(&[PASS_SIGNALS, "tbreak done"]);
    gdb.expect("continue", &["Temporary breakpoint ", "done ()"]);
}

fn from_the_end(program: &Program) -> Session {
    let mut gdb = program.serve().debug();
    run_to_the_end(&mut gdb);
    gdb
}

#[test]
fn reverse_next_stays_in_main_over_every_kind_of_call() {
    let (first, last) = (line("calls.c", "begin();"), line("calls.c", "done();"));
    for flags in [["-O0", "-pie"], ["-O2", "-static"]] {
        let program = Program::build("calls.c", &flags);
        let mut gdb = from_the_end(&program);
        gdb.run("reverse-finish");
        let mut visited = Vec::new();
        // The first line's own code may lie anywhere at -O2, so the walk goes by the call that it makes.
        while !visited.contains(&first) {
            gdb.run("reverse-next");
            assert_eq!(stack(&mut gdb), "main");
            visited.push(current_line(&mut gdb));
        }
        assert!((first..last).all(|line| visited.contains(&line)), "{visited:?}");
    }
}

#[test]
fn reverse_next_over_a_recursive_call_stays_in_its_activation() {
    let program = Program::build("calls.c", &["-O0"]);
    let (call, after) = (line("calls.c", "int below = recurse"), line("calls.c", "return below * sink"));
    let mut gdb = from_the_end(&program);
    gdb.run_all(&[&format!("break calls.c:{after}"), "reverse-continue", "reverse-continue", "delete"]);
    assert_at(&mut gdb, "recurse recurse main", after);
    gdb.run("reverse-next");
    assert_at(&mut gdb, "recurse recurse main", call);
    gdb.run("next");
    assert_at(&mut gdb, "recurse recurse main", after);

    gdb.load_script();
    gdb.run("record goto call");
    assert_at(&mut gdb, "recurse main", call);
}

#[test]
fn step_finish_until_and_advance_work_in_the_past() {
    let program = Program::build("calls.c", &["-O0"]);
    let line = |text| line("calls.c", text);
    let mut gdb = from_the_end(&program);
    gdb.run_all(&["tbreak with_arrays", "reverse-continue"]);
    gdb.expect("up", &[" in main ("]);
    gdb.run("down");
    assert_at(&mut gdb, "with_arrays main", line("int sum = 0;"));
    gdb.run_all(&["next", "next", "next", "step"]);
    assert_at(&mut gdb, "use with_arrays main", line("memset(bytes"));
    gdb.run("finish");
    assert_at(&mut gdb, "with_arrays main", line("sum += use"));
    gdb.run("reverse-step");
    assert_at(&mut gdb, "use with_arrays main", line("return leaf(bytes[0])") + 1);
    gdb.run_all(&["reverse-finish", "until", "until"]);
    assert_at(&mut gdb, "with_arrays main", line("return sum;"));
    gdb.run_all(&["reverse-next", "reverse-next", &format!("advance calls.c:{}", line("return sum;"))]);
    assert_at(&mut gdb, "with_arrays main", line("return sum;"));
}

#[test]
fn finish_shows_return_values_in_the_past_and_live() {
    let program = Program::build("calls.c", &["-O0"]);
    let mut plain = from_the_end(&program);
    plain.run("tbreak leaf");
    plain.expect("reverse-continue", &["leaf (n=2)"]);
    plain.expect("finish", &["Value returned is $1 = 7\n"]);

    let mut scripted = program.serve().debug();
    scripted.load_script();
    let mut expect_no_warning = |command, pieces: &[&str]| {
        assert!(!scripted.expect(command, pieces).contains("Warning"));
    };
    expect_no_warning("tbreak leaf", &[]);
    expect_no_warning("continue", &["leaf (n=0)"]);
    expect_no_warning("finish", &["Value returned is $1 = 1\n"]);
    expect_no_warning("tbreak done", &[]);
    expect_no_warning("continue", &["done ()"]);
    expect_no_warning("tbreak leaf", &[]);
    expect_no_warning("reverse-continue", &["leaf (n=2)"]);
    expect_no_warning("finish", &["Value returned is $2 = 7\n"]);
    expect_no_warning("continue", &["No more reverse-execution history"]);
    expect_no_warning("stepi", &[]);
    expect_no_warning("show print finish", &["`finish' is on"]);
}

#[test]
fn a_wild_call_and_a_jump_to_zero_lead_back_to_the_caller() {
    let mut program = Program::build("accidents.c", &["-O2"]);
    for accident in ["wild", "null"] {
        program = program.with_args(&[accident]);
        let mut gdb = program.serve().debug();
        gdb.expect("continue", &["received signal SIGSEGV"]);
        assert!(!gdb.run("reverse-stepi").contains("artificial"));
        gdb.expect("x/i $pc", &["\tblr\t"]);
        assert_eq!(stack(&mut gdb), "dispatch main");
        assert!(!gdb.expect("monitor info record", &["(0 gaps)"]).contains("artificial"));
        assert!(!gdb.run("reverse-finish").contains("artificial"));
        assert_eq!(stack(&mut gdb), "main");
    }
}

#[test]
fn the_backtrace_before_a_smashed_return_is_the_true_one() {
    let program = Program::build("accidents.c", &["-O0", "-fno-stack-protector"]).with_args(&["smash"]);
    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["414141414141"]);
    gdb.run("reverse-stepi");
    gdb.expect("x/i $pc", &["\tret"]);
    gdb.expect("monitor record backtrace", &["#0 ", " in victim ", "#1 ", " in main "]);
    assert!(!gdb.expect("monitor info record", &["(0 gaps)"]).contains("artificial"));
    gdb.run_all(&["tbreak fill", "reverse-continue"]);
    assert_eq!(stack(&mut gdb), "fill overrun victim main");
}

#[test]
fn a_crash_in_a_handler_leads_back_through_the_signal_frame() {
    let program = Program::build("accidents.c", &["-O0", "-static"]).with_args(&["handler"]);
    let mut gdb = program.serve().debug();
    gdb.run(PASS_SIGNALS);
    gdb.expect("continue", &["received signal SIGSEGV"]);
    gdb.run_all(&["up", "set $live_sp = $sp", "reverse-stepi"]);
    let functions = stack(&mut gdb);
    assert!(functions.starts_with("dispatch crash_in_handler <signal> ") && functions.ends_with(" raise main"));
    gdb.expect("print $sp == $live_sp", &[" = 1\n"]);
}

#[test]
fn history_that_starts_deep_takes_its_outer_frames_from_returns_and_the_real_stack() {
    let program = Program::build("calls.c", &["-O2", "-fomit-frame-pointer"]);
    // The program stops in the first case before any of those frames has returned, and in the second after all have.
    for onward in [&["stepi", "stepi"], &["tbreak done", "continue"]] {
        let mut gdb = program.serve_with(&["--no-record"]).debug();
        gdb.run_all(&["tbreak leaf", "continue", "set $live_sp = $sp"]);
        let (functions, line) = (stack(&mut gdb), current_line(&mut gdb));
        assert!(functions.starts_with("leaf ") && functions.ends_with(" recurse recurse recurse recurse main"));
        gdb.run("monitor record btrace etm");
        gdb.run_all(onward);
        gdb.expect("reverse-continue", &["No more reverse-execution history"]);
        assert_at(&mut gdb, &functions, line);
        gdb.expect("print $sp == $live_sp", &[" = 1\n"]);
    }
}

#[test]
fn after_a_gap_the_backtrace_does_not_guess() {
    let program = Program::build("calls.c", &["-O0"]);
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak leaf", "continue", "stepi"]);
    gdb.expect("print tail_last(5)", &["$1 = 17\n"]);
    gdb.run("stepi");
    gdb.expect("monitor info record", &["(2 gaps)"]);
    gdb.run("tbreak tail_last");
    gdb.expect("reverse-continue", &["crossed a gap", "the debugger moved the pc"]);
    let functions = stack(&mut gdb);
    assert!(functions.starts_with("tail_last") && !functions.contains("recurse"));
    gdb.expect("reverse-continue", &["crossed a gap"]);
}

#[test]
fn reverse_step_goes_through_lazy_binding_and_into_a_library_that_is_gone() {
    let program = Program::build("linking.c", &["-O0"]);
    let library = program.compile("plugin.c", "plugin.so", &["-g", "-shared", "-fPIC"]);
    let program = program.with_args(&[&library]);
    let mut gdb = from_the_end(&program);
    let after_call = format!("tbreak linking.c:{}", line("linking.c", "dlclose(library)"));
    gdb.run_all(&[&after_call, "reverse-continue", "reverse-step"]);
    assert_eq!(stack(&mut gdb), "plugin_entry visit main");
    gdb.run_all(&["tbreak callback", "reverse-continue"]);
    assert_eq!(stack(&mut gdb), "callback hidden plugin_entry visit main");
    gdb.run("next");
    // Only some compilers give the one-line function a place to stop at after its call.
    if stack(&mut gdb) == "hidden plugin_entry visit main" {
        gdb.run("next");
    }
    assert_eq!(stack(&mut gdb), "plugin_entry visit main");
    gdb.expect("continue", &["No more reverse-execution history"]);
    gdb.expect("info sharedlibrary plugin.so$", &["No shared libraries matched"]);
    gdb.expect("continue", &["exited normally"]);
}

/// Returns the stacks of linking.c in its callback, and in the lazy resolver as that is about to enter `atoi`.
fn stacks_in_callback_and_resolver(gdb: &mut Gdb) -> [String; 2] {
    run_to_the_end(gdb);
    gdb.run_all(&["tbreak callback", "reverse-continue"]);
    let in_callback = stack(gdb);
    gdb.run_all(&["tbreak *atoi", "continue", "reverse-stepi", "reverse-stepi"]);
    [in_callback, stack(gdb)]
}

#[test]
fn the_lazy_resolver_and_stripped_code_with_no_tables_unwind() {
    let program = Program::build("linking.c", &["-O0"]);
    let flags = ["-O1", "-s", "-shared", "-fPIC", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables"];
    let library = program.compile("plugin.c", "plugin.so", &flags);
    let program = program.with_args(&[&library]);
    let whole = ["callback ?? plugin_entry visit main", "?? callback ?? plugin_entry visit main"];
    assert_eq!(stacks_in_callback_and_resolver(&mut program.serve().debug()), whole);

    // A GDB that has its own copies of the files gets no tables from the server. It needs the script, or else stops.
    for (has_script, expected) in [(true, whole), (false, ["callback ??", "??"])] {
        let server = program.serve();
        let mut gdb = Gdb::start();
        if has_script {
            gdb.load_script();
        }
        gdb.run(&format!("set sysroot {SYSROOT}"));
        gdb.run(&format!("set solib-search-path {}", program.directory.path().display()));
        gdb.run(&format!("file {}", quoted(&program.path)));
        gdb.run(&target_remote(server.port));
        assert_eq!(stacks_in_callback_and_resolver(&mut gdb), expected);
    }
}

#[test]
fn remote_get_fetches_a_file_as_it_is() {
    let program = Program::build("calls.c", &["-O2", "-s"]);
    let copy = program.directory.path().join("copy");
    program.serve().debug().run(&format!("remote get {} {}", quoted(&program.path), quoted(&copy)));
    assert!(std::fs::read(copy).unwrap() == std::fs::read(&program.path).unwrap());
}

#[test]
fn the_end_of_history_at_a_breakpoint_does_not_hang_the_next_resume() {
    let program = Program::build("calls.c", &["-O0"]);
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak leaf", "continue", "reverse-stepi", "break *$pc"]);
    gdb.expect("continue", &["No more reverse-execution history"]);
    gdb.run_all(&["delete", "tbreak done"]);
    gdb.expect("continue", &["done ()"]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn a_signal_that_gdb_drops_to_go_backwards_is_still_delivered() {
    let program = Program::build("accidents.c", &["-O0"]).with_args(&["handler"]);
    let mut gdb = program.serve().debug();
    gdb.run("break crash_in_handler");
    gdb.expect("continue", &["signal SIGUSR1"]);
    gdb.run("reverse-stepi");
    gdb.expect("continue", &["No more reverse-execution history"]);
    gdb.expect("continue", &["signal SIGUSR1"]);
    gdb.expect("continue", &["Breakpoint 1, crash_in_handler (number=10)"]);
}

#[test]
fn next_goes_over_and_through_longjmp_in_both_directions() {
    let line = |text| line("jumps.c", text);
    for flags in [&["-O0", "-static"][..], &["-O0", "-pie"], &["-O0", "-static", "-mthumb"]] {
        let program = Program::build("jumps.c", flags);
        let mut gdb = program.serve().debug();
        gdb.run("handle SIGUSR1 SIGUSR2 SIGSEGV nostop noprint pass");
        gdb.run_all(&[&format!("tbreak jumps.c:{}", line("    consume();")), "continue"]);
        gdb.run("reverse-next");
        assert_at(&mut gdb, "main", line("    jump_out();"));
        gdb.run("reverse-next");
        assert_at(&mut gdb, "main", line("    survive_fault();"));
        gdb.run("next");
        assert_at(&mut gdb, "main", line("    jump_out();"));
        gdb.run_all(&["tbreak descend", "continue", "next", "next", "next"]);
        assert_at(&mut gdb, "jump_out main", line("if (!setjmp(escape))"));
    }
}

#[test]
fn steps_go_over_a_caught_exception_and_back_from_its_handler_to_the_throw() {
    let line = |text| line("throws.cpp", text);
    for flags in [&["-O0", "-static"][..], &["-O0", "-pie"], &["-O0", "-static", "-mthumb"]] {
        let program = Program::build("throws.cpp", flags);
        let mut gdb = from_the_end(&program);
        gdb.run_all(&[&format!("tbreak throws.cpp:{}", line("return code;")), "reverse-continue"]);
        assert_at(&mut gdb, "shop::nest shop::nest main", line("return code;"));
        gdb.run_all(&["tbreak shop::fail<int>", "reverse-continue"]);
        assert_at(&mut gdb, "shop::fail<int> shop::nest shop::nest shop::nest shop::nest main", line("void fail("));

        gdb.run_all(&["tbreak begin", "reverse-continue", "finish", "next"]);
        assert_at(&mut gdb, "main", line("sink = shop::outer();"));
        gdb.run("reverse-next");
        assert_at(&mut gdb, "main", line("sink = shop::nest(3);"));
    }
}

#[test]
fn tail_calls_show_in_the_backtrace_and_are_stepped_back_through() {
    let program = Program::build("calls.c", &["-O2"]);
    let mut gdb = from_the_end(&program);
    gdb.run_all(&["tbreak tail_middle", "reverse-continue", "step"]);
    assert_eq!(stack(&mut gdb), "tail_last tail_middle tail_first main");
    gdb.run("reverse-stepi");
    assert_eq!(stack(&mut gdb), "tail_middle tail_first main");
    gdb.run("reverse-finish");
    assert_eq!(stack(&mut gdb), "tail_first main");
}

#[test]
fn a_longjmp_is_not_matched_to_a_frame_when_more_may_lie_beyond_the_history() {
    let program = Program::build("accidents.c", &["-O0"]).with_args(&["longjmp"]);
    let mut gdb = program.serve_with(&["--no-record"]).debug();
    gdb.run_all(&["tbreak evaluate if depth == 1", "continue", "monitor record btrace etm", "tbreak fail", "continue"]);
    assert_eq!(stack(&mut gdb), "fail evaluate evaluate evaluate evaluate main");
    gdb.run_all(&["tbreak done", "continue", "tbreak fail", "reverse-continue"]);
    // The trace shows two of the calls. GDB finds the others in the recovered stack.
    assert_eq!(gdb.run("monitor record backtrace").matches(" in evaluate ").count(), 2);
    assert_eq!(stack(&mut gdb), "fail evaluate evaluate evaluate evaluate main");
}

#[test]
fn a_handler_that_moves_the_pc_within_the_function_leaves_no_gap() {
    let program = Program::build("accidents.c", &["-O0"]).with_args(&["skip"]);
    let mut gdb = program.serve().debug();
    gdb.run("handle SIGILL nostop noprint pass");
    run_to_the_end(&mut gdb);
    gdb.run_all(&["tbreak skip_two", "reverse-continue"]);
    assert_eq!(stack(&mut gdb), "skip_two <signal> trip main");
    gdb.expect("monitor info record", &["(0 gaps)"]);
}

#[test]
fn a_stack_overflow_can_be_stepped_back_from() {
    let program = Program::build("accidents.c", &["-O0", "-static"]).with_args(&["overflow"]);
    let mut gdb = program.serve().debug();
    gdb.expect("continue", &["received signal SIGSEGV"]);
    assert!(!gdb.run("reverse-stepi").contains("artificial"));
    gdb.expect("bt 2", &["#1 ", " in forever ("]);
    assert!(!gdb.expect("monitor info record", &["(0 gaps)"]).contains("artificial"));
}

#[test]
fn neither_a_jump_nor_the_script_disturbs_the_commands_of_a_breakpoint() {
    let program = Program::build("calls.c", &["-O0"]);
    let mut gdb = from_the_end(&program);
    gdb.load_script();
    gdb.run_all(&["break *with_alloca", "commands\necho <hit>\\n\nreverse-continue\nend"]);
    let answer = gdb.expect("reverse-continue", &["<hit>", "<hit>", "No more reverse-execution history"]);
    assert_eq!(answer.matches("<hit>").count(), 2);

    gdb.run("disable");
    for command in
        ["tbreak *with_alloca", "continue", "enable", "bookmark", "stepi", "goto-bookmark 1", "goto-bookmark 1"]
    {
        assert!(!gdb.run(command).contains("<hit>"));
    }
    gdb.expect("info breakpoints", &["already hit 2 times"]);
}

//! Threads share the core fairly, scheduler locking holds, and a step is a step.

use super::Program;

#[test]
fn a_thread_that_keeps_hitting_a_breakpoint_does_not_starve_another() {
    let program = Program::build("rivals.c", &["-static"]);
    for breakpoint in ["break count if who == 1", "break count thread 2"] {
        let mut gdb = program.serve(&[]).debug();
        gdb.run_all(&["break both_running", "continue", breakpoint]);
        for _ in 0..3 {
            gdb.expect("continue", &["Thread 2", "count (who=1)"]);
        }
        // With the roles reversed, the other thread would hit the old breakpoint for ever.
        gdb.run_all(&["delete", "break count if who == 0"]);
        gdb.expect("continue", &["Thread 1", "count (who=0)"]);
        gdb.expect("monitor info record", &["(0 gaps)"]);
    }
}

#[test]
fn the_exit_of_a_locked_thread_moves_no_other() {
    for flags in [&["-static"][..], &["-mthumb"]] {
        let program = Program::build("departures.c", flags);
        for way in ["join", "spin", "poll"] {
            let mut gdb = program.serve(&[way]).debug();
            gdb.run("break leaving");
            gdb.expect("continue", &["Thread 2", "leaving ()"]);
            let recorded = |answer: String| answer.lines().find(|line| line.starts_with("Recorded ")).map(String::from);
            gdb.run_all(&["thread 1", "maintenance flush register-cache"]);
            let before = recorded(gdb.run("monitor info record")).unwrap();
            gdb.run_all(&["thread 2", "set scheduler-locking on"]);
            gdb.expect("continue", &["No unwaited-for children left."]);
            gdb.expect("print progress", &[" = 0\n"]);
            gdb.expect("info threads", &["\n  1 ", "The current thread <Thread ID 2> has terminated."]);
            gdb.run_all(&["thread 1", "maintenance flush register-cache"]);
            assert_eq!(recorded(gdb.run("monitor info record")), Some(before));

            gdb.run_all(&["set scheduler-locking off", "set var released = 1"]);
            gdb.expect("continue", &["Thread 1", "leaving ()"]);
            gdb.run("set scheduler-locking on");
            gdb.expect("continue", &["No unwaited-for children left."]);
            gdb.run("thread 3");
            gdb.expect("print progress", &[" = 1\n"]);
            gdb.expect("info proc mappings", &["r-xp", "departures"]);
            gdb.expect("continue", &["exited normally"]);
        }
    }
}

#[test]
fn a_signal_for_a_held_thread_waits_until_that_is_resumed() {
    let program = Program::build("departures.c", &["-static"]);
    let mut gdb = program.serve(&["signal"]).debug();
    gdb.run_all(&["tbreak leaving", "continue", "set scheduler-locking on"]);
    gdb.expect("continue", &["No unwaited-for children left."]);
    gdb.run_all(&["thread 1", "set scheduler-locking off", "break on_signal"]);
    gdb.expect("continue", &["received signal SIGUSR1"]);
    gdb.expect("continue", &["on_signal ("]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn a_step_with_a_signal_ends_at_the_first_instruction_of_its_handler() {
    for flags in [&[][..], &["-marm"], &["-mthumb"]] {
        let program = Program::build("handlers.c", flags);
        let mut gdb = program.serve(&[]).debug();
        for _ in 0..2 {
            gdb.expect("continue", &["received signal SIGUSR1"]);
            let interrupted = gdb.run("output $pc");
            gdb.run("stepi");
            gdb.expect("x/i $pc", &["<on_signal>:"]);
            gdb.expect("backtrace", &["#0  on_signal (", "#1  <signal handler called>"]);
            gdb.run("reverse-stepi");
            gdb.expect("x/i $pc", &["svc"]);
            gdb.run("stepi");
            gdb.expect("x/i $pc", &["<on_signal>:"]);
            gdb.run("frame 2");
            assert_eq!(gdb.run("output $pc"), interrupted);
        }
        gdb.expect("monitor info record", &["(0 gaps)"]);
        gdb.expect("continue", &["exited with code 02"]);
    }
}

#[test]
fn a_step_with_an_ignored_signal_is_one_instruction() {
    let program = Program::build("handlers.c", &["-static"]);
    let mut gdb = program.serve(&[]).debug();
    gdb.run_all(&["handle SIGUSR1 nostop noprint", "tbreak on_signal", "continue", "set $before = $pc"]);
    gdb.run_all(&["queue-signal SIGUSR2", "stepi"]);
    gdb.expect("print (long) $pc - (long) $before", &[" = 4\n"]);
}

//! What takes a board to see for real, with a fake process: forks, execs, and GDB's coming and going.

use std::time::Duration;

use etmdb_core::aarch64::SP;
use etmdb_core::{Action, Address, Breakpoint, Signal, Stop, StopReason};
use etmdb_frames::TrueLayouts;
use etmdb_live::TraceOptions;
use gdbstub_target::{Conditions, Resume, Target};

use super::Frontend;
use super::session::Session;
use super::settings::Settings;
use super::unwinder::aarch64::ARTIFICIAL_STACK;
use crate::inferior::fake::{LOOP, MAIN, OTHER, Script};
use crate::inferior::{Launcher, Start};

const BREAKPOINT: Breakpoint = Breakpoint::Software { address: LOOP.0, length: 4 };
const CONTINUE: Resume = Resume::Forward { actions: Vec::new(), others_continue: true };

/// Returns a front end whose process is being recorded.
fn launch(is_attached: bool) -> (Frontend, Script) {
    let script = Script::default();
    let own = script.clone();
    let start = Box::new(move |_: Start<'_>| Ok(own.process(is_attached)));
    let launcher = Launcher { start, report: |_| {}, records: true, command: Vec::new() };
    let (frontend, _) = Frontend::launch(launcher, Start::Run(&[]), TraceOptions::default(), None).unwrap();
    script.take_log();
    (frontend, script)
}

fn go(frontend: &mut Frontend, resume: Resume) -> Stop {
    frontend.resume(resume).unwrap();
    (0..100).find_map(|_| frontend.wait(Duration::from_millis(100)).unwrap()).expect("no stop")
}

/// Continues to a stop of the current thread, and returns the reason that GDB is given.
fn run_to(frontend: &mut Frontend, script: &Script, reason: StopReason) -> StopReason {
    script.will_stop(frontend.current_thread(), reason);
    go(frontend, CONTINUE).reason
}

fn monitor(frontend: &mut Frontend, line: &str) -> String {
    let thread = frontend.current_thread();
    frontend.monitor(&thread.into(), line).unwrap_or_else(|error| error.to_string())
}

#[test]
fn an_exit_is_the_end_of_history_until_gdb_goes_on_from_there() {
    let (mut frontend, script) = launch(false);
    assert_eq!(run_to(&mut frontend, &script, StopReason::Exited(9)), StopReason::HistoryEnd);
    assert!(frontend.take_console_output().starts_with("The process exited with code 011."));
    assert_eq!(go(&mut frontend, Resume::ReverseContinue(MAIN)).reason, StopReason::HistoryBegin);
    assert_eq!(go(&mut frontend, CONTINUE).reason, StopReason::HistoryEnd);
    assert_eq!(go(&mut frontend, CONTINUE).reason, StopReason::Exited(9));
    assert!(!frontend.attend().unwrap());
}

#[test]
fn a_child_that_is_followed_gets_a_history_of_its_own_and_the_breakpoints() {
    let (mut frontend, script) = launch(false);
    frontend.insert_breakpoint(BREAKPOINT, None).unwrap();
    assert_eq!(run_to(&mut frontend, &script, StopReason::Forked(OTHER.0)), StopReason::Forked(OTHER.0));
    assert!(monitor(&mut frontend, "bookmark").starts_with("Saved bookmark 1"));
    script.take_log();

    frontend.follow_child(OTHER.0).unwrap();
    assert_eq!((frontend.process_id(), frontend.current_thread()), (OTHER.0, OTHER));
    assert_eq!(monitor(&mut frontend, "info bookmarks"), "No bookmarks.\n");
    run_to(&mut frontend, &script, StopReason::Stepped);
    assert_eq!(script.take_log(), ["follow", "start trace", "insert", "resume all"]);
    let info = monitor(&mut frontend, "info record");
    assert!(
        info.contains("Recorded 4 instructions") && info.contains("where process 5000000 forked this one"),
        "{info}"
    );
}

#[test]
fn an_exec_takes_the_breakpoints_and_the_old_programs_history() {
    let (mut frontend, script) = launch(false);
    frontend.insert_breakpoint(BREAKPOINT, None).unwrap();
    assert_eq!(run_to(&mut frontend, &script, StopReason::Executed), StopReason::Signal(Signal(0)));
    assert!(frontend.take_console_output().starts_with("The process is now running /program"));
    let info = monitor(&mut frontend, "info record");
    assert!(info.contains("Recorded 0 instructions") && info.contains("after an exec"), "{info}");

    script.take_log();
    frontend.report_events().unwrap();
    assert_eq!(run_to(&mut frontend, &script, StopReason::Executed), StopReason::Executed);
    assert_eq!(script.take_log(), ["report forks", "resume all"]);
}

#[test]
fn a_hit_is_stepped_off_after_a_visit_to_the_past() {
    let (mut frontend, script) = launch(false);
    frontend.insert_breakpoint(BREAKPOINT, None).unwrap();
    run_to(&mut frontend, &script, StopReason::SoftwareBreakpoint);
    assert_eq!(go(&mut frontend, Resume::ReverseStep(MAIN)).reason, StopReason::Stepped);
    assert_eq!(go(&mut frontend, CONTINUE).reason, StopReason::HistoryEnd);

    script.take_log();
    script.will_stop(MAIN, StopReason::Stepped);
    assert_eq!(run_to(&mut frontend, &script, StopReason::SoftwareBreakpoint), StopReason::SoftwareBreakpoint);
    assert_eq!(script.take_log(), ["remove", "resume, main steps", "insert", "resume all"]);
}

/// Returns a front end whose breakpoint has the condition `0`.
fn launch_with_false_condition() -> (Frontend, Script) {
    let (mut frontend, script) = launch(false);
    frontend.insert_breakpoint(BREAKPOINT, Conditions::parse("X3,220027", frontend.architecture())).unwrap();
    script.take_log();
    (frontend, script)
}

#[test]
fn a_false_hit_is_stepped_over_and_its_trace_is_kept() {
    let (mut frontend, script) = launch_with_false_condition();
    script.will_stop(OTHER, StopReason::SoftwareBreakpoint);
    script.will_stop(OTHER, StopReason::Stepped);
    script.will_stop(MAIN, StopReason::Signal(Signal(11)));
    let actions = vec![(MAIN, Action::Continue(Some(Signal(10))))];
    let stop = go(&mut frontend, Resume::Forward { actions, others_continue: true });
    assert_eq!(stop, Stop { thread: MAIN, reason: StopReason::Signal(Signal(11)) });
    assert_eq!(
        script.take_log(),
        ["resume all, main takes signal 10", "remove", "resume, other steps", "insert", "resume all, main continues"]
    );
    assert!(monitor(&mut frontend, "info record").contains("Recorded 12 instructions"));
}

#[test]
fn a_stop_during_the_step_over_a_false_hit_is_reported() {
    for (reason, last) in [(StopReason::Signal(Signal(11)), "insert"), (StopReason::Executed, "resume, main steps")] {
        let (mut frontend, script) = launch_with_false_condition();
        frontend.report_events().unwrap();
        script.will_stop(MAIN, StopReason::SoftwareBreakpoint);
        assert_eq!(run_to(&mut frontend, &script, reason), reason);
        assert_eq!(script.take_log().last().unwrap(), last);
    }
}

#[test]
fn a_false_hit_does_not_swallow_an_interrupt() {
    use StopReason::{SoftwareBreakpoint, Stepped};
    for (passed, next, reported) in [
        (None, SoftwareBreakpoint, SoftwareBreakpoint),
        (Some(SoftwareBreakpoint), Stepped, StopReason::Signal(Signal::INT)),
    ] {
        let (mut frontend, script) = launch_with_false_condition();
        frontend.resume(CONTINUE).unwrap();
        if let Some(reason) = passed {
            script.will_stop(MAIN, reason);
        }
        assert_eq!(frontend.wait(Duration::ZERO).unwrap(), None);
        script.will_stop(MAIN, next);
        frontend.interrupt().unwrap();
        assert_eq!(frontend.wait(Duration::from_secs(1)).unwrap().unwrap().reason, reported);
    }
}

#[test]
fn a_false_hit_is_reported_while_another_thread_steps() {
    let (mut frontend, script) = launch_with_false_condition();
    script.will_stop(OTHER, StopReason::SoftwareBreakpoint);
    let resume = Resume::Forward { actions: vec![(MAIN, Action::Step(None))], others_continue: true };
    assert_eq!(go(&mut frontend, resume), Stop { thread: OTHER, reason: StopReason::SoftwareBreakpoint });
}

#[test]
fn the_next_gdb_finds_an_attached_process_recorded_again_with_its_history() {
    let (mut frontend, script) = launch(true);
    frontend.insert_breakpoint(BREAKPOINT, None).unwrap();
    run_to(&mut frontend, &script, StopReason::SoftwareBreakpoint);
    go(&mut frontend, Resume::ReverseStep(MAIN));
    script.take_log();

    frontend.disconnected().unwrap();
    assert!(frontend.attend().unwrap());
    assert_eq!(script.take_log(), ["remove", "ignore forks", "stop trace", "pass 64 signals", "resume all"]);
    assert!(frontend.connected().unwrap().starts_with("Recording ETM trace"));
    assert_eq!(script.take_log(), ["pass 0 signals", "interrupt", "start trace"]);
    let info = monitor(&mut frontend, "info record");
    assert!(info.contains("Recorded 4 instructions") && info.contains("At the end of history"), "{info}");
}

#[test]
fn a_new_process_needs_the_old_to_be_gone_and_keeps_the_settings() {
    let (mut frontend, script) = launch(false);
    run_to(&mut frontend, &script, StopReason::Stepped);
    monitor(&mut frontend, "set record instruction-history-size 3");
    assert!(frontend.run(None, &[]).is_err());
    frontend.kill().unwrap();
    frontend.run(None, &[]).unwrap();
    assert!(frontend.take_console_output().starts_with("Recording ETM trace"));
    assert!(monitor(&mut frontend, "show record instruction-history-size").ends_with(" is 3.\n"));
    assert!(monitor(&mut frontend, "info record").contains("Recorded 0 instructions"));
}

#[test]
fn the_replayer_has_no_stack_pointer_where_gdb_is_shown_an_artificial_one() {
    let script = Script::default();
    let mut session = Session::of_process(script.process(false), Settings::new(TraceOptions::default()));
    session.recorder().start(TraceOptions::default()).unwrap();
    script.will_stop(MAIN, StopReason::Stepped);
    session.writable().unwrap().resume(&[], true).unwrap();
    session.take_stop(Duration::from_secs(1)).unwrap().expect("no stop");

    let view = &mut session.view();
    let place = (MAIN, view.position(MAIN) - 1);
    view.move_to(MAIN, place.1);
    let shown = view.registers(MAIN).unwrap().get_u64(SP).unwrap();
    assert!(ARTIFICIAL_STACK.contains(&Address(shown)));

    let frames = view.call_frames(&mut TrueLayouts::default(), place, 1).unwrap();
    assert_eq!(frames.frames[0].pc.map(|pc| pc.address), view.pc(MAIN));
    assert_eq!((frames.stack_pointer(), view.recovered_registers(place).get_u64(SP)), (None, None));
}

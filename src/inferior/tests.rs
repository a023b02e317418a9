//! The transitions between the states of an inferior.

use std::time::Duration;

use etmdb_capture::Entry;
use etmdb_core::{Action, Signal, Stop, StopReason, ThreadId};
use etmdb_history::{Attribution, Histories};
use etmdb_live::TraceOptions;
use etmdb_replay::{Breakpoints, EndState};

use super::Inferior;
use super::fake::{MAIN, OTHER, Script};

const SEGV: Signal = Signal(11);

/// Has the main thread stop, and returns the stop with the history of that run.
fn stop(inferior: &mut Inferior, script: &Script, reason: StopReason) -> (Stop, Histories) {
    script.will_stop(MAIN, reason);
    let (stop, entries) = inferior.live_mut().unwrap().wait(Duration::ZERO, &Breakpoints::default()).unwrap().unwrap();
    let mut histories = Histories::new(Attribution::ByContext);
    for entry in entries {
        histories.apply(entry);
    }
    (stop, histories)
}

fn recorded(script: &Script, is_attached: bool) -> Inferior {
    let mut inferior = Inferior::of_process(script.process(is_attached));
    inferior.live_mut().unwrap().start_recording(&TraceOptions::default()).unwrap();
    script.take_log();
    inferior
}

fn thread_ids(inferior: &mut Inferior, in_view: &[ThreadId]) -> Vec<ThreadId> {
    inferior.threads(in_view.iter().copied()).iter().map(|thread| thread.id).collect()
}

#[test]
fn a_process_that_ends_with_no_history_is_gone() {
    let script = Script::default();
    let mut inferior = Inferior::of_process(script.process(false));
    let (end, histories) = stop(&mut inferior, &script, StopReason::Exited(3));
    assert_eq!(inferior.note_end(end, &histories, MAIN), None);
    assert!(inferior.is_gone());
    assert_eq!(inferior.take_exit(), None);
    assert_eq!(thread_ids(&mut inferior, &[MAIN]), []);
}

#[test]
fn a_process_that_ends_with_a_history_stays_until_its_exit_is_taken() {
    let script = Script::default();
    let mut inferior = recorded(&script, false);
    let (end, histories) = stop(&mut inferior, &script, StopReason::Exited(3));
    assert_eq!(inferior.note_end(end, &histories, MAIN), Some(MAIN));
    assert!(!inferior.is_gone() && inferior.live().is_none() && !inferior.has_thread(MAIN));
    assert_eq!(inferior.recorded().unwrap().description(), "a fake. The process has ended");
    assert_eq!(thread_ids(&mut inferior, &[]), [MAIN]);

    assert_eq!(inferior.take_exit(), Some(end));
    assert!(inferior.is_gone());
    assert_eq!(inferior.process_id(), MAIN.0);
    inferior.let_go(true).unwrap();
    assert_eq!(script.take_log(), [""; 0], "its number may be another's by now");
}

#[test]
fn a_process_is_let_go_only_once() {
    for (kill, request) in [(true, "kill"), (false, "detach")] {
        let script = Script::default();
        let mut inferior = recorded(&script, true);
        inferior.let_go(kill).unwrap();
        inferior.let_go(true).unwrap();
        assert!(inferior.leave_unattended().unwrap().is_none());
        assert!(inferior.is_gone());
        assert_eq!(script.take_log(), [request]);
    }
}

#[test]
fn a_process_that_we_started_waits_for_the_next_client() {
    let script = Script::default();
    let mut inferior = recorded(&script, false);
    assert!(inferior.leave_unattended().unwrap().is_none());
    assert!(!inferior.is_unattended() && !inferior.reclaim().unwrap());
    assert_eq!(script.take_log(), ["ignore forks"]);
}

#[test]
fn an_attached_process_runs_on_untraced_with_its_signals_until_it_is_reclaimed() {
    let script = Script::default();
    let mut inferior = recorded(&script, true);
    stop(&mut inferior, &script, StopReason::Signal(SEGV));
    assert!(inferior.leave_unattended().unwrap().is_some());
    assert!(inferior.is_unattended());
    assert_eq!(
        script.take_log(),
        ["ignore forks", "stop trace", "pass 64 signals", "resume all, main takes signal 11"]
    );

    let (next, _) = stop(&mut inferior, &script, StopReason::Signal(Signal(10)));
    inferior.pass_stop(next).unwrap();
    assert_eq!(script.take_log(), ["resume all, main takes signal 10"]);

    assert!(inferior.reclaim().unwrap());
    assert!(!inferior.is_unattended());
    assert_eq!(script.take_log(), ["pass 0 signals", "interrupt"]);
    assert_eq!(inferior.live_mut().unwrap().signal().get(), None);
}

#[test]
fn a_signal_that_the_client_has_forgotten_is_reported_again_once() {
    let script = Script::default();
    let mut inferior = recorded(&script, false);
    let (crash, _) = stop(&mut inferior, &script, StopReason::Signal(SEGV));
    let live = inferior.live_mut().unwrap();
    live.signal().note_forgotten();
    assert_eq!(live.resume(&[], true).unwrap(), Some(crash));
    assert_eq!(live.resume(&[(MAIN, Action::Continue(Some(SEGV)))], true).unwrap(), None);
    assert_eq!(script.take_log(), ["resume all, main takes signal 11"]);
}

#[test]
fn a_thread_that_has_exited_is_listed_only_while_it_is_in_view() {
    let script = Script::default();
    script.set_other_threads(&[OTHER]);
    let mut inferior = recorded(&script, false);
    script.set_other_threads(&[]);
    inferior.live_mut().unwrap().note_threads();
    assert_eq!(thread_ids(&mut inferior, &[MAIN]), [MAIN]);
    assert_eq!(inferior.threads([OTHER].into_iter())[1].name, format!("thread-{OTHER}"));
    assert_eq!(inferior.thread_to_select(OTHER), MAIN);
}

/// Returns a letter for each entry, with the main thread's place for those that have one.
fn outline(histories: &Histories) -> String {
    let letter = |entry: &Entry| match entry {
        Entry::Snapshot { at, .. } => format!("S{}", at.get(&MAIN).unwrap_or(&1)),
        Entry::Edit { at } => format!("E{}", at.get(&MAIN).unwrap_or(&1)),
        Entry::Trace(_) => "t".into(),
        _ => ".".into(),
    };
    Vec::from_iter(histories.journal().entries.iter().map(letter)).join(" ")
}

/// Runs a process that has epochs through two pauses to a stop, and edits it there.
fn run_with_pauses(options: &TraceOptions) -> Histories {
    const LIMIT: u64 = 1 << 30;
    let script = Script::default();
    script.allow_epochs();
    let mut inferior = Inferior::of_process(script.process(false));
    let live = inferior.live_mut().unwrap();
    live.start_recording(options).unwrap();
    let mut histories = Histories::new(Attribution::ByContext);
    let mut entries = live.before_run(&histories, LIMIT);
    for _ in 0..2 {
        assert!(live.wait(Duration::ZERO, &Breakpoints::default()).unwrap().is_none());
        entries.extend(live.take_entries_so_far(LIMIT).unwrap_or_default());
    }
    script.will_stop(MAIN, StopReason::Stepped);
    entries.extend(live.wait(Duration::ZERO, &Breakpoints::default()).unwrap().unwrap().1);
    assert!(live.take_entries_so_far(LIMIT).is_none());
    entries.extend([live.before_edit(LIMIT), live.before_edit(LIMIT)].concat());
    for entry in entries {
        histories.apply(entry);
    }
    histories
}

#[test]
fn each_pause_gives_its_trace_and_then_a_snapshot() {
    assert_eq!(outline(&run_with_pauses(&TraceOptions::default())), "S1 t S5 t S9 t . S13 E13");
}

#[test]
fn with_values_off_there_is_no_snapshot_but_an_edit_is_still_marked() {
    assert_eq!(outline(&run_with_pauses(&TraceOptions { values_off: true, ..TraceOptions::default() })), "t . E5");
}

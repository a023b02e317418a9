//! Stops of every kind leave the program, and its trace, as they would have been.

use std::collections::BTreeMap;
use std::time::Duration;

use etmdb_core::{Action, Address, Signal, Stop, StopReason, ThreadId, aarch64};
use etmdb_decode::isa::Isa;
use etmdb_decode::{Exception, ExceptionKind, Loss};

use super::past::{Past, assert_same};
use super::{Session, build, repeatable, software};
use crate::{Control, ProcessInfo, TraceOptions, Tracing};

fn tally(threads: impl IntoIterator<Item = ThreadId>) -> Vec<usize> {
    let mut counts = BTreeMap::new();
    for thread in threads {
        *counts.entry(thread).or_default() += 1;
    }
    counts.into_values().collect()
}

fn forking(flags: &[&str]) -> Session {
    Session { warning: Some("The program has forked."), ..Session::start(&build("forks.c", flags), &[]) }
}

/// Runs to `function`, and leaves no breakpoint there.
fn run_to(session: &mut Session, function: &str) -> ThreadId {
    let breakpoint = software(session.symbol(function));
    session.process.insert_breakpoint(breakpoint).unwrap();
    let stop = session.resume(&[], true);
    assert_eq!(stop.reason, StopReason::SoftwareBreakpoint);
    session.process.remove_breakpoint(breakpoint).unwrap();
    stop.thread
}

#[test]
fn each_chunk_ends_with_an_exception_at_the_stop() {
    let mut session = Session::start(&build("signals.c", &["-O2", "-static"]), &[]);
    let handler = session.symbol("on_signal");
    let mut kinds = Vec::new();
    session.finish(Some(handler), |session, stop| {
        let Exception { kind, return_address, .. } = *Past::of(&session.chunks).exceptions.last().unwrap();
        assert_eq!(return_address, session.pc(stop.thread));
        kinds.push(kind);
    });
    use ExceptionKind::{DataFault, Debug, Interrupt, Trap};
    assert_eq!(kinds, [Interrupt, DataFault, DataFault, DataFault, DataFault, Trap].map(|kind| [kind, Debug]).concat());
}

#[test]
fn a_wild_branch_is_traced_to_its_target() {
    for target in [0, 0x7961_6469_6c6f] {
        let mut session = forking(&["-O0", "-static"]);
        let thread = run_to(&mut session, "both");
        session.process.write_register(thread, aarch64::LR, target.into()).unwrap();
        assert!(matches!(session.resume(&[], true).reason, StopReason::Signal(Signal(libc::SIGSEGV | libc::SIGBUS))));
        let past = Past::of(&session.chunks);
        let abort =
            Exception { kind: ExceptionKind::InstructionFault, return_address: Address(target & !3), isa: Isa::A64 };
        assert_eq!(past.exceptions.last(), Some(&abort));
        const RET: u32 = 0xd65f_03c0;
        assert_eq!(session.process.code().word(past.instructions.last().unwrap().1), Some(RET));
    }
}

#[test]
fn a_step_is_one_instruction_even_at_fork() {
    let mut session = forking(&["-O0", "-static"]);
    let thread = run_to(&mut session, "_Fork");
    session.chunks.clear();
    let mut visited = Vec::new();
    while visited.len() < 60 {
        let pc = session.pc(thread);
        match session.resume(&[(thread, Action::Step(None))], true).reason {
            StopReason::Stepped => visited.push(pc),
            other => assert_eq!(other, StopReason::Signal(Signal(libc::SIGCHLD))),
        }
    }
    let past = Past::of(&session.chunks);
    assert_eq!(past.addresses(), visited);
    assert!(past.exceptions.iter().any(|exception| exception.kind == ExceptionKind::Call));
    session.finish(None, |_, _| {});
}

#[test]
fn children_are_neither_traced_nor_stopped() {
    let mut session = forking(&["-O0"]);
    let both = session.symbol("both");
    let stops = session.finish(Some(both), |_, _| {});
    assert_eq!(stops.iter().filter(|stop| stop.reason == StopReason::SoftwareBreakpoint).count(), 1);
    assert_eq!(Past::of(&session.chunks).visitors(both), [session.main_thread()]);
    assert_eq!(session.warning, None);
}

#[test]
fn a_shared_breakpoint_is_hit_exactly_and_each_thread_is_tagged() {
    let mut session = Session::start(&build("threads.c", &["-O0"]), &[]);
    let visit = session.symbol("visit");
    let main = session.main_thread();
    let stops = session.finish(Some(visit), |session, _| assert_eq!(session.process.threads()[0].id, main));
    let hits: Vec<_> = stops.iter().map(|stop| stop.thread).collect();
    assert_eq!(tally(hits.clone()), [25; 4]);
    assert_eq!(Past::of(&session.chunks).visitors(visit), hits);
}

#[test]
fn counts_stay_exact_among_timer_signals_and_short_lived_threads() {
    let mut session = Session::start(&build("storm.c", &["-O0"]), &[]);
    session.process.pass_signals(&[Signal(libc::SIGALRM)]);
    let visit = session.symbol("visit");
    let stops = session.finish(Some(visit), |_, _| {});
    let hits: Vec<_> = stops.iter().filter(|s| s.reason == StopReason::SoftwareBreakpoint).map(|s| s.thread).collect();
    assert_eq!(tally(hits.clone()), [10; 30]);
    assert_eq!(Past::of(&session.chunks).visitors(visit), hits);
}

#[test]
fn spinning_threads_take_turns_and_our_errands_leave_no_trace() {
    let mut session = Session::start(&build("spin.c", &["-O0", "-static"]), &[]);
    let take_turn = session.symbol("take_turn");
    let stops = session.finish(Some(take_turn), |_, _| {});
    assert_eq!(tally(stops.iter().map(|stop| stop.thread)), [5, 5]);

    // Between its first turn and its last, a thread runs these two functions and nothing else.
    let past = Past::of(&session.chunks);
    let code = session.process.code();
    let ranges = [session.symbol("play"), take_turn].map(|address| code.function(address).unwrap().range);
    for thread in [stops[0].thread, stops[1].thread] {
        let own: Vec<_> = past.instructions.iter().filter(|(t, _)| *t == thread).map(|(_, at)| *at).collect();
        let turns =
            own.iter().position(|&at| at == take_turn).unwrap()..own.iter().rposition(|&at| at == take_turn).unwrap();
        let mut strays = own[turns].iter().filter(|at| !ranges.iter().any(|range| range.contains(at)));
        assert_eq!(strays.next(), None);
    }
}

#[test]
fn stepping_through_a_spin_wait_lets_the_other_thread_run() {
    let mut session = Session::start(&build("spin.c", &["-O0", "-static"]), &[]);
    let thread = run_to(&mut session, "take_turn");
    let play = session.symbol("play");
    let play = session.process.code().function(play).unwrap().range;
    let take_turn = session.symbol("take_turn");
    while !play.contains(&session.pc(thread)) {
        session.resume(&[(thread, Action::Step(None))], false);
    }
    let stop = session.resume(&[(thread, Action::RangeStep(play.start.0..play.end.0))], true);
    assert_eq!((stop, session.pc(thread)), (Stop { thread, reason: StopReason::Stepped }, take_turn));
    session.finish(None, |_, _| {});
}

#[test]
fn any_thread_can_be_stepped_while_the_others_stand_still() {
    let mut session = Session::start(&build("threads.c", &["-O0", "-static"]), &[]);
    let first = run_to(&mut session, "visit");
    let main = session.main_thread();
    let registers = session.process.registers(first).unwrap();
    session.chunks.clear();
    for _ in 0..3 {
        let stop = session.resume(&[(main, Action::Step(None))], false);
        assert_eq!(stop, Stop { thread: main, reason: StopReason::Stepped });
    }
    assert_eq!(session.process.registers(first).unwrap(), registers);
    assert_eq!(Past::of(&session.chunks).instructions.iter().map(|(thread, _)| *thread).collect::<Vec<_>>(), [main; 3]);
    session.finish(None, |_, _| {});
}

#[test]
fn an_interrupt_stops_any_wait_and_the_program_does_not_notice() {
    let program = build("busy.c", &["-O0", "-static"]);
    for way in ["spin", "handler", "sleep"] {
        let mut session = Session::start(&program, &[way.into()]);
        session.process.pass_signals(&[Signal(libc::SIGALRM)]);
        let thread = run_to(&mut session, "dprintf");
        for _ in 0..3 {
            session.process.resume(&[], true).unwrap();
            assert_eq!(session.process.wait(Duration::from_millis(30)).unwrap(), None);
            session.process.interrupt().unwrap();
            assert_eq!(session.wait(), Stop { thread, reason: StopReason::Signal(Signal::INT) });
            let last = *Past::of(&std::mem::take(&mut session.chunks)).exceptions.last().unwrap();
            assert_eq!(
                last,
                Exception { kind: ExceptionKind::Interrupt, return_address: session.pc(thread), isa: Isa::A64 }
            );
        }
        let done = session.symbol("done");
        session.process.write_memory(done, &[1]).unwrap();
        assert_eq!(session.finish(None, |_, _| {}), []);
    }
}

#[test]
fn a_breakpoint_stops_code_that_is_already_translated() {
    let mut session = Session::start(&build("branches.c", &["-O0", "-static"]), &[]);
    run_to(&mut session, "longjmp");
    run_to(&mut session, "fibonacci");
}

#[test]
fn the_small_sink_keeps_the_newest_trace() {
    let program = build("exceptions.cpp", &["-O0"]);
    let [whole, wrapped] = [None, Some("tmc_etf0".into())].map(|sink| {
        let mut session = Session::start_under(repeatable, &program, &[], false);
        session.process.start_trace(&TraceOptions { sink, ..Default::default() }).unwrap();
        session.finish(None, |_, _| {});
        session.chunks
    });
    assert_eq!(wrapped.iter().map(|chunk| chunk.bytes.len()).sum::<usize>(), 64 << 10);
    assert_eq!(wrapped[0].loss, Some(Loss::Wrapped));
    assert!(wrapped[0].bytes.starts_with(&[0xff, 0xff, 0xff, 0x7f].repeat(4)));

    let (all, newest) = (Past::of(&whole).addresses(), Past::with_gaps(&wrapped).addresses());
    assert!((100_000..all.len() / 2).contains(&newest.len()));
    assert_same(&newest, &all[all.len() - newest.len()..]);
}

#[test]
fn options_that_cannot_be_met_leave_the_recording_as_it_was() {
    let mut session = Session::start(&build("jit.c", &["-static"]), &[]);
    let error = session.process.start_trace(&TraceOptions { sink: Some("tpiu0".into()), ..Default::default() });
    assert_eq!(error.unwrap_err().to_string(), "there is no sink \"tpiu0\"; the sinks are tmc_etr0 and tmc_etf0");
    for options in [
        TraceOptions { mode: Some(crate::Mode::Parallel), ..Default::default() },
        TraceOptions { cpus: "0".parse().ok(), ..Default::default() },
        TraceOptions { kernel: true, ..Default::default() },
    ] {
        assert!(session.process.start_trace(&options).unwrap_err().to_string().contains(" needs a board: "));
    }
    session.finish(None, |_, _| {});
    assert_eq!(Past::of(&session.chunks).instructions[0].1, session.symbol("_start"));
}

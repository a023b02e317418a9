//! 32-bit programs, under qemu-arm.

use etmdb_core::{Action, Signal, StopReason};

use super::oracles::{check, check_any_length};
use super::past::{Past, assert_same};
use super::{Session, build};
use crate::Control;

#[test]
fn histories_equal_qemus_log_and_opencsd() {
    check(&build("branches.c", &["-marm", "-O2", "-static"]), &[]);
    check(&build("exceptions.cpp", &["-mthumb", "-O2", "-static"]), &[]);
    check(&build("signals.c", &["-mthumb", "-O0"]), &[]);
}

#[test]
fn every_kind_of_branch_is_traced_and_stepped_alike() {
    let program = build("aarch32.S", &["-mthumb", "-static", "-nostdlib"]);
    let expected = check_any_length(&program, &[]).addresses();
    assert!(expected.len() > 150);

    let mut session = Session::start(&program, &[]);
    let (thread, mut visited, mut signal) = (session.main_thread(), Vec::new(), None);
    loop {
        let pc = session.pc(thread);
        let delivered = signal.take();
        match session.resume(&[(thread, Action::Step(delivered))], true).reason {
            StopReason::Stepped if delivered.is_some() => assert_eq!(session.pc(thread), session.symbol("on_signal")),
            StopReason::Stepped => visited.push(pc),
            StopReason::Signal(received) => {
                visited.extend((session.pc(thread) != pc).then_some(pc));
                signal = Some(received);
            }
            end => {
                assert_eq!(end, StopReason::Exited(0));
                visited.push(pc);
                break;
            }
        }
    }
    assert_same(&visited, &expected);
    assert_same(&Past::of(&session.chunks).addresses(), &expected);
}

#[test]
fn threads_signals_and_children_leave_the_counts_exact() {
    for (source, function, hits) in [("storm.c", "visit", 300), ("spin.c", "take_turn", 10), ("forks.c", "both", 1)] {
        let mut session = Session::start(&build(source, &["-mthumb", "-O0", "-static"]), &[]);
        session.process.pass_signals(&[Signal(libc::SIGALRM)]);
        let function = session.symbol(function);
        let stops = session.finish(Some(function), |_, _| {});
        let threads: Vec<_> =
            stops.iter().filter(|s| s.reason == StopReason::SoftwareBreakpoint).map(|s| s.thread).collect();
        assert_eq!((threads.len(), &threads), (hits, &Past::of(&session.chunks).visitors(function)), "{source}");
    }
}

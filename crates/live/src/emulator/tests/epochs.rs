//! The pauses between epochs change nothing, and their snapshots have all private memory.

use std::fs::{self, File};
use std::time::{Duration, Instant, SystemTime};

use etmdb_capture::system_calls::number::EXIT_GROUP;
use etmdb_capture::system_calls::{Change, Doubt};
use etmdb_capture::{EVERYWHERE, Entry, ProcessState};
use etmdb_core::aarch64::{PC, x};
use etmdb_core::{Action, Address, Signal, StopReason};

use super::past::{Past, assert_same};
use super::{Built, Session, TIME_LIMIT, build, repeatable, software};
use crate::{Control, Copier, EpochLength, Tracing};

const SHORT: EpochLength = EpochLength { instructions: 1000, duration: Duration::ZERO, bytes: u64::MAX };
const ENDLESS: EpochLength = EpochLength { instructions: u64::MAX, ..SHORT };
const PAGE: u64 = 4096;

/// Runs to the end, with every signal passed. Returns how it ended, and the snapshots between the epochs.
fn run_in_epochs(session: &mut Session, length: EpochLength) -> (StopReason, Vec<ProcessState>) {
    let (start, mut copier, mut snapshots) = (Instant::now(), Copier::default(), Vec::new());
    let process = &mut session.process;
    process.pass_signals(&Vec::from_iter((1..=64).map(Signal)));
    process.begin_epoch(length);
    process.resume(&[], true).unwrap();
    loop {
        assert!(start.elapsed() < TIME_LIMIT, "the program did not end");
        let stop = process.wait(Duration::from_millis(50)).unwrap();
        if stop.is_some() || process.is_between_epochs() {
            session.chunks.extend(process.guest.scheduler.recorder.take());
        }
        if let Some(stop) = stop {
            return (stop.reason, snapshots);
        } else if process.is_between_epochs() {
            snapshots.push(copier.copy(process, 0).0);
            process.begin_epoch(length);
        }
    }
}

fn read<const N: usize>(state: &ProcessState, address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    ((state.read)(Address(address), &mut bytes) == N).then_some(bytes)
}

/// Starts kinds_of_memory.c, with a file of this age to map.
fn with_file(program: &Built, age: Duration, more: &[&str]) -> Session {
    let path = program.directory.path().join("data");
    fs::write(&path, "file").unwrap();
    File::open(&path).unwrap().set_modified(SystemTime::now() - age).unwrap();
    Session::start(program, &Vec::from_iter([path.into()].into_iter().chain(more.iter().map(Into::into))))
}

#[test]
fn pauses_leave_the_path_as_it_was() {
    let program = build("exceptions.cpp", &["-O0"]);
    let [mut plain, mut paused] = [(); 2].map(|()| Session::start_under(repeatable, &program, &[], false));
    plain.finish(None, |_, _| {});
    let (end, snapshots) = run_in_epochs(&mut paused, SHORT);
    assert_eq!(end, StopReason::Exited(0));
    assert!(snapshots.len() > 1);
    // A call that a stop has come just before is made again.
    let [mut plain, mut paused] = [plain, paused].map(|session| Past::of(&session.chunks).addresses());
    plain.dedup();
    paused.dedup();
    assert_same(&paused, &plain);
}

#[test]
fn threads_and_signals_go_on_through_pauses() {
    for source in ["threads.c", "signals.c"] {
        let mut session = Session::start(&build(source, &["-O1", "-static", "-pthread"]), &[]);
        assert_eq!(run_in_epochs(&mut session, SHORT).0, StopReason::Exited(0), "{source}");
        assert!(!Past::of(&session.chunks).instructions.is_empty());
    }
}

#[test]
fn the_last_snapshot_is_just_before_the_exit_or_the_fatal_signal() {
    for flags in [&["-O1"][..], &["-O1", "-static"]] {
        let program = build("kinds_of_memory.c", flags);
        let (end, snapshots) = run_in_epochs(&mut with_file(&program, Duration::ZERO, &[]), ENDLESS);
        assert_eq!((end, snapshots.len()), (StopReason::Exited(0), 1));
        let registers = snapshots[0].threads.values().next().unwrap();
        assert_eq!(registers.get_u64(x(8)), Some(EXIT_GROUP));
        assert_eq!(read(&snapshots[0], registers.get_u64(PC).unwrap()).map(u32::from_le_bytes), Some(0xd400_0001));

        let (end, snapshots) = run_in_epochs(&mut with_file(&program, Duration::ZERO, &["abort"]), ENDLESS);
        assert_eq!((end, snapshots.len()), (StopReason::Killed(Signal(libc::SIGABRT)), 1));
    }
}

#[test]
fn a_signal_that_has_a_handler_costs_no_snapshot() {
    let program = build("repeats.c", &["-O1", "-static", "-pthread"]);
    for case in ["one_shot_handlers", "handlers_after_main"] {
        let (end, snapshots) = run_in_epochs(&mut Session::start(&program, &[case.into()]), ENDLESS);
        assert_eq!((end, snapshots.len()), (StopReason::Exited(0), 1), "{case}");
    }
}

#[test]
fn a_call_that_loses_all_memory_does_not_end_an_epoch_before_its_time() {
    let program = build("repeats.c", &["-O1", "-static", "-pthread"]);
    let mut session = Session::start(&program, &["undescribed_calls".into()]);
    let (end, snapshots) = run_in_epochs(&mut session, EpochLength { duration: Duration::MAX, ..ENDLESS });
    assert_eq!((end, snapshots.len()), (StopReason::Exited(0), 1));
    let loss = Change::Forget(EVERYWHERE, Doubt::UndescribedCall);
    let is_loss = |entry: &Entry| matches!(entry, Entry::Syscall(call) if call.changes.contains(&loss));
    assert!(session.process.take_syscalls().iter().any(is_loss));
}

#[test]
fn a_snapshot_has_all_private_memory_and_says_what_has_changed() {
    let program = build("kinds_of_memory.c", &["-O1"]);
    // A young file is copied, and an old one is read when it is needed.
    for age in [Duration::ZERO, Duration::from_secs(3600)] {
        let (mut session, mut copier) = (with_file(&program, age, &[]), Copier::default());
        let (look, thread) = (software(session.symbol("look")), session.main_thread());
        let [(first, _), (second, replaced_bytes)] = [(); 2].map(|()| {
            session.process.insert_breakpoint(look).unwrap();
            assert_eq!(session.resume(&[], true).reason, StopReason::SoftwareBreakpoint);
            session.process.remove_breakpoint(look).unwrap();
            session.resume(&[(thread, Action::Step(None))], false);
            copier.copy(&mut session.process, 0)
        });
        let [heap, hidden, reserved, file, shared] = ["heap", "hidden", "reserved", "file", "shared"]
            .map(|name| u64::from_le_bytes(read(&first, session.symbol(name).0).unwrap()));
        for state in [&first, &second] {
            assert_eq!(read(state, heap + 1000 * PAGE - 1), Some(*b"hh"));
            assert_eq!(read(state, hidden), Some(*b"p"));
            assert_eq!(read(state, reserved + PAGE), Some([0]));
            assert_eq!(read(state, file), Some(*b"file\0"));
            assert_eq!(read::<1>(state, shared), None);
        }
        let edited = [10, 20, 30].map(|page| heap + page * PAGE);
        assert_eq!(edited.map(|address| read(&first, address)), [Some(*b"h"); 3]);
        assert_eq!(edited.map(|address| read(&second, address)), [Some(*b"x"), Some([0]), None]);
        let changed = second.changed.as_ref().unwrap();
        let in_heap: Vec<_> = changed.overlapping(heap..heap + 1024 * PAGE).cloned().collect();
        assert_eq!(in_heap, edited.map(|start| start..start + PAGE));
        assert!(first.changed.is_none() && (3 * PAGE..32 * PAGE).contains(&replaced_bytes), "{replaced_bytes}");

        // The stub is QEMU's own account of every page that the program can read.
        for area in session.process.guest.memory().unwrap().areas.iter().filter(|area| !area.shared) {
            for start in (area.range.start.0..area.range.end.0).step_by(PAGE as usize) {
                let mut truth = [0; 64];
                if session.process.guest.scheduler.stub.read_memory(Address(start + PAGE - 64), &mut truth) == 64 {
                    assert_eq!(read(&second, start + PAGE - 64), Some(truth), "{start:#x} in {area:?}");
                }
            }
        }

        fs::write(program.directory.path().join("data"), "other").unwrap();
        assert!(read(&first, file).is_none_or(|bytes| bytes == *b"file"));
    }
}

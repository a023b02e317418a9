//! What is dropped from a journal, and what a history makes of the rest.

use std::sync::Arc;

use etmdb_capture::system_calls::{Call, Change};
use etmdb_capture::{Entry, Journal, Period, ProcessState};
use etmdb_core::{Address, ThreadId};
use etmdb_decode::{Chunk, Framing, Gap, Loss};
use etmdb_image::{AddressSpace, Area, CoreContents};

use crate::{Attribution, Histories};

/// Returns a run of these threads, in which the trace of each is empty.
fn run_of(threads: &[u32]) -> Entry {
    let chunk = |&thread| Chunk {
        bytes: Default::default(),
        framing: Framing::Frames,
        tracers: Default::default(),
        code: Arc::new(AddressSpace::new([])),
        thread: Some(ThreadId(thread)),
        loss: None,
    };
    let period = Period { stream: 0, span: 0..1, shared_clock: true };
    Entry::Together(threads.iter().map(chunk).collect(), vec![period; threads.len()])
}

#[test]
fn trimming_the_runs_of_several_threads_is_a_loss_for_each() {
    let mut journal = Journal::default();
    for threads in [[1, 2], [1, 2], [1, 3]] {
        journal.push(run_of(&threads));
    }
    journal.trim(0, 1);
    let mut histories = Histories::new(Attribution::ByContext);
    histories.replay(&journal);
    for thread in [1, 2, 3] {
        assert_eq!(histories.thread(ThreadId(thread)).lost_before(), [Gap::Lost(Loss::Wrapped)]);
    }
}

fn snapshot(number: u64, replaced_bytes: u64) -> Entry {
    let range = Address(number)..Address(number + 1);
    let area = Area { range, writable: true, executable: false, shared: false, file: None, keep: CoreContents::All };
    let state =
        ProcessState { threads: [].into(), areas: vec![area], read: Box::new(|_, _| 0), log: None, changed: None };
    Entry::snapshot(state, replaced_bytes)
}

fn syscall(ordinal: u64, bytes: u64) -> Entry {
    let call = Call {
        thread: ThreadId(1),
        ordinal,
        number: 0,
        arguments: [0; 6],
        is_overlapped: false,
        changes: vec![Change::Write(0, vec![0; bytes as usize].into())],
        result: 0,
    };
    Entry::Syscall(Arc::new(call))
}

/// Returns a history that has had these runs, with no limit.
fn histories_of(runs: Vec<Vec<Entry>>) -> Histories {
    let mut histories = Histories::new(Attribution::ByContext);
    for run in runs {
        for entry in run {
            histories.apply(entry);
        }
        histories.end_run(u64::MAX);
    }
    histories
}

fn kept(histories: &Histories) -> Vec<String> {
    let name = |entry: &Entry| match entry {
        Entry::Snapshot { state, .. } => format!("snapshot {}", state.areas[0].range.start.0),
        Entry::Syscall(call) => format!("syscall {}", call.ordinal),
        Entry::Edit { .. } => "edit".into(),
        _ => "trace".into(),
    };
    histories.journal().entries.iter().map(name).collect()
}

#[test]
fn snapshots_and_system_calls_go_with_their_run_and_no_sooner() {
    let run = |number| vec![snapshot(number, 1 << 20), run_of(&[1]), syscall(number, 0)];
    let mut histories = histories_of(vec![run(1), run(2)]);
    assert!(!histories.end_run(3 << 20));
    assert_eq!(kept(&histories).len(), 6);

    for entry in run(3) {
        histories.apply(entry);
    }
    assert!(histories.end_run(3 << 20));
    assert_eq!(kept(&histories), ["snapshot 3", "trace", "syscall 3"]);
}

#[test]
fn the_oldest_snapshots_of_a_board_make_room_but_edits_and_trace_stay() {
    let first = vec![snapshot(1, 100), Entry::edit(), snapshot(1, 100), run_of(&[1])];
    let mut histories = histories_of(vec![first, vec![snapshot(2, 100), run_of(&[1])]]);
    histories.limit_snapshots(100);
    assert_eq!(kept(&histories), ["edit", "trace", "snapshot 2", "trace"]);

    // The runs still begin at the right entries.
    histories.apply(snapshot(3, 0));
    assert!(histories.end_run(0));
    assert_eq!(kept(&histories), ["snapshot 3"]);
}

#[test]
fn the_mappings_of_a_dropped_snapshot_stay_until_the_recording_or_the_program_ends() {
    let earlier = |histories: &Histories| histories.journal().earlier_areas.first().map(|area| area.range.start.0);
    let mut histories = histories_of(vec![vec![snapshot(1, 0), run_of(&[1])]]);
    histories.apply(run_of(&[1]));
    histories.end_run(0);
    assert_eq!(earlier(&histories), Some(1));

    let wrapped = Entry::Trace(Chunk { loss: Some(Loss::Wrapped), ..run_of(&[1]).chunks()[0].clone() });
    histories.apply(snapshot(2, 0));
    histories.apply(wrapped.clone());
    assert_eq!((kept(&histories), earlier(&histories)), (vec!["trace".into()], Some(2)));
    histories.apply(wrapped);
    assert_eq!(earlier(&histories), Some(2));

    histories.apply(snapshot(3, 10));
    histories.limit_snapshots(0);
    assert_eq!(earlier(&histories), Some(3));
    histories.drop_snapshots();
    assert_eq!(earlier(&histories), None);
}

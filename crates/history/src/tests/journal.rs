//! What is dropped from a journal, and what a history makes of the rest.

use std::sync::Arc;

use etmdb_capture::system_calls::{Call, Change};
use etmdb_capture::{Entry, Journal, LogState, Period, ProcessFacts, ProcessState};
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

#[test]
fn a_thread_whose_trace_was_all_overwritten_has_that_for_its_reason() {
    for loss in [None, Some(Loss::Wrapped)] {
        let Entry::Together(mut chunks, periods) = run_of(&[1]) else { unreachable!() };
        chunks[0] = Chunk { thread: None, loss, ..chunks[0].clone() };
        let mut journal = Journal::default();
        journal.push(Entry::Together(chunks, periods));
        journal.push(Entry::Stop { thread: ThreadId(1), pc: Address(4), code: AddressSpace::new([]) });
        let mut histories = Histories::new(Attribution::ByContext);
        histories.replay(&journal);
        assert_eq!(histories.thread(ThreadId(1)).lost_before(), Vec::from_iter(loss.map(Gap::Lost)));
    }
}

fn snapshot(number: u64, replaced_bytes: u64) -> Entry {
    let range = Address(number)..Address(number + 1);
    let area = Area { range, writable: true, executable: false, shared: false, file: None, keep: CoreContents::All };
    let state = ProcessState {
        threads: [].into(),
        areas: vec![area],
        read: Box::new(|_, _| 0),
        log: None,
        changed: None,
        unwritten: Default::default(),
    };
    Entry::snapshot(state, replaced_bytes)
}

fn syscall(ordinal: u64, bytes: u64) -> Entry {
    let call = Call {
        thread: ThreadId(1),
        ordinal,
        number: 0,
        arguments: [0; 6],
        is_overlapped: false,
        clocks: Default::default(),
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

fn epoch_start(number: u64, replaced_bytes: u64) -> Entry {
    let Entry::Snapshot { state, .. } = snapshot(number, 0) else { unreachable!() };
    let threads = [(ThreadId(1), Default::default())].into();
    let state = ProcessState { threads, log: Some(LogState::default()), ..Arc::into_inner(state).unwrap() };
    Entry::snapshot(state, replaced_bytes)
}

/// Returns the runs of an epoch that takes 2 MiB, and has a stop in its middle.
fn epoch(number: u64) -> [Vec<Entry>; 2] {
    let stop = Entry::Stop { thread: ThreadId(1), pc: Address(0), code: AddressSpace::new([]) };
    [vec![epoch_start(number, 1 << 20), run_of(&[1]), stop], vec![run_of(&[1]), syscall(number, 1 << 20)]]
}

fn snapshots_and_calls(mut names: Vec<String>) -> Vec<String> {
    names.retain(|name| name != "trace");
    names
}

#[test]
fn epochs_go_whole_and_the_last_whole_one_stays() {
    let mut histories = histories_of((1..=4).flat_map(epoch).collect());
    histories.limit_snapshots(0);
    assert!(!histories.end_run(9 << 20));
    assert!(histories.end_run(7 << 20));
    assert_eq!(kept(&histories)[..2], ["snapshot 2", "trace"]);
    histories.apply(epoch_start(5, 0));
    assert!(histories.end_run(0));
    assert_eq!(snapshots_and_calls(kept(&histories)), ["snapshot 4", "syscall 4", "snapshot 5"]);
}

#[test]
fn runs_after_the_end_of_the_log_go_one_by_one() {
    let mut runs = Vec::from(epoch(1));
    runs.extend([vec![Entry::edit(), run_of(&[1])], vec![run_of(&[1])]]);
    let mut histories = histories_of(runs);
    histories.apply(run_of(&[1]));
    assert!(histories.end_run(0));
    assert_eq!(kept(&histories), ["trace"]);
}

#[test]
fn a_journal_with_no_history_is_trimmed_to_the_start_of_an_epoch() {
    let mut journal = Journal { entries: (1..=4).flat_map(epoch).flatten().collect(), ..Journal::default() };
    for (limit, first) in [(6 << 20, 2), (0, 3)] {
        journal.trim(limit, journal.entries.len());
        let mut histories = Histories::new(Attribution::ByContext);
        histories.replay(&journal);
        assert_eq!(
            snapshots_and_calls(kept(&histories))[..2],
            [format!("snapshot {first}"), format!("syscall {first}")]
        );
        assert_eq!(histories.thread(ThreadId(1)).lost_before(), [Gap::Dropped]);
    }
}

#[test]
fn the_facts_outlast_a_wrap_and_a_restart() {
    let mut histories = Histories::new(Attribution::ByContext);
    histories.set_facts(ProcessFacts { auxv: vec![7], ..ProcessFacts::default() });
    histories.apply(Entry::Trace(Chunk { loss: Some(Loss::Wrapped), ..run_of(&[1]).chunks()[0].clone() }));
    histories.restart();
    assert_eq!(histories.journal().facts.auxv, [7]);
}

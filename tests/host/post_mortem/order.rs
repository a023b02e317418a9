//! Which thread ran what, and in which order, when several CPUs were traced.

use super::model::{AT, Board, CONTEXT_IDS, PerfData, RAW, TRUNCATED, Trace, with_library};
use crate::harness::Server;

/// Returns the trace of two CPUs. Thread 100 runs on CPU 0, on CPU 1 and on CPU 0 again, and comes back to CPU 0 with
/// no change of context.
fn migration(timestamps: bool) -> [Trace; 2] {
    let time = |trace: Trace, time| if timestamps { trace.time(time) } else { trace };
    let stay = |trace, start: u64, at: u8| time(time(trace, at).runs(Some(100), AT + start..AT + start + 8), at + 1);
    [stay(stay(Trace::new(), 0, 10), 16, 30), stay(Trace::new(), 8, 20)]
}

fn shared_sink(traces: &[Trace; 2]) -> PerfData {
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.start(100, 0);
    data.start(100, 1);
    data.chunk(100, 1, &[traces[0].framed(0), traces[1].framed(1)].concat(), 0);
    data
}

#[test]
fn timestamps_join_a_thread_across_cpus() {
    let board = Board::new();
    assert_eq!(board.history(&shared_sink(&migration(true)), AT, &[]).0, "100: 0-8 8-10 10-18");

    // With a sink for each CPU, the chunks overlap in time.
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.start(100, 0);
    data.start(100, 1);
    for cpu in [1, 0] {
        data.chunk(100, cpu, &migration(true)[usize::from(cpu)].0, RAW);
    }
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-8 8-10 10-18");
}

#[test]
fn where_nothing_orders_two_cpus_there_is_a_gap() {
    let board = Board::new();
    let (history, said) = board.history(&shared_sink(&migration(false)), AT, &[]);
    assert_eq!(history, "100: 0-8 gap 10-18 gap 8-10");
    assert!(said.contains("no timestamp says in which order"), "{said}");

    // A counter too coarse to tell them apart is no better.
    let coarse = [0, 8].map(|start| Trace::new().time(5).runs(Some(100), AT + start..AT + start + 8).time(5));
    assert_eq!(board.history(&shared_sink(&coarse), AT, &[]).0, "100: 0-8 gap 8-10");
}

#[test]
fn the_records_order_slices_that_have_no_timestamps() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    for (index, cpu) in (0..).zip([2, 0, 1, 0]) {
        data.slice(100, cpu, AT + 8 * index..AT + 8 * index + 8);
    }
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-8 8-10 10-18 18-20");
}

#[test]
fn a_context_change_leaves_earlier_ranges_with_their_own_thread() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.start(100, 0);
    let trace = Trace::new().runs(Some(100), AT..AT + 8).runs(Some(101), AT + 32..AT + 48);
    data.chunk(100, 0, &trace.runs(Some(100), AT + 8..AT + 12).framed(0), 0);
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-8 8-c 101: 20-30");
    assert_eq!(board.history(&data, AT, &[&"--thread=101"]).0, "101: 20-30");
}

#[test]
fn switch_records_name_the_thread_where_only_one_ran() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(0));
    data.flags |= PerfData::CONTEXT_SWITCH;
    let stay = |start: u64, cpu| Trace::new().runs(None, AT + start..AT + start + 8).framed(cpu);
    data.start(100, 0);
    data.start(101, 1);
    data.chunk(101, 1, &[stay(0, 0), stay(32, 1)].concat(), 0);
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-8 101: 20-28");

    // Two threads share this chunk, so it is neither's, and each may have missed something.
    data.start(100, 0);
    data.event(15, 0, (101, 0), &[0; 8]);
    data.chunk(101, 0, &stay(64, 0), 0);
    data.start(100, 0);
    data.chunk(100, 0, &stay(8, 0), 0);
    let (history, said) = board.history(&data, AT, &[]);
    assert_eq!(history, "100: 0-8 gap 8-10 101: 20-28");
    assert!(said.contains("2 instructions ran in the idle task or in no known thread"), "{said}");
}

#[test]
fn trace_lost_on_one_cpu_is_a_gap_only_for_those_who_could_have_been_there() {
    let board = Board::new();
    let stay = |trace: Trace, start: u64, at| trace.time(at).runs(Some(100), AT + start..AT + start + 8).time(at + 1);
    let own = stay(stay(stay(Trace::new(), 0, 10), 8, 20), 16, 40);
    let overflow = Trace::new().time(25).bytes(&[0x00, 0x05]).bytes(&Trace::new().0).time(30);
    assert_eq!(board.history(&shared_sink(&[own, overflow]), AT, &[]).0, "100: 0-8 8-10 gap 10-18");
}

#[test]
fn a_sink_that_could_not_start_leaves_a_gap() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.slice(100, 0, AT..AT + 8);
    data.start(100, 1);
    data.aux(100, 1, 0, TRUNCATED);
    data.slice(100, 1, AT + 8..AT + 16);
    data.slice(100, 0, AT + 16..AT + 24);
    let (history, said) = board.history(&data, AT, &[]);
    assert_eq!(history, "100: 0-8 gap 8-10 10-18");
    assert!(said.contains("the kernel dropped trace"), "{said}");
}

#[test]
fn a_file_with_no_timestamps_says_that_its_threads_are_not_ordered() {
    let (board, mut data) = (Board::new(), with_library(PerfData::new(CONTEXT_IDS)));
    data.slice(100, 0, AT..AT + 16);
    data.slice(101, 1, AT..AT + 8);
    data.write(&board.path("perf.data"));
    let server =
        Server::start("replay", |etmdb| etmdb.arg(board.path("perf.data")).arg("--sysroot").arg(board.0.path()));
    let mut gdb = server.debug();
    gdb.expect("reverse-continue", &["no timestamps order the threads"]);
    gdb.expect("monitor info record", &["At instruction 1."]);
}

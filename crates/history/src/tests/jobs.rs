//! Several jobs against one, on public traces. Segments are tiny here, so even a short trace is shared out.

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use etmdb_capture::{Capture, InputOptions, Order, Period};
use etmdb_decode::{Chunk, Decoded, Event, Observer, ParallelDecoder, Reducer, Run, Segment, SegmentObserver};

use crate::{Attribution, Histories};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Opens one of the public traces, which are kept beside the project or where `ETMDB_TEST_DATA` says.
fn public_trace(name: &str) -> Capture {
    etmdb_decode::use_tiny_segments();
    let root = Path::new(PROJECT).join(std::env::var_os("ETMDB_TEST_DATA").unwrap_or("../shared".into()));
    etmdb_capture::open(&root.join("traces").join(name), &InputOptions::default()).unwrap()
}

fn sample(name: &str) -> Capture {
    etmdb_decode::use_tiny_segments();
    let samples = Path::new(PROJECT).join("examples/samples");
    let options = InputOptions { sysroot: Some(samples.clone()), ..InputOptions::default() };
    etmdb_capture::open(&samples.join(name), &options).unwrap()
}

/// Returns everything that the index holds.
fn index(capture: &Capture, jobs: usize) -> String {
    let attribution = capture.source_threads.clone().map_or(Attribution::ByContext, Attribution::BySource);
    let mut histories = Histories::new(attribution).with_jobs(NonZeroUsize::new(jobs).unwrap());
    match &capture.order {
        Order::Concurrent(periods) => histories.append_concurrent(&capture.chunks, periods, |_| true),
        _ => histories.append(&capture.chunks),
    }
    let mut text = format!("{:?} {}\n", histories.missing_code().collect::<Vec<_>>(), histories.unattributed());
    for (thread, history) in histories.iter() {
        let ends = (history.lost_before(), history.lost_after(), history.end_pc());
        writeln!(text, "{thread} {ends:?} {:?}", history.calls).unwrap();
        for slice in &history.slices {
            let when = (slice.first, slice.count, history.time_at(slice.first), history.time_at(slice.end() - 1));
            let (code, stacks) = ((slice.space.version(), &slice.code), (slice.entry, &slice.stack_changes));
            writeln!(text, "{when:?} {code:?} {stacks:?} {:?}", slice.gap).unwrap();
        }
    }
    text
}

#[track_caller]
fn assert_jobs_agree(capture: &Capture, name: &str) {
    let one = index(capture, 1);
    for jobs in [2, 7] {
        let several = index(capture, jobs);
        let difference = one.lines().zip(several.lines()).find(|(one, several)| one != several);
        assert!(one == several, "{name} with {jobs} jobs: {difference:?}");
    }
}

#[test]
#[ignore = "needs the public traces"]
fn instructions_in_no_known_thread_are_counted_however_the_trace_is_joined() {
    // This tracer gives no context IDs.
    let mut capture = public_trace("tc2-ptm-rstk-t32");
    let mut by_source = Histories::new(Attribution::BySource(capture.source_threads.take().unwrap()));
    by_source.append(&capture.chunks);
    let all: u64 = by_source.iter().map(|(_, history)| history.instructions()).sum();

    let [mut serial, mut concurrent] = [(); 2].map(|()| Histories::new(Attribution::ByContext));
    serial.append(&capture.chunks);
    let periods = vec![Period { stream: 0, span: 0..1, shared_clock: false }; capture.chunks.len()];
    concurrent.append_concurrent(&capture.chunks, &periods, |_| true);
    assert!(all > 0);
    assert_eq!([&by_source, &serial, &concurrent].map(Histories::unattributed), [0, all, all]);
}

#[test]
#[ignore = "needs the public traces"]
fn any_number_of_jobs_builds_the_same_index() {
    let names = ["juno-uname-002", "juno_r1_1", "juno-ret-stck", "TC2", "tc2-ptm-rstk-t32", "001-ack_test"];
    for name in names.into_iter().chain(["maxspec0_commopt1", "ts_marker", "simpleperf/perf_etm.data"]) {
        assert_jobs_agree_whole_and_damaged(public_trace(name), name);
    }
}

#[test]
fn any_number_of_jobs_builds_the_same_index_of_the_samples() {
    for name in ["workers.perf.data", "ledger.perf.data"] {
        assert_jobs_agree_whole_and_damaged(sample(name), name);
    }
}

fn assert_jobs_agree_whole_and_damaged(mut capture: Capture, name: &str) {
    assert_jobs_agree(&capture, name);

    // Damage makes wrong guesses likely, and the time slices of a snapshot's cores take the other way to the index.
    for chunk in &mut capture.chunks {
        let mut bytes = chunk.bytes.to_vec();
        for byte in bytes.iter_mut().step_by(1013) {
            *byte = byte.wrapping_mul(37);
        }
        chunk.bytes = bytes.into();
    }
    assert_jobs_agree(&capture, &format!("damaged {name}"));
    let period = |index| Period { stream: 0, span: index..index + 1, shared_clock: false };
    (capture.order, capture.source_threads) =
        (Order::Concurrent((0..capture.chunks.len()).map(period).collect()), None);
    assert_jobs_agree(&capture, &format!("damaged, concurrent {name}"));
}

/// Says of each segment whether a job decoded it.
#[derive(Default)]
struct Signature(bool);

impl Observer for Signature {
    fn run(&mut self, _: &Run, _: bool) {}

    fn event(&mut self, _: Event) {}
}

impl SegmentObserver for Signature {
    fn begin_segment(&mut self, _: Segment) {}

    fn end_segment(&mut self) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

impl Reducer for Signature {
    type Output = bool;

    fn fork(&self) -> Self {
        Self(true)
    }

    fn output(&mut self) -> bool {
        self.0
    }
}

#[test]
#[ignore = "needs the public traces"]
fn most_of_the_work_of_the_jobs_stands() {
    for (name, copies) in [("bugfix-exact-match", 1), ("tc2-ptm-rstk-t32", 16), ("TC2", 32), ("001-ack_test", 64)] {
        let chunk = public_trace(name).chunks.remove(0);
        let chunks = [Arc::new(Chunk { bytes: chunk.bytes.repeat(copies).into(), ..chunk })];
        let mut counts = [0, 0];
        ParallelDecoder::<Signature>::default().decode(&chunks, None, NonZeroUsize::new(2).unwrap(), |part| {
            if let Decoded::Segment(by_job) = part {
                counts[usize::from(by_job)] += 1;
            }
        });
        assert!(counts[0] > 0 && counts[1] > 4 * counts[0], "{name}: {counts:?}");
    }
}

use etmdb_decode::Protocol;
use etmdb_decode::etm4::{self, ASYNC};
use etmdb_image::AddressSpace;

use super::*;
use crate::board::trace::records::{Record, Stamp};
use crate::board::trace::tracker::AuxTracker;
use crate::board::trace::tracker::delivery::AuxAreas;

const A: ThreadId = ThreadId(1);
const B: ThreadId = ThreadId(2);

/// As a Cortex-A53 writes one: an address, Trace On, the address, an atom, and an exception with its address.
const WHOLE_SLICE: &[u8] = &[0x90, 0x04, 0x90, 0xf7, 0x06, 0x05, 0x90];

/// Stands in for the kernel. Each step takes a unit of time.
struct Kernel {
    tracker: AuxTracker<ByTime>,
    time: Time,
    /// What has been written to the sinks since the last delivery, and to each CPU's ring.
    sink: Vec<u8>,
    areas: Areas,
}

/// AUX areas of `size` bytes, with all that has ever been written to them.
struct Areas {
    rings: [Vec<u8>; 3],
    size: u64,
}

impl AuxAreas for Areas {
    fn window(&self, cpu: u32) -> Range<u64> {
        (self.rings[cpu as usize].len() as u64).saturating_sub(self.size)..u64::MAX
    }

    fn read(&self, cpu: u32, positions: Range<u64>) -> Vec<u8> {
        self.rings[cpu as usize][positions.start as usize..positions.end as usize].to_vec()
    }
}

/// What the run yields, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Yield {
    Trace(usize),
    Lost(ThreadId, Loss),
}
use Yield::{Lost, Trace};

/// Two frames: A-sync, Trace Info, a timestamp, and then `rest`.
fn sync(cpu: u32, time: Time, rest: &[u8]) -> Vec<u8> {
    let mut bytes = [&ASYNC[..], &[1, 1, 0, 2, time as u8 & 0x7f], rest].concat();
    bytes.resize(28, 0x70);
    let frame = |payload: &[u8]| {
        let mut frame = [&[(0x10 + 2 * cpu as u8) << 1 | 1], payload, &[0]].concat();
        for at in (2..15).step_by(2) {
            frame[15] |= (frame[at] & 1) << (at / 2);
            frame[at] &= !1;
        }
        frame
    };
    bytes.chunks(14).flat_map(frame).collect()
}

impl Kernel {
    fn new(sinks: &[&str], ring_size: u64) -> Self {
        let sinks = sinks.iter().map(|cpus| cpus.parse().unwrap()).collect();
        let mut tracker = AuxTracker::new(
            ByTime::new(sinks, ring_size, true),
            (0..3).map(|cpu| (cpu, Protocol::Etm4(etm4::Config::default()))).collect(),
            ring_size,
        );
        tracker.policy.threads = [A, B].into();
        Self { tracker, time: 0, sink: Vec::new(), areas: Areas { rings: Default::default(), size: ring_size } }
    }

    fn record(&mut self, cpu: u32, thread: ThreadId, record: Record) -> &mut Self {
        self.time += 1;
        self.tracker.add(cpu, Stamp { thread, time: self.time, ..Stamp::default() }, &record);
        self
    }

    fn arrive(&mut self, cpu: u32, thread: ThreadId) -> &mut Self {
        self.sink.extend(sync(cpu, self.time, WHOLE_SLICE));
        self.record(cpu, thread, Record::ItraceStart { cpu }).record(cpu, thread, Record::Arrived)
    }

    fn leave(&mut self, cpu: u32, thread: ThreadId) -> &mut Self {
        self.record(cpu, thread, Record::Left)
    }

    fn copy(&mut self, cpu: u32, thread: ThreadId) -> &mut Self {
        let ring = &mut self.areas.rings[cpu as usize];
        let start = ring.len() as u64;
        ring.append(&mut self.sink);
        let positions = start..ring.len() as u64;
        self.record(cpu, thread, Record::Aux { cpu, positions, flags: 0 })
    }

    fn alone(&mut self, cpu: u32, thread: ThreadId) -> &mut Self {
        self.arrive(cpu, thread).leave(cpu, thread).copy(cpu, thread)
    }

    fn overlap(&mut self) -> &mut Self {
        self.arrive(0, A).arrive(1, B).leave(0, A).leave(1, B)
    }

    fn stop(&mut self) -> Vec<Yield> {
        let (chunks, _) = self.tracker.take(Arc::new(AddressSpace::new([])), &self.areas);
        let summary = |chunk: &etmdb_decode::Chunk| match chunk.loss {
            Some(loss) => Lost(chunk.thread.unwrap(), loss),
            None => Trace(chunk.bytes.len()),
        };
        chunks.iter().map(summary).collect()
    }
}

#[test]
fn the_last_to_leave_delivers_for_all() {
    assert_eq!(Kernel::new(&["0-1"], 4096).overlap().copy(1, B).alone(0, B).stop(), [Trace(64), Trace(32)]);
}

#[test]
fn a_skipped_copy_is_a_loss_even_if_periodic_syncs_make_up_the_number() {
    let mut kernel = Kernel::new(&["0-1"], 4096);
    kernel.overlap().sink.clear();
    let running = |cpu| sync(cpu, 8, &[0x04, 0x90, 0xf7]);
    kernel.overlap().sink = [running(0), running(1), sync(0, 9, WHOLE_SLICE), sync(1, 9, WHOLE_SLICE)].concat();
    assert_eq!(kernel.copy(1, B).stop(), [Lost(A, Loss::Truncated), Lost(B, Loss::Truncated), Trace(128)]);
    assert_eq!(kernel.overlap().stop(), [Lost(A, Loss::Truncated), Lost(B, Loss::Truncated)]);
}

#[test]
fn a_sink_that_changes_hands_unseen_loses_nothing_if_its_trace_has_every_start() {
    let mut kernel = Kernel::new(&["0-1"], 4096);
    kernel.arrive(0, A).leave(0, A).arrive(1, B).leave(1, B).copy(1, B);
    assert_eq!(kernel.stop(), [Trace(64)]);
}

#[test]
fn slices_that_overlap_lose_nothing_however_their_trace_opens() {
    let mut kernel = Kernel::new(&["0-1"], 4096);
    kernel.arrive(0, A).arrive(1, B).leave(0, A).arrive(0, A).leave(0, A).leave(1, B).sink.truncate(64);
    assert_eq!(kernel.copy(1, B).stop(), [Trace(64)]);
}

#[test]
fn trace_that_is_delivered_again_is_dropped() {
    let mut kernel = Kernel::new(&["0-1"], 4096);
    kernel.alone(0, A).arrive(1, B);
    kernel.sink = kernel.areas.rings[0].clone();
    assert_eq!(kernel.leave(1, B).copy(1, B).stop(), [Trace(32), Lost(B, Loss::Truncated)]);
}

#[test]
fn trace_that_is_delivered_again_is_dropped_though_the_first_copy_has_lost_its_start() {
    let mut kernel = Kernel::new(&["0-1"], 96);
    let first = kernel.overlap().sink.clone();
    kernel.copy(1, B).overlap().sink = first;
    let lost = [Lost(A, Loss::Wrapped), Lost(B, Loss::Wrapped), Trace(32)];
    assert_eq!(
        kernel.copy(1, B).stop()[..],
        [&lost[..], &[Lost(A, Loss::Truncated), Lost(B, Loss::Truncated)]].concat()
    );
}

#[test]
fn trace_that_may_be_a_copy_of_what_it_overwrote_has_a_loss_on_both_sides() {
    let mut kernel = Kernel::new(&["0-1"], 64);
    kernel.overlap().copy(1, B).overlap().copy(1, B);
    let (before, after) = (Loss::Wrapped, Loss::Truncated);
    assert_eq!(kernel.stop(), [Lost(A, before), Lost(B, before), Trace(64), Lost(A, after), Lost(B, after)]);
}

#[test]
fn a_slice_that_finds_an_etf_stopped_and_delivers_nothing_is_a_loss() {
    let mut kernel = Kernel::new(&["0-1"], 4096);
    kernel.alone(0, A).arrive(1, B).leave(1, B).sink.clear();
    assert_eq!(kernel.alone(1, B).stop(), [Trace(32), Lost(B, Loss::Truncated), Trace(32)]);
}

#[test]
fn a_ring_that_wraps_loses_only_the_threads_that_were_in_it() {
    let mut kernel = Kernel::new(&["0", "1"], 64);
    kernel.alone(1, B).alone(0, A).alone(0, B).alone(0, B);
    assert_eq!(kernel.stop(), [Trace(32), Lost(A, Loss::Wrapped), Trace(32), Trace(32)]);
}

#[test]
fn a_visit_to_an_untraced_cpu_is_a_loss() {
    let mut kernel = Kernel::new(&["0"], 4096);
    kernel.alone(0, A).record(2, A, Record::ItraceStart { cpu: 2 }).leave(2, A).alone(0, A);
    assert_eq!(kernel.stop(), [Trace(32), Lost(A, Loss::Truncated), Trace(32)]);
    assert_eq!(kernel.tracker.policy.strays, [(A, 2)].into());
}

#[test]
fn a_failed_start_is_a_loss_on_both_sides_of_the_next_good_slice() {
    let mut kernel = Kernel::new(&["0-1"], 4096);
    let failure = Record::Aux { cpu: 0, positions: 0..0, flags: perf::PERF_AUX_FLAG_TRUNCATED };
    kernel.record(0, A, Record::ItraceStart { cpu: 0 }).record(0, A, failure).leave(0, A).alone(0, A);
    assert_eq!(kernel.tracker.policy.may_be_disabled(), [A]);
    assert_eq!(kernel.stop(), [Lost(A, Loss::Truncated), Trace(32), Lost(A, Loss::Truncated)]);
    assert_eq!(kernel.alone(0, A).stop(), [Trace(32)]);
}

#[test]
fn lost_records_are_a_loss_for_every_thread() {
    let yields = Kernel::new(&["0-1"], 4096).record(0, A, Record::Lost).stop();
    assert_eq!(yields[..2], [Lost(A, Loss::RecordsLost), Lost(B, Loss::RecordsLost)]);
}

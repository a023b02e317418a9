use std::ops::Range;

use etmdb_decode::{Protocol, TraceId, Tracer, etm4};

use super::*;
use crate::board::trace::records::{Record, Stamp};
use crate::board::trace::tracker::delivery::AuxAreas;
use crate::board::trace::tracker::{AuxTracker, opens_with_async};

const THREAD: ThreadId = ThreadId(1);
const TRUNCATED: u32 = perf::PERF_AUX_FLAG_TRUNCATED;
const RAW: u32 = perf::PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW;

/// Stands in for the kernel, on a machine whose CPUs 0 and 1 have tracers.
struct Kernel {
    tracker: AuxTracker<InOrder>,
    area: Area,
}

/// An AUX area of `size` bytes, with all that has ever been written to it.
struct Area {
    stream: Vec<u8>,
    size: u64,
}

impl AuxAreas for Area {
    fn window(&self, _: u32) -> Range<u64> {
        let head = self.stream.len() as u64;
        head.saturating_sub(self.size)..head
    }

    fn read(&self, _: u32, positions: Range<u64>) -> Vec<u8> {
        self.stream[positions.start as usize..positions.end as usize].to_vec()
    }
}

/// A chunk, but for its code and its thread.
#[derive(Debug, PartialEq, Eq)]
struct Piece {
    bytes: Bytes,
    framing: Framing,
    tracers: Arc<[Tracer]>,
    loss: Option<Loss>,
}

impl Piece {
    fn lost(loss: Loss) -> Self {
        Self { bytes: Bytes::new(), framing: Framing::Frames, tracers: Arc::new([]), loss: Some(loss) }
    }
}

impl Kernel {
    fn with_ring(size: u64) -> Self {
        Self {
            tracker: AuxTracker::new(
                InOrder::new(THREAD),
                [0, 1].map(|cpu| (cpu, Protocol::Etm4(etm4::Config::default()))).into(),
                size,
            ),
            area: Area { stream: Vec::new(), size },
        }
    }

    fn slice(&mut self, cpu: u32, bytes: &[u8], flags: u32) -> &mut Self {
        let start = self.area.stream.len() as u64;
        self.area.stream.extend(bytes);
        let positions = start..self.area.stream.len() as u64;
        self.record(Record::ItraceStart { cpu }).record(Record::Aux { cpu, positions, flags })
    }

    fn good_slice(&mut self) -> &mut Self {
        self.slice(0, &async_frame(0x10), 0)
    }

    fn record(&mut self, record: Record) -> &mut Self {
        self.tracker.add(ONLY_RING, Stamp::default(), &record);
        self
    }

    fn pieces(&mut self) -> Vec<Piece> {
        let chunks = self.tracker.take(Arc::new(AddressSpace::new([])), &self.area);
        chunks
            .into_iter()
            .map(|Chunk { bytes, framing, tracers, loss, .. }| Piece { bytes, framing, tracers, loss })
            .collect()
    }

    /// Each piece's length and loss.
    fn stop(&mut self) -> Vec<(usize, Option<Loss>)> {
        self.pieces().iter().map(|piece| (piece.bytes.len(), piece.loss)).collect()
    }
}

fn async_frame(id: u8) -> [u8; 16] {
    [id << 1 | 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80, 1, 0, 0]
}

#[test]
fn a_ring_that_is_just_full_has_lost_nothing() {
    let mut kernel = Kernel::with_ring(32);
    for _ in 0..3 {
        assert_eq!(kernel.good_slice().good_slice().stop(), [(16, None), (16, None)]);
    }
}

#[test]
fn overwritten_slices_are_a_loss_before_the_first_that_survives() {
    let mut kernel = Kernel::with_ring(32);
    for _ in 0..100 {
        kernel.good_slice();
    }
    assert_eq!(kernel.tracker.delivery_count(), 3);
    assert_eq!(kernel.stop(), [(16, Some(Loss::Wrapped)), (16, None)]);
}

#[test]
fn a_slice_larger_than_the_ring_is_clamped() {
    assert_eq!(Kernel::with_ring(32).slice(0, &async_frame(0x10).repeat(5), 0).stop(), [(32, Some(Loss::Wrapped))]);
}

#[test]
fn a_wrap_within_the_sink_shows_in_the_first_bytes() {
    let barrier = [[0xff, 0xff, 0xff, 0x7f].repeat(4), async_frame(0x10).to_vec()].concat();
    let mut mid_packet = async_frame(0x10);
    mid_packet[1] = 0xf7;
    let unnamed_source = [[0xf6; 16], async_frame(0x10)].concat();
    for bytes in [&barrier[..], &mid_packet, &unnamed_source] {
        assert_eq!(Kernel::with_ring(64).slice(0, bytes, 0).stop(), [(bytes.len(), Some(Loss::Wrapped))]);
    }
}

#[test]
fn raw_trace_may_open_with_padding_and_a_collision_is_a_loss_after_it() {
    let bytes = [&[0x70; 3][..], &[0; 11], &[0x80]].concat();
    let pieces = Kernel::with_ring(64).slice(1, &bytes, RAW | perf::PERF_AUX_FLAG_COLLISION).pieces();
    assert_eq!((pieces[0].framing, pieces[0].loss), (Framing::Raw(TraceId(0x12)), None));
    assert_eq!(pieces[1..], [Piece::lost(Loss::Truncated)]);
}

#[test]
fn an_overflow_before_the_first_a_sync_is_no_wrap() {
    let tracer = Tracer { id: TraceId(0x10), protocol: Protocol::Etm4(Default::default()) };
    let opens = |start: &[u8]| opens_with_async(&[start, &[0; 11], &[0x80]].concat(), Framing::Raw(tracer.id), tracer);
    assert_eq!([opens(&[0x00, 0x05]), opens(&[0x70, 0x00, 0x03]), opens(&[0x05])], [true, true, false]);
}

#[test]
fn raw_trace_needs_no_trace_id_and_no_a_sync() {
    let mut kernel = Kernel::with_ring(64);
    kernel.record(Record::HardwareId { cpu: 0, id: TraceId(1), sink: None });
    assert_eq!(kernel.slice(1, &[0xf7; 16], RAW).stop(), [(16, None)]);
}

#[test]
fn reported_trace_ids_replace_the_formula() {
    let mut kernel = Kernel::with_ring(64);
    kernel.record(Record::HardwareId { cpu: 1, id: TraceId(1), sink: None });
    let pieces = kernel.slice(1, &async_frame(1), 0).good_slice().pieces();
    assert_eq!((pieces[0].tracers[0].id, pieces[0].loss), (TraceId(1), None));
    assert_eq!(pieces[1..], [Piece::lost(Loss::RecordsLost)]);
}

#[test]
fn a_slice_on_a_cpu_that_delivers_nothing_is_a_loss() {
    let mut kernel = Kernel::with_ring(64);
    kernel.good_slice().record(Record::ItraceStart { cpu: 2 }).good_slice().slice(1, &[], 0);
    assert_eq!(kernel.stop(), [(16, None), (16, Some(Loss::Truncated)), (0, Some(Loss::Truncated))]);
    assert_eq!(kernel.tracker.policy.take_strays(), [(THREAD, 1), (THREAD, 2)]);
    assert_eq!(kernel.record(Record::ItraceStart { cpu: 0 }).good_slice().stop(), [(16, None)]);
}

#[test]
fn a_failed_start_is_a_loss_on_both_sides_of_the_next_good_slice() {
    let mut kernel = Kernel::with_ring(64);
    kernel.slice(0, &[], TRUNCATED).good_slice();
    assert!(kernel.tracker.policy.may_be_disabled());
    let lost = Some(Loss::Truncated);
    assert_eq!(kernel.good_slice().good_slice().stop(), [(16, lost), (16, lost), (16, None)]);
    assert!(kernel.tracker.start_failed(), "the user must still be warned");
}

#[test]
fn lost_records_are_a_loss() {
    let mut kernel = Kernel::with_ring(64);
    assert_eq!(
        kernel.good_slice().record(Record::Lost).good_slice().stop(),
        [(16, None), (16, Some(Loss::RecordsLost))]
    );
}

//! Cuts a chunk that several threads share into one for each time slice. Given a thread's ring, perf reads all the
//! sources in it as one, and would mix their instructions.

use std::ops::ControlFlow;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_decode::etm4::ASYNC;
use etmdb_decode::{BlockCache, Chunk, Event, Framing, Observer, Run, Segment, SegmentObserver, TraceId};

/// A Context packet that changes nothing.
const FILLER: u8 = 0x80;

/// Returns each slice with its thread, and with a timestamp from within it. Those that name no thread are left out.
pub fn slices(chunk: &Chunk, blocks: &mut BlockCache) -> Vec<(Option<u64>, Chunk)> {
    let mut dated = Vec::new();
    for &tracer in chunk.tracers.iter() {
        let mut stream = Vec::new();
        let _ = etmdb_decode::split_chunk(chunk, tracer.id, |bytes, _| {
            stream.extend_from_slice(bytes);
            ControlFlow::Continue(())
        });
        let part = |bytes: Vec<u8>, framing, thread| Chunk {
            bytes: bytes.into(),
            framing,
            tracers: [tracer].into(),
            thread,
            ..chunk.clone()
        };
        let mut syncs: Vec<_> = (0..stream.len()).filter(|&at| stream[at..].starts_with(&ASYNC)).collect();
        syncs.push(stream.len());
        let (mut start, mut summary) = (syncs[0], SliceSummary::default());
        for (&from, &to) in syncs.iter().zip(&syncs[1..]) {
            let stretch = part(stream[from..to].to_vec(), Framing::Raw(tracer.id), None);
            let _ = etmdb_decode::decode_chunk(&Arc::new(stretch), None, blocks, &mut summary);
            // A thread can leave its CPU only from the kernel.
            if summary.in_kernel || to == stream.len() {
                let SliceSummary { thread, time, .. } = std::mem::take(&mut summary);
                let bytes = frames(tracer.id, &stream[start..to]);
                start = to;
                if thread.is_some() {
                    dated.push((time, part(bytes, Framing::Frames, thread)));
                }
            }
        }
    }
    dated
}

/// The first thread in some trace, the first time after it was named or else the last before, and how the trace ends.
#[derive(Default)]
struct SliceSummary {
    thread: Option<ThreadId>,
    time: Option<u64>,
    is_dated: bool,
    in_kernel: bool,
}

impl Observer for SliceSummary {
    fn run(&mut self, _: &Run, _: bool) {}

    fn event(&mut self, event: Event) {
        match event {
            Event::Context(context, _) => self.thread = self.thread.or(context.thread),
            Event::Timestamp(time) if !self.is_dated => {
                self.time = Some(time);
                self.is_dated = self.thread.is_some();
            }
            Event::Exception(_) => self.in_kernel = true,
            Event::Resume { .. } => self.in_kernel = false,
            _ => {}
        }
    }
}

impl SegmentObserver for SliceSummary {
    fn begin_segment(&mut self, _: Segment) {}

    fn end_segment(&mut self) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

/// Returns one source's bytes in formatter frames.
fn frames(source: TraceId, bytes: &[u8]) -> Vec<u8> {
    let frame = |data: &[u8]| {
        let mut frame = [FILLER; 16];
        frame[0] = source.0 << 1 | 1;
        frame[15] = 0;
        frame[1..][..data.len()].copy_from_slice(data);
        for even in (2..15).step_by(2) {
            frame[15] |= (frame[even] & 1) << (even / 2);
            frame[even] &= !1;
        }
        frame
    };
    bytes.chunks(14).flat_map(frame).collect()
}

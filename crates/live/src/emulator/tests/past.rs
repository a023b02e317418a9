//! What the product's decoder makes of some chunks.

use std::fmt::Debug;
use std::ops::ControlFlow;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::{BlockCache, Chunk, Event, Exception, Gap, Observer, Run, Segment, SegmentObserver, decode_chunk};
use etmdb_image::AddressSpace;

#[derive(Default)]
pub struct Past {
    pub instructions: Vec<(ThreadId, Address)>,
    /// The code that the instructions ran in, from each index on.
    pub code: Vec<(usize, Arc<AddressSpace>)>,
    pub exceptions: Vec<Exception>,
    pub gaps: Vec<Gap>,
    pub timestamps: Vec<u64>,
    thread: Option<ThreadId>,
}

impl Past {
    pub fn with_gaps(chunks: &[Chunk]) -> Self {
        etmdb_decode::use_tiny_segments();
        let mut past = Self::default();
        let mut blocks = BlockCache::default();
        for chunk in chunks {
            assert!(decode_chunk(&Arc::new(chunk.clone()), None, &mut blocks, &mut past).is_continue());
        }
        assert!(past.timestamps.is_sorted_by(|a, b| a < b));
        past
    }

    /// For a recording that has lost nothing.
    pub fn of(chunks: &[Chunk]) -> Self {
        assert!(chunks.iter().all(|chunk| chunk.loss.is_none()));
        let past = Self::with_gaps(chunks);
        assert_eq!(past.gaps, []);
        past
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.instructions.iter().map(|&(_, address)| address).collect()
    }

    pub fn code_at(&self, index: usize) -> &AddressSpace {
        &self.code[self.code.partition_point(|(start, _)| *start <= index) - 1].1
    }

    /// The threads that ran the instruction at `address`, once for each time.
    pub fn visitors(&self, address: Address) -> Vec<ThreadId> {
        self.instructions.iter().filter(|(_, at)| *at == address).map(|(thread, _)| *thread).collect()
    }
}

impl Observer for Past {
    fn run(&mut self, run: &Run, _: bool) {
        let thread = self.thread.expect("a context ID comes before any instruction");
        self.instructions.extend(run.addresses(&self.code.last().unwrap().1).map(|address| (thread, address)));
    }

    fn event(&mut self, event: Event) {
        match event {
            Event::Context(context, code) => {
                self.thread = context.thread;
                self.code.push((self.instructions.len(), code));
            }
            Event::Exception(exception) => self.exceptions.push(exception),
            Event::Gap { gap, .. } => self.gaps.push(gap),
            Event::Timestamp(time) => self.timestamps.push(time),
            _ => {}
        }
    }
}

impl SegmentObserver for Past {
    fn begin_segment(&mut self, _: Segment) {}

    fn end_segment(&mut self) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

/// `assert_eq!` for lists that are too long to print.
#[track_caller]
pub fn assert_same<T: PartialEq + Debug>(actual: &[T], expected: &[T]) {
    let same = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
    let around = |list: &'_ [T]| same.saturating_sub(3)..list.len().min(same + 3);
    assert_eq!(actual[around(actual)], expected[around(expected)], "after {same} equal items");
}

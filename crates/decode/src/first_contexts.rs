//! The contexts with which a chunk begins.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::{BlockCache, Chunk, Context, Event, Observer, Run, SegmentObserver, decode_chunk};

/// Returns the contexts in a chunk's first segment, in order.
pub fn first_contexts(chunk: &Chunk) -> Vec<Context> {
    let mut contexts = ContextCollector(Vec::new());
    let _ = decode_chunk(&Arc::new(chunk.clone()), None, &mut BlockCache::default(), &mut contexts);
    contexts.0
}

struct ContextCollector(Vec<Context>);

impl Observer for ContextCollector {
    fn run(&mut self, _: &Run, _: bool) {}

    fn event(&mut self, event: Event) {
        if let Event::Context(context, _) = event {
            self.0.push(context);
        }
    }
}

impl SegmentObserver for ContextCollector {
    fn end_segment(&mut self) -> ControlFlow<()> {
        ControlFlow::Break(())
    }
}

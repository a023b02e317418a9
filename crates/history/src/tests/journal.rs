//! What a history makes of a journal that has been trimmed.

use std::sync::Arc;

use etmdb_capture::{Entry, Journal, Period};
use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, Framing, Gap, Loss};
use etmdb_image::AddressSpace;

use crate::{Attribution, Histories};

/// A run of these threads, in which the trace of each is empty.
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

//! Everything that went into a live history, in order. Applying it again gives the same history.

use std::collections::BTreeMap;
use std::sync::Arc;

use gdbstub_target::ThreadId;

use super::{Period, Stranger, ThreadCode};
use crate::decode::{Chunk, Context, Loss, TraceId};
use crate::image::{Address, AddressSpace};

#[derive(Clone)]
pub enum Entry {
    /// Its code is one address space, whatever the context.
    Trace(Chunk),
    /// The trace of several threads in one run, with a period for each chunk. They all have the same code,
    /// which differs by thread only if whole CPUs were traced.
    Together(Vec<Chunk>, Vec<Period>),
    /// The thread was seen at `pc`.
    Stop { thread: ThreadId, pc: Address, code: Arc<AddressSpace> },
    /// The debugger changed the thread's pc.
    Moved(ThreadId),
}

impl Entry {
    /// Where a buffer wrapped, history starts again. What is kept is then the unbroken run up to the stop, rather than
    /// scraps from earlier stops as well.
    pub fn restarts(&self) -> bool {
        matches!(self, Self::Trace(Chunk { loss: Some(Loss::Wrapped), .. }))
    }

    pub fn code(&self) -> Option<Arc<AddressSpace>> {
        match self {
            Self::Stop { code, .. } => Some(code.clone()),
            _ => self.chunks().first().map(|chunk| chunk.code.space(TraceId(0), &Context::default())),
        }
    }

    /// The threads of other processes that ran in it.
    pub fn strangers(&self) -> impl Iterator<Item = (ThreadId, &Stranger)> {
        let code = self.chunks().first().and_then(ThreadCode::of);
        code.into_iter().flat_map(|code| &code.strangers).map(|(&thread, stranger)| (thread, stranger))
    }

    pub(super) fn chunks(&self) -> &[Chunk] {
        match self {
            Self::Trace(chunk) => std::slice::from_ref(chunk),
            Self::Together(chunks, _) => chunks,
            Self::Stop { .. } | Self::Moved(_) => &[],
        }
    }
}

#[derive(Default)]
pub struct Journal {
    /// The number of each thread's first instruction, where earlier history has been dropped.
    pub first_numbers: BTreeMap<ThreadId, u64>,
    pub entries: Vec<Entry>,
}

impl Journal {
    pub fn push(&mut self, entry: Entry) {
        if entry.restarts() {
            self.entries.clear();
        }
        self.entries.push(entry);
    }

    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.entries.iter().flat_map(Entry::chunks)
    }
}

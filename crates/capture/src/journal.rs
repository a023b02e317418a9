//! Everything that went into a live history, in order. Applying it again gives the same history.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::{Chunk, Context, Framing, Loss, TraceId};
use etmdb_image::{AddressSpace, Area};

use super::{ForeignThread, Period, ThreadCode};
use crate::delivery::Delivery;
use crate::state::ProcessState;
use crate::system_calls::{Call, Change};
use crate::unstable::UnstableMemory;

/// One thing that was seen of a live process.
#[derive(Clone)]
pub enum Entry {
    /// A chunk of trace, whose code is one address space whatever the context.
    Trace(Chunk),
    /// The trace of several threads in one run, with a period for each chunk. They all have the same code,
    /// which differs by thread only if whole CPUs were traced.
    Together(Vec<Chunk>, Vec<Period>),
    /// A thread was seen at a stop.
    Stop {
        /// The thread.
        thread: ThreadId,
        /// Where it stood.
        pc: Address,
        /// The code as it was then.
        code: Arc<AddressSpace>,
    },
    /// The debugger changed the thread's pc.
    Moved(ThreadId),
    /// A system call returned.
    Syscall(Arc<Call>),
    /// A signal handler was started.
    Signal(Arc<Delivery>),
    /// The registers and memory of the process were copied, at a stop or between epochs.
    Snapshot {
        /// Where the threads stood. A history fills this in as it applies the entry.
        at: InstructionNumbers,
        /// The copy.
        state: Arc<ProcessState>,
        /// The memory that only the snapshot before it needs, now that there is this one.
        replaced_bytes: u64,
    },
    /// The debugger changed registers or memory. A snapshot at the same place has the state before or after that,
    /// according to its side of this entry.
    Edit {
        /// Where the threads stood. A history fills this in as it applies the entry.
        at: InstructionNumbers,
    },
}

/// The number of each thread's next instruction.
pub type InstructionNumbers = BTreeMap<ThreadId, u64>;

impl Entry {
    /// Returns a snapshot that no history has placed yet.
    pub fn snapshot(state: ProcessState, replaced_bytes: u64) -> Self {
        Self::Snapshot { at: InstructionNumbers::new(), state: Arc::new(state), replaced_bytes }
    }

    /// Returns an edit that no history has placed yet.
    pub fn edit() -> Self {
        Self::Edit { at: InstructionNumbers::new() }
    }

    /// Returns whether history starts again here, which it does where a buffer wrapped. What is kept is then the
    /// unbroken run up to the stop, rather than scraps from earlier stops as well.
    pub fn restarts(&self) -> bool {
        matches!(self, Self::Trace(Chunk { loss: Some(Loss::Wrapped), .. }))
    }

    /// Returns whether an epoch starts here: a stretch that can be replayed from this snapshot and the log.
    pub fn starts_epoch(&self) -> bool {
        matches!(self, Self::Snapshot { state, .. } if state.log.is_some())
    }

    /// Returns the code of the process at that time, if the entry has it.
    pub fn code(&self) -> Option<Arc<AddressSpace>> {
        match self {
            Self::Stop { code, .. } => Some(code.clone()),
            _ => self.chunks().first().map(|chunk| chunk.code.space(TraceId(0), &Context::default())),
        }
    }

    /// Returns the threads of other processes that ran in it.
    pub fn foreign_threads(&self) -> impl Iterator<Item = (ThreadId, &ForeignThread)> {
        let code = self.chunks().first().and_then(ThreadCode::of);
        code.into_iter().flat_map(|code| &code.foreign_threads).map(|(&thread, foreign)| (thread, foreign))
    }

    /// Returns about how much memory it adds to a journal, without its code.
    pub fn bytes(&self) -> u64 {
        const REGISTERS: u64 = 1024;
        let contents = match self {
            Self::Syscall(call) => call.bytes(),
            Self::Signal(delivery) => REGISTERS + delivery.changes.iter().map(Change::bytes).sum::<u64>(),
            Self::Snapshot { replaced_bytes, .. } => *replaced_bytes,
            _ => self.chunks().iter().map(|chunk| (chunk.bytes.len() + 2 * size_of::<Chunk>()) as u64).sum(),
        };
        size_of::<Self>() as u64 + contents
    }

    /// Returns its trace.
    pub fn chunks(&self) -> &[Chunk] {
        match self {
            Self::Trace(chunk) => std::slice::from_ref(chunk),
            Self::Together(chunks, _) => chunks,
            Self::Stop { .. }
            | Self::Moved(_)
            | Self::Syscall(_)
            | Self::Signal(_)
            | Self::Snapshot { .. }
            | Self::Edit { .. } => &[],
        }
    }
}

/// The name among the system registers of the length of an SVE vector, in bytes, or of zero if that has varied.
/// MRS has no such name.
pub const VECTOR_LENGTH: u32 = 1 << 15;

/// What is known of a process that belongs to no one moment.
#[derive(Clone, Debug, Default)]
pub struct ProcessFacts {
    /// Its auxiliary vector, or nothing if that is not known.
    pub auxv: Vec<u8>,
    /// The memory that may change unseen, if a recorder followed every system call.
    pub unstable: Option<UnstableMemory>,
    /// What MRS reads from the system registers that never change, by bits 19 to 5 of that instruction.
    pub system_registers: BTreeMap<u32, u64>,
}

/// All that a live history was made from.
#[derive(Clone, Default)]
pub struct Journal {
    /// The number of each thread's first instruction, where earlier history has been dropped.
    pub first_numbers: InstructionNumbers,
    /// The mappings at the newest snapshot that has been dropped. They still show which memory cannot be trusted.
    pub earlier_areas: Vec<Area>,
    /// What holds of the process throughout.
    pub facts: ProcessFacts,
    /// The entries, oldest first.
    pub entries: Vec<Entry>,
}

impl Journal {
    /// Adds an entry, after dropping all others if history starts again there.
    pub fn push(&mut self, entry: Entry) {
        if entry.restarts() {
            self.entries.clear();
        }
        self.entries.push(entry);
    }

    /// Drops all that it has of the process's registers and memory. The path stays, and so do the places of edits.
    pub fn drop_values(&mut self) {
        self.entries.retain(|entry| !matches!(entry, Entry::Snapshot { .. } | Entry::Syscall(_) | Entry::Signal(_)));
        self.earlier_areas.clear();
        self.facts = ProcessFacts { unstable: self.facts.unstable.take(), ..ProcessFacts::default() };
    }

    /// Keeps what is still needed of an entry that is being dropped. Call it for the oldest first.
    pub fn note_dropped(&mut self, entry: &Entry) {
        if let Entry::Snapshot { state, .. } = entry {
            self.earlier_areas.clone_from(&state.areas);
        }
    }

    /// Drops the oldest entries until the rest take `limit` bytes, but never an entry from `newest` on. Epochs go
    /// whole, and the last whole one stays.
    ///
    /// This is for a journal that has no history: the numbers of its instructions do not stay the same.
    pub fn trim(&mut self, limit: u64, newest: usize) {
        let mut bytes = 0;
        let is_beyond = |entry: &Entry| {
            bytes += entry.bytes();
            bytes > limit
        };
        let Some(beyond) = self.entries.iter().rposition(is_beyond) else { return };
        let starts = Vec::from_iter((0..self.entries.len()).filter(|&index| self.entries[index].starts_epoch()));
        let excess = match &starts[..] {
            [] => newest.min(beyond + 1),
            [_] => 0,
            // The bytes of a snapshot are freed with the epoch before it.
            [earlier @ .., last_whole, _] => *earlier.iter().find(|&&start| start >= beyond).unwrap_or(last_whole),
        };
        let dropped = Vec::from_iter(self.entries.drain(..excess));
        for entry in &dropped {
            self.note_dropped(entry);
        }
        if !dropped.is_empty() {
            self.mark_start_as_lost();
        }
    }

    /// Says that every thread has lost what came before the oldest trace.
    fn mark_start_as_lost(&mut self) {
        let Some(index) = self.entries.iter().position(|entry| !entry.chunks().is_empty()) else { return };
        // History starts again at a loss, so that must come before a snapshot.
        let start = self.entries[..index].iter().position(Entry::starts_epoch).unwrap_or(index);
        if let Entry::Trace(chunk) = &mut self.entries[start] {
            chunk.loss = Some(Loss::Wrapped);
        } else if let Some(code) = self.entries[index].code() {
            // A loss in one of several chunks would be that of its own thread alone.
            let loss = Chunk {
                bytes: Default::default(),
                framing: Framing::Frames,
                tracers: Default::default(),
                code: Arc::new(code),
                thread: None,
                loss: Some(Loss::Wrapped),
            };
            self.entries.insert(start, Entry::Trace(loss));
        }
    }

    /// Whether it has nothing yet but the mark that [`Self::trim`] leaves in place of what it drops.
    pub fn has_only_a_loss(&self) -> bool {
        matches!(&self.entries[..], [mark @ Entry::Trace(chunk)] if mark.restarts() && chunk.bytes.is_empty())
    }

    /// Returns all of its trace, oldest first.
    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.entries.iter().flat_map(Entry::chunks)
    }
}

//! The code of a run in which whole CPUs were traced, and so other processes too.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_decode::{Chunk, CodeMap, Context, TraceId};
use etmdb_image::AddressSpace;

/// A thread of another process than the one that is debugged.
#[derive(Clone, Debug)]
pub struct ForeignThread {
    /// Its process.
    pub pid: u32,
    /// Its name, if that is known.
    pub name: Option<String>,
    /// The program that its process runs, if that is known.
    pub program: Option<PathBuf>,
}

/// A code map with an address space for each thread.
pub struct ThreadCode {
    /// The address space of the process that is debugged.
    pub own: Arc<AddressSpace>,
    /// The address space of each thread.
    pub spaces: BTreeMap<ThreadId, Arc<AddressSpace>>,
    /// The threads that belong to other processes.
    pub foreign_threads: BTreeMap<ThreadId, ForeignThread>,
}

impl ThreadCode {
    /// The key of the space that serves any thread that has none.
    ///
    /// It is the idle task's number, which runs only the kernel's code.
    pub const UNKNOWN: ThreadId = ThreadId(0);

    /// Returns a chunk's code, if it is of this kind.
    pub fn of(chunk: &Chunk) -> Option<&Self> {
        (&*chunk.code as &dyn Any).downcast_ref()
    }
}

impl CodeMap for ThreadCode {
    fn space(&self, _: TraceId, context: &Context) -> Arc<AddressSpace> {
        let Some(thread) = context.thread else { return self.own.clone() };
        let space = self.spaces.get(&thread).or(self.spaces.get(&Self::UNKNOWN));
        space.cloned().unwrap_or_else(|| AddressSpace::new([]))
    }
}

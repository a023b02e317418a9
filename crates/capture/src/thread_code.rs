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
    pub pid: u32,
    pub name: Option<String>,
    pub program: Option<PathBuf>,
}

pub struct ThreadCode {
    /// That of the process that is debugged.
    pub own: Arc<AddressSpace>,
    pub spaces: BTreeMap<ThreadId, Arc<AddressSpace>>,
    pub foreign_threads: BTreeMap<ThreadId, ForeignThread>,
}

impl ThreadCode {
    /// Its space serves any thread that has none. It is the idle task's number, and that runs only the kernel's code.
    pub const UNKNOWN: ThreadId = ThreadId(0);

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

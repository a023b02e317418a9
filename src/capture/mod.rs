//! Files to chunks of trace, with their tracer settings and code.

mod ini;
mod memory_spaces;
mod snapshot;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use gdbstub_target::ThreadId;

use crate::decode::{Chunk, TraceId};
use crate::image::{Address, Image, Module};

/// `--elf PATH[@LOAD_ADDRESS]`
#[derive(Clone, Debug)]
pub struct ElfOption {
    pub path: PathBuf,
    /// Where the start of the file was mapped.
    pub load_address: Option<Address>,
}

impl ElfOption {
    fn open(&self) -> anyhow::Result<Arc<Image>> {
        // GDB asks for files by absolute names.
        let image = Image::open(&std::path::absolute(&self.path)?)?;
        if !matches!(image.headers.architecture, object::Architecture::Aarch64 | object::Architecture::Arm) {
            bail!("{} is not an Arm program: give --elf the file that ran on the traced machine", self.path.display());
        }
        Ok(Arc::new(image))
    }
}

#[derive(Clone, Debug, Default)]
pub struct InputOptions {
    /// The traced machine's files, under the names that they had there.
    pub sysroot: Option<PathBuf>,
    pub elfs: Vec<ElfOption>,
    /// Which of a snapshot's trace buffers to read.
    pub buffer: Option<String>,
}

/// Everything that an input holds.
pub struct Capture {
    /// What it is, in words.
    pub description: String,
    /// Oldest first.
    pub chunks: Vec<Chunk>,
    /// Where each source stands for a thread of its own, as a core does in a snapshot.
    pub source_threads: Option<BTreeMap<TraceId, ThreadId>>,
    pub thread_names: BTreeMap<ThreadId, String>,
    /// The main executable, if there is one.
    pub program: Option<Module>,
    /// Choices that were made and things that were skipped, for the user.
    pub notes: Vec<String>,
}

/// Recognises an input by its content.
pub fn open(path: &Path, options: &InputOptions) -> anyhow::Result<Capture> {
    path.metadata().with_context(|| format!("cannot open {}", path.display()))?;
    match snapshot::find(path) {
        Some(index) => snapshot::open(&index, options),
        None => bail!("{} is not a trace: expected a snapshot directory, which holds a snapshot.ini", path.display()),
    }
}

//! What an input holds, in one form for every format.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use etmdb_core::{Stop, ThreadId};
use etmdb_decode::{Chunk, TraceId};
use etmdb_image::{AddressSpace, Mapping, Module};

use crate::code_file::{CodeFile, ContradictedFile, Withheld};
use crate::core_file::Core;
use crate::guests::Guests;
use crate::images::ImageFinder;
use crate::journal::Journal;
use crate::options::{ElfOptionError, GivenCode, InputOptions};
use crate::period::Period;

/// How an input's chunks make up its history.
#[derive(Default)]
pub enum Order {
    /// The chunks follow one another.
    #[default]
    Sequential,
    /// The chunks may overlap in time. Each has a period.
    Concurrent(Vec<Period>),
    /// The journal lists the chunks, with the stops between them.
    Journal(Journal),
}

/// Everything that an input holds.
#[derive(Default)]
pub struct Capture {
    /// The kind of input, in words.
    pub description: String,
    /// The trace, oldest first.
    pub chunks: Vec<Chunk>,
    /// How the chunks make up a history.
    pub order: Order,
    /// The thread of each source, if each stands for a thread of its own, as a core does in a snapshot.
    pub source_threads: Option<BTreeMap<TraceId, ThreadId>>,
    /// The name of each thread that has one.
    pub thread_names: BTreeMap<ThreadId, String>,
    /// The process of each thread, where the input knows of processes.
    pub processes: BTreeMap<ThreadId, u32>,
    /// The process that a recording was made of, and that its core and its end belong to.
    pub recorded_process: Option<u32>,
    /// The last program that each process ran.
    pub programs: BTreeMap<u32, PathBuf>,
    /// The threads that were seen to end.
    pub exited: BTreeSet<ThreadId>,
    /// The main executable, if the input as a whole has one.
    pub program: Option<Module>,
    /// The registers and memory at the end of the trace.
    pub core: Option<Core>,
    /// The state of the cores of a snapshot. It becomes `core` for those whose trace ends where they halted.
    pub halted: Option<Core>,
    /// Whether the journal has an entry wherever a debugger changed the process. Before version 3, a recording has
    /// none.
    pub lists_edits: bool,
    /// How the process stopped in the end, where that is known.
    pub end: Option<Stop>,
    /// The search for the traced files. They are looked for as the trace reaches them, so it knows more after decoding.
    pub images: Option<Arc<ImageFinder>>,
    /// The KVM guests, where they can be told from their host. Decoding finds them.
    pub guests: Option<Arc<Guests>>,
    /// Choices that were made and things that were skipped, for the user.
    pub notes: Vec<String>,
    /// A snapshot's dumps of memory.
    pub dumps: Vec<CodeFile>,
    /// The files in use, besides those of `images`, that nothing proves to be the build that ran.
    pub unchecked: Vec<CodeFile>,
    /// The files that decoding has contradicted, the worst first.
    pub contradicted: Vec<ContradictedFile>,
}

impl Capture {
    /// Starts a capture whose only code is that of the `--elf` options, and returns that code too.
    pub(crate) fn of_given_code(options: &InputOptions) -> Result<(Self, Arc<AddressSpace>), ElfOptionError> {
        let given = options.elfs.iter().map(|elf| elf.open_code()).collect::<Result<Vec<_>, _>>()?;
        let mappings = given.iter().map(|code| code.mappings(&[])).collect::<Result<Vec<_>, _>>()?.concat();
        let files: Vec<_> = given.iter().map(GivenCode::file).collect();
        let program = mappings.iter().find_map(|mapping| mapping.module.clone());
        Ok((Self { program, unchecked: files.clone(), dumps: files, ..Self::default() }, AddressSpace::new(mappings)))
    }

    /// Returns the file that a mapping's code comes from.
    pub fn file_of(&self, mapping: &Mapping) -> Option<CodeFile> {
        match &mapping.module {
            Some(module) => Some(CodeFile::of(&module.image)),
            None => self.dumps.iter().find(|dump| dump.supplies(mapping)).cloned(),
        }
    }

    /// Returns the files in use that nothing proves to be the build that ran.
    pub fn unchecked_files(&self) -> Vec<CodeFile> {
        self.images.iter().flat_map(|images| images.unchecked()).chain(self.unchecked.iter().cloned()).collect()
    }

    /// Returns the files that the trace has shown to be other code than what ran.
    pub fn wrong_builds(&self) -> Vec<CodeFile> {
        self.contradicted.iter().filter(|entry| entry.is_wrong_build).map(|entry| entry.file.clone()).collect()
    }

    /// Makes the code of the [wrong builds](Self::wrong_builds) count as missing.
    pub fn withhold_wrong_builds(&mut self) {
        let files = self.wrong_builds();
        if self.program.as_ref().is_some_and(|program| files.contains(&CodeFile::of(&program.image))) {
            self.program = None;
        }
        let withheld = Withheld::new(files);
        for chunk in &mut self.chunks {
            chunk.code = withheld.remove_from(chunk.code.clone());
        }
    }
}

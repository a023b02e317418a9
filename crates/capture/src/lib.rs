//! Files to chunks of trace, with their tracer settings and code.

mod clues;
mod code_file;
mod contents;
mod core_file;
mod elf_writer;
mod executable;
mod fields;
mod images;
mod journal;
mod kallsyms;
mod limits;
mod perf;
mod recording;
mod sink_dump;
mod snapshot;
mod state;
pub mod system_calls;
mod thread_code;
mod unstable;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, bail};
use etmdb_core::{Address, Stop, StopReason, ThreadId};
use etmdb_decode::{Chunk, TraceId};
use etmdb_image::{Image, Mapping, Module};

use self::code_file::Withheld;
pub use self::code_file::{CodeFile, Contradicted};
pub use self::core_file::{Core, CoreSource, ReadMemory, differences};
pub use self::elf_writer::Class;
pub use self::executable::executable;
use self::images::Images;
pub use self::images::{ANONYMOUS, VDSO};
pub use self::journal::{Entry, Journal};
pub use self::kallsyms::{Kallsyms, kernel_image};
pub use self::perf::{GUEST, Guests};
pub use self::recording::{Destination, Recording, save_bundle};
pub use self::sink_dump::save_sink;
pub use self::state::{ProcessState, StateReader};
pub use self::system_calls::SyscallLog;
pub use self::thread_code::{ForeignThread, ThreadCode};
pub use self::unstable::{EVERYWHERE, UnstableMemory};

const ELF: &[u8] = b"\x7fELF";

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
        if !image.is_arm() {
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
    pub core: Option<PathBuf>,
}

/// When a chunk was traced, as far as the records around it say.
#[derive(Clone, Debug)]
pub struct Period {
    /// The sink or ring that it came from. A source's chunks in one stream are in their true order.
    pub stream: u32,
    /// Of two chunks, one came first if its span ends by the start of the other's.
    pub span: Range<usize>,
    /// Whether that holds between streams too.
    pub shared_clock: bool,
}

/// How an input's chunks make up its history.
#[derive(Default)]
pub enum Order {
    /// One after another.
    #[default]
    Sequential,
    /// They may overlap in time. Each has a period.
    Concurrent(Vec<Period>),
    /// As this says, with the stops between them.
    Journal(Journal),
}

/// Everything that an input holds.
#[derive(Default)]
pub struct Capture {
    /// What it is, in words.
    pub description: String,
    /// Oldest first.
    pub chunks: Vec<Chunk>,
    pub order: Order,
    /// Where each source stands for a thread of its own, as a core does in a snapshot.
    pub source_threads: Option<BTreeMap<TraceId, ThreadId>>,
    pub thread_names: BTreeMap<ThreadId, String>,
    /// The process of each thread, where the input knows of processes.
    pub processes: BTreeMap<ThreadId, u32>,
    /// The one that a recording was made of, and that its core and its end belong to.
    pub recorded_process: Option<u32>,
    /// The last program that each process ran.
    pub programs: BTreeMap<u32, PathBuf>,
    /// The threads that were seen to end.
    pub exited: BTreeSet<ThreadId>,
    /// The main executable, if the input as a whole has one.
    pub program: Option<Module>,
    pub core: Option<Core>,
    pub unstable: Option<UnstableMemory>,
    /// How the process stopped in the end, where that is known.
    pub end: Option<Stop>,
    /// Files are looked for as the trace reaches them, so this has more to say after decoding.
    pub images: Option<Arc<Images>>,
    /// The KVM guests, where they can be told from their host. Decoding finds them.
    pub guests: Option<Arc<Guests>>,
    /// Choices that were made and things that were skipped, for the user.
    pub notes: Vec<String>,
    /// A snapshot's dumps of memory.
    pub dumps: Vec<CodeFile>,
    /// The files in use, besides those of `images`, that nothing proves to be the build that ran.
    pub unchecked: Vec<CodeFile>,
    /// The files that decoding has contradicted, the worst first.
    pub contradicted: Vec<Contradicted>,
}

impl Capture {
    /// The file that a mapping's code comes from.
    pub fn file_of(&self, mapping: &Mapping) -> Option<CodeFile> {
        match &mapping.module {
            Some(module) => Some(CodeFile::of(&module.image)),
            None => self.dumps.iter().find(|dump| dump.supplies(mapping)).cloned(),
        }
    }

    /// The files in use that nothing proves to be the build that ran.
    pub fn unchecked_files(&self) -> Vec<CodeFile> {
        self.images.iter().flat_map(|images| images.unchecked()).chain(self.unchecked.iter().cloned()).collect()
    }

    /// The files that the trace has shown to be other code than what ran.
    pub fn wrong_builds(&self) -> Vec<CodeFile> {
        self.contradicted.iter().filter(|entry| entry.is_wrong_build).map(|entry| entry.file.clone()).collect()
    }

    /// Makes the code of those files count as missing.
    pub fn withhold_wrong_builds(&mut self) {
        let files = self.wrong_builds();
        self.program.take_if(|program| files.contains(&CodeFile::of(&program.image)));
        let withheld = Withheld::new(files);
        for chunk in &mut self.chunks {
            chunk.code = withheld.remove_from(chunk.code.clone());
        }
    }
}

/// Recognises an input by its content.
pub fn open(path: &Path, options: &InputOptions) -> anyhow::Result<Capture> {
    if let Some(root) = options.sysroot.as_ref().filter(|root| !root.is_dir()) {
        bail!("--sysroot {} is not a directory", root.display());
    }
    let mut notes = Vec::new();
    let core = options.core.as_deref().map(|path| {
        let bytes = contents::read(path, |start| start.starts_with(ELF), &mut notes)?;
        Core::parse(&bytes, &mut notes).with_context(|| format!("cannot use {} as a core", path.display()))
    });
    let core = core.transpose()?;
    let mut capture = match snapshot::find(path) {
        Some(_) if core.is_some() => bail!("a snapshot names no processes, so no core can be matched to it"),
        Some(index) => snapshot::open(&index, options)?,
        None if options.buffer.is_some() => bail!("--buffer applies only to a snapshot directory"),
        None => open_file(path, options, core.as_ref(), &mut notes)?,
    };
    capture.notes.splice(..0, notes);
    if let Some(core) = core {
        if capture.core.is_some() {
            bail!("{} has a core of its own: leave out --core", path.display());
        }
        let thread = core.threads[0].0;
        capture.end = core.signal.map(|signal| Stop { thread, reason: StopReason::Signal(signal) });
        capture.core = Some(core);
    }
    Ok(capture)
}

fn open_file(
    path: &Path,
    options: &InputOptions,
    core: Option<&Core>,
    notes: &mut Vec<String>,
) -> anyhow::Result<Capture> {
    const EXPECTED: &str = "expected a perf.data file or directory, a recording, or a snapshot directory";
    // `perf record --kcore` makes a directory.
    let file = if path.is_dir() { path.join("data") } else { path.into() };
    if path.is_dir() && !file.exists() {
        bail!("{} holds neither `data` nor `snapshot.ini`: {EXPECTED}", path.display());
    }
    let bytes = contents::read(&file, |start| perf::recognises(start) || recording::recognises(start), notes)?;
    let capture = if perf::recognises(&bytes) {
        let kcore_dir = Some(file.with_file_name("kcore_dir")).filter(|kcore| file.ends_with("data") && kcore.is_dir());
        perf::open(&bytes, time_written(&file), kcore_dir.as_deref(), options, core)
    } else if recording::recognises(&bytes) {
        recording::open(&bytes, options)
    } else if bytes.is_empty() {
        bail!("{} is empty: {EXPECTED}", path.display())
    } else if bytes.starts_with(ELF) {
        bail!("{} is a program or a core: give it with --elf or --core, after the trace", path.display())
    } else {
        bail!("{} is not a trace: {EXPECTED}", path.display())
    };
    capture.with_context(|| format!("cannot read {}", path.display()))
}

/// When an input was last written, if it is a file.
fn time_written(path: &Path) -> Option<SystemTime> {
    let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    path.metadata().ok().filter(|metadata| metadata.is_file())?.modified().ok()
}

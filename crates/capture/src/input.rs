//! Tells the format of an input, and hands it to that format's reader.

use std::path::Path;
use std::time::SystemTime;

use etmdb_core::{Stop, StopReason};
use object::elf::ELFMAG;

use crate::capture::Capture;
use crate::core_file::Core;
use crate::error::Error;
use crate::options::InputOptions;
use crate::{perf, raw, recording, snapshot, unpack};

/// A format of input that is one file.
enum FileFormat {
    Perf,
    Recording,
}

impl FileFormat {
    /// Returns the format of the file that starts with these bytes.
    fn of(start: &[u8]) -> Option<Self> {
        if perf::recognises(start) {
            Some(Self::Perf)
        } else if recording::recognises(start) {
            Some(Self::Recording)
        } else {
            None
        }
    }
}

/// Opens a perf.data, a snapshot directory or a recording, which it recognises by its content, or else a raw capture
/// of the tracer that the options name. `-` is standard input.
pub fn open(path: &Path, options: &InputOptions) -> Result<Capture, Error> {
    if let Some(root) = &options.sysroot
        && !root.is_dir()
    {
        return Err(Error::SysrootNotDirectory(root.clone()));
    }
    let mut notes = Vec::new();
    let core = options.core.as_deref().map(|path| open_core(path, &mut notes)).transpose()?;
    let mut capture = match snapshot::find(path) {
        Some(_) if core.is_some() => return Err(Error::CoreWithSnapshot),
        Some(_) if options.tracer.is_some() => return Err(Error::NeedsNoTracer(path.into())),
        Some(index) => snapshot::open(&index, options)?,
        None if options.buffer.is_some() => return Err(Error::BufferWithoutSnapshot),
        None => open_file(path, options, core.as_ref(), &mut notes)?,
    };
    capture.notes.splice(..0, notes);
    if let Some(core) = core {
        if capture.core.is_some() {
            return Err(Error::SecondCore(path.into()));
        }
        let thread = core.threads[0].0;
        capture.end = core.signal.map(|signal| Stop { thread, reason: StopReason::Signal(signal) });
        capture.core = Some(core);
    }
    Ok(capture)
}

fn open_core(path: &Path, notes: &mut Vec<String>) -> Result<Core, Error> {
    let bytes = unpack::read(path, |start| start.starts_with(&ELFMAG), notes)?;
    Core::parse(&bytes, notes).map_err(|source| Error::Core { path: path.into(), source })
}

fn open_file(
    path: &Path,
    options: &InputOptions,
    core: Option<&Core>,
    notes: &mut Vec<String>,
) -> Result<Capture, Error> {
    // `perf record --kcore` makes a directory.
    let file = if path.is_dir() { path.join("data") } else { path.into() };
    if path.is_dir() && !file.exists() {
        return Err(Error::UnknownDirectory(path.into()));
    }
    let is_wanted =
        if options.tracer.is_some() { |_: &[u8]| true } else { |start: &[u8]| FileFormat::of(start).is_some() };
    let bytes = unpack::read(&file, is_wanted, notes)?;
    let path = path.to_owned();
    match FileFormat::of(&bytes) {
        Some(_) if options.tracer.is_some() => Err(Error::NeedsNoTracer(path)),
        Some(FileFormat::Perf) => {
            let kcore_dir = file.with_file_name("kcore_dir");
            let kcore_dir = (file.ends_with("data") && kcore_dir.is_dir()).then_some(kcore_dir.as_path());
            perf::open(&bytes, time_written(&file), kcore_dir, options, core)
                .map_err(|error| Error::Perf { path, source: error.into() })
        }
        Some(FileFormat::Recording) => {
            recording::open(&bytes, options).map_err(|error| Error::Recording { path, source: error.into() })
        }
        None if bytes.is_empty() => Err(Error::Empty(path)),
        None if bytes.starts_with(&ELFMAG) => Err(Error::ElfAsTrace(path)),
        None => match &options.tracer {
            Some(_) if core.is_some() => Err(Error::CoreWithSnapshot),
            Some(tracer) => raw::open(&bytes, tracer, options).map_err(|source| Error::Raw { path, source }),
            None => Err(Error::UnknownFormat(path)),
        },
    }
}

/// Returns when an input was last written, if it is a file.
fn time_written(path: &Path) -> Option<SystemTime> {
    let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    path.metadata().ok().filter(|metadata| metadata.is_file())?.modified().ok()
}

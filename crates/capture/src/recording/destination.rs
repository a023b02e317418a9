//! The place of a recording or a bundle. Only an earlier file of the same kind is replaced there, whole or not at all.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use tempfile::TempPath;

use super::archive::{BUFFER, BUNDLE_FORMAT, MANIFEST, RECORDING_FORMAT};
use super::draft::Draft;
use super::manifest::Label;

/// How much may be written before the disk is set going.
const WRITE_BEHIND: usize = 32 << 20;

/// A callback that hears how many more bytes have been written. An error from it abandons the file.
pub type OnProgress<'a> = &'a mut dyn FnMut(usize) -> io::Result<()>;

/// Why a recording or a bundle cannot be saved.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum SaveError {
    #[error("no file name was given")]
    NoName(#[source] io::Error),
    #[error("cannot save to {0}: it is not a regular file. Choose another name.")]
    NotRegularFile(PathBuf),
    #[error("cannot save to {path}: the file that is there cannot be read: {cause}. Choose another name.")]
    OldFileUnreadable { path: PathBuf, cause: io::Error },
    #[error("cannot save to {path}: that would replace a file that is not a {noun}. Choose another name.")]
    WouldReplace { path: PathBuf, noun: &'static str },
    #[error("cannot save to {path}: {kind}. Make room, or choose another place.")]
    NoRoom { path: PathBuf, kind: io::ErrorKind },
    #[error(
        "cannot save to {path}: {kind}. Check that its directory exists and can be written, or choose another place."
    )]
    Unwritable { path: PathBuf, kind: io::ErrorKind },
    #[error("{refusal} The {noun} is kept as {draft}")]
    KeptAsDraft { refusal: Box<SaveError>, noun: &'static str, draft: PathBuf },
    #[error(transparent)]
    DraftNotKept(#[from] tempfile::PathPersistError),
}

/// A place at which a file can be saved, as far as can be told beforehand.
pub struct Destination {
    /// The absolute path of the file.
    pub path: PathBuf,
    /// The format of what is saved there, as its manifest names it.
    format: &'static str,
    /// The name of that format in messages.
    noun: &'static str,
}

impl Destination {
    /// Returns the place of a recording.
    pub fn new(path: &Path) -> Result<Self, SaveError> {
        Self::checked(path, RECORDING_FORMAT, "recording")
    }

    /// Returns the place of what `etmdb doctor` saves.
    pub fn for_bundle(path: &Path) -> Result<Self, SaveError> {
        Self::checked(path, BUNDLE_FORMAT, "report of etmdb doctor")
    }

    /// Fails now if saving is sure to fail, so that a long run is not wasted.
    fn checked(path: &Path, format: &'static str, noun: &'static str) -> Result<Self, SaveError> {
        let destination = Self { path: std::path::absolute(path).map_err(SaveError::NoName)?, format, noun };
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(SaveError::NotRegularFile(path.into()));
        }
        destination.check_replaceable()?;
        Draft::new(destination.directory()).map_err(|error| destination.failure(&error))?;
        Ok(destination)
    }

    /// Fails if saving would destroy anything but an earlier file of its kind, or an empty file such as `mktemp` makes.
    fn check_replaceable(&self) -> Result<(), SaveError> {
        let Ok(old) = self.path.symlink_metadata() else { return Ok(()) };
        // A rename would replace a device or a link rather than write through it.
        if !old.is_file() {
            return Err(SaveError::NotRegularFile(self.path.clone()));
        }
        if old.len() > 0 {
            let file = File::open(&self.path)
                .map_err(|cause| SaveError::OldFileUnreadable { path: self.path.clone(), cause })?;
            if format_of(file).as_deref() != Some(self.format) {
                return Err(SaveError::WouldReplace { path: self.path.clone(), noun: self.noun });
            }
        }
        Ok(())
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    /// Has `fill` write a draft, and puts that in place once it is whole. The draft ends where `fill` leaves off.
    pub(super) fn write<T>(
        &self,
        on_progress: OnProgress<'_>,
        fill: impl FnOnce(&mut ProgressFile<'_>) -> io::Result<T>,
    ) -> Result<T, SaveError> {
        let write_draft = || -> io::Result<(TempPath, T)> {
            let draft = Draft::new(self.directory())?;
            let mut out = ProgressFile { file: draft.file(), on_progress, unsent: 0 };
            let outcome = fill(&mut out)?;
            draft.file().set_len(out.stream_position()?)?;
            draft.file().sync_all()?;
            // That may have taken long, and this is the last chance to keep the old file.
            on_progress(0)?;
            Ok((draft.name(self.directory())?, outcome))
        };
        let (draft, outcome) = write_draft().map_err(|error| self.failure(&error))?;
        // The program may have made a file of this name since the first check.
        if let Err(refusal) = self.check_replaceable() {
            return Err(SaveError::KeptAsDraft { refusal: refusal.into(), noun: self.noun, draft: draft.keep()? });
        }
        draft.persist(&self.path).map_err(|failed| self.failure(&failed.error))?;
        // Some file systems cannot sync a directory, and the file is in place either way.
        let _ = File::open(self.directory()).and_then(|directory| directory.sync_all());
        Ok(outcome)
    }

    fn failure(&self, error: &io::Error) -> SaveError {
        let (path, kind) = (self.path.clone(), error.kind());
        if is_lack_of_room(kind) { SaveError::NoRoom { path, kind } } else { SaveError::Unwritable { path, kind } }
    }
}

/// Whether a write failed because the disk, a quota or the limit on file sizes was reached.
pub(super) fn is_lack_of_room(kind: io::ErrorKind) -> bool {
    matches!(kind, io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge)
}

/// Returns the format that a file's manifest names, if the file is an archive that starts with one.
fn format_of(file: File) -> Option<String> {
    let mut archive = tar::Archive::new(BufReader::new(file));
    let first = archive.entries().ok()?.next()?.ok()?;
    if *first.path_bytes() != *MANIFEST.as_bytes() {
        return None;
    }
    serde_json::from_reader(first).ok().map(|label: Label| label.format)
}

/// A file that tells [`OnProgress`] of each write.
pub(super) struct ProgressFile<'a> {
    file: &'a File,
    on_progress: OnProgress<'a>,
    /// How many bytes have been written since the disk was last set going.
    unsent: usize,
}

impl Write for ProgressFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(&bytes[..bytes.len().min(BUFFER)])?;
        self.unsent += written;
        if self.unsent >= WRITE_BEHIND {
            self.unsent = 0;
            // Linux then starts to write the dirty pages, so the disk works while we do and not only at the final sync.
            let _ = posix_fadvise(self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
        (self.on_progress)(written).map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for ProgressFile<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

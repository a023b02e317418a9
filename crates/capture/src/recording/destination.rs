//! The place of a recording or a bundle. Only an earlier file of the same kind is replaced there, whole or not at all.

use std::fs::File;
use std::io::{
    BufReader, BufWriter, Seek, SeekFrom, Write, {self},
};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use tempfile::TempPath;

use super::draft::Draft;
use super::manifest::{FORMAT, Label};
use super::{MANIFEST, bundle};

/// The most that is written between two calls of a [`Watcher`].
const PIECE: usize = 1 << 20;

/// Hears how many more bytes have been written. An error from it abandons the file.
pub type Watcher<'a> = &'a mut dyn FnMut(usize) -> io::Result<()>;

pub struct Destination {
    pub path: PathBuf,
    /// The format of what is saved there, as its manifest names it.
    format: &'static str,
    /// The same in words.
    noun: &'static str,
}

impl Destination {
    /// Returns the place of a recording.
    pub fn new(path: &Path) -> anyhow::Result<Self> {
        Self::checked(path, FORMAT, "recording")
    }

    /// Returns the place of what `etmdb doctor` saves.
    pub fn for_bundle(path: &Path) -> anyhow::Result<Self> {
        Self::checked(path, bundle::FORMAT, "report of etmdb doctor")
    }

    /// Fails now if saving is sure to fail, so that a long run is not wasted.
    fn checked(path: &Path, format: &'static str, noun: &'static str) -> anyhow::Result<Self> {
        let destination = Self { path: std::path::absolute(path).context("no file name was given")?, format, noun };
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            bail!("cannot save to {}: it is not a regular file. Choose another name.", path.display());
        }
        destination.check_replaceable()?;
        Draft::new(destination.directory()).map_err(|error| destination.failure(&error))?;
        Ok(destination)
    }

    /// Fails if saving would destroy anything but an earlier file of its kind, or an empty file such as `mktemp` makes.
    fn check_replaceable(&self) -> anyhow::Result<()> {
        let (path, Ok(old)) = (self.path.display(), self.path.symlink_metadata()) else { return Ok(()) };
        // A rename would replace a device or a link rather than write through it.
        if !old.is_file() {
            bail!("cannot save to {path}: it is not a regular file. Choose another name.");
        }
        if old.len() > 0 {
            let file = File::open(&self.path).map_err(|error| {
                anyhow!("cannot save to {path}: the file that is there cannot be read: {error}. Choose another name.")
            })?;
            if format_of(file).as_deref() != Some(self.format) {
                let noun = self.noun;
                bail!("cannot save to {path}: that would replace a file that is not a {noun}. Choose another name.");
            }
        }
        Ok(())
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    pub(super) fn write(
        &self,
        watcher: Watcher<'_>,
        fill: impl FnOnce(&mut BufWriter<Watched<'_>>) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let write_draft = || -> io::Result<TempPath> {
            let draft = Draft::new(self.directory())?;
            let mut out = BufWriter::with_capacity(PIECE, Watched { file: draft.file(), watcher });
            fill(&mut out)?;
            out.into_inner()?.file.sync_all()?;
            // That may have taken long, and this is the last chance to keep the old file.
            watcher(0)?;
            draft.name(self.directory())
        };
        let draft = write_draft().map_err(|error| self.failure(&error))?;
        // The program may have made a file of this name since the first check.
        if let Err(refusal) = self.check_replaceable() {
            bail!("{refusal} The {} is kept as {}", self.noun, draft.keep()?.display());
        }
        draft.persist(&self.path).map_err(|failed| self.failure(&failed.error))?;
        // Some file systems cannot sync a directory, and the file is in place either way.
        let _ = File::open(self.directory()).and_then(|directory| directory.sync_all());
        Ok(())
    }

    fn failure(&self, error: &io::Error) -> anyhow::Error {
        let advice = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => "Make room, or",
            _ => "Check that its directory exists and can be written, or",
        };
        anyhow!("cannot save to {}: {}. {advice} choose another place.", self.path.display(), error.kind())
    }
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

pub(super) struct Watched<'a> {
    file: &'a File,
    watcher: Watcher<'a>,
}

impl Write for Watched<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(&bytes[..bytes.len().min(PIECE)])?;
        (self.watcher)(written).map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for Watched<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

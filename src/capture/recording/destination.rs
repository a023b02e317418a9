//! A file that is replaced whole or not at all, and that only its owner can read.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, bail};
use tempfile::NamedTempFile;

/// The most that is written between two calls of a [`Watcher`].
const PIECE: usize = 1 << 20;

/// Hears how many more bytes have been written. An error from it abandons the file.
pub type Watcher<'a> = &'a mut dyn FnMut(usize) -> io::Result<()>;

pub struct Destination {
    pub path: PathBuf,
}

impl Destination {
    /// Fails now if saving is sure to fail, so that a long run is not wasted.
    pub fn new(path: &Path) -> anyhow::Result<Self> {
        let destination = Self { path: std::path::absolute(path).context("no file name was given")? };
        // A rename would replace a device or a link rather than write through it.
        let names_directory = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if names_directory || path.symlink_metadata().is_ok_and(|old| !old.is_file()) {
            bail!("cannot save to {}: it is not a regular file. Choose another name.", path.display());
        }
        destination.draft().map_err(|error| destination.failure(&error))?;
        Ok(destination)
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    /// It has mode 0600, and is removed when dropped.
    fn draft(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().prefix(".etmdb-").tempfile_in(self.directory())
    }

    pub(super) fn write(
        &self,
        watcher: Watcher<'_>,
        fill: impl FnOnce(&mut BufWriter<Watched<'_>>) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        // Past a limit on file sizes, the default is to die rather than to fail.
        let handler = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::new(AtomicBool::new(false)))?;
        let result = self.draft().and_then(|draft| {
            let mut out = BufWriter::with_capacity(PIECE, Watched { file: draft.as_file(), watcher });
            fill(&mut out)?;
            out.into_inner()?.file.sync_all()?;
            // That may have taken long, and this is the last chance to keep the old file.
            watcher(0)?;
            draft.persist(&self.path)?;
            // Some file systems cannot sync a directory, and the file is in place either way.
            let _ = File::open(self.directory()).and_then(|directory| directory.sync_all());
            Ok(())
        });
        signal_hook::low_level::unregister(handler);
        result.map_err(|error| self.failure(&error))
    }

    fn failure(&self, error: &io::Error) -> anyhow::Error {
        let advice = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => "Make room, or",
            _ => "Check that its directory exists and can be written, or",
        };
        anyhow::anyhow!("cannot save to {}: {}. {advice} choose another place.", self.path.display(), error.kind())
    }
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

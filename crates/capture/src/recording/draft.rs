//! A file that is being written, and that takes its place only once it is whole.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{AT_FDCWD, AtFlags};
use tempfile::{Builder, NamedTempFile, TempPath};

/// The start of a draft's name, where it needs one. It is not hidden, so that one which is left behind gets noticed.
const PREFIX: &str = "etmdb-draft-";

/// A new file of mode 0600, which is removed when dropped.
pub(super) enum Draft {
    /// A draft with no name, which the kernel removes even if we are killed.
    Nameless(File),
    /// A draft with a temporary name, for file systems without `O_TMPFILE`, such as NFS and FAT.
    Named(NamedTempFile),
}

impl Draft {
    pub fn new(directory: &Path) -> io::Result<Self> {
        match OpenOptions::new().write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(directory) {
            Ok(file) => Ok(Self::Nameless(file)),
            Err(_) => Builder::new().prefix(PREFIX).tempfile_in(directory).map(Self::Named),
        }
    }

    pub fn file(&self) -> &File {
        match self {
            Self::Nameless(file) => file,
            Self::Named(named) => named.as_file(),
        }
    }

    /// Gives the file a temporary name in the `directory` that it was made in. A link could not replace another file.
    pub fn name(self, directory: &Path) -> io::Result<TempPath> {
        match self {
            Self::Named(named) => Ok(named.into_temp_path()),
            Self::Nameless(file) => {
                let source = format!("/proc/self/fd/{}", file.as_raw_fd());
                let link = |name: &Path| {
                    Ok(nix::unistd::linkat(AT_FDCWD, source.as_str(), AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW)?)
                };
                Ok(Builder::new().prefix(PREFIX).make_in(directory, link)?.into_temp_path())
            }
        }
    }
}

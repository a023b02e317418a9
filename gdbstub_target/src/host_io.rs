//! Lets GDB read the target's files, so that it needs no copy of the program or its libraries.

use std::ffi::OsStr;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gdbstub::target::ext::host_io::*;

use crate::Error;
use crate::extensions::supports;
use crate::session::Session;

impl<E> From<Error> for HostIoError<E> {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error.into(),
            _ => Self::Errno(HostIoErrno::ENOENT),
        }
    }
}

/// How many files GDB may have open. It keeps one for each library.
const MAX_FILES: usize = 4096;

const BAD_FILE: HostIoError<std::convert::Infallible> = HostIoError::Errno(HostIoErrno::EBADF);

impl HostIo for Session<'_> {
    supports! {
        support_close: HostIoCloseOps<'_, Self>,
        support_fstat: HostIoFstatOps<'_, Self>,
        support_open: HostIoOpenOps<'_, Self>,
        support_pread: HostIoPreadOps<'_, Self>,
        support_readlink: HostIoReadlinkOps<'_, Self>,
        support_setfs: HostIoSetfsOps<'_, Self>,
    }
}

impl HostIoOpen for Session<'_> {
    fn open(&mut self, name: &[u8], flags: HostIoOpenFlags, _: HostIoOpenMode) -> HostIoResult<u32, Self> {
        use HostIoOpenFlags as Flags;
        if flags.intersects(Flags::O_WRONLY | Flags::O_RDWR | Flags::O_CREAT | Flags::O_TRUNC) {
            return Err(HostIoError::Errno(HostIoErrno::EROFS));
        }
        if self.files.len() >= MAX_FILES {
            return Err(HostIoError::Errno(HostIoErrno::EMFILE));
        }
        let path = Path::new(OsStr::from_bytes(name));
        let file =
            if self.reads_for_process { self.target().open_symbol_file(path) } else { self.target().open_file(path) }?;
        let descriptor = self.files.keys().max().map_or(3, |highest| highest + 1);
        self.files.insert(descriptor, file);
        Ok(descriptor)
    }
}

impl HostIoClose for Session<'_> {
    fn close(&mut self, descriptor: u32) -> HostIoResult<(), Self> {
        self.files.remove(&descriptor).map(drop).ok_or(BAD_FILE)
    }
}

impl HostIoPread for Session<'_> {
    fn pread(&mut self, descriptor: u32, count: usize, offset: u64, buffer: &mut [u8]) -> HostIoResult<usize, Self> {
        let file = self.files.get_mut(&descriptor).ok_or(BAD_FILE)?;
        file.seek(SeekFrom::Start(offset))?;
        let count = count.min(buffer.len());
        Ok(file.read(&mut buffer[..count])?)
    }
}

impl HostIoFstat for Session<'_> {
    fn fstat(&mut self, descriptor: u32) -> HostIoResult<HostIoStat, Self> {
        // The files of /proc have no end to seek to.
        let size = self.files.get_mut(&descriptor).ok_or(BAD_FILE)?.seek(SeekFrom::End(0)).unwrap_or(0);
        Ok(HostIoStat {
            st_dev: 0,
            st_ino: 0,
            st_mode: HostIoOpenMode::S_IFREG | HostIoOpenMode::S_IRUSR,
            st_nlink: 1,
            st_uid: 0,
            st_gid: 0,
            st_rdev: 0,
            st_size: size,
            st_blksize: 4096,
            st_blocks: size.div_ceil(512),
            st_atime: 0,
            st_mtime: 0,
            st_ctime: 0,
        })
    }
}

impl HostIoReadlink for Session<'_> {
    fn readlink(&mut self, name: &[u8], buffer: &mut [u8]) -> HostIoResult<usize, Self> {
        let link = self.target().read_link(Path::new(OsStr::from_bytes(name)))?;
        let link = link.as_os_str().as_bytes();
        buffer.get_mut(..link.len()).ok_or(HostIoError::Errno(HostIoErrno::ENAMETOOLONG))?.copy_from_slice(link);
        Ok(link.len())
    }
}

/// The target always opens files as its process sees them. GDB names the process for symbols, and not for `remote get`.
impl HostIoSetfs for Session<'_> {
    fn setfs(&mut self, kind: FsKind) -> HostIoResult<(), Self> {
        self.reads_for_process = matches!(kind, FsKind::Pid(_));
        Ok(())
    }
}

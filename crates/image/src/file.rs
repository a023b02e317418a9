//! Files as shared, immutable bytes.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use memmap2::Mmap;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// The size from which files are mapped. Smaller ones are copied, so a program that is rebuilt in place cannot change
/// the past.
const MAP_FROM: u64 = 16 << 20;

/// The addresses of each mapped file, and what to say if a part of it has gone.
static MAPPED: Mutex<Vec<(Range<usize>, String)>> = Mutex::new(Vec::new());

/// Returns the contents of a regular file, mapped if it is large.
pub fn map_file(path: &Path) -> io::Result<Bytes> {
    // Checked before opening, because opening a pipe blocks and a device has no end.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    map_open_file(&File::open(path)?)
}

/// Does as [`map_file`], for a file that is open already.
#[allow(unsafe_code)]
pub fn map_open_file(mut file: &File) -> io::Result<Bytes> {
    let length = file.metadata()?.len();
    if length < MAP_FROM {
        let mut bytes = Vec::with_capacity(length as usize);
        file.rewind()?;
        // Some files in /proc claim to be empty, and then block or have no end.
        file.take(length).read_to_end(&mut bytes)?;
        return Ok(bytes.into());
    }
    // SAFETY: the mapping is read-only. Like any debugger, we rely on nobody rewriting the file while it is in use.
    let map = unsafe { Mmap::map(file)? };
    let path = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
    // The debugging format of a path escapes whatever a terminal would obey.
    let message =
        format!("etmdb: {path:?} was cut short or became unreadable while in use. Start again with a whole copy.\n");
    let start = map.as_ptr().addr();
    mapped().push((start..start + map.len(), message));
    Ok(Bytes::from_owner(RegisteredMap(map)))
}

fn mapped() -> MutexGuard<'static, Vec<(Range<usize>, String)>> {
    MAPPED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A mapping that is in [`MAPPED`] until it is dropped.
struct RegisteredMap(Mmap);

impl AsRef<[u8]> for RegisteredMap {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for RegisteredMap {
    fn drop(&mut self) {
        mapped().retain(|(range, _)| range.start != self.0.as_ptr().addr());
    }
}

/// Makes a read beyond the end of a mapped file that has shrunk end the program with a message and status 1.
#[allow(unsafe_code)]
pub fn report_shrunken_files() -> io::Result<()> {
    extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes valid information. The thread that holds the lock reads no mapped file, so a
        // fault in one cannot have interrupted it. The other calls are async-signal-safe.
        unsafe {
            let is_fault = (*info).si_code > 0;
            let address = (*info).si_addr().addr();
            if is_fault && let Some((_, message)) = mapped().iter().find(|(range, _)| range.contains(&address)) {
                libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
                libc::_exit(1);
            }
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    let action = SigAction::new(SigHandler::SigAction(on_bus_error), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler is sound wherever a SIGBUS can arise, as it explains.
    unsafe { sigaction(Signal::SIGBUS, &action) }?;
    Ok(())
}

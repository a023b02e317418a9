//! Files, by the names that a process knows them by. It may be in a container or a chroot.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use etmdb_core::ThreadId;
use nix::errno::Errno;
use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::Mode;

/// Opens a file for reading, by the name that `thread` knows it by.
pub fn open(thread: ThreadId, path: &Path) -> io::Result<File> {
    // Opening a pipe must not block the server.
    Ok(resolve(thread, path, OFlag::O_RDONLY | OFlag::O_NONBLOCK)?.into())
}

/// Reads a symbolic link, by the name that `thread` knows it by.
pub fn read_link(thread: ThreadId, path: &Path) -> io::Result<PathBuf> {
    Ok(fcntl::readlinkat(resolve(thread, path, OFlag::O_PATH | OFlag::O_NOFOLLOW)?, "")?.into())
}

fn resolve(thread: ThreadId, path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    let flags = flags | OFlag::O_CLOEXEC;
    // The debugger knows the process by its number in our PID namespace, which only our /proc has.
    if path.starts_with("/proc") {
        return fcntl::open(path, flags, Mode::empty());
    }
    let directory =
        |name| fcntl::open(&*format!("/proc/{thread}/{name}"), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty());
    let Ok(below_root) = path.strip_prefix("/") else {
        return fcntl::openat(directory("cwd")?, path, flags, Mode::empty());
    };
    // A plain open would follow an absolute symbolic link out of the process's root and into ours.
    let root = directory("root")?;
    let open =
        |path| match fcntl::openat2(&root, path, OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT)) {
            Err(Errno::ENOSYS | Errno::EPERM) => fcntl::openat(&root, path, flags, Mode::empty()),
            result => result,
        };
    let below_root = Path::new(".").join(below_root);
    match open(&*below_root) {
        // In a chroot, the kernel names the program and its mappings from our root, and the loader from the process's.
        Err(Errno::ENOENT) => {
            let outside = std::fs::read_link(format!("/proc/{thread}/root")).map_err(|_| Errno::ENOENT)?;
            open(path.strip_prefix(outside).map_err(|_| Errno::ENOENT)?)
        }
        result => result,
    }
}

//! Sleeping until a traced thread has news. `waitpid` has no time-out, so SIGCHLD is turned into something to poll.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SIGCHLD, SigSet};
use signal_hook::SigId;

/// A socket that becomes readable at each SIGCHLD.
pub struct Wakeup {
    signals: UnixStream,
    handler: SigId,
}

impl Wakeup {
    /// Starts to listen for SIGCHLD. Also returns a socket through which another process can end a sleep.
    pub fn new() -> io::Result<(Self, UnixStream)> {
        let (signals, sender) = UnixStream::pair()?;
        signals.set_nonblocking(true)?;
        let handler = signal_hook::low_level::pipe::register(libc::SIGCHLD, sender.try_clone()?)?;
        SigSet::from(SIGCHLD).thread_unblock()?;
        Ok((Self { signals, handler }, sender))
    }

    /// Returns when there has been a SIGCHLD since the last call, when one of `others` can be read, or after `timeout`.
    pub fn sleep(&self, others: Vec<BorrowedFd<'_>>, timeout: Duration) -> io::Result<()> {
        let files = [self.signals.as_fd()].into_iter().chain(others);
        let mut files: Vec<_> = files.map(|file| PollFd::new(file, PollFlags::POLLIN)).collect();
        match ppoll(&mut files, Some(timeout.into()), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut bytes = [0; 64];
        while (&self.signals).read(&mut bytes).is_ok_and(|length| length == bytes.len()) {}
        Ok(())
    }
}

/// Keeps SIGCHLD from this thread for as long as it lasts, so that a stop costs no run of the handler.
pub struct Muffle;

impl Muffle {
    pub fn new() -> io::Result<Self> {
        SigSet::from(SIGCHLD).thread_block()?;
        Ok(Self)
    }
}

impl Drop for Muffle {
    fn drop(&mut self) {
        // This fails only for a set that is not valid.
        let _ = SigSet::from(SIGCHLD).thread_unblock();
    }
}

impl Drop for Wakeup {
    fn drop(&mut self) {
        signal_hook::low_level::unregister(self.handler);
    }
}

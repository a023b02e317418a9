//! Starts a guardian, and passes requests to it.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::rc::Rc;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::channel::{Channel, FromGuardian, ToGuardian};
use super::name::GUARDIAN_NAME;
use crate::board::error::BoardError;
use crate::board::observer::Observer;
use crate::board::request::{Reply, TraceeRequest, TraceeSummary};
use crate::{Error, Result};

const OWN_PROGRAM: &str = "/proc/self/exe";

/// A guardian process that has seized the debugged one.
pub struct Guardian {
    child: Child,
    pub channel: Channel,
}

impl Guardian {
    /// Starts a guardian and has it seize a process. It writes to `alarm` whenever a thread has news.
    pub fn attach(pid: u32, alarm: &UnixStream) -> io::Result<(Self, TraceeSummary)> {
        // `pidof` and BusyBox's `killall` go by a process's file too, so it runs from a copy. That can be forbidden,
        // and the copy has none of the file's capabilities.
        let from_copy =
            copy_of_program().and_then(|copy| Self::start(&format!("/proc/self/fd/{}", copy.as_raw_fd()), pid, alarm));
        from_copy.or_else(|_| Self::start(OWN_PROGRAM, pid, alarm))
    }

    fn start(program: &str, pid: u32, alarm: &UnixStream) -> io::Result<(Self, TraceeSummary)> {
        let (ours, theirs) = UnixStream::pair()?;
        let (input, output) = (OwnedFd::from(theirs), OwnedFd::from(alarm.try_clone()?));
        let child = Command::new(program).arg0(GUARDIAN_NAME).stdin(input).stdout(output).spawn()?;
        let guardian = Self { child, channel: Channel(Rc::new(ours)) };
        guardian.channel.send(&pid)?;
        let process: Option<TraceeSummary> = guardian.channel.receive()?;
        Ok((guardian, process.ok_or_else(|| io::Error::other("only etmdb itself is allowed to attach"))?))
    }

    /// Has the guardian carry out a request. Returns the request's own result, and what the process is like afterwards.
    pub fn ask(&self, request: TraceeRequest, observer: &mut dyn Observer) -> Result<(Result<Reply>, TraceeSummary)> {
        let gone = |_| BoardError::GuardianEnded;
        self.channel.send(&ToGuardian::Request(request)).map_err(gone)?;
        loop {
            let FromGuardian { events, answer } = self.channel.receive().map_err(gone)?;
            for event in events {
                observer.notify(event, &self.channel);
            }
            if let Some((reply, process)) = answer {
                return Ok((reply.map_err(Error::from), process));
            }
            self.channel.send(&ToGuardian::EventHandled).map_err(gone)?;
        }
    }
}

impl Drop for Guardian {
    /// Returns once the guardian has let the process go. Either call fails only if it has done so already.
    fn drop(&mut self) {
        let _ = self.channel.0.shutdown(Shutdown::Both);
        let _ = self.child.wait();
    }
}

fn copy_of_program() -> io::Result<File> {
    let mut copy = File::from(memfd_create(GUARDIAN_NAME, MFdFlags::MFD_CLOEXEC)?);
    io::copy(&mut File::open(OWN_PROGRAM)?, &mut copy)?;
    Ok(copy)
}

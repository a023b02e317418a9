//! The messages between etmdb and its guardian.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use etmdb_core::{Address, ThreadId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::board::error::BoardError;
use crate::board::memory::ReadMemory;
use crate::board::observer::TraceeEvent;
use crate::board::request::{Reply, TraceeRequest, TraceeSummary};
use crate::board::trace::SavedAffinity;

/// The most that one message reads of memory, which bounds the size of the guardian.
const READ_LIMIT: usize = 256 << 10;

/// A message from etmdb to its guardian.
#[derive(Serialize, Deserialize)]
pub enum ToGuardian {
    /// Asks for an operation. The guardian sends any events, and then its answer.
    Request(TraceeRequest),
    /// etmdb has dealt with the event, so its thread may go on.
    EventHandled,
    /// Asks for memory, and the guardian sends the bytes. This message and those below may also come while it waits for
    /// `EventHandled`.
    Read { address: u64, length: usize },
    /// A thread is about to be pinned.
    Pinning(ThreadId, SavedAffinity),
    /// Every pin has been undone.
    Unpinned,
}

/// A message from the guardian, while it carries out a request.
#[derive(Serialize, Deserialize)]
pub struct FromGuardian {
    /// The events since its last message.
    pub events: Vec<TraceeEvent>,
    /// The request's result, and what the process is like now. Without that, the last event's thread is waiting.
    pub answer: Option<(Result<Reply, Failure>, TraceeSummary)>,
}

/// An [`Error`] in a form that can be sent.
#[derive(Serialize, Deserialize)]
pub enum Failure {
    Unsupported,
    /// Any other error, as its message.
    Other(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Unsupported => Self::Unsupported,
            other => Self::Other(other.to_string()),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unsupported => Self::Unsupported,
            Failure::Other(message) => BoardError::InGuardian(message).into(),
        }
    }
}

/// One end of the connection. Both ends are the same build, so messages have no version.
#[derive(Clone)]
pub struct Channel(pub(super) Rc<UnixStream>);

impl Channel {
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let body = postcard::to_allocvec(message).map_err(io::Error::other)?;
        (&*self.0).write_all(&[&body.len().to_ne_bytes()[..], &body].concat())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut length = [0; size_of::<usize>()];
        (&*self.0).read_exact(&mut length)?;
        let mut body = vec![0; usize::from_ne_bytes(length)];
        (&*self.0).read_exact(&mut body)?;
        postcard::from_bytes(&body).map_err(io::Error::other)
    }
}

impl ReadMemory for Channel {
    fn read(&self, address: Address, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        for part in buffer.chunks_mut(READ_LIMIT) {
            let request = ToGuardian::Read { address: (address + done as u64).0, length: part.len() };
            let bytes: Vec<u8> = self.send(&request).and_then(|()| self.receive()).unwrap_or_default();
            part[..bytes.len()].copy_from_slice(&bytes);
            done += bytes.len();
            if bytes.len() < part.len() {
                break;
            }
        }
        done
    }
}

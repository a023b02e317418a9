//! A recording being written on another thread, so that the server can answer its client meanwhile and give it up.
//!
//! Only the server's thread may touch the process, so the writer asks it for the memory.

use std::io;
use std::ops::ControlFlow;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use etmdb_capture::{Destination, ReadMemory, Recording, SaveError, Shortfall};
use etmdb_core::Address;

const MOMENT: Duration = Duration::from_millis(100);

/// Why a recording was not saved.
#[derive(Debug, thiserror::Error)]
pub enum SavingError {
    #[error(transparent)]
    Save(#[from] SaveError),
    #[error("the recording could not be written")]
    WriterPanicked,
}

/// What the writer asks of the server's thread.
enum Request {
    Read { address: Address, length: usize, answer: Sender<Vec<u8>> },
    Wrote(usize),
}

/// How a save ended. One that succeeded may have had no room for the oldest epochs.
type Outcome = Result<Option<Shortfall>, SavingError>;

type Writer = JoinHandle<Result<Option<Shortfall>, SaveError>>;

/// A recording that is being written. Dropping it abandons the file.
pub struct Saving {
    /// The writer, until it has ended. It waits for each request to be taken, and fails if none can be.
    writer: Option<(Receiver<Request>, Writer)>,
}

impl Saving {
    /// Starts the writer.
    pub fn start(recording: Recording, destination: Destination) -> io::Result<Self> {
        let (sender, requests) = mpsc::sync_channel(0);
        let writer = std::thread::Builder::new().spawn(move || {
            // A read that nobody answers comes out short, but then the write after it fails.
            let mut read = |address, buffer: &mut [u8]| {
                let (answer, answers) = mpsc::channel();
                let _ = sender.send(Request::Read { address, length: buffer.len(), answer });
                let bytes = answers.recv().unwrap_or_default();
                buffer[..bytes.len()].copy_from_slice(&bytes);
                bytes.len()
            };
            let mut watcher = |bytes| sender.send(Request::Wrote(bytes)).map_err(|_| io::ErrorKind::BrokenPipe.into());
            recording.save(&destination, &mut read, &mut watcher)
        })?;
        Ok(Self { writer: Some((requests, writer)) })
    }

    /// Serves the writer for a moment. Continues with how many bytes it wrote in that time.
    pub fn go_on(mut self, read: ReadMemory<'_>) -> ControlFlow<Outcome, (Self, u64)> {
        let deadline = Instant::now() + MOMENT;
        let mut written = 0;
        while let Some((requests, _)) = &self.writer {
            match requests.recv_timeout(MOMENT) {
                Ok(Request::Read { address, length, answer }) => {
                    let mut bytes = vec![0; length];
                    let length = read(address, &mut bytes);
                    bytes.truncate(length);
                    let _ = answer.send(bytes);
                }
                Ok(Request::Wrote(bytes)) => written += bytes as u64,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if Instant::now() >= deadline {
                return ControlFlow::Continue((self, written));
            }
        }
        ControlFlow::Break(self.end())
    }

    /// Stops the writer, unless it has finished, and waits until it has tidied up.
    pub fn end(&mut self) -> Outcome {
        let Some((requests, writer)) = self.writer.take() else { return Ok(None) };
        drop(requests);
        Ok(writer.join().map_err(|_| SavingError::WriterPanicked)??)
    }
}

impl Drop for Saving {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

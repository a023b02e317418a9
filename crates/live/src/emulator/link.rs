//! The connection to QEMU's stub. It goes through the shared memory, so that the program has no descriptor for it.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags, Timespec};

use super::channel::{
    CONNECTED, FROM_STUB, FROM_STUB_COUNT, HEAD, LINK_BYTES, SharedMemory, TAIL, TO_STUB, TO_STUB_COUNT, USERFAULTFD,
    WAITING,
};

/// How long a stub that owes an answer may be silent before it has failed.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long the end of QEMU can go unnoticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(5);

/// Our end of plugin/link.c.
pub struct Link {
    memory: SharedMemory,
    /// The file behind the memory. The plugin's mapping holds a lock on it.
    file: File,
    sent: u32,
    received: u32,
}

impl Link {
    pub fn new(memory: SharedMemory, file: File) -> Self {
        Self { memory, file, sent: 0, received: 0 }
    }

    /// Whether the stub has started. No other method may be called until it has.
    pub fn is_connected(&self) -> bool {
        self.memory.words()[CONNECTED].load(Ordering::SeqCst) != 0
    }

    /// Returns the number of a userfaultfd in QEMU, if it could make one. It is open until the first packet is sent.
    pub fn userfaultfd(&self) -> Option<RawFd> {
        RawFd::try_from(self.memory.words()[USERFAULTFD].load(Ordering::SeqCst)).ok()
    }

    /// Whether QEMU has ended, or another program has replaced it.
    pub fn is_closed(&self) -> bool {
        self.file.try_lock().is_ok()
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let words = self.memory.words();
        for &byte in bytes {
            words[TO_STUB + self.sent as usize % LINK_BYTES].store(byte.into(), Ordering::Relaxed);
            self.sent = self.sent.wrapping_add(1);
        }
        words[TO_STUB_COUNT].store(self.sent, Ordering::SeqCst);
        futex::wake(&words[TO_STUB_COUNT], Flags::empty(), 1)?;
        Ok(())
    }

    /// Waits until a read would not block. Returns false if that takes longer than `timeout`, or if the plugin is
    /// waiting for us to empty its ring.
    pub fn wait(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        while self.unread() == 0 {
            if self.is_plugin_waiting() {
                return false;
            }
            let sleep = timeout.saturating_sub(start.elapsed()).min(LONGEST_SLEEP);
            if sleep.is_zero() {
                return self.is_closed();
            }
            let sleep = Timespec { tv_sec: 0, tv_nsec: sleep.subsec_nanos() as _ };
            let woken = futex::wait(&self.memory.words()[FROM_STUB_COUNT], Flags::empty(), self.received, Some(&sleep));
            if woken.is_err() && self.unread() == 0 && self.is_closed() {
                break;
            }
        }
        true
    }

    fn is_plugin_waiting(&self) -> bool {
        let word = |index: usize| self.memory.words()[index].load(Ordering::SeqCst);
        word(WAITING) != 0 && word(HEAD) != word(TAIL)
    }

    fn unread(&self) -> usize {
        self.memory.words()[FROM_STUB_COUNT].load(Ordering::SeqCst).wrapping_sub(self.received) as usize
    }
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.wait(PATIENCE) {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "QEMU's GDB stub does not answer"));
        }
        let length = self.unread().min(buffer.len());
        for byte in &mut buffer[..length] {
            *byte = self.memory.words()[FROM_STUB + self.received as usize % LINK_BYTES].load(Ordering::Relaxed) as u8;
            self.received = self.received.wrapping_add(1);
        }
        Ok(length)
    }
}

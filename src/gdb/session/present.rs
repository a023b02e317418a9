//! Reads the process as it is at the end of its history.

use std::io;
use std::path::Path;

use etmdb_core::{Address, OpenFile, Registers, ThreadId};
use etmdb_image::AddressSpace;
use etmdb_replay::EndState;
use gdbstub_target::Result;

use crate::gdb::error::refused;
use crate::inferior::Inferior;

/// The live process, or what a file says of its end. Nothing here changes it, or waits for trace to be decoded.
pub struct Present<'a>(&'a mut Inferior);

impl<'a> Present<'a> {
    pub(super) fn new(inferior: &'a mut Inferior) -> Self {
        Self(inferior)
    }

    pub fn registers(self, thread: ThreadId) -> Result<Registers> {
        self.0.read_registers(thread).map_err(refused)
    }

    /// Fills the start of a buffer, and returns how many bytes that was.
    pub fn read_memory(self, address: Address, buffer: &mut [u8]) -> usize {
        self.0.read_memory(address, buffer)
    }

    /// Returns the `siginfo_t` of the signal at which the thread is stopped.
    pub fn signal_info(self, thread: ThreadId) -> Result<Vec<u8>> {
        self.0.signal_info(thread).map_err(refused)
    }

    /// Returns the address of a thread-local variable, given its offset in the module with this `link_map`.
    pub fn thread_local_address(self, thread: ThreadId, link_map: Address, offset: u64) -> Result<Address> {
        self.0.thread_local_address(thread, link_map, offset).map_err(refused)
    }

    /// Returns the auxiliary vector. `code` is the latest, from which one is made up for a file that has none.
    pub fn auxv(self, code: &AddressSpace) -> Result<Vec<u8>> {
        self.0.auxv(code).map_err(refused)
    }

    /// Opens a file for a process that has exited. That leaves its debug files where they were, but not its number.
    pub fn open_file_after_exit(self, path: &Path) -> Result<Box<dyn OpenFile>> {
        match self.0.exited() {
            Some((live, _)) if !path.starts_with("/proc") => live.process_mut().open_file(path).map_err(refused),
            _ => Err(io::Error::from(io::ErrorKind::NotFound).into()),
        }
    }
}

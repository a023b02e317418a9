//! Reads a process's memory through the kernel, which is much faster than an emulator's stub.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;

use etmdb_capture::ProcessState;
use etmdb_core::Address;
use etmdb_core::aarch64::{PC, SP};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::Process;

/// The memory of a stopped process.
pub struct ProcessMemory {
    /// One of its living threads.
    pub thread: u32,
    file: File,
    /// The address of each breakpoint, with the program's own bytes.
    under_breakpoints: Vec<(u64, Vec<u8>)>,
}

impl ProcessMemory {
    /// Opens the memory. Returns `None` unless the emulator has left the program's addresses alone.
    pub fn open(process: &mut dyn Process, state: &ProcessState) -> Option<Self> {
        let (thread, registers) = state.threads.first_key_value()?;
        let file = File::open(format!("/proc/{thread}/mem")).ok()?;
        let mut agrees_at = |address| {
            let (mut ours, mut theirs) = ([0; 32], [0; 32]);
            let length = process.read_memory(Address(address), &mut theirs);
            length > 0 && file.read_exact_at(&mut ours[..length], address).is_ok() && ours == theirs
        };
        // A stack that has overflowed cannot be read.
        let agrees = [SP, PC].into_iter().filter_map(|register| registers.get_u64(register)).any(&mut agrees_at);
        agrees.then(|| Self { thread: thread.0, file, under_breakpoints: process.under_breakpoints() })
    }

    /// Fills the start of `buffer`, whatever the memory's protection. Returns how many bytes it could.
    pub fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let length = self.file.read_at(buffer, address).unwrap_or(0);
        self.hide_breakpoints(address, &mut buffer[..length])
    }

    /// Does the same, but first tries a way that copies the bytes once and not twice.
    pub fn read_in_bulk(&self, address: u64, buffer: &mut [u8]) -> usize {
        let Ok(base) = usize::try_from(address) else { return self.read(address, buffer) };
        let remote = [RemoteIoVec { base, len: buffer.len() }];
        match process_vm_readv(Pid::from_raw(self.thread as i32), &mut [IoSliceMut::new(buffer)], &remote) {
            Ok(length) => self.hide_breakpoints(address, &mut buffer[..length]),
            Err(_) => self.read(address, buffer),
        }
    }

    /// Puts the program's own bytes into what has been read from `start`, and returns the length of that.
    fn hide_breakpoints(&self, start: u64, bytes: &mut [u8]) -> usize {
        for (address, &own) in self.under_breakpoints.iter().flat_map(|(first, own)| (*first..).zip(own)) {
            if let Some(byte) = usize::try_from(address.wrapping_sub(start)).ok().and_then(|at| bytes.get_mut(at)) {
                *byte = own;
            }
        }
        bytes.len()
    }
}

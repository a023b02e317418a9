//! What a recorder must let the [`CallTracker`](super::CallTracker) see of a call, so that most calls need no stop.

use std::cell::Cell;
use std::ops::Range;

use super::buffers::Buffers;
use super::flags::{MAP_ANONYMOUS, O_ACCMODE, keeps_contents};
use super::memory::ProcessMemory;
use super::number;
use super::output::{Count, Output};
use super::outputs::outputs;

/// How much of a file's name shows whether it is the process's memory.
pub(super) const NAME_BYTES: u64 = 64;

/// The memory that must be readable at the two ends of a call.
#[derive(Debug, Default)]
pub struct Needs {
    /// A bit for each argument that this depends on. Any call with the same number and these arguments needs the same.
    pub deciding_arguments: u32,
    /// Whether any memory may be read as the call is entered.
    pub stops_at_entry: bool,
    /// Whether any memory may be read as it returns, or the recorder must look at the files that are mapped.
    pub stops_at_return: bool,
    /// Otherwise, the only buffers that are read as it returns, unless it fails with `EFAULT`.
    pub buffers: Vec<Output>,
}

impl Needs {
    /// Returns the needs of a call. Those of a `clone` are greater if it is a `vfork` that shares memory.
    pub fn of(number: u64, arguments: [u64; 6]) -> Self {
        let deciding = Cell::new(0);
        let argument = |index: usize| {
            deciding.set(deciding.get() | 1 << index);
            arguments[index]
        };
        let stops = |stops_at_entry, stops_at_return| Self { stops_at_entry, stops_at_return, ..Self::default() };
        let name = || Self { buffers: vec![Output::fixed(1, NAME_BYTES)], ..Self::default() };
        let needs = match number {
            number::MPROTECT | number::PKEY_MPROTECT | number::RSEQ | number::RT_SIGRETURN => Self::default(),
            number::MMAP => stops(false, argument(3) & MAP_ANONYMOUS == 0),
            number::MADVISE => stops(false, !keeps_contents(argument(2))),
            number::MUNMAP | number::MREMAP | number::BRK | number::SHMAT | number::SHMDT => stops(false, true),
            number::EXIT => stops(true, false),
            number::OPENAT if argument(2) & O_ACCMODE != 0 => name(),
            number::OPENAT2 => name(),
            _ => match outputs(number, |index| Some(argument(index))) {
                Some(buffers) if buffers.iter().all(is_direct) => Self { buffers, ..Self::default() },
                _ => stops(true, true),
            },
        };
        Self { deciding_arguments: deciding.get(), ..needs }
    }

    /// Returns the parts of [`Self::buffers`] that are read of a call which has returned `result`.
    pub fn filled(&self, call: (u64, [u64; 6]), result: u64, memory: &dyn ProcessMemory) -> Vec<Range<u64>> {
        // No direct buffer is measured in pages.
        Buffers::of(&self.buffers, call, memory, 1).unwrap_or_default().written(result, memory)
    }
}

/// Whether a buffer's place and size follow from the registers and at most one word.
fn is_direct(output: &Output) -> bool {
    !matches!(output.count, Count::Pages(_) | Count::Vector(_) | Count::Message | Count::Messages(_))
}

//! A call of a function in the past. It runs on a scratch copy of its thread, so the history never changes.
//!
//! The call has a heap of its own, in place of the program's allocator. So it needs no lock and no system call for its
//! blocks, and they can outlast it without hiding any of the past's memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::system_calls::number;
use etmdb_core::aarch64::{LR, PC, SP, x};
use etmdb_core::{Address, Register, Registers, ThreadId};
use etmdb_history::Position;
use etmdb_image::AddressSpace;
use etmdb_values::{Cause, Halt, Scratch};

use crate::allocators::Allocator;
use crate::view::View;

/// The addresses of a call's own heap. Linux puts nothing here unasked.
pub const CALL_HEAP: Range<Address> = Address(0xc_0000_0000)..Address(0xc_1000_0000);
/// How many instructions a call may run.
pub const MOST_CALL_INSTRUCTIONS: u64 = 500_000_000;
/// How many it runs before it can be interrupted.
const SLICE: u64 = 1 << 20;
/// How many bytes it may write to standard output and error.
const MOST_OUTPUT: u64 = 1 << 20;
/// The C libraries' functions that write out every stream, the first when it is given a null pointer.
const FLUSHES: [&str; 3] = ["fflush", "_IO_flush_all", "__stdio_exit"];

/// Why a call has been given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFailure {
    /// It needs a value that is not known, for this reason.
    Unknown(Cause),
    /// It makes the system call with this number.
    SystemCall(u64),
    /// It would fault at this address.
    Fault(Address),
    /// It comes to an instruction that traps, or is not modelled.
    Trap,
    /// It has run [`MOST_CALL_INSTRUCTIONS`].
    Runaway,
    /// It has used up its heap.
    OutOfMemory,
    /// It has written too much.
    TooMuchOutput,
}

impl From<Cause> for CallFailure {
    fn from(cause: Cause) -> Self {
        Self::Unknown(cause)
    }
}

/// A scratch copy, on which a client sets up a call and has it run.
pub struct PastCall {
    scratch: Scratch,
    allocators: BTreeMap<Address, Allocator>,
    /// The end of the blocks that it has been given.
    heap_end: Address,
    /// Where the call returns to, once it has started.
    exit: Option<Address>,
    /// The function that writes out the streams, unless that has failed.
    flush: Option<Address>,
    allowance: u64,
    /// What it has written and the client has not taken, and how much in all.
    output: Vec<u8>,
    written: u64,
}

impl PastCall {
    /// Copies a thread that has these registers and this code, with the memory at a place or else at the end of history.
    pub fn new(
        view: &mut View<'_>,
        place: Option<(ThreadId, Position)>,
        registers: &Registers,
        space: Arc<AddressSpace>,
    ) -> Self {
        let (histories, modules) = (view.histories(), space.modules());
        let flush = FLUSHES
            .iter()
            .find_map(|name| modules.iter().find_map(|own| Some(own.loaded(own.image.symbol_address(name)?))));
        let allocators = Allocator::all_in(modules.iter());
        let mut scratch = view.values().scratch(histories, place, registers, space.clone());
        scratch.map_zeros(CALL_HEAP);
        let (heap_end, allowance) = (CALL_HEAP.start, MOST_CALL_INSTRUCTIONS);
        Self { scratch, allocators, heap_end, exit: None, flush, allowance, output: Vec::new(), written: 0 }
    }

    /// Takes over the heap of an earlier call at the same place, and some of its stack.
    pub fn inherit(&mut self, earlier: &mut Self, stack: Range<Address>) {
        self.heap_end = earlier.heap_end;
        for range in [CALL_HEAP.start..self.heap_end, stack] {
            self.scratch.take_memory_from(&mut earlier.scratch, range);
        }
    }

    /// Returns the copy, to be read and changed.
    pub fn scratch(&mut self) -> &mut Scratch {
        &mut self.scratch
    }

    /// Takes what the call has written to standard output and error.
    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    /// Runs the call for a moment, from the copy's pc to the address in its link register. Returns true once it is there.
    pub fn advance(&mut self) -> Result<bool, CallFailure> {
        let exit = match self.exit {
            Some(exit) => exit,
            None => {
                let exit = *self.exit.insert(Address(self.scratch.register(LR)?));
                // What the program had buffered is not the call's output.
                self.flush(exit);
                self.output.clear();
                exit
            }
        };
        let mut slice = SLICE.min(self.allowance);
        self.allowance -= slice;
        let has_returned = self.run(exit, &mut slice, false)?;
        if has_returned {
            self.flush(exit);
        } else if self.allowance == 0 {
            return Err(CallFailure::Runaway);
        }
        Ok(has_returned)
    }

    /// Has the C library write out its streams, and leaves the registers as they were.
    fn flush(&mut self, exit: Address) {
        let Some(function) = self.flush else { return };
        let saved = self.scratch.save();
        for (register, value) in [(PC, function.0), (LR, exit.0), (x(0), 0)] {
            self.scratch.set_register(register, value.into());
        }
        // The streams may be locked by another thread, or unknown.
        let has_flushed = self.scratch.register(SP).is_ok() && self.run(exit, &mut { SLICE }, true) == Ok(true);
        self.scratch.restore(saved, has_flushed);
        if !has_flushed {
            self.flush = None;
        }
    }

    /// Runs for about an allowance of instructions. Returns whether it has come to `exit`.
    fn run(&mut self, exit: Address, allowance: &mut u64, is_flush: bool) -> Result<bool, CallFailure> {
        let mut stops = Vec::from_iter(self.allocators.keys().copied().chain([exit]));
        stops.sort_unstable();
        while *allowance > 0 {
            let halt = match self.scratch.run(&stops, allowance) {
                Halt::Arrived if self.scratch.pc() == exit => return Ok(true),
                Halt::Arrived => {
                    *allowance = allowance.saturating_sub(1);
                    self.allocate()?;
                    self.scratch.return_to_caller().err()
                }
                halt => Some(halt),
            };
            match halt {
                Some(Halt::SystemCall) => {
                    let result = self.system_call(is_flush)?;
                    self.scratch.set_register(x(0), result.into());
                    self.scratch.set_register(PC, (self.scratch.pc() + 4).0.into());
                }
                Some(Halt::Unknown(cause)) => return Err(cause.into()),
                Some(Halt::Fault(address)) => return Err(CallFailure::Fault(address)),
                Some(Halt::Trap) => return Err(CallFailure::Trap),
                Some(Halt::Paused | Halt::Arrived) | None => {}
            }
        }
        Ok(false)
    }

    /// Does the work of the allocator's function at whose first instruction the copy stands.
    fn allocate(&mut self) -> Result<(), CallFailure> {
        // A block is aligned for any request that is likely.
        const ALIGNMENT: u64 = 64;
        let function = self.allocators[&self.scratch.pc()];
        let (Allocator::Allocate(size) | Allocator::AllocateInto(size) | Allocator::Reallocate(size)) = function else {
            return Ok(());
        };
        let arguments = [0, 1, 2, 3].map(|n| self.scratch.register(Register(n)));
        let unknown = arguments.iter().find_map(|argument| argument.err()).unwrap_or(Cause::NotInSnapshot);
        let (block, size) = (self.heap_end, size.of(&arguments.map(Result::ok)).ok_or(unknown)?);
        if size >= CALL_HEAP.end - block {
            return Err(CallFailure::OutOfMemory);
        }
        self.heap_end = block + (size + 1).next_multiple_of(ALIGNMENT);
        let mut result = block.0;
        match function {
            Allocator::Reallocate(_) if arguments[0]? != 0 => {
                // The old block's size is not known, and whatever follows it does no harm.
                for offset in 0..size {
                    let byte = self.scratch.byte(Address(arguments[0]?) + offset);
                    self.scratch.set_byte(block + offset, byte);
                }
            }
            Allocator::AllocateInto(_) => {
                for (offset, byte) in (0..).zip(block.0.to_le_bytes()) {
                    self.scratch.set_byte(Address(arguments[0]?) + offset, Ok(byte));
                }
                result = 0;
            }
            _ => {}
        }
        self.scratch.set_register(x(0), result.into());
        Ok(())
    }

    /// Makes the system call at the copy's pc, if it is only for output, and returns its result.
    fn system_call(&mut self, is_flush: bool) -> Result<u64, CallFailure> {
        const FUTEX_COMMAND: u64 = 0x7f;
        const FUTEX_WAKE: u64 = 1;
        const ENOTTY: u64 = -25_i64 as u64;
        let number = self.scratch.register(x(8))?;
        let [first, second, third] = [0, 1, 2].map(|n| self.scratch.register(x(n)));
        let is_standard = matches!(first.map(|file| file as u32), Ok(1 | 2));
        let buffers = match number {
            number::WRITE if is_standard || is_flush => vec![(second?, third?)],
            number::WRITEV if is_standard || is_flush => {
                let vector = Address(second?);
                let mut pair = |index: u64| Ok((self.word(vector + 16 * index)?, self.word(vector + 16 * index + 8)?));
                (0..third?.min(1024)).map(&mut pair).collect::<Result<_, Cause>>()?
            }
            // A C library asks what kind of file a stream is before it first buffers it.
            number::FSTAT | number::FSTATAT | number::STATX | number::IOCTL if is_standard => return Ok(ENOTTY),
            // No other thread is there to be woken.
            number::FUTEX if second? & FUTEX_COMMAND == FUTEX_WAKE => return Ok(0),
            _ => return Err(CallFailure::SystemCall(number)),
        };
        let length = buffers.iter().fold(0_u64, |sum, &(_, length)| sum.saturating_add(length));
        if is_standard {
            self.written = self.written.saturating_add(length);
            if self.written > MOST_OUTPUT {
                return Err(CallFailure::TooMuchOutput);
            }
            for address in
                buffers.into_iter().flat_map(|(start, length)| (0..length).map(move |offset| Address(start) + offset))
            {
                self.output.push(self.scratch.byte(address)?);
            }
        }
        Ok(length)
    }

    fn word(&mut self, address: Address) -> Result<u64, Cause> {
        (0..8).rev().try_fold(0, |word, index| Ok(word << 8 | u64::from(self.scratch.byte(address + index)?)))
    }
}

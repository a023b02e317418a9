//! Where the buffers of one call are, and how much of them it has filled.

use std::ops::Range;

use super::memory::{ProcessMemory, read_u32, read_u64};
use super::number;
use super::output::{Count, Output, error_number, is_error, untagged};
use super::outputs::outputs;

/// The most elements that Linux takes in a vector of buffers or of messages.
const LONGEST_VECTOR: u64 = 1024;
/// No buffer of a fixed size is larger.
const LARGEST_STRUCTURE: u64 = 512;
const IOVEC: u64 = 16;
const SOCKET_ADDRESS: u64 = 128;

/// The offsets in a `msghdr`, and in the `mmsghdr` that starts with one.
mod message {
    pub const NAME: u64 = 0;
    pub const NAME_LENGTH: u64 = 8;
    pub const VECTOR: u64 = 16;
    pub const VECTOR_LENGTH: u64 = 24;
    pub const CONTROL: u64 = 32;
    pub const CONTROL_LENGTH: u64 = 40;
    pub const FLAGS: u64 = 48;
    pub const RECEIVED: u64 = 56;
    pub const SIZE: u64 = 64;
}

/// What says how much of a buffer has been filled.
#[derive(Clone, Copy)]
enum Filled {
    /// All of it may have been, even by a call that fails.
    Always,
    /// All of it, by a call that succeeds.
    Whole,
    /// The call's result, in elements of this size.
    Result(u64),
    /// The 32-bit word at this address.
    Word(u64),
}

struct Buffer {
    start: u64,
    capacity: u64,
    filled: Filled,
    /// How many of the bytes that `filled` counts go to earlier buffers.
    skipped: u64,
    /// The least result with which it is written, which is not zero for one of several messages.
    least_result: u64,
}

/// The buffers that a call was given, as they were on entry.
#[derive(Default)]
pub struct Buffers(Vec<Buffer>);

impl Buffers {
    /// Finds the buffers of a call that is being entered. Returns `None` if it may write anywhere.
    pub fn find(number: u64, arguments: [u64; 6], memory: &dyn ProcessMemory, page_size: u64) -> Option<Self> {
        Self::of(&outputs(number, |index| Some(arguments[index]))?, (number, arguments), memory, page_size)
    }

    /// Does the same for these outputs of a call with a number and arguments.
    pub fn of(
        outputs: &[Output],
        (number, arguments): (u64, [u64; 6]),
        memory: &dyn ProcessMemory,
        page_size: u64,
    ) -> Option<Self> {
        let mut buffers = Self::default();
        for &Output { pointer, header, unit, count } in outputs {
            let start = untagged(arguments[pointer]);
            if start == 0 {
                continue;
            }
            let word = |index: usize| u64::from(arguments[index] as u32);
            buffers.add(start, header, Filled::Always);
            let elements = start + header;
            match count {
                Count::Zero => {}
                Count::Argument(index) => buffers.add(elements, word(index) * unit, Filled::Always),
                Count::Bits(index) => buffers.add(elements, word(index).div_ceil(64) * unit, Filled::Always),
                Count::Pages(index) => buffers.add(elements, arguments[index].div_ceil(page_size), Filled::Always),
                Count::Result(limit) => {
                    buffers.add(elements, arguments[limit].saturating_mul(unit), Filled::Result(unit));
                }
                Count::Behind { length, limit } => {
                    buffers.add(elements, limit, Filled::Word(untagged(arguments[length])));
                }
                Count::Vector(index) => buffers.add_vector(memory, start, word(index), Filled::Result(1))?,
                Count::Message => buffers.add_message(memory, start, Filled::Result(1))?,
                Count::Messages(index) => buffers.add_messages(memory, start, word(index))?,
            }
        }
        // The time that is left is stored only for a sleep that is cut short.
        if matches!(number, number::NANOSLEEP | number::CLOCK_NANOSLEEP) {
            for buffer in &mut buffers.0 {
                buffer.least_result = 1;
            }
        }
        Some(buffers)
    }

    fn add(&mut self, pointer: u64, capacity: u64, filled: Filled) {
        self.add_after(0, pointer, capacity, filled);
    }

    fn add_after(&mut self, skipped: u64, pointer: u64, capacity: u64, filled: Filled) {
        if pointer != 0 && capacity != 0 {
            self.0.push(Buffer { start: untagged(pointer), capacity, filled, skipped, least_result: 0 });
        }
    }

    fn add_vector(&mut self, memory: &dyn ProcessMemory, vector: u64, count: u64, filled: Filled) -> Option<()> {
        let mut skipped = 0_u64;
        for element in (0..count.min(LONGEST_VECTOR)).map(|index| untagged(vector) + index * IOVEC) {
            let capacity = read_u64(memory, element + 8)?;
            self.add_after(skipped, read_u64(memory, element)?, capacity, filled);
            skipped = skipped.saturating_add(capacity);
        }
        Some(())
    }

    fn add_message(&mut self, memory: &dyn ProcessMemory, header: u64, filled: Filled) -> Option<()> {
        let field = |offset| read_u64(memory, header + offset);
        self.add_vector(memory, field(message::VECTOR)?, field(message::VECTOR_LENGTH)?, filled)?;
        let name_length = u64::from(read_u32(memory, header + message::NAME_LENGTH)?);
        self.add(field(message::NAME)?, name_length.min(SOCKET_ADDRESS), Filled::Whole);
        self.add(field(message::CONTROL)?, field(message::CONTROL_LENGTH)?, Filled::Whole);
        self.add(header + message::NAME_LENGTH, 4, Filled::Whole);
        self.add(header + message::CONTROL_LENGTH, message::FLAGS + 4 - message::CONTROL_LENGTH, Filled::Whole);
        Some(())
    }

    fn add_messages(&mut self, memory: &dyn ProcessMemory, headers: u64, count: u64) -> Option<()> {
        for index in 0..count.min(LONGEST_VECTOR) {
            let (header, first) = (headers + index * message::SIZE, self.0.len());
            self.add_message(memory, header, Filled::Word(header + message::RECEIVED))?;
            self.add(header + message::RECEIVED, 4, Filled::Whole);
            for buffer in &mut self.0[first..] {
                buffer.least_result = index + 1;
            }
        }
        Some(())
    }

    /// Returns all that the call may write.
    pub fn capacities(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|buffer| buffer.start..buffer.start.saturating_add(buffer.capacity))
    }

    /// Returns what the call may have written, now that it has returned.
    pub fn written(&self, result: u64, memory: &dyn ProcessMemory) -> Vec<Range<u64>> {
        let range = |buffer: &Buffer| {
            let length = match (buffer.filled, error_number(result)) {
                // It may have got some way before the bad address.
                (_, libc::EFAULT) => u64::MAX,
                _ if result < buffer.least_result => 0,
                // The capacity may be what is invalid.
                (Filled::Always, libc::EINVAL) if buffer.capacity > LARGEST_STRUCTURE => 0,
                (Filled::Always, _) => u64::MAX,
                _ if is_error(result) => 0,
                (Filled::Whole, _) => u64::MAX,
                (Filled::Result(unit), _) => result.saturating_mul(unit),
                (Filled::Word(address), _) => read_u32(memory, address).map_or(u64::MAX, u64::from),
            };
            buffer.start..buffer.start.saturating_add(length.saturating_sub(buffer.skipped).min(buffer.capacity))
        };
        self.0.iter().map(range).filter(|range| !range.is_empty()).collect()
    }
}

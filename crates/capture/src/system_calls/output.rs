//! How the table of system calls describes a buffer.

/// A buffer that a call fills. It has a header, and then some elements.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    /// The index of the argument that points to it.
    pub pointer: usize,
    /// The size of the header, in bytes.
    pub header: u64,
    /// The size of one element, in bytes.
    pub unit: u64,
    /// How many elements it has.
    pub count: Count,
}

/// How many elements a call writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    /// The buffer is only a header.
    Zero,
    /// The count is the 32-bit argument with this index.
    Argument(usize),
    /// There is one for every 64 of this 32-bit argument, rounded up.
    Bits(usize),
    /// There is one for each page in this argument's number of bytes.
    Pages(usize),
    /// The count is what the call returns, and at most this argument.
    Result(usize),
    /// The count is what the call leaves in a 32-bit word.
    Behind {
        /// The index of the argument that points to the word.
        length: usize,
        /// The most that there can be.
        limit: u64,
    },
    /// The pointer leads to this argument's number of `iovec`s, whose buffers get as many bytes as the call returns.
    Vector(usize),
    /// The pointer leads to the `msghdr` of a message to receive.
    Message,
    /// The pointer leads to this argument's number of `mmsghdr`s, of messages to receive.
    Messages(usize),
}

impl Output {
    /// Returns a buffer of a fixed size.
    pub const fn fixed(pointer: usize, size: u64) -> Self {
        Self { pointer, header: size, unit: 0, count: Count::Zero }
    }

    /// Returns a buffer with no header.
    pub const fn array(pointer: usize, unit: u64, count: Count) -> Self {
        Self { pointer, header: 0, unit, count }
    }
}

/// Returns whether a call's result is an error number.
pub fn is_error(result: u64) -> bool {
    result > -4096_i64 as u64
}

/// Returns the number of the error that a call's result stands for, or zero.
pub(super) fn error_number(result: u64) -> i32 {
    if is_error(result) { result.wrapping_neg() as i32 } else { 0 }
}

/// Returns the address in a pointer, whose top byte may be a tag.
pub(super) fn untagged(pointer: u64) -> u64 {
    pointer & u64::MAX >> 8
}

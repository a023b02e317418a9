//! The artificial addresses of AArch64. gdb/etmdb.py knows some of them too.

use std::ops::Range;

use etmdb_core::Address;

/// Where frames go when their real place cannot be proven. Linux puts nothing here unasked, and it is below every real
/// stack, as GDB requires of inner frames.
pub const ARTIFICIAL_STACK: Range<Address> = Address(0xa_0000_0000)..Address(0xb_0000_0000);

/// The address given to the signal trampoline when the trace has not shown where it is.
pub const ARTIFICIAL_TRAMPOLINE: Address = Address(ARTIFICIAL_STACK.end.0 - 0x10);
/// A table of the frames that GDB cannot unwind by itself, for the unwinder in gdb/etmdb.py.
pub const HINTS: Address = ARTIFICIAL_STACK.start;
/// What the hints leave for frames.
pub const ROOM: Range<Address> = Address(HINTS.0 + 0x1000_0000)..ARTIFICIAL_STACK.end;
/// The value given to an x29 that is not known, at which nothing can be read. An unwinder in Python cannot call a
/// register unavailable.
pub const UNKNOWN_FRAME_POINTER: Address = Address(ARTIFICIAL_STACK.end.0 - 0x1000);
/// The address given as the argument of `longjmp`.
pub const ARTIFICIAL_JUMP_BUFFER: Address = Address(ARTIFICIAL_STACK.end.0 - 0x800);
/// The CFA of the outermost frame, if that is artificial.
pub const OUTERMOST_CFA: Address = Address(ARTIFICIAL_STACK.end.0 - 0x1_0000);
/// The room given to a frame whose size is not known. It holds a signal frame.
pub const UNKNOWN_SIZE: u64 = 0x1_0000;

//! The artificial addresses of 32-bit Arm. gdb/etmdb.py knows some of them too.

use std::ops::Range;

use etmdb_core::Address;
use etmdb_decode::Place;
use etmdb_decode::isa::Isa;

/// Where frames go when their real place cannot be proven. It is below Linux's stacks, as GDB requires of inner frames.
pub const ARTIFICIAL_STACK: Range<Address> = Address(0x0a00_0000)..Address(0x0b00_0000);

/// The address given to the signal trampoline when the trace has not shown where it is.
pub const ARTIFICIAL_TRAMPOLINE: Place = Place { address: Address(ARTIFICIAL_STACK.end.0 - 0x10), isa: Isa::A32 };
/// The value given to a register that is unknown but that cannot be unavailable. Nothing can be read at this address.
pub const PLACEHOLDER: Address = Address(ARTIFICIAL_STACK.end.0 - 0x1000);
/// The address given as the argument of `longjmp`.
pub const ARTIFICIAL_JUMP_BUFFER: Address = Address(ARTIFICIAL_STACK.end.0 - 0x800);
/// A table of the frames that GDB cannot unwind by itself, for the unwinder in gdb/etmdb.py.
pub const HINTS: Range<Address> = ARTIFICIAL_STACK.start..Address(ARTIFICIAL_STACK.start.0 + 0x10_0000);
/// What the hints leave for frames.
pub const ROOM: Range<Address> = HINTS.end..ARTIFICIAL_STACK.end;
/// The CFA of the outermost frame, if that is artificial.
pub const OUTERMOST_CFA: Address = Address(ARTIFICIAL_STACK.end.0 - 0x1_0000);
/// The room given to a frame whose size is not known. It holds a signal frame.
pub const UNKNOWN_SIZE: u64 = 0x1000;

//! The argument by which GDB follows a `next` through `longjmp`.
//!
//! GDB stops at the entry of `longjmp` and reads from the jump buffer where control will land. The history shows that
//! too.

use etmdb_core::{Address, Register};
use etmdb_decode::Exit;
use etmdb_decode::isa::Isa;
use etmdb_history::{Cursor, History, Position};
use etmdb_image::AddressSpace;

use super::stack::{SlotKind, StandIn, SyntheticStack};
use super::{aarch64, arm};

const FIRST_ARGUMENT: Register = Register(0);

/// Gives `longjmp` an artificial jump buffer, if the thread is at its entry.
///
/// Going backwards GDB must not learn the landing place: it would wait for an earlier visit to that address.
pub fn add_jump_buffer(
    stack: &mut SyntheticStack,
    cursor: &mut Cursor,
    history: &History,
    position: Position,
    is_forward: bool,
) {
    if cursor.instruction(history, position).is_some_and(|here| is_longjmp(&here.space, here.address)) {
        // The offsets are where GDB looks for the pc in a `jmp_buf`. On Arm, GDB 13 and 16 differ.
        let (buffer, pc_offsets): (_, &[u64]) = match cursor.isa(history, position) {
            Some(Isa::A32 | Isa::T32) => (arm::addresses::ARTIFICIAL_JUMP_BUFFER, &[9 * 4, 4]),
            _ => (aarch64::addresses::ARTIFICIAL_JUMP_BUFFER, &[11 * 8]),
        };
        // GDB gives up the whole step if the argument is unavailable, but not if the buffer is unreadable.
        stack.registers.set(FIRST_ARGUMENT, buffer.0);
        stack.stand_ins.insert(FIRST_ARGUMENT, StandIn::JumpBuffer);
        if is_forward && let Some(landing) = landing(cursor, history, position) {
            for &offset in pc_offsets {
                stack.add_slot(buffer + offset, SlotKind::Fixed, landing.0);
            }
        }
    }
}

/// Returns whether `pc` is the entry of `longjmp` or one of its variants.
fn is_longjmp(space: &AddressSpace, pc: Address) -> bool {
    space.function(pc).is_some_and(|function| {
        function.range.start == pc
            && matches!(function.name().trim_start_matches('_'), "longjmp" | "siglongjmp" | "libc_siglongjmp")
    })
}

/// Returns the target of the next jump that leaves frames, unless a gap comes first.
fn landing(cursor: &mut Cursor, history: &History, from: Position) -> Option<Address> {
    const REACH: u64 = 10_000;
    let end = history.gaps_between(from, from + REACH).next().map_or(from + REACH, |(after, _)| after);
    let mut last_exit = Exit::Fall;
    let search = cursor.runs_in(history, from..end, |visit| {
        if last_exit == Exit::Unwind {
            return Err(visit.run.start);
        }
        last_exit = visit.run.exit;
        Ok(())
    });
    search.err()
}

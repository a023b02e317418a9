//! The arguments by which GDB follows a `next` through `longjmp` or a C++ exception.
//!
//! GDB stops at two hooks and reads from their arguments where control will land. The history shows that too.

use gdbstub_target::aarch64::x;

use super::Frames;
use super::frames::ARTIFICIAL_JUMP_BUFFER;
use crate::decode::Exit;
use crate::history::{Cursor, History, Position};
use crate::image::{Address, AddressSpace};

/// Where GDB looks for the pc in a `jmp_buf`.
const JUMP_BUFFER_PC: u64 = 11 * 8;
/// libgcc's `_Unwind_DebugHook` is a probe's NOP and a RET. In a shared libgcc it has no symbol.
const EXCEPTION_HOOK: [Option<u32>; 2] = [Some(0xd503_201f), Some(0xd65f_03c0)];

impl Frames {
    /// Going backwards GDB must not learn the landing place: it would wait for an earlier visit to that address.
    pub fn add_hook_arguments(&mut self, cursor: &mut Cursor, history: &History, position: Position, is_forward: bool) {
        let Some(instruction) = cursor.instruction(history, position) else { return };
        let (pc, space) = (instruction.address, &instruction.space);
        if is_longjmp(space, pc) {
            // GDB gives up the whole step if x0 is unavailable, but not if the buffer is unreadable.
            self.registers.set(x(0), ARTIFICIAL_JUMP_BUFFER.0);
            if let Some(landing) =
                landing(cursor, history, position, 10_000, |exit, _| exit == Exit::Unwind).filter(|_| is_forward)
            {
                self.add_slot(ARTIFICIAL_JUMP_BUFFER + JUMP_BUFFER_PC, landing.0);
            }
        } else if is_forward && [space.word(pc), space.word(pc + 4)] == EXCEPTION_HOOK && !space.is_landing_pad(pc) {
            // The hook returns to the unwinder, which only restores registers before it leaves.
            let is_pad = |exit, target| exit != Exit::Call && space.is_landing_pad(target);
            if let Some(pad) = landing(cursor, history, position + 2, 64, is_pad) {
                self.registers.set(x(1), pad.0);
            }
        }
    }
}

fn is_longjmp(space: &AddressSpace, pc: Address) -> bool {
    space.function(pc).is_some_and(|function| {
        function.range.start == pc
            && matches!(function.name().trim_start_matches('_'), "longjmp" | "siglongjmp" | "libc_siglongjmp")
    })
}

/// The target of the first taken branch that `lands` accepts, within `reach` instructions and before any gap.
fn landing(
    cursor: &mut Cursor,
    history: &History,
    from: Position,
    reach: u64,
    lands: impl Fn(Exit, Address) -> bool,
) -> Option<Address> {
    let end = history.gaps_between(from, from + reach).next().map_or(from + reach, |(after, _)| after);
    let mut exit = Exit::Fall;
    let search = cursor.runs_in(history, from..end, |visit| match std::mem::replace(&mut exit, visit.run.exit) {
        before if before != Exit::Fall && lands(before, visit.run.start) => Err(visit.run.start),
        _ => Ok(()),
    });
    search.err()
}

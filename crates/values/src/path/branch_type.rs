//! Where the BTYPE field of `cpsr` is zero. No register holds it, since it lasts for only one instruction.

use etmdb_capture::system_calls::is_svc;
use etmdb_history::{Cursor, FrameKind, History, Position};

/// Whether a position is in a program's code, and BTYPE is certainly zero there.
///
/// BR and BLR set it on some cores. The kernel sets it at the start of a signal handler, and restores it afterwards.
pub fn has_no_branch_type(cursor: &mut Cursor, history: &History, position: Position) -> bool {
    if position <= history.first() || history.gaps_between(position - 1, position).next().is_some() {
        return false;
    }
    let Some(previous) = cursor.instruction(history, position - 1) else { return false };
    let Some(opcode) = previous.space.word(previous.address) else { return false };
    let Some(pc) = cursor.pc(history, position) else { return false };
    let is_br_or_blr = opcode & 0xfec0_0000 == 0xd600_0000;
    let is_in_kernel = (previous.address.0 | pc.0) >> 55 != 0;
    if is_br_or_blr || is_in_kernel {
        return false;
    } else if pc == previous.address + 4 {
        return true;
    }
    let is_in_handler = matches!(cursor.innermost(history, position), Some(FrameKind::Handler(_)));
    !is_in_handler && !is_svc(&previous.space, previous.address)
}

//! Ends a `reverse-next` over a Thumb function that is written in assembly.
//!
//! The assembler's DWARF has the Thumb bit in the function's address. So at the first instruction, GDB does not know the
//! frame that it waits for. It steps back out of it, and would run to the start of history.

use etmdb_core::ThreadId;
use etmdb_decode::isa::Isa;

use super::finish::FinishDetector;
use crate::gdb::unwinder::GdbView;

/// Looks at a reverse continue in the middle of a command, and returns whether it is such a run.
pub fn has_missed_entry(view: &mut GdbView<'_>, finish: &FinishDetector, thread: ThreadId) -> Option<bool> {
    let (here, history) = (view.past(thread).filter(|_| !view.went_forward())?, view.histories().get(thread)?);
    let entry = view.cursor().instruction(history, here + 1)?;
    let function = entry.space.function_extent(entry.address).filter(|function| function.start == entry.address)?;
    let is_awaited = view.breakpoints().hit_at(entry.address).is_some() && !finish.began_with(entry.address);
    if !is_awaited || view.cursor().isa(history, here + 1) != Some(Isa::T32) {
        return None;
    }
    // In a recursion, GDB is right to wait for an outer frame.
    let callers = view.return_addresses((thread, here), usize::MAX)?.into_iter().map(|address| address - 1);
    Some(!callers.chain(view.cursor().pc(history, here)).any(|address| function.contains(&address)))
}

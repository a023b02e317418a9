//! Ends a `reverse-finish` or a `reverse-step` that comes back into a caller with no name.
//!
//! GDB wants to leave such a function. Even going backwards, it does so with a breakpoint on the return address, which
//! lies in the future. So it would run to the start of history.

use etmdb_core::ThreadId;
use etmdb_decode::Exit;
use etmdb_history::Position;

use super::finish::FinishDetector;
use crate::gdb::unwinder::{GdbView, arm};

/// The most instructions that a linker's stub has.
const STUB_LENGTH: u64 = 8;

/// Looks at a reverse continue in the middle of a command. If it is such a run, puts the thread at the call, and
/// returns that position. The thread is then to stop.
pub fn stop_in_nameless_caller(view: &mut GdbView<'_>, finish: &FinishDetector, thread: ThreadId) -> Option<Position> {
    if view.went_forward() {
        return None;
    }
    let (here, history) = (view.past(thread)?, view.histories().get(thread)?);
    let run = view.cursor().runs_in(history, here..here + 1, |visit| Err(visit.run)).err()?;
    if !matches!(run.exit, Exit::Call | Exit::Jump) || history.space_at(here)?.function(run.start).is_some() {
        return None;
    }
    // In 32-bit code, GDB may have found no better return address than the placeholder in lr.
    let placeholder = view.architecture().is_aarch32().then_some(arm::PLACEHOLDER);
    let mut exits = view.frames(thread)?.return_addresses.first().copied().into_iter().chain(placeholder);
    if !exits.any(|exit| view.breakpoints().hit_at(exit).is_some() && !finish.began_with(exit)) {
        return None;
    }
    if run.exit == Exit::Jump
        && let Some(call) = view.cursor().call_of(history, here)
        && here - call <= STUB_LENGTH
    {
        view.move_to(thread, call);
    }
    Some(view.position(thread))
}

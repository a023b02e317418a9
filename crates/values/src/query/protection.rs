//! Finds the constants that a process has made writable, where there is nothing but the trace to say so.

use std::ops::Range;

use etmdb_capture::system_calls::flags::PROT_WRITE;
use etmdb_capture::system_calls::number;
use etmdb_core::{Address, ThreadId};
use etmdb_history::{Cursor, Direction, FrameKind, Histories, History, Position};
use rangemap::RangeSet;

use crate::algebra::KnownBits;
use crate::path::SyscallSites;
use crate::semantics::{Reg, RegisterFile};
use crate::state::read_only_data;

/// How many calls of `mprotect` are examined. The rest are taken to have unknown arguments.
const MOST_CALLS: usize = 2000;

/// Returns what the calls of `mprotect` in the histories may have made writable of the files that were loaded then.
///
/// `registers_at` gives what is known of a thread's registers at a call.
pub fn unprotected(
    histories: &Histories,
    sites: &SyscallSites,
    mut registers_at: impl FnMut(ThreadId, Position) -> Option<RegisterFile<KnownBits>>,
) -> RangeSet<u64> {
    let (mut found, mut cursor, mut count) = (RangeSet::new(), Cursor::default(), 0);
    let sites = sites.only(number::MPROTECT);
    for (thread, history) in histories.iter().filter(|(_, history)| !history.is_aarch32()) {
        let mut at = history.first();
        while let Some(call) = cursor.find(history, at..history.end(), Direction::Forward, &sites) {
            at = call + 1;
            count += 1;
            let Some(space) = history.space_at(call) else { continue };
            let registers = if count <= MOST_CALLS { registers_at(thread, call) } else { None };
            let [start, length, protection] =
                [0, 1, 2].map(|n| registers.and_then(|all| all[Reg::x(n).index()].exact()));
            if protection.is_some_and(|protection| protection & PROT_WRITE == 0) {
                continue;
            }
            let ranges: Vec<Range<u64>> = if let Some(start) = start {
                let end = start.saturating_add(length.unwrap_or(u64::MAX)).saturating_add(0xfff) & !0xfff;
                space.mappings().iter().map(|own| own.range.start.0.max(start)..own.range.end.0.min(end)).collect()
            } else if is_for_c_library(&mut cursor, history, call) {
                Vec::new()
            } else {
                // Code that has been patched is left to the trace to contradict.
                space.modules().iter().flat_map(read_only_data).collect()
            };
            found.extend(ranges.into_iter().filter(|range| !range.is_empty()));
            if count > MOST_CALLS && !found.is_empty() {
                return found;
            }
        }
    }
    found
}

/// Whether a call is made by the C library for itself, which is for a new stack or heap.
fn is_for_c_library(cursor: &mut Cursor, history: &History, call: Position) -> bool {
    const IN_STATIC_PROGRAMS: [&str; 5] = ["pthread_create", "allocate_stack", "new_heap", "grow_heap", "sysmalloc"];
    let (Some(svc), Some(FrameKind::Call(to))) = (cursor.instruction(history, call), cursor.innermost(history, call))
    else {
        return false;
    };
    let (space, caller): (_, Address) = (&svc.space, to - 1);
    let is_in_library =
        space.module(caller) == space.module(svc.address) && space.module(caller) != space.modules().first();
    is_in_library
        || space.function(caller).is_some_and(|own| IN_STATIC_PROGRAMS.iter().any(|name| own.name().contains(name)))
}

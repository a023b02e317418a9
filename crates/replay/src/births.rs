//! Finds the threads that had not been made yet at the place where the others stand.
//!
//! Such a thread stays listed, because a client would otherwise delete its breakpoints and give it a new number.

use std::collections::BTreeMap;

use etmdb_capture::system_calls::number;
use etmdb_capture::system_calls::syscall_number_at;
use etmdb_core::{Address, ThreadId};
use etmdb_decode::isa::Isa;
use etmdb_history::{Cursor, Direction, Histories, History, Position};

/// The parent of each thread that was made in the history, and the position of the parent's `clone`.
pub(crate) type Births = BTreeMap<ThreadId, (ThreadId, Position)>;

/// Returns which thread made each of the others, and where.
///
/// The kernel numbers threads in order, so each takes the first `clone` that is left. One that failed, or that made a
/// process, only makes a thread seem to be born earlier.
pub(crate) fn births(cursor: &mut Cursor, histories: &Histories) -> Births {
    let (mut births, mut calls) = (Births::new(), BTreeMap::new());
    for (child, history) in histories.iter().filter(|(_, history)| history.is_timed()) {
        let Some(address) = clone_before_start(cursor, history) else { continue };
        let left = calls.entry(address).or_insert_with(|| executions(cursor, histories, address));
        if let Some((_, parent, call)) = left.pop_if(|&mut (time, ..)| time <= history.time_at(history.first())) {
            births.insert(child, (parent, call));
        }
    }
    births
}

/// Returns the address of the system call of `clone`, if a history starts just after that.
fn clone_before_start(cursor: &mut Cursor, history: &History) -> Option<Address> {
    if !history.lost_before().is_empty() {
        return None;
    }
    let first = cursor.instruction(history, history.first())?;
    let svc = first.address - first.isa.alignment();
    let is_clone = match first.isa {
        Isa::A64 => matches!(syscall_number_at(&first.space, svc), Some(number::CLONE | number::CLONE3)),
        _ => first.space.function(svc).is_some_and(|function| function.name().contains("clone")),
    };
    is_clone.then_some(svc)
}

/// Returns the time, the thread and the position of each execution of an instruction, the latest first.
fn executions(cursor: &mut Cursor, histories: &Histories, address: Address) -> Vec<(u64, ThreadId, Position)> {
    let mut found = Vec::new();
    for (thread, history) in histories.iter().filter(|(_, history)| history.is_timed()) {
        let mut from = history.first() + 1;
        while let Some(position) = cursor.find(history, from..history.end(), Direction::Forward, &[address]) {
            found.push((history.time_at(position), thread, position));
            from = position + 1;
        }
    }
    found.sort_unstable_by(|a, b| b.cmp(a));
    found
}

//! Finds the throw of the C++ exception that a thread is handling. Others may have been thrown and caught since.

use etmdb_core::aarch64::x;
use etmdb_core::{Address, ThreadId};
use etmdb_history::{Direction, Position};
use etmdb_values::Location;

use super::entries::{addresses, last_entry};
use super::past::Past;

/// The size of an `_Unwind_Exception`, which the thrown object follows.
const HEADER: u64 = 32;
/// How far before its header libstdc++ keeps the object of an exception that `std::rethrow_exception` has thrown.
const PRIMARY: u64 = 80;
/// How many throws of each thread are looked at.
const MOST_THROWS: usize = 256;

/// Returns the place at which the exception that a thread has last caught was first thrown, if that is proven.
pub fn throw_of_last_caught(past: &mut Past<'_>, thread: ThreadId) -> Option<(ThreadId, Position)> {
    let catch = last_entry(past, thread, |name| name == "__cxa_begin_catch")?;
    let header = Address(past.registers(thread, catch.1).get_u64(x(0))?);
    // The last byte of the exception's class marks one that only refers to another.
    let is_dependent = past.number(catch, Location::At(header), 1)? == 1;
    let object =
        if is_dependent { past.number(catch, Location::At(header - PRIMARY), 8)? } else { (header + HEADER).0 };

    // `std::make_exception_ptr` makes one with no throw.
    let starts = addresses(past, |name| ["__cxa_throw", "__cxa_init_primary_exception"].contains(&name));
    let mut throws = Vec::new();
    for (own, history) in past.histories.iter() {
        let mut end = history.end();
        for _ in 0..MOST_THROWS {
            let Some(entry) = past.cursor().find(history, history.first()..end, Direction::Backward, &starts) else {
                break;
            };
            if past.registers(own, entry).get_u64(x(0))? == object {
                throws.push((own, entry));
                break;
            }
            end = entry;
        }
    }
    // Earlier exceptions may have had the same address.
    let order = past.view().order();
    let is_last =
        |&throw: &_| throws.iter().all(|&other| other == throw || order.is_before(other, throw) == Some(true));
    throws.iter().copied().find(is_last)
}

//! Finds where the threads entered the functions of a language's runtime.

use std::collections::HashSet;

use etmdb_core::{Address, ThreadId};
use etmdb_history::{Direction, History, Position};

use super::past::Past;

/// Returns the addresses, in order, of the functions whose mangled names are wanted.
pub fn addresses(past: &Past<'_>, is_wanted: impl Fn(&str) -> bool) -> Vec<Address> {
    let (mut seen, mut addresses) = (HashSet::new(), Vec::new());
    let modules = past.histories.iter().flat_map(|(_, history)| history.spaces()).flat_map(|space| space.modules());
    for module in modules.filter(|module| seen.insert(module.key())) {
        let found = module.image.find_functions(|name| is_wanted(name).then_some(()));
        addresses.extend(found.into_iter().map(|(address, ())| module.loaded(address & !1)));
    }
    addresses.sort_unstable();
    addresses
}

/// Returns each thread's last entry to a function whose mangled name is wanted, latest first.
pub fn last_entries(past: &mut Past<'_>, is_wanted: impl Fn(&str) -> bool) -> Vec<(ThreadId, Position)> {
    let (histories, addresses) = (past.histories, addresses(past, is_wanted));
    let mut last = |(thread, history): (ThreadId, &History)| {
        Some((thread, past.cursor().find(history, history.first()..history.end(), Direction::Backward, &addresses)?))
    };
    let mut entries = Vec::from_iter(histories.iter().filter_map(&mut last));
    let order = past.view().order();
    entries.sort_by_key(|&entry| !*order.time(entry).start());
    entries
}

pub fn last_entry(
    past: &mut Past<'_>,
    thread: ThreadId,
    is_wanted: impl Fn(&str) -> bool,
) -> Option<(ThreadId, Position)> {
    last_entries(past, is_wanted).into_iter().find(|(own, _)| *own == thread)
}

//! What a client's addresses stand for in the past.

use etmdb_core::{Address, ThreadId};
use etmdb_history::Position;
use etmdb_values::Location;

use crate::view::View;

/// The meaning of a client's addresses.
///
/// Where the stack pointer is not known, the stack can still be read at offsets from it. A front end that gives such
/// memory addresses of its own making turns them back into offsets here.
pub trait AddressMap {
    /// Returns what an address stands for at a place, and for how many bytes that holds. `None` is no memory at all.
    fn location(
        &mut self,
        view: &mut View<'_>,
        place: (ThreadId, Position),
        address: Address,
    ) -> Option<(Location, u64)>;

    /// Returns the memory at one of the client's addresses, as [`View::read`] does.
    fn memory(
        &mut self,
        view: &mut View<'_>,
        place: (ThreadId, Position),
        address: Address,
        length: usize,
    ) -> Vec<Option<u8>> {
        let location = self.location(view, place, address);
        view.read(place, address, location, length)
    }

    /// Returns some memory as a thread sees it, if all of it is known. No more than 64 KiB are read.
    fn known_bytes(&mut self, view: &mut View<'_>, thread: ThreadId, address: Address, length: u64) -> Option<Vec<u8>> {
        let mut buffer = vec![0; length.min(1 << 16) as usize];
        match view.place_of_memory(thread) {
            Some(place) => self.memory(view, place, address, buffer.len()).into_iter().collect(),
            None => (view.cx.end.read_memory(address, &mut buffer) == buffer.len()).then_some(buffer),
        }
    }
}

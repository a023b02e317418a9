//! What the replayer needs to know of the process besides its trace.

use std::sync::Arc;

use etmdb_core::{Address, Architecture, Registers, ThreadId};
use etmdb_history::{Histories, History};
use etmdb_image::AddressSpace;
use etmdb_values::Evidence;

/// The process as it is at the end of history: stopped, in a core, or not known at all.
pub trait EndState {
    /// Returns the architecture of the process.
    fn architecture(&self) -> Architecture;

    /// Whether the thread exists at the end. One that does not is shown by its history even there.
    fn has_thread(&self, thread: ThreadId) -> bool;

    /// Returns the thread to select when a move that began in `selected` has brought every thread to the end.
    fn thread_to_select(&self, selected: ThreadId) -> ThreadId;

    /// Returns the thread's real registers, if anything has them.
    fn registers(&mut self, thread: ThreadId) -> Option<Registers>;

    /// Returns the pointer authentication masks for data and for code.
    fn signature_masks(&mut self, thread: ThreadId) -> [Option<u128>; 2];

    /// Fills the start of `buffer`, and returns how many bytes that was.
    fn read_memory(&mut self, address: Address, buffer: &mut [u8]) -> usize;

    /// Returns the code that the thread has at the end. `history` is the thread's, unless a run is being decoded.
    fn code(&mut self, thread: ThreadId, history: Option<&History>) -> Arc<AddressSpace>;

    /// Returns all that past values are worked out from, besides the histories.
    fn evidence(&mut self, histories: &Histories) -> Evidence;

    /// Returns a number that changes whenever the process is about to run or to be changed, and so the evidence too.
    fn revision(&self) -> u64;
}

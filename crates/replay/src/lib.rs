//! Moves the threads of one process through their traced history, and says what they see there.
//!
//! The entry point is [`Replayer`], which owns the histories and the place of each thread. It knows the process only
//! through [`EndState`], which a live process or a core implements.
//!
//! - [`Replayer::view`] returns a [`View`], which answers for frames, registers and memory in the past.
//! - A [`Move`] steps or runs to a breakpoint, a watchpoint, a signal or a system call, a little at a time. It reports [`MoveEvent`]s, and
//!   [`Notice`]s for the front end to put into words. It passes over a hit whose condition is proven false.
//! - A [`Jump`] goes straight to an instruction or a [`Bookmark`].
//! - Some questions move no thread. A [`WriteSearch`] finds who wrote to memory, a [`TrailSearch`] where a value came
//!   from, and a [`PointerCheck`] which block of the heap a pointer belongs to. A [`PastCall`] runs a function.
//! - A front end that shows addresses of its own making says what they stand for with an [`AddressMap`].
//!
//! These always hold:
//!
//! - Every frame, register and byte is true, or plainly unknown. Nothing is made up to suit a client.
//! - A thread is in the past exactly when [`Places`] has a position for it.
//! - A long run is decoded on another thread. A `View` exists only once that is done, so nothing sees part of a run.
//!   The methods of `Replayer` that wait for it say so.
//! - No caller has to clear a cache. Recovered values and the births of threads are keyed by all that they depend on.
//!   Anchors and function indexes stay true as a history grows, so they have no key: the `Replayer` drops them when
//!   it deletes or replaces that history.

#![deny(missing_docs)]

mod address_map;
mod allocators;
mod anchoring;
mod births;
mod bookmarks;
mod breakpoints;
mod cache;
mod context;
mod decoder;
mod end_state;
mod error;
mod event_stop;
mod events;
mod heap_blocks;
mod heap_log;
mod hits;
mod jump;
mod movement;
mod notice;
mod past_call;
mod places;
mod pointer_check;
mod register_walk;
mod replayer;
mod search;
mod times;
mod trail;
mod view;
mod watch;
mod writes;

pub use address_map::AddressMap;
pub use bookmarks::{Bookmark, Bookmarks};
pub use breakpoints::{Breakpoints, site};
pub use end_state::EndState;
pub use error::{Error, Result};
pub use heap_blocks::Block;
pub use heap_log::{HeapCall, HeapEffect};
pub use jump::{Destination, Jump};
pub use movement::{Extent, Move, MoveEvent};
pub use notice::Notice;
pub use past_call::{CALL_HEAP, CallFailure, MOST_CALL_INSTRUCTIONS, PastCall};
pub use places::Places;
pub use pointer_check::{PointerCheck, PointerFacts, Verdict, allocator_call_at};
pub use replayer::{Origin, Replayer};
pub use trail::{Holder, Hop, INFERENCE_LIMIT, Trail, TrailEnd, TrailSearch, probe};
pub use view::View;
pub use watch::{Access, Watchpoint};
pub use writes::{Doubts, Write, WriteProgress, WriteSearch};

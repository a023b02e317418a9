//! One index per thread: instruction numbers, calls and gaps, with the trace itself as the store.
//!
//! The `summariser` reduces each segment to a `summary` that depends on no other. `index` joins those in
//! order, and `calls` keeps the call stack as it does. A [`Cursor`] decodes a `window` again when it needs instructions.
//! Where several CPUs traced at once, their trace is first cut into `stints`, and each thread's are put in `order`.

mod budget;
mod calls;
mod code_set;
mod contradictions;
mod cursor;
mod functions;
mod index;
mod order;
mod position;
mod stints;
mod summariser;
mod summary;
#[cfg(test)]
mod tests;
mod threads;
mod touched;
mod turns;
mod window;

pub use budget::limit;
pub use calls::{Frame, FrameId, FrameKind, Stack};
pub use cursor::{Cursor, Direction};
pub use functions::{Functions, Stay};
pub use index::History;
pub use position::Position;
pub use threads::{Attribution, Histories};

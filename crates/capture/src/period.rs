//! The place of a chunk in time, among chunks that may overlap.

use std::ops::Range;

/// The time when a chunk was traced, as far as the records around it say.
#[derive(Clone, Debug)]
pub struct Period {
    /// The sink or ring that it came from. A source's chunks in one stream are in their true order.
    pub stream: u32,
    /// Its place in the order of events. A chunk came before another if its span ends by the start of the other's.
    pub span: Range<usize>,
    /// Whether spans can be compared between streams too.
    pub shared_clock: bool,
}

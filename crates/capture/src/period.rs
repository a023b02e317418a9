//! The place of a chunk in time, among chunks that may overlap.

use std::ops::Range;

/// When a chunk was traced, as far as the records around it say.
#[derive(Clone, Debug)]
pub struct Period {
    /// The sink or ring that it came from. A source's chunks in one stream are in their true order.
    pub stream: u32,
    /// Of two chunks, one came first if its span ends by the start of the other's.
    pub span: Range<usize>,
    /// Whether that holds between streams too.
    pub shared_clock: bool,
}

//! Finds the code that a source was running.

use std::any::Any;
use std::sync::Arc;

use etmdb_image::AddressSpace;

use super::{Context, TraceId};

/// Says which code a source was running.
pub trait CodeMap: Any + Send + Sync {
    /// Returns the code that `source` runs in `context`. The decoder asks at each change of context.
    fn space(&self, source: TraceId, context: &Context) -> Arc<AddressSpace>;
}

/// One address space, whatever the source and the context.
impl CodeMap for Arc<AddressSpace> {
    fn space(&self, _: TraceId, _: &Context) -> Arc<AddressSpace> {
        self.clone()
    }
}

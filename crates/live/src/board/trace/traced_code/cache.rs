//! Fits a process's code to what is traced: adds the kernel's, and marks what a filter lets through.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use etmdb_image::AddressSpace;

use super::kernel::KernelCode;
use crate::board::trace::plan::Filter;

/// Completes each version of a process's code, once.
pub struct TracedCode {
    kernel: Option<KernelCode>,
    /// The completed code, by the version of the process's own, so that code which stays the same keeps its decoded
    /// blocks. An entry is dropped once the own code beside it has gone.
    spaces: HashMap<u64, (Weak<AddressSpace>, Arc<AddressSpace>)>,
}

impl TracedCode {
    pub fn new(kernel: Option<KernelCode>) -> Self {
        Self { kernel, spaces: HashMap::new() }
    }

    /// Looks at the kernel's code again, and drops what is out of date.
    pub fn end_run(&mut self) {
        let kernel_changed = match &mut self.kernel {
            Some(kernel) => kernel.end_run(),
            None => false,
        };
        if kernel_changed {
            self.spaces.clear();
        }
        self.spaces.retain(|_, (own, _)| own.strong_count() > 0);
    }

    /// Returns the code to decode the last run with.
    pub fn complete(&mut self, own: Arc<AddressSpace>, filter: &Filter) -> Arc<AddressSpace> {
        if self.kernel.is_none() && filter.range_count() == 0 {
            return own;
        }
        let kernel = self.kernel.iter().flat_map(|kernel| &kernel.mappings);
        let build = || AddressSpace::filtered(own.mappings().iter().chain(kernel).cloned(), filter.ranges_in(&own));
        self.spaces.entry(own.version()).or_insert_with(|| (Arc::downgrade(&own), build())).1.clone()
    }
}

#[cfg(test)]
mod tests {
    use etmdb_core::ThreadId;

    use super::*;

    #[test]
    fn a_version_of_the_code_is_kept_for_as_long_as_the_process_has_it() {
        let filter = Filter::resolve(&["/usr/aarch64-linux-gnu/lib/libc.so.6".into()], ThreadId(std::process::id()));
        let (mut traced_code, own) = (TracedCode::new(None), AddressSpace::new([]));
        let completed = Arc::downgrade(&traced_code.complete(own.clone(), &filter.unwrap()));
        traced_code.end_run();
        assert!(completed.upgrade().is_some_and(|space| space.filter().is_some()));
        drop(own);
        traced_code.end_run();
        assert!(completed.upgrade().is_none());
    }
}

//! Fits a process's code to what is traced: adds the kernel's, and marks what a filter lets through.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use etmdb_image::AddressSpace;

use super::filter::Filter;
use super::kernel::Kernel;

pub struct Coverage {
    kernel: Option<Kernel>,
    /// By the version of the process's own code, so that code which stays the same keeps its decoded blocks. Each is
    /// beside that own code, and is dropped once that has gone.
    spaces: HashMap<u64, (Weak<AddressSpace>, Arc<AddressSpace>)>,
}

impl Coverage {
    pub fn new(kernel: Option<Kernel>) -> Self {
        Self { kernel, spaces: HashMap::new() }
    }

    pub fn end_run(&mut self) {
        if self.kernel.as_mut().is_some_and(Kernel::end_run) {
            self.spaces.clear();
        }
        self.spaces.retain(|_, (own, _)| own.strong_count() > 0);
    }

    /// The code to decode the last run with.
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
        let (mut coverage, own) = (Coverage::new(None), AddressSpace::new([]));
        let completed = Arc::downgrade(&coverage.complete(own.clone(), &filter.unwrap()));
        coverage.end_run();
        assert!(completed.upgrade().is_some_and(|space| space.filter().is_some()));
        drop(own);
        coverage.end_run();
        assert!(completed.upgrade().is_none());
    }
}

//! The code of another process, which is known only by its files.

use std::sync::Arc;

use etmdb_image::{AddressSpace, Content, Mapping, Module};

use super::{Code, disagreements, is_copied, unreadable};
use crate::maps::{Backing, Region};

impl Code {
    /// `regions` are all that process `pid` had executable at any time in a run.
    pub fn of_another(&mut self, pid: u32, regions: &[Region]) -> Arc<AddressSpace> {
        let own = std::mem::replace(&mut self.pid, pid);
        let (mut modules, mut unknown) = (Vec::new(), Vec::new());
        for region in regions {
            // The kernel has one vDSO for 32-bit programs, and another for the rest.
            let is_32_bit = region.range.start.0 >> 32 == 0;
            let fits = |module: &Module| {
                region.backing != Backing::Vdso
                    || is_32_bit == (module.image.headers.architecture == object::Architecture::Arm)
            };
            match self.module(region, &modules).filter(fits) {
                _ if is_copied(region) => unknown.push((region.range.clone(), Content::Changed)),
                Some(module) if modules.contains(&module) => {}
                Some(module) => modules.push(module),
                None => unknown.push((region.range.clone(), unreadable(region))),
            }
        }
        self.pid = own;
        let mapping = |(range, content)| Mapping { range, content, module: None };
        let layers: Vec<_> =
            modules.iter().flat_map(Module::mappings).chain(unknown.into_iter().map(mapping)).collect();
        let changed = disagreements(&layers).into_iter().map(|range| mapping((range, Content::Changed)));
        AddressSpace::new(layers.iter().cloned().chain(changed))
    }
}

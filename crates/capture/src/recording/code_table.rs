//! Collects the address spaces of a journal into the lists of a manifest.

use std::collections::HashMap;
use std::path::{Component, Path};
use std::sync::Arc;

use bytes::Bytes;
use etmdb_image::{AddressSpace, Content, Image, Mapping, Module};

use super::manifest::{self, Hex};

/// The indices of the manifest's first files. The images follow.
pub const PERF_DATA: usize = 0;
pub const LOOSE_CODE: usize = 1;
pub const FIRST_IMAGE: usize = 2;

/// The directory of the archive that holds the ELF files.
pub const SYSROOT: &str = "sysroot";

/// Every version of the code, with all that they share stored once.
#[derive(Default)]
pub struct CodeTable {
    pub images: Vec<Arc<Image>>,
    pub modules: Vec<Module>,
    /// The index of each module's image.
    pub module_files: Vec<usize>,
    /// Code that is in no image: generated, or patched.
    pub loose: Vec<u8>,
    loose_offsets: HashMap<Bytes, usize>,
    pub mappings: Vec<manifest::Mapping>,
    mapping_indices: HashMap<manifest::Mapping, usize>,
    pub spaces: Vec<Vec<usize>>,
    space_indices: HashMap<u64, usize>,
    pub filters: Vec<manifest::Filter>,
}

impl CodeTable {
    /// Adds an address space if it is new, and returns its index.
    pub fn space(&mut self, space: &AddressSpace) -> usize {
        if let Some(&index) = self.space_indices.get(&space.version()) {
            return index;
        }
        // A space takes the order of its modules from that of its mappings.
        let mut mappings: Vec<&Mapping> = space.mappings().iter().collect();
        mappings.sort_by_cached_key(|m| space.modules().iter().position(|module| m.module.as_ref() == Some(module)));
        let indices = mappings.into_iter().map(|mapping| self.mapping(mapping)).collect();
        self.space_indices.insert(space.version(), self.spaces.len());
        let ranges = space.filter().map(|ranges| ranges.iter().map(|r| [Hex(r.start.0), Hex(r.end.0)]).collect());
        self.filters.extend(ranges.map(|ranges| manifest::Filter { space: self.spaces.len(), ranges }));
        push(&mut self.spaces, indices)
    }

    fn mapping(&mut self, mapping: &Mapping) -> usize {
        let module = mapping.module.as_ref().map(|module| self.module(module));
        let content = match &mapping.content {
            Content::Bytes(bytes) => self.bytes(bytes, module),
            Content::Missing(name) => manifest::Content::Missing { name: name.to_string() },
            Content::Changed => manifest::Content::Changed,
        };
        let saved =
            manifest::Mapping { start: Hex(mapping.range.start.0), end: Hex(mapping.range.end.0), module, content };
        *self.mapping_indices.entry(saved.clone()).or_insert_with(|| push(&mut self.mappings, saved))
    }

    fn bytes(&mut self, bytes: &Bytes, module: Option<usize>) -> manifest::Content {
        let within = |module: usize| {
            let (whole, index) = (&self.modules[module].image.bytes, self.module_files[module]);
            let offset = bytes.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
            (offset + bytes.len() <= whole.len())
                .then_some(manifest::Content::Bytes { file: FIRST_IMAGE + index, offset })
        };
        module.and_then(within).unwrap_or_else(|| {
            let offset = *self.loose_offsets.entry(bytes.clone()).or_insert_with(|| {
                self.loose.extend_from_slice(bytes);
                self.loose.len() - bytes.len()
            });
            manifest::Content::Bytes { file: LOOSE_CODE, offset }
        })
    }

    fn module(&mut self, module: &Module) -> usize {
        self.modules.iter().position(|known| known == module).unwrap_or_else(|| {
            let (image, images) = (&module.image, &mut self.images);
            // A library that is loaded again and again is read again each time.
            let known = images.iter().position(|known| known.path == image.path && known.bytes == image.bytes);
            self.module_files.push(known.unwrap_or_else(|| push(images, image.clone())));
            push(&mut self.modules, module.clone())
        })
    }

    /// Returns the name of each image in the archive. The newest file of each name is in the sysroot.
    pub fn member_names(&self) -> Vec<String> {
        let names: Vec<_> = self.images.iter().map(|image| under(SYSROOT, &image.path)).collect();
        let name = |(index, image): (usize, &Arc<Image>)| match names[index + 1..].contains(&names[index]) {
            true => under(&format!("older/{index}"), &image.path),
            false => names[index].clone(),
        };
        self.images.iter().enumerate().map(name).collect()
    }
}

/// Adds an item to a list, and returns its index.
pub fn push<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

/// Returns `path` below `directory`, with nothing in it that could lead back out.
pub fn under(directory: &str, path: &Path) -> String {
    let parts = path.components().filter(|part| matches!(part, Component::Normal(_)));
    parts.fold(directory.into(), |name, part| format!("{name}/{}", part.as_os_str().to_string_lossy()))
}

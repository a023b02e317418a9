//! Loaded files under the names by which GDB knows them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use etmdb_core::{Address, Library, LibraryList};
use etmdb_image::{AddressSpace, Module};

/// What the dynamic linker of a live process has said of each library, by its file and its bias.
///
/// The linker's name may be a link, or lie in a sysroot. GDB takes a library under another name for a new one, and
/// drops the symbols and breakpoints that it had. So these outlast the library and the process.
#[derive(Default)]
pub struct LinkMapEntries(HashMap<(PathBuf, u64), Library>);

impl LinkMapEntries {
    /// Remembers the linker's list. `code` is what is loaded now.
    pub fn note(&mut self, list: &LibraryList, code: &AddressSpace) {
        for library in &list.libraries {
            if let Some(module) = module_of(library, code) {
                self.0.insert((module.image.path.clone(), module.bias), library.clone());
            }
        }
    }

    /// Returns the linker's entry for a library, or else one that is made up.
    pub fn loaded(&self, module: &Module) -> Library {
        self.get(module).cloned().unwrap_or_else(|| library(module))
    }

    /// Returns the entry for a library that has been unloaded. Its link map may since have become another's.
    pub fn unloaded(&self, module: &Module) -> Library {
        match self.get(module) {
            Some(Library { path, .. }) if path.is_absolute() => Library { path: path.clone(), ..library(module) },
            _ => library(module),
        }
    }

    /// Whether GDB may know a module by this name.
    pub fn is_named(&self, module: &Module, path: &Path) -> bool {
        gdb_name(module) == path || self.get(module).is_some_and(|entry| entry.path == path)
    }

    fn get(&self, module: &Module) -> Option<&Library> {
        self.0.get(&(module.image.path.clone(), module.bias))
    }
}

/// Returns a module's name for GDB, which fetches a file from the server only if its name is absolute.
pub fn gdb_name(module: &Module) -> PathBuf {
    Path::new("/").join(&module.image.path)
}

/// Returns the module that an entry of the library list stands for.
pub fn module_of<'a>(library: &Library, code: &'a AddressSpace) -> Option<&'a Module> {
    code.modules().iter().find(|module| module.range().contains(&Address(library.dynamic)))
}

fn library(module: &Module) -> Library {
    let dynamic = module.image.headers.dynamic.unwrap_or(0).wrapping_add(module.bias);
    Library { path: gdb_name(module), link_map: module.range().start.0, bias: module.bias, dynamic }
}

/// Whether two modules are one file in one place.
pub fn is_same(a: &Module, b: &Module) -> bool {
    a.bias == b.bias && a.image.path == b.image.path
}

/// Whether two modules have an address in common.
pub fn overlaps(a: &Module, b: &Module) -> bool {
    a.range().start < b.range().end && b.range().start < a.range().end
}

//! Places in the code, and which of them are the program's own.

use std::path::Path;

use etmdb_core::Address;
use etmdb_image::{AddressSpace, SourceLine};
use serde::Serialize;

use super::short_name::short_name;

/// How the files of the languages' own libraries begin.
const SYSTEM_IMAGES: [&str; 8] =
    ["libc.so", "ld-linux", "ld-musl", "libstdc++", "libc++", "libgcc_s", "libjemalloc", "[vdso]"];
/// What the paths of their sources contain.
const SYSTEM_SOURCES: [&str; 5] = ["/include/c++/", "/bits/", "/rustc/", "/rust/deps/", "/rustlib/"];
/// How the names of their functions begin, after any `<`.
const SYSTEM_NAMES: [&str; 9] =
    ["std::", "core::", "alloc::", "__rustc::", "__rust_", "rust_", "runtime.", "runtime/", "internal/"];

/// A place in the code, with what is known of its source.
#[derive(Clone, Default, Serialize)]
pub struct Place {
    pub address: Option<Address>,
    pub function: Option<String>,
    pub image: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub source: Option<String>,
}

impl Place {
    /// Returns the places of the instruction at `site`, innermost function first where some are inlined.
    pub fn all(space: &AddressSpace, site: Address) -> impl Iterator<Item = Self> {
        space.scopes(site).into_iter().map(move |scope| Self {
            address: Some(site),
            function: scope.inlined.or_else(|| space.function(site).map(|function| function.name().into_owned())),
            image: space.module(site).map(|module| module.image.path.to_string_lossy().into_owned()),
            line: scope.line.as_ref().map(|line| line.line),
            file: scope.line.map(|line| line.file),
            source: None,
        })
    }

    /// Returns the innermost place of the instruction at `site`.
    pub fn new(space: &AddressSpace, site: Address) -> Self {
        Self::all(space, site).next().unwrap_or_default()
    }

    pub fn source_line(&self) -> Option<SourceLine> {
        Some(SourceLine { file: self.file.clone()?, line: self.line? })
    }

    /// Returns the function's name as a reader would write it.
    pub fn name(&self) -> String {
        self.function.as_deref().map_or("??".into(), short_name)
    }

    /// Returns it as `main (ledger.c:46)`.
    pub fn brief(&self) -> String {
        match (self.file.as_ref().and_then(|file| Path::new(file).file_name()).zip(self.line), self.address) {
            (Some((file, line)), _) => format!("{} ({}:{line})", self.name(), file.display()),
            (None, Some(address)) if self.function.is_none() => address.to_string(),
            (None, _) => self.name(),
        }
    }

    /// Whether it is in the library or the runtime of a language.
    pub fn is_in_system(&self) -> bool {
        let image = self.image.as_ref().and_then(|path| Path::new(path).file_name()?.to_str()).unwrap_or_default();
        let name = self.function.as_deref().unwrap_or_default().trim_start_matches('<');
        // Some of the assembly in Go's runtime has no package in its names.
        let is_go_assembly = |file: &String| file.contains("/src/runtime/") && file.ends_with("_arm64.s");
        SYSTEM_IMAGES.iter().any(|start| image.starts_with(start))
            || self.file.as_ref().is_some_and(is_go_assembly)
            || self.file.as_ref().is_some_and(|file| SYSTEM_SOURCES.iter().any(|part| file.contains(part)))
            || SYSTEM_NAMES.iter().any(|start| name.starts_with(start))
    }
}

/// Whether the instruction at `site` is the program's own, or has been inlined into that.
pub fn is_own_code(space: &AddressSpace, site: Address) -> bool {
    // In a file with debug information, the code that has none is a C library's, linked in.
    let may_lack_lines =
        space.module(site).is_some_and(|module| !module.image.has_debug_info() && module.image.debug_file.is_none());
    let is_own = |place: Place| {
        let is_rust = place.function.as_ref().is_some_and(|name| name.contains("::") && !name.contains('('));
        !place.is_in_system() && (place.line.is_some() || may_lack_lines || is_rust)
    };
    // What is in no file may be the kernel's signal trampoline.
    space.module(site).is_some() && !space.is_in_plt(site) && Place::all(space, site).any(is_own)
}

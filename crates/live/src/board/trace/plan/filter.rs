//! `filter=`: from the names of functions and libraries to the parts of files that the tracer is to follow.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_image::{AddressSpace, Image, map_open_file};

use crate::board::files;
use crate::board::trace::error::{FilterProblem, TraceError};
use crate::maps::{Backing, Region, page_size};

/// An ELF file, held open so that the kernel is told of this very one.
struct ElfFile {
    file: File,
    image: Image,
}

/// A range of code in a file.
struct FilterRange {
    source: Arc<ElfFile>,
    /// The addresses at link time.
    addresses: Range<u64>,
    /// The offset of the first address in the file.
    offset: u64,
}

/// The ranges of code that are traced. With none, all code is.
#[derive(Default)]
pub struct Filter {
    parts: Vec<FilterRange>,
}

impl Filter {
    /// Finds the code of each name, which is `FUNCTION`, `FILE` or `FUNCTION@FILE`. A file that `thread` has yet to
    /// load needs its path.
    pub fn resolve(names: &[String], thread: ThreadId) -> Result<Self, TraceError> {
        let mut filter = Self::default();
        if names.is_empty() {
            return Ok(filter);
        }
        let loaded = loaded_files(thread);
        for name in names {
            let refusal = |problem| TraceError::BadFilter { name: name.clone(), problem };
            filter.parts.extend(parts_named(name, &loaded, thread).map_err(refusal)?);
        }
        Ok(filter)
    }

    /// Returns the number of ranges. Each takes a pair of the tracer's address comparators.
    pub fn range_count(&self) -> usize {
        self.parts.len()
    }

    /// Returns the filter in perf's syntax. That has no way to quote a path, so files are named by their descriptors.
    pub fn text(&self) -> String {
        let clause = |FilterRange { source, addresses, offset }: &FilterRange| {
            // The driver makes start + size the upper address of a comparator, which includes that address.
            let size = addresses.end - addresses.start - 1;
            format!("filter {offset:#x}/{size:#x}@/proc/self/fd/{}", source.file.as_raw_fd())
        };
        self.parts.iter().map(clause).collect::<Vec<_>>().join(",")
    }

    /// Returns where the ranges are in `space`, or `None` if all of it is traced.
    pub fn ranges_in(&self, space: &AddressSpace) -> Option<Vec<Range<Address>>> {
        let ranges = self.parts.iter().flat_map(|FilterRange { source, addresses, .. }| {
            let modules = space.modules().iter().filter(|module| module.image.bytes == source.image.bytes);
            modules.map(|module| Address(addresses.start) + module.bias..Address(addresses.end) + module.bias)
        });
        (!self.parts.is_empty()).then(|| ranges.collect())
    }
}

fn parts_named(name: &str, loaded: &[Arc<ElfFile>], thread: ThreadId) -> Result<Vec<FilterRange>, FilterProblem> {
    let files = |name: &str| {
        if !name.contains('/') {
            return Ok(loaded.iter().filter(|source| is_called(&source.image.path, name)).cloned().collect());
        }
        open(Path::new(name), thread).map(|source| vec![source])
    };
    let (function, sources) = match name.split_once('@').filter(|(function, _)| !function.contains('/')) {
        Some((function, file)) => (function, files(file)?),
        None => match files(name)? {
            whole if whole.is_empty() => (name, loaded.to_vec()),
            whole => return Ok(whole.iter().flat_map(all_code).collect()),
        },
    };
    let mut parts = Vec::new();
    for source in &sources {
        for addresses in source.image.functions_named(function) {
            let part = code_within(source, addresses.clone()).filter(|part| part.addresses == addresses);
            parts.push(part.ok_or(FilterProblem::SharesPageWithHeaders)?);
        }
    }
    if parts.is_empty() { Err(FilterProblem::NotLoaded) } else { Ok(parts) }
}

/// Returns whether a file goes by this name. `libc` and `libc.so` will do for `libc.so.6`.
fn is_called(path: &Path, name: &str) -> bool {
    let own = path.file_name().unwrap_or_default().to_string_lossy();
    own.strip_prefix(name).is_some_and(|rest| rest.is_empty() || own.contains(".so") && rest.starts_with('.'))
}

fn all_code(source: &Arc<ElfFile>) -> Vec<FilterRange> {
    let segments = source.image.headers.segments.iter();
    segments
        .filter_map(|s| code_within(source, s.address..s.address.saturating_add(s.file_range.len() as u64)))
        .collect()
}

/// Returns the part of `addresses` that the kernel can filter on. It takes the first mapping of the file that touches a
/// range, executable or not, so what lies on an earlier segment's pages is left out.
fn code_within(source: &Arc<ElfFile>, addresses: Range<u64>) -> Option<FilterRange> {
    let segments = &source.image.headers.segments;
    let holds = |start, length: usize| addresses.start.checked_sub(start).is_some_and(|offset| offset < length as u64);
    let index = segments.iter().position(|s| s.executable && holds(s.address, s.file_range.len()))?;
    let offset = segments[index].file_range.start as u64 + (addresses.start - segments[index].address);
    let clear = segments[..index].iter().map(|s| (s.file_range.end as u64).next_multiple_of(page_size()) + 4).max();
    let skipped = clear.unwrap_or(0).saturating_sub(offset);
    let addresses = Some(addresses.start.checked_add(skipped)?..addresses.end).filter(|rest| !rest.is_empty())?;
    Some(FilterRange { source: source.clone(), addresses, offset: offset + skipped })
}

/// Returns the thread's mapped files that are still under the names by which they were mapped.
fn loaded_files(thread: ThreadId) -> Vec<Arc<ElfFile>> {
    let mut sources: Vec<Arc<ElfFile>> = Vec::new();
    for region in Region::all_executable(thread.0) {
        let Backing::File { path, inode, .. } = region.backing else { continue };
        if sources.iter().all(|source| source.image.path != path) {
            let is_mapped = |source: &Arc<ElfFile>| source.file.metadata().is_ok_and(|file| file.ino() == inode);
            sources.extend(open(&path, thread).ok().filter(is_mapped));
        }
    }
    sources
}

/// Opens a file by the name that `thread` would use.
fn open(path: &Path, thread: ThreadId) -> Result<Arc<ElfFile>, FilterProblem> {
    let file = files::open(thread, path).map_err(FilterProblem::Unreadable)?;
    if !file.metadata().map_err(FilterProblem::Unreadable)?.is_file() {
        return Err(FilterProblem::NotAFile);
    }
    let image = Image::parse(path.into(), map_open_file(&file).map_err(FilterProblem::Unreadable)?);
    let image = image.ok().filter(|image| image.headers.segments.iter().any(|segment| segment.executable));
    Ok(Arc::new(ElfFile { file, image: image.ok_or(FilterProblem::NotExecutable)? }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_may_be_named_without_its_version() {
        let matches = |name| is_called(Path::new("/lib/libc.so.6"), name);
        assert_eq!(
            ["libc", "libc.so", "libc.so.6", "lib", "libc.s", "c"].map(matches),
            [true, true, true, false, false, false]
        );
        assert!(!is_called(Path::new("/bin/main.debug"), "main"));
    }
}

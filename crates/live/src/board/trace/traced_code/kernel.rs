//! The running kernel's code, from `/proc/kcore`. It patches itself, so it is read again after each run.

use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_capture::{Kallsyms, kernel_image};
use etmdb_core::Address;
use etmdb_image::{Content, Mapping, Module};
use object::Endianness;
use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};

use super::trampoline::Trampoline;
use crate::board::trace::error::TraceError;

/// The number of bytes that are compared at a time.
const STRIDE: usize = 4096;

struct Kcore {
    file: File,
    /// Each segment's addresses, and the offset of the first in the file.
    segments: Vec<(Range<u64>, u64)>,
}

impl Kcore {
    fn open() -> Option<Self> {
        let (mut file, mut headers) = (File::open("/proc/kcore").ok()?, Vec::new());
        file.by_ref().take(1 << 16).read_to_end(&mut headers).ok()?;
        let header = FileHeader64::<Endianness>::parse(&*headers).ok()?;
        let endian = header.endian().ok()?;
        let loads = header.program_headers(endian, &*headers).ok()?.iter().filter(|p| p.p_type(endian) == PT_LOAD);
        let segments = loads.map(|load| {
            let start = load.p_vaddr(endian);
            (start..start.saturating_add(load.p_filesz(endian)), load.p_offset(endian))
        });
        Some(Self { segments: segments.collect(), file })
    }

    fn read(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let offset = self.offset_of(&range)?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    }

    /// Makes what is at `original` readable at `alias` too.
    fn add_alias(&mut self, original: &Range<u64>, alias: u64) {
        if let Some(offset) = self.offset_of(original) {
            self.segments.insert(0, (alias..alias + (original.end - original.start), offset));
        }
    }

    fn offset_of(&self, range: &Range<u64>) -> Option<u64> {
        let (known, offset) =
            self.segments.iter().find(|(known, _)| known.start <= range.start && range.end <= known.end)?;
        Some(offset + (range.start - known.start))
    }
}

/// A copy of the kernel's code, and how the running kernel differs from it.
pub struct KernelCode {
    kcore: Kcore,
    /// The copy, which has the symbols.
    module: Module,
    /// The kernel modules that were loaded when the copy was made.
    modules: Vec<String>,
    /// How the code differed from that copy at the last look.
    patches: Vec<Patch>,
    /// The code of the last run.
    pub mappings: Vec<Mapping>,
    /// Whether the code was the same at both ends of the last run.
    is_settled: bool,
}

/// A range in which the kernel differs from the copy. It has no bytes if the code could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Patch {
    range: Range<Address>,
    bytes: Option<Bytes>,
}

impl KernelCode {
    pub fn read() -> Result<Self, TraceError> {
        let mut kcore = Kcore::open().ok_or(TraceError::KcoreUnreadable)?;
        let modules = loaded_modules();
        let mut symbols = Kallsyms::parse(&fs::read("/proc/kallsyms").unwrap_or_default());
        if let Some(trampoline) = Trampoline::find(&symbols, &|range| kcore.read(range)) {
            kcore.add_alias(&trampoline.original, trampoline.alias);
            for (name, address) in trampoline.functions() {
                symbols.add(name, address);
            }
        }
        let image = kernel_image(&symbols, |range| kcore.read(range)).ok_or(TraceError::KernelAddressesHidden)?;
        let module = Module { image: Arc::new(image), bias: 0 };
        let mappings = module.mappings().collect();
        Ok(Self { kcore, module, modules, patches: Vec::new(), mappings, is_settled: true })
    }

    /// Brings [`Self::mappings`] up to date after a run. Returns whether they changed.
    pub fn end_run(&mut self) -> bool {
        let patches: Vec<_> = self.module.mappings().flat_map(|mapping| self.patches_in(&mapping)).collect();
        let old = std::mem::replace(&mut self.patches, patches);
        let was_settled = self.is_settled;
        self.is_settled = old == self.patches;
        let has_changed = !(was_settled && self.is_settled);
        if has_changed {
            let layer = |(range, content)| Mapping { range, content, module: Some(self.module.clone()) };
            self.mappings = self.module.mappings().chain(overlay(&old, &self.patches).map(layer)).collect();
        }
        // A new module's code is missing from this run, but need not be from the next.
        if loaded_modules() != self.modules
            && let Ok(new) = Self::read()
        {
            *self = Self { mappings: std::mem::take(&mut self.mappings), is_settled: false, ..new };
            return true;
        }
        has_changed
    }

    fn patches_in(&self, mapping: &Mapping) -> Vec<Patch> {
        let Content::Bytes(old) = &mapping.content else { return Vec::new() };
        match self.kcore.read(mapping.range.start.0..mapping.range.end.0) {
            Some(new) => differences(mapping.range.start, old, &new),
            None => vec![Patch { range: mapping.range.clone(), bytes: None }],
        }
    }
}

/// Returns each run of instructions that differ.
fn differences(start: Address, old: &[u8], new: &[u8]) -> Vec<Patch> {
    let strides = (0..).step_by(STRIDE).zip(old.chunks(STRIDE).zip(new.chunks(STRIDE)));
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (offset, (old, new)) in strides.filter(|(_, (old, new))| old != new) {
        for (at, _) in (offset..).step_by(4).zip(old.chunks(4).zip(new.chunks(4))).filter(|(_, (old, new))| old != new)
        {
            match runs.last_mut() {
                Some(run) if run.end == at => run.end += 4,
                _ => runs.push(at..at + 4),
            }
        }
    }
    let patch = |run: Range<usize>| Patch {
        range: start + run.start as u64..start + run.end as u64,
        bytes: Some(Bytes::copy_from_slice(&new[run])),
    };
    runs.into_iter().map(patch).collect()
}

/// Returns what a run had in place of the copy: the patches that were there both before and after it, and unknown code
/// for the other patches.
fn overlay<'a>(before: &'a [Patch], after: &'a [Patch]) -> impl Iterator<Item = (Range<Address>, Content)> + 'a {
    let has = |all: &[Patch], patch: &Patch| {
        all.binary_search_by_key(&patch.range.start, |other| other.range.start).is_ok_and(|index| all[index] == *patch)
    };
    let undone = before.iter().filter(move |patch| !has(after, patch)).map(|patch| (patch, false));
    undone.chain(after.iter().map(move |patch| (patch, has(before, patch)))).map(|(patch, stayed)| {
        let content = match &patch.bytes {
            Some(bytes) if stayed => Content::Bytes(bytes.clone()),
            _ => Content::Changed,
        };
        (patch.range.clone(), content)
    })
}

/// Returns each kernel module's name and address. The other fields of `/proc/modules` change with use.
fn loaded_modules() -> Vec<String> {
    let text = fs::read_to_string("/proc/modules").unwrap_or_default();
    text.lines().map(|line| line.split(' ').step_by(5).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_patch_that_is_there_at_both_ends_of_a_run_is_trusted() {
        let look = |code: &[u8]| differences(Address(0x100), b"aaaabbbbccccddddeeee", code);
        let (before, after) = (look(b"XaaabbbbYcccddddeeee"), look(b"XaaabbbbccccddddeeeZ"));
        let layers = overlay(&before, &after).map(|(range, content)| match content {
            Content::Bytes(bytes) => (range.start.0, range.end.0, Some(bytes)),
            _ => (range.start.0, range.end.0, None),
        });
        assert_eq!(
            Vec::from_iter(layers),
            [(0x108, 0x10c, None), (0x100, 0x104, Some("Xaaa".into())), (0x110, 0x114, None)]
        );
    }
}

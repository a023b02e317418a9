//! One version of an address space: its code and constants, which never change.

use std::collections::{BTreeMap, HashSet};
use std::ops::{Bound, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;

use super::{Address, ArmRow, Function, Image, Saved, SourceLine, UnwindRow};

/// An ELF file at its load address.
#[derive(Clone, Debug)]
pub struct Module {
    pub image: Arc<Image>,
    /// The load address minus the link-time address.
    pub bias: u64,
}

impl Module {
    /// Its code and constants. Writable data is left out: the file's value is not the past value.
    pub fn mappings(&self) -> impl Iterator<Item = Mapping> {
        let fixed = self.image.headers.segments.iter().filter(|segment| segment.executable || !segment.writable);
        fixed.map(|segment| Mapping {
            module: Some(self.clone()),
            ..Mapping::of_bytes(
                Address(segment.address) + self.bias,
                self.image.bytes.slice(segment.file_range.clone()),
            )
        })
    }

    /// The same for equal modules, for as long as one of them lives.
    pub fn key(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.image).addr(), self.bias)
    }

    pub fn entry(&self) -> Address {
        Address(self.image.headers.entry) + self.bias
    }

    /// From the start of its first segment to the end of its last.
    pub fn range(&self) -> Range<Address> {
        let end = self.image.headers.segments.iter().map(|s| s.address.saturating_add(s.memory_size)).max();
        Address(self.image.base()) + self.bias..Address(end.unwrap_or(0)) + self.bias
    }
}

impl PartialEq for Module {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.image, &other.image) && self.bias == other.bias
    }
}

#[derive(Clone, Debug)]
pub enum Content {
    /// As many bytes as the mapping is long.
    Bytes(Bytes),
    /// The named file was mapped here, but we do not have it.
    Missing(Arc<str>),
    /// The code may have changed while it was being traced.
    Changed,
}

#[derive(Clone, Debug)]
pub struct Mapping {
    pub range: Range<Address>,
    pub content: Content,
    /// Where symbols, lines and unwind tables come from.
    pub module: Option<Module>,
}

impl Mapping {
    pub fn of_bytes(start: Address, bytes: Bytes) -> Self {
        let end = Address(start.0.saturating_add(bytes.len() as u64));
        Self { range: start..end, content: Content::Bytes(bytes.slice(..(end - start) as usize)), module: None }
    }

    /// The part that lies within `range`, if any.
    pub fn clipped(&self, range: Range<Address>) -> Option<Self> {
        let range = range.start.max(self.range.start)..range.end.min(self.range.end);
        if range.is_empty() {
            return None;
        }
        let content = match &self.content {
            Content::Bytes(bytes) => {
                let offset = |address: Address| (address - self.range.start) as usize;
                Content::Bytes(bytes.slice(offset(range.start)..offset(range.end)))
            }
            other => other.clone(),
        };
        Some(Self { range, content, module: self.module.clone() })
    }
}

/// Mappings that are laid one over another, by their ends.
#[derive(Default)]
pub struct Layers(BTreeMap<Address, Mapping>);

impl Layers {
    pub fn lay(&mut self, new: Mapping) {
        let covered: Vec<_> = self.within(&new.range).map(|old| old.range.end).collect();
        let covered: Vec<_> = covered.iter().filter_map(|end| self.0.remove(end)).collect();
        let before = covered.first().and_then(|old| old.clipped(Address(0)..new.range.start));
        let after = covered.last().and_then(|old| old.clipped(new.range.end..Address(u64::MAX)));
        let parts = before.into_iter().chain(after).chain([new]).filter(|part| !part.range.is_empty());
        self.0.extend(parts.map(|part| (part.range.end, part)));
    }

    /// Those that show within `range`, in order.
    pub fn within(&self, range: &Range<Address>) -> impl Iterator<Item = &Mapping> {
        let later = self.0.range((Bound::Excluded(range.start), Bound::Unbounded)).map(|(_, mapping)| mapping);
        later.take_while(|mapping| mapping.range.start < range.end && !range.is_empty())
    }
}

/// Immutable: a change to the program's code makes a new space, and history keeps the old one alive.
#[derive(Debug)]
pub struct AddressSpace {
    version: u64,
    /// Sorted, and free of overlaps.
    mappings: Vec<Mapping>,
    modules: Vec<Module>,
    filter: Option<Vec<Range<Address>>>,
}

impl AddressSpace {
    /// Where mappings overlap, the later one wins.
    pub fn new(layers: impl IntoIterator<Item = Mapping>) -> Arc<Self> {
        Self::filtered(layers, None)
    }

    /// The same, for code that ran under a tracer which followed it only within these ranges.
    pub fn filtered(layers: impl IntoIterator<Item = Mapping>, filter: Option<Vec<Range<Address>>>) -> Arc<Self> {
        static NEXT_VERSION: AtomicU64 = AtomicU64::new(1);
        let (mut laid, mut modules) = (Layers::default(), Vec::new());
        for new in layers.into_iter().filter(|mapping| !mapping.range.is_empty()) {
            modules.extend(new.module.clone());
            laid.lay(new);
        }
        let mappings: Vec<_> = laid.0.into_values().collect();
        let mut visible: HashSet<_> =
            mappings.iter().filter_map(|mapping| Some(mapping.module.as_ref()?.key())).collect();
        modules.retain(|module| visible.remove(&module.key()));
        modules.shrink_to_fit();
        Arc::new(Self { version: NEXT_VERSION.fetch_add(1, Ordering::Relaxed), mappings, modules, filter })
    }

    pub fn filter(&self) -> Option<&[Range<Address>]> {
        self.filter.as_deref()
    }

    /// Differs between any two spaces, so it can key a cache.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    /// In the order in which they were first mapped.
    pub fn modules(&self) -> &[Module] {
        &self.modules
    }

    pub fn mapping(&self, address: Address) -> Option<&Mapping> {
        let index = self.mappings.partition_point(|mapping| mapping.range.end <= address);
        self.mappings.get(index).filter(|mapping| mapping.range.start <= address)
    }

    /// The bytes from `address` to the end of its mapping. Empty where they are not known.
    pub fn bytes_at(&self, address: Address) -> &[u8] {
        match self.mapping(address) {
            Some(Mapping { range, content: Content::Bytes(bytes), .. }) => &bytes[(address - range.start) as usize..],
            _ => &[],
        }
    }

    /// Fills the start of `buffer` and returns how many bytes were known.
    pub fn read(&self, address: Address, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        loop {
            let bytes = self.bytes_at(address + done as u64);
            let length = bytes.len().min(buffer.len() - done);
            if length == 0 {
                return done;
            }
            buffer[done..done + length].copy_from_slice(&bytes[..length]);
            done += length;
        }
    }

    pub fn word(&self, address: Address) -> Option<u32> {
        if let Some(bytes) = self.bytes_at(address).first_chunk() {
            return Some(u32::from_le_bytes(*bytes));
        }
        // It may lie across two mappings.
        let mut bytes = [0; 4];
        (self.read(address, &mut bytes) == 4).then(|| u32::from_le_bytes(bytes))
    }

    pub fn module(&self, address: Address) -> Option<&Module> {
        self.mapping(address)?.module.as_ref()
    }

    pub fn function(&self, address: Address) -> Option<Function<'_>> {
        let module = self.module(address)?;
        let symbol = module.image.symbols().at((address - module.bias).0)?;
        let range = Address(symbol.range.start) + module.bias..Address(symbol.range.end) + module.bias;
        Some(Function { range, symbol: &symbol.name })
    }

    /// The bounds of the function at `address`, by its unwind table or else by its symbol.
    pub fn function_extent(&self, address: Address) -> Option<Range<Address>> {
        let module = self.module(address)?;
        match module.image.unwind().and_then(|tables| tables.function((address - module.bias).0)) {
            Some(range) => Some(Address(range.start) + module.bias..Address(range.end) + module.bias),
            None => self.function(address).map(|function| function.range),
        }
    }

    /// Whether the address is in a stub of the procedure linkage table, where linkers write no unwind rows.
    pub fn is_in_plt(&self, address: Address) -> bool {
        self.offset_in_plt(address).is_some()
    }

    pub fn offset_in_plt(&self, address: Address) -> Option<u64> {
        let module = self.module(address)?;
        let (plt, linked) = (&module.image.unwind()?.plt, (address - module.bias).0);
        plt.contains(&linked).then(|| linked - plt.start)
    }

    pub fn arm_debug_frame_row(&self, address: Address) -> Option<ArmRow> {
        let module = self.module(address)?;
        module.image.unwind()?.arm_row((address - module.bias).0)
    }

    pub fn exidx_row(&self, address: Address) -> Option<ArmRow> {
        let module = self.module(address)?;
        module.image.unwind()?.exidx.row((address - module.bias).0)
    }

    pub fn unwind_row(&self, address: Address) -> Option<UnwindRow> {
        let module = self.module(address)?;
        module.image.unwind()?.row((address - module.bias).0)
    }

    /// Where the function at `address` keeps its caller's value of the register with this DWARF number.
    pub fn saved_register(&self, address: Address, register: u16) -> Saved {
        let rule =
            self.module(address).and_then(|module| module.image.unwind()?.saved((address - module.bias).0, register));
        rule.unwrap_or(Saved::Elsewhere)
    }

    /// Where an exception that is thrown through the instruction at `site` is first handled in its function.
    pub fn landing_pad(&self, site: Address) -> Option<Address> {
        self.landing_pads(site).find(|(sites, _)| sites.contains(&site)).map(|(_, pad)| pad)
    }

    pub fn is_landing_pad(&self, address: Address) -> bool {
        self.landing_pads(address).any(|(_, pad)| pad == address)
    }

    fn landing_pads(&self, address: Address) -> impl Iterator<Item = (Range<Address>, Address)> {
        self.module(address).into_iter().flat_map(move |module| {
            let loaded = |address| Address(address) + module.bias;
            let pads = module.image.unwind().map(|tables| tables.landing_pads((address - module.bias).0));
            pads.into_iter().flatten().map(move |(sites, pad)| (loaded(sites.start)..loaded(sites.end), loaded(pad)))
        })
    }

    pub fn line(&self, address: Address) -> Option<SourceLine> {
        let module = self.module(address)?;
        module.image.lines()?.at((address - module.bias).0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_mappings_replace_what_they_overlap() {
        let space = AddressSpace::new([
            Mapping::of_bytes(Address(0x10), Bytes::from_static(b"aaaaaaaa")),
            Mapping::of_bytes(Address(0x12), Bytes::from_static(b"bb")),
            Mapping { range: Address(0x16)..Address(0x17), content: Content::Changed, module: None },
        ]);
        let mut buffer = [0; 8];
        let length = space.read(Address(0x10), &mut buffer);
        assert_eq!(&buffer[..length], b"aabbaa");
        assert_eq!(space.bytes_at(Address(0x17)), b"a");
        assert_eq!(space.bytes_at(Address(0x18)), b"");
    }
}

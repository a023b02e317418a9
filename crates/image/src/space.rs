//! One version of an address space: its code and constants, which never change.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use etmdb_core::Address;

use super::subprogram::{Local, ResultPlace, Scope, Subprogram, lacks_references};
use super::{ArmRow, Content, Function, Layers, Mapping, Module, SourceLine, UnwindRow};

/// One version of a program's code and constants. It is immutable: a change to the code makes a new space, and history
/// keeps the old one alive.
#[derive(Debug)]
pub struct AddressSpace {
    version: u64,
    /// The mappings, sorted and free of overlaps.
    mappings: Vec<Mapping>,
    modules: Vec<Module>,
    filter: Option<Vec<Range<Address>>>,
}

impl AddressSpace {
    /// Makes a space of mappings. Where they overlap, the later one wins.
    pub fn new(layers: impl IntoIterator<Item = Mapping>) -> Arc<Self> {
        Self::filtered(layers, None)
    }

    /// Makes a space that holds nothing but `bytes`, at `start`.
    pub fn of_bytes(start: Address, bytes: impl Into<Bytes>) -> Arc<Self> {
        Self::new([Mapping::of_bytes(start, bytes.into())])
    }

    /// Does as [`Self::new`], for code that ran under a tracer which followed it only within the ranges of `filter`.
    pub fn filtered(layers: impl IntoIterator<Item = Mapping>, filter: Option<Vec<Range<Address>>>) -> Arc<Self> {
        static NEXT_VERSION: AtomicU64 = AtomicU64::new(1);
        let (mut laid, mut modules) = (Layers::default(), Vec::new());
        for new in layers.into_iter().filter(|mapping| !mapping.range.is_empty()) {
            modules.extend(new.module.clone());
            laid.lay(new);
        }
        let mappings = laid.into_mappings();
        let mut visible: HashSet<_> =
            mappings.iter().filter_map(|mapping| Some(mapping.module.as_ref()?.key())).collect();
        modules.retain(|module| visible.remove(&module.key()));
        modules.shrink_to_fit();
        Arc::new(Self { version: NEXT_VERSION.fetch_add(1, Ordering::Relaxed), mappings, modules, filter })
    }

    /// Returns the ranges to which tracing was limited, if it was.
    #[inline]
    pub fn filter(&self) -> Option<&[Range<Address>]> {
        self.filter.as_deref()
    }

    /// Returns a number that differs between any two spaces, and so can key a cache.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Returns the mappings, which are sorted and do not overlap.
    #[inline]
    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    /// Returns the modules, in the order in which they were first mapped.
    #[inline]
    pub fn modules(&self) -> &[Module] {
        &self.modules
    }

    /// Returns the mapping that holds `address`.
    #[inline]
    pub fn mapping(&self, address: Address) -> Option<&Mapping> {
        let index = self.mappings.partition_point(|mapping| mapping.range.end <= address);
        self.mappings.get(index).filter(|mapping| mapping.range.start <= address)
    }

    /// Returns the bytes from `address` to the end of its mapping, or none where they are not known.
    #[inline]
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

    /// Returns the little-endian 32-bit word at `address`, if its bytes are known.
    #[inline]
    pub fn word(&self, address: Address) -> Option<u32> {
        if let Some(bytes) = self.bytes_at(address).first_chunk() {
            return Some(u32::from_le_bytes(*bytes));
        }
        // It may lie across two mappings.
        let mut bytes = [0; 4];
        (self.read(address, &mut bytes) == 4).then(|| u32::from_le_bytes(bytes))
    }

    /// Returns the module that is mapped at `address`.
    #[inline]
    pub fn module(&self, address: Address) -> Option<&Module> {
        self.mapping(address)?.module.as_ref()
    }

    /// Whether a program starts here. A debugger also makes this the return address of the functions that it calls.
    pub fn is_program_start(&self, address: Address) -> bool {
        self.module(address).is_some_and(|module| module.entry().0 & !1 == address.0)
    }

    /// Returns the function whose symbol covers `address`.
    pub fn function(&self, address: Address) -> Option<Function<'_>> {
        let module = self.module(address)?;
        let symbol = module.image.symbols().at(module.linked(address))?;
        let range = module.loaded(symbol.range.start)..module.loaded(symbol.range.end);
        Some(Function { range, symbol: &symbol.name })
    }

    /// Returns the bounds of the function at `address`, by its symbol or else by its unwind table.
    pub fn function_bounds(&self, address: Address) -> Option<Range<Address>> {
        self.function(address).map(|function| function.range).or_else(|| self.function_extent(address))
    }

    /// Returns the bounds of the function at `address`, by its unwind table or else by its symbol.
    pub fn function_extent(&self, address: Address) -> Option<Range<Address>> {
        let module = self.module(address)?;
        match module.image.unwind().and_then(|tables| tables.function(module.linked(address))) {
            Some(range) => Some(module.loaded(range.start)..module.loaded(range.end)),
            None => self.function(address).map(|function| function.range),
        }
    }

    /// Whether the address is in a stub of the procedure linkage table, where linkers write no unwind rows.
    pub fn is_in_plt(&self, address: Address) -> bool {
        self.offset_in_plt(address).is_some()
    }

    /// Returns how far `address` is into the procedure linkage table, if it is in one.
    pub fn offset_in_plt(&self, address: Address) -> Option<u64> {
        let module = self.module(address)?;
        let (plt, linked) = (&module.image.unwind()?.plt, module.linked(address));
        plt.contains(&linked).then(|| linked - plt.start)
    }

    /// Returns the rules that DWARF call frame information gives for the AArch32 instruction at `address`.
    pub fn arm_debug_frame_row(&self, address: Address) -> Option<ArmRow> {
        let module = self.module(address)?;
        module.image.unwind()?.arm_row(module.linked(address))
    }

    /// Returns the rules that `.ARM.exidx` gives for the function at `address`. They hold only at calls.
    pub fn exidx_row(&self, address: Address) -> Option<ArmRow> {
        let module = self.module(address)?;
        module.image.unwind()?.exidx.row(module.linked(address))
    }

    /// Returns the rules that DWARF call frame information gives for the A64 instruction at `address`.
    pub fn unwind_row(&self, address: Address) -> Option<UnwindRow> {
        let module = self.module(address)?;
        module.image.unwind()?.row(module.linked(address))
    }

    /// Returns where an exception that is thrown through the instruction at `site` is first handled in its function.
    pub fn landing_pad(&self, site: Address) -> Option<Address> {
        self.landing_pads(site).find(|(sites, _)| sites.contains(&site)).map(|(_, pad)| pad)
    }

    /// Whether the unwinder may enter a function at `address`, to handle an exception or to clean up.
    pub fn is_landing_pad(&self, address: Address) -> bool {
        self.landing_pads(address).any(|(_, pad)| pad == address)
    }

    fn landing_pads(&self, address: Address) -> impl Iterator<Item = (Range<Address>, Address)> {
        self.module(address).into_iter().flat_map(move |module| {
            let loaded = |address| module.loaded(address);
            let pads = module.image.unwind().map(|tables| tables.landing_pads(module.linked(address)));
            pads.into_iter().flatten().map(move |(sites, pad)| (loaded(sites.start)..loaded(sites.end), loaded(pad)))
        })
    }

    /// Returns the source line of the instruction at `address`.
    pub fn line(&self, address: Address) -> Option<SourceLine> {
        let module = self.module(address)?;
        module.image.lines()?.at(module.linked(address))
    }

    /// Returns the functions that the instruction at `address` belongs to, innermost first. There is at least one.
    pub fn scopes(&self, address: Address) -> Vec<Scope> {
        let described = self.module(address).and_then(|module| Scope::all_at(module, address));
        described.unwrap_or_else(|| vec![Scope { inlined: None, line: None }])
    }

    /// Whether DWARF says that the code at `address` is in a language that has nothing like the references of C++.
    pub fn lacks_references(&self, address: Address) -> bool {
        self.module(address).is_some_and(|module| lacks_references(module, address))
    }

    /// Returns what DWARF says of the function that is entered at `start`.
    pub fn subprogram(&self, start: Address) -> Option<Subprogram> {
        Subprogram::read(self.module(start)?, start)
    }

    /// Returns the variables that are one number, for each of the [`Self::scopes`] at `address`.
    pub fn locals(&self, address: Address) -> Option<Vec<Vec<Local>>> {
        Local::all_at(self.module(address)?, address)
    }

    /// Returns the name of the global variable that holds `address`, and how far into it that is.
    pub fn variable(&self, address: Address) -> Option<(String, u64)> {
        self.modules.iter().find_map(|module| module.image.variable_at(module.linked(address)))
    }

    /// Returns where the function that holds `address` leaves its result. `None` if DWARF is missing or not understood.
    pub fn result_place(&self, address: Address) -> Option<ResultPlace> {
        ResultPlace::read(self.module(address)?, address)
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

//! The parts that an address space is made of.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::Address;

use super::Image;

/// An ELF file at its load address.
#[derive(Clone, Debug)]
pub struct Module {
    /// The file.
    pub image: Arc<Image>,
    /// The load address minus the link-time address.
    pub bias: u64,
}

impl Module {
    /// Returns the mappings of its code and constants. Writable data is left out: the file's value is not the past
    /// value.
    pub fn mappings(&self) -> impl Iterator<Item = Mapping> {
        let fixed = self.image.headers.segments.iter().filter(|segment| segment.executable || !segment.writable);
        fixed.map(|segment| Mapping {
            module: Some(self.clone()),
            ..Mapping::of_bytes(self.loaded(segment.address), self.image.bytes.slice(segment.file_range.clone()))
        })
    }

    /// Returns a key that is the same for equal modules, for as long as one of them lives.
    #[inline]
    pub fn key(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.image).addr(), self.bias)
    }

    /// Returns the link-time address of a loaded one.
    #[inline]
    pub fn linked(&self, address: Address) -> u64 {
        (address - self.bias).0
    }

    /// Returns the loaded address of a link-time one.
    #[inline]
    pub fn loaded(&self, address: u64) -> Address {
        Address(address) + self.bias
    }

    /// Returns the loaded address of the entry point.
    #[inline]
    pub fn entry(&self) -> Address {
        self.loaded(self.image.headers.entry)
    }

    /// Returns the addresses from the start of its first segment to the end of its last.
    pub fn range(&self) -> Range<Address> {
        let end = self.image.headers.segments.iter().map(|s| s.address.saturating_add(s.memory_size)).max();
        // Firmware may be linked so low that the start of its file would lie below zero.
        let start = self.image.headers.segments.first().map_or(0, |first| first.address.min(self.image.base()));
        self.loaded(start)..self.loaded(end.unwrap_or(0))
    }
}

impl PartialEq for Module {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.image, &other.image) && self.bias == other.bias
    }
}

/// What is known of the bytes of a mapping.
#[derive(Clone, Debug)]
pub enum Content {
    /// The bytes themselves, as many as the mapping is long.
    Bytes(Bytes),
    /// The named file was mapped here, but we do not have it.
    Missing(Arc<str>),
    /// The code may have changed while it was being traced.
    Changed,
}

/// A range of addresses, and what is in it.
#[derive(Clone, Debug)]
pub struct Mapping {
    /// The addresses that it covers.
    pub range: Range<Address>,
    /// What is known of its bytes.
    pub content: Content,
    /// Where symbols, lines and unwind tables come from.
    pub module: Option<Module>,
}

impl Mapping {
    /// Makes a mapping of `bytes` at `start`, which belongs to no module.
    pub fn of_bytes(start: Address, bytes: Bytes) -> Self {
        let end = Address(start.0.saturating_add(bytes.len() as u64));
        Self { range: start..end, content: Content::Bytes(bytes.slice(..(end - start) as usize)), module: None }
    }

    /// Returns the part that lies within `range`, if any.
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

/// Mappings that are laid one over another. What shows of each is kept by its end address.
#[derive(Default)]
pub struct Layers(BTreeMap<Address, Mapping>);

impl Layers {
    /// Lays a mapping over the others, which lose whatever it covers.
    pub fn lay(&mut self, new: Mapping) {
        let covered: Vec<_> = self.within(&new.range).map(|old| old.range.end).collect();
        let covered: Vec<_> = covered.iter().filter_map(|end| self.0.remove(end)).collect();
        let before = covered.first().and_then(|old| old.clipped(Address(0)..new.range.start));
        let after = covered.last().and_then(|old| old.clipped(new.range.end..Address(u64::MAX)));
        let parts = before.into_iter().chain(after).chain([new]).filter(|part| !part.range.is_empty());
        self.0.extend(parts.map(|part| (part.range.end, part)));
    }

    /// Returns what shows of each mapping, in order of address.
    pub(super) fn into_mappings(self) -> Vec<Mapping> {
        self.0.into_values().collect()
    }

    /// Returns the mappings that show within `range`, in order of address.
    pub fn within(&self, range: &Range<Address>) -> impl Iterator<Item = &Mapping> {
        let later = self.0.range((Bound::Excluded(range.start), Bound::Unbounded)).map(|(_, mapping)| mapping);
        later.take_while(|mapping| mapping.range.start < range.end && !range.is_empty())
    }
}

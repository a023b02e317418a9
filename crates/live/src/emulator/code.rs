//! The program's code: the ELF files that it has mapped, and over them the opcodes that QEMU has really run.
//!
//! Every block is compared with this before it is traced, so it does not matter how the code came to change.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_image::{AddressSpace, Image, Mapping, Module, map_file};

/// The program's code as it is now.
pub struct GuestCode {
    files: Arc<AddressSpace>,
    /// The halfwords of code that have run and are not what a file says.
    patches: BTreeMap<Address, u16>,
    /// The files with the patches over them. It is cached until either changes.
    space: Option<Arc<AddressSpace>>,
    generation: u64,
}

impl GuestCode {
    pub fn new(modules: &[Module]) -> Self {
        let files = AddressSpace::new(modules.iter().flat_map(Module::mappings));
        Self { files, patches: BTreeMap::new(), space: None, generation: 1 }
    }

    /// Returns a number that changes whenever something that was known is forgotten. It is never zero.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Returns the ELF files alone, without what the program has generated or patched.
    pub fn files(&self) -> &AddressSpace {
        &self.files
    }

    pub fn space(&mut self) -> Arc<AddressSpace> {
        let space = self.space.take().unwrap_or_else(|| {
            let patches: Vec<_> = self.patches.iter().collect();
            let runs = patches.chunk_by(|(a, _), (b, _)| **a + 2 == **b).map(|run| {
                let bytes: Vec<u8> = run.iter().flat_map(|(_, opcode)| opcode.to_le_bytes()).collect();
                Mapping { module: self.files.module(*run[0].0).cloned(), ..Mapping::of_bytes(*run[0].0, bytes.into()) }
            });
            self.in_load_order(self.files.mappings().iter().cloned().chain(runs).collect())
        });
        self.space.insert(space).clone()
    }

    /// Whether earlier trace may have run other opcodes here.
    pub fn contradicts(&self, start: Address, opcodes: &[u16]) -> bool {
        addressed(start, opcodes).any(|(address, opcode)| self.halfword(address).is_some_and(|old| old != opcode))
    }

    /// Notes that these opcodes are about to run. If they contradict the old ones, the chunk must be cut first.
    pub fn learn(&mut self, start: Address, opcodes: &[u16]) {
        if self.contradicts(start, opcodes) {
            self.forget();
        }
        for (address, opcode) in addressed(start, opcodes) {
            if self.halfword(address) != Some(opcode) {
                self.patches.insert(address, opcode);
                self.space = None;
            }
        }
    }

    /// Whether any code or constant is known in `range`.
    pub fn overlaps(&self, range: &Range<Address>) -> bool {
        let in_file = |mapping: &Mapping| mapping.range.start < range.end && range.start < mapping.range.end;
        self.files.mappings().iter().any(in_file)
            || self.patches.range(range.start..).next().is_some_and(|(address, _)| *address < range.end)
    }

    pub fn unmap(&mut self, range: &Range<Address>) {
        let outside = [Address(0)..range.start, range.end..Address(u64::MAX)];
        let mappings = self.files.mappings().iter();
        let kept = mappings.flat_map(|mapping| outside.iter().filter_map(|part| mapping.clipped(part.clone())));
        self.files = self.in_load_order(kept.collect());
        self.patches.retain(|address, _| !range.contains(address));
        self.forget();
    }

    pub fn map(&mut self, module: &Module) {
        self.files = self.in_load_order(self.files.mappings().iter().cloned().chain(module.mappings()).collect());
        self.forget();
    }

    /// Whether mapping the file named `path` at `address` is a loader filling in a module that we already have.
    pub fn is_part_of_module(&self, address: Address, path: &Path) -> bool {
        self.files.modules().iter().any(|module| module.image.path == path && module.range().contains(&address))
    }

    /// Returns the module that an executable mapping of `file` belongs to, if it is an ELF file. `path` is its name.
    pub fn module(&self, address: Address, offset: u64, file: &Path, path: &Path) -> Option<Module> {
        let bytes = map_file(file).ok()?;
        let mut images = self.files.modules().iter().map(|module| &module.image);
        let image = match images.find(|image| image.path == path && image.bytes == bytes) {
            Some(image) => image.clone(),
            None => Arc::new(Image::parse(path.into(), bytes).ok()?),
        };
        Some(Module { bias: image.bias_for(address, offset)?, image })
    }

    /// Builds a space whose modules keep their present order. A space lists its modules in the order of its layers, and
    /// the program must stay first.
    fn in_load_order(&self, mut layers: Vec<Mapping>) -> Arc<AddressSpace> {
        let position = |mapping: &Mapping| self.files.modules().iter().position(|m| mapping.module.as_ref() == Some(m));
        layers.sort_by_cached_key(|mapping| position(mapping).unwrap_or(usize::MAX));
        AddressSpace::new(layers)
    }

    pub fn halfword(&self, address: Address) -> Option<u16> {
        self.patches
            .get(&address)
            .copied()
            .or_else(|| self.files.bytes_at(address).first_chunk().copied().map(u16::from_le_bytes))
    }

    /// Starts a new generation. Generated code is learnt again as it runs, so that each version holds little more than
    /// its own trace needs.
    fn forget(&mut self) {
        self.patches.retain(|address, _| self.files.mapping(*address).is_some());
        self.space = None;
        self.generation += 1;
    }
}

fn addressed(start: Address, opcodes: &[u16]) -> impl Iterator<Item = (Address, u16)> {
    opcodes.iter().enumerate().map(move |(index, &opcode)| (start + 2 * index as u64, opcode))
}

//! Function symbols, by address.

use std::borrow::Cow;
use std::ops::Range;

use etmdb_core::Address;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, SectionFlags, SymbolKind, elf};

use super::demangle::demangle;

/// A function in an address space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function<'a> {
    /// The addresses of its code.
    pub range: Range<Address>,
    pub(super) symbol: &'a str,
}

impl<'a> Function<'a> {
    /// Returns the name as its language writes it.
    pub fn name(&self) -> Cow<'a, str> {
        match self.symbol.strip_suffix("@plt") {
            Some(target) => format!("{}@plt", demangle(target)).into(),
            None => demangle(self.symbol),
        }
    }
}

#[derive(Debug)]
pub(super) struct Symbol {
    pub range: Range<u64>,
    pub name: Box<str>,
}

/// The function symbols of a file, sorted by address, with one name to an address.
#[derive(Debug, Default)]
pub(super) struct Symbols(Vec<Symbol>);

impl Symbols {
    /// Reads the symbols of a file and of its debug file, whose sizes add up to `size`. Damaged symbols could each have
    /// a name as long as that, and then none is kept.
    pub fn read<'a>(file: &object::File<'a>, debug_file: Option<&object::File<'a>>, size: usize) -> Self {
        let (mut found, mut room) = (Vec::new(), size.saturating_mul(16));
        let separate = debug_file.into_iter().flat_map(|debug| debug.symbols().map(move |symbol| (debug, symbol)));
        for (owner, symbol) in file.symbols().chain(file.dynamic_symbols()).map(|symbol| (file, symbol)).chain(separate)
        {
            let Some(section) = symbol.section_index().and_then(|index| owner.section_by_index(index).ok()) else {
                continue;
            };
            // In a debug file, sections of code are empty but keep their flags.
            let is_code = matches!(section.flags(), SectionFlags::Elf { sh_flags, .. } if sh_flags.contains(elf::SHF_EXECINSTR))
                && matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Label | SymbolKind::Unknown);
            let name = symbol.name().unwrap_or_default();
            let Some(rest) = room.checked_sub(name.len()) else { return Self::default() };
            room = rest;
            // `$x` and `$d` are mapping symbols, which mark code and data rather than name them.
            if !is_code || name.is_empty() || name.starts_with('$') {
                continue;
            }
            // Bit 0 of a 32-bit Arm function's address says that it is T32 code.
            let start = symbol.address() & !u64::from(file.architecture() == object::Architecture::Arm);
            // An assembler label has no size: it lasts until the next symbol or the end of its section.
            let end = match symbol.size() {
                0 => section.address().saturating_add(section.size()),
                size => start.saturating_add(size),
            };
            // Of several aliases, prefer a sized, global one with the plainest name.
            let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
            let rank = (symbol.size() == 0, underscores, !symbol.is_global(), name.len());
            found.push((rank, Symbol { range: start..end, name: name.into() }));
        }
        found.extend(plt_entries(file, room).into_iter().flatten().map(|symbol| ((false, 0, false, 0), symbol)));
        found.sort_by_key(|(rank, symbol)| (symbol.range.start, *rank));

        let mut symbols: Vec<Symbol> = Vec::with_capacity(found.len());
        let mut sized_end = 0;
        for ((is_label, ..), symbol) in found {
            let last = symbols.last_mut();
            if last.as_ref().is_some_and(|last| last.range.start == symbol.range.start) {
                continue;
            }
            if is_label && symbol.range.start < sized_end {
                continue;
            }
            if let Some(last) = last {
                last.range.end = last.range.end.min(symbol.range.start);
            }
            if !is_label {
                sized_end = symbol.range.end;
            }
            symbols.push(symbol);
        }
        Self(symbols)
    }

    /// Returns the symbols with this name, which may leave out a C++ function's parameters, and a suffix such as
    /// `.cold`.
    pub fn named(&self, name: &str) -> impl Iterator<Item = &Symbol> {
        let is_it =
            move |own: &str| own.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(['(', '.']));
        self.0.iter().filter(move |symbol| !symbol.name.ends_with("@plt") && is_it(&demangle(&symbol.name)))
    }

    pub fn at(&self, address: u64) -> Option<&Symbol> {
        let after = self.0.partition_point(|symbol| symbol.range.start <= address);
        self.0[..after].last().filter(|symbol| symbol.range.contains(&address))
    }
}

/// Names the A64 PLT entries `target@plt`, as debuggers do.
/// They follow a 32-byte header, in the order of their relocations.
fn plt_entries(file: &object::File<'_>, mut room_for_names: usize) -> Option<Vec<Symbol>> {
    type Rela = elf::Rela64<LittleEndian>;
    const HEADER: u64 = 32;
    if file.architecture() != object::Architecture::Aarch64 {
        return None;
    }
    let plt = file.section_by_name(".plt")?;
    let table = file.dynamic_symbol_table()?;
    let relocations = file.section_by_name(".rela.plt")?.data().ok()?;
    let count = relocations.len() / size_of::<Rela>();
    let is_slot = |relocation: &&Rela| {
        [elf::R_AARCH64_JUMP_SLOT, elf::R_AARCH64_IRELATIVE].contains(&relocation.r_type(LittleEndian, false))
    };
    let slots: Vec<_> = object::slice_from_bytes::<Rela>(relocations, count).ok()?.0.iter().filter(is_slot).collect();
    // Entries are 16 bytes, or 24 with branch protection. A TLS descriptor stub may follow them.
    let room = plt.size().checked_sub(HEADER)?;
    let has_stub = slots.len() * size_of::<Rela>() < relocations.len();
    let fits = |size: u64| [0, 32 * u64::from(has_stub)].iter().any(|stub| size * slots.len() as u64 + stub == room);
    let size = [16, 24].into_iter().find(|&size| fits(size))?;
    let entries = slots.iter().zip(0..).filter_map(|(slot, index)| {
        let name =
            table.symbol_by_index(object::SymbolIndex(slot.r_sym(LittleEndian, false) as usize)).ok()?.name().ok()?;
        room_for_names = room_for_names.checked_sub(name.len())?;
        let start = plt.address().checked_add(HEADER + index * size)?;
        Some(Symbol { range: start..start.checked_add(size)?, name: format!("{name}@plt").into() })
    });
    Some(entries.collect())
}

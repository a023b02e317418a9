//! The functions of the allocators that are known, by their symbols.

use std::collections::{BTreeMap, HashSet};

use etmdb_core::Address;
use etmdb_image::Module;

/// What a function does, and which of its arguments say so. A block that it takes is always the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allocator {
    /// It returns a new block.
    Allocate(Size),
    /// It stores the address of a new block where its first argument points, and returns zero.
    AllocateInto(Size),
    /// It returns a block with the contents of the old one, which may be the same.
    Reallocate(Size),
    Release,
}

/// The arguments that give the size of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Size {
    Argument(usize),
    /// The product of this argument and the next.
    Product(usize),
}

impl Size {
    pub fn of(self, arguments: &[Option<u64>; 4]) -> Option<u64> {
        match self {
            Self::Argument(index) => arguments[index],
            Self::Product(index) => Some(arguments[index]?.saturating_mul(arguments[index + 1]?)),
        }
    }
}

impl Allocator {
    /// Returns the function that has this mangled name.
    fn named(symbol: &str) -> Option<Self> {
        use Size::{Argument, Product};
        if let Some(operator) = symbol.strip_prefix("_Z") {
            // The placement forms take a `void *` more, and do nothing.
            let is_new = ["nwm", "nam"].iter().any(|name| operator.starts_with(name)) && !operator.ends_with("Pv");
            let is_delete = ["dlPv", "daPv"].iter().any(|name| operator.starts_with(name)) && !operator.ends_with("S_");
            // A cold part of a function is entered from within it.
            return match (is_new, is_delete) {
                _ if operator.contains('.') => None,
                (true, _) => Some(Self::Allocate(Argument(0))),
                _ => is_delete.then_some(Self::Release),
            };
        }
        let name = match symbol.rfind("__rust_") {
            Some(start) => &symbol[start..],
            None => {
                ["je_", "_rjem_", "__libc_"].iter().find_map(|prefix| symbol.strip_prefix(prefix)).unwrap_or(symbol)
            }
        };
        Some(match name {
            "malloc" | "valloc" | "mallocx" | "__rust_alloc" | "__rust_alloc_zeroed" => Self::Allocate(Argument(0)),
            "calloc" => Self::Allocate(Product(0)),
            "aligned_alloc" | "memalign" => Self::Allocate(Argument(1)),
            "posix_memalign" => Self::AllocateInto(Argument(2)),
            "realloc" | "rallocx" => Self::Reallocate(Argument(1)),
            "reallocarray" => Self::Reallocate(Product(1)),
            "__rust_realloc" => Self::Reallocate(Argument(3)),
            "free" | "free_sized" | "dallocx" | "sdallocx" | "__rust_dealloc" => Self::Release,
            _ => return None,
        })
    }

    /// Returns the allocators' functions in some modules, by their addresses.
    pub fn all_in<'a>(modules: impl Iterator<Item = &'a Module>) -> BTreeMap<Address, Self> {
        let (mut seen, mut all) = (HashSet::new(), BTreeMap::new());
        for module in modules.filter(|module| seen.insert(module.key())) {
            let found = module.image.find_functions(Self::named);
            all.extend(found.into_iter().map(|(address, function)| (module.loaded(address), function)));
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placement_operators_and_other_programs_functions_are_no_allocators() {
        for symbol in
            ["_ZnwmPv", "_ZdlPvS_", "_Znwm.cold", "_ZN4Pool6mallocEm", "xmalloc", "__rust_alloc_error_handler"]
        {
            assert_eq!(Allocator::named(symbol), None, "{symbol}");
        }
        for symbol in
            ["_ZnwmSt11align_val_t", "_ZnamRKSt9nothrow_t", "_rjem_mallocx", "_RNvCs1_7___rustc12___rust_alloc"]
        {
            assert_eq!(Allocator::named(symbol), Some(Allocator::Allocate(Size::Argument(0))), "{symbol}");
        }
    }
}

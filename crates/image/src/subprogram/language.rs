//! The language that some code was written in.

use etmdb_core::Address;
use gimli::{AttributeValue, DwLang};

use crate::Module;

/// Whether DWARF says that the code at an address is in a language whose variables cannot be references.
pub fn lacks_references(module: &Module, address: Address) -> bool {
    use gimli::{DW_LANG_C, DW_LANG_C11, DW_LANG_C17, DW_LANG_C89, DW_LANG_C99, DW_LANG_Go, DW_LANG_Rust};
    // Rust's references are described as pointers.
    let languages = [DW_LANG_C, DW_LANG_C89, DW_LANG_C99, DW_LANG_C11, DW_LANG_C17, DW_LANG_Go, DW_LANG_Rust];
    language(module, address).is_some_and(|language| languages.contains(&language))
}

fn language(module: &Module, address: Address) -> Option<DwLang> {
    let context = module.image.lines()?.context()?;
    let unit = context.find_dwarf_and_unit(module.linked(address)).skip_all_loads()?;
    match unit.entries_tree(None).ok()?.root().ok()?.entry().attr_value(gimli::DW_AT_language)? {
        AttributeValue::Language(language) => Some(language),
        _ => None,
    }
}

//! Code, symbols and lines of ELF files, and the address spaces that they are mapped into.

mod address;
mod elf;
mod file;
mod lines;
mod space;
mod symbols;

pub use address::Address;
pub use elf::{Image, ImageError};
pub use file::map_file;
pub use lines::SourceLine;
pub use space::{AddressSpace, Content, Mapping, Module};
pub use symbols::Function;

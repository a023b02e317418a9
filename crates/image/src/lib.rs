//! Code, symbols and lines of ELF files, and the address spaces that they are mapped into.

mod append;
mod append32;
mod area;
pub mod auxv;
mod demangle;
mod elf;
mod exidx;
mod file;
mod lines;
mod mapping;
mod sections;
mod space;
pub mod subprogram;
mod symbols;
mod unwind;

pub use area::{Area, Keep};
pub use elf::{Image, Segment, hex};
pub use exidx::ArmRow;
pub use file::{map_file, map_open_file, report_shrunken_files};
pub use lines::SourceLine;
pub use mapping::{Content, Layers, Mapping, Module};
pub use space::AddressSpace;
pub use symbols::Function;
pub use unwind::{Saved, UnwindRow};

//! Code, symbols, lines and unwind tables of ELF files, and the address spaces that they are mapped into.
//!
//! [`Image::open`] reads one ELF file. A [`Module`] is an image at its load address, and gives the [`Mapping`]s from
//! which [`AddressSpace::new`] makes an address space. That answers every question about an address: its bytes, its
//! function, its source line and its unwind rules.
//!
//! - An address space never changes. When a program's code does, the caller makes a new space, with a new version.
//! - A module maps only code and constants. The file's value of a variable is not its value in the past.
//! - An [`Address`](etmdb_core::Address) is where something is loaded. A bare `u64` address is a link-time address.
//! - Symbols, lines and unwind tables are read on first use. Where they are absent or damaged, a look-up finds nothing.
//!   Only opening a file fails, with an [`ImageError`].

#![deny(missing_docs)]

pub mod apk;
mod append32;
mod append64;
mod area;
pub mod auxv;
mod demangle;
mod error;
mod file;
mod headers;
mod image;
mod lines;
mod mapping;
mod sections;
mod space;
pub mod subprogram;
mod symbols;
mod unwind;

pub use area::{Area, CoreContents};
pub use error::ImageError;
pub use file::{map_file, map_open_file, report_shrunken_files};
pub use headers::{Headers, LoadSegment};
pub use image::{Image, hex};
pub use lines::SourceLine;
pub use mapping::{Content, Layers, Mapping, Module};
pub use space::AddressSpace;
pub use symbols::Function;
pub use unwind::{ArmRow, Saved, UnwindRow};

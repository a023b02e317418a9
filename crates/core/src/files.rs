//! The files of a process.

use std::io::{Read, Seek};
use std::path::PathBuf;

/// A shared library, in the terms of the dynamic linker's `struct link_map`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Library {
    /// The name by which the process knows it.
    pub path: PathBuf,
    /// The address of the `link_map`, or any value that is unique to the library.
    pub link_map: u64,
    /// `l_addr`: the load address minus the link-time address.
    pub bias: u64,
    /// `l_ld`: the address of the dynamic section.
    pub dynamic: u64,
}

/// The loaded shared libraries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LibraryList {
    /// The address of the program's own `link_map`, where there is one.
    pub main_link_map: Option<u64>,
    /// The libraries, in load order.
    pub libraries: Vec<Library>,
}

/// A file of the traced machine that a debugger has opened for reading.
pub trait OpenFile: Read + Seek {}

impl<T: Read + Seek> OpenFile for T {}

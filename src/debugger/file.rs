//! What GDB needs to be told of a program that is known only from a file.

use std::collections::BTreeMap;

use gdbstub_target::ThreadId;

use crate::capture::Capture;
use crate::image::{AddressSpace, Module};

pub struct Recorded {
    pub(super) description: String,
    pub(super) thread_names: BTreeMap<ThreadId, String>,
    pub(super) program: Option<Module>,
}

impl Recorded {
    pub fn new(capture: Capture) -> Self {
        Self { description: capture.description, thread_names: capture.thread_names, program: capture.program }
    }

    /// The dynamic linker, among the modules of `space`.
    pub(super) fn interpreter<'a>(&self, space: &'a AddressSpace) -> Option<&'a Module> {
        let program = self.program.as_ref().filter(|program| program.image.headers.interpreter.is_some())?;
        let is_linker = |module: &&Module| {
            ["_rtld_global", "_dl_debug_state", "rtld_db_dlactivity"]
                .iter()
                .any(|name| module.image.symbol_address(name).is_some())
        };
        space.modules().iter().filter(|&module| module != program).find(is_linker)
    }

    /// GDB places a position-independent program by AT_ENTRY, and finds the dynamic linker by AT_BASE.
    pub(super) fn auxv(&self, space: &AddressSpace) -> Vec<u8> {
        const AT_BASE: u64 = 7;
        const AT_ENTRY: u64 = 9;
        let entry = self.program.as_ref().map(|program| [AT_ENTRY, program.entry().0]);
        let base = self.interpreter(space).map(|linker| [AT_BASE, linker.bias]);
        entry.into_iter().chain(base).chain([[0, 0]]).flatten().flat_map(u64::to_le_bytes).collect()
    }
}

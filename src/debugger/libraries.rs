//! The program's files as GDB sees them, which in the past include libraries that have since been unloaded.

use std::collections::HashMap;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use etmdb_core::{Address, Breakpoint, Library, LibraryList, OpenFile, ThreadId};
use etmdb_image::{AddressSpace, Module};
use gdbstub_target::Result;

use super::replay::site;
use super::{Debugger, Subject};

/// What the dynamic linker of a live process has said of each library, by its file and its bias.
///
/// The linker's name may be a link, or lie in a sysroot. GDB takes a library under another name for a new one, and drops
/// the symbols and breakpoints that it had. So these outlast the library and the process.
#[derive(Default)]
pub(super) struct LinkMapEntries(HashMap<(PathBuf, u64), Library>);

impl LinkMapEntries {
    fn note(&mut self, list: &LibraryList, code: &AddressSpace) {
        for library in &list.libraries {
            if let Some(module) = module_of(library, code) {
                self.0.insert((module.image.path.clone(), module.bias), library.clone());
            }
        }
    }

    fn get(&self, module: &Module) -> Option<&Library> {
        self.0.get(&(module.image.path.clone(), module.bias))
    }

    /// Returns the entry for a library that has been unloaded. Its link map may since have become another's.
    fn unloaded(&self, module: &Module) -> Library {
        match self.get(module) {
            Some(Library { path, .. }) if path.is_absolute() => Library { path: path.clone(), ..library(module) },
            _ => library(module),
        }
    }
}

impl Debugger {
    /// The code at the end of the thread's history.
    pub(super) fn latest_code(&mut self, thread: ThreadId) -> Arc<AddressSpace> {
        match &mut self.subject {
            Subject::Live(live) => live.process.code(),
            Subject::File(file) => file.code(&self.histories, thread),
        }
    }

    /// Whether GDB must read the library list again before it meets the code of `space`.
    pub(super) fn needs_libraries_for(&mut self, thread: ThreadId, space: &AddressSpace) -> bool {
        self.needs_modules(thread, space.modules().to_vec())
    }

    /// The same, for every library that any thread ran with. Of two in one place, the later is kept.
    pub(super) fn needs_all_libraries(&mut self, thread: ThreadId) -> bool {
        let mut modules: Vec<Module> = Vec::new();
        for module in self.histories.iter().flat_map(|(_, history)| history.spaces()).flat_map(|space| space.modules())
        {
            if !modules.contains(module) {
                modules.retain(|earlier| !overlaps(earlier, module));
                modules.push(module.clone());
            }
        }
        self.needs_modules(thread, modules)
    }

    fn needs_modules(&mut self, thread: ThreadId, modules: Vec<Module>) -> bool {
        let latest = self.latest_code(thread);
        let is_gone = |module: &Module| !latest.modules().iter().any(|now| is_same(module, now));
        let gone: Vec<Module> = modules.into_iter().filter(is_gone).collect();
        let changed = gone != self.client.past_libraries;
        self.client.past_libraries = gone;
        changed
    }

    pub(super) fn library_list(&mut self) -> Result<LibraryList> {
        let latest = self.latest_code(self.current);
        let mut list = match &mut self.subject {
            Subject::Live(live) => {
                let list = live.process.libraries().map_err(super::refused)?;
                self.link_map_entries.note(&list, &latest);
                list
            }
            Subject::File(file) => {
                let libraries = latest.modules().iter().filter(|&module| Some(module) != file.program.as_ref());
                let entry = |module| self.link_map_entries.get(module).cloned().unwrap_or_else(|| library(module));
                file.with_link_maps(libraries.map(entry).collect())
            }
        };
        // What was loaded later in the same place gives way.
        let is_hidden = |module: &Module| self.client.past_libraries.iter().any(|past| overlaps(module, past));
        list.libraries.retain(|library| !module_of(library, &latest).is_some_and(is_hidden));
        list.libraries.extend(self.client.past_libraries.iter().map(|module| self.link_map_entries.unloaded(module)));
        let is_listed =
            |module: &&Module| list.libraries.iter().any(|library| module.range().contains(&Address(library.dynamic)));
        let listed = latest.modules().iter().filter(|module| is_listed(module) && !is_hidden(module));
        self.note_listed(listed.chain(&self.client.past_libraries).cloned().collect());
        Ok(list)
    }

    /// GDB takes the breakpoints in a library to have gone with it, and does not ask to remove them.
    fn note_listed(&mut self, listed: Vec<Module>) {
        let mut gone = std::mem::replace(&mut self.client.libraries, listed);
        gone.retain(|old| !self.client.libraries.iter().any(|module| is_same(old, module)));
        let is_gone = |breakpoint: &Breakpoint| {
            site(breakpoint).is_some_and(|site| gone.iter().any(|module| module.range().contains(&Address(site))))
        };
        self.client.breakpoints.retain(|breakpoint| !is_gone(breakpoint));
        if self.positions.is_empty() && !gone.is_empty() {
            self.plant_breakpoints();
        }
    }

    /// A replay serves the recording's own images and nothing else.
    pub(super) fn open(&mut self, path: &Path) -> Result<Box<dyn OpenFile>> {
        let latest = self.latest_code(self.current);
        if let Subject::File(file) = &self.subject
            && let Some(bytes) = file.auxiliary_file(path, latest.modules().iter().chain(&self.client.past_libraries))
        {
            return Ok(Box::new(Cursor::new(bytes)));
        }
        let named = |module: &&Module| {
            gdb_name(module) == path || self.link_map_entries.get(module).is_some_and(|entry| entry.path == path)
        };
        let module = match (&mut self.subject, self.client.past_libraries.iter().find(named)) {
            (_, Some(past)) => Some(past),
            (Subject::Live(live), None) => return live.process.open_file(path).map_err(super::refused),
            // GDB opens the dynamic linker by the name that the program has for it.
            (Subject::File(file), None) => match &file.program {
                Some(program) if program.image.headers.interpreter.as_deref() == Some(path) => {
                    // Going backwards, GDB never stops inside the file that it knows as the linker. A history with
                    // nothing else in it could not be stepped.
                    let history = self.histories.get(self.current);
                    file.interpreter(&latest)
                        .filter(|linker| !history.is_some_and(|history| history.stays_within(&linker.range())))
                }
                program => program.iter().chain(latest.modules()).find(named),
            },
        };
        let module = match (module, &mut self.ended) {
            (Some(module), _) => module,
            // A process that has ended leaves its debug files where they were, but not its number.
            (None, Some((live, _))) if !path.starts_with("/proc") => {
                return live.process.open_file(path).map_err(super::refused);
            }
            (None, _) => return Err(std::io::Error::from(std::io::ErrorKind::NotFound).into()),
        };
        if module.bias != 0 && !module.image.headers.relocatable {
            // A kernel moves itself whatever its header says, but GDB moves only a file of type ET_DYN.
            let bytes = &module.image.bytes;
            return Ok(Box::new(Cursor::new([&bytes[..16], &[3], &bytes[17..]].concat())));
        }
        Ok(Box::new(Cursor::new(module.image.bytes.clone())))
    }

    /// Reads a symbolic link. With no process there are none, but GDB 16 goes by the error to see if a file exists.
    pub(super) fn link_target(&mut self, path: &Path) -> Result<PathBuf> {
        if let Subject::Live(live) = &mut self.subject {
            return live.process.read_link(path).map_err(super::refused);
        }
        self.open(path)?;
        Err(std::io::Error::from_raw_os_error(libc::EINVAL).into())
    }
}

/// GDB fetches a file from the server only if its name is absolute.
pub(super) fn gdb_name(module: &Module) -> PathBuf {
    Path::new("/").join(&module.image.path)
}

fn module_of<'a>(library: &Library, code: &'a AddressSpace) -> Option<&'a Module> {
    code.modules().iter().find(|module| module.range().contains(&Address(library.dynamic)))
}

fn library(module: &Module) -> Library {
    let dynamic = module.image.headers.dynamic.unwrap_or(0).wrapping_add(module.bias);
    Library { path: gdb_name(module), link_map: module.range().start.0, bias: module.bias, dynamic }
}

pub(super) fn is_same(a: &Module, b: &Module) -> bool {
    a.bias == b.bias && a.image.path == b.image.path
}

pub(super) fn overlaps(a: &Module, b: &Module) -> bool {
    a.range().start < b.range().end && b.range().start < a.range().end
}

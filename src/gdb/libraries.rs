//! The library list that GDB sees, which in the past includes libraries that have since been unloaded.

use etmdb_core::{Address, LibraryList, ThreadId};
use etmdb_image::{AddressSpace, Module};
use gdbstub_target::Result;

use super::modules::{is_same, module_of, overlaps};
use super::session::Session;

/// The libraries that one GDB knows of.
#[derive(Default)]
pub struct Libraries {
    /// The libraries that it was last told of.
    listed: Vec<Module>,
    /// The libraries that are loaded only in the past, and that it is told of for that reason.
    past: Vec<Module>,
}

impl Libraries {
    /// Returns the libraries that are loaded only in the past.
    pub fn past(&self) -> &[Module] {
        &self.past
    }

    /// Takes those out of the list. Returns whether there were any, so that GDB must read it again.
    pub fn return_to_present(&mut self) -> bool {
        let had_any = !self.past.is_empty();
        self.past.clear();
        had_any
    }

    pub fn note_exec(&mut self) {
        self.listed.clear();
    }

    /// Makes the list suit the code of `space`. Returns whether GDB must read it again before it meets that code.
    pub fn suit(&mut self, session: &mut Session, thread: ThreadId, space: &AddressSpace) -> bool {
        self.suit_modules(session, thread, space.modules().to_vec())
    }

    /// Does the same for every library that any thread ran with. Of two in one place, the later is kept.
    pub fn suit_all_history(&mut self, session: &mut Session, thread: ThreadId) -> bool {
        let mut modules: Vec<Module> = Vec::new();
        let spaces = session.histories().iter().flat_map(|(_, history)| history.spaces());
        for module in spaces.flat_map(|space| space.modules()) {
            if !modules.contains(module) {
                modules.retain(|earlier| !overlaps(earlier, module));
                modules.push(module.clone());
            }
        }
        self.suit_modules(session, thread, modules)
    }

    fn suit_modules(&mut self, session: &mut Session, thread: ThreadId, mut modules: Vec<Module>) -> bool {
        let latest = session.latest_code(thread);
        modules.retain(|module| !latest.modules().iter().any(|now| is_same(module, now)));
        let has_changed = modules != self.past;
        self.past = modules;
        has_changed
    }

    /// Returns the list, for GDB to read.
    pub fn list(&mut self, session: &mut Session) -> Result<LibraryList> {
        let latest = session.latest_code(session.current());
        let mut list = session.libraries(&latest)?;
        // What was loaded later in the same place gives way.
        let is_hidden = |module: &Module| self.past.iter().any(|past| overlaps(module, past));
        list.libraries.retain(|library| !module_of(library, &latest).is_some_and(is_hidden));
        list.libraries.extend(self.past.iter().map(|module| session.link_map_entries().unloaded(module)));
        let is_listed =
            |module: &Module| list.libraries.iter().any(|library| module.range().contains(&Address(library.dynamic)));
        let listed = latest.modules().iter().filter(|module| is_listed(module) && !is_hidden(module));
        self.note_listed(session, listed.chain(&self.past).cloned().collect());
        Ok(list)
    }

    /// Drops the breakpoints in the libraries that are no longer listed. GDB takes them to have gone with the library,
    /// and does not ask to remove them.
    fn note_listed(&mut self, session: &mut Session, listed: Vec<Module>) {
        let mut gone = std::mem::replace(&mut self.listed, listed);
        gone.retain(|old| !self.listed.iter().any(|module| is_same(old, module)));
        if !gone.is_empty() {
            session.edit_breakpoints().remove_sites(|site| gone.iter().any(|module| module.range().contains(&site)));
        }
    }
}

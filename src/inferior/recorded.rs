//! A process that is known only from files, or from the history that it has left.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_capture::{Capture, Core};
use etmdb_core::{Address, Architecture, Library, LibraryList, Registers, Stop, Thread, ThreadId, aarch64};
use etmdb_history::{Histories, History};
use etmdb_image::auxv::{AT_BASE, AT_ENTRY};
use etmdb_image::{AddressSpace, Module, hex};
use etmdb_live::{Error, Result, link_map};
use etmdb_values::Evidence;

use super::live::LiveProcess;
use crate::report::doubts;

/// One process of an input, or what is left of a live one that has ended.
pub struct RecordedProcess {
    description: String,
    doubts: Vec<String>,
    pid: u32,
    threads: Vec<Thread>,
    program: Option<Module>,
    end: Option<Stop>,
    evidence: Evidence,
    has_real_threads: bool,
    core: Option<Core>,
    architecture: Architecture,
    /// The code at the end.
    code: Arc<AddressSpace>,
}

impl RecordedProcess {
    /// Takes one process of an input.
    ///
    /// `histories` holds the threads of one process, of which `current` is the one to start in.
    pub fn new(capture: &Capture, histories: &Histories, current: ThreadId) -> Self {
        let evidence = Evidence::of_file(capture, histories, current);
        let doubts = doubts(capture);
        let Capture { description, thread_names, processes, programs, program, core, end, .. } = capture;
        let pid = core.as_ref().map(|core| core.pid).or(processes.get(&current).copied()).unwrap_or(1);
        let ran = histories.iter().filter(|(_, history)| history.instructions() > 0).map(|(id, _)| id);
        let in_core = core.iter().flat_map(|core| &core.threads).map(|(id, _)| *id);
        let thread = |id| Thread { id, name: thread_names.get(&id).cloned().unwrap_or_default() };
        let mut threads: Vec<_> = ran.chain(in_core).collect::<BTreeSet<_>>().into_iter().map(thread).collect();
        // The thread of interest is thread 1, as it is when a debugger opens a core.
        threads.sort_by_key(|thread| thread.id != current);

        let code = histories.latest_code(current);
        // Where sources stand for threads, the process is not known.
        let is_own = |module: &&Module| match programs.get(&pid) {
            Some(path) if !processes.is_empty() => module.image.path == *path,
            _ => programs.values().any(|path| module.image.path == *path),
        };
        let own = code.modules().iter().find(is_own);
        let ran_as_32_bit = || histories.get(current).is_some_and(|history| history.is_aarch32());
        let is_aarch32 = match (&core, own) {
            (Some(core), _) => core.class.architecture().is_aarch32(),
            // The trace of a 32-bit process may include a 64-bit kernel.
            (None, Some(program)) => program.image.headers.architecture == object::Architecture::Arm,
            (None, None) => ran_as_32_bit(),
        };
        let masks = core.as_ref().and_then(|core| core.threads[0].1.get(aarch64::PAUTH_CMASK));
        let architecture = architecture(is_aarch32, masks.is_some());
        let program = own.or(program.as_ref()).cloned();
        let has_real_threads = !processes.is_empty();
        Self {
            description: description.clone(),
            doubts,
            pid,
            threads,
            program,
            end: *end,
            evidence,
            has_real_threads,
            core: core.clone(),
            architecture,
            code,
        }
    }

    /// Returns what is left of a live process that has ended. `history` is that of its last thread.
    pub(super) fn remains(live: &LiveProcess, threads: Vec<Thread>, history: &History) -> Self {
        let code = history.space_at(history.end()).cloned().unwrap_or_else(|| AddressSpace::new([]));
        let source = live.recording().map_or("", |setup| &setup.source);
        Self {
            description: format!("{source}. The process has ended"),
            pid: live.process().id(),
            threads,
            program: code.modules().iter().find(|module| Some(&*module.image.path) == live.program()).cloned(),
            architecture: architecture(live.process().architecture().is_aarch32(), false),
            code,
            ..Self::empty()
        }
    }

    /// Returns a process of which nothing is known.
    pub(super) fn empty() -> Self {
        Self {
            description: String::new(),
            doubts: Vec::new(),
            pid: 1,
            threads: Vec::new(),
            program: None,
            end: None,
            evidence: Evidence::default(),
            has_real_threads: true,
            core: None,
            architecture: architecture(false, false),
            code: AddressSpace::new([]),
        }
    }

    /// Returns where the trace came from, in words.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// Returns what is known against the code being the build that ran.
    pub fn doubts(&self) -> &[String] {
        &self.doubts
    }

    pub(super) fn pid(&self) -> u32 {
        self.pid
    }

    pub fn threads(&self) -> &[Thread] {
        &self.threads
    }

    /// Stops listing these threads.
    pub fn forget_threads(&mut self, gone: &[ThreadId]) {
        self.threads.retain(|thread| !gone.contains(&thread.id));
    }

    /// Returns false where each trace source stands for a thread, whatever ran on it.
    pub fn has_real_threads(&self) -> bool {
        self.has_real_threads
    }

    pub fn program(&self) -> Option<&Module> {
        self.program.as_ref()
    }

    /// Returns how the process ended, if the input says.
    pub fn end(&self) -> Option<Stop> {
        self.end
    }

    pub(super) fn evidence(&self) -> &Evidence {
        &self.evidence
    }

    pub(super) fn architecture(&self) -> Architecture {
        self.architecture
    }

    /// Returns the code at the end of a thread's history. A core speaks for all of its threads.
    pub(super) fn code(&self, thread: ThreadId, history: Option<&History>) -> Arc<AddressSpace> {
        if self.registers(thread).is_some() {
            return self.code.clone();
        }
        history.and_then(|history| history.space_at(history.end())).unwrap_or(&self.code).clone()
    }

    /// Returns the thread's registers in the core.
    pub fn registers(&self, thread: ThreadId) -> Option<&Registers> {
        self.core.as_ref()?.registers(thread)
    }

    pub(super) fn read_memory(&self, address: Address, buffer: &mut [u8]) -> usize {
        self.core.as_ref().map_or(0, |core| core.read(address, buffer, &self.code))
    }

    pub(super) fn signal_info(&self, thread: ThreadId) -> Result<Vec<u8>> {
        let core = self.core.as_ref().filter(|core| core.threads[0].0 == thread);
        core.and_then(|core| core.signal_info.clone()).ok_or(Error::Unsupported)
    }

    pub(super) fn thread_local_address(&self, thread: ThreadId, link_map: Address, offset: u64) -> Result<Address> {
        let (core, registers) = self.core.as_ref().zip(self.registers(thread)).ok_or(Error::Unsupported)?;
        let read = &mut |address, buffer: &mut [u8]| self.read_memory(address, buffer);
        let pointer = match registers.get_u64(self.architecture().thread_pointer()) {
            Some(pointer) => Address(pointer),
            None if self.architecture.is_aarch32() => link_map::thread_pointer(&core.auxv, &self.code, thread, read)?,
            None => return Err(Error::Unsupported),
        };
        link_map::thread_local_address(&core.auxv, &self.code, pointer, link_map, offset, read)
    }

    /// Gives libraries their real link maps, by which a client asks for thread-local storage, where the core has them.
    pub fn with_link_maps(&self, mut libraries: Vec<Library>) -> LibraryList {
        let read = &mut |address, buffer: &mut [u8]| self.read_memory(address, buffer);
        let real = self.core.as_ref().and_then(|core| link_map::libraries(&core.auxv, read).ok()).unwrap_or_default();
        for library in &mut libraries {
            let same = real.libraries.iter().find(|real| (real.bias, real.dynamic) == (library.bias, library.dynamic));
            library.link_map = same.unwrap_or(library).link_map;
        }
        LibraryList { main_link_map: real.main_link_map, libraries }
    }

    /// Returns a file that a client reads besides the images: a separate debug file, or the list of mappings.
    pub fn auxiliary_file<'a>(&self, path: &Path, mut modules: impl Iterator<Item = &'a Module>) -> Option<Bytes> {
        if path.starts_with("/proc") && path.ends_with("maps") {
            return Some(self.core.as_ref()?.maps().into());
        }
        modules.find_map(|Module { image, .. }| {
            let debug = image.debug_file.as_ref()?;
            let by_id = |id: &[u8]| Some(format!("{:02x}/{}.debug", id.first()?, hex(&id[1..])));
            let is_named = image.headers.build_id.as_deref().and_then(by_id).is_some_and(|name| path.ends_with(name))
                || path != image.path && image.debug_link().is_some_and(|(name, _)| path.ends_with(name));
            is_named.then(|| debug.clone())
        })
    }

    /// Returns the dynamic linker, among the modules of `space`.
    pub fn interpreter<'a>(&self, space: &'a AddressSpace) -> Option<&'a Module> {
        let program = self.program.as_ref().filter(|program| program.image.headers.interpreter.is_some())?;
        let is_linker = |module: &&Module| {
            ["_rtld_global", "_dl_debug_state", "rtld_db_dlactivity"]
                .iter()
                .any(|name| module.image.symbol_address(name).is_some())
        };
        space.modules().iter().filter(|&module| module != program).find(is_linker)
    }

    /// Returns the auxiliary vector that the input has, or else the least that a client needs: AT_ENTRY to place a
    /// position-independent program, and AT_BASE to find the dynamic linker.
    pub(super) fn auxv(&self, space: &AddressSpace) -> Vec<u8> {
        if let Some(core) = self.core.as_ref().filter(|core| !core.auxv.is_empty()) {
            return core.auxv.clone();
        } else if !self.evidence.auxv.is_empty() {
            return self.evidence.auxv.clone();
        }
        let entry = self.program.as_ref().map(|program| [AT_ENTRY, program.entry().0]);
        let base = self.interpreter(space).map(|linker| [AT_BASE, linker.bias]);
        let words = entry.into_iter().chain(base).chain([[0, 0]]).flatten();
        words.flat_map(|word| word.to_le_bytes().into_iter().take(self.architecture.pointer_size())).collect()
    }
}

fn architecture(is_aarch32: bool, pointer_authentication: bool) -> Architecture {
    if is_aarch32 { Architecture::Arm } else { Architecture::AArch64 { pointer_authentication } }
}

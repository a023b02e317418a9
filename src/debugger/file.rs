//! What GDB needs to be told of a program that is known only from files.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_capture::{Capture, Core};
use etmdb_core::{Address, Architecture, Library, LibraryList, Registers, Stop, StopReason, Thread, ThreadId, aarch64};
use etmdb_history::{Histories, History};
use etmdb_image::auxv::{AT_BASE, AT_ENTRY};
use etmdb_image::{AddressSpace, Module, hex};
use etmdb_live::link_map;
use etmdb_values::Evidence;
use gdbstub_target::{Error, Result};

use super::Live;
use crate::report::{SignalName, doubts};

/// One process of an input.
pub struct Recorded {
    pub(super) description: String,
    /// What is known against the code being the build that ran.
    pub(super) doubts: Vec<String>,
    pub(super) pid: u32,
    pub(super) threads: Vec<Thread>,
    pub(super) program: Option<Module>,
    pub(super) end: Option<Stop>,
    pub(super) evidence: Evidence,
    /// False where each trace source stands for a thread, whatever ran on it.
    pub(super) has_real_threads: bool,
    core: Option<Core>,
    is_32_bit: bool,
    /// The code at the end.
    code: Arc<AddressSpace>,
}

impl Recorded {
    /// `histories` holds the threads of one process, of which `current` is the one to start in.
    pub fn new(capture: Capture, histories: &Histories, current: ThreadId) -> Self {
        let evidence = Evidence::of_file(&capture, histories, current);
        let doubts = doubts(&capture);
        let Capture { description, thread_names, processes, programs, program, core, end, .. } = capture;
        let pid = core.as_ref().map(|core| core.pid).or(processes.get(&current).copied()).unwrap_or(1);
        let ran = histories.iter().filter(|(_, history)| history.instructions() > 0).map(|(id, _)| id);
        let in_core = core.iter().flat_map(|core| &core.threads).map(|(id, _)| *id);
        let thread = |id| Thread { id, name: thread_names.get(&id).cloned().unwrap_or_default() };
        let threads = ran.chain(in_core).collect::<BTreeSet<_>>().into_iter().map(thread).collect();

        let code = histories.latest_code(current);
        // Where sources stand for threads, the process is not known.
        let is_own = |module: &&Module| match programs.get(&pid).filter(|_| !processes.is_empty()) {
            Some(path) => module.image.path == *path,
            None => programs.values().any(|path| module.image.path == *path),
        };
        let own = code.modules().iter().find(is_own);
        let ran_as_32_bit = || histories.get(current).is_some_and(|history| history.is_aarch32());
        let is_32_bit = match (&core, own) {
            (Some(core), _) => core.is_32_bit,
            // The trace of a 32-bit process may include a 64-bit kernel.
            (None, Some(program)) => program.image.headers.architecture == object::Architecture::Arm,
            (None, None) => ran_as_32_bit(),
        };
        let (program, has_real_threads) = (own.cloned().or(program), !processes.is_empty());
        Self { is_32_bit, description, doubts, pid, threads, program, has_real_threads, end, evidence, core, code }
    }

    /// What is left of a live process that has ended. `history` is that of its last thread.
    pub(super) fn remains(live: &Live, threads: Vec<Thread>, history: &History) -> Self {
        let code = history.space_at(history.end()).cloned().unwrap_or_else(|| AddressSpace::new([]));
        let program = code.modules().iter().find(|module| Some(&module.image.path) == live.program.as_ref()).cloned();
        let source = live.recording.as_ref().map_or("", |setup| &setup.source);
        let description = format!("{source}. The process has ended");
        let is_32_bit = live.process.architecture() == Architecture::Arm;
        let evidence = Evidence::default();
        let (pid, has_real_threads) = (live.process.id(), true);
        Self {
            is_32_bit,
            description,
            doubts: Vec::new(),
            pid,
            threads,
            program,
            has_real_threads,
            end: None,
            evidence,
            core: None,
            code,
        }
    }

    /// How the process ended, in a sentence.
    pub fn ending(&self) -> Option<String> {
        let Stop { thread, reason } = self.end?;
        match reason {
            StopReason::Signal(signal) => Some(format!("Thread {thread} received {} at the end.", SignalName(signal))),
            StopReason::Killed(signal) => Some(format!("The process was killed by {}.", SignalName(signal))),
            StopReason::Exited(status) => Some(format!("The process exited with status {status}.")),
            _ => None,
        }
    }

    /// The code at the end of a thread's history. A core speaks for all of its threads.
    pub(super) fn code(&self, histories: &Histories, thread: ThreadId) -> Arc<AddressSpace> {
        let history = histories.get(thread).filter(|_| self.registers(thread).is_none());
        history.and_then(|history| history.space_at(history.end())).unwrap_or(&self.code).clone()
    }

    pub(super) fn architecture(&self) -> Architecture {
        if self.is_32_bit {
            return Architecture::Arm;
        }
        let masks = self.core.as_ref().and_then(|core| core.threads[0].1.get(aarch64::PAUTH_CMASK));
        Architecture::AArch64 { pointer_authentication: masks.is_some() }
    }

    pub(super) fn registers(&self, thread: ThreadId) -> Option<&Registers> {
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
            None if core.is_32_bit => {
                link_map::thread_pointer(&core.auxv, &self.code, thread, read).map_err(super::refused)?
            }
            None => return Err(Error::Unsupported),
        };
        link_map::thread_local_address(&core.auxv, &self.code, pointer, link_map, offset, read).map_err(super::refused)
    }

    /// Gives libraries their real link maps, by which GDB asks for thread-local storage, where the core has them.
    pub(super) fn with_link_maps(&self, mut libraries: Vec<Library>) -> LibraryList {
        let read = &mut |address, buffer: &mut [u8]| self.read_memory(address, buffer);
        let real = self.core.as_ref().and_then(|core| link_map::libraries(&core.auxv, read).ok()).unwrap_or_default();
        for library in &mut libraries {
            let same = real.libraries.iter().find(|real| (real.bias, real.dynamic) == (library.bias, library.dynamic));
            library.link_map = same.unwrap_or(library).link_map;
        }
        LibraryList { main_link_map: real.main_link_map, libraries }
    }

    /// What GDB reads besides the images: their separate debug files, and the list of mappings.
    pub(super) fn auxiliary_file<'a>(
        &self,
        path: &Path,
        mut modules: impl Iterator<Item = &'a Module>,
    ) -> Option<Bytes> {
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
        if let Some(core) = self.core.as_ref().filter(|core| !core.auxv.is_empty()) {
            return core.auxv.clone();
        }
        let entry = self.program.as_ref().map(|program| [AT_ENTRY, program.entry().0]);
        let base = self.interpreter(space).map(|linker| [AT_BASE, linker.bias]);
        let words = entry.into_iter().chain(base).chain([[0, 0]]).flatten();
        words.flat_map(|word| word.to_le_bytes().into_iter().take(if self.is_32_bit { 4 } else { 8 })).collect()
    }
}

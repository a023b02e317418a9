//! Follows the plugin's events: keeps the code up to date and, while recording, drives the model.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use etmdb_core::{Address, ThreadId};
use etmdb_decode::isa::Isa;
use etmdb_decode::{Chunk, Place};
use etmdb_image::AddressSpace;
use etmdb_image::auxv::Auxv;
use nix::sys::mman::ProtFlags;

use super::channel::{CorruptRing, HELPER_PAGE, PluginEvent};
use super::code::GuestCode;
use super::mappings::Mappings;
use super::model::{Block, Exception, Flow, Model, ModelOptions};
use super::thread_names::ThreadNames;
use super::watchpoints::Watchpoints;
use crate::kernel_log::KernelLog;

/// A block that QEMU has translated.
struct Translation {
    block: Block,
    opcodes: Box<[u16]>,
    /// The generation of the code in which these opcodes were last found.
    checked: u64,
}

/// A block that could be A32 or T32, as the plugin reported it.
struct UnsureBlock {
    number: usize,
    address: Address,
    count: u32,
    code: Vec<u16>,
}

/// Turns the plugin's events into trace, and into what else is known of the program.
pub struct Recorder {
    code: GuestCode,
    /// The translated blocks, indexed by the plugin's numbers.
    translations: Vec<Translation>,
    /// The instruction sets that only a stop could show, by a block's address and first word.
    isas: HashMap<(Address, Vec<u16>), Isa>,
    /// The block for which such a stop is still to come.
    unsure: Option<UnsureBlock>,
    first_svc: Option<Place>,
    /// The model of the trace hardware, while a recording is on.
    model: Option<Model>,
    /// The chunks of a model that has been switched off.
    leftovers: Vec<Chunk>,
    /// The time at which the last model was switched off.
    time: u64,
    /// The thread that has the turn.
    thread: ThreadId,
    /// The threads that we have sent to PARK. What they run meanwhile is no part of their past.
    hidden: HashSet<ThreadId>,
    thread_is_hidden: bool,
    has_run: bool,
    pub kernel: KernelLog,
    pub names: ThreadNames,
    pub mappings: Mappings,
    pub watchpoints: Watchpoints,
}

impl Recorder {
    pub fn new(pid: u32, program: String, code: GuestCode, auxv: Auxv<'_>, watchpoints: Watchpoints) -> Self {
        Self {
            kernel: KernelLog::of_emulated(pid, code.files().modules(), auxv),
            code,
            translations: Vec::new(),
            isas: HashMap::new(),
            unsure: None,
            first_svc: None,
            model: None,
            leftovers: Vec::new(),
            time: 0,
            thread: ThreadId(pid),
            hidden: HashSet::new(),
            thread_is_hidden: false,
            has_run: false,
            names: ThreadNames::new(pid, program),
            mappings: Mappings::default(),
            watchpoints,
        }
    }

    pub fn code(&mut self) -> Arc<AddressSpace> {
        self.code.space()
    }

    /// Whether a system call has made all memory unknown since this was last called.
    pub fn take_wants_snapshot(&mut self) -> bool {
        self.kernel.take_wants_snapshot()
    }

    /// Notes that some memory can be written, or has been by a debugger, even if it was loaded read-only.
    pub fn note_writable(&mut self, range: Range<Address>) {
        self.kernel.note_writable(range.start.0..range.end.0, self.code.files());
    }

    /// Returns the first SVC that the program came to. It is in the program or its loader, so it stays mapped.
    pub fn first_svc(&self) -> Option<Place> {
        self.first_svc
    }

    /// Whether any block has been entered since the last call.
    pub fn take_has_run(&mut self) -> bool {
        std::mem::take(&mut self.has_run)
    }

    /// Returns the model of the trace hardware, while a recording is on.
    pub fn model(&self) -> Option<&Model> {
        self.model.as_ref()
    }

    pub fn is_recording(&self) -> bool {
        self.model.is_some()
    }

    pub fn start(&mut self, options: ModelOptions, capacity: usize) {
        self.stop();
        self.model = Some(Model::new(options, capacity, self.time));
    }

    pub fn stop(&mut self) {
        self.leftovers = self.take();
        self.kernel.set_logging(false);
        if let Some(model) = self.model.take() {
            self.time = model.time();
        }
    }

    /// Ends the present chunk, and takes every chunk that has not been overwritten.
    pub fn take(&mut self) -> Vec<Chunk> {
        self.cut();
        self.leftovers.drain(..).chain(self.model.iter_mut().flat_map(Model::take)).collect()
    }

    /// Leaves what a thread runs out of the trace, or stops doing so.
    pub fn set_hidden(&mut self, thread: ThreadId, hidden: bool) {
        if hidden {
            self.hidden.insert(thread);
        } else {
            self.hidden.remove(&thread);
        }
        self.thread_is_hidden = self.hidden.contains(&self.thread);
    }

    pub fn exception(&mut self, thread: ThreadId, exception: Exception, pc: Place) {
        if let Some(model) = &mut self.model {
            model.exception(thread, exception, pc);
        }
    }

    /// Whether the recorded thread is in the middle of a block that has an instruction at `pc`.
    pub fn was_fetched(&self, pc: Address) -> bool {
        self.model.as_ref().is_some_and(|model| model.is_running(pc))
    }

    pub fn flush(&mut self) {
        if let Some(model) = &mut self.model {
            model.flush();
        }
    }

    #[inline(always)]
    pub fn handle(&mut self, event: PluginEvent) -> Result<(), CorruptRing> {
        match event {
            PluginEvent::Enter(_) | PluginEvent::Last if self.thread_is_hidden => {}
            PluginEvent::Enter(number) => {
                let translation = self.translations.get(number as usize).ok_or(CorruptRing)?;
                self.has_run = true;
                if translation.checked != self.code.generation() {
                    self.check(number as usize);
                }
                if let Some(model) = &mut self.model {
                    model.enter(self.thread, self.translations[number as usize].block);
                }
            }
            PluginEvent::Last => {
                if let Some(model) = &mut self.model {
                    model.reach_last();
                }
            }
            PluginEvent::Thread(thread) => {
                self.thread = thread;
                self.thread_is_hidden = self.hidden.contains(&thread);
                self.names.note_running(thread);
                if let Some(clone) = self.kernel.note_turn(thread, self.code.files()) {
                    self.watchpoints.note_call(&clone);
                }
            }
            PluginEvent::Translate { number, address, isa, count, code } => {
                let isa = isa.or_else(|| self.isas.get(&(address, code.get(..2)?.to_vec())).copied());
                if isa.is_none() {
                    self.unsure = Some(UnsureBlock { number: number as usize, address, count, code: code.clone() });
                }
                // Only a block that repeats one instruction of the last is run before its stop.
                let isa = isa.or(self.translations.last().map(|last| last.block.isa)).unwrap_or(Isa::A32);
                let translation = self.translate(Place { address, isa }, count, code)?;
                // The numbers start again from zero when QEMU empties its cache.
                if number as usize > self.translations.len() {
                    return Err(CorruptRing);
                }
                self.translations.truncate(number as usize);
                self.translations.push(translation);
            }
            PluginEvent::Helper => {
                self.has_run = true;
                self.exception(
                    self.thread,
                    Exception::InstructionFault,
                    Place { address: Address(HELPER_PAGE), isa: Isa::A32 },
                );
            }
            PluginEvent::Call(entry) => self.kernel.enter(self.thread, &entry, self.code.files()),
            PluginEvent::Return(call) => {
                if let Some(call) = self.kernel.leave(self.thread, &call, self.code.files()) {
                    self.watchpoints.note_call(&call);
                }
                self.watchpoints.answer_return(self.thread);
            }
            PluginEvent::Access(access) => self.watchpoints.note_access(self.thread, &access),
            PluginEvent::Exiting { is_group: false } => self.names.note_exit(self.thread, self.is_recording()),
            PluginEvent::Exiting { is_group: true } => self.names.note_exit_of_all(self.is_recording()),
            PluginEvent::Unmap(range) => {
                self.unmap(&range);
                self.mappings.unmap(range);
            }
            PluginEvent::Remap { from, to } => {
                self.unmap(&from);
                self.unmap(&to);
                self.mappings.remap(from, to);
            }
            PluginEvent::Protect { range, protection } => {
                if protection.contains(ProtFlags::PROT_WRITE) {
                    self.note_writable(range.clone());
                }
                self.mappings.protect(range, protection);
            }
            PluginEvent::Break(address) => self.mappings.note_break(address),
            PluginEvent::DontDump(range) => self.mappings.keep_from_cores(range),
            PluginEvent::Map { range, offset, descriptor, executable } => {
                self.map(range, offset, descriptor, executable)
            }
        }
        Ok(())
    }

    /// Notes the instruction set at a stop, which may have been made to find that out.
    pub fn learn_isa(&mut self, isa: Isa) {
        let Some(UnsureBlock { number, address, count, code }) = self.unsure.take() else { return };
        self.isas.insert((address, code.iter().take(2).copied().collect()), isa);
        if let Ok(translation) = self.translate(Place { address, isa }, count, code)
            && let Some(guess) = self.translations.get_mut(number).filter(|guess| guess.block.start == address)
        {
            *guess = translation;
        }
    }

    fn translate(&mut self, start: Place, count: u32, mut code: Vec<u16>) -> Result<Translation, CorruptRing> {
        let block = Block::new(start, count, &code).ok_or(CorruptRing)?;
        code.truncate((block.end - block.start) as usize / 2);
        // In A32, only an SVC with no condition is sure to make a call.
        if block.flow == Flow::SupervisorCall
            && (block.isa != Isa::A32 || code.last().is_some_and(|top| top >> 12 == 0xe))
        {
            self.first_svc.get_or_insert(block.at(block.last));
        }
        Ok(Translation { block, opcodes: code.into(), checked: 0 })
    }

    /// Makes the code agree with a block that is about to run.
    #[cold]
    fn check(&mut self, number: usize) {
        let Translation { block, opcodes, checked } = &mut self.translations[number];
        if let Some(model) = &mut self.model
            && self.code.contradicts(block.start, opcodes)
        {
            model.exception(self.thread, Exception::Irq, block.at(block.start));
            model.cut(|| self.code.space());
        }
        self.code.learn(block.start, opcodes);
        block.find_condition(|address| self.code.halfword(address));
        *checked = self.code.generation();
    }

    fn unmap(&mut self, range: &Range<Address>) {
        if self.code.overlaps(range) {
            self.cut();
            self.code.unmap(range);
        }
    }

    fn map(&mut self, range: Range<Address>, offset: u64, descriptor: u32, executable: bool) {
        let file = PathBuf::from(format!("/proc/{}/fd/{descriptor}", self.thread));
        let path = fs::read_link(&file).unwrap_or_default();
        if executable || !self.code.is_part_of_module(range.start, &path) {
            self.unmap(&range);
        }
        if executable && let Some(module) = self.code.module(range.start, offset, &file, &path) {
            self.cut();
            self.code.map(&module);
            self.kernel.note_image(module.image.bytes.clone());
        }
    }

    /// Ends the present chunk. It must be called before the code changes.
    fn cut(&mut self) {
        if let Some(model) = &mut self.model {
            model.cut(|| self.code.space());
        }
    }
}

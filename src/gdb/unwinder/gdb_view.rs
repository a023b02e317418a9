//! Frames, registers and memory in the past, as GDB is shown them.

use std::ops::{Deref, DerefMut, Range};

use etmdb_core::aarch64::{CPSR, FP, FPSR, PAUTH_CMASK, PC, SP};
use etmdb_core::{Address, Register, Registers, ThreadId};
use etmdb_history::{Direction, Position};
use etmdb_replay::{AddressMap, Extent, Move, MoveEvent, Notice, View};
use etmdb_values::Location;

use super::builder::FrameBuilder;
use super::frames::Frames;
use super::symbol_files::SymbolFiles;

/// The replayer's view, with what is made up for GDB's unwinder. It dereferences to that view, where all is true.
pub struct GdbView<'a> {
    view: View<'a>,
    builder: &'a mut FrameBuilder,
}

impl<'a> GdbView<'a> {
    pub fn new(view: View<'a>, builder: &'a mut FrameBuilder) -> Self {
        Self { view, builder }
    }

    /// Returns the client's symbol files.
    pub fn symbol_files(&self) -> &SymbolFiles {
        &self.builder.symbol_files
    }

    /// Whether the client's last move was forward.
    pub fn went_forward(&self) -> bool {
        self.builder.went_forward()
    }

    /// Notes that the next move is the first of a command.
    pub fn begin_command(&mut self, thread: ThreadId) {
        self.view.begin_command();
        let start = self.view.past(thread).or(self.view.history(thread).ok().map(|history| history.last()));
        self.builder.note_command(start.map(|position| (thread, position)));
    }

    /// Begins a move whose watchpoints may be in the artificial stack. Also returns what limits it, if anything does.
    pub fn begin_move(&mut self, thread: ThreadId, direction: Direction, extent: Extent) -> (Move, Option<Notice>) {
        // The watchpoints are first read through the frames that GDB has seen, which the move then makes stale.
        let begun = Move::begin(&mut self.view, self.builder, thread, direction, extent);
        self.builder.note_move(direction, begun.0.is_step());
        begun
    }

    /// Takes such a move a little further.
    pub fn advance(&mut self, movement: &mut Move) -> MoveEvent {
        movement.advance(&mut self.view, self.builder)
    }

    /// Looks at the thread's real stack now. Call it before a register is changed, which is the last chance to see the
    /// stack as the program left it.
    pub fn anchor_before_edit(&mut self, thread: ThreadId) {
        self.view.anchor_end(self.builder.symbol_files.layouts(), thread);
    }

    /// Returns the innermost frames of a thread, unless it is in the present.
    pub fn frames(&mut self, thread: ThreadId) -> Option<&Frames> {
        self.frames_at((thread, self.past(thread)?), Address(0)..Address(0))
    }

    /// Returns the innermost frames at a place: as many as it takes to have those that are at `addresses`.
    pub fn frames_at(&mut self, place: (ThreadId, Position), addresses: Range<Address>) -> Option<&Frames> {
        self.builder.frames(&mut self.view, place, addresses)
    }

    /// Returns the return addresses at a place, innermost first: at least `count`, if there are so many.
    pub fn return_addresses(&mut self, place: (ThreadId, Position), count: usize) -> Option<Vec<Address>> {
        Some(self.builder.build(&mut self.view, place, count)?.return_addresses)
    }

    /// Returns the thread's registers, unless it is in the present.
    ///
    /// The recovered values come first. The frames give the rest, and those that have to be artificial.
    pub fn registers(&mut self, thread: ThreadId) -> Option<Registers> {
        let position = self.past(thread)?;
        let has_values = self.has_values();
        let recovered = self.recovered_registers((thread, position));
        let frames = self.frames(thread)?;
        if !has_values {
            return Some(frames.registers.clone());
        }
        let mut registers = Registers::default();
        // The Python script tells the past from the present by the lack of `fpsr`.
        for register in (0..=PAUTH_CMASK.0).map(Register).filter(|&register| register != FPSR) {
            let real = if frames.misleading.contains(&register) { None } else { recovered.get(register) };
            let built = frames.registers.get(register);
            let value = match register {
                SP | FP if frames.is_artificial => built.or(real),
                _ if frames.stand_ins.contains_key(&register) => built,
                _ => real.or(built),
            };
            if let Some(value) = value {
                registers.set(register, value);
            }
        }
        // At a signal, the thread is where that found it.
        if let Some(delivery) = self.places().pending_signal(thread) {
            registers.forget(CPSR);
            for register in (0..=PC.0).map(Register) {
                match delivery.interrupted(register) {
                    Some(value) => registers.set(register, value),
                    None => registers.forget(register),
                }
            }
        }
        Some(registers)
    }

    /// Returns the memory at a place. The address may be in the artificial stack.
    pub fn memory(&mut self, place: (ThreadId, Position), address: Address, length: usize) -> Vec<Option<u8>> {
        self.builder.memory(&mut self.view, place, address, length)
    }

    /// Returns what an address stands for at a place. In the artificial stack, that may be nothing.
    pub fn location(&mut self, place: (ThreadId, Position), address: Address) -> Option<Location> {
        self.builder.location(&mut self.view, place, address).map(|(location, _)| location)
    }

    /// Returns some memory as a thread sees it, if all of it is known. No more than 64 KiB are read.
    pub fn known_bytes(&mut self, thread: ThreadId, address: Address, length: u64) -> Option<Vec<u8>> {
        self.builder.known_bytes(&mut self.view, thread, address, length)
    }
}

impl<'a> Deref for GdbView<'a> {
    type Target = View<'a>;

    fn deref(&self) -> &View<'a> {
        &self.view
    }
}

impl DerefMut for GdbView<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.view
    }
}

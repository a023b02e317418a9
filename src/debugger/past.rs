//! Registers and memory of a thread that is in its history.

use std::ops::Range;

use gdbstub_target::aarch64::{PAUTH_CMASK, PAUTH_DMASK, TPIDR};
use gdbstub_target::{Architecture, Register, Registers, Target, ThreadId};

use super::{Debugger, Subject};
use crate::history::{History, Position};
use crate::image::Address;
use crate::recover::values::Location;
use crate::recover::{ARTIFICIAL_STACK, Frames, Present, Request};

impl Debugger {
    pub(super) fn is_32_bit(&self) -> bool {
        self.architecture() == Architecture::Arm
    }

    /// The thread's real registers at the end of its history, where anything has them.
    fn real_registers(&mut self, thread: ThreadId) -> Option<Registers> {
        match &mut self.subject {
            Subject::Live(live) => live.process.registers(thread).ok(),
            Subject::File(file) => file.registers(thread).cloned(),
        }
    }

    /// Learns where the frames at the end of the thread's history really are, unless that is done for this stop.
    pub(super) fn anchor(&mut self, thread: ThreadId) {
        let Some(end) = self.history(thread).filter(|history| history.has_end_stack()).map(History::end) else {
            return;
        };
        if self.threads.entry(thread).or_default().anchored_at.replace(end) == Some(end) {
            return;
        }
        let stack = self.histories.get(thread).and_then(|history| self.cursor.stack(history, end));
        let Some((stack, registers)) = stack.zip(self.real_registers(thread)) else { return };
        let (space, is_32_bit) = (self.latest_code(thread), self.is_32_bit());
        let read = &mut |address, buffer: &mut [u8]| self.subject.read_memory(address, buffer);
        let present = Present { registers: &registers, read, space: &space, is_32_bit };
        self.threads.entry(thread).or_default().anchors.learn(&stack, present, &mut self.layouts);
    }

    /// The innermost frames of a thread, unless it is in the present.
    pub(super) fn frames(&mut self, thread: ThreadId) -> Option<&Frames> {
        self.frames_at(thread, self.past(thread)?, Address(0)..Address(0))
    }

    /// As many as it takes to have those that are at these addresses.
    pub(super) fn frames_at(
        &mut self,
        thread: ThreadId,
        position: Position,
        addresses: Range<Address>,
    ) -> Option<&Frames> {
        const REACH: usize = 64;
        loop {
            let reach = match self.frames.as_ref().filter(|(key, _)| *key == (thread, position)) {
                Some((_, frames)) if frames.leaves_out(&addresses) => 8 * frames.return_addresses.len(),
                Some(_) => return self.frames.as_ref().map(|(_, frames)| frames),
                None => REACH,
            };
            self.frames = Some(((thread, position), self.rebuild(thread, position, reach)?));
        }
    }

    fn rebuild(&mut self, thread: ThreadId, position: Position, reach: usize) -> Option<Frames> {
        self.anchor(thread);
        let history = self.histories.get(thread)?;
        let request = Request { is_32_bit: self.is_32_bit(), has_unwinder: self.client.has_script, reach };
        let anchors = &mut self.threads.entry(thread).or_default().anchors;
        let mut frames = Frames::at(&mut self.cursor, (history, position), anchors, &mut self.layouts, request)?;
        frames.add_jump_buffer(&mut self.cursor, history, position, self.client.went_forward);
        if !request.is_32_bit {
            for (mask, value) in [PAUTH_DMASK, PAUTH_CMASK].into_iter().zip(self.signature_masks(thread)) {
                value.inspect(|&value| frames.registers.set(mask, value));
            }
        }
        Some(frames)
    }

    /// These describe the machine rather than the moment, so they are read once.
    pub(super) fn signature_masks(&mut self, thread: ThreadId) -> [Option<u128>; 2] {
        if self.signature_masks.is_none() {
            let now = self.real_registers(thread).unwrap_or_default();
            self.signature_masks = Some([PAUTH_DMASK, PAUTH_CMASK].map(|mask| now.get(mask)));
        }
        self.signature_masks.unwrap_or_default()
    }

    /// `None` if the thread is in the present. GDB unwinds by what the frames give, so they have the last word.
    pub(super) fn past_registers(&mut self, thread: ThreadId) -> Option<Registers> {
        let (position, frames) = (self.past(thread)?, self.frames(thread)?);
        let (mut registers, misleading) = (frames.registers.clone(), frames.misleading.clone());
        if !self.is_32_bit() {
            let (values, histories) = self.values();
            let recovered = values.registers(histories, thread, position);
            for register in (0..=TPIDR.0).map(Register).filter(|register| !misleading.contains(register)) {
                registers.get(register).or(recovered.get(register)).inspect(|&value| registers.set(register, value));
            }
        }
        Some(registers)
    }

    /// What an address of GDB's stands for at a position, and for how many bytes that holds.
    pub(super) fn location(
        &mut self,
        thread: ThreadId,
        position: Position,
        address: Address,
    ) -> Option<(Location, u64)> {
        if !ARTIFICIAL_STACK.contains(&address) {
            return Some((Location::At(address), u64::MAX));
        }
        let frames = self.frames_at(thread, position, address..address + 1).filter(|frames| frames.is_artificial)?;
        let Range { start: sp, end } = frames.true_to_scale;
        // GDB reads whole lines, which may start below sp. Further down are the tables for the script.
        (sp < end && sp - (1 << 20) < address && address < end)
            .then(|| (Location::AboveSp(address - sp), end - address))
    }

    /// Code, constants, saved slots and recovered values. Today's memory too, if the user has asked for it.
    pub(super) fn read_past(
        &mut self,
        thread: ThreadId,
        position: Position,
        address: Address,
        buffer: &mut [u8],
    ) -> usize {
        let (seer, when) = self.vantage(thread, position);
        let space = self.histories.get(seer).and_then(|history| history.space_at(when));
        let constant = space.map_or(0, |space| space.read(address, buffer));
        if constant > 0 {
            return constant;
        }
        let present = if self.settings.present_memory { self.subject.read_memory(address, buffer) } else { 0 };
        let mut known: Vec<Option<u8>> = match self.location(thread, position, address).filter(|_| !self.is_32_bit()) {
            // The other thread's values have no place for this one's stack pointer.
            Some((location, room)) if seer == thread || matches!(location, Location::At(_)) => {
                let (values, histories) = self.values();
                values.read(histories, seer, when, location, room.min(buffer.len() as u64) as usize)
            }
            _ => Vec::new(),
        };
        known.resize(buffer.len(), None);
        let frames = self.frames_at(thread, position, address..address + buffer.len() as u64);
        for (index, (out, recovered)) in buffer.iter_mut().zip(known).enumerate() {
            let at = address + index as u64;
            let is_hidden = index < present || frames.is_some_and(|frames| frames.misread.contains(&at));
            match frames.and_then(|frames| frames.byte(at)).or(recovered.filter(|_| !is_hidden)) {
                Some(byte) => *out = byte,
                None if index < present => {}
                None => return index,
            }
        }
        buffer.len()
    }
}

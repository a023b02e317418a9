//! Memory as a thread sees it at its place in the history.

use std::ops::Range;

use etmdb_core::{Address, ThreadId};
use etmdb_frames::{ARTIFICIAL_STACK, Frames, SlotKind};
use etmdb_history::Position;
use etmdb_values::Location;

use super::Debugger;
use super::stack_cache::Reader;

impl Debugger {
    /// Returns what an address of GDB's stands for at a position, and for how many bytes that holds.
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

    /// Returns the place in the past whose memory a thread shows.
    fn place_of_memory(&self, thread: ThreadId) -> Option<(ThreadId, Position)> {
        self.past(thread).map(|position| (thread, position)).or_else(|| self.time_of_idle(thread))
    }

    /// Fills the start of a buffer with what the client may be given, and returns how many bytes that was.
    pub(super) fn read_visible(&mut self, thread: ThreadId, address: Address, buffer: &mut [u8]) -> usize {
        match self.place_of_memory(thread) {
            Some((thread, position)) => self.read_past(thread, position, address, buffer),
            None => self.subject.read_memory(address, buffer),
        }
    }

    /// Returns some memory, if all of it is known. No more than 64 KiB are read.
    pub(super) fn known_bytes(&mut self, thread: ThreadId, address: Address, length: u64) -> Option<Vec<u8>> {
        let mut buffer = vec![0; length.min(1 << 16) as usize];
        match self.place_of_memory(thread) {
            Some((thread, position)) => self.true_bytes(thread, position, address, buffer.len()).into_iter().collect(),
            None => (self.subject.read_memory(address, &mut buffer) == buffer.len()).then_some(buffer),
        }
    }

    fn read_past(&mut self, thread: ThreadId, position: Position, address: Address, buffer: &mut [u8]) -> usize {
        let reader = self.client.stack_cache.reader(address, buffer.len());
        let mut bytes = self.true_bytes(thread, position, address, buffer.len());
        if let Some(frames) = self.frames_at(thread, position, address..address + buffer.len() as u64) {
            suit_unwinder(&mut bytes, address, reader, frames);
        }
        let length = bytes.iter().take_while(|byte| byte.is_some()).count();
        if reader == Reader::Line && length < buffer.len() {
            self.client.stack_cache.note_refusal(address);
            return 0;
        }
        for (out, byte) in buffer.iter_mut().zip(bytes.into_iter().flatten()) {
            *out = byte;
        }
        length
    }

    /// Returns the constants and the recovered values, or today's memory if the user has asked for it.
    fn true_bytes(&mut self, thread: ThreadId, position: Position, address: Address, length: usize) -> Vec<Option<u8>> {
        let (seer, when) = self.vantage(thread, position);
        let mut bytes = match self.location(thread, position, address) {
            // The other thread's values have no place for this one's stack pointer.
            Some((location, room)) if seer == thread || matches!(location, Location::At(_)) => {
                let (values, histories) = self.values();
                values.read(histories, seer, when, location, room.min(length as u64) as usize)
            }
            _ => Vec::new(),
        };
        bytes.resize(length, None);
        let Some(history) = self.histories.get(thread) else { return bytes };
        let is_code = history.space_at(position).is_some_and(|space| space.mapping(address).is_some());
        // Whatever else has become of generated code, the next instruction is the one that ran.
        if is_code
            && bytes.contains(&None)
            && let Some(next) = self.cursor.instruction(history, position)
        {
            let size = next.isa.next(&next.space, next.address) - next.address;
            for (offset, &byte) in (0..size).zip(next.space.bytes_at(next.address)) {
                if let Some(out) = bytes.get_mut((next.address + offset - address) as usize) {
                    *out = out.or(Some(byte));
                }
            }
        }
        if self.settings.present_memory && !is_code {
            let mut present = vec![0; length];
            let known = self.subject.read_memory(address, &mut present);
            for (out, &byte) in bytes.iter_mut().zip(&present[..known]) {
                *out = Some(byte);
            }
        }
        bytes
    }
}

/// Puts in the slots that an unwinder needs, where that cannot pass them off as data, and takes out what would mislead it.
fn suit_unwinder(bytes: &mut [Option<u8>], address: Address, reader: Reader, frames: &Frames) {
    let is_one_slot = frames.is_slot(address..address + bytes.len() as u64);
    for (offset, byte) in (0..).zip(bytes) {
        let at = address + offset;
        *byte = match (frames.slot_byte(at), reader) {
            (Some((SlotKind::Fixed, saved)), _) => Some(saved),
            (Some((_, saved)), Reader::Line) => byte.filter(|&real| real == saved),
            (Some((_, saved)), Reader::Retry) if is_one_slot => Some(saved),
            (Some((SlotKind::Checked, saved)), Reader::Uncached) => byte.or(Some(saved)),
            (None, Reader::Line | Reader::Retry | Reader::Uncached) if frames.misread.contains(&at) => None,
            _ => *byte,
        };
    }
}

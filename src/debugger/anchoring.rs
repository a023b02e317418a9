//! Finds the real addresses of a thread's frames: from the stack at a stop, or from recovered values.

use etmdb_core::aarch64::{PC, SP};
use etmdb_core::{Address, Registers, ThreadId};
use etmdb_decode::Exit;
use etmdb_frames::Present;
use etmdb_history::{History, Position};
use etmdb_values::Location;

use super::{Debugger, Subject};

impl Debugger {
    /// Returns the thread's real registers at the end of its history, where anything has them.
    pub(super) fn real_registers(&mut self, thread: ThreadId) -> Option<Registers> {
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
        let (Some(mut registers), space) = (self.real_registers(thread), self.latest_code(thread)) else { return };
        let is_32_bit = self.is_32_bit();
        let Some(history) = self.histories.get(thread) else { return };
        let Some(stack) = self.cursor.stack(history, end) else { return };
        let anchors = &mut self.threads.entry(thread).or_default().anchors;
        let read = &mut |address, buffer: &mut [u8]| self.subject.read_memory(address, buffer);
        anchors.learn(&stack, Present { registers: &registers, read, space: &space, is_32_bit }, &mut self.layouts);

        // A return to the wrong place has lost the call stack, but it has changed nothing except the pc.
        let last = self.cursor.runs_in(history, end - 1..end, |visit| Err(visit.run)).err();
        if let Some(last) = last.filter(|last| last.exit == Exit::Return && stack.frames.is_empty() && !is_32_bit)
            && let Some(stack) = self.cursor.stack(history, end - 1)
        {
            registers.set(PC, last.start.0);
            let present = Present { registers: &registers, read, space: &space, is_32_bit };
            anchors.learn_at(end - 1, &stack, present, &mut self.layouts);
        }
    }

    /// Learns where the frames at a position really are, from the thread's registers there.
    fn anchor_at(&mut self, thread: ThreadId, position: Position, mut registers: Registers) -> Option<()> {
        // Slots are needed only for frames of unknown size, and each costs a search.
        const MOST_READS: usize = 64;
        self.values();
        let (history, values) = (self.histories.get(thread)?, self.client.values.as_mut()?);
        let (stack, space) = (self.cursor.stack(history, position)?, history.space_at(position)?);
        registers.set(PC, self.cursor.pc(history, position)?.0);
        let mut reads = 0..MOST_READS;
        let read = &mut |address, buffer: &mut [u8]| {
            let length = reads.next().map_or(0, |_| buffer.len().min(16));
            let bytes = values.read(&self.histories, thread, position, Location::At(address), length);
            buffer.iter_mut().zip(bytes.into_iter().map_while(|byte| byte)).map(|(out, byte)| *out = byte).count()
        };
        let present = Present { registers: &registers, read, space, is_32_bit: false };
        self.threads.entry(thread).or_default().anchors.learn_at(position, &stack, present, &mut self.layouts);
        Some(())
    }

    /// Tries to find real places for a thread's frames: by the nearest stops on either side, and by the recovered values.
    pub(super) fn anchor_in_past(&mut self, thread: ThreadId, position: Position, known: &Registers) -> Option<()> {
        const ENOUGH_FRAMES: usize = 64;
        let stack = self.cursor.inner_stack(self.histories.get(thread)?, position, ENOUGH_FRAMES)?;
        if !self.threads.entry(thread).or_default().anchors.may_move(&stack) {
            return None;
        }
        if known.get(SP).is_some() {
            return self.anchor_at(thread, position, known.clone());
        }
        let (values, histories) = self.values();
        let history = histories.get(thread)?;
        let stops = values.snapshots().iter().filter_map(|landmark| {
            let at = landmark.positions.get(&thread).copied().unwrap_or(Position::FIRST);
            Some((at, landmark.departure.as_ref()?.threads.get(&thread)?))
        });
        let before = stops.clone().rfind(|&(at, _)| (history.first()..=position).contains(&at));
        let after = stops.clone().find(|&(at, _)| position < at && at < history.end());
        let stops: Vec<_> = before.into_iter().chain(after).map(|(at, registers)| (at, registers.clone())).collect();
        for (at, registers) in stops {
            if self.cursor.pc(self.histories.get(thread)?, at) == registers.get_u64(PC).map(Address) {
                self.anchor_at(thread, at, registers);
            }
        }
        Some(())
    }
}

//! The frames and registers of a thread that is in its history.

use std::ops::Range;

use gdbstub_target::aarch64::{FP, PAUTH_CMASK, PAUTH_DMASK, PC, SP};
use gdbstub_target::{Architecture, Register, Registers, Target, ThreadId};

use super::{Debugger, Subject};
use crate::decode::Exit;
use crate::history::{History, Position};
use crate::image::Address;
use crate::recover::values::Location;
use crate::recover::{Frames, Present, Request};

/// How many of the innermost frames are built, unless more are asked for.
const REACH: usize = 64;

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
        // A return to the wrong place has lost the call stack, but it has changed no register.
        let last_exit = self
            .histories
            .get(thread)
            .and_then(|history| self.cursor.runs_in(history, end - 1..end, |visit| Err(visit.run.exit)).err());
        if stack.frames.is_empty() && last_exit == Some(Exit::Return) && !is_32_bit {
            self.anchor_at(thread, end - 1, registers);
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
    fn anchor_in_past(&mut self, thread: ThreadId, position: Position, known: &Registers) -> Option<()> {
        let stack = self.cursor.inner_stack(self.histories.get(thread)?, position, REACH)?;
        if !self.threads.entry(thread).or_default().anchors.may_move(&stack) {
            return None;
        }
        if known.get(SP).is_some() {
            return self.anchor_at(thread, position, known.clone());
        }
        let (values, histories) = self.values();
        let history = histories.get(thread)?;
        let stops = values.landmarks().iter().filter_map(|landmark| {
            let at = landmark.positions.get(&thread).copied().unwrap_or(Position::FIRST);
            Some((at, landmark.departure.as_ref()?.threads.get(&thread)?))
        });
        let before = stops.clone().rfind(|&(at, _)| (history.first()..=position).contains(&at));
        let after = stops.clone().find(|&(at, _)| position < at && at < history.end());
        let stops: Vec<_> = before.into_iter().chain(after).map(|(at, registers)| (at, registers.clone())).collect();
        for (at, registers) in stops {
            if self.cursor.pc(self.histories.get(thread)?, at) == registers.get_u64(PC).map(Address) {
                self.anchor_at(thread, at, Registers::clone(&registers));
            }
        }
        Some(())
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
        loop {
            let reach = match self.frames.as_ref().filter(|(key, _)| *key == (thread, position)) {
                Some((_, frames)) if frames.leaves_out(&addresses) => 8 * frames.return_addresses.len(),
                Some(_) => return self.frames.as_ref().map(|(_, frames)| frames),
                None => REACH,
            };
            self.frames = Some(((thread, position), self.rebuild(thread, position, reach)?));
        }
    }

    pub(super) fn rebuild(&mut self, thread: ThreadId, position: Position, reach: usize) -> Option<Frames> {
        self.settle_offers();
        self.anchor(thread);
        let known = &self.recovered_registers(thread, position);
        let (values, histories) = self.values();
        let (fp, link) = (known.get_u64(FP), values.link(histories, thread, position));
        let request = Request { fp, link, ..Request::new(self.is_32_bit(), self.client.has_script, reach) };
        let build = |debugger: &mut Self| {
            let (history, anchors) = (debugger.histories.get(thread)?, &mut debugger.threads.get_mut(&thread)?.anchors);
            Frames::at(&mut debugger.cursor, (history, position), anchors, &mut debugger.layouts, request)
        };
        self.threads.entry(thread).or_default();
        let mut frames = build(self)?;
        if frames.is_artificial && !request.is_32_bit && self.anchor_in_past(thread, position, known).is_some() {
            frames = build(self)?;
            if frames.is_artificial && !frames.lags {
                let stack = self.cursor.stack(self.histories.get(thread)?, position)?;
                self.threads.get_mut(&thread)?.anchors.note_artificial(&stack);
            }
        }
        let history = self.histories.get(thread)?;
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

    fn recovered_registers(&mut self, thread: ThreadId, position: Position) -> Registers {
        let (values, histories) = self.values();
        values.registers(histories, thread, position)
    }

    /// Returns `None` if the thread is in the present.
    ///
    /// The recovered values come first. The frames give the rest, and the sp and x29 that go with made-up addresses.
    pub(super) fn past_registers(&mut self, thread: ThreadId) -> Option<Registers> {
        let position = self.past(thread)?;
        let recovered = self.recovered_registers(thread, position);
        let is_32_bit = self.is_32_bit();
        let frames = self.frames(thread)?;
        if is_32_bit {
            return Some(frames.registers.clone());
        }
        let mut registers = Registers::default();
        for register in (0..=PAUTH_CMASK.0).map(Register) {
            let real = recovered.get(register).filter(|_| !frames.misleading.contains(&register));
            let built = frames.registers.get(register);
            let value = match register {
                SP | FP if frames.is_artificial || frames.lags => built.or(real),
                // The argument of `longjmp` is made up too.
                Register(0) => built.or(real),
                _ => real.or(built),
            };
            if let Some(value) = value {
                registers.set(register, value);
            }
        }
        Some(registers)
    }
}

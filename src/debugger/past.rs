//! The frames and registers of a thread that is in its history.

use std::ops::Range;

use etmdb_core::aarch64::{FP, PAUTH_CMASK, PAUTH_DMASK, SP};
use etmdb_core::{Address, Architecture, Register, Registers, ThreadId};
use etmdb_frames::{Frames, Request, Unwinder};
use etmdb_history::Position;
use gdbstub_target::{ClientKind, Target};

use super::Debugger;

/// How many of the innermost frames are built, unless more are asked for.
const REACH: usize = 64;

impl Debugger {
    pub(super) fn is_32_bit(&self) -> bool {
        self.architecture() == Architecture::Arm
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
        let (fp, link, may_sign) = (known.get_u64(FP), values.link(histories, thread, position), values.may_sign());
        let unwinder = match self.client.kind {
            _ if self.client.has_script => Unwinder::Script,
            ClientKind::Gdb => Unwinder::Gdb,
            ClientKind::Lldb | ClientKind::Other => Unwinder::Other,
        };
        let sees_returns = self.client.is_recent_gdb;
        let request = Request { fp, link, may_sign, sees_returns, ..Request::new(self.is_32_bit(), unwinder, reach) };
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
        // GDB looks at the argument of `longjmp` only when it has stopped there by a breakpoint of its own.
        if self.cursor.pc(history, position).is_some_and(|pc| self.breakpoint_at(pc).is_some()) {
            frames.add_jump_buffer(&mut self.cursor, history, position, self.client.went_forward);
        }
        frames.correct_stand_ins(known);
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
    /// The recovered values come first. The frames give the rest, and those that have to be artificial.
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
                SP | FP if frames.is_artificial => built.or(real),
                _ if frames.stand_ins.contains_key(&register) => built,
                _ => real.or(built),
            };
            if let Some(value) = value {
                registers.set(register, value);
            }
        }
        Some(registers)
    }
}

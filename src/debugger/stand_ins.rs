//! Says which registers hold something else than their true values, on arriving where they do.

use etmdb_core::{Register, Stop, StopReason, ThreadId};
use etmdb_frames::{StandIn, arm};

use super::Debugger;

impl Debugger {
    /// Returns a line for each register of a thread that is neither true nor unavailable.
    pub(super) fn explain_stand_ins(&mut self, thread: ThreadId) -> Vec<String> {
        let is_32_bit = self.is_32_bit();
        let mut lines = Vec::new();
        if is_32_bit && self.past(thread).is_some() {
            lines.push(format!(
                "Of cpsr, only the Thumb bit is known here. A register or a caller at {} is unknown.",
                arm::PLACEHOLDER
            ));
        }
        for (&register, stand_in) in self.frames(thread).iter().flat_map(|frames| &frames.stand_ins) {
            let reason = match stand_in {
                StandIn::Expected(Some(real)) => {
                    format!("it is as GDB expects it where no unwind table says more, and is really {real:#x}")
                }
                StandIn::Expected(None) => "it is as GDB expects it where no unwind table says more".into(),
                StandIn::Presumed => "it is not known, and is given as it would be if no slot was overwritten".into(),
                StandIn::Unsigned => "it lacks its authentication code, which is not known".into(),
                StandIn::JumpBuffer => "it leads GDB to where longjmp will land".into(),
            };
            lines.push(format!("{} is artificial here: {reason}.", name(register, is_32_bit)));
        }
        lines
    }

    /// Returns those of the lines that did not hold at the last place that the user may have seen.
    pub(super) fn announce_stand_ins(&mut self, thread: ThreadId) -> Vec<String> {
        let lines = self.explain_stand_ins(thread);
        let known = std::mem::replace(&mut self.client.stand_ins, lines.clone());
        lines.into_iter().filter(|line| !known.contains(line)).collect()
    }

    /// Whether a stop has artificial registers, but lies in a call that GDB is stepping through, and so will not be shown.
    pub(super) fn is_passing(&mut self, Stop { thread, reason }: Stop) -> bool {
        // A GDB that cannot unwind does not know that it is in a call.
        if self.frames(thread).is_none_or(|frames| frames.stand_ins.is_empty() || !frames.misread.is_empty()) {
            return false;
        }
        let (here, Some(history)) = (self.position(thread), self.histories.get(thread)) else { return false };
        let (Some(pc), Some(space)) = (self.cursor.pc(history, here), history.space_at(here)) else { return false };
        let start = self.client.finish.start_of(thread).unwrap_or(history.last());
        reason == StopReason::Stepped
            && history.gaps_between(start.min(here), start.max(here)).next().is_none()
            && self.client.finish.has_unwinder_breakpoint(space)
            && self.cursor.depth(history, here) > self.cursor.depth(history, start)
            // `step` ends in a call, but only where a line begins.
            && space.line(pc).is_none_or(|line| space.line(pc - 1) == Some(line))
    }
}

fn name(Register(number): Register, is_32_bit: bool) -> String {
    match (number, is_32_bit) {
        (31, false) | (13, true) => "sp".into(),
        (14, true) => "lr".into(),
        (_, true) => format!("r{number}"),
        (_, false) => format!("x{number}"),
    }
}

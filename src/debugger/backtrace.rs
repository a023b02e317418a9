//! What the server itself says of a thread's frames, where a client cannot show them truly.

use etmdb_core::{Address, ThreadId};
use etmdb_frames::{ARTIFICIAL_STACK, arm};
use etmdb_history::Position;
use gdbstub_target::Result;

use super::{Debugger, failure, recorded};
use crate::report::Plain;

impl Debugger {
    /// Lists the calls that the trace shows, whatever has become of the stack.
    pub(super) fn backtrace(&mut self, thread: ThreadId, limit: &str) -> Result<String> {
        const DEFAULT_LIMIT: usize = 100;
        let limit = match limit {
            "" => DEFAULT_LIMIT,
            text => text.parse().map_err(|_| failure(format!("'{}' is not a number of frames.", Plain(text))))?,
        };
        recorded(&self.histories, thread)?;
        let text = self.list_frames(thread, self.position(thread), limit);
        text.ok_or_else(|| failure("The trace does not say where the thread is here."))
    }

    fn list_frames(&mut self, thread: ThreadId, position: Position, limit: usize) -> Option<String> {
        let callers = self.rebuild(thread, position, limit)?.return_addresses;
        let history = self.histories.get(thread)?;
        let (pc, space) = (self.cursor.pc(history, position)?, history.space_at(position)?);
        let frames = [(pc, pc)].into_iter().chain(callers.iter().map(|&address| (address, address - 1)));
        let mut text = String::new();
        for (number, (address, site)) in frames.take(limit).enumerate() {
            let function = space.function(site).map_or("??".into(), |function| function.name());
            let line = space.line(site).map_or(String::new(), |line| format!(" at {}:{}", line.file, line.line));
            text += &format!("#{number:<2} {address} in {}\n", Plain(format_args!("{function}{line}")));
        }
        if callers.len() >= limit {
            text += "More frames follow: give a larger count.\n";
        }
        Some(text)
    }

    /// Returns a warning if a thread's frames are at made-up addresses.
    pub(super) fn explain_artificial_stack(&mut self, thread: ThreadId) -> Option<String> {
        let range = if self.is_32_bit() { arm::ARTIFICIAL_STACK } else { ARTIFICIAL_STACK };
        let is_artificial = self.frames(thread).is_some_and(|frames| frames.is_artificial);
        let (Address(start), Address(end)) = (range.start, range.end);
        is_artificial.then(|| {
            format!("The real stack pointer is not known here. Addresses from {start:#x} to {end:#x} are artificial.")
        })
    }

    /// Returns what the user must know of the frames at a place that a move or a jump has come to.
    pub(super) fn explain_frames(&mut self, thread: ThreadId) -> Vec<String> {
        let artificial = self.explain_artificial_stack(thread);
        let is_new = artificial.is_some() && !std::mem::replace(&mut self.client.knows_stack_is_artificial, true);
        let mut lines = Vec::from_iter(artificial.filter(|_| is_new));
        let is_smashed = self.frames(thread).is_some_and(|frames| frames.has_smashed_register);
        if is_smashed && !self.client.has_script {
            lines.push(
                "x29 or x30 may have been smashed, so the debugger cannot unwind. By the trace, the frames are:".into(),
            );
            lines.extend(self.backtrace(thread, "10").map(|text| text.trim_end().into()));
        }
        lines
    }
}

//! GDB's unwinder needs some registers to hold something else than their true values. This says which, on arriving
//! where they do.

use etmdb_core::{Architecture, Register, Stop, StopReason, ThreadId};

use super::finish::FinishDetector;
use crate::gdb::unwinder::{GdbView, StandIn, arm};

/// What GDB has been told of artificial registers, and that still held at the last place that it may have shown.
#[derive(Default)]
pub struct StandIns(Vec<String>);

impl StandIns {
    /// Returns those of the lines that did not hold at the last place that the user may have seen.
    pub fn announce(&mut self, view: &mut GdbView<'_>, thread: ThreadId) -> Vec<String> {
        let lines = explain_stand_ins(view, thread);
        let new = lines.iter().filter(|line| !self.0.contains(line)).cloned().collect();
        self.0 = lines;
        new
    }
}

/// Returns a line for each register of a thread that is neither true nor unavailable.
pub fn explain_stand_ins(view: &mut GdbView<'_>, thread: ThreadId) -> Vec<String> {
    let architecture = view.architecture();
    let mut lines = Vec::new();
    if architecture.is_aarch32() && view.past(thread).is_some() {
        lines.push(format!(
            "Of cpsr, only the Thumb bit is known here. A register or a caller at {} is unknown.",
            arm::PLACEHOLDER
        ));
    }
    let Some(frames) = view.frames(thread) else { return lines };
    for (&register, stand_in) in &frames.stand_ins {
        let reason = match stand_in {
            StandIn::Expected(Some(real)) => {
                format!("it is as GDB expects it where no unwind table says more, and is really {real:#x}")
            }
            StandIn::Expected(None) => "it is as GDB expects it where no unwind table says more".into(),
            StandIn::Presumed => "it is not known, and is given as it would be if no slot was overwritten".into(),
            StandIn::Unsigned => "it lacks its authentication code, which is not known".into(),
            StandIn::JumpBuffer => "it leads GDB to where longjmp will land".into(),
        };
        lines.push(format!("{} is artificial here: {reason}.", name(register, architecture)));
    }
    lines
}

/// Whether a stop has artificial registers, but lies in a call that GDB is stepping through, and so will not be shown.
pub fn is_passing(view: &mut GdbView<'_>, finish: &mut FinishDetector, Stop { thread, reason }: Stop) -> bool {
    // A GDB that cannot unwind does not know that it is in a call.
    if view.frames(thread).is_none_or(|frames| frames.stand_ins.is_empty() || !frames.misread.is_empty()) {
        return false;
    }
    let here = view.position(thread);
    let Some(history) = view.histories().get(thread) else { return false };
    let (Some(pc), Some(space)) = (view.pc(thread), history.space_at(here)) else { return false };
    let start = finish.start_of(thread).unwrap_or(history.last());
    reason == StopReason::Stepped
        && history.gaps_between(start.min(here), start.max(here)).next().is_none()
        && finish.has_unwinder_breakpoint(space)
        && view.cursor().depth(history, here) > view.cursor().depth(history, start)
        // `step` ends in a call, but only where a line begins.
        && space.line(pc).is_none_or(|line| space.line(pc - 1) == Some(line))
}

/// Returns GDB's name for a general register.
fn name(register: Register, architecture: Architecture) -> String {
    match architecture {
        _ if register == architecture.sp() => "sp".into(),
        Architecture::Arm if register == architecture.lr() => "lr".into(),
        Architecture::Arm => format!("r{}", register.0),
        Architecture::AArch64 { .. } => format!("x{}", register.0),
    }
}

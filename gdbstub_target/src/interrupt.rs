//! Keeps a Ctrl-C until GDB has stopped for it.
//!
//! GDB sends one interrupt, and forgets it at the next stop. If it runs on from that stop by itself, as it does where a
//! condition is false or a `next` is unfinished, the interrupt is still owed.

use std::time::Duration;

use etmdb_core::StopReason;

/// A GDB that sends nothing for this long is taken to be at its prompt, which is all that the user wanted.
const AT_PROMPT: Duration = Duration::from_millis(500);

/// What GDB does after a stop.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum AfterStop {
    /// It goes back to its prompt.
    #[default]
    Prompt,
    /// It may run on.
    MayRunOn,
    /// It usually runs on, and may read symbols for long before that.
    RunsOn,
}

/// Whether the user is still owed a stop for a Ctrl-C.
#[derive(Default)]
pub struct PendingInterrupt {
    is_owed: bool,
    after_stop: AfterStop,
    /// How long GDB has sent nothing.
    silence: Duration,
}

impl PendingInterrupt {
    /// Notes a Ctrl-C. One that comes while GDB is at its prompt is dropped.
    pub fn request(&mut self) {
        self.is_owed |= self.after_stop != AfterStop::Prompt;
    }

    /// Notes that the target has started to move, and returns whether it must be interrupted at once.
    pub fn note_resume(&mut self) -> bool {
        self.after_stop = AfterStop::MayRunOn;
        self.is_owed
    }

    /// Notes a stop, and returns the reason to report.
    ///
    /// A step may always end before an interrupt can cut it short, so its end is reported as the interrupt.
    pub fn note_stop(&mut self, reason: StopReason) -> StopReason {
        use StopReason::*;
        const INTERRUPTED: StopReason = Signal(etmdb_core::Signal::INT);
        let reason = if self.is_owed && reason == Stepped { INTERRUPTED } else { reason };
        self.after_stop = match reason {
            INTERRUPTED
            | Signal(etmdb_core::Signal(0))
            | HistoryBegin
            | HistoryEnd
            | NoneResumed
            | Exited(_)
            | Killed(_) => AfterStop::Prompt,
            Stepped | SoftwareBreakpoint | HardwareBreakpoint | Watchpoint(..) | Signal(_) => AfterStop::MayRunOn,
            CallEntered(_) | CallReturned(_) => AfterStop::MayRunOn,
            LibrariesChanged | Forked(_) | Vforked(_) | VforkDone | Executed => AfterStop::RunsOn,
        };
        self.is_owed &= self.after_stop != AfterStop::Prompt;
        reason
    }

    /// Notes that GDB has sent nothing for this much longer, with the target stopped.
    pub fn note_silence(&mut self, time: Duration) {
        self.silence += time;
        self.is_owed &= self.silence < AT_PROMPT || self.after_stop == AfterStop::RunsOn;
    }

    /// Notes that GDB has sent something.
    pub fn note_input(&mut self) {
        self.silence = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use etmdb_core::Signal;

    use super::*;

    const INT: StopReason = StopReason::Signal(Signal::INT);

    /// Returns the answers for an interrupt just before the stop, and for one that crosses it on the wire.
    fn is_owed_after(reason: StopReason, silence: Duration) -> [bool; 2] {
        [false, true].map(|crosses| {
            let mut interrupt = PendingInterrupt::default();
            interrupt.note_resume();
            if !crosses {
                interrupt.request();
            }
            interrupt.note_stop(reason);
            if crosses {
                interrupt.request();
            }
            interrupt.note_silence(silence);
            interrupt.note_resume()
        })
    }

    #[test]
    fn an_interrupt_outlasts_the_stops_from_which_gdb_may_run_on() {
        for reason in [StopReason::SoftwareBreakpoint, StopReason::Signal(Signal(14)), StopReason::Executed] {
            assert_eq!(is_owed_after(reason, AT_PROMPT / 2), [true; 2], "{reason:?}");
        }
        for reason in [INT, StopReason::HistoryBegin, StopReason::Exited(0)] {
            assert_eq!(is_owed_after(reason, Duration::ZERO), [false; 2], "{reason:?}");
        }
        assert_eq!(is_owed_after(StopReason::Stepped, Duration::ZERO), [false, true]);
    }

    #[test]
    fn an_interrupt_lapses_at_the_prompt_but_not_while_gdb_reads_a_new_program() {
        assert_eq!(is_owed_after(StopReason::SoftwareBreakpoint, AT_PROMPT), [false; 2]);
        assert_eq!(is_owed_after(StopReason::Executed, AT_PROMPT), [true; 2]);
    }

    #[test]
    fn one_step_stands_for_it() {
        let mut interrupt = PendingInterrupt::default();
        interrupt.note_resume();
        interrupt.request();
        assert_eq!([(); 2].map(|()| interrupt.note_stop(StopReason::Stepped)), [INT, StopReason::Stepped]);
    }
}

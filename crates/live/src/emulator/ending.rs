//! The ways in which an emulated program ends, or leaves the emulator.

use std::sync::Arc;
use std::time::Duration;

use etmdb_core::{Action, Signal, Stop, StopReason, ThreadId};

use super::{Emulator, State};
use crate::Result;
use crate::process::{Control, ProcessInfo};

const EXECUTED: &str = "The program has called exec. The new program runs outside the emulator, untraced.";

impl Emulator {
    pub(super) fn wait_for_death(&mut self, timeout: Duration) -> Result<Option<Stop>> {
        let status = self.qemu.status()?;
        if status.is_none() {
            std::thread::sleep(timeout.min(Duration::from_millis(5)));
        }
        Ok(status.map(|reason| self.end(reason)))
    }

    pub(super) fn note_stub_gone(&mut self) {
        self.state = State::Dying;
        if self.control.channel.has_executed() {
            self.warnings.push(EXECUTED.into());
            self.state = State::Executed;
        }
    }

    pub(super) fn give_up(&mut self, cause: &str) -> Result<Stop> {
        self.warnings.push(format!("The emulator has lost control of the program, and has killed it: {cause}."));
        self.qemu.kill()?;
        Ok(self.end(StopReason::Killed(Signal(libc::SIGKILL))))
    }

    pub(super) fn end(&mut self, reason: StopReason) -> Stop {
        self.state = State::Ended;
        let is_traced = self.control.recorder.is_on();
        self.control.recorder.names.note_exit_of_all(is_traced);
        Stop { thread: ThreadId(self.id()), reason }
    }
}

impl Drop for Emulator {
    /// QEMU cannot outlive us, so a detached program is seen to its end.
    fn drop(&mut self) {
        if self.state != State::Detached {
            return;
        }
        // Nobody is left to act on a request to quit.
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            signal_hook::flag::register_conditional_default(signal, Arc::new(true.into())).ok();
        }
        while self.state != State::Ended {
            let resumed = self.wait(Duration::from_secs(1)).and_then(|stop| match stop {
                Some(Stop { thread, reason: StopReason::Signal(signal) }) => {
                    self.control.plan(&[(thread, Action::Continue(Some(signal)))], true);
                    self.control.go().map(|stop| self.early_stop = stop)
                }
                _ => Ok(()),
            });
            if resumed.is_err() {
                return;
            }
        }
    }
}

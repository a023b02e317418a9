//! Signals.

use serde::{Deserialize, Serialize};

/// A signal, by its Linux number. [`remote_signals`](crate::remote_signals) has the remote protocol's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signal(pub i32);

impl Signal {
    /// SIGINT, which is how an interrupt is reported.
    pub const INT: Self = Self(2);
    /// SIGTRAP.
    pub const TRAP: Self = Self(5);

    /// Whether it ends a process that neither handles nor ignores it.
    pub fn is_fatal_by_default(self) -> bool {
        use nix::sys::signal::Signal::*;
        !matches!(self.0.try_into(), Ok(SIGCHLD | SIGCONT | SIGURG | SIGWINCH | SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU))
    }

    /// Whether it is one of the signals of a crash, which by default dump a core. SIGTRAP is not counted.
    pub fn is_crash(self) -> bool {
        use nix::sys::signal::Signal::*;
        matches!(
            self.0.try_into(),
            Ok(SIGQUIT | SIGILL | SIGABRT | SIGBUS | SIGFPE | SIGSEGV | SIGXCPU | SIGXFSZ | SIGSYS)
        )
    }
}

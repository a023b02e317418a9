//! The state of a core that decides which code it runs, and for whom.

use std::fmt;

use etmdb_core::ThreadId;

/// The security state of a core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Security {
    /// Secure state.
    #[default]
    Secure,
    /// Non-secure state, in which Linux usually runs.
    NonSecure,
    /// Root state, of the Realm Management Extension.
    Root,
    /// Realm state, of the Realm Management Extension.
    Realm,
}

/// The state of the core, as the trace reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// The exception level, if it is known. ETMv3 and PTM report only EL2.
    pub exception_level: Option<u8>,
    /// The security state.
    pub security: Security,
    /// Whether the core is in AArch64, rather than AArch32.
    pub aarch64: bool,
    /// Linux's thread ID, where the tracer was set to report it.
    pub thread: Option<ThreadId>,
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.aarch64 { "AArch64" } else { "AArch32" })?;
        if let Some(level) = self.exception_level {
            write!(f, " EL{level}")?;
        }
        f.write_str(match self.security {
            Security::Secure => " secure",
            Security::NonSecure => " non-secure",
            Security::Root => " root",
            Security::Realm => " realm",
        })?;
        if let Some(thread) = self.thread {
            write!(f, " thread {thread}")?;
        }
        Ok(())
    }
}

//! The state of a core that decides which code it runs, and for whom.

use std::fmt;

use etmdb_core::ThreadId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Security {
    #[default]
    Secure,
    NonSecure,
    Root,
    Realm,
}

/// The state of the core, as the trace reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// ETMv3 and PTM report only EL2.
    pub exception_level: Option<u8>,
    pub security: Security,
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

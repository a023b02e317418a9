//! Small pieces of text that every listing uses.

use std::fmt::{self, Write};

use crate::decode::Gap;

/// Text from a file or a process, with control characters escaped so that a terminal shows it rather than obeys it.
pub struct Plain<T>(pub T);

impl<T: fmt::Display> fmt::Display for Plain<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|character| match character.is_control() {
            true => write!(f, "{}", character.escape_default()),
            false => f.write_char(character),
        })
    }
}

/// The causes of one gap.
pub struct Causes<'a>(pub &'a [Gap]);

impl fmt::Display for Causes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separators = std::iter::once("").chain(std::iter::repeat("; "));
        self.0.iter().zip(separators).try_for_each(|(gap, separator)| write!(f, "{separator}{}", Plain(gap)))
    }
}

/// "1 gap", "2 gaps".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "SIGSEGV", or "signal 40".
pub struct SignalName(pub gdbstub_target::Signal);

impl fmt::Display for SignalName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match nix::sys::signal::Signal::try_from(self.0.0) {
            Ok(signal) => signal.fmt(f),
            Err(_) => write!(f, "signal {}", self.0.0),
        }
    }
}

//! Small pieces of text that every listing uses.

use std::fmt::{
    Write, {self},
};

use etmdb_decode::Gap;

/// Text from a file or a process, with control characters escaped so that a terminal shows it rather than obeys it.
pub struct Plain<T>(pub T);

impl<T: fmt::Display> fmt::Display for Plain<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|character| match is_obeyed(character) {
            true => write!(f, "{}", character.escape_default()),
            false => f.write_char(character),
        })
    }
}

/// Control characters, and those that reorder the text after them.
fn is_obeyed(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// JSON in printable ASCII, which no terminal obeys and no locale changes. `{:#}` indents it.
pub struct Json(pub serde_json::Value);

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = if f.alternate() { format!("{:#}", self.0) } else { self.0.to_string() };
        // Within strings, JSON itself escapes only what is below a space.
        text.chars().try_for_each(|character| match character > '~' {
            true => character.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(f, "\\u{unit:04x}")),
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
pub struct SignalName(pub etmdb_core::Signal);

impl fmt::Display for SignalName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match nix::sys::signal::Signal::try_from(self.0.0) {
            Ok(signal) => signal.fmt(f),
            Err(_) => write!(f, "signal {}", self.0.0),
        }
    }
}

//! Small pieces of text that every listing uses.

use std::fmt::{self, Write};

use etmdb_core::Address;
use etmdb_decode::Gap;
use etmdb_replay::Doubts;

/// Text from a file or a process, with control characters escaped so that a terminal shows it rather than obeys it.
pub struct Plain<T>(pub T);

impl<T: fmt::Display> fmt::Display for Plain<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for character in self.0.to_string().chars() {
            if is_terminal_control(character) {
                write!(f, "{}", character.escape_default())?;
            } else {
                f.write_char(character)?;
            }
        }
        Ok(())
    }
}

/// Returns whether this is a control character, or one that reorders the text after it.
fn is_terminal_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// JSON in printable ASCII, which no terminal obeys and no locale changes. `{:#}` indents it.
pub struct Json(pub serde_json::Value);

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = if f.alternate() { format!("{:#}", self.0) } else { self.0.to_string() };
        // Within strings, JSON itself escapes only what is below a space.
        for character in text.chars() {
            if character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    write!(f, "\\u{unit:04x}")?;
                }
            } else {
                f.write_char(character)?;
            }
        }
        Ok(())
    }
}

/// The causes of one gap.
pub struct Causes<'a>(pub &'a [Gap]);

impl fmt::Display for Causes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, gap) in self.0.iter().enumerate() {
            let separator = if index == 0 { "" } else { "; " };
            write!(f, "{separator}{}", Plain(gap))?;
        }
        Ok(())
    }
}

/// Returns a count with its noun, as in "1 gap" and "2 gaps".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The name of a signal, as in "SIGSEGV" or "signal 40".
pub struct SignalName(pub etmdb_core::Signal);

impl fmt::Display for SignalName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match nix::sys::signal::Signal::try_from(self.0.0) {
            Ok(signal) => signal.fmt(f),
            Err(_) => write!(f, "signal {}", self.0.0),
        }
    }
}

/// Returns where an address lies, as in "8 bytes into" or "just past the end of". The block's name is to follow.
pub fn position_in_block(address: Address, start: Address, size: Option<u64>) -> String {
    match size.map(|size| start + size.max(1)) {
        _ if address == start => "at the start of".into(),
        _ if address < start => format!("{} before", counted(start - address, "byte")),
        Some(end) if address == end => "just past the end of".into(),
        Some(end) if address > end => format!("{} past the end of", counted(address - end, "byte")),
        _ => format!("{} into", counted(address - start, "byte")),
    }
}

/// Returns what else may have written to some memory, in words that can follow "by".
pub fn other_writers(doubts: &Doubts) -> Option<String> {
    let mut others = Vec::new();
    if doubts.suspects > 0 {
        others.push(format!("{} with an unknown address", counted(doubts.suspects, "instruction")));
    }
    if doubts.has_gap {
        others.push("code that ran in a gap".into());
    }
    if doubts.has_hidden_threads {
        others.push("a thread that was not traced".into());
    }
    if !doubts.rivals.is_empty() || doubts.may_be_later {
        others.push("a thread whose order with the others is not known".into());
    }
    (!others.is_empty()).then(|| others.join(", or by "))
}

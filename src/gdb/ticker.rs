//! The line that shows how a long move is getting on.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use etmdb_core::progress::PATIENCE;

/// The progress line of one connection.
#[derive(Default)]
pub struct Ticker {
    /// The time when the move under way was first found to be unfinished.
    since: Option<Instant>,
    shown: String,
}

impl Ticker {
    /// Returns what makes the line read `text`. With no text, the cursor is left at the start of an empty line.
    fn change_to(&mut self, text: String) -> String {
        let old = std::mem::replace(&mut self.shown, text);
        match self.shown.as_str() {
            text if text == old => String::new(),
            "" => format!("\r{:1$}\r", "", old.len()),
            text => format!("\r{text:0$}", old.len()),
        }
    }

    /// Returns what must go before the rest of the console's output. `work` is what the move is busy with, and the line
    /// is shown only while the console `is_quiet`. It is on GDB's terminal if it has one, and otherwise on the
    /// server's.
    pub fn tick(&mut self, work: Option<String>, is_quiet: bool, gdb_has_terminal: bool) -> String {
        let mut text = String::new();
        if let Some(work) = work {
            let waited = self.since.get_or_insert_with(Instant::now).elapsed();
            if waited >= PATIENCE && is_quiet {
                text = format!("{work}, {} s", waited.as_secs());
            }
        } else {
            self.since = None;
        }
        let change = self.change_to(text);
        if gdb_has_terminal {
            return change;
        } else if !change.is_empty() && io::stderr().is_terminal() {
            let _ = io::stderr().write_all(change.as_bytes());
        }
        String::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_covers_the_one_before_and_is_wiped_once() {
        let mut ticker = Ticker::default();
        let changes = ["", "long", "long", "ab", "", ""].map(|text| ticker.change_to(text.into()));
        assert_eq!(changes, ["", "\rlong", "", "\rab  ", "\r  \r", ""]);
    }
}

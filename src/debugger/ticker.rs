//! The line that shows how a long move is getting on.

use std::io::{
    IsTerminal, Write, {self},
};
use std::time::Instant;

use etmdb_core::progress::PATIENCE;

use super::Debugger;

#[derive(Default)]
pub(super) struct Ticker {
    /// When the move under way was first found to be unfinished.
    since: Option<Instant>,
    shown: String,
}

impl Ticker {
    /// What to print so that the line reads `text`. With no text, the cursor is left at the start of an empty line.
    fn change_to(&mut self, text: String) -> String {
        let old = std::mem::replace(&mut self.shown, text);
        match self.shown.as_str() {
            text if text == old => String::new(),
            "" => format!("\r{:1$}\r", "", old.len()),
            text => format!("\r{text:0$}", old.len()),
        }
    }
}

impl Debugger {
    /// Returns what must go before the rest of the console's output. The line is on GDB's terminal if the script has
    /// said that there is one, and otherwise on the server's.
    pub(super) fn tick(&mut self) -> String {
        let work = self.work_under_way();
        let ticker = &mut self.client.ticker;
        ticker.since = work.as_ref().map(|_| ticker.since.unwrap_or_else(Instant::now));
        let waited = ticker.since.map(|since| since.elapsed()).filter(|waited| *waited >= PATIENCE);
        let text = work.zip(waited).filter(|_| self.console.is_empty());
        let change =
            ticker.change_to(text.map_or(String::new(), |(work, time)| format!("{work}, {} s", time.as_secs())));
        if self.client.has_terminal {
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

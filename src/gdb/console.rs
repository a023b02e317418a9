//! The lines that GDB is to print.

use std::fmt::Display;

use crate::report::Plain;

/// The text that GDB will print at the next stop.
#[derive(Default)]
pub struct Console(String);

impl Console {
    /// Adds a line.
    pub fn say(&mut self, line: impl Display) {
        self.0 += &format!("{line}\n");
    }

    /// Adds a program's output. Its lines and tabs stay, but nothing else can drive the terminal.
    pub fn print(&mut self, output: &str) {
        for piece in output.split_inclusive(['\n', '\t']) {
            let text = piece.trim_end_matches(['\n', '\t']);
            self.0 += &format!("{}{}", Plain(text), &piece[text.len()..]);
        }
    }

    /// Adds each of some lines.
    pub fn say_all(&mut self, lines: impl IntoIterator<Item = impl Display>) {
        for line in lines {
            self.say(line);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the text, and leaves none.
    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.0)
    }
}

//! Which instructions of each thread a timeline shows.

use std::ops::Range;
use std::str::FromStr;

use etmdb_core::parse_number;
use etmdb_history::{History, Position};

/// The instructions of each thread that a timeline shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    /// The newest instructions, by their count.
    Last(u64),
    /// The instructions from the first of these to the second, both included.
    Between(Position, Position),
}

impl Window {
    pub const DEFAULT: Self = Self::Last(1_000_000);

    /// Returns the positions of a history that lie in the window.
    pub(super) fn of(self, history: &History) -> Range<Position> {
        let (start, end) = match self {
            Self::Last(count) => (history.end() - count, history.end()),
            Self::Between(first, last) => (first, last + 1),
        };
        start.max(history.first())..end.min(history.end())
    }
}

impl FromStr for Window {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text| parse_number(text).filter(|&number| number > 0);
        let window = match text.split_once(',') {
            None if text == "all" => Some(Self::Last(u64::MAX)),
            None => number(text).map(Self::Last),
            Some((first, rest)) => number(first).map(Position).and_then(|first| {
                let last = match rest.strip_prefix('+') {
                    Some(count) => first + (number(count)? - 1),
                    None => Position(number(rest)?),
                };
                (first <= last).then_some(Self::Between(first, last))
            }),
        };
        window.ok_or("expected COUNT for the newest instructions, FIRST,LAST in that order, FIRST,+COUNT, or all")
    }
}

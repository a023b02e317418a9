//! Which part of a long listing to show, by the rules of GDB's history commands.

use std::ops::Range;

use etmdb_core::parse_number;
use gdbstub_target::Result;

use crate::gdb::error::failure;
use crate::report::Plain;

/// What a command is to show.
pub enum Page {
    /// The items with these numbers.
    Show(Range<u64>),
    /// There is no more in this direction.
    Say(&'static str),
}

/// Remembers what one command showed last, so that repeating it goes on from there.
#[derive(Clone, Default)]
pub struct Pager {
    shown: Option<Range<u64>>,
}

impl Pager {
    /// Returns the next page, of `size` items unless `argument` says otherwise.
    ///
    /// `argument` is nothing or `+`, `-`, `N`, `N,M`, `N,+COUNT` or `N,-COUNT`. `here` is the thread's own number.
    pub fn turn(&mut self, argument: &str, all: Range<u64>, here: u64, size: u64) -> Result<Page> {
        let argument: String = argument.split_whitespace().collect();
        let page = match (argument.as_str(), self.shown.clone()) {
            // An empty page lies beyond each end, so that turning back shows the last or the first again.
            ("" | "+", Some(shown)) if shown.end >= all.end => {
                self.shown = Some(all.end..all.end);
                return Ok(Page::Say("At the end of the branch trace record.\n"));
            }
            ("-", Some(shown)) if shown.start <= all.start => {
                self.shown = Some(all.start..all.start);
                return Ok(Page::Say("At the start of the branch trace record.\n"));
            }
            ("" | "+", Some(shown)) => shown.end..shown.end.saturating_add(size),
            ("-", Some(shown)) => shown.start.saturating_sub(size)..shown.start,
            // The first page starts here, and fills up from the other side if history runs out.
            ("" | "+", None) => here.min(all.end.saturating_sub(size))..here.saturating_add(size),
            ("-", None) => (here + 1).min(all.end).saturating_sub(size)..(here + 1).max(all.start.saturating_add(size)),
            _ => explicit(&argument, &all, size)?,
        };
        let page = page.start.max(all.start)..page.end.min(all.end);
        self.shown = Some(page.clone());
        Ok(Page::Show(page))
    }
}

/// Parses an argument that names its range.
fn explicit(argument: &str, all: &Range<u64>, size: u64) -> Result<Range<u64>> {
    let number =
        |text| parse_number(text).ok_or_else(|| failure(format!("Expected positive number, got: {}.", Plain(text))));
    let (first, rest) = argument.split_once(',').map_or((argument, None), |(first, rest)| (first, Some(rest)));
    let first = number(first)?;
    let range = match rest {
        None => first..first.saturating_add(size),
        Some(rest) => match rest.split_at_checked(1) {
            Some(("+", count)) => first..first.saturating_add(number(count)?),
            Some(("-", count)) => first.saturating_add(1).saturating_sub(number(count)?)..first.saturating_add(1),
            _ => first..number(rest)?.saturating_add(1),
        },
    };
    if range.is_empty() {
        Err(failure("Bad range."))
    } else if !all.contains(&first) {
        Err(failure(format!("Range out of bounds: the history goes from {} to {}.", all.start, all.end - 1)))
    } else {
        Ok(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(here: u64, arguments: &[&str]) -> Vec<String> {
        let mut pager = Pager::default();
        let page = |argument: &&str| match pager.turn(argument, 1..26, here, 10) {
            Ok(Page::Show(range)) => format!("{}-{}", range.start, range.end - 1),
            Ok(Page::Say(text)) => text[..10].into(),
            Err(error) => error.to_string()[..10].into(),
        };
        arguments.iter().map(page).collect()
    }

    #[test]
    fn repeats_go_on_from_the_last_page() {
        assert_eq!(
            pages(26, &["", "", "-", "-", "-", "-", "+", "+"]),
            ["16-25", "At the end", "16-25", "6-15", "1-5", "At the sta", "1-10", "11-20"]
        );
        assert_eq!(pages(3, &["", "", ""]), ["3-12", "13-22", "23-25"]);
        assert_eq!(pages(3, &["-"]), ["1-10"]);
        assert_eq!(pages(26, &["-"]), ["16-25"]);
    }

    #[test]
    fn ranges_are_inclusive() {
        assert_eq!(
            pages(26, &["3", "3,7", "3, +5", "7,-5", "2,-5", "20,99", "4,4", ""]),
            ["3-12", "3-7", "3-7", "3-7", "1-2", "20-25", "4-4", "5-14"]
        );
        assert_eq!(
            pages(26, &["7,3", "26", "0", "x", "1,+0"]),
            ["Bad range.", "Range out ", "Range out ", "Expected p", "Bad range."]
        );
    }
}

//! Sets of CPUs, written as Linux writes them: `0,2-3`.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How many CPUs `sched_setaffinity` is told of.
const LIMIT: u32 = libc::CPU_SETSIZE as u32;

/// A set of CPUs, by their numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpus(pub BTreeSet<u32>);

impl Cpus {
    /// Returns the CPUs in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().copied()
    }

    /// Whether `cpu` is in the set.
    pub fn contains(&self, cpu: u32) -> bool {
        self.0.contains(&cpu)
    }

    /// Whether the set has no CPU.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the CPUs that are in both sets.
    pub fn and(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    /// Returns the CPUs that are not also in `other`.
    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }

    /// Returns the set as words for a message: `CPU 2` or `CPUs 2-3`.
    pub fn named(&self) -> String {
        format!("CPU{} {self}", if self.0.len() == 1 { "" } else { "s" })
    }
}

impl FromIterator<u32> for Cpus {
    fn from_iter<T: IntoIterator<Item = u32>>(cpus: T) -> Self {
        Self(cpus.into_iter().collect())
    }
}

/// The error for a text that is not a list of CPUs.
#[derive(Debug, thiserror::Error)]
#[error("'{}' is not a list of CPUs: write it as 2 or 0,2-3", .0.escape_debug())]
pub struct ParseCpusError(String);

impl FromStr for Cpus {
    type Err = ParseCpusError;

    fn from_str(text: &str) -> Result<Self, ParseCpusError> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty() && *range.end() < LIMIT)
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();

        Ok(ranges.ok_or_else(|| ParseCpusError(text.into()))?.into_iter().flatten().collect())
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<_> = self.iter().collect();
        let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_as_people_type_them() {
        assert_eq!("7,2,3,4,0".parse::<Cpus>().unwrap().named(), "CPUs 0,2-4,7");
        assert_eq!("1-1".parse::<Cpus>().unwrap().named(), "CPU 1");
        for text in ["", "1,", "3-2", "-1", "one", "0-4000000000"] {
            assert!(text.parse::<Cpus>().unwrap_err().to_string().contains("0,2-3"), "{text}");
        }
    }
}

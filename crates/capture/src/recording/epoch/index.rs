//! The index of an epoch, in postcard's encoding. Every later release must read these types as they stand.
//!
//! That encoding goes by the order of fields and variants. They repeat the journal's types on purpose, so that no
//! change there can change the format.

use std::ops::Range;

use etmdb_core::{Address, Register, Registers};
use etmdb_image::CoreContents;
use serde::{Deserialize, Serialize};

use crate::system_calls::Doubt;

/// The registers that are saved have numbers below this.
const REGISTERS: u16 = 256;

/// All of an epoch but its data. The `Stored` extents, and then the `Write`s, each take the next bytes of that.
#[derive(Serialize, Deserialize)]
pub struct Index {
    pub number: u64,
    pub blocks: Vec<Block>,
    /// The addresses that the next epoch has extents for. If that one is lost, only these are lost with it.
    pub next_extents: Vec<Span>,
    pub snapshot: Option<Snapshot>,
    pub events: Vec<Event>,
}

/// The size and checksum of a block of the data, as it is stored.
#[derive(Serialize, Deserialize)]
pub struct Block {
    pub size: u32,
    pub crc32: u32,
}

/// A range of addresses.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Span {
    pub start: u64,
    pub length: u64,
}

impl Span {
    pub fn of(range: &Range<u64>) -> Self {
        Self { start: range.start, length: range.end.saturating_sub(range.start) }
    }

    /// Returns the range, unless it passes the end of the address space.
    pub fn range(self) -> Option<Range<u64>> {
        Some(self.start..self.start.checked_add(self.length)?)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub threads: Vec<(u32, RegisterList)>,
    pub areas: Vec<Area>,
    pub log: Option<Log>,
    pub changed: Option<Vec<Span>>,
    pub unwritten: Vec<Span>,
    /// What its areas hold, in address order. The rest of them is as in the next snapshot, or in the core.
    pub extents: Vec<(Span, Contents)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Contents {
    Unknown,
    Zero,
    Stored,
    /// The bytes are in one of the manifest's files.
    File {
        file: usize,
        offset: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Log {
    pub counts: Vec<(u32, u64)>,
    pub calls_in_progress: Vec<(u32, Vec<Span>)>,
    pub volatile: Vec<(Span, DoubtName)>,
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    Syscall {
        thread: u32,
        ordinal: u64,
        number: u64,
        arguments: [u64; 6],
        result: u64,
        is_overlapped: bool,
        changes: Vec<Change>,
    },
    Signal {
        thread: u32,
        ordinal: u64,
        signal: i32,
        registers: RegisterList,
        changes: Vec<Change>,
    },
    /// The clocks at the two ends of the `Syscall` that comes next. It is no item of the epoch.
    CallClocks([Vec<(u64, u64)>; 2]),
    /// The clocks at the snapshot. It is no item either.
    SnapshotClocks(Vec<(u64, u64)>),
    /// The `siginfo_t` of the `Signal` that comes next. It is no item either.
    SignalInfo(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub enum Change {
    Write(Span),
    /// A write of bytes that are in one of the manifest's files.
    WriteFile {
        span: Span,
        file: usize,
        offset: u64,
    },
    Zero(Span),
    Forget(Span, DoubtName),
    Move(Span, u64),
    Volatile(Span, DoubtName),
    Stable(Span),
}

impl Change {
    /// Returns the addresses that it is about.
    pub fn span(&self) -> Span {
        match *self {
            Self::Write(span)
            | Self::WriteFile { span, .. }
            | Self::Zero(span)
            | Self::Forget(span, _)
            | Self::Move(span, _)
            | Self::Volatile(span, _)
            | Self::Stable(span) => span,
        }
    }
}

/// Each register by its number, if it is known.
#[derive(Serialize, Deserialize)]
pub struct RegisterList(Vec<Option<u128>>);

impl RegisterList {
    pub fn of(registers: &Registers) -> Self {
        let mut values: Vec<_> = (0..REGISTERS).map(|number| registers.get(Register(number))).collect();
        values.truncate(values.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
        Self(values)
    }

    pub fn registers(&self) -> Registers {
        let mut registers = Registers::default();
        for (number, value) in (0..REGISTERS).zip(&self.0) {
            if let Some(value) = *value {
                registers.set(Register(number), value);
            }
        }
        registers
    }
}

/// A doubt by its name, so that the list of doubts can grow.
#[derive(Serialize, Deserialize)]
pub struct DoubtName(String);

impl DoubtName {
    pub fn of(doubt: Doubt) -> Self {
        Self(serde_json::to_value(doubt).and_then(serde_json::from_value).unwrap_or_default())
    }

    pub fn doubt(&self) -> Doubt {
        serde_json::from_value(self.0.as_str().into()).unwrap_or(Doubt::NotLogged)
    }
}

/// A mapping of the process. The manifest has these too.
#[derive(Serialize, Deserialize)]
pub struct Area {
    span: Span,
    writable: bool,
    executable: bool,
    shared: bool,
    file: Option<(String, u64)>,
    keep: Keep,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Keep {
    All,
    Headers,
    Zero,
    Nothing,
}

impl Area {
    pub fn of(area: &etmdb_image::Area) -> Self {
        Self {
            span: Span::of(&(area.range.start.0..area.range.end.0)),
            writable: area.writable,
            executable: area.executable,
            shared: area.shared,
            file: area.file.as_ref().map(|(path, offset)| (path.to_string_lossy().into(), *offset)),
            keep: match area.keep {
                CoreContents::All => Keep::All,
                CoreContents::Headers => Keep::Headers,
                CoreContents::Zero => Keep::Zero,
                CoreContents::Nothing => Keep::Nothing,
            },
        }
    }

    /// Returns the areas, or `None` if they overlap or are out of order. Empty ones are left out.
    pub fn list(saved: &[Self]) -> Option<Vec<etmdb_image::Area>> {
        let areas: Vec<_> = saved.iter().filter(|area| area.span.length > 0).map(Self::area).collect::<Option<_>>()?;
        areas.is_sorted_by(|low, high| low.range.end <= high.range.start).then_some(areas)
    }

    fn area(&self) -> Option<etmdb_image::Area> {
        let range = self.span.range()?;
        Some(etmdb_image::Area {
            range: Address(range.start)..Address(range.end),
            writable: self.writable,
            executable: self.executable,
            shared: self.shared,
            file: self.file.as_ref().map(|(path, offset)| (path.into(), *offset)),
            keep: match self.keep {
                Keep::All => CoreContents::All,
                Keep::Headers => CoreContents::Headers,
                Keep::Zero => CoreContents::Zero,
                Keep::Nothing => CoreContents::Nothing,
            },
        })
    }
}

//! For each byte of memory, the load or store whose value says what it holds.

use std::collections::BTreeMap;
use std::ops::Range;

use super::effect::{Effect, EffectKind};
use crate::algebra::Value;

/// How many cells are stored together.
pub const LINE: u64 = 64;

/// One byte of the value of an effect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Cell(u32);

/// Where a byte lies in the value of a load or a store.
pub struct ByteSource {
    pub value: Value,
    /// The size of the value, in bytes.
    pub size: u32,
    /// The index of the byte within it.
    pub byte: u32,
}

impl Cell {
    /// Nothing in the sweep has touched the byte.
    pub const UNTOUCHED: Self = Self(u32::MAX);
    /// The byte has been overwritten with something that is not known.
    pub const UNKNOWN: Self = Self(u32::MAX - 1);

    pub fn new(effect: usize, byte: usize) -> Self {
        Self((effect << 3 | byte) as u32)
    }

    /// Returns the value that the byte is part of, if it has one.
    pub fn source(self, effects: &[Effect]) -> Option<ByteSource> {
        match effects.get(self.0 as usize >> 3)?.kind {
            EffectKind::Load { access, value, .. } | EffectKind::Store { access, value, .. } => {
                Some(ByteSource { value, size: access.size, byte: self.0 & 7 })
            }
            _ => None,
        }
    }

    /// Returns the value of an access, if the cells are exactly its bytes in order.
    #[inline]
    pub fn whole_value(cells: &[Self], effects: &[Effect]) -> Option<Value> {
        let source = cells.first()?.source(effects)?;
        let is_whole = source.byte == 0
            && source.size as usize == cells.len()
            && cells.iter().zip(cells[0].0..).all(|(cell, expected)| cell.0 == expected);
        is_whole.then_some(source.value)
    }
}

/// The cells of one class of addresses, in lines.
#[derive(Default)]
pub struct Cells(BTreeMap<u64, Box<[Cell; LINE as usize]>>);

impl Cells {
    /// Returns each line that has been touched, with its first address.
    pub fn lines(&self) -> impl Iterator<Item = (u64, &[Cell; LINE as usize])> {
        self.0.iter().map(|(&number, line)| (number * LINE, &**line))
    }

    /// Returns the cells of a range of at most eight bytes.
    pub fn get(&self, range: &Range<u64>) -> [Cell; 8] {
        let (mut cells, mut line) = ([Cell::UNTOUCHED; 8], None);
        for (index, address) in range.clone().enumerate() {
            if index == 0 || address % LINE == 0 {
                line = self.0.get(&(address / LINE));
            }
            cells[index] = line.map_or(Cell::UNTOUCHED, |line| line[(address % LINE) as usize]);
        }
        cells
    }

    pub fn set(&mut self, range: &Range<u64>, cells: [Cell; 8]) {
        let (mut address, mut cells) = (range.start, &cells[..(range.end - range.start) as usize]);
        while !cells.is_empty() {
            let offset = (address % LINE) as usize;
            let (part, rest) = cells.split_at(cells.len().min(LINE as usize - offset));
            let line = self.0.entry(address / LINE).or_insert_with(|| Box::new([Cell::UNTOUCHED; LINE as usize]));
            line[offset..][..part.len()].copy_from_slice(part);
            address += part.len() as u64;
            cells = rest;
        }
    }

    /// Makes a range untouched again.
    pub fn clear(&mut self, range: &Range<u64>) {
        // Lines that are cleared whole are removed.
        let whole = self.0.extract_if(range.start / LINE..range.end.div_ceil(LINE), |&number, line| {
            let (from, to) = (range.start.saturating_sub(number * LINE), (range.end - number * LINE).min(LINE));
            line[from as usize..to as usize].fill(Cell::UNTOUCHED);
            to - from == LINE
        });
        whole.for_each(drop);
    }
}

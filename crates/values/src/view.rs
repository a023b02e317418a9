//! Memory as seen from one point of a sweep: for each byte, the nearest access that nothing can have come after.
//!
//! A sweep may go either way. Forward, a load sees earlier accesses. Backward, a load or a store sees later loads.

use std::collections::BTreeMap;
use std::ops::Range;

use etmdb_capture::EVERYWHERE;
use etmdb_history::Direction;
use rustc_hash::FxHashMap;

use super::algebra::{Bits, Class, Graph, Value, ones};
use super::effect::{Content, Effect, Extent, Kind, Surroundings, Time};
use super::machine::Access;
use super::memory::Memory;

const LINE: u64 = 64;

/// One byte of the value of an effect.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Cell(u32);

impl Cell {
    /// Nothing in the sweep has touched the byte.
    const UNTOUCHED: Self = Self(u32::MAX);
    const UNKNOWN: Self = Self(u32::MAX - 1);

    fn new(effect: usize, byte: usize) -> Self {
        Self((effect << 3 | byte) as u32)
    }

    /// The value that it is part of, the size of that, and which byte it is.
    fn source(self, effects: &[Effect]) -> Option<(Value, u32, u32)> {
        match effects.get(self.0 as usize >> 3)?.kind {
            Kind::Load { access, value, .. } | Kind::Store { access, value, .. } => {
                Some((value, access.size, self.0 & 7))
            }
            _ => None,
        }
    }
}

/// The cells of one class, in lines.
#[derive(Default)]
struct Cells(BTreeMap<u64, Box<[Cell; LINE as usize]>>);

impl Cells {
    /// At most eight.
    fn get(&self, range: &Range<u64>) -> [Cell; 8] {
        let (mut cells, mut line) = ([Cell::UNTOUCHED; 8], None);
        for (index, address) in range.clone().enumerate() {
            if index == 0 || address % LINE == 0 {
                line = self.0.get(&(address / LINE));
            }
            cells[index] = line.map_or(Cell::UNTOUCHED, |line| line[(address % LINE) as usize]);
        }
        cells
    }

    fn set(&mut self, range: &Range<u64>, cells: [Cell; 8]) {
        let (mut address, mut cells) = (range.start, &cells[..(range.end - range.start) as usize]);
        while !cells.is_empty() {
            let offset = (address % LINE) as usize;
            let (part, rest) = cells.split_at(cells.len().min(LINE as usize - offset));
            let line = self.0.entry(address / LINE).or_insert_with(|| Box::new([Cell::UNTOUCHED; LINE as usize]));
            line[offset..][..part.len()].copy_from_slice(part);
            (address, cells) = (address + part.len() as u64, rest);
        }
    }

    fn clear(&mut self, range: &Range<u64>) {
        let whole = self.0.extract_if(range.start / LINE..range.end.div_ceil(LINE), |&number, line| {
            let (from, to) = (range.start.saturating_sub(number * LINE), (range.end - number * LINE).min(LINE));
            line[from as usize..to as usize].fill(Cell::UNTOUCHED);
            to - from == LINE
        });
        whole.for_each(drop);
    }
}

/// What a sweep works on.
pub struct Facts<'a> {
    pub graph: &'a mut Graph,
    pub effects: &'a [Effect],
    pub surroundings: &'a Surroundings,
}

/// A load, and what bears on whether it can be tied to other accesses.
#[derive(Clone, Copy)]
pub struct Load {
    pub access: Access,
    pub time: Time,
    pub space: u32,
    pub is_volatile: bool,
}

pub struct View {
    direction: Direction,
    /// What was known where the sweep began, less what may have been overwritten.
    memory: Memory,
    concrete: Cells,
    others: FxHashMap<Class, Cells>,
    /// The last range of addresses to be forgotten, if nothing has been added since.
    blank: Option<Range<u64>>,
    /// Whether some store's address or condition was not known.
    pub has_doubts: bool,
}

impl View {
    pub fn new(direction: Direction, memory: Memory) -> Self {
        let (concrete, others) = Default::default();
        Self { direction, memory, concrete, others, blank: None, has_doubts: false }
    }

    /// Passes an effect, and learns what it has in common with the accesses in view.
    pub fn pass(&mut self, facts: &mut Facts<'_>, index: usize) {
        match facts.effects[index].kind {
            Kind::Load { access, value, space, is_volatile } => {
                let time = facts.effects[index].time;
                self.load(facts, index, Load { access, time, space, is_volatile }, Some(value));
            }
            Kind::Store { access, value, condition } => self.store(facts, index, access, value, condition),
            Kind::Fill { address, length, ref content } => {
                let extent = Extent::up_to(facts.graph, address, length);
                let is_exact = extent.is_concrete() && facts.graph.constant(length).is_some();
                self.has_doubts |= !is_exact;
                self.overwrite(&extent);
                self.cells(extent.class).clear(&extent.range);
                if extent.is_concrete() {
                    self.memory.forget(extent.range.clone());
                }
                match content {
                    _ if !is_exact || self.direction == Direction::Backward => return,
                    Content::Unknown => return,
                    Content::Zero => self.memory.zero(extent.range),
                    Content::Bytes(bytes) => {
                        self.memory.write(extent.range.start, &bytes.iter().copied().map(Some).collect::<Vec<_>>());
                    }
                }
                self.blank = None;
            }
            Kind::Remap { address, length } => {
                self.memory.unprotect(Extent::up_to(facts.graph, address, length).bounds);
                self.blank = None;
            }
            Kind::Gap => {
                self.memory.unprotect(EVERYWHERE);
                self.blank = None;
                self.forget_all();
            }
            Kind::Scribble => self.forget_all(),
        }
    }

    /// The value of the load that is, or is about to be, the effect at `index`.
    pub fn load(
        &mut self,
        facts: &mut Facts<'_>,
        index: usize,
        Load { access, time, space, is_volatile }: Load,
        value: Option<Value>,
    ) -> Value {
        let extent = Extent::new(facts.graph, access.address, access.size.into());
        let is_volatile = (is_volatile || facts.surroundings.is_volatile(facts.graph, &extent, time))
            && !(extent.is_concrete() && self.memory.is_read_only(&extent.range));
        let cells = if is_volatile { [Cell::UNKNOWN; 8] } else { self.cells(extent.class).get(&extent.range) };
        let (value, is_settled) = self.link(facts, &extent, cells, value, Some(space));
        if !is_volatile && !is_settled {
            let own = |byte: usize| {
                if cells[byte].source(facts.effects).is_some() { cells[byte] } else { Cell::new(index, byte) }
            };
            let cells = std::array::from_fn(own);
            self.record(&extent, cells);
        }
        value
    }

    fn store(&mut self, facts: &mut Facts<'_>, index: usize, access: Access, value: Value, condition: Value) {
        let (extent, condition) =
            (Extent::new(facts.graph, access.address, access.size.into()), facts.graph.constant(condition));
        if condition == Some(0) {
            return;
        }
        self.has_doubts |= condition.is_none() || !extent.is_concrete();
        let time = facts.effects[index].time;
        let is_usable = condition.is_some() && !facts.surroundings.is_volatile(facts.graph, &extent, time);
        if is_usable && self.direction == Direction::Backward {
            let cells = self.cells(extent.class).get(&extent.range);
            self.link(facts, &extent, cells, Some(value), None);
        }
        self.overwrite(&extent);
        let is_seen = is_usable && self.direction == Direction::Forward;
        self.record(&extent, std::array::from_fn(|byte| if is_seen { Cell::new(index, byte) } else { Cell::UNKNOWN }));
    }

    /// Ties a value to what is in view at an extent. Also says whether the access adds nothing to the view.
    fn link(
        &self,
        Facts { graph, effects, surroundings }: &mut Facts<'_>,
        extent: &Extent,
        cells: [Cell; 8],
        value: Option<Value>,
        space: Option<u32>,
    ) -> (Value, bool) {
        let cells = &cells[..extent.len() as usize];
        if let Some((source, size, 0)) = cells.first().and_then(|cell| cell.source(effects))
            && size as usize == cells.len()
            && cells.iter().zip(cells[0].0..).all(|(cell, expected)| cell.0 == expected)
        {
            value.inspect(|&value| graph.equate(value, source));
            return (source, true);
        }
        let mut fixed = [None; 8];
        if extent.is_concrete() && cells.iter().any(|cell| cell.source(effects).is_none()) {
            match space.and_then(|space| surroundings.constants(space, extent).get(..cells.len())) {
                Some(bytes) => fixed.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = Some(byte)),
                None => {
                    self.memory.read(extent.range.start, &mut fixed[..cells.len()]);
                    fixed
                        .iter_mut()
                        .zip(cells)
                        .filter(|(_, cell)| **cell != Cell::UNTOUCHED)
                        .for_each(|(out, _)| *out = None);
                }
            }
        }
        let mut bits = Bits::at_most(ones(8 * cells.len() as u32));
        for (byte, (cell, fixed)) in (0..).zip(cells.iter().zip(fixed)) {
            let part = match cell.source(effects) {
                Some((source, _, from)) => graph.bits(source).moved_right(8 * from),
                None => fixed.map_or(Bits::UNKNOWN, |fixed| Bits::exactly(fixed.into())),
            };
            bits = bits.with(part.within(0xff).moved_left(8 * byte));
        }
        let Some(value) = value else { return (graph.partly(bits), bits.exact().is_some()) };
        graph.learn(value, bits);
        if bits.exact().is_none() {
            let own = graph.bits(value);
            for (byte, (source, _, to)) in
                (0..).zip(cells).filter_map(|(byte, cell)| Some((byte, cell.source(effects)?)))
            {
                graph.learn(source, own.moved_right(8 * byte).within(0xff).moved_left(8 * to));
            }
        }
        (value, bits.exact().is_some())
    }

    fn cells(&mut self, class: Class) -> &mut Cells {
        if class == Class::CONSTANTS { &mut self.concrete } else { self.others.entry(class).or_default() }
    }

    fn record(&mut self, extent: &Extent, cells: [Cell; 8]) {
        self.cells(extent.class).set(&extent.range, cells);
        if extent.is_concrete() {
            self.blank = None;
        }
    }

    /// Forgets what a write to the extent may change in the other classes.
    fn overwrite(&mut self, extent: &Extent) {
        if extent.range.is_empty() {
            return;
        }
        if !extent.is_concrete() {
            self.forget_concrete(extent.bounds.clone());
        }
        // A new map, because going through a large one that has been emptied would cost as much each time.
        if self.others.keys().any(|&class| class != extent.class) {
            self.others = self.others.remove_entry(&extent.class).into_iter().collect();
        }
    }

    fn forget_all(&mut self) {
        self.forget_concrete(EVERYWHERE);
        self.others = FxHashMap::default();
    }

    fn forget_concrete(&mut self, range: Range<u64>) {
        // Most stores that are not known come in crowds, and only the first has anything to destroy.
        if self.blank.as_ref().is_some_and(|blank| blank.start <= range.start && range.end <= blank.end) {
            return;
        }
        self.concrete.clear(&range);
        self.memory.forget(range.clone());
        self.blank = Some(range);
    }

    /// All that is known where the sweep has come to.
    pub fn into_memory(mut self, graph: &Graph, effects: &[Effect]) -> Memory {
        for (&number, line) in &self.concrete.0 {
            let mut bytes = [None; LINE as usize];
            self.memory.read(number * LINE, &mut bytes);
            for (byte, cell) in bytes.iter_mut().zip(**line).filter(|(_, cell)| *cell != Cell::UNTOUCHED) {
                *byte = cell.source(effects).and_then(|(value, _, index)| graph.bits(value).byte(index));
            }
            self.memory.write(number * LINE, &bytes);
        }
        self.memory
    }
}

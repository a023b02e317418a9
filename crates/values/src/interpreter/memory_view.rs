//! Memory as seen from one point of a sweep: for each byte, the nearest access that nothing can have come after.
//!
//! A sweep may go either way. Forward, a load sees earlier accesses. Backward, a load or a store sees later loads.

use std::ops::Range;

use etmdb_capture::EVERYWHERE;
use etmdb_history::Direction;
use rustc_hash::FxHashMap;

use super::cells::{Cell, Cells, LINE};
use super::effect::{Content, Effect, EffectKind};
use super::extent::Extent;
use super::time::Time;
use super::transcript::SweepData;
use crate::algebra::{Class, Graph, KnownBits, Value, ones};
use crate::semantics::Access;
use crate::state::Memory;

/// A load, and what bears on whether it can be tied to other accesses.
#[derive(Clone, Copy)]
pub struct Load {
    pub access: Access<Value>,
    pub time: Time,
    pub space: u32,
    pub is_volatile: bool,
}

pub struct MemoryView {
    direction: Direction,
    /// What was known where the sweep began, less what may have been overwritten.
    memory: Memory,
    concrete: Cells,
    others: FxHashMap<Class, Cells>,
    /// The last range of addresses to be forgotten, if nothing has been added since.
    blank: Option<Range<u64>>,
    /// Whether some store's address or condition was not known.
    pub has_unresolved_stores: bool,
}

impl MemoryView {
    pub fn new(direction: Direction, memory: Memory) -> Self {
        let (concrete, others) = Default::default();
        Self { direction, memory, concrete, others, blank: None, has_unresolved_stores: false }
    }

    /// Passes an effect, and learns what it has in common with the accesses in view.
    pub fn pass(&mut self, data: &mut SweepData<'_>, index: usize) {
        match data.effects[index].kind {
            EffectKind::Load { access, value, space, is_volatile } => {
                let time = data.effects[index].time;
                self.load(data, index, Load { access, time, space, is_volatile }, Some(value));
            }
            EffectKind::Store { access, value, condition } => self.store(data, index, access, value, condition),
            EffectKind::Fill { address, length, ref content } => {
                let extent = Extent::up_to(data.graph, address, length);
                let is_exact = extent.is_concrete() && data.graph.constant(length).is_some();
                self.has_unresolved_stores |= !is_exact;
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
            EffectKind::Remap { address, length } => {
                self.memory.unprotect(Extent::up_to(data.graph, address, length).bounds);
                self.blank = None;
            }
            EffectKind::Gap => {
                self.memory.unprotect(EVERYWHERE);
                self.blank = None;
                self.forget_all();
            }
            EffectKind::ClobberMemory => self.forget_all(),
        }
    }

    /// The value of the load that is, or is about to be, the effect at `index`.
    pub fn load(
        &mut self,
        data: &mut SweepData<'_>,
        index: usize,
        Load { access, time, space, is_volatile }: Load,
        value: Option<Value>,
    ) -> Value {
        let extent = Extent::new(data.graph, access.address, access.size.into());
        let is_volatile = (is_volatile || data.environment.is_volatile(data.graph, &extent, time))
            && !(extent.is_concrete() && self.memory.is_read_only(&extent.range));
        let cells = if is_volatile { [Cell::UNKNOWN; 8] } else { self.cells(extent.class).get(&extent.range) };
        let (value, is_settled) = self.link(data, &extent, cells, value, Some(space));
        if !is_volatile && !is_settled {
            let own = |byte: usize| {
                if cells[byte].source(data.effects).is_some() { cells[byte] } else { Cell::new(index, byte) }
            };
            let cells = std::array::from_fn(own);
            self.record(&extent, cells);
        }
        value
    }

    fn store(&mut self, data: &mut SweepData<'_>, index: usize, access: Access<Value>, value: Value, condition: Value) {
        let (extent, condition) =
            (Extent::new(data.graph, access.address, access.size.into()), data.graph.constant(condition));
        if condition == Some(0) {
            return;
        }
        self.has_unresolved_stores |= condition.is_none() || !extent.is_concrete();
        let time = data.effects[index].time;
        let is_usable = condition.is_some() && !data.environment.is_volatile(data.graph, &extent, time);
        if is_usable && self.direction == Direction::Backward {
            let cells = self.cells(extent.class).get(&extent.range);
            self.link(data, &extent, cells, Some(value), None);
        }
        self.overwrite(&extent);
        let is_seen = is_usable && self.direction == Direction::Forward;
        self.record(&extent, std::array::from_fn(|byte| if is_seen { Cell::new(index, byte) } else { Cell::UNKNOWN }));
    }

    /// Ties a value to what is in view at an extent. Also says whether the access adds nothing to the view.
    fn link(
        &self,
        SweepData { graph, effects, environment }: &mut SweepData<'_>,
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
            match space.and_then(|space| environment.constants(space, extent).get(..cells.len())) {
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
        let mut bits = KnownBits::at_most(ones(8 * cells.len() as u32));
        for (byte, (cell, fixed)) in (0..).zip(cells.iter().zip(fixed)) {
            let part = match cell.source(effects) {
                Some((source, _, from)) => graph.bits(source).moved_right(8 * from),
                None => fixed.map_or(KnownBits::UNKNOWN, |fixed| KnownBits::exactly(fixed.into())),
            };
            bits = bits.with(part.within(0xff).moved_left(8 * byte));
        }
        let Some(value) = value else { return (graph.new_value(bits), bits.exact().is_some()) };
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

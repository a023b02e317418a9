//! Memory as seen from one point of a sweep: for each byte, the nearest access with no possible write in between.
//!
//! A sweep may go either way. Forward, a load sees earlier accesses. Backward, a load or a store sees later loads.
//! Accesses that see each other have the same bytes, which is how values travel through memory.
//!
//! Addresses that are not known are followed too, each class apart. A write in one class forgets the other symbolic
//! classes, since any of them may be the same memory.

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

/// What each byte of memory holds at the point that a sweep has come to.
pub struct MemoryView {
    direction: Direction,
    /// What was known where the sweep began, less what may have been overwritten.
    memory: Memory,
    /// The accesses at known addresses.
    concrete: Cells,
    /// The accesses at addresses that are not known, by their class.
    symbolic: FxHashMap<Class, Cells>,
    /// The last range of addresses to be forgotten, if nothing has been added since.
    last_forgotten: Option<Range<u64>>,
    /// Whether some store's address or condition was not known.
    pub has_unresolved_stores: bool,
}

impl MemoryView {
    pub fn new(direction: Direction, memory: Memory) -> Self {
        Self {
            direction,
            memory,
            concrete: Cells::default(),
            symbolic: FxHashMap::default(),
            last_forgotten: None,
            has_unresolved_stores: false,
        }
    }

    /// Moves the view past the effect at `index`, and learns what that has in common with the accesses in view.
    pub fn pass(&mut self, data: &mut SweepData<'_>, index: usize) {
        match data.effects[index].kind {
            EffectKind::Load { access, value, space, is_volatile } => {
                let time = data.effects[index].time;
                self.load(data, index, Load { access, time, space, is_volatile }, Some(value));
            }
            EffectKind::Store { access, value, condition } => self.store(data, index, access, value, condition),
            EffectKind::Fill { address, length, ref content } => self.fill(data.graph, address, length, content),
            EffectKind::Remap { address, length } => self.unprotect(Extent::up_to(data.graph, address, length).bounds),
            EffectKind::Gap => {
                self.unprotect(EVERYWHERE);
                self.forget_all();
            }
            EffectKind::ClobberMemory => self.forget_all(),
        }
    }

    /// Returns the value of the load that is, or is about to be, the effect at `index`.
    ///
    /// `value` is `None` in the first pass, when the load has no value yet.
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
            // The load now stands for each byte that no other access does.
            let own = |byte: usize| {
                if cells[byte].source(data.effects).is_some() { cells[byte] } else { Cell::new(index, byte) }
            };
            self.record(&extent, std::array::from_fn(own));
        }
        value
    }

    /// Passes a write of a whole range. Its content comes into view only going forward, and if the range is known.
    fn fill(&mut self, graph: &Graph, address: Value, length: Value, content: &Content) {
        let extent = Extent::up_to(graph, address, length);
        let is_exact = extent.is_concrete() && graph.constant(length).is_some();
        self.has_unresolved_stores |= !is_exact;
        self.overwrite(&extent);
        self.cells(extent.class).clear(&extent.range);
        if extent.is_concrete() {
            self.memory.forget(extent.range.clone());
        }
        if !is_exact || self.direction == Direction::Backward {
            return;
        }
        match content {
            Content::Unknown => return,
            Content::Zero => self.memory.zero(extent.range),
            Content::Bytes(bytes) => {
                self.memory.write(extent.range.start, &bytes.iter().copied().map(Some).collect::<Vec<_>>());
            }
        }
        self.last_forgotten = None;
    }

    /// Notes that a range may have become writable.
    fn unprotect(&mut self, range: Range<u64>) {
        self.memory.unprotect(range);
        self.last_forgotten = None;
    }

    /// Passes a store. Going backward, it is tied to the later loads that are in view.
    fn store(&mut self, data: &mut SweepData<'_>, index: usize, access: Access<Value>, value: Value, condition: Value) {
        let extent = Extent::new(data.graph, access.address, access.size.into());
        let condition = data.graph.constant(condition);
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
        // Going backward, what the bytes held before the store is not known.
        let is_seen = is_usable && self.direction == Direction::Forward;
        self.record(&extent, std::array::from_fn(|byte| if is_seen { Cell::new(index, byte) } else { Cell::UNKNOWN }));
    }

    /// Ties a value, or a new one, to what is in view at an extent. `space` is the version of the code whose constants
    /// count.
    ///
    /// Also returns whether the view had the whole value already, so that the access adds nothing to it.
    fn link(
        &self,
        data: &mut SweepData<'_>,
        extent: &Extent,
        cells: [Cell; 8],
        value: Option<Value>,
        space: Option<u32>,
    ) -> (Value, bool) {
        let cells = &cells[..extent.len() as usize];
        if let Some(source) = Cell::whole_value(cells, data.effects) {
            if let Some(value) = value {
                data.graph.equate(value, source);
            }
            return (source, true);
        }
        let bits = self.bits_in_view(data, extent, cells, space);
        let is_exact = bits.exact().is_some();
        let Some(value) = value else { return (data.graph.new_value(bits), is_exact) };
        data.graph.learn(value, bits);
        if !is_exact {
            // What is known of this value is also true of the bytes that it shares with the other accesses.
            let own = data.graph.bits(value);
            for (byte, cell) in (0..).zip(cells) {
                if let Some(source) = cell.source(data.effects) {
                    data.graph.learn(source.value, own.moved_right(8 * byte).within(0xff).moved_left(8 * source.byte));
                }
            }
        }
        (value, is_exact)
    }

    /// Returns what is known of the bytes at an extent, each from the access in its cell or else from memory.
    #[inline]
    fn bits_in_view(&self, data: &SweepData<'_>, extent: &Extent, cells: &[Cell], space: Option<u32>) -> KnownBits {
        let mut from_memory = [None; 8];
        if extent.is_concrete() && cells.iter().any(|cell| cell.source(data.effects).is_none()) {
            if let Some(constants) =
                space.and_then(|space| data.environment.constants(space, extent).get(..cells.len()))
            {
                for (out, &byte) in from_memory.iter_mut().zip(constants) {
                    *out = Some(byte);
                }
            } else {
                self.memory.read(extent.range.start, &mut from_memory[..cells.len()]);
                for (out, &cell) in from_memory.iter_mut().zip(cells) {
                    if cell != Cell::UNTOUCHED {
                        *out = None;
                    }
                }
            }
        }
        let mut bits = KnownBits::at_most(ones(8 * cells.len() as u32));
        for (byte, (cell, from_memory)) in (0..).zip(cells.iter().zip(from_memory)) {
            let part = match cell.source(data.effects) {
                Some(source) => data.graph.bits(source.value).moved_right(8 * source.byte),
                None => from_memory.map_or(KnownBits::UNKNOWN, |byte| KnownBits::exactly(byte.into())),
            };
            bits = bits.with(part.within(0xff).moved_left(8 * byte));
        }
        bits
    }

    fn cells(&mut self, class: Class) -> &mut Cells {
        if class == Class::CONSTANTS { &mut self.concrete } else { self.symbolic.entry(class).or_default() }
    }

    /// Brings an access into view.
    fn record(&mut self, extent: &Extent, cells: [Cell; 8]) {
        self.cells(extent.class).set(&extent.range, cells);
        if extent.is_concrete() {
            self.last_forgotten = None;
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
        if self.symbolic.keys().any(|&class| class != extent.class) {
            self.symbolic = self.symbolic.remove_entry(&extent.class).into_iter().collect();
        }
    }

    fn forget_all(&mut self) {
        self.forget_concrete(EVERYWHERE);
        self.symbolic = FxHashMap::default();
    }

    fn forget_concrete(&mut self, range: Range<u64>) {
        // Most stores that are not known come in crowds, and only the first has anything to destroy.
        if self.last_forgotten.as_ref().is_some_and(|last| last.start <= range.start && range.end <= last.end) {
            return;
        }
        self.concrete.clear(&range);
        self.memory.forget(range.clone());
        self.last_forgotten = Some(range);
    }

    /// Returns all that is known of memory where the sweep has come to.
    pub fn into_memory(mut self, graph: &Graph, effects: &[Effect]) -> Memory {
        for (address, line) in self.concrete.lines() {
            let mut bytes = [None; LINE as usize];
            self.memory.read(address, &mut bytes);
            for (byte, cell) in bytes.iter_mut().zip(*line).filter(|(_, cell)| *cell != Cell::UNTOUCHED) {
                *byte = cell.source(effects).and_then(|source| graph.bits(source.value).byte(source.byte));
            }
            self.memory.write(address, &bytes);
        }
        self.memory
    }
}

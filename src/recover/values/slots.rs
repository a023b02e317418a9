//! The slots in which functions save their callers' registers.
//!
//! We assume that only a store to a known address changes one. A backward sweep opens a slot at its restore, and ties it
//! to the save whatever lies between.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::algebra::{Bits, Class, Graph, Value};
use super::effect::{Effect, Extent, Kind, ThreadIndex, Time};
use super::machine::{Access, Reg};
use crate::image::Address;

/// The saved registers of one activation, where one window meets the next.
#[derive(Clone, Default)]
pub struct SavedFrame {
    pub return_address: Option<Address>,
    pub slots: Vec<(Reg, Address, Bits)>,
}

/// A slot, and the times at which it held its value.
#[derive(Clone)]
pub struct Slot {
    register: Reg,
    pub address: Value,
    pub value: Value,
    pub during: Range<Time>,
}

type Key = (Class, u64);

struct Activation {
    return_address: Option<Address>,
    keys: Vec<Key>,
}

#[derive(Default)]
pub struct Slots {
    /// Innermost last. Only those that are known to return to their callers.
    stacks: BTreeMap<ThreadIndex, Vec<Activation>>,
    open: BTreeMap<Key, Slot>,
    closed: Vec<Slot>,
    /// The slots that this or an earlier sweep has tied to their saves.
    trusted: FxHashSet<(Time, u8, u64)>,
}

impl Slots {
    /// Deeper stacks are carried only in part.
    pub const DEPTH: usize = 1024;

    /// For another sweep over the same window.
    pub fn restart(&mut self) {
        *self = Self { trusted: std::mem::take(&mut self.trusted), ..Self::default() };
    }

    /// Takes up the frames that the next window has left open, at the time `end`.
    pub fn resume(&mut self, graph: &mut Graph, thread: ThreadIndex, frames: &[SavedFrame], end: Time) {
        for frame in frames {
            self.enter(thread, frame.return_address);
            for &(register, address, bits) in &frame.slots {
                let (address, value) = (Value::of(address.0), graph.partly(bits));
                self.open(graph, thread, Slot { register, address, value, during: Time::default()..end });
            }
        }
    }

    pub fn pass(&mut self, graph: &mut Graph, &Effect { time, thread, ref kind, .. }: &Effect) {
        match *kind {
            Kind::Return(address) => self.enter(thread, Some(address)),
            Kind::Call(address) => {
                let Some(activation) = self.stacks.get_mut(&thread).and_then(Vec::pop) else { return };
                self.discard(&activation);
                if activation.return_address.is_some_and(|expected| expected != address) {
                    self.abandon(thread, time);
                }
            }
            Kind::Unwind | Kind::Gap => self.abandon(thread, time),
            Kind::Load { access: Access { address, spills: Some(register), .. }, value, is_restore: true, .. } => {
                self.open(graph, thread, Slot { register, address, value, during: Time::default()..time });
            }
            Kind::Store { access, value, condition }
                if !self.open.is_empty() && graph.constant(condition) != Some(0) =>
            {
                access.spills.inspect(|&register| self.save(graph, thread, register, access.address, value, time));
                self.overwrite(graph, &Extent::new(graph, access.address, access.size.into()), time);
            }
            Kind::Fill { address, length, .. } if graph.constant(length).is_some() => {
                self.overwrite(graph, &Extent::up_to(graph, address, length), time);
            }
            _ => {}
        }
    }

    fn enter(&mut self, thread: ThreadIndex, return_address: Option<Address>) {
        self.stacks.entry(thread).or_default().push(Activation { return_address, keys: Vec::new() });
    }

    fn open(&mut self, graph: &Graph, thread: ThreadIndex, slot: Slot) {
        if let Some(activation) = self.stacks.get_mut(&thread).and_then(|stack| stack.last_mut()) {
            let extent = Extent::new(graph, slot.address, 8);
            activation.keys.push((extent.class, extent.range.start));
            self.open.insert((extent.class, extent.range.start), slot);
        }
    }

    /// Going backwards, the first spill of a register to its slot is the save.
    fn save(
        &mut self,
        graph: &mut Graph,
        thread: ThreadIndex,
        register: Reg,
        address: Value,
        value: Value,
        time: Time,
    ) {
        let Some(activation) = self.stacks.get(&thread).and_then(|stack| stack.last()) else { return };
        let is_own = |key: &&Key| self.open.get(key).is_some_and(|slot| slot.register == register);
        let Some(&key) = activation.keys.iter().find(is_own) else { return };
        match graph.difference(self.open[&key].address, address) {
            Some(0) => {
                graph.equate(self.open[&key].value, value);
                self.trusted.insert(self.open[&key].name());
            }
            Some(_) => return,
            // It may be the save, so nothing is known of the slot before it.
            None => {}
        }
        self.close(key, time);
    }

    fn overwrite(&mut self, graph: &mut Graph, extent: &Extent, time: Time) {
        let keys = (extent.class, extent.range.start.saturating_sub(7))..(extent.class, extent.range.end);
        while let Some((&key, slot)) = self.open.range(keys.clone()).next() {
            // An earlier sweep did not know this address yet, and took the slot to be intact.
            if self.trusted.contains(&slot.name()) {
                graph.contradict();
            }
            self.close(key, time);
        }
    }

    fn close(&mut self, key: Key, time: Time) {
        self.closed.extend(self.open.remove(&key).map(|slot| Slot { during: time..slot.during.end, ..slot }));
    }

    /// For an activation whose saves were not seen, so that we cannot say when its slots were filled.
    fn discard(&mut self, activation: &Activation) {
        for key in &activation.keys {
            self.open.remove(key);
        }
    }

    fn abandon(&mut self, thread: ThreadIndex, time: Time) {
        let keys = self.stacks.remove(&thread).into_iter().flatten().flat_map(|activation| activation.keys);
        keys.for_each(|key| self.close(key, time));
    }

    /// The frames that are open where the sweep has come to.
    pub fn frames(&self, graph: &Graph, thread: ThreadIndex) -> Vec<SavedFrame> {
        let stack = self.stacks.get(&thread).map_or(&[][..], |stack| &stack[stack.len().saturating_sub(Self::DEPTH)..]);
        let settled =
            |slot: &Slot| Some((slot.register, Address(graph.constant(slot.address)?), graph.bits(slot.value)));
        let frame = |activation: &Activation| SavedFrame {
            return_address: activation.return_address,
            slots: activation.keys.iter().filter_map(|key| settled(self.open.get(key)?)).collect(),
        };
        stack.iter().map(frame).collect()
    }

    /// All that a whole sweep has found.
    pub fn found(&self) -> Vec<Slot> {
        self.closed.iter().chain(self.open.values()).cloned().collect()
    }
}

impl Slot {
    /// The same in every sweep.
    fn name(&self) -> (Time, u8, u64) {
        (self.during.end, self.register.0, self.address.offset)
    }
}

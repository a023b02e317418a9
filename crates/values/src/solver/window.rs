//! A stretch of a timeline, with all that can be worked out from the states at its ends.

use std::ops::Range;
use std::rc::Rc;

use etmdb_core::ThreadId;
use etmdb_frames::Link;
use etmdb_history::Direction;

use crate::algebra::{Graph, KnownBits, Value, Word};
use crate::interpreter::{Content, Effect, EffectKind, Environment, Extent, MemoryView, Time, Transcript, intersect};
use crate::path::Moment;
use crate::semantics::{Reg, RegisterFile};
use crate::state::State;

/// Each round is a sweep in each direction. Nearly every window has stopped learning by then.
const ROUNDS: usize = 12;

/// That a thread's stack pointer had a value at a time.
pub type StackPointer = (ThreadId, Time, u64);

pub struct Window {
    pub span: Range<Moment>,
    pub transcript: Transcript,
    entry: State,
    exit: State,
    /// Memory at the end, by the last forward pass.
    view: Option<MemoryView>,
}

/// What an effect does to an extent.
pub enum Overlap {
    None,
    /// Only where these bytes are, by the extent's own numbering.
    Exactly(Extent),
    /// The same, but we cannot tell whether it happened or what it left.
    Within(Extent),
    Maybe,
}

impl Window {
    pub fn new(span: Range<Moment>, (transcript, view): (Transcript, MemoryView), entry: State, exit: State) -> Self {
        Self { span, transcript, entry, exit, view: Some(view) }
    }

    /// One of which nothing is known.
    pub fn blank(span: Range<Moment>, nothing: State) -> Self {
        let environment = Environment { volatile: nothing.volatile.clone(), ..Environment::default() };
        let (transcript, entry) = (Transcript { environment, ..Transcript::default() }, nothing.clone());
        Self { span, transcript, entry, exit: nothing, view: None }
    }

    pub fn is_unknown(&self) -> bool {
        self.transcript.threads.is_empty()
    }

    /// Whether an earlier state was carried to its start.
    pub fn has_entry(&self) -> bool {
        !self.entry.threads.is_empty()
    }

    pub fn is_consistent(&self) -> bool {
        !self.transcript.graph.is_contradicted()
    }

    /// Whether the last forward pass met a store whose place it did not know.
    pub fn has_unresolved_stores(&self) -> bool {
        self.view.as_ref().is_none_or(|view| view.has_unresolved_stores)
    }

    fn end(&self) -> Time {
        Time::after(self.span.end.0 - self.span.start.0)
    }

    /// Sweeps both ways until nothing new is learnt.
    pub fn solve(&mut self, stack_pointers: &[StackPointer]) {
        let end = self.end();
        let Transcript { graph, threads, .. } = &mut self.transcript;
        for thread in threads {
            for (register, bits) in self.exit.threads.get(&thread.id).iter().flat_map(|last| Reg::all().zip(***last)) {
                graph.learn(thread.at(register, end), bits);
            }
            for &(_, time, sp) in stack_pointers.iter().filter(|(id, ..)| *id == thread.id) {
                graph.equate(thread.at(Reg::SP, time), Value::of(sp));
            }
        }
        for _ in 0..ROUNDS {
            self.transcript.graph.take_progress();
            self.sweep_backward(Time::default());
            self.sweep_forward();
            if !self.transcript.graph.take_progress() || !self.is_consistent() {
                break;
            }
        }
    }

    fn sweep_forward(&mut self) {
        let mut view = MemoryView::new(Direction::Forward, self.entry.memory.clone());
        let (mut data, mut done) = (self.transcript.sweep_data(), 0);
        for (index, effect) in data.effects.iter().enumerate() {
            data.graph.propagate(std::mem::replace(&mut done, effect.operations)..effect.operations);
            view.pass(&mut data, index);
        }
        data.graph.propagate(done..data.graph.operation_count());
        self.view = Some(view);
    }

    fn sweep_backward(&mut self, until: Time) -> MemoryView {
        let mut view = MemoryView::new(Direction::Backward, self.exit.memory.clone());
        let mut data = self.transcript.sweep_data();
        let mut done = data.graph.operation_count();
        for (index, effect) in data.effects.iter().enumerate().rev().take_while(|(_, effect)| effect.time > until) {
            data.graph.propagate((effect.operations..std::mem::replace(&mut done, effect.operations)).rev());
            view.pass(&mut data, index);
        }
        data.graph.propagate((0..done).rev());
        view
    }

    /// The state at the end, for the next window to go forward from.
    pub fn into_last_state(mut self) -> State {
        let view = self.view.take().unwrap_or_else(|| MemoryView::new(Direction::Forward, self.exit.memory.clone()));
        self.state(self.entry.clone(), view, self.end())
    }

    /// The state at a time, for an earlier window to go backward from.
    pub fn state_at(&mut self, time: Time) -> State {
        let view = self.sweep_backward(time);
        self.state(self.exit.clone(), view, time)
    }

    /// The threads that do not run in the window stay as they are in `edge`.
    fn state(&self, mut edge: State, view: MemoryView, time: Time) -> State {
        let Transcript { graph, effects, threads, environment } = &self.transcript;
        for thread in threads {
            edge.threads.insert(thread.id, Rc::new(self.registers(thread.id, time)));
        }
        State { memory: view.into_memory(graph, effects), volatile: environment.volatile.clone(), ..edge }
    }

    pub fn register(&self, thread: ThreadId, register: Reg, time: Time) -> Option<Value> {
        Some(self.transcript.threads.iter().find(|own| own.id == thread)?.at(register, time))
    }

    pub fn registers(&self, thread: ThreadId, time: Time) -> RegisterFile<KnownBits> {
        let mut file = [KnownBits::UNKNOWN; Reg::COUNT];
        if let Some(thread) = self.transcript.threads.iter().find(|own| own.id == thread) {
            for register in Reg::all() {
                file[register.index()] = self.transcript.graph.bits(thread.at(register, time));
            }
        }
        file
    }

    pub fn link(&self, thread: ThreadId, time: Time) -> Link {
        let [first, now] = [Time::default(), time].map(|time| self.register(thread, Reg::LR, time));
        let Some(bits) = now.map(|now| self.transcript.graph.bits(now)) else { return Link::Untouched };
        match bits.within(Link::COMPARED).with(KnownBits::new(0, !Link::COMPARED)).exact() {
            Some(address) => Link::Holds(address),
            None if first == now => Link::Untouched,
            None => Link::Lost,
        }
    }

    /// Sets the bytes that are known at a time.
    pub fn read(&self, address: Value, time: Time, buffer: &mut [Option<u8>]) {
        let Transcript { graph, effects, environment, .. } = &self.transcript;
        let wanted = Extent::new(graph, address, buffer.len() as u64);
        let buffer = &mut buffer[..wanted.len() as usize];
        let (earlier, later) = effects.split_at(effects.partition_point(|effect| effect.time <= time));
        self.search(&wanted, earlier.iter().rev(), Direction::Backward, buffer);
        if buffer.contains(&None) {
            self.search(&wanted, later.iter(), Direction::Forward, buffer);
        }
        if environment.is_volatile(graph, &wanted, time) {
            for (offset, byte) in (0..).zip(&mut *buffer) {
                let own = Extent::new(graph, address.plus(offset), 1);
                let is_read_only = own.is_concrete() && self.exit.memory.is_read_only(&own.range);
                if !is_read_only && environment.is_volatile(graph, &own, time) {
                    *byte = None;
                }
            }
        }
    }

    /// Looks through the effects on one side of a time, nearest first, and then at the state beyond them.
    fn search<'a>(
        &self,
        wanted: &Extent,
        effects: impl Iterator<Item = &'a Effect>,
        side: Direction,
        buffer: &mut [Option<u8>],
    ) {
        let graph = &self.transcript.graph;
        let edge = if side == Direction::Backward { &self.entry.memory } else { &self.exit.memory };
        let mut is_read_only = wanted.is_concrete() && edge.is_read_only(&wanted.range);
        // The bytes that nothing has overwritten yet.
        let mut open: Vec<bool> = buffer.iter().map(Option::is_none).collect();
        let mut is_clobbered = false;
        for effect in effects {
            match effect.kind {
                EffectKind::Load { access, value, is_volatile: false, .. } if !is_clobbered => {
                    let extent = Extent::new(graph, access.address, access.size.into());
                    for (to, from) in common(wanted, &extent).filter(|&(to, _)| open[to]) {
                        buffer[to] = buffer[to].or(graph.bits(value).byte(from as u32));
                    }
                }
                EffectKind::Remap { address, length } => {
                    is_read_only &= !intersect(&Extent::up_to(graph, address, length).bounds, &wanted.bounds);
                }
                EffectKind::Gap => return,
                _ => match self.touch(effect, wanted) {
                    Overlap::None => continue,
                    Overlap::Maybe => is_clobbered = true,
                    Overlap::Within(extent) => common(wanted, &extent).for_each(|(to, _)| open[to] = false),
                    Overlap::Exactly(extent) => {
                        for (to, from) in common(wanted, &extent) {
                            if std::mem::take(&mut open[to]) && side == Direction::Backward && !is_clobbered {
                                buffer[to] = buffer[to].or(written(graph, effect, from));
                            }
                        }
                    }
                },
            }
            if is_clobbered && !is_read_only || !matches!(effect.kind, EffectKind::Load { .. }) && !open.contains(&true)
            {
                return;
            }
        }
        if wanted.is_concrete() {
            let mut bytes = vec![None; buffer.len()];
            edge.read(wanted.range.start, &mut bytes);
            buffer
                .iter_mut()
                .zip(bytes)
                .zip(open)
                .filter(|(_, open)| *open)
                .for_each(|((out, byte), _)| *out = out.or(byte));
        }
    }

    /// Whether an effect writes to an extent.
    #[inline]
    pub fn touch(&self, effect: &Effect, wanted: &Extent) -> Overlap {
        let graph = &self.transcript.graph;
        let (extent, is_certain) = match effect.kind {
            EffectKind::Store { access, condition, .. } => match graph.constant(condition) {
                Some(0) => return Overlap::None,
                condition => (Extent::new(graph, access.address, access.size.into()), condition.is_some()),
            },
            EffectKind::Fill { address, length, .. } => {
                (Extent::up_to(graph, address, length), graph.constant(length).is_some())
            }
            EffectKind::ClobberMemory | EffectKind::Gap => return Overlap::Maybe,
            _ => return Overlap::None,
        };
        self.compare(extent, is_certain, wanted)
    }

    #[inline]
    pub fn compare(&self, extent: Extent, is_certain: bool, wanted: &Extent) -> Overlap {
        match extent.overlaps(wanted) {
            true if is_certain => Overlap::Exactly(extent),
            true => Overlap::Within(extent),
            false if extent.may_alias(wanted) => Overlap::Maybe,
            false => Overlap::None,
        }
    }
}

/// The bytes that two extents share, by their indexes in each.
fn common(a: &Extent, b: &Extent) -> impl Iterator<Item = (usize, usize)> + use<> {
    let (a_start, b_start) = (a.range.start, b.range.start);
    let shared = if a.class == b.class { a_start.max(b_start)..a.range.end.min(b.range.end) } else { 0..0 };
    shared.map(move |at| ((at - a_start) as usize, (at - b_start) as usize))
}

fn written(graph: &Graph, effect: &Effect, index: usize) -> Option<u8> {
    match &effect.kind {
        EffectKind::Store { value, .. } => graph.bits(*value).byte(index as u32),
        EffectKind::Fill { content: Content::Zero, .. } => Some(0),
        EffectKind::Fill { content: Content::Bytes(bytes), .. } => bytes.get(index).copied(),
        _ => None,
    }
}

//! A stretch of a timeline, with all that can be worked out from the states at its ends.

use std::ops::Range;
use std::rc::Rc;

use etmdb_core::ThreadId;
use etmdb_frames::Link;
use etmdb_history::Direction;

use super::algebra::{Bits, Graph, Value};
use super::effect::{Content, Effect, Extent, Kind, Surroundings, Time, intersect};
use super::machine::{Reg, RegisterFile};
use super::state::State;
use super::timeline::Moment;
use super::transcript::Transcript;
use super::view::View;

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
    view: Option<View>,
}

/// What an effect does to an extent.
pub enum Touch {
    None,
    /// Only where these bytes are, by the extent's own numbering.
    Exactly(Extent),
    /// The same, but we cannot tell whether it happened or what it left.
    Within(Extent),
    Maybe,
}

impl Window {
    pub fn new(span: Range<Moment>, (transcript, view): (Transcript, View), entry: State, exit: State) -> Self {
        Self { span, transcript, entry, exit, view: Some(view) }
    }

    /// One of which nothing is known.
    pub fn blank(span: Range<Moment>, nothing: State) -> Self {
        let surroundings = Surroundings { volatile: nothing.volatile.clone(), ..Surroundings::default() };
        let (transcript, entry) = (Transcript { surroundings, ..Transcript::default() }, nothing.clone());
        Self { span, transcript, entry, exit: nothing, view: None }
    }

    pub fn is_blank(&self) -> bool {
        self.transcript.threads.is_empty()
    }

    /// Whether an earlier state was carried to its start.
    pub fn has_entry(&self) -> bool {
        !self.entry.threads.is_empty()
    }

    pub fn is_sound(&self) -> bool {
        !self.transcript.graph.is_contradicted()
    }

    /// Whether the last forward pass met a store whose place it did not know.
    pub fn has_doubts(&self) -> bool {
        self.view.as_ref().is_none_or(|view| view.has_doubts)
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
            if !self.transcript.graph.take_progress() || !self.is_sound() {
                break;
            }
        }
    }

    fn sweep_forward(&mut self) {
        let mut view = View::new(Direction::Forward, self.entry.memory.clone());
        let (mut facts, mut done) = (self.transcript.facts(), 0);
        for (index, effect) in facts.effects.iter().enumerate() {
            facts.graph.revisit(std::mem::replace(&mut done, effect.operations)..effect.operations);
            view.pass(&mut facts, index);
        }
        facts.graph.revisit(done..facts.graph.operations());
        self.view = Some(view);
    }

    fn sweep_backward(&mut self, until: Time) -> View {
        let mut view = View::new(Direction::Backward, self.exit.memory.clone());
        let mut facts = self.transcript.facts();
        let mut done = facts.graph.operations();
        for (index, effect) in facts.effects.iter().enumerate().rev().take_while(|(_, effect)| effect.time > until) {
            facts.graph.revisit((effect.operations..std::mem::replace(&mut done, effect.operations)).rev());
            view.pass(&mut facts, index);
        }
        facts.graph.revisit((0..done).rev());
        view
    }

    /// The state at the end, for the next window to go forward from.
    pub fn into_last_state(mut self) -> State {
        let view = self.view.take().unwrap_or_else(|| View::new(Direction::Forward, self.exit.memory.clone()));
        self.state(self.entry.clone(), view, self.end())
    }

    /// The state at a time, for an earlier window to go backward from.
    pub fn state_at(&mut self, time: Time) -> State {
        let view = self.sweep_backward(time);
        self.state(self.exit.clone(), view, time)
    }

    /// The threads that do not run in the window stay as they are in `edge`.
    fn state(&self, mut edge: State, view: View, time: Time) -> State {
        let Transcript { graph, effects, threads, surroundings } = &self.transcript;
        for thread in threads {
            edge.threads.insert(thread.id, Rc::new(self.registers(thread.id, time)));
        }
        State { memory: view.into_memory(graph, effects), volatile: surroundings.volatile.clone(), ..edge }
    }

    pub fn register(&self, thread: ThreadId, register: Reg, time: Time) -> Option<Value> {
        Some(self.transcript.threads.iter().find(|own| own.id == thread)?.at(register, time))
    }

    pub fn registers(&self, thread: ThreadId, time: Time) -> RegisterFile<Bits> {
        let mut file = [Bits::UNKNOWN; Reg::COUNT];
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
        match bits.within(Link::COMPARED).with(Bits::new(0, !Link::COMPARED)).exact() {
            Some(address) => Link::Holds(address),
            None if first == now => Link::Untouched,
            None => Link::Lost,
        }
    }

    /// Sets the bytes that are known at a time.
    pub fn read(&self, address: Value, time: Time, buffer: &mut [Option<u8>]) {
        let Transcript { graph, effects, surroundings, .. } = &self.transcript;
        let wanted = Extent::new(graph, address, buffer.len() as u64);
        let buffer = &mut buffer[..wanted.len() as usize];
        let (earlier, later) = effects.split_at(effects.partition_point(|effect| effect.time <= time));
        self.search(&wanted, earlier.iter().rev(), Direction::Backward, buffer);
        if buffer.contains(&None) {
            self.search(&wanted, later.iter(), Direction::Forward, buffer);
        }
        if surroundings.is_volatile(graph, &wanted, time) {
            for (offset, byte) in (0..).zip(&mut *buffer) {
                let own = Extent::new(graph, address.plus(offset), 1);
                let is_read_only = own.is_concrete() && self.exit.memory.is_read_only(&own.range);
                if !is_read_only && surroundings.is_volatile(graph, &own, time) {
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
                Kind::Load { access, value, is_volatile: false, .. } if !is_clobbered => {
                    let extent = Extent::new(graph, access.address, access.size.into());
                    for (to, from) in common(wanted, &extent).filter(|&(to, _)| open[to]) {
                        buffer[to] = buffer[to].or(graph.bits(value).byte(from as u32));
                    }
                }
                Kind::Remap { address, length } => {
                    is_read_only &= !intersect(&Extent::up_to(graph, address, length).bounds, &wanted.bounds);
                }
                Kind::Gap => return,
                _ => match self.touch(effect, wanted) {
                    Touch::None => continue,
                    Touch::Maybe => is_clobbered = true,
                    Touch::Within(extent) => common(wanted, &extent).for_each(|(to, _)| open[to] = false),
                    Touch::Exactly(extent) => {
                        for (to, from) in common(wanted, &extent) {
                            if std::mem::take(&mut open[to]) && side == Direction::Backward && !is_clobbered {
                                buffer[to] = buffer[to].or(written(graph, effect, from));
                            }
                        }
                    }
                },
            }
            if is_clobbered && !is_read_only || !matches!(effect.kind, Kind::Load { .. }) && !open.contains(&true) {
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
    pub fn touch(&self, effect: &Effect, wanted: &Extent) -> Touch {
        let graph = &self.transcript.graph;
        let (extent, is_certain) = match effect.kind {
            Kind::Store { access, condition, .. } => match graph.constant(condition) {
                Some(0) => return Touch::None,
                condition => (Extent::new(graph, access.address, access.size.into()), condition.is_some()),
            },
            Kind::Fill { address, length, .. } => {
                (Extent::up_to(graph, address, length), graph.constant(length).is_some())
            }
            Kind::Scribble | Kind::Gap => return Touch::Maybe,
            _ => return Touch::None,
        };
        self.compare(extent, is_certain, wanted)
    }

    #[inline]
    pub fn compare(&self, extent: Extent, is_certain: bool, wanted: &Extent) -> Touch {
        match extent.overlaps(wanted) {
            true if is_certain => Touch::Exactly(extent),
            true => Touch::Within(extent),
            false if extent.may_alias(wanted) => Touch::Maybe,
            false => Touch::None,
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
        Kind::Store { value, .. } => graph.bits(*value).byte(index as u32),
        Kind::Fill { content: Content::Zero, .. } => Some(0),
        Kind::Fill { content: Content::Bytes(bytes), .. } => bytes.get(index).copied(),
        _ => None,
    }
}

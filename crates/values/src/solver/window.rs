//! A stretch of a timeline, with all that can be worked out from the states at its ends.

use std::ops::Range;
use std::rc::Rc;

use etmdb_core::ThreadId;
use etmdb_frames::Link;
use etmdb_history::Direction;

use crate::algebra::{KnownBits, Value, Word};
use crate::interpreter::{Environment, MemoryView, RegisterLog, Time, Transcript};
use crate::path::Moment;
use crate::semantics::{Reg, RegisterFile};
use crate::state::State;

/// The most rounds of sweeps, each of one in each direction. Nearly every window has stopped learning by then.
const ROUNDS: usize = 12;

/// The value that a thread's stack pointer had at a time.
pub struct StackPointer {
    pub thread: ThreadId,
    pub time: Time,
    pub value: u64,
}

/// The transcript of some instructions, between what is known at their start and at their end.
pub struct Window {
    pub span: Range<Moment>,
    pub transcript: Transcript,
    pub entry: State,
    pub exit: State,
    /// Memory at the end, by the last forward pass.
    view: Option<MemoryView>,
}

impl Window {
    /// Returns a window that has had its first forward pass, which ended in `view`.
    pub fn new(span: Range<Moment>, transcript: Transcript, view: MemoryView, entry: State, exit: State) -> Self {
        Self { span, transcript, entry, exit, view: Some(view) }
    }

    /// Returns a window of which nothing is known.
    pub fn unknown(span: Range<Moment>, nothing: State) -> Self {
        let environment = Environment { volatile: nothing.volatile.clone(), ..Environment::default() };
        let transcript = Transcript { environment, ..Transcript::default() };
        Self { span, transcript, entry: nothing.clone(), exit: nothing, view: None }
    }

    /// Whether nothing is known of it, not even its instructions.
    pub fn is_unknown(&self) -> bool {
        self.transcript.threads.is_empty()
    }

    /// Whether an earlier state was carried to its start.
    pub fn has_entry(&self) -> bool {
        !self.entry.threads.is_empty()
    }

    /// Whether its facts agree. If not, nothing of it may be used.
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

    /// Learns the registers at the exit and the given stack pointers, and then sweeps both ways until nothing new is
    /// learnt.
    pub fn solve(&mut self, stack_pointers: &[StackPointer]) {
        let end = self.end();
        let Transcript { graph, threads, .. } = &mut self.transcript;
        for thread in threads {
            if let Some(last) = self.exit.threads.get(&thread.id) {
                for register in Reg::all() {
                    graph.learn(thread.at(register, end), last[register.index()]);
                }
            }
            for sp in stack_pointers.iter().filter(|sp| sp.thread == thread.id) {
                graph.equate(thread.at(Reg::SP, sp.time), Value::of(sp.value));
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

    /// Passes every operation and effect in order, from the entry state.
    fn sweep_forward(&mut self) {
        let mut view = MemoryView::new(Direction::Forward, self.entry.memory.clone());
        let mut data = self.transcript.sweep_data();
        let mut done = 0;
        for (index, effect) in data.effects.iter().enumerate() {
            data.graph.propagate(done..effect.operations);
            done = effect.operations;
            view.pass(&mut data, index);
        }
        data.graph.propagate(done..data.graph.operation_count());
        self.view = Some(view);
    }

    /// Passes the effects in reverse, from the exit state back to a time, and returns memory as it is then.
    fn sweep_backward(&mut self, until: Time) -> MemoryView {
        let mut view = MemoryView::new(Direction::Backward, self.exit.memory.clone());
        let mut data = self.transcript.sweep_data();
        let mut done = data.graph.operation_count();
        for (index, effect) in data.effects.iter().enumerate().rev().take_while(|(_, effect)| effect.time > until) {
            data.graph.propagate((effect.operations..done).rev());
            done = effect.operations;
            view.pass(&mut data, index);
        }
        data.graph.propagate((0..done).rev());
        view
    }

    /// Returns the state at the end, for the next window to go forward from.
    pub fn into_last_state(mut self) -> State {
        let view = self.view.take().unwrap_or_else(|| MemoryView::new(Direction::Forward, self.exit.memory.clone()));
        self.state(self.entry.clone(), view, self.end())
    }

    /// Returns the state at a time, for an earlier window to go backward from.
    pub fn state_at(&mut self, time: Time) -> State {
        let view = self.sweep_backward(time);
        self.state(self.exit.clone(), view, time)
    }

    /// Returns the state at the time that `view` has come to. The threads that do not run in the window stay as they
    /// are in `edge`.
    fn state(&self, mut edge: State, view: MemoryView, time: Time) -> State {
        let Transcript { graph, effects, threads, environment } = &self.transcript;
        for thread in threads {
            edge.threads.insert(thread.id, Rc::new(self.registers(thread.id, time)));
        }
        State { memory: view.into_memory(graph, effects), volatile: environment.volatile.clone(), ..edge }
    }

    fn register_log(&self, thread: ThreadId) -> Option<&RegisterLog> {
        self.transcript.threads.iter().find(|own| own.id == thread)
    }

    /// Returns a register's value at a time, if the thread runs in the window.
    pub fn register(&self, thread: ThreadId, register: Reg, time: Time) -> Option<Value> {
        Some(self.register_log(thread)?.at(register, time))
    }

    /// Returns what is known of all a thread's registers at a time.
    pub fn registers(&self, thread: ThreadId, time: Time) -> RegisterFile<KnownBits> {
        let mut file = [KnownBits::UNKNOWN; Reg::COUNT];
        if let Some(thread) = self.register_log(thread) {
            for register in Reg::all() {
                file[register.index()] = self.transcript.graph.bits(thread.at(register, time));
            }
        }
        file
    }

    /// Returns what is known of x30 as a return address.
    pub fn link(&self, thread: ThreadId, time: Time) -> Link {
        let Some(log) = self.register_log(thread) else { return Link::Untouched };
        let (first, now) = (log.at(Reg::LR, Time::default()), log.at(Reg::LR, time));
        match self.transcript.graph.bits(now).exact_within(Link::COMPARED) {
            Some(address) => Link::Holds(address),
            None if first == now => Link::Untouched,
            None => Link::Lost,
        }
    }
}

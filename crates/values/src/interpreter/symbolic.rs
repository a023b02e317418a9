//! The machine that the interpreter runs instructions on.

use std::sync::Arc;

use etmdb_core::ThreadId;
use etmdb_history::Direction;
use etmdb_image::AddressSpace;

use super::effect::{Content, Effect, EffectKind, ThreadIndex};
use super::environment::Environment;
use super::memory_view::{Load, MemoryView};
use super::time::Time;
use super::transcript::{RegisterLog, Transcript};
use crate::algebra::{Graph, KnownBits, Op, Value, Word, ones};
use crate::semantics::{Access, Machine, Reg};
use crate::state::{State, loaded_ranges};

/// A [`Machine`] on symbolic values, which writes all that it does to a [`Transcript`].
pub struct SymbolicMachine<'a> {
    transcript: Transcript,
    view: MemoryView,
    entry: &'a State,
    signature_bits: u64,
    /// The thread that is running.
    thread: ThreadIndex,
    /// The time at which effects and register writes are now recorded.
    pub time: Time,
    /// Whether the code is the kernel's or the vDSO, whose variables other cores change.
    pub is_privileged: bool,
}

impl<'a> SymbolicMachine<'a> {
    /// Returns a machine in the state `entry`. Call [`Self::switch_to`] and [`Self::use_code`] before it runs anything.
    pub fn new(entry: &'a State, environment: Environment, signature_bits: u64) -> Self {
        let environment = Environment { volatile: entry.volatile.clone(), ..environment };
        Self {
            transcript: Transcript { environment, ..Transcript::default() },
            view: MemoryView::new(Direction::Forward, entry.memory.clone()),
            entry,
            signature_bits,
            thread: 0,
            time: Time::default(),
            is_privileged: false,
        }
    }

    /// Returns what has been recorded, and memory as it is at the end.
    pub fn finish(self) -> (Transcript, MemoryView) {
        (self.transcript, self.view)
    }

    pub fn graph(&mut self) -> &mut Graph {
        &mut self.transcript.graph
    }

    /// Makes a thread the one that is running.
    pub fn switch_to(&mut self, id: ThreadId) {
        self.thread = self.thread_index(id);
    }

    /// Takes constants from this version of the code from now on.
    #[inline]
    pub fn use_code(&mut self, space: &Arc<AddressSpace>) {
        let environment = &mut self.transcript.environment;
        if environment.spaces.last().is_none_or(|last| !Arc::ptr_eq(last, space)) {
            let own = loaded_ranges(space);
            let is_first = environment.spaces.is_empty();
            environment.globals = if is_first { own } else { own.intersection(&environment.globals).collect() };
            environment.spaces.push(space.clone());
        }
    }

    /// Returns a thread's index, first giving it its registers from the entry state if it is new to the window.
    fn thread_index(&mut self, id: ThreadId) -> ThreadIndex {
        let Transcript { graph, threads, environment, .. } = &mut self.transcript;
        threads.iter().position(|thread| thread.id == id).unwrap_or_else(|| {
            let bits = self.entry.threads.get(&id).map_or([KnownBits::UNKNOWN; Reg::COUNT], |registers| **registers);
            let thread = RegisterLog { id, values: bits.map(|bits| vec![(Time::default(), graph.new_value(bits))]) };
            graph.mark_as_stack(thread.at(Reg::SP, Time::default()));
            let thread_pointer = thread.at(Reg::TPIDR, Time::default());
            graph.mark_as_thread_pointer(thread_pointer);
            environment.thread_pointers.push(thread_pointer);
            graph.learn(thread.at(Reg::NZCV, Time::default()), KnownBits::at_most(15));
            threads.push(thread);
            threads.len() - 1
        })
    }

    pub fn thread_id(&self) -> ThreadId {
        self.transcript.threads[self.thread].id
    }

    pub fn environment(&mut self) -> &mut Environment {
        &mut self.transcript.environment
    }

    /// Forgets the running thread's registers, except for DCZID, which never changes.
    pub fn forget_thread(&mut self) {
        for register in Reg::all().filter(|&register| register != Reg::DCZID) {
            self.forget(register);
        }
    }

    /// Starts a thread with this one's registers, but for its `own`.
    pub fn copy_thread(&mut self, id: ThreadId, own: &[(Reg, Value)]) {
        let inherited: Vec<_> = Reg::all().map(|register| (register, self.get(register))).collect();
        let (parent, child) = (self.thread, self.thread_index(id));
        self.thread = child;
        for &(register, value) in inherited.iter().chain(own) {
            self.set(register, value);
        }
        self.thread = parent;
    }

    /// Records an effect, and moves the view of memory past it.
    pub fn add(&mut self, kind: EffectKind) {
        self.push(kind);
        let index = self.transcript.effects.len() - 1;
        self.view.pass(&mut self.transcript.sweep_data(), index);
    }

    fn push(&mut self, kind: EffectKind) {
        let operations = self.transcript.graph.operation_count();
        self.transcript.effects.push(Effect { time: self.time, thread: self.thread, operations, kind });
    }
}

impl Machine for SymbolicMachine<'_> {
    type Value = Value;

    #[inline]
    fn apply(&mut self, op: Op, operands: [Value; 3]) -> Value {
        self.transcript.graph.apply(op, operands)
    }

    fn unknown(&mut self, width: u32) -> Value {
        self.transcript.graph.new_value(KnownBits::at_most(ones(width)))
    }

    #[inline]
    fn known_bits(&self, value: Value) -> KnownBits {
        self.transcript.graph.bits(value)
    }

    fn assume(&mut self, value: Value, bits: KnownBits) {
        self.transcript.graph.learn(value, bits);
    }

    fn is_over_budget(&self) -> bool {
        self.transcript.graph.is_full()
    }

    #[inline]
    fn get(&mut self, register: Reg) -> Value {
        let values = &self.transcript.threads[self.thread].values[register.index()];
        self.transcript.graph.resolve(values[values.len() - 1].1)
    }

    #[inline]
    fn set(&mut self, register: Reg, value: Value) {
        if register == Reg::SP {
            self.transcript.graph.mark_as_stack(value);
        } else if register == Reg::TPIDR {
            self.transcript.graph.mark_as_thread_pointer(value);
            self.transcript.environment.thread_pointers.push(value);
        }
        self.transcript.threads[self.thread].values[register.index()].push((self.time, value));
    }

    fn load(&mut self, access: Access<Value>) -> Value {
        let (index, space) = (self.transcript.effects.len(), self.transcript.environment.spaces.len() - 1);
        let load = Load { access, time: self.time, space: space as u32, is_volatile: self.is_privileged };
        let value = self.view.load(&mut self.transcript.sweep_data(), index, load, None);
        self.push(EffectKind::Load { access, value, space: load.space, is_volatile: load.is_volatile });
        value
    }

    fn store_if(&mut self, condition: Value, access: Access<Value>, value: Value) {
        self.add(EffectKind::Store { access, value, condition });
    }

    fn fill(&mut self, address: Value, length: u64, is_zeroed: bool) {
        let content = if is_zeroed { Content::Zero } else { Content::Unknown };
        self.add(EffectKind::Fill { address, length: Value::of(length), content });
    }

    fn clobber_memory(&mut self) {
        self.add(EffectKind::ClobberMemory);
    }

    fn signature_bits(&self) -> u64 {
        self.signature_bits
    }
}

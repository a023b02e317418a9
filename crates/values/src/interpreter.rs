//! The first pass over a window: runs its instructions forward on what is known, and notes all that is not.

use std::sync::Arc;

use etmdb_capture::{SyscallLog, VDSO};
use etmdb_core::{Address, ThreadId};
use etmdb_decode::isa::Isa;
use etmdb_history::Direction;

use super::a64::{
    Flow, Opcode, {self},
};
use super::algebra::{Bits, Graph, Value, ones};
use super::effect::{Content, Effect, Kind, Surroundings, ThreadIndex, Time};
use super::machine::{Access, Machine, Reg};
use super::path::{Arrival, Departure, Leg};
use super::state::{State, globals};
use super::transcript::{Thread, Transcript};
use super::view::{Load, View};

/// What is known of the core and the kernel.
#[derive(Clone, Copy)]
pub struct Platform {
    /// The bits of a pointer that authentication may change.
    pub signature_bits: u64,
    pub page_size: Option<u64>,
    /// Whether the recorder has listed all the volatile memory, so that no system call can add to it.
    pub knows_volatile_memory: bool,
}

pub struct Interpreter<'a> {
    transcript: Transcript,
    view: View,
    entry: &'a State,
    pub(super) log: Option<&'a SyscallLog>,
    /// Whether the timeline has every thread, so that a new one does not write behind our back.
    pub(super) follows_new_threads: bool,
    pub(super) platform: Platform,
    thread: ThreadIndex,
    time: Time,
    pc: Address,
    /// Whether the code is the kernel's or the vDSO, whose variables other cores change.
    is_privileged: bool,
}

impl<'a> Interpreter<'a> {
    pub fn new(
        entry: &'a State,
        platform: Platform,
        surroundings: Surroundings,
        log: Option<&'a SyscallLog>,
        follows_new_threads: bool,
    ) -> Self {
        let surroundings = Surroundings { volatile: entry.volatile.clone(), ..surroundings };
        Self {
            transcript: Transcript { surroundings, ..Transcript::default() },
            view: View::new(Direction::Forward, entry.memory.clone()),
            entry,
            log,
            follows_new_threads,
            platform,
            thread: 0,
            time: Time::default(),
            pc: Address(0),
            is_privileged: false,
        }
    }

    /// Also returns memory as it is at the end.
    pub fn run(mut self, legs: &[Leg]) -> (Transcript, View) {
        let mut count = 0;
        for leg in legs {
            self.arrive(leg, Time::ready(count));
            let opcodes = leg.space.bytes_at(leg.run.start).as_chunks().0.get(..leg.run.count as usize);
            let mut flow = Flow::Next;
            for index in 0..leg.run.count as usize {
                count += 1;
                let pc = leg.run.start + 4 * index as u64;
                (self.time, self.pc) = (Time::after(count), pc);
                let opcode = opcodes.map(|all| u32::from_le_bytes(all[index])).or_else(|| leg.space.word(pc));
                flow = match opcode.filter(|_| leg.run.isa == Isa::A64) {
                    Some(opcode) => a64::execute(&mut self, Opcode(opcode), pc).0,
                    None => {
                        a64::havoc(&mut self);
                        Flow::Next
                    }
                };
                if let Flow::SystemCall = flow {
                    self.enter_kernel();
                }
            }
            self.depart(leg, flow);
        }
        (self.transcript, self.view)
    }

    fn arrive(&mut self, leg: &Leg, time: Time) {
        self.time = time;
        if leg.starts_turn {
            self.thread = self.thread_index(leg.thread);
        }
        let surroundings = &mut self.transcript.surroundings;
        if surroundings.spaces.last().is_none_or(|last| !Arc::ptr_eq(last, &leg.space)) {
            let own = globals(&leg.space);
            let is_first = surroundings.spaces.is_empty();
            surroundings.globals = if is_first { own } else { own.intersection(&surroundings.globals).collect() };
            surroundings.spaces.push(leg.space.clone());
        }
        self.is_privileged = leg.run.start.0 >> 55 != 0
            || leg.space.module(leg.run.start).is_none_or(|module| module.image.path.as_os_str() == VDSO);
        match leg.arrival {
            Arrival::Flowed | Arrival::Unwound | Arrival::Moved => {}
            Arrival::First => self.finish_earlier_call(),
            Arrival::Returned(svc) => self.leave_kernel(leg.run.start == svc, leg.starts_turn),
            Arrival::Diverted | Arrival::Unseen => {
                self.forget_thread();
                self.scribble();
                if leg.arrival == Arrival::Unseen {
                    self.add(Kind::Gap);
                }
            }
        }
    }

    /// A thread's history may begin with the return from a call that was made before any was recorded.
    fn finish_earlier_call(&mut self) {
        let thread = self.thread_id();
        let calls = self.transcript.surroundings.pending.iter().find(|calls| calls.thread == thread);
        let outputs = calls.filter(|calls| calls.is_waiting(self.time.previous())).map(|calls| calls.outputs.clone());
        for range in outputs.into_iter().flatten() {
            self.fill(Value::of(range.start), range.end - range.start, false);
        }
    }

    /// Learns what the way that the last instruction took says of its operands.
    fn depart(&mut self, leg: &Leg, flow: Flow) {
        let Some(Departure { to, was_fetched }) = leg.departure else { return };
        let graph = &mut self.transcript.graph;
        match flow {
            Flow::Direct { taken, target } if target != leg.run.end => {
                graph.equate(taken, Value::of((to == target).into()))
            }
            // The core ignores the top byte of a target.
            Flow::Indirect(target) => {
                graph.learn(target, Bits::new(to.0, if was_fetched { ones(56) } else { ones(56) & !3 }))
            }
            _ => {}
        }
        // The comparison is usually just before the branch, and what it gives away is often needed just after.
        if graph.take_progress() {
            let end = graph.operations();
            graph.revisit((end.saturating_sub(8)..end).rev());
        }
    }

    fn thread_index(&mut self, id: ThreadId) -> ThreadIndex {
        let Transcript { graph, threads, surroundings, .. } = &mut self.transcript;
        threads.iter().position(|thread| thread.id == id).unwrap_or_else(|| {
            let bits = self.entry.threads.get(&id).map_or([Bits::UNKNOWN; Reg::COUNT], |registers| **registers);
            let thread = Thread { id, values: bits.map(|bits| vec![(Time::default(), graph.partly(bits))]) };
            graph.mark_as_stack(thread.at(Reg::SP, Time::default()));
            let thread_pointer = thread.at(Reg::TPIDR, Time::default());
            graph.mark_as_thread_pointer(thread_pointer);
            surroundings.thread_pointers.push(thread_pointer);
            graph.learn(thread.at(Reg::NZCV, Time::default()), Bits::at_most(15));
            threads.push(thread);
            threads.len() - 1
        })
    }

    pub(super) fn thread_id(&self) -> ThreadId {
        self.transcript.threads[self.thread].id
    }

    pub(super) fn surroundings(&mut self) -> &mut Surroundings {
        &mut self.transcript.surroundings
    }

    pub(super) fn forget_thread(&mut self) {
        Reg::all().filter(|&register| register != Reg::DCZID).for_each(|register| self.forget(register));
    }

    /// Starts a thread with this one's registers, but for its `own`.
    pub(super) fn copy_thread(&mut self, id: ThreadId, own: &[(Reg, Value)]) {
        let inherited: Vec<_> = Reg::all().map(|register| (register, self.get(register))).collect();
        let (parent, child) = (self.thread, self.thread_index(id));
        self.thread = child;
        inherited.iter().chain(own).for_each(|&(register, value)| self.set(register, value));
        self.thread = parent;
    }

    pub(super) fn add(&mut self, kind: Kind) {
        self.push(kind);
        let index = self.transcript.effects.len() - 1;
        self.view.pass(&mut self.transcript.facts(), index);
    }

    fn push(&mut self, kind: Kind) {
        let operations = self.transcript.graph.operations();
        self.transcript.effects.push(Effect { time: self.time, thread: self.thread, operations, kind });
    }
}

impl Machine for Interpreter<'_> {
    fn graph(&mut self) -> &mut Graph {
        &mut self.transcript.graph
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
            self.transcript.surroundings.thread_pointers.push(value);
        }
        self.transcript.threads[self.thread].values[register.index()].push((self.time, value));
    }

    fn load(&mut self, access: Access) -> Value {
        let (index, space) = (self.transcript.effects.len(), self.transcript.surroundings.spaces.len() - 1);
        let load = Load { access, time: self.time, space: space as u32, is_volatile: self.is_privileged };
        let value = self.view.load(&mut self.transcript.facts(), index, load, None);
        self.push(Kind::Load { access, value, space: load.space, is_volatile: load.is_volatile });
        value
    }

    fn store_if(&mut self, condition: Value, access: Access, value: Value) {
        self.add(Kind::Store { access, value, condition });
    }

    fn fill(&mut self, address: Value, length: u64, is_zeroed: bool) {
        let content = if is_zeroed { Content::Zero } else { Content::Unknown };
        self.add(Kind::Fill { address, length: Value::of(length), content });
    }

    fn scribble(&mut self) {
        self.add(Kind::Scribble);
    }

    fn signature_bits(&self) -> u64 {
        self.platform.signature_bits
    }
}

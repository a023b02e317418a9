//! What the real stacks and registers at landmarks say of the edges of windows.

use std::collections::BTreeMap;
use std::rc::Rc;

use gdbstub_target::aarch64::{PC, SP};
use gdbstub_target::{Registers, ThreadId};

use super::algebra::Bits;
use super::effect::Time;
use super::evidence::Landmark;
use super::machine::Reg;
use super::memory::Tally;
use super::path::{self, Arrival, Leg};
use super::restores::Restores;
use super::slots::{SavedFrame, Slots};
use super::state::{State, ThreadState, from_registers};
use super::timeline::{Moment, Timeline};
use super::window::StackPointer;
use crate::capture::ProcessState;
use crate::history::{Cursor, Histories, History, Position};
use crate::image::{Address, Saved};
use crate::recover::{Anchors, Frames, Present, Request};

/// The means of reading a history and its frames.
#[derive(Default)]
pub struct Reader {
    pub cursor: Cursor,
    pub restores: Restores,
    anchors: BTreeMap<ThreadId, Anchors>,
}

impl Reader {
    /// The state of a process that went on from a moment.
    pub fn departure(
        &mut self,
        histories: &Histories,
        timeline: &Timeline,
        moment: Moment,
        landmark: &Landmark,
        tally: &Tally,
    ) -> Option<State> {
        let process = landmark.departure.as_ref()?;
        let is_edited = landmark.arrival.as_ref().is_none_or(|arrival| !Rc::ptr_eq(arrival, process));
        let first = timeline.turns(moment..Moment(moment.0 + 1)).next()?;
        let history = histories.get(first.thread)?;
        let mut state = State::of(process, history.space_at(first.positions.start)?, tally);
        for (&thread, registers) in &process.threads {
            let Some((history, position)) = histories.get(thread).zip(timeline.position(thread, moment)) else {
                continue;
            };
            // A thread that the kernel then sends elsewhere is seen to be diverted, unless this is its first instruction.
            if position == history.first() && !self.is_at_pc(history, position, registers) {
                return None;
            }
            let mut own = self.thread(process, thread, history, position);
            // The log has what the call returned, and not what GDB may have put in its place.
            if is_edited && self.follows_system_call(history, position) {
                own.registers[Reg::CALLS.index()] = Bits::UNKNOWN;
            }
            state.threads.insert(thread, Rc::new(own));
        }
        Some(state)
    }

    /// The state of a process that stopped at a moment, unless the trace does not lead there.
    pub fn arrival(
        &mut self,
        histories: &Histories,
        timeline: &Timeline,
        moment: Moment,
        process: &Rc<ProcessState>,
        tally: &Tally,
    ) -> Option<State> {
        let last = timeline.turns(Moment(moment.0.checked_sub(1)?)..moment).next()?;
        let mut state = State::of(process, histories.get(last.thread)?.space_at(last.positions.start)?, tally);
        for (thread, history) in histories.iter().filter(|&(thread, _)| timeline.has(thread)) {
            let position = timeline.position(thread, moment)?;
            let Some(pc) = process.threads.get(&thread).and_then(|registers| registers.get_u64(PC)) else {
                // A thread that is gone may have run on after its trace ends.
                if position == history.end() && !history.lost_after().is_empty() {
                    return None;
                }
                continue;
            };
            if !path::leads_to(&mut self.cursor, history, thread, position, Address(pc)) {
                return None;
            }
            self.anchor(process, thread, history, position);
            let frames = self.saved_frames(process, thread, history, position).unwrap_or_default();
            state
                .threads
                .insert(thread, Rc::new(ThreadState { frames, ..self.thread(process, thread, history, position) }));
        }
        Some(state)
    }

    fn thread(
        &mut self,
        process: &ProcessState,
        thread: ThreadId,
        history: &History,
        position: Position,
    ) -> ThreadState {
        let mut registers = from_registers(&process.threads[&thread]);
        let calls = process.calls.as_ref().map(|calls| calls.get(&thread).copied().unwrap_or(0));
        registers[Reg::CALLS.index()] = calls.map_or(Bits::UNKNOWN, Bits::exactly);
        // A thread that is still in a system call does not have its result.
        if self.follows_system_call(history, position)
            && (process.threads.len() > 1 || !self.is_at_pc(history, position, &process.threads[&thread]))
        {
            registers[0] = Bits::UNKNOWN;
        }
        ThreadState { registers, frames: Vec::new() }
    }

    /// Whether the history and the registers agree on the pc.
    fn is_at_pc(&mut self, history: &History, position: Position, registers: &Registers) -> bool {
        self.cursor.pc(history, position) == registers.get_u64(PC).map(Address)
    }

    fn follows_system_call(&mut self, history: &History, position: Position) -> bool {
        let previous = self.cursor.instruction(history, position - 1);
        previous.is_some_and(|previous| path::is_svc(&previous.space, previous.address))
    }

    fn anchor(
        &mut self,
        process: &ProcessState,
        thread: ThreadId,
        history: &History,
        position: Position,
    ) -> Option<()> {
        let (registers, space) = (&process.threads[&thread], history.space_at(position)?);
        let stack = self.cursor.stack(history, position).filter(|_| self.is_at_pc(history, position, registers))?;
        let read = &mut |address, buffer: &mut [u8]| (process.read)(address, buffer);
        let present = Present { registers, read, space, is_32_bit: false };
        self.anchors.entry(thread).or_default().learn(&stack, present, &mut self.restores.layouts);
        Some(())
    }

    /// Unless its stack pointer is not really known.
    fn frames(&mut self, thread: ThreadId, history: &History, position: Position, reach: usize) -> Option<Frames> {
        let anchors = self.anchors.get_mut(&thread)?;
        let request = Request { is_32_bit: false, has_unwinder: false, reach };
        let frames = Frames::at(&mut self.cursor, (history, position), anchors, &mut self.restores.layouts, request)?;
        (!frames.is_artificial && !frames.lags).then_some(frames)
    }

    fn saved_frames(
        &mut self,
        process: &ProcessState,
        thread: ThreadId,
        history: &History,
        position: Position,
    ) -> Option<Vec<SavedFrame>> {
        let (frames, space) = (self.frames(thread, history, position, Slots::DEPTH)?, history.space_at(position)?);
        let sp = frames.registers.get_u64(SP).filter(|&sp| process.threads[&thread].get_u64(SP) == Some(sp))?;
        let mut saved = Vec::new();
        for activation in frames.activations.iter().take(Slots::DEPTH) {
            let slots = Reg::all().filter_map(|register| {
                let Saved::At(offset) = space.saved_register(activation.site, register.preserved()?) else {
                    return None;
                };
                let address = Some(activation.cfa.offset(offset)).filter(|address| address.0 >= sp)?;
                Some((register, address, Bits::exactly(read_word(process, address)?)))
            });
            saved.push(SavedFrame { return_address: activation.return_address, slots: slots.collect() });
        }
        saved.reverse();
        Some(saved)
    }

    /// Where frames put the stack pointer: at the window's ends, and on either side of each break in it.
    pub fn stack_pointers(&mut self, histories: &Histories, legs: &[Leg]) -> Vec<StackPointer> {
        const LIMIT: usize = 16;
        let is_break = |leg: &Leg| matches!(leg.arrival, Arrival::Diverted | Arrival::Unseen | Arrival::Unwound);
        let mut count = 0;
        let mut wanted = Vec::new();
        for (index, leg) in legs.iter().enumerate() {
            if index == 0 || is_break(leg) || legs.get(index + 1).is_none_or(|next| is_break(next) || next.starts_turn)
            {
                wanted.push((leg, Time::ready(count)));
            }
            count += u64::from(leg.run.count);
        }
        let sp = |&(leg, time): &(&Leg, Time)| {
            let frames = self.frames(leg.thread, histories.get(leg.thread)?, leg.position, 1)?;
            Some((leg.thread, time, frames.registers.get_u64(SP)?))
        };
        wanted.iter().rev().take(LIMIT).filter_map(sp).collect()
    }
}

fn read_word(process: &ProcessState, address: Address) -> Option<u64> {
    let mut bytes = [0; 8];
    ((process.read)(address, &mut bytes) == 8).then(|| u64::from_le_bytes(bytes))
}

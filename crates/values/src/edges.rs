//! What the real stacks and registers at snapshots say of the edges of windows.

use std::collections::BTreeMap;
use std::rc::Rc;

use etmdb_capture::ProcessState;
use etmdb_core::aarch64::{PC, SP};
use etmdb_core::{Address, Registers, ThreadId};
use etmdb_frames::{Anchors, Frames, Layouts, Present, Request, Unwinder};
use etmdb_history::{Cursor, Histories, History, Position};

use super::algebra::Bits;
use super::call_sites::{CallSites, is_svc};
use super::effect::Time;
use super::evidence::Snapshot;
use super::machine::{Reg, RegisterFile};
use super::memory::Tally;
use super::path::{
    Arrival, Leg, {self},
};
use super::state::{State, from_registers};
use super::timeline::{Moment, Timeline};
use super::window::StackPointer;

/// The means of reading a history and its frames.
#[derive(Default)]
pub struct Reader {
    pub cursor: Cursor,
    layouts: Layouts,
    call_sites: Option<Rc<CallSites>>,
    anchors: BTreeMap<ThreadId, Anchors>,
}

impl Reader {
    pub fn call_sites(&mut self, histories: &Histories) -> Rc<CallSites> {
        self.call_sites.get_or_insert_with(|| Rc::new(CallSites::new(histories))).clone()
    }

    /// The state of a process that went on from a moment.
    pub fn departure(
        &mut self,
        histories: &Histories,
        timeline: &Timeline,
        moment: Moment,
        snapshot: &Snapshot,
        tally: &Tally,
    ) -> Option<State> {
        let process = snapshot.departure.as_ref()?;
        let is_edited = snapshot.arrival.as_ref().is_none_or(|arrival| !Rc::ptr_eq(arrival, process));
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
            self.anchor(process, thread, history, position);
            let mut own = self.thread(process, thread, history, position);
            // The log has what the call returned, and not what GDB may have put in its place.
            if is_edited && self.follows_system_call(history, position) {
                own[Reg::CALLS.index()] = Bits::UNKNOWN;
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
            state.threads.insert(thread, Rc::new(self.thread(process, thread, history, position)));
        }
        Some(state)
    }

    fn thread(
        &mut self,
        process: &ProcessState,
        thread: ThreadId,
        history: &History,
        position: Position,
    ) -> RegisterFile<Bits> {
        let mut registers = from_registers(&process.threads[&thread]);
        let calls = process.calls.as_ref().map(|calls| calls.get(&thread).copied().unwrap_or(0));
        registers[Reg::CALLS.index()] = calls.map_or(Bits::UNKNOWN, Bits::exactly);
        // A thread that is still in a system call does not have its result.
        if self.follows_system_call(history, position)
            && (process.threads.len() > 1 || !self.is_at_pc(history, position, &process.threads[&thread]))
        {
            registers[0] = Bits::UNKNOWN;
        }
        registers
    }

    /// Whether the history and the registers agree on the pc.
    fn is_at_pc(&mut self, history: &History, position: Position, registers: &Registers) -> bool {
        self.cursor.pc(history, position) == registers.get_u64(PC).map(Address)
    }

    fn follows_system_call(&mut self, history: &History, position: Position) -> bool {
        let previous = self.cursor.instruction(history, position - 1);
        previous.is_some_and(|previous| is_svc(&previous.space, previous.address))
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
        self.anchors.entry(thread).or_default().learn(&stack, present, &mut self.layouts);
        Some(())
    }

    /// Returns the stack pointer that the frames give, unless it is not really known.
    fn stack_pointer(&mut self, thread: ThreadId, history: &History, position: Position) -> Option<u64> {
        let anchors = self.anchors.get_mut(&thread)?;
        let request = Request::new(false, Unwinder::Gdb, 1);
        let frames = Frames::at(&mut self.cursor, (history, position), anchors, &mut self.layouts, request)?;
        frames.registers.get_u64(SP).filter(|_| !frames.is_artificial && !frames.lags)
    }

    /// Where frames put the stack pointer: at the window's ends, and on either side of each break in it.
    pub fn stack_pointers(&mut self, histories: &Histories, legs: &[Leg]) -> Vec<StackPointer> {
        const LIMIT: usize = 256;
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
            Some((leg.thread, time, self.stack_pointer(leg.thread, histories.get(leg.thread)?, leg.position)?))
        };
        wanted.iter().rev().take(LIMIT).filter_map(sp).collect()
    }
}

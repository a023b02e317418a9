//! Reads the states at snapshots, and the stack pointers that call frames give, for the edges of windows.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use etmdb_capture::ProcessState;
use etmdb_capture::system_calls::is_svc;
use etmdb_core::aarch64::PC;
use etmdb_core::{Address, Architecture, Registers, ThreadId};
use etmdb_frames::{Anchors, CallFrames, ThreadState, TrueLayouts};
use etmdb_history::{Cursor, Histories, History, Position};

use super::window::StackPointer;
use crate::algebra::KnownBits;
use crate::evidence::{SSBS, Snapshot};
use crate::interpreter::Time;
use crate::path::{Entered, ExecutedRange, Moment, SyscallSites, Timeline, leads_to};
use crate::semantics::{Reg, RegisterFile};
use crate::state::{PageCounter, State, to_register_file};

/// A cursor over the histories, with the caches that reading their frames needs.
#[derive(Default)]
pub struct HistoryReader {
    pub cursor: Cursor,
    layouts: TrueLayouts,
    syscall_sites: Option<Rc<SyscallSites>>,
    /// Where each thread's frames really lie, as learnt from the snapshots that have been read.
    anchors: BTreeMap<ThreadId, Anchors>,
}

impl HistoryReader {
    /// Returns the SVC instructions of all the code, which are found on first use.
    pub fn syscall_sites(&mut self, histories: &Histories) -> Rc<SyscallSites> {
        self.syscall_sites.get_or_insert_with(|| Rc::new(SyscallSites::new(histories))).clone()
    }

    /// Returns the state in which the process went on from a snapshot, unless the trace does not start there.
    pub fn departure_state(
        &mut self,
        histories: &Histories,
        timeline: &Timeline,
        moment: Moment,
        snapshot: &Snapshot,
        page_counter: &PageCounter,
    ) -> Option<State> {
        let process = snapshot.departure.as_ref()?;
        let is_edited = snapshot.arrival.as_ref().is_none_or(|arrival| !Arc::ptr_eq(arrival, process));
        let first = timeline.turns(moment..Moment(moment.0 + 1)).next()?;
        let history = histories.get(first.thread)?;
        let mut state = State::of(process, history.space_at(first.positions.start)?, page_counter);
        for (&thread, registers) in &process.threads {
            let Some((history, position)) = histories.get(thread).zip(timeline.position(thread, moment)) else {
                continue;
            };
            // A thread that the kernel then sends elsewhere is seen to be diverted, unless this is its first
            // instruction.
            if position == history.first() && !self.is_at_pc(history, position, registers) {
                return None;
            }
            self.anchor_frames(process, thread, history, position);
            let mut own = self.thread_registers(process, thread, history, position);
            // The log has what the call returned, and not what a debugger may have put in its place.
            if is_edited && self.follows_system_call(history, position) {
                own[Reg::SYSCALL_COUNT.index()] = KnownBits::UNKNOWN;
            }
            state.threads.insert(thread, Rc::new(own));
        }
        Some(state)
    }

    /// Returns the state in which the process stopped at a moment, unless the trace does not lead there.
    pub fn arrival_state(
        &mut self,
        histories: &Histories,
        timeline: &Timeline,
        moment: Moment,
        process: &Arc<ProcessState>,
        page_counter: &PageCounter,
    ) -> Option<State> {
        let last = timeline.turns(Moment(moment.0.checked_sub(1)?)..moment).next()?;
        let mut state = State::of(process, histories.get(last.thread)?.space_at(last.positions.start)?, page_counter);
        for (thread, history) in histories.iter().filter(|&(thread, _)| timeline.has(thread)) {
            let position = timeline.position(thread, moment)?;
            let Some(pc) = process.threads.get(&thread).and_then(|registers| registers.get_u64(PC)) else {
                // A thread that is gone may have run on after its trace ends.
                if position == history.end() && !history.lost_after().is_empty() {
                    return None;
                }
                continue;
            };
            if !leads_to(&mut self.cursor, history, thread, position, Address(pc)) {
                return None;
            }
            self.anchor_frames(process, thread, history, position);
            state.threads.insert(thread, Rc::new(self.thread_registers(process, thread, history, position)));
        }
        Some(state)
    }

    /// Returns a thread's registers at a snapshot.
    fn thread_registers(
        &mut self,
        process: &ProcessState,
        thread: ThreadId,
        history: &History,
        position: Position,
    ) -> RegisterFile<KnownBits> {
        let mut registers = to_register_file(&process.threads[&thread]);
        let calls = process.log.as_ref().map(|log| log.counts.get(&thread).copied().unwrap_or(0));
        registers[Reg::SYSCALL_COUNT.index()] = calls.map_or(KnownBits::UNKNOWN, KnownBits::exactly);
        // A real kernel may report bits that the core lacks, as Linux does SSBS after a context switch.
        if process.log.is_none() || registers[Reg::PSTATE.index()].value & SSBS != 0 {
            registers[Reg::PSTATE.index()] = KnownBits::UNKNOWN;
        }
        // A thread that is still in a system call does not have its result.
        if self.follows_system_call(history, position)
            && (process.threads.len() > 1 || !self.is_at_pc(history, position, &process.threads[&thread]))
        {
            registers[0] = KnownBits::UNKNOWN;
        }
        registers
    }

    /// Whether the history and the registers agree on the pc.
    fn is_at_pc(&mut self, history: &History, position: Position, registers: &Registers) -> bool {
        self.cursor.pc(history, position) == registers.get_u64(PC).map(Address)
    }

    /// Whether the instruction before a position is an SVC.
    fn follows_system_call(&mut self, history: &History, position: Position) -> bool {
        let previous = self.cursor.instruction(history, position - 1);
        previous.is_some_and(|previous| is_svc(&previous.space, previous.address))
    }

    /// Learns where a thread's frames really lie, from its registers and stack at a snapshot.
    fn anchor_frames(&mut self, process: &ProcessState, thread: ThreadId, history: &History, position: Position) {
        let registers = &process.threads[&thread];
        let Some(space) = history.space_at(position) else { return };
        let Some(stack) = self.cursor.stack(history, position) else { return };
        if !self.is_at_pc(history, position, registers) {
            return;
        }
        let read = &mut |address, buffer: &mut [u8]| (process.read)(address, buffer);
        let present = ThreadState { registers, read, space, architecture: Architecture::BASE_AARCH64 };
        self.anchors.entry(thread).or_default().learn(&stack, present, &mut self.layouts);
    }

    /// Returns the stack pointer that the frames give, unless it is not really known.
    fn stack_pointer(&mut self, thread: ThreadId, history: &History, position: Position) -> Option<u64> {
        let anchors = self.anchors.get_mut(&thread)?;
        let architecture = Architecture::BASE_AARCH64;
        let frames =
            CallFrames::at(&mut self.cursor, (history, position), anchors, &mut self.layouts, architecture, 1)?;
        Some(frames.stack_pointer()?.0)
    }

    /// Returns the stack pointers that frames give: at the window's ends, and on either side of each break in it.
    pub fn stack_pointers(&mut self, histories: &Histories, ranges: &[ExecutedRange]) -> Vec<StackPointer> {
        const LIMIT: usize = 256;
        let is_break = |range: &ExecutedRange| {
            matches!(range.entered, Entered::BySignal | Entered::AfterGap | Entered::ByUnwinding)
        };
        let mut count = 0;
        let mut wanted = Vec::new();
        for (index, range) in ranges.iter().enumerate() {
            let is_before_break = ranges.get(index + 1).is_none_or(|next| is_break(next) || next.starts_turn);
            if index == 0 || is_break(range) || is_before_break {
                wanted.push((range, Time::ready(count)));
            }
            count += u64::from(range.run.count);
        }
        let mut found = Vec::new();
        for &(range, time) in wanted.iter().rev().take(LIMIT) {
            if let Some(history) = histories.get(range.thread)
                && let Some(value) = self.stack_pointer(range.thread, history, range.position)
            {
                found.push(StackPointer { thread: range.thread, time, value });
            }
        }
        found
    }
}

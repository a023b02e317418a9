//! A thread's frames at the end of its history: by the calls in the trace, and beyond those by the core.

use std::sync::Arc;

use etmdb_core::{Address, ThreadId, arm};
use etmdb_decode::Exit;
use etmdb_decode::isa::Isa;
use etmdb_frames::{Anchors, Frames, Layouts, Present};
use etmdb_history::{Direction, FrameKind, History, Position, Stack};
use etmdb_image::AddressSpace;

use super::Subject;
use super::model::{Evidence, Place};
use crate::report::activations::HANDLER_FRAME;

/// One activation on the stack.
pub struct Level {
    /// Where it goes on. `None` for the frame that the kernel makes for a handler.
    pub pc: Option<Address>,
    /// Whether `pc` follows a call, so that the frame is at the instruction before.
    returns: bool,
    pub space: Arc<AddressSpace>,
    pub evidence: Evidence,
    /// A position at which the trace shows it, and its depth there.
    seen: Option<(Position, usize)>,
}

impl Level {
    pub fn site(&self) -> Option<Address> {
        self.pc.map(|pc| pc - u64::from(self.returns))
    }

    /// Innermost first: the functions that are inlined here, and then its own.
    pub fn places(&self) -> Vec<Place> {
        match self.site() {
            Some(site) => Place::all(&self.space, site).map(|place| Place { address: self.pc, ..place }).collect(),
            None => vec![Place { function: Some(HANDLER_FRAME.into()), ..Place::default() }],
        }
    }
}

impl Subject<'_> {
    /// Innermost first. `jumped` says that the last instruction went where there is no code.
    pub(super) fn backtrace(&mut self, thread: ThreadId, jumped: bool) -> Vec<Level> {
        let history = self.history(thread);
        let stack = history.and_then(|history| self.cursor.stack(history, history.last()));
        let (Some(history), Some(stack)) = (history, stack) else {
            let pc = self.capture.core.as_ref().and_then(|core| core.pc(thread));
            let stop = pc.map(|pc| level(Some(pc), false, &self.histories.latest_code(thread), Evidence::Stop));
            return stop.into_iter().chain(self.real_callers(thread, None)).collect();
        };
        let last = history.last();
        let mut levels = self.levels_at(history, last, Evidence::Stop);
        let beyond = self.real_callers(thread, Some(&stack));
        if jumped {
            // The stack after the jump has lost the function that made it, or every function.
            levels.truncate(1);
            levels.extend(self.levels_at(history, last - 1, Evidence::Trace));
            if self.exit_at(history, last - 1) == Some(Exit::Return) {
                return levels;
            }
        } else if beyond.is_empty() {
            let start = self.start_of_stack(history, last);
            if self.follows_stray_return(history, start) {
                levels.extend(self.levels_at(history, start - 1, Evidence::StrayReturn));
            }
        }
        levels.extend(beyond);
        levels
    }

    /// Whether the stack that begins at `start` was entered by a return gone wrong, and has never returned any further.
    ///
    /// An exception, `longjmp` and a coroutine also leave by a return. The frames that they leave are no callers.
    fn follows_stray_return(&mut self, history: &History, start: Position) -> bool {
        let is_seamless = start > history.first() && history.gaps_between(start - 1, start).next().is_none();
        let leaver = self.cursor.instruction(history, start - 1).filter(|_| is_seamless);
        let keeps_stack = leaver.is_some_and(|last| {
            last.isa.stack_switch_before(&last.space, last.isa.next(&last.space, last.address)).is_none()
        });
        keeps_stack
            && self.exit_at(history, start - 1) == Some(Exit::Return)
            && self.cursor.depth(history, start) == Some(0)
    }

    /// The stack that the trace shows at a position. `evidence` is that of its innermost frame.
    pub(super) fn levels_at(&mut self, history: &History, position: Position, evidence: Evidence) -> Vec<Level> {
        let (pc, stack) = (self.cursor.pc(history, position), self.cursor.stack(history, position));
        let (Some(pc), Some(stack), Some(space)) = (pc, stack, history.space_at(position)) else { return Vec::new() };
        let callers = stack.frames.iter().map_while(|frame| match frame.kind {
            FrameKind::Call(next) => Some(level(Some(next), true, space, Evidence::Trace)),
            FrameKind::Handler(_) => Some(level(None, false, space, Evidence::Trace)),
            FrameKind::Interrupted(pc) => Some(level(Some(pc?), false, space, Evidence::Trace)),
        });
        let all = [level(Some(pc), false, space, evidence)].into_iter().chain(callers);
        all.zip((0..=stack.frames.len()).rev())
            .map(|(level, depth)| Level { seen: Some((position, depth)), ..level })
            .collect()
    }

    /// What the instruction at a position did to the flow of control.
    pub(super) fn exit_at(&mut self, history: &History, position: Position) -> Option<Exit> {
        self.cursor.runs_in(history, position..position + 1, |visit| Err(visit.run.exit)).err()
    }

    /// The first position on the same stack as this one. A gap starts a new stack, and so does a stray return.
    fn start_of_stack(&mut self, history: &History, position: Position) -> Position {
        let mut root = |position| self.cursor.inner_stack(history, position, 0).map(|stack| stack.root);
        let (own, mut low, mut high) = (root(position), history.first(), position);
        while low < high {
            let middle = low + (high - low) / 2;
            if root(middle) == own { high = middle } else { low = middle + 1 }
        }
        high
    }

    /// For each of these levels, the position of its function's first instruction, if that is in the history.
    pub(super) fn entries(&mut self, history: &History, levels: &[Level]) -> Vec<Option<Position>> {
        // Recursion enters a function at every depth, and each look costs a walk through a segment.
        const MOST_LOOKS: usize = 1000;
        // The position at which the levels were seen, and the span that the next one out must have begun in.
        let mut bounds: Option<(Position, Position, Position)> = None;
        let mut find = |level: &Level| {
            let (position, depth) = level.seen?;
            let start = level.space.function(level.site()?)?.range.start;
            // Other symbols, such as the cold part of a function, may be entered in the middle.
            level.space.subprogram(start)?;
            bounds = bounds.filter(|&(seen, ..)| seen == position);
            let (_, floor, ceiling) =
                bounds.get_or_insert_with(|| (position, self.start_of_stack(history, position), position + 1));
            let (mut at, mut looks) = (*ceiling, 0);
            while at > *floor && looks < MOST_LOOKS {
                let found = self.cursor.search(history, at, Direction::Backward, &[start]);
                (at, looks) = (found.unwrap_or_else(|searched| searched), looks + usize::from(found.is_ok()));
                let hit = found.ok().filter(|hit| hit >= floor);
                if hit.is_some_and(|hit| self.cursor.depth(history, hit) == Some(depth as u64)) {
                    *ceiling = at;
                    return Some(at);
                }
            }
            None
        };
        levels.iter().map(&mut find).collect()
    }

    /// The callers that the core's stack has beyond those of `traced`, if it agrees with those.
    fn real_callers(&mut self, thread: ThreadId, traced: Option<&Stack>) -> Vec<Level> {
        let space = self.histories.latest_code(thread);
        let found = self.capture.core.as_ref().and_then(|core| {
            let (registers, pc) = (core.registers(thread)?, core.pc(thread)?);
            // With no anchors yet, any root will do.
            let (_, any) = self.histories.iter().find(|(_, history)| history.instructions() > 0)?;
            let empty = self.cursor.inner_stack(any, any.first(), 0)?;
            let stack = traced.unwrap_or(&empty);
            let read = &mut |address, buffer: &mut [u8]| core.read(address, buffer, &space);
            let (anchors, layouts) = (&mut Anchors::default(), &mut Layouts::default());
            anchors.learn(stack, Present { registers, read, space: &space, is_32_bit: core.is_32_bit }, layouts);
            let isa = match core.is_32_bit {
                false => Isa::A64,
                true if registers.get_u64(arm::CPSR)? & u64::from(arm::CPSR_THUMB) != 0 => Isa::T32,
                true => Isa::A32,
            };
            let callers = Frames::callers(etmdb_decode::Place { address: pc, isa }, stack, &space, anchors, layouts);
            Some(callers.get(stack.frames.len()..)?.to_vec())
        });
        let mut was_interrupted = false;
        let levels = found.into_iter().flatten().map(|pc| {
            let is_handler = [Isa::A64, Isa::A32, Isa::T32].iter().any(|isa| isa.is_signal_trampoline(&space, pc));
            let returns = !std::mem::replace(&mut was_interrupted, is_handler);
            level((!is_handler).then_some(pc), returns, &space, Evidence::Core)
        });
        levels.collect()
    }
}

fn level(pc: Option<Address>, returns: bool, space: &Arc<AddressSpace>, evidence: Evidence) -> Level {
    Level { pc, returns, space: space.clone(), evidence, seen: None }
}

//! A thread's frames at the end of its history: by the calls in the trace, and beyond those by the core.

use etmdb_core::{Architecture, ThreadId, arm};
use etmdb_decode::Exit;
use etmdb_decode::isa::Isa;
use etmdb_frames::{Anchors, CallFrames, ThreadState, TrueLayouts};
use etmdb_history::{Direction, History, Position, Stack};

use super::past::Past;
use crate::report::levels::{FrameSource, Level, level, levels_at};

/// Returns a thread's stack, innermost first. `jumped` says that the last instruction went where there is no code.
pub fn backtrace(past: &mut Past<'_>, thread: ThreadId, jumped: bool) -> Vec<Level> {
    let history = past.history(thread);
    let stack = history.and_then(|history| past.cursor().stack(history, history.last()));
    let (Some(history), Some(stack)) = (history, stack) else {
        let pc = past.capture.core.as_ref().and_then(|core| core.pc(thread));
        let stop = pc.map(|pc| level(Some(pc), false, &past.histories.latest_code(thread), FrameSource::Stop));
        return stop.into_iter().chain(core_callers(past, thread, None)).collect();
    };
    let last = history.last();
    let mut levels = levels_at(past.cursor(), history, last, FrameSource::Stop);
    let beyond = core_callers(past, thread, Some(&stack));
    if jumped {
        // The stack after the jump has lost the function that made it, or every function.
        levels.truncate(1);
        levels.extend(levels_at(past.cursor(), history, last - 1, FrameSource::Trace));
        if past.exit_at(history, last - 1) == Some(Exit::Return) {
            return levels;
        }
    } else if beyond.is_empty() {
        let start = start_of_stack(past, history, last);
        if follows_stray_return(past, history, start) {
            levels.extend(levels_at(past.cursor(), history, start - 1, FrameSource::StrayReturn));
        }
    }
    levels.extend(beyond);
    levels
}

/// Returns whether the stack that begins at `start` was entered by a return gone wrong, and has returned no further.
///
/// An exception, `longjmp` and a coroutine also leave by a return. The frames that they leave are no callers.
fn follows_stray_return(past: &mut Past<'_>, history: &History, start: Position) -> bool {
    let is_seamless = start > history.first() && history.gaps_between(start - 1, start).next().is_none();
    if !is_seamless {
        return false;
    }
    let previous = past.cursor().instruction(history, start - 1);
    let keeps_stack = previous.is_some_and(|last| {
        last.isa.stack_switch_before(&last.space, last.isa.next(&last.space, last.address)).is_none()
    });
    keeps_stack
        && past.exit_at(history, start - 1) == Some(Exit::Return)
        && past.cursor().depth(history, start) == Some(0)
}

/// Returns the first position on the same stack as this one. A gap starts a new stack, and so does a stray return.
fn start_of_stack(past: &mut Past<'_>, history: &History, position: Position) -> Position {
    let mut root = |position| past.cursor().inner_stack(history, position, 0).map(|stack| stack.root);
    let own = root(position);
    let mut low = history.first();
    let mut high = position;
    while low < high {
        let middle = low + (high - low) / 2;
        if root(middle) == own { high = middle } else { low = middle + 1 }
    }
    high
}

/// Returns for each of these levels the position of its function's first instruction, if that is in the history.
pub fn entries(past: &mut Past<'_>, history: &History, levels: &[Level]) -> Vec<Option<Position>> {
    // Recursion enters a function at every depth, and each look costs a walk through a segment.
    const MAX_LOOKS: usize = 1000;
    // The position at which the levels were seen, and the span that the next one out must have begun in.
    let mut bounds: Option<(Position, Position, Position)> = None;
    let mut find = |level: &Level| {
        let (position, depth) = level.seen?;
        let start = level.space.function(level.site()?)?.range.start;
        // Other symbols, such as the cold part of a function, may be entered in the middle.
        level.space.subprogram(start)?;
        bounds = bounds.filter(|&(seen, ..)| seen == position);
        let (_, floor, ceiling) =
            bounds.get_or_insert_with(|| (position, start_of_stack(past, history, position), position + 1));
        let mut at = *ceiling;
        let mut looks = 0;
        while at > *floor && looks < MAX_LOOKS {
            let found = past.cursor().search(history, at, Direction::Backward, &[start]);
            at = found.unwrap_or_else(|searched| searched);
            looks += usize::from(found.is_ok());
            let hit = found.ok().filter(|hit| hit >= floor);
            if hit.is_some_and(|hit| past.cursor().depth(history, hit) == Some(depth as u64)) {
                *ceiling = at;
                return Some(at);
            }
        }
        None
    };
    levels.iter().map(&mut find).collect()
}

/// Returns the callers that the core's stack has beyond those of `traced`, if it agrees with those.
fn core_callers(past: &mut Past<'_>, thread: ThreadId, traced: Option<&Stack>) -> Vec<Level> {
    let space = past.histories.latest_code(thread);
    let found = past.capture.core.as_ref().and_then(|core| {
        let (registers, pc) = (core.registers(thread)?, core.pc(thread)?);
        // With no anchors yet, any root will do.
        let (_, any) = past.histories.iter().find(|(_, history)| history.instructions() > 0)?;
        let empty = past.cursor().inner_stack(any, any.first(), 0)?;
        let stack = traced.unwrap_or(&empty);
        let read = &mut |address, buffer: &mut [u8]| core.read(address, buffer, &space);
        let (anchors, layouts) = (&mut Anchors::default(), &mut TrueLayouts::default());
        let architecture = core.class.architecture();
        anchors.learn(stack, ThreadState { registers, read, space: &space, architecture }, layouts);
        let isa = match architecture {
            Architecture::AArch64 { .. } => Isa::A64,
            Architecture::Arm if registers.get_u64(arm::CPSR)? & u64::from(arm::CPSR_THUMB) != 0 => Isa::T32,
            Architecture::Arm => Isa::A32,
        };
        let pc = etmdb_decode::Place { address: pc, isa };
        let calls = CallFrames::of_stack(pc, stack, &space, anchors, layouts, architecture);
        let beyond = calls.frames.get(stack.frames.len() + 1..)?;
        Some(beyond.iter().map_while(|frame| Some(frame.pc?.address)).collect::<Vec<_>>())
    });
    let mut was_interrupted = false;
    let mut levels = Vec::new();
    for pc in found.into_iter().flatten() {
        let is_handler = [Isa::A64, Isa::A32, Isa::T32].iter().any(|isa| isa.is_signal_trampoline(&space, pc));
        levels.push(level((!is_handler).then_some(pc), !was_interrupted, &space, FrameSource::Core));
        was_interrupted = is_handler;
    }
    levels
}

//! Follows a value back through registers, to the instruction that loaded or computed it.

use std::convert::Infallible;

use etmdb_capture::system_calls::is_svc;
use etmdb_core::{Address, Registers};
use etmdb_decode::isa::Isa;
use etmdb_decode::{Exit, Run};
use etmdb_history::{Cursor, FrameKind, History, Position};
use etmdb_values::origin::{InstructionProbe, Operand, Source};
use rustc_hash::FxHashMap;

/// How many instructions are read at first, and at most, before the walk can be interrupted.
const FIRST_WINDOW: u64 = 256;
const LARGEST_WINDOW: u64 = 1 << 20;

/// Why a walk has stopped. It then stands just after the instruction concerned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WalkStop {
    /// It can go on.
    Paused,
    /// The value is the result of the function that has just returned. The walk can go on into that.
    Result,
    /// The instruction gave the register its value, by its load with this index.
    Loaded(usize),
    /// The instruction made the value.
    Computed,
    /// The kernel has set the register.
    Kernel,
    /// The history has a gap there, or starts there.
    Edge,
    /// The code is not AArch64.
    OtherCode,
}

/// What a run does to the value that a register has at its end.
#[derive(Clone, Copy)]
struct Passage {
    /// The register that has it before the run, or else just after the instruction at which it stops.
    holder: Operand,
    /// What is added to it from there on.
    offset: Option<u64>,
    /// How many of the run's instructions come up to that stop, and what it is.
    stop: Option<(u32, WalkStop)>,
}

/// One value on its way back through a thread's registers.
#[derive(Clone)]
pub(crate) struct RegisterWalk {
    pub position: Position,
    /// The register that has the value there.
    pub holder: Operand,
    /// What has been added to the value since, unless anything but constants has.
    pub offset: Option<u64>,
    /// Whether functions are trusted to preserve the registers that they should. Their instructions are then not read.
    pub trusts_callees: bool,
    /// The depth of the activation whose register has the value.
    depth: Option<u64>,
    /// Whether the return just before the position has been reported.
    has_reported_result: bool,
    window: u64,
    passages: FxHashMap<(Run, Operand), Passage>,
    /// The instructions that are known to add a varying amount to the register that they write.
    increments: Vec<Address>,
}

impl RegisterWalk {
    pub fn new(position: Position, holder: Operand, trusts_callees: bool) -> Self {
        Self {
            position,
            holder,
            offset: Some(0),
            trusts_callees,
            depth: None,
            has_reported_result: false,
            window: FIRST_WINDOW,
            passages: FxHashMap::default(),
            increments: Vec::new(),
        }
    }

    /// Goes on before the instruction at `pc` at which it has stopped, with one of the inputs of that.
    pub fn pass(&mut self, pc: Address, input: Operand, is_increment: bool) {
        if is_increment {
            self.increments.push(pc);
            self.passages.clear();
        }
        self.position = self.position - 1;
        self.holder = input;
        self.offset = None;
        self.window = FIRST_WINDOW;
    }

    /// Walks back a little.
    pub fn advance(&mut self, cursor: &mut Cursor, history: &History) -> WalkStop {
        let start = (self.position - self.window).max(history.first());
        let start = history.gaps_between(start, self.position).next_back().map_or(start, |(after, _)| after);
        if start >= self.position {
            return WalkStop::Edge;
        }
        self.window = (4 * self.window).min(LARGEST_WINDOW);
        let mut runs = Vec::new();
        let Ok(()) = cursor.runs_in::<Infallible>(history, start..self.position, |visit| {
            runs.push((visit.position, visit.run, visit.depth));
            Ok(())
        });
        let mut later = cursor.pc(history, self.position).zip(cursor.depth(history, self.position));
        self.depth = self.depth.or(later.map(|(_, depth)| depth));
        for (first, run, depth) in runs.into_iter().rev() {
            let is_in_callee =
                self.trusts_callees && self.holder.is_preserved() && self.depth.is_some_and(|own| depth > own);
            if !is_in_callee {
                self.depth = Some(depth);
                if let Some(stop) =
                    self.stop_after(cursor, history, (&run, depth), later).or_else(|| self.cross(history, first, &run))
                {
                    self.window = FIRST_WINDOW;
                    return stop;
                }
            }
            self.position = first;
            later = Some((run.start, depth));
        }
        WalkStop::Paused
    }

    /// Returns the stop between a run and the instruction after it, which is given by its address and its depth.
    fn stop_after(
        &mut self,
        cursor: &mut Cursor,
        history: &History,
        (run, depth): (&Run, u64),
        later: Option<(Address, u64)>,
    ) -> Option<WalkStop> {
        let is_result = run.exit == Exit::Return && self.holder == Operand::FIRST;
        if run.isa != Isa::A64 {
            return Some(WalkStop::OtherCode);
        } else if !std::mem::take(&mut self.has_reported_result) && is_result {
            self.has_reported_result = true;
            return Some(WalkStop::Result);
        }
        let (next, next_depth) = later?;
        let starts_handler = next_depth > depth + u64::from(run.exit == Exit::Call)
            && matches!(cursor.innermost(history, self.position), Some(FrameKind::Handler(_)));
        let ends_handler = run.exit == Exit::Fall
            && ![run.end, run.end - 4].contains(&next)
            && is_svc(history.space_at(self.position - 1)?, run.end - 4);
        (starts_handler || ends_handler).then_some(WalkStop::Kernel)
    }

    /// Takes the value back through a run whose first position is given, or to a stop within it.
    fn cross(&mut self, history: &History, first: Position, run: &Run) -> Option<WalkStop> {
        let (holder, increments) = (self.holder, &self.increments);
        let passage = *self.passages.entry((*run, holder)).or_insert_with(|| {
            let mut passage = Passage { holder, offset: Some(0), stop: None };
            for index in (0..run.count).rev() {
                let pc = run.start + 4 * u64::from(index);
                let opcode = history.space_at(first).and_then(|space| space.word(pc));
                let probe = opcode.map(|opcode| InstructionProbe::new(opcode, pc, &Registers::default()));
                let stop = match probe.map(|probe| probe.source_of(passage.holder)) {
                    Some(Source::Unchanged) => continue,
                    Some(Source::Register(other, added)) if !other.is_stack_pointer() => {
                        passage.holder = other;
                        passage.offset = passage.offset.map(|offset| offset.wrapping_add(added));
                        continue;
                    }
                    Some(Source::Computed) if increments.contains(&pc) => {
                        passage.offset = None;
                        continue;
                    }
                    Some(Source::Register(..) | Source::Computed) => WalkStop::Computed,
                    Some(Source::Load(index)) => WalkStop::Loaded(index),
                    None => WalkStop::OtherCode,
                };
                passage.stop = Some((index + 1, stop));
                break;
            }
            passage
        });
        self.holder = passage.holder;
        self.offset = self.offset.zip(passage.offset).map(|(own, more)| own.wrapping_add(more));
        let (count, stop) = passage.stop?;
        self.position = first + u64::from(count);
        Some(stop)
    }
}

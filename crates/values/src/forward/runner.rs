//! Runs one thread along its trace.

use std::ops::Range;

use etmdb_capture::system_calls::number;
use etmdb_core::Address;
use etmdb_decode::{Exit, Run};
use etmdb_history::{Cursor, History, Path, Position, Step};
use etmdb_image::AddressSpace;

use super::blocks::LoweredCode;
use super::kernel::{Diverged, Kernel};
use super::loss::Partial;
use super::memory::UNTAGGED;
use super::native::NativeCode;
use super::partial::PartialMachine;
use super::signal_frame::deliveries_to;
use crate::algebra::Word;
use crate::path::{Moment, Turn, enters_handler};
use crate::semantics::a64::{self, Flow, Opcode};
use crate::semantics::{Machine, Reg};

/// The caches that one core's replays share, whatever their epoch.
pub struct Workspace {
    pub blocks: LoweredCode,
    native: NativeCode,
    pub paths: Cursor,
    /// A cursor for the few questions about call stacks, while the other is in use.
    stacks: Cursor,
}

impl Workspace {
    pub fn new(signature_bits: u64) -> Self {
        Self {
            blocks: LoweredCode::new(signature_bits),
            native: NativeCode::new(signature_bits),
            paths: Cursor::default(),
            stacks: Cursor::default(),
        }
    }
}

/// Runs one thread. The kernel's moment is that of its next instruction.
pub struct Runner<'a> {
    pub kernel: Kernel<'a>,
    pub history: Option<&'a History>,
    pub divergence: &'a mut Option<Moment>,
}

impl Runner<'_> {
    pub fn check(&mut self, result: Result<(), Diverged>) {
        if result.is_err() {
            self.divergence.get_or_insert(self.kernel.moment);
        }
    }

    pub fn run_turn(&mut self, Workspace { blocks, native, paths, stacks }: &mut Workspace, turn: &Turn) {
        let mut position = turn.positions.start;
        while position < turn.positions.end {
            let Some(path) = self.history.and_then(|history| paths.path_from(history, position)) else {
                return self.check(Err(Diverged));
            };
            blocks.use_code(path.space);
            native.use_path(&path);
            let (end, mut steps, mut skip) = (path.end.min(turn.positions.end), path.steps, path.skip);
            while position < end {
                if skip == 0
                    && self.kernel.memory.log.is_none()
                    && let Some(ran) = native.run(steps, end - position, self.kernel.thread, self.kernel.memory)
                {
                    (steps, skip, position) = (&steps[ran.steps..], ran.skip, position + ran.instructions);
                }
                native.note(&path, steps[0]);
                let step_end = end.min(position + u64::from(path.runs[steps[0].run()].count - skip));
                self.interpret((blocks, stacks), turn, (&path, steps[0], skip), position..step_end);
                (steps, skip, position) = (&steps[1..], 0, step_end);
            }
        }
        self.kernel.moment = turn.moment_at(position);
    }

    /// Runs some positions of a turn. They are within one step of a path, after `skip` others of its instructions.
    #[inline(always)]
    fn interpret(
        &mut self,
        (blocks, stacks): (&mut LoweredCode, &mut Cursor),
        turn: &Turn,
        (path, step, skip): (&Path<'_>, Step, u32),
        Range { start: mut position, end }: Range<Position>,
    ) {
        let (space, run) = (&**path.space, &path.runs[step.run()]);
        let mut pc = run.start + 4 * u64::from(skip);
        while position < end {
            let thread = &*self.kernel.thread;
            if thread.next != Some(pc) || thread.handler == Some(pc) {
                self.stand_at(turn.moment_at(position), pc);
                self.arrive(stacks, position, pc);
            }
            if let Some(log) = &mut self.kernel.memory.log {
                log.place = Some((turn.moment_at(position), pc));
            }
            let (block, thread) = (blocks.get(space, pc), &mut *self.kernel.thread);
            let is_ready = u64::from(block.count) <= end - position && thread.registers.knows(&block.inputs);
            let mut done = if is_ready { block.run(&mut thread.registers, self.kernel.memory) } else { 0 };
            if done == block.count && done > 0 {
                thread.next = Some(block.ending.next(&thread.registers.slots));
            } else {
                let pc = pc + 4 * u64::from(done);
                self.stand_at(turn.moment_at(position + u64::from(done)), pc);
                let status = |opcode| exclusive_status(space, (run, step.is_taken()), pc, opcode);
                if let Some(Flow::Direct { taken, .. }) = self.run_partly_known(space, pc, status)
                    && taken.constant().is_none()
                    && run.end == pc + 4
                    && run.exit != Exit::Fall
                    && let Some(opcode) = space.word(pc)
                {
                    self.kernel.thread.registers.note_branch(Opcode(opcode), step.is_taken());
                }
                done += 1;
            }
            pc = pc + 4 * u64::from(done);
            position = position + u64::from(done);
        }
    }

    fn stand_at(&mut self, moment: Moment, pc: Address) {
        self.kernel.moment = moment;
        if let Some(log) = &mut self.kernel.memory.log {
            log.place = Some((moment, pc));
        }
    }

    /// Runs the instruction at `pc` on the partial machine, and returns where that sends the thread.
    ///
    /// `status` gives the status that its opcode has as a store-exclusive.
    #[inline(never)]
    pub fn run_partly_known(
        &mut self,
        space: &AddressSpace,
        pc: Address,
        status: impl FnOnce(u32) -> Option<u64>,
    ) -> Option<Flow<Partial>> {
        let Kernel { thread, memory, epoch, moment, evidence, .. } = &mut self.kernel;
        let (opcode, after_call) = (space.word(pc), (thread.id, thread.count));
        let mut machine = PartialMachine {
            registers: &mut thread.registers,
            memory,
            processor: &epoch.processor,
            moment: *moment,
            exclusive_status: opcode.and_then(status),
            clock_word: &|address| epoch.clock_word(&evidence.syscalls, after_call, address),
        };
        let Some(opcode) = opcode else {
            a64::clobber_everything(&mut machine);
            thread.next = None;
            return None;
        };
        let (flow, _) = a64::execute(&mut machine, Opcode(opcode), pc);
        machine.registers.note_compare(Opcode(opcode));
        thread.next = match flow {
            Flow::Next => Some(pc + 4),
            Flow::Direct { taken, target } => taken.constant().map(|taken| if taken == 0 { pc + 4 } else { target }),
            Flow::Indirect(target) => target.bits.exact_within(UNTAGGED).map(Address),
            Flow::SystemCall => {
                if matches!(machine.get(Reg::x(8)).constant(), None | Some(number::PRCTL | number::SECCOMP)) {
                    a64::forget_speculation_control(&mut machine);
                }
                let entered = self.kernel.enter_call(pc);
                self.check(entered);
                return Some(flow);
            }
        };
        Some(flow)
    }

    /// Applies what the kernel did just before the instruction at a position.
    pub fn arrive_at(&mut self, workspace: &mut Workspace, position: Position) {
        if let Some(path) = self.history.and_then(|history| workspace.paths.path_from(history, position)) {
            let pc = path.runs[path.steps[0].run()].start + 4 * u64::from(path.skip);
            self.arrive(&mut workspace.stacks, position, pc);
        }
    }

    /// Applies whatever has brought the thread to `pc`, where the trace has it at `position`.
    #[inline(never)]
    fn arrive(&mut self, stacks: &mut Cursor, position: Position, pc: Address) {
        if self.kernel.thread.arrived.replace(position) == Some(position) {
            return;
        }
        let call = self.kernel.thread.call;
        self.kernel.leave_call();
        let expected = self.kernel.thread.next;
        let is_diverted = expected.is_some_and(|expected| expected != pc);
        let result = match deliveries_to(self.kernel.next_deliveries(), pc) {
            Some(count) if is_diverted || self.history.is_some_and(|own| enters_handler(stacks, own, position)) => {
                self.kernel.deliver(count)
            }
            _ if call == Some(pc) => {
                self.kernel.restart_call(pc);
                Ok(())
            }
            _ if is_diverted => Err(Diverged),
            _ => Ok(()),
        };
        self.check(result);
        self.kernel.thread.next = Some(pc);
    }
}

/// Returns the status of a store-exclusive at `pc`, if the next instruction is a branch on that and has run.
pub fn exclusive_status(space: &AddressSpace, (run, is_taken): (&Run, bool), pc: Address, opcode: u32) -> Option<u64> {
    const CBZ: u32 = 0x3400_0000;
    if run.end != pc + 8 || run.exit == Exit::Fall {
        return None;
    }
    let (branch, status) = (space.word(pc + 4)?, opcode >> 16 & 31);
    let is_cbnz = branch >> 24 & 1 == 1;
    (branch & 0x7e00_001f == CBZ | status && status != 31).then_some((is_taken == is_cbnz).into())
}

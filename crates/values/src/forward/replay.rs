//! Runs a process along its trace.

use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::system_calls::number;
use etmdb_core::{Address, ThreadId};
use etmdb_decode::{Exit, Run};
use etmdb_history::{Cursor, FrameKind, History, Path, Position, Step};
use etmdb_image::AddressSpace;

use super::blocks::LoweredCode;
use super::epoch::{Epoch, Sources};
use super::kernel::{Diverged, Kernel};
use super::loss::{Cause, Loss};
use super::memory::{Memory, UNTAGGED};
use super::native::NativeCode;
use super::partial::PartialMachine;
use super::process::{Checkpoint, Thread, Threads};
use super::registers::RegisterSet;
use crate::algebra::Word;
use crate::path::{Moment, Turn};
use crate::semantics::a64::{self, Flow, Opcode};
use crate::semantics::{Machine, Reg};

/// The caches that one core's replays share, whatever their epoch.
pub struct Workspace {
    blocks: LoweredCode,
    native: NativeCode,
    paths: Cursor,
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

/// A process that is being run through one epoch.
pub struct Replay {
    pub epoch: Arc<Epoch>,
    pub moment: Moment,
    pub threads: Threads,
    pub memory: Memory,
    /// The first moment at which it disagreed with the trace or the log. It follows the trace even then.
    pub divergence: Option<Moment>,
}

impl Replay {
    pub fn new(epoch: Arc<Epoch>, Checkpoint { moment, threads, memory }: Checkpoint) -> Self {
        Self { epoch, moment, threads, memory: Memory::new(memory), divergence: None }
    }

    pub fn checkpoint(&mut self) -> Checkpoint {
        Checkpoint { moment: self.moment, threads: self.threads.clone(), memory: self.memory.contents().clone() }
    }

    pub fn restore(&mut self, Checkpoint { moment, threads, memory }: Checkpoint) {
        self.moment = moment;
        self.threads = threads;
        self.memory.restore(memory);
    }

    /// Runs the instructions before `target`.
    pub fn run_to(&mut self, sources: Sources<'_>, workspace: &mut Workspace, target: Moment) {
        for turn in sources.timeline.turns(self.moment..target) {
            self.with_thread(sources, turn.thread, |runner| runner.run_turn(workspace, &turn));
        }
        self.moment = target;
        self.memory.keep_within_limit(target);
    }

    /// Applies what the kernel did just before the next instruction.
    pub fn arrive(&mut self, sources: Sources<'_>, workspace: &mut Workspace) {
        let Some(turn) = sources.timeline.turns(self.moment..Moment(self.moment.0 + 1)).next() else { return };
        self.with_thread(sources, turn.thread, |runner| {
            let position = turn.positions.start;
            let path = runner.history.and_then(|history| workspace.paths.path_from(history, position));
            if let Some(path) = path {
                runner.arrive(
                    &mut workspace.stacks,
                    position,
                    path.runs[path.steps[0].run()].start + 4 * u64::from(path.skip),
                );
            }
        });
    }

    /// Applies what the kernel did after each thread's last instruction of the epoch, and before the snapshot.
    pub fn settle(&mut self, sources: Sources<'_>) {
        let epoch = self.epoch.clone();
        let Some(log) = epoch.last_log() else { return };
        for id in self.threads.named.keys().copied().collect::<Vec<_>>() {
            let is_alive = epoch.arrival.as_ref().is_some_and(|arrival| arrival.threads.contains_key(&id));
            if !is_alive || log.calls_in_progress.contains_key(&id) {
                continue;
            }
            let count = log.counts.get(&id).copied().unwrap_or(0);
            self.with_thread(sources, id, |runner| {
                runner.kernel.leave_call();
                let missing = count.saturating_sub(runner.kernel.thread.count);
                let delivered = runner.kernel.deliver(missing as usize);
                runner.check(if runner.kernel.thread.count == count { delivered } else { Err(Diverged) });
            });
        }
    }

    fn with_thread(&mut self, sources: Sources<'_>, id: ThreadId, work: impl FnOnce(&mut Runner<'_>)) {
        let mut thread = self.threads.named.remove(&id).unwrap_or_else(|| {
            let loss = Loss { moment: self.moment, cause: Cause::NotInSnapshot };
            let mut new = self
                .threads
                .unnamed
                .take()
                .map_or_else(|| Thread::new(id, RegisterSet::lost(loss), None), Arc::unwrap_or_clone);
            new.id = id;
            new.set_count(0, &sources.evidence.syscalls);
            Arc::new(new)
        });
        let kernel = Kernel {
            evidence: sources.evidence,
            epoch: &self.epoch,
            memory: &mut self.memory,
            thread: Arc::make_mut(&mut thread),
            others: &mut self.threads,
            moment: self.moment,
        };
        let mut runner = Runner { kernel, history: sources.histories.get(id), divergence: &mut self.divergence };
        work(&mut runner);
        self.moment = runner.kernel.moment;
        self.threads.named.insert(id, thread);
    }
}

/// Runs one thread. The kernel's moment is that of its next instruction.
struct Runner<'a> {
    kernel: Kernel<'a>,
    history: Option<&'a History>,
    divergence: &'a mut Option<Moment>,
}

impl Runner<'_> {
    fn check(&mut self, result: Result<(), Diverged>) {
        if result.is_err() {
            self.divergence.get_or_insert(self.kernel.moment);
        }
    }

    fn run_turn(&mut self, Workspace { blocks, native, paths, stacks }: &mut Workspace, turn: &Turn) {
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
                self.kernel.moment = turn.moment_at(position);
                self.arrive(stacks, position, pc);
            }
            let (block, thread) = (blocks.get(space, pc), &mut *self.kernel.thread);
            let is_ready = u64::from(block.count) <= end - position && thread.registers.knows(&block.inputs);
            let mut done = if is_ready { block.run(&mut thread.registers, self.kernel.memory) } else { 0 };
            if done == block.count && done > 0 {
                thread.next = Some(block.ending.next(&thread.registers.slots));
            } else {
                self.kernel.moment = turn.moment_at(position + u64::from(done));
                self.run_partly_known(space, (run, step.is_taken()), pc + 4 * u64::from(done));
                done += 1;
            }
            pc = pc + 4 * u64::from(done);
            position = position + u64::from(done);
        }
    }

    /// Runs the instruction at `pc` on the partial machine. `step` is its run, and whether that branched.
    #[inline(never)]
    fn run_partly_known(&mut self, space: &AddressSpace, step: (&Run, bool), pc: Address) {
        let Kernel { thread, memory, epoch, moment, .. } = &mut self.kernel;
        let opcode = space.word(pc);
        let mut machine = PartialMachine {
            registers: &mut thread.registers,
            memory,
            processor: &epoch.processor,
            moment: *moment,
            exclusive_status: opcode.and_then(|opcode| exclusive_status(space, step, pc, opcode)),
        };
        let Some(opcode) = opcode else {
            a64::clobber_everything(&mut machine);
            thread.next = None;
            return;
        };
        thread.next = match a64::execute(&mut machine, Opcode(opcode), pc).0 {
            Flow::Next => Some(pc + 4),
            Flow::Direct { taken, target } => taken.constant().map(|taken| if taken == 0 { pc + 4 } else { target }),
            Flow::Indirect(target) => target.bits.exact_within(UNTAGGED).map(Address),
            Flow::SystemCall => {
                if matches!(machine.get(Reg::x(8)).constant(), None | Some(number::PRCTL | number::SECCOMP)) {
                    a64::forget_speculation_control(&mut machine);
                }
                let entered = self.kernel.enter_call(pc);
                return self.check(entered);
            }
        };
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
        let result = match self.kernel.deliveries_to(pc) {
            Some(count) if is_diverted || self.enters_handler(stacks, position) => self.kernel.deliver(count),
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

    /// Whether the trace has a signal handler start at a position.
    fn enters_handler(&self, stacks: &mut Cursor, position: Position) -> bool {
        self.history.is_some_and(|history| {
            matches!(stacks.innermost(history, position), Some(FrameKind::Handler(_)))
                && (position == history.first()
                    || stacks.depth(history, position) != stacks.depth(history, position - 1))
        })
    }
}

/// Returns the status of a store-exclusive at `pc`, if the next instruction is a branch on that and has run.
fn exclusive_status(space: &AddressSpace, (run, is_taken): (&Run, bool), pc: Address, opcode: u32) -> Option<u64> {
    const CBZ: u32 = 0x3400_0000;
    if run.end != pc + 8 || run.exit == Exit::Fall {
        return None;
    }
    let (branch, status) = (space.word(pc + 4)?, opcode >> 16 & 31);
    let is_cbnz = branch >> 24 & 1 == 1;
    (branch & 0x7e00_001f == CBZ | status && status != 31).then_some((is_taken == is_cbnz).into())
}

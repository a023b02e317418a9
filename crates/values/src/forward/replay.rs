//! Runs a process along its trace.

use std::sync::Arc;

use etmdb_capture::system_calls::number;
use etmdb_core::{Address, ThreadId};
use etmdb_decode::Exit;
use etmdb_history::{Cursor, FrameKind, History, Position, WindowRun};
use etmdb_image::AddressSpace;

use super::blocks::BlockCache;
use super::epoch::{Epoch, Sources};
use super::kernel::{Diverged, Kernel};
use super::loss::{Cause, Loss};
use super::memory::{Memory, UNTAGGED};
use super::partial::PartialMachine;
use super::process::{Checkpoint, Thread, Threads};
use super::registers::RegisterSet;
use crate::algebra::Word;
use crate::path::{Moment, Turn};
use crate::semantics::a64::{self, Flow, Opcode};
use crate::semantics::{Machine, Reg};

/// The caches that one core's replays share, whatever their epoch.
pub struct Workspace {
    blocks: BlockCache,
    path: Cursor,
    /// A cursor for the few questions about call stacks, while the other is in use.
    stacks: Cursor,
}

impl Workspace {
    pub fn new(signature_bits: u64) -> Self {
        Self { blocks: BlockCache::new(signature_bits), path: Cursor::sequential(), stacks: Cursor::sequential() }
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
            let path = runner.history.and_then(|history| workspace.path.path_from(history, position));
            if let Some(path) = path {
                runner.arrive(&mut workspace.stacks, position, path.runs[0].run.start + 4 * u64::from(path.skip));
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

    fn run_turn(&mut self, Workspace { blocks, path, stacks }: &mut Workspace, turn: &Turn) {
        let mut position = turn.positions.start;
        let moment_at = |position: Position| Moment(turn.start.0 + (position - turn.positions.start));
        while position < turn.positions.end {
            let Some(path) = self.history.and_then(|history| path.path_from(history, position)) else {
                return self.check(Err(Diverged));
            };
            let (space, end, mut skip) = (&**path.space, path.end.min(turn.positions.end), path.skip);
            blocks.use_code(space);
            for entry in path.runs {
                let mut pc = entry.run.start + 4 * u64::from(skip);
                let mut left = u64::from(entry.run.count - skip).min(end - position);
                skip = 0;
                while left > 0 {
                    let thread = &*self.kernel.thread;
                    if thread.next != Some(pc) || thread.handler == Some(pc) {
                        self.kernel.moment = moment_at(position);
                        self.arrive(stacks, position, pc);
                    }
                    let (block, thread) = (blocks.get(space, pc), &mut *self.kernel.thread);
                    let is_ready = u64::from(block.count) <= left && thread.registers.knows(&block.inputs);
                    let mut done = if is_ready { block.run(&mut thread.registers, self.kernel.memory) } else { 0 };
                    if done == block.count && done > 0 {
                        thread.next = Some(block.ending.next(&thread.registers.slots));
                    } else {
                        self.kernel.moment = moment_at(position + u64::from(done));
                        self.run_partly_known(space, entry, pc + 4 * u64::from(done));
                        done += 1;
                    }
                    pc = pc + 4 * u64::from(done);
                    position = position + u64::from(done);
                    left -= u64::from(done);
                }
                if position == end {
                    break;
                }
            }
        }
        self.kernel.moment = moment_at(position);
    }

    /// Runs the instruction at `pc`, which is in the run of `entry`, on the partial machine.
    #[inline(never)]
    fn run_partly_known(&mut self, space: &AddressSpace, entry: &WindowRun, pc: Address) {
        let Kernel { thread, memory, epoch, moment, .. } = &mut self.kernel;
        let opcode = space.word(pc);
        let mut machine = PartialMachine {
            registers: &mut thread.registers,
            memory,
            processor: &epoch.processor,
            moment: *moment,
            exclusive_status: opcode.and_then(|opcode| exclusive_status(space, entry, pc, opcode)),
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
fn exclusive_status(space: &AddressSpace, entry: &WindowRun, pc: Address, opcode: u32) -> Option<u64> {
    const CBZ: u32 = 0x3400_0000;
    if entry.run.end != pc + 8 || entry.run.exit == Exit::Fall {
        return None;
    }
    let (branch, status) = (space.word(pc + 4)?, opcode >> 16 & 31);
    let is_cbnz = branch >> 24 & 1 == 1;
    (branch & 0x7e00_001f == CBZ | status && status != 31).then_some((entry.taken == is_cbnz).into())
}

//! The first pass over a window: runs its instructions forward on what is known, and records all that is not.

use etmdb_capture::VDSO;
use etmdb_decode::isa::Isa;

use super::effect::EffectKind;
use super::environment::Environment;
use super::kernel::{KernelFacts, SystemCall};
use super::memory_view::MemoryView;
use super::symbolic::SymbolicMachine;
use super::time::Time;
use super::transcript::Transcript;
use crate::algebra::{KnownBits, Value, Word, ones};
use crate::path::{Entered, ExecutedRange, Successor};
use crate::semantics::a64::{Flow, Opcode};
use crate::semantics::{Machine, a64};
use crate::state::State;

/// Runs executed ranges on a [`SymbolicMachine`], with the kernel's effects between them.
pub struct Interpreter<'a> {
    machine: SymbolicMachine<'a>,
    kernel: KernelFacts<'a>,
}

impl<'a> Interpreter<'a> {
    /// Returns an interpreter that starts from the state `entry`.
    pub fn new(entry: &'a State, environment: Environment, kernel: KernelFacts<'a>) -> Self {
        Self { machine: SymbolicMachine::new(entry, environment, kernel.platform.signature_bits), kernel }
    }

    /// Runs a window's instructions. Returns what they did, and memory as it is at the end.
    pub fn run(mut self, ranges: &[ExecutedRange]) -> (Transcript, MemoryView) {
        let mut count = 0;
        for range in ranges {
            let ExecutedRange { run, space, .. } = range;
            self.enter_range(range, Time::ready(count));
            let opcodes = space.bytes_at(run.start).as_chunks().0.get(..run.count as usize);
            let mut flow = Flow::Next;
            for index in 0..run.count as usize {
                count += 1;
                self.machine.time = Time::after(count);
                let pc = run.start + 4 * index as u64;
                let opcode = opcodes.map(|all| u32::from_le_bytes(all[index])).or_else(|| space.word(pc));
                flow = match opcode {
                    Some(opcode) if run.isa == Isa::A64 => a64::execute(&mut self.machine, Opcode(opcode), pc).0,
                    _ => {
                        a64::clobber_everything(&mut self.machine);
                        Flow::Next
                    }
                };
                if let Flow::SystemCall = flow {
                    self.system_call().enter();
                }
            }
            self.learn_from_branch(range, flow);
        }
        self.machine.finish()
    }

    fn system_call(&mut self) -> SystemCall<'_, 'a> {
        SystemCall::new(&mut self.machine, self.kernel)
    }

    /// Applies whatever happened to a thread just before a range.
    fn enter_range(&mut self, range: &ExecutedRange, time: Time) {
        let (machine, start) = (&mut self.machine, range.run.start);
        machine.time = time;
        if range.starts_turn {
            machine.switch_to(range.thread);
        }
        machine.use_code(&range.space);
        machine.is_privileged =
            start.0 >> 55 != 0 || range.space.module(start).is_none_or(|module| module.image.path.as_os_str() == VDSO);
        match range.entered {
            Entered::Normally | Entered::ByUnwinding | Entered::ByDebugger => {}
            Entered::HistoryStart => self.system_call().finish_unrecorded(),
            Entered::FromSystemCall(svc) => self.system_call().leave(start == svc, range.starts_turn),
            Entered::BySignal | Entered::AfterGap => {
                machine.forget_thread();
                machine.clobber_memory();
                if range.entered == Entered::AfterGap {
                    machine.add(EffectKind::Gap);
                }
            }
        }
    }

    /// Learns the operands of a range's last instruction from where the trace says that it went.
    fn learn_from_branch(&mut self, range: &ExecutedRange, flow: Flow<Value>) {
        let Some(Successor { to, was_fetched }) = range.successor else { return };
        let graph = self.machine.graph();
        match flow {
            Flow::Direct { taken, target } if target != range.run.end => {
                graph.equate(taken, Value::of((to == target).into()))
            }
            // The core ignores the top byte of a target.
            Flow::Indirect(target) => {
                graph.learn(target, KnownBits::new(to.0, if was_fetched { ones(56) } else { ones(56) & !3 }))
            }
            _ => {}
        }
        // The comparison is usually just before the branch, and what it gives away is often needed just after.
        if graph.take_progress() {
            let end = graph.operation_count();
            graph.propagate((end.saturating_sub(8)..end).rev());
        }
    }
}

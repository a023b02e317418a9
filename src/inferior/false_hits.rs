//! Takes a live process past the hits of breakpoints whose conditions are false, with no stop for the client.

use etmdb_core::{
    Action, Address, Architecture, Breakpoint, Register, Signal, Stop, StopReason, ThreadId, ThreadState,
};
use etmdb_decode::isa::Isa;
use etmdb_live::{Process, Result};
use etmdb_replay::Breakpoints;

use super::last_stop::is_breakpoint;
use super::planted::Planted;

/// A resume in which no thread steps, and which can therefore be made again after a false hit.
pub(super) struct Continue {
    /// The threads that the client named. Their signals have been sent by the first resume.
    actions: Vec<(ThreadId, Action)>,
    others_continue: bool,
    /// The breakpoints that are out while a thread steps over them, with the others held.
    lifted: Option<Vec<Breakpoint>>,
    is_interrupted: bool,
}

impl Continue {
    /// Returns `None` for a resume that has a step. Only the client knows where that is to end.
    pub fn new(actions: &[(ThreadId, Action)], others_continue: bool) -> Option<Self> {
        let again = |(thread, action): &(ThreadId, Action)| {
            matches!(action, Action::Continue(_)).then_some((*thread, Action::Continue(None)))
        };
        let actions = actions.iter().map(again).collect::<Option<_>>()?;
        Some(Self { actions, others_continue, lifted: None, is_interrupted: false })
    }

    /// Notes that the client wants a stop. The process forgets that at its next one, whatever the cause.
    pub fn note_interrupt(&mut self) {
        self.is_interrupted = true;
    }

    /// Looks at a stop, and returns what is to follow. Breakpoints that were out for a step are put back.
    pub fn judge(
        &mut self,
        process: &mut dyn Process,
        planted: &mut Planted,
        breakpoints: &Breakpoints,
        stop: Stop,
    ) -> Result<Verdict> {
        let has_left_program =
            matches!(stop.reason, StopReason::Exited(_) | StopReason::Killed(_) | StopReason::Executed);
        if let Some(lifted) = self.lifted.take()
            && !has_left_program
        {
            for breakpoint in lifted {
                planted.insert(process, breakpoint)?;
            }
            // The instruction may have ended the thread.
            if stop.reason == StopReason::Stepped || stop.reason == StopReason::NoneResumed && self.others_continue {
                let interrupted = Stop { reason: StopReason::Signal(Signal::INT), ..stop };
                return Ok(if self.is_interrupted { Verdict::Report(interrupted) } else { Verdict::Resume });
            }
        }
        if is_breakpoint(stop.reason) && !self.is_interrupted && breakpoints.has_conditions() {
            let pc_register = process.architecture().pc();
            let mut state = LiveState { process, thread: stop.thread };
            if let Some(pc) = state.register(pc_register).map(Address)
                && breakpoints.hit_at(pc).is_some()
                && !breakpoints.may_stop(pc, &mut state)
                && !may_be_load_exclusive(process, pc)
            {
                return Ok(Verdict::StepOver(stop.thread, pc));
            }
        }
        Ok(Verdict::Report(stop))
    }

    /// Starts to step a thread over the breakpoints at `pc`.
    pub fn step_over(
        &mut self,
        process: &mut dyn Process,
        planted: &mut Planted,
        thread: ThreadId,
        pc: Address,
    ) -> Result<()> {
        self.lifted = Some(planted.lift(process, pc)?);
        process.resume(&[(thread, Action::Step(None))], false)
    }

    /// Sets the threads going again after that step.
    pub fn resume(&self, process: &mut dyn Process) -> Result<()> {
        process.resume(&self.actions, self.others_continue)
    }
}

/// Whether the instruction at `pc` may start an exclusive sequence, which would never get through if it were stepped.
/// The client runs on to the end of one instead.
fn may_be_load_exclusive(process: &mut dyn Process, pc: Address) -> bool {
    let mut bytes = [0; 4];
    process.read_memory(pc, &mut bytes);
    let word = u32::from_le_bytes(bytes);
    match process.architecture() {
        Architecture::AArch64 { .. } => Isa::A64.is_load_exclusive(word),
        Architecture::Arm => Isa::A32.is_load_exclusive(word) || Isa::T32.is_load_exclusive(word.rotate_left(16)),
    }
}

/// What is to follow a stop during a [`Continue`].
pub(super) enum Verdict {
    /// The client is told of this stop.
    Report(Stop),
    /// This thread steps over a false hit at this address.
    StepOver(ThreadId, Address),
    /// The step over a false hit has ended, and the threads go on.
    Resume,
}

/// What a condition may read at a hit in the live process.
struct LiveState<'a> {
    process: &'a mut dyn Process,
    thread: ThreadId,
}

impl ThreadState for LiveState<'_> {
    fn register(&mut self, register: Register) -> Option<u64> {
        self.process.register(self.thread, register)
    }

    fn read(&mut self, address: Address, buffer: &mut [u8]) -> bool {
        self.process.read_memory(address, buffer) == buffer.len()
    }

    fn is_unmapped(&mut self, address: Address) -> bool {
        !self.read(address, &mut [0])
    }
}

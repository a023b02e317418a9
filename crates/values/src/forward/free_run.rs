//! Runs a thread with no trace to follow. The values decide its branches, and the log its calls and signals.

use std::ops::ControlFlow;
use std::sync::Arc;

use etmdb_capture::system_calls::{Call, is_svc};
use etmdb_capture::{Delivery, VDSO};
use etmdb_core::aarch64::PC;
use etmdb_core::{Address, Registers};
use etmdb_history::Position;
use etmdb_image::AddressSpace;
use rustc_hash::FxHashMap;

use super::blocks::{Block, LoweredCode};
use super::loss::{Cause, Loss};
use super::memory::{GapFinding, UNTAGGED};
use super::plan::Guide;
use super::runner::Runner;
use super::signal_frame::{interrupted_pc, may_interrupt};
use crate::semantics::Reg;
use crate::semantics::a64::Flow;

/// Why a free run has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// Its lookout has seen enough.
    Seen,
    /// The thread is as the next snapshot has it.
    AtSnapshot,
    /// It has run a branch whose condition is not known, and the guide has no more choices.
    Fork,
    /// The thread cannot have come this way, since the log has something else.
    Refuted,
    /// Nothing says where the thread goes next.
    Lost,
}

/// Watches the path of a free run. Each method may end it.
pub trait Lookout {
    /// Notes that so many instructions have run from an address on.
    fn ran(&mut self, start: Address, count: u64) -> ControlFlow<()>;

    /// Notes that the run is about to make a choice that the thread may not have made.
    fn before_guess(&mut self) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    /// Notes that the thread is as the next snapshot has it.
    fn at_snapshot(&mut self) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

/// The lookout that never ends a run.
pub struct Blind;

impl Lookout for Blind {
    fn ran(&mut self, _: Address, _: u64) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

/// Returns the registers that a function may leave with any value.
pub fn scratch_registers() -> impl Iterator<Item = Reg> {
    (1..=18).map(Reg::x).chain([Reg::NZCV])
}

/// Whether an address is in the vDSO.
pub fn is_in_vdso(space: &AddressSpace, address: Address) -> bool {
    space.module(address).is_some_and(|module| module.image.path.as_os_str() == VDSO)
}

/// One thread on its way through a gap.
pub struct FreeRun<'a, 'r> {
    runner: &'a mut Runner<'r>,
    blocks: &'a mut LoweredCode,
    /// The blocks that end early, where a signal or the snapshot may find the thread, by their starts and lengths.
    short_blocks: FxHashMap<(Address, u64), Block>,
    space: &'r Arc<AddressSpace>,
    position: Position,
    guide: &'a Guide,
    choices_made: usize,
    /// The thread at the next snapshot: its registers unless it has exited, and its count of calls and signals.
    last_registers: Option<&'r Registers>,
    last_count: u64,
    /// How many instructions it has run.
    pub count: u64,
    /// Whether it is in a call of the vDSO in which it has guessed at a branch.
    pub is_guessing: bool,
    pub finding: Option<GapFinding>,
}

impl<'a, 'r> FreeRun<'a, 'r> {
    /// Makes ready to cross the gap before a position. Returns `None` unless a snapshot with a log ends the epoch.
    pub fn new(
        runner: &'a mut Runner<'r>,
        blocks: &'a mut LoweredCode,
        position: Position,
        guide: &'a Guide,
    ) -> Option<Self> {
        let (epoch, id) = (runner.kernel.epoch, runner.kernel.thread.id);
        let space = runner.history?.space_at(position)?;
        blocks.use_code(space);
        Some(Self {
            last_registers: epoch.arrival.as_ref()?.threads.get(&id),
            last_count: epoch.last_log()?.counts.get(&id).copied().unwrap_or(0),
            runner,
            blocks,
            short_blocks: FxHashMap::default(),
            space,
            position,
            guide,
            choices_made: 0,
            count: 0,
            is_guessing: false,
            finding: None,
        })
    }

    /// Runs so many instructions, unless the lookout ends it first. The kernel's work before the next is left undone.
    pub fn run(&mut self, instructions: u64, lookout: &mut impl Lookout) -> Result<(), Halt> {
        while self.count < instructions {
            let pc = self.resume(lookout)?;
            // Until the thread has been in the kernel, only these places need a look.
            let count = self.runner.kernel.thread.count;
            let last_pc = self.last_registers.filter(|_| count == self.last_count).and_then(|last| last.get_u64(PC));
            let stops = [self.next_delivery().and_then(interrupted_pc), last_pc.map(Address)];
            let mut next = Some(pc);
            while let Some(pc) = next {
                let ahead = stops.iter().flatten().map(|&stop| (stop - pc) / 4).filter(|&distance| distance > 0);
                self.run_block(pc, ahead.fold(instructions - self.count, u64::min), lookout)?;
                let thread = &self.runner.kernel.thread;
                let goes_on = self.count < instructions && thread.count == count && !stops.contains(&thread.next);
                next = thread.next.filter(|_| goes_on);
            }
        }
        Ok(())
    }

    /// Applies the kernel's work before the next instruction, and returns the address of that.
    fn resume(&mut self, lookout: &mut impl Lookout) -> Result<Address, Halt> {
        self.look_for_snapshot(lookout)?;
        if let Some(svc) = self.runner.kernel.thread.call {
            let is_last = self.runner.kernel.thread.count == self.last_count;
            if self.runner.kernel.thread.count > self.last_count || is_last && self.ends_in_call() {
                return Err(Halt::Refuted);
            }
            let is_restarted = self.runner.kernel.logged_call().ok_or(Halt::Lost)?.result == Call::RESTARTED;
            self.runner.kernel.leave_call();
            if is_restarted && self.next_delivery().is_some() {
                self.deliver()?;
            } else if is_restarted {
                self.runner.kernel.restart_call(svc);
            }
            self.note_findings(svc);
            self.look_for_snapshot(lookout)?;
        }
        while self.next_delivery().is_some_and(|delivery| {
            let thread = &self.runner.kernel.thread;
            interrupted_pc(delivery) == thread.next && may_interrupt(delivery, &thread.registers)
        }) {
            // A loop may come by with the same registers again.
            seen(lookout.before_guess())?;
            self.deliver()?;
            self.look_for_snapshot(lookout)?;
        }
        self.runner.kernel.thread.next.ok_or(Halt::Lost)
    }

    /// Whether the thread is in a call at the next snapshot, or has exited by one.
    fn ends_in_call(&self) -> bool {
        let (log, id) = (self.runner.kernel.epoch.last_log(), self.runner.kernel.thread.id);
        self.last_registers.is_none() || log.is_some_and(|log| log.calls_in_progress.contains_key(&id))
    }

    fn look_for_snapshot(&mut self, lookout: &mut impl Lookout) -> Result<(), Halt> {
        let thread = &*self.runner.kernel.thread;
        let is_there = match self.last_registers {
            _ if thread.count != self.last_count => false,
            Some(last) if !self.ends_in_call() => thread.next.is_some_and(|pc| {
                let is_at_call = || is_svc(self.space, pc) || is_svc(self.space, pc - 4);
                last.get_u64(PC) == Some(pc.0)
                    && self.has_general_registers(last, is_at_call())
                    && thread.agrees_with(last, is_at_call())
            }),
            _ => thread.call.is_some(),
        };
        if is_there && lookout.at_snapshot().is_break() { Err(Halt::AtSnapshot) } else { Ok(()) }
    }

    /// Whether no general register tells the thread from `last`. This spares a hot loop the comparison of them all.
    fn has_general_registers(&self, last: &Registers, is_at_call: bool) -> bool {
        let own = &self.runner.kernel.thread.registers;
        is_at_call
            || (0..31).all(|n| {
                let theirs = last.get_u64(etmdb_core::aarch64::x(n));
                own.get(Reg::x(n.into())).bits.exact().zip(theirs).is_none_or(|(own, theirs)| own == theirs)
            })
    }

    /// Returns the signal that the log has next for the thread in this epoch, unless a call comes first.
    fn next_delivery(&self) -> Option<&'r Delivery> {
        self.runner.kernel.next_deliveries().next().filter(|delivery| delivery.ordinal <= self.last_count)
    }

    fn deliver(&mut self) -> Result<(), Halt> {
        let pc = self.runner.kernel.thread.next.unwrap_or_default();
        let delivered = self.runner.kernel.deliver(1).map_err(|_| Halt::Refuted);
        self.note_findings(pc);
        delivered
    }

    /// Runs at least one instruction from `start` on, and at most `most`.
    fn run_block(&mut self, start: Address, most: u64, lookout: &mut impl Lookout) -> Result<(), Halt> {
        let kernel = &mut self.runner.kernel;
        let mut block = self.blocks.get(self.space, start);
        if u64::from(block.count) > most {
            let short = || Block::new(self.space, start, most as usize, kernel.epoch.processor.signature_bits);
            block = self.short_blocks.entry((start, most)).or_insert_with(short);
        }
        let registers = &mut kernel.thread.registers;
        let done = if registers.knows(&block.inputs) { block.run(registers, kernel.memory) } else { 0 };
        let is_whole = done == block.count && done > 0;
        if is_whole {
            kernel.thread.next = Some(block.ending.next(&kernel.thread.registers.slots));
        }
        let count = u64::from(done) + u64::from(!is_whole);
        self.count += count;
        seen(lookout.ran(start, count))?;
        if !is_whole {
            self.run_partly_known(start + 4 * u64::from(done), lookout)?;
        }
        let thread = &mut *self.runner.kernel.thread;
        if self.is_guessing && thread.next.is_some_and(|next| !is_in_vdso(self.space, next)) {
            self.is_guessing = false;
            let loss = Loss { moment: self.runner.kernel.moment, cause: Cause::UntracedBranch };
            for register in scratch_registers() {
                thread.registers.forget(register, u64::MAX, loss);
            }
        }
        Ok(())
    }

    fn run_partly_known(&mut self, pc: Address, lookout: &mut impl Lookout) -> Result<(), Halt> {
        // A store-exclusive that failed was tried again, which leaves no sign.
        let flow = self.runner.run_partly_known(self.space, pc, |_| Some(0)).ok_or(Halt::Lost)?;
        self.note_findings(pc);
        let kernel = &mut self.runner.kernel;
        if matches!(flow, Flow::SystemCall) {
            let (id, count) = (kernel.thread.id, kernel.thread.count);
            let is_signal = kernel.evidence.syscalls.delivery(id, count).is_some();
            let is_refuted = self.runner.divergence.is_some() || is_signal || count > self.last_count;
            return if is_refuted { Err(Halt::Refuted) } else { Ok(()) };
        }
        kernel.thread.next = match flow {
            _ if kernel.thread.next.is_some() => return Ok(()),
            // An address that had failed its authentication would have brought a signal.
            Flow::Indirect(target) => {
                let address = target.bits.exact_within(UNTAGGED & !kernel.epoch.processor.signature_bits);
                if address.is_none() {
                    seen(lookout.before_guess())?;
                }
                Some(Address(address.ok_or(Halt::Lost)?))
            }
            Flow::Direct { target, .. } => {
                seen(lookout.before_guess())?;
                let usual = self.guide.vdso.get(&pc);
                let is_taken = *usual.or(self.guide.choices.get(self.choices_made)).ok_or(Halt::Fork)?;
                self.is_guessing |= usual.is_some();
                self.choices_made += usize::from(usual.is_none());
                Some(if is_taken { target } else { pc + 4 })
            }
            Flow::Next | Flow::SystemCall => None,
        };
        Ok(())
    }

    /// Takes the accesses to watched memory that the instruction at `pc` has made.
    fn note_findings(&mut self, pc: Address) {
        let (thread, position) = (self.runner.kernel.thread.id, self.position);
        for found in self.runner.kernel.memory.take_findings() {
            match &mut self.finding {
                Some(earlier) if earlier.hit.is_some() == found.hit.is_some() => earlier.pcs[1] = pc,
                Some(GapFinding { hit: Some(_), .. }) => {}
                _ => self.finding = Some(GapFinding { thread, position, pcs: [pc; 2], hit: found.hit }),
            }
        }
    }
}

fn seen(answer: ControlFlow<()>) -> Result<(), Halt> {
    if answer.is_break() { Err(Halt::Seen) } else { Ok(()) }
}

//! A replayed process at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use etmdb_capture::system_calls::Change;
use etmdb_core::aarch64::{CPSR, PC};
use etmdb_core::{Address, Registers, ThreadId};
use etmdb_history::Position;
use rangemap::{RangeMap, RangeSet};

use super::epoch::Epoch;
use super::loss::{Cause, Loss, Partial};
use super::memory::{Contents, PendingOutputs, Source};
use super::partial::Processor;
use super::registers::RegisterSet;
use crate::algebra::Word;
use crate::evidence::{Evidence, SSBS, Syscalls};
use crate::path::Moment;
use crate::semantics::Reg;
use crate::state::{PageCounter, to_register_file};

/// The name of DCZID_EL0 in MRS.
const DCZID: u32 = 0x5807;

#[derive(Clone)]
pub struct Thread {
    pub id: ThreadId,
    pub registers: RegisterSet,
    /// Where its own instructions send it next, if that is known. In a system call it is not.
    pub next: Option<Address>,
    /// How many system calls and signal handlers it has entered.
    pub count: u64,
    /// The address of the SVC of the call that it is in.
    pub call: Option<Address>,
    /// The handler of the signal that the log has next for it, unless a call comes first.
    pub handler: Option<Address>,
    /// The last position before which the kernel's work has been applied.
    pub arrived: Option<Position>,
}

impl Thread {
    pub fn new(id: ThreadId, registers: RegisterSet, next: Option<Address>) -> Self {
        Self { id, registers, next, count: 0, call: None, handler: None, arrived: None }
    }

    /// Takes all its registers from the recorder.
    pub fn set_registers(&mut self, registers: &Registers, processor: &Processor, moment: Moment) {
        self.registers = RegisterSet::new(&to_register_file(registers), Loss { moment, cause: Cause::NotInSnapshot });
        if let Some(&value) = processor.system_registers.get(&DCZID) {
            self.registers.set(Reg::DCZID, Partial::of(value));
        }
        self.next = registers.get_u64(PC).map(Address);
    }

    /// Takes the registers with which a signal handler starts.
    pub fn enter_handler(&mut self, registers: &Registers, (evidence, epoch): (&Evidence, &Epoch), moment: Moment) {
        self.keeping_ssbs(evidence, moment, |thread| thread.set_registers(registers, &epoch.processor, moment));
    }

    /// Lets `change` give it registers from the kernel, but no PSTATE.SSBS that it did not have.
    pub fn keeping_ssbs(&mut self, evidence: &Evidence, moment: Moment, change: impl FnOnce(&mut Self)) {
        let is_set = |thread: &Self| thread.registers.get(Reg::PSTATE).bits.value & SSBS != 0;
        let was_set = is_set(self);
        change(self);
        if is_set(self) && !was_set {
            self.drop_ssbs(evidence, moment);
        }
    }

    /// Deals with a PSTATE.SSBS that the thread does not otherwise have. Linux sets that bit for a new program, for a
    /// handler and at a context switch even if the core lacks it, and then it is gone as soon as the thread runs.
    fn drop_ssbs(&mut self, evidence: &Evidence, moment: Moment) {
        match self.registers.get(Reg::PSTATE).constant() {
            Some(state) if !evidence.may_control_speculation() => {
                self.registers.set(Reg::PSTATE, Partial::of(state & !SSBS))
            }
            _ => self.registers.forget(Reg::PSTATE, SSBS, Loss { moment, cause: Cause::NotInSnapshot }),
        }
    }

    /// Whether a snapshot may be of its registers. In or at a call, x0 and x8 may be set for a restart.
    pub fn agrees_with(&self, registers: &Registers, is_at_call: bool) -> bool {
        let mut theirs = to_register_file(registers);
        theirs[Reg::PSTATE.index()] = theirs[Reg::PSTATE.index()].within(!SSBS);
        let mut compared = Reg::all().filter(|&register| !is_at_call || register != Reg::x(0) && register != Reg::x(8));
        compared.all(|register| !self.registers.get(register).bits.differs_from(theirs[register.index()]))
    }

    pub fn set_count(&mut self, count: u64, log: &Syscalls) {
        self.count = count;
        self.handler = log.delivery(self.id, count + 1).and_then(|next| next.registers.get_u64(PC)).map(Address);
    }
}

/// The threads of a process. A copy shares them with the original.
#[derive(Clone, Default)]
pub struct Threads {
    pub named: BTreeMap<ThreadId, Arc<Thread>>,
    /// A thread that has been started by a call which the log lacks, so that its ID is not known until it runs.
    pub unnamed: Option<Arc<Thread>>,
}

/// All that a replay needs to go on from a moment.
#[derive(Clone)]
pub struct Checkpoint {
    pub moment: Moment,
    pub threads: Threads,
    pub memory: Contents,
    /// Whether the plan's interventions at that moment have been made.
    pub has_intervened: bool,
}

impl Checkpoint {
    /// Returns the start of an epoch, in which the `withheld` memory is never known.
    pub fn first(epoch: &Epoch, evidence: &Evidence, withheld: RangeMap<u64, Cause>, pages: &PageCounter) -> Self {
        let (moment, log) = (epoch.span.start, &evidence.syscalls);
        let mut memory = Contents::new(Source::Snapshot { state: epoch.departure.clone(), moment, base: 0 }, pages);
        memory.guards.withheld = withheld;
        memory.guards.volatile =
            epoch.log.volatile.iter().map(|(range, &doubt)| (range.clone(), Cause::Memory(doubt))).collect();

        let mut threads = Threads::default();
        for (&id, registers) in &epoch.departure.threads {
            let mut thread = Thread::new(id, RegisterSet::lost(Loss::NONE), None);
            thread.set_registers(registers, &epoch.processor, moment);
            if has_ssbs(registers) && !evidence.always_has_ssbs() {
                thread.drop_ssbs(evidence, moment);
            }
            thread.set_count(epoch.log.counts.get(&id).copied().unwrap_or(0), log);
            if let Some(outputs) = epoch.log.calls_in_progress.get(&id) {
                thread.call = thread.next.take().map(|after| after - 4);
                thread.registers.set(Reg::x(0), Partial::lost(Loss { moment, cause: Cause::CallInProgress }));
                // The snapshot has the changes of a call that was not overlapped already.
                let call = log.get(id, thread.count);
                if call.is_none_or(|call| call.is_overlapped) {
                    let ranges = call.map_or_else(|| outputs.clone(), |call| written_by(&call.changes));
                    memory.guards.pending.insert(id, PendingOutputs { ranges, contested: RangeSet::new() });
                }
            }
            threads.named.insert(id, Arc::new(thread));
        }
        Self { moment, threads, memory, has_intervened: false }
    }
}

fn has_ssbs(registers: &Registers) -> bool {
    registers.get_u64(CPSR).is_some_and(|cpsr| cpsr & SSBS != 0)
}

/// Returns the memory that some changes reach.
pub fn written_by(changes: &[Change]) -> RangeSet<u64> {
    changes.iter().flat_map(Change::ranges).filter(|range| !range.is_empty()).collect()
}

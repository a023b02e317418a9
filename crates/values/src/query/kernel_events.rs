//! Puts the log's system calls and signals at their places in the history.
//!
//! The log numbers a thread's calls and signals together, and each snapshot says how many there had been. So they are
//! counted off along the trace. After a gap, the replay gives the count again.

use std::ops::{ControlFlow, Range, RangeInclusive};
use std::sync::Arc;

use etmdb_capture::Delivery;
use etmdb_capture::system_calls::{Call, is_svc, syscall_number_at};
use etmdb_core::{Address, Registers, ThreadId};
use etmdb_history::{Cursor, History, Position};

use super::origin::InstructionProbe;
use crate::evidence::Evidence;
use crate::forward::deliveries_to;
use crate::path::{enters_handler, is_system_call, may_hide_instructions, visit_runs};

/// Something that the kernel did for a thread.
#[derive(Clone, Debug)]
pub struct KernelEvent {
    /// The position of a call's SVC, or of the first instruction that ran after a signal.
    pub position: Position,
    /// What it was.
    pub kind: KernelEventKind,
}

/// A system call or a signal.
#[derive(Clone, Debug)]
pub enum KernelEventKind {
    /// A system call that the log has.
    Call(Arc<Call>),
    /// Any other system call, with its number if the code shows that.
    UnloggedCall(Option<u64>),
    /// The start of a signal handler.
    Signal(Arc<Delivery>),
}

impl KernelEvent {
    /// Returns the number of its system call, if it is one and that is known.
    pub fn call_number(&self) -> Option<u64> {
        match &self.kind {
            KernelEventKind::Call(call) => Some(call.number),
            KernelEventKind::UnloggedCall(number) => *number,
            KernelEventKind::Signal(_) => None,
        }
    }
}

/// Returns the ordinals of a thread's calls and signals in a span, if they were logged. The end may not be known.
pub fn ordinals(evidence: &Evidence, span: usize, thread: ThreadId) -> Option<RangeInclusive<u64>> {
    let first = evidence.snapshots[span.checked_sub(1)?].departure.as_ref()?.log.as_ref()?;
    let last = evidence.snapshots[span].arrival.as_ref().and_then(|state| state.log.as_ref());
    let count = |log: &etmdb_capture::LogState| log.counts.get(&thread).copied().unwrap_or(0);
    Some(count(first) + 1..=last.map_or(u64::MAX, count))
}

/// Something in the trace that bears on the count.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Gap,
    /// The kernel has sent the thread to the handler at this address.
    Handler(Address),
    /// The SVC at this address.
    Svc(Address),
}

/// Returns the marks at some positions, in order. Only the `handlers`, which are sorted, are looked for.
pub fn find_marks(
    cursor: &mut Cursor,
    history: &History,
    positions: Range<Position>,
    handlers: &[Address],
) -> Vec<(Position, Mark)> {
    let (mut marks, mut position) = (Vec::new(), positions.start);
    visit_runs(cursor, history, positions.clone(), |space, run, _| {
        if handlers.binary_search(&run.start).is_ok() {
            marks.push((position, Mark::Handler(run.start)));
        }
        position = position + u64::from(run.count);
        if is_system_call(space, &run) {
            marks.push((position - 1, Mark::Svc(run.end - 4)));
        }
        ControlFlow::Continue(())
    });
    // A process may be stopped at a handler's first instruction.
    let end_pc = history.end_pc().filter(|pc| positions.end == history.end() && handlers.contains(pc));
    marks.extend(end_pc.map(|pc| (positions.end, Mark::Handler(pc))));
    marks.retain(|&(position, mark)| match mark {
        Mark::Handler(pc) => is_diverted(cursor, history, position, pc) || enters_handler(cursor, history, position),
        _ => true,
    });
    let gaps = history.gaps_between(positions.start - 1, positions.end - 1);
    let losses = gaps.filter(|(_, causes)| causes.iter().any(may_hide_instructions));
    marks.extend(losses.map(|(after, _)| (after, Mark::Gap)));
    marks.sort_unstable();
    marks
}

/// Whether the instruction before a position cannot have led to `pc` by itself.
fn is_diverted(cursor: &mut Cursor, history: &History, position: Position, pc: Address) -> bool {
    let Some(previous) = cursor.instruction(history, position - 1) else { return false };
    let opcode = previous.space.word(previous.address).unwrap_or(0);
    is_svc(&previous.space, previous.address)
        || !InstructionProbe::new(opcode, previous.address, &Registers::default()).leads_to(previous.address, pc)
}

/// Returns the events at some marks of a thread, given their `ordinals` if they were logged.
///
/// `count_at` returns how many calls and signals the replay has had at a position.
pub fn place_events(
    evidence: &Evidence,
    (thread, history): (ThreadId, &History),
    marks: &[(Position, Mark)],
    ordinals: Option<RangeInclusive<u64>>,
    mut count_at: impl FnMut(Position) -> Option<u64>,
) -> Vec<KernelEvent> {
    let (log, mut events) = (&evidence.syscalls, Vec::new());
    let last = ordinals.as_ref().map_or(0, |ordinals| *ordinals.end());
    let mut count = ordinals.as_ref().map(|ordinals| ordinals.start() - 1);
    for &(position, mark) in marks {
        let mut add = |kind| events.push(KernelEvent { position, kind });
        match mark {
            Mark::Gap => count = None,
            Mark::Handler(pc) => {
                let before = count.or_else(|| count_at(position)?.checked_sub(1));
                let next =
                    before.into_iter().flat_map(|before| log.deliveries(thread, before + 1..=last).zip(before + 1..));
                let next =
                    Vec::from_iter(next.map_while(|(own, ordinal)| (own.ordinal == ordinal).then_some(own)).take(64));
                let taken = deliveries_to(next.iter().map(|delivery| &***delivery), pc).unwrap_or(0);
                for &delivery in &next[..taken] {
                    add(KernelEventKind::Signal(delivery.clone()));
                    count = Some(delivery.ordinal);
                }
            }
            Mark::Svc(svc) => {
                // The log is out of step with the trace if it has a signal here, or has run out.
                let fits = |&ordinal: &u64| ordinal <= last && log.delivery(thread, ordinal).is_none();
                count = count.map(|count| count + 1).filter(fits);
                if count.is_none() && ordinals.is_some() {
                    count = count_at(position).map(|count| count + 1).filter(fits);
                }
                add(match count.and_then(|ordinal| log.calls(thread, ordinal..=ordinal).next()) {
                    Some(call) => KernelEventKind::Call(call.clone()),
                    None => KernelEventKind::UnloggedCall(
                        history.space_at(position).and_then(|space| syscall_number_at(space, svc)),
                    ),
                });
            }
        }
    }
    events
}

//! Names the cause of a crash, by what kind of ending it was.

use etmdb_core::{Address, Registers, ThreadId};
use etmdb_decode::Exit;
use etmdb_history::Position;
use etmdb_replay::{HeapCall, HeapEffect, Trail, TrailEnd, allocator_call_at, probe};
use etmdb_values::Location;
use etmdb_values::origin::{Operand, Source};

use super::hang::hang;
use super::misuse;
use super::model::{Cause, CauseKind, Event, FatalSignal, Role};
use super::past::Past;
use super::pointer::{BadPointer, follow};
use super::raise::{Raise, message};
use crate::report::site::own_position;

/// A pointer below this is a null one, perhaps with the offset of a field.
const NULL_REACH: u64 = 4096;
/// How many stores are followed for each value that a failed check has tested.
const MAX_STORES: usize = 3;
/// How many computations are gone back through, from a bad pointer to the values that made it.
const MAX_COMPUTATIONS: usize = 2;
/// How many of its own instructions a function may run between a failed check and raising the failure.
const CHECK_REACH: usize = 256;

/// Returns the cause of the way in which a thread's history ends, if anything shows one.
pub fn find_cause(
    past: &mut Past<'_>,
    thread: ThreadId,
    signal: Option<&FatalSignal>,
    raise: Option<&Raise>,
    pointer: Option<&BadPointer>,
) -> Option<Cause> {
    if let Some(raise) = raise {
        return Some(of_raise(past, raise));
    } else if past.capture.end.is_none() && pointer.is_none() {
        return hang(past);
    }
    let is_crash = signal
        .is_some_and(|signal| [libc::SIGABRT, libc::SIGSEGV, libc::SIGBUS, libc::SIGTRAP].contains(&signal.number));
    let last = past.history(thread)?.end() - 1;
    match allocator_call_at(past.view(), (thread, last)).filter(|_| is_crash) {
        Some(call) => Some(of_allocator(past, call)),
        None => match pointer {
            Some(pointer) => of_pointer(past, pointer, signal.and_then(|signal| signal.address)),
            None => match Raise::of_abort(past, thread).filter(|_| is_crash) {
                Some(raise) => Some(of_failure(past, &raise, "The program called `abort`.", Role::Raised)),
                // A watchdog may have ended it.
                None => hang(past).filter(|cause| cause.kind == CauseKind::Deadlock),
            },
        },
    }
}

fn of_allocator(past: &mut Past<'_>, call: HeapCall) -> Cause {
    // Between the program's call and the allocator, a lazy binding only saves and restores the pointer.
    let own = past.history(call.thread).and_then(|history| own_position(past.cursor(), history, call.entry));
    let argument = |past: &mut Past<'_>, position| Operand::FIRST.value(&past.registers(call.thread, position));
    let start = own.filter(|&own| argument(past, own) == argument(past, call.entry)).unwrap_or(call.entry);
    let is_release = matches!(call.effect, HeapEffect::Release(_));
    let trail = is_release.then(|| follow(past, (call.thread, start), Operand::FIRST, MAX_STORES));
    // The pointer that it was given may be the mistake.
    let cause = misuse::in_allocator(past, call).or_else(|| misuse::on_trail(past, trail.as_ref()?));
    let mut cause = cause.unwrap_or_else(|| {
        let summary = "The allocator failed, and no misuse of the heap is proven.".into();
        Cause::new(CauseKind::HeapCorruption, false, summary, vec![past.event(Role::Raised, call.place(), true)])
    });
    if matches!(cause.kind, CauseKind::HeapCorruption | CauseKind::InvalidFree) {
        cause.events.extend(trail.iter().flat_map(|trail| sources(past, trail)));
    }
    Cause { message: message(past, call.place()), ..cause }
}

fn of_pointer(past: &mut Past<'_>, pointer: &BadPointer, address: Option<Address>) -> Option<Cause> {
    let trail = pointer.trail.as_ref().ok()?;
    let is_from_heap = matches!(trail.end, TrailEnd::Allocated(_)) || pointer.index.is_some();
    let target = address.or(trail.value.map(Address).filter(|_| pointer.index.is_none()));
    let own = target.filter(|_| is_from_heap).and_then(|target| misuse::at_fault(past, pointer.place, target));
    // A pointer that is good by itself leaves the index to blame.
    let is_good =
        trail.value.is_some_and(|value| past.number(pointer.place, Location::At(Address(value)), 1).is_some());
    let of_index = pointer.index.filter(|_| is_good).map(|index| follow(past, pointer.place, index, MAX_STORES));
    let suspect = of_index.as_ref().unwrap_or(trail);
    let is_stale = own.as_ref().is_some_and(|cause| cause.kind == CauseKind::UseAfterFree);
    if !is_stale && let Some(cause) = misuse_behind(past, suspect, MAX_COMPUTATIONS) {
        return Some(cause);
    } else if let Some(mut cause) = own {
        cause.events.extend(of_index.iter().flat_map(|trail| sources(past, trail)));
        return Some(cause);
    }
    let events = sources(past, suspect);
    let is_certain = matches!(suspect.end, TrailEnd::Made(_) | TrailEnd::InMemory | TrailEnd::Allocated(_))
        && !events.is_empty()
        && events.iter().all(|event| event.certain);
    let (kind, what) = match (trail.value, &of_index) {
        (_, Some(_)) => (CauseKind::WildIndex, "a wild index"),
        (Some(..NULL_REACH), _) => (CauseKind::NullPointer, "a null pointer"),
        _ => (CauseKind::WildPointer, "a wild pointer"),
    };
    let stored = events.iter().find(|event| event.role == Role::Stored);
    let stored = stored.map(|event| format!(" It was stored in {}.", event.step.place.brief())).unwrap_or_default();
    Some(Cause::new(kind, is_certain, format!("The program used {what}.{stored}"), events))
}

/// Returns the misuse of the heap on a value's trail, or on those of the values that it was computed from.
fn misuse_behind(past: &mut Past<'_>, trail: &Trail, computations: usize) -> Option<Cause> {
    if let Some(cause) = misuse::on_trail(past, trail) {
        return Some(cause);
    }
    let (TrailEnd::Made(place), 1..) = (trail.end, computations) else { return None };
    let (probe, _) = probe(past.view(), place, &Registers::default()).ok()?;
    probe.inputs().into_iter().filter(|input| !input.is_stack_pointer()).find_map(|input| {
        let trail = follow(past, place, input, MAX_STORES);
        misuse_behind(past, &trail, computations - 1)
    })
}

/// Returns the stores that a value came by, newest first, and the instruction that made it unless that is on the same line.
fn sources(past: &mut Past<'_>, trail: &Trail) -> Vec<Event> {
    let (mut events, mut is_certain) = (Vec::new(), true);
    for write in trail.hops.iter().filter(|hop| !hop.is_save).filter_map(|hop| hop.write.as_ref().ok()) {
        is_certain &= write.doubts.is_empty();
        events.push(Event { certain: is_certain, ..past.write_event(Role::Stored, write) });
    }
    if let TrailEnd::Made(place) = trail.end {
        let made = past.event(Role::Made, place, is_certain);
        if events.last().is_none_or(|last| last.step.place.source_line() != made.step.place.source_line()) {
            events.push(made);
        }
    }
    events
}

fn of_raise(past: &mut Past<'_>, raise: &Raise) -> Cause {
    let Raise { kind, thread, position, is_certain, .. } = *raise;
    if kind == CauseKind::Overflow {
        return of_failure(past, raise, "A fortified function was given too small a buffer.", Role::Overflowed);
    }
    let tested = tested_registers(past, (thread, position)).unwrap_or_default();
    let trails = Vec::from_iter(
        tested.into_iter().map(|(position, register)| follow(past, (thread, position), register, MAX_STORES)),
    );
    if kind == CauseKind::StackSmash {
        return of_stack_smash(past, raise, &trails);
    }
    let raised = past.event(Role::Raised, (thread, position), is_certain);
    let mut cause = trails.iter().find_map(|trail| misuse::on_trail(past, trail)).unwrap_or_else(|| {
        let summary = match (kind, &raise.condition) {
            (CauseKind::Assertion, Some(condition)) => format!("The assertion `{condition}` failed."),
            (CauseKind::Assertion, None) => "An assertion failed.".into(),
            (CauseKind::Panic, _) => "The program panicked.".into(),
            _ => "The program threw an exception that nothing caught.".into(),
        };
        let stores = trails.iter().flat_map(|trail| sources(past, trail)).filter(|event| event.role == Role::Stored);
        let mut events = Vec::from_iter(stores.map(|event| Event { certain: event.certain && is_certain, ..event }));
        events.dedup_by_key(|event| event.step.place.source_line());
        Cause::new(kind, is_certain, summary, events)
    });
    let first_store = cause.events.iter().position(|event| event.role == Role::Stored);
    cause.events.insert(first_store.unwrap_or(cause.events.len()), raised);
    Cause { message: raise.message.clone(), condition: raise.condition.clone(), ..cause }
}

/// Returns a cause whose only event is the failure itself.
fn of_failure(past: &mut Past<'_>, raise: &Raise, summary: &str, role: Role) -> Cause {
    let events = vec![past.event(role, (raise.thread, raise.position), true)];
    Cause { message: raise.message.clone(), ..Cause::new(raise.kind, true, summary.into(), events) }
}

/// Returns the cause of a stack protector's failure. One of the `trails` is that of the canary.
fn of_stack_smash(past: &mut Past<'_>, raise: &Raise, trails: &[Trail]) -> Cause {
    let mut cause = of_failure(past, raise, "Something overwrote the canary of a function's frame.", Role::Raised);
    // The other is that of the true value, which was written before the function began.
    let history = past.history(raise.thread);
    let entry = history.and_then(|history| past.cursor().call_of(history, raise.position)).unwrap_or_default();
    let writes = trails.iter().filter_map(|trail| trail.hops.first()?.write.as_ref().ok());
    if let Some(write) = writes.filter(|write| write.thread == raise.thread).find(|write| write.position > entry) {
        cause.events.insert(0, past.write_event(Role::Overflowed, write));
    }
    cause
}

/// Returns the registers that a function's last conditional branch before a place has tested, each with the position at
/// which it was read.
fn tested_registers(
    past: &mut Past<'_>,
    (thread, mut position): (ThreadId, Position),
) -> Option<Vec<(Position, Operand)>> {
    let (history, mut has_branch) = (past.history(thread)?, false);
    for _ in 0..CHECK_REACH {
        position = position - 1;
        match past.exit_at(history, position)? {
            // The function began here, with no test of its own.
            Exit::Call => return None,
            // What the function has called has no part in its own test.
            Exit::Return => position = past.cursor().call_of(history, position)?,
            _ => {
                let (probe, _) = probe(past.view(), (thread, position), &Registers::default()).ok()?;
                let sets_flags = has_branch && !matches!(probe.source_of(Operand::FLAGS), Source::Unchanged);
                let inputs = probe.inputs();
                if sets_flags || !has_branch && probe.is_conditional_branch() && !inputs.is_empty() {
                    return Some(
                        inputs
                            .into_iter()
                            .filter(|input| !input.is_stack_pointer())
                            .map(|input| (position, input))
                            .collect(),
                    );
                }
                has_branch |= probe.is_conditional_branch();
            }
        }
    }
    None
}

//! Finds the misuse of the heap that has led to a bad value, or that has made the allocator fail.

use std::collections::{HashSet, VecDeque};

use etmdb_core::aarch64::SP;
use etmdb_core::{Address, Registers, ThreadId};
use etmdb_history::Position;
use etmdb_replay::{
    Block, HeapCall, HeapEffect, Holder, Hop, PointerCheck, PointerFacts, Trail, Verdict, Write, allocator_call_at,
    probe,
};
use etmdb_values::Location;
use etmdb_values::origin::Operand;

use super::model::{Cause, CauseKind, Event, HeapBlock, Role};
use super::past::Past;
use crate::report::{Site, counted, position_in_block};

/// How many of a trail's accesses to the heap are judged.
const MOST_JUDGED: usize = 3;
/// How many instructions of an allocator's call are read for its loads, and how many words in all are looked into.
const LONGEST_CALL: u64 = 2000;
const MOST_WORDS: usize = 24;
/// An address within this distance of sp is taken to be on the stack.
const STACK_REACH: u64 = 1 << 12;

type Place = (ThreadId, Position);

/// Returns the misuse by which a value on a trail was read or written.
pub fn on_trail(past: &mut Past<'_>, trail: &Trail) -> Option<Cause> {
    let mut judged = 0;
    for hop in trail.hops.iter().filter(|hop| !hop.is_save) {
        let Location::At(address) = hop.location else { continue };
        let Some(load) = judge(past, hop.load, address) else { continue };
        if let Verdict::Stale(block) = &load.verdict {
            return Some(use_after_free(past, &load, block, hop.load, (address, "read")));
        }
        let of_store = hop.write.as_ref().ok().and_then(|write| by_write(past, write, address, Some(&load)));
        if of_store.is_some() {
            return of_store;
        } else if let Some(cause) = uninitialised(past, hop, address, &load) {
            return Some(cause);
        } else if let Verdict::OutOfBounds(block) = &load.verdict
            && load.is_proven
            && load.live.is_some()
        {
            return Some(overflow(past, block, hop.load, (address, "read"), !load.is_derived));
        }
        judged += 1;
        if judged == MOST_JUDGED {
            break;
        }
    }
    None
}

/// Returns the misuse that a faulting access is in itself.
pub fn at_fault(past: &mut Past<'_>, place: Place, address: Address) -> Option<Cause> {
    let facts = judge(past, place, address).filter(|facts| facts.is_proven)?;
    match &facts.verdict {
        Verdict::Stale(block) => Some(use_after_free(past, &facts, block, place, (address, "accessed"))),
        Verdict::OutOfBounds(block) => Some(overflow(past, block, place, (address, "accessed"), true)),
        _ => None,
    }
}

/// Returns the misuse that has made a call of the allocator fail.
pub fn in_allocator(past: &mut Past<'_>, call: HeapCall) -> Option<Cause> {
    double_free(past, call).or_else(|| invalid_free(past, call)).or_else(|| corruption(past, call))
}

/// Returns the cause, if a load has read what an earlier owner of a block's memory had written.
fn uninitialised(past: &mut Past<'_>, hop: &Hop, address: Address, load: &PointerFacts) -> Option<Cause> {
    let (Verdict::Live(block), Ok(write)) = (&load.verdict, &hop.write) else { return None };
    let (allocation, place) = (*block.allocations.first()?, (write.thread, write.position));
    let is_older = past.view().order().is_before(place, allocation.place()) == Some(true);
    // An allocator that promises zeros need not write those that are there already.
    let next =
        past.history(allocation.thread).and_then(|history| past.cursor().instruction(history, allocation.entry))?;
    let name = next.space.function(next.address)?.name().into_owned();
    if !is_older || !load.is_proven || ["calloc", "zeroed", "allocx"].iter().any(|word| name.contains(word)) {
        return None;
    }
    let is_certain = write.doubts.is_empty() && !block.may_lack_calls;
    let events = vec![past.event(Role::Allocated, allocation.place(), true), past.event(Role::Used, hop.load, true)];
    let position = position_in_block(address, block.start, None);
    Some(of_block(past, (CauseKind::Uninitialised, is_certain), block, hop.load, events, |block| {
        format!("The program read {address}, {position} {block}, before it had written there.")
    }))
}

/// Returns the cause, if a call has been given a pointer into a block, or one that is not into the heap at all.
fn invalid_free(past: &mut Past<'_>, call: HeapCall) -> Option<Cause> {
    let HeapEffect::Release(address) = call.effect else { return None };
    let facts = judge_argument(past, call, address);
    let freed = past.event(Role::Freed, call.place(), true);
    if let Verdict::Live(block) = &facts.verdict {
        let allocation = block.allocations.first().filter(|_| block.start != address)?;
        let events = vec![past.event(Role::Allocated, allocation.place(), !block.may_lack_calls), freed];
        let position = position_in_block(address, block.start, None);
        return Some(of_block(
            past,
            (CauseKind::InvalidFree, !block.may_lack_calls),
            block,
            call.place(),
            events,
            |block| format!("The program freed {address}, which is {position} {block}."),
        ));
    }
    let sp = past.registers(call.thread, call.entry).get_u64(SP)?;
    let is_static = is_in_module(past, call.place(), address);
    let place = if is_static { "in its static data" } else { "on its stack" };
    let summary = format!("The program freed {address}, which is {place}.");
    (is_static || address.0.wrapping_sub(sp) < STACK_REACH)
        .then(|| Cause::new(CauseKind::InvalidFree, is_static, summary, vec![freed]))
}

/// Judges the pointer that a call of the allocator has been given.
fn judge_argument(past: &mut Past<'_>, call: HeapCall, address: Address) -> PointerFacts {
    let holder = Some(Holder::Register(Operand::FIRST));
    PointerCheck::new(past.view(), call.place(), address, holder, false).finish(past.view())
}

fn double_free(past: &mut Past<'_>, call: HeapCall) -> Option<Cause> {
    let HeapEffect::Release(address) = call.effect else { return None };
    let facts = judge_argument(past, call, address);
    let Verdict::Stale(block) = &facts.verdict else { return None };
    // The first release may itself have come through a stale pointer to an earlier block.
    if let Some(mut earlier) = double_free(past, *block.releases.first()?).filter(|earlier| earlier.certain) {
        earlier.summary += " That freed the block which had reused it, whose owner has now freed it too.";
        return Some(earlier);
    }
    let is_certain = facts.is_proven && !block.may_lack_calls;
    let mut events = life(past, block, &facts, call.place(), is_certain);
    events.push(past.event(Role::FreedAgain, call.place(), true));
    Some(of_block(past, (CauseKind::DoubleFree, is_certain), block, call.place(), events, |block| {
        format!("The program freed {block} twice.")
    }))
}

/// Looks at the last write to each word of the heap that a failed call has read, and then at the calls that wrote those.
fn corruption(past: &mut Past<'_>, failed: HeapCall) -> Option<Cause> {
    let (mut calls, mut seen) = (VecDeque::from([failed]), HashSet::new());
    while let Some(call) = calls.pop_front() {
        for (load, address) in heap_loads(past, call).into_iter().rev() {
            if seen.len() == MOST_WORDS {
                return None;
            } else if !seen.insert((call.entry, address)) {
                continue;
            }
            let Some(write) = past.writes(load, Location::At(address), 8).next() else { continue };
            match allocator_call_at(past.view(), (write.thread, write.position)) {
                Some(writer) if writer == call || calls.contains(&writer) => {}
                Some(writer) => calls.push_back(writer),
                None => {
                    if let Some(cause) = by_write(past, &write, address, None) {
                        return Some(cause);
                    }
                }
            }
        }
    }
    None
}

/// Returns the loads that a call of the allocator has made from the heap, each with the word that it read.
fn heap_loads(past: &mut Past<'_>, call: HeapCall) -> Vec<(Place, Address)> {
    let Some(history) = past.history(call.thread) else { return Vec::new() };
    let end = call.returned.unwrap_or(history.last() + 1).min(call.entry + LONGEST_CALL);
    let mut loads = Vec::new();
    for place in (call.entry.0..end.0).map(|number| (call.thread, Position(number))) {
        match probe(past.view(), place, &Registers::default()) {
            // All that follows is the report of the failure.
            Ok((probe, _)) if probe.is_system_call() && call.returned.is_none() => break,
            Ok((probe, _)) if probe.load(0).is_some() => {}
            _ => continue,
        }
        let registers = past.registers(place.0, place.1);
        let Ok((probe, _)) = probe(past.view(), place, &registers) else { continue };
        for load in probe.loads() {
            if let Some(Location::At(address)) = load.location
                && !is_in_module(past, place, address)
                && registers.get_u64(SP).is_none_or(|sp| sp.abs_diff(address.0) >= STACK_REACH)
            {
                loads.push((place, Address(address.0 & !7)));
            }
        }
    }
    loads
}

/// Returns the misuse that a write to the word at an address is. `reader` is the program's load of it, if it made one.
fn by_write(past: &mut Past<'_>, write: &Write, address: Address, reader: Option<&PointerFacts>) -> Option<Cause> {
    let place = (write.thread, write.position);
    let facts = judge(past, place, address).filter(|_| write.in_gap.is_none())?;
    let mut cause = match &facts.verdict {
        Verdict::Stale(block) => use_after_free(past, &facts, block, place, (address, "wrote to")),
        // An allocator may give more than was asked for, and a program may know that and use it.
        Verdict::OutOfBounds(block)
            if reader
                .is_some_and(|load| matches!(&load.verdict, Verdict::OutOfBounds(own) if own.start == block.start)) =>
        {
            return None;
        }
        Verdict::OutOfBounds(block) => {
            // A compiler may reach one array through a pointer to another.
            let is_plain = !facts.is_derived || facts.live.is_none() || has_run_over_end(past, block, place);
            overflow(past, block, place, (address, "wrote to"), facts.is_proven && is_plain)
        }
        _ => return None,
    };
    cause.certain &= write.doubts.is_empty();
    Some(cause)
}

/// Whether the line that made a write has also just written the first byte beyond a block.
fn has_run_over_end(past: &mut Past<'_>, block: &Block, (thread, position): Place) -> bool {
    // A copy need not write its bytes in order.
    const SOON_AFTER: u64 = 256;
    let (size, history) = (block.size_at(&past.view().order(), (thread, position)), past.history(thread));
    let Some((size, history)) = size.zip(history) else { return false };
    let first =
        past.writes((thread, (position + SOON_AFTER).min(history.end())), Location::At(block.start + size), 1).next();
    let mut line = |place| Site::of(past.view(), place).frames.first().map(|own| (own.function.clone(), own.line));
    first.is_some_and(|first| line((first.thread, first.position)) == line((thread, position)))
}

fn is_in_module(past: &Past<'_>, (thread, position): Place, address: Address) -> bool {
    let modules =
        past.history(thread).and_then(|history| history.space_at(position)).map_or(&[][..], |space| space.modules());
    modules.iter().any(|module| module.range().contains(&address))
}

/// Judges the pointer through which the program's instruction at a place accessed an address, if that may be in the heap.
fn judge(past: &mut Past<'_>, place: Place, address: Address) -> Option<PointerFacts> {
    let (registers, (probe, _)) =
        (past.registers(place.0, place.1), probe(past.view(), place, &Registers::default()).ok()?);
    let candidates = match probe.base() {
        Some((base, _)) => [base].into_iter().chain(probe.index()).collect(),
        // A system call's buffer is among its arguments.
        None if probe.is_system_call() => (0..6).map(Operand::general).collect(),
        None => Vec::new(),
    };
    let distance = |register: &Operand| register.value(&registers).map_or(u64::MAX, |value| value.abs_diff(address.0));
    let pointer = candidates.into_iter().min_by_key(distance).filter(|register| !register.is_stack_pointer())?;
    if is_in_module(past, place, address) || allocator_call_at(past.view(), place).is_some() {
        return None;
    }
    Some(PointerCheck::new(past.view(), place, address, Some(Holder::Register(pointer)), false).finish(past.view()))
}

/// Returns who allocated a block, who freed it, and who has reused it before a place.
fn life(past: &mut Past<'_>, block: &Block, facts: &PointerFacts, place: Place, is_certain: bool) -> Vec<Event> {
    let order = past.view().order();
    let later = facts.blocks.iter().skip_while(|own| *own != block).skip(1);
    let reuse = facts.live.as_ref().or(later.filter(|own| own.is_allocated_by(&order, place) == Some(true)).last());
    let calls = [
        (Role::Allocated, block.allocations.first()),
        (Role::Freed, block.releases.first()),
        (Role::Reused, reuse.and_then(|block| block.allocations.first())),
    ];
    calls.into_iter().filter_map(|(role, call)| Some(past.event(role, call?.place(), is_certain))).collect()
}

fn use_after_free(
    past: &mut Past<'_>,
    facts: &PointerFacts,
    block: &Block,
    place: Place,
    (address, verb): (Address, &str),
) -> Cause {
    let is_certain = facts.is_proven && !block.may_lack_calls;
    let mut events = life(past, block, facts, place, is_certain);
    events.push(past.event(Role::Used, place, true));
    let position = position_in_block(address, block.start, None);
    of_block(past, (CauseKind::UseAfterFree, is_certain), block, place, events, |block| {
        format!("The program {verb} {address}, {position} {block}, after it had freed that.")
    })
}

fn overflow(
    past: &mut Past<'_>,
    block: &Block,
    place: Place,
    (address, verb): (Address, &str),
    is_certain: bool,
) -> Cause {
    let allocation =
        block.allocations.iter().rfind(|call| past.view().order().is_before(call.place(), place) == Some(true));
    let mut events = Vec::from_iter(allocation.map(|call| past.event(Role::Allocated, call.place(), is_certain)));
    events.push(past.event(Role::Overflowed, place, is_certain));
    let position = position_in_block(address, block.start, block.size_at(&past.view().order(), place));
    of_block(past, (CauseKind::Overflow, is_certain), block, place, events, |block| {
        format!("The program {verb} {address}, {position} {block}.")
    })
}

/// Returns a cause that is about a block. `summary` is given the words that name it.
fn of_block(
    past: &mut Past<'_>,
    (kind, is_certain): (CauseKind, bool),
    block: &Block,
    place: Place,
    events: Vec<Event>,
    summary: impl FnOnce(&str) -> String,
) -> Cause {
    let size = block.size_at(&past.view().order(), place);
    let name = size.map_or(format!("the block at {}", block.start), |size| {
        format!("the block of {} at {}", counted(size, "byte"), block.start)
    });
    Cause {
        block: Some(HeapBlock { address: block.start, size }),
        ..Cause::new(kind, is_certain, summary(&name), events)
    }
}

//! Where a bad pointer came from: the stores that it came by, and the instruction that made it.

use etmdb_core::{Address, Registers, ThreadId};
use etmdb_history::Position;
use etmdb_replay::{Holder, Hop, Trail, TrailEnd, TrailSearch, probe};
use etmdb_values::Location;
use etmdb_values::origin::Operand;

use super::model::{Fault, Pointer, Step, Store};
use super::past::Past;
use crate::report::levels::{FrameSource, few_places, levels_at};
use crate::report::{Place, Site, other_writers};

const MAX_STORES: usize = 6;

/// The pointer that a faulting instruction used.
pub struct BadPointer {
    /// The place of that instruction.
    pub place: (ThreadId, Position),
    /// The register that it added to the pointer, if any.
    pub index: Option<Operand>,
    /// The pointer's trail, or why it has none.
    pub trail: Result<Trail, &'static str>,
}

/// Follows a register's value back from a place.
pub fn follow(past: &mut Past<'_>, place: (ThreadId, Position), register: Operand, stores: usize) -> Trail {
    TrailSearch::new(past.view(), place, Holder::Register(register), stores).finish(past.view())
}

impl BadPointer {
    /// Follows the pointer that caused a fault back from the end of a thread's history.
    pub fn find(past: &mut Past<'_>, thread: ThreadId, fault: Fault) -> Option<Self> {
        let place = (thread, past.history(thread)?.end() - u64::from(fault.is_jump()));
        let Ok((probe, _)) = probe(past.view(), place, &Registers::default()) else {
            return Some(Self { place, index: None, trail: Err(ONLY_AARCH64) });
        };
        let trail = match if fault.is_jump() { probe.target() } else { probe.base().map(|(base, _)| base) } {
            None => Err("The instruction takes no pointer from a register."),
            Some(holder) if holder.is_stack_pointer() => {
                Err("It is the stack pointer, so the stack may have overflowed.")
            }
            Some(holder) => Ok(follow(past, place, holder, MAX_STORES)),
        };
        Some(Self { place, index: probe.index().filter(|_| !fault.is_jump()), trail })
    }

    /// Returns its section of the report.
    pub fn describe(&self, past: &mut Past<'_>) -> Pointer {
        let trail = match &self.trail {
            Ok(trail) => trail,
            Err(reason) => return Pointer { notes: vec![(*reason).into()], ..Pointer::default() },
        };
        let mut pointer = Pointer { value: trail.value.map(Address), ..Pointer::default() };
        if self.index.is_some() {
            pointer.notes.push("An index was added to it, and that may be what is wrong.".into());
        }
        // A function that saves and restores its caller's register has no part in the story.
        for hop in trail.hops.iter().filter(|hop| !hop.is_save) {
            add_hop(past, &mut pointer, hop);
        }
        match trail.end {
            TrailEnd::Made(place) => pointer.origin = step(past, place),
            TrailEnd::Allocated(call) => {
                let site = Site::of(past.view(), call.place());
                pointer.origin = step(past, (call.thread, site.position));
            }
            TrailEnd::InMemory => {}
            TrailEnd::UnknownAddress(load) => {
                pointer.notes.push(format!("Instruction {load} loaded it from an address that is not known."))
            }
            TrailEnd::Kernel(position) => {
                pointer.notes.push(format!("Before instruction {position}, the kernel set the register that held it."))
            }
            TrailEnd::Edge(position) => {
                pointer.notes.push(format!(
                    "It was already in a register at instruction {position}, and is not followed before that."
                ));
            }
            TrailEnd::OtherCode => pointer.notes.push(ONLY_AARCH64.into()),
            TrailEnd::Limit => pointer.notes.push("The trail goes on, and is not followed further.".into()),
        }
        pointer
    }
}

const ONLY_AARCH64: &str = "Values are followed only through AArch64 code.";

fn add_hop(past: &mut Past<'_>, pointer: &mut Pointer, Hop { load, location, write, .. }: &Hop) {
    let target = if let Location::At(address) = *location { Some(address) } else { None };
    let name = target.map_or("the stack".into(), |address| address.to_string());
    let doubts = write.as_ref().map_or_else(|(_, doubts)| doubts, |write| &write.doubts);
    pointer.other_threads.extend(doubts.rivals.iter().filter_map(|&rival| store(past, rival, target, false)));
    pointer.notes.extend(other_writers(doubts).map(|others| format!("{name} may also have been written by {others}.")));
    match write {
        Ok(write) => {
            let mut store = store(past, (write.thread, write.position), target, doubts.is_empty());
            if let Some((store, place)) = store.as_mut().zip(past.place_in_gap(write)) {
                store.step.place = place;
                store.callers.clear();
            }
            pointer.stores.extend(store);
        }
        Err((reached, _)) => {
            pointer.notes.push(format!(
                "Instruction {} loaded it from {name}. No store there is known since instruction {reached}.",
                load.1
            ));
        }
    }
}

fn step(past: &mut Past<'_>, (thread, position): (ThreadId, Position)) -> Option<Step> {
    let history = past.history(thread)?;
    let place = Place::new(history.space_at(position)?, past.cursor().pc(history, position)?);
    Some(Step { instruction: position, place })
}

fn store(past: &mut Past<'_>, place: (ThreadId, Position), target: Option<Address>, certain: bool) -> Option<Store> {
    let (history, site) = (past.history(place.0)?, Site::of(past.view(), place));
    let callers = if site.position == place.1 {
        few_places(&levels_at(past.cursor(), history, place.1, FrameSource::Trace), |_| true)
            .into_iter()
            .skip(1)
            .collect()
    } else {
        site.frames
    };
    Some(Store { thread: place.0.0, step: step(past, place)?, target, certain, callers })
}

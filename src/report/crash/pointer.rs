//! Follows a wild pointer back: through registers to the load that read it, and from there to the last store.

use etmdb_core::{Address, Registers, ThreadId};
use etmdb_decode::isa::Isa;
use etmdb_history::{FrameKind, History, Position};
use etmdb_values::Location;
use etmdb_values::origin::{InstructionProbe, Operand, Source, Transfer};

use super::backtrace::{few_places, levels_at};
use super::model::{Fault, FrameSource, Place, Pointer, Step, Store};
use super::past::Past;
use crate::report::counted;

const MAX_STORES: usize = 6;
/// How many loads and stores are followed. Saves and restores are not reported, but count towards this.
const MAX_HOPS: usize = 200;
/// How many instructions a value is followed through registers.
const REGISTER_SEARCH_LIMIT: u64 = 200_000;

/// Why a trail goes no further.
enum TrailEnd {
    /// This instruction made the value, rather than copying it.
    Made(Position),
    /// The last store on the trail is as far as it goes.
    Stored,
    /// The trail cannot be followed, for the reason in this sentence.
    Lost(String),
}

fn lost<T>(why: impl Into<String>) -> Result<T, TrailEnd> {
    Err(TrailEnd::Lost(why.into()))
}

/// The search for where one pointer came from.
struct Trail<'a, 'b> {
    past: &'a mut Past<'b>,
    thread: ThreadId,
    history: &'b History,
    pointer: Pointer,
}

/// Follows the pointer that caused a fault back from the end of a thread's history.
pub fn trace_pointer(past: &mut Past<'_>, thread: ThreadId, fault: Fault) -> Option<Pointer> {
    let history = past.history(thread)?;
    let position = history.end() - u64::from(fault.is_jump());
    let mut trail = Trail { past, thread, history, pointer: Pointer::default() };
    let Err(end) = trail.follow(position, fault);
    let Trail { past, mut pointer, .. } = trail;
    match end {
        TrailEnd::Made(position) => pointer.origin = step(past, history, position),
        TrailEnd::Stored => {}
        TrailEnd::Lost(why) => pointer.notes.push(why),
    }
    Some(pointer)
}

fn step(past: &mut Past<'_>, history: &History, position: Position) -> Option<Step> {
    let place = Place::new(history.space_at(position)?, past.cursor().pc(history, position)?);
    Some(Step { instruction: position, place })
}

fn store(
    past: &mut Past<'_>,
    thread: ThreadId,
    position: Position,
    location: Location,
    certain: bool,
) -> Option<Store> {
    let history = past.history(thread)?;
    let callers = few_places(&levels_at(past, history, position, FrameSource::Trace)).into_iter().skip(1).collect();
    let target = if let Location::At(address) = location { Some(address) } else { None };
    Some(Store { thread: thread.0, step: step(past, history, position)?, target, certain, callers })
}

impl Trail<'_, '_> {
    /// Adds stores to the trail until it ends, and returns why it did.
    fn follow(&mut self, mut position: Position, fault: Fault) -> Result<std::convert::Infallible, TrailEnd> {
        let (probe, _) = self.probe(position, &Registers::default())?;
        let found = if fault.is_jump() { probe.target().map(|target| (target, false)) } else { probe.base() };
        let Some((mut holder, is_indexed)) = found else {
            return lost("The instruction takes no pointer from a register.");
        };
        self.pointer.value = holder.value(&self.past.registers(self.thread, position)).map(Address);
        if holder.is_stack_pointer() {
            return lost("It is the stack pointer, so the stack may have overflowed.");
        } else if is_indexed {
            self.pointer.notes.push("An index was added to it, and that may be what is wrong.".into());
        }
        for _ in 0..MAX_HOPS {
            let (load, read) = self.find_load(position, holder)?;
            (position, holder) = self.find_store(load, &read)?;
            if self.pointer.stores.len() == MAX_STORES {
                break;
            }
        }
        lost("The trail goes on, and is not followed further.")
    }

    /// Returns the instruction at a position, and its address.
    fn probe(&mut self, position: Position, known: &Registers) -> Result<(InstructionProbe, Address), TrailEnd> {
        let cursor = self.past.cursor();
        if let Some(pc) = cursor.pc(self.history, position)
            && cursor.isa(self.history, position) == Some(Isa::A64)
            && let Some(opcode) = self.history.space_at(position).and_then(|space| space.word(pc))
        {
            return Ok((InstructionProbe::new(opcode, pc, known), pc));
        }
        lost("Values are followed only through AArch64 code.")
    }

    /// Returns the instruction at a position, with the registers that it had.
    fn probe_with_values(&mut self, position: Position) -> Result<InstructionProbe, TrailEnd> {
        let registers = self.past.registers(self.thread, position);
        Ok(self.probe(position, &registers)?.0)
    }

    /// Returns the load from which the register got the value that it has at a position.
    fn find_load(&mut self, mut position: Position, mut holder: Operand) -> Result<(Position, Transfer), TrailEnd> {
        let limit = (position - REGISTER_SEARCH_LIMIT).max(self.history.first());
        let (_, mut next) = self.probe(position, &Registers::default())?;
        while position > limit && self.history.gaps_between(position - 1, position).next().is_none() {
            let (probe, pc) = self.probe(position - 1, &Registers::default())?;
            if !probe.leads_to(pc, next) || probe.target().is_some() && self.starts_handler(position, next) {
                return lost(format!("Before instruction {position}, the kernel set the register that held it."));
            }
            position = position - 1;
            next = pc;
            match probe.source_of(holder) {
                Source::Unchanged => {}
                Source::Register(other) if !other.is_stack_pointer() => holder = other,
                Source::Register(_) | Source::Computed => return Err(TrailEnd::Made(position)),
                Source::Load(index) => {
                    return Ok((
                        position,
                        self.probe_with_values(position)?.load(index).ok_or(TrailEnd::Made(position))?,
                    ));
                }
            }
        }
        lost(format!("It was already in a register at instruction {position}, and is not followed before that."))
    }

    fn starts_handler(&mut self, position: Position, pc: Address) -> bool {
        let function = self.history.space_at(position).and_then(|space| space.function_extent(pc));
        function.is_some_and(|function| function.start == pc)
            && matches!(self.past.cursor().innermost(self.history, position), Some(FrameKind::Handler(_)))
    }

    /// Notes the last store to what the instruction at `load` read. Returns it, with the register that it copied.
    fn find_store(&mut self, load: Position, read: &Transfer) -> Result<(Position, Operand), TrailEnd> {
        let Some(location) = read.location else {
            return lost(format!("Instruction {load} loaded it from an address that is not known."));
        };
        let place = if let Location::At(address) = location { address.to_string() } else { "the stack".into() };
        let space = self.history.space_at(load);
        if matches!(location, Location::At(address) if space.is_some_and(|space| !space.bytes_at(address).is_empty())) {
            return Err(TrailEnd::Made(load));
        }
        let search = self.past.last_store(self.thread, self.history.first()..load, location, read.size);
        let mut doubts = Vec::new();
        if search.suspects > 0 {
            doubts.push(format!("{} with an unknown address", counted(search.suspects, "instruction")));
        }
        if self.history.gaps_between(search.reached, load).next().is_some() {
            doubts.push("code that ran in a gap".into());
        }
        if self.past.has_hidden_threads() {
            doubts.push("a thread that was not traced".into());
        }
        let other_stores = self.stores_by_other_threads(location, read.size);
        let is_certain = doubts.is_empty() && other_stores.is_empty();
        let write = search.hit.map(|hit| self.copied(hit, location, read)).transpose()?.flatten();
        // A function that saves and restores its caller's register has no part in the story.
        if let (Some(hit), Some((holder, true))) = (search.hit, write) {
            let mut value = |position| holder.value(&self.past.registers(self.thread, position));
            if is_certain || value(hit).is_some_and(|saved| value(load + 1) == Some(saved)) {
                return Ok((hit, holder));
            }
        }

        self.pointer.other_threads.extend(other_stores);
        if !doubts.is_empty() {
            self.pointer.notes.push(format!("{place} may also have been written by {}.", doubts.join(", or by ")));
        }
        let Some(hit) = search.hit else {
            return lost(format!(
                "Instruction {load} loaded it from {place}. No store there is known in this thread since instruction {}.",
                search.reached
            ));
        };
        self.pointer.stores.extend(store(self.past, self.thread, hit, location, is_certain));
        Ok((hit, write.ok_or(TrailEnd::Stored)?.0))
    }

    /// Returns the register that the store at `hit` copied whole to where `read` is, and whether it only saved it for
    /// a caller.
    fn copied(
        &mut self,
        hit: Position,
        location: Location,
        read: &Transfer,
    ) -> Result<Option<(Operand, bool)>, TrailEnd> {
        let stores: Vec<_> = self.probe_with_values(hit)?.stores().collect();
        let is_whole = |store: &Transfer| {
            store.size == read.size
                && match (store.location, location) {
                    (Some(Location::At(written)), Location::At(loaded)) => written == loaded,
                    // Offsets from sp at two positions cannot be compared, but a single store can only be this one.
                    _ => stores.len() == 1 || store.preserves.is_some() && store.preserves == read.preserves,
                }
        };
        let Some(index) = stores.iter().position(is_whole) else { return Ok(None) };
        let is_save = read.preserves.is_some() && stores[index].preserves == read.preserves;
        Ok(self.probe(hit, &Registers::default())?.0.stored(index).map(|holder| (holder, is_save)))
    }

    /// Returns the last store to the same place by each other thread.
    fn stores_by_other_threads(&mut self, location: Location, size: u64) -> Vec<Store> {
        let mut stores = Vec::new();
        if !matches!(location, Location::At(_)) {
            return stores;
        }
        for (other, history) in self.past.histories.iter() {
            if other != self.thread
                && let Some(hit) = self.past.last_store(other, history.first()..history.end(), location, size).hit
            {
                stores.extend(store(self.past, other, hit, location, false));
            }
        }
        stores
    }
}

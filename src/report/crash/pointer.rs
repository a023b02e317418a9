//! Follows a wild pointer back: through registers to the load that read it, and from there to the last store.

use etmdb_core::{Address, Registers, ThreadId};
use etmdb_decode::isa::Isa;
use etmdb_history::{FrameKind, History, Position};
use etmdb_values::Location;
use etmdb_values::origin::{Holder, Probe, Source, Transfer};

use super::model::{Evidence, Fault, Place, Pointer, Step, Store};
use super::{Subject, few_places};
use crate::report::counted;

const MOST_STORES: usize = 6;
/// Saves and restores are passed through, and count towards this.
const MOST_HOPS: usize = 200;
/// How many instructions a value is followed through registers.
const REACH: u64 = 200_000;

/// Why a trail goes no further.
enum End {
    /// This instruction made the value, rather than copying it.
    Made(Position),
    /// The last store on the trail is as far as it goes.
    Stored,
    Lost(String),
}

fn lost<T>(why: impl Into<String>) -> Result<T, End> {
    Err(End::Lost(why.into()))
}

struct Trail<'a, 'b> {
    subject: &'a mut Subject<'b>,
    thread: ThreadId,
    history: &'b History,
    pointer: Pointer,
}

impl Subject<'_> {
    pub(super) fn pointer(&mut self, thread: ThreadId, fault: Fault) -> Option<Pointer> {
        let history = self.history(thread)?;
        let position = history.end() - u64::from(fault.is_jump());
        let mut trail = Trail { subject: self, thread, history, pointer: Pointer::default() };
        let Err(end) = trail.follow(position, fault);
        let Trail { subject, mut pointer, .. } = trail;
        match end {
            End::Made(position) => pointer.origin = subject.step(history, position),
            End::Stored => {}
            End::Lost(why) => pointer.notes.push(why),
        }
        Some(pointer)
    }

    fn step(&mut self, history: &History, position: Position) -> Option<Step> {
        let place = Place::new(history.space_at(position)?, self.cursor.pc(history, position)?);
        Some(Step { instruction: position, place })
    }

    fn store(&mut self, thread: ThreadId, position: Position, location: Location, certain: bool) -> Option<Store> {
        let history = self.history(thread)?;
        let callers = few_places(&self.levels_at(history, position, Evidence::Trace)).into_iter().skip(1).collect();
        let target = if let Location::At(address) = location { Some(address) } else { None };
        Some(Store { thread: thread.0, step: self.step(history, position)?, target, certain, callers })
    }
}

impl Trail<'_, '_> {
    fn follow(&mut self, mut position: Position, fault: Fault) -> Result<std::convert::Infallible, End> {
        let (probe, _) = self.probe(position, &Registers::default())?;
        let found = if fault.is_jump() { probe.target().map(|target| (target, false)) } else { probe.base() };
        let Some((mut holder, is_indexed)) = found else {
            return lost("The instruction takes no pointer from a register.");
        };
        self.pointer.value = holder.value(&self.subject.registers(self.thread, position)).map(Address);
        if holder.is_stack_pointer() {
            return lost("It is the stack pointer, so the stack may have overflowed.");
        } else if is_indexed {
            self.pointer.notes.push("An index was added to it, and that may be what is wrong.".into());
        }
        for _ in 0..MOST_HOPS {
            let (load, read) = self.find_load(position, holder)?;
            (position, holder) = self.find_store(load, &read)?;
            if self.pointer.stores.len() == MOST_STORES {
                break;
            }
        }
        lost("The trail goes on, and is not followed further.")
    }

    fn probe(&mut self, position: Position, known: &Registers) -> Result<(Probe, Address), End> {
        let cursor = &mut self.subject.cursor;
        let pc = cursor.pc(self.history, position).filter(|_| cursor.isa(self.history, position) == Some(Isa::A64));
        match pc.and_then(|pc| Some((self.history.space_at(position)?.word(pc)?, pc))) {
            Some((opcode, pc)) => Ok((Probe::new(opcode, pc, known), pc)),
            None => lost("Values are followed only through AArch64 code."),
        }
    }

    /// The instruction with the registers that it had.
    fn probe_with_values(&mut self, position: Position) -> Result<Probe, End> {
        let registers = self.subject.registers(self.thread, position);
        Ok(self.probe(position, &registers)?.0)
    }

    /// The load from which the register got the value that it has at a position.
    fn find_load(&mut self, mut position: Position, mut holder: Holder) -> Result<(Position, Transfer), End> {
        let (limit, mut next) =
            ((position - REACH).max(self.history.first()), self.probe(position, &Registers::default())?.1);
        while position > limit && self.history.gaps_between(position - 1, position).next().is_none() {
            let (probe, pc) = self.probe(position - 1, &Registers::default())?;
            if !probe.leads_to(pc, next) || probe.target().is_some() && self.starts_handler(position, next) {
                return lost(format!("Before instruction {position}, the kernel set the register that held it."));
            }
            (position, next) = (position - 1, pc);
            match probe.source_of(holder) {
                Source::Unchanged => {}
                Source::Register(other) if !other.is_stack_pointer() => holder = other,
                Source::Register(_) | Source::Computed => return Err(End::Made(position)),
                Source::Load(index) => {
                    return Ok((position, self.probe_with_values(position)?.load(index).ok_or(End::Made(position))?));
                }
            }
        }
        lost(format!("It was already in a register at instruction {position}, and is not followed before that."))
    }

    fn starts_handler(&mut self, position: Position, pc: Address) -> bool {
        let function = self.history.space_at(position).and_then(|space| space.function_extent(pc));
        function.is_some_and(|function| function.start == pc)
            && matches!(self.subject.cursor.innermost(self.history, position), Some(FrameKind::Handler(_)))
    }

    /// Notes the last store to what the instruction at `load` read. Returns it, with the register that it copied.
    fn find_store(&mut self, load: Position, read: &Transfer) -> Result<(Position, Holder), End> {
        let Some(location) = read.location else {
            return lost(format!("Instruction {load} loaded it from an address that is not known."));
        };
        let place = if let Location::At(address) = location { address.to_string() } else { "the stack".into() };
        let space = self.history.space_at(load);
        if matches!(location, Location::At(address) if space.is_some_and(|space| !space.bytes_at(address).is_empty())) {
            return Err(End::Made(load));
        }
        let search = self.subject.last_store(self.thread, self.history.first()..load, location, read.size);
        let mut doubts = Vec::new();
        if search.suspects > 0 {
            doubts.push(format!("{} with an unknown address", counted(search.suspects, "instruction")));
        }
        if self.history.gaps_between(search.reached, load).next().is_some() {
            doubts.push("code that ran in a gap".into());
        }
        if self.subject.values.has_hidden_threads() {
            doubts.push("a thread that was not traced".into());
        }
        let rivals = self.rivals(location, read.size);
        let is_certain = doubts.is_empty() && rivals.is_empty();
        let write = search.hit.map(|hit| self.copied(hit, location, read)).transpose()?.flatten();
        // A function that saves and restores its caller's register has no part in the story.
        if let (Some(hit), Some((holder, true))) = (search.hit, write) {
            let mut value = |position| holder.value(&self.subject.registers(self.thread, position));
            if is_certain || value(hit).is_some_and(|saved| value(load + 1) == Some(saved)) {
                return Ok((hit, holder));
            }
        }

        self.pointer.other_threads.extend(rivals);
        self.pointer.notes.extend(
            (!doubts.is_empty()).then(|| format!("{place} may also have been written by {}.", doubts.join(", or by "))),
        );
        let Some(hit) = search.hit else {
            return lost(format!(
                "Instruction {load} loaded it from {place}. No store there is known in this thread since instruction {}.",
                search.reached
            ));
        };
        self.pointer.stores.extend(self.subject.store(self.thread, hit, location, is_certain));
        Ok((hit, write.ok_or(End::Stored)?.0))
    }

    /// The register that the store at `hit` copied whole to where `read` is, and whether it only saved it for a caller.
    fn copied(&mut self, hit: Position, location: Location, read: &Transfer) -> Result<Option<(Holder, bool)>, End> {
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

    /// The last store to the same place by each other thread.
    fn rivals(&mut self, location: Location, size: u64) -> Vec<Store> {
        let others = self
            .subject
            .histories
            .iter()
            .filter(|(other, _)| *other != self.thread && matches!(location, Location::At(_)));
        let stores = others.filter_map(|(other, history)| {
            let hit = self.subject.last_store(other, history.first()..history.end(), location, size).hit?;
            self.subject.store(other, hit, location, false)
        });
        stores.collect()
    }
}

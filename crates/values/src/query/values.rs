//! The crate's entry point: answers from the forward engine, and from inference where that does not know.

use std::rc::Rc;
use std::sync::Arc;

use etmdb_capture::system_calls::Doubt;
use etmdb_core::{Register, Registers, ThreadId};
use etmdb_frames::Link;
use etmdb_history::{Cursor, Direction, Histories, Position};
use etmdb_image::AddressSpace;

use super::explanation::{Explanation, Obstacle};
use super::location::Location;
use super::order::Order;
use super::watch::{SearchProgress, Suspects, Watched};
use super::windows::Windows;
use crate::algebra::{KnownBits, Word};
use crate::evidence::{Evidence, Snapshot};
use crate::forward::{
    Byte, Cause, Engine, Loss, Place, Present, Scratch, Searched, Source, Sources, UNTAGGED, WatchedRange,
};
use crate::path::{Moment, Timeline, has_no_branch_type};
use crate::semantics::{Reg, RegisterFile};
use crate::state::{parts_of, to_cpsr, to_registers};

/// The registers and memory at any position of some histories, as far as they can be known.
///
/// It caches what it has worked out, so make a new one whenever the histories change.
pub struct Values {
    cursor: Cursor,
    evidence: Rc<Evidence>,
    /// The timeline of all the threads, if they have one.
    timeline: Option<Rc<Timeline>>,
    engine: Option<Engine>,
    windows: Windows,
}

impl Values {
    /// Makes ready to answer questions about `histories`. Every later call must pass the same histories.
    pub fn new(histories: &Histories, evidence: Evidence) -> Self {
        let (evidence, timeline) = (Rc::new(evidence), Timeline::of_all(histories).map(Rc::new));
        let engine = Engine::new(Sources { histories, evidence: &evidence });
        Self {
            cursor: Cursor::default(),
            windows: Windows::new(histories, evidence.clone(), timeline.clone()),
            evidence,
            timeline,
            engine,
        }
    }

    /// Returns the snapshots of the evidence, oldest first.
    pub fn snapshots(&self) -> &[Snapshot] {
        &self.evidence.snapshots
    }

    /// Whether the processor may have signed return addresses.
    pub fn may_sign_return_addresses(&self) -> bool {
        self.evidence.platform().signature_bits != 0
    }

    /// Whether threads whose stores we cannot see may have run.
    pub fn has_hidden_threads(&self) -> bool {
        self.evidence.has_hidden_threads
    }

    /// Returns the order of the threads' instructions.
    pub fn order<'a>(&self, histories: &'a Histories) -> Order<'a> {
        Order { histories, timeline: self.timeline.clone() }
    }

    /// Returns how many spans the snapshots cut the histories into. They are numbered from the oldest, and from zero.
    pub fn spans(&self) -> usize {
        self.evidence.snapshots.len()
    }

    /// Returns the span of a thread's instruction.
    pub fn span_of(&self, (thread, position): (ThreadId, Position)) -> usize {
        self.evidence.span_of(thread, position)
    }

    pub(super) fn evidence(&self) -> &Rc<Evidence> {
        &self.evidence
    }

    /// Returns how many system calls and signal handlers a thread has entered at a position, if the replay gets there.
    pub(super) fn count_at(&mut self, histories: &Histories, thread: ThreadId, position: Position) -> Option<u64> {
        self.replayed(histories, (thread, position), false)?.ok()?.count(thread)
    }

    /// Returns a scratch copy of a thread that has these registers and this code. Its memory is that at a place, or with
    /// none, that at the end of history. Where values are only inferred, no memory is known.
    pub fn scratch(
        &mut self,
        histories: &Histories,
        place: Option<(ThreadId, Position)>,
        registers: &Registers,
        space: Arc<AddressSpace>,
    ) -> Scratch {
        let last = self.evidence.snapshots.last().and_then(|snapshot| snapshot.arrival.clone());
        let memory = match place {
            Some(place) => {
                let replayed = self.replayed(histories, place, true);
                replayed.map(|replayed| replayed.map_or_else(Source::Lost, |mut present| present.source()))
            }
            None => last.map(|state| Source::Snapshot { state, moment: Moment(0), base: 0 }),
        };
        let lost = Source::Lost(Loss { moment: Moment(0), cause: Cause::NotInSnapshot });
        Scratch::new(registers, memory.unwrap_or(lost), space, &self.evidence)
    }

    pub(super) fn engine<'a>(&'a mut self, histories: &'a Histories) -> Option<(&'a mut Engine, Sources<'a>)> {
        Some((self.engine.as_mut()?, Sources { histories, evidence: &self.evidence }))
    }

    /// Returns the replayed process at a position, or why all of it is lost. Returns `None` outside the epochs.
    ///
    /// Its memory may be read only if it `is_for_memory`.
    fn replayed<'a>(
        &'a mut self,
        histories: &'a Histories,
        (thread, position): (ThreadId, Position),
        is_for_memory: bool,
    ) -> Option<Result<Present<'a>, Loss>> {
        let (engine, sources) = self.engine(histories)?;
        engine.at(sources, place_of(histories, thread, position)?, is_for_memory)
    }

    /// Whether inference may add to what the replay knows at a position.
    ///
    /// It can go on from a replay only along the timeline of all the threads. Without that, it would not know what the
    /// replay has found untrustworthy, so it serves only where there is no replay.
    fn may_infer(&mut self, histories: &Histories, thread: ThreadId, position: Position) -> bool {
        self.timeline.is_some()
            || self.replayed(histories, (thread, position), false).is_none_or(|replayed| {
                replayed.is_err_and(|loss| matches!(loss.cause, Cause::LostTrace | Cause::Unplaced | Cause::NoOrder))
            })
    }

    /// Returns the solver's windows, with that of a position made to start from what the replay knows.
    fn inference(&mut self, histories: &Histories, thread: ThreadId, position: Position) -> &mut Windows {
        if let Self { engine: Some(engine), timeline: Some(timeline), evidence, windows, .. } = self
            && let Some((moment, _)) = timeline.locate(histories, thread, position)
        {
            windows.seed(histories, (thread, moment), |start, pages| {
                let (thread, instruction) = timeline.instruction(start)?;
                let place = Place { thread, instruction, is_after: false };
                let (present, distrusted) = engine.start_of(Sources { histories, evidence }, place)?;
                Some((present.map(|present| present.into_state(pages)), distrusted))
            });
        }
        &mut self.windows
    }

    /// Does a little of the work that questions about a position need. Returns true when there is no more.
    pub fn prepare(&mut self, histories: &Histories, thread: ThreadId, position: Position) -> bool {
        if let Some((engine, sources)) = self.engine(histories)
            && let Some(place) = place_of(histories, thread, position)
            && !engine.prepare(sources, place)
        {
            return false;
        }
        has_general_registers(&self.replayed_registers(histories, thread, position))
            || !self.may_infer(histories, thread, position)
            || self.inference(histories, thread, position).prepare(histories, thread, position)
    }

    fn replayed_registers(
        &mut self,
        histories: &Histories,
        thread: ThreadId,
        position: Position,
    ) -> RegisterFile<KnownBits> {
        match self.replayed(histories, (thread, position), false) {
            Some(Ok(present)) => present.registers(thread),
            _ => [KnownBits::UNKNOWN; Reg::COUNT],
        }
    }

    /// Returns a thread's registers that are known at a position, except for the pc.
    pub fn registers(&mut self, histories: &Histories, thread: ThreadId, position: Position) -> Registers {
        let mut registers = self.replayed_registers(histories, thread, position);
        if !has_general_registers(&registers) && self.may_infer(histories, thread, position) {
            let inferred = self.inference(histories, thread, position).registers(histories, thread, position);
            for (own, inferred) in registers.iter_mut().zip(inferred) {
                *own = own.with(inferred.within(!own.known));
            }
        }
        let mut known = to_registers(&registers);
        if let Some(cpsr) = to_cpsr(&registers)
            && let Some(history) = histories.get(thread)
            && has_no_branch_type(&mut self.cursor, history, position)
        {
            known.set(etmdb_core::aarch64::CPSR, cpsr);
        }
        known
    }

    /// Returns what is known of x30 as a return address, which may be more than [`Self::registers`] gives.
    pub fn link(&mut self, histories: &Histories, thread: ThreadId, position: Position) -> Link {
        match self.replayed_registers(histories, thread, position)[Reg::LR.index()].exact_within(Link::COMPARED) {
            Some(address) => Link::Holds(address),
            None if !self.may_infer(histories, thread, position) => Link::Lost,
            None => self.inference(histories, thread, position).link(histories, thread, position),
        }
    }

    /// Returns memory as the replay has it at a position. Returns `None` outside the epochs.
    fn replayed_memory(
        &mut self,
        histories: &Histories,
        (thread, position): (ThreadId, Position),
        location: Location,
        length: usize,
    ) -> Option<Vec<Byte>> {
        let bytes = self.replayed(histories, (thread, position), true)?.and_then(|mut present| {
            let start = address_in(&present, thread, location)?;
            Ok(present.read(start..start + length as u64))
        });
        Some(bytes.unwrap_or_else(|loss| vec![Err(loss); length]))
    }

    /// Returns the memory that a thread saw at a position. In 32-bit code only constants are known.
    pub fn read(
        &mut self,
        histories: &Histories,
        thread: ThreadId,
        position: Position,
        location: Location,
        length: usize,
    ) -> Vec<Option<u8>> {
        let mut bytes = vec![None; length];
        let constant = match (location, histories.get(thread)) {
            (Location::At(address), Some(history)) => {
                self.windows.read_constants(history, position, address, &mut bytes)
            }
            _ => 0,
        };
        if constant == length {
            return bytes;
        }
        let place = (thread, position);
        let replayed = self.replayed_memory(histories, place, location, length);
        let has_unknown = replayed.as_ref().is_none_or(|replayed| replayed[constant..].iter().any(may_be_inferred));
        if has_unknown && self.may_infer(histories, thread, position) {
            let inference = self.inference(histories, thread, position);
            inference.read(histories, place, (location, constant as u64), &mut bytes[constant..]);
        }
        for (out, byte) in bytes.iter_mut().zip(replayed.into_iter().flatten()).skip(constant) {
            if !may_be_inferred(&byte) {
                *out = byte.ok();
            }
        }
        bytes
    }

    /// Returns why a register is not known at a position, or `None` if it is.
    pub fn explain_register(
        &mut self,
        histories: &Histories,
        (thread, position): (ThreadId, Position),
        register: Register,
    ) -> Option<Explanation> {
        if self.registers(histories, thread, position).get(register).is_some() {
            return None;
        }
        let loss = match self.replayed(histories, (thread, position), false) {
            Some(Ok(present)) => {
                let mut parts = parts_of(register).into_iter().map(|part| present.register(thread, part));
                let Some(unknown) = parts.find(|part| part.constant().is_none()) else {
                    return Some(Explanation::NotFollowed);
                };
                Some(unknown.loss)
            }
            Some(Err(loss)) => Some(loss),
            None => None,
        };
        Some(self.explain(histories, (thread, position), loss))
    }

    /// Returns why a byte of memory is not known at a position, or `None` if it is.
    pub fn explain_memory(
        &mut self,
        histories: &Histories,
        (thread, position): (ThreadId, Position),
        location: Location,
    ) -> Option<Explanation> {
        if self.read(histories, thread, position, location, 1)[0].is_some() {
            return None;
        }
        let replayed = self.replayed_memory(histories, (thread, position), location, 1);
        Some(self.explain(histories, (thread, position), replayed.and_then(|bytes| bytes[0].err())))
    }

    /// Returns why nearly all is unknown at a position of an epoch, if it is.
    pub fn explain_position(
        &mut self,
        histories: &Histories,
        thread: ThreadId,
        position: Position,
    ) -> Option<Explanation> {
        let loss = self
            .replayed(histories, (thread, position), false)?
            .map_or_else(Some, |present| present.loss_of_all_memory())?;
        Some(self.explain(histories, (thread, position), Some(loss)))
    }

    /// Explains a loss that the replay has at a position, or else why there is no replay.
    fn explain(
        &self,
        histories: &Histories,
        (thread, position): (ThreadId, Position),
        loss: Option<Loss>,
    ) -> Explanation {
        let plan =
            self.engine.as_ref().zip(place_of(histories, thread, position)).and_then(|(engine, at)| engine.plan(at));
        let lost = loss.zip(plan).and_then(|(Loss { moment, cause }, plan)| {
            let race = plan.concurrency.as_ref().and_then(|concurrency| match cause {
                Cause::Race => concurrency.races.get(&moment).copied(),
                Cause::AmbiguousOrder => concurrency.doubts.get(&concurrency.piece_at(thread, position)?)?.race,
                _ => None,
            });
            if let Some(accesses) = race {
                return Some(Explanation::Race(accesses));
            }
            let (thread, position) = plan.timeline.instruction(Moment(moment.0.min(plan.timeline.end().0 - 1)))?;
            Some(Explanation::Lost { thread, position, cause })
        });
        lost.unwrap_or_else(|| Explanation::NotReplayed(Obstacle::find(histories, &self.evidence, thread)))
    }

    /// Does a little of the search of a thread's instructions between `from` and `to`, nearest first.
    ///
    /// Call it again from where it has come to: the caller can then be interrupted. Locations are those at `from`.
    pub fn search(
        &mut self,
        histories: &Histories,
        thread: ThreadId,
        (from, to): (Position, Position),
        watched: &[Watched],
        suspects: &mut Suspects,
    ) -> SearchProgress {
        if from == to {
            return SearchProgress::Reached(to);
        }
        let nearest = if to < from { from - 1 } else { from };
        self.search_replay(histories, thread, (from, to), watched, suspects)
            .or_else(|| {
                self.inference(histories, thread, nearest).search(histories, thread, (from, to), watched, suspects)
            })
            .unwrap_or(SearchProgress::Reached(to))
    }

    /// Does as [`Self::search`] does, unless the replay cannot tell what the nearest instruction touches.
    fn search_replay(
        &mut self,
        histories: &Histories,
        thread: ThreadId,
        (from, to): (Position, Position),
        watched: &[Watched],
        suspects: &mut Suspects,
    ) -> Option<SearchProgress> {
        let mut ranges = Vec::new();
        for &Watched { location, length, watch } in watched {
            let start = match location {
                Location::At(address) => address.0 & UNTAGGED,
                Location::AboveSp(_) => {
                    address_in(&self.replayed(histories, (thread, from), false)?.ok()?, thread, location).ok()?
                }
            };
            ranges.push(WatchedRange { range: start..start.saturating_add(length), watch });
        }
        let (engine, sources) = self.engine(histories)?;
        let direction = if to < from { Direction::Backward } else { Direction::Forward };
        match engine.search(sources, (thread, from.min(to)..from.max(to)), direction, &ranges) {
            Searched::Working => Some(SearchProgress::Reached(from)),
            Searched::Clear(position) => Some(SearchProgress::Reached(position)),
            Searched::Found { position, hit: Some(index), in_gap } => {
                suspects.hits_in_gaps.extend(in_gap.map(|pc| ((thread, position), pc)));
                Some(SearchProgress::Hit(position, index))
            }
            Searched::Found { position: suspect, hit: None, in_gap } => {
                let (short, beyond) = if to < from { (suspect + 1, suspect) } else { (suspect, suspect + 1) };
                if short != from {
                    return Some(SearchProgress::Reached(short));
                }
                // Once the replay has lost all memory, inference may know more than it.
                let after = engine.at(sources, Place { thread, instruction: suspect, is_after: true }, false)?;
                if after.is_ok_and(|after| after.loss_of_all_memory().is_some()) && self.timeline.is_some() {
                    return None;
                }
                suspects.add(thread, suspect, in_gap.or(self.cursor.pc(histories.get(thread)?, suspect))?);
                Some(SearchProgress::Reached(beyond))
            }
            Searched::Unknown => None,
        }
    }
}

/// Returns the place of a position, which is after an instruction only at the end of the history.
fn place_of(histories: &Histories, thread: ThreadId, position: Position) -> Option<Place> {
    let history = histories.get(thread)?;
    let is_after = position == history.end();
    (!is_after || history.has_end_stack()).then(|| Place {
        thread,
        instruction: position - u64::from(is_after),
        is_after,
    })
}

/// Whether x0 to x30 and sp are all known. Inference is then not worth its time.
fn has_general_registers(registers: &RegisterFile<KnownBits>) -> bool {
    registers[..=Reg::SP.index()].iter().all(|register| register.exact().is_some())
}

/// Whether a byte is unknown to the replay, and inference may still be trusted with it.
fn may_be_inferred(byte: &Byte) -> bool {
    byte.is_err_and(|loss| !matches!(loss.cause, Cause::Memory(Doubt::Unmapped) | Cause::UnseenWrite))
}

/// Returns the address of a location in a replayed process.
fn address_in(present: &Present<'_>, thread: ThreadId, location: Location) -> Result<u64, Loss> {
    let address = match location {
        Location::At(address) => address.0,
        Location::AboveSp(offset) => {
            let sp = present.register(thread, Reg::SP);
            sp.constant().ok_or(sp.loss)?.wrapping_add(offset)
        }
    };
    Ok(address & UNTAGGED)
}

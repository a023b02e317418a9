//! Follows a value back to where it came from: through registers to a load, from there to the last store, and so on.

use etmdb_core::{Address, Registers, ThreadId};
use etmdb_history::Position;
use etmdb_values::Location;
use etmdb_values::origin::{InstructionProbe, Operand, Transfer};

use crate::context::Recovered;
use crate::heap_log::{HeapCall, HeapEffect};
use crate::register_walk::{RegisterWalk, WalkStop};
use crate::view::View;
use crate::writes::{Doubts, Write, WriteProgress, WriteSearch};

/// How many loads and computations are followed.
const MOST_HOPS: usize = 200;
/// How many instructions one search for a store passes by inference. Replay has no limit.
pub const INFERENCE_LIMIT: u64 = 16_000_000;
/// No pointer is below the first, and none is moved by as much as the second.
const LOWEST_POINTER: u64 = 1 << 16;
const LARGEST_OFFSET: u64 = 1 << 31;

/// What has a value.
#[derive(Clone, Copy)]
pub enum Holder {
    /// A register.
    Register(Operand),
    /// The eight bytes at an address.
    Memory(Address),
}

/// The way by which a value came.
pub struct Trail {
    /// The value, if it was in a register and is known.
    pub value: Option<u64>,
    /// The loads that it came by, newest first.
    pub hops: Vec<Hop>,
    /// Whether it was made from another pointer by more than adding constants.
    pub is_derived: bool,
    /// Why the trail goes no further.
    pub end: TrailEnd,
}

/// A load on a trail, with the last write to what it read.
pub struct Hop {
    /// The place of the load.
    pub load: (ThreadId, Position),
    /// What it read.
    pub location: Location,
    /// The write, or else the position back to which there is none, with the doubts of that.
    pub write: Result<Write, (Position, Doubts)>,
    /// Whether a function only saved and restored its caller's register there.
    pub is_save: bool,
}

/// Why a trail goes no further.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TrailEnd {
    /// The instruction at this place made the value, rather than copying it.
    Made((ThreadId, Position)),
    /// This call of an allocator returned it.
    Allocated(HeapCall),
    /// The last hop is as far as it goes.
    InMemory,
    /// The instruction at this position loaded it from an address that is not known.
    UnknownAddress(Position),
    /// The kernel set its register just before this position.
    Kernel(Position),
    /// It was already in a register at this position, after a gap or at the start of history.
    Edge(Position),
    /// It came through code that is not AArch64.
    OtherCode,
    /// It goes on, and was not followed further.
    Limit,
}

/// Where the value has been followed to.
enum State {
    InRegister {
        thread: ThreadId,
        walk: RegisterWalk,
        /// Where the walk began, and the value there.
        start: (Position, Operand, Option<u64>),
    },
    /// The walk has come to the result of the call that was entered at this position.
    AtResult(Box<Self>, (ThreadId, Position)),
    InMemory {
        load: (ThreadId, Position),
        read: Transfer,
        search: WriteSearch,
    },
}

/// The search for a [`Trail`]. It is made a little at a time.
pub struct TrailSearch {
    trail: Trail,
    state: Option<State>,
    /// How many more stores are followed, other than saves.
    stores_left: usize,
    hops_left: usize,
}

impl TrailSearch {
    /// Begins to follow a value from a place, for at most so many stores.
    pub fn new(view: &mut View<'_>, place: (ThreadId, Position), holder: Holder, stores: usize) -> Self {
        let state = match holder {
            Holder::Register(holder) => in_register(view, place, holder),
            Holder::Memory(address) => in_memory(
                view,
                place,
                Transfer { location: Some(Location::At(address)), size: 8, preserves: None },
                Location::At(address),
            ),
        };
        let value = if let State::InRegister { start: (.., value), .. } = state { value } else { None };
        let trail = Trail { value, hops: Vec::new(), is_derived: false, end: TrailEnd::Limit };
        Self { trail, state: Some(state), stores_left: stores, hops_left: MOST_HOPS }
    }

    /// Follows the value a little further. Returns true when the trail has ended.
    pub fn advance(&mut self, view: &mut View<'_>) -> bool {
        let next = match self.state.take() {
            None => return true,
            Some(State::InRegister { thread, walk, start }) => self.walk(view, thread, walk, start),
            Some(State::AtResult(state, entry)) => look_up_result(view, state, entry),
            Some(State::InMemory { load, read, search }) => self.search(view, load, read, search),
        };
        match next {
            Ok(state) if self.hops_left > 0 && self.stores_left > 0 => self.state = Some(state),
            Ok(_) => self.trail.end = TrailEnd::Limit,
            Err(end) => self.trail.end = end,
        }
        self.state.is_none()
    }

    /// Follows the value to the end, and returns its trail.
    pub fn finish(mut self, view: &mut View<'_>) -> Trail {
        while !self.advance(view) {}
        self.trail
    }

    fn walk(
        &mut self,
        view: &mut View<'_>,
        thread: ThreadId,
        mut walk: RegisterWalk,
        start: (Position, Operand, Option<u64>),
    ) -> Result<State, TrailEnd> {
        let (histories, history) = (view.histories(), view.history(thread).map_err(|_| TrailEnd::OtherCode)?);
        let stop = walk.advance(view.cursor(), history);
        let (after, place) = (walk.position, (thread, walk.position - 1));
        match stop {
            WalkStop::Paused => return Ok(State::InRegister { thread, walk, start }),
            WalkStop::Result => {
                let entry = view.cx.recovered().heap.entry_of(histories, place);
                let state = State::InRegister { thread, walk, start };
                return Ok(match entry {
                    Some(entry) => State::AtResult(Box::new(state), (thread, entry)),
                    None => state,
                });
            }
            WalkStop::Kernel => return Err(TrailEnd::Kernel(after)),
            WalkStop::Edge => return Err(TrailEnd::Edge(after)),
            WalkStop::OtherCode => return Err(TrailEnd::OtherCode),
            WalkStop::Loaded(_) | WalkStop::Computed => {}
        }
        let before = view.recovered_registers(place);
        let result = walk.holder.value(&view.recovered_registers((thread, after)));
        let expected = start.2.zip(walk.offset).map(|(value, offset)| value.wrapping_sub(offset));
        if result.zip(expected).is_some_and(|(result, expected)| result != expected) {
            // Something has overwritten a register that a function had saved.
            let careful = RegisterWalk::new(start.0, start.1, false);
            return if walk.trusts_callees {
                Ok(State::InRegister { thread, walk: careful, start })
            } else {
                Err(TrailEnd::Kernel(after))
            };
        }
        self.hops_left -= 1;
        if let WalkStop::Loaded(index) = stop {
            let read = probe(view, place, &before)?.0.load(index).ok_or(TrailEnd::Made(place))?;
            let location = read.location.ok_or(TrailEnd::UnknownAddress(place.1))?;
            let is_constant =
                |address| history.space_at(place.1).is_some_and(|space| !space.bytes_at(address).is_empty());
            return match location {
                Location::At(address) if is_constant(address) => Err(TrailEnd::Made(place)),
                _ => Ok(in_memory(view, place, read, location)),
            };
        }
        let (probe, pc) = probe(view, place, &Registers::default())?;
        let (input, distance) = source_among(&probe, &before, result).ok_or(TrailEnd::Made(place))?;
        self.trail.is_derived |= distance != 0;
        walk.pass(pc, input, distance != 0 && input == walk.holder);
        Ok(State::InRegister { thread, walk, start })
    }

    fn search(
        &mut self,
        view: &mut View<'_>,
        load: (ThreadId, Position),
        read: Transfer,
        mut search: WriteSearch,
    ) -> Result<State, TrailEnd> {
        let location = read.location.ok_or(TrailEnd::UnknownAddress(load.1))?;
        let write = match search.advance(view) {
            WriteProgress::Working => return Ok(State::InMemory { load, read, search }),
            WriteProgress::Found(write) => Ok(write),
            WriteProgress::Ended(position, doubts) => Err((position, doubts)),
        };
        let store = write.as_ref().ok().filter(|write| write.in_gap.is_none());
        let source = store.and_then(|write| Some((write, copied(view, (write.thread, write.position), &read)?)));
        let is_save = source.is_some_and(|(write, (holder, is_save))| {
            let mut value = |place| holder.value(&view.recovered_registers(place));
            is_save
                && (write.doubts.is_empty()
                    || value((write.thread, write.position))
                        .is_some_and(|saved| value((load.0, load.1 + 1)) == Some(saved)))
        });
        let next = source.map(|(write, (holder, _))| ((write.thread, write.position), holder));
        self.trail.hops.push(Hop { load, location, write, is_save });
        self.stores_left -= usize::from(!is_save);
        let (place, holder) = next.ok_or(TrailEnd::InMemory)?;
        Ok(in_register(view, place, holder))
    }
}

fn in_register(view: &mut View<'_>, place: (ThreadId, Position), holder: Operand) -> State {
    let value = holder.value(&view.recovered_registers(place));
    // Only the value can show that the trust was misplaced.
    let walk = RegisterWalk::new(place.1, holder, value.is_some());
    State::InRegister { thread: place.0, walk, start: (place.1, holder, value) }
}

fn in_memory(view: &mut View<'_>, load: (ThreadId, Position), read: Transfer, location: Location) -> State {
    let search = WriteSearch::new(view, load, location, read.size).with_inference_limit(INFERENCE_LIMIT);
    State::InMemory { load, read, search }
}

/// Ends the trail if the call that was entered at a place has allocated a block, and otherwise goes on into it.
fn look_up_result(view: &mut View<'_>, state: Box<State>, entry: (ThreadId, Position)) -> Result<State, TrailEnd> {
    let histories = view.histories();
    let Recovered { values, heap, .. } = view.cx.recovered();
    let span = values.span_of(entry);
    let Some(calls) = heap.calls(values, histories, span) else { return Ok(State::AtResult(state, entry)) };
    match calls.iter().find(|call| call.place() == entry) {
        Some(call @ HeapCall { effect: HeapEffect::Allocation { .. }, .. }) => Err(TrailEnd::Allocated(*call)),
        _ => Ok(*state),
    }
}

/// Returns the instruction at a place, run on the registers that are `known`, and its address.
pub fn probe(
    view: &mut View<'_>,
    (thread, position): (ThreadId, Position),
    known: &Registers,
) -> Result<(InstructionProbe, Address), TrailEnd> {
    let history = view.history(thread).ok().filter(|history| !history.is_aarch32()).ok_or(TrailEnd::OtherCode)?;
    let pc = view.cursor().pc(history, position).ok_or(TrailEnd::OtherCode)?;
    let opcode = history.space_at(position).and_then(|space| space.word(pc)).ok_or(TrailEnd::OtherCode)?;
    Ok((InstructionProbe::new(opcode, pc, known), pc))
}

/// Returns the input that an instruction's result comes from, and how far apart they are: one that equals it, the only
/// one, or the nearest pointer.
fn source_among(probe: &InstructionProbe, before: &Registers, result: Option<u64>) -> Option<(Operand, u64)> {
    let (inputs, result) = (probe.inputs(), result?);
    if probe.is_system_call() || inputs.iter().any(|input| input.is_stack_pointer()) {
        return None;
    }
    let known = inputs.iter().filter_map(|&input| Some((input, input.value(before)?)));
    let (input, value) = known.min_by_key(|(_, value)| value.abs_diff(result))?;
    let distance = value.abs_diff(result);
    let is_extension = inputs.len() == 1 && value as u32 == result as u32;
    let is_offset = value >= LOWEST_POINTER && distance < LARGEST_OFFSET;
    if is_extension || distance == 0 && result != 0 { Some((input, 0)) } else { is_offset.then_some((input, distance)) }
}

/// Returns the register that the store at a place copied whole to where `read` is, and whether it only saved it for a
/// caller.
fn copied(view: &mut View<'_>, place: (ThreadId, Position), read: &Transfer) -> Option<(Operand, bool)> {
    let registers = view.recovered_registers(place);
    let stores: Vec<_> = probe(view, place, &registers).ok()?.0.stores().collect();
    let is_whole = |store: &Transfer| {
        store.size == read.size
            && match (store.location, read.location) {
                (Some(Location::At(written)), Some(Location::At(loaded))) => written == loaded,
                // Offsets from sp at two positions cannot be compared, but a single store can only be this one.
                _ => stores.len() == 1 || store.preserves.is_some() && store.preserves == read.preserves,
            }
    };
    let index = stores.iter().position(is_whole)?;
    let is_save = read.preserves.is_some() && stores[index].preserves == read.preserves;
    Some((probe(view, place, &Registers::default()).ok()?.0.stored(index)?, is_save))
}

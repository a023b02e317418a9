//! The activations on a thread's stack, by the calls in the trace.

use std::sync::Arc;

use etmdb_core::Address;
use etmdb_history::{Cursor, FrameKind, History, Position};
use etmdb_image::AddressSpace;
use serde::Serialize;

use super::activations::HANDLER_FRAME;
use super::place::Place;

/// How many frames to name for each thread, and for each store.
const FEW_FRAMES: usize = 8;

/// What shows that a frame is on the stack.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FrameSource {
    /// The thread stopped in it.
    Stop,
    /// The trace has the call that made it.
    Trace,
    /// It left by a return that did not go to its caller, and led to the frames inside it.
    StrayReturn,
    /// The core's stack has it, beyond the frames that the trace shows.
    Core,
}

/// One activation on the stack.
pub struct Level {
    /// The address at which it goes on. `None` for the frame that the kernel makes for a handler.
    pub pc: Option<Address>,
    /// Whether `pc` follows a call, so that the frame is at the instruction before.
    is_after_call: bool,
    pub space: Arc<AddressSpace>,
    pub source: FrameSource,
    /// A position at which the trace shows it, and its depth there.
    pub seen: Option<(Position, usize)>,
}

impl Level {
    /// Returns an address within the instruction at which this level stands.
    pub fn site(&self) -> Option<Address> {
        self.pc.map(|pc| pc - u64::from(self.is_after_call))
    }

    /// Returns the functions that are inlined here, innermost first, and then its own.
    pub fn places(&self) -> Vec<Place> {
        match self.site() {
            Some(site) => Place::all(&self.space, site).map(|place| Place { address: self.pc, ..place }).collect(),
            None => vec![Place { function: Some(HANDLER_FRAME.into()), ..Place::default() }],
        }
    }
}

/// Returns the stack that the trace shows at a position. `source` is that of its innermost frame.
pub fn levels_at(cursor: &mut Cursor, history: &History, position: Position, source: FrameSource) -> Vec<Level> {
    let (pc, stack) = (cursor.pc(history, position), cursor.stack(history, position));
    let (Some(pc), Some(stack), Some(space)) = (pc, stack, history.space_at(position)) else { return Vec::new() };
    let callers = stack.frames.iter().map_while(|frame| match frame.kind {
        FrameKind::Call(next) => Some(level(Some(next), true, space, FrameSource::Trace)),
        FrameKind::Handler(_) => Some(level(None, false, space, FrameSource::Trace)),
        FrameKind::Interrupted(pc) => Some(level(Some(pc?), false, space, FrameSource::Trace)),
    });
    let all = [level(Some(pc), false, space, source)].into_iter().chain(callers);
    all.zip((0..=stack.frames.len()).rev())
        .map(|(level, depth)| Level { seen: Some((position, depth)), ..level })
        .collect()
}

pub fn level(pc: Option<Address>, is_after_call: bool, space: &Arc<AddressSpace>, source: FrameSource) -> Level {
    Level { pc, is_after_call, space: space.clone(), source, seen: None }
}

/// Returns the innermost few places of a stack that are wanted, and none outside `main`.
pub fn few_places(levels: &[Level], is_wanted: impl Fn(&Place) -> bool) -> Vec<Place> {
    let mut places: Vec<_> = levels.iter().flat_map(Level::places).filter(is_wanted).take(FEW_FRAMES).collect();
    let main = places.iter().position(|place| place.function.as_deref() == Some("main"));
    places.truncate(main.map_or(FEW_FRAMES, |index| index + 1));
    places
}

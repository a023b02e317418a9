//! The calls of the allocators in each span of the history, found on demand.

use std::collections::BTreeMap;
use std::rc::Rc;

use etmdb_core::{Address, ThreadId};
use etmdb_history::{Cursor, Direction, Histories, Position};
use etmdb_values::{Invocation, Location, Spied, Values, invocations};

use crate::allocators::Allocator;

/// How many calls are kept for later questions. They take about 128 MiB.
const MOST_KEPT: usize = 1 << 21;
/// The bits of a pointer that are not a tag.
const ADDRESS_BITS: u64 = (1 << 56) - 1;

/// One call of an allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeapCall {
    /// The thread that made it.
    pub thread: ThreadId,
    /// The position of the function's first instruction.
    pub entry: Position,
    /// The position of the caller's next instruction, if the history has the return.
    pub returned: Option<Position>,
    /// What it did.
    pub effect: HeapEffect,
}

/// What a call of an allocator did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapEffect {
    /// It gave a block.
    Allocation {
        /// The block's address.
        start: Address,
        /// The size that was asked for.
        size: u64,
        /// The block that it was given to resize. That is released, unless it is the same.
        replaces: Option<Address>,
    },
    /// It was given this block to release.
    Release(Address),
    /// It did nothing, or has not returned.
    Nothing,
    /// Its values are not known. A gap that may hide calls counts as one.
    Unknown,
}

impl HeapCall {
    /// Returns where it began.
    pub fn place(&self) -> (ThreadId, Position) {
        (self.thread, self.entry)
    }
}

/// The allocators' calls, for one set of [`Values`].
#[derive(Default)]
pub(crate) struct HeapLog {
    allocators: Option<(BTreeMap<Address, Allocator>, Spied)>,
    spans: BTreeMap<usize, Rc<[HeapCall]>>,
    kept: usize,
    cursor: Cursor,
}

impl HeapLog {
    fn allocators(&mut self, histories: &Histories) -> &(BTreeMap<Address, Allocator>, Spied) {
        self.allocators.get_or_insert_with(|| {
            let has_values = histories.iter().filter(|(_, history)| !history.is_aarch32());
            let all = Allocator::all_in(
                has_values.flat_map(|(_, history)| history.spaces()).flat_map(|space| space.modules()),
            );
            let releases = all.iter().filter(|(_, function)| **function == Allocator::Release);
            let spied =
                Spied { entries: all.keys().copied().collect(), without_result: releases.map(|(&at, _)| at).collect() };
            (all, spied)
        })
    }

    /// Whether the code has any allocator that is known.
    pub fn has_allocator(&mut self, histories: &Histories) -> bool {
        !self.allocators(histories).0.is_empty()
    }

    /// Returns the position at which an allocator was entered, if the innermost activation at a place is of one.
    pub fn entry_of(&mut self, histories: &Histories, (thread, position): (ThreadId, Position)) -> Option<Position> {
        // A lazy binding runs the loader first, which may allocate.
        const MOST_ENTRIES: usize = 8;
        let entries = self.allocators(histories).1.entries.clone();
        let (history, cursor) = (histories.get(thread)?, &mut self.cursor);
        let (mut at, depth) = (cursor.call_of(history, position)?, cursor.depth(history, position));
        for _ in 0..MOST_ENTRIES {
            at = cursor.find(history, at + 1..position + 1, Direction::Forward, &entries)?;
            if cursor.depth(history, at) == depth {
                return Some(at);
            }
        }
        None
    }

    /// Does a little of the search for the calls in a span, and returns them in order once that is done.
    pub fn calls(&mut self, values: &mut Values, histories: &Histories, span: usize) -> Option<Rc<[HeapCall]>> {
        if let Some(calls) = self.spans.get(&span) {
            return Some(calls.clone());
        }
        let (functions, spied) = self.allocators(histories);
        let found = if functions.is_empty() { Vec::new() } else { invocations(values, histories, span, spied)? };
        let describe = |call: &Invocation| {
            let effect = call.function.and_then(|function| effect(values, histories, functions[&function], call));
            HeapCall {
                thread: call.thread,
                entry: call.entry,
                returned: call.returned,
                effect: effect.unwrap_or(HeapEffect::Unknown),
            }
        };
        let calls: Rc<[_]> = found.iter().map(describe).collect();
        if self.kept + calls.len() <= MOST_KEPT {
            self.kept += calls.len();
            self.spans.insert(span, calls.clone());
        }
        Some(calls)
    }
}

/// Returns what a call did, if the values that say so are known.
fn effect(values: &mut Values, histories: &Histories, function: Allocator, call: &Invocation) -> Option<HeapEffect> {
    let block = |pointer: u64| (pointer != 0).then_some(Address(pointer & ADDRESS_BITS));
    let release = || Some(block(call.arguments[0]?).map_or(HeapEffect::Nothing, HeapEffect::Release));
    let (pointer, size, replaces) = match (function, call.returned) {
        (Allocator::Release, _) | (Allocator::Reallocate(_), None) => return release(),
        (_, None) => return Some(HeapEffect::Nothing),
        (Allocator::Allocate(size), _) => (call.result?, size, None),
        (Allocator::Reallocate(size), _) if call.result? == 0 && size.of(&call.arguments)? == 0 => return release(),
        (Allocator::Reallocate(size), _) => (call.result?, size, block(call.arguments[0]?)),
        (Allocator::AllocateInto(_), _) if call.result? as u32 != 0 => return Some(HeapEffect::Nothing),
        (Allocator::AllocateInto(size), Some(returned)) => {
            let bytes = values.read(histories, call.thread, returned, Location::At(Address(call.arguments[0]?)), 8);
            (bytes.into_iter().rev().try_fold(0, |word, byte| Some(word << 8 | u64::from(byte?)))?, size, None)
        }
    };
    let Some(start) = block(pointer) else { return Some(HeapEffect::Nothing) };
    Some(HeapEffect::Allocation { start, size: size.of(&call.arguments)?, replaces })
}

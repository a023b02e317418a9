//! A stretch of history as nested calls, each from its first instruction to its last.

use std::ops::Range;
use std::sync::Arc;

use etmdb_core::Address;
use etmdb_decode::Exit;
use etmdb_history::{Cursor, FrameId, FrameKind, History, Position, Stack};
use etmdb_image::AddressSpace;

/// One run of a function, with all that it calls. A jump to another function ends it, and begins another.
pub struct Activation {
    pub positions: Range<Position>,
    /// How many frames are outside it, of those that the trace shows.
    pub depth: usize,
    /// The address at its first position. `None` for the frame that the kernel makes for a handler.
    pub address: Option<Address>,
    pub space: Arc<AddressSpace>,
    /// Whether it began at its first position, rather than before the stretch or in a gap.
    pub has_start: bool,
    /// Whether it ended at its last position, rather than after the stretch or in a gap.
    pub has_end: bool,
}

/// The name of a frame that has no address, as GDB writes it.
pub const HANDLER_FRAME: &str = "<signal handler called>";

impl Activation {
    pub fn name(&self) -> Option<String> {
        let Some(address) = self.address else { return Some(HANDLER_FRAME.into()) };
        self.space.function(address).map(|function| function.name().into_owned())
    }
}

/// Returns the instruction at which each caller stands, innermost first.
pub fn call_sites<'a>(stack: &'a Stack, space: &'a AddressSpace) -> impl Iterator<Item = Option<Address>> + 'a {
    stack.frames.iter().map(|frame| match frame.kind {
        FrameKind::Call(next) => Some(frame.isa.call_before(space, next).map_or(next - 1, |(call, _)| call)),
        FrameKind::Interrupted(pc) => pc,
        FrameKind::Handler(_) => None,
    })
}

/// Returns the activations of these positions in the order in which they began, so each comes before its callees.
pub fn activations(cursor: &mut Cursor, history: &History, positions: Range<Position>) -> Vec<Activation> {
    let mut builder = ActivationBuilder::default();
    let mut from = positions.start;
    while from < positions.end {
        let Some((stack, here)) = cursor.stack(history, from).zip(cursor.instruction(history, from)) else { break };
        let is_seamless = from > positions.start && history.gaps_between(from - 1, from).next().is_none();
        let sites: Vec<_> = [Some(here.address)].into_iter().chain(call_sites(&stack, &here.space)).collect();
        builder.match_stack(from, stack.root, &sites, &here.space, is_seamless);

        // Calls and returns are followed here. Anything else that changes the stack goes round again.
        let end = history.gaps_between(from, positions.end).next().map_or(positions.end, |(after, _)| after);
        let mut expected = stack.frames.len();
        let stopped = cursor.runs_in(history, from..end, |visit| {
            if visit.depth != expected as u64 && visit.position > from {
                return Err(visit.position);
            }
            builder.arrive(visit.position, expected, visit.run.start, visit.space);
            match visit.run.exit {
                Exit::Call => expected += 1,
                Exit::Return => expected = expected.wrapping_sub(1),
                _ => {}
            }
            Ok(())
        });
        from = stopped.err().unwrap_or(end);
    }
    builder.close(0, positions.end, false);
    builder.all
}

/// Collects activations while a history is walked forward.
#[derive(Default)]
struct ActivationBuilder {
    all: Vec<Activation>,
    /// The activations under way, outermost first, as indexes into `all` with the bounds of their functions.
    open: Vec<(usize, Option<Range<Address>>)>,
    /// The root of the call stack that `open` belongs to.
    root: Option<FrameId>,
}

impl ActivationBuilder {
    /// Ends the activations at this depth and deeper.
    fn close(&mut self, depth: usize, at: Position, has_end: bool) {
        for (index, _) in self.open.drain(depth.min(self.open.len())..) {
            self.all[index].positions.end = at;
            self.all[index].has_end = has_end;
        }
    }

    fn begin(&mut self, at: Position, address: Option<Address>, space: &Arc<AddressSpace>, has_start: bool) {
        let depth = self.open.len();
        self.open.push((self.all.len(), address.and_then(|address| space.function_bounds(address))));
        self.all.push(Activation {
            positions: at..at,
            depth,
            address,
            space: space.clone(),
            has_start,
            has_end: false,
        });
    }

    /// Returns whether the activation under way at this depth is of the function at `address`.
    fn is_open(&self, depth: usize, address: Option<Address>, space: &AddressSpace) -> bool {
        self.open.get(depth).is_some_and(|(index, function)| match (function, address) {
            (Some(function), Some(address)) => function.contains(&address),
            (None, Some(address)) => self.all[*index].address.is_some() && space.function_bounds(address).is_none(),
            (_, None) => self.all[*index].address.is_none(),
        })
    }

    /// Notes that execution has reached an address at this depth.
    fn arrive(&mut self, at: Position, depth: usize, address: Address, space: &Arc<AddressSpace>) {
        // A handler returns into the kernel's frame, whose address is known only then.
        let is_trampoline = self.is_open(depth, None, space);
        if is_trampoline || self.is_open(depth, Some(address), space) {
            return self.close(depth + 1, at, true);
        }
        let is_return = depth + 1 < self.open.len();
        self.close(depth, at, true);
        self.begin(at, Some(address), space, !is_return);
    }

    /// Keeps the activations that are still on the stack, and begins the others. `sites` has the innermost first.
    fn match_stack(
        &mut self,
        at: Position,
        root: FrameId,
        sites: &[Option<Address>],
        space: &Arc<AddressSpace>,
        is_seamless: bool,
    ) {
        let is_same_stack = self.root == Some(root);
        self.root = Some(root);
        let outermost_first = sites.iter().rev().copied();
        let goes_on = |&(depth, site): &(usize, _)| is_same_stack && self.is_open(depth, site, space);
        let kept = outermost_first.clone().enumerate().take_while(goes_on).count();
        let is_seen = is_seamless && is_same_stack;
        self.close(kept, at, is_seen);
        for site in outermost_first.skip(kept) {
            self.begin(at, site, space, is_seen);
        }
    }
}

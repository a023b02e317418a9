//! Finds the hits of breakpoints in the past, and passes over those whose conditions are false.
//!
//! Values are cheap only in forward order. So history is taken in spans, each longer than the last, and the hits in a
//! span are judged from its start whichever way the move goes.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::ops::Range;
use std::time::{Duration, Instant};

use etmdb_core::{Address, Register, ThreadId, ThreadState};
use etmdb_history::{Direction, History, Position};
use etmdb_values::Probe;

use crate::view::View;

/// How many times as long as the last one each span is. The first is one hit, so that a near stop is found at once.
const GROWTH: u64 = 8;
/// How long hits are judged before the search can be interrupted.
const PATIENCE: Duration = Duration::from_millis(10);

/// The search of one move for the breakpoint at which it stops.
pub(crate) struct HitSearch {
    /// The addresses of the breakpoints, sorted.
    sites: Vec<Address>,
    direction: Direction,
    /// The last span of each thread.
    spans: BTreeMap<ThreadId, Span>,
    /// How many instructions the next span has, at most.
    length: u64,
}

/// A part of one slice of a history, whose hits are being judged.
struct Span {
    /// Where the search was when it came to this span.
    from: Position,
    /// The span's last position, in the direction of the move.
    far: Position,
    /// The hits that have yet to be judged, oldest first, each with its pc.
    hits: VecDeque<(Position, Address)>,
    /// The judged hit nearest to `from` that is a stop.
    stop: Option<Position>,
}

impl HitSearch {
    /// Takes the client's breakpoints, for a move in this direction.
    pub fn new(view: &View<'_>, direction: Direction) -> Self {
        Self { sites: view.breakpoints().sites(), direction, spans: BTreeMap::new(), length: 1 }
    }

    pub fn has_site(&self, pc: Address) -> bool {
        self.sites.binary_search(&pc).is_ok()
    }

    /// Searches at most one slice for the nearest stop beyond `from`. Returns it, or else the position up to which
    /// there is none, which may be `from`. Call again from there, or from any position short of there.
    pub fn search(
        &mut self,
        view: &mut View<'_>,
        (thread, history): (ThreadId, &History),
        from: Position,
    ) -> Result<Position, Position> {
        let mut span = match self.spans.remove(&thread) {
            Some(span) if span.lies_beyond(from) => span,
            _ => {
                let nearest = view.cursor().search(history, from, self.direction, &self.sites)?;
                if !view.breakpoints().has_conditions() || nearest == history.last() {
                    return Ok(nearest);
                }
                self.next_span(view, history, from, nearest)
            }
        };
        let is_judged = span.judge(view, thread, self.direction);
        let found = if is_judged { span.stop.ok_or(span.far) } else { Err(from) };
        self.spans.insert(thread, span);
        found
    }

    /// Returns the span that begins at the `nearest` hit beyond `from`.
    fn next_span(&mut self, view: &mut View<'_>, history: &History, from: Position, nearest: Position) -> Span {
        // A search for nothing comes to the end of the slice.
        let (Ok(edge) | Err(edge)) = view.cursor().search(history, from, self.direction, &[]);
        let far = match self.direction {
            Direction::Forward => edge.min(nearest + (self.length - 1)),
            Direction::Backward => edge.max(nearest - (self.length - 1)),
        };
        self.length = self.length.saturating_mul(GROWTH);
        Span { from, far, hits: self.hits_in(view, history, far.min(nearest)..far.max(nearest) + 1), stop: None }
    }

    fn hits_in(&self, view: &mut View<'_>, history: &History, span: Range<Position>) -> VecDeque<(Position, Address)> {
        let mut hits = VecDeque::new();
        let Ok(()) = view.cursor().runs_in::<Infallible>(history, span, |visit| {
            let later = &self.sites[self.sites.partition_point(|&site| site < visit.run.start)..];
            for &site in later.iter().take_while(|&&site| site < visit.run.end) {
                if let Some(index) = visit.run.index_of(visit.space, site) {
                    hits.push_back((visit.position + u64::from(index), site));
                }
            }
            Ok(())
        });
        hits
    }
}

impl Span {
    /// Whether a search that has come to a position has yet to reach what this span answers.
    fn lies_beyond(&self, position: Position) -> bool {
        let end = self.stop.unwrap_or(self.far);
        position != end && (self.from.min(end)..=self.from.max(end)).contains(&position)
    }

    /// Judges hits for a moment. Returns true once none is left that could change the answer.
    fn judge(&mut self, view: &mut View<'_>, thread: ThreadId, direction: Direction) -> bool {
        let deadline = Instant::now() + PATIENCE;
        let (breakpoints, histories) = (view.breakpoints(), view.histories());
        let (pc_register, has_true_memory) = (view.architecture().pc(), !view.shows_present_memory);
        let has_registers = view.has_values();
        let values = view.values();
        while let Some(&(position, pc)) = self.hits.front() {
            let probe = Probe::new(values, histories, (thread, position));
            let mut state = PastState { probe, pc: (pc_register, pc), has_registers, has_true_memory };
            let may_stop = breakpoints.may_stop(pc, &mut state);
            if state.probe.is_early() {
                return false;
            }
            self.hits.pop_front();
            if may_stop {
                self.stop = Some(position);
                if direction == Direction::Forward {
                    self.hits.clear();
                }
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        self.hits.is_empty()
    }
}

/// What a condition may read at a hit in the past.
struct PastState<'a> {
    probe: Probe<'a>,
    pc: (Register, Address),
    has_registers: bool,
    /// Whether the client is shown the memory of the past. If it has asked for today's, it must judge by itself.
    has_true_memory: bool,
}

impl ThreadState for PastState<'_> {
    fn register(&mut self, register: Register) -> Option<u64> {
        match self.pc {
            (pc_register, pc) if register == pc_register => Some(pc.0),
            _ if self.has_registers => self.probe.register(register),
            _ => None,
        }
    }

    fn read(&mut self, address: Address, buffer: &mut [u8]) -> bool {
        self.has_true_memory && self.probe.read(address, buffer)
    }

    fn is_unmapped(&mut self, address: Address) -> bool {
        self.has_true_memory && self.probe.is_unmapped(address)
    }
}

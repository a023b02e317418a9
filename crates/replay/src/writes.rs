//! Finds the writes to some memory in any thread, newest first.

use etmdb_core::{Address, ThreadId, Watch};
use etmdb_history::Position;
use etmdb_values::{Location, SearchProgress, Suspects, Watched, may_hide_instructions};

use crate::view::View;

/// An instruction or a system call that wrote to the memory.
#[derive(Clone, Debug)]
pub struct Write {
    /// The thread that made it.
    pub thread: ThreadId,
    /// The position of the instruction, or of the last one before the gap in which it ran.
    pub position: Position,
    /// The instruction's address, if it ran in that gap.
    pub in_gap: Option<Address>,
    /// The memory before it, if all of that is known.
    pub old: Option<Vec<u8>>,
    /// The memory after it, likewise.
    pub new: Option<Vec<u8>>,
    /// What may have written there after it.
    pub doubts: Doubts,
}

/// What may have written to the memory, in the time that a search has passed.
#[derive(Clone, Debug, Default)]
pub struct Doubts {
    /// How many instructions with unknown addresses may have.
    pub suspects: u64,
    /// Whether code that ran in a gap may have.
    pub has_gap: bool,
    /// Whether a thread that was not traced may have.
    pub has_hidden_threads: bool,
    /// The writes of other threads, which may have come earlier or later.
    pub rivals: Vec<(ThreadId, Position)>,
    /// Whether the write that was found may itself have come after the start of the search.
    pub may_be_later: bool,
}

impl Doubts {
    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.suspects == 0 && !self.has_gap && !self.has_hidden_threads && self.rivals.is_empty() && !self.may_be_later
    }
}

/// What a moment's work on a [`WriteSearch`] has come to.
pub enum WriteProgress {
    /// There is nothing to show yet.
    Working,
    /// This is the next write. The search can go on to earlier ones.
    Found(Write),
    /// There are no more back to this position of the first thread, but for these doubts.
    Ended(Position, Doubts),
}

/// One thread's part of the search.
struct Lane {
    thread: ThreadId,
    /// The position at which the last write was reported, or else the start.
    from: Position,
    /// There is no write from here to there.
    at: Position,
    /// Whether the instruction before `at` is a write.
    has_hit: bool,
    is_over: bool,
}

/// A search for the writes before a place. It is made a little at a time, and moves no thread.
pub struct WriteSearch {
    start: (ThreadId, Position),
    watched: Watched,
    /// The lanes, with that of the start first.
    lanes: Vec<Lane>,
    suspects: Suspects,
    inference_limit: u64,
    has_found: bool,
}

impl WriteSearch {
    /// The most bytes whose values a [`Write`] has.
    const LONGEST_VALUE: u64 = 1 << 16;

    /// Begins a search back from a place. An offset from sp is followed only in that thread, and not far.
    pub fn new(view: &mut View<'_>, start: (ThreadId, Position), location: Location, length: u64) -> Self {
        let others = view.histories().iter().map(|(thread, _)| thread).filter(|&thread| thread != start.0);
        let (order, mut lanes) = (view.order(), Vec::new());
        for thread in [start.0].into_iter().chain(others.filter(|_| matches!(location, Location::At(_)))) {
            if let Some((history, at)) = view.history(thread).ok().zip(order.first_after(thread, start)) {
                lanes.push(Lane { thread, from: at, at, has_hit: false, is_over: at <= history.first() });
            }
        }
        let watched = Watched { location, length, watch: Watch::Write };
        Self { start, watched, lanes, suspects: Suspects::default(), inference_limit: u64::MAX, has_found: false }
    }

    /// Returns a search that ends once it has passed so many instructions by inference, which is slow.
    pub fn with_inference_limit(self, inference_limit: u64) -> Self {
        Self { inference_limit, ..self }
    }

    /// Searches a little further.
    pub fn advance(&mut self, view: &mut View<'_>) -> WriteProgress {
        let order = view.order();
        let time = |lane: &Lane| order.time((lane.thread, lane.at - 1));
        // Of lanes with equal times, the first is taken.
        let latest = |has_hit| {
            let lanes =
                self.lanes.iter().enumerate().rev().filter(|(_, lane)| !lane.is_over && lane.has_hit == has_hit);
            lanes.max_by_key(|(_, lane)| *time(lane).end()).map(|(index, _)| index)
        };
        let (best, open) = (latest(true), latest(false));
        let may_be_later =
            |&open: &usize| best.is_none_or(|best| time(&self.lanes[open]).end() >= time(&self.lanes[best]).start());
        if let Some(open) = open.filter(may_be_later).filter(|_| self.suspects.inferred() < self.inference_limit) {
            self.search(view, open);
            return WriteProgress::Working;
        }
        match best {
            Some(best) => self.take_hit(view, best).map_or(WriteProgress::Working, WriteProgress::Found),
            None => WriteProgress::Ended(self.lanes.first().map_or(self.start.1, |lane| lane.at), self.doubts(view)),
        }
    }

    fn search(&mut self, view: &mut View<'_>, index: usize) {
        let (lane, histories) = (&mut self.lanes[index], view.histories());
        let first = histories.get(lane.thread).map_or(lane.at, |history| history.first());
        match view.values().search(histories, lane.thread, (lane.at, first), &[self.watched], &mut self.suspects) {
            SearchProgress::Hit(position, _) => {
                lane.at = position + 1;
                lane.has_hit = true;
            }
            SearchProgress::Reached(position) => {
                lane.at = position;
                // An offset from sp means something else at any other position.
                lane.is_over = position <= first
                    || position != self.start.1 && matches!(self.watched.location, Location::AboveSp(_));
            }
        }
    }

    /// Returns the write that a lane has come to, unless its value shows that it came after the start.
    fn take_hit(&mut self, view: &mut View<'_>, index: usize) -> Option<Write> {
        let (order, mut doubts) = (view.order(), self.doubts(view));
        let (thread, position) = (self.lanes[index].thread, self.lanes[index].at - 1);
        let is_over =
            !matches!(self.watched.location, Location::At(_)) || view.history(thread).ok()?.first() >= position;
        self.lanes[index] = Lane { thread, from: position, at: position, has_hit: false, is_over };
        let hits = self.lanes.iter().filter(|lane| lane.has_hit).map(|lane| (lane.thread, lane.at - 1));
        doubts.rivals = hits.filter(|&hit| order.is_before(hit, (thread, position)).is_none()).collect();
        let [old, new] = [position, position + 1].map(|position| self.value(view, (thread, position)));
        if !self.has_found && order.is_before((thread, position), self.start).is_none() {
            match new.as_ref().zip(self.value(view, self.start)) {
                Some((new, now)) if *new != now => return None,
                Some(_) => {}
                None => doubts.may_be_later = true,
            }
        }
        let in_gap = self.suspects.hit_in_gap(thread, position);
        self.has_found = true;
        self.suspects.forget_passed();
        Some(Write { thread, position, in_gap, old, new, doubts })
    }

    fn value(&self, view: &mut View<'_>, (thread, position): (ThreadId, Position)) -> Option<Vec<u8>> {
        let (histories, Watched { location, length, .. }) = (view.histories(), self.watched);
        if length > Self::LONGEST_VALUE || matches!(location, Location::AboveSp(_)) {
            return None;
        }
        view.values().read(histories, thread, position, location, length as usize).into_iter().collect()
    }

    fn doubts(&self, view: &mut View<'_>) -> Doubts {
        let has_passed_gap = |lane: &Lane| {
            let mut gaps =
                view.history(lane.thread).into_iter().flat_map(|history| history.gaps_between(lane.at, lane.from));
            gaps.any(|(_, causes)| causes.iter().any(may_hide_instructions))
        };
        Doubts {
            suspects: self.suspects.total(),
            // A replay runs through gaps, and inference does not.
            has_gap: self.suspects.inferred() > 0 && self.lanes.iter().any(has_passed_gap),
            has_hidden_threads: view.values().has_hidden_threads(),
            ..Doubts::default()
        }
    }
}

//! Solves the windows of one timeline, carrying states to each from the snapshots on either side.
//!
//! Windows lie on a grid that is counted back from the snapshot that ends their interval. Each also runs a lead of
//! earlier instructions:
//!
//! ```text
//! snapshot ... forward checkpoint | lead | answered span | backward checkpoint ... snapshot
//! ```

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use etmdb_capture::EVERYWHERE;
use etmdb_core::ThreadId;
use etmdb_history::History;
use rangemap::RangeSet;

use super::context::{Goal, SolverContext};
use super::hazards::{Hazards, WindowScope};
use super::problem::WindowProblem;
use super::window::Window;
use crate::algebra::{KnownBits, Value, Word};
use crate::evidence::{Evidence, Interval, Intervals};
use crate::interpreter::Time;
use crate::path::{Moment, Timeline, executed_ranges};
use crate::semantics::{Reg, RegisterFile};
use crate::state::{Checkpoints, State};

/// How many instructions a window answers for.
pub const WINDOW: u64 = 49_152;
/// How many more it runs first, so that its first ones have a past too.
const LEAD: u64 = 16_384;
/// How far a state is carried backward for one window. Little is left of it by then.
const BACKWARD_REACH: u64 = 4 * WINDOW;

/// The solver of one timeline, with the states that it has reached between snapshots.
pub struct Solver {
    pub timeline: Rc<Timeline>,
    /// The only thread, unless the timeline has them all.
    pub thread: Option<ThreadId>,
    intervals: Intervals,
    /// The memory that a replay has found to be written unseen, by the start of its interval.
    distrusted: BTreeMap<Moment, RangeSet<u64>>,
    /// The states that have been carried forward from a snapshot.
    forward: Checkpoints<State>,
    /// The states that have been carried backward from a snapshot.
    backward: Checkpoints<State>,
    hazards: Hazards,
}

impl Solver {
    pub fn new(timeline: Rc<Timeline>, thread: Option<ThreadId>, evidence: &Evidence) -> Self {
        Self {
            intervals: Intervals::new(&timeline, evidence),
            timeline,
            thread,
            distrusted: BTreeMap::new(),
            forward: Checkpoints::default(),
            backward: Checkpoints::default(),
            hazards: Hazards::default(),
        }
    }

    /// Returns the moments that the window which holds `moment` answers for. Windows are counted back from the next
    /// snapshot.
    pub fn answered_span(&self, evidence: &Evidence, moment: Moment) -> Range<Moment> {
        let span = self.intervals.at(evidence, moment).span;
        let end = span.end.0 - (span.end.0 - moment.0 - 1) / WINDOW * WINDOW;
        Moment(end.saturating_sub(WINDOW)).max(span.start)..Moment(end)
    }

    /// Returns all the moments that a window runs: its lead, and those that it answers for.
    fn with_lead(interval: &Interval<'_>, answered: &Range<Moment>) -> Range<Moment> {
        Moment(answered.start.0.saturating_sub(LEAD)).max(interval.span.start)..answered.end
    }

    /// Returns the first moment that is run for the window which holds `moment`.
    pub fn window_start(&self, evidence: &Evidence, moment: Moment) -> Moment {
        Self::with_lead(&self.intervals.at(evidence, moment), &self.answered_span(evidence, moment)).start
    }

    /// Takes from a replay the state at a window's start, and the memory that is not to be trusted in its interval.
    pub fn seed(&mut self, cx: &SolverContext<'_>, start: Moment, state: State, distrusted: RangeSet<u64>) {
        self.forward.insert(start, state, start, || cx.page_counter.bytes());
        self.distrusted.insert(self.intervals.at(cx.evidence, start).span.start, distrusted);
    }

    /// Returns the latest state up to `target` to go forward from, with its moment, if it is within `reach`
    /// instructions.
    ///
    /// The snapshot at the start of the interval serves where no checkpoint does.
    fn nearest_checkpoint(
        &mut self,
        cx: &mut SolverContext<'_>,
        interval: &Interval<'_>,
        target: Moment,
        reach: u64,
    ) -> Option<(Moment, State)> {
        let start = interval.span.start;
        let kept = self.forward.within(start..=target).next_back().map(|(at, state)| (at, state.clone()));
        // Where other threads write unseen, a state is of no use a moment later.
        let reach = if self.may_other_threads_run(cx, interval) { 0 } else { reach };
        let from = kept.as_ref().map_or(start, |(at, _)| *at);
        if target.0 - from.0 > reach {
            return None;
        }
        if kept.is_some() {
            return kept;
        }
        let state = cx.reader.departure_state(cx.histories, &self.timeline, start, interval.first?, cx.page_counter)?;
        Some((start, state))
    }

    /// Carries the state one window nearer to that of `moment`. Returns false if there is nothing to do.
    pub fn advance(&mut self, cx: &mut SolverContext<'_>, moment: Moment, reach: u64) -> bool {
        let interval = self.intervals.at(cx.evidence, moment);
        let target = self.window_start(cx.evidence, moment);
        let Some((from, state)) = self.nearest_checkpoint(cx, &interval, target, reach) else { return false };
        if from >= target {
            return false;
        }
        // On the grid of the windows' starts, so that each checkpoint serves one of them.
        let to = Moment(target.0 - (target.0 - from.0 - 1) / WINDOW * WINDOW);
        let window = self.solve(cx, &interval, from..to, Some(state), None, Goal::Stores);
        self.forward.insert(to, window.into_last_state(), target, || cx.page_counter.bytes());
        true
    }

    /// Solves the window that holds a moment, and returns it with the goal that it meets. Call [`Self::advance`] first.
    pub fn window(&mut self, cx: &mut SolverContext<'_>, moment: Moment, goal: Goal) -> (Rc<Window>, Goal) {
        let (interval, answered) = (self.intervals.at(cx.evidence, moment), self.answered_span(cx.evidence, moment));
        let span = Self::with_lead(&interval, &answered);
        if goal == Goal::Stores
            && let Some((_, entry)) = self.nearest_checkpoint(cx, &interval, span.start, 0)
        {
            let window = self.solve(cx, &interval, span, Some(entry), None, goal);
            if !window.has_unresolved_stores() {
                return (Rc::new(window), goal);
            }
        }
        (Rc::new(self.solve_backward(cx, &interval, answered)), Goal::Values)
    }

    /// Returns a thread's registers before an instruction, as far as the few instructions before it show them.
    pub fn registers_from_nearby_code(
        &mut self,
        cx: &mut SolverContext<'_>,
        thread: ThreadId,
        moment: Moment,
    ) -> RegisterFile<KnownBits> {
        const LENGTH: u64 = 512;
        let interval = self.intervals.at(cx.evidence, moment);
        let start = Moment(moment.0.saturating_sub(LENGTH)).max(interval.span.start);
        let window = self.solve(cx, &interval, start..Moment(moment.0 + 1), None, None, Goal::Values);
        window.registers(thread, Time::ready(moment.0 - start.0))
    }

    /// Solves a window with the states on both sides, and keeps the state at its start for the window before it.
    fn solve_backward(
        &mut self,
        cx: &mut SolverContext<'_>,
        interval: &Interval<'_>,
        answered: Range<Moment>,
    ) -> Window {
        // A state that is near enough is first carried back to this window's end, through the windows in between.
        let end = interval.span.end;
        let nearest = self.backward.within(answered.end..end).next().map_or(end, |(at, _)| at);
        if nearest > answered.end && nearest.0 - answered.end.0 <= BACKWARD_REACH {
            self.solve_backward(cx, interval, self.answered_span(cx.evidence, answered.end));
        }
        let exit = self.exit_state(cx, interval, answered.end);
        let span = Self::with_lead(interval, &answered);
        let entry = self.nearest_checkpoint(cx, interval, span.start, 0).map(|(_, state)| state);
        let mut window = self.solve(cx, interval, span.clone(), entry, exit, Goal::Values);
        if answered.start > interval.span.start {
            let state = window.state_at(Time::after(answered.start.0 - span.start.0));
            if window.is_consistent() {
                self.backward.insert(answered.start, state, answered.start, || cx.page_counter.bytes());
            }
        }
        window
    }

    /// Returns the state at the end of a window, from the snapshot or the backward checkpoint that is there.
    fn exit_state(&self, cx: &mut SolverContext<'_>, interval: &Interval<'_>, at: Moment) -> Option<State> {
        let end = interval.span.end;
        let mut read_snapshot =
            || cx.reader.arrival_state(cx.histories, &self.timeline, end, interval.arrival()?, cx.page_counter);
        if at == end {
            return read_snapshot();
        }
        if self.backward.within(interval.span.start..end).next().is_none() {
            // The state is of no use from afar, but reading it gives the frames their real places.
            read_snapshot();
        }
        self.backward.within(at..=at).next().map(|(_, state)| state.clone())
    }

    /// Solves the instructions of `span`, given whatever is known of the states at its start and its end.
    fn solve(
        &mut self,
        cx: &mut SolverContext<'_>,
        interval: &Interval<'_>,
        span: Range<Moment>,
        entry: Option<State>,
        exit: Option<State>,
        goal: Goal,
    ) -> Window {
        let (histories, evidence, timeline) = (cx.histories, cx.evidence, &*self.timeline);
        let executed =
            executed_ranges(&mut cx.reader.cursor, histories, timeline, span.clone(), evidence.has_hidden_edits);
        let mut entry = entry.unwrap_or_else(|| State::unknown(cx.page_counter));
        let mut exit = exit.unwrap_or_else(|| State::unknown(cx.page_counter));

        let scope = WindowScope { histories, evidence, timeline, interval, span: &span, executed: &executed };
        let mut environment = cx.environment.clone();
        environment.pending = self.hazards.pending_syscalls(&mut cx.reader.cursor, scope);
        if !environment.rseq.is_empty() {
            // A thread that does not run in the window may have moved to another CPU since it last did.
            environment.thread_pointers = thread_pointers(&entry).chain(thread_pointers(&exit)).collect();
        }
        entry.volatile.extend(exit.volatile.iter().cloned());
        entry.volatile.extend(self.distrusted.get(&interval.span.start).into_iter().flat_map(RangeSet::iter).cloned());
        if self.may_other_threads_run(cx, interval) {
            entry.volatile.insert(EVERYWHERE);
        } else {
            entry.volatile.extend(self.hazards.volatile(cx.reader, scope));
        }
        // What writes unseen may also change the protection unseen.
        for range in entry.volatile.union(&environment.constants.changed) {
            entry.memory.unprotect(range.clone());
            exit.memory.unprotect(range);
        }
        let follows_new_threads = self.thread.is_none();
        WindowProblem { span, executed, environment, follows_new_threads, goal }.solve(cx, &entry, &exit)
    }

    /// Whether a thread outside the timeline may have run in the interval.
    fn may_other_threads_run(&self, cx: &SolverContext<'_>, interval: &Interval<'_>) -> bool {
        if cx.evidence.has_hidden_threads {
            return true;
        }
        let Some(own) = self.thread else { return false };
        cx.histories.iter().any(|(other, history)| other != own && may_have_run(other, history, interval))
    }
}

/// Whether a thread may have run, or been ended, in an interval.
fn may_have_run(thread: ThreadId, history: &History, interval: &Interval<'_>) -> bool {
    let (Some(first), Some(last)) = (interval.first, interval.last) else { return true };
    // The kernel writes to memory as it does away with a thread.
    let has_exited = interval.departure().is_some_and(|state| state.threads.contains_key(&thread))
        && interval.arrival().is_some_and(|state| !state.threads.contains_key(&thread));
    first.positions.get(&thread) != last.positions.get(&thread) || has_exited || history.gaps().next().is_some()
}

/// Returns the thread pointers that are known in a state.
fn thread_pointers(state: &State) -> impl Iterator<Item = Value> {
    state.threads.values().filter_map(|registers| registers[Reg::TPIDR.index()].exact()).map(Value::of)
}

//! Solves the windows of one timeline, carrying states to each from the snapshots on either side.

use std::ops::Range;
use std::rc::Rc;

use etmdb_capture::EVERYWHERE;
use etmdb_core::ThreadId;
use etmdb_history::Histories;

use super::checkpoints::Checkpoints;
use super::hazards::{Hazards, WindowScope};
use super::history_reader::HistoryReader;
use super::window::Window;
use crate::algebra::{KnownBits, Value, Word};
use crate::evidence::{Evidence, Interval};
use crate::interpreter::{Environment, Interpreter, KernelFacts, Time};
use crate::path::{ExecutedRange, Moment, Timeline, executed_ranges};
use crate::semantics::{Reg, RegisterFile};
use crate::state::{PageCounter, State};

/// How many instructions a window answers for.
pub const WINDOW: u64 = 49_152;
/// How many more it runs first, so that its first ones have a past too.
const LEAD: u64 = 16_384;
/// How far a state is carried backward for one window. Little is left of it by then.
const BACKWARD_REACH: u64 = 4 * WINDOW;

/// What solving needs, besides its own timeline.
pub struct SolverContext<'a> {
    pub histories: &'a Histories,
    pub evidence: &'a Evidence,
    pub reader: &'a mut HistoryReader,
    pub page_counter: &'a PageCounter,
    /// What holds of every window.
    pub environment: &'a Environment,
}

/// What a window is wanted for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Goal {
    /// The addresses of its stores.
    Stores,
    Values,
}

pub struct Solver {
    pub timeline: Timeline,
    /// The only thread, unless the timeline has them all.
    pub thread: Option<ThreadId>,
    /// The moment of each snapshot that has one, and its index.
    snapshots: Vec<(Moment, usize)>,
    forward: Checkpoints,
    backward: Checkpoints,
    hazards: Hazards,
}

impl Solver {
    pub fn new(timeline: Timeline, thread: Option<ThreadId>, evidence: &Evidence) -> Self {
        let moments = evidence.snapshots.iter().map(|snapshot| timeline.moment_of_all(&snapshot.positions));
        let snapshots = moments.zip(0..).filter_map(|(moment, index)| Some((moment?, index))).collect();
        let (forward, backward, hazards) = Default::default();
        Self { timeline, thread, snapshots, forward, backward, hazards }
    }

    fn interval<'a>(&self, evidence: &'a Evidence, moment: Moment) -> Interval<'a> {
        let (before, after) = self.snapshots.split_at(self.snapshots.partition_point(|&(at, _)| at <= moment));
        let (first, last) = (before.last(), after.first());
        Interval {
            span: first.map_or(Moment(0), |&(at, _)| at)..last.map_or(self.timeline.end(), |&(at, _)| at),
            first: first.map(|&(_, index)| &evidence.snapshots[index]),
            last: last.map(|&(_, index)| &evidence.snapshots[index]),
        }
    }

    /// The moments that the window with this one answers for. They are counted back from the next snapshot.
    pub fn core(&self, evidence: &Evidence, moment: Moment) -> Range<Moment> {
        let span = self.interval(evidence, moment).span;
        let end = span.end.0 - (span.end.0 - moment.0 - 1) / WINDOW * WINDOW;
        Moment(end.saturating_sub(WINDOW)).max(span.start)..Moment(end)
    }

    fn with_lead(interval: &Interval<'_>, core: &Range<Moment>) -> Range<Moment> {
        Moment(core.start.0.saturating_sub(LEAD)).max(interval.span.start)..core.end
    }

    /// Whether a thread outside the timeline may have run in the interval.
    fn is_shared(&self, cx: &SolverContext<'_>, interval: &Interval<'_>) -> bool {
        let has_run = |other: ThreadId| {
            let (first, last) = interval.first.zip(interval.last)?;
            // The kernel writes to memory as it does away with a thread.
            let [was_there, is_there] = [interval.departure(), interval.arrival()]
                .map(|state| state.map(|state| state.threads.contains_key(&other)));
            Some(
                first.positions.get(&other) != last.positions.get(&other)
                    || (was_there, is_there) == (Some(true), Some(false))
                    || cx.histories.get(other)?.gaps().next().is_some(),
            )
        };
        let mut others = cx.histories.iter().map(|(id, _)| id).filter(|&id| self.thread.is_some_and(|own| own != id));
        cx.evidence.has_hidden_threads || others.any(|other| has_run(other).unwrap_or(true))
    }

    /// The latest moment up to `target` with a state to go forward from, if it is within reach.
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
        let reach = if self.is_shared(cx, interval) { 0 } else { reach };
        if target.0 - kept.as_ref().map_or(start, |(at, _)| *at).0 > reach {
            return None;
        }
        kept.or_else(|| {
            Some((start, cx.reader.departure(cx.histories, &self.timeline, start, interval.first?, cx.page_counter)?))
        })
    }

    /// Carries the state one window nearer to that of `moment`. Returns false if there is nothing to do.
    pub fn advance(&mut self, cx: &mut SolverContext<'_>, moment: Moment, reach: u64) -> bool {
        let interval = self.interval(cx.evidence, moment);
        let target = Self::with_lead(&interval, &self.core(cx.evidence, moment)).start;
        let Some((from, state)) = self.nearest_checkpoint(cx, &interval, target, reach).filter(|(at, _)| *at < target)
        else {
            return false;
        };
        // On the grid of the windows' starts, so that each checkpoint serves one of them.
        let to = Moment(target.0 - (target.0 - from.0 - 1) / WINDOW * WINDOW);
        let window = self.solve(cx, &interval, from..to, Some(state), None, Goal::Stores);
        self.forward.insert(to, window.into_last_state(), target, cx.page_counter);
        true
    }

    /// Also says what goal the window meets. Call [`Self::advance`] first.
    pub fn window(&mut self, cx: &mut SolverContext<'_>, moment: Moment, goal: Goal) -> (Rc<Window>, Goal) {
        let (interval, core) = (self.interval(cx.evidence, moment), self.core(cx.evidence, moment));
        let span = Self::with_lead(&interval, &core);
        if goal == Goal::Stores
            && let Some((_, entry)) = self.nearest_checkpoint(cx, &interval, span.start, 0)
        {
            let window = self.solve(cx, &interval, span, Some(entry), None, goal);
            if !window.has_unresolved_stores() {
                return (Rc::new(window), goal);
            }
        }
        (Rc::new(self.solve_backward(cx, &interval, core, BACKWARD_REACH)), Goal::Values)
    }

    /// Returns a thread's registers before an instruction, as far as the few instructions before it show them.
    pub fn registers_from_nearby_code(
        &mut self,
        cx: &mut SolverContext<'_>,
        thread: ThreadId,
        moment: Moment,
    ) -> RegisterFile<KnownBits> {
        const LENGTH: u64 = 512;
        let interval = self.interval(cx.evidence, moment);
        let start = Moment(moment.0.saturating_sub(LENGTH)).max(interval.span.start);
        let window = self.solve(cx, &interval, start..Moment(moment.0 + 1), None, None, Goal::Values);
        window.registers(thread, Time::ready(moment.0 - start.0))
    }

    /// Solves a window with the states on both sides, and keeps the state at its start for the one before.
    fn solve_backward(
        &mut self,
        cx: &mut SolverContext<'_>,
        interval: &Interval<'_>,
        core: Range<Moment>,
        reach: u64,
    ) -> Window {
        let end = interval.span.end;
        let nearest = self.backward.within(core.end..end).next().map_or(end, |(at, _)| at);
        if nearest > core.end && nearest.0 - core.end.0 <= reach {
            self.solve_backward(cx, interval, self.core(cx.evidence, core.end), reach);
        }
        let arrival = interval.arrival();
        // Even from afar, the snapshot gives frames their real places.
        let is_first_use = core.end == end || self.backward.within(interval.span.start..end).next().is_none();
        let arrival = arrival
            .filter(|_| is_first_use)
            .and_then(|process| cx.reader.arrival(cx.histories, &self.timeline, end, process, cx.page_counter));
        let exit = match self.backward.within(core.end..=core.end).next() {
            _ if core.end == end => arrival,
            kept => kept.map(|(_, state)| state.clone()),
        };
        let span = Self::with_lead(interval, &core);
        let entry = self.nearest_checkpoint(cx, interval, span.start, 0).map(|(_, state)| state);
        let mut window = self.solve(cx, interval, span.clone(), entry, exit, Goal::Values);
        if core.start > interval.span.start {
            let state = window.state_at(Time::after(core.start.0 - span.start.0));
            if window.is_consistent() {
                self.backward.insert(core.start, state, core.start, cx.page_counter);
            }
        }
        window
    }

    /// Where the facts contradict each other an assumption has failed, so it tries again with fewer.
    fn solve(
        &mut self,
        cx: &mut SolverContext<'_>,
        interval: &Interval<'_>,
        span: Range<Moment>,
        entry: Option<State>,
        exit: Option<State>,
        goal: Goal,
    ) -> Window {
        let ranges = executed_ranges(
            &mut cx.reader.cursor,
            cx.histories,
            &self.timeline,
            span.clone(),
            cx.evidence.has_hidden_edits,
        );
        let unknown = || State::unknown(cx.page_counter);
        let (mut entry, mut exit, mut nothing) =
            (entry.unwrap_or_else(unknown), exit.unwrap_or_else(unknown), unknown());
        let (histories, evidence, timeline) = (cx.histories, cx.evidence, &self.timeline);
        let scope = WindowScope { histories, evidence, timeline, interval, span: &span, executed: &ranges };
        let pending = self.hazards.pending_syscalls(&mut cx.reader.cursor, scope);
        // A thread that does not run in the window may have moved to another CPU since it last did.
        let known = entry.threads.values().chain(exit.threads.values()).filter(|_| !cx.environment.rseq.is_empty());
        let thread_pointers = known.filter_map(|all| all[Reg::TPIDR.index()].exact()).map(Value::of).collect();
        let environment = Environment { pending, thread_pointers, ..cx.environment.clone() };
        entry.volatile.extend(exit.volatile.iter().cloned());
        if self.is_shared(cx, interval) {
            entry.volatile.insert(EVERYWHERE);
        } else {
            entry.volatile.extend(self.hazards.volatile(cx.reader, scope));
        }
        // What writes unseen may also change the protection unseen.
        for range in entry.volatile.union(&environment.constants.changed) {
            entry.memory.unprotect(range.clone());
            exit.memory.unprotect(range);
        }
        nothing.volatile.insert(EVERYWHERE);

        for (entry, exit, trusts_frames) in [(&entry, &exit, true), (&entry, &exit, false), (&nothing, &nothing, false)]
        {
            let mut window = self.interpret(cx, span.clone(), &ranges, environment.clone(), (entry, exit));
            if goal == Goal::Values || window.has_unresolved_stores() {
                let stack_pointers =
                    if trusts_frames { cx.reader.stack_pointers(cx.histories, &ranges) } else { Vec::new() };
                window.solve(&stack_pointers);
            }
            if window.is_consistent() {
                return window;
            }
        }
        // Even the path alone is impossible, so this is not the code that ran.
        Window::blank(span, nothing)
    }

    fn interpret(
        &self,
        cx: &mut SolverContext<'_>,
        span: Range<Moment>,
        ranges: &[ExecutedRange],
        environment: Environment,
        (entry, exit): (&State, &State),
    ) -> Window {
        let log = cx.evidence.log.as_ref().map(|log| log.borrow());
        let kernel = KernelFacts {
            platform: cx.evidence.platform(),
            log: log.as_deref(),
            follows_new_threads: self.thread.is_none(),
        };
        let interpreter = Interpreter::new(entry, environment, kernel);
        Window::new(span, interpreter.run(ranges), entry.clone(), exit.clone())
    }
}

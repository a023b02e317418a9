//! Answers questions about a position by inference, from the solved window that holds it.

use std::ops::Range;
use std::rc::Rc;

use etmdb_core::{Address, ThreadId};
use etmdb_frames::Link;
use etmdb_history::{Direction, Histories, History, Position};
use rangemap::RangeSet;

use super::location::Location;
use super::read::read_memory;
use super::watch::{Finding, SearchProgress, Suspects, Watched};
use super::{protection, watch};
use crate::algebra::{KnownBits, Word};
use crate::evidence::Evidence;
use crate::interpreter::{Constants, Environment, Extent, Time, rseq};
use crate::path::{Moment, Timeline};
use crate::semantics::{Reg, RegisterFile};
use crate::solver::{Goal, HistoryReader, Solver, SolverContext, WINDOW, Window};
use crate::state::{PageCounter, State};

/// How many instructions [`Windows::prepare`] replays from an earlier state, at most.
const REACH: u64 = 32_000_000;
/// How many it replays for a question that has not been prepared for, and that cannot be interrupted.
const SHORT_REACH: u64 = 16 * WINDOW;

/// A window that has been solved.
struct SolvedWindow {
    /// The thread of its timeline, unless that has them all.
    thread: Option<ThreadId>,
    /// The moments that it answers for.
    answered: Range<Moment>,
    goal: Goal,
    /// How far it was allowed to reach for an earlier state.
    reach: u64,
    window: Rc<Window>,
}

/// The solvers of a process's timelines, and the windows that they have solved lately.
pub struct Windows {
    evidence: Rc<Evidence>,
    environment: Environment,
    reader: HistoryReader,
    page_counter: PageCounter,
    /// The solvers of the timelines in use, with the most recently used last.
    solvers: Vec<Solver>,
    /// The windows that are kept, with the most recently used last.
    solved: Vec<SolvedWindow>,
    /// Whether one timeline has all the threads. Otherwise each has its own.
    is_serial: bool,
}

impl Windows {
    const SOLVERS: usize = 8;
    const WINDOWS: usize = 4;

    /// `all` is the timeline of all the threads, if they have one.
    pub fn new(histories: &Histories, evidence: Rc<Evidence>, all: Option<Rc<Timeline>>) -> Self {
        let all = all.map(|timeline| Solver::new(timeline, None, &evidence));
        let constants = Rc::new(Constants::new(histories, &evidence));
        let environment =
            Environment { constants, rseq: rseq::offsets(histories, &evidence), ..Environment::default() };
        let has_end_state = evidence.snapshots.last().is_some_and(|last| last.arrival.is_some());
        let has_trace_alone = evidence.is_process && evidence.unstable.is_none() && !has_end_state;
        let mut values = Self {
            is_serial: all.is_some(),
            solvers: Vec::from_iter(all),
            evidence,
            environment,
            reader: HistoryReader::default(),
            page_counter: PageCounter::default(),
            solved: Vec::new(),
        };
        if has_trace_alone {
            let sites = values.reader.syscall_sites(histories);
            let unprotected = protection::unprotected(histories, &sites, |thread, call| {
                values.registers_from_nearby_code(histories, thread, call)
            });
            Rc::make_mut(&mut values.environment.constants).changed.extend(unprotected);
        }
        values
    }

    /// Returns what can be learnt of a thread's registers at a position with very little work.
    fn registers_from_nearby_code(
        &mut self,
        histories: &Histories,
        thread: ThreadId,
        position: Position,
    ) -> Option<RegisterFile<KnownBits>> {
        let (solver, mut cx) = self.solver(histories, thread)?;
        Some(solver.registers_from_nearby_code(&mut cx, thread, solver.timeline.moment(thread, position)?))
    }

    /// Returns the solver of a thread's timeline, and its context. A 32-bit thread has none.
    fn solver<'a>(
        &'a mut self,
        histories: &'a Histories,
        thread: ThreadId,
    ) -> Option<(&'a mut Solver, SolverContext<'a>)> {
        let history = histories.get(thread).filter(|history| !history.is_aarch32())?;
        if !self.is_serial {
            let kept = self.solvers.iter().position(|solver| solver.thread == Some(thread));
            let solver = match kept {
                Some(index) => self.solvers.remove(index),
                None => Solver::new(Timeline::of_one(thread, history).into(), Some(thread), &self.evidence),
            };
            self.solvers.drain(..self.solvers.len().saturating_sub(Self::SOLVERS - 1));
            self.solvers.push(solver);
        }
        let Self { evidence, reader, page_counter, environment, .. } = self;
        let context = SolverContext { histories, evidence, reader, page_counter, environment };
        Some((self.solvers.last_mut()?, context))
    }

    /// Does one window's work towards the one that has an instruction, and returns that once it is solved.
    fn step_towards(
        &mut self,
        histories: &Histories,
        thread: ThreadId,
        moment: Moment,
        goal: Goal,
        reach: u64,
    ) -> Option<&SolvedWindow> {
        let key = if self.is_serial { None } else { Some(thread) };
        let kept = self.solved.iter().position(|solved| solved.thread == key && solved.answered.contains(&moment));
        let solved = match kept.map(|index| self.solved.remove(index)) {
            Some(solved) if solved.goal >= goal && solved.reach >= reach => solved,
            _ => {
                let (solver, mut cx) = self.solver(histories, thread)?;
                if solver.advance(&mut cx, moment, reach) {
                    return None;
                }
                let (window, goal) = solver.window(&mut cx, moment, goal);
                let reach = if window.has_entry() { u64::MAX } else { reach };
                SolvedWindow { thread: key, answered: solver.answered_span(cx.evidence, moment), goal, reach, window }
            }
        };
        self.solved.drain(..self.solved.len().saturating_sub(Self::WINDOWS - 1));
        self.solved.push(solved);
        self.solved.last()
    }

    /// Returns the instruction whose window knows of a position, and whether the position is after that instruction.
    fn locate(&mut self, histories: &Histories, thread: ThreadId, position: Position) -> Option<(Moment, bool)> {
        self.solver(histories, thread)?.0.timeline.locate(histories, thread, position)
    }

    /// Gives the window that holds a moment its first state, unless it has been solved.
    ///
    /// `state_at` returns the state at a moment if that is known, and the memory that is not to be trusted near it.
    pub fn seed(
        &mut self,
        histories: &Histories,
        (thread, moment): (ThreadId, Moment),
        state_at: impl FnOnce(Moment, &PageCounter) -> Option<(Option<State>, RangeSet<u64>)>,
    ) -> Option<()> {
        if self.solved.iter().any(|solved| solved.answered.contains(&moment) && solved.goal == Goal::Values) {
            return None;
        }
        let (solver, cx) = self.solver(histories, thread)?;
        let start = solver.window_start(cx.evidence, moment);
        let (state, distrusted) = state_at(start, cx.page_counter)?;
        solver.seed(&cx, start, state.unwrap_or_else(|| State::unknown(cx.page_counter)), distrusted);
        Some(())
    }

    /// Does a little of the work that questions about a position need. Returns true when there is no more.
    pub fn prepare(&mut self, histories: &Histories, thread: ThreadId, position: Position) -> bool {
        let Some((moment, _)) = self.locate(histories, thread, position) else { return true };
        self.step_towards(histories, thread, moment, Goal::Values, REACH).is_some()
    }

    /// Returns the solved window that knows of a position, and the position's time within it.
    fn window_at(&mut self, histories: &Histories, thread: ThreadId, position: Position) -> Option<(Rc<Window>, Time)> {
        let (moment, is_after) = self.locate(histories, thread, position)?;
        loop {
            if let Some(SolvedWindow { window, .. }) =
                self.step_towards(histories, thread, moment, Goal::Values, SHORT_REACH)
            {
                let count = moment.0 - window.span.start.0;
                return Some((window.clone(), if is_after { Time::after(count + 1) } else { Time::ready(count) }));
            }
        }
    }

    /// Returns a thread's registers that are known at a position, except for the pc.
    pub fn registers(
        &mut self,
        histories: &Histories,
        thread: ThreadId,
        position: Position,
    ) -> RegisterFile<KnownBits> {
        let known = self.window_at(histories, thread, position);
        known.map_or([KnownBits::UNKNOWN; Reg::COUNT], |(window, time)| window.registers(thread, time))
    }

    /// Returns what is known of x30 as a return address, which may be more than [`Self::registers`] gives.
    pub fn link(&mut self, histories: &Histories, thread: ThreadId, position: Position) -> Link {
        self.window_at(histories, thread, position).map_or(Link::Untouched, |(window, time)| window.link(thread, time))
    }

    /// Fills the start of `bytes` with the constants at an address, and returns how many there are.
    pub fn read_constants(
        &self,
        history: &History,
        position: Position,
        address: Address,
        bytes: &mut [Option<u8>],
    ) -> usize {
        history.space_at(position).map_or(0, |space| self.environment.constants.read(space, address, bytes))
    }

    /// Sets the bytes that are known of what a thread saw at a position, `offset` bytes above a location.
    pub fn read(
        &mut self,
        histories: &Histories,
        (thread, position): (ThreadId, Position),
        (location, offset): (Location, u64),
        bytes: &mut [Option<u8>],
    ) {
        if let Some((window, time)) = self.window_at(histories, thread, position)
            && let Some(address) = location.address(&window, thread, time)
        {
            read_memory(&window, address.plus(offset), time, bytes);
        }
    }

    /// Searches the window next to `from`. Returns `None` if no more can be searched.
    pub fn search(
        &mut self,
        histories: &Histories,
        thread: ThreadId,
        (from, to): (Position, Position),
        watched: &[Watched],
        suspects: &mut Suspects,
    ) -> Option<SearchProgress> {
        let direction = if to < from { Direction::Backward } else { Direction::Forward };
        let nearest = if direction == Direction::Forward { from } else { from - 1 };
        let (moment, _) = self.locate(histories, thread, nearest)?;
        let Some(solved) = self.step_towards(histories, thread, moment, Goal::Stores, u64::MAX) else {
            return Some(SearchProgress::Reached(from));
        };
        let (window, answered) = (solved.window.clone(), solved.answered.clone());
        let (solver, cx) = self.solver(histories, thread)?;
        let (timeline, start) = (&solver.timeline, window.span.start.0);
        let position = |moment| timeline.position(thread, moment);
        let (low, high) = (position(answered.start)?.max(from.min(to)), position(answered.end)?.min(from.max(to)));
        let reached = SearchProgress::Reached(if direction == Direction::Forward { high } else { low });
        suspects.inferred += high - low;
        if window.is_unknown() {
            // Nothing is known of what these did, so any may be a hit.
            for step in 0..high - low {
                let position = if direction == Direction::Forward { low + step } else { high - (step + 1) };
                suspects.add(thread, position, cx.reader.cursor.pc(histories.get(thread)?, position)?);
            }
            return Some(reached);
        }
        let instructions = timeline.moment(thread, low)?.0 - start..timeline.moment(thread, high - 1)?.0 + 1 - start;

        let time = if direction == Direction::Forward {
            Time::ready(instructions.start)
        } else {
            Time::after(instructions.end)
        };
        let extent = |piece: &Watched| {
            let address = piece.location.address(&window, thread, time)?;
            Some((Extent::new(&window.transcript.graph, address, piece.length), piece.watch))
        };
        let extents: Vec<_> = watched.iter().filter_map(extent).collect();
        for finding in watch::findings(&window, thread, instructions, direction, &extents) {
            match finding {
                Finding::Hit(count, index) => {
                    return Some(SearchProgress::Hit(position(Moment(start + count))?, index));
                }
                Finding::Suspect(count) => {
                    let position = position(Moment(start + count))?;
                    suspects.add(thread, position, cx.reader.cursor.pc(histories.get(thread)?, position)?);
                }
            }
        }
        Some(reached)
    }
}

//! An epoch in use: checked once, and then replayed from checkpoints to any moment in it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::ProcessState;
use etmdb_core::ThreadId;
use etmdb_history::Position;
use rangemap::{RangeMap, RangeSet};

use super::check::{Check, Progress};
use super::epoch::{Epoch, Sources};
use super::loss::{Cause, Loss, Partial};
use super::memory::{Access, Byte, Contents, Finding, PAGE, Source, UNTAGGED, WatchedRange, page_range};
use super::plan::Plan;
use super::process::Checkpoint;
use super::runner::Workspace;
use super::veil::Veil;
use crate::algebra::KnownBits;
use crate::path::Moment;
use crate::semantics::{Reg, RegisterFile};
use crate::state::{Checkpoints, Memory, PageCounter, State};

/// A replay that is this near to its target leaves no more checkpoints.
const NEAR: u64 = 1024;
/// The most pages whose comparison with the next snapshot is kept.
const MOST_COMPARED: usize = 4096;

/// What the check of an epoch has found.
enum Verdict {
    Pending,
    /// The replay holds. It left memory like this, if it went to the end.
    Passed(Option<Contents>),
    Failed(Loss),
}

pub struct CheckedEpoch {
    check: Check,
    verdict: Verdict,
    checkpoints: Checkpoints<Checkpoint>,
    /// Whether the replay has had the kernel's work before its next instruction applied.
    has_arrived: bool,
    pages: PageCounter,
    /// The words that something has written unseen, sorted, by the address of each page that has been compared.
    unseen: BTreeMap<u64, Vec<u64>>,
    veil: Veil,
}

/// A place in an epoch: just before a thread's instruction, or just after it.
#[derive(Clone, Copy)]
pub struct Place {
    pub thread: ThreadId,
    pub instruction: Position,
    pub is_after: bool,
}

impl CheckedEpoch {
    pub fn new(sources: Sources<'_>, epoch: (Arc<Epoch>, Option<Arc<Plan>>), pages: &PageCounter) -> Self {
        let check = Check::new(sources, epoch, &[], pages);
        Self {
            check,
            verdict: Verdict::Pending,
            checkpoints: Checkpoints::default(),
            has_arrived: false,
            pages: pages.clone(),
            unseen: BTreeMap::new(),
            veil: Veil::default(),
        }
    }

    pub fn epoch(&self) -> &Arc<Epoch> {
        &self.check.replay.epoch
    }

    pub fn plan(&self) -> Option<&Arc<Plan>> {
        self.check.plan.as_ref()
    }

    /// Returns the moment of the instruction at a place, once there is a plan.
    pub fn moment(&self, place: Place) -> Option<Moment> {
        self.plan()?.timeline.moment(place.thread, place.instruction)
    }

    /// Returns the loss of all its values, if its check has failed.
    pub fn failure(&self) -> Option<Loss> {
        if let Verdict::Failed(loss) = self.verdict { Some(loss) } else { None }
    }

    /// Returns the memory that its check has found not to be trusted.
    pub fn withheld(&self) -> RangeSet<u64> {
        self.check.replay.memory.guards().withheld.iter().map(|(range, _)| range.clone()).collect()
    }

    /// Does one stretch of the check, and keeps checkpoints for `focus`. Returns true once the check is over.
    pub fn check(&mut self, sources: Sources<'_>, workspace: &mut Workspace, focus: Place) -> bool {
        if !matches!(self.verdict, Verdict::Pending) {
            return true;
        }
        if let Some(focus) = self.moment(focus).filter(|_| self.check.replay.moment < self.epoch().span.end) {
            self.keep_checkpoint(focus);
        }
        match self.check.step(sources, workspace) {
            Progress::Planning | Progress::Ran(_) => {}
            Progress::Restarted => self.checkpoints = Checkpoints::default(),
            Progress::Passed => {
                let is_whole = self.plan().is_some_and(|plan| plan.failure.is_none());
                self.verdict = Verdict::Passed(is_whole.then(|| self.check.replay.memory.contents().clone()));
                self.has_arrived = true;
            }
            Progress::Failed(moment) => {
                self.verdict = Verdict::Failed(Loss { moment, cause: Cause::Divergence });
                self.checkpoints = Checkpoints::default();
            }
        }
        !matches!(self.verdict, Verdict::Pending)
    }

    fn keep_checkpoint(&mut self, focus: Moment) {
        let checkpoint = self.check.replay.checkpoint();
        self.checkpoints.insert(checkpoint.moment, checkpoint, focus, || self.pages.bytes());
    }

    /// Runs the replay to just after the instruction before `target`.
    fn seek(&mut self, sources: Sources<'_>, workspace: &mut Workspace, plan: &Plan, target: Moment) {
        let replay = &mut self.check.replay;
        let is_past = replay.moment > target || replay.moment == target && self.has_arrived;
        if let Some((at, checkpoint)) = self.checkpoints.within(..=target).next_back()
            && (is_past || at > replay.moment)
        {
            replay.restore(checkpoint.clone());
        }
        self.has_arrived = false;
        // Checkpoints that lie ever closer to the target make the next steps back cheap.
        while target.0 - self.check.replay.moment.0 > NEAR {
            let left = (target.0 - self.check.replay.moment.0) / 16;
            self.check.replay.run_to(sources, workspace, plan, Moment(target.0 - left));
            self.keep_checkpoint(target);
        }
        self.check.replay.run_to(sources, workspace, plan, target);
    }

    /// Runs the replay on to `target` and leaves no checkpoints, if no checkpoint is nearer. The check must be over.
    pub fn run_on(&mut self, sources: Sources<'_>, workspace: &mut Workspace, target: Moment) {
        let now = self.check.replay.moment;
        let nearest = self.checkpoints.within(..=target).next_back().map(|(at, _)| at);
        let Some(plan) = self.plan().cloned() else { return };
        if now < target && target <= plan.end() && nearest.is_some_and(|at| at <= now) {
            self.check.replay.run_to(sources, workspace, &plan, target);
            self.has_arrived = false;
        }
    }

    /// Whether the next snapshot has the word at an address otherwise than the replay left it.
    fn is_written_unseen(&mut self, address: u64) -> bool {
        let (Verdict::Passed(Some(last)), Some(arrival)) = (&self.verdict, &self.check.replay.epoch.arrival) else {
            return false;
        };
        if self.unseen.len() > MOST_COMPARED {
            self.unseen.clear();
        }
        let page = address - address % PAGE as u64;
        let words = self.unseen.entry(page).or_insert_with(|| unseen_words(last, page_range(page), arrival));
        words.binary_search(&(address & !7)).is_ok()
    }

    /// Returns the process at a place, once the check is over. Its memory may be read only if it `is_for_memory`.
    pub fn at(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        place: Place,
        is_for_memory: bool,
    ) -> Option<Result<Present<'_>, Loss>> {
        let (plan, moment) = (self.plan()?.clone(), self.moment(place)?);
        if let Some(loss) = self.failure().or(plan.loss_at(moment)) {
            return Some(Err(loss));
        }
        if let Some(concurrency) = &plan.concurrency {
            let Place { thread, instruction, is_after } = place;
            let (history, position) = (sources.histories.get(thread)?, instruction + u64::from(is_after));
            self.veil.go_to(concurrency, &mut workspace.paths, (thread, history), (instruction, position));
            if let Some(beside) = self.veil.unsearched(concurrency).filter(|_| is_for_memory) {
                let accesses = self.accesses(sources, workspace, &plan, &beside);
                self.veil.note_stores(concurrency, accesses, moment);
            }
        }
        Some(Ok(self.at_moment(
            sources,
            workspace,
            &plan,
            Moment(moment.0 + u64::from(place.is_after)),
            !place.is_after,
        )))
    }

    /// Returns the process before the instruction at `moment`, which the check has passed.
    ///
    /// It `has_arrived` if the kernel has done all that it did before that instruction.
    pub fn at_moment(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        plan: &Plan,
        moment: Moment,
        has_arrived: bool,
    ) -> Present<'_> {
        if self.check.replay.moment != moment || self.has_arrived && !has_arrived {
            self.seek(sources, workspace, plan, moment);
        }
        if has_arrived && !self.has_arrived {
            self.check.replay.arrive(sources, workspace, plan);
            self.has_arrived = true;
        }
        Present(self)
    }

    /// Returns the accesses of these instructions of some threads.
    fn accesses(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        plan: &Plan,
        parts: &[(ThreadId, Range<Position>)],
    ) -> Vec<Access> {
        let mut spans = Vec::new();
        for (thread, positions) in parts.iter().filter(|(_, positions)| !positions.is_empty()) {
            let [first, last] = [positions.start, positions.end - 1].map(|at| plan.timeline.moment(*thread, at));
            let turns =
                first.zip(last).into_iter().flat_map(|(first, last)| plan.timeline.turns(first..Moment(last.0 + 1)));
            let own = turns.filter(|turn| turn.thread == *thread);
            spans.extend(own.map(|turn| turn.start..turn.moment_at(turn.positions.end)));
        }
        spans.sort_by_key(|span| span.start);
        let mut accesses = Vec::new();
        for span in spans {
            self.seek(sources, workspace, plan, span.start);
            self.check.replay.memory.log = Some(Box::default());
            self.check.replay.run_to(sources, workspace, plan, span.end);
            accesses.extend(self.check.replay.memory.log.take().into_iter().flat_map(|log| log.accesses));
        }
        accesses
    }

    /// Returns the accesses to `watched` in a stretch, once the check has passed.
    pub fn findings(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        (plan, stretch): (&Plan, Range<Moment>),
        watched: &[WatchedRange],
    ) -> Vec<Finding> {
        self.seek(sources, workspace, plan, stretch.start);
        let replay = &mut self.check.replay;
        replay.memory.watch(watched);
        replay.run_to(sources, workspace, plan, stretch.end);
        let mut findings = replay.memory.take_findings();
        if stretch.end == replay.epoch.span.end {
            replay.finish(sources, workspace, plan);
            self.has_arrived = true;
            // The kernel's work just before the snapshot counts as the last instruction's.
            let moment = Moment(stretch.end.0 - 1);
            if !replay.memory.take_findings().is_empty() && findings.last().is_none_or(|last| last.moment != moment) {
                findings.push(Finding { moment, hit: None });
            }
        }
        replay.memory.watch(&[]);
        replay.gap_findings.clear();
        plan.qualify(&mut findings, &stretch, watched);
        findings
    }
}

/// Returns the addresses of the words in a range that differ between the `last` memory of a replay and its `arrival`.
fn unseen_words(last: &Contents, range: Range<u64>, arrival: &ProcessState) -> Vec<u64> {
    let mut words: Vec<_> = last.differences(range, arrival).into_iter().map(|address| address & !7).collect();
    words.dedup();
    words
}

/// Returns the bytes of a range, without those that a veil covers.
fn veiled(mut bytes: Vec<Byte>, range: Range<u64>, veil: Option<&RangeMap<u64, Loss>>) -> Vec<Byte> {
    for (veiled, &loss) in veil.iter().flat_map(|veil| veil.overlapping(&range)) {
        let [start, end] =
            [veiled.start, veiled.end].map(|at| (at.clamp(range.start, range.end) - range.start) as usize);
        // A loss that the replay has already says more.
        for byte in bytes[start..end].iter_mut().filter(|byte| byte.is_ok()) {
            *byte = Err(loss);
        }
    }
    bytes
}

/// A checked replay, standing at the moment that was asked for.
pub struct Present<'a>(&'a mut CheckedEpoch);

impl Present<'_> {
    pub fn register(&self, thread: ThreadId, register: Reg) -> Partial {
        let replay = &self.0.check.replay;
        let lost = Partial::lost(Loss { moment: replay.moment, cause: Cause::NotInSnapshot });
        if self.0.veil.registers.contains(register) {
            return Partial::lost(Loss { moment: replay.moment, cause: Cause::AmbiguousOrder });
        }
        replay.threads.named.get(&thread).map_or(lost, |thread| thread.registers.get(register))
    }

    pub fn registers(&self, thread: ThreadId) -> RegisterFile<KnownBits> {
        let thread = self.0.check.replay.threads.named.get(&thread);
        let mut file = thread.map_or([KnownBits::UNKNOWN; Reg::COUNT], |thread| thread.registers.to_file());
        for register in Reg::all().filter(|&register| self.0.veil.registers.contains(register)) {
            file[register.index()] = KnownBits::UNKNOWN;
        }
        file
    }

    /// Returns the loss of all memory since the start of the epoch, if there has been one.
    pub fn loss_of_all_memory(&self) -> Option<Loss> {
        self.0.check.replay.memory.last_clobber()
    }

    /// Returns how many system calls and signal handlers a thread has entered.
    pub fn count(&self, thread: ThreadId) -> Option<u64> {
        Some(self.0.check.replay.threads.named.get(&thread)?.count)
    }

    pub fn read(&mut self, range: Range<u64>) -> Vec<Byte> {
        let bytes = self.reader()(range.clone());
        veiled(bytes, range, self.0.veil.memory.as_ref())
    }

    /// Returns the source of what [`Self::read`] gives now, which outlasts the replay.
    pub fn source(&mut self) -> Source {
        let (read, veil) = (self.reader(), self.0.veil.memory.clone());
        Source::Reader(Arc::new(move |range| veiled(read(range.clone()), range, veil.as_ref())))
    }

    /// Fills a buffer with what [`Self::read`] would return, or returns the first loss. It is cheaper for a few bytes.
    pub fn peek(&mut self, address: u64, buffer: &mut [u8]) -> Result<(), Loss> {
        for (address, byte) in (address & UNTAGGED..).zip(buffer) {
            if self.0.is_written_unseen(address) {
                return Err(Loss { moment: self.0.epoch().span.start, cause: Cause::UnseenWrite });
            }
            let replay = &mut self.0.check.replay;
            *byte = replay.memory.peek(address, replay.moment)?;
            if let Some(&loss) = self.0.veil.memory.as_ref().and_then(|memory| memory.get(&address)) {
                return Err(loss);
            }
        }
        Ok(())
    }

    /// Returns a reader of memory as it is now, which outlasts the replay.
    ///
    /// The check has compared only the pages that the epoch used. Any other is compared here.
    fn reader(&mut self) -> impl Fn(Range<u64>) -> Vec<Byte> + use<> {
        let replay = &mut self.0.check.replay;
        let (now, moment, epoch) = (replay.memory.contents().clone(), replay.moment, replay.epoch.clone());
        let last = if let Verdict::Passed(last) = &self.0.verdict { last.clone() } else { None };
        move |range| {
            let mut bytes = now.read(range.clone(), moment);
            if let Some((last, arrival)) = last.as_ref().zip(epoch.arrival.as_ref()) {
                let loss = Loss { moment: epoch.span.start, cause: Cause::UnseenWrite };
                for word in unseen_words(last, range.start & !7..range.end.next_multiple_of(8), arrival) {
                    for address in (word..word + 8).filter(|address| range.contains(address)) {
                        bytes[(address - range.start) as usize] = Err(loss);
                    }
                }
            }
            bytes
        }
    }

    /// Returns all that is known, for the solver to go on from.
    pub fn into_state(mut self, page_counter: &PageCounter) -> State {
        let reader = self.reader();
        let read = move |address: u64, buffer: &mut [Option<u8>]| {
            let bytes = reader(address..address.saturating_add(buffer.len() as u64).min(1 << 56).max(address));
            for (out, byte) in buffer.iter_mut().zip(bytes) {
                *out = byte.ok().or(*out);
            }
        };
        let mut state =
            State { memory: Memory::of(read, RangeSet::new(), page_counter), ..State::unknown(page_counter) };
        for (&id, thread) in &self.0.check.replay.threads.named {
            let mut registers = thread.registers.to_file();
            registers[Reg::SYSCALL_COUNT.index()] = KnownBits::exactly(thread.count);
            state.threads.insert(id, registers.into());
        }
        state
    }
}

//! An epoch in use: checked once, and then replayed from checkpoints to any moment in it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use etmdb_capture::ProcessState;
use etmdb_core::ThreadId;
use rangemap::RangeSet;

use super::check::{Check, Progress};
use super::epoch::{Epoch, Sources};
use super::loss::{Cause, Loss, Partial};
use super::memory::{Byte, Contents, Finding, PAGE, UNTAGGED, WatchedRange, page_range};
use super::process::Checkpoint;
use super::replay::Workspace;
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
    /// The replay holds. It left memory like this.
    Passed(Contents),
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
}

impl CheckedEpoch {
    pub fn new(sources: Sources<'_>, epoch: Arc<Epoch>, pages: &PageCounter) -> Self {
        let check = Check::new(sources, epoch, &[], pages);
        Self {
            check,
            verdict: Verdict::Pending,
            checkpoints: Checkpoints::default(),
            has_arrived: false,
            pages: pages.clone(),
            unseen: BTreeMap::new(),
        }
    }

    pub fn epoch(&self) -> &Arc<Epoch> {
        &self.check.replay.epoch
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
    pub fn check(&mut self, sources: Sources<'_>, workspace: &mut Workspace, focus: Moment) -> bool {
        if !matches!(self.verdict, Verdict::Pending) {
            return true;
        }
        if self.check.replay.moment < self.epoch().span.end {
            self.keep_checkpoint(focus);
        }
        match self.check.step(sources, workspace) {
            Progress::Ran(_) => {}
            Progress::Restarted => self.checkpoints = Checkpoints::default(),
            Progress::Passed => {
                self.verdict = Verdict::Passed(self.check.replay.memory.contents().clone());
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
    fn seek(&mut self, sources: Sources<'_>, workspace: &mut Workspace, target: Moment) {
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
            self.check.replay.run_to(sources, workspace, Moment(target.0 - left));
            self.keep_checkpoint(target);
        }
        self.check.replay.run_to(sources, workspace, target);
    }

    /// Runs the replay on to `target` and leaves no checkpoints, if no checkpoint is nearer. The check must be over.
    pub fn run_on(&mut self, sources: Sources<'_>, workspace: &mut Workspace, target: Moment) {
        let now = self.check.replay.moment;
        let nearest = self.checkpoints.within(..=target).next_back().map(|(at, _)| at);
        if now < target && nearest.is_some_and(|at| at <= now) {
            self.check.replay.run_to(sources, workspace, target);
            self.has_arrived = false;
        }
    }

    /// Whether the next snapshot has the word at an address otherwise than the replay left it.
    fn is_written_unseen(&mut self, address: u64) -> bool {
        let (Verdict::Passed(last), Some(arrival)) = (&self.verdict, &self.check.replay.epoch.arrival) else {
            return false;
        };
        if self.unseen.len() > MOST_COMPARED {
            self.unseen.clear();
        }
        let page = address - address % PAGE as u64;
        let words = self.unseen.entry(page).or_insert_with(|| unseen_words(last, page_range(page), arrival));
        words.binary_search(&(address & !7)).is_ok()
    }

    /// Returns the process before the instruction at `moment`, once the check is over.
    ///
    /// It `has_arrived` if the kernel has done all that it did before that instruction.
    pub fn at(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        moment: Moment,
        has_arrived: bool,
    ) -> Result<Present<'_>, Loss> {
        if let Some(loss) = self.failure() {
            return Err(loss);
        }
        if self.check.replay.moment != moment || self.has_arrived && !has_arrived {
            self.seek(sources, workspace, moment);
        }
        if has_arrived && !self.has_arrived {
            self.check.replay.arrive(sources, workspace);
            self.has_arrived = true;
        }
        Ok(Present(self))
    }

    /// Returns the accesses to `watched` in a stretch, once the check has passed.
    pub fn findings(
        &mut self,
        sources: Sources<'_>,
        workspace: &mut Workspace,
        stretch: Range<Moment>,
        watched: &[WatchedRange],
    ) -> Vec<Finding> {
        self.seek(sources, workspace, stretch.start);
        let replay = &mut self.check.replay;
        replay.memory.watch(watched);
        replay.run_to(sources, workspace, stretch.end);
        let mut findings = replay.memory.take_findings();
        if stretch.end == replay.epoch.span.end {
            replay.settle(sources);
            self.has_arrived = true;
            // The kernel's work just before the snapshot counts as the last instruction's.
            let moment = Moment(stretch.end.0 - 1);
            if !replay.memory.take_findings().is_empty() && findings.last().is_none_or(|last| last.moment != moment) {
                findings.push(Finding { moment, hit: None });
            }
        }
        replay.memory.watch(&[]);
        findings
    }
}

/// Returns the addresses of the words in a range that differ between the `last` memory of a replay and its `arrival`.
fn unseen_words(last: &Contents, range: Range<u64>, arrival: &ProcessState) -> Vec<u64> {
    let mut words: Vec<_> = last.differences(range, arrival).into_iter().map(|address| address & !7).collect();
    words.dedup();
    words
}

/// A checked replay, standing at the moment that was asked for.
pub struct Present<'a>(&'a mut CheckedEpoch);

impl Present<'_> {
    pub fn register(&self, thread: ThreadId, register: Reg) -> Partial {
        let replay = &self.0.check.replay;
        let lost = Partial::lost(Loss { moment: replay.moment, cause: Cause::NotInSnapshot });
        replay.threads.named.get(&thread).map_or(lost, |thread| thread.registers.get(register))
    }

    pub fn registers(&self, thread: ThreadId) -> RegisterFile<KnownBits> {
        let thread = self.0.check.replay.threads.named.get(&thread);
        thread.map_or([KnownBits::UNKNOWN; Reg::COUNT], |thread| thread.registers.to_file())
    }

    /// Returns the loss of all memory since the start of the epoch, if there has been one.
    pub fn loss_of_all_memory(&self) -> Option<Loss> {
        self.0.check.replay.memory.last_clobber()
    }

    pub fn read(&mut self, range: Range<u64>) -> Vec<Byte> {
        self.reader()(range)
    }

    /// Fills a buffer with what [`Self::read`] would return, or returns the first loss. It is cheaper for a few bytes.
    pub fn peek(&mut self, address: u64, buffer: &mut [u8]) -> Result<(), Loss> {
        for (address, byte) in (address & UNTAGGED..).zip(buffer) {
            if self.0.is_written_unseen(address) {
                return Err(Loss { moment: self.0.epoch().span.start, cause: Cause::UnseenWrite });
            }
            let replay = &mut self.0.check.replay;
            *byte = replay.memory.peek(address, replay.moment)?;
        }
        Ok(())
    }

    /// Returns a reader of memory as it is now, which outlasts the replay.
    ///
    /// The check has compared only the pages that the epoch used. Any other is compared here.
    fn reader(&mut self) -> impl Fn(Range<u64>) -> Vec<Byte> + use<> {
        let replay = &mut self.0.check.replay;
        let (now, moment, epoch) = (replay.memory.contents().clone(), replay.moment, replay.epoch.clone());
        let last = if let Verdict::Passed(last) = &self.0.verdict { Some(last.clone()) } else { None };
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

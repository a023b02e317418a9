//! The states of the process that is being debugged, and the transitions between them.
//!
//! ```text
//! Live  <-- reclaim / leave_unattended -->  Unattended
//! Live, Unattended  -- note_end -->  Exited, or Gone if there is no history
//! any  -- let_go -->  Gone            Exited  -- take_exit -->  Gone
//! ```

use std::collections::BTreeSet;
use std::sync::Arc;

use etmdb_capture::{Entry, ProcessFacts};
use etmdb_core::aarch64::{PAUTH_CMASK, PAUTH_DMASK};
use etmdb_core::{Action, Address, Architecture, Registers, Signal, Stop, StopReason, Thread, ThreadId};
use etmdb_history::{Histories, History};
use etmdb_image::AddressSpace;
use etmdb_live::{Error, Process, Result};
use etmdb_replay::EndState;
use etmdb_values::Evidence;

use super::live::LiveProcess;
use super::recorded::RecordedProcess;

enum State {
    /// A process that is stopped, or that runs for a client.
    Live(Box<LiveProcess>),
    /// A process that runs on while no client is connected.
    Unattended(Box<LiveProcess>),
    /// A process that has ended. The client has not been told, so that it can still go back in the history.
    Exited { process: Box<LiveProcess>, end: Stop, remains: Box<RecordedProcess> },
    /// A process that is known only from files.
    File(Box<RecordedProcess>),
    /// The client has let the process go, or knows that it has ended. The state before answers its last questions.
    Gone(Box<State>),
}

/// What answers for the process in a state: `L` if it is live, and otherwise its record.
enum Source<'a, L> {
    Live(L),
    Recorded(&'a RecordedProcess),
}

impl State {
    fn source(&self) -> Source<'_, &LiveProcess> {
        match self {
            Self::Live(live) | Self::Unattended(live) => Source::Live(live),
            Self::Exited { remains: recorded, .. } | Self::File(recorded) => Source::Recorded(recorded),
            Self::Gone(before) => before.source(),
        }
    }

    fn source_mut(&mut self) -> Source<'_, &mut LiveProcess> {
        match self {
            Self::Live(live) | Self::Unattended(live) => Source::Live(live),
            Self::Exited { remains: recorded, .. } | Self::File(recorded) => Source::Recorded(recorded),
            Self::Gone(before) => before.source_mut(),
        }
    }

    fn exited(&mut self) -> Option<(&mut LiveProcess, Stop)> {
        match self {
            Self::Exited { process, end, .. } => Some((process, *end)),
            Self::Gone(before) => before.exited(),
            Self::Live(_) | Self::Unattended(_) | Self::File(_) => None,
        }
    }

    /// Replaces the state with one that is made of it.
    fn change(&mut self, transition: impl FnOnce(Self) -> Self) {
        let placeholder = Self::File(Box::new(RecordedProcess::empty()));
        *self = transition(std::mem::replace(self, placeholder));
    }

    fn become_gone(&mut self) {
        if !matches!(self, Self::Gone(_)) {
            self.change(|before| Self::Gone(Box::new(before)));
        }
    }
}

/// The process that is being debugged. Dropping it lets an attached process go, and kills one that we started.
pub struct Inferior {
    state: State,
    /// The pointer authentication masks, once they have been read. They describe the machine rather than the moment.
    signature_masks: Option<[Option<u128>; 2]>,
}

impl Inferior {
    /// Takes a process that is stopped.
    pub fn of_process(process: Box<dyn Process>) -> Self {
        let main_thread = ThreadId(process.id());
        let mut inferior = Self { state: State::Live(Box::new(LiveProcess::new(process))), signature_masks: None };
        inferior.read_signature_masks(main_thread);
        inferior
    }

    pub fn of_file(recorded: RecordedProcess) -> Self {
        Self { state: State::File(Box::new(recorded)), signature_masks: None }
    }

    /// Returns the process, unless it is a file's or has exited with a history.
    pub fn live(&self) -> Option<&LiveProcess> {
        if let Source::Live(live) = self.state.source() { Some(live) } else { None }
    }

    /// Returns the same, to control it.
    pub fn live_mut(&mut self) -> Option<&mut LiveProcess> {
        if let Source::Live(live) = self.state.source_mut() { Some(live) } else { None }
    }

    /// Returns the record of the process, exactly when [`Self::live`] returns nothing.
    pub fn recorded(&self) -> Option<&RecordedProcess> {
        if let Source::Recorded(recorded) = self.state.source() { Some(recorded) } else { None }
    }

    /// Returns a process that has exited with a history, and how it ended.
    pub fn exited(&mut self) -> Option<(&mut LiveProcess, Stop)> {
        self.state.exited()
    }

    /// Returns the facts for the journal of a process that is or was live, if they may have changed.
    pub fn take_facts(&mut self) -> Option<ProcessFacts> {
        match self.state.exited() {
            Some((process, _)) => process.take_facts(),
            None => self.live_mut()?.take_facts(),
        }
    }

    /// Whether the process runs on while no client is connected.
    pub fn is_unattended(&self) -> bool {
        matches!(self.state, State::Unattended(_))
    }

    /// Whether the client has let the process go, or knows that it has ended.
    pub fn is_gone(&self) -> bool {
        matches!(self.state, State::Gone(_))
    }

    pub fn process_id(&self) -> u32 {
        match self.state.source() {
            Source::Live(live) => live.process().id(),
            Source::Recorded(recorded) => recorded.pid(),
        }
    }

    /// Returns the threads. One that has exited is there again if it is among those `in_view`.
    pub fn threads(&mut self, in_view: impl Iterator<Item = ThreadId>) -> Vec<Thread> {
        if self.is_gone() {
            return Vec::new();
        }
        match self.state.source_mut() {
            Source::Live(live) => {
                let revived: BTreeSet<_> = in_view.filter(|&id| !live.is_alive(id)).collect();
                let mut threads = live.process_mut().threads();
                threads.extend(revived.into_iter().map(|id| live.named(id)));
                threads
            }
            Source::Recorded(recorded) => recorded.threads().to_vec(),
        }
    }

    /// Returns the thread's registers at the end of its history.
    pub fn read_registers(&mut self, thread: ThreadId) -> Result<Registers> {
        match self.state.source_mut() {
            Source::Live(live) => live.process_mut().registers(thread),
            Source::Recorded(recorded) => recorded.registers(thread).cloned().ok_or(Error::Unsupported),
        }
    }

    /// Returns the `siginfo_t` of the signal at which the thread is stopped.
    pub fn signal_info(&mut self, thread: ThreadId) -> Result<Vec<u8>> {
        match self.state.source_mut() {
            Source::Live(live) => live.process_mut().signal_info(thread),
            Source::Recorded(recorded) => recorded.signal_info(thread),
        }
    }

    /// Returns the address of a thread-local variable, given its offset in the module with this `link_map`.
    pub fn thread_local_address(&mut self, thread: ThreadId, link_map: Address, offset: u64) -> Result<Address> {
        match self.state.source_mut() {
            Source::Live(live) => live.process_mut().thread_local_address(thread, link_map, offset),
            Source::Recorded(recorded) => recorded.thread_local_address(thread, link_map, offset),
        }
    }

    /// Returns the auxiliary vector. `code` is the latest, from which one is made up for a file that has none.
    pub fn auxv(&mut self, code: &AddressSpace) -> Result<Vec<u8>> {
        match self.state.source_mut() {
            Source::Live(live) => live.process_mut().auxv(),
            Source::Recorded(recorded) => Ok(recorded.auxv(code)),
        }
    }

    /// Reads the pointer authentication masks, in place of any that were read before.
    pub fn read_signature_masks(&mut self, thread: ThreadId) {
        let registers = self.registers(thread).unwrap_or_default();
        self.signature_masks = Some([PAUTH_DMASK, PAUTH_CMASK].map(|mask| registers.get(mask)));
    }

    /// Notes that a live process has stopped at an exec, and returns it.
    pub fn note_exec(&mut self) -> Option<&mut LiveProcess> {
        let live = self.live_mut()?;
        live.note_exec();
        Some(live)
    }

    /// Notes that the process has ended. If it has a history, it is kept as exited, and this returns the thread that
    /// ran last, or `current` in a tie. Otherwise it is gone.
    pub fn note_end(&mut self, end: Stop, histories: &Histories, current: ThreadId) -> Option<ThreadId> {
        let ran = || histories.iter().filter(|(_, history)| history.instructions() > 0);
        let last = ran().max_by_key(|&(thread, history)| (history.time_at(history.end()), thread == current));
        let (Some(live), Some((thread, history))) = (self.live(), last) else {
            self.state.become_gone();
            return None;
        };
        let remains = Box::new(RecordedProcess::remains(live, ran().map(|(id, _)| live.named(id)).collect(), history));
        self.state.change(|state| match state {
            State::Live(process) | State::Unattended(process) => State::Exited { process, end, remains },
            other => other,
        });
        Some(thread)
    }

    /// Returns the end that has been held back from the client. The process is then gone.
    pub fn take_exit(&mut self) -> Option<Stop> {
        let (_, end) = self.state.exited()?;
        self.state.become_gone();
        Some(end)
    }

    /// Kills a live process, or detaches from it. The process is then gone, even if that has failed.
    pub fn let_go(&mut self, kill: bool) -> Result<()> {
        let result = match &mut self.state {
            State::Live(live) | State::Unattended(live) if kill => live.process_mut().kill(),
            State::Live(live) | State::Unattended(live) => live.process_mut().detach(),
            State::Exited { .. } | State::File(_) | State::Gone(_) => Ok(()),
        };
        self.state.become_gone();
        result
    }

    /// Leaves the process with no client. One that we attached to runs on, and any other stays stopped. Returns the
    /// entry that marks a pause in the recording, if there is one.
    pub fn leave_unattended(&mut self) -> Result<Option<Entry>> {
        let State::Live(live) = &mut self.state else { return Ok(None) };
        live.ignore_forks()?;
        if !live.process().is_attached() {
            return Ok(None);
        }
        // Tracing may have pinned it, and would go on costing it time for as long as nobody comes.
        let pause = live.pause_recording();
        live.run_free()?;
        self.state.change(|state| if let State::Live(live) = state { State::Unattended(live) } else { state });
        Ok(pause)
    }

    /// Sends an unattended process on from a stop, with the signal of that stop.
    pub fn pass_stop(&mut self, stop: Stop) -> Result<()> {
        let State::Unattended(live) = &mut self.state else { return Ok(()) };
        let signal = if let StopReason::Signal(signal @ Signal(1..)) = stop.reason { Some(signal) } else { None };
        live.signal().take();
        live.process_mut().resume(&[(stop.thread, Action::Continue(signal))], true)
    }

    /// Interrupts an unattended process, for a client that has come. Returns whether there is a stop to wait for.
    pub fn reclaim(&mut self) -> Result<bool> {
        if !self.is_unattended() {
            return Ok(false);
        }
        self.state.change(|state| if let State::Unattended(live) = state { State::Live(live) } else { state });
        if let Some(live) = self.live_mut() {
            live.process_mut().pass_signals(&[]);
            live.process_mut().interrupt()?;
        }
        Ok(true)
    }
}

impl EndState for Inferior {
    fn architecture(&self) -> Architecture {
        match self.state.source() {
            Source::Live(live) => live.process().architecture(),
            Source::Recorded(recorded) => recorded.architecture(),
        }
    }

    fn has_thread(&self, thread: ThreadId) -> bool {
        match self.state.source() {
            Source::Live(live) => live.is_alive(thread),
            Source::Recorded(recorded) => recorded.registers(thread).is_some(),
        }
    }

    fn thread_to_select(&self, selected: ThreadId) -> ThreadId {
        self.live().map_or(selected, |live| live.thread_to_select(selected))
    }

    fn registers(&mut self, thread: ThreadId) -> Option<Registers> {
        self.read_registers(thread).ok()
    }

    fn signature_masks(&mut self, thread: ThreadId) -> [Option<u128>; 2] {
        if self.signature_masks.is_none() {
            self.read_signature_masks(thread);
        }
        self.signature_masks.unwrap_or_default()
    }

    fn read_memory(&mut self, address: Address, buffer: &mut [u8]) -> usize {
        match self.state.source_mut() {
            Source::Live(live) => live.process_mut().read_memory(address, buffer),
            Source::Recorded(recorded) => recorded.read_memory(address, buffer),
        }
    }

    fn code(&mut self, thread: ThreadId, history: Option<&History>) -> Arc<AddressSpace> {
        match self.state.source_mut() {
            Source::Live(live) => live.process_mut().code(),
            Source::Recorded(recorded) => recorded.code(thread, history),
        }
    }

    fn evidence(&mut self, histories: &Histories) -> Evidence {
        if let Some((process, _)) = self.state.exited() {
            return process.evidence(histories, true);
        }
        match self.state.source_mut() {
            Source::Live(live) => live.evidence(histories, false),
            Source::Recorded(recorded) => recorded.evidence().clone(),
        }
    }

    fn revision(&self) -> u64 {
        self.live().map_or(0, LiveProcess::revision)
    }
}

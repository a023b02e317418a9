//! What belongs to one connection of GDB.

use etmdb_core::{Address, Breakpoint, LibraryList, Register, Registers, Stop, StopReason, ThreadId};
use etmdb_history::Direction;
use etmdb_replay::{Access, Extent, Jump, Move, Places};
use gdbstub_target::{ClientKind, Conditions, Error, Result, Resume};

use super::error::refused;
use super::exchange::{Drift, Exchange};
use super::explain::Told;
use super::libraries::Libraries;
use super::monitor::listings::Listings;
use super::monitor::questions::Questions;
use super::monitor::save::Save;
use super::profile::Profile;
use super::quirks::calls::Calls;
use super::quirks::conditions::SharedSites;
use super::quirks::finish::{FinishDetector, Intent};
use super::quirks::hold::Hold;
use super::quirks::nameless::stop_in_nameless_caller;
use super::quirks::past_signals::PastSignals;
use super::quirks::shown_place::{HOW_TO_SEE, ShownPlace};
use super::quirks::stack_cache::StackCache;
use super::quirks::stand_ins::{StandIns, is_passing};
use super::quirks::thumb_entry::has_missed_entry;
use super::quirks::watchpoints::Watchpoints;
use super::session::Session;
use super::ticker::Ticker;
use super::unwinder::GdbView;

/// The state of one connection. It is dropped when GDB disconnects.
///
/// Most events bear on several of its parts. Each event has one method here, which tells them all.
#[derive(Default)]
pub struct Client {
    profile: Profile,
    exchange: Exchange,
    drift: Drift,
    told: Told,
    libraries: Libraries,
    ticker: Ticker,

    calls: Calls,
    finish: FinishDetector,
    hold: Hold,
    past_signals: PastSignals,
    shared_sites: SharedSites,
    shown: ShownPlace,
    stack_cache: StackCache,
    stand_ins: StandIns,
    watchpoints: Watchpoints,

    listings: Listings,
    questions: Questions,
    save: Save,
    /// The answer to the script's last request, until it has been fetched.
    script_answer: Option<String>,
}

/// What the client is, and which process it has.
impl Client {
    pub fn profile(&self) -> Profile {
        self.profile
    }

    pub fn libraries(&mut self) -> &mut Libraries {
        &mut self.libraries
    }

    /// Answers GDB's request for the libraries.
    pub fn list_libraries(&mut self, session: &mut Session) -> Result<LibraryList> {
        self.shared_sites.note_library_request();
        self.libraries.list(session)
    }

    /// Notes which program the client is.
    pub fn note_kind(&mut self, session: &mut Session, kind: ClientKind) {
        self.profile.kind = kind;
        session.suit_unwinder(self.profile.unwinder());
    }

    /// Notes that the client is GDB 15 or later.
    pub fn note_recent_gdb(&mut self, session: &mut Session) {
        self.profile.is_recent_gdb = true;
        session.suit_unwinder(self.profile.unwinder());
    }

    /// Notes that GDB has loaded gdb/etmdb.py.
    pub fn note_script(&mut self, session: &mut Session) {
        self.profile.has_script = true;
        session.suit_unwinder(self.profile.unwinder());
    }

    /// Notes that GDB prints to a terminal.
    pub fn note_terminal(&mut self) {
        self.profile.has_terminal = true;
    }

    /// Notes that GDB is told of this process's forks and execs.
    pub fn note_hears_of_events(&mut self) {
        self.profile.hears_of_events = true;
    }

    /// Forgets the `old` process for the `new`. What is known of the client itself, and of its symbol files, stays.
    pub fn change_process(&mut self, old: &mut Session, new: &mut Session) {
        let profile = self.profile.for_next_process();
        new.suit_unwinder(profile.unwinder());
        *new.symbol_files() = old.symbol_files().for_next_process();
        *self = Self { profile, finish: std::mem::take(&mut self.finish), ..Self::default() };
    }

    /// Notes that the history has been deleted or replaced, which leaves the threads elsewhere without a move.
    pub fn note_new_history(&mut self) {
        self.watchpoints.note_jump();
    }
}

/// Requests at a stop.
impl Client {
    /// Notes that GDB is back at its prompt, so its command is over.
    pub fn note_prompt(&mut self, session: &mut Session) {
        self.exchange.note_prompt();
        self.drift.note_prompt();
        self.told.note_prompt(session);
        session.symbol_files().settle();
        self.watchpoints.note_prompt();
        self.finish.note_intent(None);
        self.shared_sites.note_prompt(session);
    }

    /// Notes that GDB has dropped what it had cached.
    pub fn note_flush(&mut self) {
        self.shown.catch_up();
    }

    /// Returns the registers that are known at the place that GDB shows.
    pub fn read_registers(&mut self, session: &mut Session, thread: ThreadId) -> Result<Registers> {
        if let Some(registers) = self.calls.registers(thread) {
            return Ok(registers);
        }
        let registers = self.shown.read(session, |session| registers(session, thread));
        registers.unwrap_or(Ok(Registers::default()))
    }

    /// Fills the start of a buffer from the place that GDB shows, and returns how many bytes that was.
    pub fn read_memory(
        &mut self,
        session: &mut Session,
        thread: ThreadId,
        address: Address,
        buffer: &mut [u8],
    ) -> usize {
        if let Some(length) = self.calls.read_memory(session, address, buffer) {
            return length;
        }
        let read = |session: &mut Session| {
            // GDB stays with a thread that has exited under scheduler locking, but means the process as it is.
            let has_exited = session.inferior().live().is_some_and(|live| !live.is_alive(thread));
            let thread = if has_exited && session.is_at_end() { session.current() } else { thread };
            if let Some(mut view) = session.view_for(thread)
                && let Some(place) = view.place_of_memory(thread)
            {
                return self.stack_cache.read_past(&mut view, place, address, buffer);
            }
            session.present().read_memory(address, buffer)
        };
        let length = self.shown.read(session, read).unwrap_or(0);
        self.watchpoints.note_read(address, &buffer[..length]);
        self.finish.note_read(thread, address, buffer.len());
        self.shared_sites.note_read(session, address, buffer.len());
        length
    }

    /// Returns the `siginfo_t` of the signal at which a thread stands.
    pub fn signal_info(&mut self, session: &mut Session, thread: ThreadId) -> Result<Vec<u8>> {
        self.calls.note_signal_info_read();
        if session.past(thread).is_none() {
            return session.present().signal_info(thread);
        }
        let delivery = session.replayer().places().pending_signal(thread);
        Ok(delivery.and_then(|delivery| delivery.signal_info()).ok_or(Error::Unsupported)?.into())
    }

    /// Changes a register of the live process or of a call in the past, unless GDB shows an old place.
    pub fn write_register(
        &mut self,
        session: &mut Session,
        thread: ThreadId,
        register: Register,
        value: u128,
    ) -> Result<()> {
        self.shown.refuse_if_stale(session)?;
        if session.writable().is_err()
            && let Ok(registers) = registers(session, thread)
            && self.calls.write_register(session, (thread, registers), register, value)?
        {
            return Ok(());
        }
        session.write_register(thread, register, value)
    }

    /// Changes the memory of the live process or of a call in the past, unless GDB shows an old place.
    pub fn write_memory(
        &mut self,
        session: &mut Session,
        thread: ThreadId,
        address: Address,
        bytes: &[u8],
    ) -> Result<()> {
        self.shown.refuse_if_stale(session)?;
        if session.writable().is_err()
            && let Ok(registers) = registers(session, thread)
            && self.calls.write_memory(session, (thread, registers), address, bytes)?
        {
            return Ok(());
        }
        let process = session.before_memory_edit()?;
        self.watchpoints.note_write(address, bytes.len() as u64);
        process.write_memory(address, bytes).map_err(refused)
    }

    pub fn insert_breakpoint(
        &mut self,
        session: &mut Session,
        breakpoint: Breakpoint,
        conditions: Option<Conditions>,
    ) -> Result<()> {
        self.finish.note_insertion(breakpoint);
        let condition = self.shared_sites.note_insertion(session, breakpoint, conditions);
        session.edit_breakpoints().insert(breakpoint, condition)
    }

    pub fn remove_breakpoint(&mut self, session: &mut Session, breakpoint: Breakpoint) -> Result<()> {
        self.shared_sites.note_removal(breakpoint);
        session.edit_breakpoints().remove(breakpoint)
    }

    /// Returns what GDB is to print now. `work` is what the resume under way is busy with.
    pub fn take_console_output(&mut self, session: &mut Session, work: Option<String>) -> String {
        session.relay_warnings();
        let doubts = self.told.new_doubts(session.inferior());
        let progress = self.ticker.tick(work, session.console().is_empty(), self.profile.has_terminal);
        doubts + &progress + &session.console().take()
    }
}

/// Resumes and stops.
impl Client {
    pub fn exchange(&self) -> &Exchange {
        &self.exchange
    }

    pub fn calls(&mut self) -> &mut Calls {
        &mut self.calls
    }

    /// Notes that GDB asks for a resume. That may then begin more than once.
    pub fn note_request(&mut self, session: &mut Session, resume: &mut Resume) {
        self.past_signals.remove_from(resume);
        self.shown.catch_up();
        self.shared_sites.note_resume(session, resume.has_step());
    }

    /// Drops what a resume outdates. Returns a stop that GDB is owed in its place, for a store that it has missed.
    pub fn begin_resume(&mut self, session: &mut Session) -> Option<Stop> {
        self.listings.forget_pages();
        self.save = Save::default();
        self.exchange.take_deferred();
        if self.exchange.is_at_watchpoint() { None } else { self.watchpoints.missed_store(session) }
    }

    /// Whether the next step is to report a stop without moving.
    pub fn is_held(&self) -> bool {
        self.hold.is_on()
    }

    /// Returns the stop that answers such a step.
    pub fn held_stop(&mut self, session: &mut Session, thread: ThreadId, passes_breakpoint: bool) -> Stop {
        self.hold.stop(session, &mut self.libraries, thread, passes_breakpoint)
    }

    /// Looks at a reverse continue. If a command has lost its way and would run to the start of history, puts the thread
    /// where that should end, and returns true.
    pub fn stop_runaway(&self, session: &mut Session, thread: ThreadId) -> bool {
        let view = &mut session.view();
        self.exchange.goes_on_from_other_stop()
            && (stop_in_nameless_caller(view, &self.finish, thread).is_some()
                || has_missed_entry(view, &self.finish, thread) == Some(true))
    }

    /// Notes that the live process is to run.
    pub fn note_live_resume(&mut self, session: &Session, others_continue: bool) {
        self.watchpoints.note_resume(session.replayer().breakpoints(), self.exchange.is_at_watchpoint());
        self.drift.note_joint_move();
        self.exchange.note_live_resume(others_continue);
    }

    /// Keeps a resume until the process has made a step of our own.
    pub fn defer(&mut self, resume: Resume) {
        self.exchange.defer(resume);
    }

    /// Returns that resume, once.
    pub fn take_deferred(&mut self) -> Option<Resume> {
        self.exchange.take_deferred()
    }

    /// Begins a move through the past, and tells the user what limits it.
    pub fn begin_move(
        &mut self,
        session: &mut Session,
        thread: ThreadId,
        direction: Direction,
        extent: Extent,
    ) -> Move {
        session.note_visit_to_past();
        let view = &mut session.view();
        self.watchpoints.note_resume(view.breakpoints(), self.exchange.is_at_watchpoint());
        let begins_command = self.exchange.note_move();
        if begins_command {
            view.begin_command(thread);
            self.finish.begin_command(view, thread);
        }
        if matches!(&extent, Extent::Step(range) if !range.is_empty()) {
            self.finish.note_range_step();
        }
        let (movement, notice) = view.begin_move(thread, direction, extent);
        let mut lines = self.told.notices(view.histories(), notice.as_slice(), movement.is_step());
        if movement.is_ordered_search() {
            let had_drifted = self.drift.take();
            if had_drifted && movement.has_watchpoints() {
                lines.push(
                    "Warning: steps have left the threads at different times, so a hit may not be the nearest of all."
                        .into(),
                );
            }
        }
        session.console().say_all(lines);
        movement
    }

    /// Returns the reason to report for an access that a move has come to.
    pub fn stop_at_access(&self, session: &mut Session, thread: ThreadId, access: Access) -> StopReason {
        self.watchpoints.stop_at(session, thread, access)
    }

    /// Ends a move, and tells the user what it passed over.
    pub fn end_move(&mut self, session: &mut Session, movement: &Move) {
        let view = &mut session.view();
        if movement.searches_all_threads() {
            self.drift.note_joint_move();
        } else {
            self.drift.note_lone_move(|| movement.has_passed_others(view));
        }
        let lines = self.told.notices(view.histories(), &movement.notices(view), movement.is_step());
        session.console().say_all(lines);
    }

    /// Returns what to tell the user, if a thread's hit of a breakpoint may end a `finish` whose result is not known.
    pub fn unknown_result(&mut self, session: &mut Session, thread: ThreadId) -> Option<String> {
        self.finish.unknown_result(&mut session.view(), thread)
    }

    /// Returns what the user must know of the frames and registers at a stop in the past.
    pub fn explain_stop(&mut self, view: &mut GdbView<'_>, stop: Stop) -> Vec<String> {
        let mut lines = self.told.frames(view, stop.thread, self.profile.has_script);
        if !is_passing(view, &mut self.finish, stop) {
            lines.extend(self.stand_ins.announce(view, stop.thread));
            lines.extend(self.told.loss(view, stop.thread));
        }
        lines
    }

    /// Notes the stop that GDB is told of.
    pub fn note_stop(&mut self, session: &mut Session, stop: Stop) {
        self.exchange.note_stop(stop.reason);
        self.past_signals.note_stop(stop, session.replayer().places().pending_signal(stop.thread).is_some());
        self.watchpoints.note_stop(session, stop);
        self.shared_sites.note_stop(session, stop);
    }
}

/// What arrives after `monitor`.
impl Client {
    pub fn listings(&mut self) -> &mut Listings {
        &mut self.listings
    }

    pub fn questions(&mut self) -> &mut Questions {
        &mut self.questions
    }

    pub fn save(&mut self) -> &mut Save {
        &mut self.save
    }

    /// Notes that a line begins, so that the one before can no longer be taken back.
    pub fn begin_line(&mut self) {
        self.shown.begin_command();
    }

    /// Drops the listing, the question or the save that an earlier command has left unfinished.
    pub fn abandon_unfinished(&mut self) {
        self.listings.abandon();
        self.questions.abandon();
        self.save = Save::default();
    }

    /// Notes the end of a line that a user has typed, which found the threads at `before`. If it named no thread, it
    /// was taken to be for `inferred`. Returns what to add to its output.
    pub fn end_typed_line(&mut self, session: &Session, before: Places, inferred: Option<ThreadId>) -> String {
        let mut text = String::new();
        if session.replayer().places().in_past() != before.in_past() && self.profile.is_gdb() {
            text = format!("GDB shows the old place until it resumes.\n{HOW_TO_SEE}\n");
            self.shown.note_jump(&before);
        }
        if let Some(thread) = inferred {
            self.shown.note_inferred_thread(thread, before);
        }
        text
    }

    /// Undoes that line and fails, if it was for another thread than the one that GDB now turns out to be in.
    pub fn retract_line(&mut self, session: &mut Session, selected: ThreadId) -> Result<()> {
        self.shown.retract_command(session, selected)
    }

    /// Makes a jump, and returns what the user must know of the frames and registers at the new place.
    pub fn jump(&mut self, session: &mut Session, selected: ThreadId, jump: Jump) -> Vec<String> {
        session.note_visit_to_past();
        let view = &mut session.view();
        self.hold.note_jump(view.pc(selected));
        jump.make(view, selected);
        self.listings.forget_pages();
        self.drift = Drift::default();
        self.watchpoints.note_jump();
        let mut lines = self.told.frames(view, selected, self.profile.has_script);
        lines.extend(self.stand_ins.announce(view, selected));
        lines.extend(self.told.loss(view, selected));
        lines
    }

    /// Makes the next step report a stop without moving, so that GDB shows the place of a jump.
    pub fn hold(&mut self) {
        self.hold.turn_on();
        // The Python script goes on to give its watchpoints their new values.
        if self.profile.has_script {
            self.watchpoints.note_refresh();
        }
    }

    /// Notes what the script says of the next command.
    pub fn note_intent(&mut self, intent: Option<Intent>) {
        self.finish.note_intent(intent);
    }

    /// Keeps the answer to a request of the script's, until it is fetched.
    pub fn keep_answer(&mut self, answer: String) {
        self.script_answer = Some(answer);
    }

    /// Returns that answer, once.
    pub fn take_answer(&mut self) -> Option<String> {
        self.script_answer.take()
    }
}

/// Returns the registers that are known where a thread stands.
fn registers(session: &mut Session, thread: ThreadId) -> Result<Registers> {
    if let Some(mut view) = session.view_for(thread) {
        if let Some(registers) = view.registers(thread) {
            return Ok(registers);
        } else if view.may_have_run_unseen(thread) {
            return Ok(Registers::default());
        }
    }
    session.present().registers(thread)
}

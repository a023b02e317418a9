//! What belongs to one connection of GDB.

use etmdb_core::StopReason;
use gdbstub_target::Resume;

use super::explain::Told;
use super::libraries::Libraries;
use super::monitor::listings::Listings;
use super::monitor::save::Save;
use super::profile::Profile;
use super::quirks::finish::FinishDetector;
use super::quirks::hold::Hold;
use super::quirks::shown_place::ShownPlace;
use super::quirks::stack_cache::StackCache;
use super::quirks::stand_ins::StandIns;
use super::quirks::watchpoints::Watchpoints;
use super::ticker::Ticker;
use crate::inferior::is_breakpoint;

/// The state of one connection, in parts that each keep their own rules. It is dropped when GDB disconnects.
#[derive(Default)]
pub struct Client {
    pub profile: Profile,
    pub exchange: Exchange,
    pub drift: Drift,
    pub told: Told,
    pub libraries: Libraries,
    pub ticker: Ticker,

    pub finish: FinishDetector,
    pub hold: Hold,
    pub shown: ShownPlace,
    pub stack_cache: StackCache,
    pub stand_ins: StandIns,
    pub watchpoints: Watchpoints,

    pub listings: Listings,
    pub save: Save,
    /// The answer to the script's last request, until it has been fetched.
    pub script_answer: Option<String>,
}

/// Where GDB is in its exchange of resumes and stops. One of its commands may be made of many.
#[derive(Default)]
pub struct Exchange {
    /// The reason of the last stop that it was told of.
    last_stop: Option<StopReason>,
    /// Whether it has been back to its prompt since it last moved in the past.
    was_at_prompt: bool,
    /// Whether its last live resume was of one thread alone, as a step over a breakpoint is.
    pub holds_other_threads: bool,
    /// What it has asked for, while the process makes a step of our own first.
    pub after_step: Option<Resume>,
}

impl Exchange {
    pub fn note_stop(&mut self, reason: StopReason) {
        self.last_stop = Some(reason);
    }

    pub fn note_prompt(&mut self) {
        self.was_at_prompt = true;
    }

    /// Notes that a move in the past begins, and returns whether it is the first of a command.
    pub fn note_move(&mut self) -> bool {
        std::mem::take(&mut self.was_at_prompt)
    }

    /// Whether GDB is going on with a command, from a stop at a breakpoint.
    pub fn goes_on_from_breakpoint(&self) -> bool {
        !self.was_at_prompt && self.last_stop.is_some_and(is_breakpoint)
    }

    /// Whether GDB is going on with a command, from any other stop.
    pub fn goes_on_from_other_stop(&self) -> bool {
        !self.was_at_prompt && !self.last_stop.is_some_and(is_breakpoint)
    }

    /// Whether the last stop was at a watchpoint.
    pub fn is_at_watchpoint(&self) -> bool {
        matches!(self.last_stop, Some(StopReason::Watchpoint(..)))
    }
}

/// Whether steps have taken one thread past what another did, which leaves the threads at different times.
#[derive(Default)]
pub struct Drift {
    now: bool,
    /// GDB's own steps within a command do not count.
    at_prompt: bool,
}

impl Drift {
    /// Notes the end of a move of one thread. `passes_others` is asked only if it can make a difference.
    pub fn note_lone_move(&mut self, passes_others: impl FnOnce() -> bool) {
        self.now = self.now || passes_others();
    }

    /// Notes that all the threads have moved together.
    pub fn note_joint_move(&mut self) {
        self.now = false;
    }

    pub fn note_prompt(&mut self) {
        self.at_prompt = self.now;
    }

    /// Returns, once, whether the threads were at different times at the last prompt.
    pub fn take(&mut self) -> bool {
        std::mem::take(&mut self.at_prompt)
    }
}

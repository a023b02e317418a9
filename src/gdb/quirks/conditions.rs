//! Decides which of the conditions that GDB sends can be trusted to pass over a hit.
//!
//! GDB sends one breakpoint for all that it has at an address. If `step`, `next` or `finish` makes one of its own where
//! a conditional one is inserted already, it sends nothing, and may even send the old conditions again later. A server
//! that went by those would run past the end of the command. So every hit at such an address is reported.
//!
//! GDB reads the instruction whenever it makes a breakpoint, which shows the address. It also reads one before it
//! steps. If it has read none in a command, as in a program without symbols or with `trust-readonly-sections` on, it
//! may have made one unseen at any address. But it makes none when it only goes on from a conditional breakpoint,
//! or from the one with which it follows the dynamic linker.

use std::collections::HashSet;
use std::rc::Rc;

use etmdb_core::{Address, Breakpoint, Condition, Stop, StopReason, ThreadId};
use etmdb_replay::{EndState, site};
use gdbstub_target::Conditions;

use crate::gdb::session::Session;
use crate::gdb::unwinder::aarch64::ARTIFICIAL_STACK;
use crate::inferior::is_breakpoint;

/// Where GDB is in a command.
#[derive(Default, PartialEq, Eq)]
enum Command {
    #[default]
    AtPrompt,
    Running,
    /// It has been told of a stop after which it may make a breakpoint and run on. A `hit` has its address.
    Stopped {
        hit: Option<Address>,
    },
}

/// How far GDB is in going on from a conditional breakpoint, or the dynamic linker's, that a continue has hit.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Passing {
    /// It is doing something else.
    #[default]
    No,
    /// It is continuing, and may come to one.
    Continuing,
    /// It is at a breakpoint with no condition, which may yet prove to be the dynamic linker's.
    AtOtherHit,
    AtHit,
    SteppingOver,
    Beyond,
}

/// The addresses at which GDB may have a breakpoint of its own behind a conditional one.
#[derive(Default)]
pub struct SharedSites {
    sites: HashSet<Address>,
    command: Command,
    passing: Passing,
    /// Whether GDB has asked for an instruction in this command.
    reads_code: bool,
}

impl SharedSites {
    /// Notes that GDB inserts a breakpoint, and returns the condition that it is to have.
    pub fn note_insertion(
        &mut self,
        session: &mut Session,
        breakpoint: Breakpoint,
        conditions: Option<Conditions>,
    ) -> Option<Rc<dyn Condition>> {
        // What GDB read at its prompt may have been before the user changed the setting.
        if self.command == Command::AtPrompt {
            self.reads_code = false;
        }
        let (mut conditions, address) = conditions.zip(site(&breakpoint))?;
        // An artificial address that the user has copied means something only to the frames that GDB is shown.
        if self.sites.contains(&address) || conditions.mentions(&ARTIFICIAL_STACK) {
            return None;
        }
        if session.latest_code(session.current()).lacks_references(address) {
            conditions.rule_out_references();
        }
        Some(Rc::new(conditions))
    }

    /// Notes that GDB removes a breakpoint. Within a command, it does that only to step over it.
    pub fn note_removal(&mut self, breakpoint: Breakpoint) {
        if self.command == Command::AtPrompt
            && let Some(address) = site(&breakpoint)
        {
            self.sites.remove(&address);
        }
    }

    /// Notes a read of memory, which may be the making of a breakpoint.
    pub fn note_read(&mut self, session: &mut Session, address: Address, length: usize) {
        if !matches!(length, 2 | 4) {
            return;
        }
        self.reads_code = self.reads_code || session.latest_code(session.current()).module(address).is_some();
        // GDB looks at the instruction of a hit too, and never waits at one that it is about to step over.
        if self.command != (Command::Stopped { hit: Some(address) }) {
            self.distrust(session, |site| site == address);
        }
    }

    /// Notes that GDB asks for the libraries, as it does at the dynamic linker's breakpoint.
    pub fn note_library_request(&mut self) {
        if self.passing == Passing::AtOtherHit {
            self.passing = Passing::AtHit;
        }
    }

    pub fn note_resume(&mut self, session: &mut Session, has_step: bool) {
        let is_passing = matches!(self.passing, Passing::AtHit | Passing::Beyond);
        if matches!(self.command, Command::Stopped { .. }) && !self.reads_code && !is_passing {
            self.distrust(session, |_| true);
        }
        self.passing = match self.passing {
            _ if !has_step => Passing::Continuing,
            Passing::AtHit => Passing::SteppingOver,
            _ => Passing::No,
        };
        self.command = Command::Running;
    }

    pub fn note_stop(&mut self, session: &mut Session, Stop { thread, reason }: Stop) {
        if is_breakpoint(reason) && session.replayer().breakpoints().has_conditions() {
            self.command = Command::Stopped { hit: pc(session, thread) };
        } else if is_breakpoint(reason)
            || matches!(reason, StopReason::Stepped | StopReason::Signal(_) | StopReason::Watchpoint(..))
        {
            self.command = Command::Stopped { hit: None };
        }
        let breakpoints = session.replayer().breakpoints();
        let is_at_condition =
            matches!(self.command, Command::Stopped { hit: Some(pc) } if breakpoints.has_condition_at(pc));
        self.passing = match self.passing {
            Passing::Continuing if is_at_condition => Passing::AtHit,
            Passing::Continuing if is_breakpoint(reason) => Passing::AtOtherHit,
            Passing::SteppingOver if reason == StopReason::Stepped => Passing::Beyond,
            _ => Passing::No,
        };
    }

    /// Notes that the command is over. A breakpoint that is still inserted stays in doubt until it is removed.
    pub fn note_prompt(&mut self, session: &Session) {
        self.command = Command::AtPrompt;
        self.passing = Passing::No;
        self.reads_code = false;
        self.sites.retain(|&address| session.replayer().breakpoints().hit_at(address).is_some());
    }

    fn distrust(&mut self, session: &mut Session, is_shared: impl Fn(Address) -> bool) {
        self.sites.extend(session.edit_breakpoints().remove_conditions(is_shared));
    }
}

/// Returns the address at which a thread stands.
fn pc(session: &mut Session, thread: ThreadId) -> Option<Address> {
    if let Some(mut view) = session.view_for(thread) {
        return view.pc(thread);
    }
    let register = session.inferior().architecture().pc();
    session.present().registers(thread).ok()?.get_u64(register).map(Address)
}

//! The state of one connection: the target, and what is known of the client.

use std::cell::{RefCell, RefMut};
use std::collections::HashMap;

use etmdb_core::{Breakpoint, OpenFile, StopReason, ThreadId};

use crate::fork::Relatives;
use crate::layout::Layout;
use crate::resume::ResumeBuilder;
use crate::selection::{RegisterRead, SelectionTracker};
use crate::{ClientKind, Conditions, Error, Result, Target};

/// A [`Target`] with the state of its connection. This is the type that `gdbstub` drives.
pub struct Session<'a> {
    /// The target is in a cell because `gdbstub` asks for some objects through a shared reference.
    target: RefCell<&'a mut dyn Target>,
    pub layout: Layout,
    pub client: Client,
    /// The thread whose registers GDB last asked for, or that last stopped.
    pub selected: ThreadId,
    pub selection: SelectionTracker,
    /// The thread whose registers GDB may not read, beyond those that came with its stop.
    pub guarded: Option<ThreadId>,
    pub resume: ResumeBuilder,
    pub relatives: Relatives,
    /// The files that GDB has open, by descriptor.
    pub files: HashMap<u32, Box<dyn OpenFile>>,
    /// Whether GDB last chose the file system of the process, rather than that of the server.
    pub reads_for_process: bool,
    /// The conditions of the packet in hand, if that inserts a breakpoint.
    pub conditions: Option<Conditions>,
    /// The reply to the packet in hand, if that has failed in a way that an error number cannot express.
    pub error_reply: Option<ErrorReply>,
}

/// What the client has said of itself.
#[derive(Default)]
pub struct Client {
    pub kind: ClientKind,
    /// Whether it stays connected when the process is gone.
    pub is_extended: bool,
    /// Whether it can be told that no resumed thread is left.
    pub takes_no_resumed: bool,
    /// Whether it has been promised a stop at each fork, vfork and exec.
    pub takes_fork_events: bool,
}

/// A failure that is more than an error number.
pub enum ErrorReply {
    /// The reason, for GDB to show.
    Text(String),
    /// The request is not supported, so GDB should use its fallback.
    Unsupported,
}

impl<'a> Session<'a> {
    pub fn new(target: &'a mut dyn Target) -> Self {
        Self {
            layout: Layout::new(target.architecture()),
            selected: target.current_thread(),
            selection: SelectionTracker::new(target.current_thread()),
            target: RefCell::new(target),
            client: Client::default(),
            guarded: None,
            resume: ResumeBuilder::default(),
            relatives: Relatives::default(),
            files: HashMap::new(),
            reads_for_process: false,
            conditions: None,
            error_reply: None,
        }
    }

    pub fn target(&mut self) -> &mut dyn Target {
        *self.target.get_mut()
    }

    /// Returns the target to a caller that has only a shared reference.
    pub fn borrow_target(&self) -> RefMut<'_, &'a mut dyn Target> {
        self.target.borrow_mut()
    }

    pub fn identify_client(&mut self, kind: ClientKind) {
        self.client.kind = kind;
        self.target().note_client_kind(kind);
    }

    /// Starts afresh with a target that has become another process or another program.
    pub fn note_new_process(&mut self) {
        if self.client.takes_fork_events {
            self.client.takes_fork_events = self.target().report_events().is_ok();
        }
        self.layout = Layout::new(self.target().architecture());
        let thread = self.target().current_thread();
        self.select(thread);
    }

    /// Notes a stop that is about to be reported, if it changes which processes there are.
    pub fn note_process_event(&mut self, reason: StopReason) {
        match reason {
            StopReason::Forked(child) => self.relatives.note_fork(child, false),
            StopReason::Vforked(child) => self.relatives.note_fork(child, true),
            StopReason::Executed => {
                self.relatives.note_exec();
                self.note_new_process();
            }
            _ => {}
        }
    }

    /// Notes that GDB selects this thread, as it does at a stop.
    pub fn select(&mut self, thread: ThreadId) {
        self.selected = thread;
        self.selection = SelectionTracker::new(thread);
        self.guarded = None;
    }

    /// Returns the selected thread. If that is another process's, the target's current thread is selected first.
    pub fn own_thread(&mut self) -> ThreadId {
        if self.relatives.contains(self.selected.0) {
            self.selected = self.target().current_thread();
        }
        self.selected
    }

    /// Notes that GDB is listing the threads, as it does whenever it goes back to its prompt.
    pub fn note_prompt(&mut self) {
        self.guarded = None;
        self.target().note_prompt();
    }

    /// Notes that GDB asks for all registers of the selected thread. Fails if they must be refused.
    pub fn note_register_read(&mut self) -> Result<()> {
        let thread = self.selected;
        if self.guarded == Some(thread) {
            return Err(Error::Failed("The result of the function is not known here".into()));
        }
        match self.selection.note_registers(thread) {
            RegisterRead::Repeated => self.target().note_flush(),
            RegisterRead::AfterCommand if self.client.kind == ClientKind::Gdb => {
                if let Err(error) = self.target().retract_monitor(thread) {
                    self.selection.note_refusal(thread);
                    return Err(error);
                }
            }
            RegisterRead::AfterCommand | RegisterRead::First => {}
        }
        Ok(())
    }

    /// Inserts or removes a breakpoint in the process that GDB has selected.
    pub fn change_breakpoint(&mut self, breakpoint: Breakpoint, is_wanted: bool) -> Result<()> {
        let conditions = self.conditions.take();
        if self.relatives.absorb_breakpoint(breakpoint, is_wanted) {
            Ok(())
        } else if is_wanted {
            self.target().insert_breakpoint(breakpoint, conditions)
        } else {
            self.target().remove_breakpoint(breakpoint)
        }
    }

    /// Detaches from a relative or kills it, or follows the child if GDB detaches from the target after a fork.
    /// Returns `None`, having done nothing, for any other request.
    pub fn leave_process(&mut self, process: u32, kills: bool) -> Option<Result<()>> {
        if self.relatives.contains(process) {
            self.relatives.remove(process);
            Some(if kills { self.target().kill_relative(process) } else { self.target().detach_relative(process) })
        } else if !kills && self.relatives.has_child() {
            Some(self.follow_child())
        } else {
            None
        }
    }

    /// Makes the target the process that a resume names, if it names any. Fails if that would take two processes.
    pub fn choose_process(&mut self, process: Option<u32>) -> Result<()> {
        let own = self.target().process_id();
        self.relatives.select(process);
        if self.relatives.resume_follows_child(process, own)? {
            self.follow_child()?;
            self.relatives.add_vfork_parent(own);
        }
        Ok(())
    }

    fn follow_child(&mut self) -> Result<()> {
        let child = self.relatives.take_child().ok_or(Error::Unsupported)?;
        self.target().follow_child(child.id)?;
        self.relatives.note_followed(&child);
        self.note_new_process();
        for breakpoint in child.breakpoints {
            self.target().insert_breakpoint(breakpoint, None)?;
        }
        Ok(())
    }
}

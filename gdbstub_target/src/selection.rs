//! Works out which thread the user has selected, which GDB never says.
//!
//! A stop selects its thread. `thread N` and `thread apply N` then both ask whether N is alive, though only the first
//! leaves it selected. Python's `InferiorThread.switch` and a front end's `--thread` send nothing at all.
//!
//! But GDB ends every command by looking at the selected thread's pc. So that thread is either one whose registers GDB
//! has cached, or the one whose registers it asks for as soon as the `monitor` command has been answered.

use std::collections::BTreeSet;

use etmdb_core::ThreadId;

/// What the server can tell of the thread that a `monitor` command is meant for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    /// The threads that may be selected, unless [`Target::retract_monitor`](crate::Target::retract_monitor) follows.
    pub candidates: BTreeSet<ThreadId>,
    /// The candidates that the client has turned to for more than a listing of all threads.
    pub visited: BTreeSet<ThreadId>,
    /// The thread that the client last read from, or that last stopped. A script can make that the selected one.
    pub last_read: ThreadId,
}

impl From<ThreadId> for Selection {
    fn from(thread: ThreadId) -> Self {
        Self { candidates: [thread].into(), visited: [thread].into(), last_read: thread }
    }
}

/// What a read of all of a thread's registers shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RegisterRead {
    /// GDB has not had them since the stop, or since it last flushed its cache.
    First,
    /// GDB has had them before, so it has flushed its cache.
    Repeated,
    /// It is a first read, and may be the one that ends a `monitor` command.
    AfterCommand,
}

/// The last thing that GDB has done.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Event {
    /// It has listed the threads.
    Listing,
    /// It has asked whether a thread is alive. `is_sure` says that a command which comes next is for that thread.
    /// Otherwise a `thread apply` may have come and gone with no other packet.
    Switch { thread: ThreadId, is_sure: bool },
    /// It has sent a `monitor` command.
    Command,
    /// It has read registers or memory.
    Read,
}

/// What GDB may be doing to every thread in turn, after it has listed them.
enum Tour {
    None,
    /// `info threads` reads from each thread of the list in order, and has begun on the first `reached`.
    Frames {
        list: Vec<ThreadId>,
        reached: usize,
    },
    /// `thread apply all monitor` has come to these threads.
    Commands(BTreeSet<ThreadId>),
}

/// Follows the packets since the last stop.
pub struct SelectionTracker {
    /// The threads whose registers GDB has cached.
    cached: BTreeSet<ThreadId>,
    /// The threads that GDB has turned to for more than a listing of all threads.
    visited: BTreeSet<ThreadId>,
    /// The tour under way. This is `None` until GDB has listed the threads for the stop itself.
    tour: Option<Tour>,
    last: Event,
}

impl SelectionTracker {
    /// Starts at a stop of this thread.
    pub fn new(thread: ThreadId) -> Self {
        Self { cached: [thread].into(), visited: [thread].into(), tour: None, last: Event::Read }
    }

    /// Notes that GDB has been given this list of threads.
    pub fn note_listing(&mut self, list: Vec<ThreadId>) {
        self.end_tour();
        self.tour = Some(if self.tour.is_some() { Tour::Frames { list, reached: 0 } } else { Tour::None });
        self.last = Event::Listing;
    }

    /// Notes that GDB has asked whether a thread is alive, as it does before it switches to one.
    pub fn note_switch(&mut self, thread: ThreadId) {
        match (self.last, &self.tour) {
            (Event::Listing, Some(Tour::Frames { .. })) => self.tour = Some(Tour::Commands(BTreeSet::new())),
            (Event::Command | Event::Read, Some(Tour::Commands(_))) => {}
            _ => self.end_tour(),
        }
        let is_next = matches!(&mut self.tour, Some(Tour::Commands(done)) if !done.contains(&thread));
        self.visited.insert(thread);
        self.last = Event::Switch { thread, is_sure: is_next || !self.cached.contains(&thread) };
    }

    /// Notes a read from a thread.
    pub fn note_read(&mut self, thread: ThreadId) {
        match &mut self.tour {
            Some(Tour::Frames { list, reached }) if list.get(*reached) == Some(&thread) => *reached += 1,
            Some(Tour::Frames { list, reached }) if list[..*reached].last() == Some(&thread) => {}
            Some(Tour::Commands(done)) if done.contains(&thread) => {}
            _ => {
                self.end_tour();
                self.visited.insert(thread);
            }
        }
        self.last = Event::Read;
    }

    /// Notes a read of all registers. After a flush of its cache, GDB starts with the selected thread.
    pub fn note_registers(&mut self, thread: ThreadId) -> RegisterRead {
        let last = self.last;
        self.note_read(thread);
        if self.cached.insert(thread) {
            return if last == Event::Command { RegisterRead::AfterCommand } else { RegisterRead::First };
        }
        self.cached = [thread].into();
        self.visited = [thread].into();
        RegisterRead::Repeated
    }

    /// Notes that GDB was refused the registers of a thread, and so will ask again.
    pub fn note_refusal(&mut self, thread: ThreadId) {
        self.cached.remove(&thread);
    }

    /// Notes that a command has arrived, and returns the threads that it may be meant for.
    pub fn note_command(&mut self, last_read: ThreadId) -> Selection {
        let previous = self.last;
        self.last = Event::Command;
        if let Event::Switch { thread, is_sure: true } = previous {
            if let Some(Tour::Commands(done)) = &mut self.tour {
                done.insert(thread);
            }
            return Selection { last_read, ..thread.into() };
        }
        self.end_tour();
        Selection { candidates: &self.cached | &self.visited, visited: self.visited.clone(), last_read }
    }

    /// Ends the tour. Reads that have not gone through the whole list were not those of `info threads`.
    fn end_tour(&mut self) {
        let Some(tour) = &mut self.tour else { return };
        if let Tour::Frames { list, reached } = tour
            && *reached < list.len()
        {
            self.visited.extend(&list[..*reached]);
        }
        *tour = Tour::None;
    }
}

//! The names of the program's threads, which Linux forgets as soon as they exit.

use std::collections::BTreeMap;
use std::fs;

use etmdb_core::{Thread, ThreadId};

use crate::exited_threads::ExitedThreads;

/// The names of the living threads, and of those that exited while they were traced.
pub struct ThreadNames {
    pid: u32,
    /// The program's name, which a thread has until it is given another.
    program: String,
    /// The names of the living threads, as they were last seen.
    living: BTreeMap<ThreadId, String>,
    pub exited: ExitedThreads,
}

impl ThreadNames {
    pub fn new(pid: u32, program: String) -> Self {
        Self { pid, living: [(ThreadId(pid), program.clone())].into(), program, exited: ExitedThreads::default() }
    }

    /// Returns the name of a thread, and does not remember it. A thread that the program has not named has QEMU's name,
    /// so it is given the program's, as on a board.
    pub fn peek(&self, thread: ThreadId) -> String {
        let name = fs::read_to_string(format!("/proc/{}/task/{thread}/comm", self.pid)).unwrap_or_default();
        if name.is_empty() || name.starts_with("qemu") {
            return self.living.get(&thread).unwrap_or(&self.program).clone();
        }
        name.trim_end().into()
    }

    /// Returns the name of a living thread, and remembers it.
    pub fn current(&mut self, thread: ThreadId) -> String {
        let name = self.peek(thread);
        self.living.insert(thread, name.clone());
        name
    }

    pub fn note_running(&mut self, thread: ThreadId) {
        if !self.living.contains_key(&thread) {
            self.current(thread);
        }
    }

    /// Notes the exit of a thread. Its name is kept if it is traced, since only a thread that has a history is ever
    /// named again.
    pub fn note_exit(&mut self, thread: ThreadId, is_traced: bool) {
        if is_traced {
            let name = self.current(thread);
            self.exited.push(Thread { id: thread, name });
        }
        self.living.remove(&thread);
    }

    pub fn note_exit_of_all(&mut self, is_traced: bool) {
        while let Some((&thread, _)) = self.living.first_key_value() {
            self.note_exit(thread, is_traced);
        }
    }
}

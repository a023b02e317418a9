//! Keeps GDB at the old place after a jump that it has not noticed, and takes back one that was for the wrong thread.
//!
//! Nothing in the answer to a `monitor` command makes GDB drop what it has cached. Its old registers would then lead it
//! through the new place's memory. So its reads are answered from the old place, until it resumes or reads those again.

use etmdb_core::ThreadId;
use etmdb_replay::Places;
use gdbstub_target::Result;

use crate::gdb::error::failure;
use crate::gdb::session::Session;

pub const HOW_TO_SEE: &str =
    "To see the new place: maintenance flush register-cache, maintenance flush dcache, and then frame.";

/// Where GDB takes the threads to be, if bare `monitor` commands have put them elsewhere.
#[derive(Default)]
pub struct ShownPlace {
    /// The place that GDB still shows.
    stale: Option<Places>,
    /// The thread that the last command was taken to be for, if it named none, and the place before that command.
    inferred: Option<(ThreadId, Places)>,
}

impl ShownPlace {
    /// Notes that a command has left this place, and that GDB does not know.
    pub fn note_jump(&mut self, before: &Places) {
        if self.stale.is_none() {
            self.stale = Some(before.clone());
        }
    }

    /// Notes that GDB has dropped what it had cached.
    pub fn catch_up(&mut self) {
        self.stale = None;
    }

    /// Notes that a command begins, so that the one before can no longer be taken back.
    pub fn begin_command(&mut self) {
        self.inferred = None;
    }

    /// Notes that a command named no thread, and was taken to be for this one.
    pub fn note_inferred_thread(&mut self, thread: ThreadId, before: Places) {
        self.inferred = Some((thread, before));
    }

    /// Does a read at the place that GDB shows. Returns `None` if `record stop` has deleted that place.
    pub fn read<T>(&mut self, session: &mut Session, read: impl FnOnce(&mut Session) -> T) -> Option<T> {
        let Some(shown) = &mut self.stale else { return Some(read(session)) };
        let view = session.view();
        let is_kept = |(&thread, &position)| view.history(thread).is_ok_and(|history| history.first() <= position);
        if !shown.in_past().iter().all(is_kept) {
            return None;
        }
        Some(session.read_at(shown, read))
    }

    /// Fails if GDB shows an old place. It would work out what to write, and where, from the registers there.
    pub fn refuse_if_stale(&self, session: &Session) -> Result<()> {
        match &self.stale {
            Some(shown) if shown.in_past() != session.replayer().places().in_past() => {
                Err(failure(format!("GDB has not noticed the jump. {HOW_TO_SEE}")))
            }
            _ => Ok(()),
        }
    }

    /// Undoes the last command and fails, if it was for another thread than the one that GDB now turns out to be in.
    pub fn retract_command(&mut self, session: &mut Session, selected: ThreadId) -> Result<()> {
        match self.inferred.take() {
            Some((thread, before)) if thread != selected => {
                session.restore_places(before);
                Err(failure(format!(
                    "The last monitor command was taken to be for thread {thread}, but GDB is now in {selected}. \
                     Nothing has moved. Name the thread, as in `monitor thread {selected} COMMAND`"
                )))
            }
            _ => Ok(()),
        }
    }
}

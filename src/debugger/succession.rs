//! One program giving way to another: at an exec, or when GDB follows a fork into the child.

use std::collections::BTreeMap;

use etmdb_core::{Signal, Stop, StopReason, ThreadId};
use etmdb_decode::default_jobs;
use etmdb_history::{Attribution, Histories, Position};
use etmdb_image::AddressSpace;
use gdbstub_target::{Error, Result};

use super::{Debugger, Subject};
use crate::report::Plain;

/// Why a history starts where it does, when that is no loss of trace.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Fork { parent: u32 },
    Exec,
}

impl Debugger {
    /// The child gets a history of its own, recorded as its parent's was.
    pub(super) fn follow(&mut self, child: u32) -> Result<()> {
        let Subject::Live(live) = &mut self.subject else { return Err(Error::Unsupported) };
        let parent = live.process.id();
        let result = live.process.follow_child(child);
        if live.process.id() != child {
            return result.map_err(super::refused);
        }
        let was_recording = live.recording.take().is_some();
        (live.signal, live.last_stop, live.is_in_vfork) = Default::default();
        live.planted.clear();
        live.names.clear();
        self.histories = Histories::new(Attribution::ByContext).with_jobs(default_jobs()).into();
        self.current = ThreadId(child);
        self.origins = [(self.current, (Position::FIRST, Origin::Fork { parent }))].into();
        self.cursor = Default::default();
        self.bookmarks.clear();
        self.forget_analysis();
        self.note_threads();
        if was_recording && let Err(error) = self.start_recording(&self.settings.trace.clone()) {
            self.say(format_args!("Warning: the child is not being recorded: {error}."));
        }
        result.map_err(super::refused)
    }

    /// Returns the stop to report for an exec.
    pub(super) fn executed(&mut self, stop: Stop) -> Stop {
        let Subject::Live(live) = &mut self.subject else { return stop };
        let (code, name) = (live.process.code(), live.program.clone().unwrap_or_default());
        live.planted.clear();
        self.client.breakpoints.clear();
        self.client.libraries.clear();
        let program = code.modules().iter().find(|module| module.image.path == name);
        // A program that executes itself again keeps its symbols, and so its past.
        if self.drop_other_programs(|space| !program.is_some_and(|program| space.modules().contains(program))) {
            self.forget_analysis();
        }
        if self.client.hears_of_events {
            self.signature_masks = None;
            self.signature_masks(stop.thread);
            return stop;
        }
        if !matches!(&self.subject, Subject::Live(live) if live.is_unattended) {
            self.say(format_args!(
                "The process is now running {}, and its breakpoints are gone. Load that program's symbols.",
                Plain(name.display())
            ));
        }
        Stop { reason: StopReason::Signal(Signal(0)), ..stop }
    }

    /// A file may hold a program that ran before an exec. GDB can be given that as a library, unless it lay where the
    /// last program does.
    pub(super) fn drop_displaced_programs(&mut self) {
        let Subject::File(file) = &self.subject else { return };
        let Some(program) = file.program.clone().filter(|_| file.has_real_threads) else { return };
        self.drop_other_programs(|space| {
            let is_elsewhere = !space.modules().iter().any(|module| super::libraries::is_same(module, &program));
            is_elsewhere && space.modules().iter().any(|module| super::libraries::overlaps(module, &program))
        });
        let Subject::File(file) = &mut self.subject else { return };
        let is_shown = |id| id == self.current || self.histories.get(id).is_some_and(|past| past.instructions() > 0);
        let gone: Vec<_> = self.origins.keys().filter(|&&id| !is_shown(id) && file.registers(id).is_none()).collect();
        file.threads.retain(|thread| !gone.contains(&&thread.id));
    }

    /// GDB has the symbols of one program, and would put their names on another's code. Returns whether any had run.
    fn drop_other_programs(&mut self, is_other: impl Fn(&AddressSpace) -> bool) -> bool {
        let threads: Vec<_> = self.histories.iter().map(|(thread, _)| thread).collect();
        let mut origins = BTreeMap::new();
        for thread in threads {
            let history = self.histories.thread(thread);
            if history.drop_through(&is_other) {
                origins.insert(thread, (history.first(), Origin::Exec));
            }
        }
        let has_dropped = !origins.is_empty();
        self.origins.append(&mut origins);
        has_dropped
    }

    pub(super) fn forget_analysis(&mut self) {
        self.positions.clear();
        self.lead = None;
        self.lose_bookmarks();
        self.threads.clear();
        self.landmarks = Default::default();
        self.frames = None;
        (self.client.values, self.client.births) = (None, None);
        self.client.bystanders.clear();
        self.client.old_values.note_jump();
    }

    pub(super) fn explain_origin(&self, thread: ThreadId, first: Position) -> Option<String> {
        let (_, origin) = self.origins.get(&thread).filter(|(position, _)| *position == first)?;
        Some(match origin {
            Origin::Fork { parent } => format!("History starts where process {parent} forked this one."),
            Origin::Exec => format!(
                "History starts at instruction {first}, after an exec: GDB has no symbols for the program before it. \
                 `etmdb decode` lists both programs of a saved recording."
            ),
        })
    }
}

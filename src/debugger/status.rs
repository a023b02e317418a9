//! `info record`, and what the user is told about the edges and gaps of a history.

use etmdb_core::ThreadId;
use etmdb_decode::{Gap, Loss};
use etmdb_history::{Functions, Position};

use super::{Debugger, Subject};
use crate::report::{Causes, Plain, counted};

impl Debugger {
    /// A warning for each file that is not, or may not be, the build that ran.
    fn doubts(&self) -> Vec<String> {
        let Subject::File(file) = &self.subject else { return Vec::new() };
        file.doubts.iter().map(|doubt| format!("Warning: {doubt}")).collect()
    }

    /// Returns those warnings once to each client. The protocol has no way to do so before its first move.
    pub(super) fn untold_doubts(&mut self) -> String {
        if std::mem::replace(&mut self.client.knows_doubts, true) {
            return String::new();
        }
        self.doubts().iter().map(|line| format!("{line}\n")).collect()
    }

    pub(super) fn info_record(&mut self, thread: ThreadId) -> String {
        let mut lines = self.doubts();
        lines.extend(["Active record target: record-btrace".into(), "Recording format: Arm CoreSight ETM.".into()]);
        match &self.subject {
            Subject::File(file) => {
                lines.push(format!("Source: {}.", Plain(&file.description)));
                lines.extend(file.ending());
            }
            Subject::Live(live) => {
                let Some(setup) = &live.recording else { return "No recording is currently active.\n".into() };
                lines.push(format!("Source: {}.\nSink: {}.", setup.source, setup.sink));
                lines.push(format!("Buffer size: {}kB.", setup.buffer_size / 1024));
            }
        }
        let (instructions, (functions, uncounted), gaps) =
            self.histories.get(thread).map_or((0, (0, 0), 0), |history| {
                // Counting means decoding again, and this command should answer at once.
                let functions = &mut self.threads.entry(thread).or_default().functions;
                let counts = functions.count_some(&mut self.cursor, history, 8 * Functions::MOMENT);
                (history.instructions(), counts, history.gaps().count())
            });
        let bound = if uncounted > 0 { "at least " } else { "" };
        lines.push(format!(
            "Recorded {instructions} instructions in {bound}{functions} functions ({gaps} gaps) for thread {thread}."
        ));
        if uncounted > 0 {
            lines.push("The functions are not all counted yet. `record function-call-history` counts the rest.".into());
        }
        if let Subject::Live(live) = &self.subject {
            lines.extend(live.recording.iter().flat_map(|setup| &setup.mode).map(|mode| format!("Mode: {mode}")));
            lines.extend(live.recording.iter().flat_map(|setup| &setup.notes).map(|note| Plain(note).to_string()));
        }
        lines.extend(self.explain_start(thread));
        lines.extend(self.explain_end(thread));
        lines.push(match self.positions.get(&thread) {
            Some(position) => format!("Replay in progress.  At instruction {position}."),
            None => "At the end of history.".into(),
        });
        lines.extend(self.explain_artificial_stack(thread));
        lines.extend(self.explain_stand_ins(thread));
        if self.is_unborn(thread) {
            lines.push("This thread has not yet started at the time of the others. It shows where it will.".into());
        }
        if self.settings.present_memory && self.past(thread).is_some() {
            lines.push(
                "replay-memory-access is read-write: variables show today's values, not those of the past.".into(),
            );
        }
        lines.join("\n") + "\n"
    }

    /// Why there is no earlier history, unless it is simply that recording began there.
    pub(super) fn explain_start(&self, thread: ThreadId) -> Option<String> {
        let (first, causes) = self
            .histories
            .get(thread)
            .map_or((Position::FIRST, &[][..]), |history| (history.first(), history.lost_before()));
        if let Subject::Live(live) = &self.subject {
            let Some(setup) = &live.recording else {
                return Some("Nothing is being recorded. Start with `monitor record btrace etm`.".into());
            };
            if !live.traces(thread) {
                return Some("This thread is not being recorded.".into());
            } else if causes.contains(&Gap::Lost(Loss::Wrapped)) {
                let advice = Plain(&setup.wrap_advice);
                return Some(format!(
                    "History starts at instruction {first} because the trace buffer wrapped. {advice}"
                ));
            }
        }
        let loss = || format!("History starts at instruction {first}. Before it, {}.", Causes(causes));
        // A recording does not say whether that was for `record stop` or for the bound on history.
        let is_cut = first > Position::FIRST;
        let cut = || format!("History starts at instruction {first}. What came before has been dropped.");
        self.explain_origin(thread, first).or_else(|| (!causes.is_empty()).then(loss)).or_else(|| is_cut.then(cut))
    }

    pub(super) fn explain_end(&self, thread: ThreadId) -> Option<String> {
        let causes = self.history(thread)?.lost_after();
        let loss = (!causes.is_empty()).then(|| format!("History ends early: after it, {}.", Causes(causes)));
        loss.or_else(|| self.explain_exit(thread))
    }

    pub(super) fn explain_exit(&self, thread: ThreadId) -> Option<String> {
        matches!(&self.subject, Subject::Live(live) if !live.alive.contains(&thread))
            .then(|| "This thread has exited, so it shows the past even at the end of its history.".into())
    }

    /// What was lost between `from` and where the thread is now.
    pub(super) fn explain_gaps(&self, thread: ThreadId, from: Position) -> Option<String> {
        let to = self.position(thread);
        let gaps: Vec<_> = self.history(thread)?.gaps_between(from.min(to), from.max(to)).collect();
        let (position, causes) = if to < from { gaps.first() } else { gaps.last() }?;
        let which = if gaps.len() == 1 {
            "a gap".into()
        } else {
            format!("{}, the nearest", counted(gaps.len() as u64, "gap"))
        };
        Some(format!("Warning: crossed {which} before instruction {position}: {}.", Causes(causes)))
    }
}

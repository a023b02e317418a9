//! The wording of what the user is told at a stop: about the edges and gaps of a history, and about its frames.

use etmdb_core::{Address, Signal, Stop, StopReason, ThreadId};
use etmdb_decode::{Gap, Loss};
use etmdb_history::{Histories, Position};
use etmdb_replay::{Notice, Origin};
use etmdb_values::{Explanation, Suspects};
use gdbstub_target::Result;

use super::console::Console;
use super::error::failure;
use super::losses::{describe, name_instruction};
use super::session::Session;
use super::unwinder::{GdbView, aarch64, arm};
use crate::inferior::Inferior;
use crate::report::{Causes, Plain, SignalName, counted};

/// The warnings that one GDB has had, and is not to get again yet.
#[derive(Default)]
pub struct Told {
    /// Whether it has had the doubts about the build. It has those, and the next warning, once in a connection.
    doubts: bool,
    threads_are_unordered: bool,
    /// Whether it has heard that frames are at artificial addresses, since it was last at its prompt with real ones.
    stack_is_artificial: bool,
    /// Whether it has heard that a watchpoint may have been missed, since it was last at its prompt.
    of_suspects: bool,
    /// The last loss of nearly all values that it has heard of.
    loss: Option<Explanation>,
}

impl Told {
    pub fn note_prompt(&mut self, session: &mut Session) {
        self.of_suspects = false;
        if self.stack_is_artificial {
            let thread = session.current();
            let view = session.view_for(thread);
            self.stack_is_artificial = view.is_some_and(|mut view| artificial_stack(&mut view, thread).is_some());
        }
    }

    /// Returns the doubts about the build, once. The protocol has no way to give them before the first move.
    pub fn new_doubts(&mut self, inferior: &Inferior) -> String {
        if self.doubts {
            return String::new();
        }
        self.doubts = true;
        doubts(inferior).iter().map(|line| format!("{line}\n")).collect()
    }

    /// Returns the lines for some notices of one move.
    pub fn notices(&mut self, histories: &Histories, notices: &[Notice], is_step: bool) -> Vec<String> {
        // A command may make many steps.
        let skips_watchpoints = is_step && self.of_suspects;
        let mut lines = Vec::new();
        for notice in notices {
            match notice {
                Notice::ThreadsUnordered if self.threads_are_unordered => {}
                Notice::ThreadsUnordered => {
                    self.threads_are_unordered = true;
                    lines.push(
                        "Warning: no timestamps order the threads, so only one moves at a time in the past.".into(),
                    );
                }
                Notice::HitsUnordered => lines.push(
                    "Warning: no timestamps order the threads, so a hit in one may not be the nearest of all.".into(),
                ),
                Notice::CrossedGaps { count, nearest, causes } => {
                    let which =
                        if *count == 1 { "a gap".into() } else { format!("{}, the nearest", counted(*count, "gap")) };
                    lines.push(format!("Warning: crossed {which} before instruction {nearest}: {}.", Causes(causes)));
                }
                Notice::WatchpointsUnsupported | Notice::PassedSuspects { .. } if skips_watchpoints => {}
                Notice::WatchpointsUnsupported => {
                    self.of_suspects = true;
                    lines.push(
                        "Warning: watchpoints do not trigger in the past of 32-bit code, whose values are not known."
                            .into(),
                    );
                }
                Notice::UntracedThreads => {
                    lines.push("Warning: threads that were not traced may also have touched what is watched.".into());
                }
                Notice::PassedSuspects { suspects, only_stores, has_hit } => {
                    self.of_suspects = true;
                    let kind = if *only_stores { "store" } else { "access" };
                    lines.extend(list_suspects(histories, suspects, kind, *has_hit || is_step));
                }
            }
        }
        lines
    }

    /// Returns a warning if nearly all values are lost at a place that a move or a jump has come to, once for each
    /// loss.
    pub fn loss(&mut self, view: &mut GdbView<'_>, thread: ThreadId) -> Option<String> {
        let (histories, position) = (view.histories(), view.past(thread)?);
        let loss = view.values().explain_position(histories, thread, position)?;
        if self.loss == Some(loss) {
            return None;
        }
        self.loss = Some(loss);
        Some(format!("Warning: most memory is unknown here. {}", describe(histories, view.cursor(), loss)))
    }

    /// Returns what the user must know of the frames at a place that a move or a jump has come to.
    pub fn frames(&mut self, view: &mut GdbView<'_>, thread: ThreadId, has_script: bool) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(warning) = artificial_stack(view, thread)
            && !self.stack_is_artificial
        {
            self.stack_is_artificial = true;
            lines.push(warning);
        }
        let is_smashed = view.frames(thread).is_some_and(|frames| frames.has_smashed_register);
        // At a signal, those frames are the handler's, which GDB is not shown yet.
        if is_smashed && !has_script && view.places().pending_signal(thread).is_none() {
            lines.push(
                "x29 or x30 may have been smashed, so the debugger cannot unwind. By the trace, the frames are:".into(),
            );
            lines.extend(backtrace(view, thread, 10).map(|text| text.trim_end().into()));
        }
        lines
    }
}

/// Lists the accesses with unknown addresses that a move has passed. After a hit or a step, the list `is_brief`.
fn list_suspects(histories: &Histories, suspects: &Suspects, kind: &str, is_brief: bool) -> Vec<String> {
    let passed = counted(suspects.total(), "instruction");
    let (heading, shown) = if is_brief {
        (format!("Warning: passed {passed} whose {kind} has an unknown address, and may have hit a watchpoint:"), 3)
    } else {
        let candidates = format!("The candidates are {passed} with an unknown address, nearest first:");
        (format!("No {kind} to what is watched can be proven. {candidates}"), 20)
    };
    let mut lines = vec![heading];
    for suspect in suspects.list().iter().take(shown) {
        let mut text = format!("  {}", name_instruction(histories, suspect.thread, suspect.position, Some(suspect.pc)));
        if suspect.count > 1 {
            text += &format!(", and {} more there", suspect.count - 1);
        }
        lines.push(text);
    }
    if suspects.list().len() > shown {
        lines.push(format!("  and those at {}.", counted((suspects.list().len() - shown) as u64, "other place")));
    }
    lines
}

/// Returns a stop for which GDB has no explanation of its own, and from which it does not go on.
pub fn plain_stop(thread: ThreadId) -> Stop {
    Stop { thread, reason: StopReason::Signal(Signal(0)) }
}

/// Returns the stop to report at an end of history. Before GDB 15, such a stop in the middle of a step over a
/// breakpoint makes the next resume hang, so then we say it ourselves.
pub fn end_of_history(console: &mut Console, stop: Stop, passes_breakpoint: bool) -> Stop {
    if !passes_breakpoint {
        return stop;
    }
    console.say("\nNo more reverse-execution history.");
    plain_stop(stop.thread)
}

/// Returns a warning for each file that is not, or may not be, the build that ran.
pub fn doubts(inferior: &Inferior) -> Vec<String> {
    let Some(recorded) = inferior.recorded() else { return Vec::new() };
    recorded.doubts().iter().map(|doubt| format!("Warning: {doubt}")).collect()
}

/// Returns how the process of a file ended, in a sentence.
pub fn ending(inferior: &Inferior) -> Option<String> {
    let Stop { thread, reason } = inferior.recorded()?.end()?;
    match reason {
        StopReason::Signal(signal) => Some(format!("Thread {thread} received {} at the end.", SignalName(signal))),
        StopReason::Killed(signal) => Some(format!("The process was killed by {}.", SignalName(signal))),
        StopReason::Exited(status) => Some(format!("The process exited with status {status}.")),
        _ => None,
    }
}

/// Returns why there is no earlier history, unless it is simply that recording began there.
pub fn history_start(session: &mut Session, thread: ThreadId) -> Option<String> {
    let (first, causes) = match session.histories().get(thread) {
        Some(history) => (history.first(), history.lost_before().to_vec()),
        None => (Position::FIRST, Vec::new()),
    };
    if let Some(live) = session.inferior().live() {
        let Some(setup) = live.recording() else {
            return Some("Nothing is being recorded. Start with `monitor record btrace etm`.".into());
        };
        if !live.traces(thread) {
            return Some("This thread is not being recorded.".into());
        } else if causes.contains(&Gap::Lost(Loss::Wrapped)) {
            let advice = Plain(&setup.wrap_advice);
            return Some(format!("History starts at instruction {first} because the trace buffer wrapped. {advice}"));
        }
    }
    match session.replayer().origin(thread, first) {
        Some(Origin::Fork { parent }) => Some(format!("History starts where process {parent} forked this one.")),
        Some(Origin::Exec) => Some(format!(
            "History starts at instruction {first}, after an exec: GDB has no symbols for the program before it. \
             `etmdb decode` lists both programs of a saved recording."
        )),
        None if !causes.is_empty() => {
            Some(format!("History starts at instruction {first}. Before it, {}.", Causes(&causes)))
        }
        // A recording does not say whether that was for `record stop` or for the bound on history.
        None if first > Position::FIRST => {
            Some(format!("History starts at instruction {first}. What came before has been dropped."))
        }
        None => None,
    }
}

/// Returns why the end of a thread's history is not the present, if it is not.
pub fn history_end(session: &mut Session, thread: ThreadId) -> Option<String> {
    let causes = session.view().history(thread).ok()?.lost_after();
    if causes.is_empty() {
        return exited_thread(session.inferior(), thread);
    }
    Some(format!("History ends early: after it, {}.", Causes(causes)))
}

/// Returns a note if a thread of a live process has exited.
pub fn exited_thread(inferior: &Inferior, thread: ThreadId) -> Option<String> {
    let has_exited = !inferior.live()?.is_alive(thread);
    has_exited.then(|| "This thread has exited, so it shows the past even at the end of its history.".into())
}

/// Returns a warning if a thread's frames are at made-up addresses.
pub fn artificial_stack(view: &mut GdbView<'_>, thread: ThreadId) -> Option<String> {
    let range = if view.architecture().is_aarch32() { arm::ARTIFICIAL_STACK } else { aarch64::ARTIFICIAL_STACK };
    let (Address(start), Address(end)) = (range.start, range.end);
    view.frames(thread)?.is_artificial.then(|| {
        format!("The real stack pointer is not known here. Addresses from {start:#x} to {end:#x} are artificial.")
    })
}

/// Lists up to `limit` frames by the calls that the trace shows, whatever has become of the stack.
pub fn backtrace(view: &mut GdbView<'_>, thread: ThreadId, limit: usize) -> Result<String> {
    let history = view.history(thread).map_err(failure)?;
    let position = view.position(thread);
    let callers = view.return_addresses((thread, position), limit);
    let (Some(callers), Some(pc), Some(space)) = (callers, view.pc(thread), history.space_at(position)) else {
        return Err(failure("The trace does not say where the thread is here."));
    };
    let frames = [(pc, pc)].into_iter().chain(callers.iter().map(|&address| (address, address - 1)));
    let mut text = String::new();
    for (number, (address, site)) in frames.take(limit).enumerate() {
        let function = space.function(site).map_or("??".into(), |function| function.name());
        let line = space.line(site).map_or(String::new(), |line| format!(" at {}:{}", line.file, line.line));
        text += &format!("#{number:<2} {address} in {}\n", Plain(format_args!("{function}{line}")));
    }
    if callers.len() >= limit {
        text += "More frames follow: give a larger count.\n";
    }
    Ok(text)
}

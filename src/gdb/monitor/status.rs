//! The commands that say where a thread is: `info record` and `record backtrace`.

use etmdb_core::ThreadId;
use etmdb_history::FunctionIndex;
use etmdb_live::TraceSetup;
use gdbstub_target::Result;

use crate::gdb::client::Client;
use crate::gdb::error::failure;
use crate::gdb::explain;
use crate::gdb::quirks::stand_ins::explain_stand_ins;
use crate::gdb::session::Session;
use crate::inferior::LiveProcess;
use crate::report::Plain;

/// Runs `info record`.
pub fn info_record(session: &mut Session, _: &mut Client, thread: ThreadId, _: &str) -> Result<String> {
    let mut lines = explain::doubts(session.inferior());
    lines.extend(["Active record target: record-btrace".into(), "Recording format: Arm CoreSight ETM.".into()]);
    let setup = session.inferior().live().and_then(LiveProcess::recording).cloned();
    if let Some(recorded) = session.inferior().recorded() {
        lines.push(format!("Source: {}.", Plain(recorded.description())));
        lines.extend(explain::ending(session.inferior()));
    } else {
        let Some(setup) = &setup else { return Ok("No recording is currently active.\n".into()) };
        lines.push(format!("Source: {}.\nSink: {}.", setup.source, setup.sink));
        lines.push(format!("Buffer size: {}kB.", setup.buffer_size / 1024));
    }
    lines.extend(totals(session, thread));
    if let Some(TraceSetup { mode, notes, .. }) = setup {
        lines.extend(mode.map(|mode| format!("Mode: {mode}")));
        lines.extend(notes.iter().map(|note| Plain(note).to_string()));
    }
    if session.inferior().live().is_some_and(LiveProcess::are_values_off) {
        lines.push("With values=off, the past has only the values that follow from the present.".into());
    }
    lines.extend(explain::history_start(session, thread));
    lines.extend(explain::history_end(session, thread));

    let present_memory = session.settings().present_memory;
    let view = &mut session.view();
    lines.push(match view.places().in_past().get(&thread) {
        Some(position) => format!("Replay in progress.  At instruction {position}."),
        None => "At the end of history.".into(),
    });
    lines.extend(explain::artificial_stack(view, thread));
    lines.extend(explain_stand_ins(view, thread));
    if view.is_unborn(thread) {
        lines.push("This thread has not yet started at the time of the others. It shows where it will.".into());
    }
    if present_memory && view.past(thread).is_some() {
        lines.push("replay-memory-access is read-write: variables show today's values, not those of the past.".into());
    }
    Ok(lines.join("\n") + "\n")
}

/// Returns the lines that say how much of a thread is recorded.
fn totals(session: &mut Session, thread: ThreadId) -> Vec<String> {
    let view = &mut session.view();
    let (instructions, (functions, uncounted), gaps) = view.histories().get(thread).map_or((0, (0, 0), 0), |history| {
        // Counting means decoding again, and this command should answer at once.
        let (functions, cursor) = view.functions(thread);
        (
            history.instructions(),
            functions.count_some(cursor, history, 8 * FunctionIndex::BATCH_INSTRUCTIONS),
            history.gaps().count(),
        )
    });
    let bound = if uncounted > 0 { "at least " } else { "" };
    let mut lines = vec![format!(
        "Recorded {instructions} instructions in {bound}{functions} functions ({gaps} gaps) for thread {thread}."
    )];
    if uncounted > 0 {
        lines.push("The functions are not all counted yet. `record function-call-history` counts the rest.".into());
    }
    lines
}

/// Runs `record backtrace`.
pub fn backtrace(session: &mut Session, _: &mut Client, thread: ThreadId, limit: &str) -> Result<String> {
    const DEFAULT_LIMIT: usize = 100;
    let limit = match limit {
        "" => DEFAULT_LIMIT,
        text => text.parse().map_err(|_| failure(format!("'{}' is not a number of frames.", Plain(text))))?,
    };
    explain::backtrace(&mut session.view(), thread, limit)
}

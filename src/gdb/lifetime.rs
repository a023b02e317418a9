//! What changes which process GDB has: forks, execs and exits, and GDB's own coming and going.

use std::time::Duration;

use etmdb_core::{Stop, StopReason};
use gdbstub_target::Result;

use super::client::Client;
use super::explain::{end_of_history, plain_stop};
use super::session::{Exec, Session};
use crate::report::{Plain, SignalName};

/// Returns the stop to report for one of the live process. Only the end of a program needs its history for that.
pub fn arrive(session: &mut Session, client: &mut Client, stop: Stop) -> Stop {
    if let StopReason::Exited(_) | StopReason::Killed(_) = stop.reason {
        return exited(session, client, stop);
    }
    session.note_threads();
    if stop.reason == StopReason::Executed { executed(session, client, stop) } else { stop }
}

/// Turns the end of a recorded process into the end of its history, so that GDB can still go back.
fn exited(session: &mut Session, client: &Client, end: Stop) -> Stop {
    let Some(thread) = session.note_end(end) else { return end };
    // The words are GDB's own, which it will use when it is told.
    let how = match end.reason {
        StopReason::Exited(0) => "exited normally".into(),
        StopReason::Exited(status) => format!("exited with code 0{status:o}"),
        StopReason::Killed(signal) => format!("terminated with signal {}", SignalName(signal)),
        _ => "ended".into(),
    };
    let console = session.console();
    console.say(format_args!("The process {how}. You can still go back in its history, or continue to let it go."));
    end_of_history(console, Stop { thread, reason: StopReason::HistoryEnd }, client.exchange().holds_other_threads())
}

/// Returns the stop to report for an exec.
fn executed(session: &mut Session, client: &mut Client, stop: Stop) -> Stop {
    let is_told = client.profile().hears_of_events;
    let Some(Exec { program, has_cut_history }) = session.note_exec(stop.thread, is_told) else { return stop };
    client.libraries().note_exec();
    if has_cut_history {
        client.note_new_history();
    }
    if is_told {
        return stop;
    }
    if !session.inferior().is_unattended() {
        session.console().say(format_args!(
            "The process is now running {}, and its breakpoints are gone. Load that program's symbols.",
            Plain(program.display())
        ));
    }
    plain_stop(stop.thread)
}

/// Leaves the process for a child that it has forked. The child gets a history of its own, recorded as its parent's.
pub fn follow_child(session: &mut Session, client: &mut Client, child: u32) -> Result<()> {
    let result = session.follow_child(child);
    if session.inferior().live().is_some_and(|live| live.process().id() == child) {
        client.note_new_history();
    }
    result
}

/// Keeps a process going while no GDB is connected. Returns false once there is nothing left to serve.
pub fn attend(session: &mut Session, client: &mut Client) -> Result<bool> {
    while session.inferior().is_unattended() {
        let Some(stop) = wait_for_process(session, client, Duration::ZERO)? else { break };
        session.pass_stop(stop)?;
    }
    Ok(!session.inferior().is_gone())
}

/// Stops a process that ran on by itself, and records it again. Returns what to tell the server's user.
pub fn connected(session: &mut Session, client: &mut Client) -> Result<String> {
    let was_running = session.reclaim()?;
    if was_running {
        let stop = loop {
            if let Some(stop) = wait_for_process(session, client, Duration::from_secs(1))? {
                break stop;
            }
        };
        session.select(stop.thread);
    }
    match session.inferior().live() {
        None => Ok(session.console().take()),
        Some(_) if was_running => session.recorder().restart(),
        Some(_) => Ok(String::new()),
    }
}

/// Waits for a stop, and then for all of its trace to be decoded.
fn wait_for_process(session: &mut Session, client: &mut Client, timeout: Duration) -> Result<Option<Stop>> {
    let Some(stop) = session.take_stop(timeout)? else { return Ok(None) };
    session.finish_decoding();
    Ok(Some(arrive(session, client, stop)))
}

//! What changes which process GDB has: forks, execs and exits, and GDB's own coming and going.

use std::path::Path;
use std::time::Duration;

use etmdb_core::{Stop, StopReason, ThreadId};
use gdbstub_target::{Error, Result};

use super::client::Client;
use super::error::refused;
use super::explain::{end_of_history, plain_stop};
use super::session::{Session, live_histories};
use crate::report::{Plain, SignalName};

/// Returns the stop to report for one of the live process. Only the end of a program needs its history for that.
pub fn arrive(session: &mut Session, client: &mut Client, stop: Stop) -> Stop {
    if let StopReason::Exited(_) | StopReason::Killed(_) = stop.reason {
        return exited(session, client, stop);
    }
    if let Some(live) = session.inferior.live_mut() {
        live.note_threads();
    }
    if stop.reason == StopReason::Executed { executed(session, client, stop) } else { stop }
}

/// Turns the end of a recorded process into the end of its history, so that GDB can still go back.
fn exited(session: &mut Session, client: &Client, end: Stop) -> Stop {
    // The warnings may say why it ended, and cannot be had afterwards.
    session.relay_warnings();
    let current = session.current();
    let Some(thread) = session.inferior.note_end(end, session.replayer.wait(), current) else { return end };
    // The words are GDB's own, which it will use when it is told.
    let how = match end.reason {
        StopReason::Exited(0) => "exited normally".into(),
        StopReason::Exited(status) => format!("exited with code 0{status:o}"),
        StopReason::Killed(signal) => format!("terminated with signal {}", SignalName(signal)),
        _ => "ended".into(),
    };
    let console = &mut session.console;
    console.say(format_args!("The process {how}. You can still go back in its history, or continue to let it go."));
    end_of_history(console, Stop { thread, reason: StopReason::HistoryEnd }, client.exchange.holds_other_threads)
}

/// Returns the stop to report for an exec.
fn executed(session: &mut Session, client: &mut Client, stop: Stop) -> Stop {
    let Some(live) = session.inferior.note_exec() else { return stop };
    let code = live.process_mut().code();
    let name = live.program().map(Path::to_owned).unwrap_or_default();
    *session.replayer.breakpoints_mut() = Default::default();
    client.libraries.note_exec();
    let program = code.modules().iter().find(|module| module.image.path == name);
    // A program that executes itself again keeps its symbols, and so its past.
    let cut = session.replayer.drop_other_programs(|space| !program.is_some_and(|own| space.modules().contains(own)));
    if !cut.is_empty() {
        live.restart_snapshots();
        client.watchpoints.note_jump();
    }
    if client.profile.hears_of_events {
        session.inferior.read_signature_masks(stop.thread);
        return stop;
    }
    if !session.inferior.is_unattended() {
        session.console.say(format_args!(
            "The process is now running {}, and its breakpoints are gone. Load that program's symbols.",
            Plain(name.display())
        ));
    }
    plain_stop(stop.thread)
}

/// Leaves the process for a child that it has forked. The child gets a history of its own, recorded as its parent's.
pub fn follow_child(session: &mut Session, client: &mut Client, child: u32) -> Result<()> {
    let live = session.inferior.live_mut().ok_or(Error::Unsupported)?;
    let parent = live.process().id();
    let result = live.follow_child(child).map_err(refused);
    if live.process().id() == child {
        session.replayer.follow_fork(parent, ThreadId(child), live_histories());
        client.watchpoints.note_jump();
        if let Err(error) = session.restart_recording() {
            session.console.say(format_args!("Warning: the child is not being recorded: {error}."));
        }
    }
    result
}

/// Drops what belonged to a GDB that has gone. The history stays, and a process that we attached to runs on.
pub fn disconnected(session: &mut Session, client: &mut Client) -> Result<()> {
    *client = Client::default();
    session.forget_client();
    session.plant_breakpoints();
    let Some(live) = session.inferior.live_mut() else { return Ok(()) };
    // The next connection finds the process as it stopped, wherever in the past this one has been.
    let places = session.replayer.places_mut();
    places.select(live.note_disconnection(places.current()));
    places.forget_moves();
    if let Some(pause) = session.inferior.leave_unattended().map_err(refused)? {
        session.replayer.add_entry(pause);
    }
    Ok(())
}

/// Keeps a process going while no GDB is connected. Returns false once there is nothing left to serve.
pub fn attend(session: &mut Session, client: &mut Client) -> Result<bool> {
    while session.inferior.is_unattended() {
        let Some(stop) = wait_for_process(session, client, Duration::ZERO)? else { break };
        session.inferior.pass_stop(stop).map_err(refused)?;
    }
    Ok(!session.inferior.is_gone())
}

/// Stops a process that ran on by itself, and records it again. Returns what to tell the server's user.
pub fn connected(session: &mut Session, client: &mut Client) -> Result<String> {
    let was_running = session.inferior.reclaim().map_err(refused)?;
    if was_running {
        let stop = loop {
            if let Some(stop) = wait_for_process(session, client, Duration::from_secs(1))? {
                break stop;
            }
        };
        session.replayer.places_mut().select(stop.thread);
    }
    match session.inferior.live() {
        None => Ok(session.console.take()),
        Some(_) if was_running => session.restart_recording(),
        Some(_) => Ok(String::new()),
    }
}

/// Waits for a stop, and then for all of its trace to be decoded.
fn wait_for_process(session: &mut Session, client: &mut Client, timeout: Duration) -> Result<Option<Stop>> {
    let Some(stop) = session.take_stop(timeout)? else { return Ok(None) };
    session.finish_decoding();
    Ok(Some(arrive(session, client, stop)))
}

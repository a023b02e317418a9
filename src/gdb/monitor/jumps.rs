//! The commands that jump to places in the history: `record goto` and bookmarks.

use etmdb_core::{ThreadId, parse_number};
use etmdb_history::Position;
use etmdb_replay::{Bookmark, Destination, Jump};
use gdbstub_target::Result;

use crate::gdb::client::Client;
use crate::gdb::error::failure;
use crate::gdb::explain;
use crate::gdb::session::Session;
use crate::report::Plain;

/// Runs `record goto`.
pub fn goto(session: &mut Session, client: &mut Client, thread: ThreadId, place: &str) -> Result<String> {
    let view = &mut session.view();
    // The lack of a history is the first thing to say, whatever is wrong with the argument.
    if place != "end" {
        view.history(thread).map_err(failure)?;
    }
    let destination = match place {
        "begin" | "start" => Destination::Begin,
        "end" => Destination::End,
        "call" => Destination::Call,
        "" => return Err(failure("Command requires an argument: begin, end, or an instruction number.")),
        _ => Destination::Instruction(Position(number(place)?)),
    };
    let jump = Jump::to(view, thread, destination).map_err(failure)?;
    Ok(make_jump(session, client, thread, jump))
}

/// Makes a jump, and returns what the user must know of the new place.
fn make_jump(session: &mut Session, client: &mut Client, selected: ThreadId, jump: Jump) -> String {
    let mut lines = client.jump(session, selected, jump);
    if !session.replayer().places().in_past().contains_key(&selected) {
        lines.extend(explain::exited_thread(session.inferior(), selected));
    }
    lines.into_iter().map(|line| line + "\n").collect()
}

/// Runs `bookmark`.
pub fn bookmark(session: &mut Session, _: &mut Client, thread: ThreadId, _: &str) -> Result<String> {
    let Bookmark { number, position, pc, .. } = session.add_bookmark(thread)?;
    let space = session.histories().get(thread).and_then(|history| history.space_at(position));
    let line = space.and_then(|space| space.line(pc)).map_or(0, |line| line.line);
    Ok(format!("Saved bookmark {number} at {pc} (line {line})\n"))
}

/// Runs `goto-bookmark`.
pub fn goto_bookmark(session: &mut Session, client: &mut Client, thread: ThreadId, which: &str) -> Result<String> {
    if matches!(which, "" | "begin" | "start" | "end") {
        return goto(session, client, thread, which);
    }
    let number = number(which)?;
    let owner = session.bookmarks().get(number).map_err(failure)?.thread;
    let jump = session.jump_to_bookmark(number)?;
    let text = make_jump(session, client, thread, jump);
    Ok(if owner == thread { text } else { format!("That bookmark is in another thread: see `thread find {owner}`.\n") })
}

/// Runs `info bookmarks`.
pub fn list_bookmarks(session: &mut Session, _: &mut Client, _: ThreadId, _: &str) -> Result<String> {
    let bookmarks = session.bookmarks().all();
    let rows = bookmarks.iter().map(|Bookmark { number, thread, position, pc, .. }| {
        format!("   {number}       {pc}    instruction {position} of thread {thread}\n")
    });
    Ok(if bookmarks.is_empty() { "No bookmarks.\n".into() } else { rows.collect() })
}

/// Runs `delete bookmark`.
pub fn delete_bookmarks(session: &mut Session, _: &mut Client, _: ThreadId, numbers: &str) -> Result<String> {
    let bookmarks = session.bookmarks();
    if numbers.is_empty() {
        bookmarks.delete_all();
    }
    for which in numbers.split_whitespace() {
        bookmarks.delete(number(which)?).map_err(failure)?;
    }
    Ok(String::new())
}

fn number(text: &str) -> Result<u64> {
    parse_number(text).ok_or_else(|| failure(format!("'{}' is not a number.", Plain(text))))
}

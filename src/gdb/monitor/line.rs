//! A whole line after `monitor`: who it is from, which thread it is for, and what GDB must be kept from afterwards.

use etmdb_core::ThreadId;
use gdbstub_target::{Result, Selection};

use super::commands::{Outcome, THREAD_USAGE, alternatives, run_command, strip_words};
use super::{answers, script};
use crate::gdb::client::Client;
use crate::gdb::error::failure;
use crate::gdb::session::Session;
use crate::report::Plain;

/// Runs a line that came after `monitor`, and returns its output.
pub fn run_line(session: &mut Session, client: &mut Client, selection: &Selection, line: &str) -> Result<String> {
    let line = line.trim();
    client.begin_line();
    // The scripts see to it that the thread is the right one.
    match line.split_once(' ') {
        Some(("script", line)) => Ok(script::answer(session, client, selection.last_read, line)),
        Some(("quietly", line)) => script::request(session, client, selection.last_read, line),
        Some(("silently", line)) => {
            let answer = script::answer(session, client, selection.last_read, line);
            client.keep_answer(answer);
            Ok(String::new())
        }
        _ => run_typed_line(session, client, selection, line),
    }
}

/// Runs a line that a user has typed, with no script to tell GDB of a jump.
fn run_typed_line(session: &mut Session, client: &mut Client, selection: &Selection, line: &str) -> Result<String> {
    let before = session.replayer().places().clone();
    let named = strip_words(line, "thread", 1);
    let Outcome { mut text, thread } = match named {
        Some(rest) => {
            let (thread, line) = named_thread(session, rest)?;
            run_command(session, client, &thread.into(), line)?
        }
        None => run_command(session, client, selection, line)?,
    };
    if let Some(thread) = thread
        && session.threads().len() > 1
    {
        text.insert_str(0, &format!("[Thread {}.{thread}]\n", session.inferior().process_id()));
    }
    text += &client.listings().whole(session)?;
    text += &answers::whole(session, client, thread.unwrap_or(selection.last_read))?;
    let inferred = if named.is_none() { thread } else { None };
    text += &client.end_typed_line(session, before, inferred);
    Ok(text)
}

/// Splits `ID COMMAND`. The ID is a thread's in `info threads`, with or without the number of its process.
fn named_thread<'a>(session: &mut Session, text: &'a str) -> Result<(ThreadId, &'a str)> {
    let (id, line) = text.split_once([' ', '\t']).ok_or_else(|| failure(format!("Usage: monitor {THREAD_USAGE}")))?;
    let number = id.strip_prefix(&format!("{}.", session.inferior().process_id())).unwrap_or(id);
    let threads: Vec<_> = session.threads().iter().map(|thread| thread.id).collect();
    match threads.iter().find(|thread| thread.to_string() == number) {
        Some(&thread) => Ok((thread, line.trim_start())),
        None => Err(failure(format!("No thread has the ID {}. Use {}.", Plain(id), alternatives(&threads)))),
    }
}

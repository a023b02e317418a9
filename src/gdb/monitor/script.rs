//! What the GDB scripts ask of the server, besides the user's commands.

use std::time::Duration;

use etmdb_core::ThreadId;
use etmdb_history::FunctionIndex;
use gdbstub_target::{Error, Result};
use serde_json::json;

use super::commands::{COMMANDS, describe, run_command};
use super::data::data;
use super::save::Saved;
use super::{answers, heap, last};
use crate::gdb::client::Client;
use crate::gdb::error::failure;
use crate::gdb::explain;
use crate::gdb::options::completions;
use crate::gdb::quirks::finish::Intent;
use crate::gdb::session::Session;
use crate::gdb::settings::SETTINGS;

/// Runs `[@THREAD] REQUEST`, and returns a line with its status and then its text. GDB would drop the text of a
/// `monitor` command that failed.
pub fn answer(session: &mut Session, client: &mut Client, thread: ThreadId, line: &str) -> String {
    let named = line.strip_prefix('@').and_then(|rest| rest.split_once(' '));
    let named = named.and_then(|(number, rest)| Some((ThreadId(number.parse().ok()?), rest)));
    let (thread, line) = named.unwrap_or((thread, line));
    match request(session, client, thread, line) {
        Ok(text) => format!("etmdb ok\n{text}"),
        Err(error) => format!("etmdb error\n{error}"),
    }
}

/// Answers a packet from gdb/etmdb.py. Unlike the output of `monitor`, the reply cannot be mixed with GDB's own.
pub fn query(client: &mut Client, request: &str) -> Result<String> {
    match request.split_once(':') {
        None if request == "answer" => Ok(client.take_answer().unwrap_or_default()),
        None if request == "prompt" => {
            client.calls().note_end_of_command();
            Ok(String::new())
        }
        Some(("finish", intent)) => {
            client.note_intent(Intent::parse(intent));
            Ok(String::new())
        }
        _ => Err(Error::Unsupported),
    }
}

/// Runs a request, or a user's command for this thread.
pub fn request(session: &mut Session, client: &mut Client, thread: ThreadId, line: &str) -> Result<String> {
    match line {
        "hello" => {
            client.note_script(session);
            let commands = COMMANDS
                .iter()
                .map(|command| json!({ "name": command.name, "help": describe(command), "moves": command.moves }));
            let settings = SETTINGS.iter().map(|setting| json!({ "name": setting.name, "help": setting.help }));
            let (commands, settings): (Vec<_>, Vec<_>) = (commands.collect(), settings.collect());
            let ending = explain::ending(session.inferior());
            Ok(json!({ "commands": commands, "settings": settings, "ending": ending }).to_string())
        }
        "sinks" => Ok(sinks(session).join(" ")),
        "options" => Ok(completions(&sinks(session)).join(" ")),
        // As GDB's command of this name does, it lets tests see what a bug would leave behind.
        "maintenance internal-error" => panic!("`maintenance internal-error` was asked for"),
        // A moment's work at a time, so that Ctrl-C can come in between. The answer is the percentage done.
        "decode" => {
            session.is_decoded_within(Duration::from_millis(100));
            Ok(session.replayer().percent_decoded().to_string())
        }
        "count" => {
            let mut view = session.view();
            let history = view.history(thread).map_err(failure)?;
            let (functions, cursor) = view.functions(thread);
            let (_, left) = functions.count_some(cursor, history, FunctionIndex::BATCH_INSTRUCTIONS);
            Ok((100 - (100 * left).div_ceil(history.instructions())).to_string())
        }
        "hold" => {
            client.hold();
            Ok(String::new())
        }
        "terminal" => {
            client.note_terminal();
            Ok(String::new())
        }
        "more" => client.listings().next_piece(session),
        "answer" => answers::next_piece(session, client, thread),
        "save-more" => Ok(match client.save().go_on(session)? {
            Saved::Part(bytes) => json!({ "written": bytes }).to_string(),
            Saved::All(message) => json!({ "message": message }).to_string(),
        }),
        "save-abandon" => Ok(client.save().abandon()),
        _ => match line.split_once(' ') {
            Some(("data", request)) => data(&mut session.view(), thread, request),
            Some(("writes", subject)) => last::begin_writes(session, client, thread, subject),
            Some(("heap", subject)) => heap::begin(session, client, thread, subject, true),
            Some(("save-begin", file)) => client.save().begin(session, thread, file).map(|()| String::new()),
            Some(("begin", line)) => {
                Ok(run_command(session, client, &thread.into(), line)?.text + &client.listings().next_piece(session)?)
            }
            _ => {
                let text =
                    run_command(session, client, &thread.into(), line)?.text + &client.listings().whole(session)?;
                Ok(text + &answers::whole(session, client, thread)?)
            }
        },
    }
}

/// Returns the names of the sinks that the process can be recorded into.
fn sinks(session: &Session) -> Vec<String> {
    session.inferior().live().map_or(Vec::new(), |live| live.process().sinks())
}

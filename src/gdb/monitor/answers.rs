//! Takes a question to its answer, in words for a user or as JSON for the Python script.

use std::time::{Duration, Instant};

use etmdb_core::ThreadId;
use gdbstub_target::Result;
use serde_json::json;

use super::questions::Answer;
use super::{heap, last};
use crate::gdb::client::Client;
use crate::gdb::error::failure;
use crate::gdb::session::Session;
use crate::report::Json;

const MOMENT: Duration = Duration::from_millis(100);

/// Returns the whole answer to the question that the last command has asked, if it has asked one.
pub fn whole(session: &mut Session, client: &mut Client, selected: ThreadId) -> Result<String> {
    while client.questions().is_asked()
        && let Some(answer) = client.questions().advance(&mut session.view(), Instant::now() + MOMENT)
    {
        match answer {
            Answer::Working(_) | Answer::Writes { .. } => {}
            Answer::LastWrite(found, subject) => {
                let arrival = last::arrive(session, client, selected, found, subject)?;
                return Ok(arrival.in_words(selected));
            }
            Answer::Heap(facts, subject) => return Ok(heap::in_words(&mut session.view(), &facts, &subject)),
        }
    }
    Ok(String::new())
}

/// Works for a moment, and returns the answer or else the `percent` that is done.
pub fn next_piece(session: &mut Session, client: &mut Client, selected: ThreadId) -> Result<String> {
    let answer = client.questions().advance(&mut session.view(), Instant::now() + MOMENT);
    let piece = match answer.ok_or_else(|| failure("Another command has come in between. Ask again."))? {
        Answer::Working(percent) => json!({ "percent": percent }),
        Answer::LastWrite(found, subject) => last::arrive(session, client, selected, found, subject)?.as_data(),
        Answer::Writes { writes, are_last } => {
            let view = &mut session.view();
            json!({ "writes": Vec::from_iter(writes.iter().map(|write| last::write_as_data(view, write))), "are_last": are_last })
        }
        Answer::Heap(facts, subject) if subject.wants_data => heap::as_data(&facts),
        Answer::Heap(facts, subject) => json!({ "text": heap::in_words(&mut session.view(), &facts, &subject) }),
    };
    Ok(Json(piece).to_string())
}

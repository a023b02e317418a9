//! `record last`, which goes back to the last write to some memory, and the writes as data.

use etmdb_capture::system_calls::number;
use etmdb_core::{Address, ThreadId, parse_number};
use etmdb_history::Position;
use etmdb_image::hex;
use etmdb_replay::{Destination, Doubts, Jump, View, Write, WriteSearch};
use etmdb_values::{Location, WantedEvents};
use gdbstub_target::Result;
use serde_json::{Value, json};

use super::data::placed;
use super::questions::{Question, Subject};
use crate::gdb::client::Client;
use crate::gdb::error::failure;
use crate::gdb::losses::{name_code, name_instruction};
use crate::gdb::session::Session;
use crate::report::{Plain, other_writers};

/// The most bytes of a value that are shown in words.
const SHOWN_BYTES: usize = 32;

/// Runs `record last`.
pub fn last(session: &mut Session, client: &mut Client, thread: ThreadId, arguments: &str) -> Result<String> {
    let subject = match arguments {
        "" => client
            .questions()
            .last_subject
            .ok_or_else(|| failure("Say what was written, as in `record last count`."))?,
        _ => parse_subject(arguments)?,
    };
    let search = search(session, thread, subject)?;
    client.questions().last_subject = Some(subject);
    client.questions().ask(Question::LastWrite(search, subject));
    Ok(String::new())
}

/// Begins the script's search for all the writes to `ADDRESS LENGTH`.
pub fn begin_writes(session: &mut Session, client: &mut Client, thread: ThreadId, arguments: &str) -> Result<String> {
    client.questions().ask(Question::Writes(search(session, thread, parse_subject(arguments)?)?));
    Ok(String::new())
}

fn parse_subject(arguments: &str) -> Result<Subject> {
    let (address, length) = arguments.split_once(' ').unwrap_or((arguments, "8"));
    match (parse_number(address), parse_number(length)) {
        (Some(address), Some(length @ 1..)) if address.checked_add(length).is_some() => {
            Ok(Subject { address: Address(address), length })
        }
        _ => Err(failure(format!(
            "'{}' is not an address with a length. For expressions, load `etmdb gdb-script`.",
            Plain(arguments)
        ))),
    }
}

fn search(session: &mut Session, thread: ThreadId, Subject { address, length }: Subject) -> Result<WriteSearch> {
    let view = &mut session.view();
    view.history(thread).map_err(failure)?;
    if !view.has_values() {
        return Err(failure("Values are not recovered in 32-bit code."));
    }
    let place = (thread, view.position(thread));
    let location =
        view.location(place, address).ok_or_else(|| failure("That is beyond the frames whose size is known."))?;
    // A thread that is waiting shows the memory of the others' time.
    let start = match view.place_of_memory(thread) {
        _ if !matches!(location, Location::At(_)) => place,
        Some(place) => view.vantage(place),
        None => (thread, view.history(thread).map_err(failure)?.end()),
    };
    Ok(WriteSearch::new(view, start, location, length))
}

/// The write that the threads have gone back to.
pub struct Arrival {
    write: Write,
    /// The sentence that names it.
    heading: String,
    warnings: Vec<String>,
}

/// Goes to the write that a search has found, or fails with what is known instead.
pub fn arrive(
    session: &mut Session,
    client: &mut Client,
    selected: ThreadId,
    found: std::result::Result<Write, (Position, Doubts)>,
    Subject { address, .. }: Subject,
) -> Result<Arrival> {
    let write = found.map_err(|(position, doubts)| {
        let others =
            other_writers(&doubts).map(|others| format!(" It may have been written by {others}.")).unwrap_or_default();
        failure(format!("No write to {address} is known between instruction {position} and here.{others}"))
    })?;
    let (view, &Write { thread, position, .. }) = (&mut session.view(), &write);
    let histories = view.histories();
    let pc = histories.get(thread).and_then(|history| view.cursor().pc(history, position));
    let calls = view.kernel_events(thread, position..position + 1, WantedEvents::ALL);
    let instruction = name_instruction(histories, thread, position, pc);
    let writer = match (write.in_gap, calls.iter().find_map(|event| event.call_number())) {
        (Some(pc), _) => format!("{}, in the gap after {instruction}", name_code(histories, (thread, position), pc)),
        (None, Some(call)) => format!("the system call {} at {instruction}", number::name(call)),
        (None, None) => instruction,
    };
    let jump = Jump::to(view, thread, Destination::Instruction(position)).map_err(failure)?;
    let mut warnings = client.jump(session, selected, jump);
    warnings.extend(
        other_writers(&write.doubts).map(|others| format!("Warning: it may have been written later by {others}.")),
    );
    let verb = if write.doubts.is_empty() { "Last written" } else { "Written" };
    Ok(Arrival { write, heading: format!("{verb} by {writer}."), warnings })
}

impl Arrival {
    pub fn in_words(&self, selected: ThreadId) -> String {
        let Write { thread, old, new, .. } = &self.write;
        let mut lines =
            vec![self.heading.clone(), format!("Old value = {}", value(old)), format!("New value = {}", value(new))];
        lines.extend(self.warnings.iter().cloned());
        if *thread != selected {
            lines.push(format!("That is in another thread: see `thread find {thread}`."));
        }
        lines.join("\n") + "\n"
    }

    pub fn as_data(&self) -> Value {
        let Write { thread, old, new, position, .. } = &self.write;
        let [old, new] = [old, new].map(|bytes| bytes.as_deref().map(hex));
        json!({ "heading": self.heading, "warnings": self.warnings, "thread": thread.0, "instruction": position.0, "old": old, "new": new })
    }
}

/// Returns some bytes as a number if they are few enough for one, and otherwise in hex.
fn value(bytes: &Option<Vec<u8>>) -> String {
    match bytes.as_deref() {
        None => "<unknown>".into(),
        Some(bytes) if bytes.len() <= 8 => {
            let number = bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
            format!("{number:#x} ({number})")
        }
        Some(bytes) if bytes.len() <= SHOWN_BYTES => hex(bytes),
        Some(bytes) => hex(&bytes[..SHOWN_BYTES]) + "...",
    }
}

/// Returns the fields of the script's `Write`.
pub fn write_as_data(view: &mut View<'_>, write: &Write) -> Value {
    let [old, new] = [&write.old, &write.new].map(|bytes| bytes.as_deref().map(hex));
    let fields = json!({ "thread": write.thread.0, "instruction": write.position.0, "old": old, "new": new, "certain": write.doubts.is_empty() });
    let instruction =
        view.history(write.thread).ok().and_then(|history| view.cursor().instruction(history, write.position));
    match instruction {
        Some(instruction) => placed(fields, &instruction.space, write.in_gap.unwrap_or(instruction.address)),
        None => fields,
    }
}

//! History as JSON, a page at a time, for the Python interface of gdb/etmdb.py.

use std::ops::Range;

use etmdb_core::{Address, CaughtCalls, ThreadId};
use etmdb_decode::Gap;
use etmdb_history::Position;
use etmdb_image::AddressSpace;
use etmdb_replay::View;
use etmdb_values::WantedEvents;
use gdbstub_target::Result;
use serde_json::{Value, json};

use crate::gdb::error::failure;
use crate::report::{Causes, Disassembler, Json, Place, Site, event_fields};

const LARGEST_PAGE: u64 = 4096;

/// Answers `extent`, or `START` and then `count END`, `gaps`, `instructions FIRST COUNT`, `calls FIRST COUNT`,
/// `syscalls FIRST END` or `signals FIRST END`. It also answers `frames POSITION`.
/// `START` is where the script takes the history to begin, since calls are numbered from there.
pub fn data(view: &mut View<'_>, thread: ThreadId, request: &str) -> Result<String> {
    let position = view.position(thread);
    let history = view.history(thread).map_err(failure)?;
    let malformed = || failure("The script is of another version than the server: run `etmdb gdb-script` again.");
    let number = |text: &str| text.parse::<u64>().map_err(|_| malformed());
    let page = |first, count| Ok::<_, gdbstub_target::Error>((number(first)?, number(count)?.min(LARGEST_PAGE)));
    let words = Vec::from_iter(request.split(' '));
    match words[..] {
        ["frames", position] => return Ok(Json(frames(view, (thread, Position(number(position)?)))).to_string()),
        [start, kind @ ("syscalls" | "signals"), first, end] if number(start)? == history.first().0 => {
            let positions = Position(number(first)?)..Position(number(end)?);
            return Ok(Json(kernel_events(view, thread, positions, kind == "signals")).to_string());
        }
        _ => {}
    }
    let (functions, cursor) = view.functions(thread);
    let answer = match words[..] {
        ["extent"] => json!({ "first": history.first().0, "end": history.end().0, "position": position.0 }),
        [start, ..] if number(start)? != history.first().0 => {
            return Err(failure("That history has been dropped. Call etmdb.history() again."));
        }
        [_, "count", end] => functions.number_at(cursor, history, Position(number(end)?) - 1).into(),
        [_, "gaps"] => {
            let gap = |(after, causes): (Position, &[Gap])| {
                let kinds: Vec<_> = causes.iter().map(Gap::kind).collect();
                json!({ "instruction": after.0, "causes": kinds, "description": Causes(causes).to_string() })
            };
            history.gaps().map(gap).collect()
        }
        [_, "instructions", first, count] => {
            let ((first, count), disassembler) = (page(first, count)?, Disassembler::new()?);
            let instructions = (0..count).map(|index| Position(first) + index).map_while(|position| {
                let found = cursor.instruction(history, position)?;
                let text = disassembler.text(&found.space, found.address, found.isa);
                Some(placed(json!({ "number": position.0, "text": text }), &found.space, found.address))
            });
            instructions.collect()
        }
        [_, "calls", first, count] => {
            let (first, count) = page(first, count)?;
            let calls = functions.get(cursor, history, first..first.saturating_add(count)).into_iter().map(|stay| {
                let extent = stay.space.function(stay.address).map(|function| function.range);
                let extent = extent.or_else(|| stay.space.function_extent(stay.address));
                let call = json!({
                    "number": stay.number,
                    "depth": stay.depth,
                    "instruction": stay.positions.start.0,
                    "last_instruction": stay.positions.end.0 - 1,
                    "is_entry": extent.is_some_and(|extent| extent.start == stay.address),
                });
                placed(call, &stay.space, stay.address)
            });
            calls.collect()
        }
        _ => return Err(malformed()),
    };
    Ok(Json(answer).to_string())
}

/// Returns the program's own frames at a place, innermost first.
fn frames(view: &mut View<'_>, place: (ThreadId, Position)) -> Value {
    let frames = Site::of(view, place).frames.into_iter();
    frames.map(|Place { address, function, file, line, .. }| json!({ "address": address.map(|own| own.0), "function": function, "file": file, "line": line })).collect()
}

/// Returns either the signals or the system calls at some positions.
fn kernel_events(view: &mut View<'_>, thread: ThreadId, positions: Range<Position>, wants_signals: bool) -> Value {
    let calls = if wants_signals { &CaughtCalls::None } else { &CaughtCalls::All };
    let events = view.kernel_events(thread, positions, WantedEvents { calls, signals: &|_| wants_signals });
    events.iter().map(event_fields).collect()
}

/// Adds an address to an object, with its function and its source line.
pub fn placed(mut object: Value, space: &AddressSpace, address: Address) -> Value {
    let line = space.line(address);
    object["address"] = address.0.into();
    object["function"] = space.function(address).map(|function| function.name()).into();
    object["line"] = line.as_ref().map(|line| line.line).into();
    object["file"] = line.map(|line| line.file).into();
    object
}

//! A timeline as one JSON object to a line. docs/timelines.md has the fields.

use std::io::{self, Write};

use etmdb_decode::Gap;
use etmdb_history::Position;
use etmdb_values::{KernelEvent, KernelEventKind};
use serde_json::{Value, json};

use super::Timeline;
use super::track::Track;
use crate::report::activations::Activation;
use crate::report::{Causes, Json, event_fields};

impl Timeline<'_> {
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut write = |record: Value| writeln!(out, "{}", Json(record));
        let capture = self.summary.capture;
        write(json!({ "type": "trace", "version": 1, "input": capture.description }))?;
        for track in &self.tracks {
            write(json!({
                "type": "thread",
                "thread": track.thread.0,
                "pid": capture.processes.get(&track.thread),
                "name": capture.thread_names.get(&track.thread),
                "history": [track.history.first().0, track.history.end().0 - 1],
                "window": [track.positions.start.0, track.positions.end.0 - 1],
            }))?;
            let gaps = track.gaps().map(|gap| (gap.0, gap_record(track, gap)));
            let mut marks = Vec::from_iter(
                gaps.chain(track.events.iter().map(|event| (event.position, event_record(track, event)))),
            );
            marks.sort_by_key(|(position, _)| *position);
            let mut marks = marks.into_iter().peekable();
            for call in &track.calls {
                while let Some((_, mark)) = marks.next_if(|(position, _)| *position <= call.positions.start) {
                    write(mark)?;
                }
                write(call_record(track, call))?;
            }
            for (_, mark) in marks {
                write(mark)?;
            }
        }
        Ok(())
    }
}

fn gap_record(track: &Track<'_>, (after, causes): (Position, &[Gap])) -> Value {
    json!({
        "type": "gap",
        "thread": track.thread.0,
        "instruction": after.0,
        "causes": causes.iter().map(Gap::kind).collect::<Vec<_>>(),
        "description": Causes(causes).to_string(),
    })
}

fn event_record(track: &Track<'_>, event: &KernelEvent) -> Value {
    let mut record = event_fields(event);
    record["type"] = if matches!(event.kind, KernelEventKind::Signal(_)) { "signal" } else { "syscall" }.into();
    record["thread"] = track.thread.0.into();
    // Readers of JSON round large numbers, and an argument may be any.
    for argument in record.get_mut("arguments").and_then(Value::as_array_mut).into_iter().flatten() {
        *argument = argument.as_u64().map(|number| format!("{number:#x}")).into();
    }
    record
}

fn call_record(track: &Track<'_>, call: &Activation) -> Value {
    let (first, last) = (call.positions.start, call.positions.end - 1);
    let line = call.address.and_then(|address| call.space.line(address));
    let module = call.address.and_then(|address| call.space.module(address));
    json!({
        "type": "call",
        "thread": track.thread.0,
        "function": call.name(),
        "depth": call.depth,
        "instruction": first.0,
        "last_instruction": last.0,
        "has_start": call.has_start,
        "has_end": call.has_end,
        "address": call.address.map(|address| address.to_string()),
        "image": module.map(|module| module.image.path.to_string_lossy()),
        "file": line.as_ref().map(|line| &line.file),
        "line": line.as_ref().map(|line| line.line),
        "timestamp_before": track.stamps.before(first).map(|(_, time)| time),
        "timestamp_after": track.stamps.after(last).map(|(_, time)| time),
    })
}

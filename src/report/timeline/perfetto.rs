//! A timeline in Chrome's trace event format, which Perfetto opens. A unit of the axis is written as a microsecond.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::Timeline;
use super::axis::STEPS;
use crate::report::kernel::describe_event;
use crate::report::{Causes, Json, Plain};

impl Timeline<'_> {
    pub fn write_perfetto(&self, out: &mut dyn Write) -> io::Result<()> {
        let capture = self.summary.capture;
        let axis = format!("1 us is one unit of: {}", self.axis_label());
        let about = json!({ "input": capture.description, "axis": axis, "cuts": self.cuts().collect::<Vec<_>>() });
        write!(out, r#"{{"otherData":{},"traceEvents":["#, Json(about))?;
        let mut separator = "";
        for track in &self.tracks {
            let mut write = |mut event: Value| {
                event["pid"] = capture.processes.get(&track.thread).copied().unwrap_or(1).into();
                event["tid"] = track.thread.0.into();
                write!(out, "{separator}\n{}", Json(event))?;
                separator = ",";
                io::Result::Ok(())
            };
            // Perfetto shows these two names, and hides `otherData`.
            let thread = format!("{}: {}", self.summary.thread_label(track.thread), track.extent());
            write(json!({ "ph": "M", "name": "process_name", "args": { "name": axis } }))?;
            write(json!({ "ph": "M", "name": "thread_name", "args": { "name": thread } }))?;
            for call in &track.calls {
                let span = self.span(track, &call.positions);
                write(json!({
                    "ph": "X",
                    "name": Plain(call.name().as_deref().unwrap_or("??")).to_string(),
                    "ts": units(span.start),
                    "dur": units(span.end - span.start),
                    "args": {
                        "instruction": call.positions.start.0,
                        "last_instruction": call.positions.end.0 - 1,
                        "has_start": call.has_start,
                        "has_end": call.has_end,
                    },
                }))?;
            }
            let gaps = track.gaps().map(|(after, causes)| (after, format!("gap: {}", Causes(causes))));
            for (after, name) in gaps.chain(track.events.iter().map(|event| (event.position, describe_event(event)))) {
                write(json!({
                    "ph": "i",
                    "s": "t",
                    "name": name,
                    "ts": units(self.span(track, &(after..after + 1)).start),
                    "args": { "instruction": after.0 },
                }))?;
            }
        }
        writeln!(out, "\n]}}")
    }
}

fn units(steps: u64) -> Value {
    if steps.is_multiple_of(STEPS) { (steps / STEPS).into() } else { (steps as f64 / STEPS as f64).into() }
}

//! The record commands, which arrive after `monitor`. The GDB script forwards the plain forms here.

use std::fmt::Write;

use gdbstub_target::{Result, ThreadId};

use super::{Debugger, Subject, failure, parse_sink, parse_size};
use crate::report::Plain;

const HELP: &str = "\
record btrace etm [sink=NAME] [buffer-size=N]
    Start recording, or move the recording to another sink or buffer.
record stop
    Stop recording and delete the history.
info record
    Show what is recorded, and where in it the thread is.
";

impl Debugger {
    pub(super) fn command(&mut self, thread: ThreadId, line: &str) -> Result<String> {
        let words: Vec<&str> = line.split_whitespace().collect();
        match words.as_slice() {
            [] | ["help"] => Ok(HELP.into()),
            // GDB drops the text of a failed `monitor` command if it is being captured, so the script asks this way.
            ["try", ..] => {
                let result = self.command(thread, &line.trim_start()["try".len()..]);
                Ok(result.map_or_else(|error| format!("etmdb error\n{error}"), |text| format!("etmdb ok\n{text}")))
            }
            ["record", "stop"] => self.stop_recording(),
            ["record", "btrace", "etm", arguments @ ..] => self.record(arguments),
            ["info", "record"] => Ok(self.info_record(thread)),
            _ => Err(failure(format!("Unknown command '{}'. Try `monitor help`.", Plain(line.trim())))),
        }
    }

    fn record(&mut self, arguments: &[&str]) -> Result<String> {
        let mut options = self.settings.clone();
        for argument in arguments {
            match argument.split_once('=') {
                Some(("sink", name)) => options.sink = parse_sink(name),
                Some(("buffer-size", size)) => options.buffer_size = Some(parse_size(size).map_err(failure)?),
                _ => {
                    return Err(failure(format!(
                        "Unknown argument '{}'. Use sink=NAME or buffer-size=N.",
                        Plain(argument)
                    )));
                }
            }
        }
        self.start_recording(&options)
    }

    fn info_record(&mut self, thread: ThreadId) -> String {
        let mut text = String::from("Active record target: record-btrace\nRecording format: Arm CoreSight ETM.\n");
        let _ = match &self.subject {
            Subject::File(file) => writeln!(text, "Source: {}.", Plain(&file.description)),
            Subject::Live(live) => match &live.recording {
                Some(setup) => writeln!(
                    text,
                    "Source: {}.\nSink: {}.\nBuffer size: {}kB.",
                    setup.source,
                    setup.sink,
                    setup.buffer_size / 1024
                ),
                None => return "No recording is currently active.\n".into(),
            },
        };
        let (instructions, gaps) =
            self.history(thread).map_or((0, 0), |history| (history.instructions(), history.gaps().count()));
        let _ = writeln!(text, "Recorded {instructions} instructions ({gaps} gaps) for thread {thread}.");
        if let Some(line) = self.explain_start(thread) {
            let _ = writeln!(
                text,
                "{}",
                line.replace(
                    " here",
                    &format!(" at instruction {}", self.histories.get(thread).map_or(1, |h| h.first().0))
                )
            );
        }
        let _ = match self.positions.get(&thread) {
            Some(position) => writeln!(text, "Replay in progress.  At instruction {position}."),
            None => writeln!(text, "At the end of history."),
        };
        text
    }
}

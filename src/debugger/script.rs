//! What the GDB scripts ask of the server, besides the user's commands.

use std::time::Duration;

use etmdb_core::ThreadId;
use etmdb_history::Functions;
use gdbstub_target::{Error, Result};
use serde_json::json;

use super::finish::Intent;
use super::options::completions;
use super::save::Saved;
use super::{COMMANDS, Debugger, SETTINGS, Subject, describe};

impl Debugger {
    /// Runs `[@THREAD] REQUEST`, and returns a line with its status and then its text. GDB would drop the text of a
    /// `monitor` command that failed.
    pub(super) fn script_answer(&mut self, thread: ThreadId, line: &str) -> String {
        let named = line.strip_prefix('@').and_then(|rest| rest.split_once(' '));
        let named = named.and_then(|(number, rest)| Some((ThreadId(number.parse().ok()?), rest)));
        let (thread, line) = named.unwrap_or((thread, line));
        match self.script_request(thread, line) {
            Ok(text) => format!("etmdb ok\n{text}"),
            Err(error) => format!("etmdb error\n{error}"),
        }
    }

    /// Answers a packet from gdb/etmdb.py. Unlike the output of `monitor`, the reply cannot be mixed with GDB's own.
    pub(super) fn script_query(&mut self, request: &str) -> Result<String> {
        match request.split_once(':') {
            None if request == "answer" => Ok(self.client.answer.take().unwrap_or_default()),
            Some(("finish", intent)) => {
                self.client.finish.note_intent(Intent::parse(intent));
                Ok(String::new())
            }
            _ => Err(Error::Unsupported),
        }
    }

    /// Runs a request, or a user's command for this thread.
    pub(super) fn script_request(&mut self, thread: ThreadId, line: &str) -> Result<String> {
        match line {
            "hello" => {
                self.client.has_script = true;
                self.frames = None;
                let commands = COMMANDS
                    .iter()
                    .map(|command| json!({ "name": command.name, "help": describe(command), "moves": command.moves }));
                let settings = SETTINGS.iter().map(|setting| json!({ "name": setting.name, "help": setting.help }));
                let (commands, settings): (Vec<_>, Vec<_>) = (commands.collect(), settings.collect());
                let ending = if let Subject::File(file) = &self.subject { file.ending() } else { None };
                Ok(json!({ "commands": commands, "settings": settings, "ending": ending }).to_string())
            }
            "sinks" => Ok(self.sinks().join(" ")),
            "options" => Ok(completions(&self.sinks()).join(" ")),
            // As GDB's command of this name does, it lets tests see what a bug would leave behind.
            "maintenance internal-error" => panic!("`maintenance internal-error` was asked for"),
            // A moment's work at a time, so that Ctrl-C can come in between. The answer is the percentage done.
            "decode" => {
                self.is_decoded_within(Duration::from_millis(100));
                Ok(self.histories.percent().to_string())
            }
            "count" => {
                let history = super::recorded(&self.histories, thread)?;
                let functions = &mut self.threads.entry(thread).or_default().functions;
                let (_, left) = functions.count_some(&mut self.cursor, history, Functions::MOMENT);
                Ok((100 - (100 * left).div_ceil(history.instructions())).to_string())
            }
            "hold" => {
                self.client.hold_next_step = true;
                // The Python script goes on to give its watchpoints their new values.
                if self.client.has_script {
                    self.client.old_values = Default::default();
                }
                Ok(String::new())
            }
            "terminal" => {
                self.client.has_terminal = true;
                Ok(String::new())
            }
            "more" => self.piece_of_listing(),
            "save-more" => Ok(match self.save_some()? {
                Saved::Part(bytes) => json!({ "written": bytes }).to_string(),
                Saved::All(message) => json!({ "message": message }).to_string(),
            }),
            "save-abandon" => Ok(self.abandon_save()),
            _ => match line.split_once(' ') {
                Some(("data", request)) => self.data(thread, request),
                Some(("save-begin", file)) => self.begin_save(thread, file).map(|()| String::new()),
                Some(("begin", line)) => Ok(self.user_command(&thread.into(), line)?.text + &self.piece_of_listing()?),
                _ => Ok(self.user_command(&thread.into(), line)?.text + &self.whole_listing()?),
            },
        }
    }

    fn sinks(&self) -> Vec<String> {
        if let Subject::Live(live) = &self.subject { live.process.sinks() } else { Vec::new() }
    }
}

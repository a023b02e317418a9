//! The record commands, which arrive after `monitor`. Both GDB scripts are built from the same tables.

use std::time::Duration;

use gdbstub_target::{Result, ThreadId};
use serde_json::json;

use super::options::{RECORD_ARGUMENTS, apply_option, completions};
use super::save::Saved;
use super::settings::SETTINGS;
use super::{Debugger, Subject, failure};
use crate::history::Functions;
use crate::report::Plain;

pub struct Command {
    pub name: &'static str,
    pub arguments: &'static str,
    pub help: &'static str,
    /// Whether it may move the thread behind GDB's back.
    pub moves: bool,
    run: fn(&mut Debugger, ThreadId, &str) -> Result<String>,
}

const fn command(
    name: &'static str,
    arguments: &'static str,
    help: &'static str,
    run: fn(&mut Debugger, ThreadId, &str) -> Result<String>,
) -> Command {
    Command { name, arguments, help, moves: false, run }
}

const fn moving(command: Command) -> Command {
    Command { moves: true, ..command }
}

/// A prefix comes before the commands under it.
pub const COMMANDS: &[Command] = &[
    command("record", RECORD_ARGUMENTS, "Start ETM recording, as `record btrace etm` does.", Debugger::record),
    command("record btrace", RECORD_ARGUMENTS, "Start ETM recording, as `record btrace etm` does.", Debugger::record),
    command("record etm", RECORD_ARGUMENTS, "Start ETM recording, as `record btrace etm` does.", Debugger::record),
    command(
        "record btrace etm",
        RECORD_ARGUMENTS,
        "Start ETM recording, or move it to another sink or buffer.\n\
         mode=exact has threads take turns on one CPU, and cpus= keeps the process to those CPUs.\n\
         scope=cpu traces all that they run, and kernel=on adds the kernel's code.\n\
         filter= traces only the functions and libraries that it names.\n\
         An option stays as it was last set, until it is set to `default`.\n\
         If that fails, a recording under way goes on.",
        Debugger::record,
    ),
    moving(command("record stop", "", "Stop recording and delete the history.", |debugger, _, _| {
        debugger.stop_recording()
    })),
    command(
        "record save",
        "FILE",
        "Save the history, its code and a core as a recording, for `etmdb replay`.\n\
         FILE is written on the machine where the server runs.",
        Debugger::record_save,
    ),
    moving(command(
        "record goto",
        "begin|start|end|call|N",
        "Go to an end of the history, or to instruction N.\n\
         `call` goes to the call of the innermost function, as reverse-finish does, even if it has no symbol.",
        Debugger::goto,
    )),
    command(
        "record instruction-history",
        "[/MODIFIERS] [+ | - | N | N,M | N,+COUNT | N,-COUNT]",
        "List executed instructions.\nWith no range, goes on from the last listing; with -, goes back from it.\n\
         /m and /s add source lines, /r raw opcodes; /f omits function names, /p the marker of the current instruction.",
        Debugger::instruction_history,
    ),
    command(
        "record function-call-history",
        "[/MODIFIERS] [+ | - | N | N,M | N,+COUNT | N,-COUNT]",
        "List executed functions, a line for each stay in one.\nWith no range, goes on from the last listing; with -, \
         goes back from it.\n/l adds source lines, /i instruction numbers; /c indents by call depth.",
        Debugger::function_call_history,
    ),
    command("info record", "", "Show what is recorded, and where in it the thread is.", |debugger, thread, _| {
        Ok(debugger.info_record(thread))
    }),
    command("bookmark", "", "Remember this place in the history.", |debugger, thread, _| debugger.bookmark(thread)),
    moving(command(
        "goto-bookmark",
        "begin|start|end|N",
        "Go to an end of the history, or to bookmark N.",
        Debugger::goto_bookmark,
    )),
    command("info bookmarks", "", "List the bookmarks.", |debugger, _, _| Ok(debugger.list_bookmarks())),
    command("delete bookmark", "[N...]", "Delete these bookmarks, or all of them.", |debugger, _, numbers| {
        debugger.delete_bookmarks(numbers)
    }),
    command(
        "maintenance btrace packet-history",
        "[+ | - | N | N,M | N,+COUNT | N,-COUNT]",
        "List the raw packets of the thread's trace.",
        Debugger::packet_history,
    ),
];

/// What follows `name` in `line`. Each word may be cut short, as in GDB, down to its first `shortest` letters.
fn after<'a>(line: &'a str, name: &str, shortest: usize) -> Option<&'a str> {
    name.split(' ').try_fold(line, |rest, word| {
        let (typed, rest) = rest.split_at(rest.find([' ', '\t', '/']).unwrap_or(rest.len()));
        (typed == word || typed.len() >= shortest && word.starts_with(typed)).then_some(rest.trim_start())
    })
}

impl Debugger {
    pub(super) fn command(&mut self, thread: ThreadId, line: &str) -> Result<String> {
        let line = line.trim();
        // GDB drops the text of a failed `monitor` command if it is being captured, so the script asks this way.
        if let Some(line) = line.strip_prefix("script ") {
            let named = line.strip_prefix('@').and_then(|rest| rest.split_once(' '));
            let named = named.and_then(|(number, rest)| Some((ThreadId(number.parse().ok()?), rest)));
            let (thread, line) = named.unwrap_or((thread, line));
            let result = self.script_request(thread, line);
            return Ok(result.map_or_else(|error| format!("etmdb error\n{error}"), |text| format!("etmdb ok\n{text}")));
        } else if let Some(line) = line.strip_prefix("quietly ") {
            return self.script_request(thread, line);
        }
        let (text, moved) = self.user_command(thread, line)?;
        let text = text + &self.whole_listing()?;
        Ok(if moved {
            text + "To see the new place: maintenance flush register-cache, and then frame. \
                    Disable and enable any watchpoint.\n"
        } else {
            text
        })
    }

    /// The output, and whether any thread moved.
    fn user_command(&mut self, thread: ThreadId, line: &str) -> Result<(String, bool)> {
        (self.client.listing, self.client.saving) = (None, None);
        // White space only separates words, except in a file's name.
        let words = line.split_whitespace().collect::<Vec<_>>().join(" ");
        let line = if after(line, "record save", 3).is_some() { line } else { &words };
        let setting =
            |verb| SETTINGS.iter().find_map(|setting| Some((setting, after(after(line, verb, 3)?, setting.name, 3)?)));
        if let Some(topic) = after(line, "help", 1).or(line.is_empty().then_some("")) {
            return help(topic).map(|text| (text, false));
        } else if let Some((setting, value)) = setting("set") {
            return self.settings.set(setting, value).map(|text| (text, false));
        } else if let Some((setting, "")) = setting("show") {
            return Ok((self.settings.show(setting), false));
        }
        let matches = COMMANDS.iter().filter_map(|command| Some((command, after(line, command.name, 3)?)));
        let found = matches.min_by_key(|(_, arguments)| arguments.len());
        let (command, arguments) =
            found.ok_or_else(|| failure(format!("Unknown command '{}'. Try `monitor help`.", Plain(line))))?;
        if command.arguments.is_empty() && !arguments.is_empty() {
            return Err(failure(format!("`{}` takes no argument.", command.name)));
        }
        self.finish_decoding();
        let before = self.positions.clone();
        let text = (command.run)(self, thread, arguments)?;
        Ok((text, self.positions != before))
    }

    /// What gdb/etmdb.py asks, besides the user's commands.
    fn script_request(&mut self, thread: ThreadId, line: &str) -> Result<String> {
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
                self.client.watched_values.retain(|_, _| !self.client.has_script);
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
                Some(("begin", line)) => Ok(self.user_command(thread, line)?.0 + &self.piece_of_listing()?),
                _ => Ok(self.user_command(thread, line)?.0 + &self.whole_listing()?),
            },
        }
    }

    fn sinks(&self) -> Vec<String> {
        if let Subject::Live(live) = &self.subject { live.process.sinks() } else { Vec::new() }
    }

    fn record(&mut self, _: ThreadId, arguments: &str) -> Result<String> {
        let mut options = self.settings.trace.clone();
        for argument in arguments.split_whitespace() {
            apply_option(&mut options, argument).map_err(failure)?;
        }
        self.start_recording(&options)
    }
}

pub fn describe(command: &Command) -> String {
    format!("{}\nUsage: {}", command.help, [command.name, command.arguments].join(" ").trim_end())
}

fn help(topic: &str) -> Result<String> {
    let commands = COMMANDS.iter().map(|command| (format!("{} {}", command.name, command.arguments), command.help));
    let settings = SETTINGS.iter().map(|setting| (format!("set|show {}", setting.name), setting.help));
    let topic = after(topic, "set", 3).or(after(topic, "show", 3)).unwrap_or(topic);
    let entries = commands.chain(settings).filter(|(usage, _)| usage.contains(topic));
    let text: String =
        entries.map(|(usage, help)| format!("{}\n    {}\n", usage.trim_end(), help.replace('\n', "\n    "))).collect();
    if text.is_empty() {
        Err(failure(format!("Unknown command '{}'. Try `monitor help`.", Plain(topic))))
    } else {
        Ok(text)
    }
}

//! The record commands, which arrive after `monitor`. Both GDB scripts are built from the same tables.

use etmdb_core::ThreadId;
use gdbstub_target::{Result, Selection};

use super::{heap, jumps, last, status, why};
use crate::gdb::client::Client;
use crate::gdb::error::failure;
use crate::gdb::options::{RECORD_ARGUMENTS, apply_option};
use crate::gdb::session::Session;
use crate::gdb::settings::SETTINGS;
use crate::report::Plain;

/// Runs a command for a thread, with these arguments, and returns its output. The history is fully decoded by then.
type Run = fn(&mut Session, &mut Client, ThreadId, &str) -> Result<String>;

/// A command that a user can type.
pub struct Command {
    pub name: &'static str,
    pub arguments: &'static str,
    pub help: &'static str,
    /// Whether it may move the thread behind GDB's back.
    pub moves: bool,
    spacing: Spacing,
    /// Returns what it is about, with these arguments.
    scope: fn(&str) -> Scope,
    run: Run,
}

/// What white space means in a command's arguments.
enum Spacing {
    SeparatesWords,
    /// White space is part of a file's name.
    Literal,
}

/// How much it matters to a command which thread is selected.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// The command is about the whole process, so any thread will do.
    Process,
    /// The command only reports on a thread. Threads that GDB has read merely to list them cast no doubt on which.
    Summary,
    /// The command acts on a thread, and fails if there is any doubt about which is selected.
    Thread,
}

/// What a command has done.
pub struct Outcome {
    pub text: String,
    /// The thread that it was about, if it was about one.
    pub thread: Option<ThreadId>,
}

impl From<String> for Outcome {
    fn from(text: String) -> Self {
        Self { text, thread: None }
    }
}

/// Returns a command that is about the whole process, and moves nothing.
const fn command(name: &'static str, arguments: &'static str, help: &'static str, run: Run) -> Command {
    Command { name, arguments, help, moves: false, spacing: Spacing::SeparatesWords, scope: |_| Scope::Process, run }
}

/// Marks a command that may move the threads.
const fn moving(command: Command) -> Command {
    Command { moves: true, ..command }
}

/// Marks a command that is about the selected thread.
const fn of_thread(command: Command) -> Command {
    Command { scope: |_| Scope::Thread, ..command }
}

/// Marks a command that moves the selected thread to a place. With `end`, it takes every thread to its own end.
const fn jump(command: Command) -> Command {
    Command { scope: |place| if place == "end" { Scope::Process } else { Scope::Thread }, ..moving(command) }
}

/// Marks a command that only sums up the selected thread.
const fn summary(command: Command) -> Command {
    Command { scope: |_| Scope::Summary, ..command }
}

/// Marks a command whose argument is the name of a file.
const fn naming_file(command: Command) -> Command {
    Command { spacing: Spacing::Literal, ..command }
}

/// The commands. A prefix comes before the commands under it.
pub const COMMANDS: &[Command] = &[
    command("record", RECORD_ARGUMENTS, "Start ETM recording, as `record btrace etm` does.", record),
    command("record btrace", RECORD_ARGUMENTS, "Start ETM recording, as `record btrace etm` does.", record),
    command("record etm", RECORD_ARGUMENTS, "Start ETM recording, as `record btrace etm` does.", record),
    command(
        "record btrace etm",
        RECORD_ARGUMENTS,
        "Start ETM recording, or move it to another sink or buffer.\n\
         mode=exact has threads take turns on one CPU, and cpus= keeps the process to those CPUs.\n\
         scope=cpu traces all that they run, and kernel=on adds the kernel's code.\n\
         filter= traces only the functions and libraries that it names.\n\
         An option stays as it was last set, until it is set to `default`.\n\
         If that fails, a recording under way goes on.",
        record,
    ),
    moving(command("record stop", "", "Stop recording and delete the history.", record_stop)),
    naming_file(command(
        "record save",
        "FILE",
        "Save the history, its code and a core as a recording, for `etmdb replay`.\n\
         FILE is written on the machine where the server runs.",
        |session, client, thread, file| client.save().run(session, thread, file),
    )),
    jump(command(
        "record goto",
        "begin|start|end|call|N",
        "Go to an end of the history, or to instruction N.\n\
         `call` goes to the call of the innermost function, as reverse-finish does, even if it has no symbol.",
        jumps::goto,
    )),
    of_thread(command(
        "record backtrace",
        "[COUNT]",
        "List the frames by the calls in the trace, whatever has become of the stack.",
        status::backtrace,
    )),
    of_thread(command(
        "record why",
        "[REGISTER | ADDRESS [LENGTH]]",
        "Say where and why a value that is unknown here was lost, and what would keep it.\n\
         With no argument, do so for the general registers. The Python script takes any expression.",
        why::why,
    )),
    of_thread(moving(command(
        "record last",
        "[ADDRESS [LENGTH]]",
        "Go back to the last write to some memory in any thread, and say its old and new value.\n\
         With no argument, go on to the write before that. The Python script takes any expression.",
        last::last,
    ))),
    of_thread(command(
        "record heap",
        "ADDRESS [HOLDER]",
        "List each allocation and release of the block that a pointer points into, and say whether it is stale or \
         out of bounds.\nHOLDER is the address of the pointer itself. The Python script takes any expression.",
        heap::heap,
    )),
    of_thread(command(
        "record instruction-history",
        "[/MODIFIERS] [+ | - | N | N,M | N,+COUNT | N,-COUNT]",
        "List executed instructions.\nWith no range, goes on from the last listing; with -, goes back from it.\n\
         /m and /s add source lines, /r raw opcodes; /f omits function names, /p the marker of the current instruction.",
        |session, client, thread, arguments| client.listings().instruction_history(session, thread, arguments),
    )),
    of_thread(command(
        "record function-call-history",
        "[/MODIFIERS] [+ | - | N | N,M | N,+COUNT | N,-COUNT]",
        "List executed functions, a line for each stay in one.\nWith no range, goes on from the last listing; with -, \
         goes back from it.\n/l adds source lines, /i instruction numbers; /c indents by call depth.",
        |session, client, thread, arguments| client.listings().function_call_history(session, thread, arguments),
    )),
    summary(command("info record", "", "Show what is recorded, and where in it the thread is.", status::info_record)),
    of_thread(command("bookmark", "", "Remember this place in the history.", jumps::bookmark)),
    jump(command(
        "goto-bookmark",
        "begin|start|end|N",
        "Go to an end of the history, or to bookmark N.",
        jumps::goto_bookmark,
    )),
    command("info bookmarks", "", "List the bookmarks.", jumps::list_bookmarks),
    command("delete bookmark", "[N...]", "Delete these bookmarks, or all of them.", jumps::delete_bookmarks),
    of_thread(command(
        "maintenance btrace packet-history",
        "[+ | - | N | N,M | N,+COUNT | N,-COUNT]",
        "List the raw packets of the thread's trace.",
        |session, client, thread, arguments| client.listings().packet_history(session, thread, arguments),
    )),
];

/// GDB's own words after `record` that have no meaning here, and what to do instead.
const GDB_ONLY: [(&str, &str); 5] = [
    ("full", "etmdb records branch trace, so it has no `record full`. Use `record btrace etm`."),
    ("bts", "Branch Trace Store is Intel's. Use `record btrace etm`."),
    ("pt", "Processor Trace is Intel's. Use `record btrace etm`."),
    ("restore", "A recording has a server of its own: start `etmdb replay FILE`, and connect to that."),
    ("delete", "etmdb cannot run on from the past, so it has no `record delete`. `record stop` deletes all history."),
];

pub const THREAD_USAGE: &str = "thread ID COMMAND";
const THREAD_HELP: &str = "Run a command for one thread. Its ID is the last number under Target Id in `info threads`.";

/// Puts one space between words.
fn in_words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Returns "1 or 2 or 3".
pub fn alternatives(threads: &[ThreadId]) -> String {
    threads.iter().map(ThreadId::to_string).collect::<Vec<_>>().join(" or ")
}

/// Returns what follows `name` in `line`. Each word may be cut short, as in GDB, to `shortest` letters.
pub fn strip_words<'a>(line: &'a str, name: &str, shortest: usize) -> Option<&'a str> {
    name.split(' ').try_fold(line, |rest, word| {
        let (typed, rest) = rest.split_at(rest.find([' ', '\t', '/']).unwrap_or(rest.len()));
        (typed == word || typed.len() >= shortest && word.starts_with(typed)).then_some(rest.trim_start())
    })
}

/// Returns the selected thread, unless that is in doubt.
fn selected_thread(session: &mut Session, selection: &Selection, scope: Scope, line: &str) -> Result<ThreadId> {
    let candidates = if scope == Scope::Summary { &selection.visited } else { &selection.candidates };
    let mut candidates = Vec::from_iter(candidates.iter().copied());
    if candidates.len() > 1 {
        let listed = session.threads();
        candidates.retain(|&id| listed.iter().any(|thread| thread.id == id));
    }
    match candidates[..] {
        [] => Ok(session.current()),
        [thread] => Ok(thread),
        _ => Err(failure(format!(
            "GDB has not said which thread is selected: it may be {}.\n\
             Name it, as in `monitor thread {} {}`, or first use `maintenance flush register-cache`.",
            alternatives(&candidates),
            if candidates.contains(&selection.last_read) { selection.last_read } else { candidates[0] },
            Plain(line)
        ))),
    }
}

/// Runs one of the user's commands: `help`, `set`, `show`, or a row of [`COMMANDS`].
pub fn run_command(session: &mut Session, client: &mut Client, selection: &Selection, line: &str) -> Result<Outcome> {
    client.abandon_unfinished();
    let words = in_words(line);
    let setting = |verb| {
        SETTINGS
            .iter()
            .find_map(|setting| Some((setting, strip_words(strip_words(&words, verb, 3)?, setting.name, 3)?)))
    };
    if let Some(topic) = strip_words(&words, "help", 1).or(words.is_empty().then_some("")) {
        return help(topic).map(Outcome::from);
    } else if let Some((setting, value)) = setting("set") {
        return session.set(setting, value).map(Outcome::from);
    } else if let Some((setting, "")) = setting("show") {
        return Ok(session.settings().show(setting).into());
    }
    let matches = COMMANDS.iter().filter_map(|command| Some((command, strip_words(line.trim(), command.name, 3)?)));
    let found = matches.min_by_key(|(_, arguments)| arguments.len());
    let (command, arguments) =
        found.ok_or_else(|| failure(format!("Unknown command '{}'. Try `monitor help`.", Plain(&words))))?;
    if command.arguments.is_empty() && !arguments.is_empty() {
        return Err(failure(format!("`{}` takes no argument.", command.name)));
    }
    let arguments = match command.spacing {
        Spacing::SeparatesWords => in_words(arguments),
        Spacing::Literal => arguments.to_owned(),
    };
    session.finish_decoding();
    let scope = (command.scope)(&arguments);
    let thread = match selected_thread(session, selection, scope, &words) {
        Ok(thread) => thread,
        Err(_) if scope == Scope::Process => selection.last_read,
        Err(doubt) => return Err(doubt),
    };
    let text = (command.run)(session, client, thread, &arguments)?;
    Ok(Outcome { text, thread: (scope != Scope::Process).then_some(thread) })
}

/// Runs `record btrace etm`.
fn record(session: &mut Session, _: &mut Client, _: ThreadId, arguments: &str) -> Result<String> {
    let mut options = session.settings().trace.clone();
    for argument in arguments.split_whitespace() {
        if let Some((_, advice)) = GDB_ONLY.iter().find(|(name, _)| *name == argument) {
            return Err(failure(*advice));
        }
        apply_option(&mut options, argument).map_err(failure)?;
    }
    session.recorder().start(options)
}

/// Runs `record stop`.
fn record_stop(session: &mut Session, client: &mut Client, _: ThreadId, _: &str) -> Result<String> {
    session.recorder().stop()?;
    client.note_new_history();
    Ok("Process record is stopped and all execution logs are deleted.\n".into())
}

/// Returns a command's help, with its usage.
pub fn describe(command: &Command) -> String {
    format!("{}\nUsage: {}", command.help, [command.name, command.arguments].join(" ").trim_end())
}

/// Runs `help`.
fn help(topic: &str) -> Result<String> {
    let commands = COMMANDS.iter().map(|command| (format!("{} {}", command.name, command.arguments), command.help));
    let settings = SETTINGS.iter().map(|setting| (format!("set|show {}", setting.name), setting.help));
    let topic = strip_words(topic, "set", 3).or(strip_words(topic, "show", 3)).unwrap_or(topic);
    let entries =
        commands.chain([(THREAD_USAGE.into(), THREAD_HELP)]).chain(settings).filter(|(usage, _)| usage.contains(topic));
    let text: String =
        entries.map(|(usage, help)| format!("{}\n    {}\n", usage.trim_end(), help.replace('\n', "\n    "))).collect();
    if text.is_empty() {
        Err(failure(format!("Unknown command '{}'. Try `monitor help`.", Plain(topic))))
    } else {
        Ok(text)
    }
}

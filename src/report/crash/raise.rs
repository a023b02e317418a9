//! Finds where a program raised the failure that ended it: a panic, an uncaught exception, or a check that failed.

use etmdb_capture::system_calls::number;
use etmdb_core::aarch64::x;
use etmdb_core::{Address, CaughtCalls, Signal, StopReason, ThreadId};
use etmdb_history::{Direction, Position};
use etmdb_values::{Location, WantedEvents};

use super::entries::{last_entries, last_entry};
use super::exception::throw_of_last_caught;
use super::model::CauseKind;
use super::past::Past;
use crate::report::site::own_position;

/// The statuses with which Rust and Go exit after a panic.
const RUST_PANIC: u8 = 101;
const GO_PANIC: u8 = 2;
const LONGEST_MESSAGE: usize = 1024;
/// What a Rust panic says that only passes on another thread's.
const PASSED_ON: [&str; 3] = ["Any { .. }", "PoisonError", "a scoped thread panicked"];

/// A failure that the program raised.
pub struct Raise {
    pub kind: CauseKind,
    pub thread: ThreadId,
    /// The position of the program's own last instruction before it.
    pub position: Position,
    /// Whether it is proven to be the one that ended the program.
    pub is_certain: bool,
    pub message: Option<String>,
    pub condition: Option<String>,
}

impl Raise {
    /// Returns the failure that explains how the process ended. `thread` is the one that took any signal.
    pub fn find(past: &mut Past<'_>, thread: ThreadId) -> Option<Self> {
        match past.capture.end?.reason {
            StopReason::Exited(RUST_PANIC) => rust_panic(past, None),
            StopReason::Exited(GO_PANIC) => go_panic(past),
            StopReason::Signal(Signal(libc::SIGABRT)) | StopReason::Killed(Signal(libc::SIGABRT)) => {
                assertion(past, thread)
                    .or_else(|| failed_guard(past, thread))
                    .or_else(|| exception(past, thread))
                    .or_else(|| rust_panic(past, Some(thread)))
                    .or_else(|| go_panic(past))
            }
            _ => None,
        }
    }

    /// Returns a call of `abort` for any other reason.
    pub fn of_abort(past: &mut Past<'_>, thread: ThreadId) -> Option<Self> {
        let entry = last_entry(past, thread, |name| name == "abort")?;
        let raise = Self::at(past, CauseKind::Abort, entry)?;
        Some(Self { message: message(past, (thread, raise.position)), ..raise })
    }

    fn at(past: &mut Past<'_>, kind: CauseKind, (thread, entry): (ThreadId, Position)) -> Option<Self> {
        let history = past.history(thread)?;
        let position = own_position(past.cursor(), history, entry - 1).unwrap_or(entry - 1);
        Some(Self {
            kind,
            thread,
            position,
            is_certain: true,
            message: message(past, (thread, entry)),
            condition: None,
        })
    }
}

fn assertion(past: &mut Past<'_>, thread: ThreadId) -> Option<Raise> {
    // These are the C libraries' and then those of libstdc++ and Android, with the argument that has the condition.
    let functions = [("__assert_fail", 0), ("_ZSt21__glibcxx_assert_failPKciS0_S0_", 3), ("__assert2", 3)];
    let (entry, argument) = functions
        .into_iter()
        .find_map(|(name, argument)| Some((last_entry(past, thread, |own| own == name)?, argument)))?;
    let text = past.registers(thread, entry.1).get_u64(x(argument));
    let condition = text.and_then(|address| past.c_string(entry, Address(address), LONGEST_MESSAGE));
    Some(Raise { condition, ..Raise::at(past, CauseKind::Assertion, entry)? })
}

/// Returns the failure of a stack protector or of `_FORTIFY_SOURCE`.
fn failed_guard(past: &mut Past<'_>, thread: ThreadId) -> Option<Raise> {
    let guards = [("__stack_chk_fail", CauseKind::StackSmash), ("__chk_fail", CauseKind::Overflow)];
    guards.into_iter().find_map(|(name, kind)| {
        let entry = last_entry(past, thread, |own| own == name)?;
        Raise::at(past, kind, entry)
    })
}

fn exception(past: &mut Past<'_>, thread: ThreadId) -> Option<Raise> {
    let throw = last_entry(past, thread, |name| name == "__cxa_throw")?;
    let terminate =
        last_entry(past, thread, |name| name == "_ZSt9terminatev" || name.contains("__verbose_terminate_handler"))?;
    let message = message(past, terminate);
    let says = |words| message.as_ref().is_some_and(|message| message.contains(words));
    if terminate.1 < throw.1 || says("without an active exception") {
        return None;
    }
    // The handler of `std::terminate` catches the exception once more, to name it.
    let proven = says("after throwing").then(|| throw_of_last_caught(past, thread)).flatten();
    let raise = Raise::at(past, CauseKind::UncaughtException, proven.unwrap_or(throw))?;
    Some(Raise { is_certain: proven.is_some(), message, ..raise })
}

/// Returns the last panic. With `aborting`, it must be that thread's, and must not have been caught.
fn rust_panic(past: &mut Past<'_>, aborting: Option<ThreadId>) -> Option<Raise> {
    let mut entries = last_entries(past, |name| name.contains("rust_begin_unwind") || name.contains("panic_with_hook"));
    if let Some(thread) = aborting {
        let caught = last_entry(past, thread, |name| name.contains("__rust_panic_cleanup"));
        entries.retain(|&entry| entry.0 == thread && caught.is_none_or(|caught| caught < entry));
    }
    let panics = Vec::from_iter(entries.into_iter().filter_map(|entry| Raise::at(past, CauseKind::Panic, entry)));
    let is_passed_on =
        |panic: &Raise| panic.message.as_ref().is_some_and(|text| PASSED_ON.iter().any(|words| text.contains(words)));
    let index = panics.iter().position(|panic| !is_passed_on(panic)).unwrap_or(0);
    panics.into_iter().nth(index)
}

fn go_panic(past: &mut Past<'_>) -> Option<Raise> {
    let &fatal = last_entries(past, |name| ["runtime.fatalpanic", "runtime.fatalthrow"].contains(&name)).first()?;
    let entry =
        last_entry(past, fatal.0, |name| ["runtime.gopanic", "runtime.throw", "runtime.fatal"].contains(&name))?;
    let entry = (entry.0, entry_to_go_runtime(past, entry));
    let mut raise = Raise::at(past, CauseKind::Panic, entry)?;
    // The runtime's own errors may come from a scheduler that has left the program's code behind.
    raise.is_certain = raise.message.as_ref().is_some_and(|message| message.starts_with("panic: "));
    Some(raise)
}

/// Goes back from an entry to `runtime.gopanic` through the functions that prepare a panic, such as
/// `runtime.goPanicIndex`. Other goroutines may have run within those.
fn entry_to_go_runtime(past: &mut Past<'_>, (thread, mut entry): (ThreadId, Position)) -> Position {
    let mut outer = |entry: Position| {
        let history = past.history(thread)?;
        let call = past.cursor().instruction(history, entry - 1)?;
        let caller = call.space.function(call.address)?;
        let prepares = ["runtime.goPanic", "runtime.panic"].iter().any(|start| caller.name().starts_with(start));
        prepares
            .then(|| past.cursor().find(history, history.first()..entry, Direction::Backward, &[caller.range.start]))?
    };
    while let Some(earlier) = outer(entry) {
        entry = earlier;
    }
    entry
}

/// Returns the first paragraph of what a thread has written to standard error from a position on.
pub fn message(past: &mut Past<'_>, (thread, position): (ThreadId, Position)) -> Option<String> {
    const MOST_BUFFERS: u64 = 16;
    let (end, calls) = (past.history(thread)?.end(), &CaughtCalls::All);
    let mut bytes = Vec::new();
    for event in past.view().kernel_events(thread, position..end, WantedEvents { calls, signals: &|_| false }) {
        let is_write = |call| [number::WRITE, number::WRITEV].contains(&call);
        if bytes.len() >= LONGEST_MESSAGE || !event.call_number().is_none_or(is_write) {
            continue;
        }
        let (place, registers) = ((thread, event.position), past.registers(thread, event.position));
        let [Some(call), Some(2), Some(start), Some(count)] = [8, 0, 1, 2].map(|n| registers.get_u64(x(n))) else {
            continue;
        };
        let mut word = |offset| past.number(place, Location::At(Address(start) + offset), 8);
        let buffers: Vec<_> = match call {
            number::WRITE => vec![(start, count)],
            number::WRITEV => {
                (0..count.min(MOST_BUFFERS)).map_while(|index| word(16 * index).zip(word(16 * index + 8))).collect()
            }
            _ => continue,
        };
        for (start, length) in buffers {
            let read =
                past.read(thread, event.position, Location::At(Address(start)), LONGEST_MESSAGE.min(length as usize));
            bytes.extend(read.into_iter().map(|byte| byte.unwrap_or(b'?')));
        }
    }
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST_MESSAGE)]);
    let is_over =
        |line: &str| line.is_empty() || ["note: ", "stack backtrace:"].iter().any(|start| line.starts_with(start));
    let lines = Vec::from_iter(text.trim_start().lines().take_while(|line| !is_over(line)));
    (!lines.is_empty()).then(|| lines.join("\n"))
}

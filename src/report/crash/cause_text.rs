//! The cause of a crash, for a person.

use super::model::{Cause, CauseKind, Event, Role, Wait};
use crate::report::{Place, short_name};

/// Returns the heading of the section.
pub fn cause_heading(cause: &Cause) -> String {
    let name = match cause.kind {
        CauseKind::Hang => return "What the threads wait for".into(),
        CauseKind::UseAfterFree => "a use after free",
        CauseKind::DoubleFree => "a double free",
        CauseKind::InvalidFree => "a bad pointer to free",
        CauseKind::Uninitialised => "an uninitialised value",
        CauseKind::StackSmash => "an overflow on the stack",
        CauseKind::Abort => "a call of abort",
        CauseKind::Overflow => "an overflow",
        CauseKind::HeapCorruption => "a damaged heap or a bad pointer to free",
        CauseKind::NullPointer => "a null pointer",
        CauseKind::WildPointer => "a wild pointer",
        CauseKind::WildIndex => "a wild index",
        CauseKind::Assertion => "a failed assertion",
        CauseKind::Panic => "a panic",
        CauseKind::UncaughtException => "an uncaught exception",
        CauseKind::Deadlock => "a deadlock",
    };
    format!("{}: {name}", if cause.certain { "Cause" } else { "Likely cause, not proven" })
}

/// Returns the lines of the section. They name threads only if the process `has_threads`.
pub fn cause_lines(cause: &Cause, has_threads: bool) -> Vec<String> {
    let mut lines = vec![cause.summary.clone()];
    lines.extend(cause.message.iter().flat_map(|message| message.lines()).map(|line| format!("| {line}")));
    lines.extend(cause.waits.iter().map(wait_line));
    // The section on the pointer has the same stores.
    if !matches!(cause.kind, CauseKind::NullPointer | CauseKind::WildPointer) {
        lines.extend(cause.events.iter().flat_map(|event| event_lines(event, has_threads)));
    }
    lines
}

fn wait_line(Wait { thread, kind, address, variable, holder }: &Wait) -> String {
    let name = variable.clone().or(address.map(|address| format!("at {address}"))).unwrap_or_default();
    match (kind.as_str(), holder) {
        ("thread", Some(holder)) => format!("Thread {thread} waits for thread {holder} to end."),
        ("mutex", Some(holder)) => format!("Thread {thread} waits for the mutex {name}, which thread {holder} holds."),
        ("mutex", None) => format!("Thread {thread} waits for the mutex {name}, whose holder is not known."),
        _ if address.is_some() => format!("Thread {thread} waits on the {kind} {name}."),
        _ => format!("Thread {thread} is in the system call {kind}."),
    }
}

fn event_lines(event: &Event, has_threads: bool) -> Vec<String> {
    let action = match event.role {
        Role::Allocated => "Allocated",
        Role::Freed => "Freed",
        Role::Reused => "Allocated again",
        Role::Used => "Used",
        Role::FreedAgain => "Freed again",
        Role::Overflowed => "Overrun",
        Role::Stored if event.certain => "A value that it depends on was last stored",
        Role::Stored => "A value that it depends on was stored",
        Role::Made => "The value was made",
        Role::Raised => "Raised",
        Role::Locked => "The mutex was locked",
        Role::Waits => "Waiting",
    };
    let is_heap = matches!(
        event.role,
        Role::Allocated | Role::Freed | Role::Reused | Role::FreedAgain | Role::Overflowed | Role::Used
    );
    let by = event.by.as_ref().filter(|_| is_heap).map(|name| format!(" by {}", short_name(name))).unwrap_or_default();
    let thread = if has_threads { format!(" of thread {}", event.thread) } else { String::new() };
    let heading =
        format!("{action}{by} at instruction {}{thread}, in {}", event.step.instruction, event.step.place.brief());
    [heading].into_iter().chain(quote(&event.step.place, &event.callers)).collect()
}

/// Returns the lines that go under the name of a place: its source, and its callers.
pub fn quote(place: &Place, callers: &[Place]) -> impl Iterator<Item = String> {
    let source = place.source.as_ref().map(|source| format!("        {source}"));
    source.into_iter().chain((!callers.is_empty()).then(|| format!("    called from {}", chain(callers))))
}

/// Returns places as `inner < outer`.
pub fn chain(places: &[Place]) -> String {
    places.iter().map(Place::brief).collect::<Vec<_>>().join(" < ")
}

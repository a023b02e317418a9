//! System calls and signals, in words and as JSON.

use etmdb_capture::system_calls::{Call, is_error, number};
use etmdb_core::Signal;
use etmdb_image::hex;
use etmdb_values::{KernelEvent, KernelEventKind};
use nix::errno::Errno;
use serde_json::{Value, json};

use super::text::SignalName;

/// Returns what a call returned to the program, unless it was to be made again or never returned.
fn result(call: &Call) -> Option<i64> {
    let has_result = call.result != Call::RESTARTED
        && ![number::EXIT, number::EXIT_GROUP, number::RT_SIGRETURN].contains(&call.number);
    has_result.then_some(call.result as i64)
}

/// Returns an event as "read = 12", "openat = -2 ENOENT" or "received SIGUSR1".
pub fn describe_event(event: &KernelEvent) -> String {
    const LARGEST_COUNT: i64 = 1 << 20;
    let name = event.call_number().map_or("system call".into(), number::name);
    match &event.kind {
        KernelEventKind::Signal(delivery) => format!("received {}", SignalName(Signal(delivery.signal))),
        KernelEventKind::UnloggedCall(_) => format!("{name} = ?"),
        KernelEventKind::Call(call) => match result(call) {
            None if call.result == Call::RESTARTED => format!("{name}, interrupted"),
            None => name,
            Some(error) if is_error(call.result) => format!("{name} = {error} {:?}", Errno::from_raw(-error as i32)),
            Some(count @ 0..LARGEST_COUNT) => format!("{name} = {count}"),
            Some(other) => format!("{name} = {other:#x}"),
        },
    }
}

/// Returns the fields of an event, with numbers as numbers.
pub fn event_fields(event: &KernelEvent) -> Value {
    let logged = match &event.kind {
        KernelEventKind::Signal(delivery) => {
            return json!({
                "instruction": event.position.0,
                "number": delivery.signal,
                "name": SignalName(Signal(delivery.signal)).to_string(),
                "siginfo": delivery.signal_info().map(hex),
            });
        }
        KernelEventKind::Call(call) => Some(call),
        KernelEventKind::UnloggedCall(_) => None,
    };
    json!({
        "instruction": event.position.0,
        "number": event.call_number(),
        "name": event.call_number().map(number::name),
        "arguments": logged.map(|call| call.arguments),
        "result": logged.and_then(|call| result(call)),
    })
}

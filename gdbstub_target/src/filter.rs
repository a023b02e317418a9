//! The packets that `gdbstub` does not know, or cannot answer as we need.

use etmdb_core::{Breakpoint, Register, ThreadId, Watch, remote_signals};

use crate::adapter::Adapter;
use crate::layout::little_endian;
use crate::selection::RegisterRead;
use crate::wire::{PACKET_SIZE, console_packets, hex, refusal, unhex};
use crate::{ClientKind, Error, Result, Resume, family};

/// What to add to `gdbstub`'s answer to `qSupported`, given the client's own list.
pub fn features(adapter: &mut Adapter<'_>, offer: &[u8]) -> String {
    let is_offered = |feature: &str| offer.split(|byte| b":;".contains(byte)).any(|own| own == feature.as_bytes());
    if is_offered("qRelocInsn+") {
        adapter.meet_client(ClientKind::Gdb);
    }
    if is_offered("QThreadOptions+") {
        adapter.target().meet_recent_gdb();
    }
    adapter.takes_no_resumed = is_offered("no-resumed+");
    adapter.family.has_events =
        family::FEATURES.into_iter().all(is_offered) && adapter.target().report_events().is_ok();
    let events = family::FEATURES.into_iter().filter(|_| adapter.family.has_events);
    let features = ["QPassSignals+", "qXfer:siginfo:read+", "qXfer:threads:read+"].into_iter().chain(events);
    features.flat_map(|feature| [";", feature]).collect()
}

/// The process that a request to resume is for, if it says. A child that is held has one thread, of its own number.
pub fn resumed_process(adapter: &mut Adapter<'_>, packet: &[u8], request: &Resume) -> Option<u32> {
    match *request {
        Resume::Forward { .. } => process_id(str::from_utf8(packet).ok()?.split_once(':')?.1),
        Resume::ReverseStep(thread) | Resume::ReverseContinue(thread) if adapter.family.has(thread.0) => Some(thread.0),
        _ => Some(adapter.target().process_id()),
    }
}

pub enum Answer {
    /// These packets are the reply.
    Reply(Vec<Vec<u8>>),
    /// `gdbstub` should handle this packet instead.
    Rewrite(Vec<u8>),
}

/// `None` leaves the packet to `gdbstub`.
pub fn answer(adapter: &mut Adapter<'_>, packet: &[u8]) -> Option<Answer> {
    let packet = str::from_utf8(packet).ok()?;
    let selected = adapter.selected;
    if let Err(error) = follow_user(adapter, packet) {
        return Some(Answer::Reply(vec![refusal(&error)]));
    }
    let reply = if let Some(thread) = packet.strip_prefix("Hg") {
        adapter.selected = thread_id(thread).unwrap_or(selected);
        adapter.family.select(process_id(thread).unwrap_or(0));
        return None;
    } else if packet.strip_prefix('T').and_then(process_id).is_some_and(|process| adapter.family.has(process)) {
        Ok("OK".into())
    } else if let Some((verb @ ("D" | "vKill"), process)) = packet.split_once(';') {
        let outcome = adapter.leave(u32::from_str_radix(process, 16).ok()?, verb == "vKill")?;
        outcome.map(|()| "OK".into())
    } else if let Some(thread) = packet.strip_prefix("Hc") {
        adapter.resumed = thread_id(thread);
        return None;
    } else if packet == "qHostInfo" {
        adapter.meet_client(ClientKind::Lldb);
        return None;
    } else if packet == "bs" || packet == "bc" {
        // `gdbstub` does not say which thread `bc` is for, and gives up on `bs` if the last `Hc` named them all.
        let waiting = adapter.waiting.take().unwrap_or(selected);
        let thread = adapter.resumed.unwrap_or(waiting);
        adapter.waiting = Some(waiting).filter(|&waiting| waiting != thread);
        adapter.request = Some(if packet == "bs" { Resume::ReverseStep } else { Resume::ReverseContinue }(thread));
        return Some(Answer::Rewrite(b"bc".to_vec()));
    } else if let Some(command) = packet.strip_prefix("qRcmd,") {
        let command = String::from_utf8_lossy(&unhex(command.as_bytes())?).into_owned();
        let selection = adapter.selection.note_command(selected);
        let (text, status) = match adapter.target().monitor(&selection, &command) {
            Ok(text) => (text, "OK"),
            Err(error) => (format!("{error}\n"), "E01"),
        };
        return Some(Answer::Reply(console_packets(&text).chain([status.into()]).collect()));
    } else if let Some(request) = packet.strip_prefix("qetmdb.") {
        // The letter keeps an empty answer from looking like that to an unknown packet.
        adapter.target().query(request).map(|text| format!("l{}", hex(text.as_bytes())).into())
    } else if let Some(list) = packet.strip_prefix("QPassSignals:") {
        let numbers = list.split(';').filter_map(|number| u8::from_str_radix(number, 16).ok());
        adapter.target().pass_signals(&numbers.filter_map(remote_signals::from_gdb).collect::<Vec<_>>());
        Ok("OK".into())
    } else if let Some(window) = packet.strip_prefix("qXfer:siginfo:read::") {
        adapter.target().signal_info(selected).and_then(|info| transfer(&info, window))
    } else if let Some(window) = packet.strip_prefix("qXfer:threads:read::") {
        let threads = adapter.target().threads();
        if window.starts_with("0,") {
            adapter.selection.note_listing(threads.iter().map(|thread| thread.id).collect());
        }
        transfer(adapter.threads_xml(&threads).as_bytes(), window)
    } else if let Some(arguments) = packet.strip_prefix("qGetTLSAddr:") {
        let (thread, rest) = arguments.split_once(',')?;
        let (offset, link_map) = pair(rest)?;
        let address = adapter.target().thread_local_address(thread_id(thread)?, link_map, offset);
        address.map(|address| format!("{address:x}").into())
    } else if let Some(range) = packet.strip_prefix('m') {
        // `gdbstub` would collect a reply of any length. A short one makes the client ask for the rest.
        match pair(range) {
            Some((address, length)) => {
                let length = length.min(PACKET_SIZE as u64 / 2).min((u64::MAX - address).saturating_add(1));
                return Some(Answer::Rewrite(format!("m{address:x},{length:x}").into()));
            }
            None => Err(Error::Failed("malformed".into())),
        }
    } else if let Some(number) = packet.strip_prefix('p') {
        // `gdbstub` can call a register unavailable only if its size is known at compile time.
        let register = Register(u16::from_str_radix(number, 16).ok()?);
        let size = adapter.layout.size(register)?;
        adapter.target().read_registers(selected).and_then(|registers| match registers.get(register) {
            Some(value) => Ok(hex(&value.to_le_bytes()[..size]).into()),
            // LLDB would show `xx` as the value 0xcc.
            None if adapter.client == ClientKind::Lldb => Err(Error::Failed("unavailable".into())),
            None => Ok("xx".repeat(size).into()),
        })
    } else if let Some(assignment) = packet.strip_prefix('P') {
        // `gdbstub` could not give the reason for a refusal.
        match write_register(adapter, assignment).unwrap_or(Err(Error::Failed("malformed".into()))) {
            Ok(()) => Ok("OK".into()),
            Err(error) if adapter.client != ClientKind::Lldb => Ok(refusal(&error)),
            Err(error) => Err(Error::Failed(error.to_string())),
        }
    } else if let Some(arguments) = packet.strip_prefix('Z') {
        // `gdbstub` cannot say at run time that a kind is unsupported, which is what makes GDB fall back.
        match change_breakpoint(adapter, breakpoint(arguments)?, true) {
            // GDB shows a reason only for `hbreak`, and only what follows a second full stop.
            Err(Error::Failed(reason)) if adapter.client == ClientKind::Gdb => Ok(refusal(&format!("etmdb.{reason}"))),
            outcome => outcome,
        }
    } else if let Some(arguments) = packet.strip_prefix('z') {
        change_breakpoint(adapter, breakpoint(arguments)?, false)
    } else {
        return None;
    };
    Some(Answer::Reply(vec![match reply {
        Ok(body) => body,
        Err(Error::Unsupported) if !packet.starts_with("qXfer") => Vec::new(),
        Err(_) => b"E01".to_vec(),
    }]))
}

/// Looks in a packet for signs of what the user is doing, and in which thread. Fails if the packet must be refused.
fn follow_user(adapter: &mut Adapter<'_>, packet: &str) -> Result<()> {
    let thread = adapter.selected;
    if let Some(thread) = packet.strip_prefix('T').and_then(thread_id) {
        adapter.selection.note_switch(thread);
    } else if packet.starts_with("qXfer:threads:read::0,") || packet == "qfThreadInfo" {
        adapter.guarded = None;
        adapter.target().note_prompt();
    } else if packet == "g" && adapter.guarded == Some(thread) {
        return Err(Error::Failed("The result of the function is not known here".into()));
    } else if packet == "g" {
        match adapter.selection.note_registers(thread) {
            RegisterRead::Repeated => adapter.target().note_flush(),
            RegisterRead::AfterCommand if adapter.client == ClientKind::Gdb => {
                if let Err(error) = adapter.target().retract_monitor(thread) {
                    adapter.selection.note_refusal(thread);
                    return Err(error);
                }
            }
            RegisterRead::AfterCommand | RegisterRead::First => {}
        }
    } else if packet.starts_with('m') && adapter.client == ClientKind::Gdb {
        adapter.selection.note_read(thread);
    }
    Ok(())
}

/// `None` unless this is `NUMBER=VALUE`, with a value of that register's size.
fn write_register(adapter: &mut Adapter<'_>, assignment: &str) -> Option<Result<()>> {
    let (number, value) = assignment.split_once('=')?;
    let (register, thread) = (Register(u16::from_str_radix(number, 16).ok()?), adapter.selected);
    let bytes = unhex(value.as_bytes()).filter(|bytes| adapter.layout.size(register) == Some(bytes.len()))?;
    Some(adapter.target().write_register(thread, register, little_endian(&bytes)))
}

fn change_breakpoint(adapter: &mut Adapter<'_>, breakpoint: Breakpoint, is_wanted: bool) -> Result<Vec<u8>> {
    match adapter.family.takes_breakpoint(breakpoint, is_wanted) {
        true => {}
        false if is_wanted => adapter.target().insert_breakpoint(breakpoint)?,
        false => adapter.target().remove_breakpoint(breakpoint)?,
    }
    Ok("OK".into())
}

/// From `pPID.TID`.
fn process_id(text: &str) -> Option<u32> {
    u32::from_str_radix(text.strip_prefix('p')?.split('.').next()?, 16).ok()
}

/// `TID` or `pPID.TID`, unless it means any or all.
fn thread_id(text: &str) -> Option<ThreadId> {
    let number = u32::from_str_radix(text.rsplit('.').next()?, 16).ok()?;
    (number != 0).then_some(ThreadId(number))
}

fn pair(text: &str) -> Option<(u64, u64)> {
    let (first, second) = text.split_once(',')?;
    Some((u64::from_str_radix(first, 16).ok()?, u64::from_str_radix(second, 16).ok()?))
}

fn breakpoint(arguments: &str) -> Option<Breakpoint> {
    let (kind, rest) = arguments.split_once(',')?;
    let (address, length) = pair(rest)?;
    address.checked_add(length)?;
    let watchpoint = |watch| Breakpoint::Watchpoint { address, length, watch };
    Some(match kind {
        "0" => Breakpoint::Software { address, length: length.try_into().ok()? },
        "1" => Breakpoint::Hardware { address, length: length.try_into().ok()? },
        "2" => watchpoint(Watch::Write),
        "3" => watchpoint(Watch::Read),
        "4" => watchpoint(Watch::Access),
        _ => return None,
    })
}

/// The reply to a `qXfer` read of `OFFSET,LENGTH`.
fn transfer(object: &[u8], window: &str) -> Result<Vec<u8>> {
    let (offset, length) = pair(window).ok_or(Error::Unsupported)?;
    let rest = object.get(offset as usize..).unwrap_or_default();
    let mut reply = vec![if rest.len() as u64 > length { b'm' } else { b'l' }];
    for &byte in rest.iter().take(length as usize) {
        match byte {
            b'#' | b'$' | b'}' | b'*' => reply.extend([b'}', byte ^ 0x20]),
            _ => reply.push(byte),
        }
    }
    Ok(reply)
}

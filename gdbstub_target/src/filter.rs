//! The packets that `gdbstub` does not know, or cannot answer as we need.

use crate::adapter::Adapter;
use crate::wire::{console_packets, hex, unhex};
use crate::{Breakpoint, Error, Register, Result, Resume, ThreadId, Watch, signals};

/// Added to `gdbstub`'s answer to `qSupported`.
pub const FEATURES: &str = ";QPassSignals+;qXfer:siginfo:read+;qXfer:threads:read+";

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
    let reply = if let Some(thread) = packet.strip_prefix("Hg") {
        adapter.selected = thread_id(thread).unwrap_or(selected);
        return None;
    } else if let Some(thread) = packet.strip_prefix("Hc") {
        adapter.resumed = thread_id(thread);
        return None;
    } else if packet == "qHostInfo" {
        adapter.is_lldb = true;
        return None;
    } else if packet == "bs" || packet == "bc" {
        // `gdbstub` does not say which thread `bc` is for, and gives up on `bs` if the last `Hc` named them all.
        adapter.request = Some(if packet == "bs" { Resume::ReverseStep } else { Resume::ReverseContinue }(
            adapter.resumed.unwrap_or(selected),
        ));
        return Some(Answer::Rewrite(b"bc".to_vec()));
    } else if let Some(command) = packet.strip_prefix("qRcmd,") {
        let command = String::from_utf8_lossy(&unhex(command.as_bytes())?).into_owned();
        let (text, status) = match adapter.target().monitor(selected, &command) {
            Ok(text) => (text, "OK"),
            Err(error) => (format!("{error}\n"), "E01"),
        };
        return Some(Answer::Reply(console_packets(&text).chain([status.into()]).collect()));
    } else if let Some(list) = packet.strip_prefix("QPassSignals:") {
        let numbers = list.split(';').filter_map(|number| u8::from_str_radix(number, 16).ok());
        adapter.target().pass_signals(&numbers.filter_map(signals::from_gdb).collect::<Vec<_>>());
        Ok("OK".into())
    } else if let Some(window) = packet.strip_prefix("qXfer:siginfo:read::") {
        adapter.target().signal_info(selected).and_then(|info| transfer(&info, window))
    } else if let Some(window) = packet.strip_prefix("qXfer:threads:read::") {
        transfer(adapter.threads_xml().as_bytes(), window)
    } else if let Some(arguments) = packet.strip_prefix("qGetTLSAddr:") {
        let (thread, rest) = arguments.split_once(',')?;
        let (offset, link_map) = pair(rest)?;
        let address = adapter.target().thread_local_address(thread_id(thread)?, link_map, offset);
        address.map(|address| format!("{address:x}").into())
    } else if let Some(number) = packet.strip_prefix('p') {
        // `gdbstub` can call a register unavailable only if its size is known at compile time.
        let register = Register(u16::from_str_radix(number, 16).ok()?);
        let size = adapter.layout.size(register)?;
        adapter.target().read_registers(selected).and_then(|registers| match registers.get(register) {
            Some(value) => Ok(hex(&value.to_le_bytes()[..size]).into()),
            // LLDB would show `xx` as the value 0xcc.
            None if adapter.is_lldb => Err(Error::Failed("unavailable".into())),
            None => Ok("xx".repeat(size).into()),
        })
    } else if let Some(arguments) = packet.strip_prefix('Z') {
        // `gdbstub` cannot say at run time that a kind is unsupported, which is what makes GDB fall back.
        adapter.target().insert_breakpoint(breakpoint(arguments)?).map(|()| "OK".into())
    } else if let Some(arguments) = packet.strip_prefix('z') {
        adapter.target().remove_breakpoint(breakpoint(arguments)?).map(|()| "OK".into())
    } else {
        return None;
    };
    Some(Answer::Reply(vec![match reply {
        Ok(body) => body,
        Err(Error::Unsupported) if !packet.starts_with("qXfer") => Vec::new(),
        Err(_) => b"E01".to_vec(),
    }]))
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

//! Everything that `gdbstub` 0.7.10 cannot do. No other file parses a packet or changes what `gdbstub` has written.
//!
//! [`handle_packet`] and [`report_stop`] wrap the two transitions of its state machine. A packet is first offered to
//! [`intercept`], and `gdbstub`'s reply goes through [`amend`]. When a release closes a gap, delete its row and its
//! code.
//!
//! | Packet | What `gdbstub` does | Why that will not do | Here |
//! |---|---|---|---|
//! | Noise, a bad checksum, `-` | Ends the session | The session must outlast a damaged packet | [`Link`] acknowledges and resends, and `gdbstub` gets only whole packets |
//! | Ctrl-C | Holds one that comes while idle, and answers the next resume with it | One that crosses a stop must lapse at GDB's prompt | Kept from it: see `interrupt` |
//! | `qSupported` | Offers a fixed list, and hides the client's | The list tells GDB's version, and decides on fork events | Amended |
//! | `qHostInfo` | Ignores it, or describes a host | It is the only sign of LLDB, and must stay unanswered | Watched |
//! | `Hg`, `Hc`, `T`, `qfThreadInfo`, `vCont` | Keeps them to itself, or drops the process number | They show which thread and process the user means | Watched |
//! | `T`, `D`, `vKill` | Knows one process, and disconnects at any `D` | After a fork GDB asks about two, and lets one go | Answered, after a fork |
//! | `?` | Always says SIGTRAP | A new client must see the signal that is pending | Amended |
//! | A failed `g`, `Z`, `z`, `vRun`, `vAttach` | Sends an error number | The user needs the reason, and only an empty reply makes GDB fall back to another kind of breakpoint | Amended, by [`ErrorReply`] |
//! | `Z0`, `Z1` with conditions | Has no way to pass them on | A stop for each false hit is slow | Taken off, and kept in the session |
//! | `m` | Ends the session if it is malformed, and reads any length | A huge length would exhaust memory, or overflow the address | Shortened |
//! | `p`, `P` | Calls a register unavailable only if its size is known at compile time. One trait has both | The layout is chosen at run time | Answered |
//! | `bs` | Ends the session if the last `Hc` named all threads | GDB sends just that | Rewritten to `bc` |
//! | `qRcmd` | Always ends with `OK` | A failed command must fail in GDB, so that scripts stop | Answered |
//! | `qXfer:threads`, `qXfer:siginfo`, `QPassSignals`, `qGetTLSAddr` | Lacks them | They give thread names, `$_siginfo`, fast signals and thread-local variables | Answered |
//! | `qetmdb.` | Has no hook for a packet of one's own | The GDB script sends it | Answered |
//! | `O` while running | Prints only within `qRcmd` | Notices come during a move | Sent by [`Link::print`] |
//! | Stop: `fork`, `vfork`, `vforkdone` | Gives the child its parent's process number, and offers the events to every client | GDB would take the child for a thread | Fields added |
//! | Stop: `exec`, `process`, LLDB's `reason` | Lacks them | GDB must learn of a new program and of which process ended, and LLDB must not hold a crash's signal | Fields added |
//! | Stop: `N` | Lacks it | GDB would wait for threads that have ended | Replaced |

use std::convert::Infallible;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use etmdb_core::{Register, Signal, Stop, StopReason, ThreadId, remote_signals};
use gdbstub::stub::state_machine::{GdbStubStateMachine, GdbStubStateMachineInner, state};
use gdbstub::stub::{GdbStubBuilder, MultiThreadStopReason};

use crate::extensions::stop_reason;
use crate::layout::little_endian;
use crate::packet::{PACKET_SIZE, console_packets, error_with_text, frame, hex, unhex};
use crate::session::{ErrorReply, Session};
use crate::{ClientKind, Conditions, Error, Result, Resume, xml};

/// The features that a client must offer in `qSupported` to get fork events, and that it is then offered.
const FORK_FEATURES: [&str; 3] = ["fork-events+", "vfork-events+", "exec-events+"];

/// `gdbstub`'s state machine.
pub type Machine<'a> = GdbStubStateMachine<'static, Session<'a>, Outbox>;
type RunningMachine<'a> = GdbStubStateMachineInner<'static, state::Running, Session<'a>, Outbox>;

/// Returns a state machine that waits for the first packet.
pub fn start<'a>(session: &mut Session<'a>) -> io::Result<Machine<'a>> {
    let stub = GdbStubBuilder::new(Outbox::default()).packet_buffer_size(PACKET_SIZE).build();
    stub.map_err(protocol_error)?.run_state_machine(session).map_err(protocol_error)
}

/// Answers one packet. If it asks for a move, the request is left in the session.
pub fn handle_packet<'a>(
    mut machine: Machine<'a>,
    session: &mut Session<'a>,
    link: &mut Link<'_>,
    packet: &[u8],
) -> io::Result<Machine<'a>> {
    link.acknowledge(packet)?;
    session.conditions = None;
    let mut interception = None;
    if let Ok(text) = str::from_utf8(packet) {
        watch(session, text);
        interception = intercept(session, text);
    }
    let framed = match interception {
        Some(Interception::Reply(replies)) => {
            for reply in replies {
                link.send(&reply)?;
            }
            return Ok(machine);
        }
        Some(Interception::Rewrite(other)) => frame(&other),
        None => frame(packet),
    };
    for byte in framed {
        let Machine::Idle(idle) = machine else { break };
        machine = idle.incoming_data(session, byte).map_err(protocol_error)?;
    }
    if let Some(reply) = take_reply(&mut machine) {
        link.send(&amend(session, packet, reply))?;
    }
    Ok(machine)
}

/// Tells the client of a stop.
pub fn report_stop<'a>(
    running: RunningMachine<'a>,
    session: &mut Session<'a>,
    link: &mut Link<'_>,
    stop: Stop,
) -> io::Result<Machine<'a>> {
    if stop.reason == StopReason::NoneResumed && session.client.takes_no_resumed {
        // `gdbstub` is given a stop that also leaves the selected thread as it is.
        let mut machine = running.report_stop(session, MultiThreadStopReason::DoneStep).map_err(protocol_error)?;
        take_reply(&mut machine);
        link.send(b"N")?;
        return Ok(machine);
    }
    session.note_process_event(stop.reason);
    let fields = stop_fields(session, stop.reason);
    session.select(stop.thread);
    let mut values = Vec::new();
    if let Some(registers) = session.target().guard_registers(stop) {
        values = session.layout.known_values(&registers);
        session.guarded = Some(stop.thread);
    }
    let mut values = values.iter().map(|(number, bytes)| (*number, bytes.as_slice()));
    let mut machine = running.report_stop_with_regs(session, stop_reason(stop), &mut values).map_err(protocol_error)?;
    if let Some(reply) = take_reply(&mut machine) {
        link.send(&[&reply, fields.as_bytes()].concat())?;
    }
    Ok(machine)
}

/// Returns the process that a request to resume is for, or `None` if its packet names none.
pub fn resumed_process(session: &mut Session<'_>, packet: &[u8], request: &Resume) -> Option<u32> {
    match *request {
        Resume::Forward { .. } => parse_process(str::from_utf8(packet).ok()?.split_once(':')?.1),
        // A child that is held has one thread, of its own number.
        Resume::ReverseStep(thread) | Resume::ReverseContinue(thread) if session.relatives.contains(thread.0) => {
            Some(thread.0)
        }
        _ => Some(session.target().process_id()),
    }
}

/// Notes what a packet shows of the client, and of what the user is doing.
fn watch(session: &mut Session<'_>, packet: &str) {
    if let Some(thread) = packet.strip_prefix("Hg") {
        session.selected = parse_thread(thread).unwrap_or(session.selected);
        session.relatives.select(parse_process(thread));
    } else if let Some(thread) = packet.strip_prefix("Hc") {
        session.resume.note_named_thread(parse_thread(thread));
    } else if let Some(thread) = packet.strip_prefix('T').and_then(parse_thread) {
        session.selection.note_switch(thread);
    } else if packet.starts_with("qXfer:threads:read::0,") || packet == "qfThreadInfo" {
        session.note_prompt();
    } else if packet == "qHostInfo" {
        session.identify_client(ClientKind::Lldb);
    }
}

/// What becomes of a packet that `gdbstub` must not see as it is.
enum Interception {
    /// These packets are the reply.
    Reply(Vec<Vec<u8>>),
    /// `gdbstub` handles this packet instead.
    Rewrite(Vec<u8>),
}

/// Answers or rewrites a packet. Returns `None` to leave it to `gdbstub`.
fn intercept(session: &mut Session<'_>, packet: &str) -> Option<Interception> {
    let selected = session.selected;
    let reply = if packet.strip_prefix('T').and_then(parse_process).is_some_and(|id| session.relatives.contains(id)) {
        Ok("OK".into())
    } else if let Some((verb @ ("D" | "vKill"), process)) = packet.split_once(';') {
        let outcome = session.leave_process(u32::from_str_radix(process, 16).ok()?, verb == "vKill")?;
        outcome.map(|()| "OK".into())
    } else if packet == "bs" {
        session.resume.request_reverse(Resume::ReverseStep, selected);
        return Some(Interception::Rewrite(b"bc".to_vec()));
    } else if let Some(command) = packet.strip_prefix("qRcmd,") {
        return Some(Interception::Reply(monitor(session, &unhex(command.as_bytes())?)));
    } else if let Some(request) = packet.strip_prefix("qetmdb.") {
        // The letter keeps an empty answer from looking like that to an unknown packet.
        session.target().query(request).map(|text| format!("l{}", hex(text.as_bytes())).into())
    } else if let Some(list) = packet.strip_prefix("QPassSignals:") {
        let numbers = list.split(';').filter_map(|number| u8::from_str_radix(number, 16).ok());
        session.target().pass_signals(&numbers.filter_map(remote_signals::from_remote).collect::<Vec<_>>());
        Ok("OK".into())
    } else if let Some(window) = packet.strip_prefix("qXfer:siginfo:read::") {
        session.target().signal_info(selected).and_then(|info| transfer(&info, window))
    } else if let Some(window) = packet.strip_prefix("qXfer:threads:read::") {
        list_threads(session, window)
    } else if let Some(arguments) = packet.strip_prefix("qGetTLSAddr:") {
        let (thread, rest) = arguments.split_once(',')?;
        let (offset, link_map) = parse_pair(rest)?;
        let address = session.target().thread_local_address(parse_thread(thread)?, link_map, offset);
        address.map(|address| format!("{address:x}").into())
    } else if let Some(range) = packet.strip_prefix('m') {
        if let Some((address, length)) = parse_pair(range) {
            // A short reply makes the client ask for the rest.
            let length = length.min(PACKET_SIZE as u64 / 2).min((u64::MAX - address).saturating_add(1));
            return Some(Interception::Rewrite(format!("m{address:x},{length:x}").into()));
        }
        Err(malformed())
    } else if let (Some("Z0," | "Z1,"), Some((breakpoint, conditions))) = (packet.get(..3), packet.split_once(';')) {
        session.conditions = Conditions::parse(conditions, session.target().architecture());
        if session.conditions.is_some() {
            return Some(Interception::Rewrite(breakpoint.into()));
        }
        Err(malformed())
    } else if let Some(number) = packet.strip_prefix('p') {
        read_register(session, number)?
    } else if let Some(assignment) = packet.strip_prefix('P') {
        match write_register(session, assignment) {
            Ok(()) => Ok("OK".into()),
            Err(error) if session.client.kind != ClientKind::Lldb => Ok(error_with_text(&error)),
            Err(error) => Err(Error::Failed(error.to_string())),
        }
    } else {
        return None;
    };
    Some(Interception::Reply(vec![match reply {
        Ok(body) => body,
        Err(Error::Unsupported) if !packet.starts_with("qXfer") => Vec::new(),
        Err(_) => b"E01".to_vec(),
    }]))
}

/// Runs a `monitor` command, and returns the packets of its output and then its status.
fn monitor(session: &mut Session<'_>, command: &[u8]) -> Vec<Vec<u8>> {
    let selection = session.selection.note_command(session.selected);
    let (text, status) = match session.target().monitor(&selection, &String::from_utf8_lossy(command)) {
        Ok(text) => (text, "OK"),
        Err(error) => (format!("{error}\n"), "E01"),
    };
    console_packets(&text).chain([status.into()]).collect()
}

fn list_threads(session: &mut Session<'_>, window: &str) -> Result<Vec<u8>> {
    let threads = session.target().threads();
    if window.starts_with("0,") {
        session.selection.note_listing(threads.iter().map(|thread| thread.id).collect());
    }
    session.resume.note_prompt();
    transfer(xml::thread_list(session.target(), &threads).as_bytes(), window)
}

/// Returns the reply to `pNUMBER`, or `None` if there is no such register.
fn read_register(session: &mut Session<'_>, number: &str) -> Option<Result<Vec<u8>>> {
    let register = Register(u16::from_str_radix(number, 16).ok()?);
    let size = session.layout.size(register)?;
    let thread = session.selected;
    Some(session.target().read_registers(thread).and_then(|registers| match registers.get(register) {
        Some(value) => Ok(hex(&value.to_le_bytes()[..size]).into()),
        // LLDB would show `xx` as the value 0xcc.
        None if session.client.kind == ClientKind::Lldb => Err(Error::Failed("unavailable".into())),
        None => Ok("xx".repeat(size).into()),
    }))
}

/// Carries out `PNUMBER=VALUE`. The value must have that register's size.
fn write_register(session: &mut Session<'_>, assignment: &str) -> Result<()> {
    let (number, value) = assignment.split_once('=').ok_or_else(malformed)?;
    let register = Register(u16::from_str_radix(number, 16).map_err(|_| malformed())?);
    let bytes = unhex(value.as_bytes()).ok_or_else(malformed)?;
    if session.layout.size(register) != Some(bytes.len()) {
        return Err(malformed());
    }
    let thread = session.selected;
    session.target().write_register(thread, register, little_endian(&bytes))
}

/// Returns the reply to a `qXfer` read of `OFFSET,LENGTH`.
fn transfer(object: &[u8], window: &str) -> Result<Vec<u8>> {
    let (offset, length) = parse_pair(window).ok_or(Error::Unsupported)?;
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

/// Returns `gdbstub`'s reply to a packet, with what it cannot say.
fn amend(session: &mut Session<'_>, packet: &[u8], reply: Vec<u8>) -> Vec<u8> {
    if let Some(offer) = packet.strip_prefix(b"qSupported") {
        return [&reply, negotiate_features(session, offer).as_bytes()].concat();
    }
    match session.error_reply.take() {
        Some(ErrorReply::Text(reason)) => return error_with_text(&reason),
        Some(ErrorReply::Unsupported) => return Vec::new(),
        None => {}
    }
    if packet == b"?"
        && let Some(thread) = reply.strip_prefix(b"T05")
        && let Some(signal) = session.target().take_pending_signal()
    {
        let start = format!("T{:02x}", remote_signals::to_remote(signal));
        return [start.as_bytes(), thread, lldb_crash_fields(session, signal).as_bytes()].concat();
    }
    reply
}

/// Notes the features that the client offers in `qSupported`, and returns those to add to `gdbstub`'s own.
fn negotiate_features(session: &mut Session<'_>, offer: &[u8]) -> String {
    let is_offered = |feature: &str| offer.split(|byte| b":;".contains(byte)).any(|own| own == feature.as_bytes());
    if is_offered("qRelocInsn+") {
        session.identify_client(ClientKind::Gdb);
    }
    if is_offered("QThreadOptions+") {
        session.target().note_gdb_15();
    }
    session.client.takes_no_resumed = is_offered("no-resumed+");
    session.client.takes_fork_events =
        FORK_FEATURES.into_iter().all(is_offered) && session.target().report_events().is_ok();
    let mut features = vec!["ConditionalBreakpoints+", "QPassSignals+", "qXfer:siginfo:read+", "qXfer:threads:read+"];
    if session.client.takes_fork_events {
        features.extend(FORK_FEATURES);
    }
    format!(";{}", features.join(";"))
}

/// Returns the fields to add to `gdbstub`'s reply for a stop.
fn stop_fields(session: &mut Session<'_>, reason: StopReason) -> String {
    match reason {
        StopReason::Forked(child) => format!("fork:p{child:x}.{child:x};"),
        StopReason::Vforked(child) => format!("vfork:p{child:x}.{child:x};"),
        StopReason::VforkDone => "vforkdone:;".into(),
        StopReason::Executed => {
            format!("exec:{};", hex(session.target().executable().unwrap_or_default().as_os_str().as_bytes()))
        }
        StopReason::Exited(_) | StopReason::Killed(_) if session.relatives.has_vfork_parents() => {
            format!(";process:{:x}", session.target().process_id())
        }
        StopReason::Signal(signal) => lldb_crash_fields(session, signal),
        _ => String::new(),
    }
}

/// Returns the fields of a stop reply that have LLDB show a crash without holding its signal.
fn lldb_crash_fields(session: &Session<'_>, signal: Signal) -> String {
    match nix::sys::signal::Signal::try_from(signal.0) {
        Ok(name) if signal.is_crash() && session.client.kind == ClientKind::Lldb => {
            format!("reason:exception;description:{};", hex(format!("signal {name}").as_bytes()))
        }
        _ => String::new(),
    }
}

/// Returns the process of `pPID.TID`.
fn parse_process(text: &str) -> Option<u32> {
    u32::from_str_radix(text.strip_prefix('p')?.split('.').next()?, 16).ok()
}

/// Returns the thread of `TID` or `pPID.TID`, unless it means any or all.
fn parse_thread(text: &str) -> Option<ThreadId> {
    let number = u32::from_str_radix(text.rsplit('.').next()?, 16).ok()?;
    (number != 0).then_some(ThreadId(number))
}

/// Returns the two hexadecimal numbers of `FIRST,SECOND`.
fn parse_pair(text: &str) -> Option<(u64, u64)> {
    let (first, second) = text.split_once(',')?;
    Some((u64::from_str_radix(first, 16).ok()?, u64::from_str_radix(second, 16).ok()?))
}

fn malformed() -> Error {
    Error::Failed("malformed".into())
}

fn protocol_error(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}

/// Collects what `gdbstub` writes, so that it can be amended and sent in one piece.
#[derive(Default)]
pub struct Outbox(Vec<u8>);

impl gdbstub::conn::Connection for Outbox {
    type Error = Infallible;

    fn write(&mut self, byte: u8) -> std::result::Result<(), Infallible> {
        self.0.push(byte);
        Ok(())
    }

    fn flush(&mut self) -> std::result::Result<(), Infallible> {
        Ok(())
    }
}

/// Removes and returns the body of the packet that `gdbstub` has written, if any.
fn take_reply(machine: &mut Machine<'_>) -> Option<Vec<u8>> {
    let outbox = match machine {
        Machine::Idle(state) => state.borrow_conn(),
        Machine::Running(state) => state.borrow_conn(),
        Machine::CtrlCInterrupt(state) => state.borrow_conn(),
        Machine::Disconnected(state) => state.borrow_conn(),
    };
    let written = std::mem::take(&mut outbox.0);
    match written.strip_prefix(b"+").unwrap_or(&written) {
        [b'$', body @ .., b'#', _, _] => Some(body.to_vec()),
        _ => None,
    }
}

/// The way to the client, with the acknowledgements and resends of the protocol.
pub struct Link<'a> {
    output: &'a mut dyn Write,
    /// Whether the client still expects `+` or `-` for each packet.
    uses_acks: bool,
    last_sent: Vec<u8>,
}

impl<'a> Link<'a> {
    pub fn new(output: &'a mut dyn Write) -> Self {
        Self { output, uses_acks: true, last_sent: Vec::new() }
    }

    /// Prints text on the client's console.
    pub fn print(&mut self, text: &str) -> io::Result<()> {
        for body in console_packets(text) {
            self.send(&body)?;
        }
        Ok(())
    }

    /// Asks the client to send a damaged packet again.
    pub fn reject(&mut self) -> io::Result<()> {
        if self.uses_acks { write_now(self.output, b"-") } else { Ok(()) }
    }

    /// Sends the last packet again.
    pub fn resend(&mut self) -> io::Result<()> {
        if self.uses_acks { write_now(self.output, &self.last_sent) } else { Ok(()) }
    }

    fn acknowledge(&mut self, packet: &[u8]) -> io::Result<()> {
        log_packet("from", packet);
        if self.uses_acks {
            write_now(self.output, b"+")?;
        }
        if packet == b"QStartNoAckMode" {
            self.uses_acks = false;
        }
        Ok(())
    }

    fn send(&mut self, body: &[u8]) -> io::Result<()> {
        log_packet("to", body);
        self.last_sent = frame(body);
        write_now(self.output, &self.last_sent)
    }
}

fn write_now(output: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
    output.write_all(bytes)?;
    output.flush()
}

/// Logs only the start of a packet, since whole files pass this way.
fn log_packet(direction: &str, body: &[u8]) {
    let (start, rest) = body.split_at(body.len().min(200));
    log::debug!("{direction} GDB: {}{}", start.escape_ascii(), if rest.is_empty() { "" } else { "..." });
}

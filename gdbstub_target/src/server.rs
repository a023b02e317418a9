//! One connection: reads packets, runs the target, and reports its stops.

use std::io::{
    Write, {self},
};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use etmdb_core::{Signal, Stop, StopReason, ThreadId, Watch, remote_signals};
use gdbstub::common::Signal as GdbSignal;
use gdbstub::stub::state_machine::GdbStubStateMachine;
use gdbstub::stub::{DisconnectReason, GdbStubBuilder, MultiThreadStopReason};
use gdbstub::target::ext::base::reverse_exec::ReplayLogPosition;
use gdbstub::target::ext::breakpoints::WatchKind;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

use crate::adapter::{Adapter, nonzero};
use crate::filter::{
    Answer, {self},
};
use crate::interrupt::Interrupt;
use crate::wire::{
    Input, Outbox, Splitter, {self},
};
use crate::{ClientKind, Target};

/// How long a request to interrupt or to quit can go unnoticed.
const TICK_MS: u8 = 50;

/// Why a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Disconnect {
    /// GDB has detached from the process, killed it, or been told of its end.
    Finished,
    /// GDB went away without a word.
    Closed,
    /// The caller's flag was set.
    Quit,
}

/// Serves one GDB until it leaves or `quit` is set. The target is stopped when this returns, unless it has ended.
///
/// # Errors
///
/// If the connection fails, or GDB sends a packet that makes no sense. The target can be served again.
pub fn serve(
    target: &mut dyn Target,
    input: BorrowedFd<'_>,
    output: &mut dyn Write,
    quit: &AtomicBool,
) -> io::Result<Disconnect> {
    serve_after(&[], target, input, output, quit)
}

/// `received` is what has already been read from `input`.
pub fn serve_after(
    received: &[u8],
    target: &mut dyn Target,
    input: BorrowedFd<'_>,
    output: &mut dyn Write,
    quit: &AtomicBool,
) -> io::Result<Disconnect> {
    let mut server = Server {
        adapter: Adapter::new(target),
        output,
        acknowledge: true,
        last_sent: Vec::new(),
        running: false,
        has_ended: false,
        interrupt: Interrupt::default(),
    };
    let result = server.run(received, input, quit);
    if server.running && server.adapter.target().interrupt().is_ok() {
        while let Ok(None) = server.adapter.target().wait(Duration::from_millis(TICK_MS.into())) {}
    }
    result
}

type Machine<'a> = GdbStubStateMachine<'static, Adapter<'a>, Outbox>;

struct Server<'a, 'b> {
    adapter: Adapter<'a>,
    output: &'b mut dyn Write,
    /// Whether GDB still expects `+` for each packet.
    acknowledge: bool,
    last_sent: Vec<u8>,
    running: bool,
    /// Whether GDB knows that the target has gone, and can start no other.
    has_ended: bool,
    interrupt: Interrupt,
}

fn protocol_error(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}

/// Only its start, since whole files pass this way.
fn log_packet(direction: &str, body: &[u8]) {
    let (start, rest) = body.split_at(body.len().min(200));
    log::debug!("{direction} GDB: {}{}", start.escape_ascii(), if rest.is_empty() { "" } else { "..." });
}

impl<'a> Server<'a, '_> {
    fn run(&mut self, received: &[u8], input: BorrowedFd<'_>, quit: &AtomicBool) -> io::Result<Disconnect> {
        let stub = GdbStubBuilder::new(Outbox::default()).packet_buffer_size(wire::PACKET_SIZE).build();
        let mut machine = stub.map_err(protocol_error)?.run_state_machine(&mut self.adapter).map_err(protocol_error)?;
        let mut splitter = Splitter::default();
        let mut buffer = vec![0; wire::PACKET_SIZE];
        machine = self.receive(machine, &mut splitter, received)?;
        while !quit.load(Ordering::Relaxed) {
            if self.running {
                let stop = self.adapter.target().wait(Duration::from_millis(TICK_MS.into()));
                machine = self.report(machine, stop)?;
            }
            if let Machine::Disconnected(state) = machine {
                if state.get_reason() == DisconnectReason::Disconnect {
                    self.adapter.target().detach().map_err(io::Error::other)?;
                }
                // GDB has still to detach from the parent of a vfork.
                if !self.adapter.is_extended && !self.adapter.family.has_parents() {
                    return Ok(Disconnect::Finished);
                }
                machine = state.return_to_idle();
                self.has_ended = !self.adapter.is_extended;
            }
            if self.has_ended && !self.adapter.family.has_parents() {
                return Ok(Disconnect::Finished);
            }
            let timeout = if self.running { 0 } else { TICK_MS };
            let length = match poll(&mut [PollFd::new(input, PollFlags::POLLIN)], timeout) {
                Ok(0) => {
                    self.interrupt.hear_nothing(Duration::from_millis(timeout.into()));
                    continue;
                }
                Ok(_) => nix::unistd::read(input, &mut buffer)?,
                Err(Errno::EINTR) => continue,
                Err(error) => return Err(error.into()),
            };
            self.interrupt.hear_something();
            if length == 0 {
                return Ok(Disconnect::Closed);
            }
            machine = self.receive(machine, &mut splitter, &buffer[..length])?;
        }
        Ok(Disconnect::Quit)
    }

    fn receive(&mut self, mut machine: Machine<'a>, splitter: &mut Splitter, bytes: &[u8]) -> io::Result<Machine<'a>> {
        for input in bytes.iter().filter_map(|&byte| splitter.push(byte)) {
            match input {
                Input::Packet(packet) if !self.running => machine = self.packet(machine, packet)?,
                Input::Interrupt => {
                    self.interrupt.request();
                    if self.running {
                        self.adapter.target().interrupt().map_err(io::Error::other)?;
                    }
                }
                Input::Damaged if self.acknowledge => self.write(b"-")?,
                Input::Resend if self.acknowledge => self.write(&self.last_sent.clone())?,
                _ => {}
            }
        }
        Ok(machine)
    }

    fn packet(&mut self, mut machine: Machine<'a>, mut packet: Vec<u8>) -> io::Result<Machine<'a>> {
        log_packet("from", &packet);
        if self.acknowledge {
            self.write(b"+")?;
        }
        match filter::answer(&mut self.adapter, &packet) {
            Some(Answer::Reply(packets)) => {
                return packets.iter().try_for_each(|body| self.send(body)).map(|()| machine);
            }
            Some(Answer::Rewrite(other)) => packet = other,
            None => {}
        }
        for byte in wire::frame(&packet) {
            let Machine::Idle(idle) = machine else { break };
            machine = idle.incoming_data(&mut self.adapter, byte).map_err(protocol_error)?;
        }
        self.acknowledge &= packet != b"QStartNoAckMode";
        if let Some(reply) = take_reply(&mut machine) {
            let reply = self.amend(&packet, reply);
            self.send(&reply)?;
        }

        if let Some(request) = self.adapter.request.take() {
            self.running = true;
            let process = filter::resumed_process(&mut self.adapter, &packet, &request);
            let chosen = self.adapter.choose_process(process);
            if let Err(error) = chosen.and_then(|()| self.adapter.target().resume(request)) {
                return self.report(machine, Err(error));
            } else if self.interrupt.resume() {
                self.adapter.target().interrupt().map_err(io::Error::other)?;
            }
        }
        Ok(machine)
    }

    /// Passes on the target's console output, and its stop if it has stopped. A failure counts as a stop.
    fn report(&mut self, machine: Machine<'a>, outcome: crate::Result<Option<Stop>>) -> io::Result<Machine<'a>> {
        let mut text = self.adapter.target().take_console_output();
        let stop = outcome.unwrap_or_else(|error| {
            text += &format!("{error}\n");
            let thread = self.adapter.family.selected.map_or(self.adapter.own_thread(), ThreadId);
            Some(Stop { thread, reason: StopReason::Signal(Signal(0)) })
        });
        self.running = stop.is_none();
        wire::console_packets(&text).try_for_each(|body| self.send(&body))?;
        match (stop, machine) {
            (Some(stop), Machine::Running(running)) => {
                let stop = Stop { reason: self.interrupt.stop(stop.reason), ..stop };
                if stop.reason == StopReason::NoneResumed && self.adapter.takes_no_resumed {
                    // `gdbstub` lacks this reply. It is given one that also leaves the selected thread as it is.
                    let stand_in = MultiThreadStopReason::DoneStep;
                    let mut machine = running.report_stop(&mut self.adapter, stand_in).map_err(protocol_error)?;
                    take_reply(&mut machine);
                    return self.send(b"N").map(|()| machine);
                }
                let mut fields = self.adapter.announce(stop.reason);
                if let StopReason::Signal(signal) = stop.reason {
                    fields += &self.describe(signal);
                }
                self.adapter.select(stop.thread);
                if let Some(registers) = self.adapter.target().guard_registers(stop) {
                    fields += &self.adapter.layout.stop_fields(&registers);
                    self.adapter.guarded = Some(stop.thread);
                }
                let mut machine = running.report_stop(&mut self.adapter, stop_reason(stop)).map_err(protocol_error)?;
                if let Some(reply) = take_reply(&mut machine) {
                    self.send(&[&reply, fields.as_bytes()].concat())?;
                }
                Ok(machine)
            }
            (_, machine) => Ok(machine),
        }
    }

    /// Adds to `gdbstub`'s reply to a packet what it cannot say.
    fn amend(&mut self, packet: &[u8], reply: Vec<u8>) -> Vec<u8> {
        if let Some(offer) = packet.strip_prefix(b"qSupported") {
            [&reply, filter::features(&mut self.adapter, offer).as_bytes()].concat()
        } else if let Some(error) = self.adapter.refusal.take() {
            wire::refusal(&error)
        } else if packet == b"?"
            && let Some(thread) = reply.strip_prefix(b"T05")
            && let Some(signal) = self.adapter.target().announce_signal()
        {
            [format!("T{:02x}", remote_signals::to_gdb(signal)).as_bytes(), thread, self.describe(signal).as_bytes()]
                .concat()
        } else {
            reply
        }
    }

    /// The fields of a stop reply that have LLDB show a crash without holding its signal.
    fn describe(&self, signal: Signal) -> String {
        match nix::sys::signal::Signal::try_from(signal.0) {
            Ok(name) if signal.is_crash() && self.adapter.client == ClientKind::Lldb => {
                format!("reason:exception;description:{};", wire::hex(format!("signal {name}").as_bytes()))
            }
            _ => String::new(),
        }
    }

    fn send(&mut self, body: &[u8]) -> io::Result<()> {
        log_packet("to", body);
        self.last_sent = wire::frame(body);
        self.output.write_all(&self.last_sent)?;
        self.output.flush()
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.output.write_all(bytes)?;
        self.output.flush()
    }
}

/// The packet that `gdbstub` has written, if any.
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

fn stop_reason(stop: Stop) -> MultiThreadStopReason<u64> {
    use MultiThreadStopReason as Gdb;
    let tid = nonzero(stop.thread.0);
    let signal = |signal| GdbSignal(remote_signals::to_gdb(signal));
    match stop.reason {
        // `DoneStep` would not name the thread.
        StopReason::Stepped => Gdb::SignalWithThread { tid, signal: GdbSignal::SIGTRAP },
        // `gdbstub` would give a child its parent's process number, and knows no exec.
        StopReason::Forked(_) | StopReason::Vforked(_) | StopReason::VforkDone | StopReason::Executed => {
            Gdb::SignalWithThread { tid, signal: GdbSignal::SIGTRAP }
        }
        StopReason::SoftwareBreakpoint => Gdb::SwBreak(tid),
        StopReason::HardwareBreakpoint => Gdb::HwBreak(tid),
        StopReason::Watchpoint(Watch::Write, addr) => Gdb::Watch { tid, kind: WatchKind::Write, addr },
        StopReason::Watchpoint(Watch::Read, addr) => Gdb::Watch { tid, kind: WatchKind::Read, addr },
        StopReason::Watchpoint(Watch::Access, addr) => Gdb::Watch { tid, kind: WatchKind::ReadWrite, addr },
        StopReason::Signal(number) => Gdb::SignalWithThread { tid, signal: signal(number) },
        StopReason::NoneResumed => Gdb::SignalWithThread { tid, signal: GdbSignal::SIGZERO },
        StopReason::LibrariesChanged => Gdb::Library(tid),
        StopReason::HistoryBegin => Gdb::ReplayLog { tid: Some(tid), pos: ReplayLogPosition::Begin },
        StopReason::HistoryEnd => Gdb::ReplayLog { tid: Some(tid), pos: ReplayLogPosition::End },
        StopReason::Exited(status) => Gdb::Exited(status),
        StopReason::Killed(number) => Gdb::Terminated(signal(number)),
    }
}

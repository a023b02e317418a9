//! One connection: reads packets, runs the target, and reports its stops.

use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use etmdb_core::{Signal, Stop, StopReason, ThreadId};
use gdbstub::stub::DisconnectReason;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

use crate::Target;
use crate::interrupt::PendingInterrupt;
use crate::packet::{Input, PACKET_SIZE, Splitter};
use crate::session::Session;
use crate::workarounds::{self, Link, Machine};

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

/// Does what [`serve`] does, starting with `received`, which has already been read from `input`.
pub fn serve_after(
    received: &[u8],
    target: &mut dyn Target,
    input: BorrowedFd<'_>,
    output: &mut dyn Write,
    quit: &AtomicBool,
) -> io::Result<Disconnect> {
    let mut server = Server {
        session: Session::new(target),
        link: Link::new(output),
        splitter: Splitter::default(),
        is_running: false,
        has_ended: false,
        interrupt: PendingInterrupt::default(),
    };
    let result = server.run(received, input, quit);
    if server.is_running && server.session.target().interrupt().is_ok() {
        while let Ok(None) = server.session.target().wait(Duration::from_millis(TICK_MS.into())) {}
    }
    result
}

struct Server<'a, 'b> {
    session: Session<'a>,
    link: Link<'b>,
    splitter: Splitter,
    /// Whether the target is moving. The state machine knows this too, but an error consumes it.
    is_running: bool,
    /// Whether GDB knows that the target has gone, and can start no other.
    has_ended: bool,
    interrupt: PendingInterrupt,
}

impl<'a> Server<'a, '_> {
    fn run(&mut self, received: &[u8], input: BorrowedFd<'_>, quit: &AtomicBool) -> io::Result<Disconnect> {
        let mut machine = workarounds::start(&mut self.session)?;
        let mut buffer = vec![0; PACKET_SIZE];
        machine = self.receive(machine, received)?;
        while !quit.load(Ordering::Relaxed) {
            if self.is_running {
                let stop = self.session.target().wait(Duration::from_millis(TICK_MS.into()));
                machine = self.report(machine, stop)?;
            }
            if let Machine::Disconnected(state) = machine {
                if state.get_reason() == DisconnectReason::Disconnect {
                    self.session.target().detach().map_err(io::Error::other)?;
                }
                // GDB has still to detach from the parent of a vfork.
                if !self.session.client.is_extended && !self.session.relatives.has_vfork_parents() {
                    return Ok(Disconnect::Finished);
                }
                machine = state.return_to_idle();
                self.has_ended = !self.session.client.is_extended;
            }
            if self.has_ended && !self.session.relatives.has_vfork_parents() {
                return Ok(Disconnect::Finished);
            }
            let timeout = if self.is_running { 0 } else { TICK_MS };
            let length = match poll(&mut [PollFd::new(input, PollFlags::POLLIN)], timeout) {
                Ok(0) => {
                    self.interrupt.note_silence(Duration::from_millis(timeout.into()));
                    continue;
                }
                Ok(_) => nix::unistd::read(input, &mut buffer)?,
                Err(Errno::EINTR) => continue,
                Err(error) => return Err(error.into()),
            };
            self.interrupt.note_input();
            if length == 0 {
                return Ok(Disconnect::Closed);
            }
            machine = self.receive(machine, &buffer[..length])?;
        }
        Ok(Disconnect::Quit)
    }

    /// Acts on the input that these bytes complete. A packet that comes while the target moves is ignored.
    fn receive(&mut self, mut machine: Machine<'a>, bytes: &[u8]) -> io::Result<Machine<'a>> {
        for &byte in bytes {
            match self.splitter.push(byte) {
                Some(Input::Packet(packet)) if !self.is_running => machine = self.handle_packet(machine, &packet)?,
                Some(Input::Interrupt) => {
                    self.interrupt.request();
                    if self.is_running {
                        self.session.target().interrupt().map_err(io::Error::other)?;
                    }
                }
                Some(Input::Damaged) => self.link.reject()?,
                Some(Input::Resend) => self.link.resend()?,
                Some(Input::Packet(_)) | None => {}
            }
        }
        Ok(machine)
    }

    /// Answers a packet, and starts the move that it asks for, if any.
    fn handle_packet(&mut self, machine: Machine<'a>, packet: &[u8]) -> io::Result<Machine<'a>> {
        let machine = workarounds::handle_packet(machine, &mut self.session, &mut self.link, packet)?;
        let Some(request) = self.session.resume.take_request() else { return Ok(machine) };
        self.is_running = true;
        let process = workarounds::resumed_process(&mut self.session, packet, &request);
        let chosen = self.session.choose_process(process);
        if let Err(error) = chosen.and_then(|()| self.session.target().resume(request)) {
            return self.report(machine, Err(error));
        }
        if self.interrupt.note_resume() {
            self.session.target().interrupt().map_err(io::Error::other)?;
        }
        Ok(machine)
    }

    /// Passes on the target's console output, and its stop if it has stopped. A failure counts as a stop.
    fn report(&mut self, machine: Machine<'a>, outcome: crate::Result<Option<Stop>>) -> io::Result<Machine<'a>> {
        let mut text = self.session.target().take_console_output();
        let stop = match outcome {
            Ok(stop) => stop,
            Err(error) => {
                text += &format!("{error}\n");
                let own_thread = self.session.own_thread();
                let thread = self.session.relatives.selected().map_or(own_thread, ThreadId);
                Some(Stop { thread, reason: StopReason::Signal(Signal(0)) })
            }
        };
        self.is_running = stop.is_none();
        self.link.print(&text)?;
        match (stop, machine) {
            (Some(stop), Machine::Running(running)) => {
                let stop = Stop { reason: self.interrupt.note_stop(stop.reason), ..stop };
                workarounds::report_stop(running, &mut self.session, &mut self.link, stop)
            }
            (_, machine) => Ok(machine),
        }
    }
}

//! Waits for GDB, and serves it.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, anyhow, bail};
use gdbstub_target::{Disconnect, ThreadId};
use nix::poll::{PollFd, PollFlags, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::arguments::{Input, Recording, Server};
use super::input::Opened;
use super::tell;
use crate::debugger::{Debugger, Live, Recorded, Subject};
use crate::history::{Attribution, Histories};
use crate::live::{Process, TraceOptions};

pub fn serve_process(
    server: &Server,
    recording: &Recording,
    start: impl FnOnce() -> anyhow::Result<Box<dyn Process>>,
) -> anyhow::Result<()> {
    // Both before the process is touched, so that neither a busy port nor a signal can leave it stopped.
    let listener = bind(server)?;
    let quit = quit_flag()?;
    let process = start()?;
    let main_thread = ThreadId(process.id());
    let subject = Subject::Live(Live::new(process));
    let mut debugger =
        Debugger::new(subject, Histories::new(Attribution::ByContext), main_thread, recording.tracing.options());
    if !recording.no_record {
        let started = debugger.start_recording(&recording.tracing.options());
        let text =
            started.map_err(|error| anyhow!("cannot record: {error}\nTo debug without history, add --no-record."))?;
        text.lines().for_each(tell);
    }
    serve(debugger, listener, &quit)
}

pub fn serve_file(server: &Server, input: &Input) -> anyhow::Result<()> {
    if server.stdio && [Some(&input.path), input.core.as_ref()].contains(&Some(&"-".into())) {
        bail!("standard input cannot carry both a file and GDB: drop --stdio, or save the file first");
    }
    let listener = bind(server)?;
    let mut opened = Opened::new(input)?;
    let thread = opened.choose_for_replay()?;
    let recorded = Recorded::new(opened.capture, &opened.histories, thread);
    recorded.ending().into_iter().for_each(tell);
    let subject = Subject::File(Box::new(recorded));
    serve(Debugger::new(subject, opened.histories, thread, TraceOptions::default()), listener, &*quit_flag()?)
}

/// `None` for `--stdio`.
fn bind(server: &Server) -> anyhow::Result<Option<TcpListener>> {
    let (host, port) = &server.listen;
    let listener = (!server.stdio).then(|| TcpListener::bind((host.as_str(), *port))).transpose();
    listener.map_err(|error| anyhow!("cannot listen on {host}:{port}: {error}. Choose another place with --listen."))
}

pub fn quit_flag() -> io::Result<Arc<AtomicBool>> {
    let quit = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, quit.clone())?;
    }
    Ok(quit)
}

/// Dropping the debugger, on any way out, lets an attached process go and kills one that we started.
fn serve(mut debugger: Debugger, listener: Option<TcpListener>, quit: &AtomicBool) -> anyhow::Result<()> {
    let disconnect = match listener {
        Some(listener) => serve_clients(&mut debugger, &listener, quit)?,
        None => {
            gdbstub_target::serve(&mut debugger, io::stdin().as_fd(), &mut io::stdout(), quit).context("lost GDB")?
        }
    };
    match disconnect {
        Disconnect::Detach => debugger.detach().context("cannot detach"),
        Disconnect::Kill => debugger.kill().context("cannot kill the process"),
        _ => Ok(()),
    }
}

fn serve_clients(debugger: &mut Debugger, listener: &TcpListener, quit: &AtomicBool) -> anyhow::Result<Disconnect> {
    greet(listener)?;
    while let Some(stream) = accept(listener, quit)? {
        stream.set_nodelay(true)?;
        match gdbstub_target::serve(debugger, stream.as_fd(), &mut &stream, quit) {
            Ok(Disconnect::Closed) => tell("The connection closed. Waiting for GDB to connect again."),
            Err(error) => tell(format_args!("The connection failed: {error}. Waiting for GDB to connect again.")),
            Ok(disconnect) => return Ok(disconnect),
        }
        debugger.disconnected();
    }
    Ok(Disconnect::Quit)
}

fn accept(listener: &TcpListener, quit: &AtomicBool) -> io::Result<Option<TcpStream>> {
    while !quit.load(Ordering::Relaxed) {
        if poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 100_u8) == Ok(1) {
            return listener.accept().map(|(stream, _)| Some(stream));
        }
    }
    Ok(None)
}

fn greet(listener: &TcpListener) -> io::Result<()> {
    let address = listener.local_addr()?;
    let port = address.port();
    let host = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
    let host = host.filter(|name| !name.is_empty() && name != "(none)").unwrap_or("THIS_MACHINE".into());
    let mut text = String::new();
    if !address.ip().is_loopback() {
        text +=
            "etmdb: Warning: anyone who can reach this port can debug with your rights. Prefer loopback and ssh -L.\n";
    }
    text += &format!(
        "Listening on {address}\n\
         \x20 Connect:               gdb-multiarch -ex 'target remote :{port}'\n\
         \x20 From another machine:  ssh -L {port}:localhost:{port} {host}, then the same\n\
         \x20 For record commands:   etmdb gdb-script > etmdb.py, and add -x etmdb.py (or put `monitor` before them)\n"
    );
    // One write, so that whoever waits for the first line never sees half of it.
    let _ = io::stderr().write_all(text.as_bytes());
    Ok(())
}

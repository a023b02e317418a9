//! Waits for GDB, and serves it.

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use gdbstub_target::{Connection, Disconnect, Listener};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::arguments::{Input, Machine, Recording, Server};
use super::input::Opened;
use super::local_users::LocalUsers;
use super::messages::tell;
use super::process;
use crate::gdb::Frontend;
use crate::inferior::{Launcher, Start};
use crate::report::Plain;

/// Serves a live process. `machine` says where to run any program, now or when GDB asks for another.
pub fn serve_process(server: &Server, recording: &Recording, machine: Machine, start: Start<'_>) -> anyhow::Result<()> {
    // Both come before the process is touched, so that neither a busy port nor a signal can leave it stopped.
    let listener = bind(server)?;
    let quit = quit_flag()?;
    let stdio = server.stdio;
    let start_process = move |start: Start<'_>| match start {
        Start::Run(command) => process::launch(command, &machine, stdio),
        Start::Attach(pid) => process::attach(pid),
    };
    let report = |reason: &str| {
        for line in reason.lines() {
            tell(Plain(line));
        }
    };
    let command = if let Start::Run(command) = start { command.to_vec() } else { Vec::new() };
    log::info!("taking hold of the process");
    let launcher = Launcher { start: Box::new(start_process), report, records: !recording.no_record, command };
    let tracing = &recording.tracing;
    let (frontend, text) = Frontend::launch(launcher, start, tracing.options(), tracing.history_size)?;
    tell_lines(&text);
    serve(frontend, listener, &server.allow_user, &quit)
}

/// Serves one process of a file.
pub fn serve_file(server: &Server, input: &Input) -> anyhow::Result<()> {
    if server.stdio && [Some(&input.path), input.core.as_ref()].contains(&Some(&"-".into())) {
        bail!("standard input cannot carry both a file and GDB: drop --stdio, or save the file first");
    }
    let listener = bind(server)?;
    let mut opened = Opened::new(input)?;
    let thread = opened.choose_for_replay()?;
    let frontend = Frontend::replay(&opened.capture, opened.histories, thread);
    if let Some(ending) = frontend.ending() {
        tell(ending);
    }
    serve(frontend, listener, &server.allow_user, &*quit_flag()?)
}

fn tell_lines(text: &str) {
    for line in text.lines() {
        tell(line);
    }
}

/// Returns the socket to listen on, or `None` for `--stdio`.
fn bind(server: &Server) -> anyhow::Result<Option<TcpListener>> {
    let (host, port) = &server.listen;
    if server.stdio {
        return Ok(None);
    }
    let listener = TcpListener::bind((host.as_str(), *port))
        .map_err(|error| anyhow!("cannot listen on {host}:{port}: {error}. Choose another place with --listen."))?;
    if !server.allow_user.is_empty() && !is_on_loopback(&listener)? {
        bail!("--allow-user cannot keep anyone out of {host}, which is not loopback. Use loopback and ssh -L.");
    }
    Ok(Some(listener))
}

/// Returns a flag that a signal to end the server sets.
pub fn quit_flag() -> io::Result<Arc<AtomicBool>> {
    let quit = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, quit.clone())?;
    }
    Ok(quit)
}

/// Serves one GDB after another. Dropping the front end, on any way out, lets an attached process go and kills one that
/// we started.
fn serve(
    mut frontend: Frontend,
    listener: Option<TcpListener>,
    allowed_users: &[u32],
    quit: &AtomicBool,
) -> anyhow::Result<()> {
    let Some(listener) = listener else {
        return gdbstub_target::serve(&mut frontend, io::stdin().as_fd(), &mut io::stdout(), quit)
            .map(drop)
            .context("lost GDB");
    };
    greet(&listener)?;
    let listener = if is_on_loopback(&listener)? {
        let mut users = LocalUsers::new(allowed_users);
        Listener::new(listener, move |client| users.check(client))?
    } else {
        Listener::new(listener, |_| Ok(()))?
    };
    while let Some(connection) = accept(&mut frontend, &listener, quit)? {
        log::info!("GDB has connected");
        tell_lines(&frontend.connected().unwrap_or_else(|error| format!("cannot record again: {error}")));
        match connection.serve(&mut frontend, quit) {
            Ok(Disconnect::Closed) => {}
            Err(error) => tell(format_args!("The connection failed: {error}.")),
            Ok(_) => break,
        }
        frontend.disconnected()?;
        if frontend.attend()? {
            tell("GDB has gone. The history is kept until it connects again.");
        }
    }
    Ok(())
}

/// Waits for the next GDB. Returns `None` if there is nothing left to serve, or the server is to quit.
fn accept(frontend: &mut Frontend, listener: &Listener, quit: &AtomicBool) -> anyhow::Result<Option<Connection>> {
    while !quit.load(Ordering::Relaxed) && frontend.attend()? {
        // A process that runs by itself waits this long for each of its signals.
        if let Some(connection) = listener.accept(Duration::from_millis(5)) {
            return Ok(Some(connection));
        }
    }
    Ok(None)
}

fn is_on_loopback(listener: &TcpListener) -> io::Result<bool> {
    Ok(listener.local_addr()?.ip().to_canonical().is_loopback())
}

fn greet(listener: &TcpListener) -> io::Result<()> {
    let address = listener.local_addr()?;
    let port = address.port();
    let host = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
    let host = host.filter(|name| !name.is_empty() && name != "(none)").unwrap_or("THIS_MACHINE".into());
    let mut text = String::new();
    if !is_on_loopback(listener)? {
        text +=
            "etmdb: Warning: anyone who can reach this port can debug with your rights. Prefer loopback and ssh -L.\n";
    }
    text += &format!(
        "Listening on {address}\n\
         \x20 Connect:               gdb-multiarch -ex 'target remote :{port}'\n\
         \x20 From another machine:  ssh -L {port}:localhost:{port} {host}, then the same\n\
         \x20 For record commands:   etmdb gdb-script > etmdb.py, and add -x etmdb.py (or put `monitor` before them)\n"
    );
    // It is one write, so that whoever waits for the first line never sees half of it.
    let _ = io::stderr().write_all(text.as_bytes());
    Ok(())
}

//! Arguments and exit codes.

mod arguments;
mod doctor;
mod gdb_script;
mod input;
mod process;
mod record;
mod server;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::Parser;

use crate::capture;
use crate::debugger::Start;
use crate::report::Plain;
use arguments::{Arguments, Command, Machine};

/// 0 for success and 1 for failure. clap exits with 2 for a mistake in usage, and `record` with its program's code.
pub fn main() -> ExitCode {
    match run(Arguments::parse().command) {
        Ok(code) => code,
        // The reader, such as `head`, has all that it wants.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            for line in format!("{error:#}").lines() {
                tell(Plain(line));
            }
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    let mut out = BufWriter::new(io::stdout());
    match command {
        Command::Run(run) => server::serve_process(&run.server, &run.recording, run.machine, Start::Run(&run.command))?,
        Command::Attach(attach) => {
            server::serve_process(&attach.server, &attach.recording, Machine::default(), Start::Attach(attach.pid))?;
        }
        Command::Record(options) => return record::record(&options),
        Command::SaveSink { output, sink } => tell(Plain(capture::save_sink(sink.as_deref(), &output)?)),
        Command::Replay { input, server } => server::serve_file(&server, &input)?,
        Command::Info { input, json } => input::info(&mut out, &input, json)?,
        Command::Decode { input, format } => input::decode(&mut out, &input, format)?,
        Command::Doctor { json } => {
            let works = doctor::doctor(&mut out, json)?;
            out.flush()?;
            return Ok(if works { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::GdbScript { install: true, .. } => gdb_script::install(&mut out)?,
        Command::GdbScript { no_python: true, .. } => gdb_script::write_plain(&mut out)?,
        Command::GdbScript { .. } => out.write_all(gdb_script::SCRIPT.as_bytes())?,
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// A line for the user that is not part of the output.
fn tell(message: impl std::fmt::Display) {
    // A closed standard error is no reason to stop, least of all with a process attached.
    let _ = writeln!(io::stderr(), "etmdb: {message}");
}

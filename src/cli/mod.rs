//! Arguments and exit codes.

mod arguments;
mod doctor;
mod gdb_script;
mod input;
mod install_qemu;
mod listings;
mod local_users;
mod logging;
mod manual;
mod messages;
mod process;
mod record;
mod report;
mod server;
mod timeline;
mod usage;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

#[cfg(any(test, fuzzing))]
pub use arguments::Input;
use arguments::{Arguments, Command, Machine};
use clap::FromArgMatches;
#[cfg(any(test, fuzzing))]
pub use input::Opened;
use messages::tell;

use crate::inferior::Start;
use crate::progress;
use crate::report::Plain;

/// Runs the command line, and returns 0 for success and 1 for failure.
///
/// clap exits with 2 for a mistake in usage, and `record` with its program's code.
pub fn main() -> ExitCode {
    if std::env::args_os().eq([etmdb_live::GUARDIAN_NAME]) {
        return if etmdb_live::guard().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    let arguments = Arguments::from_arg_matches(&manual::command().get_matches()).unwrap_or_else(|error| error.exit());
    logging::start(arguments.verbose);
    progress::install();
    match run(arguments.command) {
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
    etmdb_live::note_ignored_signals();
    // Past a limit on file sizes, the default is to die. With a handler, the write fails and can be reported.
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::new(AtomicBool::new(false)))?;
    etmdb_image::report_shrunken_files()?;

    let mut out = BufWriter::new(io::stdout());
    match command {
        Command::Run(run) => server::serve_process(&run.server, &run.recording, run.machine, Start::Run(&run.command))?,
        Command::Attach(attach) => {
            server::serve_process(&attach.server, &attach.recording, Machine::default(), Start::Attach(attach.pid))?;
        }
        Command::Record(options) => return record::record(&options),
        Command::SaveSink { output, sink } => {
            tell(Plain(etmdb_capture::save_sink(sink.flatten().as_deref(), &output)?))
        }
        Command::Replay { input, server } => server::serve_file(&server, &input)?,
        Command::Info { input, json } => listings::info(&mut out, &input, json)?,
        Command::Decode { input, format, timeline } => {
            let mut out = BufWriter::with_capacity(64 << 10, progress::Output::default());
            if !timeline::write(&mut out, &input, format, &timeline)? {
                listings::decode(&mut out, &input, format)?;
            }
            out.flush()?;
        }
        Command::Report(options) => return report::report(&mut out, &options),
        Command::Doctor(options) => {
            let works = doctor::doctor(&mut out, &options)?;
            return Ok(if works { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::InstallQemu => return install_qemu::install_qemu(),
        Command::GdbScript { install: true, .. } => gdb_script::install(&mut out)?,
        Command::GdbScript { no_python: true, .. } => gdb_script::write_plain(&mut out)?,
        Command::GdbScript { .. } => out.write_all(gdb_script::SCRIPT.as_bytes())?,
        Command::Completions { shell } => manual::write_completions(&mut out, shell)?,
        Command::Man { output } => manual::write_man(&mut out, output.as_deref())?,
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

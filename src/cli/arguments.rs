//! The command line.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};
use etmdb_capture::{ElfOption, InputOptions, TracerOption};
use etmdb_core::{Address, Signal, parse_number};
use etmdb_decode::TraceId;
use etmdb_live::{Cpus, Mode, Scope, TraceOptions};

use super::local_users::parse_user;
use crate::gdb::{parse_filter, parse_mode, parse_scope, parse_sink, parse_size, parse_switch};
use crate::report::Window;

/// Reverse execution for GDB from Arm CoreSight ETM trace.
#[derive(Parser)]
#[command(version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Log each stage on standard error. Twice, also each packet to and from GDB
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Logging")]
    pub verbose: u8,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a program, record it, and serve GDB
    Run(Run),
    /// Attach to a process, record it, and serve GDB
    Attach(Attach),
    /// Keep a process's newest history with no debugger, and save it with a core when it crashes
    Record(Record),
    /// Save what a sink has captured through sysfs as a snapshot directory
    SaveSink {
        /// The directory to create
        #[arg(short, long, value_name = "DIR")]
        output: PathBuf,
        /// The CoreSight sink, such as tmc_etr0 [default: the one that is enabled]
        #[arg(long, value_name = "NAME", value_parser = parse_sink)]
        sink: Option<Sink>,
    },
    /// Serve GDB from a file, starting at the end of its history
    Replay {
        #[command(flatten)]
        input: Input,
        #[command(flatten)]
        server: Server,
    },
    /// Show the threads, instructions, gaps and images of a file
    Info {
        #[command(flatten)]
        input: Input,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// List what a file's trace executed
    Decode {
        #[command(flatten)]
        input: Input,
        #[arg(long, value_enum, default_value_t = Format::Calls)]
        format: Format,
        #[command(flatten)]
        timeline: TimelineOptions,
    },
    /// Say what led to a crash, without GDB
    Report(ReportOptions),
    /// Check that this machine can trace, or say what to do next
    Doctor(Doctor),
    /// Get a QEMU that the emulator can use, on Debian or Ubuntu
    InstallQemu,
    /// Print the script that adds the record commands to GDB
    GdbScript {
        /// Save it, and have your GDB init file load it
        #[arg(long)]
        install: bool,
        /// The form for a GDB that was built without Python. Load it after connecting
        #[arg(long, conflicts_with = "install")]
        no_python: bool,
    },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man {
        /// Write it into this directory instead, with a page for each command
        #[arg(short, long, value_name = "DIR")]
        output: Option<PathBuf>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// A line for each stay in a function, indented by call depth
    Calls,
    /// Numbered and disassembled, with symbols and source lines
    Instructions,
    /// 0xSTART 0xEND COUNT for each run of instructions
    Ranges,
    /// The trace's own packets
    Packets,
    /// A line of JSON for each call and gap
    Json,
    /// A timeline of calls that Perfetto opens
    Perfetto,
    /// A flame chart
    Svg,
}

#[derive(Args)]
#[command(next_help_heading = "Options for json, perfetto and svg")]
pub struct TimelineOptions {
    /// Each thread's instructions to show: the last COUNT, FIRST,LAST, FIRST,+COUNT, or all [default: 1000000]
    #[arg(long)]
    pub window: Option<Window>,
    /// What runs across the timeline [default: time if there are timestamps, and otherwise instructions]
    #[arg(long, value_enum)]
    pub axis: Option<Axis>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Axis {
    Time,
    Instructions,
}

#[derive(Args)]
pub struct ReportOptions {
    #[command(flatten)]
    pub input: Input,
    /// More inputs, each of which gets a report of its own
    #[arg(value_name = "MORE", conflicts_with = "core")]
    pub more: Vec<PathBuf>,
    /// Print a line of JSON for each input
    #[arg(long)]
    pub json: bool,
    /// Look here for source files that have moved. May be repeated
    #[arg(long, value_name = "DIR")]
    pub source_dir: Vec<PathBuf>,
    /// How many of the last calls, and of the last source lines, to show
    #[arg(long, value_name = "N", default_value_t = 12)]
    pub last: usize,
}

#[derive(Args, Default)]
pub struct Machine {
    /// Run under QEMU with a model of ETM, even on an Arm machine
    #[arg(long)]
    pub emulate: bool,
    /// Where the emulator finds the program's loader and libraries
    #[arg(long, value_name = "DIR")]
    pub sysroot: Option<PathBuf>,
}

#[derive(Args)]
pub struct Doctor {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// The CoreSight sink to check, such as tmc_etr0 [default: the one that a recording would use]
    #[arg(long, value_name = "NAME", value_parser = parse_sink)]
    pub sink: Option<Sink>,
    /// Keep the findings and the trace of each check in this tar archive, to attach to a bug report
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,
}

#[derive(Args)]
pub struct Record {
    /// The recording to write
    #[arg(short, long, value_name = "FILE")]
    pub output: PathBuf,
    /// Record this running process
    #[arg(long, conflicts_with_all = ["command", "emulate", "sysroot"])]
    #[arg(value_parser = parse_pid)]
    pub pid: Option<u32>,
    /// Save when one of these signals is delivered
    #[arg(long, value_name = "SIGNAL,...", value_delimiter = ',', value_parser = parse_signal)]
    #[arg(default_value = "SEGV,BUS,ILL,FPE,ABRT")]
    pub on_signal: Vec<Signal>,
    /// Save no registers or memory, past or present: the file is smaller, and has only the path
    #[arg(long)]
    pub no_core: bool,
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub tracing: Tracing,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required_unless_present = "pid", trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub recording: Recording,
    #[command(flatten)]
    pub server: Server,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Attach {
    #[arg(value_parser = parse_pid)]
    pub pid: u32,
    #[command(flatten)]
    pub recording: Recording,
    #[command(flatten)]
    pub server: Server,
}

#[derive(Args)]
pub struct Recording {
    /// Do not record until GDB asks
    #[arg(long)]
    pub no_record: bool,
    #[command(flatten)]
    pub tracing: Tracing,
}

/// A sink's name. `None` is the default sink.
type Sink = Option<String>;

#[derive(Args)]
pub struct Tracing {
    /// The CoreSight sink, such as tmc_etr0 [default: the kernel's choice]
    #[arg(long, value_name = "NAME", value_parser = parse_sink)]
    sink: Option<Sink>,
    /// How much trace to keep from one stop to the next, where the sink wraps [default: 4M]
    #[arg(long, value_name = "N", value_parser = parse_size)]
    buffer_size: Option<u64>,
    /// How much memory the history of all stops may take [default: 256M, or with values 1G but at most a quarter of
    /// a board's memory, or four buffers if that is more]
    #[arg(long, value_name = "N", value_parser = parse_size)]
    pub history_size: Option<u64>,
    /// Take snapshots and log system calls, for the values of the past. With off, the process is never stopped for that
    #[arg(long, value_name = "on|off", default_value = "on", value_parser = parse_switch, action = ArgAction::Set)]
    values: bool,
    /// parallel, or exact to have threads take turns on one CPU [default: the one that loses no trace]
    #[arg(long, value_parser = parse_mode)]
    mode: Option<Mode>,
    /// Keep the process to these CPUs, such as 0,2-3
    #[arg(long, value_name = "LIST")]
    cpus: Option<Cpus>,
    /// Put timestamps in the trace, which order the threads [default: once there are several]
    #[arg(long, value_name = "on|off", value_parser = parse_switch)]
    timestamps: Option<bool>,
    /// thread, or cpu to trace everything that the CPUs run
    #[arg(long, default_value = "thread", value_parser = parse_scope)]
    scope: Scope,
    /// Trace the kernel too
    #[arg(long, value_name = "on|off", default_value = "off", value_parser = parse_switch, action = ArgAction::Set)]
    kernel: bool,
    /// Put cycle counts in the trace
    #[arg(long, value_name = "on|off", default_value = "off", value_parser = parse_switch, action = ArgAction::Set)]
    cycles: bool,
    /// Leave out the return addresses that the tracer predicts, so that a buffer holds more
    #[arg(long, value_name = "on|off", default_value = "off", value_parser = parse_switch, action = ArgAction::Set)]
    retstack: bool,
    /// Trace only these: each a function, a library, or FUNCTION@LIBRARY
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = parse_filter)]
    filter: Vec<String>,
}

impl Tracing {
    pub fn options(&self) -> TraceOptions {
        TraceOptions {
            sink: self.sink.clone().flatten(),
            buffer_size: self.buffer_size,
            mode: self.mode,
            cpus: self.cpus.clone(),
            timestamps: self.timestamps,
            scope: self.scope,
            kernel: self.kernel,
            cycles: self.cycles,
            return_stack: self.retstack,
            filter: self.filter.clone(),
            values_off: !self.values,
        }
    }
}

#[derive(Args)]
pub struct Server {
    /// Where to wait for GDB. An empty host is loopback, and port 0 is any free port
    #[arg(long, value_name = "[HOST]:PORT", default_value = "127.0.0.1:1234", value_parser = parse_listen)]
    pub listen: (String, u16),
    /// Talk to GDB on standard input and output
    #[arg(long, conflicts_with = "listen")]
    pub stdio: bool,
    /// Let this user connect on loopback, besides you, root and the user behind sudo. May be repeated
    #[arg(long, value_name = "NAME", value_parser = parse_user, conflicts_with = "stdio")]
    pub allow_user: Vec<u32>,
}

#[derive(Args, Clone, Default)]
pub struct Input {
    /// A perf.data file or directory, a recording, a snapshot directory, or a raw capture. `-` is standard input
    #[arg(value_name = "INPUT")]
    pub path: PathBuf,
    /// Look for the traced machine's files under this directory
    #[arg(long, alias = "symfs", value_name = "DIR")]
    pub sysroot: Option<PathBuf>,
    /// Take code and symbols from this file. May be repeated; the first is the program
    #[arg(long, alias = "vmlinux", value_name = "PATH[@LOAD_ADDRESS]", value_parser = parse_elf)]
    pub elf: Vec<ElfOption>,
    /// The core that made a raw capture, such as cortex-m4, or its tracer's registers, or both
    #[arg(long, value_name = "CORE|REGISTER=VALUE,...")]
    pub tracer: Option<TracerOption>,
    /// The state at the end of history, from this core file. It may be compressed
    #[arg(long, value_name = "FILE")]
    pub core: Option<PathBuf>,
    /// Only this process
    #[arg(long, conflicts_with = "trace_id", value_parser = parse_id)]
    pub pid: Option<u32>,
    /// Only this thread, as `etmdb info` numbers them
    #[arg(long, value_name = "TID", value_parser = parse_id)]
    pub thread: Option<u32>,
    /// Which of a snapshot's trace buffers to read
    #[arg(long, value_name = "NAME")]
    pub buffer: Option<String>,
    /// Only this trace source, with all its contexts together
    #[arg(long, value_name = "N", value_parser = parse_trace_id, conflicts_with = "core")]
    pub trace_id: Option<TraceId>,
    /// Decode with this many threads [default: one for each core, up to 8]
    #[arg(long, value_name = "N", value_parser = parse_jobs)]
    pub jobs: Option<NonZeroUsize>,
}

impl Input {
    pub fn jobs(&self) -> NonZeroUsize {
        self.jobs.unwrap_or_else(etmdb_decode::default_jobs)
    }

    pub fn options(&self) -> InputOptions {
        InputOptions {
            sysroot: self.sysroot.clone(),
            elfs: self.elf.clone(),
            buffer: self.buffer.clone(),
            core: self.core.clone(),
            tracer: self.tracer.clone(),
        }
    }
}

fn parse_listen(text: &str) -> Result<(String, u16), String> {
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    let port = port.parse().map_err(|_| "expected [HOST]:PORT, such as :1234".to_owned())?;
    Ok((if host.is_empty() { "127.0.0.1" } else { host.trim_matches(['[', ']']) }.to_owned(), port))
}

fn parse_elf(text: &str) -> Result<ElfOption, String> {
    let parts = if std::path::Path::new(text).exists() { None } else { text.rsplit_once('@') };
    match parts {
        Some(("", _)) => Err("the file's path must come before the @".into()),
        Some((path, address)) => {
            // Digits alone are decimal only if just that reading gives the start of a page.
            let is_page = |radix| u64::from_str_radix(address, radix).is_ok_and(|number| number.is_multiple_of(4096));
            let is_decimal = address.len() == 1 || is_page(10) && !is_page(16) && !address.starts_with('0');
            if !is_decimal && u64::from_str_radix(address, 16).is_ok() {
                return Err(format!(
                    "the base of {address} is in doubt: write an address in hex, as {path}@0x{address}"
                ));
            }
            let address = parse_number(address).ok_or("the load address after @ must be a number, such as 0x400000")?;
            Ok(ElfOption { path: path.into(), load_address: Some(Address(address)) })
        }
        None => Ok(ElfOption { path: text.into(), load_address: None }),
    }
}

fn parse_signal(text: &str) -> Result<Signal, String> {
    let name = format!("SIG{}", text.trim().to_ascii_uppercase().trim_start_matches("SIG"));
    match text.trim().parse().ok().or(name.parse::<nix::sys::signal::Signal>().ok().map(|signal| signal as i32)) {
        Some(libc::SIGKILL | libc::SIGSTOP) => Err("SIGKILL and SIGSTOP cannot be caught".into()),
        Some(number @ 1..=64) => Ok(Signal(number)),
        _ => Err("expected a signal's name or number, such as SEGV or 11".into()),
    }
}

fn number_in(text: &str, range: RangeInclusive<u32>) -> Result<u32, String> {
    let number = parse_number(text).and_then(|number| number.try_into().ok()).filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected a number from {} to {}, such as 16 or 0x10", range.start(), range.end()))
}

fn parse_id(text: &str) -> Result<u32, String> {
    number_in(text, 0..=u32::MAX)
}

fn parse_pid(text: &str) -> Result<u32, String> {
    number_in(text, 1..=i32::MAX as u32)
}

fn parse_jobs(text: &str) -> Result<NonZeroUsize, String> {
    // Each job is a thread with a cache of its own.
    number_in(text, 1..=1024).map(|jobs| NonZeroUsize::MIN.saturating_add(jobs as usize - 1))
}

fn parse_trace_id(text: &str) -> Result<TraceId, String> {
    number_in(text, 0..=0x7f).map(|id| TraceId(id as u8))
}

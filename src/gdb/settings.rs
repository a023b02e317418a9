//! `set record ...` and `show record ...`.

use etmdb_core::parse_number;
use etmdb_live::TraceOptions;
use gdbstub_target::Result;

use super::error::failure;
use super::options::{is_default, parse_sink, parse_size};
use crate::report::Plain;

/// What the user has set. It outlasts connections and processes.
#[derive(Clone)]
pub struct Settings {
    /// What `record btrace etm` uses where it is given no argument.
    pub trace: TraceOptions,
    /// How many bytes a live history may take, if the user has said.
    pub history_size: Option<u64>,
    pub instruction_history_size: u64,
    pub function_call_history_size: u64,
    /// Whether today's memory may be read and written while in the past.
    pub present_memory: bool,
}

/// One thing that the user can set.
pub struct Setting {
    /// The words after `set` or `show`.
    pub name: &'static str,
    pub help: &'static str,
    get: fn(&Settings) -> String,
    set: fn(&mut Settings, &str) -> Result<()>,
}

/// The settings. Both GDB scripts are built from this table.
pub const SETTINGS: &[Setting] = &[
    Setting {
        name: "record btrace etm sink",
        help: "The CoreSight sink of the next `record btrace etm`: a name, or default.",
        get: |settings| settings.trace.sink.clone().unwrap_or("default".into()),
        set: |settings, value| parse_sink(value).map(|sink| settings.trace.sink = sink).map_err(failure),
    },
    Setting {
        name: "record btrace etm buffer-size",
        help: "The buffer size of the next `record btrace etm`, in bytes or with K, M or G.",
        get: |settings| settings.trace.buffer_size.unwrap_or(TraceOptions::DEFAULT_BUFFER_SIZE).to_string(),
        set: |settings, value| size_or_default(value).map(|size| settings.trace.buffer_size = size),
    },
    Setting {
        name: "record btrace etm history-size",
        help: "How much memory a live history may take before its oldest part is dropped, in bytes or with K, M or G. \
               default is 256M, or 1G with values in the emulator, or four buffers if that is more.",
        get: |settings| settings.history_size.map_or("default".into(), |size| size.to_string()),
        set: |settings, value| size_or_default(value).map(|size| settings.history_size = size),
    },
    Setting {
        name: "record btrace replay-memory-access",
        help: "What memory there is in the past: read-only gives only what is known to be right, and read-write adds \
               today's memory, whose values may not be those of the past.",
        get: |settings| if settings.present_memory { "read-write" } else { "read-only" }.into(),
        set: |settings, value| {
            if !["read-only", "read-write"].contains(&value) {
                return Err(failure(format!("Undefined item: \"{}\". Use read-only or read-write.", Plain(value))));
            }
            settings.present_memory = value == "read-write";
            Ok(())
        },
    },
    Setting {
        name: "record instruction-history-size",
        help: "The number of instructions that `record instruction-history` shows, or unlimited.",
        get: |settings| show_count(settings.instruction_history_size),
        set: |settings, value| parse_count(value).map(|count| settings.instruction_history_size = count),
    },
    Setting {
        name: "record function-call-history-size",
        help: "The number of functions that `record function-call-history` shows, or unlimited.",
        get: |settings| show_count(settings.function_call_history_size),
        set: |settings, value| parse_count(value).map(|count| settings.function_call_history_size = count),
    },
];

impl Settings {
    pub fn new(trace: TraceOptions) -> Self {
        Self {
            trace,
            history_size: None,
            instruction_history_size: 10,
            function_call_history_size: 10,
            present_memory: false,
        }
    }

    /// Runs `set`, which has no output.
    pub fn set(&mut self, setting: &Setting, value: &str) -> Result<String> {
        if value.is_empty() {
            return Err(failure(format!("Argument required. {}", setting.help)));
        }
        (setting.set)(self, value).map(|()| String::new())
    }

    /// Runs `show`.
    pub fn show(&self, setting: &Setting) -> String {
        format!("The {} is {}.\n", setting.name, Plain((setting.get)(self)))
    }
}

fn size_or_default(text: &str) -> Result<Option<u64>> {
    (!is_default(text)).then(|| parse_size(text)).transpose().map_err(failure)
}

fn parse_count(text: &str) -> Result<u64> {
    match parse_number(text) {
        Some(0) => Ok(u64::MAX),
        None if text == "unlimited" => Ok(u64::MAX),
        count => count.ok_or_else(|| failure(format!("'{}' is not a number or \"unlimited\".", Plain(text)))),
    }
}

fn show_count(count: u64) -> String {
    if count == u64::MAX { "unlimited".into() } else { count.to_string() }
}

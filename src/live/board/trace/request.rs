//! Turns the user's options into an open event, or into the reason why there can be none.

use std::collections::BTreeMap;
use std::fs;

use gdbstub_target::{Error, Result, ThreadId};
use nix::errno::Errno;

use super::event::{Event, Failure};
use super::pmu::{ConfigWords, Pmu};
use super::records::{self, Record};
use crate::decode::etm4;
use crate::live::TraceOptions;
use crate::live::maps::page_size;

const LOCKED_MEMORY_ADVICE: &str = "raise `ulimit -l` or kernel.perf_event_mlock_kb";

/// Options that have been checked against what the machine has.
pub struct Request {
    pmu: Pmu,
    words: ConfigWords,
    /// The name of the sink, as far as it is known.
    pub sink: String,
    size: u64,
    may_shrink: bool,
}

impl Request {
    pub fn new(pmu: Pmu, options: &TraceOptions) -> Result<Self> {
        let wanted = options.buffer_size.unwrap_or(TraceOptions::DEFAULT_BUFFER_SIZE);
        let size = wanted.max(smallest_buffer()).checked_next_power_of_two();
        let size = size.ok_or_else(|| Error::Failed(format!("no machine has room for a buffer of {wanted} bytes")))?;

        let mut words = ConfigWords::default();
        let sink = match &options.sink {
            Some(name) => {
                // Given a sink that it does not know, the kernel quietly uses another.
                let hash = pmu.sinks.get(name).ok_or_else(|| {
                    let names: Vec<_> = pmu.sinks.keys().map(String::as_str).collect();
                    Error::Failed(format!("there is no sink named {name}. The sinks are: {}", names.join(", ")))
                })?;
                pmu.set(&mut words, "sinkid", (*hash).into())?;
                name.clone()
            }
            None => default_sink(&pmu).unwrap_or_else(|| "the kernel's default".into()),
        };
        Ok(Self { pmu, words, sink, size, may_shrink: options.buffer_size.is_none() })
    }

    /// How each CPU's tracer will be configured.
    pub fn tracers(&self) -> BTreeMap<u32, etm4::Config> {
        let trcconfigr = self.pmu.trcconfigr(&self.words);
        self.pmu.tracers.iter().map(|(&cpu, &config)| (cpu, etm4::Config { trcconfigr, ..config })).collect()
    }

    pub fn open(&mut self, thread: ThreadId, warnings: &mut Vec<String>) -> Result<Event> {
        let wanted = self.size;
        // The allowance is shared with the user's other processes, so only trying shows what fits.
        let event = loop {
            match Event::open(self.pmu.type_number, self.words, thread, self.size) {
                Err(Failure::MapAux(Errno::EPERM)) if self.may_shrink && self.size > smallest_buffer() => {
                    self.size /= 2
                }
                result => break result.map_err(|failure| Error::Failed(self.explain(failure)))?,
            }
        };
        if self.size < wanted {
            warnings.push(format!(
                "The trace buffer is {} KiB instead of {} KiB, to fit the limit on locked memory. For a longer history, \
                 {LOCKED_MEMORY_ADVICE}.",
                self.size >> 10,
                wanted >> 10
            ));
        }
        Ok(event)
    }

    fn explain(&self, failure: Failure) -> String {
        let kib = self.size >> 10;
        match failure {
            Failure::Open(Errno::EACCES) => {
                let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
                match level.trim().parse() {
                    Ok(level @ 3..) => format!(
                        "tracing is not permitted while kernel.perf_event_paranoid is {level}. Run etmdb as root, or \
                         allow it with `sysctl kernel.perf_event_paranoid=2`"
                    ),
                    Ok(i32::MIN..3) | Err(_) => "a security module, or the process's privileges, forbid tracing it. \
                         Run etmdb as root or with CAP_PERFMON"
                        .into(),
                }
            }
            Failure::Open(Errno::EPERM | Errno::ENOSYS) => {
                "perf_event_open is blocked, probably by a container's seccomp profile. Give the container CAP_PERFMON"
                    .into()
            }
            Failure::Open(Errno::EBUSY) => {
                "another tool is using CoreSight, on this thread or on whole CPUs. Stop it, and try again".into()
            }
            Failure::Open(Errno::ESRCH) => "the main thread, which is the one that is traced, has exited".into(),
            Failure::Open(Errno::ENOENT) => "the cs_etm PMU has gone. Load the coresight modules again".into(),
            Failure::Open(Errno::EMFILE) => "there are too many open files. Raise `ulimit -n`".into(),
            Failure::MapRecords(Errno::EPERM) | Failure::MapAux(Errno::EPERM) => format!(
                "a trace buffer of {kib} KiB does not fit the limit on locked memory. Ask for a smaller one, or \
                 {LOCKED_MEMORY_ADVICE}"
            ),
            // The driver gives this errno for every refusal.
            Failure::MapAux(Errno::ENOMEM) => format!(
                "the kernel cannot set up a trace buffer of {kib} KiB for the sink ({}). Either memory is short, or no \
                 tracer can reach that sink. Try a smaller buffer or another sink",
                self.sink
            ),
            Failure::Open(errno) => format!("the kernel refused the cs_etm event: {}", errno.desc()),
            Failure::MapRecords(errno) | Failure::MapAux(errno) => {
                format!("cannot map a trace buffer of {kib} KiB: {}", errno.desc())
            }
        }
    }
}

/// TRBE needs two pages.
fn smallest_buffer() -> u64 {
    2 * page_size()
}

/// The kernel names its choice only once something is traced, so this traces our own thread for a moment.
fn default_sink(pmu: &Pmu) -> Option<String> {
    if pmu.sinks.len() == 1 {
        return pmu.sinks.keys().next().cloned();
    }
    let mut event = Event::open(
        pmu.type_number,
        ConfigWords::default(),
        ThreadId(nix::unistd::gettid().as_raw() as u32),
        smallest_buffer(),
    )
    .ok()?;
    event.enable().and_then(|()| event.disable()).ok()?;
    let (cpu, hash) = records::parse(&event.take_records().0).into_iter().find_map(|record| match record {
        Record::HardwareId { cpu, sink, .. } => Some((cpu, sink?)),
        _ => None,
    })?;
    let (name, _) = pmu.sinks.iter().find(|&(_, &other)| other == hash)?;
    let kind = name.trim_end_matches(|character: char| character.is_ascii_digit());
    Some(match pmu.sinks.keys().filter(|other| other.starts_with(kind)).count() {
        1 => name.clone(),
        _ => format!("each CPU's default, such as {name} for CPU {cpu}"),
    })
}

#[cfg(test)]
mod tests {
    use super::super::pmu::tests::sysfs;
    use super::*;

    fn request(sink: &str, buffer_size: u64) -> Result<Request> {
        let options = TraceOptions { sink: Some(sink.into()), buffer_size: Some(buffer_size) };
        Request::new(Pmu::read(sysfs().path()).unwrap(), &options)
    }

    #[test]
    fn an_unknown_sink_is_an_error_that_lists_the_sinks() {
        let message = request("etr", 0).err().unwrap().to_string();
        assert_eq!(message, "there is no sink named etr. The sinks are: tmc_etf0, tmc_etr0");
    }

    #[test]
    fn sizes_are_rounded_up_to_a_power_of_two() {
        let size = |wanted| request("tmc_etr0", wanted).ok().map(|request| request.size);
        assert_eq!(
            [0, 1 << 20, (1 << 20) + 1, u64::MAX].map(size),
            [Some(smallest_buffer()), Some(1 << 20), Some(2 << 20), None]
        );
    }
}

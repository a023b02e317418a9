//! A diagnosis as text, as JSON, and as an archive.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;

use etmdb_capture::{Destination, save_bundle};
use etmdb_live::{Cpus, Survey, paranoid_level};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::utsname::uname;
use serde_json::{Value, json};

use super::checks::{Check, Finding, Outcome};
use super::comparison::Match;
use super::diagnosis::Diagnosis;
use crate::report::{Plain, counted};

impl Diagnosis {
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_machine(out)?;
        if let Some(setup) = self.findings.first().and_then(|finding| finding.setup.as_ref()) {
            if self.sink.is_some() {
                writeln!(out, "Sink of the checks: {}", Plain(&setup.sink))?;
            }
            writeln!(out, "Buffer size: {}kB", setup.buffer_size / 1024)?;
        }
        for finding in self.findings.iter().filter(|finding| !matches!(finding.check, Check::Path(_))) {
            writeln!(out, "Check {}: {}", finding.check.name(), Plain(describe(finding)))?;
            if finding.check == Check::Threads
                && let Some(mode) = mode(finding)
            {
                writeln!(out, "  Mode: {mode}")?;
            }
            if let Outcome::Failed(_) = finding.outcome {
                for warning in &finding.warnings {
                    writeln!(out, "  Warning: {}", Plain(warning))?;
                }
            }
        }
        self.write_verdict(out)
    }

    fn write_machine(&self, out: &mut dyn Write) -> io::Result<()> {
        let Survey { online, tracers, sinks, default_sinks, why_no_trbe, .. } = &self.survey;
        writeln!(out, "Machine: {}, Linux {}", std::env::consts::ARCH, Plain(kernel_release()))?;
        let paranoid = paranoid_level().map_or("absent".into(), |level| level.to_string());
        let locked = locked_memory_limit().map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
        let user = if is_root() { "root" } else { "not root" };
        writeln!(out, "Permissions: {user}, perf_event_paranoid {paranoid}, locked memory {locked}")?;
        for (name, cpus) in sinks {
            let reach = match cpus {
                Some(cpus) if cpus.is_empty() => ": reached by no CPU".into(),
                Some(cpus) => format!(": reached by {}", cpus.named()),
                None => String::new(),
            };
            writeln!(out, "Sink {}{reach}", Plain(name))?;
        }
        if let Some(cause) = why_no_trbe {
            writeln!(out, "There is no TRBE. {cause}.")?;
        }
        for cpu in online.iter() {
            let tracer = tracers.get(&cpu).map_or("no tracer", |config| config.name());
            let sink = default_sinks.get(&cpu).map(|sink| format!(", default sink {}", Plain(sink)));
            let test = self.path_on(cpu).map(|finding| format!(", self-test {}", Plain(describe(finding))));
            writeln!(out, "CPU {cpu}: {tracer}{}{}", sink.unwrap_or_default(), test.unwrap_or_default())?;
        }
        Ok(())
    }

    fn write_verdict(&self, out: &mut dyn Write) -> io::Result<()> {
        if let Some(problem) = &self.problem {
            return writeln!(out, "Hardware tracing does not work: {}", Plain(problem));
        }
        if self.findings.iter().any(|finding| result(&finding.outcome) == "overflowed") {
            writeln!(
                out,
                "The tracers can make more trace than the path to the sink takes, so expect gaps in busy code."
            )?;
        }
        match &self.survey.obstacles {
            None => writeln!(out, "Hardware tracing works."),
            Some(obstacles) => {
                let cpus = &self.survey.traceable;
                writeln!(out, "Hardware tracing works, but not on {}. Record with --cpus {cpus}.", Plain(obstacles))
            }
        }
    }

    pub fn json(&self) -> Value {
        let Survey { online, tracers, sinks, default_sinks, why_no_trbe, .. } = &self.survey;
        let cpu = |cpu: u32| {
            let tracer = tracers.get(&cpu).map(|config| {
                let ids = config.registers().into_iter().skip(1);
                let registers = BTreeMap::from_iter(ids.map(|(name, value)| (name, format!("{value:#x}"))));
                json!({ "protocol": config.name(), "registers": registers })
            });
            let test = self.path_on(cpu).map(|finding| match &finding.outcome {
                Outcome::Failed(problem) => json!({ "passed": false, "problem": problem }),
                _ => json!({ "passed": true, "problem": null }),
            });
            json!({ "cpu": cpu, "tracer": tracer, "default_sink": default_sinks.get(&cpu), "self_test": test })
        };
        let sink =
            |(name, cpus): (&String, &Option<Cpus>)| json!({ "name": name, "cpus": cpus.as_ref().map(|cpus| &cpus.0) });
        json!({
            "works": self.problem.is_none(),
            "problem": self.problem,
            "version": env!("CARGO_PKG_VERSION"),
            "architecture": std::env::consts::ARCH,
            "kernel": kernel_release(),
            "root": is_root(),
            "perf_event_paranoid": paranoid_level(),
            "locked_memory_limit": locked_memory_limit(),
            "sinks": sinks.iter().map(sink).collect::<Vec<_>>(),
            "why_no_trbe": why_no_trbe,
            "cpus": online.iter().map(cpu).collect::<Vec<_>>(),
            "checks": self.findings.iter().map(finding_json).collect::<Vec<_>>(),
        })
    }

    /// Saves the JSON and each check's recording as a tar archive.
    pub fn save(&self, destination: &Destination) -> anyhow::Result<()> {
        let recordings =
            self.findings.iter().filter_map(|finding| Some((member_name(finding.check), finding.recording.as_ref()?)));
        Ok(save_bundle(destination, self.json(), &Vec::from_iter(recordings))?)
    }

    fn path_on(&self, cpu: u32) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.check == Check::Path(cpu))
    }
}

/// Returns the name of a check's recording in a saved file.
fn member_name(check: Check) -> String {
    match check {
        Check::Path(cpu) => format!("path-cpu{cpu}.etmdb"),
        _ => format!("{}.etmdb", check.name()),
    }
}

fn finding_json(finding: &Finding) -> Value {
    let (found, cause) = match &finding.outcome {
        Outcome::Passed(found) => (Some(found), None),
        Outcome::Skipped(cause) | Outcome::Failed(cause) => (None, Some(cause)),
    };
    json!({
        "name": finding.check.name(),
        "cpu": if let Check::Path(cpu) = finding.check { Some(cpu) } else { None },
        "result": result(&finding.outcome),
        "cause": cause,
        "instructions": found.map(|found| found.instructions),
        "overflows": found.map(|found| found.overflows),
        "sink": finding.setup.as_ref().map(|setup| &setup.sink),
        "buffer_size": finding.setup.as_ref().map(|setup| setup.buffer_size),
        "mode": mode(finding),
        "warnings": finding.warnings,
    })
}

fn result(outcome: &Outcome) -> &'static str {
    match outcome {
        Outcome::Passed(Match { overflows: 0, .. }) => "passed",
        Outcome::Passed(_) => "overflowed",
        Outcome::Skipped(_) => "skipped",
        Outcome::Failed(_) => "failed",
    }
}

fn describe(finding: &Finding) -> String {
    let result = result(&finding.outcome);
    match &finding.outcome {
        Outcome::Passed(Match { instructions, overflows: 0 }) if finding.check == Check::Wrap => {
            format!("{result} (a gap, and then {instructions} instructions)")
        }
        Outcome::Passed(Match { instructions, overflows: 0 }) => format!("{result} ({instructions} instructions)"),
        Outcome::Passed(Match { instructions, overflows }) => {
            format!(
                "{result} ({}, and the {instructions} instructions that are left are true)",
                counted(*overflows as u64, "gap")
            )
        }
        Outcome::Skipped(cause) | Outcome::Failed(cause) => format!("{result}: {cause}"),
    }
}

fn mode(finding: &Finding) -> Option<&str> {
    finding.setup.as_ref()?.mode.as_deref()
}

fn kernel_release() -> String {
    uname().map(|names| names.release().to_string_lossy().into_owned()).unwrap_or_default()
}

fn is_root() -> bool {
    std::fs::metadata("/proc/self").is_ok_and(|own| own.uid() == 0)
}

/// Returns the limit in bytes, or `None` if there is none.
fn locked_memory_limit() -> Option<libc::rlim_t> {
    getrlimit(Resource::RLIMIT_MEMLOCK).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY)
}

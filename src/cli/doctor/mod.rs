//! `etmdb doctor`: can this machine trace, and if not, what to do next.

mod self_test;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;

use anyhow::{bail, ensure};
use gdbstub_target::ThreadId;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::utsname::uname;
use serde_json::json;

use self::self_test::SelfTest;
use crate::live::{Board, Cpus, Survey, TraceOptions, TraceSetup, affinity, paranoid_level};
use crate::report::Plain;

#[derive(Default)]
struct Findings {
    survey: Survey,
    setup: Option<TraceSetup>,
    /// For each CPU, how many instructions were right, or what was wrong.
    tests: BTreeMap<u32, Result<u64, String>>,
    /// The CPUs that a process here may use, but that cannot be traced.
    untraced: Cpus,
}

/// Returns whether hardware tracing works.
pub fn doctor(out: &mut dyn Write, as_json: bool) -> io::Result<bool> {
    let mut findings = Findings::default();
    let problem = findings.examine().err().map(|error| format!("{error:#}."));
    if as_json {
        writeln!(out, "{:#}", crate::report::Json(findings.json(problem.as_deref())))?;
    } else {
        findings.write(out)?;
        match &problem {
            Some(problem) => writeln!(out, "Hardware tracing does not work: {}", Plain(problem))?,
            None if findings.untraced.is_empty() => writeln!(out, "Hardware tracing works.")?,
            None => {
                let (missed, cpus) = (findings.untraced.named(), Cpus::from_iter(findings.tests.keys().copied()));
                writeln!(out, "Hardware tracing works, but not on {missed}. Record with --cpus {cpus}.")?;
            }
        }
    }
    Ok(problem.is_none())
}

impl Findings {
    fn examine(&mut self) -> anyhow::Result<()> {
        ensure!(
            Board::IS_POSSIBLE,
            "this is not an Arm machine. `etmdb run PROGRAM` runs an Arm program here in the emulator, under \
             QEMU with a model of ETM, and `etmdb replay` reads trace from a board"
        );
        self.survey.fill(None)?;
        let allowed = affinity(ThreadId(0)).unwrap_or_default();
        let usable = allowed.and(&self.survey.default_sinks.keys().copied().collect());
        self.untraced = allowed.without(&usable);
        // With none at all, the refusal says why.
        let cpus = (!self.untraced.is_empty() && !usable.is_empty()).then(|| usable.clone());
        let mut test = SelfTest::start(&TraceOptions { cpus, ..TraceOptions::default() })?;
        self.setup = Some(test.setup.clone());
        self.tests = usable.iter().map(|cpu| (cpu, test.run_on(cpu).map_err(|error| format!("{error:#}")))).collect();

        let failed: Cpus = self.tests.iter().filter(|(_, result)| result.is_err()).map(|(&cpu, _)| cpu).collect();
        if !failed.is_empty() {
            bail!(
                "the self-test failed on {}. Stop any other tool that traces, and check that the firmware allows \
                 non-invasive debug. If it still fails, report it with the output of `etmdb doctor --json`",
                failed.named()
            );
        }
        Ok(())
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Survey { online, tracers, sinks, default_sinks, .. } = &self.survey;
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
        for cpu in online.iter() {
            let tracer = tracers.get(&cpu).map_or("no tracer", |config| config.name());
            let sink = default_sinks.get(&cpu).map(|sink| format!(", default sink {}", Plain(sink)));
            let test = self.tests.get(&cpu).map(|result| match result {
                Ok(count) => format!(", self-test passed ({count} instructions)"),
                Err(reason) => format!(", self-test failed: {}", Plain(reason)),
            });
            writeln!(out, "CPU {cpu}: {tracer}{}{}", sink.unwrap_or_default(), test.unwrap_or_default())?;
        }
        if let Some(setup) = &self.setup {
            writeln!(out, "Buffer size: {}kB", setup.buffer_size / 1024)?;
            setup.mode.iter().try_for_each(|mode| writeln!(out, "Mode: {mode}"))?;
        }
        Ok(())
    }

    fn json(&self, problem: Option<&str>) -> serde_json::Value {
        let Survey { online, tracers, sinks, default_sinks, .. } = &self.survey;
        let cpu = |cpu: u32| {
            let tracer = tracers.get(&cpu).map(|config| {
                let ids = config.registers().into_iter().skip(1);
                let registers = BTreeMap::from_iter(ids.map(|(name, value)| (name, format!("{value:#x}"))));
                json!({ "protocol": config.name(), "registers": registers })
            });
            let test = self
                .tests
                .get(&cpu)
                .map(|result| json!({ "passed": result.is_ok(), "problem": result.as_ref().err() }));
            json!({ "cpu": cpu, "tracer": tracer, "default_sink": default_sinks.get(&cpu), "self_test": test })
        };
        let sink =
            |(name, cpus): (&String, &Option<Cpus>)| json!({ "name": name, "cpus": cpus.as_ref().map(|cpus| &cpus.0) });
        json!({
            "works": problem.is_none(),
            "problem": problem,
            "version": env!("CARGO_PKG_VERSION"),
            "architecture": std::env::consts::ARCH,
            "kernel": kernel_release(),
            "root": is_root(),
            "perf_event_paranoid": paranoid_level(),
            "locked_memory_limit": locked_memory_limit(),
            "sinks": sinks.iter().map(sink).collect::<Vec<_>>(),
            "cpus": online.iter().map(cpu).collect::<Vec<_>>(),
        })
    }
}

fn kernel_release() -> String {
    uname().map(|names| names.release().to_string_lossy().into_owned()).unwrap_or_default()
}

fn is_root() -> bool {
    std::fs::metadata("/proc/self").is_ok_and(|own| own.uid() == 0)
}

/// In bytes, or `None` if there is none.
fn locked_memory_limit() -> Option<libc::rlim_t> {
    getrlimit(Resource::RLIMIT_MEMLOCK).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY)
}

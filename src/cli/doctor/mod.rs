//! `etmdb doctor`: can this machine trace, and if not, what to do next.
//!
//! After a survey of the machine, the `checks` trace a `program` in a `session`, and make a `comparison` with its known
//! path. `output` shows what they found.

mod checks;
mod comparison;
mod output;
mod program;
mod session;

use std::io::Write;

use anyhow::{bail, ensure};
use etmdb_capture::{Destination, save_bundle};
use etmdb_live::{Board, Cpus, Survey, TraceOptions};

use self::checks::{Check, Finding, Outcome, Subject};
use super::arguments::Doctor;
use super::tell;
use crate::report::{Json, Plain};

/// All that is known of this machine.
#[derive(Default)]
struct Report {
    /// The sink that the user named.
    sink: Option<String>,
    survey: Survey,
    findings: Vec<Finding>,
    /// Why tracing does not work, and the next step.
    problem: Option<String>,
}

/// Returns whether hardware tracing works.
pub fn doctor(out: &mut dyn Write, options: &Doctor) -> anyhow::Result<bool> {
    let destination = options.save.as_deref().map(Destination::for_bundle).transpose()?;
    let mut report = Report { sink: options.sink.clone().flatten(), ..Report::default() };
    report.problem = report.examine().err().map(|error| format!("{error:#}."));

    // The file is wanted even if the reader of the output has gone.
    let saved = destination.map(|destination| report.save(&destination).map(|()| destination.path)).transpose();
    if options.json {
        writeln!(out, "{:#}", Json(report.json()))?;
    } else {
        report.write(out)?;
    }
    out.flush()?;
    if let Some(path) = saved? {
        tell(format_args!("Saved the findings and the trace of each check to {}", Plain(path.display())));
    }
    Ok(report.problem.is_none())
}

impl Report {
    fn examine(&mut self) -> anyhow::Result<()> {
        ensure!(
            Board::IS_POSSIBLE,
            "this is not an Arm machine. `etmdb run PROGRAM` runs an Arm program here in the emulator, under \
             QEMU with a model of ETM, and `etmdb replay` reads trace from a board"
        );
        self.survey.fill(self.sink.as_deref())?;
        let cpus = self.survey.traceable.clone();
        let kept_to = self.survey.obstacles.is_some().then(|| cpus.clone());
        let options = TraceOptions { sink: self.sink.clone(), cpus: kept_to, ..TraceOptions::default() };
        let subject = Subject { launch: &program::launch, options, cpus };
        self.findings = subject.check_paths()?;
        self.findings.extend(Check::ON_ANY_CPU.map(|check| subject.check(check)));
        self.judge()
    }

    /// Fails, with the next step, if any check has.
    fn judge(&self) -> anyhow::Result<()> {
        const REPORT: &str = "report it with the file from `etmdb doctor --save FILE`";
        let (mut cpus, mut names) = (Cpus::default(), Vec::new());
        for finding in self.findings.iter().filter(|finding| matches!(finding.outcome, Outcome::Failed(_))) {
            match finding.check {
                Check::Path(cpu) => cpus.0.extend([cpu]),
                check => names.push(check.name()),
            }
        }
        let forbidden = cpus.and(&self.survey.forbidden);
        if !forbidden.is_empty() {
            bail!(
                "the self-test failed on {}. The firmware forbids non-invasive debug on {}, as TRCAUTHSTATUS shows: use \
                 firmware or fuses that allow it",
                cpus.named(),
                forbidden.named()
            );
        } else if !cpus.is_empty() {
            bail!(
                "the self-test failed on {}. Stop any other tool that traces, and check that the firmware allows \
                 non-invasive debug. If it still fails, {REPORT}",
                cpus.named()
            );
        }
        ensure!(
            names.is_empty(),
            "a simple path is traced, but these checks failed: {}. Please {REPORT}",
            names.join(", ")
        );
        Ok(())
    }

    fn save(&self, destination: &Destination) -> anyhow::Result<()> {
        let recordings = self
            .findings
            .iter()
            .filter_map(|finding| Some((output::member_name(finding.check), finding.recording.as_ref()?)));
        save_bundle(destination, self.json(), &Vec::from_iter(recordings))
    }
}

//! Surveys the machine, runs the checks, and says what the result means.

use anyhow::{bail, ensure};
use etmdb_live::{Board, Cpus, Survey, TraceOptions};

use super::checks::{Check, Checker, Finding, Outcome};
use super::program;

/// All that is known of this machine.
#[derive(Default)]
pub struct Diagnosis {
    /// The sink that the user named.
    pub sink: Option<String>,
    pub survey: Survey,
    pub findings: Vec<Finding>,
    /// Why tracing does not work, and the next step.
    pub problem: Option<String>,
}

impl Diagnosis {
    /// Examines this machine, with the sink that the user named.
    pub fn of_this_machine(sink: Option<String>) -> Self {
        let mut diagnosis = Self { sink, ..Self::default() };
        if let Err(error) = diagnosis.examine() {
            diagnosis.problem = Some(format!("{error:#}."));
        }
        diagnosis
    }

    fn examine(&mut self) -> anyhow::Result<()> {
        ensure!(
            Board::IS_POSSIBLE,
            "this is not an Arm machine. `etmdb run PROGRAM` runs an Arm program here in the emulator, under \
             QEMU with a model of ETM, and `etmdb replay` reads trace from a board"
        );
        self.survey.fill(self.sink.as_deref())?;
        let cpus = self.survey.traceable.clone();
        let kept_to = self.survey.obstacles.is_some().then(|| cpus.clone());
        let options =
            TraceOptions { sink: self.sink.clone(), cpus: kept_to, values_off: true, ..TraceOptions::default() };
        let checker = Checker { launch: &program::launch, options, cpus };
        self.findings = checker.check_paths()?;
        self.findings.extend(Check::ON_ANY_CPU.map(|check| checker.check(check)));
        self.judge()
    }

    /// Fails, with the next step, if any check has.
    fn judge(&self) -> anyhow::Result<()> {
        const REPORT: &str = "report it with the file from `etmdb doctor --save FILE`";
        let mut cpus = Cpus::default();
        let mut names = Vec::new();
        for finding in self.findings.iter().filter(|finding| matches!(finding.outcome, Outcome::Failed(_))) {
            match finding.check {
                Check::Path(cpu) => {
                    cpus.0.insert(cpu);
                }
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
}

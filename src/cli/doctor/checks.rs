//! The checks: each does to the test program what a user would do to theirs, and compares the history with the truth.

use anyhow::Context;
use etmdb_capture::Recording;
use etmdb_core::{Action, Breakpoint, Signal, StopReason, ThreadId};
use etmdb_live::{Cpus, Process, TraceOptions, TraceSetup, affinity, set_affinity};

use super::comparison::Match;
use super::program::{self, InstructionIndex, MULTIPLIER, NAPS, SEED};
use super::session::Session;

/// The buffer of the wrap check. It is small, so that the tail is soon compared.
const WRAP_BUFFER_SIZE: u64 = 64 << 10;
/// The rounds of the wrap check. Each leaves two bytes or more, which overruns the 1 MiB that an ETR has by default.
const WRAP_ROUNDS: u32 = 600_000;

/// A check. Each kind runs in a process of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// A short path on this CPU.
    Path(u32),
    Threads,
    Breakpoint,
    Step,
    Signal,
    Wrap,
}

impl Check {
    pub const ON_ANY_CPU: [Self; 5] = [Self::Threads, Self::Breakpoint, Self::Step, Self::Signal, Self::Wrap];

    pub fn name(self) -> &'static str {
        match self {
            Self::Path(_) => "path",
            Self::Threads => "threads",
            Self::Breakpoint => "breakpoint",
            Self::Step => "step",
            Self::Signal => "signal",
            Self::Wrap => "wrap",
        }
    }

    fn entry(self) -> InstructionIndex {
        match self {
            Self::Path(_) | Self::Breakpoint | Self::Step => program::SHORT_PATH,
            Self::Threads => program::THREADS,
            Self::Signal => program::SIGNALLED,
            Self::Wrap => program::LONG_PATH,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed(Match),
    /// The check does not apply, for this reason.
    Skipped(String),
    Failed(String),
}

/// The outcome of a check, and the evidence.
pub struct Finding {
    pub check: Check,
    pub outcome: Outcome,
    /// How the process was being traced at the end.
    pub setup: Option<TraceSetup>,
    /// What a user would have been warned of.
    pub warnings: Vec<String>,
    pub recording: Option<Recording>,
}

impl Finding {
    fn without_run(check: Check, outcome: Outcome) -> Self {
        Self { check, outcome, setup: None, warnings: Vec::new(), recording: None }
    }
}

/// Runs the checks on one machine.
pub struct Checker<'a> {
    /// Starts the test program, and stops it at this line.
    pub launch: &'a dyn Fn(InstructionIndex) -> anyhow::Result<Box<dyn Process>>,
    pub options: TraceOptions,
    /// The CPUs that can be traced.
    pub cpus: Cpus,
}

impl Checker<'_> {
    /// Runs the short path on each CPU. Fails if tracing cannot start at all.
    pub fn check_paths(&self) -> anyhow::Result<Vec<Finding>> {
        let mut session = Session::start((self.launch)(program::SHORT_PATH)?, &self.options)?;
        Ok(self.cpus.iter().map(|cpu| self.examine(Check::Path(cpu), &mut session)).collect())
    }

    /// Runs one check in a process of its own.
    pub fn check(&self, check: Check) -> Finding {
        if check == Check::Threads && self.cpus.0.len() < 2 {
            let reason = format!("it takes two CPUs, and only {} can be traced", self.cpus.named());
            return Finding::without_run(check, Outcome::Skipped(reason));
        }
        let buffer_size = (check == Check::Wrap).then_some(WRAP_BUFFER_SIZE);
        let options = TraceOptions { buffer_size, ..self.options.clone() };
        match (self.launch)(check.entry()).and_then(|process| Session::start(process, &options)) {
            Ok(mut session) => self.examine(check, &mut session),
            Err(error) => Finding::without_run(check, Outcome::Failed(format!("{error:#}"))),
        }
    }

    fn examine(&self, check: Check, session: &mut Session) -> Finding {
        let result = match check {
            Check::Path(cpu) => path(session, cpu).map(Outcome::Passed),
            Check::Threads => threads(session, &self.cpus).map(Outcome::Passed),
            Check::Breakpoint => breakpoints(session).map(Outcome::Passed),
            Check::Step => steps(session).map(Outcome::Passed),
            Check::Signal => signal(session).map(Outcome::Passed),
            Check::Wrap => wrap(session),
        };
        Finding {
            check,
            outcome: result.unwrap_or_else(|error| Outcome::Failed(format!("{error:#}"))),
            setup: Some(session.setup.clone()),
            warnings: session.process.take_warnings(),
            recording: Some(session.take_recording()),
        }
    }
}

fn path(session: &mut Session, cpu: u32) -> anyhow::Result<Match> {
    set_affinity(session.main_thread(), &Cpus([cpu].into()))?;
    session.jump_to(program::SHORT_PATH)?;
    finish_short_path(session)
}

/// Stops at a return, a conditional branch and a call. A trap there hides a branch that the trace has an atom for.
fn breakpoints(session: &mut Session) -> anyhow::Result<Match> {
    for line in [program::LEAF, program::SHORT_BRANCH, program::SHORT_CALL] {
        run_to(session, line)?;
    }
    finish_short_path(session)
}

/// Steps each kind of instruction in the short path twice.
fn steps(session: &mut Session) -> anyhow::Result<Match> {
    for &line in &program::short_path()[1..10] {
        session.run(Action::Step(None), StopReason::Stepped, line)?;
    }
    finish_short_path(session)
}

fn signal(session: &mut Session) -> anyhow::Result<Match> {
    const SA_RESTORER: u64 = 0x400_0000;
    const SIGSET_SIZE: u64 = 8;
    let (handler, restorer) = (program::address(program::HANDLER).0, program::address(program::RESTORER).0);
    let action = session.store(&[handler, libc::SA_SIGINFO as u64 | SA_RESTORER, restorer, 0, 0])?;
    let pid = session.process.id().into();
    session.set_registers(&[(0, libc::SIGUSR1 as u64), (1, action), (2, 0), (3, SIGSET_SIZE), (5, pid)])?;

    let signal = Signal(libc::SIGUSR1);
    session.run(Action::Continue(None), StopReason::Signal(signal), program::AFTER_KILL)?;
    session.run(Action::Continue(Some(signal)), StopReason::Signal(Signal::TRAP), program::SHORT_END)?;
    session.traced(session.main_thread()).match_whole(&program::signalled_path())
}

fn wrap(session: &mut Session) -> anyhow::Result<Outcome> {
    session.set_registers(&[(5, WRAP_ROUNDS.into()), (6, SEED.into()), (9, MULTIPLIER.into())])?;
    session.finish(program::LONG_END)?;
    let tail = session.traced(session.main_thread()).match_tail(&program::long_path(WRAP_ROUNDS))?;
    let no_tail = "this sink pauses when it is full, and the path ended meanwhile. All that it kept is true";
    Ok(tail.map_or_else(|| Outcome::Skipped(no_tail.into()), Outcome::Passed))
}

/// Runs two threads that nap often, and so keep joining and leaving the sink.
fn threads(session: &mut Session, cpus: &Cpus) -> anyhow::Result<Match> {
    let shared = libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_FILES | libc::CLONE_SIGHAND | libc::CLONE_SYSVSEM;
    let flags = (shared | libc::CLONE_THREAD | libc::CLONE_CHILD_CLEARTID) as u64;
    // These are a nap of 1 ns, and then a word that the child's exit clears.
    let nap = session.store(&[0, 1, 1, 1, 1])?;
    let is_alive = nap + 16;
    session.set_registers(&[(0, flags), (1, 0), (2, 1), (3, 0), (4, is_alive)])?;
    session.set_registers(&[(6, SEED.into()), (9, MULTIPLIER.into()), (10, NAPS.into()), (11, nap)])?;
    run_to(session, program::AFTER_CLONE)?;

    let parent = session.main_thread();
    let mut ids = session.process.threads().into_iter().map(|thread| thread.id);
    let child: ThreadId = ids.find(|&id| id != parent).context("the second thread did not start")?;
    // In exact mode they are both pinned to one CPU by now, and must stay there.
    let allowed = affinity(parent).unwrap_or_default().and(cpus);
    if allowed.0.len() > 1 {
        for (thread, cpu) in [parent, child].into_iter().zip(allowed.iter()) {
            set_affinity(thread, &Cpus([cpu].into()))?;
        }
    }
    session.finish(program::THREADS_END)?;

    let first = session.traced(parent).match_whole(&program::thread_path(child.0)).context("in the first thread")?;
    let second = session.traced(child).match_whole(&program::thread_path(0)).context("in the second thread")?;
    Ok(Match { instructions: first.instructions + second.instructions, overflows: first.overflows + second.overflows })
}

fn run_to(session: &mut Session, line: InstructionIndex) -> anyhow::Result<()> {
    let breakpoint = Breakpoint::Software { address: program::address(line).0, length: 4 };
    session.process.insert_breakpoint(breakpoint)?;
    session.run(Action::Continue(None), StopReason::SoftwareBreakpoint, line)?;
    Ok(session.process.remove_breakpoint(breakpoint)?)
}

fn finish_short_path(session: &mut Session) -> anyhow::Result<Match> {
    session.finish(program::SHORT_END)?;
    session.traced(session.main_thread()).match_whole(&program::short_path())
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use etmdb_capture::Class;
    use etmdb_live::Emulator;
    use tempfile::TempDir;

    use super::*;

    /// This is the only trace of the A32 program, since no guest traces 32-bit code as it runs.
    #[test]
    fn both_programs_take_the_known_paths_in_the_emulator() {
        let directory = TempDir::new().unwrap();
        for class in [Class::AArch64, Class::Arm] {
            let launch = |entry| -> anyhow::Result<Box<dyn Process>> {
                let path = directory.path().join(format!("{class:?}-{entry}"));
                fs::write(&path, program::file(class, entry))?;
                fs::set_permissions(&path, Permissions::from_mode(0o700))?;
                Ok(Box::new(Emulator::launch(path.as_os_str(), &[], None, false)?))
            };
            // With values, the emulator's sink would be drained, and never wrap.
            let options = TraceOptions { values_off: true, ..TraceOptions::default() };
            // No machine has these CPUs, so the threads' affinity is left alone.
            let checker = Checker { launch: &launch, options, cpus: Cpus([9000, 9001].into()) };
            for check in Check::ON_ANY_CPU {
                let outcome = checker.check(check).outcome;
                assert!(matches!(outcome, Outcome::Passed(_)), "{class:?}, {check:?}: {outcome:?}");
            }
        }
    }
}

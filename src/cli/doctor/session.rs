//! One run of the test program, driven and decoded as for GDB.

use std::time::Duration;

use anyhow::{Context, ensure};
use etmdb_capture::{Journal, Recording};
use etmdb_core::{Action, Address, Register, Signal, Stop, StopReason, ThreadId};
use etmdb_history::{Attribution, Histories};
use etmdb_live::{Process, TraceOptions, TraceSetup};

use super::comparison::Traced;
use super::program::{self, InstructionIndex};
use crate::inferior::{recording_of, take_entries};

/// How long a run may take. It serves only to turn a hang into a failure.
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// The test program while it is traced, with the history of its runs.
pub struct Session {
    pub process: Box<dyn Process>,
    pub setup: TraceSetup,
    histories: Histories,
    /// All that the histories were given, with the trace that a wrap has made them drop.
    journal: Journal,
    last_stop: Stop,
}

impl Session {
    pub fn start(mut process: Box<dyn Process>, options: &TraceOptions) -> anyhow::Result<Self> {
        let setup = process.start_trace(options)?;
        let last_stop = Stop { thread: ThreadId(process.id()), reason: StopReason::Stepped };
        let histories = Histories::new(Attribution::ByContext);
        Ok(Self { process, setup, histories, journal: Journal::default(), last_stop })
    }

    pub fn main_thread(&self) -> ThreadId {
        ThreadId(self.process.id())
    }

    /// Sets the main thread's general registers, by their numbers.
    pub fn set_registers(&mut self, values: &[(u16, u64)]) -> anyhow::Result<()> {
        for &(number, value) in values {
            self.process.write_register(self.main_thread(), Register(number), value.into())?;
        }
        Ok(())
    }

    pub fn jump_to(&mut self, line: InstructionIndex) -> anyhow::Result<()> {
        self.set_registers(&[(self.process.architecture().pc().0, program::address(line).0)])
    }

    /// Writes words of the program's size just above its stack pointer, and returns their address. The program has
    /// no use for its arguments, which are there.
    pub fn store(&mut self, words: &[u64]) -> anyhow::Result<u64> {
        let architecture = self.process.architecture();
        let size = architecture.pointer_size();
        let address = self.register(self.main_thread(), architecture.sp())?;
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes().into_iter().take(size)).collect();
        self.process.write_memory(address, &bytes)?;
        Ok(address.0)
    }

    /// Resumes the process, with an action for the main thread, and fails unless it stops at `line` for `reason`.
    pub fn run(&mut self, action: Action, reason: StopReason, line: InstructionIndex) -> anyhow::Result<()> {
        self.process.resume(&[(self.main_thread(), action)], true)?;
        let stop = self.process.wait(TIME_LIMIT)?;
        if stop.is_none() {
            // The trace may show why.
            self.process.interrupt()?;
        }
        self.last_stop = match stop {
            Some(stop) => stop,
            None => self.process.wait(TIME_LIMIT)?.context("the test program cannot be stopped")?,
        };
        for entry in take_entries(&mut *self.process, Some(&mut self.setup)) {
            self.journal.entries.push(entry.clone());
            self.histories.apply(entry);
        }
        ensure!(stop.is_some(), "the test program did not stop in {} seconds", TIME_LIMIT.as_secs());

        let Stop { thread, reason: actual } = self.last_stop;
        ensure!(actual == reason, "the test program stopped with {actual:?}, and not with {reason:?}");
        let (pc, expected) = (self.register(thread, self.process.architecture().pc())?, program::address(line));
        ensure!(pc == expected, "the test program stopped at {pc}, and not at {expected}");
        Ok(())
    }

    /// Runs to the trap at the end of a path.
    pub fn finish(&mut self, end: InstructionIndex) -> anyhow::Result<()> {
        self.run(Action::Continue(None), StopReason::Signal(Signal::TRAP), end)
    }

    pub fn traced(&mut self, thread: ThreadId) -> Traced {
        Traced::of(self.histories.thread(thread))
    }

    /// Returns a recording of the runs since the last call, and forgets them. It has no core, and so no environment.
    pub fn take_recording(&mut self) -> Recording {
        self.histories = Histories::new(Attribution::ByContext);
        let journal = std::mem::take(&mut self.journal);
        recording_of(&mut *self.process, &self.setup, &journal, self.last_stop, false)
    }

    fn register(&mut self, thread: ThreadId, register: Register) -> anyhow::Result<Address> {
        Ok(Address(self.process.registers(thread)?.get_u64(register).context("a register cannot be read")?))
    }
}

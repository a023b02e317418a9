//! Runs a workload in the emulator, and dumps the process at moments of which the journal has no copy.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use etmdb_capture::{Destination, Entry, InstructionNumbers, ProcessFacts, ProcessState, Recording};
use etmdb_core::aarch64::PC;
use etmdb_core::{Action, Address, Signal, Stop, StopReason, ThreadId};
use etmdb_history::{Attribution, Cursor, Histories, History, Position};
use etmdb_live::{Control, Copier, Emulator, EpochLength, ProcessInfo, TraceOptions, Tracing};

use super::workloads::Workload;
use crate::Evidence;

const TIME_LIMIT: Duration = Duration::from_secs(600);
/// The length that the `etmdb` program gives an epoch by default.
const EPOCH: EpochLength =
    EpochLength { instructions: EpochLength::INSTRUCTIONS, duration: Duration::ZERO, bytes: 128 << 20 };
const SIGTERM: Signal = Signal(15);
const SVC: u32 = 0xd400_0001;

/// All the registers and memory of the process at one moment.
pub struct Dump {
    pub at: InstructionNumbers,
    pub state: Arc<ProcessState>,
    /// The bits of its cpsr that the kernel may show set, though the core does not have them.
    pub false_cpsr_bits: u64,
}

/// A process that has run to its end.
pub struct Run {
    process: Emulator,
    end: Stop,
    pub histories: Histories,
    pub dumps: Vec<Dump>,
}

impl Run {
    /// Runs a workload in `directory`, and takes a dump about every `spacing` instructions.
    pub fn new(mut workload: Workload, sysroot: &Path, directory: &Path, spacing: u64) -> Self {
        let mut process = launch(&workload, sysroot, directory);
        let (auxv, system_registers) = (process.auxv().unwrap(), process.system_registers());
        let mut recorder = Recorder::new(process);

        let mut client = workload.client.take().map(thread::spawn);
        let (mut copier, mut dumps, mut action) = (Copier::default(), Vec::new(), None);
        let (start, mut pause, mut last_dump) = (Instant::now(), Duration::from_millis(1), 0);
        let end = loop {
            assert!(start.elapsed() < TIME_LIMIT, "the program did not end");
            let before = instructions(&recorder.histories);
            let stop = recorder.run_for(pause, action.take().as_slice());
            let Recorder { process, histories, .. } = &mut recorder;
            if stop.reason != StopReason::Signal(Signal::INT) {
                break stop;
            }

            // Stops come more often than dumps, since some are in system calls.
            let now = instructions(histories);
            pause = if now - before < spacing / 3 { pause * 5 / 4 } else { pause / 2 };
            pause = pause.max(Duration::from_micros(200));
            let history = histories.get(stop.thread).unwrap();
            if now - last_dump >= spacing * 3 / 4 && !follows_system_call(history, history.end()) {
                dumps.push(Dump {
                    at: histories.ends(),
                    state: copier.copy(process, usize::MAX).0.into(),
                    false_cpsr_bits: 0,
                });
                last_dump = now;
            }
            if let Some(finished) = client.take_if(|client| client.is_finished()) {
                finished.join().expect("the client failed");
                action = Some((ThreadId(process.id()), Action::Continue(Some(SIGTERM))));
                // The server may act on it only when a wait times out, and each stop starts that wait again.
                pause = TIME_LIMIT;
            }
        };
        let Recorder { mut process, mut histories, .. } = recorder;
        let errors = fs::read_to_string(directory.join("stderr")).unwrap();
        assert_eq!(end.reason, StopReason::Exited(workload.status), "{errors}{:?}", process.take_warnings());
        assert!(client.is_none(), "the server ended before its client: {errors}");
        histories.set_facts(ProcessFacts { auxv, system_registers, unstable: process.unstable_memory() });
        Self { process, end, histories, dumps }
    }

    /// Returns the evidence that a live session has.
    pub fn evidence(&self) -> Evidence {
        Evidence { is_process: true, ..Evidence::of_journal(&self.histories, None) }
    }

    /// Saves the journal as a recording.
    pub fn save(&mut self, path: &Path) {
        let threads = self.process.exited_threads().iter();
        let recording = Recording {
            thread_names: threads.map(|thread| (thread.id, thread.name.clone())).collect(),
            journal: self.histories.journal().clone(),
            source: "the emulator".into(),
            pid: self.process.id(),
            program: self.process.executable(),
            libraries: Vec::new(),
            end: Some(self.end),
            core: None,
            core_memory: None,
            kept_from_cores: self.process.kept_from_cores(),
        };
        let shortfall = recording.save(&Destination::new(path).unwrap(), &mut |_, _| 0, &mut |_| Ok(())).unwrap();
        assert!(shortfall.is_none(), "there is no room for the whole recording");
    }
}

/// Returns the number of instructions in all the histories.
pub fn instructions(histories: &Histories) -> u64 {
    histories.ends().values().sum()
}

/// Whether a position is straight after a system call. A thread that stops there may still be waiting for the result.
///
/// A call that is to be started again does not count.
pub fn follows_system_call(history: &History, position: Position) -> bool {
    if position <= history.first() {
        return false;
    }
    let mut cursor = Cursor::default();
    let last = cursor.instruction(history, position - 1).unwrap();
    last.space.word(last.address) == Some(SVC) && cursor.pc(history, position) != Some(last.address)
}

fn launch(workload: &Workload, sysroot: &Path, directory: &Path) -> Emulator {
    let configure = |qemu: &mut Command| {
        qemu.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", directory).current_dir(directory);
        qemu.envs([
            ("PYTHONHASHSEED", "0"),
            ("PERL_HASH_SEED", "0"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GOMAXPROCS", "2"),
        ]);
        let [output, errors] = ["stdout", "stderr"].map(|name| File::create(directory.join(name)).unwrap());
        qemu.stdin(Stdio::null()).stdout(output).stderr(errors);
    };
    let arguments: Vec<_> = workload.arguments.iter().map(OsString::from).collect();
    let program = workload.program(sysroot);
    let mut process = Emulator::launch_under(configure, program.as_os_str(), &arguments, Some(sysroot), false).unwrap();
    process.start_trace(&TraceOptions::default()).unwrap();
    process.pass_signals(&(1..=64).map(Signal).filter(|&signal| signal != Signal::INT).collect::<Vec<_>>());
    process
}

/// Fills the journal of a process, as `etmdb record` does. It takes snapshots between epochs, and none at stops.
struct Recorder {
    process: Emulator,
    histories: Histories,
    copier: Copier,
}

impl Recorder {
    fn new(process: Emulator) -> Self {
        let mut recorder =
            Self { process, histories: Histories::new(Attribution::ByContext), copier: Copier::default() };
        recorder.begin_epoch();
        recorder
    }

    /// Runs the process, and interrupts it after `pause` unless it ends first.
    fn run_for(&mut self, pause: Duration, actions: &[(ThreadId, Action)]) -> Stop {
        self.process.resume(actions, true).unwrap();
        let stop = self.wait(pause).unwrap_or_else(|| {
            self.process.interrupt().unwrap();
            self.wait(TIME_LIMIT).expect("the program did not stop")
        });
        self.take_entries();
        for thread in self.process.threads().into_iter().map(|thread| thread.id) {
            let pc = Address(self.process.registers(thread).unwrap().get_u64(PC).unwrap());
            self.histories.apply(Entry::Stop { thread, pc, code: self.process.code() });
        }
        stop
    }

    fn wait(&mut self, timeout: Duration) -> Option<Stop> {
        let start = Instant::now();
        loop {
            let stop = self.process.wait(timeout.saturating_sub(start.elapsed())).unwrap();
            if stop.is_some() || !self.process.is_between_epochs() {
                return stop;
            }
            self.take_entries();
            self.begin_epoch();
        }
    }

    fn take_entries(&mut self) {
        for entry in self.process.take_trace().into_iter().chain(self.process.take_syscalls()) {
            self.histories.apply(entry);
        }
    }

    fn begin_epoch(&mut self) {
        let (state, bytes) = self.copier.copy(&mut self.process, usize::MAX);
        self.histories.apply(Entry::snapshot(state, bytes));
        self.process.begin_epoch(EPOCH);
    }
}

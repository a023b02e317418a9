//! Tests that need the chunks themselves. `ETMDB_QEMU` chooses the QEMU that they run under.

mod aarch32;
mod control;
mod epochs;
mod kernel_log;
mod opencsd;
mod oracles;
pub mod past;
mod written_pages;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use etmdb_core::{Action, Address, Breakpoint, Stop, StopReason, ThreadId};
use etmdb_decode::Chunk;
use tempfile::TempDir;

use super::Emulator;
use super::qemu::Qemu;
use super::target::{self, Target};
use crate::{Control, ProcessInfo, TraceOptions, Tracing};

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// A file built from tests/programs/emulator.
struct Built {
    path: PathBuf,
    directory: TempDir,
    target: &'static Target,
}

/// For 32-bit Arm if the first flag names one of its instruction sets.
fn build(source: &str, flags: &[&str]) -> Built {
    let target = if let ["-marm" | "-mthumb", ..] = flags { &target::ARM } else { &target::AARCH64 };
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("program");
    let compiler = &format!("{}-{}", target.triple, if source.ends_with(".cpp") { "g++" } else { "gcc" });
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/programs/emulator").join(source);
    let status = Command::new(compiler).arg(source).args(flags).arg("-o").arg(&path).status().expect(compiler);
    assert!(status.success());
    Built { path, directory, target }
}

/// Gives the guest an address space of its own. Otherwise the host's mappings move the libraries, and the
/// loader's path depends on where they land.
fn repeatable(qemu: &mut Command) {
    // A 32-bit guest always has.
    if qemu.get_program() != Qemu::command(&target::ARM).get_program() {
        qemu.args(["-R", "4G"]);
    }
}

/// An emulator that is recording, and the chunks that it has made.
struct Session {
    process: Emulator,
    chunks: Vec<Chunk>,
    /// The start of a warning that is still to come. Any other fails the test.
    warning: Option<&'static str>,
}

impl Session {
    fn start(program: &Built, args: &[OsString]) -> Self {
        Self::start_under(|_| {}, program, args, false)
    }

    fn start_under(qemu: impl FnOnce(&mut Command), program: &Built, args: &[OsString], return_stack: bool) -> Self {
        let mut process = Emulator::launch_under(qemu, program.path.as_os_str(), args, None, true).unwrap();
        process.return_stack = return_stack;
        process.start_trace(&TraceOptions { buffer_size: Some(64 << 20), ..Default::default() }).unwrap();
        Self { process, chunks: Vec::new(), warning: None }
    }

    fn main_thread(&self) -> ThreadId {
        ThreadId(self.process.id())
    }

    fn symbol(&mut self, name: &str) -> Address {
        let code = self.process.code();
        let program = &code.modules()[0];
        Address(program.image.symbol_address(name).unwrap() & !1) + program.bias
    }

    fn pc(&mut self, thread: ThreadId) -> Address {
        Address(self.process.registers(thread).unwrap().get_u64(self.process.architecture().pc()).unwrap())
    }

    fn wait(&mut self) -> Stop {
        let start = Instant::now();
        loop {
            if let Some(stop) = self.process.wait(Duration::from_millis(50)).unwrap() {
                self.chunks.extend(self.process.guest.scheduler.recorder.take());
                for warning in self.process.take_warnings() {
                    assert!(self.warning.take().is_some_and(|start| warning.starts_with(start)), "{warning}");
                }
                return stop;
            }
            assert!(start.elapsed() < TIME_LIMIT, "the program did not stop");
        }
    }

    fn resume(&mut self, actions: &[(ThreadId, Action)], others_continue: bool) -> Stop {
        self.process.resume(actions, others_continue).unwrap();
        self.wait()
    }

    /// Runs to a successful exit as a debugger would, passing on signals and stepping over `breakpoint`. Returns the
    /// stops.
    fn finish(&mut self, breakpoint: Option<Address>, mut at_stop: impl FnMut(&mut Self, Stop)) -> Vec<Stop> {
        let breakpoint = breakpoint.map(software);
        let mut stops = Vec::new();
        let mut action = None;
        loop {
            if let Some(breakpoint) = breakpoint {
                self.process.insert_breakpoint(breakpoint).unwrap();
            }
            let stop = self.resume(action.take().as_slice(), true);
            if stop.reason == StopReason::Exited(0) {
                return stops;
            }
            at_stop(self, stop);
            stops.push(stop);
            match stop.reason {
                StopReason::Signal(signal) => action = Some((stop.thread, Action::Continue(Some(signal)))),
                StopReason::SoftwareBreakpoint => {
                    self.process.remove_breakpoint(breakpoint.unwrap()).unwrap();
                    self.step_over(stop.thread, &mut action);
                }
                other => panic!("the program stopped with {other:?}"),
            }
        }
    }

    /// A signal that comes first is held back until the step is done.
    fn step_over(&mut self, thread: ThreadId, action: &mut Option<(ThreadId, Action)>) {
        loop {
            let stop = self.resume(&[(thread, Action::Step(None))], false);
            assert_eq!(stop.thread, thread);
            match stop.reason {
                StopReason::Stepped => return,
                StopReason::Signal(signal) => *action = Some((thread, Action::Continue(Some(signal)))),
                other => panic!("the step ended with {other:?}"),
            }
        }
    }
}

fn software(address: Address) -> Breakpoint {
    Breakpoint::Software { address: address.0, length: 4 }
}

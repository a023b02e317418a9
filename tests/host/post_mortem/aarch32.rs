//! Replays of 32-bit programs. QEMU logs every instruction of a run, and that log is put into a perf.data as ETMv3.

#[path = "../../support/etm3.rs"]
mod etm3;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use self::etm3::{LOG_STEPS, Module, Step, encode};
use super::model::{PerfData, words};
use crate::cross::source;
use crate::harness::Server;
use crate::support::gdb::Gdb;
use crate::support::{quoted, run, succeed};

const SYSROOT: &str = "/usr/arm-linux-gnueabihf";

struct Run {
    directory: TempDir,
    steps: Vec<Step>,
}

impl Run {
    /// Runs a program under QEMU, and keeps the trace from instruction `skip` after the call of `begin`.
    fn new(name: &str, flags: &[&str], skip: usize) -> Self {
        let directory = TempDir::new().unwrap();
        let program = directory.path().join("program");
        let mut gcc = Command::new("arm-linux-gnueabihf-gcc");
        succeed(gcc.arg("-g").args(flags).arg("-o").args([&program, &source(name), &source("modules.c")]));

        let script =
            format!("ulimit -c unlimited; echo $$; {LOG_STEPS} exec qemu-arm -L {SYSROOT} -D log {}", quoted(&program));
        let mut shell = Command::new("sh");
        shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(&directory);
        let printed = run(shell.args(["-c", &script])).stdout;
        let (pid, modules) = printed.split_once('\n').unwrap();
        let modules = modules.lines().filter_map(|line| {
            let (bias, name) = line.split_once(' ').unwrap();
            let path = if name.is_empty() { program.clone() } else { Path::new(SYSROOT).join(name.strip_prefix('/')?) };
            Some((Module::new(&path, u32::from_str_radix(bias, 16).unwrap()), path))
        });
        let (modules, files): (Vec<_>, Vec<_>) = modules.unzip();

        let mut steps = Step::all(&fs::read_to_string(directory.path().join("log")).unwrap());
        let symbols = succeed(Command::new("arm-linux-gnueabihf-nm").arg(&program));
        let begin = u32::from_str_radix(&symbols.lines().find(|line| line.ends_with(" begin")).unwrap()[..8], 16);
        let begin = begin.unwrap() + if flags.contains(&"-static") { 0 } else { modules[0].start };
        steps.drain(..steps.iter().position(|step| step.pc() == begin).unwrap() + skip);
        write_perf_data(&directory.path().join("perf.data"), pid.parse().unwrap(), &steps, &modules, &files);
        Self { directory, steps }
    }

    fn replay(&self, core: &Path) -> Server {
        Server::start("replay", |command| {
            command.arg(self.directory.path().join("perf.data")).args(["--sysroot", "/"]);
            command.arg("--core").arg(core)
        })
    }
}

fn write_perf_data(path: &Path, pid: u32, steps: &[Step], modules: &[Module], files: &[PathBuf]) {
    const MMAP: u32 = 1;
    const ITRACE_START: u32 = 12;
    const AUX: u32 = 11;
    let mut data = PerfData::with_tracers(1, &[vec![0x3030_3030_3030_3030, 0, 4, 0, 0x10, 0x3440_08f2, 0x410c_f250]]);
    data.per_thread = true;
    let ids = u64::from(pid) << 32 | u64::from(pid);
    let mut event = |kind, body: &[u8]| data.record(kind, 2, &[body, &words(&[ids, 1, 0, 1])].concat());
    for (Module { start, code }, file) in modules.iter().zip(files) {
        let mut name = file.to_str().unwrap().as_bytes().to_vec();
        name.resize((name.len() + 1).next_multiple_of(8), 0);
        event(MMAP, &[words(&[ids, (*start).into(), code.len().next_multiple_of(4096) as u64, 0]), name].concat());
    }
    let frames = super::perf::frames(0x10, &encode(steps, modules));
    event(ITRACE_START, &words(&[ids]));
    event(AUX, &words(&[0, frames.len() as u64, 0]));
    data.payload(pid, 0, 0, &frames);
    data.write(path);
}

/// Returns the value of each of these registers, or `None` where it is unavailable.
fn registers<const N: usize>(gdb: &mut Gdb, names: [&str; N]) -> [Option<u32>; N] {
    let answer = gdb.run(&format!("info registers {}", names.join(" ")));
    let value = |line: &str| match line.split_whitespace().nth(1).unwrap() {
        "<unavailable>" => None,
        number => Some(u32::from_str_radix(&number[2..], 16).unwrap()),
    };
    answer.lines().map(value).collect::<Vec<_>>().try_into().unwrap()
}

#[test]
fn a_core_gives_the_past_its_real_registers() {
    for flags in [["-mthumb", "-O0", "-static"], ["-marm", "-O2", "-static"], ["-mthumb", "-O2", "-pie"]] {
        // The trace starts below main, which only the core then shows.
        let run = Run::new("nested_crash.c", &flags, 25);
        let mut files = run.directory.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let core = files.find(|path| path.to_str().unwrap().ends_with(".core")).expect("QEMU wrote no core");
        let mut gdb = run.replay(&core).debug();
        gdb.expect("bt", &["#0 ", "on_signal (number=", "<signal handler called>"]);
        gdb.expect("print nowhere", &[" 0x0\n"]);

        let steps = (run.steps.len() - 1).min(1500);
        let mut real_sps = 0;
        for step in run.steps.iter().rev().skip(1).take(steps) {
            gdb.run("reverse-stepi");
            let status = gdb.run("monitor info record");
            let [pc, cpsr, sp, lr, r7, r11] = registers(&mut gdb, ["pc", "cpsr", "sp", "lr", "r7", "r11"]);
            assert_eq!((pc, cpsr), (Some(step.pc()), Some(u32::from(step.thumb) << 5)), "{flags:?}");
            for (value, name, number) in [(sp, "sp", 13), (lr, "lr", 14), (r7, "r7", 7), (r11, "r11", 11)] {
                let excuse = status.lines().find(|line| line.starts_with(&format!("{name} is artificial")));
                if let Some((_, real)) = excuse.and_then(|line| line.split_once("is really ")) {
                    assert_eq!(real, format!("{:#x}.", step.registers[number]), "{flags:?}, {name}");
                }
                let is_as_expected = excuse.is_some_and(|line| line.contains("GDB expects"));
                // Artificial stack addresses start with 0x0a.
                let claimed = value.filter(|value| value >> 24 != 0x0a && (!is_as_expected || number == 14));
                assert!(claimed.is_none_or(|value| value == step.registers[number]), "{flags:?}, r{number}");
                real_sps += usize::from(number == 13 && claimed.is_some());
            }
        }
        assert!(real_sps > 50, "{flags:?}: sp is real at only {real_sps} of {steps} instructions");
    }
}

//! Replays of 32-bit programs. QEMU logs every instruction of a run, and that log is put into a perf.data as ETMv3.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use object::{Object, ObjectSegment};
use tempfile::TempDir;

use super::model::{PerfData, words};
use crate::backtraces::{HELPERS, Point, judge, live_points};
use crate::cross::source;
use crate::harness::{Server, have_gdb, need, tool};
use crate::support::{assert_in_order, gdb, run, succeed};

const SYSROOT: &str = "/usr/arm-linux-gnueabihf";

/// The registers before one instruction.
struct Step {
    registers: [u32; 16],
    thumb: bool,
    faults: bool,
}

impl Step {
    fn all(log: &str) -> Vec<Self> {
        let (mut steps, mut registers) = (Vec::<Self>::new(), [0; 16]);
        for line in log.lines() {
            if line.contains("--- SIGSEGV") {
                steps.last_mut().unwrap().faults = true;
            } else if line.starts_with("PSR=") {
                steps.push(Self { registers, thumb: line.contains(" T "), faults: false });
            }
            for (number, value) in line.split(' ').filter_map(|word| word.strip_prefix('R')?.split_once('=')) {
                registers[number.parse::<usize>().unwrap()] = u32::from_str_radix(value, 16).unwrap();
            }
        }
        steps
    }

    fn pc(&self) -> u32 {
        self.registers[15]
    }
}

/// A file, and where its first segment, which holds the code, is.
struct Module {
    path: PathBuf,
    start: u32,
    code: Vec<u8>,
}

/// A full branch address packet.
fn branch(address: u32, thumb: bool) -> [u8; 5] {
    let bits = if thumb { address >> 1 | 1 << 31 } else { address >> 2 | 1 << 30 };
    [bits << 1 | 0x81, bits >> 6 | 0x80, bits >> 13 | 0x80, bits >> 20 | 0x80, bits >> 27].map(|byte| byte as u8)
}

/// User-only trace from a tracer that broadcasts every branch. It needs to know nothing of branch instructions.
fn encode(steps: &[Step], modules: &[Module]) -> Vec<u8> {
    const EXECUTED: u8 = 0x84;
    const FAILED_CONDITION: u8 = 0xc0;
    let (mut trace, mut is_on) = (vec![0, 0, 0, 0, 0, 0x80], false);
    for (index, step) in steps.iter().enumerate() {
        if !std::mem::replace(&mut is_on, true) {
            trace.extend([0x08, 0x29].into_iter().chain((step.pc() | u32::from(step.thumb)).to_le_bytes()));
        }
        let code = modules.iter().find_map(|module| module.code.get(step.pc().checked_sub(module.start)? as usize..));
        let code = code.unwrap_or_else(|| panic!("no code at {:#x}", step.pc()));
        let is_svc = if step.thumb { code[1] == 0xdf } else { code[3] == 0xef };
        let size = if step.thumb && code[1] < 0xe8 { 2 } else { 4 };
        match steps.get(index + 1) {
            _ if step.faults || is_svc => {
                let (vector, information) = if step.faults { (0x10, 0x20 | 12 << 1 | 1) } else { (0x08, 10 << 1 | 1) };
                let [a, b, c, d, last] = branch(0xffff_0000 + vector, false);
                trace.extend([EXECUTED, a, b, c, d, last | 0x40, information]);
                is_on = false;
            }
            Some(next) if next.pc() != step.pc() + size || next.thumb != step.thumb => {
                trace.extend([EXECUTED].into_iter().chain(branch(next.pc(), next.thumb)));
            }
            _ => trace.push(FAILED_CONDITION),
        }
    }
    trace
}

struct Run {
    directory: TempDir,
    program: PathBuf,
    steps: Vec<Step>,
}

fn qemu() -> Command {
    let mut qemu = Command::new("qemu-arm");
    qemu.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    qemu
}

impl Run {
    /// Keeps the trace from instruction `skip` after the call of `begin`, or all of it.
    fn new(name: &str, flags: &[&str], skip: Option<usize>) -> Option<Self> {
        have_gdb().and(tool("qemu-arm")).and(tool("arm-linux-gnueabihf-gcc"))?;
        let directory = TempDir::new().unwrap();
        let (program, bare) = (directory.path().join("program"), directory.path().join("bare.o"));
        let gcc = || Command::new("arm-linux-gnueabihf-gcc");
        succeed(gcc().args(flags).args(["-c", "-g0", "-o"]).arg(&bare).arg(source("bare.c")));
        succeed(gcc().arg("-g").args(flags).arg("-o").args([&program, &bare, &source(name), &source("modules.c")]));

        // QEMU 8.1 renamed the variable that makes each instruction a block.
        let script = format!(
            "ulimit -c unlimited; echo $$; QEMU_SINGLESTEP=1 QEMU_ONE_INSN_PER_TB=1 \
             exec qemu-arm -L {SYSROOT} -d cpu,nochain,strace -D log {}",
            program.display()
        );
        let mut shell = Command::new("sh");
        shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).current_dir(&directory);
        let printed = run(shell.args(["-c", &script])).stdout;
        let (pid, modules) = printed.split_once('\n').unwrap();
        let modules = modules.lines().filter_map(|line| {
            let (bias, name) = line.split_once(' ').unwrap();
            let path = if name.is_empty() { program.clone() } else { Path::new(SYSROOT).join(name.strip_prefix('/')?) };
            let bytes = fs::read(&path).unwrap();
            let file = object::File::parse(&*bytes).unwrap();
            let first = file.segments().next().unwrap();
            let start = u32::from_str_radix(bias, 16).unwrap() + first.address() as u32;
            Some(Module { path, start, code: first.data().unwrap().into() })
        });
        let modules: Vec<Module> = modules.collect();

        let mut steps = Step::all(&fs::read_to_string(directory.path().join("log")).unwrap());
        if let Some(skip) = skip {
            let symbols = succeed(Command::new("arm-linux-gnueabihf-nm").arg(&program));
            let begin = u32::from_str_radix(&symbols.lines().find(|line| line.ends_with(" begin")).unwrap()[..8], 16);
            let begin = begin.unwrap() + if flags.contains(&"-static") { 0 } else { modules[0].start };
            steps.drain(..steps.iter().position(|step| step.pc() == begin).unwrap() + skip);
        }
        write_perf_data(&directory.path().join("perf.data"), pid.parse().unwrap(), &steps, &modules);
        Some(Self { directory, program, steps })
    }

    fn replay(&self, core: Option<&Path>) -> Server {
        Server::start("replay", |command| {
            command.arg(self.directory.path().join("perf.data")).args(["--sysroot", "/"]);
            command.args(core.iter().flat_map(|core| [Path::new("--core"), core]))
        })
    }
}

fn write_perf_data(path: &Path, pid: u32, steps: &[Step], modules: &[Module]) {
    const MMAP: u32 = 1;
    const ITRACE_START: u32 = 12;
    const AUX: u32 = 11;
    let mut data = PerfData::with_tracers(1, &[vec![0x3030_3030_3030_3030, 0, 4, 0, 0x10, 0x3440_08f2, 0x410c_f250]]);
    data.per_thread = true;
    let ids = u64::from(pid) << 32 | u64::from(pid);
    let mut event = |kind, body: &[u8]| data.record(kind, 2, &[body, &words(&[ids, 1, 0, 1])].concat());
    for Module { path, start, code } in modules {
        let mut name = path.to_str().unwrap().as_bytes().to_vec();
        name.resize((name.len() + 1).next_multiple_of(8), 0);
        event(MMAP, &[words(&[ids, (*start).into(), code.len().next_multiple_of(4096) as u64, 0]), name].concat());
    }
    let frames = super::perf::frames(0x10, &encode(steps, modules));
    event(ITRACE_START, &words(&[ids]));
    event(AUX, &words(&[0, frames.len() as u64, 0]));
    data.payload(pid, 0, 0, &frames);
    data.write(path);
}

/// Why the two differ, where either live GDB is wrong or etmdb's backtrace is right as far as it goes.
fn explain(live: &Point, past: &Point) -> Option<&'static str> {
    let known = past.frames.split(|frame| frame == "??:0xafff000").next().unwrap();
    let stops_early = live.frames.starts_with(known);
    let in_any =
        |names: &[&str]| live.functions().iter().any(|function| names.iter().any(|name| function.contains(name)));
    if live.frames[0] != past.frames[0] {
        None
    } else if !live.reaches_main() && (past.reaches_main() || stops_early) {
        Some("live GDB does not reach main")
    } else if past.frames[0].contains(":0x") && past.frames.get(2..) == live.frames.get(1..) {
        Some("live GDB skips the caller in a prologue or an epilogue that no table describes")
    } else if stops_early && in_any(&["produce", "consume", "yield", "longjmp"]) {
        Some("etmdb stops early in a coroutine or in longjmp")
    } else if stops_early && known.len() == 1 && past.frames.len() == 2 && known[0].contains(":0x") {
        Some("etmdb calls the caller unknown, in code that has no table and that it cannot follow")
    } else {
        None
    }
}

fn compare(name: &str, flags: &[&str], has_script: bool) {
    let run = need!(Run::new(name, flags, None));
    let transcript = run.replay(None).gdb(&[
        if has_script { gdb::LOAD_SCRIPT } else { "echo" },
        HELPERS,
        "tbreak *done",
        "reverse-continue",
        "python set_points(choose_points(False))",
        "break *begin",
        "reverse-continue",
    ]);
    let live = |addresses: &str| live_points(qemu(), SYSROOT, &run.program, &[], addresses);
    judge(&format!("{name} {}", flags.join(" ")), &transcript, live, explain);
}

#[test]
fn backtraces_of_arm_builds() {
    compare("calls.c", &["-marm", "-O0", "-static"], false);
    compare("calls.c", &["-marm", "-O2", "-pie", "-Wl,-z,now"], true);
}

#[test]
fn backtraces_of_thumb_builds() {
    compare("calls.c", &["-mthumb", "-O0", "-pie", "-Wl,-z,now"], false);
    compare("calls.c", &["-mthumb", "-O2", "-static"], false);
}

#[test]
fn backtraces_from_exidx_alone() {
    compare("calls.c", &["-mthumb", "-O2", "-static", "-g0", "-funwind-tables"], false);
    compare("calls.c", &["-marm", "-O0", "-static", "-g0", "-funwind-tables"], false);
}

#[test]
fn backtraces_through_signals_and_longjmp() {
    compare("jumps.c", &["-mthumb", "-O2", "-static"], false);
}

#[test]
fn line_steps_go_over_calls_both_ways() {
    for state in ["-marm", "-mthumb"] {
        let run = need!(Run::new("calls.c", &[state, "-O0", "-pie"], None));
        let commands = ["tbreak done", "reverse-continue", "reverse-finish", "reverse-next", "reverse-next", "next"];
        let transcript = run.replay(None).gdb(&[&commands[..], &["reverse-next", "step", "bt"]].concat());
        let (sort, before) = ("qsort(numbers, 3", "without_tables(leaf, 2)");
        assert_in_order(&transcript, &["done ()", "main ()", sort, before, sort, before, "#0 ", "main ()"]);
    }
}

/// Prints, for each instruction back to the start, whether GDB is given the real frame, and the registers that it has.
const WALK_REGISTERS: &str = "python [print('at', 'GDB expects' in gdb.execute('monitor info record', to_string=True), \
    *[gdb.execute(f'output/x ${name}', to_string=True) for name in ('pc', 'sp', 'lr', 'r7', 'r11', 'cpsr')]) \
    for _ in range(steps) if gdb.execute('reverse-stepi', to_string=True) is not None]";

#[test]
fn a_core_gives_the_past_its_real_registers() {
    for flags in [["-mthumb", "-O0", "-static"], ["-marm", "-O2", "-static"], ["-mthumb", "-O2", "-pie"]] {
        // The trace starts below main, which only the core then shows.
        let run = need!(Run::new("nested_crash.c", &flags, Some(25)));
        let mut files = run.directory.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let core = files.find(|path| path.to_str().unwrap().ends_with(".core")).expect("QEMU wrote no core");
        let steps = (run.steps.len() - 1).min(1500);
        let commands = ["bt", "print nowhere", &format!("python steps = {steps}"), WALK_REGISTERS];
        let transcript = run.replay(Some(&core)).gdb(&commands);
        assert_in_order(&transcript, &["#0 ", "on_signal (number=", "<signal handler called>", " 0x0\n"]);

        let rows: Vec<&str> = transcript.lines().filter_map(|line| line.strip_prefix("at ")).collect();
        assert_eq!(rows.len(), steps, "{transcript}");
        let mut real_sps = 0;
        for (row, step) in rows.iter().zip(run.steps.iter().rev().skip(1)) {
            let (lags, values) = row.split_once(' ').unwrap();
            let values: Vec<_> = values.split(' ').map(|text| u32::from_str_radix(&text[2..], 16).ok()).collect();
            assert_eq!((values[0], values[5]), (Some(step.pc()), Some(u32::from(step.thumb) << 5)), "{flags:?}");
            for (value, number) in values[1..].iter().zip([13, 14, 7, 11]) {
                let claimed = value.filter(|value| value >> 24 != 0x0a && (lags == "False" || number == 14));
                assert!(claimed.is_none_or(|value| value == step.registers[number]), "{flags:?}, r{number}: {row}");
                real_sps += usize::from(number == 13 && claimed.is_some());
            }
        }
        assert!(real_sps > 50, "{flags:?}: sp is real at only {real_sps} of {steps} instructions");
    }
}

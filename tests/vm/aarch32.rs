//! 32-bit programs, on an Armv7 kernel and on an arm64 one. The board cannot trace them, so it is fed their trace.

#[path = "../support/etm3.rs"]
mod etm3;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use self::etm3::{LOG_STEPS, Module, Step, UNDEFINED, encode};
use crate::bench::{Bench, Session, compiler, debug_on_host};
use crate::perf::frames;
use crate::support::gdb::{Gdb, target_remote};
use crate::support::{assert_in_order, succeed};

const ARMV7: &str = "--kernel armv7 --cpus 1";
const PASS_SIGNAL: &str = "handle SIGUSR1 nostop noprint pass";

struct Rig {
    bench: Bench,
    /// What qemu-arm runs of `branches`.
    steps: Vec<Step>,
}

impl Rig {
    fn take(options: &str) -> Self {
        let bench = Bench::take_with(options);
        for (name, source, flags) in [
            ("branches", "../../programs/emulator/aarch32.S", "-static -nostdlib"),
            ("bystander", "bystander.c", if options == ARMV7 { "-g -pie" } else { "-g -static" }),
        ] {
            let mut gcc = compiler("arm-linux-gnueabihf-gcc");
            succeed(gcc.args(flags.split(' ')).arg(source).arg("-o").arg(bench.share().join(name)));
        }
        bench.succeed("cp /share/branches /share/bystander .");
        let script = format!("{LOG_STEPS} qemu-arm -D log ./branches && cat log");
        let steps = Step::all(&succeed(Command::new("sh").args(["-c", &script]).current_dir(bench.share())));
        Self { bench, steps }
    }

    fn program(&self) -> PathBuf {
        self.bench.share().join("branches")
    }

    fn symbol(&self, name: &str) -> u32 {
        let symbols = succeed(Command::new("arm-linux-gnueabihf-nm").arg(self.program()));
        let line = symbols.lines().find(|line| line.ends_with(&format!(" {name}"))).unwrap();
        u32::from_str_radix(&line[..8], 16).unwrap()
    }

    /// Returns how many instructions run before the first at this address.
    fn steps_to(&self, address: u32) -> usize {
        self.steps.iter().position(|step| step.pc() == address).unwrap()
    }

    fn pcs(&self, count: usize) -> Vec<u64> {
        self.steps[..count].iter().map(|step| step.pc().into()).collect()
    }

    /// Starts `etmdb run OPTIONS ./branches`, and connects a GDB that has no script.
    fn debug(&self, options: &str) -> Session<'_> {
        let server = self.bench.serve("run", &format!("{options} ./branches"));
        Session { gdb: Gdb::connect(self.bench.port()), server }
    }

    /// Gives these frames to the sink, for its next chunk.
    fn feed(&self, frames: &[u8]) {
        fs::write(self.bench.share().join("frames"), frames).unwrap();
        self.bench.succeed("feed /share/frames");
    }

    /// Steps to the exit, and returns the pc at each stop and whether it is in Thumb code.
    fn step_to_the_exit(&self) -> Vec<(u32, bool)> {
        let mut gdb = self.debug("--no-record");
        let (mut stops, mut was_signalled) = (Vec::new(), false);
        loop {
            let place = gdb.run(r#"printf "%u %u\n", $pc, $cpsr & 32"#);
            let (pc, thumb) = place.trim().split_once(' ').unwrap();
            stops.push((pc.parse().unwrap(), thumb != "0"));
            let answer = gdb.run("stepi");
            was_signalled |= answer.contains("received signal SIGUSR1");
            if answer.contains("exited normally") {
                assert!(was_signalled);
                return stops;
            }
            assert!(stops.len() < 10 * self.steps.len(), "the steps do not reach the exit");
        }
    }

    fn steps_follow_qemus_log(&self) {
        let mut stops = self.step_to_the_exit();
        // The two stops at which the signal is pending are before an instruction that runs after the handler.
        let on_signal = self.symbol("on_signal");
        let handler = stops.iter().position(|&(pc, _)| pc == on_signal).unwrap();
        stops.drain(handler - 2..handler);

        let (arm, thumb) = (self.symbol("arm_increment"), self.symbol("atomics"));
        let (mut next, mut skipped) = (0, BTreeSet::new());
        for (pc, is_thumb) in stops {
            // A page fault or an interrupt makes a store-exclusive fail, and the loop goes round again.
            if pc == arm || pc == thumb + 8 {
                next = next.min(self.steps_to(pc));
            }
            let found = self.steps[next..].iter().position(|step| step.pc() == pc);
            let found = next + found.unwrap_or_else(|| panic!("QEMU did not run {pc:#x}"));
            assert_eq!(is_thumb, self.steps[found].thumb, "{pc:#x}");
            skipped.extend(self.steps[next..found].iter().map(Step::pc));
            next = found + 1;
        }
        // From a load-exclusive to its store is one step.
        let exclusive = [arm + 4, arm + 8, thumb + 12, thumb + 14, thumb + 16, thumb + 20, thumb + 28];
        assert_eq!((skipped, next), (exclusive.into(), self.steps.len()));
    }

    fn an_attached_process_is_debugged_and_left_unharmed(&self) {
        let process = self.bench.start("exec ./bystander");
        process.wait_for_output("ready");
        let server = self.bench.serve("attach", &format!("--mode exact {}", process.pid()));
        let mut gdb = Session { gdb: Gdb::start(), server };
        // Under emulation, the server would take minutes to add unwind rows to its copy of the C library.
        gdb.run("set sysroot /usr/arm-linux-gnueabihf");
        gdb.run(&format!("file {}", self.bench.share().join("bystander").display()));
        gdb.run(&target_remote(self.bench.port()));
        gdb.expect("info threads", &["2    Thread"]);
        gdb.run("tbreak tick");
        gdb.expect("continue", &["tick (round="]);
        gdb.expect("next", &["watched[1] = round;"]);
        gdb.expect("print own", &[" = 42\n"]);
        gdb.expect("next", &["usleep(1000)"]);
        gdb.expect("next", &["\t}\n"]);
        gdb.expect("next", &["main () at "]);
        // The other thread runs through this function, and so into the traps that end each step.
        gdb.run("tbreak halve thread 1");
        gdb.expect("continue", &["halve (value=5)"]);
        gdb.expect("next", &["return value / 2"]);
        gdb.expect("next", &["\t}\n"]);
        gdb.expect("finish", &[" = 2.5\n"]);
        gdb.expect("hbreak tick", &["Hardware assisted"]);
        gdb.expect("continue", &["tick (round="]);
        gdb.run_all(&["delete", "watch watched[1]"]);
        gdb.expect("continue", &["New value"]);
        gdb.run("delete");
        gdb.expect("print halve(9) + (calls--, 0)", &[" = 4.5\n"]);
        gdb.run("set var is_done = 1");
        gdb.expect("detach", &["detached]"]);
        assert_eq!(process.wait(), 0);
    }

    /// Each run ends at an undefined instruction of etmdb's: on an A32, a wide T32 and a narrow T32 instruction.
    fn etmv3_is_replayed_across_breakpoints_and_a_step(&self) {
        let [arm, wide, narrow] = [self.symbol("arm_branches"), self.symbol("page_end") + 2, self.symbol("finish")];
        let mut gdb = self.debug("--cpus 0");
        gdb.run(PASS_SIGNAL);
        let mut start = 0;
        for breakpoint in [Some(arm), None, Some(wide), Some(narrow)] {
            let end = breakpoint.map_or(start + 1, |address| self.steps_to(address));
            let mut run = self.steps[start..=end].to_vec();
            run[end - start].exception = Some(UNDEFINED);
            self.feed(&frames(0x10, &encode(&run, &[Module::new(&self.program(), 0)])));
            if let Some(address) = breakpoint {
                gdb.run(&format!("tbreak *{address}"));
                gdb.expect("continue", &["Temporary breakpoint "]);
            } else {
                gdb.run("stepi");
            }
            start = end;
        }
        gdb.expect("monitor info record", &["ETMv3", &format!("Recorded {start} instructions"), "(0 gaps)"]);
        gdb.run("monitor record save /share/saved");
        assert_eq!(gdb.walk_back(), self.pcs(start));
        gdb.run(&format!("tbreak *{}", self.symbol("on_signal")));
        gdb.expect("continue", &["on_signal ("]);
        gdb.expect("bt", &["on_signal (", "<signal handler called>", "system_calls ("]);
        let saved = crate::perf::decoded(&[&self.bench.share().join("saved")], &[]);
        assert_eq!(Vec::from_iter(saved.into_values()), [self.pcs(start)]);
    }

    fn a_ptm_is_spared_a_trap_that_would_take_an_atom_away(&self) {
        // GDB itself moves a breakpoint to the IT instruction where it can.
        let insert = format!("maintenance packet Z0,{:x},3", self.symbol("recursive_call"));
        for is_ptm in [false, true] {
            self.bench.habits(if is_ptm { "ptm" } else { "" });
            let mut gdb = self.debug("");
            // The refusal comes when the process is to run, since only then can GDB be given the reason.
            gdb.expect(&insert, &["received: \"OK"]);
            let answer = gdb.run("stepi");
            assert_eq!(answer.contains("would spoil this machine's trace"), is_ptm, "{answer}");
            gdb.expect("print $pc == _start", &[if is_ptm { " = 1\n" } else { " = 0\n" }]);
        }
    }
}

#[test]
fn on_an_armv7_kernel() {
    let rig = Rig::take(ARMV7);
    rig.steps_follow_qemus_log();
    rig.etmv3_is_replayed_across_breakpoints_and_a_step();
    rig.an_attached_process_is_debugged_and_left_unharmed();

    // The program of each check makes all its stops, but nothing traces it.
    let checks = ["self-test", "breakpoint:", "step:", "signal:", "wrap:"];
    let untraced = checks.map(|check| format!("{check} failed: the sink delivered no instructions"));
    let report = rig.bench.run("etmdb doctor").1;
    assert_in_order(&report, &["Machine: arm,", "CPU 0: ETMv3"]);
    assert_in_order(&report, &untraced.each_ref().map(String::as_str));
    rig.a_ptm_is_spared_a_trap_that_would_take_an_atom_away();
}

#[test]
fn on_an_arm64_kernel() {
    let rig = Rig::take("");
    rig.steps_follow_qemus_log();
    rig.an_attached_process_is_debugged_and_left_unharmed();

    // The emulator's model writes the ETMv4 trace, which its own tests check against OpenCSD.
    let directory = TempDir::new().unwrap();
    let file = |name| directory.path().join(name);
    let run_to_finish = |gdb: &mut Gdb| {
        gdb.run_all(&[PASS_SIGNAL, "tbreak finish"]);
        gdb.expect("continue", &["Temporary breakpoint 1, "]);
    };
    let mut emulated = debug_on_host("run --emulate", &rig.program());
    run_to_finish(&mut emulated);
    emulated.run(&format!("monitor record save {}", file("emulated").display()));
    succeed(Command::new("tar").args(["xf", "emulated"]).current_dir(&directory));
    let manifest: serde_json::Value = serde_json::from_slice(&fs::read(file("manifest.json")).unwrap()).unwrap();
    let data = fs::read(file("perf.data")).unwrap();
    let chunks = manifest["journal"].as_array().unwrap().iter().filter_map(|entry| {
        let number = |name| entry["trace"][name].as_u64().map(|number| number as usize);
        Some(&data[number("offset")?..][..number("size")?])
    });

    rig.bench.habits("silent");
    let mut gdb = rig.debug("--cpus 0");
    rig.feed(&Vec::from_iter(chunks).concat());
    run_to_finish(&mut gdb);
    assert_eq!(gdb.walk_back(), rig.pcs(rig.steps_to(rig.symbol("finish"))));
}

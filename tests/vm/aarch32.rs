//! 32-bit programs, on an Armv7 kernel and on an arm64 one. Neither rig can trace them, so it is fed their trace.

#[path = "../support/etm3.rs"]
mod etm3;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use self::etm3::{LOG_STEPS, Module, Step, UNDEFINED, encode};
use crate::guest::{Cpu, GUEST_PORT, Guest, Job};
use crate::perf::frames;
use crate::support::{assert_in_order, gdb, succeed};

const PASS_SIGNAL: &str = "handle SIGUSR1 nostop noprint pass";

struct Rig {
    guest: Guest,
    /// What qemu-arm runs of `branches`.
    steps: Vec<Step>,
}

impl Rig {
    fn boot(cpu: Cpu) -> Self {
        let guest = Guest::boot_with(cpu);
        for (name, source, flags) in [
            ("branches", "programs/emulator/aarch32.S", "-static -nostdlib"),
            ("bystander", "vm/programs/bystander.c", if let Cpu::CortexA15 = cpu { "-g -pie" } else { "-g -static" }),
        ] {
            let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(source);
            let mut gcc = Command::new("arm-linux-gnueabihf-gcc");
            succeed(gcc.args(flags.split(' ')).arg(source).arg("-o").arg(guest.share().join(name)));
        }
        assert_eq!(guest.run("cp /share/* /tmp"), (0, String::new()));
        let script = format!("{LOG_STEPS} qemu-arm -D log ./branches && cat log");
        let steps = Step::all(&succeed(Command::new("sh").args(["-c", &script]).current_dir(guest.share())));
        Self { guest, steps }
    }

    fn program(&self) -> PathBuf {
        self.guest.share().join("branches")
    }

    fn symbol(&self, name: &str) -> u32 {
        let symbols = succeed(Command::new("arm-linux-gnueabihf-nm").arg(self.program()));
        let line = symbols.lines().find(|line| line.ends_with(&format!(" {name}"))).unwrap();
        u32::from_str_radix(&line[..8], 16).unwrap()
    }

    /// How many instructions run before the first at this address.
    fn steps_to(&self, address: u32) -> usize {
        self.steps.iter().position(|step| step.pc() == address).unwrap()
    }

    fn pcs(&self, count: usize) -> Vec<u64> {
        self.steps[..count].iter().map(|step| step.pc().into()).collect()
    }

    fn serve(&self, arguments: &str) -> Job<'_> {
        let (subcommand, rest) = arguments.split_once(' ').unwrap();
        let server =
            self.guest.spawn(&format!("cd /tmp; exec etmdb {subcommand} --listen 0.0.0.0:{GUEST_PORT} {rest}"));
        server.wait_for_output("Listening on");
        server
    }

    fn debug(&self, arguments: &str, commands: &[&str]) -> String {
        let server = self.serve(arguments);
        let transcript = gdb::session(self.guest.port(), commands);
        assert_eq!(server.wait(), 0, "{}\n{transcript}", server.output());
        transcript
    }

    /// Returns a GDB command that gives these frames to the sink, for its next chunk.
    fn feeder(&self, name: &str, frames: &[u8]) -> String {
        let path = self.guest.share().join(name);
        fs::write(&path, frames).unwrap();
        self.guest.spawn(&format!("until [ -e {name}.go ]; do sleep 0.2; done; cat {name} >/dev/fakecs; rm {name}"));
        format!("shell touch {0}.go; timeout 120 sh -c 'while [ -e {0} ]; do sleep 0.05; done'", path.display())
    }

    fn steps_follow_qemus_log(&self) {
        let step = "python exec('while gdb.selected_inferior().pid:\\n \
                    gdb.execute(\\'printf \"at %u %u %u\\\\\\\\n\", $pc, $cpsr & 32, $sp\\'); gdb.execute(\"stepi\")')";
        let transcript = self.debug("run --no-record ./branches", &[step]);
        assert_in_order(&transcript, &["SIGUSR1", "exited normally"]);
        let mut stops: Vec<_> = transcript.lines().filter_map(|line| line.strip_prefix("at ")).collect();
        // The two stops at which the signal is pending are before an instruction that runs after the handler.
        let on_signal = format!("{} ", self.symbol("on_signal"));
        let handler = stops.iter().position(|stop| stop.starts_with(&on_signal)).unwrap();
        stops.drain(handler - 2..handler);

        let (arm, thumb) = (self.symbol("arm_increment"), self.symbol("atomics"));
        let (mut next, mut skipped) = (0, BTreeSet::new());
        for stop in stops {
            let is_at = |pc: u32| stop.starts_with(&format!("{pc} "));
            // A page fault or an interrupt makes a store-exclusive fail, and the loop goes round again.
            next = [arm, thumb + 8].into_iter().find(|&pc| is_at(pc)).map_or(next, |pc| next.min(self.steps_to(pc)));
            let found = self.steps[next..].iter().position(|step| is_at(step.pc()));
            let found = next + found.unwrap_or_else(|| panic!("QEMU did not run {stop}:\n{transcript}"));
            assert_eq!(stop.contains(" 32 "), self.steps[found].thumb, "{stop}");
            skipped.extend(self.steps[next..found].iter().map(Step::pc));
            next = found + 1;
        }
        // From a load-exclusive to its store is one step.
        let exclusive = [arm + 4, arm + 8, thumb + 12, thumb + 14, thumb + 16, thumb + 20, thumb + 28];
        assert_eq!((skipped, next), (exclusive.into(), self.steps.len()), "{transcript}");
    }

    fn an_attached_process_is_debugged_and_left_unharmed(&self) {
        let process = self.guest.spawn("cd /tmp; exec ./bystander");
        process.wait_for_output("ready");
        let server = self.serve(&format!("attach --mode exact {}", process.pid()));
        let transcript = gdb::run(&[
            // Under emulation, the server would take minutes to add unwind rows to its copy of the C library.
            "set sysroot /usr/arm-linux-gnueabihf",
            &format!("file {}", self.guest.share().join("bystander").display()),
            "set remotetimeout 60",
            &format!("target remote 127.0.0.1:{}", self.guest.port()),
            "info threads",
            "tbreak tick",
            "continue",
            "next",
            "print own",
            "next",
            "next",
            "next",
            // The other thread runs through this function, and so into the traps that end each step.
            "tbreak halve thread 1",
            "continue",
            "next",
            "next",
            "finish",
            "hbreak tick",
            "continue",
            "delete",
            "watch watched[1]",
            "continue",
            "delete",
            "print halve(9) + (calls--, 0)",
            "set var is_done = 1",
            "detach",
        ]);
        let stepped = ["2    Thread", "tick (round=", " = 42\n", "usleep(1000)", "main ()", "halve (value=5)"];
        let stopped = ["return value / 2", " = 2.5\n", "Hardware assisted", "tick (round=", "New value", " = 4.5\n"];
        assert_in_order(&transcript, &[&stepped[..], &stopped].concat());
        assert_eq!((server.wait(), process.wait()), (0, 0), "{transcript}");
    }

    /// Each leg ends at an undefined instruction of etmdb's: on an A32, a wide T32 and a narrow T32 instruction.
    fn etmv3_is_replayed_across_breakpoints_and_a_step(&self) {
        let [arm, wide, narrow] = [self.symbol("arm_branches"), self.symbol("page_end") + 2, self.symbol("finish")];
        let ends = [self.steps_to(arm), self.steps_to(arm) + 1, self.steps_to(wide), self.steps_to(narrow)];
        let moves =
            [format!("advance *{arm}"), "stepi".into(), format!("advance *{wide}"), format!("advance *{narrow}")];
        let (mut commands, mut start) = (vec![PASS_SIGNAL.to_owned()], 0);
        for (end, movement) in ends.into_iter().zip(moves) {
            let mut leg = self.steps[start..=end].to_vec();
            leg[end - start].exception = Some(UNDEFINED);
            let packets = encode(&leg, &[Module::new(&self.program(), 0)]);
            commands.push(self.feeder(&format!("leg{end}"), &frames(0x10, &packets)));
            match movement.strip_prefix("advance") {
                Some(place) => commands.extend([format!("tbreak{place}"), "continue".into()]),
                None => commands.push(movement),
            }
            start = end;
        }
        let handler = format!("tbreak *{}", self.symbol("on_signal"));
        let then = ["monitor info record", "monitor record save /share/saved", gdb::WALK_BACK, &handler];
        let commands: Vec<&str> = commands.iter().map(String::as_str).chain(then).chain(["continue", "bt"]).collect();
        let transcript = self.debug("run --cpus 0 ./branches", &commands);
        let recorded = format!("Recorded {start} instructions");
        assert_in_order(
            &transcript,
            &["ETMv3", &recorded, "(0 gaps)", "on_signal", "<signal handler called>", "system_calls"],
        );
        assert_eq!(gdb::visited_pcs(&transcript), self.pcs(start), "{transcript}");
        let saved = crate::perf::decoded(&[&self.guest.share().join("saved")], &[]);
        assert_eq!(Vec::from_iter(saved.into_values()), [self.pcs(start)]);
    }

    fn a_ptm_is_spared_a_trap_that_would_take_an_atom_away(&self) {
        // GDB itself moves a breakpoint to the IT instruction where it can.
        let insert = format!("maintenance packet Z0,{:x},3", self.symbol("recursive_call"));
        for (is_ptm, reply) in [(0, "received: \"OK"), (1, "received: \"E")] {
            assert_eq!(self.guest.run(&format!("echo {is_ptm} >/sys/module/fakecs/parameters/ptm")).0, 0);
            assert_in_order(&self.debug("run ./branches", &[&insert]), &[reply]);
        }
    }
}

#[test]
fn on_an_armv7_kernel() {
    let rig = Rig::boot(Cpu::CortexA15);
    rig.steps_follow_qemus_log();
    rig.etmv3_is_replayed_across_breakpoints_and_a_step();
    rig.an_attached_process_is_debugged_and_left_unharmed();

    // The self-test's program runs to its end, but nothing traces it.
    assert_in_order(&rig.guest.run("etmdb doctor").1, &["Machine: arm,", "CPU 0: ETMv3", "self-test failed"]);
    rig.a_ptm_is_spared_a_trap_that_would_take_an_atom_away();
}

#[test]
fn on_an_arm64_kernel() {
    let rig = Rig::boot(Cpu::CortexA57);
    rig.steps_follow_qemus_log();
    rig.an_attached_process_is_debugged_and_left_unharmed();

    // The emulator's model writes the ETMv4 trace, which its own tests check against OpenCSD.
    let file = |name| rig.guest.share().join(name).display().to_string();
    let emulated =
        format!("target remote | {} run --emulate --stdio {}", env!("CARGO_BIN_EXE_etmdb"), file("branches"));
    let to_the_end = [PASS_SIGNAL, "tbreak finish", "continue"];
    gdb::run(&[&[&emulated[..]], &to_the_end[..], &[&format!("monitor record save {}", file("emulated"))]].concat());
    succeed(Command::new("tar").args(["xf", "emulated"]).current_dir(rig.guest.share()));
    let manifest: serde_json::Value = serde_json::from_slice(&fs::read(file("manifest.json")).unwrap()).unwrap();
    let data = fs::read(file("perf.data")).unwrap();
    let chunks = manifest["journal"].as_array().unwrap().iter().filter_map(|entry| {
        let number = |name| entry["trace"][name].as_u64().map(|number| number as usize);
        Some(&data[number("offset")?..][..number("size")?])
    });
    let feed = rig.feeder("trace", &Vec::from_iter(chunks).concat());

    assert_eq!(rig.guest.run("echo 0 >/sys/module/fakecs/parameters/step").0, 0);
    let transcript = rig.debug("run --cpus 0 ./branches", &[&[&feed[..]], &to_the_end[..], &[gdb::WALK_BACK]].concat());
    assert_eq!(gdb::visited_pcs(&transcript), rig.pcs(rig.steps_to(rig.symbol("finish"))), "{transcript}");
}

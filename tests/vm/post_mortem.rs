//! Files that the real `perf record` and `etmdb record` write on the kernel, read on the host.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::bench::{Bench, debug_on_host};
use crate::perf::{self, Instructions};
use crate::support::{self, assert_in_order};

const PERF_RECORD: &str = "perf record -q -N -B --no-bpf-event";
/// Linux carries these out itself. The history has them, and perf leaves them out.
const EMULATED: &[&str] = &["midr_el1"];

/// A guest, and a sysroot on the host that holds what the tests run.
struct Board {
    bench: Bench,
    root: PathBuf,
}

impl Board {
    fn take(test: &str) -> Self {
        let bench = Bench::take();
        let root = bench.share().join(test);
        let board = Self { bench, root };
        board.succeed(&format!(
            "mkdir /share/{test} && ./mishaps hang /; \
             for file in /tmp/mishaps /tmp/journey /tmp/long-journey /tmp/plugin.so \
                 $(realpath /lib/libc.so.6 /lib/ld-linux-aarch64.so.1); do \
                 mkdir -p /share/{test}$(dirname $file) && cp $file /share/{test}$file || exit; \
             done"
        ));
        board
    }

    #[track_caller]
    fn succeed(&self, command: &str) -> String {
        self.bench.succeed(command)
    }

    /// Moves a file of the guest's `/tmp` to the host.
    fn fetch(&self, name: &str) -> PathBuf {
        let directory = self.root.file_name().unwrap().display();
        self.succeed(&format!("cp -r {name} /share/{directory}/ && rm -r {name}"));
        self.root.join(name)
    }

    fn perf_record(&self, name: &str, arguments: &str) -> PathBuf {
        self.succeed(&format!("{PERF_RECORD} -o {name} {arguments}"));
        self.fetch(name)
    }

    fn decoded(&self, data: &Path) -> Instructions {
        perf::decoded(&[&data, &"--sysroot", &self.root], EMULATED)
    }

    fn info(&self, data: &Path) -> (Value, String) {
        let mut etmdb = Command::new(env!("CARGO_BIN_EXE_etmdb"));
        let output = support::run(etmdb.args(["info", "--json"]).arg(data).arg("--sysroot").arg(&self.root));
        (serde_json::from_str(&output.stdout).expect(&output.stderr), output.stderr)
    }

    /// `journey`'s steps, less the two that are in the vDSO. Neither perf nor etmdb is given that here.
    fn steps(&self, program: &str) -> Vec<u64> {
        self.bench.step_log(program).into_iter().filter(|&pc| pc < 1 << 32).collect()
    }
}

fn only_thread(threads: Instructions) -> Vec<u64> {
    assert_eq!(threads.len(), 1);
    threads.into_values().next().unwrap()
}

/// Frames with A-sync, Trace Info, Trace On, an address with its context, and an interrupt two instructions later.
fn two_instructions(id: u8, context: &[u8], pc: u64) -> Vec<u8> {
    let address = |pc: u64| [&[(pc >> 2) as u8 & 0x7f, (pc >> 9) as u8 & 0x7f], &pc.to_le_bytes()[2..]].concat();
    let start = [&[0; 11][..], &[0x80, 0x01, 0x01, 0x00, 0x04, 0x85], &address(pc), context].concat();
    perf::frames(id, &[&start[..], &[0x06, 0x1d, 0x9d], &address(pc + 8)].concat())
}

#[test]
fn each_mode_of_perf_record_gives_the_steps_of_a_thread_that_migrates() {
    let board = Board::take("modes");
    let steps = board.steps("./journey");
    for (name, options) in [
        ("per-cpu", "-e cs_etm//u"),
        ("timeless", "-e cs_etm//u --no-timestamp -z"),
        ("per-thread", "-e cs_etm//u --per-thread"),
    ] {
        let data = board.perf_record(name, &format!("{options} ./journey"));
        assert_eq!(only_thread(board.decoded(&data)), steps, "{name}");
        assert_eq!(board.info(&data).0["threads"][0]["gap_causes"], serde_json::json!({ "missing-code": 1 }), "{name}");
    }
}

#[test]
fn a_kcore_directory_of_one_thread_decodes() {
    let board = Board::take("kcore");
    let steps = board.steps("./journey");
    // perf copies everything between the lowest and the highest module symbol, and a kprobes page lies terabytes away.
    board.succeed(&format!(
        "grep -v __builtin__ /proc/kallsyms >kallsyms && mount --bind kallsyms /proc/kallsyms \
         && {PERF_RECORD} --kcore -o kcore -e cs_etm//u --per-thread ./journey; \
         status=$?; umount /proc/kallsyms; rm kallsyms; exit $status"
    ));
    let data = board.fetch("kcore");
    assert!(data.join("kcore_dir/kcore").is_file());
    assert_eq!(only_thread(board.decoded(&data)), steps);
}

#[test]
fn snapshot_mode_keeps_the_newest_trace() {
    let board = Board::take("snapshot");
    let steps = board.steps("./long-journey");
    let data = board.perf_record("snapshot", "-e cs_etm//u --per-thread --snapshot=e -m,2 ./long-journey");
    let newest = only_thread(board.decoded(&data));
    assert!(newest.len() > 100 && newest.len() < steps.len() && steps.ends_with(&newest), "{}", newest.len());
    assert_eq!(board.info(&data).0["threads"][0]["lost_before"][0], "wrapped");
}

#[test]
fn the_mappings_that_real_loaders_make_fit_their_files() {
    let board = Board::take("loaders");
    let data = board.perf_record("loaders", "-e cs_etm//u -m,256 ./mishaps spawn ./journey ./plugin.so");
    let (json, said) = board.info(&data);
    assert_in_order(&said, &["The trace has no build ID for "]);
    assert_eq!((&json["threads"][0]["gaps"], said.contains("is not used")), (&0.into(), false), "{said}");
}

#[test]
fn a_pie_that_forks_execs_and_calls_dlopen() {
    let board = Board::take("spawn");
    let data = board.perf_record("spawn", "-e cs_etm//u --buildid-mmap -m,256 ./mishaps spawn ./journey ./plugin.so");
    let (json, said) = board.info(&data);
    assert_eq!(json["threads"][0]["gaps"], 0, "{json}\n{said}");
    assert_eq!([&json["threads"][0]["name"], &json["threads"][1]["name"]], ["mishaps", "journey"]);
    assert!(json["images"].as_array().unwrap().iter().any(|image| image["path"] == "/tmp/plugin.so"));

    let (mut ours, mut perfs) = (board.decoded(&data), perf::script(&data, &board.root));
    // perf decodes the child with its final mappings alone, so the reference for it is the program's own steps.
    let (child, _) = (ours.pop_last().unwrap().1, perfs.pop_last());
    perf::assert_same(&ours, &perfs);
    let steps = board.steps("./journey");
    assert!(child.ends_with(&steps) && child.len() > steps.len() + 50);
}

/// The rig's tracers follow only task events, so the sink is fed a few packets in a real thread's name.
#[test]
fn a_cpu_wide_file_is_shared_out_by_context_id() {
    let board = Board::take("whole-cpu-file");
    let steps = board.steps("./journey");
    let run = board.bench.start("rm -f gate; mkfifo gate; exec 3<>gate; echo ready; exec ./journey <&3");
    run.wait_for_output("ready");
    board.succeed(&format!("until grep -q journey /proc/{}/comm; do sleep 0.1; done", run.pid()));

    let context = [&[0xb0][..], &run.pid().to_le_bytes()].concat();
    fs::write(board.bench.share().join("frames"), two_instructions(0x10, &context, steps[0])).unwrap();
    // Otherwise whatever else runs on that CPU is traced too.
    board.succeed("echo 0 >/sys/module/fakecs/parameters/step");
    let data = board.perf_record("wide", "-e cs_etm//u -C 0 -- cp /share/frames /dev/fakecs");
    board.succeed("echo 1 >/sys/module/fakecs/parameters/step");
    board.succeed("echo >gate");
    assert_eq!(run.wait(), 0);

    assert_eq!(board.decoded(&data), [(run.pid() as u32, steps[..2].to_vec())].into());
    assert_eq!(board.info(&data).0["threads"][0]["name"], "journey");
}

#[test]
fn record_saves_a_crash_with_its_core_and_the_vdso() {
    let board = Board::take("crash");
    let (status, output) = board.bench.shell("etmdb record -o crash ./mishaps crash");
    assert_eq!(status, 7, "{output}");
    let file = board.fetch("crash");
    assert!(file.metadata().unwrap().len() < 6 << 20);
    let mut gdb = debug_on_host("replay", &file);
    gdb.expect("bt", &["fall_over (nowhere=0x0)"]);
    gdb.expect("print handled", &["= 0\n"]);
    gdb.expect("print own", &["= 41\n"]);
    gdb.expect("info threads", &["\n  2 "]);
    gdb.run("break __kernel_clock_gettime");
    gdb.expect("reverse-continue", &["Breakpoint 1, "]);
    gdb.expect("bt", &[" in fall_over (", " in main ("]);

    support::succeed(Command::new("tar").current_dir(&board.root).args(["xf", "crash"]));
    let perfs = perf::script(&board.root.join("perf.data"), &board.root.join("sysroot"));
    perf::assert_same(&perf::decoded(&[&file], EMULATED), &perfs);
}

#[test]
fn perf_reads_a_recording_of_threads_that_shared_a_sink() {
    let board = Board::take("threads");
    board.succeed("etmdb record -o crew.etmdb ./crew move");
    let file = board.fetch("crew.etmdb");
    support::succeed(Command::new("tar").current_dir(&board.root).args(["xf", "crew.etmdb"]));
    let ours = perf::decoded(&[&file], EMULATED);
    assert_eq!(ours.len(), 5);
    perf::assert_same(&ours, &perf::script(&board.root.join("perf.data"), &board.root.join("sysroot")));
}

#[test]
fn record_attaches_survives_a_full_disk_and_lets_go() {
    let board = Board::take("attach");
    board.succeed("rm -f go; mkdir -p flash && mount -t tmpfs -o size=5m tmpfs flash");
    let program = board.bench.start("exec ./mishaps hang go");
    program.wait_for_output("waiting");
    let recorder = board.bench.start(&format!("exec etmdb record -o flash/hang --pid {}", program.pid()));
    recorder.wait_for_output("Recording process");
    // The program sleeps once in each round of its loop, so this waits until whole rounds have been recorded.
    let sleeps = format!("$(sed -n 's/^voluntary_ctxt_switches:.//p' /proc/{}/status)", program.pid());
    board.succeed(&format!("goal=$(({sleeps} + 5)); until [ {sleeps} -ge $goal ]; do :; done"));
    board.succeed(&format!("kill -USR2 {}", recorder.pid()));
    recorder.wait_for_output("Saved the history and a core");

    board.succeed(&format!("cp flash/hang hang; cp /dev/zero flash/filler; kill -TERM {}", recorder.pid()));
    assert_eq!(recorder.wait(), 1);
    assert!(recorder.output().contains("Make room"), "{}", recorder.output());
    assert_eq!(board.succeed("cmp hang flash/hang && ls -A flash && umount flash && touch go"), "filler\nhang\n");
    assert_eq!(program.wait(), 5);
    let mut gdb = debug_on_host("replay", &board.fetch("hang"));
    gdb.expect("bt", &["in wait_for (file="]);
    gdb.run("break access");
    gdb.expect("reverse-continue", &["Breakpoint 1, "]);
}

/// The rig has no capture through sysfs, so the devices here are files, and the trace is from `journey`'s first steps.
#[test]
fn save_sink_writes_a_snapshot() {
    let board = Board::take("sink");
    let steps = board.steps("./journey");
    fs::write(board.bench.share().join("dump"), two_instructions(0x22, &[0x30], steps[0])).unwrap();
    board.succeed(
        "devices=/sys/bus/coresight/devices; mkdir -p mock/etm1 mock/tmc_etr0 mock/tmc_etf0 \
         && cp -r $devices/etm1/trcidr $devices/etm1/mgmt mock/etm1 && cd mock \
         && echo 0x1 >etm1/mgmt/trcconfig && echo 0x22 >etm1/mgmt/trctraceid && echo 1 >etm1/cpu \
         && echo 1 >tmc_etr0/enable_sink && echo 0 >tmc_etf0/enable_sink && cp /share/dump /dev/tmc_etr0 \
         && mount --bind . $devices && cd .. && etmdb save-sink -o dump; status=$?; umount $devices; exit $status",
    );
    let dump = board.fetch("dump");
    assert_eq!(only_thread(perf::decoded(&[&dump, &"--elf", &board.root.join("tmp/journey")], &[])), steps[..2]);
    let mut opencsd = Command::new("trc_pkt_lister");
    let packets = support::succeed(opencsd.current_dir(&board.root).arg("-ss_dir").arg(&dump).arg("-logstdout"));
    assert_in_order(&packets, &["ID:22", "I_TRACE_ON", "I_EXCEPT"]);
}

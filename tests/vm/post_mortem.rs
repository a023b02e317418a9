//! Files that the real `perf record` and `etmdb record` write on the kernel, read on the host.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::bench::{Bench, await_progress, debug_on_host};
use crate::guest::Job;
use crate::options::symbol;
use crate::perf::{self, Instructions};
use crate::stretches::assert_same_instructions;
use crate::support::{self, assert_in_order};

const PERF_RECORD: &str = "perf record -q -N -B --no-bpf-event";
/// The instructions that Linux carries out itself. The history has them, and perf leaves them out.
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

    /// Starts `journey` on CPU 1, and waits until it reads from `gate`. Returns it, and the steps that it has left.
    fn start_journey(&self) -> (Job<'_>, Vec<u64>) {
        let mut steps = self.steps("./journey");
        let run = self.bench.start_at_gate("taskset 2 ./journey");
        let pc = self.succeed(&format!("cut -d' ' -f9 /proc/{}/syscall", run.pid()));
        let pc = u64::from_str_radix(pc.trim().trim_start_matches("0x"), 16).unwrap();
        (run, steps.split_off(steps.iter().position(|&step| step == pc).unwrap()))
    }

    /// Returns `journey`'s steps, less the two that are in the vDSO. Neither perf nor etmdb is given that here.
    fn steps(&self, program: &str) -> Vec<u64> {
        self.bench.step_log(program).into_iter().filter(|&pc| pc < 1 << 32).collect()
    }
}

fn only_thread(threads: Instructions) -> Vec<u64> {
    assert_eq!(threads.len(), 1);
    threads.into_values().next().unwrap()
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
    let child = ours.pop_last().unwrap().1;
    perfs.pop_last();
    perf::assert_same(&ours, &perfs);
    let steps = board.steps("./journey");
    assert!(child.ends_with(&steps) && child.len() > steps.len() + 50);
}

#[test]
fn a_cpu_wide_file_is_shared_out_by_context_id() {
    let board = Board::take("whole-cpu-file");
    let (run, steps) = board.start_journey();
    let release = format!("echo >gate; while [ -e /proc/{}/exe ]; do sleep 0.1; done", run.pid());
    let data = board.perf_record("wide", &format!("-e cs_etm//u -a -- sh -c '{release}'"));
    assert_eq!(run.wait(), 0);

    assert_eq!(board.decoded(&data)[&(run.pid() as u32)], steps);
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
    board.succeed(&await_progress(program.pid()));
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

#[test]
fn save_sink_writes_a_snapshot() {
    const EXCLUDE_KERNEL: u32 = 1 << 30;
    let board = Board::take("sink");
    let (run, steps) = board.start_journey();
    // Only `journey` runs on CPU 1 meanwhile.
    board.succeed(&format!(
        "taskset -p 1 1 && taskset -p 1 $$ && cd /sys/bus/coresight/devices && echo {EXCLUDE_KERNEL:#x} >etm1/mode"
    ));
    let devices = "/sys/bus/coresight/devices";
    board.succeed(&format!(
        "echo 1 >{devices}/tmc_etr0/enable_sink && echo 1 >{devices}/etm1/enable_source && echo >gate"
    ));
    assert_eq!(run.wait(), 0);
    board.succeed(&format!("echo 0 >{devices}/etm1/enable_source && etmdb save-sink -o dump"));
    board.succeed(&format!("echo 0 >{devices}/tmc_etr0/enable_sink && echo 1 >{devices}/etm1/reset && taskset -p 3 1"));

    let dump = board.fetch("dump");
    let seen = only_thread(perf::decoded(&[&dump, &"--elf", &board.root.join("tmp/journey")], &[]));
    let migrate = symbol(&board.bench, "journey", "migrate");
    let until_move = steps.iter().position(|pc| migrate.contains(pc)).unwrap();
    assert_same_instructions(&seen[..until_move], &steps[..until_move]);
    let mut opencsd = Command::new("trc_pkt_lister");
    let packets = support::succeed(opencsd.current_dir(&board.root).arg("-ss_dir").arg(&dump).arg("-logstdout"));
    assert_in_order(&packets, &["I_TRACE_ON", "I_EXCEPT"]);
}

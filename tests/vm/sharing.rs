//! Threads on a sink that their CPUs share: what each user gets by default, and that no history is false.
//!
//! The tests that run by default make a few runs of each kind. `scripts/test-threads` makes a hundred.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use crate::bench::{Bench, PARANOID, provoke, unprivileged};
use crate::crew::{assert_exact, assert_run_is_exact, run_to_done};
use crate::guest::GUEST_PORT;
use crate::perf;
use crate::stretches::{assert_stretches_ran, decode};
use crate::support::{assert_in_order, succeed};

/// Where churn's section "path" is linked, in the program that is traced and in its neighbour.
const PATH: Range<u64> = 0x1000_0000..0x1001_0000;
const NEIGHBOURS_PATH: &str = "0x2000";

/// Four threads of this many rounds leave about 400 KiB of trace.
const ROUNDS: u32 = 80;
const CALLS_IN_A_ROUND: usize = 400;

const WHOLE_CPUS: &str = "Mode: parallel. Threads share the sink, and whole CPUs are traced";
const TURNS: &str = "The threads take turns on CPU 1 (mode=exact)";

/// The instructions in [`PATH`] of one thread. Each gap starts another list, so the first or last may be empty.
type Stretches = Vec<Vec<u64>>;

/// Returns the stretches of the four working threads of a recording of churn. One that is not listed is all gap.
fn workers(recording: &Path) -> Vec<Stretches> {
    let info = succeed(Command::new(env!("CARGO_BIN_EXE_etmdb")).arg("info").arg(recording));
    let mut workers = Vec::new();
    for summary in info.split("\nThread ").skip(2) {
        let mut stretches = stretches_of(recording, summary.split(' ').next().unwrap());
        if summary.contains("before the start:") {
            stretches.insert(0, Vec::new());
        }
        if summary.contains("after the end:") {
            stretches.push(Vec::new());
        }
        workers.push(stretches);
    }
    assert!(workers.len() <= 4, "{info}");
    workers.resize(4, vec![Vec::new(); 2]);
    workers
}

fn stretches_of(recording: &Path, thread: &str) -> Stretches {
    let mut all = vec![Vec::new()];
    for line in decode(recording, &["--format", "ranges", "--thread", thread]).lines() {
        let mut numbers = line.split(' ').map_while(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        match (numbers.next(), numbers.next()) {
            (Some(start), Some(end)) if PATH.contains(&start) => {
                all.last_mut().unwrap().extend((start..end).step_by(4))
            }
            _ if line.starts_with("gap") => all.push(Vec::new()),
            _ => {}
        }
    }
    all
}

/// Runs `etmdb record` on churn with no pauses, and returns what it said and what it kept of each working thread.
fn record_churn(bench: &Bench, options: &str, rounds: u32) -> (String, Vec<Stretches>) {
    record_churn_with(bench, &format!("--values off {options}"), rounds)
}

fn record_churn_with(bench: &Bench, options: &str, rounds: u32) -> (String, Vec<Stretches>) {
    let said =
        bench.succeed(&format!("etmdb record --no-core -o churned {options} ./churn {rounds} && mv churned /share"));
    (said, workers(&bench.share().join("churned")))
}

/// Returns the path of every working thread: that of threads which took turns, once its calls are found to be those
/// that the program's generator makes.
fn true_path(bench: &Bench, rounds: u32) -> Vec<u64> {
    let (_, workers) = record_churn(bench, "--mode exact --buffer-size 32M", rounds);
    let [path] = &workers[0][..] else { panic!("the reference has a gap") };
    assert!(workers.iter().all(|worker| worker == &workers[0]));
    // The section opens with red, green and blue, of one instruction each.
    let calls = path.iter().map(|address| (address - PATH.start) / 4).filter(|&colour| colour < 3);
    let states = std::iter::successors(Some(1_u32), |state| Some(state.wrapping_mul(1103515245).wrapping_add(12345)));
    let expected = states.skip(1).take(rounds as usize * CALLS_IN_A_ROUND).map(|state| u64::from(state >> 16) % 3);
    assert!(calls.eq(expected));
    path.clone()
}

fn usual_path(bench: &Bench) -> &'static [u64] {
    static PATH: OnceLock<Vec<u64>> = OnceLock::new();
    PATH.get_or_init(|| true_path(bench, ROUNDS))
}

#[track_caller]
fn assert_whole(workers: &[Stretches], path: &[u64]) {
    for stretches in workers {
        let lengths: Vec<_> = stretches.iter().map(Vec::len).collect();
        assert!(stretches[..] == [path], "{lengths:?} instructions of {}", path.len());
    }
}

/// Asserts that nothing is wrong or missing but at a gap. Returns the number of gaps, and the share that was kept.
#[track_caller]
fn assert_true(workers: &[Stretches], path: &[u64]) -> (usize, f64) {
    for stretches in workers {
        let [first, middle @ .., last] = &stretches[..] else {
            assert_whole(std::slice::from_ref(stretches), path);
            continue;
        };
        let between = path.strip_prefix(&first[..]).and_then(|rest| rest.strip_suffix(&last[..]));
        let middle: Vec<_> = middle.iter().filter(|stretch| !stretch.is_empty()).cloned().collect();
        assert_stretches_ran(&middle, between.expect("the start or the end is false"));
    }
    let kept: usize = workers.iter().flatten().map(Vec::len).sum();
    (workers.iter().map(|stretches| stretches.len() - 1).sum(), kept as f64 / (4 * path.len()) as f64)
}

/// Records churn, asserts that it is true and that more than `share` of it is kept, and returns as [`assert_true`]
/// does.
#[track_caller]
fn assert_keeps(bench: &Bench, options: &str, rounds: u32, path: &[u64], share: f64) -> (usize, f64) {
    // With `mode=parallel`, one race in the drivers can lose any part of a run. In other modes, one run must do.
    provoke(&format!("more than {share} kept with {options}"), || {
        let (gaps, kept) = assert_true(&record_churn(bench, options, rounds).1, path);
        assert!(kept > share || options.contains("parallel"), "{gaps} gaps, and {kept} kept");
        (kept > share).then_some((gaps, kept))
    })
}

/// Makes `runs` runs with default options, and as many with a small buffer and with `mode=parallel`.
fn check_runs(board: &str, runs: usize) {
    let bench = Bench::take_with(board);
    let path = usual_path(&bench);
    let mut taking_turns = 0;
    for _ in 0..runs {
        let (said, workers) = record_churn(&bench, "", ROUNDS);
        if workers.iter().any(|stretches| stretches[..] != [path]) {
            let (_, kept) = tempfile::NamedTempFile::with_prefix("churned-").unwrap().keep().unwrap();
            std::fs::copy(bench.share().join("churned"), &kept).unwrap();
            println!("{said}The recording is kept as {}", kept.display());
        }
        assert_whole(&workers, path);
        taking_turns += usize::from(said.contains("take turns"));
    }
    println!("figures: [{board}] default options: {runs} runs with no gap, of which {taking_turns} took turns");
    assert!(taking_turns < runs, "the threads never ran in parallel");

    for (options, runs) in [
        ("--buffer-size 128K", runs),
        ("--mode parallel", runs.div_ceil(2)),
        ("--mode parallel --buffer-size 32K", runs.div_ceil(2)),
    ] {
        let results: Vec<_> = (0..runs).map(|_| assert_keeps(&bench, options, ROUNDS, path, 0.0)).collect();
        let gaps: usize = results.iter().map(|(gaps, _)| gaps).sum();
        let kept = 100.0 * results.iter().map(|(_, share)| share).sum::<f64>() / runs as f64;
        println!("figures: [{board}] {options}: {runs} runs true between {gaps} gaps, with {kept:.0}% kept");
        assert!(gaps > 0 || !options.contains("buffer-size"));
    }
}

#[test]
fn a_few_runs_on_2_cpus() {
    check_runs("", 3);
}

#[test]
fn a_few_runs_on_4_cpus_in_two_clusters() {
    check_runs("--topology clusters", 2);
}

#[test]
#[ignore = "takes long: run scripts/test-threads"]
fn a_hundred_runs_on_2_cpus() {
    check_runs("", 100);
}

#[test]
#[ignore = "takes long: run scripts/test-threads"]
fn a_hundred_runs_on_4_cpus() {
    check_runs("--cpus 4", 100);
}

#[test]
fn threads_that_move_at_every_call_lose_nothing_with_any_lossless_habit() {
    let bench = Bench::take();
    for habits in ["", "a53-opening trace-on-in-sync short-exception leaving-address early-exception"] {
        bench.habits(habits);
        assert_run_is_exact(&bench, "./crew move", &["Sink: tmc_etr0.\nBuffer size: 8192kB.", WHOLE_CPUS]);
        assert_whole(&record_churn(&bench, "--retstack on --cycles on", ROUNDS).1, usual_path(&bench));
    }
}

#[test]
fn an_overflow_is_a_gap_in_any_thread_that_may_have_run_in_it() {
    let bench = Bench::take();
    let path = usual_path(&bench);
    bench.habits("overflow=20000");
    for options in ["", "--mode parallel"] {
        let (gaps, _) = assert_keeps(&bench, options, ROUNDS, path, 0.25);
        assert!(gaps > 0, "{options}");
    }
}

#[test]
fn a_neighbours_trace_is_neither_kept_nor_saved() {
    let bench = Bench::take();
    let (path, neighbour) = (usual_path(&bench), bench.start("exec ./neighbour 1 neighbour"));
    let (said, workers) = record_churn(&bench, "--buffer-size 32M", ROUNDS);
    bench.succeed(&format!("kill {}", neighbour.pid()));
    assert!(!said.contains("take turns"), "{said}");
    assert_whole(&workers, path);

    let recording = bench.share().join("churned");
    let packets = decode(&recording, &["--format", "packets"]);
    let named: BTreeSet<_> = packets.lines().filter_map(|line| Some(line.split_once(" thread ")?.1)).collect();
    assert_eq!(named.len(), 5, "{named:?}");
    assert!(!packets.lines().any(|line| line.contains(&format!("address {NEIGHBOURS_PATH}"))));

    // OpenCSD reads the excerpt as we do.
    succeed(Command::new("tar").arg("-xf").arg(&recording).arg("-C").arg(bench.share()));
    let theirs = perf::script(&bench.share().join("perf.data"), &bench.share().join("sysroot"));
    let in_path = |all: &Vec<u64>| vec![all.iter().copied().filter(|address| PATH.contains(address)).collect()];
    let theirs: Vec<Stretches> = theirs.values().skip(1).map(in_path).collect();
    assert_eq!(theirs.len(), 4);
    assert_whole(&theirs, path);
}

/// The driver gives no context IDs to a tracer that is started while a container's task has its CPU.
#[test]
fn a_container_on_a_traced_cpu_costs_no_trace() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./crew move");
    gdb.run_all(&["tbreak red", "continue"]);
    gdb.expect("info record", &[WHOLE_CPUS]);
    // These processes spend nearly all their time in the kernel, so they leave little trace.
    let spin = |mask| format!("exec taskset {mask} unshare -p -f dd if=/dev/zero of=/dev/null bs=32M");
    let containers = [1, 2].map(|mask| bench.start(&spin(mask)));
    bench.succeed("until [ $(pidof dd | wc -w) = 2 ]; do sleep 0.1; done");
    gdb.run("break done");
    gdb.expect("continue", &["Breakpoint 2, done ("]);
    for container in containers {
        let parent = container.pid();
        bench.succeed(&format!("kill -KILL $(cat /proc/{parent}/task/{parent}/children)"));
    }
    assert_exact(&mut gdb);
}

#[test]
fn beside_a_busy_neighbour_threads_take_turns_and_lose_nothing() {
    let bench = Bench::take();
    let path = usual_path(&bench);
    let neighbour = bench.start("echo busy; while :; do :; done");
    neighbour.wait_for_output("busy");
    let (said, workers) = record_churn(&bench, "", ROUNDS);
    bench.succeed(&format!("kill {}", neighbour.pid()));
    assert_in_order(&said, &[TURNS, "other processes are busy", "mode=parallel"]);
    assert_whole(&workers, path);

    // A container that starts later costs the run in which it fills the buffer, but not the next.
    let mut gdb = bench.debug("--buffer-size 1M ./crew wait");
    run_to_done(&mut gdb);
    gdb.expect("info record", &[WHOLE_CPUS]);
    let pid = gdb.run("python print(gdb.selected_inferior().pid)");
    let pid = pid.trim();
    let is_running = format!("until grep -q '^State:.S' /proc/{pid}/status; do sleep 0.1; done");
    let flood = "i=0; while [ $i -lt 5000 ]; do i=$((i+1)); done";
    let neighbour = bench.start(&format!("{is_running}; {flood}; kill -USR1 {pid}"));
    gdb.expect("continue", &[TURNS, "other processes are busy", "SIGUSR1"]);
    assert_eq!(neighbour.wait(), 0);
    gdb.expect("info record", &["Mode: exact.", "Pinned to CPU 1."]);
    bench.succeed(&format!("kill $(cat /proc/{pid}/task/{pid}/children)"));
}

#[test]
fn where_whole_cpus_cannot_be_traced_threads_take_turns_from_the_second_on() {
    let bench = Bench::take();
    for (options, reason) in [
        ("--sink tmc_etf0", "only an ETR has room"),
        ("--timestamps off", "timestamps are off"),
        ("--filter /tmp/churn", "applies no filter"),
    ] {
        let (said, workers) = record_churn(&bench, options, ROUNDS);
        assert_in_order(&said, &[TURNS, reason]);
        // A thread that stays busy for long enough fills an ETF.
        let (gaps, _) = assert_true(&workers, usual_path(&bench));
        assert!(gaps == 0 || options.contains("etf"), "{options}: {gaps} gaps");
    }

    bench.set(PARANOID, 2);
    let server = bench.start(&unprivileged(&format!("etmdb run --listen 0.0.0.0:{GUEST_PORT} ./crew stay")));
    let mut gdb = bench.session(server);
    let pid = gdb.run("python print(gdb.selected_inferior().pid)");
    gdb.expect("info record", &["Mode: exact. Once there are threads"]);
    assert_eq!(bench.affinities(pid.trim()), "0-1\n");
    assert_in_order(&run_to_done(&mut gdb), &[TURNS, "takes root, or kernel.perf_event_paranoid=0"]);
    assert_eq!(bench.affinities(pid.trim()), "1\n".repeat(5));
    gdb.expect("info record", &["Mode: exact. Threads take turns", "Pinned to CPU 1."]);
    assert_exact(&mut gdb);
}

#[test]
fn pauses_for_values_empty_the_buffer_before_it_wraps() {
    let bench = Bench::take();
    let path = true_path(&bench, 500);
    let (_, mut workers) = record_churn_with(&bench, "--buffer-size 1M", 500);
    // A system call that a pause has put off is made twice, and the path has that once in each round.
    let is_once_a_round = |address: u64| path.iter().filter(|&&own| own == address).count() == 500;
    for stretch in workers.iter_mut().flatten() {
        stretch.dedup_by(|next, last| next == last && is_once_a_round(*last));
    }
    assert_whole(&workers, &path);
}

#[test]
fn an_etr_that_wraps_by_itself_leaves_every_stretch_true() {
    const LONG: u32 = 500;
    let bench = Bench::take();
    let path = true_path(&bench, LONG);
    for options in ["--buffer-size 1M", "--buffer-size 1M --mode parallel"] {
        let (gaps, _) = assert_keeps(&bench, options, LONG, &path, 0.05);
        assert!(gaps > 0, "{options}");
    }
}

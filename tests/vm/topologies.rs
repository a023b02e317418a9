//! Four threads that migrate, on the arrangements of sinks that `threads` does not cover.

use crate::bench::Bench;
use crate::crew::{assert_exact, assert_loss_is_shown, assert_run_is_exact, assert_run_is_true, run_to_done};
use crate::stretches::{assert_stretches_ran, stretches};

#[test]
fn an_etb_is_shared_only_by_turns_or_by_whole_cpus() {
    let bench = Bench::take_with("--topology etb");
    bench.assert_refused("etmdb run --listen :0 --mode parallel ./crew move", &["an ETB's driver", "mode=exact"]);
    // The driver clears all of an ETB's RAM at each time slice, which takes the model long. Values would add many slices.
    assert_run_is_exact(&bench, "--values off ./crew stay", &["Sink: etb0.", "Mode: exact."]);

    // One thread is never on two CPUs at once. Whole CPUs always leave the sink in the same order.
    let log = bench.step_log("./journey");
    for options in ["", "--scope cpu"] {
        let mut gdb = bench.debug(&format!("{options} ./journey"));
        let pid = gdb.run("python print(gdb.selected_inferior().pid)");
        gdb.run_all(&["handle SIGUSR1 nostop", "break *nothing"]);
        gdb.expect("continue", &["Breakpoint 1, nothing ("]);
        gdb.expect("continue", &["Breakpoint 1, nothing ("]);
        gdb.run("delete");
        gdb.expect("continue", &["The process exited normally."]);
        gdb.run("record save /share/recording");
        let kept = stretches(&bench.share().join("recording"), &["--pid", pid.trim()]);
        // On whole CPUs, etmdb's own trace can fill so small a sink.
        assert!(if options.is_empty() { kept == [&log[..]] } else { !kept.is_empty() }, "{kept:x?}");
        assert_stretches_ran(&kept, &log);
    }
}

#[test]
fn per_core_etfs_and_sinks_of_two_kinds_serve_threads_in_parallel() {
    for (topology, sinks) in [
        ("per-core-etf", "ETMv4.\nSink: tmc_etf0 for CPU 0, tmc_etf1 for CPU 1."),
        ("mixed", "ETE and ETMv4.\nSink: trbe0 for CPU 0, tmc_etr0 for CPU 1."),
    ] {
        let bench = Bench::take_with(&format!("--topology {topology}"));
        let mut gdb = bench.debug("./crew move");
        run_to_done(&mut gdb);
        gdb.expect("info record", &[sinks, "Each CPU has its own sink"]);
        assert_exact(&mut gdb);
        gdb.run_all(&["thread 1", "break red"]);
        gdb.expect("reverse-continue", &["hit Breakpoint 2, red ("]);
    }
    assert_run_is_exact(&Bench::take_with("--topology mixed"), "--scope cpu ./crew move", &["Mode: whole CPUs."]);
}

#[test]
fn two_clusters_each_share_their_own_sinks() {
    let bench = Bench::take_with("--topology clusters");
    let status = ["Sink: tmc_etr0 for CPUs 0-1, tmc_etr1 for CPUs 2-3.", "Threads share the sink"];
    assert_run_is_exact(&bench, "./crew move", &status);
    assert_run_is_true(&bench, "--mode parallel ./crew move", &status);
    assert_loss_is_shown(&bench, "skipped-copy=3");

    let reasons = ["CPUs 0-1 (no path to tmc_etf1)", "cpus=2-3", "sink=default"];
    bench.assert_refused("etmdb run --listen :0 --sink tmc_etf1 ./crew stay", &reasons);
    let other = bench.start("exec etmdb run --listen :0 --cpus 0 ./journey");
    other.wait_for_output("Listening on");
    assert_run_is_exact(&bench, "--sink tmc_etf1 --cpus 2-3 ./crew stay", &["Sink: tmc_etf1."]);
    bench.succeed(&format!("kill {}", other.pid()));
    assert_eq!(other.wait(), 0);
}

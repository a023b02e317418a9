//! Four threads that migrate, on the arrangements of sinks that `threads` does not cover.

use crate::bench::Bench;
use crate::guest::Cpu;
use crate::support::assert_in_order;
use crate::threads::{LIST_CALLS, assert_exact, assert_loss_is_shown, assert_refused};

#[test]
fn an_etb_is_shared_only_by_turns_or_by_whole_cpus() {
    let bench = Bench::take();
    bench.rewire("topology=etb");
    assert_refused(&bench, "etmdb run --listen :0 --mode parallel ./crew move", &["an ETB's driver", "mode=exact"]);
    let transcript = bench.debug("--mode exact ./crew stay", LIST_CALLS);
    assert_exact(&transcript);
    assert_in_order(&transcript, &["Sink: etb0."]);

    // One thread is never on two CPUs at once. Whole CPUs always leave the sink in the same order.
    let log = bench.step_log("./journey");
    let commands =
        ["handle SIGUSR1 nostop", "break *nothing", "continue", "continue", "delete", "continue", "info record"];
    for options in ["", "--scope cpu"] {
        let transcript = bench.debug(&format!("{options} ./journey"), &commands);
        assert_in_order(&transcript, &[&format!("Recorded {} instructions", log.len()), "(0 gaps)"]);
    }
    bench.rewire("");
}

#[test]
fn per_core_etfs_and_sinks_of_two_kinds_serve_threads_in_parallel() {
    let bench = Bench::take();
    for (topology, sinks) in [
        ("per-core-etf", "ETMv4.\nSink: tmc_etf0 for CPU 0, tmc_etf1 for CPU 1."),
        ("mixed", "ETE and ETMv4.\nSink: trbe0 for CPU 0, tmc_etr1 for CPU 1."),
    ] {
        bench.rewire(&format!("topology={topology}"));
        let order = ["thread 1", "break red", "reverse-continue"];
        let transcript = bench.debug("./crew move", &[LIST_CALLS, &order].concat());
        assert_exact(&transcript);
        assert_in_order(&transcript, &[sinks, "Each CPU has its own sink", "hit Breakpoint 2, red"]);
    }
    assert_exact(&bench.debug("--scope cpu ./crew move", LIST_CALLS));
    bench.rewire("");
}

#[test]
fn two_clusters_each_share_their_own_sinks() {
    let bench = Bench::boot(Cpu::FourCortexA57);
    bench.rewire("topology=clusters");
    let transcript = bench.debug("./crew move", LIST_CALLS);
    assert_exact(&transcript);
    assert_in_order(&transcript, &["Sink: tmc_etr0 for CPUs 0-1, tmc_etr1 for CPUs 2-3.", "Threads share the sink"]);
    assert_loss_is_shown(&bench, "skip_copy");

    let reasons = ["CPUs 0-1 (no path to tmc_etf1)", "cpus=2-3", "sink=default"];
    assert_refused(&bench, "etmdb run --listen :0 --sink tmc_etf1 ./crew stay", &reasons);
    let other = bench.start("exec etmdb run --listen :0 --cpus 0 ./journey");
    other.wait_for_output("Listening on");
    assert_exact(&bench.debug("--sink tmc_etf1 --cpus 2-3 ./crew stay", LIST_CALLS));
}

//! `etmdb doctor` on machines that can trace, and on ones that cannot.

use serde_json::{Value, json};

use crate::bench::{Bench, unprivileged};
use crate::support::assert_in_order;

#[track_caller]
fn assert_verdict(bench: &Bench, command: &str, status: i32, expected: &[&str]) {
    let (actual, output) = bench.shell(command);
    assert_eq!(actual, status, "{output}");
    assert_in_order(&output, expected);
}

#[test]
fn doctor_passes_only_a_machine_whose_trace_is_right() {
    let bench = Bench::take();
    let cpu = "CPU 1: ETMv4, default sink tmc_etr0, self-test passed (401 instructions)";
    assert_verdict(&bench, "etmdb doctor", 0, &["Sink tmc_etf0: reached by CPUs 0-1", cpu, "Hardware tracing works."]);
    assert_verdict(
        &bench,
        &unprivileged("etmdb doctor"),
        1,
        &["CPU 0: ETMv4\n", "sysctl kernel.perf_event_paranoid=2"],
    );

    // These tracers start, but trace nothing, as when the firmware forbids it.
    bench.habits("silent");
    assert_verdict(&bench, "etmdb doctor", 1, &["delivered no instructions", "failed on CPUs 0-1", "firmware"]);
}

#[test]
fn doctor_reports_which_cpus_reach_which_sinks() {
    let bench = Bench::take_with("--topology trbe --no-tracer 0");
    assert_verdict(&bench, "etmdb doctor", 0, &["CPU 0: no tracer", "works, but not on CPU 0. Record with --cpus 1."]);
    let report: Value = serde_json::from_str(&bench.shell("etmdb doctor --json").1).unwrap();
    assert_eq!((&report["works"], &report["sinks"]), (&json!(true), &json!([{ "name": "trbe1", "cpus": [1] }])));
    assert_eq!(report["cpus"][0], json!({ "cpu": 0, "tracer": null, "default_sink": null, "self_test": null }));
    assert_eq!(report["cpus"][1]["tracer"]["protocol"], "ETE");
    assert_eq!(report["cpus"][1]["self_test"], json!({ "passed": true, "problem": null }));
}

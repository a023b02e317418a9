//! `etmdb doctor` on machines that can trace, and on ones that cannot.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::bench::{Bench, PARANOID, debug_on_host, unprivileged};
use crate::support::{assert_in_order, succeed};

const CHECKS: [&str; 6] = ["path", "threads", "breakpoint", "step", "signal", "wrap"];

#[track_caller]
fn assert_verdict(bench: &Bench, command: &str, status: i32, expected: &[&str]) {
    let (actual, output) = bench.shell(command);
    assert_eq!(actual, status, "{output}");
    assert_in_order(&output, expected);
}

/// Runs `etmdb doctor --json OPTIONS`, whose checks must all have this result, and returns its report.
#[track_caller]
pub fn assert_all_checks(bench: &Bench, options: &str, result: &str) -> Value {
    let (status, output) = bench.shell(&format!("etmdb doctor --json {options} 2>/dev/null"));
    let report: Value = serde_json::from_str(&output).unwrap();
    let checks = report["checks"].as_array().unwrap().iter();
    let mut results: Vec<_> = checks.map(|check| json!([check["name"], check["result"]])).collect();
    results.dedup();
    assert_eq!(results, CHECKS.map(|name| json!([name, result])), "{output}");
    assert_eq!((status, &report["works"]), (i32::from(result == "failed"), &json!(result != "failed")));
    report
}

/// Returns the last check of this name.
pub fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().rfind(|check| check["name"] == name).unwrap()
}

#[test]
fn doctor_names_each_check_for_root_and_for_a_user() {
    let bench = Bench::take();
    let expected = [
        "Sink tmc_etf0: reached by CPUs 0-1",
        "CPU 1: ETMv4, default sink tmc_etr0, self-test passed (401 instructions)",
        "Check threads: passed (",
        "  Mode: ",
        "Check breakpoint: passed (401 instructions)",
        "Check step: passed (401 instructions)",
        "Check signal: passed (412 instructions)",
        "Check wrap: passed (a gap, and then ",
        "Hardware tracing works.",
    ];
    assert_verdict(&bench, "etmdb doctor", 0, &expected);
    let as_user = unprivileged("etmdb doctor");
    assert_verdict(&bench, &as_user, 1, &["CPU 0: ETMv4\n", "sysctl kernel.perf_event_paranoid=2"]);
    bench.set(PARANOID, 2);
    // The test program then has to run from a file.
    bench.set("/proc/sys/vm/memfd_noexec", 2);
    assert_verdict(&bench, &as_user, 0, &expected);
}

#[test]
fn each_check_fails_on_a_tracer_that_is_silent_or_wrong() {
    let bench = Bench::take();
    // These tracers start, but trace nothing, as when the firmware forbids it.
    bench.habits("silent");
    let report = assert_all_checks(&bench, "", "failed");
    assert_eq!(
        report["cpus"][0]["self_test"],
        json!({ "passed": false, "problem": "the sink delivered no instructions" })
    );
    assert_in_order(report["problem"].as_str().unwrap(), &["failed on CPUs 0-1", "firmware", "--save"]);

    // The shortest check has 100 conditional branches, so one CPU runs 50. An odd interval strikes both branches of the
    // wrap's loop.
    bench.habits("wrong-atoms=41");
    let report = assert_all_checks(&bench, "--save /share/failed.tar", "failed");
    assert_in_order(check(&report, "wrap")["cause"].as_str().unwrap(), &["not the path that ran"]);
    let members = succeed(Command::new("tar").args(["tf", "failed.tar"]).current_dir(bench.share()));
    let names = ["path-cpu0", "path-cpu1"].iter().chain(&CHECKS[1..]);
    assert_eq!(members, names.fold("manifest.json\n".to_owned(), |all, name| all + name + ".etmdb\n"));
}

#[test]
fn the_habits_of_real_tracers_pass_and_an_overflow_is_called_one() {
    let bench = Bench::take();
    bench.habits("a53-opening trace-on-in-sync dense-timestamps short-exception");
    assert_all_checks(&bench, "", "passed");
    // A tracer overflows within 75 branches, and the shortest check has 300.
    bench.habits("overflow=50");
    assert_all_checks(&bench, "", "overflowed");
}

#[test]
fn what_doctor_saves_can_be_replayed_and_holds_nothing_else() {
    let bench = Bench::take();
    let bystander = bench.start("exec sh -c 'while :; do sleep 0.01; done'");
    bench.succeed("PASSWORD=swordfish etmdb doctor --save /share/doctor.tar");
    bench.succeed(&format!("kill {}", bystander.pid()));

    let saved = fs::read(bench.share().join("doctor.tar")).unwrap();
    for private in ["swordfish", "busybox", "/bin/etmdb"] {
        assert!(memchr::memmem::find(&saved, private.as_bytes()).is_none(), "{private}");
    }
    succeed(Command::new("tar").args(["xf", "doctor.tar"]).current_dir(bench.share()));
    let manifest: Value = serde_json::from_slice(&fs::read(bench.share().join("manifest.json")).unwrap()).unwrap();
    assert_eq!(manifest["findings"]["works"], true);

    // The trace itself, and not only the list of threads, has no context but those of the two threads.
    let threads = bench.share().join("threads.etmdb");
    let packets = succeed(Command::new(env!("CARGO_BIN_EXE_etmdb")).args(["decode", "--format=packets"]).arg(&threads));
    let named = packets.lines().filter_map(|line| line.split_once(" thread ")?.1.split(' ').next());
    let mut named: Vec<_> = named.collect();
    named.sort_unstable();
    named.dedup();
    assert!(named.len() <= 2, "{named:?}");

    let mut gdb = debug_on_host("replay", &bench.share().join("signal.etmdb"));
    gdb.expect("monitor info record", &["Recorded 412 instructions", "(0 gaps)"]);
    gdb.run("break *handler");
    gdb.expect("reverse-continue", &["Breakpoint 1, ", " in handler ()"]);
}

#[test]
fn doctor_checks_the_sink_that_is_named() {
    let bench = Bench::take();
    let report = assert_all_checks(&bench, "--sink tmc_etf0", "passed");
    assert_eq!(CHECKS.map(|name| &check(&report, name)["sink"]), ["tmc_etf0"; 6]);
    assert_verdict(&bench, "etmdb doctor --sink etr", 1, &["no sink named etr. The sinks are: tmc_etf0, tmc_etr0"]);

    let bench = Bench::take_with("--topology per-core");
    let verdict = "works, but not on CPU 0 (no path to tmc_etr1). Record with --cpus 1.";
    assert_verdict(&bench, "etmdb doctor --sink tmc_etr1", 0, &["Sink of the checks: tmc_etr1", verdict]);
}

#[test]
fn doctor_passes_with_a_sink_for_each_cpu() {
    for topology in ["per-core", "trbe"] {
        let report = assert_all_checks(&Bench::take_with(&format!("--topology {topology}")), "", "passed");
        assert_in_order(check(&report, "threads")["mode"].as_str().unwrap(), &["Each CPU has its own sink"]);
    }
}

#[test]
fn doctor_reports_which_cpus_reach_which_sinks() {
    let bench = Bench::take_with("--topology trbe --no-tracer 0");
    let skipped = "Check threads: skipped: it takes two CPUs, and only CPU 1 can be traced";
    let verdict = "works, but not on CPU 0 (no tracer). Record with --cpus 1.";
    assert_verdict(&bench, "etmdb doctor", 0, &["CPU 0: no tracer", skipped, verdict]);
    let report: Value = serde_json::from_str(&bench.shell("etmdb doctor --json").1).unwrap();
    assert_eq!((&report["works"], &report["sinks"]), (&json!(true), &json!([{ "name": "trbe1", "cpus": [1] }])));
    assert_eq!(report["cpus"][0], json!({ "cpu": 0, "tracer": null, "default_sink": null, "self_test": null }));
    assert_eq!(report["cpus"][1]["tracer"]["protocol"], "ETE");
    assert_eq!(report["cpus"][1]["self_test"], json!({ "passed": true, "problem": null }));
}

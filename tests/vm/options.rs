//! What each option of a recording does to the history, against a single-step log of the same program.

use std::ops::Range;
use std::process::Command;

use crate::bench::{Bench, END_OF_HISTORY, debug_on_host};
use crate::crew::{assert_run_is_exact, calls_in, expected_calls, listings, run_to_done};
use crate::perf;
use crate::stretches::{assert_stretches_ran, decode, record, stretches};
use crate::support::{assert_in_order, succeed};

pub fn symbol(bench: &Bench, program: &str, name: &str) -> Range<u64> {
    let table = succeed(Command::new("aarch64-linux-gnu-nm").arg("-S").arg(bench.share().join(program)));
    let line = table.lines().find(|line| line.ends_with(&format!(" {name}"))).unwrap();
    let [start, size] = [0, 1].map(|field| u64::from_str_radix(line.split(' ').nth(field).unwrap(), 16).unwrap());
    start..start + size
}

fn calls_across_gaps(listings: &[String; 4]) -> [String; 4] {
    calls_in(listings).map(|calls| calls.replace('|', ""))
}

#[test]
fn cycle_counts_and_a_return_stack_leave_the_history_exact() {
    let bench = Bench::take();
    let log = bench.step_log("./long-journey");
    let [plain, rich] = ["off", "on"].map(|on| {
        let recording = record(&bench, &format!("--cycles {on} --retstack {on} ./long-journey"));
        assert_eq!(stretches(&recording, &[]), std::slice::from_ref(&log));
        // OpenCSD reads it with the registers that we saved, and so checks them and the board.
        succeed(Command::new("tar").arg("-xf").arg(&recording).arg("-C").arg(bench.share()));
        let theirs = perf::script(&bench.share().join("perf.data"), &bench.share().join("sysroot"));
        assert_eq!(Vec::from_iter(theirs.into_values()), std::slice::from_ref(&log));
        let packets = decode(&recording, &["--format", "packets"]);
        ["cycle-count", "address"].map(|kind| packets.split_whitespace().filter(|&word| word == kind).count())
    });
    assert!(plain[0] == 0 && rich[0] > 10 && rich[1] < plain[1] * 3 / 4, "{plain:?} {rich:?}");

    // The count of time slices must read past the cycles in a timestamp.
    let status = ["Cycle counts are in", "return stack is on"];
    assert_run_is_exact(&bench, "--cycles on --retstack on ./crew move", &status);
}

#[test]
fn a_filter_keeps_each_visit_to_its_functions_with_a_gap_between() {
    let bench = Bench::take_with("--topology per-core");
    let log = bench.step_log("./journey");
    // The handler that interrupts `system_calls` is outside the filter, and the trace has no sign of it.
    let names = ["fibonacci", "system_calls", "nothing"];
    let ranges = names.map(|name| symbol(&bench, "journey", name));
    let visits = log.split(|pc| !ranges.iter().any(|range| range.contains(pc))).filter(|visit| !visit.is_empty());
    let recording = record(&bench, &format!("--filter {} ./journey", names.join(",")));
    assert_eq!(stretches(&recording, &[]), Vec::from_iter(visits));

    // The breakpoint that ends `finish` is an exception on the very edge of the filter.
    let mut gdb = bench.debug("--filter nothing ./journey");
    gdb.run_all(&["handle SIGUSR1 nostop", "break *nothing"]);
    gdb.expect("continue", &["Breakpoint 1, nothing ("]);
    gdb.expect("finish", &["repeat ("]);
    gdb.expect("continue", &["Breakpoint 1, nothing ("]);
    gdb.expect("stepi", &["repeat ("]);
    gdb.expect("info record", &["Recorded 2 instructions"]);
    gdb.run("record save /share/recording");
    gdb.end();
    assert_eq!(stretches(&recording, &[]), [[ranges[2].start]; 2]);

    let mut gdb = bench.debug("--filter red,green@crew ./crew move");
    run_to_done(&mut gdb);
    gdb.expect("info record", &["Filter: red, green@crew."]);
    assert_eq!(calls_across_gaps(&listings(&mut gdb)), expected_calls().map(|calls| calls.replace('b', "")));
}

#[test]
fn a_filter_takes_a_library_that_is_not_loaded_yet_and_refuses_what_it_cannot_trace() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--no-record ./features load");
    gdb.expect_error("record btrace etm filter=remember", &["give its path"]);
    gdb.expect_error("record btrace etm filter=./absent.so", &["No such file"]);
    gdb.expect_error("record btrace etm filter=/dev/null", &["not a file"]);
    gdb.expect_error("record btrace etm filter=add,hit,done,inner,outer", &["5 address ranges"]);
    gdb.expect_error("record btrace etm filter=add kernel=on", &["kernel out"]);
    gdb.expect_error("record btrace etm filter=add scope=cpu", &["only to threads"]);
    gdb.run_all(&["record btrace etm filter=./plugin.so", "break done"]);
    gdb.expect("continue", &["Breakpoint 1, done ("]);
    let listing = gdb.expect("record function-call-history 1,100", &["\tremember\n"]);
    assert!(!listing.contains("dlopen") && !listing.contains("\tload"));
}

#[test]
fn a_filter_names_files_as_a_process_in_a_chroot_does() {
    let bench = Bench::take();
    let furnish = "rm -rf jail; mkdir jail && cp features-static jail/inmate && ln -s /inmate jail/link";
    bench.succeed(furnish);
    let program = bench.start("exec chroot jail /inmate idle");
    program.wait_for_output("idle");
    let mut gdb = bench.session(bench.serve("attach", &format!("--filter hit@/link {}", program.pid())));
    gdb.run("set var released = 1");
    gdb.expect("continue", &["The process exited with code 012."]);
    assert!(!gdb.expect("record function-call-history 1,100", &["\thit\n"]).contains("\tusleep"));
    gdb.expect("continue", &["exited with code 012]"]);
    assert_eq!(program.wait(), 10);
}

#[test]
fn the_kernel_is_decoded_as_it_has_patched_itself() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--kernel on ./journey");
    gdb.run("break *system_calls");
    gdb.expect("continue", &["Breakpoint 1, system_calls ("]);
    let calls = ["\t_start\n", "\tvectors\n", "\tdo_el0_svc\n", "\t__arm64_sys_read\n", "\t_start\n", "\tfibonacci\n"];
    gdb.run("set record function-call-history-size unlimited");
    gdb.expect("record function-call-history 1", &calls);
    gdb.run("delete");
    gdb.expect("reverse-continue", &[END_OF_HISTORY]);
    gdb.run("break *do_el0_svc");
    gdb.expect("continue", &["Breakpoint 2,"]);
    gdb.expect("backtrace 1", &["#0 ", " in do_el0_svc ()"]);
    // The kernel's file has a `nop` here.
    gdb.expect("x/i $pc", &["\tmov\tx9, x30"]);
    gdb.expect("info record", &["traced too"]);
    gdb.end();

    let mut gdb = bench.debug("--kernel on --scope cpu ./crew move");
    run_to_done(&mut gdb);
    let listings = listings(&mut gdb);
    assert_eq!(calls_across_gaps(&listings), expected_calls());
    assert!(listings.iter().all(|listing| listing.contains("\tdo_el0_svc\n")));
}

#[test]
fn whole_cpus_give_each_thread_its_calls_or_a_gap() {
    let bench = Bench::take();
    assert_run_is_exact(&bench, "--scope cpu ./crew move", &["Mode: whole CPUs.", "Scope: all that runs on CPUs 0-1."]);

    let mut gdb = bench.debug("--scope cpu --cpus 1 ./crew move");
    assert_in_order(&run_to_done(&mut gdb), &["A thread ran on CPU 0, which is not traced"]);
    assert!(calls_in(&listings(&mut gdb)).iter().all(|calls| calls.contains('|')));
    gdb.end();

    let mut gdb = bench.debug("--scope cpu --cpus 1 --buffer-size 8K ./churn 20");
    run_to_done(&mut gdb);
    gdb.expect("info record", &["the trace buffer wrapped"]);
}

#[test]
fn whole_cpus_stop_listing_a_thread_once_it_has_gone() {
    let bench = Bench::take();
    let mut gdb = bench.debug("--scope cpu ./crew leave");
    run_to_done(&mut gdb);
    gdb.run_all(&["stepi 5", "record save /share/recording"]);
    let manifest = succeed(Command::new("tar").args(["xOf", "recording", "manifest.json"]).current_dir(bench.share()));
    let manifest: serde_json::Value = serde_json::from_str(&manifest).unwrap();
    let hands = manifest["threads"].as_array().unwrap().iter();
    let hands: Vec<_> =
        hands.filter(|thread| thread["name"].as_str().is_some_and(|name| name.starts_with("hand"))).collect();
    let runs = manifest["journal"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|entry| entry["together"].as_array()?.iter().find_map(|part| part.get("spaces")));
    let listed: Vec<_> =
        runs.map(|spaces| hands.iter().filter(|hand| spaces.get(hand["id"].to_string()).is_some()).count()).collect();
    assert_eq!((listed.iter().max(), listed.last()), (Some(&4), Some(&0)), "{listed:?}");
}

#[test]
fn another_process_on_a_traced_cpu_is_in_the_recording_with_its_own_code() {
    let bench = Bench::take();
    let log = bench.step_log("./journey");
    // The test's own commands keep off the traced CPU, where they would fill the buffer.
    bench.succeed("taskset -p 1 1");
    let (idle, other) = (bench.start("exec ./crew wait"), bench.start_at_gate("taskset 2 ./journey"));
    idle.wait_for_output("child ");
    let (pid, other_pid) = (idle.pid(), other.pid().to_string());
    let recorder = bench.start(&format!("exec etmdb record -o /share/wide --scope cpu --cpus 1 --pid {pid}"));
    recorder.wait_for_output("Recording process");
    // The recorder lets the process go on only once the tracers are running.
    bench.succeed(&format!("while grep -q 'tracing stop' /proc/{pid}/status; do :; done; echo >gate"));
    assert_eq!(other.wait(), 0);
    bench.succeed(&format!("kill {}", recorder.pid()));
    assert_eq!(recorder.wait(), 0, "{}", recorder.output());
    bench.succeed(&format!("kill -- -{pid}; taskset -p 3 1"));

    // `journey` is traced from its `read` until it first moves to CPU 0, and again once it is back.
    let recording = bench.share().join("wide");
    let [migrate, start] = ["migrate", "_start"].map(|name| symbol(&bench, "journey", name));
    let seen = stretches(&recording, &["--pid", &other_pid]);
    assert_stretches_ran(&seen, &log);
    let (seen, until_move) = (seen.concat(), log.iter().position(|pc| migrate.contains(pc)).unwrap());
    let woke = log.iter().position(|&pc| pc == seen[0]).unwrap();
    assert!(start.contains(&seen[0]) && seen.starts_with(&log[woke..until_move]) && seen.len() < log.len() - woke);

    let mut gdb = debug_on_host(&format!("replay --pid {other_pid}"), &recording);
    gdb.expect("info threads", &["\"journey\""]);
    gdb.run("break handler");
    gdb.expect("reverse-continue", &["Breakpoint 1, handler ("]);
    let threads = debug_on_host("replay", &recording).expect("info threads", &["\"hand3\""]);
    assert!(!threads.contains("journey"));
}

#[test]
fn an_option_that_one_tracer_lacks_is_refused_with_the_cpus_that_have_it() {
    let bench = Bench::take_with("--basic-tracer 0");
    let run = |options: &str| format!("etmdb run --listen :0 {options} ./journey");
    for (options, lack) in
        [("--cycles on", "cycle counts"), ("--retstack on", "return stack"), ("--filter migrate", "comparators")]
    {
        bench.assert_refused(&run(options), &["the tracer of CPU 0 lacks", lack, "cpus=1"]);
    }
    bench.assert_refused(&run("--timestamps on"), &["a tracer has no timestamps"]);
    bench.assert_refused(&run("--scope cpu"), &["no context IDs", "scope=thread"]);
    bench.assert_refused(&run("--mode parallel"), &["no context IDs", "mode=exact"]);
    assert_run_is_exact(&bench, "--cpus 1 --cycles on --retstack on ./crew stay", &[]);
}

//! What differs between kernels: page table isolation, and the options that older ones offer.

use crate::bench::{Bench, END_OF_HISTORY};
use crate::crew::assert_run_is_exact;
use crate::doctor::{assert_all_checks, check};
use crate::support::assert_in_order;

const FORMATS: &str = "/sys/bus/event_source/devices/cs_etm/format";

/// Runs a test while sysfs shows only the options of Linux 5.4 and 5.10, with context IDs at this bit.
fn with_old_formats(bench: &Bench, context_id_bit: u32, test: impl FnOnce()) {
    bench.succeed(&format!(
        "mkdir -p format && (cd {FORMATS} && cp cycacc timestamp retstack sinkid /tmp/format) && \
         echo config:{context_id_bit} >format/contextid && mount --bind format {FORMATS}"
    ));
    test();
    bench.succeed(&format!("umount {FORMATS} && rm -r format"));
}

#[test]
fn the_options_of_linux_5_4_are_enough_for_threads_in_parallel() {
    let bench = Bench::take();
    with_old_formats(&bench, 14, || {
        assert_all_checks(&bench, "", "passed");
        assert_run_is_exact(&bench, "--scope cpu ./crew move", &["Sink: tmc_etr0."]);
    });
    let bench = Bench::take_with("--topology per-core");
    with_old_formats(&bench, 14, || {
        assert_run_is_exact(&bench, "./crew move", &["Sink: tmc_etr0 for CPU 0, tmc_etr1 for CPU 1."]);
    });
}

#[test]
fn context_ids_that_are_not_thread_ids_are_found_out() {
    let bench = Bench::take();
    // The driver ignores this bit, so the trace names no thread.
    with_old_formats(&bench, 13, || {
        bench.assert_refused("etmdb run --listen :0 --mode parallel ./crew move", &["no thread IDs", "mode=exact"]);
        let report = assert_all_checks(&bench, "", "passed");
        assert_in_order(check(&report, "threads")["mode"].as_str().unwrap(), &["exact"]);
    });
}

#[test]
fn the_kernel_is_entered_and_left_with_no_gap_under_kpti() {
    for kernel in ["6.12", "newest"] {
        let bench = Bench::take_with(&format!("--kernel {kernel} --append kpti=1"));
        let mut gdb = bench.debug("--kernel on ./journey");
        gdb.run_all(&["break *system_calls", "set record function-call-history-size unlimited"]);
        gdb.expect("continue", &["Breakpoint 1, system_calls ("]);
        let calls = ["\ttramp_exit\n", "\t_start\n", "\ttramp_vectors\n", "\tvectors\n", "\t__arm64_sys_read\n"];
        let listing = gdb.expect("record function-call-history 1", &calls);
        // The tracer stops at the end of each time slice.
        let gaps = listing.lines().filter(|line| line.starts_with("[gap"));
        assert_eq!(Vec::from_iter(gaps.filter(|gap| !gap.contains("tracing was off"))), [""; 0]);
        gdb.run("delete");
        gdb.expect("reverse-continue", &[END_OF_HISTORY]);
        gdb.end();
        if kernel == "newest" {
            // This kernel is asked for fewer timestamps, which must still order a thread's moves.
            assert_all_checks(&bench, "", "passed");
            assert_run_is_exact(&bench, "./crew move", &["Mode: parallel."]);
        }
    }
}

#[test]
fn kpti_is_named_as_the_reason_why_there_is_no_trbe() {
    let bench = Bench::take_with("--topology trbe --append kpti=1");
    for command in ["etmdb doctor", "etmdb run --listen :0 ./journey"] {
        bench.assert_refused(command, &["no CoreSight sink", "(KPTI) is on, as it is here", "boot with kpti=off"]);
    }
}

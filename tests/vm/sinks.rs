//! What each kind of sink really holds, and what etmdb says of that.

use crate::bench::{Bench, provoke};
use crate::crew::assert_run_is_exact;
use crate::stretches::{assert_same_instructions, assert_stretches_ran, record, stretches};

#[test]
fn a_buffer_that_the_driver_cannot_allocate_gives_way_to_the_largest_that_it_can() {
    let bench = Bench::take();
    let server = bench.serve("run", "--buffer-size 256M ./journey");
    let said = server.output();
    let mut gdb = bench.session(server);
    gdb.run("stepi 5");
    let words = bench.succeed("cat /sys/bus/coresight/devices/tmc_etr0/mgmt/rsz");
    let kib = u64::from_str_radix(words.trim().trim_start_matches("0x"), 16).unwrap() * 4 / 1024;
    assert!((8 << 10..256 << 10).contains(&kib), "{kib}");
    assert!(said.contains(&format!("{kib} KiB instead of 262144 KiB, which the ETR's driver")), "{said}");
    gdb.expect("info record", &[&format!("Buffer size: {kib}kB.")]);
}

#[test]
fn the_advice_after_a_wrap_fits_the_sink() {
    for (board, options, advice) in [
        ("", "--buffer-size 16K", "To keep more, raise buffer-size (now 16kB): record btrace etm buffer-size=N."),
        ("", "--sink tmc_etf0 --buffer-size 16K", "To keep more, raise buffer-size (now 16kB)"),
        (
            "",
            "--sink tmc_etf0",
            "tmc_etf0 holds only 64kB at a time, whatever the buffer's size. To keep more, use an ETR",
        ),
        ("--topology etf", "", "whatever the buffer's size. To keep more, trace less"),
        ("--topology trbe", "--buffer-size 16K", "raise buffer-size (now 16kB): record btrace etm buffer-size=N.\n"),
    ] {
        let bench = Bench::take_with(board);
        let mut gdb = bench.debug(&format!("--values off {options} ./churn 2000 alone"));
        gdb.run_all(&["break done", "continue"]);
        gdb.expect("info record", &["because the trace buffer wrapped", advice]);
    }
}

#[test]
fn a_neoverse_n2s_trbe_works_after_its_first_time_slice_and_the_kernel_does_not_warn() {
    let bench = Bench::take_with("--topology trbe --cpu neoverse-n2");
    assert!(bench.succeed("dmesg").contains("2139208"), "the driver has no workaround to apply");
    assert_run_is_exact(&bench, "./crew move", &["Source: CoreSight ETE."]);

    let log = bench.step_log("./long-journey");
    assert_same_instructions(&stretches(&record(&bench, "./long-journey"), &[]).concat(), &log);
    // Each time slice starts a page, so the scheduler decides where this TRBE pauses. That can be at the very end.
    provoke("the program's end in its trace", || {
        let kept = stretches(&record(&bench, "--buffer-size 8K ./long-journey"), &[]);
        assert!(kept.concat().len() < log.len());
        assert_stretches_ran(&kept, &log);
        let has_end = log.ends_with(kept.last().unwrap());
        assert!(has_end || bench.succeed("etmdb info /share/recording").contains("after the end:"));
        has_end.then_some(())
    });
    let messages = bench.succeed("dmesg");
    assert!(!messages.contains("WARNING"), "{messages}");
}

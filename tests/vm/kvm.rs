//! Real KVM guests, on a CPU whose tracer cannot leave them out.

use crate::bench::{Bench, END_OF_HISTORY, debug_on_host};
use crate::crew::{assert_exact, assert_run_is_exact, calls_in, listings, run_to_done};
use crate::support::assert_in_order;
use crate::support::gdb::Gdb;

const WARNING: &str = "A KVM guest may have been traced";
const TURNS: [&str; 2] = ["The threads take turns", "this machine runs a KVM guest"];

/// Returns the whole `record function-call-history`, which must not have the function at the guest's address.
#[track_caller]
fn calls(gdb: &mut Gdb) -> String {
    gdb.run("set record function-call-history-size unlimited");
    let listing = gdb.run("record function-call-history 1");
    assert!(!listing.contains("decoy"), "{listing}");
    listing
}

fn a_run_that_makes_and_destroys_a_guest_is_a_gap(bench: &Bench, options: &str) {
    let mut gdb = bench.debug(&format!("{options} ./hypervisor"));
    gdb.run_all(&["tbreak *before", "continue", "stepi", "tbreak *after"]);
    gdb.expect("continue", &[WARNING, "after ("]);
    gdb.run("stepi");
    let listing = calls(&mut gdb);
    assert_in_order(&listing, &["\tbefore\n"]);
    assert!(!listing.contains("inside"), "{listing}");
    // Whole CPUs are not trusted again.
    assert_eq!(listing.contains("\tafter\n"), !options.contains("scope"), "{listing}");
    gdb.expect("reverse-continue", &["crossed a gap", "[KVM guest]", END_OF_HISTORY]);
}

fn a_guest_that_is_there_at_the_stops_is_a_gap_in_a_saved_recording_too(bench: &Bench) {
    // A pause for values could keep some calls from before the guest is made.
    let mut gdb = bench.debug("--values off ./hypervisor");
    gdb.run_all(&["tbreak *before", "continue", "stepi", "tbreak *inside", "continue", "stepi 3"]);
    gdb.run("record save /share/recording");
    gdb.end();

    let mut gdb = debug_on_host("replay", &bench.share().join("recording"));
    gdb.load_script();
    assert!(calls(&mut gdb).ends_with("\tbefore\n"));
    gdb.expect("backtrace", &[" main ("]);
    gdb.expect("reverse-stepi", &["crossed a gap", "[KVM guest]", "before ("]);
}

fn beside_another_processs_guest_threads_take_turns(bench: &Bench) {
    assert_run_is_exact(bench, "./crew move", &["whole CPUs are traced"]);

    // A pause for values would end the run, and the threads would take turns from there.
    let mut gdb = bench.debug("--values off ./crew stay");
    gdb.run_all(&["tbreak red", "continue", "break done"]);
    let neighbour = bench.start("exec ./hypervisor stay");
    neighbour.wait_for_output("staying");
    gdb.expect("continue", &[WARNING, "done ("]);
    // The first call of `red` came after that stop.
    assert!(!calls_in(&listings(&mut gdb)).concat().contains('r'));
    gdb.run("stepi");
    gdb.expect("info record", &["Mode: exact.", TURNS[1]]);
    gdb.end();

    let mut gdb = bench.debug("./crew stay");
    assert_in_order(&run_to_done(&mut gdb), &TURNS);
    assert_exact(&mut gdb);
    bench.succeed(&format!("kill {}", neighbour.pid()));
}

#[test]
fn a_guests_code_is_never_taken_for_the_hosts() {
    let bench = Bench::take_with("--kvm");
    for options in ["", "--mode exact", "--scope cpu"] {
        a_run_that_makes_and_destroys_a_guest_is_a_gap(&bench, options);
    }
    a_guest_that_is_there_at_the_stops_is_a_gap_in_a_saved_recording_too(&bench);
    beside_another_processs_guest_threads_take_turns(&bench);
}

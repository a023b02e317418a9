//! Catchpoints and questions on a board.

use crate::bench::{Bench, debug_on_host};
use crate::support::assert_in_order;
use crate::support::gdb::Gdb;

/// Asks of `questions`, which stands at its abort.
fn ask(gdb: &mut Gdb) {
    gdb.load_script();
    gdb.expect("record heap stale", &["The pointer is stale.", "worker (questions.c:21)", "main (questions.c:33)"]);
    gdb.expect("reverse-continue", &["received signal SIGUSR1"]);
    gdb.expect("print $_siginfo._sifields._rt.si_sigval.sival_int", &["= 77\n"]);
    gdb.expect("call (int)write(1, letters, counter / 10)", &["abc", "= 3\n"]);
    gdb.expect("record last counter", &["Old value = 20\nNew value = 30\n"]);
    gdb.expect("record last", &["Old value = 10\nNew value = 20\n", "counter = 20;"]);
}

#[test]
fn the_past_answers_live_and_from_a_recording_on_the_host() {
    let bench = Bench::take();
    let mut gdb = bench.debug("./questions");
    gdb.expect("continue", &["signal SIGUSR1"]);
    gdb.expect("continue", &["signal SIGABRT"]);
    gdb.run("monitor record save /share/questions.etmdb");
    ask(&mut gdb);
    ask(&mut debug_on_host("replay", &bench.share().join("questions.etmdb")));
}

#[test]
fn a_system_call_is_caught_live_as_it_is_in_the_past() {
    let bench = Bench::take();
    for options in ["", "--values off"] {
        let mut gdb = bench.debug(&format!("{options} ./questions"));
        gdb.run_all(&["break checkpoint", "continue", "catch syscall read openat", "handle SIGUSR1 nostop noprint"]);
        let stop = |gdb: &mut Gdb, command| gdb.run(command) + &gdb.run("output {$x0, $x1, (long)letters[0]}");
        let live = [(); 4].map(|()| stop(&mut gdb, "continue"));
        let kinds =
            ["call to syscall read", "0}", "returned from syscall read", "97}", "call to syscall openat", "{-2, "];
        assert_in_order(&live.concat(), &kinds);
        gdb.expect("continue", &["Breakpoint 1"]);
        gdb.expect("info record", &["(0 gaps)"]);
        for expected in live.iter().rev().filter(|_| options.is_empty()) {
            assert_eq!(&stop(&mut gdb, "reverse-continue"), expected);
        }
    }
}

//! `record last`, `record heap`, and signals and system calls as events of the past.

use serde_json::{Value, json};

use crate::cross::Program;
use crate::harness::{Server, Session, etmdb};
use crate::support::{assert_in_order, succeed};
use crate::tools::{ledger, record, replay};

fn program() -> Program {
    Program::build("../values/questions.c", &["-O0", "-pthread", "-w"])
}

/// Returns two sessions, of a live process and of a recording, that stand at the abort.
fn sessions(program: &Program) -> [Session; 2] {
    let mut live = program.serve().debug();
    live.expect("continue", &["signal SIGUSR1"]);
    live.expect("continue", &["signal SIGABRT"]);
    [live, Server::replay(&record(program, &[], &[])).debug()].map(|mut gdb| {
        gdb.load_script();
        gdb
    })
}

#[test]
fn record_last_goes_from_write_to_write_in_any_thread() {
    for mut gdb in sessions(&program()) {
        gdb.expect("record last letters", &["by the system call read", "New value = \"abc\""]);
        gdb.expect("record last counter", &["Old value = 20\nNew value = 30\n", "counter = 30;"]);
        gdb.expect("record last", &["Switching to thread", "Old value = 10\nNew value = 20\n", "counter = 20;"]);
        gdb.expect("backtrace 1", &["worker"]);
        gdb.expect("record last counter", &["Old value = 0\nNew value = 10\n", "counter = 10;"]);
        gdb.expect("print counter", &["= 0\n"]);
        gdb.expect_error("record last", &["No write to"]);
        gdb.expect_error("record last 1 + 1", &["is not in memory"]);
    }
}

#[test]
fn record_heap_tells_a_stale_pointer_from_a_good_one_of_the_same_value() {
    for mut gdb in sessions(&program()) {
        gdb.expect("print stale == fresh", &["= 1\n"]);
        let life = ["24 bytes by malloc", "worker (questions.c:21)", "by free", "main (questions.c:33)", "c:34)"];
        gdb.expect("record heap stale", &[&["The pointer is stale."], &life[..]].concat());
        gdb.expect("record heap fresh", &[&["block 2, which is in use here."], &life[..]].concat());
        gdb.expect("record heap fresh + 24", &["just past the end", "out of bounds"]);
        gdb.expect("record heap grown", &["300 bytes by calloc", "200 bytes by realloc"]);
        gdb.expect("record heap &counter", &["No block"]);
        gdb.expect_error("record heap nothing", &["No symbol"]);
    }
}

#[test]
fn both_directions_stop_at_a_signal_as_handle_says() {
    for mut gdb in sessions(&program()) {
        gdb.run("break checkpoint");
        gdb.expect("reverse-continue", &["Breakpoint 1"]);
        for (there, beyond) in [("reverse-continue", "= 0\n"), ("continue", "= 1\n")] {
            gdb.expect(there, &["received signal SIGUSR1", "sigqueue"]);
            gdb.expect("print $_siginfo._sifields._rt.si_sigval.sival_int", &["= 77\n"]);
            gdb.expect(there, &["Breakpoint 1"]);
            gdb.expect("print signals", &[beyond]);
        }
        gdb.run("handle SIGUSR1 nostop noprint");
        assert!(!gdb.expect("reverse-continue", &["Breakpoint 1"]).contains("SIGUSR1"));
        gdb.run("catch signal SIGUSR1");
        gdb.expect("continue", &["Catchpoint 2 (signal SIGUSR1)"]);
    }
}

#[test]
fn a_system_call_is_caught_in_the_past_as_it_was_live() {
    let program = program();
    let mut gdb = program.serve().debug();
    gdb.run_all(&["break checkpoint", "continue", "catch syscall read openat", "handle SIGUSR1 nostop noprint"]);
    let stop = |gdb: &mut Session, command| gdb.run(command) + &gdb.run("output {$x0, $x1, $x2, (long)letters[0]}");
    let live = [(); 4].map(|()| stop(&mut gdb, "continue"));
    let kinds = ["call to syscall read", "returned from syscall read", "call to syscall openat", "{-2, "];
    assert_in_order(&live.concat(), &kinds);
    gdb.expect("continue", &["Breakpoint 1"]);
    for expected in live.iter().rev() {
        assert_eq!(&stop(&mut gdb, "reverse-continue"), expected);
    }
    gdb.expect("reverse-continue", &["Breakpoint 1"]);
    assert_eq!([(); 4].map(|()| stop(&mut gdb, "continue")), live);
}

#[test]
fn python_has_the_same_as_data() {
    for mut gdb in sessions(&program()) {
        gdb.run("python import etmdb; history = etmdb.history(); value = gdb.parse_and_eval");
        gdb.run("python writes = etmdb.writes(value('&counter'), 4); heap = etmdb.heap(value('stale'))");
        for (expression, expected) in [
            (
                "[(w.function, w.old[0], w.new[0]) for w in writes]",
                "[('main', 20, 30), ('worker', 10, 20), ('main', 0, 10)]",
            ),
            ("len(etmdb.writes(value('&counter'), 4, limit=1))", "1"),
            ("heap.verdict, heap.block, heap.certain", "stale 1 True"),
            ("[(e.action, e.size) for e in heap.events]", "[('allocated', 24), ('released', None), ('allocated', 24)]"),
            ("[etmdb.backtrace(e)[0].line for e in heap.events]", "[21, 33, 34]"),
            ("[c.result for c in history.syscalls if c.name in ('read', 'openat')][-2:]", "[3, -2]"),
            ("[(s.name, s.siginfo[24]) for s in history.signals]", "[('SIGUSR1', 77)]"),
        ] {
            assert_eq!(gdb.run(&format!("python print({expression})")).trim_end(), expected);
        }
        gdb.run("python etmdb.goto(writes[1])");
        gdb.expect("frame", &["counter = 20;"]);
    }
}

#[test]
fn listings_and_timelines_show_system_calls_with_their_results() {
    let program = program();
    let recording = record(&program, &[], &[]);
    let decode = |format| succeed(etmdb().args(["decode", "--format", format]).arg(&recording));
    for format in ["calls", "instructions", "perfetto"] {
        assert_in_order(&decode(format), &["write = 3", "read = 3", "openat = -2 ENOENT", "received SIGUSR1"]);
    }
    let records = Vec::from_iter(decode("json").lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let open = records.iter().rfind(|record| record["name"] == "openat").unwrap();
    assert_eq!((&open["type"], &open["result"]), (&json!("syscall"), &json!(-2)));
    assert!(records.iter().any(|record| record["type"] == "signal" && record["name"] == "SIGUSR1"));
}

#[test]
fn a_perf_data_file_with_a_core_gives_what_is_proven() {
    let mut gdb = replay(&ledger()).debug();
    gdb.load_script();
    gdb.run("reverse-stepi");
    gdb.expect("record last account->notify", &["Written by", "ledger.c:17", "may have been written later by 68"]);
    gdb.expect_error("print (long)strlen(name)", &["known"]);
}

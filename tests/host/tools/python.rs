//! `import etmdb` inside GDB, and the scripts in examples/.

use std::process::Command;

use super::{in_project, ledger, replay, sample};
use crate::harness::{Server, public_data};
use crate::support::gdb::{self, LOAD_SCRIPT};
use crate::support::{self, assert_in_order};

const IMPORT: &str = "python import etmdb; history = etmdb.history()";

#[test]
fn each_instruction_is_where_gdb_finds_itself_after_going_there() {
    // The step is prime, so these fall at every kind of place in a page.
    let compare = "python [(etmdb.goto(i), f := gdb.newest_frame(), print('agrees', \
        (etmdb.position(), f.pc(), f.find_sal().line or None) == (i.number, i.address, i.line), \
        i.line is None or f.name() == i.function, \
        i.text.split()[0][0] == f.architecture().disassemble(f.pc())[0]['asm'][0] or not i.line)) \
        for i in [*history.instructions[::509], *history.instructions[-40:]]]";
    let transcript = replay(&ledger()).gdb(&[
        LOAD_SCRIPT,
        IMPORT,
        "python print('extent', history.first, history.end, len(history.instructions), etmdb.position(), history.gaps)",
        "python print(history.instructions[-1][:4])",
        compare,
        "python history.instruction(history.end)",
        "python etmdb.goto(99999)",
    ]);
    assert_in_order(
        &transcript,
        &[
            "extent 1 15635 15634 15635 []",
            &format!("(15634, {}, 'blr\\tx1', 'settle')", 0x40_0888),
            "numbered from 1 to 15634",
            "No such instruction",
        ],
    );
    assert_eq!(transcript.matches("agrees True True True").count(), 31 + 40, "{transcript}");
}

#[test]
fn only_the_page_that_is_asked_for_is_fetched() {
    let input = ledger();
    let server = Server::start("replay", |command| command.args(&input).arg("-vv"));
    let transcript = server.gdb(&[LOAD_SCRIPT, IMPORT, "python print([i.number for i in history.instructions[-3:]])"]);
    assert_in_order(&transcript, &["[15632, 15633, 15634]"]);
    let hex = |word: &str| word.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
    let log = server.log();
    let requests =
        |word| log.lines().filter(|line| line.contains("from GDB: qRcmd") && line.contains(&hex(word))).count();
    assert_eq!((requests(" instructions "), requests(" count "), requests(" calls ")), (1, 0, 0));
}

#[test]
fn each_thread_has_its_own_calls_whatever_other_scripts_define() {
    let count = "python print(sorted((t.ptid[1], sum(c.is_entry and c.function == 'take_turn' \
        for c in etmdb.history(t).calls)) for t in gdb.selected_inferior().threads()))";
    let commands =
        [LOAD_SCRIPT, LOAD_SCRIPT, "python ask = fetch = Session = json = None", IMPORT, count, "info record"];
    let transcript = replay(&sample("workers.perf.data", None)).gdb(&commands);
    assert_in_order(&transcript, &["[(161, 30), (162, 70)]", "Recorded "]);
    assert_in_order(&gdb::run(&[LOAD_SCRIPT, IMPORT]), &["not connected to etmdb. Use `target remote`"]);
}

#[test]
#[ignore = "needs the public traces"]
fn gaps_are_those_of_info_record() {
    let print =
        "python print(f'({len(history.gaps)} gaps)', 'overflow' in {c for g in history.gaps for c in g.causes})";
    let server = Server::replay(&public_data("traces/juno-uname-002"));
    let transcript = server.gdb(&[LOAD_SCRIPT, IMPORT, print, "info record"]);
    let count = transcript.lines().find_map(|line| line.strip_suffix(" gaps) True")).expect(&transcript);
    assert_in_order(&transcript, &[&format!("functions {count} gaps)")]);
}

#[test]
fn the_example_query_counts_callers_and_goes_to_the_last_call() {
    let load = format!("source {}", in_project("examples/callers.py"));
    let transcript = replay(&ledger()).gdb(&[LOAD_SCRIPT, &load, "callers interest", "bt", "callers nothing"]);
    assert_in_order(
        &transcript,
        &[
            "9 from interest (ledger.c:24)\n",
            "3 from settle (ledger.c:33)\n",
            "#0  interest ",
            "#3  0x00000000004007d0 in interest ",
            "#4  0x0000000000400864 in settle ",
            "no call of 'nothing'",
        ],
    );
}

#[test]
fn the_example_post_mortem_runs_in_batch_mode_over_a_pipe() {
    let input: Vec<_> = ledger().iter().map(|argument| format!("'{}'", argument.display())).collect();
    let connect = format!("target remote | {} replay --stdio {}", env!("CARGO_BIN_EXE_etmdb"), input.join(" "));
    let mut gdb = Command::new(gdb::program());
    gdb.args(["-nx", "-batch", "-x", &in_project("gdb/etmdb.py"), "-ex", "set remotetimeout 60", "-ex", &connect]);
    let transcript = support::succeed(gdb.args(["-x", &in_project("examples/post-mortem.gdb")]));
    assert_in_order(
        &transcript,
        &[
            "received SIGSEGV",
            "Recorded 15634 instructions",
            "#0  0x0000796164696c6f in ?? ()",
            "== One instruction earlier",
            "#0  0x0000000000400888 in settle ",
            "#1  0x0000000000400938 in main ",
            "blr\tx1",
            "== The last calls",
            "interest\tinst ",
            "settle\tinst ",
        ],
    );
}

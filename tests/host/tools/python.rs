//! `import etmdb` inside GDB, and the scripts in examples/.

use std::process::Command;

use super::{in_project, ledger, replay, sample};
use crate::harness::{Server, public_data};
use crate::support::gdb::{self, Gdb};
use crate::support::remote::hex;
use crate::support::{self, assert_in_order, quoted};

const IMPORT: &str = "python import etmdb; history = etmdb.history()";

#[test]
fn each_instruction_is_where_gdb_finds_itself_after_going_there() {
    let mut gdb = replay(&ledger()).debug();
    gdb.load_script();
    gdb.run(IMPORT);
    let extent = "python print(history.first, history.end, len(history.instructions), etmdb.position(), history.gaps)";
    assert_eq!(gdb.run(extent), "1 15635 15634 15635 []\n");
    gdb.expect(
        "python print(history.instructions[-1][:4])",
        &[&format!("(15634, {}, 'blr\\tx1', 'settle')", 0x40_0888)],
    );

    // The step is prime, so these fall at every kind of place in a page.
    gdb.run("python chosen = [*history.instructions[::509], *history.instructions[-40:]]");
    assert_eq!(gdb.run("python print(len(chosen))"), "71\n");
    for index in 0..71 {
        gdb.run(&format!("python it = chosen[{index}]; etmdb.goto(it); frame = gdb.newest_frame()"));
        let mut print = |values: &str| gdb.run(&format!("python print({values})"));
        assert_eq!(print("it.number, it.address"), print("etmdb.position(), frame.pc()"));
        let line = print("it.line");
        assert_eq!(line, print("frame.find_sal().line or None"));
        if line != "None\n" {
            assert_eq!(print("it.function"), print("frame.name()"));
            // The two disassemblers choose different aliases, so only the first letter is compared.
            assert_eq!(print("it.text[0]"), print("frame.architecture().disassemble(frame.pc())[0]['asm'][0]"));
        }
    }

    gdb.expect_error("python history.instruction(history.end)", &["numbered from 1 to 15634"]);
    gdb.expect_error("python etmdb.goto(99999)", &["No such instruction"]);
}

#[test]
fn only_the_page_that_is_asked_for_is_fetched() {
    let input = ledger();
    let server = Server::start("replay", |command| command.args(&input).arg("-vv"));
    let mut gdb = server.connect();
    gdb.load_script();
    gdb.run(IMPORT);
    gdb.expect("python print([i.number for i in history.instructions[-3:]])", &["[15632, 15633, 15634]"]);
    let log = server.log();
    let requests =
        |word| log.lines().filter(|line| line.contains("from GDB: qRcmd") && line.contains(&hex(word))).count();
    assert_eq!((requests(" instructions "), requests(" count "), requests(" calls ")), (1, 0, 0));
}

#[test]
fn each_thread_has_its_own_calls_whatever_other_scripts_define() {
    let count = "python print(sorted((t.ptid[1], sum(c.is_entry and c.function == 'take_turn' \
        for c in etmdb.history(t).calls)) for t in gdb.selected_inferior().threads()))";
    let mut gdb = replay(&sample("workers.perf.data", None)).debug();
    gdb.load_script();
    gdb.load_script();
    gdb.run_all(&["python ask = fetch = Session = json = None", IMPORT]);
    gdb.expect(count, &["[(161, 30), (162, 70)]"]);
    gdb.expect("info record", &["Recorded "]);
}

#[test]
fn a_history_needs_a_connection() {
    let mut gdb = Gdb::start();
    gdb.load_script();
    gdb.expect_error(IMPORT, &["not connected to etmdb. Use `target remote`"]);
}

#[test]
#[ignore = "needs the public traces"]
fn gaps_are_those_of_info_record() {
    let mut gdb = Server::replay(&public_data("traces/juno-uname-002")).debug();
    gdb.load_script();
    gdb.run(IMPORT);
    gdb.expect("python print(any('overflow' in gap.causes for gap in history.gaps))", &["True"]);
    let count = gdb.run("python print(len(history.gaps))");
    gdb.expect("info record", &[&format!("functions ({} gaps)", count.trim())]);
}

#[test]
fn the_example_query_counts_callers_and_goes_to_the_last_call() {
    let mut gdb = replay(&ledger()).debug();
    gdb.load_script();
    gdb.source("examples/callers.py");
    gdb.expect("callers interest", &[" 9 from interest (ledger.c:24)\n", " 3 from settle (ledger.c:33)\n"]);
    gdb.expect("bt", &["#0  interest (", "#3  0x00000000004007d0 in interest (", "#4  0x0000000000400864 in settle ("]);
    gdb.expect_error("callers nothing", &["no call of 'nothing'"]);
}

#[test]
fn the_example_post_mortem_runs_in_batch_mode_over_a_pipe() {
    let input: Vec<_> = ledger().iter().map(quoted).collect();
    let connect = format!("target remote | {} replay --stdio {}", quoted(env!("CARGO_BIN_EXE_etmdb")), input.join(" "));
    let mut gdb = Command::new(gdb::program());
    gdb.args(["-nx", "-batch", "-x", &in_project("gdb/etmdb.py"), "-ex", "set remotetimeout 60", "-ex", &connect]);
    let transcript =
        support::succeed(gdb.args(["-x", &in_project("examples/post-mortem.gdb")]).env("DEBUGINFOD_URLS", ""));
    assert_in_order(
        &transcript,
        &[
            "received SIGSEGV",
            "Recorded 15634 instructions",
            "#0  0x0000796164696c6f in ?? ()",
            "== One instruction earlier",
            "#0  0x0000000000400888 in settle (",
            "#1  0x0000000000400938 in main (",
            "blr\tx1",
            "== The last calls",
            "interest\tinst ",
            "settle\tinst ",
        ],
    );
}

//! 32-bit programs under `etmdb run` and `etmdb record`. Their backtraces are in `backtraces`.

use std::fs;
use std::process::Command;

use crate::cross::Program;
use crate::harness::{Server, etmdb};
use crate::support::gdb::Gdb;
use crate::support::{quoted, run, succeed};

#[test]
fn line_steps_go_over_calls_both_ways() {
    for state in ["-marm", "-mthumb"] {
        let program = Program::build("calls.c", &[state, "-O0", "-pie"]);
        let mut gdb = program.serve().debug();
        let (sort, before) = ("qsort(numbers, 3", "without_tables(leaf, 2)");
        gdb.run("tbreak done");
        gdb.expect("continue", &["done ()"]);
        gdb.expect("reverse-finish", &["main ()"]);
        gdb.expect("reverse-next", &[sort]);
        gdb.expect("reverse-next", &[before]);
        gdb.expect("next", &[sort]);
        gdb.expect("reverse-next", &[before]);
        gdb.expect("step", &[sort]);
        gdb.expect("bt", &["#0 ", "main ()"]);
    }
}

/// Checks the thread-local variables of the thread that crashed, and then selects the main thread and checks its own.
fn expect_own_variables(gdb: &mut Gdb) {
    gdb.expect("print own", &[" = 42\n"]);
    gdb.expect("print (int) errno", &[&format!(" = {}\n", libc::EDOM)]);
    gdb.run("python next(t for t in gdb.selected_inferior().threads() if t.ptid[0] == t.ptid[1]).switch()");
    gdb.expect("print own", &[" = 7\n"]);
}

#[test]
fn a_live_thread_has_its_registers_and_its_own_variables() {
    let program = Program::build("thread_crash.c", &["-mthumb", "-O1"]);
    let mut gdb = program.serve().debug();
    gdb.run("handle SIGSEGV nopass");
    gdb.expect("continue", &["received signal SIGSEGV"]);
    gdb.expect("print half", &[" = 0.5\n"]);
    gdb.expect("call twice(21)", &[" = 42\n"]);
    gdb.run_all(&["set $d1 = 1.5", "stepi"]);
    gdb.expect("print $d1", &[" = 1.5\n"]);
    expect_own_variables(&mut gdb);
}

#[test]
fn a_recording_holds_a_core_that_gdb_reads_too() {
    for link in ["-static", "-pie"] {
        let program = Program::build("thread_crash.c", &["-mthumb", "-O1", link]);
        let file = |name| program.directory.path().join(name);
        let mut record = etmdb();
        program.environment(&mut record).current_dir(&program.directory);
        record.args(["record", "--emulate", "-o", "saved", "--"]).arg(&program.path);
        assert_eq!(run(&mut record).status.code(), Some(128 + libc::SIGSEGV));
        let mut gdb = Server::replay(&file("saved")).debug();
        gdb.expect("print half", &[" = 0.5\n"]);
        expect_own_variables(&mut gdb);
        gdb.run_all(&["thread 1", "tbreak work", "reverse-continue"]);
        gdb.expect("bt", &["#0  work ("]);
        drop(gdb);

        succeed(Command::new("tar").current_dir(&program.directory).args(["xf", "saved"]));
        let mut alone = Gdb::start();
        alone.run(&format!("set sysroot {}", file("sysroot").display()));
        alone.run(&format!("file {}", quoted(&program.path)));
        alone.expect(&format!("core {}", file("core").display()), &["signal SIGSEGV"]);
        alone.expect("bt", &["crash (", " in work ("]);
        alone.expect("print half", &[" = 0.5\n"]);

        // Linux writes no note for the thread pointer.
        let (mut core, note) = (fs::read(file("saved")).unwrap(), b"\x04\0\0\0\x01\x04\0\0LINUX");
        let notes: Vec<_> = (0..core.len()).filter(|&at| core[at..].starts_with(note)).collect();
        assert_eq!(notes.len(), 2);
        for at in notes {
            core[at + 4] = 0xff;
        }
        fs::write(file("saved"), core).unwrap();
        let mut gdb = Server::replay(&file("saved")).debug();
        gdb.expect("print $tpidruro", &["<unavailable>"]);
        expect_own_variables(&mut gdb);
    }
}

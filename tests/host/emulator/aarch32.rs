//! 32-bit programs under `etmdb run` and `etmdb record`. Their backtraces are in `backtraces`.

use std::fs;
use std::process::Command;

use crate::cross::Program;
use crate::harness::{Server, etmdb};
use crate::support::{assert_in_order, gdb, run, succeed};

#[test]
fn line_steps_go_over_calls_both_ways() {
    for state in ["-marm", "-mthumb"] {
        let program = Program::build("calls.c", &[state, "-O0", "-pie"]);
        let commands = ["tbreak done", "continue", "reverse-finish", "reverse-next", "reverse-next", "next"];
        let transcript = program.debug(&[&commands[..], &["reverse-next", "step", "bt"]].concat());
        let (sort, before) = ("qsort(numbers, 3", "without_tables(leaf, 2)");
        assert_in_order(&transcript, &["done ()", "main ()", sort, before, sort, before, "#0 ", "main ()"]);
    }
}

const TO_MAIN_THREAD: &str = "python [t.switch() for t in gdb.selected_inferior().threads() if t.ptid[0] == t.ptid[1]]";
const VALUES: [&str; 4] = ["print own", "print (int) errno", TO_MAIN_THREAD, "print own"];
const EXPECTED: [&str; 3] = [" = 42\n", " = 33\n", " = 7\n"];

#[test]
fn a_live_thread_has_its_registers_and_its_own_variables() {
    let program = Program::build("thread_crash.c", &["-mthumb", "-O1"]);
    let commands = ["continue", "print half", "call twice(21)", "set $d1 = 1.5", "stepi", "print $d1"];
    let transcript = program.debug(&[&["handle SIGSEGV nopass"], &commands[..], &VALUES].concat());
    assert_in_order(&transcript, &[&["SIGSEGV", " = 0.5\n", " = 42\n", " = 1.5\n"], &EXPECTED[..]].concat());
}

#[test]
fn a_recording_holds_a_core_that_gdb_reads_too() {
    for link in ["-static", "-pie"] {
        let program = Program::build("thread_crash.c", &["-mthumb", "-O1", link]);
        let file = |name| program.directory.path().join(name);
        let mut record = etmdb();
        record.current_dir(&program.directory).args(["record", "--emulate", "-o", "saved", "--"]).arg(&program.path);
        assert_eq!(run(&mut record).status.code(), Some(128 + libc::SIGSEGV));
        let replay = Server::start("replay", |command| command.arg(file("saved")));
        let back = ["tbreak work", "reverse-continue", "bt"];
        let transcript = replay.gdb(&[&["print half"], &VALUES[..], &["thread 1"], &back].concat());
        assert_in_order(&transcript, &[&[" = 0.5\n"], &EXPECTED[..], &["#0  work ("]].concat());

        succeed(Command::new("tar").current_dir(&program.directory).args(["xf", "saved"]));
        let open = [format!("file {}", program.path.display()), format!("core {}", file("core").display())];
        let alone =
            gdb::run(&[&format!("set sysroot {}", file("sysroot").display()), &open[0], &open[1], "bt", "p half"]);
        assert_in_order(&alone, &["SIGSEGV", "crash (", "work (", " = 0.5\n"]);

        // Linux writes no note for the thread pointer.
        let (mut core, note) = (fs::read(file("saved")).unwrap(), b"\x04\0\0\0\x01\x04\0\0LINUX");
        let notes: Vec<_> = (0..core.len()).filter(|&at| core[at..].starts_with(note)).collect();
        assert_eq!(notes.len(), 2);
        notes.into_iter().for_each(|at| core[at + 4] = 0xff);
        fs::write(file("saved"), core).unwrap();
        let replay = Server::start("replay", |command| command.arg(file("saved")));
        let transcript = replay.gdb(&[&["print $tpidruro"], &VALUES[..]].concat());
        assert_in_order(&transcript, &[&["<unavailable>"], &EXPECTED[..]].concat());
    }
}

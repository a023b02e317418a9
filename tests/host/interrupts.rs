//! Ctrl-C always brings GDB back to its prompt.

use crate::cross::Program;
use crate::harness::Session;
use crate::support::gdb::Gdb;

/// A script that sends GDB's interrupt byte soon after the next resume. A real Ctrl-C may find GDB between two stops,
/// and never reach the server.
pub const SEND_INTERRUPT: &str = r"python
import os, threading
socket = next(int(f.name) for f in os.scandir('/proc/self/fd') if int(f.name) > 2 and 'socket:' in os.readlink(f))
def press(event):
    gdb.events.cont.disconnect(press)
    threading.Timer(0.5, os.write, (socket, b'\x03')).start()
gdb.events.cont.connect(press)
end";

/// Presses Ctrl-C during a command, which must then report one SIGINT.
#[track_caller]
fn interrupt(gdb: &mut Gdb, command: &str) {
    gdb.run(SEND_INTERRUPT);
    assert_eq!(gdb.run(command).matches("signal SIGINT").count(), 1);
}

/// Without the Ctrl-C, each command would outlast the test.
#[test]
fn it_ends_a_command_that_is_made_of_many_stops() {
    for flags in [&["-static"][..], &["-static", "-mthumb"]] {
        let program = Program::build("long_run.c", flags);
        let mut gdb = program.serve().debug();
        gdb.run_all(&["tbreak turn", "continue", "break turn if 0"]);
        interrupt(&mut gdb, "continue");
        // From here on GDB hears of every hit. In the past, the server alone would be through them too soon.
        gdb.run("set breakpoint condition-evaluation host");
        interrupt(&mut gdb, "continue");
        gdb.run("delete");
        interrupt(&mut gdb, "stepi 100000000");
        interrupt(&mut gdb, "step 100000000");

        // The last million turns are history enough.
        gdb.run_all(&["tbreak turn", "continue", "up", "set var number = 7000000", "tbreak mark"]);
        gdb.expect("continue", &[", mark ()"]);
        gdb.run("break turn if 0");
        interrupt(&mut gdb, "reverse-continue");
        gdb.run("delete");
        interrupt(&mut gdb, "reverse-stepi 100000000");
    }
}

/// Runs long_run.c until it presses Ctrl-C, with most of its trace not yet decoded.
fn interrupted_before_decoding(program: &Program) -> Session {
    let mut gdb = program.serve_with(&["--buffer-size", "128M", "--values", "off"]).debug();
    gdb.run_all(&["tbreak main", "continue", "python import os; gdb.execute(f'set var gdb = {os.getpid()}')"]);
    gdb.expect("continue", &["still being decoded", "signal SIGINT"]);
    gdb.expect("bt", &[" in main ("]);
    gdb
}

#[test]
fn it_does_not_wait_for_a_long_run_to_be_decoded_and_none_of_that_is_lost() {
    let program = Program::build("long_run.c", &["-static"]);
    let flag = program.directory.path().join("go");
    let program = program.with_args(&[flag.to_str().unwrap()]);

    // In each run, another command is the first to need the history.
    let mut gdb = interrupted_before_decoding(&program);
    gdb.run("tbreak turn");
    gdb.expect("reverse-continue", &["turn (number=8000000)"]);
    let info = gdb.run("monitor info record");
    let last_turn = info.lines().find(|line| line.contains("At instruction ")).unwrap();
    drop(gdb);

    interrupted_before_decoding(&program).expect("monitor info record", &["(0 gaps)"]);

    let mut gdb = interrupted_before_decoding(&program);
    gdb.load_script();
    gdb.expect("info record", &["(0 gaps)"]);
    drop(gdb);

    let mut gdb = interrupted_before_decoding(&program);
    std::fs::write(&flag, "").unwrap();
    gdb.expect("continue", &["exited normally"]);
    gdb.run("tbreak turn");
    // With values off, nothing is left to work out the number from. The place is the same in every run.
    gdb.expect("reverse-continue", &["turn (number="]);
    gdb.expect("monitor info record", &["(0 gaps)", last_turn]);
}

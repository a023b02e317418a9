//! Ctrl-C always brings GDB back to its prompt.

use crate::cross::Program;
use crate::support::assert_in_order;
use crate::support::gdb::LOAD_SCRIPT;

/// Soon after the next resume, sends the byte that GDB sends for a Ctrl-C. A real one may find GDB between two stops,
/// and never reach the server.
const SEND_INTERRUPT: &str = "python import os, threading; \
    socket = next(int(f.name) for f in os.scandir('/proc/self/fd') if int(f.name) > 2 and 'socket:' in os.readlink(f)); \
    gdb.events.cont.connect(press := lambda _: \
    (gdb.events.cont.disconnect(press), threading.Timer(0.5, os.write, (socket, b'\\x03')).start()))";

/// Without the Ctrl-C, each command would outlast the test.
#[test]
fn it_ends_a_command_that_is_made_of_many_stops() {
    let forward = [&["break turn if 0", "continue"][..], &["stepi 100000000"], &["step 100000000"]];
    let backward = [&["break turn if 0", "reverse-continue"][..], &["reverse-stepi 100000000"]];
    let pressed = |commands: &[&[&'static str]]| -> Vec<_> {
        commands.iter().flat_map(|command| [&[SEND_INTERRUPT], *command, &["delete", "echo @"]].concat()).collect()
    };
    let commands =
        [&["tbreak turn", "continue"], &pressed(&forward)[..], &["tbreak mark", "continue"], &pressed(&backward)];
    for flags in [&["-static"][..], &["-static", "-mthumb"]] {
        let transcript = Program::build("long_run.c", flags).debug(&commands.concat());
        let answers: Vec<_> = transcript.split('@').map(|text| text.matches("signal SIGINT").count()).collect();
        assert_eq!(answers, [1, 1, 1, 1, 1, 0], "{transcript}");
    }
}

#[test]
fn it_does_not_wait_for_a_long_run_to_be_decoded_and_none_of_that_is_lost() {
    let program = Program::build("long_run.c", &["-static"]);
    let flag = program.directory.path().join("go");
    let (program, raise) = (program.with_args(&[flag.to_str().unwrap()]), format!("shell touch {}", flag.display()));
    let interrupt =
        ["tbreak main", "continue", "python import os; gdb.execute(f'set var gdb = {os.getpid()}')", "continue"];
    // Each of these is the first to need the history.
    let sequels: [(&[&str], &[&str]); 4] = [
        (&["tbreak turn", "reverse-continue"], &["turn (number=8000000)"]),
        (&["monitor info record"], &["(0 gaps)"]),
        (&[LOAD_SCRIPT, "info record"], &["(0 gaps)"]),
        (&[&raise, "continue", "tbreak turn", "reverse-continue"], &["exited normally", "turn (number=8000000)"]),
    ];
    for (commands, expected) in sequels {
        let transcript =
            program.serve_with(&["--buffer-size", "128M"]).gdb(&[&interrupt[..], &["bt"], commands].concat());
        assert_in_order(&transcript, &[&["still being decoded", "signal SIGINT", "in main ("], expected].concat());
    }
}

//! The options of a recording, as GDB and the command line take them, on the emulator.

use std::fs;

use crate::cross::Program;
use crate::harness::etmdb;
use crate::support::{self, assert_in_order, gdb, succeed};

fn build(source: &str) -> Program {
    Program::build(source, &["-O0", "-static"])
}

#[test]
fn gdb_completes_every_option_and_its_values() {
    let program = build("calls.c");
    let typed = ["", "mode=", "cpus=1 scope=c", "ret", "timestamps=of"];
    let commands = typed.map(|text| format!("complete record btrace etm {text}"));
    let commands: Vec<_> = [gdb::LOAD_SCRIPT].into_iter().chain(commands.iter().map(String::as_str)).collect();
    let transcript = program.serve_with(&["--no-record"]).gdb(&commands);
    let offered: Vec<_> = transcript.lines().filter_map(|line| line.strip_prefix("record btrace etm ")).collect();
    let expected = "buffer-size=;cpus=;cycles=;filter=;kernel=;mode=;retstack=;scope=;sink=;timestamps=;\
                    mode=exact;mode=parallel;cpus=1 scope=cpu;retstack=;timestamps=off";
    assert_eq!(offered.join(";"), expected, "{transcript}");
}

#[test]
fn the_emulator_refuses_what_needs_a_board() {
    let program = build("calls.c");
    for (name, value) in [("scope", "cpu"), ("kernel", "on"), ("cycles", "on"), ("mode", "parallel"), ("cpus", "0")] {
        let mut command = etmdb();
        command.args(["record", "--emulate", "-o"]).arg(program.directory.path().join("recording"));
        let output = support::run(command.arg(format!("--{name}={value}")).arg(&program.path));
        assert_eq!(output.status.code(), Some(1), "{}", output.stderr);
        assert_in_order(&output.stderr, &[&format!("{name}="), "needs a board: the emulator", "Record without it"]);
    }
    // Scripts pass this one, and the emulator has always taken it.
    let output = program.directory.path().join("recording");
    succeed(etmdb().args(["record", "--emulate", "--timestamps=off", "-o"]).arg(output).arg(&program.path));
}

#[test]
fn a_return_stack_shortens_the_trace_and_leaves_the_history_as_it_was() {
    let program = build("calls.c");
    let [plain, short] = ["off", "on"].map(|switch| {
        let start = format!("record btrace etm timestamps=on retstack={switch}");
        let list = ["record instruction-history 1,100", "maintenance btrace packet-history 0,1000"];
        let commands = [&[gdb::LOAD_SCRIPT, "tbreak *tail_first", "continue", &start, "finish"], &list[..]].concat();
        let transcript = program.serve_with(&["--no-record"]).gdb(&commands);
        let instructions = transcript.lines().filter(|line| line.contains(">:\t")).map(str::to_owned);
        (Vec::from_iter(instructions), transcript.matches("\taddress").count())
    });
    assert_eq!((short.0.len(), &short.0), (33, &plain.0));
    assert!(short.1 < plain.1, "{} addresses with the return stack, and {} without", short.1, plain.1);
}

#[test]
fn without_python_a_command_is_for_the_selected_thread() {
    let program = Program::build("../emulator/threads.c", &["-static", "-pthread"]);
    let script = program.directory.path().join("etmdb.gdb");
    fs::write(&script, succeed(etmdb().args(["gdb-script", "--no-python"]))).unwrap();
    let load = format!("source {}", script.display());
    let commands =
        [&load, "break visit", "continue", "thread 1", "info threads", "thread apply 2 x $sp", "info record"];
    let transcript = program.serve_with(&[]).gdb(&commands);
    let main = transcript.split_once("* 1    Thread ").and_then(|(_, rest)| rest.split('.').next()).expect(&transcript);
    assert_in_order(&transcript, &["  2    Thread", &format!("gaps) for thread {main}.")]);
}

#[test]
fn a_signal_frame_with_sve_state_can_be_unwound() {
    let program = Program::build("../emulator/signals.c", &["-static"]);
    let program = Program { cpu: "max,pauth-impdef=on", ..program };
    let transcript = program.debug(&["handle SIGUSR1 nostop", "break on_signal", "continue", "backtrace"]);
    assert_in_order(&transcript, &["#0  on_signal", "#1  <signal handler called>", " in main ("]);
}

#[test]
fn options_mean_the_same_however_they_are_typed() {
    let program = build("calls.c");
    let commands = [
        "monitor info record",
        "monitor record btrace etm sink=\"@tmc_etr0\" --buffer_size=0x20000 retstack=ON",
        "monitor record btrace etm sink=tmc_etf0,buffer-size=4K",
        "monitor info record",
        "monitor set record btrace etm buffer-size default",
        "monitor show record btrace etm buffer-size",
    ];
    let transcript = program.serve_with(&["--sink", "@tmc_etf0", "--buffer-size", "8k"]).gdb(&commands);
    let expected =
        ["Sink: tmc_etf0", "size: 8kB", "is not a sink: give one name", "Sink: tmc_etr0", "size: 128kB", "is 4194304."];
    assert_in_order(&transcript, &expected);
}

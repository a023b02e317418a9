//! The options of a recording, as GDB and the command line take them, on the emulator.

use crate::commands::load_script_without_python;
use crate::cross::Program;
use crate::harness::etmdb;
use crate::support::{self, assert_in_order, succeed};

fn build(source: &str) -> Program {
    Program::build(source, &["-O0", "-static"])
}

#[test]
fn gdb_completes_every_option_and_its_values() {
    let program = build("calls.c");
    let mut gdb = program.serve_with(&["--no-record"]).debug();
    gdb.load_script();
    let mut complete = |typed: &str| {
        let answer = gdb.run(&format!("complete record btrace etm {typed}"));
        Vec::from_iter(answer.lines().map(|line| line.strip_prefix("record btrace etm ").unwrap())).join(";")
    };
    assert_eq!(
        complete(""),
        "buffer-size=;cpus=;cycles=;filter=;kernel=;mode=;retstack=;scope=;sink=;timestamps=;values="
    );
    assert_eq!(complete("mode="), "mode=exact;mode=parallel");
    assert_eq!(complete("cpus=1 scope=c"), "cpus=1 scope=cpu");
    assert_eq!(complete("ret"), "retstack=");
    assert_eq!(complete("timestamps=of"), "timestamps=off");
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
    let record = |switch: &str| {
        let mut gdb = program.serve_with(&["--no-record"]).debug();
        gdb.load_script();
        let start = format!("record btrace etm timestamps=on retstack={switch}");
        gdb.run_all(&["tbreak *tail_first", "continue", &start, "finish"]);
        let instructions = gdb.run("record instruction-history 1,100");
        let addresses = gdb.run("maintenance btrace packet-history 0,1000").matches("\taddress").count();
        (instructions, addresses)
    };
    let (plain_instructions, plain_addresses) = record("off");
    let (instructions, addresses) = record("on");
    assert_eq!(instructions.matches(">:\t").count(), 33);
    assert_eq!(instructions, plain_instructions);
    assert!(addresses < plain_addresses, "{addresses} addresses with the return stack, and {plain_addresses} without");
}

#[test]
fn without_python_a_command_is_for_the_selected_thread() {
    let program = Program::build("../emulator/threads.c", &["-static", "-pthread"]);
    let mut gdb = program.serve().debug();
    load_script_without_python(&mut gdb, &program);
    gdb.run_all(&["break visit", "continue", "thread 1"]);
    let threads = gdb.expect("info threads", &["* 1    Thread ", "  2    Thread "]);
    let main = threads.split_once("* 1    Thread ").unwrap().1.split('.').next().unwrap();
    // This makes thread 2 the last that the server has heard of.
    gdb.run("thread apply 2 x $sp");
    gdb.expect("info record", &[&format!("gaps) for thread {main}.")]);
}

#[test]
fn a_signal_frame_with_sve_state_can_be_unwound() {
    let program = Program::build("../emulator/signals.c", &["-static"]);
    let program = Program { cpu: "max,pauth=off", ..program };
    let mut gdb = program.serve().debug();
    gdb.run_all(&["handle SIGUSR1 nostop", "break on_signal", "continue"]);
    gdb.expect("backtrace", &["#0  on_signal", "#1  <signal handler called>", " in main ("]);
}

#[test]
fn options_mean_the_same_however_they_are_typed() {
    let program = build("calls.c");
    let mut gdb = program.serve_with(&["--sink", "@tmc_etf0", "--buffer-size", "8k"]).debug();
    gdb.expect("monitor info record", &["Sink: tmc_etf0", "size: 8kB"]);
    gdb.run("monitor record btrace etm sink=\"@tmc_etr0\" --buffer_size=0x20000 retstack=ON");
    gdb.expect_error("monitor record btrace etm sink=tmc_etf0,buffer-size=4K", &["is not a sink: give one name"]);
    gdb.expect("monitor info record", &["Sink: tmc_etr0", "size: 128kB"]);
    gdb.run("monitor set record btrace etm buffer-size default");
    gdb.expect("monitor show record btrace etm buffer-size", &["is 4194304."]);
}

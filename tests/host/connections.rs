//! What happens as GDB connects, connects again, and outlasts its connection.

use crate::cross::Program;
use crate::support::gdb::{Gdb, target_remote};

fn calls() -> Program {
    Program::build("calls.c", &["-O0", "-static"])
}

#[test]
fn a_new_connection_finds_the_signal_and_the_threads_as_they_were() {
    let program = Program::build("faulting_thread.c", &["-O0", "-static", "-pthread"]);
    let server = program.serve();
    let mut gdb = server.connect();
    gdb.expect("continue", &["Thread 2 ", "received signal SIGSEGV"]);
    let threads = gdb.run("info threads");
    for before in [&[][..], &["thread 1", "reverse-stepi"]] {
        gdb.run_all(before);
        gdb.run("disconnect");
        assert!(!gdb.run(&target_remote(server.port)).contains("SIGTRAP"));
        assert_eq!(gdb.run("info threads"), threads);
        gdb.expect("info program", &["It stopped with signal SIGSEGV"]);
        gdb.expect("backtrace 1", &["worker (null=0x0)"]);
    }
    gdb.expect("continue", &["terminated with signal SIGSEGV"]);
}

#[test]
fn gdbs_own_output_does_not_disturb_the_script() {
    let program = calls();
    for setting in ["set language c++", "set trace-commands on", "set debug remote 1"] {
        let server = program.serve();
        let mut gdb = Gdb::start();
        gdb.load_script();
        gdb.run_all(&[&format!("file {}", crate::support::quoted(&program.path)), &target_remote(server.port)]);
        gdb.run_all(&["tbreak leaf", "continue", "disconnect", setting, &target_remote(server.port)]);
        gdb.expect("record goto 2", &["_start ("]);
        gdb.expect("python import etmdb; print('at', etmdb.position())", &["at 2\n"]);
    }
}

#[test]
fn the_record_commands_say_that_there_is_no_process_after_an_exit() {
    let program = calls();
    let mut gdb = program.serve().debug();
    gdb.load_script();
    gdb.run("continue");
    gdb.expect("continue", &["exited normally"]);
    assert_eq!(gdb.expect_error("record stop", &[]), "No recording is currently active.\n");
    for command in ["record", "record btrace"] {
        assert_eq!(gdb.expect_error(command, &[]), "The program is not being run.\n");
    }

    gdb.run_all(&["add-inferior -no-connection", "inferior 2", "file /bin/true", "starti", "record"]);
    gdb.expect("python print(gdb.current_recording().method)", &["full"]);
    assert!(!gdb.expect_error("record stop", &["Restart GDB"]).contains("Python"));
}

#[test]
fn the_server_says_why_a_run_has_failed() {
    let program = calls();
    let server = program.serve();
    let mut gdb = Gdb::start();
    gdb.run(&format!("target extended-remote 127.0.0.1:{}", server.port));
    gdb.run_all(&["monitor set record btrace etm sink nowhere", "kill"]);
    gdb.expect_error("run", &[]);
    crate::support::assert_in_order(&server.log(), &["cannot record: ", "nowhere"]);

    gdb.run_all(&["monitor set record btrace etm sink default", "tbreak leaf"]);
    gdb.expect("run", &["leaf ("]);
}

#[test]
fn non_stop_mode_is_refused_and_the_server_waits_for_the_next_connection() {
    let program = calls();
    let server = program.serve();
    let mut gdb = Gdb::start();
    gdb.run("set non-stop on");
    gdb.expect_error(&target_remote(server.port), &["does not support non-stop"]);
    gdb.run_all(&["set non-stop off", &target_remote(server.port), "tbreak leaf"]);
    gdb.expect("continue", &["leaf ("]);
}

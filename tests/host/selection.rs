//! Which thread a `monitor` command is for, with no script to say.

use crate::cross::Program;
use crate::harness::Session;
use crate::support::gdb::Gdb;

const DOUBT: &str = "GDB has not said which thread is selected";

/// Stops in the second thread, and returns the IDs of both.
fn two_threads(program: &Program) -> (Session, [String; 2]) {
    let mut gdb = program.serve().debug();
    gdb.run_all(&["tbreak prepare", "continue"]);
    let id = |number| gdb.run(&format!("python print(gdb.selected_inferior().threads()[-{number}].ptid[1])"));
    let ids = [1, 2].map(id).map(|id| id.trim().to_owned());
    (gdb, ids)
}

fn program() -> Program {
    Program::build("faulting_thread.c", &["-O0", "-static", "-pthread"])
}

#[track_caller]
fn expect_thread(gdb: &mut Gdb, command: &str, id: &str) {
    gdb.expect(command, &[&format!(".{id}]\n"), &format!("for thread {id}.")]);
}

#[test]
fn listing_the_threads_does_not_change_the_one_that_a_command_is_for() {
    let program = program();
    let (mut gdb, [_, worker]) = two_threads(&program);
    for command in ["echo", "info threads", "backtrace", "info threads"] {
        gdb.run(command);
        expect_thread(&mut gdb, "monitor info record", &worker);
    }
}

#[test]
fn a_command_is_refused_while_its_thread_is_in_doubt() {
    let program = program();
    let (mut gdb, [main, worker]) = two_threads(&program);
    let switches = [
        ("thread apply 1 backtrace", &worker),
        ("thread apply all backtrace", &worker),
        ("thread apply all echo", &worker),
        ("thread apply 1 echo", &worker),
        ("info threads\nthread apply 1 echo", &worker),
        ("python gdb.selected_inferior().threads()[-1].switch()", &main),
        ("info threads\npython gdb.selected_inferior().threads()[-2].switch()", &worker),
        ("thread 1", &main),
        ("thread apply 2 stepi", &main),
    ];
    for (command, selected) in switches {
        gdb.run(command);
        gdb.expect_error("monitor record goto begin", &[DOUBT, &main, &worker, "monitor thread "]);
        gdb.expect("monitor info bookmarks", &["No bookmarks."]);
        gdb.run("maintenance flush register-cache");
        expect_thread(&mut gdb, "monitor info record", selected);
        gdb.expect("monitor info record", &["At the end of history."]);
    }
}

#[test]
fn a_command_fails_and_moves_nothing_if_gdb_turns_out_to_be_in_another_thread() {
    let program = program();
    let (mut gdb, [main, worker]) = two_threads(&program);
    gdb.run("python threads = gdb.selected_inferior().threads()");
    for (number, command, selected) in [(1, "record goto begin", &main), (2, "info record", &worker)] {
        let unseen = format!("python threads[-{number}].switch(); gdb.execute('monitor {command}', to_string=True)");
        gdb.expect_error(&unseen, &["Nothing has moved.", &format!("monitor thread {selected} COMMAND")]);
        gdb.run("maintenance flush register-cache");
        for thread in [&main, &worker] {
            gdb.expect(&format!("monitor thread {thread} info record"), &["At the end of history."]);
        }
    }
}

#[test]
fn a_command_can_name_its_thread() {
    let program = program();
    let (mut gdb, [main, worker]) = two_threads(&program);
    gdb.run("thread 1");
    expect_thread(&mut gdb, &format!("monitor thread {worker} info record"), &worker);
    expect_thread(&mut gdb, &format!("monitor thread {main}.{main} info record"), &main);
    gdb.expect_error("monitor thread 0 info record", &["No thread has the ID 0", &main, &worker]);
    let each = [format!("for thread {worker}."), format!("for thread {main}.")];
    gdb.expect("thread apply all monitor info record", &[&each[0], &each[1]]);
}

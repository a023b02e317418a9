//! The record commands, through both scripts and after `monitor`.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::cross::Program;
use crate::harness::{Session, etmdb, samples};
use crate::support::gdb::{self, Gdb};
use crate::support::{self, assert_in_order, quoted, succeed};

fn calls() -> Program {
    Program::build("calls.c", &["-O0", "-static"])
}

/// Records `tail_first(1)` alone, and stops back in main.
fn record_one_call(program: &Program) -> Session {
    let mut gdb = program.serve_with(&["--no-record"]).debug();
    gdb.load_script();
    gdb.run_all(&["tbreak *tail_first", "continue", "record btrace etm", "finish"]);
    gdb
}

/// Returns the number that starts each line of a listing.
pub fn numbers(listing: &str) -> Vec<u64> {
    listing.lines().filter_map(|line| line.split_once('\t')?.0.parse().ok()).collect()
}

/// Loads the record commands that need no Python, from a file that it writes beside the program.
pub fn load_script_without_python(gdb: &mut Gdb, program: &Program) {
    let script = program.directory.path().join("etmdb.gdb");
    fs::write(&script, succeed(etmdb().args(["gdb-script", "--no-python"]))).unwrap();
    gdb.run(&format!("source {}", script.display()));
}

#[test]
fn function_call_history_has_the_layout_of_record_btrace() {
    let program = calls();
    let mut gdb = record_one_call(&program);
    let nested = [
        "1\ttail_first",
        "2\t  tail_middle",
        "3\t    tail_last",
        "4\t      leaf",
        "5\t    tail_last",
        "6\t  tail_middle",
        "7\ttail_first",
    ];
    assert_eq!(Vec::from_iter(gdb.run("record function-call-history /c").lines()), nested);
    gdb.expect("record function-call-history /il 4,4", &["4\tleaf\tinst 18,26\tat ", "calls.c:10\n"]);
    gdb.expect("info record", &["Recorded 33 instructions in 7 functions (0 gaps)"]);
}

#[test]
fn a_caller_in_which_nothing_ran_does_not_indent_the_calls() {
    let mut gdb = Program::build("lagging.c", &["-O0", "-static"]).serve_with(&["--no-record"]).debug();
    gdb.run_all(&["tbreak *by_sp", "continue", "monitor record btrace etm", "finish"]);
    assert_eq!(gdb.run("monitor record function-call-history /c 1,9"), "1\tby_sp\n2\t  leaf\n3\tby_sp\n");
    gdb.run("stepi");
    let listing = gdb.run("monitor record function-call-history /c 1,9");
    assert_eq!(listing, "1\t  by_sp\n2\t    leaf\n3\t  by_sp\n4\tmain\n");
}

#[test]
fn histories_page_in_both_directions_by_their_size_settings() {
    let program = calls();
    let mut gdb = record_one_call(&program);
    gdb.run("set record instruction-history-size 2");
    gdb.expect("show record instruction-history-size", &["instruction-history-size is 2."]);
    assert_eq!(numbers(&gdb.run("record instruction-history")), [32, 33]);
    assert_eq!(numbers(&gdb.run("record instruction-history -")), [30, 31]);
    assert_eq!(numbers(&gdb.run("record instruction-history 1")), [1, 2]);
    assert_eq!(numbers(&gdb.run("record instruction-history")), [3, 4]);

    gdb.run("set record function-call-history-size 3");
    assert_eq!(numbers(&gdb.run("record function-call-history 1")), [1, 2, 3]);
    assert_eq!(numbers(&gdb.run("record function-call-history +")), [4, 5, 6]);
    assert_eq!(numbers(&gdb.run("record function-call-history")), [7]);
    assert_eq!(gdb.run("record function-call-history"), "At the end of the branch trace record.\n");
    assert_eq!(numbers(&gdb.run("record function-call-history -")), [5, 6, 7]);
    assert_eq!(numbers(&gdb.run("record function-call-history -")), [2, 3, 4]);
    assert_eq!(numbers(&gdb.run("record function-call-history -")), [1]);
    assert_eq!(gdb.run("record function-call-history -"), "At the start of the branch trace record.\n");
    assert_eq!(numbers(&gdb.run("record function-call-history +")), [1, 2, 3]);
}

#[test]
fn histories_name_files_as_filename_display_says() {
    let program = calls();
    let mut gdb = record_one_call(&program);
    let absolute = crate::cross::source("calls.c").display().to_string();
    for (setting, name) in [("basename", "calls.c"), ("absolute", &absolute)] {
        gdb.run(&format!("set filename-display {setting}"));
        assert_eq!(gdb.run("record function-call-history /l 4,4"), format!("4\tleaf\tat {name}:10\n"));
        assert!(gdb.run("record instruction-history /s 18,18").starts_with(&format!("{name}:10\tNOINLINE int leaf")));
    }
}

#[test]
fn gdbs_other_ways_to_record_say_what_to_use_instead() {
    let program = calls();
    let mut gdb = record_one_call(&program);
    gdb.expect_error("record full", &["no `record full`. Use `record btrace etm`."]);
    gdb.expect_error("record btrace pt", &["Use `record btrace etm`."]);
    gdb.expect_error("record restore x", &["etmdb replay FILE"]);
    gdb.expect_error("monitor record delete", &["`record stop`"]);
}

#[test]
fn instruction_history_takes_its_modifiers() {
    let program = calls();
    let mut gdb = record_one_call(&program);
    gdb.run("record goto 18");
    let source = "calls.c:10\tNOINLINE int leaf(int n) { return 3 * n + 1; }\n18\t=> 0x";
    gdb.expect("record instruction-history /s 18,+1", &[source, " <leaf+0>:\tsub\tsp, sp, #0x10\n"]);
    gdb.expect("record instruction-history /rf 18,18", &[" <+0>:\td10043ff\tsub"]);
    assert!(gdb.run("record instruction-history /p 18,-1").starts_with("18\t0x"));
    gdb.expect_error("record instruction-history /x", &["Invalid modifier: x."]);
}

#[test]
fn goto_and_bookmarks_show_the_new_place_and_steps_go_on_from_it() {
    let program = calls();
    let mut gdb = record_one_call(&program);
    gdb.expect("record goto 18", &["leaf ("]);
    gdb.expect("bookmark", &["Saved bookmark 1 at 0x"]);
    gdb.run("stepi");
    gdb.expect("info record", &["At instruction 19."]);

    gdb.expect("record goto begin", &["tail_first ("]);
    gdb.expect("info record", &["At instruction 1."]);
    gdb.expect("goto-bookmark 1", &["leaf ("]);
    gdb.expect("info bookmarks", &["instruction 18 of"]);
    gdb.expect("reverse-stepi", &["tail_last ("]);
    gdb.expect("info record", &["At instruction 17."]);

    gdb.run_all(&["set $n = 20", "record goto $n"]);
    gdb.expect("info record", &["At instruction 20."]);
    gdb.expect_error("record goto 99", &["No such instruction: the history goes from 1 to 34."]);
    gdb.run("delete bookmark 1");
    gdb.expect_error("goto-bookmark 1", &["No bookmark #1."]);

    gdb.expect("record goto end", &[" in main ("]);
    gdb.expect("info record", &["At the end of history."]);
    gdb.expect("print $x0", &["= 11\n"]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn record_stop_while_replaying_returns_to_the_present_and_recording_restarts() {
    let program = calls();
    let mut gdb = record_one_call(&program);
    gdb.run("record goto 5");
    gdb.expect("record stop", &["logs are deleted", " in main ("]);
    gdb.expect("info record", &["No recording is currently active"]);
    gdb.run("next");
    gdb.expect("reverse-stepi", &["Nothing is being recorded"]);

    gdb.expect("record", &["Recording ETM trace"]);
    gdb.expect("info record", &["Recorded 0 instructions"]);
    gdb.expect_error("record instruction-history", &["No trace."]);
    gdb.run_all(&["stepi", "stepi"]);
    assert_eq!(numbers(&gdb.run("record instruction-history")), [34, 35]);

    gdb.expect("record stop", &["logs are deleted"]);
    gdb.expect_error("record stop", &["No recording is currently active"]);
    gdb.expect("continue", &["exited normally"]);
}

#[test]
fn settings_choose_the_next_recording_and_a_failure_leaves_this_one() {
    let program = calls();
    let mut gdb = record_one_call(&program);
    gdb.expect("complete record btrace etm sink=tmc_et", &["etm sink=tmc_etf0\n", "etm sink=tmc_etr0\n"]);
    gdb.expect("complete set record btrace etm sink tmc_etf", &["etm sink tmc_etf0\n"]);
    gdb.expect("complete record btrace etm b", &["etm buffer-size=\n"]);

    gdb.run_all(&["set record btrace etm sink @tmc_etf0", "set record btrace etm buffer-size 16K"]);
    gdb.expect("show record btrace etm sink", &["sink is tmc_etf0."]);
    gdb.run("record etm");
    gdb.expect("info record", &["Sink: tmc_etf0.\nBuffer size: 16kB.\nRecorded 33 "]);

    gdb.expect_error("record btrace sink=nowhere", &["nowhere", "tmc_etr0"]);
    gdb.expect_error("record btrace etm buffer-size=lots", &["'lots' is not a size"]);
    gdb.run("stepi");
    gdb.expect("info record", &["Sink: tmc_etf0.", "Recorded 34 "]);
    gdb.expect("maint btrace packet-history 0,1", &["0\t0x0\ta-sync\n1\t0xc\ttrace-info\n"]);
}

#[test]
fn todays_memory_is_shown_in_the_past_only_on_request() {
    let program = calls();
    let mut gdb = record_one_call(&program);
    gdb.run("record goto 18");
    gdb.expect("print sink", &["= 3\n"]);
    gdb.expect_error("set var sink = 5", &["Cannot access memory"]);

    gdb.run_all(&["set record btrace replay-memory-access read-write", "set var sink = 5"]);
    gdb.expect("print sink", &["= 5\n"]);
    gdb.expect("bt", &[" in tail_first (", " in main ("]);
    gdb.expect("info record", &["today's values"]);
}

#[test]
fn a_failure_stops_a_gdb_script_and_every_command_has_help() {
    let program = calls();
    let mut gdb = record_one_call(&program);
    let script = program.directory.path().join("script");
    for failing in ["record goto 0", "monitor record goto 0"] {
        fs::write(&script, format!("echo before\\n\n{failing}\necho after\\n\n")).unwrap();
        let answer = gdb.expect_error(&format!("source {}", script.display()), &["before\n", "No such instruction"]);
        assert!(!answer.contains("after\n"));
    }
    gdb.expect("help record goto", &["Usage: record goto begin"]);
    gdb.expect("help record btrace etm", &["Usage: record btrace etm [sink=NAME]"]);
    gdb.expect("help set record btrace etm sink", &["The CoreSight sink"]);
    gdb.expect("monitor help record stop", &["delete the history"]);
}

#[test]
fn history_grows_across_stops_and_outlasts_a_connection() {
    let program = calls();
    let server = program.serve();
    let mut first = server.connect();
    first.run_all(&["break leaf", "continue", "continue"]);
    let info = first.run("monitor info record");
    let recorded = info.lines().find(|line| line.starts_with("Recorded ")).unwrap();
    first.run_all(&["reverse-stepi", "disconnect"]);

    let mut second = server.connect();
    second.expect("monitor info record", &[recorded, "At the end of history"]);
    second.run("break leaf");
    second.expect("reverse-continue", &["Breakpoint 1, leaf (n=0)"]);
    second.expect("reverse-continue", &["No more reverse-execution history", "_start ("]);
    second.run("delete");
    second.expect("continue", &["No more reverse-execution history", "leaf (n=1)"]);
    second.expect("continue", &["exited normally"]);
}

#[test]
fn monitor_and_the_script_without_python_have_the_same_commands() {
    let program = calls();
    let mut gdb = program.serve_with(&["--no-record"]).debug();
    gdb.run_all(&["tbreak *tail_first", "continue", "monitor record btrace etm sink=tmc_etf0", "finish"]);
    gdb.expect("monitor rec goto 18", &["flush register-cache"]);

    // The script turns confirmation off while it redefines commands.
    gdb.run("set confirm on");
    load_script_without_python(&mut gdb, &program);
    gdb.expect("show confirm", &[" is on."]);
    gdb.run("set confirm off");

    gdb.expect("record goto 1", &["tail_first ("]);
    gdb.expect("info record", &["Sink: tmc_etf0", "At instruction 1."]);
    gdb.run("set record instruction-history-size 1");
    assert_eq!(numbers(&gdb.expect("record instruction-history /f 18", &["<+0>"])), [18]);
    assert_eq!(gdb.run("record function-call-history /c 4,4"), "4\t      leaf\n");

    gdb.run("set record btrace etm sink tmc_etr0");
    gdb.expect("record btrace etm", &["into tmc_etr0"]);
    gdb.expect("help record goto", &["Usage: record goto"]);
    gdb.expect("record stop", &["logs are deleted", " in main ("]);
    gdb.expect("record etm buffer-size=64K", &["64kB"]);
}

#[test]
fn a_front_end_is_told_of_a_jump() {
    let program = calls();
    let server = program.serve();
    let commands = [
        concat!("source ", env!("CARGO_MANIFEST_DIR"), "/gdb/etmdb.py"),
        &gdb::target_remote(server.port),
        "tbreak done",
        "continue",
        "echo <jumping>",
        "record goto begin",
        "quit",
    ];
    let mut mi = Command::new(gdb::program());
    mi.args(["-nx", "-batch", "--interpreter=mi"]).args(commands.iter().flat_map(|command| ["-ex", command]));
    assert_in_order(&support::run(&mut mi).stdout, &["<jumping>", "*running", "*stopped", r#"func="_start""#]);
}

#[test]
fn the_script_leaves_other_debugging_alone() {
    let (mut scripted, mut plain) = (Gdb::start(), Gdb::start());
    assert_eq!(scripted.load_script(), "");
    for command in ["file /bin/true", "help record goto", "help info record"] {
        assert_eq!(scripted.run(command), plain.run(command));
    }
    assert_eq!(scripted.expect_error("record btrace etm", &[]), plain.expect_error("record btrace etm", &[]));
    for command in ["show print finish", "info unwinder", "starti", "help record"] {
        assert_eq!(scripted.run(command), plain.run(command));
    }
}

#[test]
fn install_adds_one_line_once_and_keeps_the_rest() {
    let home = TempDir::new().unwrap();
    let in_home = |command: &mut Command| {
        succeed(command.env("HOME", home.path()).env_remove("XDG_CONFIG_HOME").env_remove("XDG_DATA_HOME"))
    };
    let init = home.path().join(".gdbinit");
    fs::write(&init, "set print pretty on").unwrap();
    assert_in_order(&in_home(etmdb().args(["gdb-script", "--install"])), &["now loads"]);
    assert_in_order(&in_home(etmdb().args(["gdb-script", "--install"])), &["already loads"]);
    let script = home.path().join(".local/share/etmdb/etmdb.py");
    assert_eq!(fs::read_to_string(&init).unwrap(), format!("set print pretty on\nsource {}\n", script.display()));
    assert_eq!(fs::read_to_string(&script).unwrap(), succeed(etmdb().arg("gdb-script")));

    // GDB has to find the init file by itself, which the harness's GDB is told not to do.
    let connect = format!(
        "target remote | {} replay --stdio {} --sysroot {}",
        quoted(env!("CARGO_BIN_EXE_etmdb")),
        quoted(samples().join("ledger.perf.data")),
        quoted(samples())
    );
    let output = in_home(Command::new(gdb::program()).args(["-batch", "-ex", &connect, "-ex", "info record"]));
    assert_in_order(&output, &["Recorded 15634 instructions"]);
}

#[test]
fn cpp_names_are_demangled() {
    assert_listed_as(&Program::build("throws.cpp", &["-O0", "-static"]), "shop::outer", "\tshop::outer()\n");
}

#[test]
#[ignore = "needs Rust for AArch64: scripts/test --all"]
fn rust_names_are_demangled() {
    let program = Program::build("closures.rs", &["-Ctarget-feature=+crt-static"]);
    assert_listed_as(&program, "closures::triangle", "\tclosures::triangle\n");
}

fn assert_listed_as(program: &Program, function: &str, name: &str) {
    let mut gdb = program.serve_with(&["--no-record"]).debug();
    gdb.run_all(&[&format!("tbreak {function}"), "continue", "monitor record btrace etm", "stepi"]);
    gdb.expect("monitor record function-call-history", &[name]);
}

//! The record commands, through both scripts and after `monitor`.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::cross::Program;
use crate::harness::{etmdb, public_data};
use crate::support::{self, assert_in_order, gdb, succeed};

fn calls() -> Program {
    Program::build("calls.c", &["-O0", "-static"])
}

/// Records `tail_first(1)` alone, and stops back in main.
fn record_one_call(program: &Program, commands: &[&str]) -> String {
    let start = [gdb::LOAD_SCRIPT, "tbreak *tail_first", "continue", "record btrace etm", "finish", "echo --\\n"];
    let transcript = program.serve_with(&["--no-record"]).gdb(&[&start[..], commands].concat());
    transcript.split_once("--\n").unwrap_or_else(|| panic!("{transcript}")).1.into()
}

#[test]
fn function_call_history_has_the_layout_of_record_btrace() {
    let transcript = record_one_call(
        &calls(),
        &["record function-call-history /c", "record function-call-history /il 4,4", "info record"],
    );
    let nested = "1\t  tail_first\n2\t    tail_middle\n3\t      tail_last\n4\t        leaf\n5\t      tail_last\n6\t    tail_middle\n7\t  tail_first\n";
    assert_in_order(
        &transcript,
        &[nested, "4\tleaf\tinst 18,26\tat ", "calls.c:10\n", "Recorded 33 instructions in 7 functions (0 gaps)"],
    );
}

#[test]
fn histories_page_in_both_directions_by_their_size_settings() {
    let commands = [
        "set record instruction-history-size 2",
        "show record instruction-history-size",
        "record instruction-history",
        "record instruction-history -",
        "record instruction-history 1",
        "record instruction-history",
        "set record function-call-history-size 3",
        "record function-call-history 1",
        "record function-call-history +",
        "record function-call-history",
        "record function-call-history",
    ];
    let transcript = record_one_call(&calls(), &commands);
    let numbers: Vec<&str> = transcript.lines().filter_map(|line| Some(line.split_once('\t')?.0)).collect();
    assert_eq!(numbers.join(" "), "32 33 30 31 1 2 3 4 1 2 3 4 5 6 7", "{transcript}");
    assert_in_order(&transcript, &["instruction-history-size is 2.", "At the end of the branch trace record."]);
}

#[test]
fn instruction_history_takes_its_modifiers() {
    let commands = [
        "record goto 18",
        "record instruction-history /s 18,+1",
        "record instruction-history /rf 18,18",
        "record instruction-history /p 18,-1",
        "record instruction-history /x",
    ];
    let transcript = record_one_call(&calls(), &commands);
    let source = "calls.c:10\tNOINLINE int leaf(int n) { return 3 * n + 1; }\n18\t=> 0x";
    assert_in_order(
        &transcript,
        &[source, " <leaf+0>:\tsub\tsp, sp, #0x10\n", " <+0>:\td10043ff\tsub", "\n18\t0x", "Invalid modifier: x."],
    );
}

#[test]
fn goto_and_bookmarks_show_the_new_place_and_steps_go_on_from_it() {
    let commands = [
        ["record goto 18", "bookmark", "stepi", "info record"].as_slice(),
        &["record goto begin", "info record", "goto-bookmark 1", "info bookmarks", "reverse-stepi", "info record"],
        &["set $n = 20", "record goto $n", "info record", "record goto 99", "delete bookmark 1", "goto-bookmark 1"],
        &["record goto end", "info record", "print $x0", "continue"],
    ];
    let expected = [
        ["leaf (", "Saved bookmark 1 at 0x", "At instruction 19."].as_slice(),
        &["tail_first (", "At instruction 1.", "leaf (", "instruction 18 of", "tail_last (", "At instruction 17."],
        &["At instruction 20.", "No such instruction: the history goes from 1 to 34.", "No bookmark #1."],
        &["main (", "At the end of history.", "= 11\n", "exited normally"],
    ];
    assert_in_order(&record_one_call(&calls(), &commands.concat()), &expected.concat());
}

#[test]
fn record_stop_while_replaying_returns_to_the_present_and_recording_restarts() {
    let commands = [
        "record goto 5",
        "record stop",
        "info record",
        "next",
        "reverse-stepi",
        "record",
        "info record",
        "record instruction-history",
        "stepi",
        "stepi",
        "record instruction-history",
        "record stop",
        "record stop",
        "continue",
    ];
    let expected = [
        "logs are deleted",
        "main (",
        "No recording is currently active",
        "Nothing is being recorded",
        "Recording ETM trace",
        "Recorded 0 instructions",
        "No trace.",
        "\n34\t",
        "\n35\t",
        "deleted",
        "No recording is currently active",
        "exited normally",
    ];
    assert_in_order(&record_one_call(&calls(), &commands), &expected);
}

#[test]
fn settings_choose_the_next_recording_and_a_failure_leaves_this_one() {
    let commands = [
        [
            "complete record btrace etm sink=tmc_et",
            "complete set record btrace etm sink tmc_etf",
            "complete record btrace etm b",
        ]
        .as_slice(),
        &[
            "set record btrace etm sink @tmc_etf0",
            "set record btrace etm buffer-size 16K",
            "show record btrace etm sink",
            "record etm",
            "info record",
        ],
        &[
            "record btrace sink=nowhere",
            "record btrace etm buffer-size=lots",
            "stepi",
            "info record",
            "maint btrace packet-history 0,1",
        ],
    ];
    let expected = [
        ["etm sink=tmc_etf0\n", "etm sink=tmc_etr0\n", "etm sink tmc_etf0\n", "etm buffer-size=\n"].as_slice(),
        &["sink is tmc_etf0.", "Sink: tmc_etf0.\nBuffer size: 16kB.\nRecorded 33 "],
        &[
            "nowhere",
            "tmc_etr0",
            "'lots' is not a size",
            "Sink: tmc_etf0.",
            "Recorded 34 ",
            "0\t0x0\ta-sync\n1\t0xc\ttrace-info\n",
        ],
    ];
    assert_in_order(&record_one_call(&calls(), &commands.concat()), &expected.concat());
}

#[test]
fn todays_memory_is_shown_in_the_past_only_on_request() {
    let commands = [
        "record goto 18",
        "print sink",
        "set var sink = 5",
        "set record btrace replay-memory-access read-write",
        "set var sink = 5",
        "print sink",
        "bt",
        "info record",
    ];
    let expected = ["= 3\n", "Cannot access memory", "= 5\n", "tail_first", "main", "today's values"];
    assert_in_order(&record_one_call(&calls(), &commands), &expected);
}

#[test]
fn a_failure_stops_a_gdb_script_and_every_command_has_help() {
    let directory = TempDir::new().unwrap();
    let mut commands = Vec::new();
    for (name, failing) in [("plain", "record goto 0"), ("monitor", "monitor record goto 0")] {
        fs::write(directory.path().join(name), format!("echo before\\n\n{failing}\necho after\\n\n")).unwrap();
        commands.push(format!("source {}", directory.path().join(name).display()));
    }
    commands.extend(
        ["help record goto", "help record btrace etm", "help set record btrace etm sink", "monitor help record stop"]
            .map(Into::into),
    );
    let transcript = record_one_call(&calls(), &commands.iter().map(String::as_str).collect::<Vec<_>>());
    let expected = [
        "before",
        "No such instruction",
        "before",
        "No such instruction",
        "Usage: record goto begin",
        "Usage: record btrace etm [sink=NAME]",
        "The CoreSight sink",
        "delete the history",
    ];
    assert_in_order(&transcript, &expected);
    assert!(!transcript.contains("after\n"), "{transcript}");
}

#[test]
fn history_grows_across_stops_and_outlasts_a_connection() {
    let program = calls();
    let server = program.serve_with(&[]);
    let first =
        server.gdb(&["break leaf", "continue", "continue", "monitor info record", "reverse-stepi", "disconnect"]);
    let recorded = first.lines().find(|line| line.starts_with("Recorded ")).unwrap();
    let second = server.gdb(&[
        "monitor info record",
        "break leaf",
        "reverse-continue",
        "reverse-continue",
        "delete",
        "continue",
        "continue",
    ]);
    assert_in_order(
        &second,
        &[recorded, "At the end of history", "Breakpoint 1, leaf", "history", "history", "exited normally"],
    );
}

#[test]
fn monitor_and_the_script_without_python_have_the_same_commands() {
    let program = calls();
    let script = program.directory.path().join("etmdb.gdb");
    fs::write(&script, succeed(etmdb().args(["gdb-script", "--no-python"]))).unwrap();
    let load = format!("source {}", script.display());
    let commands = [
        [
            "tbreak *tail_first",
            "continue",
            "monitor record btrace etm sink=tmc_etf0",
            "finish",
            "monitor rec goto 18",
            &load,
        ]
        .as_slice(),
        &[
            "record goto 1",
            "info record",
            "set record instruction-history-size 1",
            "record instruction-history /f 18",
            "record function-call-history /c 4,4",
        ],
        &[
            "set record btrace etm sink tmc_etr0",
            "record btrace etm",
            "help record goto",
            "record stop",
            "record etm buffer-size=64K",
            "show confirm",
        ],
    ]
    .concat();
    let transcript = program.serve_with(&["--no-record"]).gdb(&commands);
    let expected = [
        "flush register-cache",
        "tail_first (",
        "Sink: tmc_etf0",
        "At instruction 1.",
        "\n18\t",
        "<+0>",
        "\n4\t        leaf\n",
        "into tmc_etr0",
        "Usage: record goto",
        "deleted",
        "main (",
        "64kB",
    ];
    assert_in_order(&transcript, &expected);
    assert!(!transcript.contains("Error") && !transcript.contains("Undefined"), "{transcript}");
}

#[test]
fn a_front_end_is_told_of_a_jump() {
    let program = calls();
    let server = program.serve_with(&[]);
    let commands = [
        gdb::LOAD_SCRIPT,
        &format!("target remote 127.0.0.1:{}", server.port),
        "tbreak done",
        "continue",
        "echo jumping",
        "record goto begin",
        "quit",
    ];
    let mut mi = Command::new(gdb::program());
    mi.args(["-nx", "-batch", "--interpreter=mi"]).args(commands.iter().flat_map(|command| ["-ex", command]));
    assert_in_order(&support::run(&mut mi).stdout, &["jumping", "*running", "*stopped", r#"func="_start""#]);
}

#[test]
fn the_script_leaves_other_debugging_alone() {
    let commands = [
        "help record goto",
        "help info record",
        "record btrace etm",
        "show print finish",
        "info unwinder",
        "starti",
        "help record",
    ];
    let run = |first| gdb::run(&[&[first, "file /bin/true"], &commands[..]].concat());
    assert_eq!(run(gdb::LOAD_SCRIPT), run("echo"));
}

#[test]
#[ignore = "needs the public traces"]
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

    let trace = public_data("traces/a57_single_step");
    let connect = format!("target remote | {} replay --stdio {}", env!("CARGO_BIN_EXE_etmdb"), trace.display());
    let transcript = in_home(Command::new(gdb::program()).args(["-batch", "-ex", &connect, "-ex", "info record"]));
    assert_in_order(&transcript, &["Recorded 1 instructions"]);
}

#[test]
fn cpp_and_rust_names_are_demangled() {
    let cpp = Program::build("throws.cpp", &["-O0", "-static"]);
    let rust = Program::build("closures.rs", &["-Ctarget-feature=+crt-static"]);
    for (program, function, name) in
        [(cpp, "shop::outer", "\tshop::outer()\n"), (rust, "closures::triangle", "\tclosures::triangle\n")]
    {
        let commands = [
            &format!("tbreak {function}"),
            "continue",
            "monitor record btrace etm",
            "stepi",
            "monitor record function-call-history",
        ];
        assert_in_order(&program.serve_with(&["--no-record"]).gdb(&commands), &[name]);
    }
}

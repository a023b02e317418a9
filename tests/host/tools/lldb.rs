//! LLDB as the client. `ETMDB_LLDB` names one of version 21 or later.

use std::process::Command;

use super::{ledger, replay};
use crate::cross::Program;
use crate::harness::samples;
use crate::support::{self, assert_in_order};

fn lldb() -> String {
    std::env::var("ETMDB_LLDB").unwrap_or("lldb-21".into())
}

#[test]
#[ignore = "needs LLDB 21: scripts/test --all"]
fn lldb_continues_in_reverse_and_shows_the_backtrace_there() {
    let server = replay(&ledger());
    let connect = format!("gdb-remote 127.0.0.1:{}", server.port);
    let dialogue: &[(&str, &[&str])] = &[
        ("settings set plugin.process.gdb-remote.packet-timeout 60", &[]),
        ("settings set target.process.disable-memory-cache true", &[]),
        (&connect, &[]),
        ("register read x1", &["x1 = 0x0000796164696c6f"]),
        ("breakpoint set --file ledger.c --line 22", &["Breakpoint 1: "]),
        ("process continue --reverse", &["stop reason = breakpoint 1.1"]),
        (
            "bt",
            &[
                "frame #3: 0x00000000004007d0 ledger`interest(",
                "frame #4: 0x0000000000400864 ledger`settle(",
                "frame #5: 0x0000000000400938 ledger`main at ledger.c:47",
            ],
        ),
        ("breakpoint delete 1", &[]),
        ("breakpoint set --name rename_account", &["Breakpoint 2: "]),
        ("process continue --reverse", &["stop reason = breakpoint 2.1"]),
        ("process continue --reverse", &["stop reason = breakpoint 2.1"]),
        ("bt", &["frame #1: 0x00000000004008dc ledger`main at ledger.c:43"]),
        ("process continue --forward", &["stop reason = breakpoint 2.1"]),
        ("bt", &["frame #1: 0x00000000004008f4 ledger`main at ledger.c:44"]),
        ("breakpoint delete 2", &[]),
        ("process continue --reverse", &["stop reason = history boundary", "ledger`_start"]),
    ];
    let mut command = Command::new(lldb());
    command.args(["--no-lldbinit", "--no-use-colors", "--batch"]).arg(samples().join("opt/ledger"));
    for (line, _) in dialogue {
        command.args(["-o", line]);
    }
    // Batch mode takes the start of history for a crash. Nothing has written this register there, or ever read it.
    command.args(["-k", "register read x17", "-k", "quit"]);
    let output = support::run(command.env("DEBUGINFOD_URLS", ""));
    println!("{}{}", output.stdout, output.stderr);

    // LLDB echoes each command after its prompt. The first is its own `target create`.
    let mut exchanges = output.stdout.split("(lldb) ").skip(2);
    let mut expect = |line: &str, pieces: &[&str]| {
        let (echo, answer) = exchanges.next().unwrap().split_once('\n').unwrap();
        assert_eq!(echo, line);
        assert_in_order(answer, pieces);
    };
    for (line, pieces) in dialogue {
        expect(line, pieces);
    }
    expect("register read x17", &["x17", "error: unavailable"]);
    assert!(!output.stdout.contains("0xcccc"));
}

#[test]
#[ignore = "needs LLDB 21: scripts/test --all"]
fn lldb_goes_back_from_a_live_crash_and_then_on_to_its_end() {
    let program = Program::build("faulting_thread.c", &["-O0", "-static", "-pthread"]);
    let server = program.serve();
    let connect = format!("gdb-remote 127.0.0.1:{}", server.port);
    let crash = "stop reason = signal SIGSEGV";
    let dialogue: &[(&str, &str)] = &[
        ("settings set plugin.process.gdb-remote.packet-timeout 60", ""),
        (&connect, ""),
        ("process continue", crash),
        ("breakpoint set --name prepare", "Breakpoint 1: "),
        ("process continue --reverse", "stop reason = breakpoint 1.1"),
        ("process continue --forward", "stop reason = history boundary"),
        ("process continue", crash),
        ("process continue", "terminated with signal SIGSEGV"),
    ];
    let file = program.path.with_extension("lldb");
    std::fs::write(&file, dialogue.iter().map(|(line, _)| format!("{line}\n")).collect::<String>()).unwrap();
    let mut command = Command::new(lldb());
    command
        .args(["--no-lldbinit", "--no-use-colors"])
        .arg(&program.path)
        .arg("-s")
        .arg(&file)
        .args(["-o", "kill", "-o", "quit"]);
    let output = support::run(command.env("DEBUGINFOD_URLS", ""));
    println!("{}{}", output.stdout, output.stderr);
    assert_in_order(&output.stdout, &Vec::from_iter(dialogue.iter().flat_map(|&(line, answer)| [line, answer])));
}

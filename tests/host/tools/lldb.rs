//! LLDB as the client. `ETMDB_LLDB` names one of version 21 or later.

use std::process::Command;

use super::{ledger, replay};
use crate::harness::samples;
use crate::support::{self, assert_in_order};

#[test]
fn lldb_continues_in_reverse_and_shows_the_backtrace_there() {
    let lldb = std::env::var("ETMDB_LLDB").unwrap_or("lldb-21".into());
    let server = replay(&ledger());
    let mut command = Command::new(lldb);
    command.args(["--no-lldbinit", "--no-use-colors", "--batch"]).arg(samples().join("opt/ledger"));
    for line in [
        "settings set plugin.process.gdb-remote.packet-timeout 60",
        "settings set target.process.disable-memory-cache true",
        &format!("gdb-remote 127.0.0.1:{}", server.port),
        "register read x1",
        "breakpoint set --file ledger.c --line 22",
        "process continue --reverse",
        "bt",
        "breakpoint delete 1",
        "breakpoint set --name rename_account",
        "process continue --reverse",
        "process continue --reverse",
        "bt",
        "process continue --forward",
        "bt",
        "breakpoint delete 2",
        "process continue --reverse",
    ] {
        command.args(["-o", line]);
    }
    // Batch mode takes the start of history for a crash. Nothing has written this register there, or ever read it.
    command.args(["-k", "register read x17", "-k", "quit"]);
    let output = support::run(command.env("DEBUGINFOD_URLS", ""));
    assert_in_order(
        &output.stdout,
        &[
            "x1 = 0x0000796164696c6f",
            "stop reason = breakpoint 1.1",
            "frame #3: 0x00000000004007d0 ledger`interest(",
            "frame #4: 0x0000000000400864 ledger`settle(",
            "frame #5: 0x0000000000400938 ledger`main at ledger.c:47",
            "stop reason = breakpoint 2.1",
            "frame #1: 0x00000000004008dc ledger`main at ledger.c:43",
            "frame #1: 0x00000000004008f4 ledger`main at ledger.c:44",
            "stop reason = history boundary",
            "ledger`_start",
            "x17",
        ],
    );
    assert!(output.stdout.contains("error: unavailable") && !output.stdout.contains("0xcccc"), "{}", output.stdout);
}

//! Past values and watchpoints, through real GDB.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Server, etmdb, samples};
use crate::support::{self, assert_in_order, gdb};

/// tests/programs/values/corruption.c, linked dynamically.
struct Corruption(TempDir);

impl Corruption {
    fn build(optimisation: &str) -> Self {
        let built = Self(TempDir::new().unwrap());
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs/values/corruption.c");
        let mut compiler = Command::new("aarch64-linux-gnu-gcc");
        support::succeed(
            compiler.args(["-g", "-w", "-fno-inline", optimisation, "-o"]).arg(built.file("program")).arg(source),
        );
        built
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn serve(&self, how: &str, rounds: &str) -> Server {
        Server::start("run", |command| command.args(["--emulate", "--"]).arg(self.file("program")).args([how, rounds]))
    }

    /// With only the trace and a core.
    fn replay(&self, how: &str, rounds: &str) -> Server {
        let mut record = etmdb();
        record.args(["record", "--emulate", "-o"]).arg(self.file("saved")).arg(self.file("program"));
        support::run(record.args([how, rounds]));
        Server::replay(&self.file("saved"))
    }
}

fn ledger(with_core: bool) -> Server {
    let samples = samples();
    let core = with_core.then(|| ["--core".into(), samples.join("ledger.core")]).into_iter().flatten();
    Server::start("replay", |command| {
        command.arg(samples.join("ledger.perf.data")).arg("--sysroot").arg(&samples).args(core)
    })
}

#[test]
fn the_ledger_crash_leads_to_the_name_that_was_too_long() {
    let transcript = ledger(true).gdb(&["up", "watch -l account->notify", "reverse-continue", "print name", "print i"]);
    let expected = ["Warning: passed", "in settle at ./ledger.c:33", "Old value", "in rename_account (", "ledger.c:17"];
    assert_in_order(&transcript, &[&expected[..], &["$1 = 0x457530 \"summer holiday\"", "$2 = 13"]].concat());
}

#[test]
fn locals_are_found_in_an_artificial_frame_but_no_pointer_into_it_is() {
    let commands =
        ["break rename_account", "reverse-continue", "print account", "monitor info record", "watch i", "continue"];
    let transcript = ledger(false).gdb(&commands);
    assert_in_order(&transcript, &["\"summer holiday\"", "Cannot access memory", "artificial", "New value = 0"]);
}

#[test]
fn finish_does_not_pass_off_a_return_value_as_known() {
    let commands = ["break interest if years == 1", "reverse-continue", "delete", "finish"];
    let plain = ledger(false).gdb(&commands);
    assert_in_order(&plain, &["ignore any \"Value returned\" that is in x0"]);
    let scripted = ledger(false).gdb(&[&[gdb::LOAD_SCRIPT], &commands[..]].concat());
    assert_in_order(&scripted, &["Value returned is $1 = <unavailable>"]);
}

#[test]
fn a_watchpoint_finds_an_overflow_millions_of_instructions_back_and_then_forward_again() {
    let program = Corruption::build("-O0");
    let server = program.serve("overflow", "250000");
    let commands =
        ["continue", "watch -l order->quantity", "reverse-continue", "print text - 1", "reverse-continue", "continue"];
    let transcript = server.gdb(&[&commands[..], &["continue", "monitor info record"]].concat());
    let back = ["Old value = 33\nNew value = 5\n", "annotate (", "\"!\"", "Old value = 5\nNew value = ", "main ("];
    assert_in_order(
        &transcript,
        &[&back[..], &["New value = 5\n", "Old value = 5\nNew value = 33\n", "annotate ("]].concat(),
    );
    assert!(!transcript.contains("unknown address"), "{transcript}");
    let (_, recorded) = transcript.split_once("Recorded ").unwrap();
    assert!(recorded.split(' ').next().unwrap().parse::<u64>().unwrap() > 3_000_000, "{transcript}");
}

#[test]
fn a_watchpoint_finds_another_thread_and_a_system_call() {
    let program = Corruption::build("-O2");
    let commands = ["continue", "watch -l order->quantity", "reverse-continue", "backtrace 2"];
    let transcript = program.serve("thread", "100").gdb(&commands);
    assert_in_order(
        &transcript,
        &["Thread 2 ", "hit Hardware watchpoint 1", "Old value = -7\nNew value = 5\n", "meddle ("],
    );
    let transcript = program.serve("read", "100").gdb(&commands);
    assert_in_order(&transcript, &["Old value = 14648\nNew value = 5\n", "read ()", "in main ("]);
}

#[test]
fn from_a_core_a_store_is_found_though_its_old_value_is_not_known() {
    let program = Corruption::build("-O0");
    let transcript = program.replay("global", "20000").gdb(&["watch rate", "reverse-continue", "info line"]);
    assert_in_order(&transcript, &["Old value = 4\nNew value = ", "main (", "rate = 4;"]);
}

#[test]
fn with_no_proven_store_the_candidates_are_listed() {
    let program = Corruption::build("-O0");
    let transcript = program.replay("overflow", "10").gdb(&["watch -l order->quantity", "reverse-continue"]);
    assert_in_order(
        &transcript,
        &["The candidates are", "instruction ", " in annotate at ", "corruption.c:18, and 8 more there"],
    );
}

#[test]
fn locals_arguments_conditions_and_results_are_those_of_the_past() {
    let program = Corruption::build("-O0");
    let server = program.serve("overflow", "50");
    let to_work = [
        gdb::LOAD_SCRIPT,
        "continue",
        "break 34 if round == 10",
        "reverse-continue",
        "info locals",
        "delete",
        "finish",
    ];
    let to_price = ["break price", "reverse-continue", "print *order", "next", "print total", "finish"];
    let transcript = server.gdb(&[&to_work[..], &to_price[..]].concat());
    let work = ["work (rounds=50)", "round = 10", "sum = 135", "Value returned is $1 = 3675"];
    let price = ["price (quantity=5, unit=1.5)", "quantity = 5}", "= 7.5", "Value returned is $4 = 7.5"];
    assert_in_order(&transcript, &[work, price].concat());
}

#[test]
fn a_new_recording_starts_from_what_gdb_changed_since_the_last() {
    let program = Corruption::build("-O0");
    // The jump resumes the program and runs nothing, so the old recording has a state where the new one starts.
    let old = ["tbreak work", "continue", "tbreak *$pc", "jump *$pc", "monitor record stop"];
    let new =
        ["set var rate = 9", "monitor record btrace etm", "continue", "break 34", "reverse-continue", "print rate"];
    assert_in_order(&program.serve("overflow", "5").gdb(&[&old[..], &new].concat()), &["$1 = 9\n"]);
}

#[test]
fn a_change_made_by_gdb_is_no_part_of_the_past_before_it() {
    let program = Corruption::build("-O0");
    let save = format!("monitor record save {}", program.file("saved").display());
    let look =
        ["break 34", "reverse-continue", "print rate", "delete", "break price", "reverse-continue", "print rate"];
    let change = ["tbreak work", "continue", "set var rate = 9", "continue", &save];
    assert_in_order(&program.serve("overflow", "5").gdb(&[&change[..], &look].concat()), &["$1 = 9\n", "$2 = 3\n"]);
    // A recording does not say what GDB changed, so no value is carried across any of its stops.
    let transcript = Server::replay(&program.file("saved")).gdb(&look);
    assert_in_order(&transcript, &["price (", "Cannot access memory"]);
}

//! Past values and watchpoints, through real GDB.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::harness::{Server, etmdb, samples};
use crate::support;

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

    /// Serves a run from only its trace and a core.
    fn replay(&self, how: &str, rounds: &str) -> Server {
        let mut record = etmdb();
        record.args(["record", "--emulate", "--values", "off", "-o"]).arg(self.file("saved")).arg(self.file("program"));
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
    let mut gdb = ledger(true).debug();
    gdb.run_all(&["up", "watch -l account->notify"]);
    gdb.expect(
        "reverse-continue",
        &["Warning: passed", "in settle at ./ledger.c:33", "Old value", "in rename_account (", "ledger.c:17"],
    );
    gdb.expect("print name", &["$1 = 0x457530 \"summer holiday\""]);
    gdb.expect("print i", &["$2 = 13\n"]);
}

#[test]
fn locals_are_found_in_an_artificial_frame_but_no_pointer_into_it_is() {
    let mut gdb = ledger(false).debug();
    gdb.run("break rename_account");
    gdb.expect("reverse-continue", &["\"summer holiday\""]);
    gdb.expect_error("print account", &["Cannot access memory"]);
    gdb.expect("monitor info record", &["artificial"]);
    gdb.run("watch i");
    gdb.expect("continue", &["New value = 0"]);
}

#[test]
fn finish_does_not_pass_off_a_return_value_as_known() {
    let into_interest = ["break interest if years == 1", "reverse-continue", "delete"];
    for has_script in [false, true] {
        let mut gdb = ledger(false).debug();
        if has_script {
            gdb.load_script();
        }
        gdb.run_all(&into_interest);
        gdb.expect("finish", &["interest has returned. Its result is not known here.", "interest ("]);
        assert_eq!(gdb.run("show values"), "");
    }
}

#[test]
fn a_watchpoint_finds_an_overflow_millions_of_instructions_back_and_then_forward_again() {
    let program = Corruption::build("-O0");
    let mut gdb = program.serve("overflow", "250000").debug();
    gdb.expect("continue", &["signal SIGABRT"]);
    gdb.run("watch -l order->quantity");
    let mut expect_proven = |command, pieces: &[&str]| {
        assert!(!gdb.expect(command, pieces).contains("unknown address"));
    };
    expect_proven("reverse-continue", &["Old value = 33\nNew value = 5\n", "annotate ("]);
    expect_proven("print text - 1", &["\"!\""]);
    expect_proven("reverse-continue", &["Old value = 5\nNew value = ", " in main ("]);
    expect_proven("continue", &["New value = 5\n"]);
    expect_proven("continue", &["Old value = 5\nNew value = 33\n", "annotate ("]);

    let info = gdb.run("monitor info record");
    let (_, recorded) = info.split_once("Recorded ").unwrap();
    assert!(recorded.split(' ').next().unwrap().parse::<u64>().unwrap() > 3_000_000);
}

#[test]
fn a_watchpoint_finds_another_thread_and_a_system_call() {
    let program = Corruption::build("-O2");
    let mut gdb = program.serve("thread", "100").debug();
    gdb.run_all(&["continue", "watch -l order->quantity"]);
    gdb.expect(
        "reverse-continue",
        &["Thread 2 ", "hit Hardware watchpoint 1", "Old value = -7\nNew value = 5\n", "meddle ("],
    );
    gdb.expect("backtrace 2", &["#0 ", "meddle (", "#1 "]);

    let mut gdb = program.serve("read", "100").debug();
    gdb.run_all(&["continue", "watch -l order->quantity"]);
    gdb.expect("reverse-continue", &["Old value = 14648\nNew value = 5\n"]);
    gdb.expect("x/i $pc", &["\tsvc\t"]);
    // In glibc 2.41, read() leaves by a tail call, so only its caller's line names it.
    gdb.expect("frame function main", &[" in main (", "\n59\t", "read("]);
}

#[test]
fn from_a_core_a_store_is_found_though_its_old_value_is_not_known() {
    let program = Corruption::build("-O0");
    let mut gdb = program.replay("global", "20000").debug();
    gdb.run("watch rate");
    gdb.expect("reverse-continue", &["Old value = 4\nNew value = ", " in main (", "rate = 4;"]);
    gdb.expect("info line", &["Line 62 of "]);
}

#[test]
fn with_no_proven_store_the_candidates_are_listed() {
    let program = Corruption::build("-O0");
    let mut gdb = program.replay("overflow", "10").debug();
    gdb.run("watch -l order->quantity");
    gdb.expect(
        "reverse-continue",
        &["The candidates are", "instruction ", " in annotate at ", "corruption.c:18, and 8 more there"],
    );
}

#[test]
fn locals_arguments_conditions_and_results_are_those_of_the_past() {
    let program = Corruption::build("-O0");
    let mut gdb = program.serve("overflow", "50").debug();
    gdb.load_script();
    gdb.run_all(&["continue", "break 34 if round == 10"]);
    gdb.expect("reverse-continue", &["work (rounds=50)"]);
    gdb.expect("info locals", &["round = 10\n", "sum = 135\n"]);
    gdb.run("delete");
    gdb.expect("finish", &["Value returned is $1 = 3675\n"]);

    gdb.run("break price");
    gdb.expect("reverse-continue", &["price (quantity=5, unit=1.5)"]);
    gdb.expect("print *order", &["quantity = 5}"]);
    gdb.run("next");
    gdb.expect("print total", &["= 7.5\n"]);
    gdb.expect("finish", &["Value returned is $4 = 7.5\n"]);
}

#[test]
fn a_new_recording_starts_from_what_gdb_changed_since_the_last() {
    let program = Corruption::build("-O0");
    let mut gdb = program.serve("overflow", "5").debug();
    // The jump resumes the program and runs nothing, so the old recording has a state where the new one starts.
    gdb.run_all(&["tbreak work", "continue", "tbreak *$pc", "jump *$pc", "monitor record stop"]);
    gdb.run_all(&["set var rate = 9", "monitor record btrace etm", "continue", "break 34"]);
    gdb.expect("reverse-continue", &["Breakpoint 3, work ("]);
    gdb.expect("print rate", &["$1 = 9\n"]);
}

#[test]
fn a_change_made_by_gdb_is_no_part_of_the_past_before_it() {
    let program = Corruption::build("-O0");
    let mut gdb = program.serve("overflow", "5").debug();
    gdb.run_all(&["tbreak work", "continue", "set var rate = 9", "continue", "tbreak 34"]);
    gdb.expect("reverse-continue", &[", work ("]);
    gdb.expect("print rate", &["$1 = 9\n"]);
    gdb.run("tbreak price");
    gdb.expect("reverse-continue", &[", price ("]);
    gdb.expect("print rate", &["$2 = 3\n"]);
}

#[test]
fn a_recording_has_the_values_on_both_sides_of_an_edit() {
    let program = Corruption::build("-O0");
    let replay_after = |commands: &[&str]| {
        let mut gdb = program.serve("overflow", "5").debug();
        gdb.run_all(commands);
        gdb.run_all(&["tbreak 35", "continue", &format!("monitor record save {}", program.file("saved").display())]);
        Server::replay(&program.file("saved")).debug()
    };

    let mut undisturbed = replay_after(&[]);
    undisturbed.run_all(&["tbreak *work", "reverse-continue"]);
    undisturbed.expect("print rate", &[" = 3\n"]);
    drop(undisturbed);

    let mut edited = replay_after(&["tbreak work", "continue", "set var rate = 9"]);
    edited.run_all(&["tbreak 34", "reverse-continue"]);
    edited.expect("print rate", &[" = 9\n"]);
    edited.run_all(&["tbreak *work", "reverse-continue"]);
    edited.expect("print rate", &[" = 3\n"]);
    edited.run("tbreak price");
    edited.expect("reverse-continue", &[", price ("]);
    edited.expect("print rate", &[" = 3\n"]);
}

//! Histories that outgrow their bound, or that take long to go through.

use std::fs;
use std::process::Command;

use crate::cross::Program;
use crate::harness::{Server, etmdb, public_data};
use crate::support::{assert_in_order, gdb, run, succeed};

fn rounds() -> Program {
    Program::build("rounds.c", &["-O0", "-static"])
}

/// What GDB printed between two `echo @`.
fn marked(transcript: &str) -> &str {
    transcript.split('@').nth(1).unwrap_or_else(|| panic!("{transcript}"))
}

fn number_after(text: &str, label: &str) -> u64 {
    let (_, rest) = text.split_once(label).unwrap_or_else(|| panic!("{label:?} is missing from:\n{text}"));
    rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
}

#[test]
fn a_bounded_history_is_the_end_of_the_whole_with_its_numbers_and_its_callers() {
    let program = rounds();
    let saved = program.directory.path().join("saved");
    let save = format!("record save {}", saved.display());
    let start = [gdb::LOAD_SCRIPT, "break mark", "continue", "continue 39", "delete"];
    let look = [
        "echo @",
        "bt -frame-arguments none",
        "record instruction-history",
        "record goto end",
        "record instruction-history",
        "echo @",
    ];
    let commands = [&start[..], &[&save, "info record", "reverse-continue"], &look].concat();
    let bounded = program.serve_with(&["--history-size", "128K"]).gdb(&commands);
    assert_in_order(&bounded, &["(0 gaps)", "History starts at", "history-size", "No more reverse-execution history"]);
    assert_in_order(marked(&bounded), &["mark ()", "play (", "main ("]);

    let (first, kept) = (number_after(&bounded, "starts at instruction "), number_after(&bounded, "Recorded "));
    let goto = format!("record goto {first}");
    let whole = program.debug(&[&start[..], &["info record", &goto], &look].concat());
    assert_eq!(marked(&bounded), marked(&whole));
    assert_eq!(first - 1 + kept, number_after(&whole, "Recorded "));
    // A round is about 20 kB of trace.
    assert!((2..10).contains(&(40 * kept / (first + kept))), "{kept} of {}", first + kept);

    let replayed = Server::replay(&saved).gdb(&[&[gdb::LOAD_SCRIPT, "record goto begin"], &look[..]].concat());
    assert_eq!(marked(&replayed), marked(&whole));
    assert_in_order(&Server::replay(&saved).gdb(&["monitor info record"]), &[&format!("{first}. What came before")]);
}

#[test]
fn the_newest_run_stays_whatever_the_bound_and_the_bound_can_be_raised() {
    let transcript = rounds().debug(&[
        gdb::LOAD_SCRIPT,
        "show record btrace etm history-size",
        "set record btrace etm history-size none",
        "set record btrace etm history-size 1",
        "break mark",
        "continue",
        "continue 3",
        "info record",
        "set record btrace etm history-size default",
        "continue 2",
        "echo @",
        "info record",
        "echo @",
    ]);
    assert_in_order(&transcript, &["history-size is default", "64K", "History starts at"]);
    let (one_round, three_rounds) =
        (number_after(&transcript, "Recorded "), number_after(marked(&transcript), "Recorded "));
    // The step over the breakpoint was a run of its own.
    assert_eq!(three_rounds + 1, 3 * (one_round + 1), "{transcript}");
}

#[test]
fn a_recorder_drops_what_came_before_earlier_stops() {
    let program = rounds();
    let saved = program.directory.path().join("saved");
    let instructions = |options: &[&str]| {
        let mut recorder: Command = etmdb();
        program.environment(&mut recorder).args(["record", "--emulate", "--no-core", "-o"]).arg(&saved).args(options);
        run(recorder.arg("--").arg(&program.path).arg("interrupt"));
        let info: serde_json::Value =
            serde_json::from_str(&succeed(etmdb().args(["info", "--json"]).arg(&saved))).unwrap();
        (info["instructions"].as_u64().unwrap(), info["gaps"].clone(), info["threads"][0]["lost_before"][0].clone())
    };
    let (whole, bounded) = (instructions(&[]), instructions(&["--history-size", "128K"]));
    assert!(bounded.0 > whole.0 / 20 && bounded.0 < whole.0 / 4, "{bounded:?} of {whole:?}");
    assert_eq!((bounded.1, bounded.2), (0.into(), "wrapped".into()));
}

#[test]
#[ignore = "needs the public traces"]
fn a_long_listing_comes_in_pieces_and_ctrl_c_comes_between_them() {
    let trace = public_data("traces/bugfix-exact-match");
    let numbers =
        |text: &str| -> Vec<u64> { text.lines().filter_map(|line| line.split_once('\t')?.0.parse().ok()).collect() };
    for name in ["record instruction-history", "record function-call-history", "maintenance btrace packet-history"] {
        let (script, plain) = (format!("{name} 5,5004"), format!("monitor {name} 5,5004"));
        let transcript =
            Server::replay(&trace).gdb(&[gdb::LOAD_SCRIPT, "echo @", &script, name, "echo @", &plain, "echo @"]);
        let (pieces, whole) = (marked(&transcript), transcript.rsplit('@').nth(1).unwrap());
        assert_eq!((numbers(pieces), numbers(whole)), ((5..5015).collect(), (5..5005).collect()), "{name}");
        assert!(pieces.starts_with(whole), "{name}");
    }
    let transcript = Server::replay(&trace).gdb(&[
        gdb::LOAD_SCRIPT,
        "python import etmdb, os, signal; ask = etmdb.ask",
        "python etmdb.ask = lambda *r: (r[0] == 'more' and os.kill(os.getpid(), signal.SIGINT), ask(*r))[1]",
        "record instruction-history 1,7000000",
        "python etmdb.ask = ask",
        "record instruction-history 9000,9000",
    ]);
    assert_eq!(numbers(&transcript), (1..=2048).chain([9000]).collect::<Vec<_>>());
    assert_in_order(&transcript, &["Quit", "9000\t"]);
}

#[test]
#[ignore = "needs the public traces"]
fn functions_are_counted_in_pieces_and_ctrl_c_comes_between_them() {
    // Enough for more instructions than `info record` counts at a time.
    const COPIES: usize = 19;
    let (one, many) = (public_data("traces/bugfix-exact-match"), tempfile::tempdir().unwrap());
    for file in one.read_dir().unwrap().map(Result::unwrap).filter(|file| file.path().is_file()) {
        let mut bytes = fs::read(file.path()).unwrap();
        if file.file_name() == "cstrace.bin" {
            bytes = [b"\xff\xff\xff\x7f".repeat(4), bytes].concat().repeat(COPIES);
        }
        fs::write(many.path().join(file.file_name()), bytes).unwrap();
    }
    // The listing numbers them in one pass.
    let calls = succeed(etmdb().arg("decode").arg(&one));
    let total = COPIES as u64 * number_after(calls.lines().last().unwrap(), "");

    let transcript = Server::replay(many.path()).gdb(&[
        gdb::LOAD_SCRIPT,
        "python import etmdb, os, signal; ask = etmdb.ask",
        "python etmdb.ask = lambda *r: (r[0] == 'count' and os.kill(os.getpid(), signal.SIGINT), ask(*r))[1]",
        "record function-call-history",
        "python etmdb.ask = ask",
        "echo @",
        "monitor record goto 1",
        "echo @",
    ]);
    assert_in_order(&transcript, &["Quit", "@To see the new place"]);
    assert!(!transcript.contains("\t??"), "{transcript}");

    let commands = [gdb::LOAD_SCRIPT, "info record", "record function-call-history", "info record"];
    let (last, count) = (format!("\n{total}\t??"), format!("instructions in {total} functions"));
    assert_in_order(&Server::replay(many.path()).gdb(&commands), &["in at least", "not all counted", &last, &count]);
}

#[test]
fn ctrl_c_abandons_a_save_and_leaves_the_old_file() {
    let (program, place) = (rounds(), tempfile::tempdir().unwrap());
    let (old, new) = (place.path().join("old"), place.path().join("new"));
    fs::write(&old, "precious").unwrap();
    let transcript = program.debug(&[
        gdb::LOAD_SCRIPT,
        "break mark",
        "continue",
        "python import etmdb, os, signal; ask = etmdb.ask",
        "python etmdb.ask = lambda *r: ('save-begin' in r[0] and os.kill(os.getpid(), signal.SIGINT), ask(*r))[1]",
        &format!("record save {}", old.display()),
        "python etmdb.ask = ask",
        // A client that begins a save and then runs on must not get a core of two different moments.
        &format!("monitor script save-begin {}", old.display()),
        "continue",
        "monitor script save-more",
        &format!("record save {}", new.display()),
    ]);
    assert_in_order(
        &transcript,
        &["Nothing was saved", "Quit", "Nothing is being saved", "Saved the history and a core"],
    );
    assert_eq!(fs::read(&old).unwrap(), b"precious");
    assert_eq!(place.path().read_dir().unwrap().count(), 2);
    assert_in_order(&Server::replay(&new).gdb(&["bt"]), &["mark ()", "main ("]);
}

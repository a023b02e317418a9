//! `decode --format json`, `perfetto` and `svg`.

use std::ffi::OsString;

use serde_json::Value;

use super::{AWKWARD, assert_inert, awkward_crash, ledger, record, sample};
use crate::cross::Program;
use crate::harness::{Server, etmdb, public_data};
use crate::support::{Output, assert_in_order, run};

fn decode(input: &[OsString], options: &str) -> Output {
    run(etmdb().arg("decode").args(input).arg("--format").args(options.split(' ')))
}

fn records(input: &[OsString], options: &str, kind: &str) -> Vec<Value> {
    let output = decode(input, format!("json {options}").trim_end());
    assert!(output.status.success(), "{}", output.stderr);
    let all = output.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.filter(|record| record["type"] == kind).collect()
}

fn events(input: &[OsString], options: &str, phase: &str) -> Vec<Value> {
    let file: Value = serde_json::from_str(&decode(input, format!("perfetto {options}").trim_end()).stdout).unwrap();
    file["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == phase).cloned().collect()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// A script that prints the pc, and the name of each frame that has a line or is a signal's.
const PRINT_STACK: &str = "python
frame = gdb.newest_frame()
words = [hex(frame.pc())]
while frame:
    if frame.type() == gdb.SIGTRAMP_FRAME:
        words.append('<signal handler called>')
    elif frame.find_sal().line:
        words.append(frame.name())
    frame = frame.older()
print(*words)
end";

#[test]
fn going_to_a_calls_number_puts_gdb_in_that_call_under_those_that_enclose_it() {
    for name in ["jumps.c", "throws.cpp"] {
        let program = Program::build(name, &["-O0", "-static"]);
        // With values, GDB would also find the callers of a coroutine, which the trace does not show.
        let recording = record(&program, &["--on-signal", "ABRT", "--values", "off"], &["run"]);
        let mut gdb = Server::replay(&recording).debug();
        gdb.load_script();
        gdb.run("python import etmdb");
        let mut open = Vec::<Value>::new();
        let mut visits = 0;
        for call in records(&[recording.clone().into()], "--window all", "call") {
            // Depth and extent must tell the same story.
            open.retain(|outer| number(&outer["last_instruction"]) >= number(&call["instruction"]));
            assert_eq!(open.len() as u64, number(&call["depth"]), "{call}");
            assert!(open.iter().all(|outer| number(&outer["last_instruction"]) >= number(&call["last_instruction"])));
            open.push(call.clone());
            if call["file"].is_string() && call["has_start"] == true {
                let own = open.iter().rev().filter(|call| call["file"].is_string() || call["address"].is_null());
                let names = own.map(|call| {
                    call["function"].as_str().unwrap().trim_start_matches("void ").split('(').next().unwrap()
                });
                let names = names.collect::<Vec<_>>().join(" ");
                gdb.run(&format!("python etmdb.goto({})", call["instruction"]));
                assert_eq!(gdb.run(PRINT_STACK), format!("{} {names}\n", call["address"].as_str().unwrap()));
                visits += 1;
            }
        }
        assert!(visits > 10);
    }
}

#[test]
fn perfetto_has_the_calls_of_the_source_by_instruction_number() {
    let input = ledger();
    let calls = events(&input, "", "X");
    let named = |name| calls.iter().filter(move |call| call["name"] == name);
    assert_eq!(
        ["main", "rename_account", "settle", "interest", "print_balance"].map(|name| named(name).count()),
        [1, 2, 3, 12, 2]
    );
    assert!(calls.iter().all(|call| call["ts"] == call["args"]["instruction"]));
    let ends = named("settle")
        .map(|call| (number(&call["ts"]) + number(&call["dur"]) == 15_635, call["args"]["has_end"] == true));
    assert_eq!(ends.collect::<Vec<_>>(), [(false, true), (false, true), (true, false)]);
}

#[test]
fn timestamps_put_threads_on_one_axis() {
    let input = sample("workers.perf.data", None);
    let calls = events(&input, "", "X");
    let span = |call: &Value| {
        let steps = |field: &str| (call[field].as_f64().unwrap() * 1000.0).round() as u64;
        (steps("ts"), steps("ts") + steps("dur"))
    };
    let first = |name: &str| span(calls.iter().find(|call| call["name"].as_str().unwrap().ends_with(name)).unwrap());
    // By instruction numbers, the helper would begin before the thread that makes it has reached `main`.
    assert!(first("pthread_create").0 < first("helper").0 && first("helper").1 < first("printf").0);
    let turns = |thread| calls.iter().filter(|call| call["name"] == "take_turn" && call["tid"] == thread).count();
    assert_eq!([turns(161), turns(162)], [30, 70]);
    // Perfetto drops a slice that overlaps the end of another.
    let mut open = Vec::new();
    for call in calls.iter().filter(|call| call["tid"] == 161) {
        let (start, end) = span(call);
        open.retain(|&outer_end| outer_end > start);
        assert!(open.iter().all(|&outer_end| outer_end >= end), "{call}");
        open.push(end);
    }

    let packets = decode(&input, "packets").stdout;
    let stamped = records(&input, "", "call").into_iter().find(|call| call["function"] == "helper").unwrap();
    let [before, after] = ["timestamp_before", "timestamp_after"].map(|field| number(&stamped[field]));
    assert!(
        before < after && [before, after].iter().all(|time| packets.contains(&format!("timestamp {time:#x}"))),
        "{stamped}"
    );
    assert!(events(&input, "--axis instructions", "X").iter().all(|call| call["ts"] == call["args"]["instruction"]));
}

#[test]
fn a_window_is_stated_and_keeps_the_callers() {
    let input = ledger();
    let calls = records(&input, "--window 40", "call");
    let outline = calls.iter().map(|call| format!("{}:{}", call["function"].as_str().unwrap(), call["instruction"]));
    assert_in_order(
        &outline.collect::<Vec<_>>().join(" "),
        &["_start:15595", "main:15595 settle:15595 interest:15595"],
    );
    assert!(calls.iter().all(|call| call["has_start"] == (call["instruction"] != 15_595)));
    assert_eq!(records(&input, "--window 100,+50", "thread")[0]["window"], serde_json::json!([100, 149]));
    for format in ["perfetto", "svg"] {
        let output = decode(&input, &format!("{format} --window 100,149"));
        assert!(
            [output.stdout, output.stderr].iter().all(|text| text.contains("instructions 100 to 149 of 1 to 15634"))
        );
    }
    for (options, code, message) in [
        ("svg --window 9,1", 2, "FIRST,LAST in that order"),
        ("ranges --window 9", 2, "need --format json, perfetto or svg"),
        ("svg --window 20000,+1", 1, "There are: 1,15634 in thread 156"),
        ("svg --axis time", 1, "--timestamps on"),
    ] {
        let output = decode(&input, options);
        assert_eq!((output.status.code(), output.stdout.as_str()), (Some(code), ""));
        assert_in_order(&output.stderr, &[message]);
    }
}

#[test]
fn the_chart_has_a_bar_in_its_place_for_each_call() {
    let input = ledger();
    let text = decode(&input, "svg --window 11000").stdout;
    let chart = roxmltree::Document::parse(&text).unwrap();
    let mut settles = records(&input, "", "call");
    settles.retain(|call| call["function"] == "settle");
    assert_eq!(settles.len(), 3);
    for call in settles {
        let goto = format!("record goto {}", call["instruction"]);
        let title = chart
            .descendants()
            .find(|node| node.text().is_some_and(|text| text.starts_with("settle ") && text.ends_with(&goto)));
        let pixels = |name| title.unwrap().parent().unwrap().attribute(name).unwrap().parse::<f64>().unwrap();
        let place = |instruction: u64| 12.0 + (instruction - 4635) as f64 * 1176.0 / 11_000.0;
        assert!((pixels("x") - place(number(&call["instruction"]))).abs() < 1.0);
        assert!((pixels("x") + pixels("width") - place(number(&call["last_instruction"]))).abs() < 1.0);
    }
}

#[test]
#[ignore = "needs the public traces"]
fn each_format_shows_the_gaps() {
    let input = [public_data("traces/juno-uname-002").into()];
    let gaps = records(&input, "", "gap");
    assert!(gaps.iter().any(|gap| gap["causes"].as_array().unwrap().contains(&"overflow".into())));
    let marks = events(&input, "", "i");
    assert_eq!(marks.iter().filter(|mark| mark["name"].as_str().unwrap().starts_with("gap: ")).count(), gaps.len());
    assert_in_order(&decode(&input, "svg").stdout, &[&format!("Gap before instruction {}: ", gaps[0]["instruction"])]);
}

#[test]
fn names_and_paths_stay_text() {
    let (_program, recording) = awkward_crash();
    let input = [recording.into()];
    for format in ["json", "perfetto", "svg", "calls", "instructions"] {
        assert_inert(&decode(&input, format).stdout);
    }
    let call = records(&input, "--window 2", "call").pop().unwrap();
    assert!(call["function"] == AWKWARD && call["file"].as_str().unwrap().contains(AWKWARD), "{call}");
    let shown = r#"</title><script>&"\u{1b}[2J\u{9b}\u{202e}"#;
    assert_eq!(events(&input, "--window 2", "X").last().unwrap()["name"], shown);
    let text = decode(&input, "svg --window 2").stdout;
    let chart = roxmltree::Document::parse(&text).unwrap();
    assert!(chart.descendants().any(|node| node.has_tag_name("text") && node.text() == Some(shown)));
    assert!(!chart.descendants().any(|node| node.has_tag_name("script")));
}

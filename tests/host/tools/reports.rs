//! `etmdb report`.

use std::ffi::OsString;
use std::path::Path;

use serde_json::{Value, json};

use super::manual::on_terminal;
use super::{AWKWARD, assert_inert, awkward_crash, ledger, record, sample};
use crate::cross::{self, Program};
use crate::harness::{Server, etmdb, samples};
use crate::support::{assert_in_order, run, succeed};

const BUILDS: [&[&str]; 2] = [&["-O0", "-static", "-fno-stack-protector"], &["-O2", "-pie", "-fno-stack-protector"]];

fn report(input: &[OsString]) -> Value {
    serde_json::from_str(&succeed(etmdb().args(["report", "--json"]).args(input))).unwrap()
}

fn crash(program: &Program, arguments: &[&str]) -> Value {
    report(&[record(program, &[], arguments).into()])
}

fn list(array: &Value) -> &[Value] {
    array.as_array().unwrap()
}

/// Returns `FUNCTION:LINE` for each element of the array that has a line.
fn places(array: &Value) -> Vec<String> {
    let own = list(array).iter().filter(|place| place["line"].is_number());
    own.map(|place| format!("{}:{}", place["function"].as_str().unwrap(), place["line"])).collect()
}

/// Returns `FUNCTION:LINE` for the line of crashes.c that holds `text`.
fn at(function: &str, text: &str) -> String {
    let source = std::fs::read_to_string(cross::source("crashes.c")).unwrap();
    format!("{function}:{}", source.lines().position(|line| line.contains(text)).unwrap() + 1)
}

#[test]
fn the_ledger_crash_is_told_in_text_with_sources_that_have_moved() {
    let (input, samples) = (ledger(), samples());
    let text = succeed(etmdb().arg("report").args(&input).arg("--source-dir").arg(&samples));
    assert_in_order(
        &text,
        &[
            "SIGSEGV, a wild jump to 0x796164696c6f from settle (ledger.c:34)",
            "Signature: wild-jump: settle < main\n",
            "#1  0x400888 in settle",
            "ledger.c:34\n          account->notify(account);",
            "#2  0x400938 in main",
            "Where the pointer came from",
            "by instruction 11808, in rename_account (ledger.c:17)\n          account->name[i] = name[i];",
            "called from main (ledger.c:44)\n",
            "Last calls",
            "  settle",
            "[did not return]",
            "years=3)",
            "years=0)",
            "Last source lines",
            "15631  settle (ledger.c:34)    account->notify(account);",
            "156 (ledger) at instruction 15635",
            "Gaps\n  None",
        ],
    );
    let with_core = report(&input);
    assert_eq!(with_core["signal"], json!({ "name": "SIGSEGV", "number": 11, "address": "0x796164696c6f" }));
    assert_eq!((&with_core["version"], &with_core["backtrace"][1]["source"]), (&json!(2), &Value::Null));
    let without = report(&sample("ledger-zstd.perf.data", None));
    assert_eq!((&without["signal"], &without["signature"]), (&Value::Null, &with_core["signature"]));
}

/// A script that prints `FUNCTION:LINE` for each frame that has a line. `bt` does not show which frames GDB infers for
/// tail calls.
const PRINT_PLACES: &str = "python
frame = gdb.newest_frame()
while frame:
    if frame.find_sal().line and frame.type() != gdb.TAILCALL_FRAME:
        print(f'at {frame.name()}:{frame.find_sal().line}')
    frame = frame.older()
end";

#[test]
fn a_backtrace_is_gdbs_of_the_core_and_goes_on_beyond_a_wrapped_trace() {
    for flags in BUILDS {
        let program = Program::build("crashes.c", flags);
        for mode in ["list", "assert", "handler", "thread", "churn"] {
            let recording = record(&program, &["--sink", "tmc_etf0"], &[mode]);
            let report = report(&[recording.clone().into()]);
            let answer = Server::replay(&recording).debug().run(PRINT_PLACES);
            let expected: Vec<_> = answer.lines().filter_map(|line| line.strip_prefix("at ")).collect();
            assert!(expected.len() >= 2);
            assert_eq!(places(&report["backtrace"]), expected, "{mode} {flags:?}");

            let main = list(&report["backtrace"]).iter().find(|frame| frame["function"] == "main");
            let has_wrapped = list(&report["gaps"]).iter().any(|gap| list(&gap["causes"]).contains(&"wrapped".into()));
            assert_eq!(
                [main.is_some_and(|main| main["from"] == "core"), has_wrapped],
                [mode == "churn"; 2],
                "{report:#}"
            );
            assert_eq!(list(&report["threads"]).len(), if mode == "thread" { 2 } else { 1 });
        }
    }
}

#[test]
fn a_smashed_stack_still_has_its_callers() {
    for flags in BUILDS {
        let program = Program::build("crashes.c", flags);
        let wild = crash(&program, &["smash", "0"]);
        assert_eq!((&wild["fault"], &wild["backtrace"][0]["address"]), (&json!("wild-return"), &json!("0x0")));
        assert_eq!(wild["backtrace"][1]["function"], "smashed");
        assert_eq!(places(&wild["backtrace"])[1], at("main", "smashed(number)"));
        assert_eq!(places(&wild["pointer"]["stores"])[0], at("fill", "/* overruns */"), "{wild:#}");

        // This run returns into real code, which then faults.
        let stray = crash(&program, &["stray"]);
        let frames = list(&stray["backtrace"]).iter().map(|frame| format!("{} {}", frame["function"], frame["from"]));
        let expected = [r#""landing" "stop""#, r#""smashed" "stray-return""#, r#""main" "trace""#];
        assert_eq!(frames.take(3).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn arguments_are_those_that_the_source_passes() {
    for flags in BUILDS {
        let program = Program::build("crashes.c", flags);
        let report = report(&[record(&program, &[], &["list", "24"]).into(), "--last".into(), "50".into()]);
        let arguments = |section: &str, function: &str| {
            let call = list(&report[section]).iter().find(|call| call["function"] == function).unwrap();
            let each = list(&call["arguments"]).iter().map(|argument| {
                let value = argument["text"].as_str().or(argument["value"].as_str()).unwrap_or("?");
                format!("{}={value}", argument["name"].as_str().unwrap())
            });
            each.collect::<Vec<_>>().join(" ")
        };
        // Optimised, the function's first act is to add to `changed`, and the debug information has only the sum.
        let take = arguments("calls", "take").replace("changed=?", if flags[0] == "-O2" { "changed=7" } else { "" });
        let passed = "small=-3 large=9223372036854775808 flag=true colour=BLUE text=a \"text\" pair=? changed=7 \
                      ratio=0.25 on_stack=-9";
        assert_eq!(take, passed, "{flags:?}");
        assert_eq!(arguments("backtrace", "list"), "offset=24", "{flags:?}");
    }
}

#[test]
fn a_bad_pointer_is_followed_to_the_store_that_broke_it() {
    for flags in BUILDS {
        let program = Program::build("crashes.c", flags);
        let recording = record(&program, &[], &["list", "24"]);
        let report = report(&[recording.clone().into()]);
        // Unoptimised code copies the pointer to a variable of the inlined function, and adds the field's offset
        // itself.
        let (copies, value) = if flags[0] == "-O0" { (1, "0x20") } else { (0, "0x18") };
        assert_eq!((&report["fault"], &report["pointer"]["value"]), (&json!("bad-access"), &json!(value)));
        let store = &report["pointer"]["stores"][copies];
        assert_eq!(places(&json!([store])), [at("unlink_next", "/* breaks the list */")], "{report:#}");
        assert_eq!(store["certain"], true);

        let mut gdb = Server::replay(&recording).debug();
        gdb.load_script();
        gdb.expect("print &head.next", &[&format!("{} <head>", store["target"].as_str().unwrap())]);
        gdb.run(&format!("record goto {}", store["instruction"]));
        gdb.expect("x/i $pc", &["<unlink_next", "\tstr\t"]);

        let sent = crash(&program, &["raise"]);
        assert_eq!(json!([sent["signal"]["name"], sent["fault"], sent["pointer"]]), json!(["SIGSEGV", null, null]));
    }
}

#[test]
fn a_signature_is_the_same_across_builds_and_data_and_differs_between_causes() {
    for (flags, number) in BUILDS.into_iter().zip(["4094", "17"]) {
        let program = Program::build("crashes.c", flags);
        let signature = |mode| crash(&program, &[mode, number])["signature"].clone();
        assert_eq!(signature("smash"), "wild-return: smashed < main");
        assert_eq!(signature("list"), "SIGSEGV: value_of < second_value < list < main");
        assert_eq!(signature("handler"), "SIGSEGV: value_of < second_value < list < on_signal");
        assert_eq!(signature("overflow"), "SIGSEGV: recursion in ping, pong");
        // In a shared glibc 2.41, __assert_fail leaves by a tail call to a function that has no name.
        let asserted = signature("assert").as_str().unwrap().replace("__assert_fail_base < ", "");
        let may_be_nameless = flags.contains(&"-pie") && asserted == "SIGABRT: check < main";
        assert!(asserted == "SIGABRT: __assert_fail < check < main" || may_be_nameless, "{asserted}");
        let exit = crash(&program, &["exit"]);
        assert_eq!((&exit["signature"], &exit["exit_status"]), (&Value::Null, &json!(3)));
    }
}

#[test]
fn one_bad_input_does_not_stop_the_rest() {
    let samples = samples();
    let names = ["ledger.perf.data", "ledger.c", "nothing", "workers.perf.data"];
    let all = |option: &[&str]| {
        run(etmdb().arg("report").args(names).args(["--sysroot", "."]).args(option).current_dir(&samples))
    };
    let output = all(&["--json"]);
    let reports: Vec<Value> = output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let outline: Vec<_> =
        reports.iter().map(|report| (report["input"].as_str().unwrap(), report["error"].is_string())).collect();
    assert_eq!(outline, names.into_iter().zip([false, true, true, false]).collect::<Vec<_>>());
    let positions = list(&reports[3]["threads"]).iter().map(|thread| json!([thread["id"], thread["instruction"]]));
    assert_eq!(positions.collect::<Value>(), json!([[161, 20_031], [162, 9723]]));

    let text = all(&[]);
    assert_eq!([output.status.code(), text.status.code()], [Some(1); 2]);
    assert_in_order(&text.stdout, &["ledger.perf.data: a wild jump to about ", "workers.perf.data: no signal"]);
    assert_in_order(&text.stderr, &["ledger.c is not a trace", "cannot open nothing"]);
    for mistake in [["--core", "ledger.core"], ["--source-dir", "ledger.c"]] {
        assert_eq!(all(&mistake).status.code(), Some(2));
    }
}

#[test]
fn names_paths_and_source_lines_stay_text_even_in_colour() {
    let (program, recording) = awkward_crash();
    let arguments = ["report", recording.to_str().unwrap(), "--source-dir", program.directory.path().to_str().unwrap()];
    let json = succeed(etmdb().args(arguments).arg("--json"));
    let frame = &serde_json::from_str::<Value>(&json).unwrap()["backtrace"][0];
    assert!(
        ["function", "file", "source"].iter().all(|field| frame[field].as_str().unwrap().contains(AWKWARD)),
        "{frame}"
    );
    assert!(!Path::new(frame["file"].as_str().unwrap()).exists());

    let [plain, coloured] = ["1", ""].map(|no_color| on_terminal(&arguments, no_color));
    assert_in_order(&coloured, &["\x1b[1m", "SIGSEGV", "\x1b[0m"]);
    assert_eq!(coloured.replace("\x1b[1m", "").replace("\x1b[0m", ""), plain);
    assert_in_order(&plain, &[r"\u{1b}[2J"]);
    assert_inert(&(plain + &json));
}

#[test]
fn a_thread_that_was_only_killed_is_not_blamed() {
    let program = Program::build("crashes.c", BUILDS[0]);
    let killed = report(&[record(&program, &["--on-signal", "ABRT"], &["bystander"]).into()]);
    assert_eq!((&killed["signal"]["name"], &killed["fault"]), (&json!("SIGSEGV"), &Value::Null), "{killed:#}");
    let caught = crash(&program, &["bystander"]);
    assert_eq!((&caught["fault"], &caught["backtrace"][0]["function"]), (&json!("bad-access"), &json!("value_of")));
}

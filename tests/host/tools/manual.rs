//! Help, completions, man pages, logging and colour.

use std::process::Command;

use tempfile::TempDir;

use super::ledger;
use crate::harness::etmdb;
use crate::support::{assert_in_order, quoted, run, succeed};

/// Returns what a command line shows on a terminal that has colours.
pub fn on_terminal(arguments: &[&str], no_color: &str) -> String {
    let words: Vec<String> = [env!("CARGO_BIN_EXE_etmdb")].iter().chain(arguments).map(quoted).collect();
    let mut script = Command::new("script");
    script.args(["-qec", &words.join(" "), "/dev/null"]);
    succeed(script.env("TERM", "xterm").env("NO_COLOR", no_color).env_remove("CLICOLOR").env_remove("CLICOLOR_FORCE"))
}

#[test]
fn help_has_examples_and_exit_codes_and_is_coloured_only_where_that_is_wanted() {
    let piped = succeed(etmdb().arg("--help"));
    assert_in_order(&piped, &["Examples:", "etmdb run -- ", "Exit codes:", "  2  A mistake in usage", "NO_COLOR"]);
    assert_in_order(&succeed(etmdb().args(["attach", "--help"])), &["Examples:", "etmdb attach --stdio "]);
    let shown = [piped, on_terminal(&["--help"], "1"), on_terminal(&["--help"], "")];
    assert_eq!(shown.map(|text| text.contains('\x1b')), [false, false, true]);
}

#[test]
fn bash_completes_commands_options_and_values() {
    let complete = |words: &str| {
        let script = r#"source <("$0" completions bash); COMP_WORDS=(etmdb $1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _etmdb etmdb "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo -n "${COMPREPLY[*]}""#;
        succeed(Command::new("bash").args(["-c", script, env!("CARGO_BIN_EXE_etmdb"), words]))
    };
    assert_eq!(["att", "replay --std", "decode --format ra"].map(complete), ["attach", "--stdio", "ranges"]);
}

#[test]
fn man_shows_a_page_for_each_command() {
    let directory = TempDir::new().unwrap();
    succeed(etmdb().args(["man", "-o"]).arg(directory.path().join("man1")));
    let show = |page| {
        let output =
            run(Command::new("man").args(["--warnings", "-M"]).arg(directory.path()).arg(page).env("MANWIDTH", "200"));
        assert_eq!(output.stderr, "");
        output.stdout
    };
    assert_in_order(&show("etmdb"), &["SYNOPSIS", "etmdb-replay(1)", "Exit codes:"]);
    assert_in_order(&show("etmdb-replay"), &["--core", "# Debug a recording", "etmdb replay crash.etmdb\n"]);
    let main = std::fs::read_to_string(directory.path().join("man1/etmdb.1")).unwrap();
    assert_eq!(succeed(etmdb().arg("man")), main);

    let refused = run(etmdb().args(["man", "-o"]).arg(directory.path().join("man1/etmdb.1")));
    assert_eq!(refused.status.code(), Some(1));
    assert_in_order(&refused.stderr, &["cannot write man pages into "]);
}

#[test]
fn logging_goes_to_standard_error_alone() {
    let input = ledger();
    let [quiet, logged] = [&["info"][..], &["info", "-v"]].map(|command| run(etmdb().args(command).args(&input)));
    assert_eq!((&quiet.stdout, quiet.stderr.as_str()), (&logged.stdout, ""));
    assert_in_order(&logged.stderr, &["] reading ", "ledger.perf.data\n", "] decoding ", "] Instructions: 15634\n"]);
}

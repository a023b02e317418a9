//! The README's example with perf.data, typed as a reader would. `scripts/test package` checks the one before it.

use std::path::Path;

use crate::support::gdb::Gdb;
use crate::support::quoted;

#[test]
fn the_example_with_perf_data_gives_the_answers_that_it_shows() {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let readme = std::fs::read_to_string(project.join("README.md")).unwrap();
    let example = readme.split("```").nth(3).unwrap();
    let (shell, dialogue) = example.split_once("(gdb) ").unwrap();
    let folder = shell.lines().find_map(|line| line.strip_prefix("$ cd ")).unwrap();
    assert!(dialogue.contains("(gdb) reverse-continue"), "{dialogue}");

    let mut gdb = Gdb::start();
    gdb.run(&format!("cd {}", project.join(folder).display()));
    for exchange in dialogue.split("(gdb) ") {
        let (command, shown) = exchange.split_once('\n').unwrap();
        let answer = gdb.run(&command.replace("| etmdb ", &format!("| {} ", quoted(env!("CARGO_BIN_EXE_etmdb")))));
        let mut lines = answer.lines();
        for line in shown.lines().filter(|line| !["", "..."].contains(line)) {
            let is_there = lines.any(|actual| actual.split_whitespace().eq(line.split_whitespace()));
            assert!(is_there, "`{command}` does not answer {line:?}");
        }
    }
}

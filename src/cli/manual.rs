//! Examples and exit codes for `--help`, and the man pages and completions that are made from it.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use super::arguments::Arguments;

/// The examples: what each does, and its command line. A subcommand shows those that use it.
const EXAMPLES: &[(&str, &str)] = &[
    ("Debug a program; then in GDB, `target remote :1234`", "etmdb run -- ./server --port 80"),
    ("The same on any machine, under QEMU", "etmdb run --emulate -- ./server"),
    ("Choose the sink, and keep more trace", "etmdb run --sink tmc_etr0 --buffer-size 64M -- ./server"),
    ("Debug a running process", "etmdb attach 4711"),
    ("The same with no port, after GDB's `target remote | ssh board`", "etmdb attach --stdio 4711"),
    ("Keep the last moments before a crash", "etmdb record -o crash.etmdb -- ./server"),
    ("Watch a running process until it aborts", "etmdb record -o crash.etmdb --on-signal ABRT --pid 4711"),
    ("Say what led to a crash", "etmdb report crash.etmdb"),
    ("The same from perf and a core", "etmdb report perf.data --core core --sysroot board --source-dir src"),
    ("One line of JSON for each of many", "etmdb report --json monday.etmdb tuesday.etmdb"),
    ("Debug a recording; then in GDB, `target remote :1234`", "etmdb replay crash.etmdb"),
    ("The same from perf and a core", "etmdb replay perf.data --core core --sysroot board"),
    ("List the calls", "etmdb decode crash.etmdb"),
    ("Draw the last 20000 instructions", "etmdb decode crash.etmdb --format svg --window 20000"),
    ("A timeline of everything, for Perfetto", "etmdb decode crash.etmdb --format perfetto --window all"),
    ("See what a file holds", "etmdb info perf.data --sysroot board"),
    ("Check that this machine can trace", "etmdb doctor"),
    ("Check one sink, and keep the trace for a bug report", "etmdb doctor --sink tmc_etf0 --save doctor.tar"),
    ("Get a QEMU that can load the emulator's plugin", "etmdb install-qemu"),
    ("Save a capture that was started through sysfs", "etmdb save-sink -o capture"),
    ("Have GDB load the record commands from now on", "etmdb gdb-script --install"),
    ("Print the completions, to be sourced by bash", "etmdb completions bash"),
    ("Print the main page, to be piped into `man -l -`", "etmdb man"),
    ("Install every page", "etmdb man -o /usr/local/share/man/man1"),
];

/// The first example of each of these is on the main page too.
const MAIN_COMMANDS: [&str; 5] = ["doctor", "run", "record", "report", "replay"];

const EXIT_CODES_AND_ENVIRONMENT: &str = "
Exit codes:
  0  Success. For `report`, every input was read, whether or not it shows a crash
  1  Failure. For `report`, of at least one input; for `doctor`, this machine cannot trace
  2  A mistake in usage
  `record` passes on its program's code, or 128 plus the signal that killed it.

Environment:
  NO_COLOR  If it is not empty, nothing is coloured
  TMPDIR    Where compressed inputs are unpacked";

fn examples_of(name: &str) -> impl Iterator<Item = String> {
    let own = EXAMPLES.iter().filter(move |(_, line)| line.split(' ').nth(1) == Some(name));
    own.map(|(purpose, line)| format!("  # {purpose}\n  {line}\n"))
}

/// Returns the command line, with all of its help.
pub fn command() -> Command {
    let main: String = MAIN_COMMANDS.iter().filter_map(|name| examples_of(name).next()).collect();
    Arguments::command().after_help(format!("Examples:\n{main}{EXIT_CODES_AND_ENVIRONMENT}")).mut_subcommands(|sub| {
        let examples: String = examples_of(sub.get_name()).collect();
        sub.after_help(format!("Examples:\n{examples}"))
    })
}

pub fn write_completions(out: &mut dyn Write, shell: Shell) -> std::io::Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "etmdb", &mut script);
    out.write_all(&script)
}

/// Writes every page into `directory`, or else the main one to `out`.
pub fn write_man(out: &mut dyn Write, directory: Option<&Path>) -> anyhow::Result<()> {
    let Some(directory) = directory else {
        return Ok(clap_mangen::Man::new(command().disable_help_subcommand(true)).render(out)?);
    };
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(command(), directory))
        .with_context(|| format!("cannot write man pages into {}", directory.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_subcommand_has_an_example_and_every_example_parses() {
        for subcommand in command().get_subcommands() {
            assert!(examples_of(subcommand.get_name()).next().is_some(), "{subcommand}");
        }
        for (_, line) in EXAMPLES {
            command().try_get_matches_from(line.split(' ')).unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }
}

//! Value recovery against QEMU. `scripts/bench-values` makes a table of what these tests print.

mod doubt;
mod instructions;
mod programs;
mod qemu_log;
mod truth;

/// Prints a line that is seen even if the test passes, as one from `eprintln!` is not.
fn report(line: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes()).unwrap();
}

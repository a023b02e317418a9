//! Value recovery against QEMU. `scripts/bench-values` makes a table of what these tests print.

/// Ends the test as skipped if a tool is missing. In CI that is a failure.
macro_rules! need_tools {
    () => {
        if !crate::live::have_tools() {
            return;
        }
    };
}

mod doubt;
mod instructions;
mod programs;
mod qemu_log;
mod truth;

/// Prints a line that is seen even if the test passes, as one from `eprintln!` is not.
fn report(line: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes()).unwrap();
}

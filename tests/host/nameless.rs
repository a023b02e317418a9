//! Going back into code that has no symbol.

use std::process::Command;

use crate::cross::Program;
use crate::support::succeed;

#[test]
fn reverse_finish_ends_at_the_call_when_the_caller_has_no_name() {
    for flags in [&["-O0", "-static"][..], &["-O0", "-static", "-mthumb"]] {
        let program = Program::build("lagging.c", flags);
        let mut strip = Command::new(format!("{}-strip", program.triple));
        succeed(strip.args(["-K", "by_x29", "-K", "done"]).arg(&program.path));
        let mut gdb = program.serve().debug();
        gdb.run_all(&["tbreak *done", "continue", "tbreak *by_x29", "reverse-continue", "stepi", "stepi"]);
        gdb.expect("reverse-finish", &[" in ?? ()"]);
        gdb.expect("x/i $pc", &["bl", "<by_x29>"]);
    }
}

#[test]
fn reverse_finish_goes_back_through_a_stub_with_no_name() {
    let mut gdb = Program::build("copying.c", &["-O0", "-static", "-mthumb"]).serve().debug();
    gdb.run_all(&["tbreak done", "continue", "tbreak __memcpy_neon", "reverse-continue"]);
    gdb.expect("reverse-finish", &["main (", "memcpy(to, from, length);"]);
}

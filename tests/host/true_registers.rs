//! sp, x29 and x30 are true or unavailable, or else etmdb says on arriving that they are artificial.

use crate::cross::Program;
use crate::harness::Server;
use crate::support::gdb::Gdb;
use crate::true_frames::{functions, record, with_own_file};

const ARTIFICIAL: &str = " is artificial here";

#[derive(Clone, Copy, PartialEq)]
enum Setup {
    /// GDB reads the program from the server, with the unwind tables that it adds.
    Default,
    OwnFile,
    OwnFileAndScript,
}

fn connect(program: &Program, server: &Server, setup: Setup) -> Gdb {
    let mut gdb = if setup == Setup::Default { Gdb::connect(server.port) } else { with_own_file(program, server) };
    if setup == Setup::OwnFileAndScript {
        gdb.load_script();
    }
    gdb
}

fn value(gdb: &mut Gdb, register: &str) -> String {
    gdb.run(&format!("output/x ${register}")).trim().into()
}

/// Steps through lagging.c live and then back, and returns how many values in the past were not the true ones.
fn count_artificial(program: &Program, setup: Setup, registers: &[&str]) -> usize {
    let server = program.serve();
    let mut gdb = connect(program, &server, setup);
    gdb.run_all(&["tbreak *by_sp", "continue"]);
    let mut truth = Vec::new();
    loop {
        let function = gdb.run("info symbol $pc").split(' ').next().unwrap().to_owned();
        if function == "done" {
            break;
        }
        truth.push((function, Vec::from_iter(registers.iter().map(|register| value(&mut gdb, register)))));
        gdb.run("stepi");
    }
    let (mut count, mut announced) = (0, String::new());
    for (function, values) in truth.into_iter().rev() {
        let arrival = gdb.run("reverse-stepi");
        if arrival.contains(ARTIFICIAL) {
            announced = arrival;
        }
        for (register, real) in registers.iter().zip(values) {
            if value(&mut gdb, register) != real {
                let line = announced.lines().find(|line| line.starts_with(&format!("{register}{ARTIFICIAL}")));
                assert!(line.is_some_and(|line| line.ends_with(&format!("is really {real}."))), "{register}: {real}");
                count += 1;
            }
        }
        let frames = functions(&mut gdb);
        match &*function {
            "main" => assert_eq!(frames, ["main"]),
            "leaf" => assert_eq!((frames.len(), &*frames[2]), (3, "main")),
            _ => assert_eq!(frames, [&function, "main"]),
        }
    }
    count
}

#[test]
fn an_epilogue_with_no_unwind_rows_has_its_true_registers_and_its_true_backtrace() {
    let program = Program::build("lagging.c", &["-O0", "-static"]);
    for setup in [Setup::Default, Setup::OwnFileAndScript] {
        assert_eq!(count_artificial(&program, setup, &["sp", "x29"]), 0);
    }
    assert!(count_artificial(&program, Setup::OwnFile, &["sp", "x29"]) > 0);
}

#[test]
fn a_32_bit_epilogue_has_its_true_sp_or_says_what_that_is() {
    let program = Program::build("lagging.c", &["-O0", "-static", "-mthumb"]);
    assert_eq!(count_artificial(&program, Setup::OwnFileAndScript, &["sp"]), 0);
    assert!(count_artificial(&program, Setup::Default, &["sp"]) > 0);
}

#[test]
fn steps_go_over_and_out_of_such_epilogues() {
    let program = Program::build("lagging.c", &["-O0", "-static"]);
    for setup in [Setup::Default, Setup::OwnFile, Setup::OwnFileAndScript] {
        let server = program.serve();
        let mut gdb = connect(&program, &server, setup);
        gdb.run_all(&["tbreak done", "continue", "reverse-finish"]);
        for function in ["untabled", "by_x29", "by_sp"] {
            let call = format!("{function}(");
            // GDB may stop more than once on a line.
            let is_reached = (0..3).any(|_| {
                let line = gdb.run("reverse-next");
                assert!(!line.contains(ARTIFICIAL));
                assert_eq!(functions(&mut gdb), ["main"]);
                line.contains(&call)
            });
            assert!(is_reached);
        }
        for function in ["by_x29", "untabled"] {
            gdb.run_all(&[&format!("tbreak *{function} + 36"), "continue"]);
            gdb.expect("x/i $pc", &["ret"]);
            gdb.expect("reverse-finish", &["main (", &format!("{function}(")]);
        }
    }
}

#[test]
fn a_completed_table_still_says_where_registers_were_saved() {
    let mut gdb = Program::build("lagging.c", &["-O0", "-static"]).serve().debug();
    gdb.run_all(&["tbreak *by_sp", "continue", "set $before = $x19", "tbreak leaf", "continue"]);
    gdb.expect("print $x19", &[" = 99\n"]);
    gdb.run("up 2");
    gdb.expect("print $x19 == $before", &[" = 1\n"]);
}

#[test]
fn an_unknown_x29_that_gdb_needs_is_announced() {
    let program = Program::build("presumed.c", &["-O0", "-static"]);
    let mut gdb = record(&program, &["--values", "off"]).debug();
    gdb.run("break *framed + 12");
    gdb.expect("reverse-continue", &["x29 is artificial here: it is not known", "framed ("]);
    gdb.expect("monitor info record", &["x29 is artificial here"]);
    assert_eq!(functions(&mut gdb), ["framed", "main"]);
    gdb.run("break *framed + 8");
    assert!(!gdb.expect("reverse-continue", &["framed ("]).contains(ARTIFICIAL));
    gdb.expect("print $x29 == $sp", &[" = 1\n"]);
}

#[test]
fn a_signed_x30_is_never_passed_off_without_its_code() {
    let flags = ["-O0", "-static", "-mbranch-protection=pac-ret"];
    let program = Program { cpu: "max", ..Program::build("presumed.c", &flags) };
    for setup in [Setup::Default, Setup::OwnFileAndScript] {
        let server = record(&program, &["--no-core"]);
        let mut gdb = connect(&program, &server, setup);
        // At this instruction x30 has been saved, so GDB has no need of it.
        gdb.run_all(&["tbreak *spoil + 8", "reverse-continue"]);
        assert_eq!(value(&mut gdb, "x30"), "<unavailable>");

        let arrival = gdb.run("reverse-stepi");
        assert_eq!(
            arrival.contains("x30 is artificial here: it lacks its authentication code"),
            setup == Setup::Default
        );
        assert_eq!(value(&mut gdb, "x30") == "<unavailable>", setup != Setup::Default);
        assert_eq!(functions(&mut gdb), ["spoil", "framed", "main"]);

        assert!(!gdb.run("reverse-stepi").contains(ARTIFICIAL));
        gdb.expect("print $x30 == (long)framed + 12", &[" = 1\n"]);
    }
}

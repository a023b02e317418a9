//! Real GDB on traces from real hardware.

use std::path::Path;

use tempfile::NamedTempFile;

use crate::cases::opencsd_listing;
use crate::harness::{Server, public_data};
use crate::protocols::history_pcs;
use crate::support::gdb::Gdb;
use crate::support::quoted;
use crate::traces::expected_ranges;

const END_OF_HISTORY: &str = "No more reverse-execution history";

/// Returns the pc of every instruction of juno-uname-002, as OpenCSD has them.
fn expected_pcs(trace: &Path) -> Vec<u64> {
    let ranges = expected_ranges(&trace.join("expected/ETB_0.0x16.gz"));
    ranges.iter().flat_map(|&(start, end, _)| (start..end).step_by(4)).collect()
}

/// Returns the number of the current instruction, or `None` at the end of history.
fn position(gdb: &mut Gdb) -> Option<usize> {
    let status = gdb.run("monitor info record");
    let (_, rest) = status.split_once("At instruction ")?;
    Some(rest.split('.').next().unwrap().parse().unwrap())
}

/// Goes to an instruction without the script, so GDB has to be told that its registers are stale.
fn go_to(gdb: &mut Gdb, number: usize) {
    gdb.run_all(&[&format!("monitor record goto {number}"), "maintenance flush register-cache"]);
}

#[test]
#[ignore = "needs the public traces"]
fn gdb_walks_back_through_uname_across_its_overflows() {
    let trace = public_data("traces/juno-uname-002");
    let expected = expected_pcs(&trace);

    let mut gdb = Server::replay(&trace).debug();
    let visited = gdb.walk_back();
    let difference = expected.iter().rev().zip(visited.iter().rev()).position(|(a, b)| a != b);
    assert_eq!((visited.len(), difference), (expected.len(), None));

    gdb.load_script();
    gdb.run("python import etmdb; etmdb.goto(next(gap for gap in etmdb.history().gaps if 'overflow' in gap.causes))");
    gdb.expect("reverse-stepi", &["crossed a gap", "the tracer overflowed"]);
}

#[test]
#[ignore = "needs the public traces"]
fn replay_names_the_program_and_its_libraries_and_nothing_else() {
    let trace = public_data("traces/juno-uname-002");
    let mut gdb = Server::replay(&trace).debug();
    gdb.expect("info inferiors", &["/uname.bin"]);
    gdb.expect("info auxv", &["AT_ENTRY", "AT_BASE", "0x7f8e58f000"]);
    gdb.expect(
        "info sharedlibrary",
        &["Shared Object Library", "/libc-2.21.bin\n", "0x0000007f8e58fb80", "/ld-2.21.bin\n"],
    );
    let other = NamedTempFile::new().unwrap();
    gdb.expect_error(&format!("remote get {} /dev/null", quoted(other.path())), &["No such file"]);
}

#[test]
#[ignore = "needs the public traces"]
fn the_past_has_code_and_no_data_and_cannot_be_changed() {
    let trace = public_data("traces/juno-uname-002");
    let mut gdb = Server::replay(&trace).debug();
    let tbnz = "0x7f8e597574 <??+192>:\ttbnz\tw0, #3";
    gdb.run("reverse-stepi");
    gdb.expect("x/i $pc", &[tbnz]);
    gdb.expect("print $x1", &["$1 = <unavailable>"]);
    gdb.expect_error("x/gx 0x417000", &["Cannot access memory at address 0x417000"]);
    gdb.expect_error("set $x1 = 1", &["Could not write register"]);
    gdb.expect_error("set *(int *) $pc = 0", &["Cannot access memory at address 0x7f8e597574"]);
    gdb.expect("x/i $pc", &[tbnz]);
}

#[test]
#[ignore = "needs the public traces"]
fn breakpoints_are_found_both_ways_and_both_ends_stop() {
    let trace = public_data("traces/juno-uname-002");
    let pcs: Vec<u64> = expected_pcs(&trace);
    let address = pcs[pcs.len() / 2];
    let hits: Vec<usize> = (0..pcs.len()).filter(|&index| pcs[index] == address).map(|index| index + 1).collect();
    assert!(hits.len() > 1);

    let mut gdb = Server::replay(&trace).debug();
    gdb.run(&format!("break *{address:#x}"));
    let mut go = |command: &str, reason: &str, number: Option<usize>| {
        let answer = gdb.expect(command, &[reason]);
        assert_eq!(answer.matches(END_OF_HISTORY).count(), usize::from(reason == END_OF_HISTORY));
        assert_eq!(position(&mut gdb), number);
    };
    for &hit in hits.iter().rev() {
        go("reverse-continue", "Breakpoint 1, ", Some(hit));
    }
    go("reverse-continue", END_OF_HISTORY, Some(1));
    for &hit in &hits {
        go("continue", "Breakpoint 1, ", Some(hit));
    }
    go("continue", END_OF_HISTORY, None);
    go("continue", END_OF_HISTORY, None);
}

/// Returns the pc of each frame in `bt`, checked against `pcs`: each frame's call ran before this point, the innermost
/// last.
fn checked_frames(gdb: &mut Gdb, pcs: &[u64]) -> Vec<u64> {
    let backtrace = gdb.run("bt");
    let lines = backtrace.lines().filter(|line| line.starts_with('#'));
    let frames: Vec<u64> =
        lines.map(|line| u64::from_str_radix(&line.split_once("0x").unwrap().1[..16], 16).unwrap()).collect();
    let mut earlier = pcs[..position(gdb).unwrap()].iter().rev();
    assert_eq!(earlier.next(), Some(&frames[0]));
    assert!(frames[1..].iter().all(|address| earlier.any(|&pc| pc == address - 4)));
    frames
}

#[test]
#[ignore = "needs the public traces"]
fn bt_and_reverse_finish_work_on_the_real_trace() {
    let trace = public_data("traces/juno-uname-002");
    let pcs = expected_pcs(&trace);
    let mut gdb = Server::replay(&trace).debug();
    // Instruction 6990 is in a function with no symbol, under a long chain of calls that no overflow breaks.
    go_to(&mut gdb, 6990);
    gdb.expect("bt 1", &["#0 ", " in ?? ("]);
    gdb.expect("monitor info record", &["are artificial"]);
    let mut frames = checked_frames(&mut gdb, &pcs);
    assert_eq!(frames.len(), 12);

    for _ in 0..2 {
        gdb.run("reverse-finish");
        let at_call = [&[frames[1] - 4], &frames[2..]].concat();
        frames = checked_frames(&mut gdb, &pcs);
        assert_eq!(frames, at_call);
    }
}

/// Returns the pc of each instruction by OpenCSD, with the Thumb bit in bit 0, as a link register would have it.
fn opencsd_places(trace: &Path, id: &str) -> Vec<u64> {
    let listing = opencsd_listing(trace, &["-decode", "-id", id]);
    let ranges = listing.lines().filter_map(|line| line.split_once("exec range=0x")).map(|(_, rest)| {
        let fields: Vec<&str> = rest.split([':', '(', ')']).collect();
        (u64::from_str_radix(fields[0], 16).unwrap(), fields[2].parse().unwrap(), rest.contains("ISA=T32"))
    });
    // OpenCSD gives only the start of each range. The listing of the history, which other tests check, has the rest.
    let mut pcs = history_pcs(trace, id).into_iter();
    let places = ranges.flat_map(|(start, count, thumb): (u64, usize, bool)| {
        let run: Vec<u64> = pcs.by_ref().take(count).collect();
        assert_eq!(run[0], start);
        run.into_iter().map(move |pc| pc | u64::from(thumb))
    });
    places.collect()
}

#[test]
#[ignore = "needs the public traces"]
fn gdb_steps_back_through_etmv3_and_ptm_with_the_thumb_bit() {
    for (name, id) in [("TC2", "0x12"), ("TC2", "0x13"), ("tc2-ptm-rstk-t32", "0x2")] {
        let trace = public_data(&format!("traces/{name}"));
        let expected = opencsd_places(&trace, id);
        let expected = &expected[..expected.len().min(3000) - 1];
        assert!(name == "TC2" || [0, 1].iter().all(|&bit| expected.iter().any(|pc| pc & 1 == bit)));

        let mut gdb = Server::start("replay", |command| command.arg(&trace).args(["--trace-id", id])).debug();
        go_to(&mut gdb, expected.len() + 1);
        for place in expected.iter().rev() {
            gdb.run("reverse-stepi");
            assert_eq!(gdb.run("output/x (unsigned) $pc | $cpsr >> 5"), format!("{place:#x}"), "{name} {id}");
        }
    }
}

#[test]
#[ignore = "needs the public traces"]
fn the_script_unwinds_32_bit_code_that_has_no_symbols() {
    let trace = public_data("traces/tc2-ptm-rstk-t32");
    let mut gdb = Server::replay(&trace).debug();
    gdb.load_script();
    // The first instruction is a BL at 0x80000554.
    gdb.run("record goto 4");
    gdb.expect("bt", &["#1  0x80000558"]);
    gdb.expect("print $r0", &["= <unavailable>"]);
    gdb.expect("info record", &["0xa000000 to 0xb000000 are artificial", "only the Thumb bit"]);
    gdb.expect("up", &["#1  0x80000558"]);
    gdb.expect("x/i $pc - 4", &["bl\t0x80001ba0"]);
}

//! Real GDB on traces from real hardware.

use std::path::Path;

use crate::harness::{Server, public_data};
use crate::protocols::history_pcs;
use crate::support::{assert_in_order, gdb};
use crate::traces::expected_ranges;

/// Every instruction of juno-uname-002, as OpenCSD has them.
fn expected_pcs(trace: &Path) -> Vec<u64> {
    let ranges = expected_ranges(&trace.join("expected/ETB_0.0x16.gz"));
    ranges.iter().flat_map(|&(start, end, _)| (start..end).step_by(4)).collect()
}

/// How many times GDB reported an end of history, in the words of either version.
fn ends_of_history(transcript: &str) -> usize {
    transcript.matches("No more reverse-execution history").count()
        + transcript.matches("Reached end of recorded history").count()
}

#[test]
#[ignore = "needs the public traces"]
fn gdb_walks_back_through_uname_across_its_overflows() {
    let trace = public_data("traces/juno-uname-002");
    let expected = expected_pcs(&trace);

    let transcript = Server::replay(&trace).gdb(&[gdb::WALK_BACK]);
    let visited = gdb::visited_pcs(&transcript);
    let difference = expected.iter().rev().zip(visited.iter().rev()).position(|(a, b)| a != b);
    assert_eq!((visited.len(), difference), (expected.len(), None));
    assert!(transcript.lines().any(|line| line.contains("crossed a gap") && line.contains("the tracer overflowed")));
}

#[test]
#[ignore = "needs the public traces"]
fn replay_names_the_program_and_its_libraries_and_nothing_else() {
    let trace = public_data("traces/juno-uname-002");
    let transcript = Server::replay(&trace).gdb(&[
        "info inferiors",
        "info auxv",
        "info sharedlibrary",
        "remote get /etc/passwd /dev/null",
    ]);
    assert_in_order(
        &transcript,
        &["uname.bin", "AT_ENTRY", "AT_BASE", "0x7f8e58f000", "libc-2.21.bin", "No such file"],
    );
    assert_in_order(&transcript, &["Shared Object Library", "0x0000007f8e58fb80"]);
}

#[test]
#[ignore = "needs the public traces"]
fn the_past_has_code_and_no_data_and_cannot_be_changed() {
    let trace = public_data("traces/juno-uname-002");
    let commands =
        ["reverse-stepi", "x/i $pc", "print $x1", "x/gx 0x417000", "set $x1 = 1", "set *(int *) $pc = 0", "x/i $pc"];
    let transcript = Server::replay(&trace).gdb(&commands);
    let tbnz = "0x7f8e597574 <??+192>:\ttbnz\tw0, #3";
    let refusals = [
        "Cannot access memory at address 0x417000",
        "Could not write register",
        "Cannot access memory at address 0x7f8e597574",
    ];
    assert_in_order(&transcript, &[&[tbnz, "$1 = <unavailable>"], &refusals[..], &[tbnz]].concat());
}

#[test]
#[ignore = "needs the public traces"]
fn breakpoints_are_found_both_ways_and_both_ends_stop() {
    let trace = public_data("traces/juno-uname-002");
    let pcs: Vec<u64> = expected_pcs(&trace);
    let address = pcs[pcs.len() / 2];
    let hits: Vec<usize> = (0..pcs.len()).filter(|&index| pcs[index] == address).map(|index| index + 1).collect();
    assert!(hits.len() > 1);

    let stop_and_tell =
        format!("python [gdb.execute(c) for _ in range({}) for c in (go, 'monitor info record')]", hits.len() + 1);
    let commands = [
        &format!("break *{address:#x}"),
        "python go = 'reverse-continue'",
        &stop_and_tell,
        "python go = 'continue'",
        &stop_and_tell,
        "continue",
    ];
    let transcript = Server::replay(&trace).gdb(&commands);
    let positions: Vec<usize> = transcript
        .lines()
        .filter_map(|line| line.split_once("At instruction ")?.1.trim_end_matches('.').parse().ok())
        .collect();
    let expected: Vec<usize> = hits.iter().rev().chain(&[1]).chain(&hits).copied().collect();
    assert_eq!(positions, expected);
    assert_eq!(ends_of_history(&transcript), 3, "{transcript}");
}

#[test]
#[ignore = "needs the public traces"]
fn bt_and_reverse_finish_work_on_the_real_trace() {
    let trace = public_data("traces/juno-uname-002");
    let pcs = expected_pcs(&trace);
    let state = ["bt", "monitor info record"];
    // Instruction 6990 is in a function with no symbol, under a long chain of calls that no overflow breaks.
    let commands = [
        &["monitor record goto 6990", "maintenance flush register-cache"][..],
        &state,
        &["reverse-finish"],
        &state,
        &["reverse-finish"],
        &state,
    ];
    let transcript = Server::replay(&trace).gdb(&commands.concat());
    assert_in_order(&transcript, &["#0 ", " in ?? ", "are artificial"]);

    // Each stop: its instruction number, and the pcs of its frames.
    let stops: Vec<(usize, Vec<u64>)> = transcript
        .split("\n#0 ")
        .skip(1)
        .map(|text| {
            let number = text.split_once("At instruction ").unwrap().1.split('.').next().unwrap().parse().unwrap();
            let lines =
                text.lines().take_while(|line| !line.starts_with("Backtrace stopped") && !line.starts_with("Active"));
            (
                number,
                lines.map(|line| u64::from_str_radix(&line.split_once("0x").unwrap().1[..16], 16).unwrap()).collect(),
            )
        })
        .collect();
    assert!(stops.len() == 3 && stops[0].1.len() == 12, "{transcript}");
    for (number, frames) in &stops {
        // By OpenCSD's instructions: each frame's call ran before this point, innermost last.
        let mut earlier = pcs[..*number].iter().rev();
        assert_eq!(earlier.next(), Some(&frames[0]));
        assert!(frames[1..].iter().all(|address| earlier.any(|&pc| pc == address - 4)), "{transcript}");
    }
    for pair in stops.windows(2) {
        assert_eq!(pair[1].1, [&[pair[0].1[1] - 4], &pair[0].1[2..]].concat(), "{transcript}");
    }
}

/// Steps back to the start of history, and prints the pc with the Thumb bit in bit 0, as a link register would have it.
const WALK_BACK_32: &str = "python [(gdb.execute('reverse-stepi', to_string=True), \
    print(f\"pc={int(gdb.parse_and_eval('(unsigned) $pc | $cpsr >> 5')):#x}\")) for _ in range(steps)]";

/// The same of each instruction, by OpenCSD.
fn opencsd_places(trace: &Path, id: &str) -> Vec<u64> {
    let listing = crate::cases::opencsd_listing(trace, &["-decode", "-id", id]);
    let ranges = listing.lines().filter_map(|line| line.split_once("exec range=0x")).map(|(_, rest)| {
        let fields: Vec<&str> = rest.split([':', '(', ')']).collect();
        (u64::from_str_radix(fields[0], 16).unwrap(), fields[2].parse().unwrap(), rest.contains("ISA=T32"))
    });
    // It gives only the start of each range. The listing of the history, which other tests check, has the rest.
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
        let steps = expected.len().min(3000) - 1;
        let server = Server::start("replay", |command| command.arg(&trace).args(["--trace-id", id]));
        let go = format!("monitor record goto {}", steps + 1);
        let commands = [&go, "maintenance flush register-cache", &format!("python steps = {steps}"), WALK_BACK_32];
        let visited = gdb::visited_pcs(&server.gdb(&commands));
        let difference = expected.iter().zip(&visited).position(|(a, b)| a != b);
        assert_eq!((visited.len(), difference), (steps, None), "{name} {id}");
        assert!(name == "TC2" || [0, 1].iter().all(|&bit| visited.iter().any(|pc| pc & 1 == bit)));
    }
}

#[test]
#[ignore = "needs the public traces"]
fn the_script_unwinds_32_bit_code_that_has_no_symbols() {
    let trace = public_data("traces/tc2-ptm-rstk-t32");
    // The first instruction is a BL at 0x80000554.
    let commands = [gdb::LOAD_SCRIPT, "record goto 4", "bt", "print $r0", "info record", "up", "x/i $pc - 4"];
    let transcript = Server::replay(&trace).gdb(&commands);
    let status = ["0xa000000 to 0xb000000 are artificial", "only the Thumb bit"];
    assert_in_order(&transcript, &[&["#1  0x80000558", "<unavailable>"], &status[..], &["bl\t0x80001ba0"]].concat());
}

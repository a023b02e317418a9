//! Real GDB on traces from real hardware.

use std::path::Path;

use crate::harness::{Server, have_gdb, need, shared};
use crate::support::{assert_in_order, gdb};
use crate::traces::expected_ranges;

/// Every instruction of juno-uname-002, as OpenCSD has them.
fn expected_pcs(trace: &Path) -> Vec<u64> {
    let ranges = expected_ranges(&trace.join("expected/ETB_0.0x16.gz"));
    ranges.iter().flat_map(|&(start, end, _)| (start..end).step_by(4)).collect()
}

#[test]
fn gdb_walks_back_through_uname_across_its_overflows() {
    need!(have_gdb());
    let trace = need!(shared("traces/juno-uname-002"));
    let expected = expected_pcs(&trace);

    let transcript = Server::replay(&trace).gdb(&[gdb::WALK_BACK]);
    let visited = gdb::visited_pcs(&transcript);
    let difference = expected.iter().rev().zip(visited.iter().rev()).position(|(a, b)| a != b);
    assert_eq!((visited.len(), difference), (expected.len(), None));
    assert!(transcript.lines().any(|line| line.contains("crossed a gap") && line.contains("the tracer overflowed")));
}

#[test]
fn replay_names_the_program_and_its_libraries_and_nothing_else() {
    need!(have_gdb());
    let trace = need!(shared("traces/juno-uname-002"));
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
fn the_past_has_code_and_no_data_and_cannot_be_changed() {
    need!(have_gdb());
    let trace = need!(shared("traces/juno-uname-002"));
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
fn breakpoints_are_found_both_ways_and_both_ends_stop() {
    need!(have_gdb());
    let trace = need!(shared("traces/juno-uname-002"));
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
    assert_eq!(gdb::ends_of_history(&transcript), 3, "{transcript}");
}

#[test]
fn bt_and_reverse_finish_work_on_the_real_trace() {
    need!(have_gdb());
    let trace = need!(shared("traces/juno-uname-002"));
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

//! Real GDB on traces from real hardware.

use crate::harness::{Server, have_gdb, need, shared};
use crate::support::gdb;
use crate::traces::expected_ranges;

#[test]
fn gdb_walks_back_through_uname_across_its_overflows() {
    need!(have_gdb());
    let trace = need!(shared("traces/juno-uname-002"));
    let ranges = expected_ranges(&trace.join("expected/ETB_0.0x16.gz"));
    let expected: Vec<u64> = ranges.iter().flat_map(|&(start, end, _)| (start..end).step_by(4)).collect();

    let transcript = Server::replay(&trace).gdb(&[gdb::WALK_BACK]);
    let visited = gdb::visited_pcs(&transcript);
    let difference = expected.iter().rev().zip(visited.iter().rev()).position(|(a, b)| a != b);
    assert_eq!((visited.len(), difference), (expected.len(), None));
    assert!(transcript.lines().any(|line| line.contains("crossed a gap") && line.contains("the tracer overflowed")));
}

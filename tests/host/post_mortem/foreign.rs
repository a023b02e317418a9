//! Trace that is not what its thread ID suggests: a KVM guest's, and that with context IDs which Linux did not ask for.

use super::model::{AT, Board, PerfData, Trace, with_library};

/// TRCCONFIGR.VMID and VMIDOPT, with which a kernel at EL2 names threads.
const VMIDS: u64 = 0x8080;

/// Adds a run at an exception level. The thread is in the VMID, if there is one.
fn runs(trace: Trace, level: u8, vmid: Option<u32>, offsets: [u64; 2]) -> Trace {
    let context = vmid.map_or(vec![0x30 | level], |vmid| [&[0x70 | level][..], &vmid.to_le_bytes()].concat());
    trace.bytes(&[0x04]).address(0x85, AT + offsets[0]).bytes(&context).interrupt(AT + offsets[1])
}

/// Returns a file from one tracer that has room for a thread ID in the VMID.
fn recorded_with(trcconfigr: u64) -> PerfData {
    let block = [0x4040_4040_4040_4040, 0, 7, trcconfigr, 0x10, 0x2800_0ea1, 0x4100_f423, 0x2000_1088, 0, 0xcc];
    with_library(PerfData::with_tracers(1, &[block.into()]))
}

#[test]
fn a_guests_code_is_never_looked_up_in_the_host() {
    let board = Board::new();
    for (trcconfigr, has_vmids) in [(VMIDS, true), (0, false)] {
        let mut data = recorded_with(trcconfigr);
        data.flags |= PerfData::CONTEXT_SWITCH;
        // The guest's program runs in an earlier time slice than its kernel, at an address where the host has code.
        for (thread, level, offsets) in [(101, 0, [0, 8]), (101, 1, [16, 24]), (100, 0, [32, 40])] {
            let vmid = has_vmids.then_some(thread);
            // With no VMIDs, the sign of a host at EL2 is the context in which its tracer starts.
            let opening = if has_vmids { Trace::new() } else { Trace::new().bytes(&[0x81, 0x32]) };
            data.start(thread, 0);
            data.chunk(thread, 0, &runs(opening, level, vmid, offsets).framed(0), 0);
        }
        let (history, output) = board.history(&data, AT, &[]);
        assert_eq!(history, "100: 20-28", "{output}");
        assert!(output.contains("A KVM guest's code cannot be decoded"), "{output}");
    }
}

#[test]
fn code_at_el1_is_the_hosts_where_its_kernel_runs_there() {
    let mut data = recorded_with(0);
    data.per_thread = true;
    for (level, offsets) in [(1, [0, 8]), (0, [8, 16])] {
        data.start(101, 0);
        data.chunk(101, 0, &runs(Trace::new(), level, None, offsets).framed(0), 0);
    }
    let (history, output) = Board::new().history(&data, AT, &[]);
    assert_eq!(history, "101: 0-8 8-10", "{output}");
}

#[test]
fn an_etmv3s_context_id_does_not_outrank_the_thread_that_was_traced() {
    let block = vec![0x3030_3030_3030_3030, 0, 4, 0xc000, 0x10, 0x3440_08f2, 0x410c_f250];
    let mut data = with_library(PerfData::with_tracers(1, &[block]));
    data.per_thread = true;
    // These are an A-sync, an I-sync whose context ID is an ASID and its generation, and two atoms.
    let trace = [&[0, 0, 0, 0, 0, 0x80, 0x08, 7, 3, 0, 0, 0x29][..], &(AT as u32).to_le_bytes(), &[0x88]].concat();
    data.start(101, 0);
    data.chunk(101, 0, &Trace(trace).framed(0), 0);
    let (history, output) = Board::new().history(&data, AT, &[]);
    assert_eq!(history, "101: 0-8", "{output}");
}

//! Decodes the ETMv4 trace of `mov x0, #3; 1: subs x0, x0, #1; b.ne 1b; svc #0`, and prints the code that ran.

use etmdb_decode::{Address, AddressSpace, Chunk, Protocol, TraceId, decode_runs, etm4};

pub fn main() {
    let code = [0xd280_0060, 0xf100_0400, 0x54ff_ffe1, 0xd400_0001].map(u32::to_le_bytes).concat();
    let mut trace = etm4::ASYNC.to_vec();
    trace.extend([0x01, 0x01, 0x00, 0x04]); // Trace Info, Trace On
    trace.extend([0x85, 0x00, 0x08, 0, 0, 0, 0, 0, 0, 0x30]); // At 0x1000, in AArch64 at EL0
    trace.extend([0xfb]); // Three branches: taken, taken, not taken
    trace.extend([0x06, 0x05, 0x95, 0x04]); // A system call, which returns to 0x1010
    let protocol = Protocol::Etm4(etm4::Config::default()); // For real trace, use the trace unit's registers
    let chunk = Chunk::raw(trace, protocol, AddressSpace::of_bytes(Address(0x1000), code));

    let runs = decode_runs(&chunk, TraceId(1)).into_iter();
    let ranges: Vec<_> = runs.map(|run| run.expect("a gap")).map(|run| format!("{}..{}", run.start, run.end)).collect();
    println!("{}", ranges.join("\n"));
    assert_eq!(ranges, ["0x1000..0x100c", "0x1004..0x100c", "0x1004..0x100c", "0x100c..0x1010"]);
}

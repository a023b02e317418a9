//! Decodes the ETMv4 trace of a short loop, and prints the ranges of code that ran.

use std::sync::Arc;

use etmdb_decode::{
    Address, AddressSpace, BlockCache, Chunk, Event, Observer, Protocol, Run, SegmentObserver, decode_chunk, etm4,
};

/// `mov x0, #3; 1: subs x0, x0, #1; b.ne 1b; svc #0`
const CODE: [u32; 4] = [0xd280_0060, 0xf100_0400, 0x54ff_ffe1, 0xd400_0001];

const PACKETS: [&[u8]; 5] = [
    &etm4::ASYNC,
    &[0x01, 0x01, 0x00, 0x04],                   // Trace Info, Trace On
    &[0x85, 0x00, 0x08, 0, 0, 0, 0, 0, 0, 0x30], // At 0x1000, in AArch64 at EL0
    &[0xfb],                                     // Three branches: taken, taken, not taken
    &[0x06, 0x05, 0x95, 0x04],                   // A system call, which returns to 0x1010
];

struct Ranges(Vec<String>);

impl Observer for Ranges {
    fn run(&mut self, run: &Run, _taken: bool) {
        self.0.push(format!("{}..{}", run.start, run.end));
    }

    fn event(&mut self, event: Event) {
        if let Event::Gap { gap, .. } = event {
            self.0.push(format!("gap: {gap}"));
        }
    }
}

impl SegmentObserver for Ranges {}

pub fn main() {
    let code = AddressSpace::of_bytes(Address(0x1000), CODE.map(u32::to_le_bytes).concat());
    // For real trace, fill in the configuration from the trace unit's registers.
    let chunk = Chunk::raw(PACKETS.concat(), Protocol::Etm4(etm4::Config::default()), code);

    let mut ranges = Ranges(Vec::new());
    let _ = decode_chunk(&Arc::new(chunk), None, &mut BlockCache::default(), &mut ranges);

    println!("{}", ranges.0.join("\n"));
    assert_eq!(ranges.0, ["0x1000..0x100c", "0x1004..0x100c", "0x1004..0x100c", "0x100c..0x1010"]);
}

//! Where the evidence gives out, on code and trace that are written by hand.

use std::sync::Arc;

use etmdb_core::{Address, ThreadId, Watch};
use etmdb_decode::{Chunk, Framing, Protocol, TraceId, Tracer, etm4};
use etmdb_history::{Attribution, Histories};
use etmdb_image::{AddressSpace, Mapping};

use crate::{Evidence, Location, SearchProgress, Suspects, Values, Watched};

#[test]
fn a_watchpoint_suspects_every_instruction_of_a_path_that_cannot_have_run() {
    // mov x0, #0; cbnz x0, 1f; nop; 1: str x1, [x2]; b .
    let code = [0xd280_0000_u32, 0xb500_0040, 0xd503_201f, 0xf900_0041, 0x1400_0000].map(u32::to_le_bytes).concat();
    // A-sync, trace info, trace on, the address 0x1000 with a context, and two E atoms.
    let trace = b"\0\0\0\0\0\0\0\0\0\0\0\x80\x01\x01\0\x04\x85\0\x08\0\0\0\0\0\0\x30\xf7\xf7";
    let (trcidr0, trcidr1, trcidr2) = (0x2800_0ea1, 0x4100_f403, 0x488);
    let protocol = Protocol::Etm4(etm4::Config { trcconfigr: 1, trcidr0, trcidr1, trcidr2, trcidr8: 0, trcdevarch: 0 });
    let (id, thread) = (TraceId(0x10), ThreadId(1));
    let mut histories = Histories::new(Attribution::ByContext);
    histories.append(&[Chunk {
        bytes: trace[..].into(),
        framing: Framing::Raw(id),
        tracers: [Tracer { id, protocol }].into(),
        code: Arc::new(AddressSpace::new([Mapping::of_bytes(Address(0x1000), code.into())])),
        thread: Some(thread),
        loss: None,
    }]);

    let history = histories.get(thread).unwrap();
    let (mut values, mut suspects) = (Values::new(&histories, Evidence::default()), Suspects::default());
    let watched = [Watched { location: Location::At(Address(0x8000)), length: 8, watch: Watch::Write }];
    let mut at = history.last();
    while at != history.first() {
        let progress = values.search(&histories, thread, (at, history.first()), &watched, &mut suspects);
        let SearchProgress::Reached(reached) = progress else { panic!("{progress:?}") };
        at = reached;
    }
    let suspected: Vec<_> = suspects.list().iter().map(|suspect| suspect.pc.0).collect();
    assert!(suspected.ends_with(&[0x100c, 0x1004, 0x1000]), "{suspected:x?}");
}

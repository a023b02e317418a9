//! Where Linux writes the number of the CPU, whenever a thread of glibc is moved or preempted.

use std::ops::Range;

use etmdb_history::Histories;
use etmdb_image::{Image, Module};

use crate::evidence::Evidence;

/// The size of an rseq area.
const SIZE: i64 = 32;

/// Returns where the rseq area may be, as offsets from the thread pointer. It is empty if there is none.
///
/// Before glibc 2.41 the area ends at the thread pointer. Since then it follows the thread-local variables.
pub fn offsets(histories: &Histories, evidence: &Evidence) -> Range<i64> {
    // A recorder that sees the call lists the area among the rest.
    if evidence.unstable.is_some() {
        return 0..0;
    }
    let Some((thread, _)) = histories.iter().next() else { return 0..0 };
    let code = histories.latest_code(thread);
    let variable = |module: &Module| module.image.symbol_address("__rseq_offset").map(|address| module.loaded(address));
    let address = code.modules().iter().find_map(variable);
    let states = evidence.snapshots.iter().rev().filter_map(|snapshot| snapshot.arrival.as_ref());
    for (state, address) in states.filter_map(|state| Some((state, address?))) {
        let mut bytes = [0; 8];
        // It is zero until the C library has started.
        if (state.read)(address, &mut bytes) == bytes.len() && bytes != [0; 8] {
            let offset = i64::from_le_bytes(bytes);
            return offset..offset.saturating_add(SIZE);
        }
    }
    if address.is_none() && !code.modules().iter().any(|module| is_stripped_glibc(&module.image)) {
        return 0..0;
    }
    let variables: u64 = code.modules().iter().map(|module| module.image.thread_local_size()).sum();
    -SIZE..variables as i64 + 2 * SIZE
}

/// Recognises a static program by the name of the tunable that turns rseq off.
fn is_stripped_glibc(image: &Image) -> bool {
    let is_static = image.headers.interpreter.is_none() && image.headers.entry != 0 && !image.has_section(".symtab");
    is_static && memchr::memmem::find(&image.bytes, b"glibc.pthread.rseq").is_some()
}

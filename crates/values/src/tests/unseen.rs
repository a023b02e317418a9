//! What the forward engine shows when memory has changed with no store or system call.

use std::sync::Arc;

use etmdb_capture::ProcessState;
use etmdb_core::{Address, ThreadState};
use etmdb_image::Image;

use super::programs::compile;
use super::recording::{Recording, record};
use crate::{Cause, Evidence, Explanation, Location, Probe, Values};

/// Returns evidence whose first snapshot has 6 at an address, where the program then had 5.
fn falsified(evidence: &Evidence, address: u64) -> Evidence {
    let mut evidence = evidence.clone();
    let state = evidence.snapshots[0].departure.clone().unwrap();
    let (threads, areas, log) = (state.threads.clone(), state.areas.clone(), state.log.clone());
    let read = Box::new(move |start: Address, buffer: &mut [u8]| {
        let length = (state.read)(start, buffer);
        if let Some(byte) = address.checked_sub(start.0).and_then(|offset| buffer.get_mut(offset as usize)) {
            assert_eq!(*byte, 5);
            *byte = 6;
        }
        length
    });
    evidence.snapshots[0].departure =
        Some(Arc::new(ProcessState { threads, areas, read, log, changed: None, unwritten: Default::default() }));
    evidence
}

#[test]
fn an_unseen_write_costs_what_it_may_have_touched_and_is_never_shown() {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("program");
    compile("unseen.c", &["-O0", "-static"], &program);
    let Recording { histories, evidence, .. } = record(&program, |_| {}, &[]);
    let image = Image::open(&program).unwrap();
    let [copied, tested, unused, copy, other] =
        ["copied", "tested", "never_used", "copy", "other"].map(|name| image.symbol_address(name).unwrap());
    let unused = unused + 512 * 8;
    let (thread, history) = histories.iter().next().unwrap();
    let position = history.last() - 2;

    let examine = |evidence: Evidence| {
        let mut values = Values::new(&histories, evidence);
        [copied, copy, unused, other].map(|address| {
            let location = Location::At(Address(address));
            let explanation = values.explain_memory(&histories, (thread, position), location);
            let mut byte = [0];
            let is_probed = Probe::new(&mut values, &histories, (thread, position)).read(Address(address), &mut byte);
            assert_eq!(is_probed.then_some(byte[0]), values.read(&histories, thread, position, location, 1)[0]);
            match explanation {
                None => Ok(values.read(&histories, thread, position, location, 1)[0].unwrap()),
                Some(Explanation::Lost { cause, .. }) => Err(cause),
                Some(other) => panic!("{other:?}"),
            }
        })
    };
    let unseen = Err(Cause::UnseenWrite);
    assert_eq!(examine(evidence.clone()), [Ok(5), Ok(6), Ok(5), Ok(7)]);
    assert_eq!(examine(falsified(&evidence, copied)), [unseen, unseen, Ok(5), Ok(7)]);
    assert_eq!(examine(falsified(&evidence, unused)), [Ok(5), Ok(6), unseen, Ok(7)]);
    // The replay takes the other way at the branch, and the store after it hides the cause.
    assert_eq!(examine(falsified(&evidence, tested)), [Err(Cause::Divergence); 4]);
}

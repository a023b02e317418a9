//! Which epochs a watchpoint's search passes over.

use std::sync::Arc;

use etmdb_capture::ProcessState;
use etmdb_core::{Address, Watch};
use etmdb_image::Image;

use super::programs::compile;
use super::recording::{Recording, record};
use crate::{Evidence, Location, SearchProgress, Suspects, Values, Watched};

#[test]
fn a_search_for_stores_skips_only_the_epochs_that_have_not_written_the_page() {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("program");
    compile("brief_store.c", &["-O0", "-static"], &program);
    let image = Image::open(&program).unwrap();
    let symbol = |name| image.symbol_address(name).unwrap();
    let Recording { histories, mut evidence, samples, .. } =
        record(&program, |_| {}, &["first", "second", "third"].map(symbol));
    evidence.snapshots.splice(1..1, samples.into_iter().map(|(_, snapshot)| snapshot));
    let (thread, history) = histories.iter().next().unwrap();
    let third = evidence.snapshots[3].arrival.clone().unwrap();
    let mut pointer = [0; 8];
    (third.read)(Address(symbol("watched")), &mut pointer);
    let address = u64::from_le_bytes(pointer);

    // Counts the accesses since `first`.
    let hits = |evidence: &Evidence, watch| {
        let mut values = Values::new(&histories, evidence.clone());
        let watched = [Watched { location: Location::At(Address(address)), length: 1, watch }];
        let (mut from, to, mut hits) = (history.last(), evidence.snapshots[1].positions[&thread], 0);
        while from != to {
            let progress = values.search(&histories, thread, (from, to), &watched, &mut Suspects::default());
            let (SearchProgress::Hit(reached, _) | SearchProgress::Reached(reached)) = progress;
            hits += usize::from(matches!(progress, SearchProgress::Hit(..)));
            from = reached;
        }
        hits
    };
    assert_eq!([Watch::Write, Watch::Access].map(|watch| hits(&evidence, watch)), [2, 3]);

    // A recorder that denied the stores would be believed, which shows that their epoch is then not replayed.
    let (threads, areas, log) = (third.threads.clone(), third.areas.clone(), third.log.clone());
    let read = Box::new(move |start: Address, buffer: &mut [u8]| (third.read)(start, buffer));
    let unwritten = std::iter::once(address..address + 1).collect();
    let denial = ProcessState { threads, areas, read, log, changed: None, unwritten };
    evidence.snapshots[3].arrival = Some(Arc::new(denial));
    assert_eq!([Watch::Write, Watch::Access].map(|watch| hits(&evidence, watch)), [0, 3]);
}

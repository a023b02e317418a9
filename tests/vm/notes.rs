//! Compares the past values in a recording of `notes` with those that the program wrote down.

use std::collections::BTreeMap;
use std::fs;

use etmdb_capture::{InputOptions, Order};
use etmdb_core::aarch64::x;
use etmdb_core::{Address, ThreadId};
use etmdb_history::{Attribution, Cursor, Histories, History, Position};
use etmdb_values::{Evidence, Location, Values};

use crate::bench::Bench;

/// About how many of each thread's calls of `note` are compared.
const SAMPLES: usize = 500;

/// What was known at the calls of `note` that were compared. None of it was wrong.
#[derive(Debug, Default)]
pub struct Known {
    pub calls: usize,
    /// The number of calls at which the thread's own value was known.
    pub own: usize,
    /// The number at which the shared word in memory was known.
    pub shared: usize,
    pub gaps: usize,
}

impl Known {
    /// Asserts that at least these percentages of the own and of the shared values were known.
    #[track_caller]
    pub fn assert_at_least(&self, own: usize, shared: usize) {
        println!("figures: {self:?}");
        assert!(self.calls >= 100, "{self:?}");
        assert!(self.own * 100 >= self.calls * own && self.shared * 100 >= self.calls * shared, "{self:?}");
    }
}

/// Records `notes ARGUMENTS` with these options, and compares that on the host.
#[track_caller]
pub fn record_and_compare(bench: &Bench, options: &str, arguments: &str) -> Known {
    bench.succeed(&format!("etmdb record -o notes.etmdb {options} ./notes {arguments}"));
    compare(bench)
}

/// Compares the guest's `notes.etmdb` with its `notes.bin`, which both move to the share. Panics at a wrong value.
pub fn compare(bench: &Bench) -> Known {
    bench.succeed("mv notes.etmdb notes.bin /share");
    let (note, notebooks) = read_notes(&fs::read(bench.share().join("notes.bin")).unwrap());
    let capture = etmdb_capture::open(&bench.share().join("notes.etmdb"), &InputOptions::default()).unwrap();
    let Order::Journal(journal) = &capture.order else { panic!("the recording has no journal") };
    let mut histories = Histories::new(Attribution::ByContext);
    histories.replay(journal);
    let first = *notebooks.keys().next().unwrap();
    let mut values = Values::new(&histories, Evidence::of_file(&capture, &histories, first));

    let mut known = Known::default();
    for (&thread, entries) in &notebooks {
        let history = histories.get(thread).unwrap();
        let calls = visits(history, note);
        let last_gap = history.gaps().last().map(|(position, _)| position);
        known.gaps += history.gaps().count();
        for (index, &position) in calls.iter().enumerate().step_by(calls.len().div_ceil(SAMPLES).max(1)) {
            while !values.prepare(&histories, thread, position) {}
            let registers = values.registers(&histories, thread, position);
            let place = format!("thread {thread} at {position}");
            // After the last gap, the path alone says which round it is.
            let counted = last_gap.is_none_or(|gap| gap <= position).then(|| entries.len() + index - calls.len());
            let given = registers.get_u64(x(0)).map(|round| round as usize);
            assert!(counted.zip(given).is_none_or(|(counted, given)| counted == given), "{place}: round {given:?}");
            known.calls += 1;
            let Some(round) = counted.or(given) else { continue };
            let [shared, own] = entries[round];
            if let Some(ours) = registers.get_u64(x(2)) {
                assert_eq!(ours, own, "{place}");
                known.own += 1;
            }
            let Some(address) = registers.get_u64(x(1)) else { continue };
            let bytes = values.read(&histories, thread, position, Location::At(Address(address)), 8);
            let pairs = bytes.iter().zip(shared.to_le_bytes());
            assert!(
                pairs.into_iter().all(|(ours, theirs)| ours.is_none_or(|ours| ours == theirs)),
                "{place}: {bytes:x?}"
            );
            known.shared += usize::from(bytes.iter().all(Option::is_some));
        }
    }
    known
}

/// Returns the address of `note`, and the shared and the own value of each round of each thread.
fn read_notes(file: &[u8]) -> (Address, BTreeMap<ThreadId, Vec<[u64; 2]>>) {
    let words: Vec<_> = file.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let notebook = |words: &[u64]| (ThreadId(words[0] as u32), words[1..].as_chunks().0.to_vec());
    (Address(words[0]), words[2..].chunks(1 + 2 * words[1] as usize).map(notebook).collect())
}

fn visits(history: &History, address: Address) -> Vec<Position> {
    let mut cursor = Cursor::default();
    let positions = (history.first().0..history.end().0).map(Position);
    positions.filter(|&position| cursor.pc(history, position) == Some(address)).collect()
}

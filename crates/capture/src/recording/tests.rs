//! Made-up journals, saved and opened again: whole, damaged, and with too little room.

use std::io::{self, Cursor, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use etmdb_core::{Address, Register, Registers, ThreadId, aarch64};
use etmdb_image::{Area, CoreContents};

use super::archive::members;
use super::{CoreMemory, DontDumpMarks, Recording, Shortfall, open};
use crate::system_calls::{Call, Change, Doubt};
use crate::{
    Class, CoreSource, Delivery, Entry, InputOptions, Journal, LogState, Order, ProcessFacts, ProcessState,
    UnstableMemory,
};

const THREAD: ThreadId = ThreadId(7);
const PAGE: u64 = 4096;
const EPOCHS: u64 = 4;
const HEAP: Range<u64> = 0x10_0000..0x10_0000 + 64 * PAGE;
/// This is mapped in every other epoch.
const PASSING: Range<u64> = 0x20_0000..0x20_0000 + PAGE;
const UNTOUCHED: Range<u64> = 1 << 40..1 << 46;

/// Returns bytes that do not compress.
fn noise(seed: u64, length: u64) -> Vec<u8> {
    let word = |index: u64| crc32fast::hash(&(seed << 32 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
    (0..length / 4).flat_map(|index| word(index).to_le_bytes()).collect()
}

/// Returns the pages of the heap that change just before a snapshot. The core counts as the one after the last.
fn written(epoch: u64) -> Range<u64> {
    HEAP.start + 2 * epoch * PAGE..HEAP.start + (2 * epoch + 3) * PAGE
}

/// Returns what is truly in the page at `start`, if it can be read.
fn page(epoch: u64, start: u64) -> Option<Vec<u8>> {
    if start == HEAP.end - 2 * PAGE && epoch == 1 {
        None
    } else if HEAP.contains(&start) {
        let version = (0..=epoch).rfind(|&epoch| written(epoch).contains(&start)).unwrap_or(0);
        Some(if start == HEAP.start + 2 * PAGE && epoch == 0 {
            vec![0; PAGE as usize]
        } else {
            noise(start + version, PAGE)
        })
    } else if PASSING.contains(&start) && epoch.is_multiple_of(2) {
        Some(noise(epoch, PAGE))
    } else {
        UNTOUCHED.contains(&start).then(|| vec![0; PAGE as usize])
    }
}

fn registers(epoch: u64) -> Registers {
    let mut registers = Registers::default();
    for number in 0..=aarch64::TPIDR.0 {
        registers.set(Register(number), epoch + u64::from(number));
    }
    registers
}

fn state(epoch: u64) -> ProcessState {
    let area = |range: Range<u64>, keep| {
        let range = Address(range.start)..Address(range.end);
        Area { range, writable: true, executable: false, shared: false, file: None, keep }
    };
    let mut areas = vec![area(HEAP, CoreContents::All), area(UNTOUCHED, CoreContents::Zero)];
    if epoch.is_multiple_of(2) {
        areas.insert(1, Area { file: Some(("/data".into(), 8192)), ..area(PASSING, CoreContents::All) });
    }
    let read = move |address: Address, buffer: &mut [u8]| {
        let pages = (address.0 / PAGE..).map_while(|number| page(epoch, number * PAGE));
        let bytes = pages.flatten().skip((address.0 % PAGE) as usize);
        buffer.iter_mut().zip(bytes).map(|(slot, byte)| *slot = byte).count()
    };
    let log = LogState {
        counts: [(THREAD, 2 * epoch)].into(),
        calls_in_progress: [(THREAD, [PASSING].into())].into(),
        volatile: [(PASSING, Doubt::ThreadExit)].into(),
        clocks: [(0x1020, epoch)].into_iter().collect(),
    };
    let changed = (epoch == 3).then(|| [written(epoch), PASSING].into());
    ProcessState {
        threads: [(THREAD, registers(epoch))].into(),
        areas,
        read: Box::new(read),
        log: Some(log),
        changed,
        unwritten: std::iter::once(0x9000..0xa000 + epoch).collect(),
    }
}

fn events(epoch: u64) -> [Entry; 2] {
    let changes = vec![
        Change::Write(HEAP.start, noise(epoch + 100, 70_000).into()),
        Change::Zero(PASSING),
        Change::Forget(0..u64::MAX, Doubt::UndescribedCall),
        Change::Move(PASSING, 0x30_0000),
        Change::Volatile(PASSING, Doubt::Shared),
        Change::Stable(PASSING),
    ];
    let (ordinal, arguments) = (2 * epoch + 1, [1, 2, 3, 4, 5, u64::MAX]);
    let clocks = [epoch, epoch + 1].map(|value| [(0x1020, value)].into_iter().collect());
    let call =
        Call { thread: THREAD, ordinal, number: 63, arguments, is_overlapped: true, changes, result: epoch, clocks };
    let changes = vec![Change::Write(HEAP.start + 8, noise(epoch, 16).into())];
    let delivery = Delivery {
        thread: THREAD,
        ordinal: ordinal + 1,
        signal: 10,
        info: Some(vec![10; 128]),
        registers: registers(9),
        changes,
    };
    [Entry::Syscall(Arc::new(call)), Entry::Signal(Arc::new(delivery))]
}

fn recording(has_core: bool) -> Recording {
    let epoch = |epoch| {
        let [call, signal] = events(epoch);
        [Entry::snapshot(state(epoch), 0), call, Entry::Moved(THREAD), signal, Entry::edit()]
    };
    let unstable = UnstableMemory { changed_files: [PASSING].into(), ..UnstableMemory::default() };
    let facts = ProcessFacts { auxv: vec![6; 16], unstable: Some(unstable), system_registers: [(0x5807, 4)].into() };
    let entries = (0..EPOCHS).flat_map(epoch).collect();
    let ProcessState { areas, read, .. } = state(EPOCHS);
    let (name, auxv, threads) = ("name".into(), Vec::new(), vec![(THREAD, registers(EPOCHS))]);
    let core =
        CoreSource { class: Class::AArch64, pid: 7, name, threads, signal: None, signal_info: None, auxv, areas };
    Recording {
        journal: Journal { entries, facts, earlier_areas: state(0).areas, ..Journal::default() },
        source: "a test".into(),
        pid: THREAD.0,
        program: None,
        thread_names: [].into(),
        libraries: Vec::new(),
        end: None,
        core: has_core.then_some(core),
        core_memory: Some(CoreMemory::Process(read)),
        kept_from_cores: DontDumpMarks::default(),
    }
}

/// A file that cannot grow beyond a size.
struct SmallDisk(Cursor<Vec<u8>>, u64);

impl Write for SmallDisk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.1.saturating_sub(self.0.position()).min(bytes.len() as u64) {
            0 => Err(io::ErrorKind::StorageFull.into()),
            room => self.0.write(&bytes[..room as usize]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for SmallDisk {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

fn save(recording: &Recording, room: u64) -> (Bytes, Option<Shortfall>) {
    let mut disk = SmallDisk(Cursor::default(), room);
    let shortfall = recording.write(&mut disk, &mut |_, _| 0).unwrap();
    let end = disk.0.position() as usize;
    (Bytes::from(disk.0.into_inner()).slice(..end), shortfall)
}

fn reopen(bytes: &Bytes) -> (Journal, String) {
    let capture = open(bytes, &InputOptions::default()).unwrap();
    let Order::Journal(journal) = capture.order else { panic!("a recording has a journal") };
    (journal, capture.notes.join(" "))
}

/// Returns all of a journal but its snapshots' memory.
fn describe(journal: &Journal) -> Vec<String> {
    let entry = |entry: &Entry| match entry {
        Entry::Snapshot { state, .. } => {
            format!("{:?}", (&state.threads, &state.areas, &state.log, &state.changed, &state.unwritten))
        }
        Entry::Syscall(call) => format!("{call:?}"),
        Entry::Signal(delivery) => format!("{delivery:?}"),
        Entry::Edit { .. } => "edit".into(),
        _ => "path".into(),
    };
    journal.entries.iter().map(entry).chain([format!("{:?}", (&journal.facts, &journal.earlier_areas))]).collect()
}

/// Checks that no snapshot has a wrong byte. Returns the epoch of each, with the pages that it has lost.
fn lost_pages(journal: &Journal) -> Vec<(u64, Vec<u64>)> {
    let check = |entry: &Entry| {
        let Entry::Snapshot { state, .. } = entry else { return None };
        let epoch = state.log.as_ref()?.counts[&THREAD] / 2;
        let is_lost = |&start: &u64| {
            let (mut bytes, truth) = (vec![0; PAGE as usize], page(epoch, start).unwrap_or_default());
            let length = (state.read)(Address(start), &mut bytes);
            assert!(truth.starts_with(&bytes[..length]), "epoch {epoch} is wrong at {start:#x}");
            length < truth.len()
        };
        let others = [HEAP.end, PASSING.start, UNTOUCHED.start, UNTOUCHED.end - PAGE];
        Some((epoch, HEAP.step_by(PAGE as usize).chain(others).filter(is_lost).collect()))
    };
    journal.entries.iter().filter_map(check).collect()
}

fn whole(epochs: Range<u64>) -> Vec<(u64, Vec<u64>)> {
    epochs.map(|epoch| (epoch, Vec::new())).collect()
}

/// Returns a copy of a recording with one bit changed, at an offset from the start of a member.
fn damaged(bytes: &Bytes, member: &str, offset: impl Fn(isize) -> isize) -> Bytes {
    let member = &members(bytes)[member];
    let start = member.as_ptr().addr() - bytes.as_ptr().addr();
    let mut copy = bytes.to_vec();
    copy[start.wrapping_add_signed(offset(member.len() as isize))] ^= 1;
    copy.into()
}

#[test]
fn a_journal_comes_back_as_it_was() {
    for has_core in [true, false] {
        let recording = recording(has_core);
        let (bytes, shortfall) = save(&recording, u64::MAX);
        let (journal, notes) = reopen(&bytes);
        assert_eq!((shortfall, &*notes), (None, ""));
        assert!(describe(&journal) == describe(&recording.journal));
        assert_eq!(lost_pages(&journal), whole(0..EPOCHS));

        // One read takes from the core and from several epochs.
        let Entry::Snapshot { state: first, .. } = &journal.entries[0] else { panic!("it starts with a snapshot") };
        let (mut ours, mut truth) = (vec![1; 1 << 20], vec![1; 1 << 20]);
        assert_eq!(
            (first.read)(Address(HEAP.start + 5), &mut ours),
            (state(0).read)(Address(HEAP.start + 5), &mut truth)
        );
        assert!(ours == truth);
    }
}

#[test]
fn calls_before_the_first_snapshot_are_kept() {
    let mut recording = recording(true);
    recording.journal.entries.remove(0);
    let (journal, _) = reopen(&save(&recording, u64::MAX).0);
    assert!(describe(&journal) == describe(&recording.journal));
    assert_eq!(lost_pages(&journal), whole(1..EPOCHS));
}

#[test]
fn an_epoch_holds_only_the_pages_that_change() {
    for (name, member) in members(&save(&recording(true), u64::MAX).0) {
        assert!(!name.starts_with("epochs/") || member.len() < 70_000 + 6 * PAGE as usize, "{name}");
    }
}

#[test]
fn a_damaged_index_or_header_loses_its_epoch_and_the_pages_that_only_it_had() {
    let bytes = save(&recording(true), u64::MAX).0;
    let offsets: [fn(isize) -> isize; 3] = [|length| length - 1, |length| length - 30, |_| -400];
    for offset in offsets {
        let (journal, notes) = reopen(&damaged(&bytes, "epochs/2", offset));
        assert!(notes.contains("epochs/2 is cut short or damaged. "), "{notes}");
        // The first of the pages that change after epoch 2 had also changed before it.
        let lost = Vec::from_iter(written(3).step_by(PAGE as usize).skip(1));
        assert_eq!(lost_pages(&journal), [(0, lost.clone()), (1, lost), (3, Vec::new())]);
        assert_eq!(journal.entries.len(), 5 * EPOCHS as usize - 3);
        assert!(journal.entries.iter().all(|e| !matches!(e, Entry::Snapshot { state, .. } if state.changed.is_some())));
    }
}

#[test]
fn a_damaged_block_loses_only_its_own_bytes() {
    let (journal, notes) = reopen(&damaged(&save(&recording(true), u64::MAX).0, "epochs/0", |_| 100));
    assert!(notes.contains("epochs/0 is cut short or damaged"), "{notes}");
    let lost = lost_pages(&journal);
    assert_eq!(lost[0], (0, vec![HEAP.start + 3 * PAGE, HEAP.start + 4 * PAGE, HEAP.end - 2 * PAGE, PASSING.start]));
    assert_eq!(lost[1..], whole(1..EPOCHS));
    let [_, Entry::Syscall(call), _, signal, ..] = &journal.entries[..] else { panic!("the call is lost") };
    assert_eq!(call.changes[0], Change::Forget(HEAP.start..HEAP.start + 70_000, Doubt::NotLogged));
    assert!(matches!(signal, Entry::Signal(delivery) if matches!(delivery.changes[0], Change::Write(..))));
}

#[test]
fn damage_to_the_core_gives_no_wrong_byte() {
    let bytes = damaged(&save(&recording(true), u64::MAX).0, "core", |length| length / 2 + 30_000);
    let (journal, notes) = reopen(&bytes);
    assert!(notes.contains("the core's memory is damaged"), "{notes}");
    let lost = Vec::from_iter((32..48).map(|number| HEAP.start + number * PAGE));
    assert_eq!(lost_pages(&journal), Vec::from_iter((0..EPOCHS).map(|epoch| (epoch, lost.clone()))));
    let core = open(&bytes, &InputOptions::default()).unwrap().core.unwrap();
    assert_eq!(core.read(Address(HEAP.start), &mut vec![0; 1 << 20], &etmdb_image::AddressSpace::new([])), 32 << 12);
}

#[test]
fn the_newest_epochs_that_fit_are_saved() {
    let recording = recording(true);
    let size = save(&recording, u64::MAX).0.len() as u64;
    for (lacking, saved) in [(1, 3), (130_000, 2), (300_000, 0)] {
        let (bytes, shortfall) = save(&recording, size - lacking);
        assert_eq!(shortfall, Some(Shortfall { saved, total: 4 }));
        assert!(tar::Archive::new(&bytes[..]).entries().unwrap().all(|entry| entry.is_ok()));
        let (journal, notes) = reopen(&bytes);
        assert!(notes.contains(&format!("lacks the oldest {} of its 4", 4 - saved)) && !notes.contains("damaged"));
        assert_eq!(lost_pages(&journal), whole(EPOCHS - saved as u64..EPOCHS));
    }
}

#[test]
fn memory_that_is_kept_from_cores_is_unknown_at_all_times() {
    // The first is written by calls and signals, and changes between snapshots. The second is always the same.
    let (changing, constant) = (HEAP.start..HEAP.start + 3 * PAGE, HEAP.start + 40 * PAGE..HEAP.start + 41 * PAGE);
    let (untouched, moved) = (UNTOUCHED.start..UNTOUCHED.start + PAGE, 0x30_0000..0x30_0000 + PAGE);
    for has_core in [true, false] {
        let mut kept_from_cores = DontDumpMarks::default();
        kept_from_cores.add([changing.clone(), constant.clone(), untouched.clone(), moved.clone()]);
        let bytes = save(&Recording { kept_from_cores, ..recording(has_core) }, u64::MAX).0;
        let (journal, notes) = reopen(&bytes);
        assert_eq!(notes, "");

        // `PASSING` is not marked itself, but it moves to where the mark is.
        let hidden = [changing.start, changing.start + PAGE, changing.start + 2 * PAGE, constant.start, PASSING.start];
        let is_in_file = |secret: &[u8]| bytes.windows(16).any(|window| *window == secret[..16]);
        for epoch in 0..=EPOCHS {
            let pages = hidden.iter().filter_map(|&start| page(epoch, start)).filter(|page| page[..16] != [0; 16]);
            assert!(!pages.chain([noise(epoch + 100, 16), noise(epoch, 16)]).any(|secret| is_in_file(&secret)));
        }
        assert!(is_in_file(&page(0, constant.end).unwrap()), "the search must find what is saved");

        let lost = |epoch| {
            let pages = hidden.into_iter().chain([untouched.start]);
            (epoch, Vec::from_iter(pages.filter(|&start| page(epoch, start).is_some())))
        };
        assert_eq!(lost_pages(&journal), Vec::from_iter((0..EPOCHS).map(lost)));
        let [_, Entry::Syscall(call), _, Entry::Signal(delivery), ..] = &journal.entries[..] else {
            panic!("the events are lost")
        };
        let forget = |range| Change::Forget(range, Doubt::KeptFromCores);
        let rest = Change::Write(changing.end, Bytes::from(noise(100, 70_000)).slice(3 * PAGE as usize..));
        assert!(call.changes[..3] == [forget(changing.clone()), rest, forget(PASSING)]);
        assert_eq!(delivery.changes, [forget(HEAP.start + 8..HEAP.start + 24)]);

        let core = open(&bytes, &InputOptions::default()).unwrap().core;
        assert_eq!(core.is_some(), has_core);
        if let Some(core) = core {
            let known = |start| core.read(Address(start), &mut [0; 8], &etmdb_image::AddressSpace::new([]));
            assert_eq!(hidden.map(known), [0; 5]);
            assert_eq!([untouched.start, untouched.end, changing.end, constant.end].map(known), [0, 8, 8, 8]);
        }
    }
}

#[test]
fn a_mark_from_before_an_exec_hides_the_past_but_not_the_core() {
    let [earlier, own] = [40, 41].map(|number| HEAP.start + number * PAGE);
    let mut kept_from_cores = DontDumpMarks::default();
    kept_from_cores.add(Some(earlier..earlier + PAGE));
    kept_from_cores.note_exec();
    kept_from_cores.add(Some(own..own + PAGE));
    let bytes = save(&Recording { kept_from_cores, ..recording(true) }, u64::MAX).0;

    let lost = Vec::from_iter((0..EPOCHS).map(|epoch| (epoch, vec![earlier, own])));
    assert_eq!(lost_pages(&reopen(&bytes).0), lost);
    let core = open(&bytes, &InputOptions::default()).unwrap().core.unwrap();
    let known = |start| core.read(Address(start), &mut [0; 8], &etmdb_image::AddressSpace::new([]));
    assert_eq!([earlier, own].map(known), [8, 0]);
}

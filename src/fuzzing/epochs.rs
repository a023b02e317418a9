//! The index of an epoch in a recording, behind its compression and its checksum.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, LazyLock};

use etmdb_capture::system_calls::{Call, Change, Doubt};
use etmdb_capture::{
    CoreMemory, CoreSource, Delivery, Destination, Entry, InputOptions, LogState, Order, ProcessState, Recording,
    rewrite_epoch,
};
use etmdb_image::CoreContents;

use super::examine::{self, Depth};
use super::files::archive;
use super::material::{self, Scratch};
use super::target::Target;

const MEMBERS: [&str; 2] = ["epochs/0", "epochs/1"];

pub const EPOCHS: Target = Target {
    run,
    seeds,
    // Numbers have seven bits in each byte.
    words: &[b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", b"\xff\xff\xff\xff\x0f", b"\x80\x80\x04", b"\x80\x20", b"\0"],
};

/// The members of a recording of a crash, with a made-up epoch at each end.
static RECORDING: LazyLock<BTreeMap<String, Vec<u8>>> = LazyLock::new(|| {
    let scratch = Scratch::new();
    let old = scratch.file("old", &material::packed_recording());
    let capture = etmdb_capture::open(&old, &InputOptions::default()).unwrap();
    let (Order::Journal(mut journal), Some(core)) = (capture.order, capture.core) else { panic!("it has no core") };
    let code = journal.entries.iter().rev().find_map(Entry::code).unwrap();
    let (thread, registers) = core.threads[0].clone();
    let last = core.state(code.clone());
    let data = last.areas.iter().rfind(|area| area.writable && area.keep == CoreContents::All).unwrap().range.start.0;
    let page = data..data + 4096;

    let changes = vec![
        Change::Write(data, code.modules()[0].image.bytes.slice(..4100)),
        Change::Zero(page.clone()),
        Change::Forget(page.clone(), Doubt::NotLogged),
        Change::Move(page.clone(), 0x1000),
        Change::Volatile(page.clone(), Doubt::Shared),
        Change::Stable(page.clone()),
    ];
    let delivery =
        Delivery { thread, ordinal: 2, signal: 10, info: Some(vec![10; 128]), registers, changes: changes.clone() };
    let call = Call {
        thread,
        ordinal: 1,
        number: 222,
        arguments: [0; 6],
        is_overlapped: false,
        changes,
        result: data,
        clocks: Default::default(),
    };
    let log = LogState {
        counts: [(thread, 0)].into(),
        calls_in_progress: [(thread, [page.clone()].into())].into(),
        volatile: [(page.clone(), Doubt::Shared)].into(),
        clocks: [(page.start, 1)].into_iter().collect(),
    };
    let read = Box::new(|address: etmdb_core::Address, buffer: &mut [u8]| {
        buffer.fill((address.0 >> 12) as u8 % 2);
        buffer.len()
    });
    let first = ProcessState { read, log: Some(log), ..core.state(code.clone()) };
    let start = [Entry::snapshot(first, 0), Entry::Syscall(Arc::new(call)), Entry::Signal(Arc::new(delivery))];
    journal.entries.splice(..0, start);
    let changed = Some([page].into());
    journal.entries.extend([Entry::edit(), Entry::snapshot(ProcessState { changed, ..core.state(code) }, 0)]);

    let source = CoreSource {
        class: core.class,
        pid: core.pid,
        name: core.name,
        threads: core.threads,
        signal: core.signal,
        signal_info: core.signal_info,
        auxv: core.auxv,
        areas: last.areas,
    };
    let recording = Recording {
        journal,
        source: "a seed".into(),
        pid: source.pid,
        program: capture.programs.into_values().next(),
        thread_names: capture.thread_names,
        libraries: Vec::new(),
        end: capture.end,
        core: Some(source),
        core_memory: Some(CoreMemory::Process(last.read)),
        kept_from_cores: Default::default(),
    };
    let destination = Destination::new(&scratch.path().join("new")).unwrap();
    recording.save(&destination, &mut |_, _| 0, &mut |_| Ok(())).unwrap();
    material::members(File::open(destination.path).unwrap())
});

/// Returns an epoch's member, after `change` has had its index.
fn rewritten(name: &str, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    rewrite_epoch(&RECORDING[name].clone().into(), change).unwrap()
}

/// Opens the recording with the input as an index. That starts with the number of its epoch.
fn run(input: &[u8]) -> bool {
    let name = MEMBERS[usize::from(input.first() == Some(&1))];
    let member = rewritten(name, |index| *index = input.into());
    let members = RECORDING.iter().map(|(name, bytes)| (&**name, &**bytes)).chain([(name, &*member)]);
    let scratch = Scratch::new();
    let file = examine::input(scratch.file("recording", &archive(members.collect())));
    let capture = etmdb_capture::open(&file.path, &InputOptions::default()).expect("no epoch can spoil a recording");
    let Order::Journal(journal) = &capture.order else { panic!("a recording has a journal") };
    for entry in &journal.entries {
        let Entry::Snapshot { state, .. } = entry else { continue };
        for area in state.areas.iter().take(64) {
            for address in [area.range.start, area.range.end - 8] {
                (state.read)(address, &mut [0; 3 << 12]);
            }
        }
    }
    assert!(examine::file(&file, Depth::of(input)), "the path is lost");
    capture.notes.is_empty()
}

fn seeds() -> Vec<Vec<u8>> {
    let index = |name| {
        let mut seed = Vec::new();
        rewritten(name, |index| seed.clone_from(index));
        seed
    };
    MEMBERS.map(index).into()
}

//! A snapshot that reads only the pages which the kernel has seen written is the same as one that reads them all.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, SystemTime};

use etmdb_capture::ProcessState;
use etmdb_core::{Address, StopReason};
use linux_raw_sys::general::UFFD_USER_MODE_ONLY;

use super::{Session, build};
use crate::{Control, Copier, Emulator, ProcessInfo, WriteTracker};

const PAGE: usize = 4096;
const HEAP: usize = 16 << 20;

/// Runs page_changes.c, and calls `look` with its heap's address whenever it has changed something.
fn at_each_change(mut look: impl FnMut(&mut Emulator, Address)) {
    let program = build("page_changes.c", &["-O1", "-static", "-pthread"]);
    let path = program.directory.path().join("data");
    fs::write(&path, vec![b'f'; 4 << 20]).unwrap();
    // A young file is copied and an old one is not, so none may come of age between two copies.
    for file in [&path, &program.path] {
        File::open(file).unwrap().set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
    }
    let mut session = Session::start(&program, &[path.into()]);
    session.warning = Some("The program has forked");
    let (function, pointer) = (session.symbol("look"), session.symbol("heap"));
    session.finish(Some(function), |session, stop| {
        if stop.reason == StopReason::SoftwareBreakpoint {
            let mut heap = [0; 8];
            assert_eq!(session.process.read_memory(pointer, &mut heap), 8);
            look(&mut session.process, Address(u64::from_le_bytes(heap)));
        }
    });
}

/// Copies the process as on a host that cannot track writes.
fn read_all(copier: &mut Copier, process: &mut Emulator) -> ProcessState {
    let tracker = process.qemu.write_tracker.take();
    let (state, _) = copier.copy(process, 0);
    process.qemu.write_tracker = tracker;
    state
}

fn page(state: &ProcessState, address: Address) -> Option<[u8; PAGE]> {
    let mut bytes = [0; PAGE];
    ((state.read)(address, &mut bytes) == PAGE).then_some(bytes)
}

fn assert_same(state: &ProcessState, truth: &ProcessState, round: usize) {
    for area in state.areas.iter().chain(&truth.areas) {
        for address in (area.range.start.0..area.range.end.0).step_by(PAGE).map(Address) {
            assert!(page(state, address) == page(truth, address), "round {round}: {address} in {area:?}");
        }
    }
}

/// Whether the kernel would track this process's own writes.
#[allow(unsafe_code)]
fn can_host_track_writes() -> bool {
    // SAFETY: the call takes no pointer.
    let number = unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | UFFD_USER_MODE_ONLY as i32) };
    // SAFETY: the descriptor is new, and has no other owner.
    let descriptor = (number >= 0).then(|| unsafe { OwnedFd::from_raw_fd(number as i32) });
    descriptor.is_some_and(|descriptor| WriteTracker::adopt(std::process::id(), descriptor.as_raw_fd()).is_some())
}

#[test]
fn no_kind_of_change_is_missed() {
    let (mut quick, mut thorough, mut costs) = (Copier::default(), Copier::default(), Vec::new());
    at_each_change(|process, heap| {
        let round = costs.len();
        if round == 2 {
            process.write_memory(heap + 41 * PAGE as u64, b"debugger").unwrap();
        }
        let (state, _) = quick.copy(process, 0);
        let truth = read_all(&mut thorough, process);
        assert_same(&state, &truth, round);
        assert_eq!(state.changed, truth.changed, "round {round}");
        assert_eq!(page(&state, heap + 41 * PAGE as u64).unwrap().starts_with(b"debugger"), (2..9).contains(&round));
        costs.push((quick.cost, thorough.cost));
    });
    assert_eq!(costs.len(), 32);
    // The second and third rounds each change a page or two.
    for &(quick, thorough) in &costs[1..3] {
        assert!(thorough >= HEAP);
        assert_eq!(quick < thorough - HEAP * 3 / 4, can_host_track_writes(), "{costs:?}");
    }
}

#[test]
fn a_copier_does_not_miss_the_writes_that_another_has_seen() {
    let (mut copiers, mut round) = ([Copier::default(), Copier::default()], 0);
    at_each_change(|process, _| {
        if round < 6 {
            let (state, _) = copiers[round % 2].copy(process, 0);
            assert_same(&state, &read_all(&mut Copier::default(), process), round);
        }
        round += 1;
    });
}

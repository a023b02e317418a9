//! The values that a recording holds: with and without a core, after an exit, damaged, and on a short disk.

use std::fs;
use std::process::Command;
use std::time::{Duration, SystemTime};

use etmdb_capture::system_calls::{Call, Change};
use etmdb_capture::{Entry, InputOptions, Order};
use etmdb_core::Address;

use super::recordings::Place;
use super::{info, run};
use crate::harness::Server;
use crate::support::gdb::Gdb;
use crate::support::{assert_in_order, succeed};

const SECRET: &str = "q7Zk2Xv9Lm4Rt8Wp";

fn place() -> Place {
    let place = Place::new("tests/programs/values/secret.c", &["-static"]);
    fs::write(place.path("secret"), SECRET).unwrap();
    place
}

fn members(place: &Place) -> Vec<String> {
    succeed(Command::new("tar").arg("tf").arg(place.path("out"))).lines().map(String::from).collect()
}

fn assert_secret_is_known(place: &Place) {
    let mut gdb = place.replay();
    gdb.run_all(&["handle SIGUSR1 nostop", "tbreak erase", "reverse-continue"]);
    gdb.expect("print secret", &[SECRET]);
}

#[test]
fn a_recording_has_what_the_program_erased_unless_it_has_no_core() {
    let place = place();
    place.record(&[], &["abort"]);
    assert_secret_is_known(&place);

    for arguments in [&["abort"][..], &[]] {
        place.record(&["--no-core"], arguments);
        // Only epochs are compressed, so a search of the file sees all the rest.
        let members = members(&place);
        assert!(!members.iter().any(|name| name.starts_with("epochs") || name.starts_with("core")), "{members:?}");
        let bytes = fs::read(place.path("out")).unwrap();
        for half in SECRET.as_bytes().chunks(8) {
            let word = u64::from_le_bytes(half.try_into().unwrap());
            for form in [half, word.to_string().as_bytes(), format!("{word:x}").as_bytes()] {
                assert_eq!(memchr::memmem::find(&bytes, form), None);
            }
        }
        let capture = etmdb_capture::open(&place.path("out"), &InputOptions::default()).unwrap();
        let Order::Journal(journal) = capture.order else { panic!("a recording has a journal") };
        assert!(journal.entries.iter().all(|entry| matches!(entry, Entry::Trace(_) | Entry::Stop { .. })));
        assert!(journal.facts.auxv.is_empty());
    }
}

/// Whether a recording has some text: in the file as it is, or in a snapshot or a change once that is unpacked.
fn recording_has(place: &Place, text: &str) -> bool {
    const PAGE: usize = 4096;
    /// Any larger area is only a reservation.
    const LARGEST_AREA: u64 = 64 << 20;
    let is_in = |bytes: &[u8]| memchr::memmem::find(bytes, text.as_bytes()).is_some();
    let is_written = |change: &Change| matches!(change, Change::Write(_, bytes) if is_in(bytes));
    let capture = etmdb_capture::open(&place.path("out"), &InputOptions::default()).unwrap();
    let Order::Journal(journal) = capture.order else { panic!("a recording has a journal") };
    let is_in_entry = |entry: &Entry| match entry {
        Entry::Syscall(call) => call.changes.iter().any(is_written),
        Entry::Signal(delivery) => delivery.changes.iter().any(is_written),
        Entry::Snapshot { state, .. } => {
            let ranges = state.areas.iter().map(|area| area.range.start.0..area.range.end.0);
            let ranges = ranges.filter(|range| range.end - range.start <= LARGEST_AREA);
            ranges.flat_map(|range| range.step_by(PAGE)).any(|start| {
                let mut page = [0; PAGE];
                let length = (state.read)(Address(start), &mut page);
                is_in(&page[..length])
            })
        }
        _ => false,
    };
    journal.entries.iter().any(is_in_entry) || is_in(&fs::read(place.path("out")).unwrap())
}

#[test]
fn a_recording_lacks_what_the_program_keeps_from_cores() {
    const PLAIN: &str = "b3Nc6Hd1Jf5Gs0Ky";
    let place = Place::new("tests/programs/values/dont_dump.c", &["-static", "-O0"]);
    fs::write(place.path("secret"), SECRET).unwrap();
    fs::write(place.path("plain"), PLAIN).unwrap();
    let check = || {
        assert!(recording_has(&place, PLAIN));
        assert!(!recording_has(&place, &SECRET[..8]) && !recording_has(&place, &SECRET[8..]));
        let mut gdb = place.replay();
        gdb.run_all(&["tbreak before_marking", "reverse-continue"]);
        gdb.expect("print plain", &[PLAIN]);
        gdb.expect("print kept != 0", &["= 1\n"]);
        gdb.expect_error("print *kept", &["Cannot access memory"]);
        gdb
    };

    for arguments in [&["abort"][..], &[]] {
        place.record(&[], arguments);
        // Only a replay that has agreed with the next snapshot gives this cause.
        check().expect("eval \"monitor record why %p\", kept", &["is unknown here", "MADV_DONTDUMP"]);
    }

    // Each stop brings a snapshot, and the first is from before the marks.
    let server = Server::start("run", |etmdb| etmdb.current_dir(place.path("")).args(["--emulate", "./program"]));
    let mut live = server.debug();
    live.run_all(&["tbreak before_marking", "continue", "tbreak after_marking", "continue"]);
    live.expect("monitor record save out", &["Saved the history and a core"]);
    check();
    live.run_all(&["tbreak before_marking", "reverse-continue"]);
    live.expect("print kept", &[SECRET]);
}

#[test]
fn an_exit_leaves_a_core_and_is_still_an_exit() {
    let place = place();
    assert_in_order(&place.record(&[], &[]).stderr, &["exited with status 5. Saved the history and a core"]);
    assert_secret_is_known(&place);
    let mut gdb = place.replay();
    gdb.expect("print stage", &["= 3\n"]);
    gdb.expect("continue", &["The process exited with status 5"]);
    gdb.quit();

    let report = run(&[&"report", &"--json", &place.path("out")]).stdout;
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert!(report["exit_status"] == 5 && report["signal"].is_null() && report["fault"].is_null(), "{report}");

    let mut gdb = Gdb::start();
    gdb.run_all(&[&format!("cd {}", place.extract().display()), "file ../program", "core core"]);
    gdb.expect("print stage", &["= 3\n"]);
    gdb.expect("bt", &["_exit", " in exit ("]);
}

#[test]
fn a_short_disk_or_damage_costs_only_the_values_of_an_old_epoch() {
    let place = place();
    let server = Server::start("run", |etmdb| etmdb.current_dir(place.path("")).args(["--emulate", "./program"]));
    let pid = server.child.id().to_string();
    let mut live = server.debug();
    // An edit brings snapshots with it.
    live.run_all(&["tbreak erase", "continue", "set var stage = 7", "tbreak getpid", "continue"]);
    live.run("monitor record save out");
    let whole = fs::read(place.path("out")).unwrap();
    let instructions = info(&[&place.path("out")]).0["instructions"].clone();
    let check = |warning: &str| {
        let (summary, said) = info(&[&place.path("out")]);
        assert_in_order(&said, &[warning]);
        assert_eq!(summary["instructions"], instructions);
        let mut gdb = place.replay();
        gdb.run_all(&["tbreak explicit_bzero", "reverse-continue"]);
        gdb.expect("print secret", &[SECRET]);
        gdb.expect("print stage", &["= 7\n"]);
    };

    let limit = format!("--fsize={}", whole.len() - 1);
    succeed(Command::new("prlimit").args([&limit, "--pid", &pid]));
    live.expect("monitor record save out", &["Saved the history and a core", "room for only the newest"]);
    let members = members(&place);
    assert!(members.contains(&"epochs/1".into()) && !members.contains(&"epochs/0".into()), "{members:?}");
    check("lacks the oldest 1 of");

    let mut damaged = whole;
    let last = damaged.iter().rposition(|&byte| byte != 0).unwrap();
    damaged[last] ^= 1;
    fs::write(place.path("out"), damaged).unwrap();
    check("epochs/0 is cut short or damaged");
}

/// Records mapped.c with a file of this length, which starts with `SECRET` and was written `age` ago.
fn with_mapped_file(length: u64, age: Duration, arguments: &[&str]) -> Place {
    let place = Place::new("tests/programs/values/mapped.c", &["-static", "-O0"]);
    fs::write(place.path("data"), SECRET).unwrap();
    let file = fs::File::options().write(true).open(place.path("data")).unwrap();
    file.set_len(length).unwrap();
    file.set_modified(SystemTime::now() - age).unwrap();
    place.record(&[], arguments);
    place
}

#[test]
fn the_core_of_an_exit_does_not_show_shared_memory_as_zeros() {
    let place = with_mapped_file(8192, Duration::ZERO, &["write"]);
    let mut gdb = Gdb::start();
    gdb.run_all(&[&format!("cd {}", place.extract().display()), "file ../program", "core core"]);
    gdb.expect("print file + 4096", &["\"written\""]);
    gdb.expect_error("print *shared", &["Cannot access memory"]);
}

#[test]
fn a_recording_lacks_the_clean_pages_of_a_huge_mapped_file() {
    const HUGE: u64 = Call::LARGEST_FILE_COPY + 4096;
    // A snapshot copies a young file.
    let place = with_mapped_file(HUGE, Duration::ZERO, &["write"]);
    assert!(!recording_has(&place, SECRET));
    place.replay().expect("print file + 4096", &["\"written\""]);

    // An old one is read as the recording is saved.
    let place = with_mapped_file(HUGE, Duration::from_secs(3600), &[]);
    let capture = etmdb_capture::open(&place.path("out"), &InputOptions::default()).unwrap();
    let Order::Journal(journal) = capture.order else { panic!("a recording has a journal") };
    let Some(Entry::Snapshot { state, .. }) = journal.entries.iter().rfind(|entry| entry.starts_epoch()) else {
        panic!("there is no snapshot")
    };
    let area = state.areas.iter().find(|area| area.range.end - area.range.start == HUGE).unwrap();
    assert_eq!((state.read)(area.range.start, &mut [0]), 0);
}

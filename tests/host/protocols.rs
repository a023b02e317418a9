//! What surrounds the protocols' packets: ports, memory spaces, mixed systems, and the history's view of them.

use std::fs;
use std::path::Path;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tempfile::TempDir;

use crate::cases::{opencsd_ranges, snapshot_of};
use crate::harness::{etmdb, public_data};
use crate::support::{assert_in_order, run, succeed};
use crate::traces::{expected_ranges, merged_ranges};

const SYNC: [u8; 4] = [0xff, 0xff, 0xff, 0x7f];

fn decode(snapshot: &Path, format: &str, options: &[&str]) -> String {
    succeed(etmdb().arg("decode").arg(snapshot).args(["--format", format]).args(options))
}

fn copy_of(snapshot: &Path) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in snapshot.read_dir().unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file()) {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    copy
}

fn edit(file: &Path, change: impl FnOnce(String) -> String) {
    fs::write(file, change(fs::read_to_string(file).unwrap())).unwrap();
}

/// Returns the address of each instruction in a thread's history.
pub fn history_pcs(snapshot: &Path, id: &str) -> Vec<u64> {
    let listing = decode(snapshot, "instructions", &["--trace-id", id]);
    let addresses = listing.lines().filter_map(|line| line.split_once("\t0x")).map(|(_, rest)| &rest[..16]);
    addresses.map(|digits| u64::from_str_radix(digits, 16).unwrap()).collect()
}

#[test]
#[ignore = "needs the public traces"]
fn a_system_of_etmv3_and_ptm_has_a_history_for_each_core() {
    let trace = public_data("traces/TC2");
    let output = run(etmdb().arg("info").arg(&trace));
    assert_in_order(&output.stderr, &["Source ITM_0 is skipped"]);
    assert_in_order(&output.stdout, &["ETMv3, PTM", "cpu_0", "cpu_1", "cpu_2", "cpu_3"]);
    for id in ["0x10", "0x11", "0x12", "0x13"] {
        let mut pcs = history_pcs(&trace, id).into_iter();
        for (start, end, count) in expected_ranges(&trace.join(format!("expected/ETB_0.{id}.gz"))) {
            let run: Vec<u64> = pcs.by_ref().take(count as usize).chain([end]).collect();
            assert!(run[0] == start && run.windows(2).all(|pair| [2, 4].contains(&(pair[1] - pair[0]))), "{run:x?}");
        }
        assert_eq!(pcs.next(), None);
    }
}

#[test]
fn each_instruction_set_is_disassembled_as_itself() {
    let snapshot = snapshot_of("interworking");
    let expected =
        ["1000:\tblx\t#0x1012", "1012:\tpush\t{lr}", "1014:\tblx\t#0x1020", "1024:\tbx\tlr", "1018:\tpop\t{pc}"];
    assert_in_order(&decode(snapshot.path(), "instructions", &[]), &expected);
}

#[test]
#[ignore = "needs the public traces"]
fn thumb_is_disassembled_with_its_it_blocks() {
    let trace = public_data("traces/TC2");
    let listing = decode(&trace, "instructions", &[]);
    assert_in_order(&listing, &["c004f018:\tit\tpl", "c004f01a:\tasrpl.w\tr6, r5, r6", "c004f01e:\torr.w"]);
    assert!(!listing.contains(".inst"));
}

#[test]
fn history_marks_what_a_failed_transaction_rolled_back() {
    let snapshot = snapshot_of("transaction-failure");
    let listing = decode(snapshot.path(), "instructions", &[]);
    let marked = listing.lines().filter(|line| line.ends_with("[rolled back]")).map(|line| &line[..1]);
    assert_eq!(marked.collect::<Vec<_>>(), ["3", "4", "5"]);
    assert_in_order(&listing, &["\n5\t", "[gap: a transaction failed", "\n6\t", "\n13\t"]);
}

#[test]
fn history_leaves_out_what_the_listing_only_guesses() {
    let snapshot = snapshot_of("exception-with-no-handler");
    assert_eq!(history_pcs(snapshot.path(), "0x10"), [0x1000, 0x1100]);
}

#[test]
#[ignore = "needs the public traces"]
fn history_leaves_out_the_guess_in_a_trace_from_arms_model() {
    let trace = public_data("traces/ete_ip");
    assert!(!history_pcs(&trace, "2").contains(&0x1aa948));
}

#[test]
#[ignore = "needs the public traces"]
fn realm_and_root_states_are_named() {
    let trace = public_data("traces/rme_test");
    let listings = ["ETB_1", "ETB_2", "ETB_3"].map(|buffer| decode(&trace, "ranges", &["--buffer", buffer])).concat();
    for state in ["EL3 root", "EL2 realm", "EL1 realm"] {
        assert!(listings.contains(&format!("context: AArch64 {state}\n")), "{state}");
    }
}

#[test]
fn a_dump_serves_only_its_memory_space_and_its_part_of_the_file() {
    let snapshot = snapshot_of("contradiction");
    let with_dumps = |dumps: &str| {
        edit(&snapshot.path().join("cpu.ini"), |text| format!("{}{dumps}", text.split("[dump").next().unwrap()));
        run(etmdb().arg("decode").arg(snapshot.path()).args(["--format", "ranges"]))
    };
    // The trace is of non-secure EL0. Its second address is 0x1100.
    let part = "file=code.bin\naddress=0x1100\noffset=0x100\nlength=4\n";
    let decoy = "file=code.bin\naddress=0x1100\noffset=4\n";
    for (space, other) in [("EL1N", "EL2"), ("N", "S"), ("NP", "EL1R")] {
        let output = with_dumps(&format!("[dump0]\n{part}space={space}\n[dump1]\n{decoy}space={other}\n"));
        assert_eq!(merged_ranges(&output.stdout), [(0x1100, 0x1104, 1)], "{space}");
        let output = with_dumps(&format!("[dump0]\n{part}space={other}\n"));
        assert_eq!(merged_ranges(&output.stdout), [], "{other}");
    }
    let output = with_dumps(&format!("[dump0]\n{decoy}length=4\n"));
    assert_in_order(&output.stdout, &["0x1100 0x1104 1", "no code is available at 0x1104"]);
    assert_in_order(&with_dumps(&format!("[dump0]\n{part}space=EL9\n")).stderr, &["space=EL9", "EL1N"]);
}

#[test]
#[ignore = "needs the public traces"]
fn a_port_with_sync_words_decodes_as_the_buffer_does() {
    let trace = public_data("traces/TC2");
    let expected = expected_ranges(&trace.join("expected/ETB_0.0x11.gz"));
    let (frames, snapshot) = (fs::read(trace.join("cstrace.bin")).unwrap(), copy_of(&trace));
    let listing_of = |bytes: &[u8]| {
        fs::write(snapshot.path().join("cstrace.bin"), bytes).unwrap();
        decode(snapshot.path(), "ranges", &["--trace-id", "0x11"])
    };
    let port = |pause: &[u8]| -> Vec<u8> {
        let groups = frames.chunks(64).zip((1..6).cycle());
        groups.flat_map(|(group, syncs)| [&SYNC.repeat(syncs), &group[..6], pause, &group[6..]].concat()).collect()
    };

    let mut bytes = [[0x12, 0xff, 0x34].as_slice(), &port(&[0xff, 0x7f])].concat();
    assert_eq!(merged_ranges(&listing_of(&bytes)), expected);
    bytes.remove(bytes.len() / 3);
    assert!(listing_of(&bytes).contains("gap: the trace buffer wrapped"));
    assert_eq!(merged_ranges(&listing_of(&[SYNC.as_slice(), &[0xff; 99]].concat())), []);

    let probe: Vec<u8> = port(&[]).chunks(504).flat_map(|block| [block, &[0xa5; 8]].concat()).collect();
    edit(&snapshot.path().join("trace.ini"), |text| text.replace("=coresight", "=dstream_coresight"));
    assert_eq!(merged_ranges(&listing_of(&probe)), expected);
    assert_eq!(opencsd_ranges(snapshot.path(), &["-dstream_format", "-id", "0x11"]), expected);
}

#[test]
#[ignore = "needs the public traces"]
fn damaged_trace_is_never_fatal() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for (name, file) in [("TC2", "cstrace.bin"), ("tc2-ptm-rstk-t32", "PTM_0_2.bin"), ("ete_ip", "session1.bin")] {
        let trace = public_data(&format!("traces/{name}"));
        let (mut bytes, snapshot) = (fs::read(trace.join(file)).unwrap(), copy_of(&trace));
        for _ in 0..20 {
            for _ in 0..bytes.len().div_ceil(300) {
                let index = random.next_u32() as usize % bytes.len();
                bytes[index] = random.next_u32() as u8;
            }
            fs::write(snapshot.path().join(file), &bytes).unwrap();
            decode(snapshot.path(), "calls", &[]);
        }
    }
}

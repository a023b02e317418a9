//! Past values in Debian's own programs and in a Go, a Rust and a musl one, live and from a recording.
//!
//! `scripts/test-real-programs` fetches the programs, runs these tests, and makes a table of what they print.

mod board;
mod checks;
mod clients;
mod run;
mod workloads;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use etmdb_capture::{Capture, InputOptions, Order};
use etmdb_history::{Attribution, Histories};

use self::board::Setting;
use self::checks::{Findings, Past};
use self::run::{Dump, Run, instructions};
use self::workloads::Workload;
use crate::Evidence;

/// The least percentage of register operands that must be known.
const LEAST_SHARE: f64 = 99.5;
/// The same on a board, where its threads take turns, and where they run in parallel.
const LEAST_SHARES_ON_BOARD: (f64, f64) = (99.0, 90.0);
/// About how many instructions a workload takes at its full size.
const FULL_SIZE: u64 = 200_000_000;
/// About how many dumps are taken of a run.
const DUMPS: u64 = 20;

fn examine(name: &str) {
    let sysroot = PathBuf::from(env::var_os("ETMDB_REAL_SYSROOT").expect("use scripts/test-real-programs"));
    let percent = env::var("ETMDB_REAL_PERCENT").map_or(100, |percent| percent.parse().unwrap());
    match env::var("ETMDB_REAL_BOARD") {
        Ok(board) => {
            let record = env::var("ETMDB_REAL_RECORD").unwrap_or_default();
            let setting = Setting { board, record, attaches: env::var_os("ETMDB_REAL_ATTACH").is_some() };
            examine_on_board(name, &sysroot, percent, &setting);
        }
        Err(_) => examine_in_emulator(name, &sysroot, percent),
    }
}

fn examine_on_board(name: &str, sysroot: &Path, percent: usize, setting: &Setting) {
    // The sysroot's files are linked into it, so it must be on their file system.
    let directory = tempfile::tempdir_in(sysroot.parent().unwrap()).unwrap();
    let kept = env::var_os("ETMDB_REAL_KEEP").map_or(directory.path().into(), PathBuf::from);
    let path = kept.join(name).with_extension("etmdb");
    if !path.exists() {
        let workload = Workload::new(name, percent, directory.path(), Ipv4Addr::UNSPECIFIED);
        fs::copy(board::record(workload, sysroot, directory.path(), setting), &path).unwrap();
    }
    let mut capture = etmdb_capture::open(&path, &InputOptions::default()).unwrap();
    let (histories, evidence) = load(&capture);
    let epochs = evidence.snapshots.len() - 1;
    let Findings { operands, unknown, causes, .. } = Past::new("recording", &histories, evidence).examine(&[]);

    let mut journal = histories.journal().clone();
    let dumps = board::hold_back(&mut journal, setting);
    capture.order = Order::Journal(journal);
    let (histories, evidence) = load(&capture);
    let held = Past::new("with fewer snapshots", &histories, evidence).compare_all(&dumps);

    let gaps: usize = histories.iter().map(|(_, history)| history.gaps().count()).sum();
    let (share, unknown) = (operands.percent(), unknown.join("\n"));
    let chief_cause = causes.iter().max_by_key(|(_, count)| **count).map_or("", |(cause, _)| cause);
    println!(
        "| {name} | {:.0} M | {} | {gaps} | {epochs} | {share:.2} | {chief_cause} | {} | {} | {:.1} |",
        instructions(&histories) as f64 / 1e6,
        histories.iter().count(),
        dumps.len(),
        held.registers,
        held.bytes.known as f64 / f64::from(1 << 20),
    );
    let takes_turns = histories.iter().count() == 1 || setting.record.contains("exact");
    let least = if takes_turns { LEAST_SHARES_ON_BOARD.0 } else { LEAST_SHARES_ON_BOARD.1 };
    assert!(share >= least, "{share:.2}% of operands are known. The others are {causes:?}, such as:\n{unknown}");
}

fn examine_in_emulator(name: &str, sysroot: &Path, percent: usize) {
    let directory = tempfile::tempdir().unwrap();
    let workload = Workload::new(name, percent, directory.path(), Ipv4Addr::LOCALHOST);
    let mut run = Run::new(workload, sysroot, directory.path(), FULL_SIZE / 100 * percent as u64 / DUMPS);
    let path = directory.path().join("run.etmdb");
    run.save(&path);

    for (thread, history) in run.histories.iter() {
        assert_eq!(history.lost_before(), [], "thread {thread} has lost its start");
    }
    let evidence = run.evidence();
    // The last snapshot is taken as the process exits.
    let epochs = run.histories.journal().entries.iter().filter(|entry| entry.starts_epoch()).count() - 1;
    // A dump proves nothing where an epoch happens to start.
    run.dumps.retain(|dump| !has_snapshot_at(&evidence, dump));
    let live = Past::new("live", &run.histories, evidence).examine(&run.dumps);
    let saved = examine_recording(&path, &run);

    println!(
        "| {name} | {:.0} M | {epochs} | {} | {:.2} | {:.2} | {:.2} | {:.2} | {:.1} MiB |",
        instructions(&run.histories) as f64 / 1e6,
        live.dumps,
        live.operands.percent(),
        saved.operands.percent(),
        live.bytes.percent(),
        saved.bytes.percent(),
        path.metadata().unwrap().len() as f64 / f64::from(1 << 20),
    );
    for Findings { operands, unknown, bytes, .. } in [live, saved] {
        let (share, unknown) = (operands.percent(), unknown.join("\n"));
        assert!(share >= LEAST_SHARE, "{share:.2}% of operands are known. Among the others are:\n{unknown}");
        // To know nothing would never be wrong.
        assert!(bytes.known > 0, "no byte was compared with a dump");
    }
}

fn has_snapshot_at(evidence: &Evidence, dump: &Dump) -> bool {
    evidence.snapshots.iter().any(|snapshot| {
        dump.state.threads.keys().all(|thread| snapshot.positions.get(thread).map(|at| &at.0) == dump.at.get(thread))
    })
}

fn examine_recording(path: &Path, run: &Run) -> Findings {
    let (histories, evidence) = load(&etmdb_capture::open(path, &InputOptions::default()).unwrap());
    assert_eq!(histories.ends(), run.histories.ends());
    Past::new("recording", &histories, evidence).examine(&run.dumps)
}

fn load(capture: &Capture) -> (Histories, Evidence) {
    let Order::Journal(journal) = &capture.order else { panic!("the recording has no journal") };
    let mut histories = Histories::new(Attribution::ByContext);
    histories.replay(journal);
    let (thread, _) = histories.iter().next().unwrap();
    let evidence = Evidence::of_file(capture, &histories, thread);
    (histories, evidence)
}

macro_rules! programs {
    ($($name:ident)*) => {$(
        #[test]
        #[ignore = "needs the programs that scripts/test-real-programs fetches"]
        fn $name() {
            examine(stringify!($name));
        }
    )*};
}

programs!(jq python3 bash perl gawk sqlite3 git xz redis lighttpd go rust musl queue ring);

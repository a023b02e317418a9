//! Memory that changes behind the trace's back is right or unknown in the past, live and in recordings.
//!
//! tests/programs/values/changes.c has the ways, and writes down the true value at each place that is checked.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use object::{Object, ObjectSymbol};
use tempfile::TempDir;

use crate::harness::{Server, etmdb};
use crate::support;
use crate::support::remote::Remote;

/// What must be known of the changed word, beyond its not being wrong.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Live {
    Known,
    MayBeUnknown,
}

/// What it takes to see the change, in a file that lacks the recorder's list of unstable memory, as a perf.data does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Needs {
    Trace,
    Core,
    Recorder,
}

use self::Live::{Known, MayBeUnknown};
use self::Needs::{Core, Recorder, Trace};

const CONSTANTS: &[(&str, Live, Needs)] = &[
    ("rodata", Known, Trace),
    ("rodata_long_ago", Known, Trace),
    ("rodata_restored", Known, Trace),
    ("rodata_left_writable", Known, Trace),
    ("rodata_by_syscall", Known, Core),
    ("rodata_by_stray_store", Known, Trace),
    ("rodata_by_read", Known, Trace),
    ("rodata_by_thread", Known, Trace),
    ("rodata_mapped_over", Known, Trace),
    ("rodata_mapped_anew", Known, Core),
    ("rodata_discarded", Known, Recorder),
    ("relro", Known, Trace),
    ("patched_code", Known, Core),
    ("generated_code", Known, Trace),
    ("rewritten_library", MayBeUnknown, Recorder),
    ("memory_file", MayBeUnknown, Recorder),
    ("memory_file_on_rodata", MayBeUnknown, Core),
];

const MAPPINGS: &[(&str, Live, Needs)] = &[
    ("file_pwrite", MayBeUnknown, Trace),
    ("file_write", MayBeUnknown, Trace),
    ("file_truncate", MayBeUnknown, Trace),
    ("file_sendfile", MayBeUnknown, Trace),
    ("file_by_child", MayBeUnknown, Trace),
    ("file_by_alias", MayBeUnknown, Trace),
    ("file_writable", MayBeUnknown, Trace),
    ("file_unmapped", MayBeUnknown, Trace),
    ("file_moved", MayBeUnknown, Trace),
    ("old_file", MayBeUnknown, Trace),
    ("memfd", MayBeUnknown, Trace),
    ("shared_file", MayBeUnknown, Trace),
    ("shared_alias", MayBeUnknown, Trace),
    ("shared_moved", MayBeUnknown, Trace),
    ("shared_unmapped", MayBeUnknown, Trace),
    ("shared_with_child", MayBeUnknown, Trace),
    ("shared_then_private", MayBeUnknown, Trace),
    ("system_v", MayBeUnknown, Trace),
];

const KERNEL: &[(&str, Live, Needs)] = &[
    ("read_in_thread", MayBeUnknown, Trace),
    ("readv_in_thread", MayBeUnknown, Trace),
    ("cleared_by_set_tid_address", MayBeUnknown, Trace),
    ("cleared_by_clone", MayBeUnknown, Trace),
    ("rseq_area", MayBeUnknown, Trace),
    ("by_read", Known, Trace),
    ("by_ioctl", Known, Trace),
    ("by_getsockopt", Known, Trace),
    ("by_recvmsg", Known, Trace),
    ("by_wait", Known, Trace),
    ("by_clock", Known, Trace),
    ("by_poll", Known, Trace),
    ("by_futex", Known, Trace),
    ("by_discard", Known, Trace),
    ("by_mapping_over", Known, Trace),
    ("by_moving_over", MayBeUnknown, Trace),
    ("by_brk", Known, Trace),
    ("by_signal_frame", MayBeUnknown, Trace),
];

const STORES: &[(&str, Live, Needs)] = &[
    ("by_plain_store", Known, Trace),
    ("by_stray_store", Known, Trace),
    ("by_tagged_pointer", Known, Trace),
    ("by_zeroing_a_line", Known, Trace),
    ("by_handler", MayBeUnknown, Trace),
    ("by_thread", Known, Trace),
    ("saved_x19", Known, Trace),
    ("saved_x29", Known, Trace),
    ("saved_x30", Known, Trace),
    ("restored_x19", Known, Trace),
    ("stack_in_data", Known, Trace),
];

#[test]
fn constants_and_code_that_change() {
    check_all(CONSTANTS, &[]);
}

#[test]
fn mappings_of_files_and_shared_memory() {
    check_all(MAPPINGS, &[]);
}

#[test]
fn what_the_kernel_writes() {
    check_all(KERNEL, &[]);
}

#[test]
fn stray_stores() {
    check_all(STORES, &[]);
}

#[test]
fn variables_in_a_segment_that_is_code_too() {
    check_all(&STORES[..2], &["-DCODE_AMONG_DATA"]);
}

fn check_all(ways: &[(&str, Live, Needs)], flags: &[&str]) {
    let mut bench = Bench::new(flags);
    for &(way, live, needs) in ways {
        let server = bench.run(way);
        let known = bench.check(&server, way, "live");
        drop(server);
        if live == Known && !known {
            bench.faults.push(format!("{way}, live: the word is not always known"));
        }
        for (options, evidence) in [(&[][..], Core), (&["--no-core"], Trace)] {
            let recording = bench.record(way, options);
            bench.check(&Server::replay(&recording), way, &format!("recorded with {options:?}"));
            if needs <= evidence {
                remove_unstable_memory(&recording);
                bench.check(&Server::replay(&recording), way, &format!("recorded with {options:?}, less the list"));
            }
        }
    }
    assert!(bench.faults.is_empty(), "{}", bench.faults.join("\n"));
}

/// Renames the field in the manifest, so that it is not read.
fn remove_unstable_memory(recording: &Path) {
    let mut bytes = fs::read(recording).unwrap();
    let start = bytes.windows(11).position(|name| name == b"\"unstable\":").unwrap();
    bytes[start + 1] = b'_';
    fs::write(recording, bytes).unwrap();
}

struct Bench {
    directory: TempDir,
    program: PathBuf,
    /// The address of `here`, which the program calls with the word's address and value.
    here: u64,
    faults: Vec<String>,
}

impl Bench {
    fn new(flags: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let program = directory.path().join("program");
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs/values/changes.c");
        let mut compiler = Command::new("aarch64-linux-gnu-gcc");
        support::succeed(
            compiler.args(["-O1", "-w", "-static", "-pthread", "-o"]).arg(&program).arg(source).args(flags),
        );
        let bytes = fs::read(&program).unwrap();
        let here = object::File::parse(&*bytes).unwrap().symbol_by_name("here").unwrap().address();
        Self { directory, program, here, faults: Vec::new() }
    }

    /// Makes the files that were there long before the program started, and adds the program to a command.
    fn prepare<'a>(&self, command: &'a mut Command, way: &str) -> &'a mut Command {
        let long_ago = SystemTime::now() - Duration::from_secs(3600);
        for (name, bytes) in [("library", fs::read(&self.program).unwrap()), ("old", vec![0x11; 8])] {
            let path = self.directory.path().join(name);
            fs::write(&path, bytes).unwrap();
            File::open(path).unwrap().set_modified(long_ago).unwrap();
        }
        command.current_dir(&self.directory).args(["--emulate", "--"]).arg(&self.program).arg(way)
    }

    fn run(&self, way: &str) -> Server {
        Server::start("run", |command| self.prepare(command, way))
    }

    fn record(&self, way: &str, options: &[&str]) -> PathBuf {
        let recording = self.directory.path().join("recording");
        support::run(self.prepare(etmdb().args(["record", "-o"]).arg(&recording).args(options), way));
        recording
    }

    /// Runs to the crash at the end, and goes back through each look. Returns whether the word was known at all of
    /// them.
    fn check(&mut self, server: &Server, way: &str, how: &str) -> bool {
        let mut remote = Remote::connect(server.port);
        let mut stop = remote.ask("?");
        if how == "live" {
            // All signals but SIGSEGV go to the program.
            assert_eq!(remote.ask("QPassSignals:14;1e"), "OK");
            stop = remote.ask("vCont;c");
            assert!(stop.contains("T0b"), "{way}: {stop}");
        }
        let truth = fs::read(self.directory.path().join("truth")).unwrap();
        let looks: Vec<(u64, &[u8])> =
            truth.chunks(16).map(|look| (u64::from_le_bytes(look[..8].try_into().unwrap()), &look[8..])).collect();
        assert!(looks.windows(2).any(|pair| pair[0].1 != pair[1].1), "{way} changes nothing: {stop}");

        assert_eq!(remote.ask(&format!("Z0,{:x},4", self.here)), "OK");
        let mut is_always_known = true;
        for (number, &(address, bytes)) in looks.iter().enumerate().rev() {
            let mut stop = remote.ask("bc");
            while stop.contains("library:") {
                stop = remote.ask("bc");
            }
            assert!(stop.contains("swbreak"), "{way}, {how}: {stop}");
            // A read of a line tells the server that this client has a stack cache, as GDB does.
            remote.ask(&format!("m{:x},40", self.here & !63));
            remote.ask(&format!("m{:x},4", self.here));

            let expected: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            let mut found = vec![("x1".to_string(), remote.ask("p1"), &expected[..])];
            for offset in 0..8 {
                let byte = remote.ask(&format!("m{:x},1", address + offset));
                found.push((format!("byte {offset}"), byte, &expected[2 * offset as usize..][..2]));
            }
            for (what, found, expected) in found {
                if found.starts_with(['E', 'x']) {
                    is_always_known = false;
                } else if found != expected {
                    self.faults.push(format!("{way}, {how}, look {number}: {what} is {found}, not {expected}"));
                }
            }
        }
        is_always_known
    }
}

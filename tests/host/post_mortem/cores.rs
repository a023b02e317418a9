//! A core as the end of history.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{Arguments, info, refusal, run, survives_damage};
use crate::harness::{Server, samples};
use crate::support::gdb::Gdb;
use crate::support::{assert_in_order, succeed};

/// The offsets in ledger.core of the contents of its NT_PRSTATUS and NT_PRPSINFO notes.
const PRSTATUS: usize = 0x238 + 20;
const PRPSINFO: usize = PRSTATUS + 0x188 + 20;

fn replay(samples: &Path, core: &Path) -> Server {
    let data = samples.join("ledger.perf.data");
    Server::start("replay", |etmdb| etmdb.arg(data).arg("--sysroot").arg(samples).arg("--core").arg(core))
}

#[test]
fn gdb_goes_back_from_the_ledger_crash_to_main() {
    let samples = samples();
    let mut gdb = replay(&samples, &samples.join("ledger.core")).debug();
    let crash = "Program received signal SIGSEGV, Segmentation fault.\n0x0000796164696c6f in ?? ()";
    assert_in_order(&gdb.load_script(), &["Thread 156 received SIGSEGV"]);
    gdb.expect(
        "bt",
        &[
            "#1  0x000000000040088c in settle (account=0xfffff25fd130) at ./ledger.c:34",
            "#2  0x0000000000400938 in main () at ./ledger.c:47",
        ],
    );
    gdb.expect("print/x $_siginfo._sifields._sigfault.si_addr", &["= 0x796164696c6f"]);
    gdb.expect("continue", &[crash]);

    gdb.run("reverse-stepi");
    gdb.expect("bt", &["#0  0x0000000000400888 in settle (", "#1  0x0000000000400938 in main () at ./ledger.c:47"]);
    // GDB 13 stops at each statement of a line, and GDB 16 once.
    while gdb.run("frame").contains("ledger.c:34\n") {
        gdb.run("reverse-next");
    }
    gdb.expect("frame", &["settle (", "ledger.c:33\n33\t"]);
    gdb.expect_error("print account->balance", &["Cannot access memory"]);
    gdb.expect("reverse-finish", &["0x0000000000400934 in main () at ./ledger.c:47"]);

    gdb.expect("continue", &["No more reverse-execution history"]);
    gdb.expect("continue", &[crash]);
    gdb.expect("frame 2", &[" in main ("]);
    gdb.expect("print accounts[2].name", &["= \"summer h\""]);
    gdb.expect_error("set var accounts[2].balance = 0", &["Cannot access memory"]);
    gdb.expect("print accounts[2].balance", &["= 1735\n"]);
}

#[test]
fn registers_and_memory_equal_gdbs_own_reading_of_the_core() {
    let samples = samples();
    let mut replayed = replay(&samples, &samples.join("ledger.core")).debug();
    let mut plain = Gdb::start();
    // GDB's versions differ in how `core` takes a path with spaces, and agree on `cd`.
    plain.run_all(&[&format!("cd {}", samples.display()), "file opt/ledger", "core ledger.core"]);

    let registers = |gdb: &mut Gdb| {
        let answer = gdb.run("info registers");
        // Flags are spelt out differently, and only the core has a place for tpidr2.
        let lines = answer.lines().filter(|line| !line.starts_with("fp") && !line.starts_with("tpidr2"));
        lines.map(|line| line.split('[').next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let expected = registers(&mut plain);
    assert!(expected.len() >= 34);
    assert_eq!(registers(&mut replayed), expected);
    for command in ["p/x $fpsr", "p/x $fpcr", "p/x $tpidr", "p $v0.q", "p $v31.q", "x/8i settle"] {
        assert_eq!(replayed.run(command), plain.run(command));
    }

    // This reads to the top of the stack, where both must refuse to go on.
    let stack = plain.expect_error("x/512gx $sp", &["Cannot access memory at address 0xfffff25fe000"]);
    assert!(stack.lines().count() > 240);
    assert_eq!(replayed.expect_error("x/512gx $sp", &[]), stack);
}

#[test]
fn cores_open_as_systemd_coredump_compresses_them() {
    let (samples, directory) = (samples(), tempfile::tempdir().unwrap());
    for compressor in ["zstd", "xz", "lz4"] {
        let packed = directory.path().join(compressor);
        let mut shell = Command::new("sh");
        succeed(shell.args(["-c", r#""$0" -c <"$1" >"$2""#, compressor]).arg(samples.join("ledger.core")).arg(&packed));
        let mut gdb = replay(&samples, &packed).debug();
        gdb.expect("frame 2", &[" in main ("]);
        gdb.expect("print accounts[2].name", &["= \"summer h\""]);
    }
}

#[test]
fn a_core_of_another_run_is_refused() {
    let samples = samples();
    let (original, core) = (fs::read(samples.join("ledger.core")).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let refusal_of = |data: &str, changes: &[(usize, u32)]| {
        let mut bytes = original.clone();
        for &(at, value) in changes {
            bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
        }
        fs::write(core.path(), bytes).unwrap();
        let message = refusal(&[&samples.join(data), &"--sysroot", &samples, &"--core", &core.path()]);
        assert!(message.contains("does not belong to this trace"), "{message}");
        message
    };
    assert!(refusal_of("workers.perf.data", &[]).contains("it is of process 156 (ledger), and the trace is of 161"));
    // This trace is of the same program and the same crash, with the process number used again.
    assert!(
        refusal_of("ledger-zstd.perf.data", &[(PRSTATUS + 32, 164), (PRPSINFO + 24, 164)]).contains("its vDSO is at")
    );
    assert!(
        refusal_of("ledger.perf.data", &[(PRSTATUS + 112 + 32 * 8, 0x1234)])
            .contains("its trace ends at 0x796164696c6c")
    );
    let build_id = original.windows(4).position(|bytes| bytes == [0xf8, 0xdf, 0x6d, 0x54]).unwrap();
    assert!(refusal_of("ledger.perf.data", &[(build_id, 0)]).contains("its program has build ID 00000000"));

    let not_a_core = refusal(&[&samples.join("ledger.perf.data"), &"--core", &samples.join("opt/ledger")]);
    assert!(not_a_core.contains("not a little-endian ELF core"), "{not_a_core}");
}

#[test]
fn a_cut_or_damaged_core_never_panics() {
    let samples = samples();
    let (bytes, cut) = (fs::read(samples.join("ledger.core")).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let input: Arguments<'_> = &[&samples.join("ledger.perf.data"), &"--sysroot", &samples, &"--core"];
    fs::write(cut.path(), &bytes[..0x3_0000]).unwrap();
    assert!(info(&[input, &[&cut.path()]].concat()).1.contains("The core is cut short by 151552 bytes"));
    survives_damage(&bytes, (0..0x700).step_by(13), |core| run(&[&[&"info" as _], input, &[&core]].concat()));
}

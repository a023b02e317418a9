//! Options, bad input, and clients that are not GDB.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Stdio;

use tempfile::TempDir;

use crate::access::{assert_gdb_steps_back, replay};
use crate::cases::{snapshot_of, write_snapshot};
use crate::harness::{Server, etmdb, public_data, samples};
use crate::support::{self, assert_in_order, run, succeed};

fn ranges(snapshot: &Path) -> String {
    succeed(etmdb().arg("decode").arg(snapshot).args(["--format", "ranges"]))
}

#[track_caller]
fn assert_mistake(arguments: &[&str], code: i32, message: &str) {
    let output = run(etmdb().args(arguments));
    assert_eq!(output.status.code(), Some(code), "{arguments:?}: {}", output.stderr);
    assert_in_order(&output.stderr, &[message]);
}

#[test]
fn mistakes_get_their_exit_code_and_a_way_forward() {
    let (trace, text) = (samples().join("ledger.perf.data"), samples().join("ledger.c"));
    let (trace, text) = (trace.to_str().unwrap(), text.to_str().unwrap());
    assert_mistake(&["info", "/nonexistent"], 1, "cannot open /nonexistent");
    assert_mistake(&["info", text], 1, "snapshot directory");
    assert_mistake(&["info", trace, "--elf", text], 1, "not a usable ELF file");
    assert_mistake(&["info", trace, "--elf", "file@here"], 2, "such as 0x400000");
    assert_mistake(&["replay", trace, "--listen", "nowhere"], 2, "such as :1234");
    assert_mistake(&["run", "--buffer-size", "big", "--", "true"], 2, "64K");
}

#[test]
#[ignore = "needs the public traces"]
fn a_wrong_choice_within_a_snapshot_gets_the_right_ones() {
    let juno = public_data("traces/juno_r1_1");
    let library = public_data("traces/juno-uname-002/ld-2.21.bin");
    let (juno, library) = (juno.to_str().unwrap(), library.to_str().unwrap());
    assert_mistake(&["info", juno, "--buffer", "ETB_9"], 1, "it has ETB_0, ETB_1");
    assert_mistake(&["info", juno, "--trace-id", "0x33"], 1, "there are 0x10, 0x11");
    let tc2 = public_data("traces/TC2");
    assert_mistake(&["info", tc2.to_str().unwrap(), "--thread", "5"], 1, "there are 1 (cpu_0, trace ID 0x10), 2 ");
    assert_mistake(&["info", juno, "--elf", library], 1, "@ADDRESS");
}

#[test]
fn a_snapshot_saved_on_windows_reads_the_same() {
    let snapshot = snapshot_of("exceptions");
    let expected = ranges(snapshot.path());
    fs::create_dir(snapshot.path().join("Données")).unwrap();
    fs::rename(snapshot.path().join("code.bin"), snapshot.path().join("Données/code.bin")).unwrap();
    for name in ["snapshot.ini", "cpu.ini", "etm.ini", "trace.ini"] {
        let path = snapshot.path().join(name);
        let text =
            fs::read_to_string(&path).unwrap().to_uppercase().replace("CODE.BIN", "Données\\code.bin ; the image");
        let text =
            text.replace('=', " = ").replace("TRCIDR0", "  trcidr0(id:0x78)").replace('\n', "\r\n  ; a note\r\n");
        let text = if name == "etm.ini" { text.replace("\r\n", "\r") } else { text };
        fs::write(path, format!("\u{feff}{text}")).unwrap();
    }
    assert_eq!(ranges(snapshot.path()), expected);

    let path = snapshot.path().join("etm.ini");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("0X488", "488h")).unwrap();
    assert_in_order(
        &run(etmdb().arg("info").arg(snapshot.path())).stderr,
        &["etm.ini", "TRCIDR2=488h is not a number"],
    );
}

#[test]
fn elf_gives_code_symbols_and_lines_and_is_the_program() {
    let ledger = samples().join("opt/ledger");
    // The trace starts at settle, 0x400848, and takes its first call.
    let start = [[0; 11].as_slice(), &[0x80, 1, 0, 4, 0x85, 0x12, 0x04, 0x40, 0, 0, 0, 0, 0, 0x30, 0xf7]].concat();
    let snapshot = TempDir::new().unwrap();
    write_snapshot(snapshot.path(), &start, &[]);
    let listing =
        succeed(etmdb().arg("decode").arg(snapshot.path()).args(["--format", "instructions", "--elf"]).arg(&ledger));
    assert_in_order(
        &listing,
        &["ledger.c:32\n1\t0x0000000000400848 <settle+0>:\tstp\tx29, x30", "ledger.c:33\n", "7\t", "bl\t#0x40076c\n"],
    );

    let mut gdb = Server::start("replay", |command| command.arg(snapshot.path()).arg("--elf").arg(&ledger)).debug();
    gdb.expect("bt", &["#0  interest (", "#1  0x0000000000400864 in settle ("]);
    gdb.expect("reverse-stepi", &["0x0000000000400860 in settle (", "ledger.c:33\n"]);
    // GDB 13 goes to the start of this line, and GDB 16 to the line before.
    gdb.run("reverse-step");
    gdb.expect("print $pc >= 0x400848 && $pc < 0x400860", &["= 1\n"]);
}

#[test]
fn names_from_a_file_cannot_drive_the_terminal() {
    let snapshot = snapshot_of("missing-code");
    for name in ["cpu.ini", "trace.ini"] {
        let path = snapshot.path().join(name);
        fs::write(
            &path,
            fs::read_to_string(&path).unwrap().replace("cpu", "c\x1b[2Jpu")
                + "\n[dump2]\nfile=\x1b]0;x\naddress=0x7f0000\nlength=8\n",
        )
        .unwrap();
    }
    for command in [&["info"][..], &["decode"], &["decode", "--format", "ranges"]] {
        let output = run(etmdb().args(command).arg(snapshot.path()));
        let text = output.stdout + &output.stderr;
        assert!(text.contains("\\u{1b}") && !text.contains('\x1b'), "{text:?}");
    }
}

#[test]
fn decode_ends_quietly_when_its_reader_does() {
    // The listing is many times what a pipe holds.
    let mut decode = etmdb();
    decode.args(["decode", "ledger.perf.data", "--sysroot", ".", "--format", "instructions"]).current_dir(samples());
    let mut child = decode.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    assert!(support::wait(&mut child).unwrap().success());
    assert_eq!(std::io::read_to_string(child.stderr.take().unwrap()).unwrap(), "");
}

#[test]
fn the_server_says_how_to_connect_and_outlasts_garbage() {
    let mut server = replay();
    let port = server.port;
    assert_in_order(
        &server.log(),
        &[&format!("target remote :{port}"), &format!("ssh -L {port}:localhost:{port} "), "etmdb gdb-script"],
    );
    for garbage in
        [&b"GET / HTTP/1.1\r\n\r\n"[..], b"$m#6d", b"$mffffffffffffffff,ffff#31", b"$vCont;s#b8", b"$Hg-1#0d"]
    {
        TcpStream::connect(("127.0.0.1", port)).unwrap().write_all(garbage).unwrap();
    }
    assert_gdb_steps_back(&server);
    assert!(support::wait(&mut server.child).unwrap().success());
}

#[test]
#[cfg(not(target_arch = "aarch64"))]
fn doctor_on_another_architecture_names_the_emulator() {
    let output = run(etmdb().arg("doctor"));
    assert_eq!(output.status.code(), Some(1));
    assert_in_order(&output.stdout, &["not an Arm machine", "emulator"]);
    let report: serde_json::Value = serde_json::from_str(&run(etmdb().args(["doctor", "--json"])).stdout).unwrap();
    assert_eq!((&report["works"], &report["cpus"]), (&false.into(), &serde_json::json!([])));
}

#[test]
fn doctor_saves_its_findings_over_nothing_but_its_own_kind() {
    let directory = tempfile::TempDir::new().unwrap();
    let (report, other) = (directory.path().join("a report"), directory.path().join("other"));
    for _ in 0..2 {
        let output = run(etmdb().args(["doctor", "--save"]).arg(&report));
        assert!(output.stderr.contains("Saved the findings"), "{}", output.stderr);
    }
    let refusal = run(etmdb().arg("info").arg(&report)).stderr;
    assert!(refusal.contains("Unpack it with `tar -xf`"), "{refusal}");
    let refusal = run(etmdb().args(["record", "-o"]).arg(&report).arg("true")).stderr;
    assert!(refusal.contains("would replace a file that is not a recording"), "{refusal}");

    let packed = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/settings-v1.etmdb.xz");
    let mut recording = Vec::new();
    std::io::copy(&mut lzma_rust2::XzReader::new(std::fs::File::open(packed).unwrap(), false), &mut recording).unwrap();
    for content in [b"notes".to_vec(), recording] {
        std::fs::write(&other, &content).unwrap();
        let output = run(etmdb().args(["doctor", "--save"]).arg(&other));
        assert_eq!((output.status.code(), output.stdout.as_str()), (Some(1), ""));
        assert!(output.stderr.contains("not a report of etmdb doctor"), "{}", output.stderr);
        assert!(std::fs::read(&other).unwrap() == content);
    }
}

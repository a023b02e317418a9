//! Who can reach a server, and what they can have of it.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use crate::cross::Program;
use crate::harness::{Server, etmdb, samples};
use crate::support::gdb::{Gdb, target_remote};
use crate::support::remote::{Remote, frame, hex};
use crate::support::{self, assert_in_order};

/// Serves the ledger sample, without its core.
pub fn replay() -> Server {
    Server::start("replay", |command| command.arg(samples().join("ledger.perf.data")).arg("--sysroot").arg(samples()))
}

/// Asserts that a new GDB is let into a [`replay`], and starts at the end of its history.
#[track_caller]
pub fn assert_gdb_steps_back(server: &Server) {
    let mut gdb = server.connect();
    gdb.expect("reverse-stepi", &["0x0000000000400888 in settle ("]);
    gdb.expect("x/i $pc", &["=> 0x400888 <settle+64>:\tblr\tx1"]);
}

fn peak_kilobytes(server: &Server) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn idle_and_noisy_connections_do_not_keep_gdb_out() {
    let mut server = replay();
    let mut others: Vec<_> = (0..100).map(|_| Remote::open(server.port)).collect();
    for noise in [&b"\x03\x03--++"[..], b"$qSupported", b"$g#00", &[0xff; 100_000], frame("?").as_bytes()] {
        others.push(Remote::open(server.port));
        others.last_mut().unwrap().send(noise);
    }
    assert_in_order(&others.last_mut().unwrap().receive().unwrap(), &["T05"]);
    assert_gdb_steps_back(&server);
    assert!(support::wait(&mut server.child).unwrap().success());
}

#[test]
fn a_second_client_is_turned_away_and_changes_nothing() {
    let server = replay();
    let mut first = Remote::connect(server.port);
    assert_in_order(&first.ask("bs"), &["T05"]);
    let registers = first.ask("g");

    Gdb::start().expect_error(&target_remote(server.port), &["another debugger is connected"]);
    assert_in_order(&Remote::open(server.port).ask("k"), &["another debugger is connected"]);
    assert_eq!(first.ask("g"), registers);
    drop(first);
    assert_gdb_steps_back(&server);
}

#[test]
fn allow_user_is_refused_where_it_would_mislead() {
    let refusal = |options: &[&str]| {
        let output = support::run(etmdb().arg("replay").args(options).arg(samples().join("ledger.perf.data")));
        assert!(!output.status.success());
        output.stderr
    };
    assert_in_order(&refusal(&["--allow-user", "no such user"]), &["this machine has no such user"]);
    assert_in_order(&refusal(&["--allow-user", "root", "--stdio"]), &["cannot be used with"]);
    assert_in_order(&refusal(&["--allow-user", "root", "--listen", "0.0.0.0:0"]), &["cannot keep anyone out"]);
}

#[test]
fn packets_that_a_browser_posts_are_not_obeyed() {
    let server = replay();
    let mut browser = Remote::open(server.port);
    browser.send(format!("POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\n{}", frame("k")).as_bytes());
    assert_eq!(browser.receive(), None);
    assert_gdb_steps_back(&server);
}

#[test]
fn malformed_packets_end_no_more_than_their_connection() {
    let server = replay();
    let huge = "ffffffffffffffff";
    let verbs = [
        "m",
        "M",
        "X",
        "p",
        "P",
        "G",
        "Hg",
        "Hc",
        "T",
        "Z0,",
        "Z2,",
        "z2,",
        "vCont;r",
        "vCont;C",
        "D;",
        "vAttach;",
        "qRcmd,",
        "qGetTLSAddr:1,",
        "vFile:pread:3,",
        "vFile:open:",
        "qXfer:threads:read::",
        "qXfer:auxv:read::",
        "QPassSignals:",
    ];
    for verb in verbs {
        for arguments in ["z", ",", "-1", "é,é", &format!("{huge},{huge}"), &format!("0,{huge}"), &huge.repeat(9)] {
            let mut remote = Remote::connect(server.port);
            remote.send([frame(&format!("{verb}{arguments}")), frame("bc")].concat().as_bytes());
            remote.receive();
        }
    }
    assert_gdb_steps_back(&server);
}

#[test]
fn neither_a_huge_packet_nor_a_request_for_a_huge_reply_takes_memory() {
    let server = Program::build("relay.c", &["-static", "-pthread"]).serve();
    let mut remote = Remote::connect(server.port);
    let before = peak_kilobytes(&server);
    let endless = [&b"$m"[..], &vec![b'0'; 32 << 20]].concat();
    TcpStream::connect(("127.0.0.1", server.port)).unwrap().write_all(&endless).unwrap();
    remote.send(&endless);

    let reply = remote.ask("m400000,ffffffffff");
    assert!(reply.starts_with("7f454c46") && reply.len() <= 64 << 10, "{} bytes", reply.len());
    assert!(peak_kilobytes(&server) < before + (8 << 10));
}

#[test]
fn a_replay_serves_its_images_read_only_and_no_other_file() {
    let program = Program::build("relay.c", &["-static", "-pthread"]);
    let (recording, secret) = (program.directory.path().join("saved"), program.directory.path().join("secret"));
    fs::write(&secret, "secret").unwrap();
    support::succeed(etmdb().args(["record", "--emulate", "-o"]).arg(&recording).arg("--").arg(&program.path));
    let server = Server::replay(&recording);
    let mut remote = Remote::connect(server.port);
    let mut open =
        |path: &Path, flags: u32| remote.ask(&format!("vFile:open:{},{flags:x},0", hex(path.to_str().unwrap())));

    assert_eq!(open(&program.path, 0), "F03");
    let by_way_of_image = program.path.join("../secret");
    for path in [&secret, &recording, &by_way_of_image, Path::new("/proc/self/environ"), Path::new("/proc/self/exe")] {
        assert_in_order(&open(path, 0), &["F-1,"]);
    }
    // These are GDB's O_WRONLY, O_RDWR, O_CREAT and O_TRUNC.
    for flags in [1, 2, 0x200, 0x400] {
        assert_in_order(&open(&program.path, flags), &["F-1,"]);
    }
    assert_in_order(&remote.ask("vFile:pread:3,4,0"), &[";\x7fELF"]);
    let name = hex(secret.to_str().unwrap());
    for request in ["vFile:pwrite:3,0,x".into(), format!("vFile:unlink:{name}")] {
        assert_eq!(remote.ask(&request), "");
    }
    assert_in_order(&remote.ask(&format!("vFile:readlink:{}", hex("/proc/self/cwd"))), &["F-1,"]);
    assert!(remote.ask(&format!("vRun;{}", hex(program.path.to_str().unwrap()))).starts_with('E'));
    assert_in_order(&remote.monitor(&format!("record save {}", secret.display())), &["no live recording", "E01"]);
    assert_eq!(fs::read(secret).unwrap(), b"secret");
}

fn sources(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let files = entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The compiler refuses `unsafe` wherever it is not allowed by name, and clippy wants a reason for each use.
#[test]
fn unsafe_code_is_allowed_only_where_the_system_or_compiled_code_is_called_or_memory_mapped() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manifest = fs::read_to_string(root.join("Cargo.toml")).unwrap();
    assert_in_order(&manifest, &["unsafe_code = \"deny\"", "undocumented_unsafe_blocks = \"warn\""]);
    let mut files = ["src", "crates", "gdbstub_target"].map(|name| sources(&root.join(name))).concat();
    files.retain(|path| fs::read_to_string(path).unwrap().replace("forbid(unsafe_code)", "").contains("unsafe_code"));
    files.sort();
    let allowed = [
        "crates/image/src/file.rs",
        "crates/live/src/board/perf.rs",
        "crates/live/src/board/sys.rs",
        "crates/live/src/board/system_registers.rs",
        "crates/live/src/board/trace/event/ring.rs",
        "crates/live/src/emulator/channel.rs",
        "crates/live/src/emulator/qemu.rs",
        "crates/live/src/emulator/tests/written_pages.rs",
        "crates/live/src/kernel_log/clocks.rs",
        "crates/live/src/kernel_log/file_copies.rs",
        "crates/live/src/maps.rs",
        "crates/live/src/states/write_tracker.rs",
        "crates/values/src/forward/native/mod.rs",
    ];
    assert_eq!(files, allowed.map(|name| root.join(name)));
}

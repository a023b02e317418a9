//! The `.ini` files of a snapshot as people edit and save them, and past their limits.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::cases::write_snapshot;
use crate::harness::etmdb;
use crate::support::{Output, assert_in_order, run};

const RANGE: &str = "0x1000 0x1008 2\n";

/// Returns a snapshot whose code is a NOP and a return at 0x1000.
fn snapshot() -> TempDir {
    let directory = TempDir::new().unwrap();
    let trace = [[0; 11].as_slice(), &[0x80, 1, 0, 4, 0x85, 0, 8, 0, 0, 0, 0, 0, 0, 0x30, 0xf7]].concat();
    write_snapshot(directory.path(), &trace, &[]);
    fs::write(directory.path().join("code.bin"), 0xd65f_03c0_d503_201f_u64.to_le_bytes()).unwrap();
    directory
}

fn decode(snapshot: &Path, options: &[&str]) -> Output {
    run(etmdb().arg("decode").arg(snapshot).args(["--format", "ranges"]).args(options))
}

fn edit(snapshot: &Path, file: &str, old: &str, new: impl AsRef<[u8]>) {
    let text = fs::read_to_string(snapshot.join(file)).unwrap();
    let (before, after) = text.split_once(old).unwrap();
    fs::write(snapshot.join(file), [before.as_bytes(), new.as_ref(), after.as_bytes()].concat()).unwrap();
}

fn edited(file: &str, old: &str, new: impl AsRef<[u8]>) -> Output {
    let snapshot = snapshot();
    edit(snapshot.path(), file, old, new);
    decode(snapshot.path(), &[])
}

#[track_caller]
fn assert_clean(output: &Output) {
    assert!(output.stdout.contains(RANGE) && output.stderr.is_empty(), "{}{}", output.stdout, output.stderr);
}

#[track_caller]
fn assert_refused(output: &Output, message: &[&str]) {
    assert_eq!(output.status.code(), Some(1), "{}{}", output.stdout, output.stderr);
    assert_in_order(&output.stderr, message);
}

#[test]
fn harmless_edits_change_nothing() {
    let edits: [(&str, &str, &[u8]); 12] = [
        ("cpu.ini", "[dump]\n", b"; CR\r  ; indented\r\n  [dump] \rempty=\r\n"),
        ("cpu.ini", "[dump]\n", b"[dump]\nnote=a=b ; in C:\\traces\\\n"),
        ("etm.ini", "TRCIDR0=", b"TRCIDR0(id:0x78,size:32) = "),
        ("etm.ini", "TRCIDR2=", b"TRCIDR2(0x7a)="),
        ("snapshot.ini", "[", b"\xef\xbb\xbf[note]\ndescription=it's \"so\"\n["),
        ("cpu.ini", "code.bin", b"\".\\CODE.BIN\" ; quoted"),
        ("cpu.ini", "[dump]", b"; caf\xe9, in Latin-1\n[ Dump ] # first\nnote=caf\xe9"),
        ("cpu.ini", "0x1000", b"0X00001000\naddress=0X00001000"),
        ("cpu.ini", "0x1000\n", b"4096"),
        ("etm.ini", "TRCIDR8=0", b"TRCIDR8: 00000000"),
        ("snapshot.ini", "device1", b"again=./cpu.ini\ndevice1"),
        ("trace.ini", "buffers=buffer0", b"buffers = buffer0 , BUFFER0,"),
    ];
    for (file, old, new) in edits {
        assert_clean(&edited(file, old, new));
    }

    let snapshot = snapshot();
    let path = |name| snapshot.path().join(name);
    fs::create_dir(path("Données été")).unwrap();
    fs::rename(path("code.bin"), path("Données été/code.bin")).unwrap();
    edit(snapshot.path(), "cpu.ini", "code.bin", "DONNÉES ÉTÉ\\..\\données été\\code.bin");
    let text = format!("\u{feff}{}", fs::read_to_string(path("cpu.ini")).unwrap());
    fs::write(path("cpu.ini"), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    assert_clean(&decode(snapshot.path(), &[]));
}

#[test]
fn a_line_that_would_swallow_the_next_is_refused() {
    for line in ["from the manual", "[regs", "note=\"open", "folder=C:\\traces\\"] {
        let output = edited("etm.ini", "TRCIDR8", format!("{line}\nTRCIDR8"));
        assert_refused(&output, &["etm.ini, line 10: ", line, "put ; before it"]);
    }
}

#[test]
fn what_could_be_read_in_two_ways_is_refused() {
    let edits: [(&str, &str, &[u8], &str); 6] = [
        ("cpu.ini", "0x1000", b"00001000", "address=00001000 is not a number that fits: write it in hex after 0x"),
        ("etm.ini", "TRCIDR8=0", b"TRCIDR8=0\ntrcidr8=8", "[regs]: TRCIDR8 is both 0 and 8"),
        ("etm.ini", "TRCIDR8", b"[regs]\nTRCIDR8", "has two [regs] sections"),
        ("etm.ini", "name=etm", b"name=CPU", "etm.ini both have name=cpu"),
        ("trace.ini", "buffer0\n", b"buffer0,b\n[b]\nname=sink\n", "two buffers with name=sink"),
        ("cpu.ini", "code.bin", b"donn\xe9es.bin", "is not in UTF-8. Save that file as UTF-8"),
    ];
    for (file, old, new, message) in edits {
        assert_refused(&edited(file, old, new), &[message]);
    }
}

#[test]
fn a_name_that_leads_nowhere_is_reported() {
    for (file, old, new, message) in [
        (
            "trace.ini",
            "name=sink",
            "name=évier",
            "Source etm is skipped: it writes to sink, and no buffer has that name",
        ),
        ("cpu.ini", "name=cpu", "name=cœur", "Source etm has no dumps: it traces cpu, and no device has that name"),
        ("cpu.ini", "code.bin", "/dev/zero", "The dump /dev/zero cannot be read: not a regular file"),
        ("snapshot.ini", "etm.ini", "gone.ini", "gone.ini: No such file"),
    ] {
        assert_in_order(&edited(file, old, new).stderr, &[message]);
    }
    let snapshot = snapshot();
    fs::remove_file(snapshot.path().join("trace.bin")).unwrap();
    nix::unistd::mkfifo(&snapshot.path().join("trace.bin"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_refused(&decode(snapshot.path(), &[]), &["trace.bin: not a regular file"]);
}

#[test]
fn a_snapshot_past_a_limit_is_refused() {
    let dump = "[dump]\nfile=code.bin\naddress=0x1000\n";
    assert_clean(&edited("cpu.ini", dump, dump.repeat(4095)));
    assert_refused(&edited("cpu.ini", dump, dump.repeat(4096)), &["cpu.ini has more than 4096 sections"]);
    assert_refused(&edited("cpu.ini", dump, "\n".repeat(1 << 20)), &["cpu.ini has more than 1048576 bytes"]);
    let devices = "device=cpu.ini\n".repeat(4096);
    assert_refused(&edited("snapshot.ini", "device0=cpu.ini\n", devices), &["more than 4096 devices"]);

    // The snapshot has an ELF file of 1000 segments, dumped 263 times.
    let snapshot = snapshot();
    let header = [0x0001_0102_464c_457f_u64, 0, 1 << 32 | 183 << 16 | 2, 0, 64, 0, 56 << 48 | 64 << 32, 1000];
    let words = header.into_iter().chain([5 << 32 | 1, 0, 0, 0, 4, 4, 4].repeat(1000));
    fs::write(snapshot.path().join("code.bin"), words.flat_map(u64::to_le_bytes).collect::<Vec<_>>()).unwrap();
    edit(snapshot.path(), "cpu.ini", dump, dump.repeat(263));
    assert_refused(&decode(snapshot.path(), &[]), &["more than 262144 pieces of memory"]);
}

#[test]
fn input_options_as_people_type_them() {
    let snapshot = snapshot();
    for option in ["--trace-id=0X10", "--trace-id=16", "--thread=0x1", "--jobs=0x10", "--jobs=1024", "--buffer=SINK"] {
        assert_clean(&decode(snapshot.path(), &[option]));
    }
    for (option, code, message) in [
        ("--jobs=1025", 2, "from 1 to 1024"),
        ("--jobs=0", 2, "from 1 to 1024"),
        ("--trace-id=10h", 2, "from 0 to 127, such as 16 or 0x10"),
        ("--elf=program@00400000", 2, "in doubt: write an address in hex, as program@0x00400000"),
        ("--elf=program@4M", 2, "such as 0x400000"),
        ("--elf=@0x400000", 2, "path must come before the @"),
        ("--sysroot=/nonexistent", 1, "--sysroot /nonexistent is not a directory"),
    ] {
        let output = decode(snapshot.path(), &[option]);
        assert_eq!(output.status.code(), Some(code), "{option}");
        assert_in_order(&output.stderr, &[message]);
    }
}

//! The decoder on the short texts in tests/cases: a program, its trace, and the ranges that it ran.
//!
//! - `[code]` has lines of `ADDRESS: ASSEMBLY`. It is AArch32 if the first starts with `.arm` or `.thumb`.
//! - `[trace]` has lines of `HEX BYTES | the packet as it is listed`, and the shorthands of [`encode`].
//! - `[tracer]` overrides registers. With `ETMIDR`, the tracer is ETMv3 or PTM.
//! - OpenCSD must find the same ranges, unless `[opencsd differs]` says why not.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::etmdb;
use crate::support::succeed;
use crate::traces::merged_ranges;

const CODE_START: u64 = 0x1000;

fn number(text: &str) -> u64 {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).unwrap()
}

/// Returns the bytes of one line, and how they are listed.
fn encode(line: &str) -> (Vec<u8>, Vec<String>) {
    let long = |header: u8, address: u64| {
        [&[header, (address >> 2) as u8 & 0x7f, (address >> 9) as u8 & 0x7f], &address.to_le_bytes()[2..]].concat()
    };
    let joined = |parts: &[(Vec<u8>, Vec<String>)]| {
        (parts.iter().flat_map(|part| part.0.clone()).collect(), parts.iter().flat_map(|part| part.1.clone()).collect())
    };
    if let Some((bytes, text)) = line.split_once('|') {
        let listed = Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        return (bytes.split_whitespace().map(|byte| number(byte) as u8).collect(), listed.into_iter().collect());
    }
    match line.split_once(' ').unwrap_or((line, "")) {
        ("a-sync", _) => ([[0; 11].as_slice(), &[0x80]].concat(), vec![line.into()]),
        ("a-sync-v3", _) => (vec![0, 0, 0, 0, 0, 0x80], vec!["a-sync".into()]),
        ("sync", _) => joined(&[encode("a-sync"), encode("01 01 00 | trace-info")]),
        ("address", address) => (long(0x9d, number(address)), vec![line.into()]),
        ("start", address) => {
            let listed = format!("address {address} context AArch64 EL0 non-secure");
            joined(&[
                encode("sync"),
                encode("04 | trace-on"),
                ([long(0x85, number(address)), vec![0x30]].concat(), vec![listed]),
            ])
        }
        _ => panic!("cannot encode {line:?}"),
    }
}

fn assemble(lines: &[&str], directory: &Path) {
    let source = lines.iter().map(|line| {
        let (address, code) = line.split_once(':').unwrap();
        format!(
            ".org {}\n{}\n",
            number(address) - CODE_START,
            code.replace(" 0x", &format!(" start - {CODE_START} + 0x"))
        )
    });
    let (prefix, header) = match lines[0].contains(": .arm") || lines[0].contains(": .thumb") {
        true => ("arm-linux-gnueabihf", ".arch armv7ve; .syntax unified"),
        false => ("aarch64-linux-gnu", ".arch armv8.3-a+tme"),
    };
    fs::write(directory.join("code.s"), format!("{header}\nstart:\n{}", source.collect::<String>())).unwrap();
    let run = |tool, arguments: &[&str]| {
        succeed(Command::new(format!("{prefix}-{tool}")).args(arguments).current_dir(directory))
    };
    run("as", &["code.s", "-o", "code.o"]);
    run("objcopy", &["-O", "binary", "code.o", "code.bin"]);
}

/// Writes an unframed snapshot of one core, whose code is `code.bin`.
pub fn write_snapshot(directory: &Path, trace: &[u8], overrides: &[&str]) {
    let etm4 =
        ["TRCCONFIGR=1", "TRCTRACEIDR=0x10", "TRCIDR0=0x28000ea1", "TRCIDR1=0x4100f403", "TRCIDR2=0x488", "TRCIDR8=0"];
    let etm3 = ["ETMCR=0", "ETMTRACEIDR=0x10", "ETMCCER=0x344008f2"];
    let given = |name| overrides.iter().find_map(|line| line.strip_prefix(name)).map(number);
    let (kind, core, defaults) = match (given("ETMIDR=").map(|idr| idr >> 8 & 0xf), given("TRCDEVARCH=")) {
        (Some(3), _) => ("PTM1.1", "Cortex-A15", &etm3[..]),
        (Some(_), _) if given("ETMIDR=") == Some(0x4114_f250) => ("ETM3.5", "Cortex-M4", &etm3[..]),
        (Some(_), _) => ("ETM3.5", "Cortex-A7", &etm3[..]),
        (None, Some(_)) => ("ETE", "ARM-AA64", &etm4[..]),
        (None, None) if given("TRCIDR2=") == Some(4) => ("ETM4", "Cortex-M33", &etm4[..]),
        (None, None) => ("ETM4", "Cortex-A57", &etm4[..]),
    };
    let registers: BTreeMap<_, _> =
        defaults.iter().chain(overrides).map(|line| line.split_once('=').unwrap()).collect();
    let registers: String = registers.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
    let files = [
        (
            "snapshot.ini",
            "[snapshot]\nversion=1.0\n[device_list]\ndevice0=cpu.ini\ndevice1=etm.ini\n[trace]\nmetadata=trace.ini\n"
                .into(),
        ),
        (
            "cpu.ini",
            format!("[device]\nname=cpu\nclass=core\ntype={core}\n[dump]\nfile=code.bin\naddress={CODE_START:#x}\n"),
        ),
        ("etm.ini", format!("[device]\nname=etm\nclass=trace_source\ntype={kind}\n[regs]\n{registers}")),
        (
            "trace.ini",
            "[trace_buffers]\nbuffers=buffer0\n[buffer0]\nname=sink\nfile=trace.bin\nformat=source_data\n\
             [source_buffers]\netm=sink\n[core_trace_sources]\ncpu=etm\n"
                .into(),
        ),
    ];
    for (name, text) in files {
        fs::write(directory.join(name), text).unwrap();
    }
    fs::write(directory.join("trace.bin"), trace).unwrap();
}

/// Returns all that `trc_pkt_lister` prints of a snapshot.
pub fn opencsd_listing(snapshot: &Path, options: &[&str]) -> String {
    // The lister writes a log in the current directory whatever it is told.
    let scratch = TempDir::new().unwrap();
    succeed(
        Command::new("trc_pkt_lister")
            .arg("-ss_dir")
            .arg(snapshot)
            .arg("-logstdout")
            .args(options)
            .current_dir(&scratch),
    )
}

pub fn opencsd_ranges(snapshot: &Path, options: &[&str]) -> Vec<(u64, u64, u64)> {
    let listing = opencsd_listing(snapshot, &[&["-decode"], options].concat());
    let ranges = listing.lines().filter_map(|line| line.split_once("exec range=")).map(|(_, range)| {
        let fields: Vec<&str> = range.split([':', '[', ']', '(', ')']).collect();
        format!("{} {} {}\n", fields[0], fields[2], fields[4])
    });
    merged_ranges(&ranges.collect::<String>())
}

/// Makes the case's snapshot, and returns it with the case's sections and the packets that it should list.
fn build(text: &str) -> (TempDir, BTreeMap<&str, Vec<&str>>, Vec<String>) {
    let sections: BTreeMap<_, Vec<_>> = text
        .split("\n[")
        .skip(1)
        .map(|section| {
            let (name, body) = section.split_once("]\n").unwrap();
            (name, body.lines().filter(|line| !line.is_empty()).collect())
        })
        .collect();
    let directory = TempDir::new().unwrap();
    let (bytes, packets): (Vec<_>, Vec<_>) = sections["trace"].iter().map(|line| encode(line)).unzip();
    assemble(&sections["code"], directory.path());
    write_snapshot(directory.path(), &bytes.concat(), sections.get("tracer").map_or(&[], Vec::as_slice));
    (directory, sections, packets.concat())
}

pub fn snapshot_of(case: &str) -> TempDir {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/cases/{case}.txt"));
    build(&fs::read_to_string(path).unwrap()).0
}

#[test]
fn every_case_decodes_as_it_says() {
    let mut cases = 0;
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let text = fs::read_to_string(&path).unwrap();
        let (snapshot, sections, packets) = build(&text);
        let decode = |format| succeed(etmdb().arg("decode").arg(snapshot.path()).args(["--format", format]));

        let listing = decode("packets");
        let listed: Vec<&str> =
            listing.lines().skip(1).map(|line| line.trim_start().split_once("  ").unwrap().1).collect();
        assert_eq!(listed, packets, "{}", path.display());

        let listing = decode("ranges");
        let ranges: Vec<&str> =
            listing.lines().filter(|line| !line.starts_with("source:") && !line.starts_with("context:")).collect();
        assert_eq!(ranges, sections["ranges"], "{}", path.display());
        if !sections.contains_key("opencsd differs") {
            assert_eq!(merged_ranges(&listing), opencsd_ranges(snapshot.path(), &[]), "OpenCSD, on {}", path.display());
        }
        cases += 1;
    }
    assert!(cases > 0);
}

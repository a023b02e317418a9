//! perf.data, snapshots, cores and recordings, each opened from a file as the commands open it.

use std::collections::BTreeMap;
use std::fs;
use std::io::Cursor;
use std::path::Path;

use bytes::{Buf, Bytes};
use etmdb_capture::{Core, CoreSource, ElfOption};
use etmdb_core::{Address, Registers, Signal, ThreadId, arm};
use etmdb_decode::TraceId;
use etmdb_image::{AddressSpace, Area, CoreContents};
use serde_json::{Value, json};

use super::examine::Depth;
use super::material::{self, MEMBERS, PROGRAM, Scratch};
use super::target::Target;
use super::{examine, parts, trace};
use crate::cli::Input;

pub(super) const EXTREMES: &[&[u8]] =
    &[&[0xff; 8], &[0; 8], b"\xff\xff\xff\x7f", b"\0\0\0\0\0\0\0\x80", b"\xf0\xff\xff\xff\xff\xff\xff\xff", b"\x1b"];

pub const PERF_DATA: Target = Target { run: perf_data, seeds: perf_data_seeds, words: EXTREMES };
pub const CORE: Target = Target { run: core, seeds: core_seeds, words: EXTREMES };

pub const RAW: Target =
    Target { run: raw, seeds: raw_seeds, words: &[b"\xff\x7f", b"\xff\xff\xff\x7f", b"\0\0\0\0\0\x80", b",", b"=0x"] };
pub const APK: Target = Target { run: apk, seeds: apk_seeds, words: EXTREMES };

pub const SNAPSHOT: Target = Target {
    run: snapshot,
    seeds: snapshot_seeds,
    words: &[
        b"0xffffffffffffffff",
        b"0xfffffffe",
        b"\nlength=",
        b"\noffset=",
        b"\nspace=EL2",
        b"\n[dump9]\n",
        b"dstream_coresight",
        b"source_data",
        b"PTM",
        b"\xef\xbb\xbf",
        b"\xff\xfe",
        b"\r\n",
        b"\x1b",
    ],
};

pub const RECORDING: Target = Target {
    run: recording,
    seeds: recording_seeds,
    words: &[
        b"18446744073709551615",
        b"4294967295",
        b"2147483647",
        b"ffffffffffffffff",
        b"null",
        b"\\u001b",
        b"\"wrapped\"",
        b"\"untraced\"",
        b"\"changed\"",
        b"{\"moved\":{\"thread\":1}},",
        b"{\"together\":[]},",
        b"{\"exited\":{\"status\":1}}",
        b"{\"killed\":{\"signal\":9}}",
    ],
};

/// Returns an input of this perf.data, with the programs that the seeds ran.
pub(super) fn perf_input(scratch: &Scratch, perf_data: &[u8], program: &[u8]) -> Input {
    scratch.file(PROGRAM, program);
    let sysroot = scratch.path().join("sysroot");
    std::os::unix::fs::symlink(material::samples().join("opt"), sysroot.join("opt")).unwrap();
    Input { sysroot: Some(sysroot), ..examine::input(scratch.file("perf.data", perf_data)) }
}

fn perf_data(input: &[u8]) -> bool {
    examine::file(&perf_input(&Scratch::new(), input, &MEMBERS[PROGRAM]), Depth::of(input))
}

/// Returns perf.data as a file, as a pipe, and as a pipe with compressed records.
fn perf_data_seeds() -> Vec<Vec<u8>> {
    let file = &MEMBERS["perf.data"];
    let word = |index: usize| (&file[8 * index..]).get_u64_le() as usize;
    let record = |kind: u32, body: &[u8]| {
        [&kind.to_le_bytes()[..], &[0, 0], &(body.len() as u16 + 8).to_le_bytes(), body].concat()
    };
    let attr = record(64, &[&file[word(3)..][..word(2) - 16], &1_u64.to_le_bytes()].concat());
    let (head, records) = ([b"PERFILE2", &16_u64.to_le_bytes()[..], &attr].concat(), &file[word(5)..][..word(6)]);
    // One raw block, in a frame with no checksum and no end.
    let first = usize::from((&records[6..]).get_u16_le());
    let frame = [b"\x28\xb5\x2f\xfd\0\0", &(first << 3).to_le_bytes()[..3], &records[..first]].concat();
    let own = [file.clone(), [&head, records].concat(), [&head, &record(81, &frame), &records[first..]].concat()];

    let folders = [material::samples(), material::public("traces/simpleperf")];
    let files = folders.iter().flat_map(|folder| material::entries(folder));
    let real = files.filter_map(|path| fs::read(path).ok()).filter(|bytes| bytes.starts_with(b"PERFILE2"));
    own.into_iter().chain(real.filter(|bytes| bytes.len() < 24 << 10)).collect()
}

/// Opens a raw capture. The parts are the value of `--tracer`, the code at 0x1000, and the capture.
fn raw(input: &[u8]) -> bool {
    let (scratch, parts) = (Scratch::new(), parts::split(input));
    let [(_, tracer), (_, code), (_, capture)] = parts[..] else { return false };
    let Ok(tracer) = String::from_utf8_lossy(tracer).parse() else { return false };
    let code = ElfOption { path: scratch.file("code", code), load_address: Some(Address(0x1000)) };
    let file = Input { tracer: Some(tracer), elf: vec![code], ..examine::input(scratch.file("capture", capture)) };
    examine::file(&file, Depth::of(input))
}

/// Returns one trace with no frames, and several times over in frames that lose a byte.
fn raw_seeds() -> Vec<Vec<u8>> {
    // This is a loop of `nop` and `b`, and three rounds of it.
    let code = [0xd503_201f, 0x17ff_ffff].map(u32::to_le_bytes).concat();
    let trace = [&[0; 11][..], &[0x80, 0x01, 0x01, 0x00, 0x04, 0x82, 0x00, 0x08, 0, 0, 0x30, 0xff]].concat();
    let frames = trace::framed(TraceId(0x10), &trace.repeat(4));
    let captures = [trace, [&frames[..], &[0], &frames].concat()];
    let seed =
        |capture: &Vec<u8>| parts::join([("tracer", &b"a53,TRCIDR8=0"[..]), ("code", &code), ("capture", capture)]);
    captures.iter().map(seed).collect()
}

fn apk(input: &[u8]) -> bool {
    let libraries = etmdb_image::apk::libraries(Path::new("base.apk"), input);
    assert!(libraries.iter().all(|library| input[library.range.clone()].starts_with(b"\x7fELF")));
    !libraries.is_empty()
}

fn apk_seeds() -> Vec<Vec<u8>> {
    let (name, content) = (b"lib/a.so", b"\x7fELF and so on");
    let lengths = [&[content.len() as u8, 0, 0, 0].repeat(2)[..], &[name.len() as u8, 0, 0, 0]].concat();
    let stored = [b"PK\x03\x04", &[0; 14][..], &lengths, name, content].concat();
    let listed = [b"PK\x01\x02", &[0; 16][..], &lengths, &[0; 14], name].concat();
    let end = [listed.len() as u8, 0, 0, 0, stored.len() as u8, 0, 0, 0, 0, 0];
    vec![[&stored, &listed, &b"PK\x05\x06\0\0\0\0\x01\0\x01\0"[..], &end].concat()]
}

fn snapshot(input: &[u8]) -> bool {
    let scratch = Scratch::new();
    for (name, bytes) in parts::split(input).iter().take(32) {
        scratch.file(name, bytes);
    }
    examine::file(&examine::input(scratch.path().into()), Depth::of(input))
}

fn snapshot_seeds() -> Vec<Vec<u8>> {
    let case = material::cases().into_iter().find(|text| !text.contains("[tracer]")).unwrap();
    let texts = [
        ("snapshot.ini", "[device_list]\na=cpu.ini\nb=etm.ini\nc=ptm.ini\n[trace]\nmetadata=trace.ini\n"),
        (
            "cpu.ini",
            "[device]\nname=cpu\ntype=Cortex-A57\n[regs]\nX0=1\nSP=0x1108\nPC=0x1000\n\
             [dump0]\nfile=code.bin\naddress=0x1000\nspace=EL1N\n\
             [dump1]\nfile=code.bin\naddress=0x1100\noffset=4\nlength=64\n[dump2]\nfile=gone\naddress=0\nlength=8\n",
        ),
        (
            "etm.ini",
            "[device]\nname=etm\ntype=ETM4\n[regs]\nTRCCONFIGR(id:0x4)=1\nTRCTRACEIDR=0x10\nTRCIDR0=0x28000ea1\n\
             TRCIDR2=0x488\nTRCIDR8=0\n",
        ),
        ("ptm.ini", "[device]\nname=ptm\ntype=PTM\n[regs]\nETMCR=0\nETMIDR=0x411cf312\nETMCCER=0\nETMTRACEIDR=2\n"),
        (
            "trace.ini",
            "[trace_buffers]\nbuffers=b0,b1\n[b0]\nname=sink\nfile=trace.bin\nformat=source_data\n\
             [b1]\nname=other\nfile=trace.bin\nformat=coresight\n\
             [source_buffers]\netm=sink\nptm=other\n[core_trace_sources]\ncpu=etm\n",
        ),
    ];
    let (code, trace) = (trace::own_code(&case), trace::own_trace(&case));
    let texts = texts.into_iter().map(|(name, text)| (name, text.as_bytes()));
    let own = parts::join(texts.chain([("code.bin", &code[..]), ("trace.bin", &trace)]));
    let dump = parts::join([
        ("contents.ini", &b"[trace]\nmetadata=trace.ini\nbuffer0=trace.bin\n"[..]),
        (
            "trace.ini",
            b"[buffer0]\nformat=source_data\nsources=s\n[s]\nformat=ETM4\ncore=A57\nTRCCONFIGR=1\nTRCTRACEIDR=2\nTRCIDR0=0\nTRCIDR2=0\n",
        ),
        ("trace.bin", &trace),
    ]);

    let public = material::entries(&material::public("traces")).into_iter().map(|directory| {
        let files = material::entries(&directory).into_iter().filter_map(|path| {
            let mut bytes = fs::read(&path).ok()?;
            bytes.truncate(if path.extension()? == "ini" { usize::MAX } else { 512 });
            Some((path.file_name()?.to_str()?.to_owned(), bytes))
        });
        parts::join(files.collect::<Vec<_>>().iter().map(|(name, bytes)| (&**name, &**bytes)))
    });
    [own, dump].into_iter().chain(public.filter(|seed| (1..8 << 10).contains(&seed.len()))).collect()
}

fn core(input: &[u8]) -> bool {
    // A core of another process is refused before its memory is read.
    let Ok(core) = Core::parse(&Bytes::copy_from_slice(input), &mut Vec::new()) else { return false };
    examine::assert_plain(&core.maps());
    let state = core.state(AddressSpace::new([]));
    for area in state.areas.iter().take(64) {
        for address in [area.range.start, area.range.end - 8] {
            (state.read)(address, &mut [0; 64]);
        }
    }
    let scratch = Scratch::new();
    let trace = perf_input(&scratch, &MEMBERS["perf.data"], &MEMBERS[PROGRAM]);
    examine::file(&Input { core: Some(scratch.file("core", input)), ..trace }, Depth::of(input));
    true
}

/// Returns the core of the recording, and one of a 32-bit process with the same number.
fn core_seeds() -> Vec<Vec<u8>> {
    let own = Core::parse(&MEMBERS["core"].clone().into(), &mut Vec::new()).unwrap();
    let mut registers = Registers::default();
    for register in (0..16).map(arm::r).chain([arm::CPSR]) {
        registers.set(register, 0x1010_u32);
    }
    let (range, file) = (Address(0x1000)..Address(0x1100), Some(("/program".into(), 0)));
    let mut small = Cursor::new(Vec::new());
    let source = CoreSource {
        class: etmdb_capture::Class::Arm,
        pid: own.pid,
        name: own.name,
        threads: vec![(ThreadId(own.pid), registers.clone()), (ThreadId(2), registers)],
        signal: Some(Signal(11)),
        signal_info: own.signal_info,
        auxv: Vec::new(),
        areas: vec![Area { range, writable: true, executable: true, shared: false, file, keep: CoreContents::All }],
    };
    source.write(&mut small, &mut |_, buffer| buffer.len()).unwrap();
    vec![MEMBERS["core"].clone(), small.into_inner()]
}

/// Opens a recording in which the input's parts take the place of members. With no parts, it is the file itself.
fn recording(input: &[u8]) -> bool {
    let (scratch, parts) = (Scratch::new(), parts::split(input));
    let file = scratch.file("recording", &if parts.is_empty() { input.into() } else { archive(parts) });
    examine::file(&examine::input(file), Depth::of(input))
}

/// Returns a recording with these members, and all its checksums right, so that the parsers behind them are reached.
pub(super) fn archive(parts: Vec<(&str, &[u8])>) -> Vec<u8> {
    let mut members: BTreeMap<_, _> = MEMBERS.iter().map(|(name, bytes)| (&**name, &**bytes)).chain(parts).collect();
    let manifest = serde_json::from_slice::<Value>(members["manifest.json"]).ok().map(|mut manifest| {
        for file in manifest.get_mut("files").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(bytes) = file.get("member").and_then(Value::as_str).and_then(|name| members.get(name)) {
                file["crc32"] = crc32fast::hash(bytes).into();
            }
        }
        manifest.to_string()
    });
    members.extend(manifest.as_ref().map(|text| ("manifest.json", text.as_bytes())));
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, bytes).unwrap();
    }
    archive.into_inner().unwrap()
}

fn recording_seeds() -> Vec<Vec<u8>> {
    let first: Value = serde_json::from_slice(&MEMBERS["manifest.json"]).unwrap();
    let (mut second, trace, pid) = (first.clone(), &first["journal"][0], &first["pid"]);
    let dated = |stream, start| json!({"stream": stream, "start": start, "end": 9, "entry": trace, "spaces": {"0": 1}});
    second["version"] = 2.into();
    second["threads"] = json!([{"id": pid, "first_instruction": 7}, {"id": 2, "process": {"pid": 2}}]);
    let missing = json!({"start": "0x400400", "end": "0x400420", "content": {"missing": {"name": "gone"}}});
    second["mappings"] = json!([first["mappings"][0], missing]);
    second["spaces"] = json!([[0], [0, 1]]);
    second["filters"] = json!([{"space": 1, "ranges": [["0x400000", "0x400400"]]}]);
    let stop = &first["journal"][1];
    second["journal"] = json!([{"together": [dated(0, 0), dated(1, 4)]}, {"moved": {"thread": pid}}, trace, stop]);

    let texts = [first, second].map(|manifest| manifest.to_string());
    let manifests = texts.iter().map(|text| ("manifest.json", text.as_bytes()));
    let alone = manifests.clone().map(|manifest| parts::join([manifest]));
    let with_trace = manifests.map(|manifest| parts::join([manifest, ("perf.data", &MEMBERS["perf.data"])]));
    alone.chain(with_trace).chain([material::packed_recording()]).collect()
}

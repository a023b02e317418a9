//! Inputs that are small, and ask for a great deal. Each is read in proportion to its size, or refused with the limit.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::model::{AT, Board, CODE, CONTEXT_IDS, PerfData, Trace, with_library, words};
use super::old_recordings::unpacked;
use super::{info, isolated, refusal};
use crate::support::{self, assert_in_order};

const THREADS: u32 = 1 << 18;

fn file_of(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(file.path(), bytes).unwrap();
    file
}

fn perf_file(data: &PerfData) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    data.write(file.path());
    file
}

/// Returns a zstd frame with no end: `start`, and then so many blocks of 128 KiB of one byte.
fn zstd_bomb(start: &[u8], byte: u8, blocks: usize) -> Vec<u8> {
    let header = |size: usize, kind: usize| (size << 3 | kind << 1).to_le_bytes()[..3].to_vec();
    let block = [header(128 << 10, 1), vec![byte]].concat();
    [&b"\x28\xb5\x2f\xfd\0\x38"[..], &header(start.len(), 0), start, &block.repeat(blocks)].concat()
}

#[test]
fn what_has_no_end_is_refused_by_its_start() {
    let mut child = isolated().args(["info", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The pipe stays open.
    child.stdin.as_ref().unwrap().write_all(&[b'y'; 4096]).unwrap();
    assert_eq!(support::wait(&mut child).unwrap().code(), Some(1));
    assert_in_order(&std::io::read_to_string(child.stderr.unwrap()).unwrap(), &["- is not a trace"]);

    let terabyte = file_of(&zstd_bomb(b"text", 0, 8 << 20));
    assert_in_order(&refusal(&[&terabyte.path()]), &["is not a trace"]);
    let trace = perf_file(&PerfData::new(0));
    assert_in_order(&refusal(&[&trace.path(), &"--core", &terabyte.path()]), &["not a little-endian ELF core"]);

    assert_in_order(&refusal(&[&"/dev/zero"]), &["/dev/zero: not a regular file"]);
    // This file claims to be empty, and has eight bytes for each page of the address space.
    assert_in_order(&refusal(&[&"/proc/self/pagemap"]), &["is empty"]);
}

#[test]
fn a_file_that_says_it_unpacks_to_too_much_is_not_unpacked() {
    let file = file_of(&[&b"\x28\xb5\x2f\xfd\xc0\x38"[..], &words(&[(64 << 30) + 1])].concat());
    assert_in_order(&refusal(&[&file.path()]), &["more than 68719476736 bytes to unpack", "plain file"]);
}

#[test]
fn compressed_records_stay_in_proportion_to_the_file() {
    let empty_records = words(&[8 << 48 | 68]).repeat(8000);
    let as_records = |frame: Vec<u8>| {
        let mut data = PerfData::new(0);
        for part in frame.chunks(60_000) {
            data.record(81, 0, part);
        }
        info(&[&perf_file(&data).path()]).1
    };
    assert_in_order(&as_records(zstd_bomb(&empty_records, 0, 100_000)), &["compressed records cannot be read"]);
    let mut packed = ruzstd::encoding::compress_to_vec(&empty_records[..], ruzstd::encoding::CompressionLevel::Fastest);
    packed = packed.repeat(200);
    assert_in_order(&as_records(packed), &["compressed records cannot be read: they unpack to an absurd size"]);
}

#[test]
fn perf_data_past_a_limit_is_refused() {
    let refused = |fill: &dyn Fn(&mut PerfData), message| {
        let mut data = PerfData::new(CONTEXT_IDS);
        fill(&mut data);
        assert_in_order(&refusal(&[&perf_file(&data).path()]), &[message]);
    };
    let threads = |data: &mut PerfData| {
        for thread in 100..=100 + THREADS {
            data.start(thread, 0);
        }
    };
    refused(&threads, "more than 262144 threads");
    let cpus = |data: &mut PerfData| {
        for cpu in 0..=4096 {
            data.record(71, 0, &words(&[0, 0, 0, 0, cpu]));
        }
    };
    refused(&cpus, "more than 4096 CPUs");
    let family = |data: &mut PerfData| {
        for page in 0..4096 {
            data.mmap(100, page << 16, 5, "//anon", &[]);
        }
        for child in 2..=4098 {
            data.fork(100, 100 * child);
        }
    };
    refused(&family, "more than 16777216 mappings that children inherit");
    let echoes = |data: &mut PerfData| {
        data.payload(100, 0, 0, &[0; 64]);
        for _ in 0..17 {
            data.event(11, 0, (100, 0), &words(&[0, 64, 0]));
        }
    };
    refused(&echoes, "the same trace over and over: 1088 bytes, of which it holds 64");
}

#[test]
fn many_mappings_within_one_chunk_are_read() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.start(100, 0);
    for page in (1..=30_000).rev() {
        data.mmap(100, (1 << 32) + (page << 16), 5, "//anon", &[]);
    }
    data.chunk(100, 0, &Trace::new().runs(Some(100), AT..AT + 8).framed(0), 0);
    assert_eq!(board.history(&data, AT, &[]).0, "100: 0-8");
}

#[test]
fn code_that_is_patched_again_and_again_is_read() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.mmap(100, 0x90_0000, 5, "/b.so", &[]);
    for protection in [7, 5].repeat(100) {
        data.mmap(100, 0x90_0000, protection, "/b.so", &[]);
    }
    for start in [AT, 0x90_0000 + CODE, AT + 16] {
        data.slice(100, 0, start..start + 8);
    }
    let (history, said) = board.history(&data, AT, &[]);
    assert_eq!(history, "100: 0-8 gap 10-18");
    assert_in_order(&said, &["changed"]);
}

#[test]
fn a_pipe_that_ends_within_its_trace_says_so() {
    let board = Board::new();
    let mut data = with_library(PerfData::new(CONTEXT_IDS));
    data.slice(100, 0, AT..AT + 8);
    data.slice(100, 0, AT + 16..AT + 24);
    let file = fs::read(perf_file(&data).path()).unwrap();
    let attr = [&words(&[144 << 48 | 64])[..], &file[112..240], &words(&[1])].concat();
    let pipe = file_of(&[b"PERFILE2", &words(&[16])[..], &attr, &file[256..file.len() - 24]].concat());
    let (json, said) = info(&[&pipe.path(), &"--sysroot", &board.0.path()]);
    assert_in_order(&said, &["The file is cut short: its last record lacks 24 bytes"]);
    assert_eq!(json["instructions"], 2);
    assert!(json["threads"][0]["lost_after"].as_array().unwrap().contains(&"file-cut".into()), "{json}");
}

/// Returns a core of process 100. Its program headers all point to the same notes, which describe `threads` threads.
fn core(headers: u64, threads: u32) -> Vec<u8> {
    let status = |thread| words(&[40 << 32 | 5, 0x4552_4f43 << 32 | 1, 0, 0, 0, 0, u64::from(thread) << 32, 0]);
    let notes: Vec<u8> = (100..100 + threads).flat_map(|thread| status(thread)[..60].to_vec()).collect();
    let header = [0x0001_0102_464c_457f, 0, 1 << 32 | 183 << 16 | 4, 0, 64, 0, 56 << 48 | 64 << 32, headers];
    let program = words(&[4, 64 + 56 * headers, 0, 0, notes.len() as u64, 0, 4]);
    [words(&header), program.repeat(headers as usize), notes].concat()
}

#[test]
fn a_core_is_read_as_far_as_it_goes_and_up_to_the_limit() {
    let (trace, whole) = (perf_file(&with_library(PerfData::new(CONTEXT_IDS))), core(1, 3));
    let (_, said) = info(&[&trace.path(), &"--core", &file_of(&whole[..whole.len() - 10]).path()]);
    assert_in_order(&said, &["The core is cut short by 10 bytes"]);
    for (core, message) in [(core(1, THREADS + 1), "more than 262144 threads"), (core(9, 99), "its notes overlap")] {
        assert_in_order(&refusal(&[&trace.path(), &"--core", &file_of(&core).path()]), &[message]);
    }
}

/// Returns the recording of version 1, with another manifest.
pub fn recording_with(change: impl FnOnce(&mut Value)) -> NamedTempFile {
    let bytes = unpacked();
    let size = tar::Header::from_byte_slice(&bytes[..512]).size().unwrap() as usize;
    let mut manifest = serde_json::from_slice(&bytes[512..][..size]).unwrap();
    change(&mut manifest);
    let text = manifest.to_string();
    let padding = vec![0; text.len().next_multiple_of(512) - text.len()];
    let rest = &bytes[512 + size.next_multiple_of(512)..];
    file_of(&[manifest_header(text.len() as u64).as_bytes(), text.as_bytes(), &padding, rest].concat())
}

fn manifest_header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_path("manifest.json").unwrap();
    header.set_size(size);
    header.set_cksum();
    header
}

#[test]
fn a_recording_past_a_limit_is_refused() {
    let refused = |change: &dyn Fn(&mut Value), message| {
        assert_in_order(&refusal(&[&recording_with(change).path()]), &[message]);
    };
    let repeat = |list: &mut Value, times| *list = vec![list[0].clone(); times].into();
    refused(&|manifest| manifest["threads"] = vec![json!({"id": 1}); THREADS as usize + 1].into(), "262144 threads");
    refused(&|manifest| repeat(&mut manifest["files"], 2), "lists a member twice");
    refused(&|manifest| repeat(&mut manifest["tracers"][0], 2), "gives two sources one trace ID");
    refused(&|manifest| manifest["end"]["signal"]["thread"] = 0.into(), "a signal to thread 0");
    let echoes = |manifest: &mut Value| {
        let trace = &mut manifest["journal"][0]["trace"];
        trace["file"] = 2.into();
        trace["size"] = 60_000.into();
        repeat(&mut manifest["journal"], 100);
    };
    refused(&echoes, "the same trace over and over");
    let nest = |entry, _| json!({"together": [{"stream": 0, "start": 0, "end": 0, "entry": entry}]});
    refused(&|manifest| manifest["journal"][0] = (0..50).fold(json!(null), nest), "recursion limit exceeded");

    let huge = file_of(manifest_header(2 << 30).as_bytes());
    File::options().write(true).open(huge.path()).unwrap().set_len(3 << 30).unwrap();
    assert_in_order(&refusal(&[&huge.path()]), &["more than 1073741824 bytes of manifest"]);
}

/// Runs `decode` in 1 GiB of address space, with `a.so` as `change` leaves it.
fn instructions_with(board: &Board, change: impl FnOnce(&Path)) -> String {
    let (mut data, directory) = (with_library(PerfData::new(CONTEXT_IDS)), TempDir::new().unwrap());
    data.slice(100, 0, AT..AT + 4);
    fs::copy(board.path("a.so"), directory.path().join("a.so")).unwrap();
    change(&directory.path().join("a.so"));
    let mut command = Command::new("prlimit");
    command.args(["--as=1073741824", env!("CARGO_BIN_EXE_etmdb"), "decode", "--format=instructions", "--sysroot"]);
    support::succeed(command.arg(directory.path()).arg(perf_file(&data).path()))
}

#[test]
fn symbols_that_all_share_one_long_name_are_left_out() {
    let board = Board::new();
    assert_in_order(&instructions_with(&board, |_| {}), &["<a+0>:\tnop"]);
    let listing = instructions_with(&board, |path| {
        let mut bytes = fs::read(path).unwrap();
        let word = |bytes: &[u8], at: usize| u64::from_le_bytes(bytes[at..][..8].try_into().unwrap()) as usize;
        let mut headers = (word(&bytes, 0x28)..bytes.len()).step_by(64);
        let symbols = headers.find(|&at| bytes[at + 4] == 2).unwrap();
        let last = word(&bytes, symbols + 24) + word(&bytes, symbols + 32) - 24;
        let symbol = [&[0; 4], &bytes[last + 4..last + 24]].concat();
        // The names are in the section after the symbols.
        for (header, content) in
            [(symbols, symbol.repeat(4000)), (symbols + 64, [vec![b'x'; 1 << 20], vec![0]].concat())]
        {
            let place = words(&[bytes.len() as u64, content.len() as u64]);
            bytes[header + 24..][..16].copy_from_slice(&place);
            bytes.extend(content);
        }
        fs::write(path, bytes).unwrap();
    });
    assert_in_order(&listing, &["0x0000000000701000:\tnop"]);
}
